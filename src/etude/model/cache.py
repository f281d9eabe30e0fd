"""What a pass attends to from earlier passes: key-value caches, and Transformer-XL's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.model.layout import Layout, Movable, as_bias


class Cache(Protocol):
    """The keys and values of the tokens that earlier passes read."""

    @property
    def is_empty(self) -> bool:
        """Whether no pass has added to it yet."""

    def for_window(self, window: int) -> "Cache":
        """Return its part for the layers with this sliding window, which keeps only what those can see."""

    def begin(self, layout: Layout) -> Tensor | None:
        """Prepare for the tokens of `layout`, and return their attention bias over the cache."""

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take [rows, kv_heads, width, head_dim] tensors, and return them after all the earlier ones."""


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


class KeyValueCache:
    """The usual cache for generation, allocated once.

    Slot p of a row holds the token at position p, so rows of any lengths share one tensor. A row's padding
    lands just past its end, where later tokens overwrite it before they attend to it.

    Layers with a sliding window have a cache of that capacity, in which positions wrap around. Once it has
    wrapped, a pass may add only one token to a row.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # [rows, kv_heads, capacity, head_dim]
        self._windows: dict[int, KeyValueCache] = {}
        self._slots = torch.empty(0)
        self._kept: Tensor | None = None  # of a first pass too wide to keep whole: the column for each slot
        self._span = 0

    @property
    def is_empty(self) -> bool:
        """Whether the prompts are yet to be read."""
        return not self._layers

    def for_window(self, window: int) -> "KeyValueCache":
        """Return the part for layers with this window, which has a slot for each key that they see."""
        return self._windows.setdefault(window, KeyValueCache(min(window, self.capacity)))

    def begin(self, layout: Layout) -> Tensor | None:
        """Note the slots of the new tokens, and return a bias unless plain causal attention will do."""
        device, capacity, self._kept = layout.positions.device, self.capacity, None
        if layout.width > capacity:
            assert self.is_empty
            slots, last = torch.arange(capacity, device=device), layout.pad(layout.positions).amax(1)[:, None]
            self._kept = (last - (last - slots) % capacity).clamp_min(0)[:, None, :, None]
            self._slots, self._span = slots[:, None], capacity
            return None
        positions = layout.pad(layout.positions)[:, :1] + torch.arange(layout.width, device=device)
        positions, end = positions[:, None, :, None], int(positions.max()) + 1
        assert end <= capacity or layout.width == 1
        self._slots, self._span = positions % capacity, min(end, capacity)
        if end == layout.width or layout.rows == layout.width == 1:  # plain causal attention
            return None
        return torch.where(torch.arange(self._span, device=device) <= positions, 0.0, -torch.inf)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write the new keys and values into their slots, and return all slots up to the last in use."""
        if layer not in self._layers:
            shape = (*keys.shape[:2], self.capacity, keys.size(3))
            self._layers[layer] = keys.new_zeros(shape), values.new_zeros(shape)
        if self._kept is not None:
            keys, values = keys.take_along_dim(self._kept, 2), values.take_along_dim(self._kept, 2)
        if self._slots.shape != keys.shape:
            self._slots = self._slots.expand_as(keys)
        all_keys, all_values = self._layers[layer]
        return (
            all_keys.scatter_(2, self._slots, keys).narrow(2, 0, self._span),
            all_values.scatter_(2, self._slots, values).narrow(2, 0, self._span),
        )

    def keep_rows(self, rows: list[int]) -> None:
        """Keep only these rows, in this order. A row may be named more than once."""
        self._layers = {layer: (keys[rows], values[rows]) for layer, (keys, values) in self._layers.items()}
        for part in self._windows.values():
            part.keep_rows(rows)

    def replace_rows(self, rows: list[int], other: "KeyValueCache") -> None:
        """Overwrite these rows with the rows of `other`."""
        for layer, stored in self._layers.items():
            for own, fresh in zip(stored, other._layers[layer], strict=True):
                own[rows] = fresh
        for window, part in self._windows.items():
            part.replace_rows(rows, other.for_window(window))


class AppendingCache:
    """A cache for generation in which a token's slot is not its position: infilling, or a text with no end.

    Each pass appends the same number of tokens to every row. Rows are aligned at their ends.
    """

    def __init__(self, device: torch.device, window: int | None = None) -> None:
        """With relative positions, `window` replaces the model's own limit on distances."""
        self.window = window
        self.places = torch.empty(1, 0, 2, dtype=torch.int64, device=device)  # [rows, slots, 2]
        self._real = torch.empty(1, 0, dtype=torch.bool, device=device)  # [rows, slots]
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
        visible = torch.cat([self._real[:, None].expand(-1, layout.width, -1), layout.visible()], dim=2)
        self.places = torch.cat([self.places, layout.places()], dim=1)
        self._real = F.pad(self._real, (0, layout.width), value=True)
        return as_bias(visible)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append the new keys and values to the layer's, and return them all."""
        both = torch.stack([keys, values], dim=1).movedim(3, 1)
        self._layers[layer] = both = torch.cat([self._layers.get(layer, both[:, :0]), both], dim=1)
        return both[:, :, 0].transpose(1, 2), both[:, :, 1].transpose(1, 2)

    def select(
        self, rows: list[int] | slice = slice(None), slots: list[int] | slice = slice(None)
    ) -> "AppendingCache":
        """Return a cache of only these rows and slots."""
        part = AppendingCache(self.places.device, self.window)
        part.places, part._real = self.places[rows][:, slots], self._real[rows][:, slots]
        part._layers = {layer: both[rows][:, slots] for layer, both in self._layers.items()}
        return part

    def last(self, count: int) -> "AppendingCache":
        """Return a cache of only the last `count` slots."""
        return self.select(slots=slice(max(0, len(self) - count), None))

    def as_memory(self, slots: list[int]) -> "AppendingCache":
        """Return a cache of only these slots, renumbered as the tokens just before position 0."""
        part = self.select(slots=slots)
        part.places[:, :, 0] = torch.arange(-len(slots), 0, device=self.places.device)
        return part

    @staticmethod
    def stack(parts: Sequence["AppendingCache"]) -> "AppendingCache":
        """Join the rows of several caches into one, padding the shorter ones at their starts."""
        whole, slots = parts[0].select(), max(int(part._real.sum(dim=1).max()) for part in parts)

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
