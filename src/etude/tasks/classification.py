"""Text classification and regression: a class, several labels or a number for each row."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from etude.config.settings import Settings
from etude.data.io.columns import ColumnChoice, find_columns, find_text_columns
from etude.data.io.rows import (
    CHUNK_ROWS,
    Row,
)
from etude.data.io.writers import Ranking
from etude.data.labelled.labels import (
    Target,
)
from etude.data.labelled.targets import TargetDatasetBuilder
from etude.data.text.tokenizer import Tokenizer
from etude.model.config import TaskConfig
from etude.model.heads import Classifier, TaskNetwork
from etude.tasks.base import NO_TEXT, Answer, TableSample, Task, check_column_count, encode_rows, run_head
from etude.tasks.batching import Pipeline, check_each_row, check_header
from etude.tasks.metrics import class_metrics
from etude.utils.logging import logger

_TOLERATED_CONFLICTS = 10
_MOST_LISTED, _TOP_FEW = 32, 5  # with more labels than the first, an answer lists only the likeliest
MAX_SCORES = 2**22  # held at a time: a chunk's rows times the labels


class LabelledText(NamedTuple):
    texts: tuple[str, ...]
    target: Target


class LabelledTextBuilder(TargetDatasetBuilder[LabelledText]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[LabelledText | None], Settings]:
        taken = [*find_columns(rows, self._label, ["label", "labels"]), *self._grouping]
        texts = find_text_columns(rows, self._text, taken)
        (targets, found), records = self._targets(rows, given, texts), list[LabelledText | None]()
        for row, target in zip(rows, targets, strict=True):
            own = tuple(row.text(column, self._text.key) for column in texts)
            records.append(LabelledText(own, target) if target is not None and "".join(own).strip() else None)
        if found["objective.problem"] == "single_label":
            self._warn_of_conflicts([record for record in records[:given] if record])
        return records, found | {"data.text_column": texts}

    def _warn_of_conflicts(self, records: Sequence[LabelledText]) -> None:
        """A few are noise. Many suggest a table with a row for each of a text's labels, or for each rater."""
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


def build_pipeline(network: TaskNetwork, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """Return the pipeline that classifies the rows of a table like `sample`."""
    task, text = network.task, sample.text
    columns = find_input_columns(task, sample.rows, text)
    check_header(sample.rows, columns, task.text_columns, text)

    def texts(row: Row) -> list[str]:
        return [row.text(column, text.key) for column in columns]

    def run(rows: Sequence[Row]) -> list[Answer]:
        scores = run_head(network, encode_rows(tokenizer, list(map(texts, rows)), network.seq_len))
        return [class_answer(row[0], task) for row in scores]

    chunk_rows = max(1, min(CHUNK_ROWS, MAX_SCORES // max(1, len(task.labels))))
    return Pipeline(columns, run, empty_answer(task), NO_TEXT, chunk_rows, check_each_row(texts))


def find_input_columns(task: TaskConfig, rows: Sequence[Row], text: ColumnChoice) -> list[str]:
    """Those that the model was trained on, if the table has them."""
    columns = find_text_columns(rows, text.with_default(task.text_columns, rows[0]), task.label_columns)
    check_column_count(rows, task.text_columns, columns, text)
    return columns


def class_answer(scores: Tensor, task: TaskConfig) -> Answer:
    """scores: [labels]"""
    if task.problem == "regression":
        return {"prediction": float(scores[0]) if len(scores) == 1 else scores.tolist()}
    several = task.problem == "multi_label"
    chances = scores.sigmoid() if several else scores.softmax(0)
    chosen = (scores > threshold_logits(task)).nonzero()[:, 0].tolist() if several else [int(scores.argmax())]
    prediction = [task.labels[index] for index in chosen] if several else task.labels[chosen[0]]
    if len(chances) <= _MOST_LISTED:
        return {
            "prediction": prediction,
            "probabilities": dict(zip(task.labels, chances.tolist(), strict=True)),
        }
    shown = {index: float(chances[index]) for index in [*chances.topk(_TOP_FEW).indices.tolist(), *chosen]}
    ranked = sorted(shown, key=lambda index: -shown[index])
    return {"prediction": prediction, "probabilities": Ranking({task.labels[at]: shown[at] for at in ranked})}


def empty_answer(task: TaskConfig) -> Answer:
    return dict.fromkeys(["prediction"] if task.problem == "regression" else ["prediction", "probabilities"])


def threshold_logits(task: TaskConfig) -> Tensor:
    """[labels], or [1] for all: the logit above which each of several labels is chosen."""
    return torch.tensor(task.thresholds or [0.5], dtype=torch.float64).logit()


TEXT_CLASSIFICATION = Task(
    reader=LabelledTextBuilder,
    head=Classifier,
    stock_class="ForSequenceClassification",
    metrics=lambda tallies, task: class_metrics(tallies, task.problem, task.scale),
    pipeline=build_pipeline,
    title="text classifier",
    hub_task="text-classification",
    peft_task="SEQ_CLS",
)
