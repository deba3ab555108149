"""Views of networks whose row-wise blocks run in the CPU kernels."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from dreamer.kernels.fusion.functions import FusedFunction
from dreamer.learning.execution import GLOBAL_HOOKS, HOOKS, Function
from dreamer.models.heads import ContinuationHead, GaussianHead, HeavyTailedHead, TwoHotHead
from dreamer.models.images import ImageDecoder, PatchEncoder, PooledEncoder, StridedEncoder
from dreamer.models.layers import MLP, Activation
from dreamer.models.rssm import RSSM
from dreamer.models.user_parts import UserPart
from dreamer.models.views import M, class_of, overriding, view_of

# Each maps [..., inputs] to [..., outputs].
BLOCKS = (Activation, MLP, GaussianHead, TwoHotHead, HeavyTailedHead, ContinuationHead)
CONVOLUTIONAL = (PatchEncoder, PooledEncoder, StridedEncoder)  # Each maps [N, H, W, C] to [N, E].
LEAST_IMAGES = 16  # Each lane of a vector holds one, so torch is quicker on a few.


def constants_of(parts: Iterable[Any]) -> list[Tensor] | None:
    """The parameters and buffers of the modules among `parts`, if they can be traced.

    A trace runs once, on one row, which only our own modules are known not to mind.
    """
    modules = [module for part in parts if isinstance(part, nn.Module) for module in _within(part)]
    for module in modules:
        ours = class_of(module).__module__.startswith(("dreamer.", "torch.nn.modules."))
        if not ours or is_hooked(module):
            return None
    return [t for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))]


def is_hooked(module: nn.Module) -> bool:
    hooks = (getattr(module, name) for name in HOOKS)
    on_gradients = (each._backward_hooks for each in module.parameters(recurse=False))
    return any((*hooks, *on_gradients, *GLOBAL_HOOKS))


def _within(module: nn.Module) -> Iterator[nn.Module]:
    """All but a user's parts, which end a trace themselves if it reaches them."""
    if not isinstance(module, UserPart):
        yield module
        for child in module.children():
            yield from _within(child)


def with_fused_blocks(function: Function, parts: Sequence[Any], threads: int) -> Function:
    """`function`, with `parts` as its first arguments."""
    views = (_fused(part, threads) if isinstance(part, nn.Module) else part for part in parts)
    return partial(function, *views)


def fused_rowwise(function: Function, parts: Sequence[Any], threads: int) -> Function:
    """The same for a function of rows [N, ...]. If it can be, the whole is fused."""
    function, constants = with_fused_blocks(function, parts, threads), constants_of(parts)
    if constants is None:
        return function
    return FusedFunction(function, constants, threads, row_axes=1)


def _fused(module: M, threads: int) -> M:
    def fusing(view: nn.Module, method: str = "forward", **options: int) -> nn.Module:
        if (constants := constants_of([view])) is None:
            return view
        fused = FusedFunction(getattr(view, method), constants, threads, **options)
        return overriding(view, **{method: fused})

    def change(view: Any) -> nn.Module:
        if class_of(view) in (TwoHotHead, HeavyTailedHead):
            fused = partial(FusedFunction, constants=constants_of([view]) or [], threads=threads)
            view = overriding(view, mean=fused(view.mean), loss=fused(view.loss))
        if class_of(view) is RSSM:
            view._modules["prior"] = fusing(view.prior)
            kl = FusedFunction(view.latent.kl, [], threads)
            view = overriding(view, latent=overriding(view.latent, kl=kl))
        if class_of(view) in CONVOLUTIONAL:
            return fusing(view, row_axes=1, least_rows=LEAST_IMAGES)
        if isinstance(view, ImageDecoder):
            return fusing(view, "loss", row_axes=1, least_rows=LEAST_IMAGES)
        return fusing(view) if class_of(view) in BLOCKS else view

    return view_of(module, change)
