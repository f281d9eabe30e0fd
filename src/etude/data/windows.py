"""A text to tag, as windows of tokens that overlap."""

from bisect import bisect_right
from typing import NamedTuple

from etude.data.documents import cut_at_seams
from etude.data.spans import Extent
from etude.data.tagged import Tagged
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError

_FIRST_IDEOGRAPH = "\u2e80"
_CONTEXT_CHARACTERS = 256


class TagWindow(NamedTuple):
    ids: list[int]  # with the special tokens around them
    own: range  # the text's tokens that this window answers for
    shift: int  # from a token's place in the text to its place in `ids`


class Windowed(NamedTuple):
    tokens: list[Extent]
    words: list[Extent]
    first_tokens: list[int | None]  # of each word, whose tag is theirs. A word may vanish in tokenizing.
    windows: list[TagWindow]


def windowed(row: Tagged, tokenizer: Tokenizer, seq_len: int) -> Windowed:
    """Each token belongs to one window, in which it has context on both sides."""
    (ids, tokens), (before, after) = _tokenized(row.text, tokenizer), tokenizer.frame
    room = seq_len - len(before) - len(after)
    if room < 1:
        raise ConfigError(f"data.seq_len={seq_len} leaves no room beside the special tokens.")
    windows, done, margin = [], 0, room // 8
    while done < len(ids):
        start = max(0, min(done - margin, len(ids) - room))
        stop = len(ids) if start + room >= len(ids) else start + room - margin
        windows.append(
            TagWindow([*before, *ids[start : start + room], *after], range(done, stop), len(before) - start)
        )
        done = stop
    words = _words(row.text, ids, tokens, tokenizer) if row.words is None else row.words
    ends = [end for _, end in tokens]
    firsts = [bisect_right(ends, start) for start, _ in words]
    inside = [
        at if at < len(ids) and tokens[at][0] < end else None
        for at, (_, end) in zip(firsts, words, strict=True)
    ]
    return Windowed(tokens, words, inside, windows)


def _tokenized(text: str, tokenizer: Tokenizer) -> tuple[list[int], list[Extent]]:
    """The tokens' ids and places. A long text goes in pieces, since the tokenizer takes much memory.

    Each piece is read with some of the text around it, so that its edges are not taken for the text's own.
    """
    ids, extents, start = list[int](), list[Extent](), 0
    for piece in cut_at_seams(text):
        first, stop = max(0, start - _CONTEXT_CHARACTERS), start + len(piece)
        encoding = tokenizer.literal.encode(
            text[first : stop + _CONTEXT_CHARACTERS], add_special_tokens=False
        )
        for id_, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if start <= first + begin and (first + begin < stop or stop == len(text)):
                ids.append(id_)
                extents.append(_trimmed(text, (first + begin, first + end)))
        start = stop
    return ids, extents


def _trimmed(text: str, extent: Extent) -> Extent:
    """Many tokenizers count the space before a word as part of it."""
    start, end = extent
    return end - len(text[start:end].lstrip()), end


def _words(text: str, ids: list[int], tokens: list[Extent], tokenizer: Tokenizer) -> list[Extent]:
    words: list[Extent] = []
    for id_, (start, end) in zip(ids, tokens, strict=True):
        if start == end:
            continue
        if tokenizer.is_wordpiece:
            continues = not tokenizer.starts_word[id_]
        else:
            seam = text[max(0, start - 1) : start + 1]
            continues = seam.isalnum() and max(seam) < _FIRST_IDEOGRAPH
        if words and (continues or start < words[-1][1]):  # one character may take several tokens
            words[-1] = words[-1][0], end
        else:
            words.append((start, end))
    return words
