"""Transformer-XL's memory: each layer's inputs for the last tokens of a stream, without gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from etude.data.text.masking import TokenRow
from etude.model.layout import Layout, Movable, as_bias


class Segment(NamedTuple):
    """How a row stands to its stream."""

    looking: NDArray[np.bool_]  # for each input: whether it is of the document in memory
    text: NDArray[np.int64]  # the inputs to remember, in reading order
    opens: NDArray[np.bool_]  # for each token of the text: whether it begins a document

    @classmethod
    def left_to_right(cls, opens: NDArray[np.bool_]) -> "Segment":
        return cls(np.cumsum(opens) == 0, np.arange(len(opens)), opens)

    @classmethod
    def with_blanks(cls, row: TokenRow, opens: NDArray[np.bool_]) -> "Segment":
        """`opens` is of the text's tokens. They are remembered from Part A or Part B, and no mark is."""
        assert row.order is not None
        return cls(np.full(len(row.inputs), not opens[:1].any()), row.order[1 : 1 + len(opens)], opens)

    @classmethod
    def aside(cls, row: TokenRow) -> "Segment":
        """A row that is no part of the stream, and leaves its memory as it is."""
        return cls(np.zeros(len(row.inputs), np.bool_), np.empty(0, np.int64), np.empty(0, np.bool_))


@dataclass(frozen=True)
class MemoryUpdate(Movable):
    """From one memory to the next."""

    looking: Tensor  # [tokens]
    sources: Tensor  # [rows * size], into the tokens and then the old memory
    added: Tensor  # [rows]: the tokens of each row's last document
    afresh: Tensor  # [rows]: whether that began here

    @classmethod
    def of(cls, segments: Sequence[Segment], size: int) -> "MemoryUpdate":
        lengths = [len(segment.looking) for segment in segments]
        old = sum(lengths) + np.arange(len(segments) * size).reshape(-1, size)
        sources = [
            np.concatenate([kept, start + segment.text])[-size:]
            for kept, start, segment in zip(old, np.cumsum(lengths) - lengths, segments, strict=True)
        ]
        return cls(
            torch.from_numpy(np.concatenate([segment.looking for segment in segments])),
            torch.from_numpy(np.concatenate(sources)),
            torch.tensor(
                [len(own.text) - int(max(np.flatnonzero(own.opens), default=0)) for own in segments]
            ),
            torch.tensor([bool(segment.opens.any()) for segment in segments]),
        )


class XLMemory:
    """For one pass. Of a row's slots, the last `lengths` hold its document."""

    def __init__(self, states: Tensor, lengths: Tensor, handover: MemoryUpdate) -> None:
        """states: [rows, layers, size, hidden]"""
        self._states, self._lengths, self._handover = states, lengths, handover
        self._size = states.size(2)
        self._next: list[Tensor] = []

    def bias(self, layout: Layout) -> Tensor:
        held = torch.arange(self._size, 0, -1, device=self._lengths.device) <= self._lengths[:, None, None]
        earlier = held & layout.pad(self._handover.looking)[:, :, None]
        return as_bias(torch.cat([earlier, layout.visible()], dim=2))

    def places(self, layout: Layout) -> Tensor:
        """Of the memory and then the segment."""
        places = F.pad(layout.places(), (0, 0, self._size, 0))
        places[:, : self._size, 0] = torch.arange(-self._size, 0, device=places.device)
        return places

    def exchange(self, layer: int, inputs: Tensor) -> Tensor:
        """Take a layer's inputs for the next segment, and give [rows * size, hidden] of earlier ones."""
        earlier = self._states[:, layer].flatten(0, 1)
        kept = torch.cat([inputs.detach(), earlier]).index_select(0, self._handover.sources)
        self._next.append(kept.unflatten(0, (-1, self._size)))
        return earlier

    def next_state(self) -> tuple[Tensor, Tensor]:
        """The states and lengths after the pass."""
        lengths = self._lengths * ~self._handover.afresh + self._handover.added
        return torch.stack(self._next, dim=1), lengths.clamp_max(self._size)
