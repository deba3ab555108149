"""The fast recipe against a plain restatement in float64, which shares no code with it.

Its numbers are the recipe's defaults, written out in one table below, so a new default goes there.
It takes only widths from the weights, which it reads by their stored names.
"""

import math

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from PIL import Image
from support import (
    CHOICE,
    CPU,
    MIXED_SPACES,
    SMALL_MODEL,
    STATE_SPACES,
    TORQUES,
    VECTOR,
    random_batch,
    with_sequels,
)

from dreamer.learning.learner import Learner
from dreamer.spaces import Field, Spaces
from dreamer.system.devices import Placement
from dreamer.training.run_settings import load_config

WEIGHTS = {"vector": 6, "category": 10, "history": 5, "image": 3, "reward": 10, "continuation": 10}
WEIGHTS |= {"dynamics": 1, "representation": 0.1, "actor": 1, "critic": 1, "gates": 0.03}
WEIGHTS |= {"replay_value": 0.5, "ensemble": 0.1, "thumbnail": 15, "motion": 10}
WEIGHTS |= {"next_reward": 10, "inverse": 10, "cue": 10, "observed_reward": 10}
WEIGHTS |= {"value_gap": 0.2, "magnitude": 1}
SHARPNESS, FAINT = 6, 30
VECTOR_FLOOR, VECTOR_LIMIT, IMAGE_COMPRESSION, FREE_NATS, MIN_STD = 12, 24, 4, 1, 0.03
MOMENTS_RATE, EXPLORING_RATE, SLOW_RATE, BASELINE_RATE, RANGE_RATE = 0.002, 0.02, 0.1, 0.2, 0.01
SPANS, HISTORY_LIMIT, GATE_GAIN, NOISE_LIMIT, WHITE = (8, 64), 24, 10, 1, 0.2
BINS, REACH, BASE_RATE_GAIN = 32, 11, 20
UNIT = {"world.reward_head": 1, "world.final_reward_head": 1, "critic": 0.2, "slow_critic": 0.2}
UNIT["world.observed_reward_head"] = 1
TAIL = {"world.reward_head": 2, "world.observed_reward_head": 2}
REWARD_GRADIENT, CENTRING, LEAST_GAP = 0.1, 0.02, 0.1
LEAST_UNIT, LEAST_UNIT_WITH_ENDINGS = 1e-5, 1e-2
FORESIGHT, FORESIGHT_MIN, FORESIGHT_MAX, LEAST_RISK = 2, 100, 500, 3e-4
LAMBDA, REPLAY_LAMBDA, REGRET, IMAGINATION_NOISE = 0.95, 0.7, 1, 1
REAL_SHARE, CLIP, SPIKE = 1, 20, 3
ENTROPY, ENTROPY_TARGET, CHOICE_ENTROPY, ALPHA_RATE, ACTOR_MIN_STD = 0.005, -1.5, 0.4, 0.01, 0.1
BONUS, FADING_POWER, BARRIER = 0.3, 6, 1
PER_NAT, NATS_FLOOR, FAINT_SHARE, FAINT_SPREAD = 0.4, 0.8, 0.9, 3
HELD_SHARE, HELD_UPDATES, HELD_BELOW, HELD_POWER = 0.5, 500, 8, 100
KEPT_BEYOND = (3, 4)

THUMBNAIL_MOMENTS = "world.encoder.thumbnails.moments"
BACKGROUND = "world.encoder.keypoints.background"
HISTORY_MOMENTS = "world.encoder.history.moments"
REWARD_HEADS = ("world.final_reward_head", "world.reward_head")
GRID = torch.linspace(-REACH, REACH, BINS, dtype=torch.float64)
# What each optimiser moves.
PARTS = {"model": ("world", "terms")}
PARTS |= {"actor": ("actor",), "critic": ("critic",)}


def shrunk(images, side):
    """[N, H, W, C] -> [N, side, side, C], by Pillow."""
    planes = [Image.fromarray(x.float().numpy()) for x in images.movedim(3, 1).flatten(0, 1)]
    small = np.stack([plane.resize((side, side), Image.Resampling.BILINEAR) for plane in planes])
    return torch.tensor(small).double().unflatten(0, (len(images), -1)).movedim(1, 3)


def outlined(images):
    """[N, H, W, C] from 0 to 1 -> [N, 16, 16, C]"""
    bends = 4 * images - sum(images.roll(step, axis) for step in (-1, 1) for axis in (1, 2))
    inner = (255 / 64 * bends[:, 1:-1, 1:-1].abs()).clamp(max=1)
    return shrunk(F.pad(inner, (0, 0, 1, 1, 1, 1)), 16)


def squashed(x, moments):
    standard = (x - moments[0]) / moments[1].sqrt()
    return standard.sign() * (1 + standard.abs()).log()


def towards(old, new, rate):
    return (1 - rate) * old + rate * new


class Networks:
    """The forward passes, over a dictionary of tensors."""

    def __init__(self, tensors, spaces):
        self.w, self.spaces = tensors, spaces
        self.centre = None  # Of the critic's targets, once imagination has found it.
        self.has_thumbnails = THUMBNAIL_MOMENTS in tensors

    def thumbnail(self, image):
        mean, variance, _ = self.w[THUMBNAIL_MOMENTS]
        return (outlined(image) - mean.view(16, 16, 3)) / (variance.mean() + 255**-2).sqrt()

    def keypoints(self, image):
        patches = (255 * image - self.w[BACKGROUND]).reshape(-1, 16, 4, 16, 4, 3)
        filters = self.w["world.encoder.keypoints.filters"].view(-1, 4, 4, 3)
        fits = torch.einsum("nyixjc,kijc->nkyx", patches, filters)
        spread = (fits.var(1, correction=0, keepdim=True) + FAINT**2).sqrt()
        logits = (SHARPNESS * (fits - fits.mean(1, keepdim=True)) / spread).flatten(2)
        shares = logits.softmax(-1).view_as(fits)
        places = torch.linspace(-(3**0.5), 3**0.5, 16).double()
        strength = (logits.logsumexp(-1) - math.log(256)) / SHARPNESS - 1
        return torch.cat([strength, shares.sum(3) @ places, shares.sum(2) @ places], -1)

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w[f"{name}.bias"]

    def norm(self, name, x):
        return self.w[f"{name}.norm.gain"] * x / (x.square().mean(-1, keepdim=True) + 1e-4).sqrt()

    def mlp(self, name, x, layers):
        for i in range(layers):
            x = F.silu(self.norm(f"{name}.{2 * i + 1}", self.linear(f"{name}.{2 * i}", x)))
        return x

    def head(self, name, x, layers):
        return self.linear(f"{name}.1", self.mlp(f"{name}.0", x, layers))

    def convolve(self, convolution, name, i, x, stride, padding):
        """Layer `i` of `name` and its activation, on [N, H, W, C]."""
        weight, bias = self.w[f"{name}.{i}.weight"].movedim(3, 1), self.w[f"{name}.{i}.bias"]
        x = convolution(x.movedim(3, 1), weight, bias, stride, padding).movedim(1, 3)
        return F.silu(self.norm(f"{name}.{i + 1}", x))

    def targets(self, row):
        targets = {"vector": squashed(row["vector"], self.w["world.encoder.moments"])}
        if "category" in row:
            pairs = zip(row["category"].long().T, self.spaces.category_classes, strict=True)
            targets["category"] = torch.cat([F.one_hot(i, n) for i, n in pairs], -1).double()
        if "image" in row:
            targets["image"] = row["image"].double() / 255
        return targets

    def gates(self):
        return (GATE_GAIN * self.w["world.encoder.gate_logits"]).sigmoid()

    def encode(self, targets, history):
        now = torch.cat([targets[key] for key in ("vector", "category") if key in targets], -1)
        past = squashed(history, self.w[HISTORY_MOMENTS]).chunk(len(SPANS), -1)
        # The inputs are in order of kind, and within a kind in order of span.
        kinds = [targets["vector"].shape[1], sum(self.spaces.category_classes)]
        by_span = [span.split([*kinds, self.spaces.action_size], -1) for span in past]
        flat = torch.cat([now, *(span[kind] for kind in range(3) for span in by_span)], -1)
        present, older = self.gates().tensor_split([now.shape[1]])
        older = older * min(1, HISTORY_LIMIT * present.mean() / older.sum())
        parts = [self.mlp("world.encoder.vector", 2 * torch.cat([present, older]) * flat, 1)]
        if self.has_thumbnails:
            x = self.thumbnail(targets["image"])
            parts.append(self.mlp("world.encoder.image.1", x.flatten(1), 1))
            parts.append(self.keypoints(targets["image"]))
        elif "image" in targets:
            x = targets["image"] - 0.5
            for i, stride, padding in ((0, 4, 0), (2, 2, 1), (4, 2, 1)):
                x = self.convolve(F.conv2d, "world.encoder.image", i, x, stride, padding)
            parts.append(self.mlp("world.encoder.image.7", x.flatten(1), 1))
        return torch.cat(parts, -1)

    def reconstruction(self, state, targets, history):
        hidden = self.mlp("world.decoder.trunk", state, 2)
        error = self.linear("world.decoder.vector.0", hidden) - targets["vector"]
        losses = {"vector": error.square() @ self.w["world.decoder.emphasis"]}
        past = squashed(history, self.w[HISTORY_MOMENTS])
        losses["history"] = (
            (self.linear("world.decoder.history.0", hidden) - past).square().mean(-1)
        )
        if "category" in targets:
            sizes, logits = (
                self.spaces.category_classes,
                self.linear("world.decoder.category.0", hidden),
            )
            pairs = zip(logits.split(sizes, -1), targets["category"].split(sizes, -1), strict=True)
            losses["category"] = sum(F.cross_entropy(*pair, reduction="none") for pair in pairs)
        if "image" in targets:
            state = state.detach() if self.has_thumbnails else state
            x = self.linear("world.decoder.image.grid", state).reshape(len(state), 4, 4, -1)
            x = F.silu(self.norm("world.decoder.image.stages.0", x))
            for i in (1, 3):
                x = self.convolve(F.conv_transpose2d, "world.decoder.image.stages", i, x, 2, 1)
            patches = self.linear("world.decoder.image.patches", x).reshape(-1, 16, 16, 4, 4, 3)
            image = torch.einsum("nyxijc->nyixjc", patches).reshape(-1, 64, 64, 3) + 0.5
            losses["image"] = (image - targets["image"]).square().sum((1, 2, 3))
        return losses

    def advance(self, h, z, action):
        action = action / action.detach().abs().clamp(min=1)
        x = self.mlp("world.rssm.cell.input", torch.cat([z, action], -1), 1)
        gates = self.norm(
            "world.rssm.cell", self.linear("world.rssm.cell.gates", torch.cat([x, h], -1))
        )
        reset, candidate, update = gates.chunk(3, -1)
        update = torch.sigmoid(update - 1)
        return update * torch.tanh(torch.sigmoid(reset) * candidate) + (1 - update) * h

    def latent(self, name, x):
        mean, raw = self.head(f"world.rssm.{name}", x, 1).chunk(2, -1)
        return D.Normal(mean, 2 * torch.sigmoid(raw / 2) + MIN_STD)

    def act(self, state, noise):
        """The action, the log-probability of its discrete part, the entropy and the barrier."""
        hidden, n = self.mlp("actor.trunk", state, 2), self.spaces.continuous_actions
        parts, log_prob, entropy, barrier = [], 0, 0, 0
        if n:
            mean = 5 * torch.tanh(self.linear("actor.mean", hidden) / 5)
            std = towards(ACTOR_MIN_STD, 1, (self.linear("actor.deviation", hidden) + 2).sigmoid())
            raw = mean + std * noise[:, :n]
            parts.append(raw.tanh())
            density = D.Normal(mean, std).log_prob(raw) - (1 - raw.tanh() ** 2).log()
            entropy = -density.sum(-1)
        if self.spaces.action_classes:
            choice = D.OneHotCategorical(logits=self.linear("actor.choices.0", hidden))
            index = (choice.logits + noise[:, n:]).argmax(-1)
            parts.append(F.one_hot(index, choice.logits.shape[-1]).double())
            log_prob, entropy = choice.log_prob(parts[-1]), entropy + choice.entropy()
            barrier = choice.probs.log().mean(-1)
        return torch.cat(parts, -1), log_prob, entropy, barrier

    def guesses(self, h):
        """[3, ..., Z]"""
        return torch.stack([self.head(f"terms.ensemble.members.{i}", h, 1) for i in range(3)])

    def chances(self, name, x):
        """[..., BINS]: the network's, or with a tail their geometric blend with a base rate."""
        prior = (-2 * GRID.abs()).exp()
        mixed = prior * self.head(name, x, 1 if "final" in name else 2).exp()
        if name in TAIL:
            base = prior * (BASE_RATE_GAIN * self.w[f"{name}.base_rate"]).exp()
            trust = self.w[f"{name}.trust"]
            mixed = (mixed / mixed.sum(-1, keepdim=True)) ** trust * base ** (1 - trust)
        return mixed / mixed.sum(-1, keepdim=True)

    def mean(self, name, x):
        return self.chances(name, x) @ (UNIT[name] * GRID.sinh())

    def surprise(self, name, x, target):
        """At a target that is shared between its two neighbouring bins, so as to keep its mean."""
        bins, target = (UNIT[name] * GRID.sinh()).numpy(), target.detach().numpy()
        shares = np.stack([np.interp(target, bins, one) for one in np.eye(BINS)], -1)
        return -(torch.tensor(shares) * self.chances(name, x).log()).sum(-1)

    def value_unit(self):
        return self.w["return_range"].diff()[0].clamp(min=1)

    def value(self, state):
        return self.w["baseline"] + self.value_unit() * self.mean("critic", state)

    def critic_loss(self, state, returns):
        targets = ((returns - self.centre) / self.value_unit(), self.mean("slow_critic", state))
        return sum(self.surprise("critic", state, target) for target in targets)


def blended(moments, samples):
    """Mean, variance and count of a mixture of the past and `samples` [N, D]."""
    mean, variance, count = moments
    rate = max(1 / (count[0].item() + 1), MOMENTS_RATE)
    new_mean = (1 - rate) * mean + rate * samples.mean(0)
    new_square = (1 - rate) * (variance + mean**2) + rate * samples.square().mean(0)
    return torch.stack([new_mean, new_square - new_mean**2, count + 1])


def noise_statistics(net, batch):
    """How well each value follows its last one and the action, and the weight that this earns."""
    values = squashed(batch["vector"], net.w["world.encoder.moments"])
    pairs = ~batch["is_first"][:, 2:]
    now, before, action = (
        x[pairs] for x in (values[:, 2:], values[:, 1:-1], batch["action"][:, 1:-1])
    )
    size, matrix = now.shape[1], torch.cat([now, before, action], 1).T.corrcoef()
    found = torch.cat([matrix.diagonal(size)[None, :size], matrix[2 * size :, :size]])
    correlations = towards(net.w["world.decoder.correlations"], found, EXPLORING_RATE)
    signal = (correlations.abs().max(0).values / WHITE).clamp(max=1) ** 4
    emphasis = signal + (1 - signal) * min(1, NOISE_LIMIT / (1 - signal).sum())
    return {"world.decoder.correlations": correlations, "world.decoder.emphasis": emphasis}


class Task:
    """What the trained rows add to the knowledge of rewards and episodes. It is used at once."""

    def __init__(self, w, batch, discount):
        first, terminal = batch["is_first"][:, 1:], batch["is_terminal"][:, 1:]
        earned = batch["reward"][:, 1:][~first]
        rate = max(1 / (w["batches"].item() + 1), MOMENTS_RATE)
        starts = towards(w["start_share"], first.double().mean(), rate)
        endings = towards(w["terminal_share"], terminal.double().mean(), rate)
        foreseen = FORESIGHT * min(1, endings / starts) / starts
        self.discount = discount or 1 - 1 / foreseen.clamp(FORESIGHT_MIN, FORESIGHT_MAX)

        pays_for_living = endings > 0 and earned.min() > 0
        ties = 0 if pays_for_living else (earned == earned.min()).double().mean()
        centre, spread, count, terminates = w["world.reward_scale"].tolist()
        rewards, mean = batch["reward"][:, 1:], max(centre, 1e-20)
        nats = (rewards / mean).clamp(math.exp(-30), math.exp(10)).log()
        small = nats[(rewards > 0) & (rewards < centre)]
        spans = len(small) and small.std(correction=0) > FAINT_SPREAD
        faint = len(small) / nats.numel() if spans and not endings else 0
        self.need = np.interp(w["terms.magnitude.faint"], [FAINT_SHARE, 0.95], [0, 1])
        gained = (nats - nats.quantile(NATS_FLOOR, interpolation="lower")).relu()
        self.nats, ties = gained - gained.mean(), max(ties, faint * self.need)
        self.unrewarded = towards(w["unrewarded"], ties, EXPLORING_RATE)

        rate, terminates = max(1 / (count + 1), MOMENTS_RATE), terminates or terminal.any().item()
        centre = towards(centre, earned.mean().item(), rate)
        mean = towards(spread, (earned - centre).abs().mean().item(), rate)
        standard = towards(spread**2, (earned - centre).square().mean().item(), rate) ** 0.5
        spread = np.interp(ties, [0.5, 0.75], [mean, standard]).item()
        unit = max(spread, (LEAST_UNIT + LEAST_UNIT_WITH_ENDINGS * terminates) * abs(centre))
        self.reward = (batch["reward"] - centre) / unit * ~batch["is_first"]
        self.sequel_reward = (batch["sequel_reward"] - centre) / unit
        # After a termination the environment pays 0 for ever.
        self.afterlife = terminates * (0 - centre) / unit / (1 - self.discount)
        self.centre, self.unit = centre, unit

        self.statistics = {
            "batches": w["batches"] + 1,
            "start_share": starts,
            "terminal_share": endings,
            "unrewarded": self.unrewarded,
            "terms.magnitude.faint": towards(w["terms.magnitude.faint"], faint, EXPLORING_RATE),
            "world.reward_scale": GRID.new_tensor([centre, spread, count + 1, terminates]),
        }
        for name, tail in TAIL.items():
            least = tail / (tail**2 + GRID.sinh() ** 2).sqrt()
            self.statistics[f"{name}.trust"] = least ** (1 - self.unrewarded)


def observe(net, batch, noise, task):
    """Losses [T, B], the KL [T, B] and states [T, B, F] of all rows after the context row."""
    h, z, steps, kls, states = batch["h"][:, 0], batch["z"][:, 0], [], [], []
    for t in range(1, batch["reward"].shape[1]):
        row = {key: column[:, t] for key, column in batch.items() if "sequel" not in key}
        targets, keep = net.targets(row), ~row["is_first"][:, None]
        h = net.advance(keep * h, keep * z, keep * batch["action"][:, t - 1])
        prior = net.latent("prior", h)
        posterior = net.latent("posterior", torch.cat([h, net.encode(targets, row["history"])], -1))
        z = posterior.loc + posterior.scale * noise.posterior[t - 1]
        state = torch.cat([h, z], -1)
        still_prior, still_posterior = (
            D.Normal(d.loc.detach(), d.scale.detach()) for d in (prior, posterior)
        )
        goes_on = D.Bernoulli(logits=net.head("world.continuation_head", h, 1)[:, 0])
        reward, damped = task.reward[:, t], h.clone()
        damped.register_hook(lambda gradient: REWARD_GRADIENT * gradient)
        final = net.surprise("world.final_reward_head", h, reward)
        usual = net.surprise("world.reward_head", damped, reward)
        losses = {
            "gates": net.gates().sum().expand(len(h)),
            "reward": torch.where(row["is_terminal"], final, usual),
            "observed_reward": net.surprise("world.observed_reward_head", state, reward),
            "continuation": -goes_on.log_prob((~row["is_terminal"]).double()),
            "dynamics": D.kl_divergence(still_posterior, prior).sum(-1).clamp(min=FREE_NATS),
            "representation": D.kl_divergence(posterior, still_prior).sum(-1).clamp(min=FREE_NATS),
        }
        errors = net.guesses(h.detach()) - posterior.loc.detach()
        losses["ensemble"] = keep[:, 0] * errors.square().sum((0, -1))
        error = net.head("terms.magnitude.head", h.detach(), 1)[:, 0] - task.nats[:, t - 1] / 10
        losses["magnitude"] = task.need * keep[:, 0] * error**2
        critic = Networks({key: x.detach() for key, x in net.w.items()}, net.spaces)
        gap = critic.value(torch.cat([h.detach(), prior.loc], -1))
        gap = gap - critic.value(torch.cat([h, posterior.loc], -1).detach())
        losses["value_gap"] = keep[:, 0] * gap**2
        steps.append(net.reconstruction(state, targets, row["history"]) | losses)
        kls.append(D.kl_divergence(posterior, prior).sum(-1))
        states.append(state)
    losses = {key: torch.stack([step[key] for step in steps]) for key in steps[0]}
    share = losses["value_gap"] / (losses["value_gap"].detach().mean() + LEAST_GAP)
    losses["value_gap"] = share * torch.stack(kls).detach().mean()
    return losses, torch.stack(kls), torch.stack(states)


def thumbnail_losses(net, batch, states):
    """[T, B]"""
    images, first = batch["image"][:, 1:].transpose(0, 1) / 255, batch["is_first"][:, 1:].T
    seen = torch.stack([shrunk(net.thumbnail(step), 8).flatten(1) for step in images])
    picture, motion = net.head("terms.thumbnail.head", states, 1).chunk(2, -1)
    change, errors = seen.diff(dim=0)[~first[1:]], torch.zeros(first.shape, dtype=torch.float64)
    change = change / (change.square().mean().sqrt() + 1e-4)
    errors[1:][~first[1:]] = (motion[1:][~first[1:]] - change).square().mean(-1)
    seen = seen / (seen.square().mean().sqrt() + 1e-4)
    return {"thumbnail": (picture - seen).square().mean(-1), "motion": errors}


def relevance_losses(net, batch, states, task):
    """[T, B]"""
    rows = [
        {key: x[:, t + 1] for key, x in batch.items() if "sequel" not in key}
        for t in range(len(states))
    ]
    seen = [net.encode(net.targets(row), row["history"]) for row in rows]
    cues = torch.stack([net.linear("terms.relevance.cue", x) for x in seen])
    rewards, actions = (torch.zeros(states.shape[:2], dtype=torch.float64) for _ in range(2))
    for t in range(1, len(rows)):
        action, reward = batch["action"][:, t].clamp(-1, 1), task.reward[:, t + 1]
        guess = cues[t - 1, :, 0] + (cues[t - 1, :, 1:] * action).sum(-1)
        rewards[t] = (guess - reward.sign() * reward.abs().log1p()) ** 2 * ~rows[t]["is_first"]
        if t > 1:
            recent = torch.cat([seen[t], seen[t - 1], seen[t - 2]], -1)
            error = net.head("terms.relevance.inverse", recent, 1) - action
            actions[t] = error.square().mean(-1) * ~(rows[t]["is_first"] | rows[t - 1]["is_first"])
    cue = (net.linear("terms.relevance.recall", states) - cues.detach()).square().sum(-1)
    return {"next_reward": rewards, "inverse": actions, "cue": cue}


def imagine(net, starts, alive, noise, task):
    """Losses [S, B] from `starts` [S, B, F], returns [H, S * B], statistics and metrics."""
    states, decisions = [starts.flatten(0, 1)], []
    size = noise.prior.shape[-1]
    for action_noise, prior_noise in zip(noise.action, noise.prior, strict=True):
        decisions.append(net.act(states[-1].detach(), action_noise.flatten(0, 1)))
        h = net.advance(states[-1][:, :-size], states[-1][:, -size:], decisions[-1][0])
        prior = net.latent("prior", h)
        states.append(torch.cat([h, prior.loc + prior.scale * prior_noise.flatten(0, 1)], -1))
    horizon, states = len(decisions), torch.stack(states)
    h, value = states[..., :-size], net.value(states)
    spread = net.guesses(h).var(0, correction=0).sum(-1).sqrt()
    usual, mean = net.w["terms.ensemble.mean_disagreement"], spread.detach().mean()
    usual = towards(usual, mean, EXPLORING_RATE) if usual else mean
    statistics = {"terms.ensemble.mean_disagreement": usual}
    bonus = BONUS * task.unrewarded**FADING_POWER * (spread / usual - 1)
    bonus = bonus + PER_NAT * task.need * 10 * net.head("terms.magnitude.head", h, 1)[..., 0]
    lives = (net.head("world.continuation_head", h, 1)[..., 0].sigmoid() + LEAST_RISK).clamp(max=1)
    reward = towards(*(net.mean(name, h) for name in REWARD_HEADS), lives) + bonus
    returns = [None] * horizon + [value[horizon]]
    for i in reversed(range(horizon)):
        future = (1 - LAMBDA) * value[i + 1] + LAMBDA * returns[i + 1]
        returns[i] = reward[i + 1] + task.discount * towards(task.afterlife, future, lives[i + 1])
    seen = torch.stack(returns[:horizon]).detach()
    low_high = towards(
        net.w["return_range"], seen.quantile(seen.new_tensor([0.05, 0.95])), RANGE_RATE
    )
    scale = (low_high[1] - low_high[0]).clamp(min=1)

    actor, error, weight, weights, gain = 0, 0, 1, [], net.w["log_alpha"]
    alpha, alive = ENTROPY * gain.exp(), alive.flatten()
    for i, (_, log_prob, entropy, barrier) in enumerate(decisions):
        weight = weight * task.discount * (lives[i].detach() if i else alive)
        advantage = (returns[i] - value[i]).detach()
        bonus = alpha * (entropy + BARRIER * barrier)
        actor -= weight * ((returns[i] + log_prob * advantage) / scale + bonus) / horizon
        error += (weight * advantage).mean() / horizon
        weights.append(weight)
    median = value[:horizon].detach().median()
    pull = min(1, max(CENTRING, ((median - net.w["baseline"]) / net.value_unit()) ** 2))
    net.centre = error + towards(net.w["baseline"], median, pull)
    critic = (torch.stack(weights) * net.critic_loss(states[:horizon], seen)).mean(0)
    statistics["baseline"] = net.w["baseline"] + BASELINE_RATE * error
    statistics |= holding(net.w, value[0][alive].detach(), task)
    metrics = {
        "actor/entropy": torch.stack([entropy for *_, entropy, _ in decisions]).mean(),
        "actor/saturation": (torch.stack([d[0] for d in decisions]).abs() > 0.99).double().mean(),
        "critic/imagined_return": seen.mean(),
        "critic/return_scale": scale,
        "actor/held_share": statistics["actor.held_share"],
        "actor/magnitude_weight": GRID.new_tensor(PER_NAT * task.need),
    }
    losses = {"actor": actor.view(starts.shape[:2]), "critic": critic.view(starts.shape[:2])}
    statistics["return_range"] = low_high
    values, choices = net.spaces.continuous_actions, len(net.spaces.action_classes)
    wanted = ENTROPY_TARGET * values + CHOICE_ENTROPY * math.log(3) * choices  # It is of three.
    step = ((wanted - metrics["actor/entropy"]) / (values + choices)).clamp(-1, 1)
    statistics["log_alpha"] = (gain + ALPHA_RATE * step).clamp(max=0 if choices else 4)
    metrics["actor/entropy_weight"] = alpha
    return losses, seen, statistics, metrics


def holding(w, values, task):
    """Random actions are held while little is at stake, or while almost nothing is rewarded."""
    spread = towards(w["value_spread"], (values - values.mean()).abs().mean(), EXPLORING_RATE)
    stakes = spread
    if w["terminal_share"] > 0:  # So is what a step of life is worth.
        stakes = spread + max(0, w["baseline"] - task.afterlife) * (1 - task.discount)
    flat = np.interp(stakes, [HELD_BELOW / 2, HELD_BELOW], [1, 0])
    most = HELD_SHARE * HELD_UPDATES / (HELD_UPDATES + w["batches"])
    share = most * max(flat, w["unrewarded"] ** HELD_POWER)
    return {"value_spread": spread, "actor.held_share": share}


def sequel_returns(net, batch, task):
    value = net.value(torch.cat([batch["sequel_h"], batch["sequel_z"]], -1)).detach()
    returns = torch.where(batch["sequel_is_terminal"], task.afterlife, value)
    for window, steps in enumerate(batch["sequel_steps"].int()):
        for reward in task.sequel_reward[window, :steps].flip(0):
            returns[window] = reward + task.discount * returns[window]
    return returns


def replay_value(net, batch, states, imagined, task):
    """The loss [T - 1, B], and the baseline's step. Row t of `states` is row t + 1 of `batch`."""
    value, steps = net.value(states), len(states)
    imagined_returns = imagined[0].view(-1, states.shape[1])
    bootstrap = dict(enumerate(value.detach()))
    bootstrap |= dict(zip(range(steps - 1, -1, -2), imagined_returns.flip(0), strict=True))
    last = batch["is_last"].clone()
    last[:, :-1] |= batch["is_first"][:, 1:]
    target, real, losses, excess = bootstrap[steps - 1], sequel_returns(net, batch, task), [], 0
    share = REAL_SHARE * net.w["unrewarded"] * max(0, 1 - FORESIGHT_MIN * (1 - task.discount))
    for t in reversed(range(steps - 1)):
        mix = REPLAY_LAMBDA * (~last[:, t + 2]).double()
        future = towards(bootstrap[t + 1], target, mix)
        future = torch.where(batch["is_terminal"][:, t + 2], task.afterlife, future)
        target = task.reward[:, t + 2] + task.discount * future
        if t < steps - 2:
            real = torch.where(last[:, t + 2], bootstrap[t + 1], real)
        real = torch.where(batch["is_terminal"][:, t + 2], task.afterlife, real)
        real = task.reward[:, t + 2] + task.discount * real
        floored = towards(target, real, share).maximum(bootstrap[t] - REGRET * net.value_unit())
        losses.insert(0, ~last[:, t + 1] * net.critic_loss(states[t], floored))
        excess += (~last[:, t + 1] * (floored - value[t].detach())).mean() / (steps - 1)
    return torch.stack(losses), BASELINE_RATE * WEIGHTS["replay_value"] * share * excess


def in_the_new_scale(w, statistics, task):
    """The critic's level and unit, by way of the environment's own units."""
    centre, spread, count, terminates = w["world.reward_scale"].tolist()
    share = np.interp(abs(w["baseline"]) * (1 - task.discount), KEPT_BEYOND, [0, bool(count)])
    if not share:
        return {}
    unit = max(spread, (LEAST_UNIT + LEAST_UNIT_WITH_ENDINGS * terminates) * abs(centre))
    level = unit * statistics["baseline"] + centre / (1 - task.discount)
    converted = {
        "baseline": (level - task.centre / (1 - task.discount)) / task.unit,
        "return_range": unit * statistics["return_range"] / task.unit,
    }
    return {key: towards(statistics[key], value, share) for key, value in converted.items()}


class Expected:
    """All that one update should compute from the learner's present state."""

    def __init__(self, learner, batch, noise):
        w = {
            key.removeprefix("agent."): value.detach().to(CPU, torch.float64)
            for key, value in learner.state_dict().items()
        }
        names = [name for name, _ in learner.agent.named_parameters()]
        for name in names:
            w[name].requires_grad_()
        batch = {
            k: v.cpu().double() if v.is_floating_point() else v.cpu() for k, v in batch.items()
        }
        noise = type(noise)(*(part.to(CPU, torch.float64) for part in noise))
        net = Networks(w, learner.spaces)

        # Observations are standardised by the old moments, and rewards by the new ones.
        vectors, task = (
            batch["vector"][:, 1:].flatten(0, 1),
            Task(w, batch, learner.config.discount),
        )
        world, self.kl, states = observe(net, batch, noise, task)
        if net.has_thumbnails:
            world |= thumbnail_losses(net, batch, states)
            world |= relevance_losses(net, batch, states, task)
            # The decoder draws the last 16th of the rows, which here is one.
            world["image"] = world["image"][-1, -1].expand_as(self.kl)
        # Every other row starts a rollout, the last among them.
        rows = list(range(len(states) - 1, -1, -2))[::-1]
        starts, alive = states.detach()[rows], ~batch["is_terminal"][:, 1:].T[rows]
        behaviour, returns, statistics, metrics = imagine(net, starts, alive, noise, task)
        world["replay_value"], step = replay_value(net, batch, states, returns, task)
        statistics["baseline"] = statistics["baseline"] + step
        statistics |= in_the_new_scale(w, statistics, task)

        self.weights, self.losses = w, world | behaviour
        self.statistics = statistics | task.statistics | noise_statistics(net, batch)
        self.statistics |= {
            "world.encoder.moments": blended(w["world.encoder.moments"], vectors),
            HISTORY_MOMENTS: blended(w[HISTORY_MOMENTS], batch["history"][:, 1:].flatten(0, 1)),
        }
        size, by_window = batch["h"].shape[-1], states.transpose(0, 1)
        self.latents = {"h": by_window[..., :size], "z": by_window[..., size:]}
        counted = min(max(vectors.shape[1], VECTOR_FLOOR), VECTOR_LIMIT)
        weights = WEIGHTS | {"vector": WEIGHTS["vector"] * counted / vectors.shape[1]}
        weights["value_gap"] *= max(0, vectors.shape[1] - VECTOR_LIMIT) / vectors.shape[1]
        if not weights["value_gap"]:
            del self.losses["value_gap"], world["value_gap"]
        if "image" in batch:
            weights["representation"] *= IMAGE_COMPRESSION
        if net.has_thumbnails:
            firsts = outlined(batch["image"][:, 1] / 255).flatten(1)
            rate = max(1 / (w[THUMBNAIL_MOMENTS][2, 0] + 1), MOMENTS_RATE)
            mean = batch["image"][:, 1].double().mean(0)
            self.statistics[BACKGROUND] = towards(w[BACKGROUND], mean, rate)
            self.statistics[THUMBNAIL_MOMENTS] = blended(w[THUMBNAIL_MOMENTS], firsts)
            weights["image"] /= 100
        terms = {name: weights[name] * loss.mean() for name, loss in self.losses.items()}
        self.metrics = metrics | {"loss/total": sum(terms.values()), "model/kl": self.kl.mean()}
        self.metrics |= {f"loss/{name}": loss.mean() for name, loss in self.losses.items()}
        if learner.config.discount is None:
            self.metrics["critic/discount"] = task.discount
        # Each optimiser follows its own losses alone, but two share the replayed values.
        terms["critic"] = terms["critic"] + terms["replay_value"]
        terms["model"], self.gradients = sum(terms[name] for name in world), {}
        for optimiser, parts in PARTS.items():
            own = [name for part in parts for name in names if name.startswith(f"{part}.")]
            found = torch.autograd.grad(terms[optimiser], [w[n] for n in own], retain_graph=True)
            self.gradients[optimiser] = dict(zip(own, found, strict=True))


def assert_matches(actual, expected):
    """Each tensor, to 0.03% of its largest entry: float32 rounding adds up over an image."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        torch.testing.assert_close(
            actual[key].detach().to(CPU, torch.float64),
            value.detach(),
            rtol=0,
            atol=3e-4 * value.abs().max().item() + 1e-9,
            msg=lambda text, key=key: f"{key}: {text}",
        )


def assert_gradients_match(learner, expected):
    for name, gradients in expected.items():
        actual = zip(gradients, learner.optimisers[name].gradients, strict=True)
        assert_matches(dict(actual), gradients)


LONG_VECTOR = Field(("vector",), "vector", (60,), "float32")
RECONSTRUCTING = ("model.image.network=patch", "model.image.objective=reconstruction")
CASES = {
    "default": (STATE_SPACES, ()),
    "discrete": (
        Spaces((VECTOR,), (CHOICE,)),
        (*SMALL_MODEL, "learner.length=5", "learner.discount=0.8"),
    ),
    "mixed": (MIXED_SPACES, (*SMALL_MODEL, "model.image.channels=5")),
    "patches": (MIXED_SPACES, (*SMALL_MODEL, "model.image.channels=5", *RECONSTRUCTING)),
    "long vector": (Spaces((LONG_VECTOR,), (TORQUES,)), (*SMALL_MODEL, "learner.length=5")),
}


@pytest.fixture(params=CASES)
def learner(request):
    spaces, overrides = CASES[request.param]
    config = load_config(["recipe=fast", *overrides])
    learner = Learner(config.model, config.learner, spaces, Placement(CPU))
    # Heads that start at zero would hide the gradients behind them.
    generator = torch.Generator().manual_seed(7)
    for name, parameter in learner.agent.named_parameters():
        spread = 0.3 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.1
        spread /= BASE_RATE_GAIN if name.endswith("base_rate") else 1
        change = spread * torch.randn(parameter.shape, generator=generator)
        parameter.data += change.to(parameter.device)
    return learner


def make_batch(learner, seed):
    batch = random_batch(learner, seed)
    batch["vector"] = 3 * batch["vector"] + seed + 1
    batch["reward"] = 5 * batch["reward"] + 2
    if "image" in batch:  # Full noise would be all outline.
        batch["image"] = 100 + batch["image"] // 8
    batch["is_first"][1, 1] = True  # The stored context must then go unused.
    batch["is_last"][2, 2] = batch["is_first"][2, 3] = True  # A time limit is not terminal.
    batch["is_last"][3, 3] = batch["is_first"][3, 4] = True  # Rollouts start from every other row.
    return with_sequels(batch)


def age(learner):
    """Statistics as late in a run: moments at their slowest rate, and a scale above its floor."""
    state = learner.state_dict()
    for key in ("agent.world.encoder.moments", f"agent.{HISTORY_MOMENTS}"):
        state[key].copy_(torch.tensor([[0.5], [6.0], [1000.0]]))
    state["agent.world.reward_scale"].copy_(torch.tensor([0.5, 3, 1000, 1]))
    state["agent.world.decoder.correlations"].uniform_(-0.2, 0.2)[0, 0] = 0.9
    state["agent.world.decoder.emphasis"].uniform_(0.1, 1)
    # Episodes of about 200 steps, most of which terminate.
    scalars = {"batches": 1000, "start_share": 0.005, "terminal_share": 0.004, "baseline": 3}
    scalars |= {"log_alpha": 1.5, "unrewarded": 0.8, "value_spread": 0.7 * HELD_BELOW}
    for name, value in scalars.items():
        state[f"agent.{name}"].fill_(value)
    if (moments := state.get(f"agent.{THUMBNAIL_MOMENTS}")) is not None:
        moments[0], moments[1], moments[2] = 0.5, 0.003 * torch.rand(moments.shape[1]), 1000
        state[f"agent.{BACKGROUND}"].uniform_(100, 150)
    state["agent.return_range"].copy_(torch.tensor([-2.0, 5.0]))


@pytest.mark.parametrize("late", [False, True, "endless", "faint"])
def test_backward_gives_every_loss_statistic_and_gradient(learner, late):
    if late:
        age(learner)
    batch, noise = make_batch(learner, 0), learner.noise(0)
    if late in ("endless", "faint"):
        # Living is then worth nothing, and a least reward above 0 is an offset.
        learner.agent.terminal_share.zero_()
        learner.agent.world.reward_scale[3] = batch["is_terminal"][:] = 0
        learner.agent.baseline.fill_(20)
        batch["reward"].clamp_(min=1)
    if late == "faint":
        learner.agent.magnitude.faint.fill_(0.94)
        learner.agent.baseline.fill_(360)
        batch["reward"].copy_((2 - 2 * batch["reward"] + 0.1 * batch["vector"][..., 0]).exp())
        batch["reward"][:, ::3] *= 1e-6
    expected = Expected(learner, batch, noise)
    if late is True and learner.config.discount is None:  # None of these is at a limit.
        assert expected.metrics["critic/return_scale"] > 1
        assert FORESIGHT_MIN < 1 / (1 - expected.metrics["critic/discount"]) < FORESIGHT_MAX
    if late == "faint":  # Most of the batch counts as such.
        assert expected.statistics["terms.magnitude.faint"] > towards(0.94, 0.5, EXPLORING_RATE)
    outcome = learner.backward(batch, noise)
    for part in ("losses", "statistics", "latents", "metrics"):
        assert_matches(getattr(outcome, part), getattr(expected, part))
    assert_gradients_match(learner, expected.gradients)


def test_only_latents_imagined_for_a_gradient_can_get_less_than_unit_noise():
    def spreads(spaces, *overrides):
        config = load_config(["recipe=fast", *overrides])
        noise = Learner(config.model, config.learner, spaces, Placement(CPU)).noise(0)
        return pytest.approx([part.std().item() for part in noise], rel=0.05)

    less, gumbel = "learner.imagination_noise=0.3", math.pi / 6**0.5
    assert spreads(STATE_SPACES) == [1, 1, IMAGINATION_NOISE]
    assert spreads(STATE_SPACES, less) == [1, 1, 0.3]
    assert spreads(Spaces((VECTOR,), (CHOICE,)), less) == [1, gumbel, 1]


def test_only_rows_above_the_free_nats_train_the_latents(learner):
    batch, noise, state = make_batch(learner, 0), learner.noise(0), learner.state_dict()
    # Bring prior and posterior together until the floor cuts through the batch.
    while (expected := Expected(learner, batch, noise)).kl.median() > FREE_NATS:
        for network in ("prior", "posterior"):
            for kind in ("weight", "bias"):
                state[f"agent.world.rssm.{network}.1.{kind}"] *= (
                    0.9 * (FREE_NATS / expected.kl.median().item()) ** 0.4
                )
    assert expected.kl.min() < FREE_NATS < expected.kl.max()
    assert_matches(learner.backward(batch, noise).losses, expected.losses)
    assert_gradients_match(learner, expected.gradients)


def test_updates_report_what_they_compute_and_carry_it_on(learner):
    for update in range(3):
        if update == 2:  # So that this one's gradient is a spike.
            learner.agent.actor_gradient_norm /= 100
        batch, noise = make_batch(learner, update), learner.noise(update)
        expected = Expected(learner, batch, noise)
        result = learner.update(batch, noise)
        norms = {
            name: torch.cat([each.flatten() for each in gradients.values()]).norm()
            for name, gradients in expected.gradients.items()
        }
        reported = {f"gradient_norm/{name}": norm for name, norm in norms.items()}
        assert_matches(result.metrics, expected.metrics | reported)
        assert_matches(result.latents, expected.latents)

        before = expected.weights
        after = {
            k.removeprefix("agent."): v.cpu().double() for k, v in learner.state_dict().items()
        }
        assert_matches({key: after[key] for key in expected.statistics}, expected.statistics)
        slow = {
            key: (1 - SLOW_RATE) * before[key] + SLOW_RATE * after[key.removeprefix("slow_")]
            for key in before
            if key.startswith("slow_critic.")
        }
        assert_matches({key: after[key] for key in slow}, slow)
        # The momentum shows which gradient the step took: the clipped one.
        momenta, limits = {}, dict.fromkeys(norms, CLIP)
        usual, kept = before["actor_gradient_norm"], norms["actor"]
        if update:
            limits["actor"] = min(CLIP, SPIKE * usual)
            kept = towards(usual, min(kept, SPIKE * usual), EXPLORING_RATE)
        assert after["actor_gradient_norm"].item() == pytest.approx(kept.item(), rel=1e-3)
        for name, gradients in expected.gradients.items():
            key, flat = f"optimiser.{name}.momentum", [g.flatten() for g in gradients.values()]
            clipped = torch.cat(flat) * min(1, limits[name] / norms[name])
            momenta[key] = towards(before[key], clipped, 0.1)
        assert_matches({key: after[key] for key in momenta}, momenta)
