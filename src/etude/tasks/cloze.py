"""Cloze tasks: a pattern turns each row into a text with one blank, which a language model fills.

A pattern's fields are looked up as columns, never evaluated. What the user does not give comes from a preset.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from etude.config.fields import Section
from etude.config.schema import Columns
from etude.config.settings import Settings
from etude.data.io.columns import ColumnChoice, find_label_columns, sort_columns
from etude.data.io.rows import Row, format_names, is_blank, normalize_name
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.labelled.labels import (
    LabelEncoder,
    describe_merged,
    find_label_names,
    normalize_label,
    other_spellings,
    sort_labels,
)
from etude.data.labelled.targets import refuse_summary_rows
from etude.data.text.encode import trim_text
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.tasks.choice import (
    QuestionColumns,
    find_answer_column,
    find_choice_columns,
    parse_answers_from,
    read_answers,
)
from etude.tasks.classification import find_texts_beside_label
from etude.utils.logging import logger, quote_data

BLANK, PROMPT = "[MASK]", "[PROMPT]"
_FIELD = re.compile(r"\{([^{}]+)\}")
_MARK = re.compile(f"({re.escape(BLANK)}|{re.escape(PROMPT)})")
_PROMPTS = re.compile(r"\[PROMPT:([1-9]\d{0,3})\]")
_MAX_PROMPTS = 10_000
Preset = Literal["sentiment", "entailment", "choice", "topic"]
# Each preset's pattern, by the number of text columns. A number in braces stands for one of them.
_PATTERNS: dict[Preset, dict[int, str]] = {
    "sentiment": {1: "{0} It was [MASK]."},
    "entailment": {2: '"{1}"? [MASK], "{0}"'},
    "choice": {1: "{0} [MASK]", 2: "{0} {1} [MASK]"},
    "topic": {1: "{0} This is about [MASK].", 2: "{0} {1} This is about [MASK]."},
}
_COPA = "{0} The {1}: [MASK]"  # its question is `cause` or `effect`
_USUAL_LABELS: dict[Preset, dict[str, str]] = {
    "sentiment": {"terrible": "negative neg bad", "okay": "neutral neu mixed", "great": "positive pos good"},
    "entailment": {
        "Yes": "entailment entails true yes",
        "Maybe": "neutral",
        "No": "notentailment nonentailment contradiction false no",
    },
}
_NUMBERED: dict[Preset, list[str]] = {  # in the labels' order: from the worst review, and as GLUE has them
    "sentiment": ["terrible great", "terrible okay great", "terrible bad okay good great"],
    "entailment": ["Yes No", "Yes Maybe No"],
}


class Blank(NamedTuple):
    """A row's tokens on either side of its blank, and each candidate's. The k-th prompt, from 1, is -k."""

    before: list[int]
    after: list[int]
    candidates: list[list[int]]
    truncated: bool = False

    @property
    def length(self) -> int:
        """The number of its tokens, with its longest candidate."""
        return len(self.before) + len(self.after) + max(map(len, self.candidates))


class Pattern:
    """A text with columns in braces and one [MASK], by default last. Each [PROMPT] is a learned vector."""

    def __init__(self, text: str, key: str) -> None:
        if text.count(BLANK) > 1 or not _FIELD.search(text):
            raise ConfigError(f"{key} needs a column in braces and at most one {BLANK}: {text!r}.")
        if sum(map(int, _PROMPTS.findall(text))) > _MAX_PROMPTS:
            raise ConfigError(f"{key} has more than the limit of {_MAX_PROMPTS:,} prompts.")
        if BLANK not in text:
            text += BLANK if text[-1].isspace() else f" {BLANK}"
        pieces = _MARK.split(_PROMPTS.sub(lambda match: PROMPT * int(match[1]), text))
        self._texts, self._marks, self.key = pieces[::2], pieces[1::2], key
        self._blank = self._marks.index(BLANK)
        self.columns: list[str] = list(dict.fromkeys(_FIELD.findall(text)))
        self.prompts = len(self._marks) - 1
        self.prompts_after_blank = self._blank < self.prompts
        self.ends_at_blank = not any(map(_FIELD.search, self._texts[self._blank + 1 :]))

    def fields(self, row: Row) -> dict[str, str]:
        """Return the row's text for each of the pattern's columns."""
        return {column: _field_text(row, column, self.key) for column in self.columns}

    def split_at_blank(self, row: Row) -> tuple[str, str]:
        """Return the row's text before the blank and after it."""
        parts = self._fill(self.fields(row))
        return "".join(parts[: self._blank + 1]), "".join(parts[self._blank + 1 :])

    def encode(
        self, tokenizer: Tokenizer, fields: Mapping[str, str], words: Sequence[str], opening: str = ""
    ) -> Blank:
        """Tokenize the filled pattern and the candidate `words`. A mark takes the space before it along."""
        parts = self._fill(fields)
        parts[0] = opening + parts[0]
        follows_space = parts[self._blank].endswith(" ")
        spaced = [f" {word.strip()}" if follows_space or word[:1] == " " else word.strip() for word in words]
        texts = [*(run.removesuffix(" ") for run in parts[:-1]), parts[-1], *spaced]
        pieces = tokenizer.encode_pieces(texts, [True] + [False] * (len(texts) - 1))
        before, after = pieces[0], list[int]()
        for index, piece in enumerate(pieces[1 : len(parts)]):
            if index < self._blank:
                before += [-(index + 1), *piece]
            else:
                after += piece if index == self._blank else [-index, *piece]
        return Blank(before, after, pieces[len(parts) :])

    def encode_within(
        self, tokenizer: Tokenizer, fields: Mapping[str, str], words: Sequence[str], room: int
    ) -> Blank | None:
        """Encode in `room` tokens, or return None. The longest field is cut first; a candidate keeps half."""
        fields = {name: trim_text(tokenizer, text, room) for name, text in fields.items()}
        blank = self.encode(tokenizer, fields, words)
        while blank.length > room:
            most = max(1, room // 2, room - len(blank.before) - len(blank.after))
            blank = blank._replace(candidates=[ids[:most] for ids in blank.candidates])
            encode = partial(tokenizer.literal.encode, add_special_tokens=False)
            ends = {name: [end for _, end in encode(text).offsets] for name, text in fields.items()}
            if blank.length > room and not any(ends.values()):
                return None
            for _ in range(blank.length - room):
                if longest := max(ends.values(), key=len):
                    longest.pop()
            cut = {name: text[: max(ends[name], default=0)] for name, text in fields.items()}
            fields = cut if cut != fields or blank.length <= room else {n: t[:-1] for n, t in cut.items()}
            shorter = self.encode(tokenizer, fields, words)
            blank = Blank(shorter.before, shorter.after, blank.candidates, truncated=True)
        return blank

    def _fill(self, fields: Mapping[str, str]) -> list[str]:
        return [_FIELD.sub(lambda field: fields[field[1]], run) for run in self._texts]


def rename_fields(pattern: str, columns: Mapping[str, str]) -> str:
    """Return the pattern with its columns renamed."""
    return _FIELD.sub(lambda field: f"{{{columns[field[1]]}}}", pattern)


def find_fields(word: str) -> list[str]:
    """Return the columns that a pattern or a label's word names."""
    return _FIELD.findall(word)


def _field_text(row: Row, column: str, key: str) -> str:
    value = row.value(column, key)
    if is_blank(value):
        return ""
    return str(value) if isinstance(value, int | float) else row.as_text(value, column).strip()


class ClozeRow(NamedTuple):
    """One row: the texts for the pattern's fields, and the candidates for its blank."""

    row: Row
    fields: dict[str, str]
    candidates: tuple[str, ...]
    answer: int | None = None
    answers_from: int = 0  # the number that its file gives to the first choice


@dataclass(frozen=True)
class ClozeTask:
    """A pattern and its candidates: the labels' words, or else each row's choices. It is saved as JSON."""

    text: str  # the pattern
    labels: Sequence[str]
    words: Sequence[str]
    choice_columns: Sequence[str]
    label_column: str
    text_columns: Sequence[str]  # the pattern's, in a table's order: the premise before the hypothesis
    answers_from: int = 0  # the number that its training data gave to a row's first choice
    # Whether a table may give a label by its index. If unknown, it may unless the labels are in sorted order.
    numbered: bool | None = None

    @cached_property
    def pattern(self) -> Pattern:
        """The pattern, parsed from its text."""
        return Pattern(self.text, "objective.pattern")

    @property
    def summary(self) -> str:
        """The pattern and its candidates, for a message."""
        words = format_names([f"{label}={word}" for label, word in zip(self.labels, self.words, strict=True)])
        candidates = words if self.labels else f"the choices in {format_names(self.choice_columns)}"
        return f"{self.text!r} with {candidates}"

    def read_row(self, row: Row) -> ClozeRow:
        """Return the row's fields and candidates, without its answer."""
        if self.choice_columns:
            fields = self.pattern.fields(row)
            return ClozeRow(row, fields, self._choices.read_row(row).choices, None, self.answers_from)
        key = "objective.label_words"
        words = tuple(_FIELD.sub(lambda field: _field_text(row, field[1], key), word) for word in self.words)
        if not all(word.strip() for word in words):
            raise row.error("a column that objective.label_words names is empty")
        return ClozeRow(row, self.pattern.fields(row), words)

    def read_answers(
        self,
        rows: Sequence[Row],
        column: str | None = None,
        answers_from: int | None = None,
        key: str | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> list[ClozeRow]:
        """Read the rows with their answers. A row without one keeps None.

        `key` is the setting that gives `answers_from`. `aliases` are the rows' own names for the labels.
        """
        column = column or self.label_column
        if self.choice_columns:
            questions = read_answers(rows, self._choices, column, answers_from, key)[0]
            return [
                self.read_row(row)._replace(answer=own.answer, answers_from=own.answers_from)
                for row, own in zip(rows, questions, strict=True)
            ]
        numbered = list(self.labels) != sort_labels(self.labels) if self.numbered is None else self.numbered
        encoder = LabelEncoder([column], "single_label", self.labels, key or "", numbered, aliases or {})
        targets = encoder.targets(rows)
        return [
            self.read_row(row)._replace(answer=target if isinstance(target, int) else None)
            for row, target in zip(rows, targets, strict=True)
        ]

    def blank(self, question: ClozeRow, tokenizer: Tokenizer, seq_len: int) -> Blank:
        """Encode a row in at most `seq_len` tokens."""
        room = seq_len - sum(map(len, tokenizer.affixes))
        blank = self.pattern.encode_within(tokenizer, question.fields, question.candidates, room)
        if blank is None:
            raise ConfigError(f"data.seq_len={seq_len} leaves no room for a row beside objective.pattern.")
        if not all(blank.candidates):
            raise question.row.error("one of its candidates has no tokens")
        return blank

    def check_words(self, tokenizer: Tokenizer) -> None:
        """Refuse label words that the tokenizer, and so the model, cannot spell or tell apart."""
        words = [word for word in self.words if not find_fields(word)]
        pieces = self.pattern.encode(tokenizer, dict.fromkeys(self.pattern.columns, "a"), words).candidates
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


def parse_label_words(value: Any) -> Any:
    """Accept a mapping, a list, or `0=terrible,1=great`. Bare words are for the labels 0, 1 and so on."""
    if isinstance(value, str):
        parts = [part.rpartition("=") for part in value.split(",")]
        words = {label.strip() if equals else str(at): word for at, (label, equals, word) in enumerate(parts)}
        if len(words) < len(parts):
            raise ValueError("a label is given twice")
        return words
    if isinstance(value, list):
        value = dict(enumerate(value))
    return {str(label): word for label, word in value.items()} if isinstance(value, Mapping) else value


_LabelWords = Annotated[dict[str, str], Field(min_length=2), BeforeValidator(parse_label_words)]


class ClozeOptions(Section):
    """The options that choose a cloze task's pattern and candidates."""

    preset: Preset | None = None
    """A ready pattern and label words: sentiment, entailment, choice or topic. Default: as the table
    suggests."""
    pattern: str | None = None
    """Columns in braces and one [MASK], as in "{sentence} It was [MASK]." Default: the preset's."""
    label_words: _LabelWords | None = None
    """The word or words for each label, as in {negative: terrible, positive: great}. Default: the
    preset's, or the labels themselves."""
    choice_column: Columns | None = None
    """In place of label words: the column with a row's list of choices, or a column for each."""


def find_cloze_task(
    rows: Sequence[Row],
    options: ClozeOptions,
    text: ColumnChoice,
    label: ColumnChoice,
    taken: Sequence[str] = (),
) -> ClozeTask:
    """Build a table's task from what the user gave, and from a preset for the rest."""
    if options.label_words and (options.choice_column or options.preset == "choice"):
        raise ConfigError("The blank is filled by objective.label_words or by a row's choices, not by both.")
    choices = ColumnChoice(options.choice_column, "objective.choice_column")
    is_open = not (options.preset or options.label_words)  # so the table decides
    if options.preset == "choice" or choices.names or (is_open and find_choice_columns(rows, choices)):
        return _choice_task(rows, options, text, label, choices)
    if options.pattern:
        texts = sort_columns(rows, Pattern(options.pattern, "objective.pattern").columns)
    else:
        texts = find_texts_beside_label(rows, text, label, taken)
    named = [column for word in (options.label_words or {}).values() for column in find_fields(word)]
    column, *others = find_label_columns(rows, label, [*texts, *named, *taken])
    if others:
        raise ConfigError(f"{label.key} names several columns, but a blank has one right answer.")
    labels = list(options.label_words or find_label_names(rows, [column], "single_label")[0])
    preset = options.preset or ("entailment" if len(texts) > 1 else "sentiment")
    words = _preset_words(preset, labels, guessed=not options.preset)
    if words is None and not options.preset:
        preset = "topic"
    if options.label_words:
        words = list(options.label_words.values())
    elif words is None:
        if preset != "topic" or any(name.lstrip("-").isdecimal() for name in labels):
            raise ConfigError(
                f"Which word stands for each of the labels {format_names(labels)}? "
                f"Set objective.label_words={labels[0]}=WORD,{labels[1]}=WORD and so on."
            )
        words = [name.replace("_", " ") for name in labels]
    pattern = options.pattern or _preset_pattern(preset, texts)
    return ClozeTask(pattern, labels, words, [], column, texts, numbered=bool(options.label_words))


def reuse_saved_options(
    task: ClozeTask, rows: Sequence[Row], text: ColumnChoice, label: ColumnChoice, taken: Sequence[str]
) -> ClozeOptions | None:
    """Return a saved task's pattern and words under these rows' column names, or None if they do not fit."""
    columns, own = list(task.text_columns), ColumnChoice(None, "objective.choice_column")
    if bool(task.choice_columns) != bool(find_choice_columns(rows, own)):
        return None
    if text.names or not all(map(rows[0].has, columns)):
        if task.choice_columns:
            columns = QuestionColumns.find(rows, text, own).context
        else:
            columns = find_texts_beside_label(rows, text, label, taken)
    if len(columns) != len(task.text_columns) or not set(task.pattern.columns) <= set(task.text_columns):
        return None
    pattern = rename_fields(task.text, dict(zip(task.text_columns, columns, strict=True)))
    if task.choice_columns:
        return ClozeOptions(pattern=pattern)
    label = label.with_default([task.label_column], rows[0])
    names = find_label_names(rows, find_label_columns(rows, label, [*columns, *taken])[:1], "single_label")[0]
    if not set(map(normalize_label, names)) <= set(map(normalize_label, task.labels)):
        return None
    return ClozeOptions(pattern=pattern, label_words=dict(zip(task.labels, task.words, strict=True)))


def _choice_task(
    rows: Sequence[Row], options: ClozeOptions, text: ColumnChoice, label: ColumnChoice, choices: ColumnChoice
) -> ClozeTask:
    if options.pattern:
        text = ColumnChoice(Pattern(options.pattern, "objective.pattern").columns, "objective.pattern")
    columns = QuestionColumns.find(rows, text, choices)
    pattern = options.pattern or _preset_pattern("choice", columns.context)
    could_be_copa = not options.pattern and len(columns.context) == 2
    if could_be_copa and rows[0].value(columns.context[1]) in ("cause", "effect"):
        pattern = _with_columns(_COPA, columns.context)
    texts = sort_columns(rows, Pattern(pattern, "objective.pattern").columns)
    return ClozeTask(pattern, [], [], columns.choices, find_answer_column(rows, label), texts)


def _preset_words(preset: Preset, labels: Sequence[str], guessed: bool) -> list[str] | None:
    """Return the preset's word for each label. If it is `guessed`, only two numbers can be trusted."""
    if all(name.lstrip("-").isdecimal() for name in labels):
        fitting = [words.split() for words in _NUMBERED.get(preset, ()) if len(words.split()) == len(labels)]
        return fitting[0] if fitting and (len(labels) == 2 or not guessed) else None
    known = {name: word for word, names in _USUAL_LABELS.get(preset, {}).items() for name in names.split()}
    words = [known.get(normalize_name(name), "") for name in labels]
    return words if all(words) and len(set(words)) == len(words) else None


def _preset_pattern(preset: Preset, columns: Sequence[str]) -> str:
    if len(columns) not in _PATTERNS[preset]:
        raise ConfigError(
            f"The {preset} pattern cannot read {quote_data(format_names(columns))}. "
            "Set data.text_column, or objective.pattern."
        )
    return _with_columns(_PATTERNS[preset][len(columns)], columns)


def _with_columns(pattern: str, columns: Sequence[str]) -> str:
    return rename_fields(pattern, {str(index): column for index, column in enumerate(columns)})


class ClozeDatasetBuilder(RowDatasetBuilder[ClozeRow]):
    """Reads tables whose rows a pattern turns into texts with a blank."""

    _saved_task: tuple[ClozeTask, float] | None = None

    def use_saved_task(self, task: ClozeTask, length_penalty: float) -> None:
        """Keep a starting model's pattern and words, if the rows are for its task and the user gave none."""
        self._saved_task = task, length_penalty

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[ClozeRow | None], Settings]:
        options, inherited = self._choose_options(rows[:train_rows])
        task = find_cloze_task(rows[:train_rows], options, self._text, self._label, self._grouping)
        if task.labels and not options.label_words:  # else a total would be refused as an unknown label
            refuse_summary_rows(rows, task.text_columns, task.label_column, "Delete it")
        summary = task.summary if rows[0].headed else quote_data(task.summary)
        logger.info(f"Reading {summary}, to predict {rows[0].format_columns(task.label_column)}")
        merged = other_spellings(rows, task.label_column, task.labels) if task.labels else []
        if merged:
            logger.info(describe_merged(merged))
        self._stratified = bool(task.labels)
        settings = {
            "objective.pattern": task.text,
            "objective.label_words": dict(zip(task.labels, task.words, strict=True)) or None,
            "objective.choice_column": list(task.choice_columns) or None,
            "data.text_column": [*task.text_columns, *(c for w in task.words for c in find_fields(w))],
            "data.label_column": task.label_column,
        }
        questions = task.read_answers(rows, None, parse_answers_from(self._options), "objective.answers_from")
        usable = [q if q.answer is not None and any(q.fields.values()) else None for q in questions]
        return usable, settings | inherited

    def _choose_options(self, rows: Sequence[Row]) -> tuple[ClozeOptions, Settings]:
        """Return the user's options or else the starting model's, and the settings that come with those."""
        options = ClozeOptions(**{name: self._options[name] for name in ClozeOptions.model_fields})
        if self._saved_task is None or options != ClozeOptions():
            return options, {}
        task, length_penalty = self._saved_task
        saved = reuse_saved_options(task, rows, self._text, self._label, self._grouping)
        if saved is None:
            return options, {}
        if self._options["prompts"]:  # its pattern begins with the prompts that this would put there again
            saved = saved.model_copy(update={"pattern": re.sub(r"^\[PROMPT:\d+\]", "", saved.pattern or "")})
        encoder: Settings = {"objective.prompt_encoder": "none"} if task.pattern.prompts else {}
        return saved, {"objective.length_penalty": length_penalty, **encoder}

    def _texts(self, record: ClozeRow) -> Sequence[str]:
        return [*record.fields.values(), *record.candidates]

    def _stratum(self, record: ClozeRow) -> Hashable:
        return record.answer if self._stratified else None
