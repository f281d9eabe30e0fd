"""Self-attention over flat tokens.

Smaller padded views for attention on a CPU, which has no kernel for flat tokens. Each is chosen from
its batch alone. On an accelerator, that would make the host wait.

Transformer-XL's relative positions (Dai et al., 2019).
"""

from bisect import bisect_right
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from etude.model.cache import Cache
from etude.model.config import TransformerConfig
from etude.model.layers import BranchOutput, Linear, make_norm, wave_angles
from etude.model.layout import QUERIES_IN_A_BLOCK, Layout, as_bias, select
from etude.ops.attention import attend, attend_varlen
from etude.ops.dispatch import eager_on_cpu
from etude.ops.layers import Rotation, rotate

_WORTHWHILE = 0.7  # the share of the scores that are left


def repack(layout: Layout) -> Layout | None:
    """Its runs of tokens, packed into rows as wide as the longest. None if that would save little."""
    if (bounds := layout.runs()) is None or not eager_on_cpu(bounds):
        return None
    lengths = np.diff(bounds.numpy())
    width, starts = int(lengths.max()), _packed(lengths)
    rows = int(starts.max()) // width + 1
    if rows * width**2 > _WORTHWHILE * layout.rows * layout.width**2:
        return None
    run = np.repeat(np.arange(len(lengths)), lengths)
    slots = np.arange(len(run)) + (starts - bounds.numpy()[:-1])[run]
    segments = np.full(rows * width, -1)
    segments[slots] = run
    return replace(
        layout,
        rows=rows,
        width=width,
        slots=torch.from_numpy(slots),
        segments=torch.from_numpy(segments.reshape(rows, width)),
    )


def _packed(lengths: NDArray[np.int32]) -> NDArray[np.int64]:
    """Where each starts, when each row in turn takes the longest runs that still fit."""
    waiting, starts = np.argsort(lengths, kind="stable").tolist(), np.empty(len(lengths), np.int64)
    sizes: list[int] = lengths[waiting].tolist()
    width, at = sizes[-1], 0
    while sizes:
        if fitting := bisect_right(sizes, room := width - at % width):
            starts[waiting.pop(fitting - 1)] = at
            at += sizes.pop(fitting - 1)
        else:
            at += room
    return starts


def narrow_queries(
    layout: Layout, bias: Tensor | None, wanted: Tensor
) -> tuple[Layout, Tensor | None] | None:
    """A view of the `wanted` tokens as queries, and their part of the bias. None if that saves little."""
    if not (eager_on_cpu(wanted) and len(wanted)):
        return None
    places = wanted if layout.slots is None else layout.slots[wanted]
    rows, order = (places // layout.width).sort(stable=True)
    ranks = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
    width = max(2, int(ranks.max()) + 1)  # a layout of width 1 has a token in every row
    if width > _WORTHWHILE * layout.width:
        return None
    slots = torch.empty_like(places).index_copy_(0, order, rows * width + ranks)
    view = Layout(layout.rows, width, layout.positions[wanted], layout.causal, slots)
    if bias is None and not layout.causal:
        return view, None
    if width > QUERIES_IN_A_BLOCK and layout.too_wide_for_whole_mask:
        return None  # their part of the mask would be quadratic too
    columns = view.pad(places % layout.width)  # padding asks as the first token of its row does
    if bias is None:
        return view, as_bias(layout.visible(columns))
    return view, bias[torch.arange(layout.rows)[:, None], 0, columns][:, None]


class Distances(NamedTuple):
    waves: Tensor  # [distances, hidden]
    between: Tensor  # [rows, 1, queries, keys], into the distances
    query_biases: Tensor  # [2, heads, 1, head_dim]: for scoring content, and for scoring distance


class RelativePositions(nn.Module):
    """What all the layers share."""

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__()
        self.architecture = architecture
        self.bias = nn.Parameter(torch.zeros(2 * architecture.heads * architecture.head_dim))

    def forward(self, layout: Layout, keys: Tensor, window: int) -> tuple[Distances, Tensor]:
        """keys: [rows, keys, 2] of places. Also gives [rows, 1, queries, keys]: which are near enough."""
        architecture, queries = self.architecture, layout.places()[:, None, :, None]
        distances = queries[..., 0] - keys[:, None, None, :, 0]
        if layout.span_positions is not None:  # a span's tokens all stand where its mask does
            distances = torch.where(distances == 0, queries[..., 1] - keys[:, None, None, :, 1], distances)
        least = 0 if layout.causal and not architecture.span_positions else 1 - window
        angles = wave_angles(torch.arange(least, window, device=keys.device), architecture.hidden)
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(self.bias.dtype)
        biases = self.bias.view(2, architecture.heads, 1, -1)
        return Distances(waves, distances.clamp(least, window - 1) - least, biases), distances < window


def position_scores(queries: Tensor, encoded: Tensor, between: Tensor, bias: Tensor | None) -> Tensor:
    """queries: [rows, heads, width, head_dim]; encoded: [distances, heads, head_dim]. Added to `bias`."""
    by_distance = queries @ (encoded * queries.size(-1) ** -0.5).permute(1, 2, 0)
    scores = by_distance.gather(3, between.expand(-1, queries.size(1), -1, -1))
    return scores if bias is None else scores.add_(bias)


class QueriesAndKeys(NamedTuple):
    """[tokens, heads, head_dim] each, as they are multiplied."""

    queries: Tensor
    keys: Tensor

    def scores(self, layout: Layout) -> Tensor:
        """[rows, heads, width, width], before any mask or softmax."""
        queries, keys = (layout.by_head(x) for x in self)
        return (
            queries @ keys.repeat_interleave(queries.size(1) // keys.size(1), dim=1).mT * keys.size(3) ** -0.5
        )


class AttentionContext(NamedTuple):
    """What every layer's attention needs, worked out once a pass."""

    layout: Layout
    bias: Tensor | None
    rotation: Rotation | None
    cache: Cache | None
    distances: Distances | None = None
    probed: bool = False  # this layer is to give its `QueriesAndKeys`
    like: nn.Module | None = None  # a smaller block, as which this one is to run
    runs: Tensor | None = None  # the layout's, in place of `bias`, if attention is to take flat tokens
    view: Layout | None = None  # the same tokens in fewer or shorter rows, which `bias` is for
    blockwise: bool = False  # in place of `bias`, attention makes the mask for a block of queries at a time

    @classmethod
    def padded(cls, layout: Layout, rotation: Rotation | None) -> "AttentionContext":
        """For attention over the smallest padded view of the tokens, with no cache and no memory."""
        view = repack(layout)
        attended = view or layout
        if attended.needs_mask and attended.too_wide_for_whole_mask:
            return cls(layout, None, rotation, None, view=view, blockwise=True)
        return cls(layout, attended.bias(), rotation, None, view=view)

    @property
    def is_plain(self) -> bool:
        """Whether a query serves nothing but its own token's output, and `bias` says whom it sees."""
        special = self.probed or self.blockwise
        return self.cache is None and self.distances is None and self.runs is None and not special


class Attention(nn.Module):
    def __init__(self, architecture: TransformerConfig, layer: int) -> None:
        super().__init__()
        hidden, head_dim, bias = architecture.hidden, architecture.head_dim, architecture.qkv_bias
        self.layer = layer
        self.head_dim = head_dim
        self.dropout = architecture.attention_dropout
        self.query = Linear(hidden, architecture.heads * head_dim, bias)
        self.key = Linear(hidden, architecture.kv_heads * head_dim, bias)
        self.value = Linear(hidden, architecture.kv_heads * head_dim, bias)
        self.output = BranchOutput(architecture.heads * head_dim, hidden, architecture.attention_output_bias)
        relative = architecture.positions == "relative"
        self.distance = Linear(hidden, architecture.heads * head_dim, bias=False) if relative else None
        self.normalises = architecture.qk_norm
        self.query_norm = make_norm(architecture, head_dim) if architecture.qk_norm else nn.Identity()
        self.key_norm = make_norm(architecture, head_dim) if architecture.qk_norm else nn.Identity()

    def forward(
        self, x: Tensor, context: AttentionContext, wanted: Tensor | None
    ) -> tuple[Tensor, QueriesAndKeys | None]:
        """x: the layout's tokens, then those of each row's memory, which give only keys and values."""
        layout, heads = context.view or context.layout, (-1, self.head_dim)
        own, dropout = layout.positions.shape[0], self.dropout if self.training else 0.0
        if x.is_cuda and torch.is_autocast_enabled("cuda"):  # or each projection would cast and keep a copy
            x = x.to(torch.get_autocast_dtype("cuda"))
        asking = _asking(x if x.shape[0] == own else x[:own], context, wanted)
        queries, bias = self.query(asking.inputs).unflatten(1, heads), asking.bias
        keys, values = self.key(x).unflatten(1, heads), self.value(x).unflatten(1, heads)
        if self.normalises:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if context.rotation is not None:
            queries, keys = (
                rotate(queries, asking.rotation or context.rotation),
                rotate(keys, context.rotation),
            )
        probe = (
            QueriesAndKeys(self.gather_heads(queries), self.gather_heads(keys)) if context.probed else None
        )
        if context.runs is not None:
            mixed = attend_varlen(queries, keys, values, context.runs, layout.width, layout.causal, dropout)
            return self.output(select(mixed.flatten(1), wanted)), probe
        by_head = layout.by_head if x.shape[0] == own else partial(_after_memory, layout)
        queries, keys, values = asking.layout.by_head(queries), by_head(keys), by_head(values)
        if context.cache is not None:
            keys, values = context.cache.extend(self.layer, keys, values)
        if (distances := context.distances) is not None and self.distance is not None:
            for_content, for_position = self.local_heads(distances.query_biases).to(queries.dtype)
            encoded = self.distance(distances.waves).unflatten(1, heads)
            bias = position_scores(queries + for_position, encoded, distances.between, bias)
            queries = queries + for_content
        if context.blockwise:
            mixed = _attend_blockwise(queries, keys, values, layout, dropout)
        else:
            mixed = attend(queries, keys, values, bias, layout.causal, dropout)
        return self.output(select(asking.layout.heads_joined(mixed), asking.wanted)), probe

    def local_heads(self, values: Tensor) -> Tensor:
        """[any, heads, ...]. A layer that is split over processes has only some."""
        return values

    def gather_heads(self, x: Tensor) -> Tensor:
        return x


class _Asking(NamedTuple):
    """The tokens that get queries."""

    inputs: Tensor
    layout: Layout
    bias: Tensor | None
    rotation: Rotation | None
    wanted: Tensor | None  # of these


def _asking(x: Tensor, context: AttentionContext, wanted: Tensor | None) -> _Asking:
    layout, rotation = context.view or context.layout, context.rotation
    if wanted is None or not context.is_plain or not (view := narrow_queries(layout, context.bias, wanted)):
        return _Asking(x, layout, context.bias, rotation, wanted)
    if rotation is not None:
        rotation = Rotation(rotation.cos[wanted], rotation.sin[wanted])
    return _Asking(select(x, wanted), *view, rotation, None)


def _attend_blockwise(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, dropout: float
) -> Tensor:
    """Masked attention in memory linear in the width. All are [rows, heads, width, head_dim]."""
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
        mixed[:, :, block] = attend(*inputs, bias, False, dropout)
    return mixed


def _after_memory(layout: Layout, x: Tensor) -> Tensor:
    """[tokens + rows * memory, heads, head_dim] to [rows, heads, memory + width, head_dim]"""
    own, earlier = x.split([len(layout.positions), len(x) - len(layout.positions)])
    return torch.cat([earlier.unflatten(0, (layout.rows, -1)).transpose(1, 2), layout.by_head(own)], dim=2)
