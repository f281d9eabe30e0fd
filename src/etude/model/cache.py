"""What a pass attends to from earlier passes: caches in padded rows, and Transformer-XL's memory.

The usual cache of generation is in `kv_cache.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.model.kv_cache import KeyValueCache
from etude.model.layout import Layout, Movable, as_bias, to_device


class PaddedCache(Protocol):
    """The keys and values of the tokens that earlier passes read, in padded rows."""

    @property
    def is_empty(self) -> bool:
        """Whether no pass has added to it yet."""

    def for_window(self, window: int) -> "PaddedCache":
        """Return its part for the layers with this sliding window, which keeps only what those can see."""

    def begin(self, layout: Layout) -> Tensor | None:
        """Prepare for the tokens of `layout`, and return their attention bias over the cache."""

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take [rows, kv_heads, width, head_dim] tensors, and return them after all the earlier ones."""


Cache = KeyValueCache | PaddedCache


class SharedPrefixCache:
    """One prefix, which the first pass reads. Each row of a later pass continues it, and is not kept."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._windows: dict[int, SharedPrefixCache] = {}
        self._kept = range(0)  # the prefix's positions that later rows may see

    @property
    def is_empty(self) -> bool:
        """Whether the prefix is yet to be read."""
        return not self._layers

    def for_window(self, window: int) -> "SharedPrefixCache":
        """Return the part for layers with this window, which keeps only the end of the prefix."""
        return self._windows.setdefault(window, SharedPrefixCache())

    def begin(self, layout: Layout) -> Tensor | None:
        """Return no bias for the prefix, and for later rows their own, widened to show them the prefix."""
        if self.is_empty:
            self._kept = range(layout.width)[-layout.window if layout.window else 0 :]
            return None
        visible = F.pad(layout.visible(), (len(self._kept), 0), value=True)
        if layout.window:
            kept = torch.arange(self._kept.start, self._kept.stop, device=visible.device)
            visible[:, :, : len(kept)] = layout.pad(layout.positions)[:, :, None] < kept + layout.window
        return as_bias(visible)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Keep the first pass's keys and values, and put them before those of each later row."""
        if layer not in self._layers:
            first = self._kept.start
            self._layers[layer] = keys[:, :, first:].contiguous(), values[:, :, first:].contiguous()
            return keys, values
        earlier_keys, earlier_values = (part.expand(len(keys), -1, -1, -1) for part in self._layers[layer])
        return torch.cat([earlier_keys, keys], dim=2), torch.cat([earlier_values, values], dim=2)


class AppendingCache:
    """A cache for generation in which a token's slot is not its position: infilling, or a text with no end.

    Each pass appends the same number of tokens to every row. Rows are aligned at their ends.
    """

    def __init__(self, device: torch.device, window: int | None = None) -> None:
        """With relative positions, `window` replaces the model's own limit on distances."""
        self.window = window
        self.places = torch.empty(1, 0, 2, dtype=torch.int64, device=device)  # [rows, slots, 2]
        self._real = torch.empty(1, 0, dtype=torch.bool)  # [rows, slots], on the host
        self._layers: dict[int, Tensor] = {}  # [rows, slots, 2, kv_heads, head_dim]

    def __len__(self) -> int:
        return self.places.size(1)

    @property
    def is_empty(self) -> bool:
        """Whether it has no slots."""
        return not len(self)

    def for_window(self, window: int) -> "AppendingCache":
        """Refuse, since no model that needs this cache has a sliding window."""
        raise NotImplementedError

    def begin(self, layout: Layout) -> Tensor:
        """Return a bias that shows the new tokens the cached ones, and each other as the layout says."""
        real = to_device(self._real.numpy(), self.places.device)
        visible = torch.cat([real[:, None].expand(-1, layout.width, -1), layout.visible()], dim=2)
        self.places = torch.cat([self.places, layout.places()], dim=1)
        self._real = F.pad(self._real, (0, layout.width), value=True)
        return as_bias(visible)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append the new keys and values to the layer's, and return them all."""
        both = torch.stack([keys, values], dim=1).movedim(3, 1)
        self._layers[layer] = both = torch.cat([self._layers.get(layer, both[:, :0]), both], dim=1)
        return both[:, :, 0].transpose(1, 2), both[:, :, 1].transpose(1, 2)

    def keep_rows(self, rows: list[int]) -> "AppendingCache":
        """Return a cache of only these rows."""
        return self._select(0, slice(None) if rows == list(range(len(self._real))) else rows)

    def _select(self, dim: int, chosen: list[int] | slice) -> "AppendingCache":
        part, before = AppendingCache(self.places.device, self.window), dim * (slice(None),)
        there = (
            to_device(np.array(chosen, np.int64), part.places.device) if isinstance(chosen, list) else chosen
        )
        part.places, part._real = self.places[*before, there], self._real[*before, chosen]
        part._layers = {layer: both[*before, there] for layer, both in self._layers.items()}
        return part

    def last(self, count: int) -> "AppendingCache":
        """Return a cache of only the last `count` slots."""
        return self._select(1, slice(max(0, len(self) - count), None))

    def as_memory(self, slots: list[int]) -> "AppendingCache":
        """Return a cache of only these slots, renumbered as the tokens just before position 0."""
        part = self._select(1, slots)
        part.places[:, :, 0] = torch.arange(-len(slots), 0, device=self.places.device)
        return part

    @staticmethod
    def stack(parts: Sequence["AppendingCache"]) -> "AppendingCache":
        """Join the rows of several caches into one, padding the shorter ones at their starts."""
        whole, slots = parts[0].last(0), max(int(part._real.sum(dim=1).max()) for part in parts)

        def aligned(tensors: list[Tensor]) -> Tensor:
            return torch.cat([F.pad(x, (0, 0) * (x.ndim - 2) + (slots - x.size(1), 0)) for x in tensors])

        whole.places, whole._real = aligned([p.places for p in parts]), aligned([p._real for p in parts])
        whole._layers = {layer: aligned([part._layers[layer] for part in parts]) for layer in whole._layers}
        return whole


@dataclass(frozen=True)
class MemoryUpdate(Movable):
    """How a batch reads one memory and makes the next. `data.collate.collate_segments` builds it."""

    sees_memory: Tensor  # [tokens]: whether each belongs to the document in memory
    sources: Tensor  # [rows * size]: the next memory, as indices into the tokens followed by the old memory
    added: Tensor  # [rows]: how many of the tokens belong to the row's last document
    resets: Tensor  # [rows]: whether that document began in this batch


class XLMemory:
    """The memory that one pass attends to. It also records the memory for the next pass."""

    def __init__(self, states: Tensor, lengths: Tensor, update: MemoryUpdate) -> None:
        """`states` is [rows, layers, size, hidden]. A row's last `lengths` slots hold its document."""
        self._states, self._lengths, self._update = states, lengths, update
        self._size = states.size(2)
        self._next: list[Tensor] = []

    def bias(self, layout: Layout) -> Tensor:
        """Return the attention bias over the memory followed by the segment."""
        filled = torch.arange(self._size, 0, -1, device=self._lengths.device) <= self._lengths[:, None, None]
        in_memory = filled & layout.pad(self._update.sees_memory)[:, :, None]
        return as_bias(torch.cat([in_memory, layout.visible()], dim=2))

    def places(self, layout: Layout) -> Tensor:
        """Return `Layout.places` for the memory followed by the segment."""
        places = F.pad(layout.places(), (0, 0, self._size, 0))
        places[:, : self._size, 0] = torch.arange(-self._size, 0, device=places.device)
        return places

    def exchange(self, layer: int, inputs: Tensor) -> Tensor:
        """Record a block's inputs for the next segment, and return earlier ones: [rows * size, hidden]."""
        earlier = self._states[:, layer].flatten(0, 1)
        kept = torch.cat([inputs.detach(), earlier]).index_select(0, self._update.sources)
        self._next.append(kept.unflatten(0, (-1, self._size)))
        return earlier

    def next_state(self) -> tuple[Tensor, Tensor]:
        """Return the states and lengths for the next pass."""
        lengths = self._lengths.masked_fill(self._update.resets, 0) + self._update.added
        return torch.stack(self._next, dim=1), lengths.clamp_max(self._size)
