"""The key-value cache of generation, in which rows come and go, and share the prefixes that they have.

A layer's keys and values lie in numbered slots, and a row is a list of slots, as in PagedAttention (Kwon et
al., 2023) with pages of one token. So nothing is copied when a row leaves, joins, or begins as another does.
All the bookkeeping is on the host, and never waits for the device.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.model.layout import Indices, KeyIndices, Layout, to_device
from etude.model.prefixes import PrefixIndex, continuing_layout

_TOKENS_IN_A_PASS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
_NO_SLOTS = np.empty(0, np.int64)
_FREED = -1
GROWTH = 1.5  # when a pool grows, it takes this many slots for each one in use


class _Extension(NamedTuple):
    """The tokens that one pass adds to a row."""

    row: Hashable
    source: Hashable  # the row that has its first `start` tokens: itself, unless it has just joined
    start: int
    length: int


class CachedPass(NamedTuple):
    """The input of one pass over a cache."""

    layout: Layout
    tokens: Tensor
    output_positions: Tensor  # the last token of each row that the pass completes


class SlotPool:
    """The slots of all the layers that have one size of window, or that have none."""

    def __init__(self, window: int | None) -> None:
        self._window, self.capacity = window, 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # [capacity, kv_heads, head_dim]
        self._slots: dict[Hashable, Indices] = {}  # of each row, by position
        self._shared: dict[Hashable, int] = {}  # how many tokens each row took from another
        self._free, self._written = _NO_SLOTS, torch.empty(0)

    def begin(self, extensions: Sequence[_Extension], device: torch.device) -> KeyIndices:
        """Give each new token a slot, and return where the keys of each row are."""
        lengths = [each.length for each in extensions]
        if len(self._free) < sum(lengths):
            self._reclaim(sum(lengths), extensions)
        taken, self._free = np.split(self._free, [sum(lengths)])
        for (row, source, start, _), own in zip(
            extensions, np.split(taken, np.cumsum(lengths)), strict=False
        ):
            self._slots[row] = np.concatenate([self._slots.get(source, _NO_SLOTS)[:start], own])
            self._shared.setdefault(row, start)
        self._written = to_device(taken, device)
        return KeyIndices([self._slots[each.row] for each in extensions], lengths)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write a pass's [tokens, kv_heads, head_dim] to their slots, and return those of all the slots."""
        stored = self._layers.get(layer) or (values[:0], values[:0])
        if len(stored[0]) < self.capacity:
            grown = values.new_empty(2, self.capacity, *values.shape[1:])
            grown[0, : len(stored[0])], grown[1, : len(stored[0])] = stored
            stored = self._layers[layer] = grown[0], grown[1]
        stored[0].index_copy_(0, self._written, keys.to(values.dtype))
        stored[1].index_copy_(0, self._written, values)
        return stored

    def can_continue(self, row: Hashable, length: int) -> bool:
        """Return whether it still has the keys that a token sees after the first `length` of a row."""
        return _FREED not in self._slots.get(row, _NO_SLOTS)[self._seen_after(length)]

    def drop(self, row: Hashable) -> None:
        """Forget a row. Its slots are reclaimed once no other row has them."""
        del self._slots[row], self._shared[row]

    def _seen_after(self, length: int) -> slice:
        return slice(max(0, length + 1 - self._window) if self._window else 0, length)

    def _reclaim(self, needed: int, extensions: Sequence[_Extension]) -> None:
        """Free the slots that no row will read again, and add more if that leaves few to spare."""
        used = np.zeros(self.capacity + 1, np.bool_)  # the last stands for `_FREED`
        for row, slots in self._slots.items():
            # Outside a window, a prefix that was shared once is kept for the rows that are yet to join.
            used[slots[self._seen_after(len(slots))]] = used[slots[: self._shared[row]]] = True
        for row, source, start, _ in extensions:
            if source != row:
                used[self._slots.get(source, _NO_SLOTS)[:start]] = True
        for slots in self._slots.values():
            slots[~used[slots]] = _FREED
        free, wanted = np.flatnonzero(~used[:-1]), int(used[:-1].sum()) + needed
        capacity = self.capacity if 1.25 * wanted <= self.capacity else int(GROWTH * wanted)
        self._free, self.capacity = np.concatenate([free, np.arange(self.capacity, capacity)]), capacity


class KeyValueCache:
    """Remembers what a model has read of some growing rows, and plans the passes that read the rest."""

    def __init__(self, device: torch.device, rotary_switch: int | None = None) -> None:
        """A row longer than `rotary_switch` has other keys than it had before, for all of its tokens."""
        self._device, self._switch = device, rotary_switch or 0
        self._pools: dict[int | None, SlotPool] = {}
        self._read: dict[Hashable, int] = {}  # how many tokens of each row
        self._prompts = {is_long: PrefixIndex[Hashable]() for is_long in (False, True)}
        self._extensions: list[_Extension] = []

    def for_window(self, window: int | None) -> SlotPool:
        """Return the slots of the layers with this sliding window, which keep only what those can see."""
        return self._pools.setdefault(window, SlotPool(window))

    def begin(self, window: int | None) -> KeyIndices:
        """Prepare the layers with this window for the present pass, and return where their keys are."""
        return self.for_window(window).begin(self._extensions, self._device)

    def passes(self, rows: Mapping[Hashable, list[int]]) -> Iterator[CachedPass]:
        """Yield the passes that read what is new in `rows`, each of which must be run before the next.

        A row is known by its key, and has at least one new token. Rows that are not named again are dropped,
        after the new rows have taken from them any prefix that they share.
        """
        named = {(key, len(tokens) > self._switch): tokens for key, tokens in rows.items()}
        room = most = _TOKENS_IN_A_PASS[self._device.type]
        self._extensions = []
        for row, tokens in named.items():
            source, start = (row, self._read[row]) if row in self._read else self._join(row, tokens, row[1])
            while start < len(tokens):
                # A model tells that a row is long by the last position that the pass has of it.
                least = self._switch + 1 - start if row[1] else 1
                length = min(len(tokens) - start, max(room, least))
                self._extensions.append(_Extension(row, source, start, length))
                source, start, room = row, start + length, room - length
                self._read[row] = start
                if room <= 0:
                    yield self._describe_pass(named)
                    self._extensions, room = [], most
        if self._extensions:
            yield self._describe_pass(named)
        self._keep(named)

    def _join(self, row: Hashable, tokens: list[int], is_long: bool) -> tuple[Hashable, int]:
        """Return the row that a new one takes its first tokens from, and how many. It reads its own last."""
        source, shared = self._prompts[is_long].add(row, list(tokens))
        shared = min(shared, len(tokens) - 1)
        # A row that joined in this same pass has no slots yet. The keys that it lacks are its own source's.
        sources = {each.row: each.source for each in self._extensions if each.row != each.source}
        origin = source
        while origin in sources:
            origin = sources[origin]
        is_held = all(pool.can_continue(origin, shared) for pool in self._pools.values())
        return (source, shared) if shared and is_held else (row, 0)

    def _describe_pass(self, rows: Mapping[Any, list[int]]) -> CachedPass:
        _, _, starts, lengths = zip(*self._extensions, strict=True)
        parts = [rows[row][start : start + length] for row, _, start, length in self._extensions]
        completes = [start + length == len(rows[row]) for row, _, start, length in self._extensions]
        tokens, last = np.concatenate(parts), (np.cumsum(lengths) - 1)[completes]
        layout = continuing_layout(starts, lengths).to(self._device)
        return CachedPass(layout, to_device(tokens, self._device), to_device(last, self._device))

    def _keep(self, rows: Mapping[Any, list[int]]) -> None:
        for row in [row for row in self._read if row not in rows]:
            del self._read[row]
            for pool in self._pools.values():
                pool.drop(row)
        for prompts in self._prompts.values():
            prompts.keep(self._read)
