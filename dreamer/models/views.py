"""Views of a module tree: they share its attributes and memory, and differ in how they compute."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from dreamer.models.user_parts import UserPart

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


def overriding(target: T, **attributes: Any) -> T:
    """A view with `attributes` of its own. It reads and writes all others in `target`."""
    own: dict[str, Any] = {name: property(lambda _, x=x: x) for name, x in attributes.items()}  # type: ignore[misc]
    if isinstance(target, nn.Module):
        own["__getattr__"] = _member
    view: Any = object.__new__(type(type(target).__name__, (type(target),), own))
    view.__dict__ = target.__dict__
    return view


def class_of(view: object) -> type:
    """The class of what it is a view of."""
    return next(kind for kind in type(view).__mro__ if kind.__module__ != __name__)


def view_of(module: M, change: Callable[[Any], nn.Module]) -> M:
    """`change` gets a view of each module, children first, and returns what stands in."""
    if isinstance(module, UserPart):
        return module
    children = {
        name: None if child is None else view_of(child, change)
        for name, child in module._modules.items()
    }
    return change(overriding(module, _parameters=dict(module._parameters), _modules=children))  # type: ignore[return-value]


def detached(module: M) -> M:
    """A view through which no gradient reaches the parameters."""

    def detach(view: nn.Module) -> nn.Module:
        for name, parameter in list(view.named_parameters(recurse=False, remove_duplicate=False)):
            view._parameters[name] = nn.Parameter(parameter.detach(), requires_grad=False)
        return view

    return view_of(module, detach)


def _member(view: nn.Module, name: str) -> Any:
    """`nn.Module.__getattr__` would find the parameters and children of the original."""
    for members in (view._parameters, view._modules, view._buffers):
        if name in members:
            return members[name]
    raise AttributeError(f"'{type(view).__name__}' object has no attribute '{name}'")
