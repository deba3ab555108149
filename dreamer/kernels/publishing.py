"""Workers, evaluation and checkpoints get the policy's tensors, and none of its Python values."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dreamer.errors import DreamerError
from dreamer.learning.agent import Agent
from dreamer.models.user_parts import evaluating
from dreamer.spaces import READ_KINDS
from dreamer.system.snapshot import Snapshot


class PolicyCheck:
    """Refuses an edit after which the learner's policy acts unlike its copies."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._as_built = self._latest = self._snapshot()

    def __call__(self, batch: Mapping[str, Tensor]) -> None:
        """`batch` has rows [B, T, ...] on the learner's device."""
        if not self._latest.changed():
            return
        agent, edited, names = self._agent, self._snapshot(), self._as_built.changed()
        try:
            weights, own = torch.cat(agent.acting_tensors()), act(agent, batch)
            self._as_built.restore()
            tensors = agent.acting_tensors()
            if alike := len(weights) == sum(sizes := [*map(len, tensors)]):
                torch._foreach_copy_(tensors, weights.split(sizes))
                alike = torch.allclose(act(agent, batch), own, atol=1e-6, equal_nan=True)
        finally:
            edited.restore()
        if not alike:
            raise DreamerError(
                f"{', '.join(names[:3])} changed how the learner's policy acts, but the workers, "
                "evaluation and checkpoints get only its parameters and buffers. Keep what changes "
                "in a buffer: self.register_buffer(name, tensor) in __init__."
            )
        self._latest = self._snapshot()

    def _snapshot(self) -> Snapshot:
        agent = self._agent
        sent = {id(tensor) for tensor in agent.state_dict(keep_vars=True).values()}
        roots = {"encoder": agent.world.encoder, "rssm": agent.world.rssm, "actor": agent.actor}
        return Snapshot(roots | {"act": act}, watches_content=lambda tensor: id(tensor) not in sent)


@torch.no_grad()
def act(agent: Agent, batch: Mapping[str, Tensor]) -> Tensor:
    """[B, ...]: all that acting works out from each window's first row."""
    device = batch["action"].device
    rssm, actor, rows = agent.world.rssm, agent.actor, (len(batch["action"]),)
    generator = torch.Generator(device).manual_seed(0)
    with evaluating(agent), torch.random.fork_rng([device] if device.type == "cuda" else []):
        embedding = agent.world.encoder({k: batch[k][:, 0] for k in READ_KINDS if k in batch})
        state = rssm.split(torch.randn(*rows, rssm.feature_size, device=device))
        noise = rssm.latent.noise(rows, generator)
        going_on = torch.zeros_like(batch["is_first"][:, 0])
        state, stats = rssm.observe(state, batch["action"][:, 0], embedding, going_on, noise)
        action = actor.sample(state.features(), actor.noise(rows, generator))
        return torch.cat([embedding, stats, *state, actor.explore(action, generator)], -1)
