"""LoRA (Hu et al., 2021): a trained product of two thin matrices beside each frozen one.

With it, a few rows of a frozen embedding or output layer can train too, as `peft`'s trainable tokens do.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.attention import Attention
from etude.model.layers import Dropout, Linear, OutputLayer
from etude.model.lazy_weights import build_on_meta, defer
from etude.utils.rng import Stream


@dataclass(frozen=True)
class LoRA:
    """The settings of a network's LoRA adapter, as its checkpoints store them."""

    rank: int
    alpha: float
    dropout: float
    targets: str  # all or attention
    first_block: int  # those below it get none
    trains_tables: bool  # whether the embedding and output layer train, as they must for added tokens
    fused_attention: bool  # the family has one matrix for queries, keys and values, and so one product
    base: str  # the model that it adapts
    token_ids: tuple[int, ...] = ()  # those whose rows train, in embeddings that are otherwise frozen


class LowRank(nn.Module):
    """The low-rank product that is added to one frozen layer's output."""

    def __init__(self, inputs: int, outputs: int, lora: LoRA) -> None:
        super().__init__()
        self.scale = lora.alpha / lora.rank
        self.dropout = Dropout(lora.dropout)
        self.down = Linear(inputs, lora.rank, bias=False)
        self.up = Linear(lora.rank, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(self.dropout(x)) * self.scale)


def add_lora(block: nn.Module, lora: LoRA, stream: Stream) -> None:
    """Add LoRA to a block's target layers. Each keeps its class and names, and gains a child, `lora`."""
    for name, layer in list(_projections(block)):
        if lora.targets == "all" or re.search("att(n|ention)", name, re.IGNORECASE):
            outputs, inputs = layer.weight.shape[::-1] if is_transposed(layer) else layer.weight.shape
            layer.lora = build_on_meta(LowRank, inputs, outputs, lora)
            defer(layer.lora.down.weight, partial(_uniform, lora.rank, inputs, stream.fork(name)))
            defer(layer.lora.up.weight, partial(torch.zeros, outputs, lora.rank))
            layer.register_forward_hook(_add_product)
    for part in block.modules():
        if lora.fused_attention and isinstance(part, Attention):
            first, *others = (
                layer.get_submodule("lora.down") for layer in (part.query, part.key, part.value)
            )
            for down in others:
                down.weight = first.weight


def is_transposed(layer: nn.Module) -> bool:
    """Return whether its weight is [inputs, outputs], as in GPT-1 and GPT-2 in `transformers`."""
    return type(layer).__name__ == "Conv1D"


def _projections(block: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, layer in block.named_modules():
        if (isinstance(layer, nn.Linear) and not isinstance(layer, OutputLayer)) or is_transposed(layer):
            yield name, layer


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
            layer.register_forward_hook(
                _add_to_logits if isinstance(layer, nn.Linear) else _add_to_embeddings
            )


def _add_to_embeddings(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    tokens, update = inputs[0], layer.lora.update
    matches = tokens[..., None] == tokens.new_tensor(layer.lora.ids)  # [..., ids]
    scale = getattr(layer, "embed_scale", 1.0)  # Gemma's embedding scales the rows that it looks up
    return output + (matches.to(update.dtype) @ update * scale).to(output.dtype)


def _add_to_logits(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    ids = torch.tensor(layer.lora.ids, device=output.device)
    return output.index_add(-1, ids, F.linear(inputs[0], layer.lora.update).to(output.dtype))
