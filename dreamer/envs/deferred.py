"""An observation whose pictures are drawn only if something looks at it."""

from collections.abc import Callable
from typing import Any

# All of dict's that touch its content. With `__iter__` among them, `{**x}` and `dict(x)` ask too.
METHODS = (
    "__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ "
    "__reversed__ __ror__ __setitem__ clear copy get items keys pop popitem setdefault update "
    "values"
)


class Deferred(dict[str, Any]):
    """A dict, as wrappers expect, that `observe` fills at its first use."""

    _observe: Callable[[], Any] | None = None

    @staticmethod
    def of(observe: Callable[[], Any]) -> "Deferred":
        deferred = Deferred(pending=None)  # C code takes an empty dict's word for it.
        deferred._observe = observe
        return deferred

    def fill(self) -> None:
        if self._observe:
            content, self._observe = self._observe(), None
            super().clear()
            super().update(content)

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)


def _after_filling(method: Any) -> Any:
    def call(self: Deferred, *arguments: Any, **options: Any) -> Any:
        self.fill()
        return method(self, *arguments, **options)

    return call


for name in METHODS.split():
    setattr(Deferred, name, _after_filling(getattr(dict, name)))
