"""Copies of a module tree that share its memory, and differ in how they compute."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from dreamer.models.user_parts import UserPart

M = TypeVar("M", bound=nn.Module)


def view_of(module: M, change: Callable[[Any], nn.Module]) -> M:
    """`change` gets a shallow copy of each module, children first, and returns what stands in."""
    if isinstance(module, UserPart):
        return module
    view = copy.copy(module)
    view._parameters = dict(module._parameters)
    view._modules = {
        name: None if child is None else view_of(child, change)
        for name, child in module._modules.items()
    }
    return change(view)  # type: ignore[return-value]


def detached(module: M) -> M:
    """A view through which no gradient reaches the parameters."""

    def detach(view: nn.Module) -> nn.Module:
        for name, parameter in list(view.named_parameters(recurse=False)):
            setattr(view, name, nn.Parameter(parameter.detach(), requires_grad=False))
        return view

    return view_of(module, detach)
