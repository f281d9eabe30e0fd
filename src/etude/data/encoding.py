"""Texts and pairs of texts as a model reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.documents import cut_at_seams
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError

_BATCH_CHARACTERS = 2**22
_CHARACTERS_PER_TOKEN = 8  # about twice what prose has, so that the first cut is usually long enough
_SPARE_TOKENS = 256  # a cut may change the tokens of the word that it falls in, but none this far back
_LONGEST_CUT = 2**19  # characters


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
    encoded, at_once = [], max(1, _BATCH_CHARACTERS // _first_guess(seq_len))
    for first in range(0, len(rows), at_once):
        given = [tuple(texts) for texts in rows[first : first + at_once]]
        batch = [_leading_texts(tokenizer, texts, seq_len) for texts in given]
        whole = tokenizer.literal.encode_batch_fast([own[0] if len(own) == 1 else own for own in batch])
        for uncut, texts, encoding in zip(given, batch, whole, strict=True):
            kept = tokenizer.truncating(seq_len).encode(*texts) if len(encoding) > seq_len else encoding
            row = Encoded.of(kept.ids or [tokenizer.start_id])
            if tokenizer.gives_types:
                row.types[: len(kept)] = kept.type_ids
            encoded.append(row._replace(truncated=kept is not encoding or texts != uncut))
    return encoded


def leading_text(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    """A start of `text` whose first `tokens` tokens are those of the whole, and which has more than that
    unless it is the whole.

    Tokenizing takes about a hundred times a text's size in memory, so a text is cut before it is truncated.
    One that gives hardly any tokens, such as megabytes of spaces, is cut all the same.
    """
    size, limit = _first_guess(tokens), max(_LONGEST_CUT, 4 * _first_guess(tokens))
    while size < min(len(text), limit) and _count(tokenizer, text[:size]) < tokens + _SPARE_TOKENS:
        size *= 2
    return text[:size]


def _leading_texts(tokenizer: Tokenizer, texts: tuple[str, ...], seq_len: int) -> tuple[str, ...]:
    """A text or a pair, cut so that truncation to `seq_len` gives what it would give uncut."""
    cut = [leading_text(tokenizer, text, seq_len) for text in texts]
    if len(texts) == 2 and tuple(cut) != texts:
        counts = [_count(tokenizer, text) for text in cut]
        if 3 * min(counts) >= seq_len:
            # Both may lose their ends, and then the longer keeps the odd token. It has to stay the longer.
            totals = [sum(_count(tokenizer, piece) for piece in cut_at_seams(text)) for text in texts]
            longer = 0 if totals[0] > totals[1] else 1
            cut[longer] = leading_text(tokenizer, texts[longer], max(seq_len, counts[1 - longer]))
    return tuple(cut)


def _first_guess(tokens: int) -> int:
    return _CHARACTERS_PER_TOKEN * (tokens + _SPARE_TOKENS)


def _count(tokenizer: Tokenizer, text: str) -> int:
    return len(tokenizer.literal.encode_batch_fast([text], add_special_tokens=False)[0])
