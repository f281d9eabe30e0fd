"""Reading text as a stream of documents, in pieces small enough to tokenize in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from etude.data.io.rows import Row
from etude.data.io.sections import AFTER_BLANK_LINE, AFTER_LINE, BETWEEN_CHARACTERS, WHOLE, Section
from etude.data.io.tables import count_lines_before, is_table, read_section
from etude.data.io.text_files import open_text
from etude.data.splits import LEFT_OUT, SPLITS, SplitRanges
from etude.data.text.tokenizer import PIECE_CHARS, cut_at_seams, find_seam
from etude.errors import DataError

_SEAM_REACH = 32
_BOUNDARIES = {"line": AFTER_LINE, "paragraph": AFTER_BLANK_LINE}  # by `data.documents`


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


class TextOffset(NamedTuple):
    """The start of a piece in a large file that is one document, from which the rest can be read."""

    section: int  # a section that begins shortly before it
    skipped: int  # characters, from the start of that section
    position: int  # characters, from the start of the document


def read_pieces(paths: Iterable[Path], options: ReadOptions, section: Section = WHOLE) -> Iterator[TextPiece]:
    """Yield the documents of these files, or of a section, piece by piece. A table's row is one document."""
    for path in paths:
        if is_table(path):
            yield from _table_pieces(path, options, section)
        elif options.group_column:
            raise DataError(f"data.group_column needs a table, but {path} is plain text.")
        else:
            within = None if section == WHOLE else section.byte_range(path, _BOUNDARIES[options.documents])
            with open_text(path, options.encoding, within=within) as file:
                read = file.read if options.documents == "file" else file.readline
                yield from _text_pieces(iter(partial(read, PIECE_CHARS), ""), options.documents)


def read_first_rows(paths: Iterable[Path], options: ReadOptions, limit: int) -> Iterator[TextPiece]:
    """Yield the first `limit` documents of these files. In a file that is one document, each line counts."""
    for path in paths:
        counts_lines = options.documents == "file" and not is_table(path)
        for piece in read_pieces([path], options):
            lines = piece.text.split("\n") if counts_lines else [piece.text]
            if len(lines) > limit:
                piece = piece._replace(text="\n".join(lines[:limit]) + "\n", last=True)
            yield piece
            limit -= len(lines) - 1 + (piece.last and bool(lines[-1]))
            if limit <= 0:
                return


def read_with_offsets(path: Path, sections: int, offsets: list[TextOffset]) -> Iterator[TextPiece]:
    """Yield a file as one document, and add to `offsets` the first piece of each later section."""
    begun: list[tuple[int, int]] = []  # sections that no piece has started in yet, and their positions

    def read_sections() -> Iterator[str]:
        size = 0
        for number in range(sections):
            begun.extend([(number, size)] if number else [])
            for text in _read_characters(path, Section(number, sections)):
                size += len(text)
                yield text

    position = 0
    for piece in _text_pieces(read_sections(), "file"):
        if reached := [(number, start) for number, start in begun if start <= position]:
            offsets.append(TextOffset(reached[-1][0], position - reached[-1][1], position))
            del begun[: len(reached)]
        position += len(piece.text)
        yield piece


def read_from_offset(path: Path, sections: int, offset: TextOffset) -> Iterator[TextPiece]:
    """Yield the pieces from an offset to the end. A piece depends only on the text from its start on."""

    def read_sections() -> Iterator[str]:
        skipped = offset.skipped
        for number in range(offset.section, sections):
            for text in _read_characters(path, Section(number, sections)):
                if len(text) > skipped:
                    yield text[skipped:]
                skipped = max(0, skipped - len(text))

    return _text_pieces(read_sections(), "file", begun=True)


def _read_characters(path: Path, section: Section) -> Iterator[str]:
    with open_text(path, within=section.byte_range(path, BETWEEN_CHARACTERS)) as file:
        yield from iter(partial(file.read, PIECE_CHARS), "")


def assign_splits(
    pieces: Iterable[TextPiece], ranges: SplitRanges, previous: str | None = None
) -> Iterator[SplitText]:
    """Cut the pieces at the ends of the `ranges`. A cut inside a word moves on to the word's end.

    `previous` is the split of the text just before the first piece, if that is of the same document.
    """
    ends, index, offset = ranges[:, 0].tolist(), 0, 0
    splits = [None if split == LEFT_OUT else SPLITS[split] for split in ranges[:, 1].tolist()]
    for text, last, _ in pieces:
        start, size = 0, len(text)
        while start < size:
            while ends[index] <= offset + start:
                index += 1
            stop, split = size, splits[index]
            if ends[index] < offset + size:
                stop = find_seam(text, ends[index] - offset, min(_SEAM_REACH, ends[index + 1] - ends[index]))
            if split:
                yield SplitText(split, text[start:stop], split != previous, last and stop == size)
            start, previous = stop, split
        offset += size
        if last:
            previous = None


def _table_pieces(path: Path, options: ReadOptions, section: Section) -> Iterator[TextPiece]:
    try:
        yield from _row_pieces(read_section(path, section, options.encoding), options)
    except DataError:
        if lines := count_lines_before(path, section):  # the error again, with its line in the whole file
            deque(_row_pieces(read_section(path, section, options.encoding, 1 + lines), options), maxlen=0)
        raise


def _row_pieces(rows: Iterable[Row], options: ReadOptions) -> Iterator[TextPiece]:
    for row in rows:
        text = row.text(options.text_column, "data.text_column")
        group = None
        if options.group_column:
            value = row.value(options.group_column, "data.group_column")
            if value is None:
                raise row.error(f"{options.group_column!r} is null, so the row belongs to no group")
            group = str(value)
        if text.isspace():
            text = ""
        elif len(text) > PIECE_CHARS:
            *pieces, text = cut_at_seams(text)
            yield from (TextPiece(piece, False, group) for piece in pieces)
        yield TextPiece(text, True, group)


def _text_pieces(texts: Iterable[str], documents: str, begun: bool = False) -> Iterator[TextPiece]:
    """Yield plain text, in which a document is the whole file, a paragraph or a line.

    `texts` are the file's lines or parts of them. `begun` says that the document has had a piece already.
    """
    pending, at_line_start, separator = "", True, ""  # the first is the rest of the document
    for text in texts:
        ends_line = documents != "file" and text[-1] == "\n"
        is_blank_line = at_line_start and ends_line and text.isspace()
        if not is_blank_line:
            pending += separator + (text[:-1] if ends_line else text)
        at_line_start, separator = ends_line, "\n" if ends_line else ""
        if len(pending) > PIECE_CHARS:
            *pieces, pending = cut_at_seams(pending)
            begun |= bool(pieces)
            yield from (TextPiece(piece, False) for piece in pieces)
        if is_blank_line or (ends_line and documents == "line"):
            if begun or pending.strip():
                yield TextPiece(pending, True)
            pending, begun, separator = "", False, ""
    if begun or pending.strip():
        yield TextPiece(pending, True)
