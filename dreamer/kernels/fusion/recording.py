"""Records all that some code does to tensors, to replay it without that code, as a CUDA graph does.

Tensors that it makes get fixed places in one block of memory. All others stay where they are.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from dreamer.kernels.fusion.build import kernels
from dreamer.kernels.fusion.calls import Call, calls_for
from dreamer.kernels.fusion.memory import first_fit

Action = Callable[[], object]

ALIGNMENT = 64
# These hand a tensor's values to Python, and no operation of ATen shows it.
READERS = ("tolist", "numpy", "data_ptr", "__repr__", "__dlpack__", "__reduce_ex__")
UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


def perform(prepare: Callable[..., Action], *arguments: Any) -> None:
    """Do `prepare(*arguments)()`. A recording prepares it once, and does not look into it."""
    if recorder := _recorder():
        with unrecorded():
            recorder.add(prepare, arguments)
            prepare(*arguments)()
    else:
        prepare(*arguments)()


def unrecorded() -> Any:
    """A context for work that is done once."""
    return dispatch._pop_mode_temporarily() if _recorder() else nullcontext()


def _recorder() -> "Recorder | None":
    mode = dispatch._get_current_dispatch_mode()
    return mode if isinstance(mode, Recorder) else None


@dataclass
class _Block:
    """The storage of a tensor that the code has made. Times count recorded steps."""

    size: int
    first: int
    last: int
    start: int = 0


@dataclass
class _Place:
    """Stands for a tensor in a block, without keeping it alive."""

    block: _Block
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Recorder(dispatch.TorchDispatchMode):
    """Inside `watching`, code runs as ever. With no `problem`, it can then be replayed."""

    def __init__(self) -> None:
        super().__init__()
        self.problem: str | None = None
        self.copied_bytes = 0  # The results of what torch will still do, which a replay must move.
        self._steps: list[tuple[Call | Callable[..., Action], Any]] = []
        self._blocks: dict[StorageWeakRef, _Block] = {}
        self._overwritten: dict[StorageWeakRef, tuple[Any, Any]] = {}  # A storage, and its copy.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    @contextmanager
    def watching(self) -> Iterator[None]:
        def noting(name: str, method: Any) -> Any:
            def noted(*args: Any, **kwargs: Any) -> Any:
                if _recorder() is self:
                    self.problem = name
                return method(*args, **kwargs)

            return noted

        with ExitStack() as stack:
            for name in READERS:
                own = vars(Tensor).get(name)
                stack.callback(*((setattr, Tensor, name, own) if own else (delattr, Tensor, name)))
                setattr(Tensor, name, noting(name, getattr(Tensor, name)))
            with self:
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func is torch.ops.aten.lift_fresh.default
        ):  # `torch.tensor`, whose result may be changed.
            func = torch.ops.aten.clone.default
        if self.problem or func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self._keep_what_is_overwritten(func, args, kwargs)
        result = func(*args, **kwargs)
        inputs, results = _tensors((*args, *kwargs.values())), _tensors(result)
        name = func.overloadpacket.__name__
        by_position = name == "index" and all(x.dtype == torch.int64 for x in inputs[1:])
        if (UNREPEATABLE.intersection(func.tags) and not by_position) or name in (
            "set_",
            "resize_",
        ):
            self.problem = name
        elif not all(map(_is_ordinary, inputs + results)):
            self.problem = f"an unusual tensor in {name}"
        elif torch.Tag.inplace_view not in func.tags:
            self._add_operation(func, args, kwargs, result, {*map(_storage, inputs)})
        return result

    def add(self, step: Callable[..., Action], arguments: Any) -> None:
        if not self.problem:
            self._steps.append((step, tree_map_only(Tensor, self._place, arguments)))

    def undo(self) -> None:
        """Put back the tensors that torch's operations have changed in place."""
        for storage, copy in self._overwritten.values():
            storage.copy_(copy)
        self._overwritten.clear()

    def lay_out(self, outputs: Any) -> int:
        """Give each tensor its place, and keep `outputs`. Returns the bytes that a replay needs."""
        self._outputs = tree_map_only(Tensor, self._place, outputs)
        blocks = self._blocks.values()
        starts, self._size = first_fit(
            (-(-block.size // ALIGNMENT) * ALIGNMENT, block.first, block.last) for block in blocks
        )
        for block, start in zip(blocks, starts, strict=True):
            block.start = start
        return self._size

    def replay(self, threads: int) -> Callable[[], Any]:
        """A function that does it all again, and returns copies of the outputs."""
        memory = torch.zeros(self._size + ALIGNMENT, dtype=torch.uint8)

        def tensor(x: _Place) -> Tensor:
            offset = x.block.start // x.dtype.itemsize + x.offset
            return memory.view(x.dtype).as_strided(x.shape, x.strides, offset)

        def address(x: _Place | Tensor) -> int:
            if isinstance(x, Tensor):
                return x.data_ptr()
            return memory.data_ptr() + x.block.start + x.offset * x.dtype.itemsize

        actions: list[Action] = []
        for native, group in groupby(self._steps, lambda step: isinstance(step[0], Call)):
            steps: list[Any] = list(group)
            if native:
                table = np.array([call.encode([*map(address, xs)]) for call, xs in steps], np.int64)
                pointer = table.ctypes.data_as(ctypes.c_void_p)  # It keeps the table alive.
                actions.append(partial(kernels().run_calls, pointer, len(table), threads))
            else:
                actions += [prepare(*tree_map_only(_Place, tensor, xs)) for prepare, xs in steps]
        outputs, structure = tree_flatten(tree_map_only(_Place, tensor, self._outputs))

        def replayed(kept_alive: Any = (memory, self._steps)) -> Any:
            with torch.no_grad():
                for action in actions:
                    action()
                return structure.unflatten([x.clone() for x in outputs])

        return replayed

    def _add_operation(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: set[StorageWeakRef]
    ) -> None:
        results = _listed(result)
        new = [isinstance(x, Tensor) and _storage(x) not in read for x in results]
        if not any(isinstance(x, Tensor | None) for x in results):
            self.problem = str(func)  # It has told Python something.
        if result is not None and not any(new) and not func._schema.is_mutable:
            return  # A view that does not say so.
        made = [x if is_new else None for x, is_new in zip(results, new, strict=True)]
        for x in _tensors(made):
            self._blocks[_storage(x)] = _Block(0, len(self._steps), 0)
            self._place(x)
        calls = calls_for(func.overloadpacket.__name__, result, args, kwargs)
        for call, tensors in calls or ():
            self._steps.append((call, [*map(self._place, tensors)]))
        if calls is None:
            self.copied_bytes += sum(x.nbytes for x in _tensors(made))
            self.add(partial(partial, _in_torch, func), (args, kwargs, made))

    def _keep_what_is_overwritten(self, func: Any, args: Any, kwargs: Any) -> None:
        for index, argument in enumerate(func._schema.arguments):
            if argument.is_write:
                for x in _tensors(args[index] if index < len(args) else kwargs.get(argument.name)):
                    if (key := _storage(x)) not in self._blocks and key not in self._overwritten:
                        self._overwritten[key] = x.untyped_storage(), x.untyped_storage().clone()

    def _place(self, x: Tensor) -> _Place | Tensor:
        if (block := self._blocks.get(_storage(x))) is None:
            return x.detach()
        block.size, block.last = max(block.size, x.untyped_storage().nbytes()), len(self._steps)
        return _Place(block, x.dtype, x.shape, x.stride(), int(x.storage_offset()))


def _in_torch(func: Any, args: Any, kwargs: Any, places: list[Tensor | None]) -> None:
    for place, x in zip(places, _listed(func(*args, **kwargs)), strict=True):
        if place is not None:
            place.copy_(x)


def _listed(result: Any) -> list[Any]:
    return [result] if isinstance(result, Tensor) else tree_leaves(result)


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _tensors(tree: Any) -> list[Tensor]:
    """Of ATen's arguments or results. Pytrees would double the time of a recording."""
    if isinstance(tree, list | tuple):
        return [x for branch in tree for x in _tensors(branch)]
    return [tree] if isinstance(tree, Tensor) else []


def _is_ordinary(x: Tensor) -> bool:
    plain = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.layout == torch.strided
    return plain and not (x.is_neg() or x.is_conj() or x._is_zerotensor())
