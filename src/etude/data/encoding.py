"""Texts and pairs of texts as a model reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError

_BATCH = 1024


class Encoded(NamedTuple):
    ids: NDArray[np.int32]
    types: NDArray[np.int8]
    truncated: bool = False

    @classmethod
    def of(cls, ids: Sequence[int]) -> "Encoded":
        return cls(np.array(ids, dtype=np.int32), np.zeros(len(ids), dtype=np.int8))


def encode_texts(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], seq_len: int) -> list[Encoded]:
    """As `transformers` does with truncation: the longer text of a pair loses its end first."""
    specials = tokenizer.literal.num_special_tokens_to_add(any(len(texts) > 1 for texts in rows))
    if seq_len < specials + 2:
        raise ConfigError(f"data.seq_len={seq_len} leaves no room beside {specials} special tokens.")
    encoded = []
    for first in range(0, len(rows), _BATCH):
        batch = rows[first : first + _BATCH]
        whole = tokenizer.literal.encode_batch_fast(
            [own[0] if len(own) == 1 else tuple(own) for own in batch]
        )
        for texts, encoding in zip(batch, whole, strict=True):
            kept = tokenizer.truncating(seq_len).encode(*texts) if len(encoding) > seq_len else encoding
            row = Encoded.of(kept.ids or [tokenizer.start_id])
            if tokenizer.gives_types:
                row.types[: len(kept)] = kept.type_ids
            encoded.append(row._replace(truncated=kept is not encoding))
    return encoded
