"""One source of a text dataset: raw text to tokenize, or token stores to read in place.

Either kind is first surveyed, in one quick pass that lists its documents, and the split is drawn from that
list. Whatever reads the text of a large source does so shard by shard, in parallel, into the cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from etude.data.io.rows import log_remarks
from etude.data.io.sources import Source
from etude.data.io.workers import Job, Workers
from etude.data.splits import LEFT_OUT, SPLITS, SplitRanges, clip_ranges
from etude.data.text.pieces import ReadOptions, SplitText
from etude.data.text.search import TextSearch
from etude.data.text.shards import (
    DOCUMENT,
    DOCUMENTS,
    READ_PER_PROCESS,
    SUMMARY,
    Part,
    Placed,
    Shard,
    StoreShard,
    TextPart,
    TextShard,
    divide_into_parts,
    with_progress,
)
from etude.data.text.token_store import StoreSlice, TokenStore, TokenView, store_files
from etude.data.text.tokenizer import PIPELINE_FILE, Tokenizer
from etude.errors import DataError
from etude.utils.files import file_digest, read_json, value_digest
from etude.utils.logging import logger

PartT = TypeVar("PartT", bound=Part)
ShardT = TypeVar("ShardT", bound=Shard)


class SurveyedSource(ABC, Generic[PartT, ShardT]):
    """What the two kinds of source have in common. Positions count from the start of the first document."""

    def __init__(self, source: Source, parts: Sequence[PartT], workers: Workers) -> None:
        self.source, self._parts, self._workers = source, parts, workers

    @cached_property
    def key(self) -> str:
        """A hash of all that the source's documents depend on."""
        return value_digest([part.key for part in self._parts])

    @cached_property
    def survey_jobs(self) -> list[Job]:
        """The job that surveys each part."""
        locate, task = partial(self._workers.cache.locate, "surveys"), f"Reading {self.source.name}"
        return [Job(locate(part.key), part.survey, part.size, task) for part in self._parts]

    @cached_property
    def shards(self) -> list[tuple[int, ShardT]]:
        """The shards that are not empty, in order, each after its position."""
        each = zip(self._parts, self._summaries, strict=True)
        shards = [cast(ShardT, shard) for part, summary in each for shard in part.shards(summary)]
        return list(zip(accumulate((shard.length for shard in shards), initial=0), shards, strict=False))

    @cached_property
    def length(self) -> int:
        """The size of the source, in characters or tokens."""
        return self._total("length")

    @property
    def search(self) -> TextSearch:
        """The means to search its text."""
        return TextSearch(self.source.name, self.shards, self._workers)

    def document_lists(self, most: int) -> Iterator[NDArray[np.void]]:
        """Yield what the surveys list, in order, in arrays of `most` documents but for the last."""
        held = bytearray()
        for job in self.survey_jobs:
            with (job.folder / DOCUMENTS).open("rb") as file:
                while block := file.read(min(most * DOCUMENT.itemsize - len(held), 2**20)):
                    held += block
                    if len(held) == most * DOCUMENT.itemsize:
                        yield np.frombuffer(held, DOCUMENT)
                        held = bytearray()
        if held:
            yield np.frombuffer(held, DOCUMENT)

    @abstractmethod
    def _empty_error(self) -> DataError: ...

    @cached_property
    def _summaries(self) -> list[dict[str, Any]]:
        self._workers.run(self.survey_jobs, READ_PER_PROCESS)
        summaries = [read_json(job.folder / SUMMARY) for job in self.survey_jobs]
        if not any(summary["length"] for summary in summaries):
            raise self._empty_error()
        return summaries

    def _total(self, count: str) -> int:
        return sum(summary[count] for summary in self._summaries)


class TextSource(SurveyedSource[TextPart, TextShard]):
    """A source of raw text."""

    def __init__(self, source: Source, options: ReadOptions, workers: Workers, limit: int | None) -> None:
        files, contents, changes = source.files, source.contents, source.changes
        if limit:  # rows are counted from the start, so one worker reads them all
            parts = [TextPart(files, contents, changes.size(files[0]), options, changes, limit=limit)]
        else:
            parts = list(divide_into_parts(files, contents, options, changes))
        super().__init__(source, parts, workers)

    @property
    def bytes(self) -> int:
        """The size of its text in UTF-8."""
        return self._total("bytes")

    def placed(self, ranges: SplitRanges) -> list[Placed]:
        """Return the shards, each with its own part of the source's `ranges`."""
        placed: list[Placed] = []
        for position, shard in self.shards:
            before = placed[-1].ranges[-1, 1] if shard.start.position else LEFT_OUT
            previous = None if before == LEFT_OUT else SPLITS[before]
            placed.append(Placed(shard, clip_ranges(ranges, position, shard.length), previous))
        return placed

    def spans(self, ranges: SplitRanges, task: str) -> Iterator[SplitText]:
        """Yield all the text, cut by split, and report progress under the name `task`."""
        spans = chain.from_iterable(each.spans() for each in self.placed(ranges))
        return with_progress(spans, f"{task} {self.source.name}", self.length)

    def log_remarks(self) -> None:
        """Warn of what the readers guessed or left out."""
        each = zip(self._parts, self._summaries, strict=True)
        log_remarks((part.paths[index], text) for part, found in each for index, text in found["remarks"])
        if empty := self._total("empty_rows"):
            logger.warning(f"{self.source.path}: left out {empty:,} row(s) with no text")

    def _empty_error(self) -> DataError:
        return DataError(f"{self.source.path} holds no text.")


class TokenSource(SurveyedSource[StoreShard, StoreShard]):
    """A source that is tokenized already. Its splits are views of its stores, and nothing is copied."""

    def __init__(self, source: Source, workers: Workers) -> None:
        parts = [
            StoreShard(prefix, value_digest(content), source.changes.only(store_files(prefix)))
            for prefix, content in zip(source.files, source.contents, strict=True)
        ]
        super().__init__(source, parts, workers)

    def views(self, ranges: SplitRanges, tokenizer: Tokenizer) -> dict[str, TokenView]:
        """Return the tokens of each split, after checking that they fit the tokenizer."""
        self._check_made_by(tokenizer)
        for prefix, summary in zip(self.source.files, self._summaries, strict=True):
            if (largest := summary["largest_id"]) >= tokenizer.vocab_size:
                raise DataError(
                    f"{prefix}.bin holds token id {largest:,}, but the tokenizer has only "
                    f"{tokenizer.vocab_size:,} tokens. Set tokenizer.pretrained to the one that made it."
                )
        whole = TokenView.of(*map(TokenStore, self.source.files))
        slices: dict[str, list[StoreSlice]] = {split: [] for split in SPLITS}
        start = 0
        for stop, split in ranges.tolist():
            if split != LEFT_OUT:
                slices[SPLITS[split]] += whole.part(start, stop)
            start = stop
        return {split: TokenView(parts) for split, parts in slices.items()}

    def _check_made_by(self, tokenizer: Tokenizer) -> None:
        beside = filter(Path.is_file, {prefix.parent / PIPELINE_FILE for prefix in self.source.files})
        for path in {file_digest(path): path for path in beside}.values():  # shards have one each
            if not tokenizer.includes(Tokenizer.from_file(path, {})):
                raise DataError(f"{self.source.path} was made by {path}, which is not the tokenizer in use.")

    def _empty_error(self) -> DataError:
        return DataError(f"{self.source.path} holds no tokens.")
