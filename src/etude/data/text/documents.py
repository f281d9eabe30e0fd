"""Files as a stream of documents, in pieces small enough to tokenize in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from etude.data.io.tables import is_table, read_table
from etude.data.io.text_files import open_text
from etude.errors import DataError

PIECE_CHARS = 2**14
# Places where no common tokenizer joins what comes before with what comes after, best first.
_SEAMS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=[^\W_])[^\w']"))


@dataclass(frozen=True)
class ReadOptions:
    """The `data` keys that say how files become documents."""

    text_column: str = "text"
    group_column: str | None = None
    documents: str = "file"
    encoding: str | None = None


class TextPiece(NamedTuple):
    text: str  # empty only for a row without text, which callers count
    last: bool  # of its document
    group: str | None = None


def read_pieces(paths: Iterable[Path], reading: ReadOptions) -> Iterator[TextPiece]:
    for path in paths:
        if is_table(path):
            yield from _row_pieces(path, reading)
        elif reading.group_column:
            raise DataError(f"data.group_column needs a table, but {path} is plain text.")
        else:
            with open_text(path, reading.encoding) as file:
                yield from _join(_fragments(file, reading.documents))


def find_seam(text: str, start: int, reach: int) -> int:
    """Where to cut `text` within `reach` of `start` without changing its tokens, if that can be."""
    for seam in _SEAMS:
        if match := seam.search(text, start, start + reach):
            return match.start()
    return start


def _row_pieces(path: Path, reading: ReadOptions) -> Iterator[TextPiece]:
    for row in read_table(path, reading.encoding):
        text = row.text(reading.text_column, "data.text_column")
        group = None
        if reading.group_column:
            if (value := row.value(reading.group_column, "data.group_column")) is None:
                raise row.error(f"{reading.group_column!r} is null, so the row belongs to no group")
            group = str(value)
        *pieces, rest = cut_at_seams("" if text.isspace() else text)
        for piece in pieces:
            yield TextPiece(piece, False, group)
        yield TextPiece(rest, True, group)


def _fragments(file: TextIO, documents: str) -> Iterator[str | None]:
    """Text of bounded length, and None where a document ends."""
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


def cut_at_seams(text: str) -> list[str]:
    """Pieces of bounded length, which together have the tokens of the whole."""
    pieces, start = [], 0
    while len(text) - start > 2 * PIECE_CHARS:
        seam = find_seam(text, start + PIECE_CHARS, PIECE_CHARS)
        pieces.append(text[start:seam])
        start = seam
    return [*pieces, text[start:]]
