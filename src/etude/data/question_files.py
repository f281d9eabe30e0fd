"""Tables in which each row is a question, with its choices and its answer."""

from collections.abc import Sequence

from etude.config.keys import Settings
from etude.data.columns import Asked
from etude.data.questions import Question, QuestionColumns, answer_column, answered, answers_from_in
from etude.data.row_files import RowFiles
from etude.data.rows import Row, listed
from etude.data.tokenizer import Tokenizer


class QuestionFiles(RowFiles[Question]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Question | None], Settings]:
        choices = Asked(self._options["choice_column"], "objective.choice_column")
        columns, label = QuestionColumns.find(rows, self._text, choices), answer_column(rows, self._label)
        questions, reading = answered(
            rows, columns, label, answers_from_in(self._options), "objective.answers_from"
        )
        self._observer.note(
            f"Reading {listed(columns.context)} to choose from {listed(columns.choices)}; "
            f"{label!r} is {reading}"
        )
        found = {"data.text_column": columns.context, "objective.choice_column": columns.choices}
        return [None if q.answer is None else q for q in questions], found | {"data.label_column": label}

    def _texts(self, record: Question) -> Sequence[str]:
        return record.context, *record.choices
