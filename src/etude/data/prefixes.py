"""How far sequences agree."""

from collections.abc import Sequence
from typing import Any


def common_length(sequences: Sequence[Any]) -> int:
    """Of the prefix that all of these texts, or tuples of tokens, share."""
    first, last = min(sequences), max(sequences)
    return next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
