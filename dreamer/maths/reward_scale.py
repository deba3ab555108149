"""The running centre and unit of rewards, which leave the best policy as it is."""

from typing import NamedTuple

import torch
from torch import Tensor

# The least unit, as a share of the centre: above rounding noise, and, once episodes terminate,
# so large that the loss of the centre for ever is within the critic's reach.
RESOLUTION, RESOLUTION_WITH_ENDINGS = 1e-5, 1e-2


class RewardScale(NamedTuple):
    """Scalars. The heads count in (reward - centre) / unit."""

    centre: Tensor
    spread: Tensor  # The mean absolute deviation, or the standard one where rewards are sparse.
    batches: Tensor  # Seen since rewards first differed.
    terminates: Tensor  # 1 once an episode has.

    @property
    def unit(self) -> Tensor:
        least = (RESOLUTION + RESOLUTION_WITH_ENDINGS * self.terminates) * self.centre.abs()
        return torch.maximum(self.spread, least + 1e-20)

    def level(self, discount: Tensor | float) -> Tensor:
        """What centring has taken from every value."""
        return self.centre / self.unit / (1 - discount + 1e-12)

    def ending(self, discount: Tensor | float) -> Tensor:
        """The value of a terminal state, after which every step pays 0 and so loses the centre.

        Until there has been one, it would only magnify the errors of the continuation head.
        """
        return -self.terminates * self.level(discount)

    def conversion(self, new: "RewardScale", discount: Tensor | float) -> tuple[Tensor, Tensor]:
        """The factor, and then the shift, that turn a value in this scale into one in the `new`.

        Until rewards have differed there is no unit, and values hold only bonuses.
        """
        known = self.batches > 0
        shift = (self.centre - new.centre) / new.unit / (1 - discount + 1e-12)
        return torch.where(known, self.unit / new.unit, 1), torch.where(known, shift, 0)

    def largest(self, rows: int, rate: float, sparse: Tensor) -> Tensor:
        """The most units that one of the next batch's `rows` can be, as it widens the spread."""
        weight = self._share(rate) / rows
        return 1 / weight.lerp(weight.sqrt(), sparse)

    def updated(
        self,
        reward: Tensor,
        is_first: Tensor,
        is_terminal: Tensor,
        rate: float,
        centred: bool,
        sparse: Tensor | float = 0.0,
    ) -> "RewardScale":
        """After a batch of rows. A plain average at first, then one that moves at `rate`.

        With `sparse` at 1 the spread is the standard deviation. As prizes are found, that grows
        tenfold where the mean deviation grows a hundredfold, and the heads can keep up with it.
        """
        weights = ~is_first / (~is_first).sum().clamp(min=1)
        share = self._share(rate)
        centre = self.centre.lerp((reward * weights).sum() * centred, share)
        distance = (reward - centre).abs() * ~is_first
        mean = self.spread.lerp((distance * weights).sum(), share)
        size = mean + 1e-20  # Squares in the reward's own unit might overflow.
        old = ((1 - share).sqrt() * self.spread / size).square()
        square = old + share * ((distance / size).square() * weights).sum()
        spread = mean.lerp(size * square.sqrt(), sparse)
        batches = self.batches + (spread > RESOLUTION * centre.abs())
        return RewardScale(centre, spread, batches, self.terminates.maximum(is_terminal.any()))

    def _share(self, rate: float) -> Tensor:
        return (1 / (self.batches + 1)).clamp(min=rate)
