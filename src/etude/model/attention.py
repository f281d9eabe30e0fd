"""Self-attention over flat tokens."""

from typing import NamedTuple

from torch import Tensor, nn

from etude.model.architecture import Architecture
from etude.model.cache import Cache
from etude.model.layers import BranchOutput, Linear, make_norm
from etude.model.layout import Layout, select
from etude.ops.attention import attend
from etude.ops.rotary import Rotation, rotate


class Context(NamedTuple):
    """What every layer's attention needs, worked out once a pass."""

    layout: Layout
    bias: Tensor | None
    rotation: Rotation | None
    cache: Cache | None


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
        self.normalises = architecture.qk_norm
        self.query_norm = make_norm(architecture, head_dim) if architecture.qk_norm else nn.Identity()
        self.key_norm = make_norm(architecture, head_dim) if architecture.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None) -> Tensor:
        layout, heads = context.layout, (x.shape[0], -1, self.head_dim)
        queries, keys, values = self.query(x).view(heads), self.key(x).view(heads), self.value(x).view(heads)
        if self.normalises:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if context.rotation is not None:
            queries, keys = rotate(queries, context.rotation), rotate(keys, context.rotation)
        queries, keys, values = layout.by_head(queries), layout.by_head(keys), layout.by_head(values)
        if context.cache is not None:
            keys, values = context.cache.extend(self.layer, keys, values)
        mixed = attend(
            queries, keys, values, context.bias, layout.causal, self.dropout if self.training else 0
        )
        return self.output(select(layout.heads_joined(mixed), wanted))
