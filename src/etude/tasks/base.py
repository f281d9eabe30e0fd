"""What a task consists of, and the steps that the tasks' predictions share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.data.audio.clips import AUDIO
from etude.data.collate import collate_rows
from etude.data.io.columns import ColumnChoice
from etude.data.io.rows import Row
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.text.encode import EncodedText, encode_texts
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError, ModelError
from etude.model.config import TaskConfig
from etude.model.heads import TaskNetwork
from etude.model.networks import NativeNetwork
from etude.tasks.batching import Pipeline, batch_by_length, warn_of_count

NO_TEXT = "no text, so their prediction is null"

Answer = dict[str, Any]  # the fields that `etude predict` adds to a row


class TableSample(NamedTuple):
    """The first rows of a table to predict on, and the columns that the user named in it."""

    rows: Sequence[Row]
    text: ColumnChoice  # for a speech model, the column of recordings
    choices: ColumnChoice


@dataclass(frozen=True, kw_only=True)
class Task:
    """All that the rest of Etude needs to know about one kind of head.

    What a particular model learned, such as its labels, is in its `TaskConfig`.
    """

    reader: type[RowDatasetBuilder[Any]]  # turns the rows of a run's data into records
    head: type[NativeNetwork]  # Etude's network for it. The transformers backend loads `stock_class` instead.
    stock_class: str  # how the name of its class in `transformers` ends
    metrics: Callable[[Mapping[str, Tensor], TaskConfig], dict[str, float]]  # from summed tallies
    pipeline: Callable[[Any, Tokenizer, TableSample], Pipeline[Answer]]  # predicts with a network of its kind
    title: str  # what a model card calls the model
    hub_task: str  # its `pipeline_tag` on the Hugging Face hub
    peft_task: str | None = None  # its `task_type` in `peft`
    per_token: bool = False  # whether the head has an output for each token, and not one for the row
    reads_pairs: bool = False  # whether each input is a pair of texts, however many text columns there are


def encode_rows(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], seq_len: int) -> list[EncodedText]:
    """Encode each text or pair of texts, and warn of those that were truncated."""
    encoded = encode_texts(tokenizer, rows, seq_len)
    warning = f"{{count:,}} of {{total:,}} texts were truncated to {seq_len:,} tokens"
    warn_of_count(warning, sum(row.truncated for row in encoded), len(rows))
    return encoded


@torch.inference_mode()
def run_head(
    network: TaskNetwork, rows: Sequence[EncodedText], positions: Sequence[Sequence[int]] | None = None
) -> list[Tensor]:
    """Return [outputs, labels] of scores for each row, in the target's own unit.

    A row has one output, or one for each of its `positions`.
    """
    scores, device = dict[int, Tensor](), network.device
    for batch in batch_by_length([len(row.ids) for row in rows], device, progress=True):
        batch_positions = positions and [positions[index] for index in batch]
        inputs = collate_rows([rows[index] for index in batch], network.architecture.causal, batch_positions)
        values = network.scores(inputs.to(device)).cpu().double() * network.task.scale + network.task.shift
        sizes = list(map(len, batch_positions)) if batch_positions else 1
        scores.update(zip(batch, values.split(sizes), strict=True))
    return [scores[index] for index in range(len(rows))]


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
