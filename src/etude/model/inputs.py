"""Encoded rows as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from etude.data.text.encode import EncodedText
from etude.data.text.masking import MaskedTokens, TokenRow
from etude.data.text.token_store import Ids
from etude.model.layout import Layout, Movable


@dataclass(frozen=True)
class ModelInput(Movable):
    layout: Layout
    tokens: Tensor  # [tokens]
    types: Tensor | None  # [tokens]
    read: Tensor | None  # [read], into the tokens: where a head looks; None for everywhere

    @classmethod
    def of(
        cls, rows: Sequence[EncodedText], causal: bool, read: Sequence[Sequence[int]] | None = None
    ) -> "ModelInput":
        """Unless `read` gives each row's places, it has one: a token that has seen all the others."""
        lengths = np.array([len(row.ids) for row in rows])
        starts = np.cumsum(lengths) - lengths
        if read is None:
            places = starts + (lengths - 1) * causal
        else:
            places = np.concatenate(
                [start + np.array(own, np.int64) for start, own in zip(starts, read, strict=True)]
            )
        return cls(
            Layout.of(lengths.tolist(), causal=causal),
            torch.from_numpy(np.concatenate([row.ids for row in rows], dtype=np.int64)),
            torch.from_numpy(np.concatenate([row.types for row in rows], dtype=np.int64)),
            torch.from_numpy(places),
        )


@dataclass(frozen=True)
class ScoredInputs(Movable):
    layout: Layout
    tokens: Tensor  # [tokens]
    scored: Tensor  # [targets], into the tokens
    targets: Tensor  # [targets]

    @classmethod
    def of(cls, rows: Sequence[TokenRow]) -> "ScoredInputs":
        """All of them have blanks, or none has."""
        unscored = [len(row.inputs) - len(row.targets) for row in rows]
        layout = Layout.of([len(row.inputs) for row in rows], causal=True)
        if places := [row.places for row in rows if row.places is not None]:
            positions, within = torch.from_numpy(np.concatenate(places, axis=1))
            layout = replace(
                layout, positions=positions, span_positions=within, prefixes=torch.tensor(unscored)
            )
        scored = [np.arange(len(row.inputs)) >= first for row, first in zip(rows, unscored, strict=True)]
        return cls(
            layout,
            torch.from_numpy(np.concatenate([row.inputs for row in rows], dtype=np.int64)),
            torch.from_numpy(np.flatnonzero(np.concatenate(scored))),
            torch.from_numpy(np.concatenate([row.targets for row in rows], dtype=np.int64)),
        )

    @classmethod
    def masked(cls, rows: Sequence[Ids], masked: Sequence[MaskedTokens]) -> "ScoredInputs":
        lengths = [len(row) for row in rows]
        starts = np.cumsum(lengths) - lengths
        chosen = np.concatenate([start + own.chosen for start, own in zip(starts, masked, strict=True)])
        arrays = np.concatenate([own.inputs for own in masked]), chosen, np.concatenate(rows)[chosen]
        return cls(Layout.of(lengths, causal=False), *map(torch.from_numpy, arrays))
