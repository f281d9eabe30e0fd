"""Text classification and regression: a class, several labels or a number for each row."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.config.settings import Settings
from etude.data.io.columns import ColumnChoice, find_columns, find_text_columns
from etude.data.io.rows import CHUNK_ROWS, Row
from etude.data.io.writers import Ranking
from etude.data.labelled.labels import Target
from etude.data.labelled.targets import TargetDatasetBuilder
from etude.data.text.tokenizer import Tokenizer
from etude.model.config import TaskConfig
from etude.model.heads import Classifier, TaskNetwork
from etude.tasks.base import (
    NO_TEXT,
    Answer,
    Pipeline,
    TableSample,
    Task,
    check_column_count,
    check_each_row,
    check_header,
    encode_rows,
    run_head,
)
from etude.tasks.metrics import class_metrics
from etude.utils.logging import logger

_TOLERATED_CONFLICTS = 10
_MAX_LISTED, _TOP_K = 32, 5  # with more labels than the first, an answer lists only the likeliest
MAX_SCORES = 2**22  # the most that are in memory at once: rows times labels


class LabelledText(NamedTuple):
    """One row: a text or a pair of texts, and its target."""

    texts: tuple[str, ...]
    target: Target


class LabelledTextBuilder(TargetDatasetBuilder[LabelledText]):
    """Reads tables of texts with labels."""

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[LabelledText | None], Settings]:
        columns = find_texts_beside_label(rows, self._text, self._label, self._grouping)
        targets, settings = self._targets(rows, train_rows, columns)
        records: list[LabelledText | None] = []
        for row, target in zip(rows, targets, strict=True):
            texts = tuple(row.text(column, self._text.key) for column in columns)
            has_text = bool("".join(texts).strip())
            records.append(LabelledText(texts, target) if target is not None and has_text else None)
        if settings["objective.problem"] == "single_label":
            self._warn_of_conflicts([record for record in records[:train_rows] if record])
        return records, settings | {"data.text_column": columns}

    def _warn_of_conflicts(self, records: Sequence[LabelledText]) -> None:
        """Warn if many texts have several labels, as when a table has a row for each label or each rater."""
        labels = Counter(texts for texts, _ in set(records))
        conflicts = sum(count > 1 for count in labels.values())
        if conflicts > max(_TOLERATED_CONFLICTS, len(labels) / 10):
            logger.warning(
                f"{conflicts:,} of {len(labels):,} texts have different labels in different rows, and the "
                "model learns to give one. If a text has all of them, join its labels by | in one row"
            )

    def _texts(self, record: LabelledText) -> Sequence[str]:
        return record.texts

    def _target(self, record: LabelledText) -> Target:
        return record.target


def find_texts_beside_label(
    rows: Sequence[Row], text: ColumnChoice, label: ColumnChoice, taken: Sequence[str]
) -> list[str]:
    """Find a table's text columns, among those that are neither its label nor `taken`."""
    return find_text_columns(rows, text, [*find_columns(rows, label, ["label", "labels"]), *taken])


def build_pipeline(network: TaskNetwork, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """Return the pipeline that classifies the rows of a table like `sample`."""
    task, text = network.task, sample.text
    columns = find_input_columns(task, sample.rows, text)
    check_header(sample.rows, columns, task.text_columns, text)

    def texts(row: Row) -> list[str]:
        return [row.text(column, text.key) for column in columns]

    def run(rows: Sequence[Row]) -> list[Answer]:
        scores = run_head(network, encode_rows(tokenizer, list(map(texts, rows)), network.seq_len))
        return class_answers(scores, task)

    chunk_rows = max(1, min(CHUNK_ROWS, MAX_SCORES // max(1, len(task.labels))))
    return Pipeline(columns, run, empty_answer(task), NO_TEXT, chunk_rows, check_each_row(texts))


def find_input_columns(task: TaskConfig, rows: Sequence[Row], text: ColumnChoice) -> list[str]:
    """Find the text columns to predict from: by default those that the model was trained on."""
    columns = find_text_columns(rows, text.with_default(task.text_columns, rows[0]), task.label_columns)
    check_column_count(rows, task.text_columns, columns, text)
    return columns


def class_answers(scores: Tensor, task: TaskConfig) -> list[Answer]:
    """Return each row's prediction and its labels' probabilities, from [rows, labels] of scores."""
    if task.problem == "regression":
        return [{"prediction": values} for values in scores.squeeze(1).tolist()]
    several, labels = task.problem == "multi_label", task.labels
    probs = scores.sigmoid() if several else scores.softmax(dim=1)
    if several:
        chosen = [row.nonzero()[0].tolist() for row in (scores > threshold_logits(task)).numpy()]
    else:
        chosen = scores.argmax(dim=1, keepdim=True).tolist()
    if len(labels) <= _MAX_LISTED:
        listings: list[Any] = [dict(zip(labels, row, strict=True)) for row in probs.tolist()]
    else:
        each = zip(probs.numpy(), probs.topk(_TOP_K).indices.tolist(), chosen, strict=True)
        listed = ({labels[at]: float(row[at]) for at in [*best, *own]} for row, best, own in each)
        listings = [Ranking(sorted(own.items(), key=lambda item: -item[1])) for own in listed]
    return [
        {"prediction": [labels[at] for at in own] if several else labels[own[0]], "probabilities": listing}
        for own, listing in zip(chosen, listings, strict=True)
    ]


def empty_answer(task: TaskConfig) -> Answer:
    """Return the answer for a row that has no input."""
    return dict.fromkeys(["prediction"] if task.problem == "regression" else ["prediction", "probabilities"])


def threshold_logits(task: TaskConfig) -> Tensor:
    """Return the logit above which each of several labels is chosen: [labels], or [1] for all of them."""
    return torch.tensor(task.thresholds or [0.5], dtype=torch.float64).logit()


TEXT_CLASSIFICATION = Task(
    kind=Classifier.kind,
    reader=LabelledTextBuilder,
    head=Classifier,
    stock_class="ForSequenceClassification",
    metrics=lambda tallies, task: class_metrics(tallies, task.problem, task.scale),
    pipeline=build_pipeline,
    title="text classifier",
    hub_task="text-classification",
    peft_task="SEQ_CLS",
)
