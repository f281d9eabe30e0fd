"""Etude's transformer: embeddings, blocks and a final norm. Every native family is a config of it.

The functions at the end run it in other ways: traced, to some depth, with XL memory, or as a sub-model. They
wrap its layers for one pass and change no module. Call them inside an objective's `forward`, since FSDP and
DDP hook only that and the blocks.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from etude.model.attention import Attention, AttentionContext, QueriesAndKeys, RelativePositions
from etude.model.backbone import Capabilities, ModelInput, ModelOutput, report_aux_losses
from etude.model.cache import Cache, XLMemory
from etude.model.config import TransformerConfig
from etude.model.experts import RouterLosses, SparseMLP
from etude.model.layers import MLP, Dropout, Embedding, Linear, optional_norm, sinusoids
from etude.model.layout import Layout, select
from etude.model.masks import choose_mask
from etude.model.rotary import Rotary
from etude.model.supernet import call_sliced
from etude.model.token_split import UNSPLIT, TokenSplit, split_tokens
from etude.ops.rotary import Rotation

BlockOutput = tuple[Tensor, RouterLosses | None, QueriesAndKeys | None]
BlockCall = Callable[[Tensor, AttentionContext, Tensor | None], BlockOutput]


class Layers(NamedTuple):
    """What a pass runs, in order: a transformer's own modules, or wrappers around them."""

    embeddings: Callable[[ModelInput], Tensor]
    blocks: Sequence[BlockCall]
    final_norm: Callable[[Tensor], Tensor]


class Transformer(nn.Module):
    """The native `Backbone`."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.architecture = config
        self.embeddings = Embeddings(config)
        self.relative = RelativePositions(config) if config.positions == "relative" else None
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.layers))
        self.final_norm = optional_norm(config, config.norm_place != "sum")
        self.capabilities = Capabilities(
            kv_cache=True,
            tree_layouts=not config.rotary.switches_at,
            # A router's losses are over whole rows.
            shared_prefixes=not (config.rotary.switches_at or config.experts or self.relative),
            separate_head=True,
            attention_scores=self.relative is None,
            tensor_parallel=True,
            context_parallel=True,
        )

    def block_groups(self) -> list[list[nn.Module]]:
        """Return the blocks as one group, since there is a single stack of them."""
        return [list(self.blocks)]

    def own_layers(self) -> Layers:
        """Return its modules as they are."""
        return Layers(self.embeddings, list(self.blocks), self.final_norm)

    def forward(self, inputs: ModelInput, cache: Cache | None = None) -> ModelOutput:
        """Return the hidden states at the output positions. With a `cache`, the tokens continue its own."""
        return self.run(self.own_layers(), inputs, self.attention_contexts(inputs.layout, cache))

    def run(
        self, layers: Layers, inputs: ModelInput, contexts: Sequence[AttentionContext] = ()
    ) -> ModelOutput:
        """Make one pass through `layers`. The last block computes only the output positions.

        If the tokens are split between ranks, each takes its own through the blocks, and all get the result.
        """
        contexts = contexts or self.attention_contexts(inputs.layout)
        split, positions = contexts[0].split, inputs.output_positions
        in_last_block, at_the_end = (positions, None) if split is UNSPLIT else (None, positions)
        x = split.own(layers.embeddings(inputs))
        aux_losses = []
        with split.own_randomness(x.device):
            for depth, (block, context) in enumerate(zip(layers.blocks, contexts, strict=False), start=1):
                x, losses, _ = block(x, context, in_last_block if depth == len(layers.blocks) else None)
                if losses is not None:
                    aux_losses.append(losses)
        if aux_losses:
            report_aux_losses(self, aux_losses)
        return ModelOutput(select(split.gather(layers.final_norm(x)), at_the_end), inputs.layout, aux_losses)

    def attention_contexts(
        self, layout: Layout, cache: Cache | None = None, memory: XLMemory | None = None
    ) -> list[AttentionContext]:
        """Return each block's mask and rotary positions for one pass. Blocks of one kind share them."""
        config, split = self.architecture, split_tokens(layout.positions) if cache is None else UNSPLIT
        if self.relative is not None:
            mask = self.relative(layout, cache, memory, split)
            return config.layers * [AttentionContext(layout, mask, split=split)]
        kinds = [(config.window_of(layer), config.rotary_of(layer)) for layer in range(config.layers)]
        windows, rotaries = map(dict.fromkeys, zip(*kinds, strict=True))
        masks = {size: choose_mask(replace(layout, window=size), cache, config.head_dim) for size in windows}
        rotations = {rotary: rotary and self._rotation(rotary, layout, split) for rotary in rotaries}
        return [AttentionContext(layout, masks[size], rotations[rotary], split) for size, rotary in kinds]

    def _rotation(self, rotary: Rotary, layout: Layout, split: TokenSplit) -> Rotation:
        config = self.architecture
        if config.rotary_places:
            whole = rotary.rotation_2d(layout, config.head_dim)
        else:
            whole = rotary.rotation(layout, config.head_dim, config.max_positions)
        return Rotation(*map(split.own, whole))


class Embeddings(nn.Module):
    """Adds up the embeddings of each token, its type and its position. Audio frames are projected instead."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        dim = config.embedding_dim
        self.first_position = config.positions_after + 1
        self.sinusoidal = config.positions == "sinusoidal"
        self.tokens = Linear(config.frame_dim, dim) if config.audio else Embedding(config.vocab_size, dim)
        if config.scales_lookups:
            # The scale is part of the look-up, which LoRA's rows and a cloze's prompts come after.
            self.tokens.embed_scale = config.hidden**0.5
            self.tokens.register_forward_hook(_scale_lookups)
        self.scale = config.embedding_scale
        self.positions = Embedding(config.max_positions, dim) if config.positions == "learned" else None
        self.spans = Embedding(config.max_positions, dim) if config.span_positions else None
        self.types = Embedding(config.token_types, dim) if config.token_types else None
        self.norm = optional_norm(config, config.embedding_norm, dim)
        self.dropout = Dropout(config.embedding_dropout)
        self.widen = nn.Identity() if dim == config.hidden else Linear(dim, config.hidden)

    def forward(self, inputs: ModelInput) -> Tensor:
        """Return the first block's input, [tokens, hidden]."""
        x, layout = self.tokens(inputs.tokens), inputs.layout
        if self.scale != 1:
            x = x * self.scale
        if self.types is not None:
            one_type = inputs.token_types is None or self.types.num_embeddings == 1
            x = x + (self.types.weight[0] if one_type else self.types(inputs.token_types))
        if self.positions is not None:
            x = x + self.positions(layout.positions + self.first_position)
        if self.sinusoidal:
            x = x + sinusoids(layout.positions, layout.width, x.size(1))
        if self.spans is not None:
            x = x + self.spans(layout.within_spans)
        return self.widen(self.dropout(self.norm(x)))


def _scale_lookups(embedding: Any, inputs: Any, rows: Tensor) -> Tensor:
    return rows * embedding.embed_scale


class Block(nn.Module):
    """Attention and an MLP, each on a residual branch, with norms where the config places them."""

    def __init__(self, config: TransformerConfig, index: int) -> None:
        super().__init__()
        place, follows_norm = config.norm_place, index == 0 and config.embedding_norm
        self.norms_sums, self.norms_outputs = place == "sum", place in ("output", "both")
        self.attention_norm = optional_norm(
            config, self.norms_sums or (place != "output" and not follows_norm)
        )
        self.attention = Attention(config, index)
        self.mlp_norm = optional_norm(config, place != "output")
        self.mlp = SparseMLP(config) if config.has_experts(index) else MLP(config)
        self.attention_output_norm = optional_norm(config, self.norms_outputs)
        self.mlp_output_norm = optional_norm(config, self.norms_outputs)
        self.branch_scale = config.branch_scale
        dropouts = {"residual": config.residual_dropout, "attention": config.attention_dropout, "none": 0.0}
        self.attention_dropout = Dropout(dropouts[config.attention_output_dropout])
        self.mlp_dropout = Dropout(config.residual_dropout)

    def forward(
        self,
        x: Tensor,
        context: AttentionContext,
        output_positions: Tensor | None,
        xl_memory: Tensor | None = None,
    ) -> BlockOutput:
        """Return the new states at `output_positions`, any router's losses, and any traced attention."""
        if context.sub_block is not None:
            return call_sliced(context.sub_block, self, x, context._replace(sub_block=None), output_positions)
        mlp = self.mlp
        sparse = isinstance(mlp, SparseMLP)
        # A router's balance loss is over whole sequences, so with experts tokens are left out after it.
        before_mlp, after_mlp = (None, output_positions) if sparse else (output_positions, None)

        inputs = x if xl_memory is None else torch.cat([x, xl_memory])
        inputs = inputs if self.norms_sums else self.attention_norm(inputs)
        attended, traced = self.attention(inputs, context, before_mlp)
        x = self._add(select(x, before_mlp), attended, self.attention_output_norm, self.attention_dropout)
        x = self.attention_norm(x) if self.norms_sums else x

        inputs = x if self.norms_sums else self.mlp_norm(x)
        outputs, losses = mlp(inputs, context.layout, context.split) if sparse else (mlp(inputs), None)
        x = select(self._add(x, outputs, self.mlp_output_norm, self.mlp_dropout), after_mlp)
        return self.mlp_norm(x) if self.norms_sums else x, losses, traced

    def _add(self, residual: Tensor, branch: Tensor, norm: nn.Module, dropout: Dropout) -> Tensor:
        """Add a branch's output to the residual stream."""
        if self.norms_outputs:
            branch = norm(branch)
        if self.branch_scale != 1:
            branch = branch * self.branch_scale
        return dropout(branch, residual) if self.training else residual + branch


@dataclass
class Trace:
    """A record of a pass's inner states, for losses on them. Depth 0 is the embeddings."""

    attention_depths: Collection[int] = ()  # the depths whose queries and keys are to be recorded
    # [tokens, hidden] at each depth. The last has had the final norm.
    states: list[Tensor] = field(default_factory=list)
    attention: dict[int, QueriesAndKeys] = field(default_factory=dict)  # by depth


def run_traced(
    transformer: Transformer, inputs: ModelInput, trace: Trace, layers: Layers | None = None
) -> ModelOutput:
    """Run the transformer, or these `layers` of it, and fill in `trace` for every token."""

    def run_block(depth: int, block: BlockCall, x: Tensor, context: AttentionContext, _: Any) -> BlockOutput:
        trace.states.append(context.split.gather(x))
        x, losses, attention = block(x, context._replace(traced=depth in trace.attention_depths), None)
        if attention is not None:
            trace.attention[depth] = attention
        return x, losses, attention

    layers = layers or transformer.own_layers()
    blocks = [partial(run_block, depth, block) for depth, block in enumerate(layers.blocks, start=1)]
    output = transformer.run(layers._replace(blocks=blocks), replace(inputs, output_positions=None))
    trace.states.append(output.hidden_states)
    return output._replace(hidden_states=select(output.hidden_states, inputs.output_positions))


def run_to_depth(transformer: Transformer, inputs: ModelInput, depth: int) -> Tensor:
    """Return every token's state after `depth` blocks. The final norm is applied only after the last."""
    layers = transformer.own_layers()
    if 0 <= depth < len(layers.blocks):
        layers = Layers(layers.embeddings, layers.blocks[:depth], final_norm=lambda x: x)
    return transformer.run(layers, replace(inputs, output_positions=None)).hidden_states


def run_with_memory(transformer: Transformer, inputs: ModelInput, memory: XLMemory) -> ModelOutput:
    """Run the transformer with each block also attending to `memory`, which records the next one."""

    def run_block(index: int, x: Tensor, context: AttentionContext, positions: Tensor | None) -> BlockOutput:
        earlier = memory.exchange(index, context.split.gather(x.detach()))
        return transformer.blocks[index](x, context, positions, earlier)

    blocks = [partial(run_block, index) for index in range(len(transformer.blocks))]
    contexts = transformer.attention_contexts(inputs.layout, memory=memory)
    return transformer.run(transformer.own_layers()._replace(blocks=blocks), inputs, contexts)


def sub_model_layers(supernet: Transformer, small: Transformer) -> Layers:
    """Return layers that compute what `small` would, on slices of the supernet's weights.

    `small` only gives the shapes, and needs no weights. Pass the result to `supernet.run` or `run_traced`.
    """

    def run_block(index: int, x: Tensor, context: AttentionContext, positions: Tensor | None) -> BlockOutput:
        # The block slices its own weights, since under FSDP they are whole only within its `forward`.
        return supernet.blocks[index](x, context._replace(sub_block=small.blocks[index]), positions)

    return Layers(
        partial(call_sliced, small.embeddings, supernet.embeddings),
        [partial(run_block, index) for index in range(len(small.blocks))],
        partial(call_sliced, small.final_norm, supernet.final_norm),
    )
