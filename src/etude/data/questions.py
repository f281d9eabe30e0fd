"""Rows of multiple choice."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from etude.data.columns import Asked, unclear, usual_columns
from etude.data.labels import folded, in_order, label_text
from etude.data.rows import Row, as_list, is_blank, plain_name
from etude.privacy import quoted

_CONTEXTS = (
    *("premise question", "context question", "passage question", "article question"),
    *("context", "question", "question_stem", "premise", "goal", "ctx", "prompt", "text", "sentence"),
)
_LISTS = ("choices", "options", "endings", "candidates", "answers")
_ANSWERS = ("label", "answer", "answer_key", "correct", "gold", "target")
_ONE_CHOICE = re.compile(r"(choice|option|ending|answer|sol|candidate)(\d+|[a-z])|[a-j]")


class Question(NamedTuple):
    context: str
    choices: tuple[str, ...]
    answer: int | None = None


@dataclass(frozen=True)
class QuestionColumns:
    context: list[str]  # joined by spaces
    choices: list[str]  # one with a list, or one for each

    @classmethod
    def find(cls, rows: Sequence[Row], context: Asked, choices: Asked) -> "QuestionColumns":
        if not (options := choice_columns(rows, choices)):
            raise unclear(rows[0], "the choices", f"{choices.key} to a column of lists, or to one for each")
        if not (texts := usual_columns(rows, context, _CONTEXTS, options)):
            raise unclear(rows[0], "the question", context.key)
        return cls(texts, options)

    def question(self, row: Row) -> Question:
        if len(self.choices) > 1:
            values = [row.value(column) if row.has(column) else None for column in self.choices]
            while values and is_blank(values[-1]):
                values.pop()
        else:
            value = row.value(self.choices[0])
            listed = as_list(value.get("text")) if isinstance(value, dict) else None  # as ARC has them
            values = listed or row.items(self.choices[0])
        choices = tuple(str(v) if isinstance(v, int | float) else row.as_text(v, "a choice") for v in values)
        if len(choices) < 2 or not all(choice.strip() for choice in choices):
            raise row.error("a question needs two choices or more, and none of them empty")
        return Question(" ".join(filter(None, map(row.text, self.context))), choices)


def choice_columns(rows: Sequence[Row], asked: Asked) -> list[str]:
    """None, if the table does not seem to have any."""
    each = [name for name in rows[0].fields if _ONE_CHOICE.fullmatch(plain_name(name))]
    return usual_columns(rows, asked, _LISTS) or _numbered(each)


def answer_column(rows: Sequence[Row], asked: Asked) -> str:
    if len(found := usual_columns(rows, asked, _ANSWERS)) != 1:
        raise unclear(rows[0], "the right answer", f"{asked.key} to one")
    return found[0]


def _counted_from(first: int) -> Callable[[str, Sequence[str]], int | None]:
    return lambda label, choices: int(label) - first if label.isdecimal() and len(label) < 10 else None


_READINGS: dict[str, Callable[[str, Sequence[str]], int | None]] = {
    "the text of a choice": lambda label, choices: next(
        (index for index, choice in enumerate(choices) if " ".join(choice.split()) == label), None
    ),
    "a number from 0": _counted_from(0),
    "a number from 1": _counted_from(1),
    "a letter": lambda label, choices: ord(folded(label)) - ord("a") if len(folded(label)) == 1 else None,
    "the text of a choice, in any case": lambda label, choices: next(
        (index for index, choice in enumerate(choices) if folded(choice) == folded(label)), None
    ),
}


def answered(rows: Sequence[Row], columns: QuestionColumns, column: str) -> tuple[list[Question], str]:
    """With the first way to read the answers that fits every row. A row without one keeps None."""
    questions = [columns.question(row) for row in rows]
    labels = ["" if is_blank(value := row.value(column)) else label_text(value, row) for row in rows]
    misfits: dict[str, list[int]] = {}
    places = {plain_name(name): index for index, name in enumerate(columns.choices)}
    by_column = {"the name of its column": lambda label, choices: places.get(plain_name(label))}
    for name, read in (_READINGS | by_column).items():
        answers = [
            read(label, q.choices) if label else None for label, q in zip(labels, questions, strict=True)
        ]
        misfits[name] = [
            index
            for index, (label, question) in enumerate(zip(labels, questions, strict=True))
            if label and answers[index] not in range(len(question.choices))
        ]
        if not misfits[name]:
            return [q._replace(answer=answer) for q, answer in zip(questions, answers, strict=True)], name
    name, (index, *_) = min(misfits.items(), key=lambda entry: len(entry[1]))
    raise rows[index].error(
        f"{quoted(repr(labels[index][:200]))} names none of its {len(questions[index].choices)} choices. "
        f"Give the answer of every row in one way, such as {name}"
    )


def _numbered(names: list[str]) -> list[str]:
    ends = {re.sub(r"^\D+(?=\d)", "", plain_name(name)): name for name in names}
    return [ends[end] for end in in_order(ends)] if len(names) > 1 else []
