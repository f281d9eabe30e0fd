"""Networks that are built without their weights.

A deferred parameter is on the meta device, and has a source: a function that draws or reads its whole
value. So a rank can take its shard of one tensor at a time, and no rank need hold the whole model.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from etude.errors import ConfigError

Source = Callable[[], Tensor]
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def build_on_meta(build: Callable[..., ModuleT], *arguments: Any) -> ModuleT:
    """Build a module whose parameters take no memory. Each still needs a source."""
    with torch.device("meta"):
        return build(*arguments)


def defer(parameter: Any, source: Source) -> None:
    """Give a parameter on the meta device the source of its values."""
    parameter.deferred = source, parameter._version


def set_values(tensor: Tensor, source: Source) -> None:
    """Give a tensor new values: at once, or as its source if it is deferred."""
    if tensor.is_meta:
        defer(tensor, source)
    else:
        tensor.detach().copy_(source())


def get_source(tensor: Any) -> Source:
    """Return a function that gives the tensor's values, whether or not it is deferred."""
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
    """Have `change` rewrite the values in place: at once, or when they are made if they are deferred."""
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


def materialize(module: ModuleT, device: torch.device | str = "cpu") -> ModuleT:
    """Give a module all of its weights on one device, unsharded, and return it."""
    for parameter in module.parameters():
        if parameter.is_meta:
            values = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            swap_values(parameter, values.copy_(get_source(parameter)()))
    return module.to(device)
