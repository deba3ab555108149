"""Workers, evaluation and checkpoints get the policy's tensors, and none of its Python values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamer.errors import DreamerError
from dreamer.models.user_parts import evaluating
from dreamer.records import observation_layout
from dreamer.spaces import READ_KINDS, Spaces
from dreamer.system.snapshot import Snapshot

Networks = Any  # The learner's `Agent`, or a `Controller`.
PROBE_ROWS = 8


class PolicyCheck:
    """Refuses an edit during a run, after which the learner's policy acts unlike its copies."""

    def __init__(self, agent: Networks) -> None:
        self._agent = agent
        self._as_built = self._latest = _snapshot(agent)

    def __call__(self, batch: Mapping[str, Tensor]) -> None:
        """`batch` has rows [B, T, ...] on the learner's device."""
        if not self._latest.changed():
            return
        agent, edited, names = self._agent, _snapshot(self._agent), self._as_built.changed()
        rows = {key: column[:, 0] for key, column in batch.items() if key in READ_KINDS}
        try:
            weights, (own,) = torch.cat(agent.acting_tensors()), _act(agent, rows)
            self._as_built.restore()
            tensors = agent.acting_tensors()
            if alike := len(weights) == sum(sizes := [*map(len, tensors)]):
                torch._foreach_copy_(tensors, weights.split(sizes))
                alike = np.allclose(_act(agent, rows)[0], own, atol=1e-6, equal_nan=True)
        finally:
            edited.restore()
        if not alike:
            raise DreamerError(
                f"{', '.join(names[:3])} changed how the learner's policy acts, but the workers, "
                "evaluation and checkpoints get only its parameters and buffers. Keep what changes "
                "in a buffer: self.register_buffer(name, tensor) in __init__."
            )
        self._latest = _snapshot(agent)


class Fingerprint(NamedTuple):
    """How a policy acts on fixed rows. It shows an edit that was made before the run."""

    outputs: np.ndarray  # [PROBE_ROWS, ...]
    tolerance: float
    values: dict[str, str]

    def check_copy(self, copy: "Fingerprint") -> None:
        """`copy` is a worker's, with the same weights."""
        limit = max(self.tolerance, copy.tolerance) * (1 + abs(self.outputs))
        # Rounding may flip a choice, in a few rows.
        if (abs(copy.outputs - self.outputs) > limit).any(1).mean() > 0.5:
            names = [key for key, value in self.values.items() if copy.values.get(key) != value]
            names.sort(key=lambda name: name not in copy.values)
            raise DreamerError(
                f"The learner's policy acts unlike a worker's, which has another "
                f"{', '.join(names[:3]) or 'Python value'}. Workers import and build it anew, "
                "without your script. Make the edit in the file that defines it, or keep the value "
                "in a buffer: self.register_buffer(name, tensor) in __init__."
            )


def fingerprint(networks: Networks, spaces: Spaces) -> Fingerprint:
    device, generator = networks.world.encoder.moments.device, torch.Generator().manual_seed(0)
    rows = {}
    for key, (shape, dtype) in observation_layout(spaces).items():
        uniform = torch.rand(PROBE_ROWS, *shape, generator=generator)
        rows[key] = (uniform * (256 if key == "image" else 1)).to(dtype).to(device)
    outputs, again = _act(networks, {key: rows[key] for key in READ_KINDS if key in rows}, 2)
    tolerance = 1e-4 if device.type == "cpu" else 1e-2
    if not np.allclose(outputs, again, tolerance, tolerance):  # It draws numbers of its own.
        tolerance = np.inf
    with evaluating(networks):
        return Fingerprint(outputs, tolerance, _snapshot(networks).describe())


def _snapshot(networks: Networks) -> Snapshot:
    sent = {id(tensor) for tensor in networks.state_dict(keep_vars=True).values()}
    world = networks.world
    roots = {"encoder": world.encoder, "rssm": world.rssm, "actor": networks.actor}
    called = ("observe", "split", "sample", "explore", "noise", "advance")
    return Snapshot(roots, watches_content=lambda tensor: id(tensor) not in sent, called=called)


@torch.no_grad()
def _act(networks: Networks, observation: Mapping[Any, Tensor], times: int = 1) -> list[np.ndarray]:
    """[N, ...] for each time: all that acting works out from `observation` [N, ...]."""
    first = next(iter(observation.values()))
    rssm, actor, rows, device = networks.world.rssm, networks.actor, len(first), first.device

    def once() -> np.ndarray:
        generator = torch.Generator().manual_seed(0)  # On the CPU, to be the same everywhere.
        drawn = [torch.randn(rows, n, generator=generator) for n in (rssm.feature_size, actor.size)]
        drawn += [part.noise((rows,), generator) for part in (rssm.latent, actor)]
        features, last_action, noise, action_noise = (each.to(device) for each in drawn)
        is_first, encoder = (
            torch.zeros(rows, dtype=torch.bool, device=device),
            networks.world.encoder,
        )
        history = networks.world.initial(rows).history
        if encoder.history is not None:
            history = encoder.history.advance(history, last_action, observation, is_first)
        embedding = encoder({**observation, "history": history})
        state, stats = rssm.observe(rssm.split(features), last_action, embedding, is_first, noise)
        action = actor.explore(actor.sample(state.features(), action_noise).cpu(), generator)
        return torch.cat([x.cpu().float() for x in (embedding, stats, *state, action)], -1).numpy()

    with evaluating(networks), torch.random.fork_rng([device] if device.type == "cuda" else []):
        return [once() for _ in range(times)]
