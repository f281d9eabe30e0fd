"""A task as a cloze test: a pattern, and the candidates for its blank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from etude.data.labels import Labelling, in_order
from etude.data.patterns import Blank, Pattern, columns_in, filled_word
from etude.data.questions import QuestionColumns, answered
from etude.data.rows import Row, listed
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError


class ClozeRow(NamedTuple):
    row: Row
    fields: dict[str, str]
    candidates: tuple[str, ...]
    answer: int | None = None
    answers_from: int = 0  # the number that its file gives to the first choice


@dataclass(frozen=True)
class ClozeTask:
    """The candidates are the labels' words, or else each row's own choices."""

    text: str
    labels: Sequence[str]
    words: Sequence[str]
    choice_columns: Sequence[str]
    label_column: str
    text_columns: Sequence[str]  # the pattern's, in a table's order: the premise before the hypothesis
    answers_from: int = 0  # the number that its training data gave to a row's first choice
    # Whether a table may give a label by its place. If unknown, it may unless the labels are in sorted order.
    numbered: bool | None = None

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
            return ClozeRow(
                row, self.pattern.fields(row), self._choices.question(row).choices, None, self.answers_from
            )
        words = tuple(filled_word(word, row, "objective.label_words") for word in self.words)
        if not all(word.strip() for word in words):
            raise row.error("a column that objective.label_words names is empty")
        return ClozeRow(row, self.pattern.fields(row), words)

    def answered(
        self,
        rows: Sequence[Row],
        column: str | None = None,
        answers_from: int | None = None,
        key: str | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> list[ClozeRow]:
        """A row without an answer keeps None.

        `key` is the setting that gives `answers_from`. `aliases` are the rows' own names for the labels.
        """
        column = column or self.label_column
        if self.choice_columns:
            questions = answered(rows, self._choices, column, answers_from, key)[0]
            return [
                self.question(row)._replace(answer=own.answer, answers_from=own.answers_from)
                for row, own in zip(rows, questions, strict=True)
            ]
        numbered = list(self.labels) != in_order(self.labels) if self.numbered is None else self.numbered
        labelling = Labelling([column], "single_label", self.labels, key or "", numbered, aliases or {})
        targets = labelling.targets(rows)
        return [
            self.question(row)._replace(answer=target if isinstance(target, int) else None)
            for row, target in zip(rows, targets, strict=True)
        ]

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
