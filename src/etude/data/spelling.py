"""The text of each token in a row, for a person to read."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import tokenizers

from etude.data.patterns import PROMPT
from etude.data.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what a decoder makes of part of a character
_FALLBACK = re.compile(r"<0x(\w\w)>")
# A byte-level vocabulary writes a printable byte as itself, and the others in turn from U+0100.
_SHOWN = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTES = dict(zip(_SHOWN, sorted(range(256), key=lambda byte: chr(byte) not in _SHOWN), strict=True))


def spelled(tokenizer: Tokenizer, ids: Sequence[int]) -> list[bytes]:
    """The UTF-8 that each token adds to those before it. A negative id is a continuous prompt."""
    backend, spellings, before = tokenizer.backend, [], list[int]()
    added = backend.get_added_tokens_decoder()
    for id_ in ids:
        if id_ < 0:
            spellings.append(PROMPT.encode())
            continue
        token = backend.id_to_token(id_) or ""
        text = backend.decode([*before, id_], False).removeprefix(backend.decode(before, False))
        if _BROKEN not in text or _BROKEN in token:
            spelling, before = text.encode(), [id_]
        elif id_ in added:
            spelling = token.encode()
        elif fallback := _FALLBACK.fullmatch(token):
            spelling = bytes.fromhex(fallback[1])
        else:
            spelling = bytes(_BYTES[shown] for shown in token)
        spellings.append(spelling)
    return spellings


def whole_characters(spellings: Sequence[bytes]) -> Iterator[slice]:
    """The shortest runs of tokens that part no character."""
    starts = [at for at, own in enumerate(spellings) if not (at and own and own[0] & 0xC0 == 0x80)]
    return (slice(*bounds) for bounds in pairwise([*starts, len(spellings)]))


def text_of(spellings: Sequence[bytes]) -> str:
    """Where a mask or the end of the row took part of a character, the rest shows as bytes."""
    return b"".join(spellings).decode(errors="backslashreplace")
