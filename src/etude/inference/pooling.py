"""Ways to make one vector of a row's states, whose first axis is its tokens or frames."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda states: states.mean(dim=0),
    "first": lambda states: states[0].clone(),
    "last": lambda states: states[-1].clone(),
    "max": lambda states: states.amax(dim=0),
    "none": lambda states: states,
}


def _weighted_by_position(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, len(states) + 1, dtype=states.dtype)
    return weights @ states[first:] / weights.sum()


# By their names in sentence-transformers. Each pools [tokens, hidden] from the token `first` on.
SENTENCE_POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, first: states[first],
    "max": lambda states, first: states[first:].amax(dim=0),
    "mean": lambda states, first: states[first:].mean(dim=0),
    "mean_sqrt_len_tokens": lambda states, first: states[first:].sum(dim=0) / math.sqrt(len(states) - first),
    "weightedmean": _weighted_by_position,
    "lasttoken": lambda states, first: states[-1],
}
