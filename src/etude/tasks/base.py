"""What a task consists of, and the steps that the tasks' predictions share.

A model runs over many rows in batches of similar lengths, and over a table a chunk at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from etude.data.audio.clips import AUDIO
from etude.data.collate import collate_rows
from etude.data.io.columns import ColumnChoice
from etude.data.io.rows import CHUNK_ROWS, Row, is_blank, iter_chunks, match_name
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.text.encode import EncodedText, encode_texts
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError, ModelError
from etude.model.config import DECODER, ENCODER, TaskConfig
from etude.model.heads import TaskNetwork
from etude.model.networks import NativeNetwork
from etude.tasks.replicas import count_replicas, map_batches
from etude.utils.logging import keep_scope, logger, progress_as_part, report_progress

NO_TEXT = "no text, so their prediction is null"

Answer = dict[str, Any]  # the fields that `etude predict` adds to a row
_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}  # in a batch, by the type of device

_Counts = dict[str, tuple[int, int]]
_counts = ContextVar[_Counts | None]("counts", default=None)
Result = TypeVar("Result")
_MAX_WORDS_IN_NAME = 3


def rows_at_once(length: int, device: torch.device) -> int:
    """Return how many rows of this length make a batch for inference, for all replicas together."""
    return max(1, _TOKENS[device.type] // length) * count_replicas()


def batch_by_length(
    lengths: Sequence[int], device: torch.device, progress: bool = False
) -> Iterator[list[int]]:
    """Yield the rows' indices in batches, longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    first, done, total = 0, 0, sum(lengths)
    while first < len(order):
        batch = order[first : first + rows_at_once(lengths[order[first]], device)]
        yield batch
        first, done = first + len(batch), done + sum(lengths[index] for index in batch)
        if progress:
            report_progress("Running the model", done, total)


def map_by_length(
    run: Callable[[list[int]], Result], lengths: Sequence[int], device: torch.device, progress: bool = True
) -> Iterator[tuple[list[int], Result]]:
    """Call `run` on the indices of rows of similar lengths, and yield those indices with each result."""
    return map_batches(run, batch_by_length(lengths, device, progress))


def join_batches(results: Iterable[tuple[Sequence[int], Tensor]]) -> Tensor:
    """Bring the results of all batches to the host, with one wait for the device, and put them in order.

    Each tensor comes after the rows that its entries belong to. The entries of one row keep their order.
    """
    batches, tensors = zip(*results, strict=True)
    rows = torch.from_numpy(np.concatenate(batches))
    return torch.cat(tensors).cpu().index_select(0, rows.argsort(stable=True))


def in_row_order(results: Iterable[tuple[Sequence[int], Sequence[Result]]]) -> list[Result]:
    """Put the results of all batches in order, where each batch has a list with one for each of its rows."""
    by_row = {row: result for rows, own in results for row, result in zip(rows, own, strict=True)}
    return [by_row[row] for row in range(len(by_row))]


class Table(Protocol):
    """Rows that can be counted, and gone through more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Row]: ...


class Pipeline(NamedTuple, Generic[Result]):
    """A model bound to a table's columns, so that it reads every chunk of the table in the same way."""

    columns: Sequence[str]  # a row that has nothing in any of these is empty, and the model does not see it
    run: Callable[[Sequence[Row]], Iterable[Result]]
    empty_result: Result
    empty_warning: str  # ends the warning "N rows have ...", as in "no text, so their prediction is null"
    chunk_rows: int = CHUNK_ROWS
    # Sees every chunk before any is run, to refuse a bad row before the work and not hours into it.
    check: Callable[[Sequence[Row]], object] | None = None


def check_each_row(read: Callable[[Row], object]) -> Callable[[Sequence[Row]], object]:
    """Return a `Pipeline.check` that reads each row's input as the model will."""
    return lambda rows: list(map(read, rows))


def sample_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the first rows that hold anything, or else the first of all, to show what the columns mean."""
    first: list[Row] = []
    for chunk in iter_chunks(rows, lambda row: row.fields):
        if filled := [row for row in chunk if not all(map(is_blank, row.fields.values()))]:
            return filled
        first = first or chunk
    return first


def check_header(
    sample: Sequence[Row], columns: Sequence[str], trained_on: Sequence[str], named: ColumnChoice
) -> None:
    """Refuse a table whose header may be its first row, which would get no result and shift the others.

    A column that the user `named`, or that the model was `trained_on`, is never suspected.
    """
    known = [*named.names, *trained_on]
    for column in columns:
        is_sentence = len(column.split()) > _MAX_WORDS_IN_NAME or column.endswith((".", "!", "?", "。"))
        if is_sentence and not sample[0].headed and match_name(known, column) is None:
            raise DataError(
                f"{sample[0].path} seems to lack a header: it starts with "
                f"{sample[0].format_columns(column)}. Add one, or if that is the column's name, "
                f"give it as {named.key}."
            )


def run_pipeline(pipeline: Pipeline[Result], rows: Table) -> Iterator[tuple[Row, Result]]:
    """Yield each row, in order, with its result. Warnings that count rows come at the end."""
    if pipeline.check and len(rows) > pipeline.chunk_rows:
        for chunk in iter_chunks(rows, lambda row: row.fields, pipeline.chunk_rows):
            if inputs := [row for row in chunk if _has_input(row, pipeline.columns)]:
                pipeline.check(inputs)
    counts: _Counts = {}
    done, empty, first_empty = 0, 0, None
    for chunk in iter_chunks(rows, lambda row: row.fields, pipeline.chunk_rows):
        filled = [_has_input(row, pipeline.columns) for row in chunk]
        inputs = [row for row, has_input in zip(chunk, filled, strict=True) if has_input]
        token = _counts.set(counts)
        try:
            with progress_as_part(done, len(chunk), len(rows)):
                # Not a list: the vectors of all the frames in a chunk of recordings may not fit in memory.
                results = keep_scope(pipeline.run(inputs) if inputs else ())
        finally:
            _counts.reset(token)
        done += len(chunk)
        for row, has_input in zip(chunk, filled, strict=True):
            if not has_input:
                empty, first_empty = empty + 1, first_empty or row.place
            yield row, next(results) if has_input else copy(pipeline.empty_result)
    for warning, (count, total) in counts.items():
        warn_of_count(warning, count, total)
    if empty:
        logger.warning(
            f"{empty:,} of {len(rows):,} rows have {pipeline.empty_warning}. The first is {first_empty}"
        )


def _has_input(row: Row, columns: Sequence[str]) -> bool:
    return row.is_recording or any(row.has(name) and not is_blank(row.value(name)) for name in columns)


def warn_of_count(warning: str, count: int, total: int) -> None:
    """Warn that `count` of `total` rows have some fault. `warning` has the fields `{count}` and `{total}`.

    Within `run_pipeline`, the chunks' counts are added up, and each warning is given once.
    """
    counts = _counts.get()
    if counts is not None:
        earlier_count, earlier_total = counts.get(warning, (0, 0))
        counts[warning] = earlier_count + count, earlier_total + total
    elif count:
        logger.warning(warning.format(count=count, total=total))


class TableSample(NamedTuple):
    """The first rows of a table to predict on, and the columns that the user named in it."""

    rows: Sequence[Row]
    text: ColumnChoice  # for a speech model, the column of recordings
    choices: ColumnChoice
    language: str | None = None  # of recordings, if the user named it


@dataclass(frozen=True, kw_only=True)
class Task:
    """All that the rest of Etude needs to know about one kind of head.

    What a particular model learned, such as its labels, is in its `TaskConfig`.
    """

    kind: str  # by which a model's `TaskConfig` and its network name it
    reader: type[RowDatasetBuilder[Any]]  # turns the rows of a run's data into records
    head: type[NativeNetwork] | None  # Etude's own network for it, if there is one
    stock_class: str  # how the name of its class in `transformers` ends
    metrics: Callable[[Mapping[str, Tensor], TaskConfig], dict[str, float]]  # from summed tallies
    pipeline: Callable[[Any, Tokenizer, TableSample], Pipeline[Answer]]  # predicts with a network of its kind
    title: str  # what a model card calls the model
    hub_task: str  # its `pipeline_tag` on the Hugging Face hub
    peft_task: str | None = None  # its `task_type` in `peft`
    bodies: tuple[str, ...] = (ENCODER, DECODER)  # the kinds of models that can learn it
    model_types: tuple[str, ...] = ()  # the architectures that Etude runs for this task and no other
    outputs: tuple[str, ...] | None = None  # the names of its head's outputs, unless those are labels
    usage: str = 'outputs = model(**tokenizer("The", return_tensors="pt"))'  # for a model card
    per_token: bool = False  # whether the head has an output for each token, and not one for the row
    reads_pairs: bool = False  # whether each input is a pair of texts, however many text columns there are


def encode_rows(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], seq_len: int) -> list[EncodedText]:
    """Encode each text or pair of texts, and warn of those that were truncated."""
    encoded = encode_texts(tokenizer, rows, seq_len)
    warning = f"{{count:,}} of {{total:,}} texts were truncated to {seq_len:,} tokens"
    warn_of_count(warning, sum(row.truncated for row in encoded), len(rows))
    return encoded


@torch.no_grad()  # in inference mode, FSDP would gather weights that can never train
def run_head(
    network: TaskNetwork, rows: Sequence[EncodedText], positions: Sequence[Sequence[int]] | None = None
) -> Tensor:
    """Return [outputs, labels] of scores in the target's own unit, row after row.

    A row has one output, or one for each of its `positions`.
    """
    if not rows:  # as when no text that is to be tagged has a token
        return torch.empty(0, len(network.task.labels), dtype=torch.float64)

    def run(batch: list[int]) -> Tensor:
        batch_positions = positions and [positions[index] for index in batch]
        inputs = collate_rows([rows[index] for index in batch], network.architecture.causal, batch_positions)
        return network.scores(inputs.to(network.device))

    scores = join_batches(
        ([index for index in batch for _ in positions[index]] if positions else batch, own)
        for batch, own in map_by_length(run, [len(row.ids) for row in rows], network.device)
    )
    return scores.double() * network.task.scale + network.task.shift


def check_text(rows: Sequence[Row], column: ColumnChoice) -> None:
    """Refuse recordings as the input of a text model, which would take their names for the text."""
    if rows[0].is_recording or "audio" in column.key or list(rows[0].fields) == [AUDIO]:
        raise ModelError(f"The model reads text, not audio such as that of {rows[0].path}.")


def check_column_count(
    rows: Sequence[Row], trained_on: Sequence[str], found: Sequence[str], text: ColumnChoice
) -> None:
    """Refuse a table in which more or fewer text columns were `found` than the model was trained on."""
    if trained_on and len(found) != len(trained_on):
        raise DataError(
            f"{rows[0].path}: the model reads {' and '.join(trained_on)}. "
            f"Name {len(trained_on)} column(s) with {text.key}."
        )
