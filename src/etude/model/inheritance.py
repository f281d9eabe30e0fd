"""What a model has beside the weights that train, and hands down to each model that is made from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Companion:
    """A tensor that no pass uses, such as one of a layer for speculative decoding."""

    file: str  # within the model's folder
    name: str
    shape: tuple[int, ...]
    dtype: Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class Inherited:
    """The part of an inheritance that is stored as JSON, in a run's record and in its checkpoints."""

    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of most of the weights
    kept_in_fp32: tuple[str, ...] = ()  # how the names of the others end
    files: Mapping[str, Mapping[str, Any] | list[Any]] = field(default_factory=dict)  # of JSON, by name
    companions: tuple[Companion, ...] = ()


class Inheritance(nn.Module):
    """A network's link to the model that it came from: that model's config, type and companion files."""

    def __init__(
        self,
        config: Mapping[str, Any],
        inherited: Inherited,
        read: Callable[[Companion], Tensor] | None = None,
    ) -> None:
        """`read` gives the values of the companions. Without it they are left for a checkpoint to fill."""
        super().__init__()
        self.config, self.inherited = config, inherited
        for index, each in enumerate(inherited.companions):
            dtype = getattr(torch, each.dtype)
            values = read(each).to(dtype, copy=True) if read else torch.empty(each.shape, dtype=dtype)
            self.register_buffer(f"companion_{index}", values)  # so that checkpoints hold it

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """The companions' values, by file and by name."""
        files: dict[str, dict[str, Tensor]] = {}
        for each, values in zip(self.inherited.companions, self.buffers(), strict=True):
            files.setdefault(each.file, {})[each.name] = values
        return files
