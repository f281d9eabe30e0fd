"""Collation: turning rows of token ids or audio frames into the tensors of one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.data.audio.features import Frames
from etude.data.text.encode import EncodedText
from etude.data.text.masking import MaskedTokens, TokenRow
from etude.data.text.token_store import Ids
from etude.model.backbone import AudioInput, ModelInput
from etude.model.cache import MemoryUpdate
from etude.model.encoder_decoder import EncoderDecoderInput
from etude.model.layout import Layout, Movable
from etude.model.prefixes import share_prefixes


def collate_rows(
    rows: Sequence[EncodedText], causal: bool, output_positions: Sequence[Sequence[int]] | None = None
) -> ModelInput:
    """Batch encoded rows, with outputs at the given positions within each row.

    By default a row has one output, at a token that has seen all the others: its last if `causal`, and
    otherwise its first.
    """
    lengths = [len(row.ids) for row in rows]
    if output_positions is None:
        output_positions = [[length - 1 if causal else 0] for length in lengths]
    return ModelInput(
        Layout.of(lengths, causal=causal),
        _concatenate([row.ids for row in rows]),
        _concatenate([row.types for row in rows]),
        _flat_positions(lengths, output_positions),
    )


def collate_clips(clips: Sequence[Sequence[Frames]], output_positions: Tensor | None = None) -> AudioInput:
    """Batch audio clips, each given as its chunks. Every chunk becomes a row."""
    rows = [chunk for clip in clips for chunk in clip]
    clip_lengths = [sum(map(len, clip)) for clip in clips]
    return AudioInput(
        Layout.of([len(row) for row in rows], causal=False),
        torch.from_numpy(np.concatenate(rows)),
        output_positions=output_positions,
        clip_indices=torch.from_numpy(np.repeat(np.arange(len(clips)), clip_lengths)),
        clip_lengths=torch.tensor(clip_lengths),
    )


@dataclass(frozen=True)
class ScoredInputs(Movable):
    """A language model's batch: tokens, and the targets that some of them should predict."""

    layout: Layout
    tokens: Tensor  # [tokens]
    scored: Tensor  # [targets]: the index of the token that predicts each
    targets: Tensor  # [targets]

    @classmethod
    def of(cls, rows: Sequence[TokenRow]) -> "ScoredInputs":
        """Batch rows whose last inputs are scored. Either all of them have blanks to fill, or none has."""
        lengths = [len(row.inputs) for row in rows]
        unscored = [len(row.inputs) - len(row.targets) for row in rows]
        layout = Layout.of(lengths, causal=True)
        if places := [row.places for row in rows if row.places is not None]:
            positions, span_positions = torch.from_numpy(np.concatenate(places, axis=1))
            layout = replace(
                layout, positions=positions, span_positions=span_positions, prefixes=torch.tensor(unscored)
            )
        scored = _flat_positions(lengths, list(map(np.arange, unscored, lengths)))
        tokens = _concatenate([row.inputs for row in rows])
        return cls(layout, tokens, scored, _concatenate([row.targets for row in rows]))

    @classmethod
    def masked(cls, rows: Sequence[Ids], masked: Sequence[MaskedTokens]) -> "ScoredInputs":
        """Batch the masked versions of `rows`. The targets are the original tokens that were chosen."""
        lengths = [len(row) for row in rows]
        scored = _flat_positions(lengths, [row.chosen for row in masked])
        tokens = _concatenate([row.inputs for row in masked])
        return cls(Layout.of(lengths, causal=False), tokens, scored, _concatenate(rows)[scored])

    @classmethod
    def causal(cls, rows: Sequence[Ids], scored: Sequence[NDArray[np.bool_]], share: bool) -> "ScoredInputs":
        """Batch rows in which each token that is `scored` is the target of the one before it.

        With `share`, a prefix that several rows have is read once, where that is worth it.
        """
        inputs = [row[:-1].astype(np.int64) for row in rows]
        tokens = np.concatenate(inputs)
        predicting = np.flatnonzero(np.concatenate([own[1:] for own in scored]))
        targets = np.concatenate([row[1:] for row in rows], dtype=np.int64)[predicting]
        shared = share_prefixes(inputs) if share else None
        if shared:
            layout, places = shared
            tokens, predicting = tokens[np.unique(places, return_index=True)[1]], places[predicting]
        else:
            layout = Layout.of([len(row) for row in inputs], causal=True)
        return cls(layout, *map(torch.from_numpy, (tokens, predicting, targets)))


def collate_targets(
    source: ModelInput, start: Sequence[int], targets: Sequence[NDArray[np.integer]]
) -> tuple[EncoderDecoderInput, Tensor]:
    """Return the input whose decoder reads each target after the `start`, and the tokens to predict."""
    rows = [np.concatenate([start, target]) for target in targets]
    decoder = ScoredInputs.causal(rows, [np.arange(len(row)) >= len(start) for row in rows], share=False)
    inputs = EncoderDecoderInput(
        decoder.layout, decoder.tokens, output_positions=decoder.scored, source=source
    )
    return inputs, decoder.targets


class Segment(NamedTuple):
    """How one row reads and updates the Transformer-XL memory of its stream."""

    sees_memory: NDArray[np.bool_]  # for each input: whether it belongs to the document in memory
    text: NDArray[np.int64]  # indices of the inputs to keep in memory, in reading order
    opens: NDArray[np.bool_]  # for each token of the text: whether it begins a document

    @classmethod
    def left_to_right(cls, opens: NDArray[np.bool_]) -> "Segment":
        """Describe a plain row, all of which goes into memory."""
        return cls(np.cumsum(opens) == 0, np.arange(len(opens)), opens)

    @classmethod
    def with_blanks(cls, row: TokenRow, opens: NDArray[np.bool_]) -> "Segment":
        """Describe an infilling row. Its text is kept from Part A or Part B, and its markers are not."""
        assert row.order is not None
        return cls(np.full(len(row.inputs), not opens[:1].any()), row.order[1 : 1 + len(opens)], opens)

    @classmethod
    def aside(cls, row: TokenRow) -> "Segment":
        """Describe a row that is no part of the stream, and leaves its memory as it is."""
        return cls(np.zeros(len(row.inputs), np.bool_), np.empty(0, np.int64), np.empty(0, np.bool_))


def collate_segments(segments: Sequence[Segment], size: int) -> MemoryUpdate:
    """Work out how a batch of segments updates a memory of `size` tokens a row."""
    lengths = [len(segment.sees_memory) for segment in segments]
    old_slots = sum(lengths) + np.arange(len(segments) * size).reshape(-1, size)
    sources = [
        np.concatenate([old, start + segment.text])[-size:]
        for old, start, segment in zip(old_slots, np.cumsum(lengths) - lengths, segments, strict=True)
    ]
    return MemoryUpdate(
        torch.from_numpy(np.concatenate([segment.sees_memory for segment in segments])),
        torch.from_numpy(np.concatenate(sources)),
        torch.tensor([len(each.text) - int(max(np.flatnonzero(each.opens), default=0)) for each in segments]),
        torch.tensor([bool(segment.opens.any()) for segment in segments]),
    )


def _concatenate(rows: Sequence[NDArray[np.integer]]) -> Tensor:
    return torch.from_numpy(np.concatenate(rows, dtype=np.int64))


def _flat_positions(lengths: Sequence[int], positions: Sequence[Sequence[int] | Ids]) -> Tensor:
    """Turn positions within each row into indices into the flat tokens."""
    starts = np.cumsum(lengths) - lengths
    pairs = zip(starts, positions, strict=True)
    return _concatenate([start + np.array(own, np.int64) for start, own in pairs])
