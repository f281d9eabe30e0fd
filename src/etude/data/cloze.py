"""A task as a cloze test: a pattern, and the candidates for its blank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from etude.data.labels import Labelling
from etude.data.patterns import Blank, Pattern, columns_in, filled_word
from etude.data.questions import Question, QuestionColumns, answered
from etude.data.rows import Row, listed
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError


class ClozeRow(NamedTuple):
    row: Row
    fields: dict[str, str]
    candidates: tuple[str, ...]
    answer: int | None = None


@dataclass(frozen=True)
class ClozeTask:
    """The candidates are the labels' words, or else each row's own choices."""

    text: str
    labels: Sequence[str]
    words: Sequence[str]
    choice_columns: Sequence[str]
    label_column: str
    text_columns: Sequence[str]  # the pattern's, in a table's order: the premise before the hypothesis

    @cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.text, "objective.pattern")

    @property
    def summary(self) -> str:
        words = listed([f"{label}={word}" for label, word in zip(self.labels, self.words, strict=True)])
        return f"{self.text!r} with " + (
            words if self.labels else f"the choices in {listed(self.choice_columns)}"
        )

    def question(self, row: Row) -> ClozeRow:
        if self.choice_columns:
            return ClozeRow(row, self.pattern.fields(row), self._choices.question(row).choices)
        words = tuple(filled_word(word, row, "objective.label_words") for word in self.words)
        if not all(word.strip() for word in words):
            raise row.error("a column that objective.label_words names is empty")
        return ClozeRow(row, self.pattern.fields(row), words)

    def answered(self, rows: Sequence[Row], column: str | None = None) -> list[ClozeRow]:
        """A row without an answer keeps None."""
        column = column or self.label_column
        if self.choice_columns:
            questions: Sequence[Question] = answered(rows, self._choices, column)[0]
            answers = [question.answer for question in questions]
        else:
            targets = Labelling([column], "single_label", self.labels).targets(rows)
            answers = [target if isinstance(target, int) else None for target in targets]
        return [self.question(row)._replace(answer=own) for row, own in zip(rows, answers, strict=True)]

    def blank(self, question: ClozeRow, tokenizer: Tokenizer, seq_len: int) -> Blank:
        room = seq_len - sum(map(len, tokenizer.frame))
        blank = self.pattern.fitted(tokenizer, question.fields, question.candidates, room)
        if blank is None:
            raise ConfigError(f"data.seq_len={seq_len} leaves no room for a row beside objective.pattern.")
        if not all(blank.candidates):
            raise question.row.error("one of its candidates has no tokens")
        return blank

    def check_words(self, tokenizer: Tokenizer) -> None:
        """A model cannot tell apart labels whose words its tokenizer does not."""
        words = [word for word in self.words if not columns_in(word)]
        pieces = self.pattern.encoded(tokenizer, dict.fromkeys(self.pattern.columns, "a"), words).candidates
        unknown = tokenizer.special_id("unk") if tokenizer.special_id("unk") != tokenizer.end_id else None
        for index, (word, ids) in enumerate(zip(words, pieces, strict=True)):
            if not ids or unknown in ids:
                raise ConfigError(f"objective.label_words: the tokenizer cannot spell {word!r}.")
            if ids in pieces[:index]:
                raise ConfigError(
                    f"objective.label_words: {words[pieces.index(ids)]!r} and {word!r} are the same tokens."
                )

    @cached_property
    def _choices(self) -> QuestionColumns:
        return QuestionColumns([], list(self.choice_columns))
