"""Comparing sequences of characters or of tokens."""

from collections.abc import Sequence
from typing import Any


def common_prefix_length(sequences: Sequence[Any]) -> int:
    """Return the length of the prefix that all of these texts, or sequences of tokens, share."""
    first, last = min(sequences), max(sequences)
    return next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
