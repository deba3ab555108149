"""The whole update as one CUDA graph, checked against the uncaptured one before it is trusted."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dreamer.learning.learner import Learner, Update
from dreamer.learning.objective import Noise

log = logging.getLogger(__name__)

WARMUP_RUNS = 3
TOLERANCE = 0.02  # Relative. Atomic additions in bfloat16 do not repeat exactly.

UpdateFunction = Callable[[Mapping[str, Tensor], Noise], Update]
# Records a function, and returns a way to replay it and the outputs that a replay overwrites.
Recorder = Callable[[Callable[[], Update]], tuple[Callable[[], None], Update]]


def record_cuda_graph(function: Callable[[], Update]) -> tuple[Callable[[], None], Update]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_RUNS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()
    return graph.replay, outputs


def captured_update(
    learner: Learner,
    batch: Mapping[str, Tensor],
    noise: Noise,
    record: Recorder = record_cuda_graph,
) -> UpdateFunction:
    """A faster `learner.update`; failing that, the plain one. Leaves the learner as it was."""
    before = {key: value.clone() for key, value in learner.state_dict().items()}
    skips_in_a_row = learner.skips_in_a_row.clone()

    def restore() -> None:
        learner.load_state_dict(before)
        learner.skips_in_a_row.copy_(skips_in_a_row)

    def effects(update: UpdateFunction) -> dict[str, Tensor]:
        restore()
        loss = update(batch, noise).metrics["loss/total"].clone()
        moved = [
            value - before[key]
            for key, value in learner.state_dict().items()
            if key.startswith("agent.")
        ]
        gradients = [optimiser.gradient for optimiser in learner.optimisers.values()]
        step = torch.cat([change.flatten() for change in moved]).norm()
        return {"loss": loss, "gradient": torch.cat(gradients), "step size": step}

    # Recorded on zeros and checked on real data, so that inputs baked into the graph show up.
    fixed_batch = {key: torch.zeros_like(value) for key, value in batch.items()}
    fixed_noise = Noise(*map(torch.zeros_like, noise))

    def replayed(batch: Mapping[str, Tensor], noise: Noise) -> Update:
        torch._foreach_copy_(
            [*fixed_batch.values(), *fixed_noise], [*(batch[key] for key in fixed_batch), *noise]
        )
        replay()
        return outputs

    try:
        expected = effects(learner.update)
        replay, outputs = record(lambda: learner.update(fixed_batch, fixed_noise))
        for name, value in effects(replayed).items():
            if not (value - expected[name]).norm() <= TOLERANCE * expected[name].norm():
                raise RuntimeError(f"its {name} differs from the uncaptured update's")
    except RuntimeError as error:
        log.warning("Training without a CUDA graph: %s", str(error).splitlines()[0])
        return learner.update
    finally:
        restore()
    return replayed
