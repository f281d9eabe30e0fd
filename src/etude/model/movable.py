"""Moving a dataclass of tensors to a device."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Movable:
    def to(self, device: torch.device) -> Self:
        if device.type == "cpu":
            return self
        return replace(
            self, **{field.name: _move(getattr(self, field.name), device) for field in fields(self)}
        )


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor) and device.type == "cuda" and value.device.type == "cpu":
        return value.pin_memory().to(device, non_blocking=True)  # a pageable copy would wait for the GPU
    return value.to(device) if isinstance(value, Tensor | Movable) else value
