"""Holds the train ratio by stopping whichever side runs ahead."""

from dreamer.settings.algorithm import PrefillConfig


class Limiter:
    """Collected steps earn updates. The learner spends them; collection waits while many are owed.

    `lead` is the most agent steps by which collection may run ahead of learning.
    """

    def __init__(self, updates_per_step: float, lead: int, prefill: PrefillConfig) -> None:
        self.updates_per_step, self._lead, self._prefill = updates_per_step, lead, prefill
        self.owed = 0.0
        self.prefilled = False

    def collected(self, steps: int, total_steps: int, can_sample: bool) -> None:
        self.owed += steps * self.updates_per_step
        if not self.prefilled and can_sample and total_steps >= self._prefill.steps:
            self.prefilled = True
            if self._prefill.updates is not None and self.updates_per_step:
                beyond = total_steps - self._prefill.steps
                self.owed = self._prefill.updates + beyond * self.updates_per_step

    def updated(self) -> None:
        self.owed -= 1

    def may_update(self) -> bool:
        return self.prefilled and self.owed >= 1

    def may_collect(self, steps_under_way: int) -> bool:
        # Less than one update cannot be spent, so it never holds collection back.
        spendable = self.owed - 1 + steps_under_way * self.updates_per_step
        return not self.prefilled or spendable < self._lead * self.updates_per_step

    def state_dict(self) -> dict[str, float]:
        return {"owed": self.owed, "prefilled": self.prefilled}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.owed, self.prefilled = state["owed"], bool(state["prefilled"])


class RealTimeLimiter(Limiter):
    """Never holds collection back, so the train ratio is only an upper limit.

    What is still owed at `last_step` is dropped: the device is not kept waiting for it.
    """

    def __init__(self, updates_per_step: float, last_step: int, prefill: PrefillConfig) -> None:
        super().__init__(updates_per_step, 0, prefill)
        self._last_step = last_step

    def collected(self, steps: int, total_steps: int, can_sample: bool) -> None:
        super().collected(steps, total_steps, can_sample)
        if total_steps >= self._last_step:
            self.owed = 0.0

    def may_collect(self, steps_under_way: int) -> bool:
        return True
