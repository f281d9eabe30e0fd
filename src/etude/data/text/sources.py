"""One source of a text dataset: raw text to tokenize, or token stores to read in place.

Either kind is first surveyed, in one quick pass that lists its documents. The split is drawn from that list,
and `views` then returns the source's tokens for each split. Raw text is read as a stream of documents, in
pieces small enough to tokenize in bounded memory.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from etude.data.io.cache import Cache, ChangeDetector
from etude.data.io.rows import collect_remarks, log_remarks
from etude.data.io.sources import Source
from etude.data.io.tables import is_table, read_table
from etude.data.io.text_files import open_text
from etude.data.splits import LEFT_OUT, SPLITS, SplitRanges, hash_group
from etude.data.text.encode import CorpusEncoder
from etude.data.text.split import DOCUMENT, DOCUMENTS
from etude.data.text.token_store import StoreSlice, StoreWriter, TokenStore, TokenView
from etude.data.text.tokenizer import PIECE_CHARS, PIPELINE_FILE, Tokenizer, cut_at_seams, find_seam
from etude.errors import DataError
from etude.utils.files import read_json, write_files, write_json
from etude.utils.logging import logger, report_progress

_BATCH_CHARS = 2**20  # encoding takes about a hundred times the text's size in memory
_BATCH_SPANS = 2**13
_SEAM_REACH = 32
_DOCUMENT = struct.Struct("<8sqQ")  # one `DOCUMENT`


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


class TextSource:
    """A source of raw text, which is tokenized into a token store for each split, in the cache."""

    def __init__(self, source: Source, options: ReadOptions, special_tokens: str, cache: Cache) -> None:
        self.source, self._special_tokens = source, special_tokens
        self._options, self._cache = options, cache
        self._changes = ChangeDetector(source.files)

    def key(self, ranges: SplitRanges) -> list[Any]:
        """Return the cache key of this text under this split."""
        return [self.survey.name, hashlib.sha256(ranges.astype("<i8").tobytes()).hexdigest()]

    @cached_property
    def size(self) -> dict[str, int]:
        """The counts of `bytes`, `characters`, `documents` and `empty_rows`."""
        return read_json(self.survey / "size.json")

    @property
    def length(self) -> int:
        """The size of the source, in characters."""
        return self.size["characters"]

    @cached_property
    def survey(self) -> Path:
        """The cache entry that lists the source's documents."""
        return self._cache.entry("surveys", [self.source.digest, asdict(self._options)], self._survey)

    def blocks(self) -> Iterator[NDArray[np.uint32]]:
        """Yield the documents end to end, as code points."""
        with self._changes.unchanged():
            for piece in read_pieces(self.source.files, self._options):
                yield np.frombuffer(piece.text.encode("utf-32-le"), "<u4")

    def spans(self, ranges: SplitRanges, task: str) -> Iterator[SplitText]:
        """Yield the text, cut by split, and report progress under the name `task`."""
        done = reported = 0
        for span in assign_splits(read_pieces(self.source.files, self._options), ranges):
            done += len(span.text)
            if done - reported >= _BATCH_CHARS:
                report_progress(f"{task} {self.source.name}", done, self.length)
                reported = done
            yield span
        report_progress(f"{task} {self.source.name}", self.length, self.length)

    def views(self, ranges: SplitRanges, tokenizer: Tokenizer) -> dict[str, TokenView]:
        """Return the tokens of each split. The text is tokenized now, unless it is in the cache."""
        inputs = [self.key(ranges), tokenizer.digest, self._special_tokens]
        folder = self._cache.entry("tokens", inputs, lambda to: self._encode(ranges, tokenizer, to))
        remarks = read_json(self.survey / "remarks.json")["remarks"]
        log_remarks((self.source.files[index], text) for index, text in remarks)
        if empty := self.size["empty_rows"]:
            logger.warning(f"{self.source.path}: left out {empty:,} row(s) with no text")
        try:
            return {split: TokenView.of(TokenStore(folder / split)) for split in SPLITS}
        except DataError:
            raise DataError(f"The cached tokens in {folder} are damaged. Delete that folder.") from None

    def _survey(self, folder: Path) -> None:
        """List the documents. This also finds any fault in the files before the slow work starts."""
        with self._changes.unchanged(), collect_remarks() as remarks, (folder / DOCUMENTS).open("wb") as file:
            write_json(folder / "size.json", self._list_documents(file))
        indices = {path: index for index, path in enumerate(self.source.files)}  # the files may move
        write_json(folder / "remarks.json", {"remarks": [(indices[path], text) for path, text in remarks]})

    def _list_documents(self, file: BinaryIO) -> dict[str, int]:
        """Write each document's digest, length and group. A digest ignores the spaces around the text."""
        characters = size = documents = empty = length = reported = 0
        new_digest = hashlib.blake2b(digest_size=8).copy
        digest = new_digest()
        for text, last, group in read_pieces(self.source.files, self._options):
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
                characters, documents = characters + length, documents + 1
                digest, length = new_digest(), 0
            if size - reported >= _BATCH_CHARS:
                report_progress(f"Reading {self.source.name}", size, 0)
                reported = size
        if not documents:
            raise DataError(f"{self.source.path} holds no text.")
        return {"bytes": size, "characters": characters, "documents": documents, "empty_rows": empty}

    def _encode(self, ranges: SplitRanges, tokenizer: Tokenizer, folder: Path) -> None:
        write_files(folder, tokenizer.files())  # so that the stores can be used on their own
        encoder = CorpusEncoder(tokenizer, reads_templates=self._special_tokens != "text")
        with self._changes.unchanged(), ExitStack() as stack:
            writers = {s: stack.enter_context(StoreWriter(folder / s, tokenizer.vocab_size)) for s in SPLITS}
            for splits, texts, opens, closes in _batches(self.spans(ranges, "Tokenizing")):
                encoded = encoder.encode(texts, opens, closes)
                lengths = np.array(list(map(len, encoded)))
                ids = np.insert(np.concatenate(encoded), lengths.cumsum()[closes], tokenizer.end_id)
                lengths += closes
                for split, writer in writers.items():
                    own = np.array([each == split for each in splits])
                    starts = np.cumsum(lengths * own) - lengths
                    writer.extend(ids[own.repeat(lengths)], starts[own & opens].tolist())


def _batches(spans: Iterator[SplitText]) -> Iterator[tuple[list[str], list[str], list[bool], list[bool]]]:
    """Yield spans in batches, as a list for each field: holding the tuples sets off garbage collection."""
    while True:
        splits, texts, opens, closes, size = [], [], [], [], 0
        for split, text, first, last in islice(spans, _BATCH_SPANS):
            splits.append(split)
            texts.append(text)
            opens.append(first)
            closes.append(last)
            size += len(text)
            if size >= _BATCH_CHARS:
                break
        if not texts:
            return
        yield splits, texts, opens, closes


class TokenSource:
    """A source that is tokenized already. Its splits are views of its stores, and nothing is copied."""

    def __init__(self, source: Source, cache: Cache) -> None:
        self.source, self._cache = source, cache

    @property
    def length(self) -> int:
        """The size of the source, in tokens."""
        return sum(map(len, self._stores))

    @cached_property
    def survey(self) -> Path:
        """The cache entry that lists the source's documents."""
        return self._cache.entry("surveys", [self.source.digest], self._survey)

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the documents end to end, as token ids."""
        return (store.tokens for store in self._stores)

    def views(self, ranges: SplitRanges, tokenizer: Tokenizer) -> dict[str, TokenView]:
        """Return the tokens of each split, after checking that they fit the tokenizer."""
        self._check_made_by(tokenizer)
        stores = self._stores
        for store, largest in zip(stores, read_json(self.survey / "size.json")["largest_ids"], strict=True):
            if largest >= tokenizer.vocab_size:
                raise DataError(
                    f"{store.prefix}.bin holds token id {largest:,}, but the tokenizer has only "
                    f"{tokenizer.vocab_size:,} tokens. Set tokenizer.pretrained to the one that made it."
                )
        whole = TokenView.of(*stores)
        slices: dict[str, list[StoreSlice]] = {split: [] for split in SPLITS}
        start = 0
        for stop, split in ranges.tolist():
            if split != LEFT_OUT:
                slices[SPLITS[split]] += whole.part(start, stop)
            start = stop
        return {split: TokenView(parts) for split, parts in slices.items()}

    def _check_made_by(self, tokenizer: Tokenizer) -> None:
        for path in {prefix.parent / PIPELINE_FILE for prefix in self.source.files}:
            if path.is_file() and not tokenizer.includes(Tokenizer.from_file(path, {})):
                raise DataError(f"{self.source.path} was made by {path}, which is not the tokenizer in use.")

    @cached_property
    def _stores(self) -> list[TokenStore]:
        return [TokenStore(prefix) for prefix in self.source.files]

    def _survey(self, folder: Path) -> None:
        write_json(folder / "size.json", {"largest_ids": [store.verify() for store in self._stores]})
        if not self.length:
            raise DataError(f"{self.source.path} holds no tokens.")
        with (folder / DOCUMENTS).open("wb") as file:
            for store in self._stores:
                _list_store_documents(store).tofile(file)


def _list_store_documents(store: TokenStore) -> NDArray[np.void]:
    lengths = store.document_lengths()
    lengths = lengths[lengths > 0]
    digests = bytearray()
    for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
        digests += hashlib.blake2b(store.tokens[stop - length : stop].data, digest_size=8).digest()
    documents = np.zeros(len(lengths), DOCUMENT)
    documents["digest"], documents["length"] = np.frombuffer(digests, "<u8"), lengths
    return documents


def read_pieces(paths: Iterable[Path], options: ReadOptions) -> Iterator[TextPiece]:
    """Yield the documents of these files piece by piece. Each row of a table is one document."""
    for path in paths:
        if is_table(path):
            yield from _row_pieces(path, options)
        elif options.group_column:
            raise DataError(f"data.group_column needs a table, but {path} is plain text.")
        else:
            with open_text(path, options.encoding) as file:
                yield from _text_pieces(file, options.documents)


def assign_splits(pieces: Iterable[TextPiece], ranges: SplitRanges) -> Iterator[SplitText]:
    """Cut the pieces at the ends of the `ranges`. A cut inside a word moves on to the word's end."""
    ends, index, offset = ranges[:, 0].tolist(), 0, 0
    splits = [None if split == LEFT_OUT else SPLITS[split] for split in ranges[:, 1].tolist()]
    previous: str | None = None  # the split of the text just before, in this document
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


def _row_pieces(path: Path, options: ReadOptions) -> Iterator[TextPiece]:
    for row in read_table(path, options.encoding):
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


def _text_pieces(file: TextIO, documents: str) -> Iterator[TextPiece]:
    """Yield a plain text file, in which a document is the whole file, a paragraph or a line."""
    pending, begun = "", False  # the rest of the document, and whether a piece of it has been yielded
    at_line_start, separator = True, ""
    for text in iter(partial(file.read if documents == "file" else file.readline, PIECE_CHARS), ""):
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
