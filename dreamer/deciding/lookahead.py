"""Planning for the run's own reward: one round of MPPI about the actor, as TD-MPC does.

Each candidate is the actor with some noise, which fades over a few imagined steps. The critic
values what follows. Candidates come in mirrored pairs and their noise is averaged, so where the
model sees no difference between them the action is the actor's own.
"""

import torch
from torch import Tensor, nn

from dreamer.deciding.futures import joined
from dreamer.learning.actor_critic import critic_unit
from dreamer.learning.agent import Agent
from dreamer.learning.normalisation import discount
from dreamer.maths.distributions import one_hot
from dreamer.maths.returns import return_scale
from dreamer.maths.reward_scale import RewardScale
from dreamer.models.rssm import State
from dreamer.settings.algorithm import LearnerConfig

PAIRS, STEPS = 12, 2
WIDTH, FADING = 1.5, 0.7  # Of the noise: in the actor's deviations, and from step to step.
# In ranges of the returns: a gain that makes a candidate count e times as much, and the price of
# the ensemble's usual disagreement.
TEMPERATURE, IGNORANCE = 1e-3, 0.01
DOUBT = 3  # The actor is left by half where the best gain is this many times the mean loss.
TRACE = 0.7  # The λ of a candidate's return.


class Lookahead(nn.Module):
    """Stands in for the actor in a `Controller`. It draws nothing, and so can be exported."""

    noises: Tensor  # [C, A]. The first is zero.
    fading: Tensor  # [A]

    def __init__(self, agent: Agent, config: LearnerConfig) -> None:
        super().__init__()
        self.agent, self.learner, actor = agent, config, agent.actor
        self.size, self.config, self.restrict = actor.size, actor.config, actor.restrict
        noises = actor.noise((2 * PAIRS,), torch.Generator().manual_seed(0))
        noises[PAIRS:, : actor.continuous] = -noises[:PAIRS, : actor.continuous]
        self.register_buffer("noises", WIDTH * torch.cat([0 * noises[:1], noises]))
        # Noise in later choices would only blur what the first is worth.
        self.register_buffer("fading", FADING * (torch.arange(actor.size) < actor.continuous))
        self.discount = float(discount(config, agent.start_share, agent.terminal_share))
        scale = RewardScale(*agent.world.reward_scale)
        self.ending = float(scale.ending(self.discount)) * config.scale_rewards
        self.unit = float(critic_unit(agent, config))
        self.scale = float(return_scale(agent.return_range))
        usual = float(agent.ensemble.mean_disagreement) if "ensemble" in agent.terms else 0
        self.price = usual and IGNORANCE / usual

    def sample(self, features: Tensor, noise: Tensor) -> Tensor:
        """[N, F] -> [N, A]. `noise` is zero but for the choices that it bars."""
        actor, world, count = self.agent.actor, self.agent.world, len(self.noises)
        noises = self.noises.expand(features.shape[0], -1, -1)
        state = world.rssm.split(features[:, None].expand(-1, count, -1).flatten(0, 1))
        actions, path = [], []
        for step in range(STEPS):
            own = noises * self.fading**step if step else noises + noise[:, None]
            actions.append(actor.sample(state.features(), own.flatten(0, 1)))
            path.append(state := world.imagine(state, actions[-1], torch.zeros_like(state.z)))
        future = joined(path)
        scores = self._scores(future).view(-1, count, 1)
        scores = scores - scores[:, :1]  # What each gains on the actor.
        spread = (scores - scores.mean(1, keepdim=True)).square().mean(1, keepdim=True)
        weights = (scores / (TEMPERATURE**2 + spread).sqrt()).softmax(1)
        # At a peak most candidates lose, and what the best one gains is the model's error.
        gain, loss = scores.amax(1), (-scores.mean(1)).relu()
        # A clamp, as the exporter would drop so small a summand, and leave 0 / 0.
        trust = gain / (gain + DOUBT * loss).clamp(min=1e-9)
        costs = None
        if (constraint := self.agent.constraint) is not None:
            # The multiplier was tuned for the actor, and may not stop a planner at the limit.
            costs = constraint.scaled_cost(world.cause(future)).view(STEPS, -1, count, 1).sum(0)
            costs = costs * (constraint.multiplier > 0)
        parts = []
        if actor.continuous:
            lean = trust * (weights * noises).sum(1)
            if costs is not None:
                lean = lean * ((weights * costs).sum(1) <= costs.mean(1))
            parts.append(actor.sample(features, lean)[:, : actor.continuous])
        firsts = actions[0].view(-1, count, self.size)
        for tried in firsts.split([actor.continuous, *actor.classes], -1)[1:]:
            votes = torch.lerp(tried[:, 0], (weights * tried).sum(1), trust)
            if costs is not None:  # No choice may cost more than the actor's own.
                each = (tried * costs).sum(1) / tried.sum(1).clamp(min=1)
                votes = votes - 2 * (each > (each * tried[:, 0]).sum(-1, keepdim=True))
            parts.append(one_hot(votes.argmax(-1), votes.shape[-1]))
        return torch.cat(parts, -1)

    def _scores(self, states: State) -> Tensor:
        """[STEPS * M, ...] -> [M], in ranges of the returns, and as the learner counts them."""
        agent, config, world = self.agent, self.learner, self.agent.world
        alive = (world.continuation(states, 1) + config.least_risk).clamp(max=1)
        reward = world.scaled_reward(states, alive)
        if agent.constraint is not None:
            reward = reward - agent.constraint.penalty(world.cause(states))
        head = world.continuation_head
        goes_on = alive if head is not None and head.includes_discount else self.discount * alive
        reward = config.rewards.task * (reward + (self.discount - goes_on) * self.ending)
        value = agent.baseline + self.unit * agent.critic.mean(agent.critic(states.features()))
        stopped = value if config.value_includes_arrival else reward + goes_on * value
        reward, goes_on, stopped = (x.view(STEPS, -1) for x in (reward, goes_on, stopped))
        total = stopped[-1]
        for step in reversed(range(STEPS - 1)):
            total = torch.lerp(stopped[step], reward[step] + goes_on[step] * total, TRACE)
        if not self.price:
            return total / self.scale
        ignorance = agent.ensemble.disagreement(states.h).view(STEPS, -1).mean(0)
        return total / self.scale - self.price * ignorance
