"""A smaller transformer within a larger one: its first layers, and the leading features of each."""

import re
from typing import Any

import torch
from torch import Tensor, nn

_BY_HEAD = re.compile(r"attention\.(?:(?:query|key|value)\.\w+|(output)\.weight)$")


def sliced(name: str, values: Tensor, shape: torch.Size, head_dims: tuple[int, int]) -> Tensor:
    """The part of a parameter that has `shape`. Of each head, it has the leading features."""
    whole, narrow = head_dims
    if narrow < whole and (match := _BY_HEAD.search(name)):
        axis = 1 if match[1] else 0
        values = values.unflatten(axis, (-1, whole)).narrow(axis + 1, 0, narrow).flatten(axis, axis + 1)
    return values if values.shape == shape else values[tuple(slice(size) for size in shape)]


def run_as(small: nn.Module, large: nn.Module, *inputs: Any) -> Any:
    """Call `small` with slices of the weights of `large`, to which the gradients go."""
    whole, narrow = (getattr(getattr(module, "attention", None), "head_dim", 0) for module in (large, small))
    weights = {
        name: sliced(name, large.get_parameter(name), own.shape, (whole, narrow))
        for name, own in small.named_parameters()
    }
    return torch.func.functional_call(small.train(large.training), weights, inputs)
