"""Rows for extractive question answering: a question, the text to answer it from, and its answers there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from etude.config.settings import Settings
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.rows import Row, as_list, is_blank, match_name, parse_number, quote_value
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.errors import DataError
from etude.utils.logging import logger

_INPUTS = tuple(
    f"{question} {context}"
    for question in ("question", "query")
    for context in ("context", "passage", "paragraph", "document", "text")
)
_ANSWERS = ("answers", "answer", "answer_text")
_STARTS = ("answer_start", "answer_starts", "start")
_PYTHON_ARRAY = re.compile(r"array\((\[.*?\]),?\s*(dtype=\w+)?\)", re.DOTALL)  # as pandas writes one to CSV


class Reference(NamedTuple):
    """A right answer, and the character of its context at which the data says that it starts."""

    text: str
    start: int | None


class Question(NamedTuple):
    """A question about a context. One without references has no answer there."""

    question: str
    context: str
    references: Sequence[Reference] = ()


@dataclass(frozen=True)
class QuestionColumns:
    """Which columns of a table hold its questions, their contexts, and any answers."""

    question: str
    context: str
    answers: str | None = None

    @classmethod
    def find(
        cls, rows: Sequence[Row], texts: ColumnChoice, answers: ColumnChoice | None
    ) -> "QuestionColumns":
        """Find the columns. Without a choice of `answers`, those are not looked for."""
        inputs = find_columns(rows, texts, _INPUTS)
        if len(inputs) != 2:
            raise unclear_column_error(rows[0], "the question, and which its context", f"{texts.key} to both")
        found = find_columns(rows, answers, _ANSWERS, inputs) if answers else []
        if answers and len(found) != 1:
            raise unclear_column_error(rows[0], "the answers", f"{answers.key} to one")
        return cls(*inputs, *found)

    def read(self, row: Row) -> Question | None:
        """Read a row, or return None if it lacks its question or its context."""
        question, context = row.text(self.question), row.text(self.context)
        if is_blank(question) or is_blank(context):
            return None
        references = _read_references(row, self.answers) if self.answers else []
        return Question(question.strip(), row.value(self.context), references)  # offsets count any \r too


def _read_references(row: Row, column: str) -> list[Reference]:
    """Read a text or a list of them, SQuAD's list of objects, or the object of lists that `datasets` has."""
    value = row.value(column)
    if isinstance(value, str) and re.match(r"""\s*\{\s*["'](text|answer_start)["']""", value):
        spelled = as_list(f"[{_PYTHON_ARRAY.sub(lambda array: array[1], value)}]")
        value = spelled[0] if spelled else value
    # In a column for one answer, `[1]` is that answer, as a footnote may be.
    listed = as_list(value) if isinstance(value, list) or match_name(_ANSWERS[:1], column) else None
    entries = [value] if listed is None else listed
    if not any(isinstance(entry, Mapping) for entry in entries):
        starts = next((row.value(name) for name in _STARTS if row.has(name)), None)
        entries = [{"text": entries, "answer_start": as_list(starts) or starts}]
    return [reference for entry in entries for reference in _read_entry(row, column, entry)]


def _read_entry(row: Row, column: str, entry: Any) -> list[Reference]:
    if not isinstance(entry, Mapping) or "text" not in entry:
        raise row.error(f"{column!r} should have each answer's `text`, but has {quote_value(entry)}")
    given = entry["text"], next((entry[name] for name in _STARTS if name in entry), None)
    texts, starts = (each if isinstance(each, list) else [each] for each in given)
    references = []
    for text, start in zip(texts, [*starts, *[None] * len(texts)], strict=False):
        place = None if is_blank(start) else parse_number(start, ".")
        if not is_blank(start) and (place is None or not place.is_integer()):
            raise row.error(f"an answer's start should be a whole number, not {quote_value(start)}")
        if (read := row.as_answer(text, column)).strip():
            written = text if isinstance(text, str) else read  # with its own line ends, which starts count
            references.append(Reference(written, None if place is None else int(place)))
    return references


def locate_answers(row: Row, question: Question) -> Question:
    """Return the question with the start of each answer, checked or found. An error names the `row`."""
    first, context = question.references[:1], question.context
    if first and first[0].start is not None and not context.startswith(first[0].text, first[0].start):
        context = context.replace("\r\n", "\n")  # saving a table may have lengthened its line ends
    located = []
    for text, start in question.references:
        text = text if "\r" in context else text.replace("\r\n", "\n")
        if start is None:
            whole_words = re.search(rf"(?<!\w){re.escape(text.strip())}(?!\w)", context)
            text, start = text.strip(), whole_words.start() if whole_words else context.find(text.strip())
            if start < 0:
                raise row.error(f"the answer {quote_value(text)} is not in its context")
        elif start < 0 or not context.startswith(text, start):
            there = quote_value(context[max(0, start) : max(0, start) + len(text)])
            raise row.error(
                f"the answer {quote_value(text)} should start at character {start:,} of its context, counted "
                f"from 0, but that has {there}. Without a start, an answer is taken where it first occurs"
            )
        located.append(Reference(text.strip(), start + len(text) - len(text.lstrip())))
    return Question(question.question, context, located)


class QuestionDatasetBuilder(RowDatasetBuilder[Question]):
    """Builds a dataset of questions. Those about one context stay in one split."""

    _unusable_reason = "no question or no context"

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[Question | None], Settings]:
        columns = QuestionColumns.find(rows, self._text, self._label)
        records, faults = list[Question | None](), list[DataError]()
        for row, question in zip(rows, map(columns.read, rows), strict=True):
            try:
                records.append(question and locate_answers(row, question))
            except DataError as fault:
                faults.append(fault)
        if faults:
            others = (
                f" The answers of {len(faults) - 1:,} more row(s) do not fit either." if faults[1:] else ""
            )
            raise DataError(f"{faults[0]}{others}")
        unanswered = sum(record is not None and not record.references for record in records[:train_rows])
        if unanswered == sum(map(bool, records[:train_rows])) > 0:
            raise DataError(f"No row of {rows[0].path} has an answer in {columns.answers!r}.")
        if unanswered:
            logger.info(
                f"{unanswered:,} question(s) have no answer, so the model learns to say when there is none"
            )
        inputs = [columns.question, columns.context]
        return records, {"data.text_column": inputs, "data.label_column": columns.answers}

    def _texts(self, record: Question) -> Sequence[str]:
        return [record.question, record.context]

    def _identifying_texts(self, record: Question) -> Sequence[str]:
        return [record.context]

    def _warn_of_unread_texts(self, rows: Sequence[Row], settings: Settings) -> None:
        """Say nothing: what a table has beside a context, such as its title, cannot hold the answer."""
