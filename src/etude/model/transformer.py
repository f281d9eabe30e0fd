"""The one transformer."""

from collections.abc import Iterable

from torch import Tensor, nn

from etude.model.architecture import Architecture
from etude.model.attention import Attention, Context
from etude.model.cache import KeyValueCache
from etude.model.layers import MLP, Dropout, Embedding, make_norm
from etude.model.layout import Layout
from etude.ops.rotary import rotation_at


class Embeddings(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        learned = architecture.positions == "learned"
        self.tokens = Embedding(architecture.vocab_size, architecture.hidden)
        self.positions = Embedding(architecture.max_positions, architecture.hidden) if learned else None
        self.dropout = Dropout(architecture.embedding_dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens)
        if self.positions is not None:
            x = x + self.positions(positions)
        return self.dropout(x)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(architecture, architecture.hidden)
        self.attention = Attention(architecture, layer)
        self.mlp_norm = make_norm(architecture, architecture.hidden)
        self.mlp = MLP(architecture)
        self.dropout = Dropout(architecture.residual_dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), context))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Transformer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.embeddings = Embeddings(architecture)
        self.blocks = nn.ModuleList(Block(architecture, layer) for layer in range(architecture.layers))
        self.final_norm = make_norm(architecture, architecture.hidden)

    def repeated_blocks(self) -> Iterable[nn.Module]:
        """The units that a plan compiles or recomputes."""
        return self.blocks

    def forward(self, tokens: Tensor, layout: Layout, cache: KeyValueCache | None = None) -> Tensor:
        """[tokens] to [tokens, hidden]"""
        rotation = None
        if self.architecture.positions == "rotary":
            rotation = rotation_at(layout.positions, self.architecture.head_dim, self.architecture.rope_theta)
        context = Context(layout, layout.bias() if cache is None else cache.begin(layout), rotation, cache)
        x = self.embeddings(tokens, layout.positions)
        for block in self.blocks:
            x = block(x, context)
        return self.final_norm(x)
