"""Pooling: one vector from each row's hidden states, for a whole batch at once and on its device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.model.layout import Movable


@dataclass(frozen=True)
class PooledTokens(Movable):
    """Which of a batch's flat tokens go into each row's vector."""

    indices: Tensor  # [pooled tokens], into the batch's
    places: Tensor  # [pooled tokens]: where each is in its row, counted from 1
    offsets: Tensor  # [rows]: where each row begins among the `indices`
    counts: Tensor  # [rows]

    @classmethod
    def of(cls, lengths: Sequence[int], skipped: int | Sequence[int] = 0) -> "PooledTokens":
        """Pool rows of these lengths without their first `skipped` tokens, but always with their last."""
        sizes = np.asarray(lengths)
        counts = np.maximum(1, sizes - np.asarray(skipped))
        places = np.arange(1, sizes.sum() + 1) - np.repeat(sizes.cumsum() - sizes, sizes)
        indices = np.flatnonzero(places > np.repeat(sizes - counts, sizes))
        arrays = indices, places[indices].astype(np.float32), counts.cumsum() - counts, counts
        return cls(*map(torch.from_numpy, arrays))

    def reduce(self, states: Tensor, mode: str, weights: Tensor | None = None) -> Tensor:
        """Return each row's `sum`, `mean` or `max`. Unlike `index_add`, this adds in a fixed order."""
        return F.embedding_bag(self.indices, states, self.offsets, mode=mode, per_sample_weights=weights)

    def pick(self, states: Tensor, places: Tensor | int) -> Tensor:
        """Return the state at one place among each row's pooled tokens."""
        return states.index_select(0, self.indices.index_select(0, self.offsets + places))


def _weighted_mean(states: Tensor, tokens: PooledTokens) -> Tensor:
    totals = tokens.reduce(torch.ones_like(states[:, :1]), "sum", tokens.places)
    return tokens.reduce(states, "sum", tokens.places) / totals


# From [tokens, features] to [rows, features], by their names in sentence-transformers.
POOLINGS: dict[str, Callable[[Tensor, PooledTokens], Tensor]] = {
    "cls": lambda states, tokens: tokens.pick(states, 0),
    "max": lambda states, tokens: tokens.reduce(states, "max"),
    "mean": lambda states, tokens: tokens.reduce(states, "mean"),
    "mean_sqrt_len_tokens": lambda states, tokens: (
        tokens.reduce(states, "sum") / tokens.counts[:, None].sqrt()
    ),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, tokens: tokens.pick(states, tokens.counts - 1),
}


def pool(states: Tensor, tokens: PooledTokens, poolings: Sequence[str]) -> Tensor:
    """Turn [tokens, depths, hidden] into [rows, depths, hidden] by each pooling, and join those vectors."""
    pooled = [POOLINGS[name](states.flatten(1), tokens).unflatten(1, states.shape[1:]) for name in poolings]
    return torch.cat(pooled, dim=2)
