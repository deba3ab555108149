"""Keeps traced, compiled and captured code true to the Python values that it has frozen."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from dreamer.system.snapshot import Snapshot

log = logging.getLogger(__name__)

Function = Callable[..., Any]
PATIENCE = 20  # Steps in plain torch. They lose about the time that tracing again takes.


class Guard:
    """After a change to what `roots` lead to, its functions run as written.

    They are made anew after `patience` steps without one. `options` are those of `Snapshot`.
    """

    def __init__(
        self, roots: dict[str, Any], loss: str | None, patience: float = PATIENCE, **options: Any
    ) -> None:
        """The first change is logged with its `loss`, if there is one."""
        self.roots, self._loss, self._patience, self._options = roots, loss, patience, options
        self._snapshot: Snapshot | None = None
        self._made: list[Any] = []
        self.waiting: float = 0  # Steps until the frozen forms are used again.

    def switch(self, freeze: Callable[[], Function], plain: Function) -> Function:
        """A function that is `freeze()` while that can be trusted, and otherwise `plain`."""
        self._made.append(frozen := cache(freeze))
        return lambda *arguments: (plain if self.waiting else frozen())(*arguments)

    def step(self) -> bool:
        """Call before each use of the functions. True at first, and if a value has changed."""
        changed = self._snapshot.changed() if self._snapshot else []
        if stale := bool(changed) or self._snapshot is None:
            self._snapshot = Snapshot(self.roots, **self._options)
        assert self._snapshot
        self.waiting = max(self.waiting - 1, 0)
        if name := next(iter(changed), self._snapshot.stream):
            self.waiting = self._patience
            for frozen in self._made:
                frozen.cache_clear()
            if self._loss:
                fix = "A buffer that is changed in place keeps the speed"
                log.warning("%s changes, so %s. %s.", name, self._loss, fix)
                self._loss = None
        return stale

    def stepping(self, freeze: Callable[[], Function], plain: Function) -> Function:
        """A `switch` whose every call is a step."""
        function = self.switch(freeze, plain)

        def stepped(*arguments: Any) -> Any:
            self.step()
            return function(*arguments)

        return stepped
