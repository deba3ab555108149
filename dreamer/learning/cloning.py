"""Fits a `Clone` to logged rows, once."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamer.maths.transforms import typical, updated_moments
from dreamer.models.clone import Clone
from dreamer.spaces import READ_KINDS

BATCH, LEARNING_RATE = 256, 2e-3
MEASURED_VECTORS, MEASURED_ROWS = 20_000, 1_000  # At most, for statistics.
BEST = 0.9  # Episodes above this quantile of the returns count as the best.
NEAR = 0.2  # So do those within this share of the way from there down to a poor return.

Rows = Mapping[str, Tensor]  # [N, ...] on the host: episodes back to back.


@torch.enable_grad()
def fit_clone(clone: Clone, rows: Rows, updates: int, seed: int) -> None:
    """By least squares and cross-entropy, on the rows that are not `held_out`."""
    generator, device = torch.Generator().manual_seed(seed), clone.moments.device
    acted, shortfall = _acted(rows), shortfalls(rows)
    clone.episode_steps.fill_(acted.sum() / rows["is_first"].sum())
    trained = (acted & ~rows["held_out"]).nonzero()[:, 0]
    if "vector" in rows:
        # In double precision, the variance of a constant is exactly 0.
        vectors = rows["vector"][_spread(trained, MEASURED_VECTORS)].to(device).double()
        clone.moments.copy_(updated_moments(clone.moments.double(), vectors, 1, typical(vectors)))
    if thumbnails := clone.thumbnails:
        raw = thumbnails.raw(rows["image"][_spread(trained, MEASURED_ROWS)].to(device))
        thumbnails.moments.copy_(updated_moments(thumbnails.moments, raw, 1))

    def predict(at: Tensor) -> tuple[list[Tensor], Tensor]:
        seen = {key: rows[key][at].to(device) for key in READ_KINDS if key in rows}
        return clone(seen, shortfall[at].to(device)), rows["action"][at].to(device).clamp(-1, 1)

    optimiser = torch.optim.Adam(clone.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    for _ in range(updates):
        batch = trained[torch.randint(len(trained), (BATCH,), generator=generator)]
        (values, *logits), action = predict(batch)
        taken, *chosen = action.split(clone.sizes, -1)
        loss = sum(map(F.cross_entropy, logits, chosen), (values - taken).square().sum() / BATCH)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    with torch.no_grad():
        shortfall.zero_()  # As it acts: logs of several skills show several actions for a state.
        (values, *logits), action = predict(_spread(trained, MEASURED_ROWS))
        expected = torch.cat([values, *(each.softmax(-1) for each in logits)], -1)
        error = (expected - action).square().mean()
        clone.explained.copy_((1 - error / (action.var(0, correction=0).mean() + 1e-3)).relu())


def shortfalls(rows: Rows) -> Tensor:
    """[N]: how far the return of each row's episode ranks below the best. Ties share a rank.

    Told apart, a few good episodes would each be learnt by heart, and only one of them be used.
    """
    episode = rows["is_first"].cumsum(0) - 1
    returns = torch.bincount(episode, rows["reward"].double())
    lengths, rewards = torch.bincount(episode), rows["reward"][~rows["is_first"]]
    low = rewards.kthvalue(1 + len(rewards) // 100).values
    if len(lengths.unique()) > 1:  # An episode that has ended earns 0.
        low = low.clamp(max=0)
    best, poor = returns.quantile(BEST), min(returns.min(), low * (lengths.max() - 1))
    returns = returns.clamp(max=best - NEAR * (best - poor))
    _, value, counts = returns.unique(return_inverse=True, return_counts=True)
    rank = ((counts.cumsum(0) - counts / 2) / len(returns)).clamp(max=BEST)
    return (rank[-1] - rank)[value][episode]


def _acted(rows: Rows) -> Tensor:
    """bool [N]: the rows whose action was taken."""
    return ~F.pad(rows["is_first"][1:], (0, 1), value=True)


def _spread(indices: Tensor, most: int) -> Tensor:
    return indices[:: 1 + len(indices) // most]
