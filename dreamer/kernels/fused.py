"""Views of networks whose row-wise blocks run in the CPU kernels."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from dreamer.kernels.fusion.functions import FusedFunction
from dreamer.learning.execution import Function
from dreamer.models.heads import ContinuationHead, GaussianHead, TwoHotHead
from dreamer.models.layers import MLP, Activation
from dreamer.models.rssm import RSSM
from dreamer.models.user_parts import UserPart
from dreamer.models.views import M, view_of

# Each maps [..., inputs] to [..., outputs].
BLOCKS = (Activation, MLP, GaussianHead, TwoHotHead, ContinuationHead)


def constants_of(parts: Iterable[Any]) -> list[Tensor] | None:
    """The parameters and buffers of the modules among `parts`, if they can be traced.

    A trace stands for every later call, which is only known to be right for our own modules.
    """
    modules = [module for part in parts if isinstance(part, nn.Module) for module in _within(part)]
    for module in modules:
        ours = type(module).__module__.startswith(("dreamer.", "torch.nn.modules."))
        if not ours or module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            return None
    return [t for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))]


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
    def fuse_forward(view: nn.Module) -> None:
        if (constants := constants_of([view])) is not None:
            view.forward = FusedFunction(view.forward, constants, threads)

    def change(view: Any) -> nn.Module:
        if type(view) in BLOCKS:
            fuse_forward(view)
        if type(view) is TwoHotHead:
            view.mean = FusedFunction(view.mean, [view.bins], threads)  # type: ignore[assignment]
        if type(view) is RSSM:
            fuse_forward(view.prior)
            view.latent = copy.copy(view.latent)
            view.latent.kl = FusedFunction(view.latent.kl, [], threads)  # type: ignore[assignment]
        return view

    return view_of(module, change)
