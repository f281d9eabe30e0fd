"""The one transformer."""

from collections.abc import Iterable

from torch import Tensor, nn

from etude.model.architecture import Architecture
from etude.model.attention import Attention, Context
from etude.model.cache import Cache
from etude.model.experts import Routing, SparseMLP
from etude.model.layers import MLP, Dropout, Embedding, Linear, make_norm
from etude.model.layout import Layout, select
from etude.ops.rotary import rotation_at


class Embeddings(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, types = architecture.table_width, architecture.token_types
        self.first_position = architecture.positions_after + 1
        self.tokens = Embedding(architecture.vocab_size, width)
        self.positions = (
            Embedding(architecture.max_positions, width) if architecture.positions == "learned" else None
        )
        self.types = Embedding(types, width) if types else None
        self.norm = nn.Identity() if architecture.norm_first else make_norm(architecture, width)
        self.dropout = Dropout(architecture.embedding_dropout)
        self.widen = nn.Identity() if width == architecture.hidden else Linear(width, architecture.hidden)

    def forward(self, tokens: Tensor, positions: Tensor, types: Tensor | None) -> Tensor:
        x = self.tokens(tokens)
        if self.types is not None:
            one_type = types is None or self.types.num_embeddings == 1
            x = x + (self.types.weight[0] if one_type else self.types(types))
        if self.positions is not None:
            x = x + self.positions(positions + self.first_position)
        return self.widen(self.dropout(self.norm(x)))


class Block(nn.Module):
    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(architecture, architecture.hidden)
        self.attention = Attention(architecture, layer)
        self.mlp_norm = make_norm(architecture, architecture.hidden)
        self.mlp = SparseMLP(architecture) if architecture.has_experts(layer) else MLP(architecture)
        self.norm_first = architecture.norm_first
        self.attention_dropout = Dropout(architecture.residual_dropout * architecture.drop_attention_output)
        self.mlp_dropout = Dropout(architecture.residual_dropout)

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None) -> tuple[Tensor, Routing | None]:
        sparse = isinstance(mlp := self.mlp, SparseMLP)
        early, late = (None, wanted) if sparse else (wanted, None)  # balance is over whole sequences
        attended = self.attention(self.attention_norm(x) if self.norm_first else x, context, early)
        x = select(x, early) + (self.attention_dropout(attended) if self.training else attended)
        x = x if self.norm_first else self.attention_norm(x)
        inputs = self.mlp_norm(x) if self.norm_first else x
        outputs, routing = mlp(inputs, context.layout) if sparse else (mlp(inputs), None)
        x = select(x + (self.mlp_dropout(outputs) if self.training else outputs), late)
        return x if self.norm_first else self.mlp_norm(x), routing


class Transformer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.embeddings = Embeddings(architecture)
        self.blocks = nn.ModuleList(Block(architecture, layer) for layer in range(architecture.layers))
        self.final_norm = (
            make_norm(architecture, architecture.hidden) if architecture.norm_first else nn.Identity()
        )
        self.routings: list[Routing] | None = None  # where to leave them, if anyone asks

    def repeated_blocks(self) -> Iterable[nn.Module]:
        """The units that a plan compiles, recomputes or shards."""
        return self.blocks

    def forward(
        self,
        tokens: Tensor,
        layout: Layout,
        cache: Cache | None = None,
        types: Tensor | None = None,
        wanted: Tensor | None = None,
        depth: int | None = None,
    ) -> Tensor:
        """[tokens] to [tokens, hidden], or to the `wanted` ones, for which alone the last block works."""
        rotation = None
        if self.architecture.positions == "rotary":
            rotation = rotation_at(layout.positions, self.architecture.head_dim, self.architecture.rope_theta)
        context = Context(layout, layout.bias() if cache is None else cache.begin(layout), rotation, cache)
        x = self.embeddings(tokens, layout.positions, types)
        for layer, block in enumerate(self.blocks):
            if layer == depth:
                return select(x, wanted)
            x, routing = block(x, context, wanted if layer + 1 == self.architecture.layers else None)
            if routing is not None and self.routings is not None:
                self.routings.append(routing)
        return self.final_norm(x)
