"""Encoded rows as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.data.encoding import Encoded
from etude.model.layout import Layout
from etude.model.movable import Movable


@dataclass(frozen=True)
class Inputs(Movable):
    layout: Layout
    tokens: Tensor  # [tokens]
    types: Tensor  # [tokens]
    read: Tensor  # [read], into the tokens: where a head looks

    @classmethod
    def of(
        cls, rows: Sequence[Encoded], causal: bool, read: Sequence[Sequence[int]] | None = None
    ) -> "Inputs":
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
