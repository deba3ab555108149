"""Torch's small operations on whole tensors, as calls of native/calls.h."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dreamer.kernels.fusion.build import kernels
from dreamer.kernels.fusion.graph import Untraceable

TYPES = (torch.float32, torch.bool, torch.uint8, torch.int64)  # As `Type` has them.
AXES = 5
SHORT_LINE = 8  # Elements. Along fewer, starting a line costs more than reading with gaps.
# These, and int64, take one element at a time, so torch is quicker beyond a few thousand.
SLOW, MOST_SLOW = {"sigmoid", "exp", "log", "log1p", "pow"}, 8192
MOST_STEPS = 64  # Of a running product, which takes a call for each.
TASK_SIZE, MOST_TASKS = 1 << 15, 8  # A large call is shared out, in parts of so many elements.

Value = Tensor | float
Parts = Iterator[tuple[Any, ...]]  # (name in CALLS, out, *operands) for each call


class Call(NamedTuple):
    name: str
    sizes: list[int]  # From the innermost axis.
    types: list[torch.dtype]  # Of out, and of each operand.
    strides: list[list[int]]

    @property
    def tasks(self) -> int:
        cut = max(
            (n for n, step in zip(self.sizes, self.strides[0], strict=True) if step), default=0
        )
        return max(1, min(math.prod(self.sizes) // TASK_SIZE, cut // 16, MOST_TASKS))

    def encode(self, addresses: Sequence[int]) -> list[int]:
        """As `Call` in native/calls.h has it."""
        spare = AXES - len(self.sizes)
        words = [_names().index(self.name), *self.sizes, *[1] * spare]
        for address, kind, strides in zip(addresses, self.types, self.strides, strict=True):
            words += [address, TYPES.index(kind), *(s * kind.itemsize for s in strides)]
            words += [0] * spare
        return words + [0] * (2 + AXES) * (4 - len(addresses))


def calls_for(
    name: str, out: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[tuple[Call, list[Tensor]]] | None:
    """The calls, each with its tensors, that leave in `out` the result of ATen's operation `name`.

    None if only torch can do it.
    """
    rule = RULES.get(name.removesuffix("_"))
    if rule is None or not isinstance(out, Tensor):
        return None
    options = {key: x for key, x in kwargs.items() if key != "out" and x is not None}
    try:
        return [_call(*part) for part in rule(out, *args, **options) if part[1].numel()]
    except (TypeError, Untraceable):  # The first is for arguments that the rule does not take.
        return None


@cache
def _names() -> list[str]:
    return kernels().call_names().decode().split()


def _call(name: str, out: Tensor, *operands: Value) -> tuple[Call, list[Tensor]]:
    given = {x.dtype for x in (out, *operands) if isinstance(x, Tensor)}
    # Torch rounds a number to float32 before it compares or computes with such a tensor.
    whole = torch.int64 in given and torch.float32 not in given
    tensors = [x if isinstance(x, Tensor) else _constant(x, whole) for x in (out, *operands)]
    wraps = name in ("mul", "addcmul", "pow") and out.dtype == torch.int64
    if wraps or any(x.dtype not in TYPES for x in tensors):
        raise Untraceable(name)
    if out.numel() > MOST_SLOW and (name in SLOW or torch.int64 in given):
        raise Untraceable(name)
    strides = [x.expand(out.shape).stride() for x in tensors]
    axes: list[list[int]] = []  # A size, then each tensor's stride.
    leader = 2 if 0 in strides[0] else 1  # A reduction follows its operand through memory.
    for size, *steps in sorted(zip(out.shape, *strides, strict=True), key=lambda x: x[leader]):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *steps])
    if len(axes) > AXES:
        raise Untraceable(name)
    if axes and axes[0][0] < SHORT_LINE:
        axes.insert(0, axes.pop(axes.index(max(axes))))
    sizes, *by_tensor = map(list, zip(*axes or [[1] + [0] * len(tensors)], strict=True))
    return Call(name, sizes, [x.dtype for x in tensors], by_tensor), tensors


def _constant(number: float, whole: bool) -> Tensor:
    if not isinstance(number, int | float):
        raise Untraceable(f"a {type(number)}")
    return torch.tensor(
        number, dtype=torch.int64 if whole and isinstance(number, int) else torch.float32
    )


def _same(name: str, count: int, out: Tensor, *operands: Value) -> Parts:
    if len(operands) != count:
        raise Untraceable(name)
    yield name, out, *operands


def _logical(name: str, out: Tensor, a: Tensor, b: Value = False) -> Parts:
    if out.dtype != torch.bool:
        raise Untraceable("a bitwise operation")
    yield name, out, a, b


def _fill(value: float, out: Tensor, *_: Any, **__: Any) -> Parts:
    yield "copy", out, value


def _clamp(out: Tensor, a: Tensor, min: Value | None = None, max: Value | None = None) -> Parts:
    if isinstance(max, Tensor):  # It might be `out`.
        raise Untraceable("clamp")
    if min is not None:
        yield "maximum", out, a, min
    if max is not None:
        yield "minimum", out, a if min is None else out, max


def _power(out: Tensor, a: Value, b: Value) -> Parts:
    usual: dict[Any, Any] = {1: ("copy", out, a), 2: ("mul", out, a, a), 0.5: ("sqrt", out, a)}
    yield usual.get(b, ("pow", out, a, b))


def _reduce(
    name: str, out: Tensor, a: Tensor, axes: Sequence[int] | None = None, keepdim: bool = False
) -> Parts:
    if not a.numel() or isinstance(axes, Tensor | int):
        raise Untraceable(name)
    reduced = {axis % max(a.ndim, 1) for axis in axes} if axes else range(a.ndim)
    kept = out.view([1 if axis in reduced else size for axis, size in enumerate(a.shape)])
    first = a[tuple(slice(size) for size in kept.shape)]
    yield "copy", kept, 0 if name.startswith("add") else first
    yield name, kept.expand_as(a), a, kept


def _any_or_all(name: str, out: Tensor, a: Tensor) -> Parts:
    if a.dtype != torch.bool:
        raise Untraceable(name)
    return _reduce(name, out, a)


def _mean(out: Tensor, a: Tensor, *axes: Any) -> Parts:
    yield from _reduce("add", out, a, *axes)
    yield "div", out, out, a.numel() // out.numel()


def _norm(out: Tensor, a: Tensor, order: float = 2, *axes: Any) -> Parts:
    if order != 2:
        raise Untraceable("a norm")
    yield from _reduce("add_square", out, a, *axes)
    yield "sqrt", out, out


def _cumprod(out: Tensor, a: Tensor, axis: int) -> Parts:
    if not a.ndim or not 0 < a.shape[axis] <= MOST_STEPS:
        raise Untraceable("a long product")
    products, factors = out.unbind(axis), a.unbind(axis)
    yield "copy", products[0], factors[0]
    for product, earlier, factor in zip(products[1:], products, factors[1:], strict=False):
        yield "mul", product, earlier, factor


def _cat(out: Tensor, parts: list[Tensor], axis: int = 0) -> Parts:
    parts = [part for part in parts if part.numel()]
    places = out.split([part.shape[axis] for part in parts], axis) if parts else ()
    return (("copy", *pair) for pair in zip(places, parts, strict=True))


def _embed(view: Any, out: Tensor, gradient: Tensor, _: Any, *place: int) -> Parts:
    yield "copy", out, 0
    yield "copy", view(out, *place), gradient


ARITIES = {
    1: ("abs", "sign", "sqrt", "sigmoid", "exp", "log", "log1p"),
    2: ("add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le"),
    3: ("addcmul", "lerp", "where"),
}
# By ATen's name: (its result, as much of its signature as is supported) -> `Parts`
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_same, name, count) for count, names in ARITIES.items() for name in names},
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty"), lambda *_, **__: []),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), partial(_fill, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_fill, 1)),
    **dict.fromkeys(("clone", "_to_copy"), lambda out, a, **_: [("copy", out, a)]),
    **dict.fromkeys(("copy", "fill", "full_like"), lambda out, _, a, **__: [("copy", out, a)]),
    "scalar_tensor": lambda out, a, **_: [("copy", out, a)],
    "gt": lambda out, a, b: [("lt", out, b, a)],
    "ge": lambda out, a, b: [("le", out, b, a)],
    "rsub": lambda out, a, b: [("sub", out, b, a)],
    "neg": lambda out, a: [("mul", out, a, -1)],
    "reciprocal": lambda out, a: [("div", out, 1, a)],
    "rsqrt": lambda out, a: [("sqrt", out, a), ("div", out, 1, out)],
    "relu": lambda out, a: [("maximum", out, a, 0)],
    "masked_fill": lambda out, a, mask, value: [("where", out, mask, value, a)],
    "sigmoid_backward": partial(_same, "sigmoid_backward", 2),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "pow": _power,
    "bitwise_not": partial(_logical, "eq"),
    "bitwise_and": partial(_logical, "mul"),
    "bitwise_or": partial(_logical, "add"),
    "sum": partial(_reduce, "add"),
    **dict.fromkeys(("max", "amax"), partial(_reduce, "maximum")),
    **dict.fromkeys(("min", "amin"), partial(_reduce, "minimum")),
    "any": partial(_any_or_all, "maximum"),
    "all": partial(_any_or_all, "minimum"),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "cumprod": _cumprod,
    "cat": _cat,
    "stack": lambda out, parts, axis=0: _cat(out, [x.unsqueeze(axis) for x in parts], axis),
    "slice_backward": partial(_embed, torch.ops.aten.slice.Tensor),
    "select_backward": partial(_embed, torch.select),
}
