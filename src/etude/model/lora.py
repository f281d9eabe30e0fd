"""Training only part of a network, by freezing or by LoRA, and merging what was trained for export.

LoRA (Hu et al., 2021) trains a product of two thin matrices beside each frozen one. With it, a few rows of a
frozen embedding or output layer can train too, as `peft`'s trainable tokens do.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.errors import ConfigError, ModelError
from etude.model.attention import Attention
from etude.model.config import LoRA
from etude.model.heads import TaskNetwork
from etude.model.layers import Dropout, Linear, OutputLayer
from etude.model.lazy_weights import Source, build_on_meta, defer, get_source
from etude.model.networks import Network
from etude.utils.rng import Stream


def freeze(network: Network, extent: int | str, train_embeddings: bool) -> None:
    """Freeze the `embeddings`, those and a number of blocks, or `all` of the body.

    A tied head follows its embedding. With `train_embeddings`, the vocabulary's tensors train in any case.
    """
    body, blocks = _body_parameters(network), network.blocks
    if isinstance(extent, int) and extent > len(blocks):
        raise ConfigError(f"model.freeze={extent}, but the model has {len(blocks)} blocks.")
    if extent != "all":
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        body = list(takewhile(lambda parameter: parameter not in in_blocks, body))
        for block in blocks[: count_frozen_blocks(extent, len(blocks))]:
            body += block.parameters()
    for parameter in body:
        parameter.requires_grad_(False)
    for embedding in network.vocabulary_tensors() if train_embeddings else ():
        embedding.requires_grad_(True)


def count_frozen_blocks(extent: int | str | None, blocks: int) -> int:
    """Return how many of the `blocks` are frozen by this value of `model.freeze`."""
    return extent if isinstance(extent, int) else blocks if extent == "all" else 0


def apply_lora(network: Network, lora: LoRA, stream: Stream) -> None:
    """Freeze the body and add LoRA to its blocks.

    A task's head still trains, and so do the embeddings if they grew, or else the rows of `lora.token_ids`.
    """
    for parameter in _body_parameters(network):
        parameter.requires_grad_(False)
    for embedding in network.vocabulary_tensors():
        embedding.requires_grad_(lora.trains_tables)
    if lora.token_ids:
        if not all(0 <= id_ < network.architecture.vocab_size for id_ in lora.token_ids):
            raise ModelError("LoRA trains a token that the vocabulary lacks.")
        add_token_rows(network, network.vocabulary_tensors(), lora.token_ids)
    if lora.first_block >= len(network.blocks):
        raise ConfigError("model.freeze leaves no block for model.lora to adapt.")
    for index, block in enumerate(network.blocks):
        if index >= lora.first_block:
            add_lora(block, lora, stream.fork(index))
    network.lora = lora


def _body_parameters(network: Network) -> list[Tensor]:
    """List the body's parameters from the input up, without the pooler that `transformers` keeps there."""
    return [parameter for name, parameter in network.body.named_parameters() if not name.startswith("pooler")]


class LowRank(nn.Module):
    """The low-rank product that is added to one frozen layer's output."""

    def __init__(self, inputs: int, outputs: int, lora: LoRA) -> None:
        super().__init__()
        self.scale = lora.alpha / lora.rank
        self.dropout = Dropout(lora.dropout)
        self.down = Linear(inputs, lora.rank, bias=False)
        self.up = Linear(lora.rank, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return what to add to the frozen layer's output for the input `x`."""
        return self.up(self.down(self.dropout(x)) * self.scale)


def add_lora(block: nn.Module, lora: LoRA, stream: Stream) -> None:
    """Add LoRA to a block's target layers. Each keeps its class and names, and gains a child, `lora`."""
    layer: Any
    for name, layer in list(block.named_modules()):
        is_linear = isinstance(layer, nn.Linear) and not isinstance(layer, OutputLayer)
        is_target = lora.targets == "all" or re.search("att(n|ention)", name, re.IGNORECASE)
        if is_target and (is_linear or is_transposed(layer)):
            outputs, inputs = layer.weight.shape[::-1] if is_transposed(layer) else layer.weight.shape
            layer.lora = build_on_meta(LowRank, inputs, outputs, lora)
            defer(layer.lora.down.weight, partial(_uniform, lora.rank, inputs, stream.fork(name)))
            defer(layer.lora.up.weight, partial(torch.zeros, outputs, lora.rank))
            layer.register_forward_hook(_add_product)
    for part in block.modules():
        if lora.fused_attention and isinstance(part, Attention):
            first, *others = (each.get_submodule("lora.down") for each in (part.query, part.key, part.value))
            for down in others:
                down.weight = first.weight


def is_transposed(layer: nn.Module) -> bool:
    """Return whether its weight is [inputs, outputs], as in GPT-1 and GPT-2 in `transformers`."""
    return type(layer).__name__ == "Conv1D"


def _add_product(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.lora(inputs[0])


def _uniform(rank: int, inputs: int, stream: Stream) -> Tensor:
    generator = torch.Generator().manual_seed(stream.key)
    return torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)


class TokenRows(nn.Module):
    """What training adds to the rows of some tokens. It has gradients and optimizer state for those alone."""

    def __init__(self, ids: Sequence[int], update: nn.Parameter) -> None:
        super().__init__()
        self.ids = list(ids)  # ascending
        self.update = update  # [ids, hidden]

    def added_to(self, weight: Tensor, first: int = 0, update: Tensor | None = None) -> Tensor:
        """Return a copy of `weight`, whole or its shard from row `first` on, with the update added.

        Tensor parallelism passes an `update` whose gradient is summed over the ranks.
        """
        update = self.update if update is None else update
        here = [index for index, id_ in enumerate(self.ids) if first <= id_ < first + len(weight)]
        rows = torch.tensor(
            [self.ids[index] - first for index in here], dtype=torch.long, device=weight.device
        )
        return weight.index_add(0, rows, update[here].to(weight.dtype))


def add_token_rows(root: nn.Module, weights: Sequence[Tensor], ids: Sequence[int]) -> None:
    """Give each layer whose weight is among `weights` a child, `lora`. Tied layers share one update."""
    updates = {
        weight: nn.Parameter(torch.empty(len(ids), weight.size(1), device="meta"))
        for weight in weights
        if weight.ndim == 2
    }
    for update in updates.values():
        defer(update, partial(torch.zeros, update.shape))
    for layer in list(root.modules()):
        if isinstance(layer, nn.Embedding | nn.Linear) and layer.weight in updates:
            layer.lora = TokenRows(ids, updates[layer.weight])
            hook = _add_to_logits if isinstance(layer, nn.Linear) else _add_to_embeddings
            layer.register_forward_hook(hook)


def _add_to_embeddings(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    tokens, update = inputs[0], layer.lora.update
    matches = tokens[..., None] == tokens.new_tensor(layer.lora.ids)  # [..., ids]
    scale = getattr(layer, "embed_scale", 1.0)  # Gemma's embedding scales the rows that it looks up
    return output + (matches.to(update.dtype) @ update * scale).to(output.dtype)


def _add_to_logits(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    ids = torch.tensor(layer.lora.ids, device=output.device)
    return output.index_add(-1, ids, F.linear(inputs[0], layer.lora.update).to(output.dtype))


def base_parameters(network: Network) -> dict[str, Tensor]:
    """Return all the parameters but those of LoRA and of prompts, for which no family has a place."""
    parameters = network.named_parameters()
    return {name: each for name, each in parameters if ".lora." not in name and not name.startswith("cloze.")}


def merge_lora(network: Network) -> dict[Tensor, Source]:
    """Return a source of the exported value of each base parameter, leaving the network as it is.

    The values have LoRA merged in, and a regression head is rescaled to the unit of its targets.
    """
    sources = {parameter: get_source(parameter) for parameter in base_parameters(network).values()}
    layer: Any
    for layer in network.modules():
        added = getattr(layer, "lora", None)
        if isinstance(added, LowRank):
            sources[layer.weight] = partial(_merged, sources[layer.weight], layer)
        elif isinstance(added, TokenRows):  # from the unmerged values, since tied layers both come here
            sources[layer.weight] = partial(_with_rows, get_source(layer.weight), added)
    if isinstance(network, TaskNetwork) and network.task.problem == "regression":
        task, head = network.task, network.output_layer
        sources[head.weight] = partial(_rescaled, sources[head.weight], task.scale, 0.0)
        if head.bias is not None:
            sources[head.bias] = partial(_rescaled, sources[head.bias], task.scale, task.shift)
    return sources


def _merged(weight: Source, layer: Any) -> Tensor:
    product = layer.lora.scale * get_source(layer.lora.up.weight)() @ get_source(layer.lora.down.weight)()
    return weight() + (product.T if is_transposed(layer) else product)


def _with_rows(embedding: Source, rows: TokenRows) -> Tensor:
    return rows.added_to(embedding().float(), update=get_source(rows.update)())


def _rescaled(source: Source, scale: float, shift: float) -> Tensor:
    return source() * scale + shift
