"""Self-attention over flat tokens, and the masks that say who attends to whom.

`Attention` projects queries, keys and values, and hands them to an `AttentionMask`. Each kind of mask is the
description that one kernel takes. It is chosen once a pass, by `choose_mask` or by `RelativePositions`.
"""

from bisect import bisect_right
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from etude.model.cache import AppendingCache, Cache, XLMemory
from etude.model.config import TransformerConfig
from etude.model.layers import BranchOutput, Linear, optional_norm, wave_angles
from etude.model.layout import QUERIES_IN_A_BLOCK, Layout, as_bias, select
from etude.ops.attention import BLOCK, attend, attend_varlen, has_varlen_kernel
from etude.ops.dispatch import eager_on_cpu
from etude.ops.rotary import Rotation, rotate

_WORTHWHILE = 0.7  # a smaller padded view is taken if it leaves at most this share of the scores
_BLOCKS_IN_A_WINDOW = 4  # more would score fewer keys in vain, but each key would get more partial gradients


class AttentionLayer(Protocol):
    """What a mask needs to know of the layer that attends."""

    @property
    def index(self) -> int:
        """The layer's place in the model, under which a cache keeps its keys."""

    @property
    def scale(self) -> float:
        """The factor on the scores."""

    @property
    def active_dropout(self) -> float:
        """The probability of dropping an attention weight."""


class AttentionMask(Protocol):
    """A description of who attends to whom, together with the way to compute attention under it."""

    @property
    def layout(self) -> Layout:
        """The batch's own layout, or the smaller padded view of it that attention runs on."""

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Take [tokens, heads, head_dim] tensors, and return [queries, heads * head_dim]."""


class AttentionContext(NamedTuple):
    """What a block needs beside its input. It is worked out once a pass, for each kind of block."""

    layout: Layout
    mask: AttentionMask
    rotation: Rotation | None = None
    traced: bool = False  # whether this block is to return its `QueriesAndKeys`
    sub_block: nn.Module | None = None  # a smaller block, as which this one is to run


class QueriesAndKeys(NamedTuple):
    """A layer's queries and keys just as they are multiplied, each [tokens, heads, head_dim]."""

    queries: Tensor
    keys: Tensor
    scale: float

    def scores(self, layout: Layout) -> Tensor:
        """Return the attention scores before any mask or softmax, [rows, heads, width, width]."""
        queries, keys = layout.pad_heads(self.queries), layout.pad_heads(self.keys)
        keys = keys.repeat_interleave(queries.size(1) // keys.size(1), dim=1)
        return queries @ keys.mT * self.scale


class Attention(nn.Module):
    """Multi-head self-attention, optionally with grouped queries, QK-norm and rotary positions."""

    def __init__(self, config: TransformerConfig, index: int) -> None:
        super().__init__()
        hidden, head_dim, bias = config.hidden, config.head_dim, config.qkv_bias
        self.index, self.head_dim, self.qk_norm = index, head_dim, config.qk_norm
        self.norms_span_heads = spans = config.qk_norm_spans_heads
        self.dropout, self.scale = config.attention_dropout, config.score_scale
        self.query = Linear(hidden, config.heads * head_dim, bias)
        self.key = Linear(hidden, config.kv_heads * head_dim, bias)
        self.value = Linear(hidden, config.kv_heads * head_dim, bias)
        self.output = BranchOutput(config.heads * head_dim, hidden, config.attention_output_bias)
        relative = config.positions == "relative"
        self.distance = Linear(hidden, config.heads * head_dim, bias=False) if relative else None
        self.query_norm = optional_norm(
            config, config.qk_norm, self.query.out_features if spans else head_dim
        )
        self.key_norm = optional_norm(config, config.qk_norm, self.key.out_features if spans else head_dim)

    @property
    def active_dropout(self) -> float:
        """The probability of dropping an attention weight, which is zero outside training."""
        return self.dropout if self.training else 0.0

    def forward(
        self, x: Tensor, context: AttentionContext, output_positions: Tensor | None
    ) -> tuple[Tensor, QueriesAndKeys | None]:
        """Return the output at `output_positions`, and the queries and keys if the context is `traced`.

        `x` holds the layout's tokens, followed by any XL memory, which gives only keys and values.
        """
        if x.is_cuda and torch.is_autocast_enabled("cuda"):  # or each projection would cast and keep a copy
            x = x.to(torch.get_autocast_dtype("cuda"))
        mask, rotation, tokens = context.mask, context.rotation, context.layout.positions.shape[0]
        query_inputs, query_rotation = x if x.shape[0] == tokens else x[:tokens], rotation
        if output_positions is not None and not context.traced:
            narrowed = narrow_queries(mask, output_positions)
            if narrowed is not None:  # only the output positions need queries
                if rotation is not None:
                    query_rotation = Rotation(rotation.cos[output_positions], rotation.sin[output_positions])
                mask, query_inputs, output_positions = narrowed, select(x, output_positions), None

        by_head = (-1, self.head_dim)
        queries = self.query(query_inputs).unflatten(1, by_head)
        keys = self.key(x).unflatten(1, by_head)
        values = self.value(x).unflatten(1, by_head)
        if self.norms_span_heads:
            queries = self.query_norm(queries.flatten(1)).view_as(queries)
            keys = self.key_norm(keys.flatten(1)).view_as(keys)
        elif self.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation is not None:
            queries, keys = rotate(queries, query_rotation or rotation), rotate(keys, rotation)
        traced = None
        if context.traced:
            traced = QueriesAndKeys(self.gather_heads(queries), self.gather_heads(keys), self.scale)
        return self.output(select(mask.attend(self, queries, keys, values), output_positions)), traced

    def local_heads(self, values: Tensor) -> Tensor:
        """Return this rank's heads of [any, heads, ...]: all of them, except under tensor parallelism."""
        return values

    def gather_heads(self, x: Tensor) -> Tensor:
        """Return all ranks' heads of [tokens, local heads, head_dim]. Tensor parallelism overrides this."""
        return x


def choose_mask(layout: Layout, cache: Cache | None, head_dim: int) -> AttentionMask:
    """Describe the layout's mask in the form that the fastest kernel for it takes."""
    if cache is not None:
        cache = cache.for_window(layout.window) if layout.window else cache
        bias = cache.begin(layout)
        if cache.is_empty and layout.width > (layout.window or layout.width):
            return PrefillMask(layout, choose_mask(layout, None, head_dim), cache)
        return PaddedMask(layout, bias, cache)
    if torch.compiler.is_exporting():  # one graph must serve every length
        return PaddedMask(layout, layout.bias())
    layout = _without_idle_window(layout)
    bounds = layout.varlen_bounds()
    if bounds is not None and has_varlen_kernel(bounds.device, head_dim, layout.window is not None):
        return VarlenMask(layout, bounds)
    layout = _without_idle_window(repack(layout) or layout)
    if layout.window and (sliding := SlidingWindowMask.of(layout)):
        return sliding
    if layout.needs_mask and layout.too_wide_for_whole_mask:
        return BlockwiseMask(layout)
    return PaddedMask(layout, layout.bias())


def _without_idle_window(layout: Layout) -> Layout:
    return replace(layout, window=None) if layout.window and layout.window >= layout.width else layout


class PaddedMask(NamedTuple):
    """Attention over padded rows, with an additive bias. It works for any layout on any device."""

    layout: Layout
    bias: Tensor | None  # [rows, 1, queries, keys]; None if `layout.causal` says it all
    cache: Cache | None = None  # its keys come before the layout's
    query_layout: Layout | None = None  # if only some of the tokens have queries

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Pad the tokens into rows, attend over them and any cached keys, and flatten the result."""
        layout, query_layout = self.layout, self.query_layout or self.layout
        queries = query_layout.pad_heads(queries)
        keys, values = layout.pad_heads(keys), layout.pad_heads(values)
        if self.cache is not None:
            keys, values = self.cache.extend(layer.index, keys, values)
        mixed = attend(queries, keys, values, self.bias, layout.causal, layer.active_dropout, layer.scale)
        return query_layout.unpad_heads(mixed)


class VarlenMask(NamedTuple):
    """Attention within each run of flat tokens, by FlashAttention's variable-length kernel."""

    layout: Layout
    bounds: Tensor  # [runs + 1] of int32

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend over the flat tokens as they are, with no padding and no mask in memory."""
        layout = self.layout
        options = layout.width, layout.causal, layer.active_dropout, layer.scale, layout.window
        return attend_varlen(queries, keys, values, self.bounds, *options).flatten(1)


class SlidingWindowMask(NamedTuple):
    """Attention within a window, at a cost that does not grow with the length of a row.

    The flat tokens are cut into blocks of queries. Each block attends to its own keys, and to as many before
    and after them as a window reaches.
    """

    layout: Layout
    bias: Tensor  # [blocks, 1, queries of a block, keys of a block]
    before: int  # how many of a block's keys come before its first query

    @classmethod
    def of(cls, layout: Layout) -> "SlidingWindowMask | None":
        """Return the mask for a layout with a window, or None if whole rows would have as few keys."""
        assert layout.window is not None
        before, after = layout.window - 1, 0 if layout.causal else layout.window - 1
        block = BLOCK * max(1, (before + after) // (_BLOCKS_IN_A_WINDOW * BLOCK))
        keys = before + block + after
        if keys >= layout.width or not layout.has_plain_runs:
            return None
        runs = F.pad(layout.run_ids(), (before, after + -len(layout.positions) % block), value=-1)
        runs = runs.unfold(0, keys, block)  # [blocks, keys]
        in_window = torch.ones(block, keys, dtype=torch.bool, device=runs.device).triu().tril(before + after)
        visible = in_window & (runs[:, before : before + block, None] == runs[:, None, :])
        return cls(layout, as_bias(visible), before)

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend with each block as a row. The blocks' keys overlap, and are views of one tensor."""
        tokens, (blocks, _, block, seen) = len(queries), self.bias.shape

        def by_block(x: Tensor, before: int, size: int) -> Tensor:  # to [blocks, heads, size, head_dim]
            after = (blocks - 1) * block + size - before - tokens
            return F.pad(x, (0, 0, 0, 0, before, after)).unfold(0, size, block).mT

        keys, values = by_block(keys, self.before, seen), by_block(values, self.before, seen)
        mixed = attend(
            by_block(queries, 0, block), keys, values, self.bias, False, layer.active_dropout, layer.scale
        )
        return mixed.transpose(1, 2).flatten(0, 1)[:tokens].flatten(1)


class PrefillMask(NamedTuple):
    """Attention in the first pass over a cache, which only has to store the keys and values."""

    layout: Layout
    uncached: AttentionMask
    cache: Cache

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the keys and values, and attend as if there were no cache."""
        self.cache.extend(layer.index, self.layout.pad_heads(keys), self.layout.pad_heads(values))
        return self.uncached.attend(layer, queries, keys, values)


class BlockwiseMask(NamedTuple):
    """Attention over long padded rows, in linear memory: it masks one block of queries at a time."""

    layout: Layout

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Pad the tokens into rows, and attend with the mask of one block of queries at a time."""
        layout = self.layout
        queries, keys, values = map(layout.pad_heads, (queries, keys, values))
        columns = torch.arange(layout.width, device=queries.device).expand(layout.rows, -1)
        # No query sees beyond itself or the longest prefix, so the keys after both are left out.
        seen_by_all = 0 if layout.causal else layout.width
        if layout.prefixes is not None:
            seen_by_all = max(seen_by_all, int(layout.prefixes.max()))
        mixed = values.new_empty(queries.shape)
        # The largest mask comes first, so that each later one fits in the memory that was just freed.
        for start in reversed(range(0, layout.width, QUERIES_IN_A_BLOCK)):
            block = slice(start, start + QUERIES_IN_A_BLOCK)
            seen = slice(max(block.stop, seen_by_all))
            bias = as_bias(layout.visible(columns[:, block])[:, :, seen])
            inputs = queries[:, :, block], keys[:, :, seen], values[:, :, seen]
            mixed[:, :, block] = attend(*inputs, bias, False, layer.active_dropout, layer.scale)
        return layout.unpad_heads(mixed)


class RelativeMask(NamedTuple):
    """Attention over padded rows, whose scores have a term for the distance from query to key."""

    layout: Layout
    bias: Tensor  # [rows, 1, queries, keys]
    cache: Cache | None
    encodings: Tensor  # [distances, hidden]: the sinusoids of each distance
    distances: Tensor  # [rows, 1, queries, keys]: indices into the encodings
    query_biases: Tensor  # [2, heads, 1, head_dim]: for scoring content, and for scoring distance

    def attend(self, layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend as Transformer-XL does, over the rows and any memory or cached keys before them."""
        assert isinstance(layer, Attention) and layer.distance is not None
        layout = self.layout
        pad = layout.pad_heads if keys.shape[0] == queries.shape[0] else partial(_pad_with_memory, layout)
        queries, keys, values = layout.pad_heads(queries), pad(keys), pad(values)
        if self.cache is not None:
            keys, values = self.cache.extend(layer.index, keys, values)
        for_content, for_distance = layer.local_heads(self.query_biases).to(queries.dtype)
        encoded = layer.distance(self.encodings).unflatten(1, (-1, layer.head_dim))  # [distances, heads, dim]
        by_distance = (queries + for_distance) @ (encoded * layer.head_dim**-0.5).permute(1, 2, 0)
        bias = by_distance.gather(3, self.distances.expand(-1, queries.size(1), -1, -1)).add_(self.bias)
        mixed = attend(queries + for_content, keys, values, bias, layout.causal, layer.active_dropout)
        return layout.unpad_heads(mixed)


def _pad_with_memory(layout: Layout, x: Tensor) -> Tensor:
    """Turn [tokens + rows * memory, heads, head_dim] into [rows, heads, memory + width, head_dim]."""
    own, earlier = x.split([len(layout.positions), len(x) - len(layout.positions)])
    return torch.cat([earlier.unflatten(0, (layout.rows, -1)).transpose(1, 2), layout.pad_heads(own)], dim=2)


class RelativePositions(nn.Module):
    """The part of Transformer-XL's relative positions (Dai et al., 2019) that all the layers share."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.architecture = config
        self.bias = nn.Parameter(torch.zeros(2 * config.heads * config.head_dim))

    def forward(self, layout: Layout, cache: Cache | None, memory: XLMemory | None) -> RelativeMask:
        """Return the mask of one pass. It also hides the keys that are too far back."""
        config, window = self.architecture, self.architecture.context
        if cache is not None:
            assert isinstance(cache, AppendingCache), "no other cache knows where its keys were"
            bias, keys, window = cache.begin(layout), cache.places, cache.window or window
        elif memory is not None:
            bias, keys = memory.bias(layout), memory.places(layout)
        else:
            bias, keys = as_bias(layout.visible()), layout.places()
        queries, keys = layout.places()[:, None, :, None], keys[:, None, None]
        distances = queries[..., 0] - keys[..., 0]
        if layout.span_positions is not None:  # a span's tokens all stand where its mask does
            distances = torch.where(distances == 0, queries[..., 1] - keys[..., 1], distances)
        least = 0 if layout.causal and not config.span_positions else 1 - window
        angles = wave_angles(torch.arange(least, window, device=keys.device), config.hidden)
        return RelativeMask(
            layout,
            bias.masked_fill_(distances >= window, -torch.inf),
            cache,
            encodings=torch.cat([angles.sin(), angles.cos()], dim=1).to(self.bias.dtype),
            distances=distances.clamp(least, window - 1) - least,
            query_biases=self.bias.view(2, config.heads, 1, -1),
        )


# A CPU has no kernel for flat tokens, so it gains from the smaller padded views below. They are chosen from
# the values in each batch, which on an accelerator would make the host wait.


def repack(layout: Layout) -> Layout | None:
    """Pack the layout's runs of tokens into rows as wide as the longest. Return None if that saves little."""
    bounds = layout.varlen_bounds()
    if bounds is None or not eager_on_cpu(bounds):
        return None
    lengths = np.diff(bounds.numpy())
    width, starts = int(lengths.max()), _packed_starts(lengths)
    rows = int(starts.max()) // width + 1
    if rows * width**2 > _WORTHWHILE * layout.rows * layout.width**2:
        return None
    run = np.repeat(np.arange(len(lengths)), lengths)
    slots = np.arange(len(run)) + (starts - bounds.numpy()[:-1])[run]
    segments = np.full((rows, width), -1)
    segments.flat[slots] = run
    return replace(
        layout, rows=rows, width=width, slots=torch.from_numpy(slots), segments=torch.from_numpy(segments)
    )


def _packed_starts(lengths: NDArray[np.int32]) -> NDArray[np.int64]:
    """Return the slot where each run starts, when each row in turn takes the longest runs that still fit."""
    waiting, starts = np.argsort(lengths, kind="stable").tolist(), np.empty(len(lengths), np.int64)
    sizes: list[int] = lengths[waiting].tolist()
    width, slot = sizes[-1], 0
    while sizes:
        room = width - slot % width
        if fitting := bisect_right(sizes, room):
            starts[waiting.pop(fitting - 1)] = slot
            slot += sizes.pop(fitting - 1)
        else:
            slot += room
    return starts


def narrow_queries(mask: AttentionMask, positions: Tensor) -> PaddedMask | None:
    """Return the mask for queries at only these positions, or None if that is impossible or saves little."""
    if not (
        isinstance(mask, PaddedMask) and mask.cache is None and eager_on_cpu(positions) and len(positions)
    ):
        return None
    layout, bias = mask.layout, mask.bias
    key_slots = positions if layout.slots is None else layout.slots[positions]
    rows, order = (key_slots // layout.width).sort(stable=True)
    ranks = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
    width = max(2, int(ranks.max()) + 1)  # a layout of width 1 has a token in every row
    if width > _WORTHWHILE * layout.width:
        return None
    slots = torch.empty_like(key_slots).index_copy_(0, order, rows * width + ranks)
    query_layout = Layout(layout.rows, width, layout.positions[positions], layout.causal, slots)
    if bias is not None or layout.causal:
        if width > QUERIES_IN_A_BLOCK and layout.too_wide_for_whole_mask:
            return None  # their part of the mask would be quadratic too
        columns = query_layout.pad(key_slots % layout.width)  # padding sees what its row's first token does
        if bias is None:
            bias = as_bias(layout.visible(columns))
        else:
            bias = bias[torch.arange(layout.rows)[:, None], 0, columns][:, None]
    return PaddedMask(layout, bias, query_layout=query_layout)
