"""Self-attention over flat tokens."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from etude.model.architecture import Architecture
from etude.model.cache import Cache
from etude.model.layers import BranchOutput, Linear, make_norm
from etude.model.layout import QUERIES_IN_A_BLOCK, Layout, as_bias, select
from etude.model.relative import Distances, position_scores
from etude.model.views import only_asking, tightened
from etude.ops.attention import attend
from etude.ops.flat_attention import attend_flat
from etude.ops.rotary import Rotation, rotate


class Heads(NamedTuple):
    """[tokens, heads, head_dim] each, as they are multiplied."""

    queries: Tensor
    keys: Tensor

    def scores(self, layout: Layout) -> Tensor:
        """[rows, heads, width, width], before any mask or softmax."""
        queries, keys = (layout.by_head(x) for x in self)
        return (
            queries @ keys.repeat_interleave(queries.size(1) // keys.size(1), dim=1).mT * keys.size(3) ** -0.5
        )


class Context(NamedTuple):
    """What every layer's attention needs, worked out once a pass."""

    layout: Layout
    bias: Tensor | None
    rotation: Rotation | None
    cache: Cache | None
    distances: Distances | None = None
    probed: bool = False  # this layer is to give its `Heads`
    like: nn.Module | None = None  # a smaller block, as which this one is to run
    runs: Tensor | None = None  # the layout's, in place of `bias`, if attention is to take flat tokens
    view: Layout | None = None  # the same tokens in fewer or shorter rows, which `bias` is for
    blockwise: bool = False  # in place of `bias`, attention makes the mask for a block of queries at a time

    @classmethod
    def padded(cls, layout: Layout, rotation: Rotation | None) -> "Context":
        """For attention over the smallest padded view of the tokens, with no cache and no memory."""
        view = tightened(layout)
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
    def __init__(self, architecture: Architecture, layer: int) -> None:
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

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None) -> tuple[Tensor, Heads | None]:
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
        probe = Heads(self.of_all_heads(queries), self.of_all_heads(keys)) if context.probed else None
        if context.runs is not None:
            mixed = attend_flat(queries, keys, values, context.runs, layout.width, layout.causal, dropout)
            return self.output(select(mixed.flatten(1), wanted)), probe
        by_head = layout.by_head if x.shape[0] == own else partial(_after_memory, layout)
        queries, keys, values = asking.layout.by_head(queries), by_head(keys), by_head(values)
        if context.cache is not None:
            keys, values = context.cache.extend(self.layer, keys, values)
        if (distances := context.distances) is not None and self.distance is not None:
            for_content, for_position = self.of_own_heads(distances.query_biases).to(queries.dtype)
            encoded = self.distance(distances.waves).unflatten(1, heads)
            bias = position_scores(queries + for_position, encoded, distances.between, bias)
            queries = queries + for_content
        if context.blockwise:
            mixed = _attend_blockwise(queries, keys, values, layout, dropout)
        else:
            mixed = attend(queries, keys, values, bias, layout.causal, dropout)
        return self.output(select(asking.layout.heads_joined(mixed), asking.wanted)), probe

    def of_own_heads(self, values: Tensor) -> Tensor:
        """[any, heads, ...]. A layer that is split over processes has only some."""
        return values

    def of_all_heads(self, x: Tensor) -> Tensor:
        return x


class _Asking(NamedTuple):
    """The tokens that get queries."""

    inputs: Tensor
    layout: Layout
    bias: Tensor | None
    rotation: Rotation | None
    wanted: Tensor | None  # of these


def _asking(x: Tensor, context: Context, wanted: Tensor | None) -> _Asking:
    layout, rotation = context.view or context.layout, context.rotation
    if wanted is None or not context.is_plain or not (view := only_asking(layout, context.bias, wanted)):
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
