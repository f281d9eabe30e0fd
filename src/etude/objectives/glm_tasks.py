"""Labelled rows as blanks to fill, for mixing into GLM's pre-training."""

from collections.abc import Sequence

import numpy as np

from etude.config.fields import LocalPath
from etude.config.schema import Columns
from etude.data.cloze_presets import ClozeOptions, find_task
from etude.data.columns import Asked
from etude.data.infilling import Marks, Span, TokenRow
from etude.data.order import Feed, Mixture, Shuffled
from etude.errors import ConfigError, DataError
from etude.evaluation.sheet import rows_of
from etude.objectives.setup import Setup

_KEY = "objective.tasks"
_MOST_ROWS_COUNTED = 200_000
_SIZE_EXPONENT = 0.8


class TaskOptions(ClozeOptions):
    path: LocalPath
    text_column: Columns | None = None
    label_column: str | None = None


def task_feed(tasks: Sequence[TaskOptions], setup: Setup) -> Feed[TokenRow]:
    """A large table weighs more than a small one, but less than in proportion."""
    tables = []
    for task in tasks:
        try:
            tables.append(_rows(task, setup))
        except ConfigError as error:
            raise ConfigError(f"{_KEY}, {task.path}: {str(error).replace('objective.', '')}") from None
    feeds = [Shuffled.of(rows, setup.order.fork("task", index)) for index, rows in enumerate(tables)]
    return Mixture(feeds, [min(len(rows), _MOST_ROWS_COUNTED) ** _SIZE_EXPONENT for rows in tables])


def _rows(options: TaskOptions, setup: Setup) -> list[TokenRow]:
    tokenizer, table = (
        setup.corpus.tokenizer,
        rows_of(options.path, _KEY, setup.observer, encoding=setup.config.data.encoding),
    )
    text, label = (
        Asked(getattr(options, key), f"its {key} in {_KEY}") for key in ("text_column", "label_column")
    )
    task, marks, rows = find_task(table, options, text, label), Marks.of(tokenizer), []
    if task.pattern.prompts:
        raise ConfigError("continuous prompts are for the cloze recipe.")
    task.check_words(tokenizer)
    for question in task.answered(table):
        if question.answer is not None:
            before, after, candidates, _ = task.blank(question, tokenizer, setup.seq_len)
            sample = np.array([marks.start, *before, *candidates[question.answer], *after, marks.end])
            rows.append(marks.blanked(sample, [Span(1 + len(before), len(sample) - 1 - len(after))], "short"))
    if not rows:
        raise DataError(f"{options.path} has no row with an answer.")
    if len(rows) < len(table):
        setup.observer.warn(f"left out {len(table) - len(rows):,} row(s) of {options.path} with no answer")
    setup.observer.note(f"Mixing in {len(rows):,} rows of {options.path}, as {task.summary}")
    return rows
