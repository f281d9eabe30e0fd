"""Networks that are built without their weights.

A deferred parameter is on the meta device, and has a source: a function that draws or reads its whole
value. So a process can take its piece of one tensor at a time, and none need hold the model.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from etude.errors import ConfigError

Source = Callable[[], Tensor]
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def build_on_meta(build: Callable[..., ModuleT], *arguments: Any) -> ModuleT:
    with torch.device("meta"):
        return build(*arguments)


def defer(parameter: Any, source: Source) -> None:
    parameter.deferred = source, parameter._version


def set_values(tensor: Tensor, source: Source) -> None:
    """New values for a tensor, deferred or not."""
    if tensor.is_meta:
        defer(tensor, source)
    else:
        tensor.detach().copy_(source())


def get_source(tensor: Any) -> Source:
    """For one that has its values already, a function that returns them."""
    if not tensor.is_meta:
        return tensor.detach().detach
    source, version = tensor.deferred
    if version != tensor._version:
        raise ConfigError(
            "The objective wrote to a network's weights while it was being built, when they had no values. "
            "Do that in before_phase."
        )
    return source


def edit_values(parameter: Tensor, change: Callable[[Tensor], object]) -> None:
    """`change` rewrites the values in place, now or when they are made."""
    source = get_source(parameter)
    if not parameter.is_meta:
        change(source())
        return

    def changed() -> Tensor:
        values = source().to(torch.float32, copy=True)
        change(values)
        return values

    defer(parameter, changed)


def swap_values(parameter: nn.Parameter, values: Tensor) -> None:
    """Make `values` the parameter. It stays the same object, so whatever is tied to it follows."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def filled(module: ModuleT, device: torch.device | str = "cpu") -> ModuleT:
    """With all of its weights, in one process."""
    for parameter in module.parameters():
        if parameter.is_meta:
            values = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            swap_values(parameter, values.copy_(get_source(parameter)()))
    return module.to(device)
