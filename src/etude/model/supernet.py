"""A supernet's sub-models: their shapes, the space that those are drawn from, and their weights.

A sub-model is the supernet's first layers, with the leading features of each weight.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from etude.errors import ConfigError
from etude.model.config import TransformerConfig
from etude.utils.rng import Stream

_BY_HEAD = re.compile(r"attention\.(?:(?:query|key|value)\.\w+|(output)\.weight)$")


class Shape(NamedTuple):
    """The sizes of a sub-model."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    qkv: int  # the size of all the heads together

    @classmethod
    def of(cls, architecture: TransformerConfig) -> "Shape":
        """Return the shape of a whole model."""
        qkv = architecture.heads * architecture.head_dim
        return cls(architecture.layers, architecture.hidden, architecture.ffn, architecture.heads, qkv)

    @classmethod
    def parse(cls, name: str, whole: TransformerConfig) -> "Shape":
        """Parse `layers=3,hidden=128` or the like. Other sizes, and each head's, are as in the `whole`."""
        pairs = [part.strip().partition("=") for part in name.split(",")]
        sizes = {key.strip(): int(value) for key, _, value in pairs if value.strip().isdecimal()}
        if len(sizes) < len(pairs) or not sizes.keys() <= set(cls._fields) or not all(sizes.values()):
            raise ConfigError(f"A shape is some of {'=N,'.join(cls._fields)}=N, each once; not {name!r}.")
        shape = cls.of(whole)._replace(**{"qkv": sizes.get("heads", whole.heads) * whole.head_dim} | sizes)
        for key, size, most in zip(cls._fields, shape, cls.of(whole), strict=True):
            if size > most:
                raise ConfigError(f"The shape has {key}={size}, but the model has {most}.")
        if shape.qkv % shape.heads or shape.qkv > shape.heads * whole.head_dim:
            raise ConfigError(
                f"The shape's qkv={shape.qkv} should be its heads times a size up to {whole.head_dim}."
            )
        return shape

    def __str__(self) -> str:
        return ",".join(f"{key}={size}" for key, size in self._asdict().items())


@dataclass(frozen=True)
class SearchSpace:
    """The sizes that a sub-model may have along each axis, in ascending order."""

    layers: Sequence[int]
    hidden: Sequence[int]
    ffn: Sequence[int]
    attention: Sequence[tuple[int, int]]  # heads and qkv

    @property
    def axes(self) -> tuple[Sequence[object], ...]:
        """The choices of layers, hidden size, feed-forward size and attention, in that order."""
        return self.layers, self.hidden, self.ffn, self.attention

    def at(self, indices: Sequence[int]) -> Shape:
        """Return the shape at these indices into the axes."""
        layers, hidden, ffn, attention = indices
        return Shape(self.layers[layers], self.hidden[hidden], self.ffn[ffn], *self.attention[attention])

    def indices(self, shape: Shape) -> list[int]:
        """Return the shape's index into each axis."""
        return [axis.index(value) for axis, value in zip(self.axes, (*shape[:3], shape[3:]), strict=True)]

    def sample(self, stream: Stream) -> Shape:
        """Draw a shape uniformly."""
        return self.at([stream.fork(index).below(len(axis)) for index, axis in enumerate(self.axes)])

    def interpolate(self, fraction: float) -> Shape:
        """Return the shape this far from the smallest, at 0, to the largest, at 1."""
        return self.at([round(fraction * (len(axis) - 1)) for axis in self.axes])

    def coarsen(self, hidden: int, ffn: int) -> "SearchSpace":
        """Keep only every so many of the hidden and the MLP sizes, counting from the largest."""
        return replace(self, hidden=self.hidden[::-hidden][::-1], ffn=self.ffn[::-ffn][::-1])

    def all_shapes(self) -> NDArray[np.int64]:
        """Return the sizes of every shape, as [shapes, 5]."""
        indices = np.indices([len(axis) for axis in self.axes]).reshape(len(self.axes), -1)
        return np.column_stack([np.array(axis)[own] for axis, own in zip(self.axes, indices, strict=True)])


def slice_parameter(name: str, values: Tensor, shape: torch.Size, head_dims: tuple[int, int]) -> Tensor:
    """Return the leading part of a parameter that has `shape`, taking the leading features of each head."""
    whole, narrow = head_dims
    match = _BY_HEAD.search(name) if narrow < whole else None
    if match:
        axis = 1 if match[1] else 0
        values = values.unflatten(axis, (-1, whole)).narrow(axis + 1, 0, narrow).flatten(axis, axis + 1)
    return values if values.shape == shape else values[tuple(slice(size) for size in shape)]


def call_sliced(small: nn.Module, large: nn.Module, *inputs: Any) -> Any:
    """Call `small` with slices of the weights of `large`, to which the gradients go."""
    whole, narrow = (getattr(getattr(module, "attention", None), "head_dim", 0) for module in (large, small))
    weights = {
        name: slice_parameter(name, large.get_parameter(name), own.shape, (whole, narrow))
        for name, own in small.named_parameters()
    }
    return torch.func.functional_call(small.train(large.training), weights, inputs)
