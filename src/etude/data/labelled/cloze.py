"""A task as a cloze test: a pattern, and the candidates for its blank.

A pattern turns a row into a text with one blank. Its fields are looked up as columns, never evaluated.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from etude.data.io.rows import Row, format_names, is_blank
from etude.data.labelled.choices import QuestionColumns, answered
from etude.data.labelled.labels import LabelEncoder, sort_labels
from etude.data.text.encode import trim_text
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError

BLANK, PROMPT = "[MASK]", "[PROMPT]"
_FIELD = re.compile(r"\{([^{}]+)\}")
_MARK = re.compile(f"({re.escape(BLANK)}|{re.escape(PROMPT)})")
_PROMPTS = re.compile(r"\[PROMPT:([1-9]\d{0,3})\]")
_MOST_PROMPTS = 10_000


class Blank(NamedTuple):
    """A row's tokens on either side of its blank, and each candidate's. The k-th prompt, from 1, is -k."""

    before: list[int]
    after: list[int]
    candidates: list[list[int]]
    truncated: bool = False

    @property
    def length(self) -> int:
        """With its longest candidate."""
        return len(self.before) + len(self.after) + max(map(len, self.candidates))


class Pattern:
    """Without a [MASK], the blank comes last. Each [PROMPT] stands for a learned vector."""

    def __init__(self, text: str, key: str) -> None:
        if text.count(BLANK) > 1 or not _FIELD.search(text):
            raise ConfigError(f"{key} needs a column in braces and at most one {BLANK}: {text!r}.")
        if sum(map(int, _PROMPTS.findall(text))) > _MOST_PROMPTS:
            raise ConfigError(f"{key} has more than the limit of {_MOST_PROMPTS:,} prompts.")
        text = text if BLANK in text else text + " " * (not text[-1].isspace()) + BLANK
        pieces = _MARK.split(_PROMPTS.sub(lambda match: PROMPT * int(match[1]), text))
        self._runs, self._marks, self.key = pieces[::2], pieces[1::2], key
        self._blank = self._marks.index(BLANK)
        self.columns: list[str] = list(dict.fromkeys(_FIELD.findall(text)))
        self.prompts = len(self._marks) - 1
        self.prompts_after_blank = self._blank < self.prompts
        self.ends_at_blank = not any(map(_FIELD.search, self._runs[self._blank + 1 :]))

    def fields(self, row: Row) -> dict[str, str]:
        return {column: field_text(row, column, self.key) for column in self.columns}

    def around(self, row: Row) -> tuple[str, str]:
        """The text before the blank and after it."""
        runs = self._filled(self.fields(row))
        return "".join(runs[: self._blank + 1]), "".join(runs[self._blank + 1 :])

    def encoded(
        self, tokenizer: Tokenizer, fields: Mapping[str, str], words: Sequence[str], opening: str = ""
    ) -> Blank:
        """The space before a mark belongs to what takes its place."""
        runs = self._filled(fields)
        runs[0] = opening + runs[0]
        spaced = [" " * (runs[self._blank].endswith(" ") or word[:1] == " ") + word.strip() for word in words]
        texts = [*(run.removesuffix(" ") for run in runs[:-1]), runs[-1], *spaced]
        pieces = tokenizer.encode_pieces(texts, [True] + [False] * (len(texts) - 1))
        before, after = pieces[0], list[int]()
        for index, piece in enumerate(pieces[1 : len(runs)]):
            side = before if index < self._blank else after
            side += piece if index == self._blank else [-index - (index < self._blank), *piece]
        return Blank(before, after, pieces[len(runs) :])

    def fitted(
        self, tokenizer: Tokenizer, fields: Mapping[str, str], words: Sequence[str], room: int
    ) -> Blank | None:
        """In `room` tokens, if it can be. The longest field loses its end first; a candidate keeps half."""
        fields = {name: trim_text(tokenizer, text, room) for name, text in fields.items()}
        blank = self.encoded(tokenizer, fields, words)
        while blank.length > room:
            most = max(1, room // 2, room - len(blank.before) - len(blank.after))
            blank = blank._replace(candidates=[ids[:most] for ids in blank.candidates])
            ends = {name: _token_ends(tokenizer, text) for name, text in fields.items()}
            if blank.length > room and not any(ends.values()):
                return None
            for _ in range(blank.length - room):
                if longest := max(ends.values(), key=len):
                    longest.pop()
            cut = {name: text[: max(ends[name], default=0)] for name, text in fields.items()}
            fields = cut if cut != fields or blank.length <= room else {n: t[:-1] for n, t in cut.items()}
            blank = self.encoded(tokenizer, fields, words)._replace(
                candidates=blank.candidates, truncated=True
            )
        return blank

    def _filled(self, fields: Mapping[str, str]) -> list[str]:
        return [_FIELD.sub(lambda field: fields[field[1]], run) for run in self._runs]


def filled_word(word: str, row: Row, key: str) -> str:
    """A label's word may name columns too."""
    return _FIELD.sub(lambda field: field_text(row, field[1], key), word)


def renamed(pattern: str, columns: Mapping[str, str]) -> str:
    return _FIELD.sub(lambda field: f"{{{columns[field[1]]}}}", pattern)


def find_fields(word: str) -> list[str]:
    return _FIELD.findall(word)


def field_text(row: Row, column: str, key: str) -> str:
    value = row.value(column, key)
    if is_blank(value):
        return ""
    return str(value) if isinstance(value, int | float) else row.as_text(value, column).strip()


def _token_ends(tokenizer: Tokenizer, text: str) -> list[int]:
    return [end for _, end in tokenizer.literal.encode(text, add_special_tokens=False).offsets]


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
        words = format_names([f"{label}={word}" for label, word in zip(self.labels, self.words, strict=True)])
        return f"{self.text!r} with " + (
            words if self.labels else f"the choices in {format_names(self.choice_columns)}"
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
        numbered = list(self.labels) != sort_labels(self.labels) if self.numbered is None else self.numbered
        labelling = LabelEncoder([column], "single_label", self.labels, key or "", numbered, aliases or {})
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
        words = [word for word in self.words if not find_fields(word)]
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
