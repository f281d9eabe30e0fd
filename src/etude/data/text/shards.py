"""The units of work on a corpus, each of which a worker can read alone and which has its own cache entries.

A part is a file, a section of a large one, or a run of small ones. Its survey lists its documents, and then
it is one shard. A large file that is one document is one part, which its survey divides into several shards.
"""

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from etude.data.io.cache import ChangeDetector, group_stably
from etude.data.io.rows import collect_remarks, iter_chunks
from etude.data.io.sections import WHOLE, Section
from etude.data.io.tables import has_sections, is_table
from etude.data.io.text_files import can_seek
from etude.data.splits import SplitRanges, hash_group
from etude.data.text.pieces import (
    ReadOptions,
    SplitText,
    TextOffset,
    TextPiece,
    assign_splits,
    read_first_rows,
    read_from_offset,
    read_pieces,
    read_with_offsets,
)
from etude.data.text.token_store import TokenStore, store_files
from etude.utils.files import to_json, value_digest, write_files
from etude.utils.logging import report_progress

DOCUMENTS = "documents.bin"  # in a survey: a `DOCUMENT` for each document that is not empty
SUMMARY = "summary.json"  # in a survey: its `length` in characters or tokens, and more by the kind of part
DOCUMENT = np.dtype([("digest", "<u8"), ("length", "<i8"), ("group", "<u8")])
_DOCUMENT = struct.Struct("<8sqQ")  # one `DOCUMENT`

READ_PER_PROCESS = 2**24  # characters whose reading repays the start of a worker
_SECTION_BYTES = 2**25  # a larger file is divided
_SMALL_BYTES = 2**20  # smaller files share a part, since a cache entry costs more than tokenizing one does
_REPORT_CHARS = 2**20
_BLOCK_CHARS = 2**16
_DOCUMENTS_AT_ONCE = 2**16


class Part(Protocol):
    """What is surveyed at once."""

    @property
    def key(self) -> str:
        """A hash of all that its documents depend on."""

    @property
    def size(self) -> int:
        """About how many bytes it has on disk."""

    def survey(self, folder: Path) -> None:
        """Write `DOCUMENTS` and `SUMMARY`. This also finds any fault in the files before slow work starts."""

    def shards(self, summary: dict[str, Any]) -> Sequence["Shard"]:
        """Return the shards that its survey found."""


class Shard(Protocol):
    """A stretch of a source's documents, laid end to end."""

    @property
    def key(self) -> str:
        """A hash of all that its content depends on."""

    @property
    def length(self) -> int:
        """Its size in characters or tokens."""

    def blocks(self, beyond: int = 0) -> Iterator[NDArray[Any]]:
        """Yield it as code points or token ids, and up to `beyond` more of a document that goes on."""


@dataclass(frozen=True)
class TextPart:
    """Whole files of text, or a section of one."""

    paths: tuple[Path, ...]
    contents: list[list[str]]  # as `Source.contents`
    size: int
    options: ReadOptions
    changes: ChangeDetector
    section: Section = WHOLE
    sections: int = 1  # more for a large file that is one document
    limit: int | None = None  # the rows to read, if not all

    @cached_property
    def key(self) -> str:
        limit = [self.limit] if self.limit else []
        return value_digest([self.contents, asdict(self.options), self.section, self.sections, *limit])

    def pieces(self) -> Iterator[TextPiece]:
        """Return the pieces of all its documents."""
        if self.limit:
            return read_first_rows(self.paths, self.options, self.limit)
        return read_pieces(self.paths, self.options, self.section)

    def survey(self, folder: Path) -> None:
        offsets: list[TextOffset] = []
        if self.sections > 1:
            pieces = read_with_offsets(self.paths[0], self.sections, offsets)
        else:
            pieces = self.pieces()
        with self.changes.unchanged(), collect_remarks() as remarks, (folder / DOCUMENTS).open("wb") as file:
            sizes = self._list_documents(pieces, file)
        indices = {path: index for index, path in enumerate(self.paths)}  # the files may move
        found = {"offsets": offsets, "remarks": [(indices[path], text) for path, text in remarks]}
        write_files(folder, {SUMMARY: to_json(sizes | found)})

    def shards(self, summary: dict[str, Any]) -> list["TextShard"]:
        offsets = [TextOffset(0, 0, 0), *(TextOffset(*each) for each in summary["offsets"])]
        stops = [*(each.position for each in offsets[1:]), summary["length"]]
        return [
            TextShard(self, start, stop - start.position, goes_on=stop < summary["length"])
            for start, stop in zip(offsets, stops, strict=True)
            if stop > start.position
        ]

    def _list_documents(self, pieces: Iterator[TextPiece], file: BinaryIO) -> dict[str, Any]:
        """Write each document's digest, length and group. A digest ignores the spaces around the text."""
        characters = size = empty = length = reported = 0
        new_digest = hashlib.blake2b(digest_size=8).copy
        digest = new_digest()
        for text, last, group in pieces:
            inner = text if length else text.lstrip()
            inner = inner.rstrip() if last else inner
            data = inner.encode()
            digest.update(data)
            length += len(text)
            size += len(data if inner is text else text.encode())
            empty += not text
            if last and length:
                key = 0 if group is None else hash_group(group)
                file.write(_DOCUMENT.pack(digest.digest(), length, key))
                characters, digest, length = characters + length, new_digest(), 0
            if size - reported >= _REPORT_CHARS:
                report_progress("Reading", min(size, self.size), self.size)
                reported = size
        return {"length": characters, "bytes": size, "empty_rows": empty}


def divide_into_parts(
    paths: Sequence[Path], contents: Sequence[list[str]], options: ReadOptions, changes: ChangeDetector
) -> Iterator[TextPart]:
    """Yield the parts of a source's files. Adding a file changes no part but that of its small neighbours."""
    sizes = [changes.size(path) for path in paths]
    for group in group_stably(range(len(paths)), sizes.__getitem__, lambda at: contents[at][1], _SMALL_BYTES):
        own, size = tuple(paths[at] for at in group), sum(sizes[at] for at in group)
        whole = TextPart(own, [contents[at] for at in group], size, options, changes.only(own))
        sections = math.ceil(size / _SECTION_BYTES)
        if sections <= 1 or len(own) > 1 or not _can_divide(own[0], options):
            yield whole
        elif options.documents == "file" and not is_table(own[0]):
            yield replace(whole, sections=sections)
        else:
            for number in range(sections):
                yield replace(whole, size=size // sections, section=Section(number, sections))


def _can_divide(path: Path, options: ReadOptions) -> bool:
    if is_table(path):
        return has_sections(path, options.encoding)
    return not options.group_column and can_seek(path, options.encoding)


@dataclass(frozen=True)
class TextShard:
    """A part of raw text, or a stretch of one that is a single document."""

    part: TextPart
    start: TextOffset
    length: int
    goes_on: bool  # whether its document does, in the next shard

    @cached_property
    def key(self) -> str:
        return value_digest([self.part.key, self.start.position, self.length])

    def blocks(self, beyond: int = 0) -> Iterator[NDArray[np.uint32]]:
        with self.part.changes.unchanged():
            texts = (piece.text for piece in self.pieces(beyond))
            for batch in iter_chunks(texts, str, most_bytes=_BLOCK_CHARS):
                yield np.frombuffer("".join(batch).encode("utf-32-le"), "<u4")

    def pieces(self, beyond: int = 0) -> Iterator[TextPiece]:
        """Return its pieces, and up to `beyond` more characters of a document that goes on."""
        if self.part.sections == 1:
            return self.part.pieces()
        pieces = read_from_offset(self.part.paths[0], self.part.sections, self.start)
        return _take_characters(pieces, self.length + beyond)


def _take_characters(pieces: Iterator[TextPiece], count: int) -> Iterator[TextPiece]:
    for piece in pieces:
        yield piece._replace(text=piece.text[:count])
        count -= len(piece.text)
        if count <= 0:
            return


class Placed(NamedTuple):
    """A shard of text, with what its source's split says of it."""

    shard: TextShard
    ranges: SplitRanges  # counted from its start
    previous: str | None  # the split of the text just before it, if that is of the same document

    @property
    def key(self) -> list[Any]:
        """All that its spans depend on, for a cache key."""
        return [self.shard.key, array_digest(self.ranges), self.previous]

    def spans(self) -> Iterator[SplitText]:
        """Yield its text, cut by split."""
        with self.shard.part.changes.unchanged():
            yield from assign_splits(self.shard.pieces(), self.ranges, self.previous)


def array_digest(values: NDArray[Any]) -> str:
    """Return a hash of an array of 64-bit integers, for a cache key."""
    return hashlib.sha256(values.astype("<i8").tobytes()).hexdigest()


def with_progress(spans: Iterator[SplitText], task: str, length: int) -> Iterator[SplitText]:
    """Yield the spans, which come to `length` characters, and report how far they have come."""
    done = reported = 0
    for span in spans:
        done += len(span.text)
        if done - reported >= _REPORT_CHARS:
            report_progress(task, done, length)
            reported = done
        yield span
    report_progress(task, length, length)


@dataclass(frozen=True)
class StoreShard:
    """One of the user's token stores, which is both a part and its only shard."""

    prefix: Path
    key: str
    changes: ChangeDetector
    length: int = 0  # known after the survey

    @property
    def size(self) -> int:
        return self.changes.size(store_files(self.prefix)[0])

    def survey(self, folder: Path) -> None:
        with self.changes.unchanged(), (folder / DOCUMENTS).open("wb") as file:
            store = TokenStore(self.prefix)
            largest = store.verify()
            for first in range(0, store.documents, _DOCUMENTS_AT_ONCE):
                file.write(_list_store_documents(store, first).data)
                report_progress("Reading", first, store.documents)
        write_files(folder, {SUMMARY: to_json({"length": len(store), "largest_id": largest})})

    def shards(self, summary: dict[str, Any]) -> list["StoreShard"]:
        return [replace(self, length=summary["length"])] if summary["length"] else []

    def blocks(self, beyond: int = 0) -> Iterator[NDArray[Any]]:
        yield TokenStore(self.prefix).tokens


def _list_store_documents(store: TokenStore, first: int) -> NDArray[np.void]:
    lengths = store.document_lengths(first, _DOCUMENTS_AT_ONCE)
    lengths, tokens = lengths[lengths > 0], store.tokens[store.document_start(first) :]
    digests = bytearray()
    for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
        digests += hashlib.blake2b(tokens[stop - length : stop].data, digest_size=8).digest()
    documents = np.zeros(len(lengths), DOCUMENT)
    documents["digest"], documents["length"] = np.frombuffer(digests, "<u8"), lengths
    return documents
