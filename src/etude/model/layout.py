"""Where a batch's tokens sit, and who attends to whom.

Tokens travel flat, as [tokens, ...], so padding costs no work in linear layers. Only attention takes the
padded view, [rows, heads, width, head_dim], where it has no kernel for flat tokens. Throughout `model/`,
`width` is the padded length of a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Beyond this width, a pass with no gradient makes its attention mask for one block of queries at a time.
WIDEST_WHOLE_MASK = 2048
QUERIES_IN_A_BLOCK = 512

Indices = NDArray[np.int64]


class AttentionLayer(Protocol):
    """What a mask needs to know of the layer that attends."""

    @property
    def index(self) -> int:
        """The layer's place in the model, under which a cache keeps its keys."""

    @property
    def scale(self) -> float:
        """The factor on the scores."""

    @property
    def active_dropout(self) -> float:
        """The probability of dropping an attention weight."""


@dataclass(frozen=True)
class Movable:
    """A dataclass whose tensors can be moved to a device together."""

    def to(self, device: torch.device) -> Self:
        """Return a copy whose tensors, which start on the CPU, are on `device`."""
        if device.type == "cpu":
            return self
        return replace(self, **{each.name: _move(getattr(self, each.name), device) for each in fields(self)})


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor) and device.type == "cuda" and value.device.type == "cpu":
        return value.pin_memory().to(device, non_blocking=True)  # a pageable copy would wait for the GPU
    return value.to(device) if isinstance(value, Tensor | Movable) else value


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Return an array as a tensor on `device`, without waiting for the work that is queued there."""
    return _move(torch.from_numpy(values), device)


@dataclass(frozen=True)
class KeyIndices:
    """For causal rows of which a batch has only the last tokens: where the keys of all their tokens are."""

    rows: Sequence[Indices]  # by position, into the batch's tokens or a cache's slots
    queries: Sequence[int]  # how many tokens of each row the batch has


@dataclass(frozen=True)
class Layout(Movable):
    """The rows, positions and attention mask of a batch of flat tokens. `Layout.of` builds the usual ones."""

    rows: int
    width: int
    positions: Tensor  # [tokens]
    causal: bool
    slots: Tensor | None = None  # [tokens]: indices into the padded view; None if every row is full
    segments: Tensor | None = None  # [rows, width]: a token sees only its own; None if that is no limit
    reach: Tensor | None = None  # [rows, width], for rows that are trees: where each token's branch ends
    prefixes: Tensor | None = None  # [rows]: how many of the first tokens see each other, though `causal`
    span_positions: Tensor | None = None  # [tokens]: from 1 within a span that fills a blank, else 0
    bounds: Tensor | None = None  # [segments + 1] of int32, into the tokens; None if those are full rows
    window: int | None = None  # a token sees only those fewer than this many positions away
    key_indices: KeyIndices | None = None  # if rows share prefixes, which only the first of them has

    @classmethod
    def of(cls, lengths: Sequence[int], *, causal: bool, opens: NDArray[np.bool_] | None = None) -> "Layout":
        """Lay out rows of these lengths. Where `opens` [tokens] is true, attention and positions restart."""
        rows, width = len(lengths), max(lengths)
        slots = np.flatnonzero(np.arange(width) < np.asarray(lengths)[:, None])
        starts = slots % width == 0 if opens is None else (slots % width == 0) | opens
        segment, bounds = np.cumsum(starts) - 1, np.flatnonzero(np.append(starts, True))
        positions = np.arange(len(slots)) - bounds[segment]
        padded = len(slots) < rows * width
        segments = None
        if starts.sum() > rows or (padded and not causal):  # no causal token sees the padding after it
            grid = np.full(rows * width, -1)
            grid[slots] = segment
            segments = torch.from_numpy(grid.reshape(rows, width))
        return cls(
            rows,
            width,
            torch.from_numpy(positions),
            causal,
            torch.from_numpy(slots) if padded else None,
            segments,
            bounds=torch.from_numpy(bounds.astype(np.int32)) if padded or segments is not None else None,
        )

    @property
    def needs_mask(self) -> bool:
        """Whether it takes more than `causal` to say who sees whom."""
        return any(limit is not None for limit in (self.segments, self.reach, self.prefixes, self.window))

    @property
    def has_plain_runs(self) -> bool:
        """Whether its tokens come in runs, within which `causal` and `window` say who sees whom."""
        return self.reach is None and self.prefixes is None

    @property
    def too_wide_for_whole_mask(self) -> bool:
        """Whether to avoid a [width, width] mask. A backward pass keeps every part of one in any case."""
        return not torch.is_grad_enabled() and self.width > WIDEST_WHOLE_MASK

    @property
    def within_spans(self) -> Tensor:
        """The `span_positions`, or zeros if it has none."""
        return torch.zeros_like(self.positions) if self.span_positions is None else self.span_positions

    def varlen_bounds(self) -> Tensor | None:
        """Return the `bounds` of its runs if they would spare a mask or padding, and otherwise None."""
        if self.bounds is None and self.window and self.slots is None and self.segments is None:
            rows = torch.arange(self.rows + 1, dtype=torch.int32, device=self.positions.device)
            return rows * self.width if self.has_plain_runs else None
        return self.bounds if self.has_plain_runs else None

    def run_ids(self) -> Tensor:
        """Return [tokens] of numbers from 0 up, which are equal for the tokens of one row and segment."""
        rows = torch.arange(self.rows, device=self.positions.device)[:, None].expand(-1, self.width)
        return self.unpad(rows if self.segments is None else self.segments * self.rows + rows)

    def last_positions(self) -> Tensor:
        """Return [tokens]: the last position of each token's run. A packed run must start at 0."""
        if self.segments is None:
            return self.unpad(self.pad(self.positions).amax(dim=1, keepdim=True).expand(-1, self.width))
        starts = torch.arange(self.positions.shape[0], device=self.positions.device) - self.positions
        return torch.zeros_like(starts).scatter_reduce_(0, starts, self.positions, "amax")[starts]

    def bias(self) -> Tensor | None:
        """Return [rows, 1, width, width] to add to attention scores, or None if `causal` says it all."""
        return as_bias(self.visible()) if self.needs_mask else None

    def visible(self, columns: Tensor | None = None) -> Tensor:
        """Return the mask [rows, queries, keys], for the queries in `columns` [rows, queries] or for all."""
        keys = torch.arange(self.width, device=self.positions.device)
        queries = keys[:, None] if columns is None else columns[:, :, None]
        seen = (queries >= keys) | (not self.causal)
        if self.prefixes is not None:
            seen = seen | (keys < self.prefixes[:, None, None])
        if self.reach is not None:
            seen = seen & (queries < self.reach[:, None, :])
        if self.segments is not None:
            own = self.segments if columns is None else self.segments.gather(1, columns)
            seen = seen & (own[:, :, None] == self.segments[:, None, :])
        if self.window is not None:
            positions = self.pad(self.positions)
            own = (positions if columns is None else positions.gather(1, columns))[:, :, None]
            seen = seen & (positions[:, None] > own - self.window) & (positions[:, None] < own + self.window)
        return seen.expand(self.rows, -1, -1)

    def places(self) -> Tensor:
        """Return each token's position and span position, as [rows, width, 2]."""
        return self.pad(torch.stack([self.positions, self.within_spans], dim=1))

    def pad(self, x: Tensor) -> Tensor:
        """Turn [tokens, ...] into [rows, width, ...]."""
        if self.slots is not None:
            x = x.new_zeros(self.rows * self.width, *x.shape[1:]).index_copy_(0, self.slots, x)
        return x.unflatten(0, (self.rows, self.width))

    def unpad(self, x: Tensor) -> Tensor:
        """Turn [rows, width, ...] into [tokens, ...]."""
        return select(x.flatten(0, 1), self.slots)

    def pad_heads(self, x: Tensor) -> Tensor:
        """Turn [tokens, heads, head_dim] into [rows, heads, width, head_dim]."""
        return x.unsqueeze(2) if self.width == 1 else self.pad(x).transpose(1, 2)

    def unpad_heads(self, x: Tensor) -> Tensor:
        """Turn [rows, heads, width, head_dim] into [tokens, heads * head_dim]."""
        return x.flatten(1) if self.width == 1 else self.unpad(x.transpose(1, 2).flatten(2))


def as_bias(visible: Tensor) -> Tensor:
    """Turn a mask [rows, queries, keys] into a bias [rows, 1, queries, keys] to add to attention scores."""
    return torch.where(visible[:, None], 0.0, -torch.inf)


def select(x: Tensor, indices: Tensor | None) -> Tensor:
    """Return the flat tokens at these indices. None stands for all."""
    return x if indices is None else x.index_select(0, indices)
