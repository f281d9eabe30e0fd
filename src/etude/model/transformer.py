"""The one transformer."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from etude.model.attention import Attention, AttentionContext, QueriesAndKeys, RelativePositions
from etude.model.cache import AppendingCache, Cache
from etude.model.config import TransformerConfig
from etude.model.experts import RouterLosses, SparseMLP
from etude.model.layers import MLP, Dropout, Embedding, Linear, make_norm, sinusoids
from etude.model.layout import Layout, as_bias, select
from etude.model.supernet import call_sliced
from etude.model.xl_memory import XLMemory
from etude.ops.attention import has_varlen_kernel
from etude.ops.layers import make_2d_rotation, make_rotation


@dataclass
class Trace:
    """What a pass leaves for a loss on its inner workings. Depth 0 is the embeddings."""

    probed: Collection[int] = ()  # the depths whose attention is wanted
    # [tokens, hidden] at each; the last has had the final norm
    states: list[Tensor] = field(default_factory=list)
    heads: dict[int, QueriesAndKeys] = field(default_factory=dict)


class Embeddings(nn.Module):
    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__()
        width, types = architecture.embedding_dim, architecture.token_types
        self.first_position = architecture.positions_after + 1
        audio = architecture.audio
        self.tokens = (
            Linear(audio.width * audio.stack, width) if audio else Embedding(architecture.vocab_size, width)
        )
        self.sinusoidal = architecture.positions == "sinusoidal"
        self.positions = (
            Embedding(architecture.max_positions, width) if architecture.positions == "learned" else None
        )
        self.spans = Embedding(architecture.max_positions, width) if architecture.span_positions else None
        self.types = Embedding(types, width) if types else None
        self.norm = nn.Identity() if architecture.norm_first else make_norm(architecture, width)
        self.dropout = Dropout(architecture.embedding_dropout)
        self.widen = nn.Identity() if width == architecture.hidden else Linear(width, architecture.hidden)

    def forward(self, tokens: Tensor, layout: Layout, types: Tensor | None) -> Tensor:
        x = self.tokens(tokens)
        if self.types is not None:
            one_type = types is None or self.types.num_embeddings == 1
            x = x + (self.types.weight[0] if one_type else self.types(types))
        if self.positions is not None:
            x = x + self.positions(layout.positions + self.first_position)
        if self.sinusoidal:
            x = x + sinusoids(layout.positions, layout.width, x.size(1))
        if self.spans is not None:
            x = x + self.spans(layout.within_spans)
        return self.widen(self.dropout(self.norm(x)))


class Block(nn.Module):
    def __init__(self, architecture: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(architecture, architecture.hidden)
        self.attention = Attention(architecture, layer)
        self.mlp_norm = make_norm(architecture, architecture.hidden)
        self.mlp = SparseMLP(architecture) if architecture.has_experts(layer) else MLP(architecture)
        self.norm_first = architecture.norm_first
        self.attention_dropout = Dropout(architecture.residual_dropout * architecture.drop_attention_output)
        self.mlp_dropout = Dropout(architecture.residual_dropout)

    def forward(
        self, x: Tensor, context: AttentionContext, wanted: Tensor | None, remembered: Tensor | None = None
    ) -> tuple[Tensor, RouterLosses | None, QueriesAndKeys | None]:
        if context.like is not None:
            return call_sliced(context.like, self, x, context._replace(like=None), wanted)
        sparse = isinstance(mlp := self.mlp, SparseMLP)
        early, late = (None, wanted) if sparse else (wanted, None)  # balance is over whole sequences
        seen = x if remembered is None else torch.cat([x, remembered])
        attended, heads = self.attention(
            self.attention_norm(seen) if self.norm_first else seen, context, early
        )
        x = select(x, early)
        x = self.attention_dropout(attended, x) if self.training else x + attended
        x = x if self.norm_first else self.attention_norm(x)
        inputs = self.mlp_norm(x) if self.norm_first else x
        outputs, routing = mlp(inputs, context.layout) if sparse else (mlp(inputs), None)
        x = select(self.mlp_dropout(outputs, x) if self.training else x + outputs, late)
        return x if self.norm_first else self.mlp_norm(x), routing, heads


class Transformer(nn.Module):
    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__()
        self.architecture = architecture
        self.embeddings = Embeddings(architecture)
        self.relative = RelativePositions(architecture) if architecture.positions == "relative" else None
        self.blocks = nn.ModuleList(Block(architecture, layer) for layer in range(architecture.layers))
        self.final_norm = (
            make_norm(architecture, architecture.hidden) if architecture.norm_first else nn.Identity()
        )
        self.routings: list[RouterLosses] | None = None  # where to leave them, if anyone asks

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
        memory: XLMemory | None = None,
        trace: Trace | None = None,
        like: "Transformer | None" = None,
    ) -> Tensor:
        """[tokens] to [tokens, hidden], or to the `wanted` ones, for which alone the last block works.

        With `like`, a smaller transformer that needs no weights, it runs as that one on slices of its own.
        """
        context, layers = self._context(layout, cache, memory), (like or self).architecture.layers
        inputs = tokens, layout, types
        x = call_sliced(like.embeddings, self.embeddings, *inputs) if like else self.embeddings(*inputs)
        for layer, block in zip(range(layers), self.blocks, strict=False):
            if layer == depth:
                return select(x, wanted)
            if trace or like:
                probed = trace is not None and layer + 1 in trace.probed
                context = context._replace(probed=probed, like=like and like.blocks[layer])
            if trace:
                trace.states.append(x)
            narrowed = wanted if layer + 1 == layers and not trace else None
            x, routing, heads = block(x, context, narrowed, memory and memory.exchange(layer, x))
            if routing is not None and self.routings is not None:
                self.routings.append(routing)
            if trace and heads:
                trace.heads[layer + 1] = heads
        x = call_sliced(like.final_norm, self.final_norm, x) if like else self.final_norm(x)
        if not trace:
            return x
        trace.states.append(x)
        return select(x, wanted)

    def _context(self, layout: Layout, cache: Cache | None, memory: XLMemory | None) -> AttentionContext:
        architecture, rotation = self.architecture, None
        if architecture.positions == "rotary":
            rotation = make_rotation(layout.positions, architecture.head_dim, architecture.rope_theta)
        elif architecture.rotary_places:
            rotation = make_2d_rotation(
                layout.positions, layout.within_spans, architecture.head_dim, architecture.rope_theta
            )
        if self.relative is None:
            runs = layout.runs() if cache is None else None
            if runs is not None and has_varlen_kernel(runs.device, architecture.head_dim):
                return AttentionContext(layout, None, rotation, None, runs=runs)
            if cache is not None:
                return AttentionContext(layout, cache.begin(layout), rotation, cache)
            return AttentionContext.padded(layout, rotation)
        window = architecture.context
        if cache is not None:
            assert isinstance(cache, AppendingCache), "no other cache knows where its keys were"
            bias, keys, window = cache.begin(layout), cache.places, cache.window or window
        elif memory is not None:
            bias, keys = memory.bias(layout), memory.places(layout)
        else:
            bias, keys = as_bias(layout.visible()), layout.places()
        distances, near = self.relative(layout, keys, window)
        return AttentionContext(layout, bias.masked_fill_(~near, -torch.inf), None, cache, distances)
