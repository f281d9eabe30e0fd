"""Rotary positions: the frequency at which each pair of features turns, and the ways to stretch them.

A model reads further than it was trained to if its slow pairs are slowed further, so that they meet no angle
that they have not seen. The methods differ in which pairs count as slow.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from etude.model.layout import Layout, to_device
from etude.ops.rotary import Rotation

RopeType = Literal["default", "linear", "llama3", "yarn", "longrope"]


@dataclass(frozen=True)
class Rotary:
    """The settings of rotary positions, under their names in `transformers`. None stands for a default."""

    rope_theta: float = 10000.0  # the base
    rope_type: RopeType = "default"
    partial_rotary_factor: float | None = None  # the share of each head's features that turn
    factor: float | None = None  # by how much the slow pairs are slowed
    original_max_position_embeddings: int | None = None  # the context before it was stretched
    attention_factor: float | None = None  # on queries and keys alike
    # A pair is slow, or fast, if it makes fewer, or more, turns than this over the original context.
    low_freq_factor: float | None = None  # Llama 3's
    high_freq_factor: float | None = None
    beta_slow: float | None = None  # YaRN's
    beta_fast: float | None = None
    truncate: bool | None = None  # whether YaRN rounds those two bounds to whole pairs
    # LongRoPE slows each pair by its own factor: one list is for rows within the original context.
    short_factor: tuple[float, ...] | None = None
    long_factor: tuple[float, ...] | None = None

    @property
    def switches_at(self) -> int | None:
        """The length beyond which a row takes other frequencies, so that its earlier keys no longer serve."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def dim(self, head_dim: int) -> int:
        """Return how many of a head's features turn."""
        return int(head_dim * (self.partial_rotary_factor or 1))

    def rotation(self, layout: Layout, head_dim: int, max_positions: int) -> Rotation:
        """Return the rotation of each token in the layout."""
        frequencies = self._frequencies(self.dim(head_dim) // 2, layout)
        return Rotation.by(layout.positions[:, None] * frequencies, self._scale(max_positions))

    def rotation_2d(self, layout: Layout, head_dim: int) -> Rotation:
        """Return a rotation in which half of the pairs turn with the position, and half with a span's."""
        some = head_dim // 4
        parts = (layout.positions, head_dim // 2 - some), (layout.within_spans, some)
        return Rotation.by(
            torch.cat([at[:, None] * self._frequencies(pairs, layout) for at, pairs in parts], 1)
        )

    @property
    def yarn_reach(self) -> float:
        """How far YaRN has stretched them, or 0. Qwen's configs do not count that in their context."""
        if self.rope_type != "yarn":
            return 0
        return (self.factor or 0) * (self.original_max_position_embeddings or 0)

    def stretched(self, factor: float, original: int) -> "Rotary":
        """Return positions that reach `factor` times as far: by their own method, or YaRN from `original`."""
        if self.rope_type == "default":
            return replace(self, rope_type="yarn", factor=factor, original_max_position_embeddings=original)
        assert self.factor and not self.switches_at
        return replace(self, factor=self.factor * factor, attention_factor=None)

    def _frequencies(self, pairs: int, layout: Layout) -> Tensor:
        """Return each pair's turn from one token to the next, in radians: [pairs] or [tokens, pairs]."""
        indices = torch.arange(pairs, device=layout.positions.device, dtype=torch.float32)
        plain = 1.0 / self.rope_theta ** (indices / pairs)
        if self.rope_type == "default":
            return plain
        if self.switches_at:  # by each row's own length, where `transformers` goes by the batch's longest
            short, long = plain / to_device(
                np.array([self.short_factor, self.long_factor], np.float32), plain.device
            )
            return torch.where(layout.last_positions()[:, None] < self.switches_at, short, long)
        assert self.factor
        return plain.lerp(plain / self.factor, self._slowness(plain, indices).clamp(0, 1))

    def _slowness(self, frequencies: Tensor, indices: Tensor) -> Tensor:
        """Return 1 or more for the pairs to slow by the whole factor, and 0 or less for those to leave."""
        original, pairs = self.original_max_position_embeddings, len(indices)
        if self.rope_type == "linear":
            return torch.ones_like(frequencies)
        assert original
        if self.rope_type == "llama3":
            assert self.low_freq_factor and self.high_freq_factor
            turns = frequencies * (original / math.tau)
            return (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
        # YaRN (Peng et al., 2023) goes by the index of the pair that makes so many turns.
        fast, slow = (
            pairs * math.log(original / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate is not False:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return (indices - fast) / (slow - fast or 0.001)

    def _scale(self, max_positions: int) -> float:
        """Return the factor that keeps attention as sharp over the longer context."""
        original = self.original_max_position_embeddings
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        assert original
        growth = math.log(max(1.0, self.factor or max_positions / original))
        return 1 + 0.1 * growth if self.rope_type == "yarn" else math.sqrt(1 + growth / math.log(original))
