"""Causal attention for rows whose earlier keys are elsewhere: in a cache, or in a row with the same prefix.

Each row's keys are gathered by their indices. What to gather is worked out on the host, once for all layers.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.model.kv_cache import SlotPool
from etude.model.layout import (
    QUERIES_IN_A_BLOCK,
    AttentionLayer,
    Indices,
    KeyIndices,
    Layout,
    as_bias,
    to_device,
)
from etude.ops.attention import attend, attend_varlen
from etude.ops.linear import for_products

_MOST_BLOCKS = 4  # of one row: each gathers the keys again
_KEYS_IN_A_GROUP = {"cpu": 2**12, "mps": 2**15, "cuda": 2**17}
_GATHERING_COST = 8  # gathering a key takes about as long as scoring it for this many queries
_PADDING_ALLOWED, _COST_OF_A_GROUP = 1.4, 2**13


class _Block(NamedTuple):
    """Consecutive queries of one row, and the keys that they see, which end with their own."""

    queries: range  # of the flat tokens
    keys: Indices

    @classmethod
    def cut(cls, rows: KeyIndices, window: int | None, whole: bool) -> Iterator["_Block"]:
        """Yield each row `whole`, or else in blocks that leave out the keys which none of them sees."""
        first = 0
        for keys, count in zip(rows.rows, rows.queries, strict=True):
            earlier = len(keys) - count
            size = (
                count if whole or not (earlier or window) else max(QUERIES_IN_A_BLOCK, count // _MOST_BLOCKS)
            )
            for start in range(0, count, size):
                stop, unseen = min(start + size, count), max(0, earlier + start + 1 - window) if window else 0
                yield cls(range(first + start, first + stop), keys[unseen : earlier + stop])
            first += count


class _Group(NamedTuple):
    """Blocks of similar sizes, which are padded to one and attend together."""

    rows: int
    queries: Tensor | slice  # [rows * queries]
    keys: Tensor | slice  # [rows * keys]
    bias: Tensor | None  # [rows, 1, queries, keys]; None if plain causal attention will do

    @classmethod
    def of(cls, blocks: Sequence[_Block], window: int | None, device: torch.device) -> "_Group":
        """Pad each block with copies of its last query and its last key."""
        queries, keys = _pad([block.queries for block in blocks]), _pad([block.keys for block in blocks])
        counts, lengths = np.array([(len(block.queries), len(block.keys)) for block in blocks]).T
        (rows, width), span, bias = queries.shape, keys.shape[1], None
        is_plain = (counts == lengths).all() or (width == 1 and (lengths == span).all())
        if not is_plain or span > (window or span):
            own = np.minimum((lengths - counts)[:, None] + np.arange(width), lengths[:, None] - 1)
            back = to_device(own, device)[:, :, None] - torch.arange(span, device=device)
            bias = for_products(as_bias((back >= 0) & (back < (window or span))))
        return cls(rows, _selector(queries.ravel(), device), _selector(keys.ravel(), device), bias)

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return [rows * queries, heads * head_dim]."""
        flat = _take(queries, self.queries), _take(keys, self.keys), _take(values, self.keys)
        queries, keys, values = (x.unflatten(0, (self.rows, -1)).transpose(1, 2) for x in flat)
        mixed = attend(queries, keys, values, self.bias, True, layer.active_dropout, layer.scale)
        return mixed.transpose(1, 2).flatten(0, 1).flatten(1)


class GatheredMask(NamedTuple):
    """Attention over gathered keys in padded groups. It works on any device."""

    layout: Layout
    cache: SlotPool | None  # it takes the pass's keys, and has those that are gathered
    groups: list[_Group]
    order: Tensor | slice  # [tokens]: where each one's result is, among those of all the groups

    @classmethod
    def of(cls, layout: Layout, rows: KeyIndices, cache: SlotPool | None) -> "GatheredMask":
        """Return the mask for rows whose keys are at these indices."""
        device, groups, done = layout.positions.device, [], 0
        order = np.empty(sum(rows.queries), np.int64)
        for blocks in _group_by_size(list(_Block.cut(rows, layout.window, whole=False)), device):
            groups.append(_Group.of(blocks, layout.window, device))
            width = max(len(block.queries) for block in blocks)
            for queries, _ in blocks:
                order[queries.start : queries.stop], done = np.arange(done, done + len(queries)), done + width
        return cls(layout, cache, groups, _selector(order, device))

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend with each group in turn, and put the results back in the order of the tokens."""
        if self.cache is not None:
            keys, values = self.cache.store(layer.index, keys, values)
        mixed = [group.attend(layer, queries, keys, values) for group in self.groups]
        return _take(mixed[0] if len(mixed) == 1 else torch.cat(mixed), self.order)


class GatheredVarlenMask(NamedTuple):
    """Attention over gathered keys by FlashAttention's variable-length kernel, with no padding or bias."""

    layout: Layout
    cache: SlotPool | None
    keys: Tensor | slice  # those of each row in turn
    bounds: Tensor  # [rows + 1] of int32, into the queries
    key_runs: tuple[Tensor, int]  # the same for the gathered keys, and the most of one row

    @classmethod
    def of(cls, layout: Layout, rows: KeyIndices, cache: SlotPool | None) -> "GatheredVarlenMask":
        """Return the mask for rows whose keys are at these indices."""
        device = layout.positions.device
        keys = [block.keys for block in _Block.cut(rows, layout.window, whole=True)]
        bounds, key_bounds = (
            to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
            for lengths in (rows.queries, map(len, keys))
        )
        key_runs = key_bounds, max(map(len, keys))
        return cls(layout, cache, _selector(np.concatenate(keys), device), bounds, key_runs)

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend with all the rows in one call."""
        if self.cache is not None:
            keys, values = self.cache.store(layer.index, keys, values)
        layout, keys, values = self.layout, _take(keys, self.keys), _take(values, self.keys)
        options = layout.width, True, layer.active_dropout, layer.scale, layout.window, self.key_runs
        return attend_varlen(queries, keys, values, self.bounds, *options).flatten(1)


def _group_by_size(blocks: list[_Block], device: torch.device) -> Iterator[list[_Block]]:
    """Yield the blocks in few groups, none of which is large or has much padding."""
    group, span, needed = list[_Block](), 0, 0
    for block in sorted(blocks, key=lambda block: (-len(block.queries), -len(block.keys))):
        own = (len(block.queries) + _GATHERING_COST) * len(block.keys)
        if group:
            keys = (len(group) + 1) * max(span, len(block.keys))
            cost = (len(group[0].queries) + _GATHERING_COST) * keys
            if (
                keys > _KEYS_IN_A_GROUP[device.type]
                or cost > _PADDING_ALLOWED * (needed + own) + _COST_OF_A_GROUP
            ):
                yield group
                group, span, needed = [], 0, 0
        group.append(block)
        span, needed = max(span, len(block.keys)), needed + own
    yield group


def _pad(rows: Sequence[range | Indices]) -> Indices:
    padded = np.empty((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)], target[len(row) :] = row, row[-1]
    return padded


def _selector(indices: Indices, device: torch.device) -> Tensor | slice:
    """Return the indices on the device, or if they are consecutive a slice, which needs no copy."""
    is_run = (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_run else to_device(indices, device)


def _take(x: Tensor, selector: Tensor | slice) -> Tensor:
    return x[selector] if isinstance(selector, slice) else x.index_select(0, selector)
