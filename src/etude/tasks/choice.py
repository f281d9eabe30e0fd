"""Multiple choice: each row is a question, and the model scores it together with each of its choices."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from etude.config.settings import Settings
from etude.data.io.columns import ClassName, ColumnChoice, find_columns, unclear_column_error
from etude.data.io.rows import Row, as_list, format_names, is_blank, normalize_name
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.labelled.labels import normalize_label, sort_labels, to_label
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.model.heads import Chooser, TaskNetwork
from etude.tasks.base import (
    NO_TEXT,
    Answer,
    Pipeline,
    TableSample,
    Task,
    check_each_row,
    encode_rows,
    run_head,
)
from etude.tasks.metrics import safe_divide
from etude.utils.logging import logger, quote_data

# The usual names of the columns of the question, of a list of choices, and of the answer.
_CONTEXTS = (
    *("premise question", "context question", "passage question", "article question"),
    *("context", "question", "question_stem", "premise", "goal", "ctx", "prompt", "text", "sentence"),
)
_LISTS = ("choices", "options", "endings", "candidates", "answers")
_ANSWERS = ("label", "answer", "answer_key", "correct", "gold", "target")
_ONE_CHOICE = re.compile(r"(choice|option|ending|answer|sol|candidate)(\d+|[a-z])|[a-j]")
FIRST_THAT_FITS = -1  # for `answers_from`: from 0, unless some answer is too high for that
_COUNTED = {"a number from 0": 0, "a number from 1": 1}
NO_CHOICE: Answer = dict.fromkeys(["prediction", "choice", "probabilities"])


class Question(NamedTuple):
    """One row of multiple choice."""

    context: str
    choices: tuple[str, ...]
    answer: int | None = None  # counted from 0
    answers_from: int = 0  # the number that its file gives to the first choice


@dataclass(frozen=True)
class QuestionColumns:
    """The columns that hold a table's questions and their choices."""

    context: list[str]  # joined by spaces
    choices: list[str]  # one with a list, or one for each
    answers_from: int = 0

    @classmethod
    def find(cls, rows: Sequence[Row], context: ColumnChoice, choices: ColumnChoice) -> "QuestionColumns":
        """Find the columns that the user named, or else those with the usual names."""
        options = find_choice_columns(rows, choices)
        if not options:
            remedy = f"{choices.key} to a column of lists, or to one for each"
            raise unclear_column_error(rows[0], "the choices", remedy)
        texts = find_columns(rows, context, _CONTEXTS, options)
        if not texts:
            raise unclear_column_error(rows[0], "the question", context.key)
        return cls(texts, options)

    def read_row(self, row: Row) -> Question:
        """Return the row's question, without its answer."""
        if len(self.choices) > 1:
            values = [row.value(column) if row.has(column) else None for column in self.choices]
            while values and is_blank(values[-1]):
                values.pop()
        else:
            value = row.value(self.choices[0])
            texts = as_list(value.get("text")) if isinstance(value, dict) else None  # as ARC has them
            values = texts or row.items(self.choices[0])
        choices = tuple(str(v) if isinstance(v, int | float) else row.as_text(v, "a choice") for v in values)
        if len(choices) < 2 or not all(choice.strip() for choice in choices):
            raise row.error("a question needs two choices or more, and none of them empty")
        return Question(" ".join(filter(None, map(row.text, self.context))), choices, None, self.answers_from)

    def with_numbering(self, rows: Sequence[Row], answers: Sequence[str], default: int) -> "QuestionColumns":
        """Number the choices as the rows' own answers do, or from `default` if they do not show how.

        `answers` names the column in which a model's training data had them.
        """
        found = find_columns(rows, ColumnChoice(None, ""), [*answers, *_ANSWERS], self.choices)
        labelled = [row for row in rows if found and row.has(found[0])]
        with suppress(DataError):
            questions, answer_format = read_answers(labelled, self, found[0]) if labelled else ([], "")
            if answer_format in _COUNTED and any(question.answer is not None for question in questions):
                return replace(self, answers_from=questions[0].answers_from)
        return replace(self, answers_from=default)


def find_choice_columns(rows: Sequence[Row], named: ColumnChoice) -> list[str]:
    """Find a column of lists of choices, or a column for each choice. Empty if the table has neither."""
    each = [name for name in rows[0].fields if _ONE_CHOICE.fullmatch(normalize_name(name))]
    by_ending = {re.sub(r"^\D+(?=\d)", "", normalize_name(name)): name for name in each}
    in_order = [by_ending[ending] for ending in sort_labels(by_ending)] if len(each) > 1 else []
    return find_columns(rows, named, _LISTS) or in_order


def find_answer_column(rows: Sequence[Row], named: ColumnChoice) -> str:
    """Find the one column that holds the right answer."""
    found = find_columns(rows, named, _ANSWERS)
    if len(found) != 1:
        raise unclear_column_error(rows[0], "the right answer", f"{named.key} to one")
    return found[0]


def _parse_number(first: int, label: str, choices: Sequence[str]) -> int | None:
    return int(label) - first if label.isdecimal() and len(label) < 10 else None


def _parse_letter(label: str, choices: Sequence[str]) -> int | None:
    letter = normalize_label(label)
    return ord(letter) - ord("a") if len(letter) == 1 else None


def _find_text(normalize: Callable[[str], str], label: str, choices: Sequence[str]) -> int | None:
    return next((at for at, choice in enumerate(choices) if normalize(choice) == normalize(label)), None)


# The ways in which a table may give its answers, by preference. Each returns the index of the choice.
_ANSWER_FORMATS: dict[str, Callable[[str, Sequence[str]], int | None]] = {
    "the text of a choice": partial(_find_text, lambda text: " ".join(text.split())),
    **{name: partial(_parse_number, first) for name, first in _COUNTED.items()},
    "a letter": _parse_letter,
    "the text of a choice, in any case": partial(_find_text, normalize_label),
}


def read_answers(
    rows: Sequence[Row],
    columns: QuestionColumns,
    column: str,
    answers_from: int | None = None,
    key: str | None = None,
) -> tuple[list[Question], str]:
    """Return the questions with their answers, and the name of the format that fits every row's answer.

    A row without an answer keeps None. Numbers that could count from 0 or from 1 are refused, unless
    `answers_from` says which. `key` is the setting with which the user can say so.
    """
    questions, values = [columns.read_row(row) for row in rows], [row.value(column) for row in rows]
    labels = ["" if is_blank(cell) else to_label(cell, row) for row, cell in zip(rows, values, strict=True)]
    places = {normalize_name(name): index for index, name in enumerate(columns.choices)}
    ids = {label: cell.id for label, cell in zip(labels, values, strict=True) if isinstance(cell, ClassName)}
    formats = _ANSWER_FORMATS | {
        "the name of its column": lambda label, choices: places.get(normalize_name(label)),
        "the id of its class": lambda label, choices: ids.get(label),
    }
    answers, misfits = dict[str, list[int | None]](), dict[str, list[int]]()
    for name, read in formats.items():
        if answers_from in (0, 1) and _COUNTED.get(name, answers_from) != answers_from:
            continue
        answers[name] = [
            read(label, q.choices) if label else None for label, q in zip(labels, questions, strict=True)
        ]
        misfits[name] = [
            index
            for index, (label, question) in enumerate(zip(labels, questions, strict=True))
            if label and answers[name][index] not in range(len(question.choices))
        ]
    if fitting := [name for name in misfits if not misfits[name]]:
        if fitting[:2] == list(_COUNTED) and any(labels) and answers_from != FIRST_THAT_FITS:
            remedy = f"Set {key} to 0 or 1" if key else "Give them as letters, or as the choices' texts"
            raise DataError(
                f"{rows[0].path}: the answers in {rows[0].format_columns(column)} could count from 0 or from "
                f"1, since none is 0 and none is as high as its number of choices. {remedy}."
            )
        first = _COUNTED.get(fitting[0], 0)
        pairs = zip(questions, answers[fitting[0]], strict=True)
        return [q._replace(answer=answer, answers_from=first) for q, answer in pairs], fitting[0]
    name, (index, *_) = min(misfits.items(), key=lambda entry: len(entry[1]))
    raise rows[index].error(
        f"{quote_data(repr(labels[index][:200]))} names none of its {len(questions[index].choices)} choices. "
        f"Give the answer of every row in one way, such as {name}"
    )


def parse_answers_from(options: Mapping[str, Any]) -> int | None:
    """Return `objective.answers_from` as `read_answers` takes it."""
    if "answers_from" not in options:  # a run that began without the option took the first way that fitted
        return FIRST_THAT_FITS
    return None if options["answers_from"] == "auto" else int(options["answers_from"])


class ChoiceDatasetBuilder(RowDatasetBuilder[Question]):
    """Reads tables of questions with their choices and answers."""

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[Question | None], Settings]:
        choices = ColumnChoice(self._options["choice_column"], "objective.choice_column")
        columns = QuestionColumns.find(rows, self._text, choices)
        label = find_answer_column(rows, self._label)
        answers_from = parse_answers_from(self._options)
        questions, answer_format = read_answers(rows, columns, label, answers_from, "objective.answers_from")
        logger.info(
            f"Reading {format_names(columns.context)} to choose from {format_names(columns.choices)}; "
            f"{label!r} is {answer_format}"
        )
        found = {"data.text_column": columns.context, "objective.choice_column": columns.choices}
        return [None if q.answer is None else q for q in questions], found | {"data.label_column": label}

    def _texts(self, record: Question) -> Sequence[str]:
        return record.context, *record.choices


def build_pipeline(network: TaskNetwork, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """Return the pipeline that answers the questions of a table like `sample`."""
    task = network.task
    columns = find_question_columns(sample, task.text_columns, task.choice_columns)
    columns = columns.with_numbering(sample.rows, task.label_columns, task.answers_from)

    def run(rows: Sequence[Row]) -> list[Answer]:
        return answer_questions(network, tokenizer, [columns.read_row(row) for row in rows])

    inputs = [*columns.context, *columns.choices]
    return Pipeline(inputs, run, NO_CHOICE, NO_TEXT, check=check_each_row(columns.read_row))


def find_question_columns(
    sample: TableSample, texts: Sequence[str], choices: Sequence[str]
) -> QuestionColumns:
    """Find a table's question and choices: by default `texts` and `choices`, which a model was trained on."""
    first = sample.rows[0]
    return QuestionColumns.find(
        sample.rows, sample.text.with_default(texts, first), sample.choices.with_default(choices, first)
    )


def answer_questions(
    network: TaskNetwork, tokenizer: Tokenizer, questions: Sequence[Question]
) -> list[Answer]:
    """Score each choice of each question with the network's head, and return the answers."""
    pairs = [(question.context, choice) for question in questions for choice in question.choices]
    scores = run_head(network, encode_rows(tokenizer, pairs, network.seq_len))
    by_question = scores.squeeze(1).split([len(question.choices) for question in questions])
    return list(map(choice_answer, by_question, questions))


def choice_answer(scores: Tensor, question: Question) -> Answer:
    """Return the answer for [choices] of scores. The prediction counts as the question's file does."""
    best = int(scores.argmax())
    return {
        "prediction": best + question.answers_from,
        "choice": question.choices[best],
        "probabilities": scores.softmax(0).tolist(),
    }


MULTIPLE_CHOICE = Task(
    kind=Chooser.kind,
    reader=ChoiceDatasetBuilder,
    head=Chooser,
    stock_class="ForMultipleChoice",
    metrics=lambda tallies, task: {"accuracy": safe_divide(*tallies["right"].tolist())},
    pipeline=build_pipeline,
    outputs=("score",),
    usage="",  # it takes a row for each choice
    title="multiple-choice model",
    hub_task="multiple-choice",
    reads_pairs=True,
)
