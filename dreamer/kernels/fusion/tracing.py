"""Records what torch code does to one row, by running it on one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dreamer.kernels.fusion.convolutions import Links, sliding
from dreamer.kernels.fusion.graph import Columns, Graph, Place, Untraceable
from dreamer.kernels.fusion.rules import RULES, channels_first, look_up, only

QUERIES = {"size", "dim", "numel", "__len__", "__get__"}
REARRANGEMENTS = {
    *("__get__", "__getitem__", "cat", "chunk", "expand", "expand_as", "flatten", "flip"),
    *("permute", "reshape", "split", "squeeze", "stack", "transpose", "unbind", "unflatten"),
    "view",
}
CASTS = {"float", "to", "contiguous", "detach"}
FACTORIES = {"arange", "zeros_like", "ones_like", "full_like"}
# Of one convolution. With more weights torch is quicker, and more results outgrow the caches.
MOST_WEIGHTS, MOST_RESULTS = 1 << 15, 1 << 16


class Tracer(TorchFunctionMode):
    """While active, adds each torch call to `graph`, or raises `Untraceable`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        # By identity. Holding the tensor keeps its id from being used again.
        self._known: dict[int, tuple[Tensor, Columns]] = {}
        self._loaded: dict[int, Columns] = {}  # Constants, by their index.
        self._layers: dict[str, Callable[..., Columns]] = {
            "linear": self._linear,
            "matmul": lambda x, weight: self._linear(x, weight.T),
            "bmm": self._grouped_product,
            "rms_norm": self._rms_norm,
            "conv2d": partial(self._convolution, False),
            "conv_transpose2d": partial(self._convolution, True),
        }

    def bind(self, tensor: Tensor, columns: Columns) -> None:
        if tensor.dtype in (torch.float64, torch.float16, torch.bfloat16):
            raise Untraceable(f"a tensor of {tensor.dtype}")
        columns = columns.reshape(*tensor.shape)
        self._known[id(tensor)] = tensor, columns if tensor.requires_grad else columns.detach()

    def columns(self, tensor: Tensor) -> Columns:
        if id(tensor) not in self._known:
            index = self._constant(tensor)
            whole = self._graph.constants[index]
            if index not in self._loaded:
                self._loaded[index] = self._graph.add("constant", whole.numel(), place=Place(index))
            entries = self._loaded[index].entries
            offset = tensor.storage_offset() - whole.storage_offset()
            part = torch.from_numpy(entries).as_strided(tensor.shape, tensor.stride(), offset)
            self.bind(tensor, Columns(self._graph, part.numpy()))
        return self._known[id(tensor)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        supported = (QUERIES, REARRANGEMENTS, CASTS, FACTORIES, RULES, self._layers)
        if not any(name in names for names in supported) or "out" in kwargs:
            raise Untraceable(name)
        try:
            result = func(*args, **kwargs)
        except (
            IndexError,
            RuntimeError,
        ) as error:  # Torch will raise again, if real rows fail too.
            raise Untraceable(f"{name}, which fails on a row of zeros") from error
        if name == "__invert__" and result.dtype != torch.bool:
            raise Untraceable("a bitwise operation")
        if name in FACTORIES:
            self._graph.constants.append(result.float().contiguous())
            self.bind(result, self.columns(self._graph.constants[-1]))
        elif name in QUERIES and not isinstance(result, Tensor):
            pass
        elif name == "__getitem__" and self._is_look_up(*args):
            self.bind(result, self._on_columns(look_up, *args))
        elif name in REARRANGEMENTS:
            self._rearrange(func, args, kwargs, result)
        elif name in CASTS:
            if result.dtype not in (torch.float32, args[0].dtype):
                raise Untraceable(f"a cast to {result.dtype}")
            self.bind(result, self.columns(args[0]))
        else:
            try:
                rule = self._layers.get(name) or partial(self._on_columns, RULES[name])
                self.bind(result, rule(*args, **kwargs))
            except TypeError as error:
                raise Untraceable(f"these arguments of {name}") from error
        return result

    def _on_columns(self, rule: Callable[..., Columns], *args: Any, **kwargs: Any) -> Columns:
        return rule(*(self.columns(a) if isinstance(a, Tensor) else a for a in args), **kwargs)

    def _is_look_up(self, table: Tensor, index: Any) -> bool:
        """In a parameter or buffer. Any other tensor's first axis may be that of the rows."""
        by_number = isinstance(index, Tensor) and index.dtype == torch.int64
        return by_number and table.ndim == 1 and any(table is x for x in self._graph.constants)

    def _rearrange(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Do the same to the columns' numbers."""

        def numbered(x: Tensor) -> Tensor:
            return torch.from_numpy(self.columns(x).entries.copy())

        first, *rest = args
        if any(isinstance(x, Tensor) for x in rest) and func.__name__ != "expand_as":
            raise Untraceable("indexing with a tensor")
        if any(isinstance(x, torch.dtype) for x in (*rest, *kwargs.values())):
            raise Untraceable("a view as another type")
        results = [result] if isinstance(result, Tensor) else result
        if id(first) not in self._known and all(x._base is not None for x in results):
            return  # Views of a constant, which may be a layer's weights.
        source = numbered(first) if isinstance(first, Tensor) else [*map(numbered, first)]
        moved = func(source, *rest, **kwargs)
        for tensor, entries in zip(
            results, [moved] if results is not result else moved, strict=True
        ):
            self.bind(tensor, Columns(self._graph, entries.numpy()))

    def _constant(self, tensor: Tensor) -> int:
        """The index of the constant of which `tensor` is a view."""
        for index, whole in enumerate(self._graph.constants):
            usable = whole.dtype == torch.float32 and whole.is_contiguous()
            if usable and (whole is tensor or whole is tensor._base):
                return index
        raise Untraceable("a tensor that is no argument, and no float32 parameter or buffer")

    def _place(self, tensor: Tensor | None) -> Place | None:
        if tensor is None:
            return None
        index = self._constant(tensor)
        if tensor.ndim == 1 and not tensor.is_contiguous():
            raise Untraceable("a strided bias or gain")
        offset = tensor.storage_offset() - self._graph.constants[index].storage_offset()
        return Place(index, int(offset), *tensor.stride())

    def _each_vector(self, operation: str, x: Columns, width: int, **details: Any) -> Columns:
        vectors = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        results = [
            self._graph.add(operation, width, vectors[i], **details).entries
            for i in range(vectors.shape[0])
        ]
        return Columns(self._graph, np.stack(results))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Columns:
        if (
            (vectors := math.prod(x.shape[:-1])) > 1
            and weight.requires_grad
            and torch.is_grad_enabled()
        ):
            each = np.arange(vectors)  # Weights that are used many times over are a convolution's.
            return self._convolve(self.columns(x), vectors, (each, each, 0 * each), weight, bias)
        details = {"place": self._place(weight), "bias": self._place(bias)}
        return self._each_vector("product", self.columns(x), len(weight), **details)

    def _convolution(
        self,
        transposed: bool,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int = 1,
        padding: int = 0,
    ) -> Columns:
        """Of [1, C, H, W]."""
        if x.ndim != 4 or len(x) != 1 or not isinstance(stride + padding, int):
            raise Untraceable("these arguments of a convolution")
        pixels = Columns(self._graph, self.columns(x).entries[0].transpose(1, 2, 0))
        side, kernel = x.shape[2:], weight.shape[2:]
        if transposed:
            size = tuple(
                (n - 1) * stride + k - 2 * padding for n, k in zip(side, kernel, strict=True)
            )
            operand, result, tap = sliding(side, size, kernel, stride, padding)
            weight = weight.transpose(0, 1)
        else:
            size = tuple(
                (n + 2 * padding - k) // stride + 1 for n, k in zip(side, kernel, strict=True)
            )
            result, operand, tap = sliding(size, side, kernel, stride, padding)
        y = self._convolve(pixels, math.prod(size), (result, operand, tap), weight, bias)
        return channels_first(y, size)

    def _convolve(
        self,
        x: Columns,
        positions: int,
        links: tuple[np.ndarray, ...],
        weight: Tensor,
        bias: Tensor | None,
    ) -> Columns:
        """`weight` is [outputs, inputs, ...], and `links` number its taps in order."""
        if weight.numel() > MOST_WEIGHTS or positions * len(weight) > MOST_RESULTS:
            raise Untraceable("a large convolution")
        operands = [x]
        if id(weight) in self._known:  # It was computed.
            entries = np.ascontiguousarray(np.moveaxis(self.columns(weight).entries, 1, -1))
            operands.append(self._graph.side_by_side(Columns(self._graph, entries)))
            if self._graph.varies_by_row(operands[1]):
                raise Untraceable("weights that differ from row to row")
            whole, weight = None, torch.empty(entries.shape).movedim(-1, 1)
        elif self._graph.constants[whole := self._constant(weight)].numel() != weight.numel():
            raise Untraceable("a convolution with part of a parameter")
        offsets = np.tensordot(weight.stride()[2:], np.indices(weight.shape[2:]), 1).astype(int)
        linked = Links(links[0], links[1], offsets.ravel()[links[2]], *weight.shape[:2])
        place, width = Place(whole, 0, *weight.stride()[:2]), positions * len(weight)
        return self._graph.convolve(linked, width, place, *operands, bias=self._place(bias))

    def _grouped_product(self, x: Tensor, weights: Tensor) -> Columns:
        groups = [
            self._each_vector("product", self.columns(x)[i], w.shape[1], place=self._place(w.T))
            for i, w in enumerate(weights)
        ]
        return Columns(self._graph, np.stack([group.entries for group in groups]))

    def _rms_norm(self, x: Tensor, shape: tuple[int], weight: Tensor | None, eps: float) -> Columns:
        details = {"place": self._place(weight), "numbers": (float(eps), shape[-1])}
        result = self._graph.add("normalise", x.numel(), self.columns(x), **details)
        return only(1, len(shape), result)
