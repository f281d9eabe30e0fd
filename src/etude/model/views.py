"""Smaller padded views for attention on a CPU, which has no kernel for flat tokens. Each is chosen from
its batch alone. On an accelerator, that would make the host wait."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.model.layout import QUERIES_IN_A_BLOCK, Layout, as_bias
from etude.ops.dispatch import eager_on_cpu

_WORTHWHILE = 0.7  # the share of the scores that are left


def tightened(layout: Layout) -> Layout | None:
    """Its runs of tokens, packed into rows as wide as the longest. None if that would save little."""
    if (bounds := layout.runs()) is None or not eager_on_cpu(bounds):
        return None
    lengths = np.diff(bounds.numpy())
    width, starts = int(lengths.max()), _packed(lengths)
    rows = int(starts.max()) // width + 1
    if rows * width**2 > _WORTHWHILE * layout.rows * layout.width**2:
        return None
    run = np.repeat(np.arange(len(lengths)), lengths)
    slots = np.arange(len(run)) + (starts - bounds.numpy()[:-1])[run]
    segments = np.full(rows * width, -1)
    segments[slots] = run
    return replace(
        layout,
        rows=rows,
        width=width,
        slots=torch.from_numpy(slots),
        segments=torch.from_numpy(segments.reshape(rows, width)),
    )


def _packed(lengths: NDArray[np.int32]) -> NDArray[np.int64]:
    """Where each starts, when each row in turn takes the longest runs that still fit."""
    waiting, starts = np.argsort(lengths, kind="stable").tolist(), np.empty(len(lengths), np.int64)
    sizes: list[int] = lengths[waiting].tolist()
    width, at = sizes[-1], 0
    while sizes:
        if fitting := bisect_right(sizes, room := width - at % width):
            starts[waiting.pop(fitting - 1)] = at
            at += sizes.pop(fitting - 1)
        else:
            at += room
    return starts


def only_asking(layout: Layout, bias: Tensor | None, wanted: Tensor) -> tuple[Layout, Tensor | None] | None:
    """A view of the `wanted` tokens as queries, and their part of the bias. None if that saves little."""
    if not (eager_on_cpu(wanted) and len(wanted)):
        return None
    places = wanted if layout.slots is None else layout.slots[wanted]
    rows, order = (places // layout.width).sort(stable=True)
    ranks = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
    width = max(2, int(ranks.max()) + 1)  # a layout of width 1 has a token in every row
    if width > _WORTHWHILE * layout.width:
        return None
    slots = torch.empty_like(places).index_copy_(0, order, rows * width + ranks)
    view = Layout(layout.rows, width, layout.positions[wanted], layout.causal, slots)
    if bias is None and not layout.causal:
        return view, None
    if width > QUERIES_IN_A_BLOCK and layout.too_wide_for_whole_mask:
        return None  # their part of the mask would be quadratic too
    columns = view.pad(places % layout.width)  # padding asks as the first token of its row does
    if bias is None:
        return view, as_bias(layout.visible(columns))
    return view, bias[torch.arange(layout.rows)[:, None], 0, columns][:, None]
