"""Packed documents as rows of their own, which keeps them apart in any architecture, recurrent or not."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.model.layout import Layout

_LEAST_FILLED = 0.7  # the share of a group's padded rows that real tokens fill


class Group(NamedTuple):
    """Documents of like lengths, which take one pass."""

    layout: Layout  # with a row for each of them
    places: Tensor | None  # [their tokens]: indices into the batch's flat tokens; None for all, in order


def groups_of(layout: Layout) -> list[Group]:
    """Padding them all to the longest could take many times the batch's memory, so they go by length."""
    if layout.bounds is None or len(layout.bounds) - 1 == layout.rows:
        return [Group(layout, None)]
    bounds, device = layout.bounds.cpu().numpy().astype(np.int64), layout.positions.device
    lengths = np.diff(bounds)
    waiting, groups = np.argsort(-lengths, kind="stable"), []
    while len(waiting):
        filled = np.cumsum(lengths[waiting]) / (lengths[waiting[0]] * np.arange(1, len(waiting) + 1))
        members, waiting = np.split(waiting, [np.count_nonzero(filled >= _LEAST_FILLED)])
        places = np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in members])
        rows = Layout.of(lengths[members].tolist(), causal=layout.causal)
        groups.append(Group(rows.to(device), torch.from_numpy(places).to(device)))
    return groups


def in_batch_order(groups: list[Group], results: list[Tensor]) -> Tensor:
    """Each group's [its tokens, ...], joined as the batch's [tokens, ...]."""
    places = [group.places for group in groups if group.places is not None]
    return torch.cat(results).index_select(0, torch.cat(places).argsort()) if places else results[0]
