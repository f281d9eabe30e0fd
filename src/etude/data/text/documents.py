"""Reading files as a stream of documents, in pieces small enough to tokenize in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from etude.data.io.tables import is_table, read_table
from etude.data.io.text_files import open_text
from etude.data.splits import LEFT_OUT, SPLITS, SplitRanges
from etude.errors import DataError

PIECE_CHARS = 2**14
# A seam is a place where no common tokenizer joins the two sides. The best kind is first.
_SEAMS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=[^\W_])[^\w']"))

_SEAM_REACH = 32


@dataclass(frozen=True)
class ReadOptions:
    """The `data` keys that say how files become documents."""

    text_column: str = "text"
    group_column: str | None = None
    documents: str = "file"
    encoding: str | None = None


class TextPiece(NamedTuple):
    """A part of a document, or all of a short one."""

    text: str  # empty only for a row without text, which callers count
    last: bool  # whether it ends its document
    group: str | None = None


class SplitText(NamedTuple):
    """A part of a document that lies within one split."""

    split: str
    text: str
    opens: bool  # nothing comes before it in its document, or what does is in another split
    closes: bool  # its document ends here


def read_pieces(paths: Iterable[Path], options: ReadOptions) -> Iterator[TextPiece]:
    """Yield the documents of these files piece by piece. Each row of a table is one document."""
    for path in paths:
        if is_table(path):
            yield from _row_pieces(path, options)
        elif options.group_column:
            raise DataError(f"data.group_column needs a table, but {path} is plain text.")
        else:
            with open_text(path, options.encoding) as file:
                yield from _join(_fragments(file, options.documents))


def assign_splits(pieces: Iterable[TextPiece], ranges: SplitRanges) -> Iterator[SplitText]:
    """Cut the pieces at the ends of the `ranges`. A cut inside a word moves on to the word's end."""
    ends, index, offset = ranges[:, 0].tolist(), 0, 0
    previous: str | None = None  # the split of the text just before, in this document
    for piece in pieces:
        start, size = 0, len(piece.text)
        while start < size:
            while ends[index] <= offset + start:
                index += 1
            stop = min(size, ends[index] - offset)
            if stop < size:
                stop = find_seam(piece.text, stop, min(_SEAM_REACH, ends[index + 1] - ends[index]))
            split = None if ranges[index, 1] == LEFT_OUT else SPLITS[ranges[index, 1]]
            if split:
                yield SplitText(split, piece.text[start:stop], split != previous, piece.last and stop == size)
            start, previous = stop, split
        offset += size
        if piece.last:
            previous = None


def cut_at_seams(text: str) -> list[str]:
    """Cut a text into pieces of bounded length, whose tokens together are those of the whole."""
    pieces, start = [], 0
    while len(text) - start > 2 * PIECE_CHARS:
        seam = find_seam(text, start + PIECE_CHARS, PIECE_CHARS)
        pieces.append(text[start:seam])
        start = seam
    return [*pieces, text[start:]]


def find_seam(text: str, start: int, reach: int) -> int:
    """Return a place within `reach` of `start` where a cut leaves the tokens unchanged, or else `start`."""
    for seam in _SEAMS:
        if match := seam.search(text, start, start + reach):
            return match.start()
    return start


def _row_pieces(path: Path, options: ReadOptions) -> Iterator[TextPiece]:
    for row in read_table(path, options.encoding):
        text = row.text(options.text_column, "data.text_column")
        group = None
        if options.group_column:
            value = row.value(options.group_column, "data.group_column")
            if value is None:
                raise row.error(f"{options.group_column!r} is null, so the row belongs to no group")
            group = str(value)
        *pieces, rest = cut_at_seams("" if text.isspace() else text)
        for piece in pieces:
            yield TextPiece(piece, False, group)
        yield TextPiece(rest, True, group)


def _fragments(file: TextIO, documents: str) -> Iterator[str | None]:
    """Yield text of bounded length, and None where a document ends."""
    if documents == "file":
        yield from iter(lambda: file.read(PIECE_CHARS), "")
    else:
        at_line_start, in_paragraph = True, False
        for line in iter(lambda: file.readline(PIECE_CHARS), ""):
            ended = line.endswith("\n")
            if at_line_start and ended and line.isspace():
                in_paragraph = False
                yield None
                continue
            yield ("\n" if at_line_start and in_paragraph else "") + line.removesuffix("\n")
            at_line_start, in_paragraph = ended, documents == "paragraph"
            if ended and documents == "line":
                yield None
    yield None


def _join(fragments: Iterable[str | None]) -> Iterator[TextPiece]:
    pending, begun = "", False
    for fragment in fragments:
        if fragment is None:
            if begun or pending.strip():
                yield TextPiece(pending, True)
            pending, begun = "", False
        else:
            *pieces, pending = cut_at_seams(pending + fragment)
            for piece in pieces:
                begun = True
                yield TextPiece(piece, False)
