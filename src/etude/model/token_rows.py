"""Training a few rows of a frozen embedding or output layer, as `peft`'s trainable tokens do."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.deferred import defer


class TokenRows(nn.Module):
    """What training adds to the rows of some tokens. It has gradients and optimizer state for those alone."""

    def __init__(self, ids: Sequence[int], update: nn.Parameter) -> None:
        super().__init__()
        self.ids = list(ids)  # ascending
        self.update = update  # [ids, hidden]

    def added_to(self, weight: Tensor, first: int = 0, update: Tensor | None = None) -> Tensor:
        """A copy of `weight`, the whole table or its shard from row `first` on, with the update added.

        Tensor parallelism passes an `update` whose gradient is summed over the ranks.
        """
        update = self.update if update is None else update
        here = [index for index, id_ in enumerate(self.ids) if first <= id_ < first + len(weight)]
        rows = torch.tensor(
            [self.ids[index] - first for index in here], dtype=torch.long, device=weight.device
        )
        return weight.index_add(0, rows, update[here].to(weight.dtype))


def add_token_rows(root: nn.Module, tables: Sequence[Tensor], ids: Sequence[int]) -> None:
    """Give each layer whose weight is among `tables` a child, `lora`. Tied layers share one update."""
    updates = {
        table: nn.Parameter(torch.empty(len(ids), table.size(1), device="meta"))
        for table in tables
        if table.ndim == 2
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
