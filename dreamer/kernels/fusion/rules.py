"""Torch's functions that have no weights, as operations on a row's columns."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from dreamer.kernels.fusion.graph import Columns, Untraceable

LARGEST = torch.finfo(torch.float32).max


def _grouped(x: Columns, axes: int | tuple[int, ...]) -> Columns:
    """[..., the product of `axes`], which must be the last ones, and not the rows'."""
    wanted = sorted(axis % len(x.shape) for axis in np.atleast_1d(axes))
    if wanted != list(range(max(wanted[0], 1), len(x.shape))):
        raise Untraceable("a reduction over leading axes")
    return x.reshape(*x.shape[: wanted[0]], math.prod(x.shape[wanted[0] :]))


def _sum(x: Columns, axes: int | tuple[int, ...]) -> Columns:
    *kept, group = _grouped(x, axes).shape
    return x.graph.scatter(x, np.arange(len(x)) // group, math.prod(kept)).reshape(*kept)


def _best(operation: str, x: Columns, axis: int) -> Columns:
    *kept, _ = _grouped(x, axis).shape
    return x.graph.add(operation, math.prod(kept), x).reshape(*kept).detach()


def _softmax(x: Columns, axis: int) -> Columns:
    powers = (x - _best("largest", x, axis)[..., None]).map("exp")
    return powers / _sum(powers, axis)[..., None]


def _log_softmax(x: Columns, axis: int) -> Columns:
    x = x - _best("largest", x, axis)[..., None]
    return x - _sum(x.map("exp"), axis).map("log")[..., None]


def _log_sum_exp(x: Columns, axis: int) -> Columns:
    largest = _best("largest", x, axis).map("clamp", x=-LARGEST, y=LARGEST)
    return _sum((x - largest[..., None]).map("exp"), axis).map("log") + largest


def _max_pool(x: Columns, size: int, **options: Any) -> Columns:
    """Of [1, C, H, W]."""
    _, channels, height, width = x.shape
    if (
        height % size
        or width % size
        or any(options.get(key) for key in options.keys() - {"dilation"})
    ):
        raise Untraceable("pooling windows that overlap or overhang")
    windows = x.entries.reshape(channels, height // size, size, -1, size).transpose(1, 3, 0, 2, 4)
    members = x.graph.side_by_side(Columns(x.graph, windows))
    x.graph.add("argmax", len(x) // size**2, members)  # For the derivative.
    largest = x.graph.add("largest", len(x) // size**2, members)
    result = channels_first(largest, windows.shape[:2])
    return only(1, options.get("dilation", 1), result)


def channels_first(x: Columns, size: tuple[int, ...]) -> Columns:
    return Columns(x.graph, x.entries.reshape(*size, -1).transpose(2, 0, 1))


def _gather(x: Columns, axis: int, index: Columns) -> Columns:
    if len(x) != x.shape[-1] or not 0 < axis % len(x.shape) == len(x.shape) - 1:
        raise Untraceable("a gather from several vectors")
    return x.graph.add("pick", len(index), x, index)


def look_up(table: Columns, index: Columns) -> Columns:
    """A negative `index` counts from the end."""
    negative = (-index).map("clamp", x=0, y=1)
    return _gather(table[None], -1, index + negative * len(table))


def _whole(x: Columns) -> Columns:
    return x.map("abs").map("floor") * x.map("sign")


def only(supported: Any, given: Any, result: Columns) -> Columns:
    if given != supported:
        raise Untraceable(f"an argument of {given}")
    return result


def _unary(operation: str, x: Columns, **options: Any) -> Columns:
    usual = {"inplace": False, "alpha": 1.0}
    return only(usual, usual | options, x.map(operation))


def _cross_entropy(logit: Columns, label: Columns, **options: Any) -> Columns:
    given = {name: value for name, value in options.items() if value is not None}
    loss = (1 - label) * logit + (-logit).map("softplus")
    return only({"reduction": "none"}, given, loss)


UNARY = ("abs", "sign", "sqrt", "exp", "log", "log1p", "tanh", "sigmoid", "silu", "elu", "softplus")
# By torch's name, with as much of its signature as is supported.
RULES: dict[str, Callable[..., Columns]] = {name: partial(_unary, name) for name in UNARY} | {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "__rsub__": lambda a, b: b - a,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "square": lambda a: a * a,
    "pow": lambda a, power: only(2, power, a * a),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "maximum": lambda a, b: a.map("maximum", b),
    "__eq__": lambda a, b: a.map("equal", b),
    "clamp": lambda a, min=-math.inf, max=math.inf: a.map("clamp", x=float(min), y=float(max)),
    "masked_fill": lambda a, mask, value: only(0, value, a.map("keep_where", 1 - mask)),
    "__invert__": lambda a: a.map("equal", 0),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "sum": _sum,
    "logsumexp": _log_sum_exp,
    "nan_to_num": lambda a: a.map("keep_where", a.map("equal", a)).map(
        "clamp", x=-LARGEST, y=LARGEST
    ),
    "floor": partial(_unary, "floor"),
    "long": _whole,
    "gather": _gather,
    "argmax": partial(_best, "argmax"),
    "max_pool2d": _max_pool,
    "relu": lambda a, inplace=False: only(False, inplace, a.map("clamp", x=0, y=math.inf)),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}
