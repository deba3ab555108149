"""The user's own encoders, built from the factories that the config names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dreamer.errors import DreamerError, suggest
from dreamer.models.layers import forbid_tracing
from dreamer.settings.imports import imported
from dreamer.spaces import Field, Spaces

EXAMPLE_ROWS = 2


class UserPart(nn.Module):
    """Holds a module that is not ours: it is never traced or copied, and runs in plain torch."""

    def __init__(self, key: str, factory: str, argument: Any) -> None:
        super().__init__()
        self.setting, device = f"{key}={factory}", torch.get_default_device()
        with torch.device("cpu"):  # Where pretrained weights expect to be loaded.
            module = imported(factory, key)(argument)
        if not isinstance(module, nn.Module):
            raise DreamerError(
                f"{self.setting} must return a torch.nn.Module, not a {type(module).__name__}."
            )
        self.module, self._device = module, device

    def settle(self) -> None:
        """Move to the agent's device, in the dense float32 that the optimiser and kernels take."""
        self.module.to(self._device, torch.float32)
        for tensor in (*self.parameters(), *self.buffers()):
            tensor.data = tensor.data.contiguous()


class UserEncoder(UserPart):
    """Maps one observation key to [N, outputs], with the module that `factory(shape)` returns."""

    def __init__(self, factory: str, field: Field, spaces: Spaces) -> None:
        shape = user_shape(field)
        super().__init__(f"model.encoders.{field.name()}", factory, shape)
        self.field, self._columns = field, spaces.columns(field)
        dtype = torch.int64 if field.kind == "category" else torch.float32
        with torch.device("cpu"), torch.no_grad(), evaluating(self):
            try:
                output = self.module.float()(torch.zeros(EXAMPLE_ROWS, *shape, dtype=dtype))
            except RuntimeError as error:
                raise DreamerError(
                    f"{self.setting} cannot read {dtype} of shape {['N', *shape]}: {error}"
                ) from error
        if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == EXAMPLE_ROWS):
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise DreamerError(
                f"{self.setting} must give one tensor [N, size], but gave {found} for "
                f"N = {EXAMPLE_ROWS}. End it with torch.nn.Flatten(), or with a pooling."
            )
        self.outputs = output.shape[1]
        self.settle()

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        forbid_tracing(observation[self.field.kind])
        return self.module(unpack(observation, self.field, self._columns))


def build_user_encoders(factories: Mapping[str, str], spaces: Spaces) -> nn.ModuleList:
    fields = read_fields(spaces)
    for key in factories.keys() - fields.keys():
        raise DreamerError(f"model.encoders: '{key}' is not observed. {suggest(key, fields)}")
    return nn.ModuleList(
        UserEncoder(factories[key], field, spaces)
        for key, field in fields.items()
        if key in factories
    )


def user_shape(field: Field) -> tuple[int, ...]:
    return (field.channels, *field.stored_size) if field.kind == "image" else field.shape


def unpack(observation: Mapping[str, Tensor], field: Field, columns: slice) -> Tensor:
    """A copy [..., *user_shape] of one key: numbers as given, classes from 0, pixels to 1."""
    packed = observation[field.kind][..., columns]
    if field.kind == "image":
        return packed.movedim(-1, -3).contiguous() / 255
    values = packed.reshape(*packed.shape[:-1], *field.shape)
    return values.to(torch.int64 if field.kind == "category" else torch.float32, copy=True)


def user_parts(module: nn.Module) -> list[UserPart]:
    return [part for part in module.modules() if isinstance(part, UserPart)]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Without dropout or batch statistics. Each part then returns to the mode that it had."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


def read_fields(spaces: Spaces) -> dict[str, Field]:
    return {field.name(): field for field in spaces.observations if field.kind != "excluded"}
