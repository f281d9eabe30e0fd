"""One source of raw text on its way to token stores: measured, split, then tokenized."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from etude.data.cache import Cache
from etude.data.documents import Reading, read_pieces
from etude.data.holdout import RUNS, SPLITS, SplitText, assign, choose_runs, group_label
from etude.data.overlap import DIGESTS, DigestWriter
from etude.data.remarks import collecting, tell
from etude.data.sources import Source
from etude.data.stamps import Stamps
from etude.data.store import StoreWriter, TokenStore
from etude.data.tokenizer import Tokenizer
from etude.data.view import TokenView
from etude.errors import DataError
from etude.files import write_files
from etude.json_files import read_json, write_json
from etude.observer import Observer

_BATCH_CHARS = 2**20  # encoding takes about a hundred times the text's size in memory
_BATCH_SPANS = 2**13
_SURVEY_FORMAT = 2  # its own, so that a survey can gain a file without every corpus being tokenized again


class TextSource:
    def __init__(
        self,
        source: Source,
        reading: Reading,
        fractions: Mapping[str, float | None],
        split_seed: int,
        cache: Cache,
        observer: Observer,
    ) -> None:
        self.source = source
        self._reading, self._fractions, self._split_seed = reading, fractions, split_seed
        self._cache, self._observer = cache, observer
        self._stamps = Stamps(source.files)
        self._inputs = [source.digest, asdict(reading), dict(fractions), split_seed]

    @cached_property
    def key(self) -> list[Any]:
        """Names the text and its split. A file that drew a remark may once have been read in another way."""
        return [*self._inputs, self.size] if self._remarks else self._inputs

    @cached_property
    def size(self) -> dict[str, int]:
        """Counts of `bytes`, `characters`, `documents` and `empty_rows`."""
        return read_json(self.survey / "size.json")

    def spans(self, task: str) -> Iterator[SplitText]:
        done = reported = 0
        total = self.size["characters"]
        for span in assign(read_pieces(self.source.files, self._reading), np.load(self.survey / RUNS)):
            done += len(span.text)
            if done - reported >= _BATCH_CHARS or done == total:
                self._observer.working(f"{task} {self.source.name}", done, total)
                reported = done
            yield span

    def views(self, tokenizer: Tokenizer) -> dict[str, TokenView]:
        folder = self._cache.entry(
            "tokens", [self.key, tokenizer.digest], lambda to: self._encode(tokenizer, to)
        )
        tell(((self.source.files[index], text) for index, text in self._remarks), self._observer)
        if empty := self.size["empty_rows"]:
            self._observer.warn(f"{self.source.path}: left out {empty:,} row(s) with no text")
        try:
            return {split: TokenView.of(TokenStore(folder / split)) for split in SPLITS}
        except DataError:
            raise DataError(f"The cached tokens in {folder} are damaged. Delete that folder.") from None

    @cached_property
    def survey(self) -> Path:
        return self._cache.entry("splits", [*self._inputs, _SURVEY_FORMAT], self._survey)

    @cached_property
    def _remarks(self) -> list[tuple[int, str]]:
        return read_json(self.survey / "remarks.json")["remarks"]

    def _survey(self, folder: Path) -> None:
        """One quick pass, which also finds any fault in the files before the slow work starts."""
        with self._stamps.unchanged(), collecting() as remarks, (folder / DIGESTS).open("wb") as file:
            self._measure(folder, DigestWriter(file))
        indices = {path: index for index, path in enumerate(self.source.files)}  # the files may move
        write_json(folder / "remarks.json", {"remarks": [(indices[path], text) for path, text in remarks]})

    def _measure(self, folder: Path, digests: DigestWriter) -> None:
        lengths, groups = array("q"), array("Q")
        length = size = reported = empty = 0
        for piece in read_pieces(self.source.files, self._reading):
            digests.add(piece)
            length += len(piece.text)
            size += len(piece.text.encode())
            empty += not piece.text
            if piece.last and length:
                lengths.append(length)
                length = 0
                if piece.group is not None:
                    groups.append(group_label(piece.group))
            if size - reported >= _BATCH_CHARS:
                self._observer.working(f"Reading {self.source.name}", size, 0)
                reported = size
        if not lengths:
            raise DataError(f"{self.source.path} holds no text.")
        labels = np.asarray(groups) if groups else None
        np.save(folder / RUNS, choose_runs(np.asarray(lengths), labels, self._fractions, self._split_seed))
        counts = {"bytes": size, "characters": sum(lengths), "documents": len(lengths), "empty_rows": empty}
        write_json(folder / "size.json", counts)

    def _encode(self, tokenizer: Tokenizer, folder: Path) -> None:
        write_files(folder, tokenizer.files())  # so that the stores can be used on their own
        end = [tokenizer.end_id]
        with self._stamps.unchanged(), ExitStack() as stack:
            writers = {s: stack.enter_context(StoreWriter(folder / s, tokenizer.vocab_size)) for s in SPLITS}
            for batch in _batches(self.spans("Tokenizing")):
                encoded = tokenizer.encode_pieces(
                    [span.text for span in batch], [span.opens for span in batch]
                )
                for span, ids in zip(batch, encoded, strict=True):
                    if span.opens:
                        writers[span.split].end_document()
                    writers[span.split].extend(ids + end if span.closes else ids)


def _batches(spans: Iterable[SplitText]) -> Iterator[list[SplitText]]:
    batch: list[SplitText] = []
    size = 0
    for span in spans:
        batch.append(span)
        size += len(span.text)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_SPANS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
