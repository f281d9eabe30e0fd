"""The keys and values of the tokens read so far."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.model.layout import Layout, as_bias


class Cache(Protocol):
    def begin(self, layout: Layout) -> Tensor | None:
        """Make ready for the tokens of `layout`, and return their attention bias over the cache."""

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take [rows, kv_heads, width, head_dim] tensors, and return them after all the earlier ones."""


class SharedPrefixCache:
    """The first pass reads one row. Every row of a later pass continues it, and is not kept."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def begin(self, layout: Layout) -> Tensor | None:
        bias = layout.bias()
        if not self._layers:
            return bias
        assert bias is not None
        return F.pad(bias, (self._layers[0][0].size(2), 0))

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            return self._layers.setdefault(layer, (keys, values))
        earlier_keys, earlier_values = (part.expand(len(keys), -1, -1, -1) for part in self._layers[layer])
        return torch.cat([earlier_keys, keys], dim=2), torch.cat([earlier_values, values], dim=2)


class KeyValueCache:
    """For generation. Slot p of a row holds the token at position p, so rows of any lengths share one tensor.

    A row's padding lands just past its end, where later tokens overwrite it before they look.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # [rows, kv_heads, capacity, head_dim]
        self._slots = torch.empty(0)
        self._span = 0

    def begin(self, layout: Layout) -> Tensor | None:
        device = layout.positions.device
        slots = layout.pad(layout.positions)[:, :1] + torch.arange(layout.width, device=device)
        self._slots, self._span = slots[:, None, :, None], int(slots.max()) + 1
        if self._span == layout.width or layout.rows == layout.width == 1:  # plain causal attention
            return None
        return torch.where(torch.arange(self._span, device=device) <= self._slots, 0.0, -torch.inf)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            shape = (*keys.shape[:2], self.capacity, keys.size(3))
            self._layers[layer] = keys.new_zeros(shape), values.new_zeros(shape)
        if self._slots.shape != keys.shape:
            self._slots = self._slots.expand_as(keys)
        all_keys, all_values = self._layers[layer]
        return (
            all_keys.scatter_(2, self._slots, keys).narrow(2, 0, self._span),
            all_values.scatter_(2, self._slots, values).narrow(2, 0, self._span),
        )

    def keep_rows(self, rows: list[int]) -> None:
        self._layers = {layer: (keys[rows], values[rows]) for layer, (keys, values) in self._layers.items()}

    def replace_rows(self, rows: list[int], other: "KeyValueCache") -> None:
        for layer, stored in self._layers.items():
            for own, fresh in zip(stored, other._layers[layer], strict=True):
                own[rows] = fresh


class AppendingCache:
    """For generation in which a token's slot is not its position: filling blanks, or with no end to the text.

    Each pass adds as many tokens to every row. Rows are aligned at their ends.
    """

    def __init__(self, device: torch.device, window: int | None = None) -> None:
        """With relative positions, `window` replaces the model's own limit on distances."""
        self.window = window
        self.places = torch.empty(1, 0, 2, dtype=torch.int64, device=device)  # [rows, slots, 2]
        self._real = torch.empty(1, 0, dtype=torch.bool, device=device)  # [rows, slots]
        self._layers: dict[int, Tensor] = {}  # [rows, slots, 2, kv_heads, head_dim]

    def __len__(self) -> int:
        return self.places.size(1)

    def begin(self, layout: Layout) -> Tensor:
        visible = torch.cat([self._real[:, None].expand(-1, layout.width, -1), layout.visible()], dim=2)
        self.places = torch.cat([self.places, layout.places()], dim=1)
        self._real = F.pad(self._real, (0, layout.width), value=True)
        return as_bias(visible)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.stack([keys, values], dim=1).movedim(3, 1)
        self._layers[layer] = both = torch.cat([self._layers.get(layer, both[:, :0]), both], dim=1)
        return both[:, :, 0].transpose(1, 2), both[:, :, 1].transpose(1, 2)

    def select(
        self, rows: list[int] | slice = slice(None), slots: list[int] | slice = slice(None)
    ) -> "AppendingCache":
        part = AppendingCache(self.places.device, self.window)
        part.places, part._real = self.places[rows][:, slots], self._real[rows][:, slots]
        part._layers = {layer: both[rows][:, slots] for layer, both in self._layers.items()}
        return part

    def last(self, count: int) -> "AppendingCache":
        return self.select(slots=slice(max(0, len(self) - count), None))

    def as_memory(self, slots: list[int]) -> "AppendingCache":
        """Those slots, as the tokens just before position 0."""
        part = self.select(slots=slots)
        part.places[:, :, 0] = torch.arange(-len(slots), 0, device=self.places.device)
        return part

    @staticmethod
    def stack(parts: Sequence["AppendingCache"]) -> "AppendingCache":
        whole, slots = parts[0].select(), max(int(part._real.sum(dim=1).max()) for part in parts)

        def aligned(tensors: list[Tensor]) -> Tensor:
            return torch.cat([F.pad(x, (0, 0) * (x.ndim - 2) + (slots - x.size(1), 0)) for x in tensors])

        whole.places, whole._real = aligned([p.places for p in parts]), aligned([p._real for p in parts])
        whole._layers = {layer: aligned([part._layers[layer] for part in parts]) for layer in whole._layers}
        return whole
