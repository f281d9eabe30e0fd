"""Token classification: a tag for each word, from lists of tagged words or from texts with spans.

A long text is read as overlapping windows of tokens. An entity is right if its type and both of its ends are.
"""

import operator
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.config.settings import Settings
from etude.data.io.columns import (
    ClassName,
    ColumnChoice,
    declared_names,
    find_columns,
    find_text_columns,
    unclear_column_error,
)
from etude.data.io.rows import Row, as_list, format_names, is_blank, match_name, quote_value
from etude.data.io.tables import is_table, read_table
from etude.data.io.text_files import content_suffix, numbered_lines, open_text
from etude.data.labelled.conll import (
    OUTSIDE,
    Entity,
    Extent,
    are_entity_tags,
    entity_type,
    read_conll,
    spans_to_tags,
    tags_to_spans,
    tags_to_word_spans,
)
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.labelled.labels import describe_merged, normalize_label, to_label
from etude.data.text.encode import EncodedText
from etude.data.text.tokenizer import Tokenizer, cut_at_seams
from etude.errors import ConfigError, DataError
from etude.model.heads import Tagger, TaskNetwork
from etude.tasks.base import (
    NO_TEXT,
    Answer,
    Pipeline,
    TableSample,
    Task,
    check_each_row,
    check_header,
    run_head,
)
from etude.tasks.metrics import micro_f1, safe_divide
from etude.utils.logging import logger, quote_data

_WORDS = ("tokens", "words")
_TAGS = ("tags", "ner_tags", "labels", "label", "ner", "pos_tags", "upos", "pos")
_SPANS = ("spans", "entities", "labels", "label", "annotations")
_SPAN_FIELDS = (("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "type", "entity_group"))
_ANY = ColumnChoice(None, "")
_FIRST_IDEOGRAPH = "\u2e80"
_CONTEXT_CHARACTERS = 256


class TaggedText(NamedTuple):
    """One row: a text, and the entities or tagged words in it."""

    text: str
    words: list[Extent] | None  # if the row came as words
    spans: list[Entity]  # in order
    tags: list[str] | None = None  # as the row gave them


def read_tagged(
    path: Path, label: ColumnChoice, text: ColumnChoice = _ANY, encoding: str | None = None
) -> Iterator[Row]:
    """Read a table, or else a CoNLL file, for which `text` and `label` may be the numbers of columns."""
    if is_table(path):
        if content_suffix(path) != ".tsv":
            return read_table(path, encoding)
        with open_text(path, encoding) as file:
            if any("[" in line and "]" in line for _, line in islice(numbered_lines(file, path), 2)):
                return read_table(path, encoding)
    return read_conll(path, _column_number(label), _column_number(text), encoding)


def _column_number(named: ColumnChoice) -> int | None:
    """Return the number of a CoNLL file's column, if the user named it by one."""
    return next((int(name) for name in named.names if name.isdecimal()), None)


def _without_numbers(named: ColumnChoice, row: Row) -> ColumnChoice:
    """Drop the numbers of CoNLL columns, which did their work when the file was read."""
    are_numbers = all(name.isdecimal() and not row.has(name) for name in named.names)
    return ColumnChoice(None, named.key) if are_numbers else named


@dataclass(frozen=True)
class TagColumns:
    """The columns that hold a table's texts and tags: lists of words and of tags, or texts and spans."""

    text: str
    has_words: bool
    label: str | None = None
    names: Sequence[str] | None = None  # for tags that are given as numbers
    untyped: bool = False  # its tags are B, I and O alone
    respelled: Mapping[str, str] = field(default_factory=dict)  # entities' tags, as most rows spell them

    @classmethod
    def find(
        cls,
        rows: Sequence[Row],
        text: ColumnChoice,
        label: ColumnChoice | None = None,
        names: Sequence[str] | None = None,
    ) -> "TagColumns":
        """Find the columns. Leave out `label` for rows whose tags are yet to be predicted."""
        text = _without_numbers(text, rows[0])
        column, *others = find_columns(rows, text, _WORDS) or find_text_columns(rows, text)
        if others:
            raise unclear_column_error(rows[0], "the text", f"{text.key} to one")
        has_words = as_list(rows[0].value(column)) is not None
        if label is None:
            return cls(column, has_words)
        label = _without_numbers(label, rows[0])
        what, usual = ("the tags", _TAGS) if has_words else ("the spans", _SPANS)
        found = find_columns(rows, label, usual, [column])
        if len(found) != 1:
            raise unclear_column_error(rows[0], what, f"{label.key} to one")
        tags = {str(tag).strip() for row in rows if has_words for tag in row.items(found[0])}
        columns = cls(column, has_words, found[0], names, "B" in tags and tags <= set("BIOESLU"))
        if has_words:
            return replace(columns, respelled=_find_tag_variants(Counter(columns._tags(rows))))
        labels = Counter(span.label for row in rows for span in columns.read_row(row).spans)
        return replace(columns, respelled=_find_variants(labels))

    def read_row(self, row: Row) -> TaggedText:
        """Return the row's text with its spans. Words are joined by spaces."""
        if not self.has_words:
            row.text(self.text)  # which refuses a cell that is no text
            text = row.value(self.text) or ""  # with its own line ends, which the offsets count
            return TaggedText(text, None, self._spans(row, text))
        words = [row.as_text(str(word), self.text) for word in row.items(self.text)]
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        extents = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        if self.label is None:
            return TaggedText(" ".join(words), extents, [])
        tags = [self.respelled.get(tag, tag) for tag in self._tags([row])]
        if len(tags) != len(words):
            raise row.error(f"{len(words)} words, but {len(tags)} tags")
        return TaggedText(" ".join(words), extents, tags_to_spans(tags, extents), tags)

    def _tags(self, rows: Sequence[Row]) -> Iterator[str]:
        return (self._tag(tag, row) for row in rows for tag in row.items(self.label or ""))

    def _tag(self, value: Any, row: Row) -> str:
        if is_blank(value):
            raise row.error("a word has no tag")
        if isinstance(value, ClassName) and self.names:
            value = value.id
        tag = to_label(value, row)
        if not tag.isdecimal():
            needs_type = self.untyped and tag != OUTSIDE
            return f"{tag}-ENTITY" if needs_type else re.sub(r"^([BIES])_(?=.)", r"\1-", tag)
        if len(tag) > 9 or int(tag) >= len(self.names or ()):
            raise row.error(
                f"the tag {quote_data(tag[:40])} is a number. "
                "Name the tags in order: objective.tag_names=[O, B-PER, ...]"
            )
        return (self.names or ())[int(tag)]

    def _spans(self, row: Row, text: str) -> list[Entity]:
        if self.label is None or is_blank(row.value(self.label)):
            return []
        found = (_parse_span(item, row, text) for item in row.items(self.label))
        spans = sorted({span._replace(label=self.respelled.get(span.label, span.label)) for span in found})
        for first, second in pairwise(spans):
            if first.end > second.start:
                both = quote_data(f"{list(first)} and {list(second)}")
                raise row.error(f"the spans {both} overlap, and a word has one tag")
        return spans


def _find_variants(counts: Counter[str]) -> dict[str, str]:
    """Map each name that differs only in case from a commoner one to that one."""
    commonest = {normalize_label(name): name for name, _ in reversed(counts.most_common())}
    spelled = {name: commonest[normalize_label(name)] for name, _ in counts.most_common()}
    return {name: usual for name, usual in spelled.items() if usual != name}


def _find_tag_variants(counts: Counter[str]) -> dict[str, str]:
    """Map variant spellings of entities' tags only: some sets of parts of speech tell `Ng` from `ng`."""
    if not any(re.match("[BI]-.", tag) for tag in counts):
        return {}
    marked = {tag: count for tag, count in counts.items() if re.match("(?i)[BIESLU]-.", tag)}
    types: Counter[str] = Counter()
    for tag, count in marked.items():
        types[tag[2:]] += count
    usual = _find_variants(types)
    spelled = {tag: tag[:2].upper() + usual.get(tag[2:], tag[2:]) for tag in marked} | {"o": OUTSIDE}
    return {tag: own for tag, own in spelled.items() if own != tag and tag in counts}


def _parse_span(item: Any, row: Row, text: str) -> Entity:
    parts = item
    if isinstance(item, dict):
        keys = [next(filter(None, (match_name(item, name) for name in names)), "") for names in _SPAN_FIELDS]
        parts = [item.get(key) for key in keys]
    if not (isinstance(parts, list | tuple) and len(parts) == 3) or is_blank(parts[2]):
        raise row.error(f"a span has a start, an end and a label, unlike {quote_value(item)}")
    start, end, label = parts
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)):
        raise row.error(f"the span {quote_value(item)} is not within the text's {len(text)} characters")
    words = text[start:end].strip()
    if not words:
        raise row.error(f"the span {quote_value(item)} holds only spaces")
    start = text.index(words, start)
    return Entity(start, start + len(words), to_label(label, row))


class TaggedDatasetBuilder(RowDatasetBuilder[TaggedText]):
    """Reads tables and CoNLL files of tagged texts."""

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _read(self, path: Path) -> Iterator[Row]:
        return read_tagged(path, self._label, self._text, self._config.encoding)

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[TaggedText | None], Settings]:
        columns = TagColumns.find(rows, self._text, self._label, self._options["tag_names"])
        records = [columns.read_row(row) for row in rows]
        types = sorted({span.label for record in records for span in record.spans})
        if not types:
            raise DataError(f"{rows[0].path}: nothing in {columns.label!r} is tagged.")
        used = _list_labels(rows, records, types)
        labels = self._options["labels"] or self._in_known_order(used, rows, columns)
        known = set(map(entity_type, labels))
        for row, record in zip(rows, records, strict=True):
            if unknown := [span.label for span in record.spans if span.label not in known]:
                raise row.error(f"{quote_data(repr(unknown[0]))} is not among objective.labels")
        logger.info(
            f"Reading {rows[0].format_columns(columns.text)} to predict {columns.label!r}: "
            f"{format_names(types)}"
        )
        if columns.respelled:
            logger.info(describe_merged(columns.respelled))
        settings = {"data.text_column": columns.text, "data.label_column": columns.label}
        usable = [record if record.text.strip() else None for record in records]
        return usable, {**settings, "objective.labels": labels}

    def _in_known_order(self, used: list[str], rows: Sequence[Row], columns: TagColumns) -> list[str]:
        """Return the tags in the data set's declared order, if any, with the starting model's added."""
        declared = declared_names(row.value(columns.label or "") for row in rows) or []
        keep_order = set(used) <= set(declared)
        labels = declared if keep_order else used
        return self._head.extend_labels(labels, keep_order) if self._head and self._head.tags else labels

    def _texts(self, record: TaggedText) -> Sequence[str]:
        return [record.text]


def _list_labels(rows: Sequence[Row], records: Sequence[TaggedText], types: Sequence[str]) -> list[str]:
    """Return the model's labels. Entities get O, B- and I-, whichever scheme marked them."""
    tags = {tag for record in records for tag in record.tags or ()}
    if are_entity_tags(tags):
        return [OUTSIDE, *(f"{prefix}-{name}" for name in types for prefix in "BI")]
    plain = sorted(tag for tag in tags if not are_entity_tags([tag]))
    if len(plain) < len(tags - {OUTSIDE}):
        row = next(row for row, record in zip(rows, records, strict=True) if plain[0] in (record.tags or ()))
        raise row.error(f"the tag {quote_data(repr(plain[0]))} lacks the B- or I- that others have")
    return sorted(tags)


class TagWindow(NamedTuple):
    """As much of a text as the model reads at once."""

    ids: list[int]  # with the special tokens around them
    own: range  # the text's tokens that this window answers for
    shift: int  # from a token's index in the text to its index in `ids`


class WindowedText(NamedTuple):
    """A tokenized text, with the characters of each token and word, and the windows that cover it."""

    tokens: list[Extent]
    words: list[Extent]
    first_tokens: list[int | None]  # the token that gives each word its tag, or None if the word has none
    windows: list[TagWindow]


def split_into_windows(row: TaggedText, tokenizer: Tokenizer, seq_len: int) -> WindowedText:
    """Tokenize a row into overlapping windows. Each token belongs to one, with context on both sides."""
    (ids, tokens), (before, after) = _tokenize(row.text, tokenizer), tokenizer.affixes
    room = seq_len - len(before) - len(after)
    if room < 1:
        raise ConfigError(f"data.seq_len={seq_len} leaves no room beside the special tokens.")
    windows, done, margin = [], 0, room // 8
    while done < len(ids):
        start = max(0, min(done - margin, len(ids) - room))
        stop = len(ids) if start + room >= len(ids) else start + room - margin
        framed = [*before, *ids[start : start + room], *after]
        windows.append(TagWindow(framed, range(done, stop), len(before) - start))
        done = stop
    words = _find_words(row.text, ids, tokens, tokenizer) if row.words is None else row.words
    ends = [end for _, end in tokens]
    firsts = [bisect_right(ends, start) for start, _ in words]
    inside = [
        at if at < len(ids) and tokens[at][0] < end else None
        for at, (_, end) in zip(firsts, words, strict=True)
    ]
    return WindowedText(tokens, words, inside, windows)


def _tokenize(text: str, tokenizer: Tokenizer) -> tuple[list[int], list[Extent]]:
    """Return the tokens' ids and extents. A long text goes in pieces, since the tokenizer takes much memory.

    Each piece is read with some of the text around it, so that its edges are not taken for the text's own.
    """
    ids, extents, start = list[int](), list[Extent](), 0
    for piece in cut_at_seams(text):
        first, stop = max(0, start - _CONTEXT_CHARACTERS), start + len(piece)
        passage = text[first : stop + _CONTEXT_CHARACTERS]
        encoding = tokenizer.literal.encode(passage, add_special_tokens=False)
        for id_, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if start <= first + begin and (first + begin < stop or stop == len(text)):
                ids.append(id_)
                # Many tokenizers count the space before a word as part of it.
                extents.append((first + end - len(passage[begin:end].lstrip()), first + end))
        start = stop
    return ids, extents


def _find_words(text: str, ids: list[int], tokens: list[Extent], tokenizer: Tokenizer) -> list[Extent]:
    words: list[Extent] = []
    for id_, (start, end) in zip(ids, tokens, strict=True):
        if start == end:
            continue
        if tokenizer.is_wordpiece:
            continues = not tokenizer.starts_word[id_]
        else:
            seam = text[max(0, start - 1) : start + 1]
            continues = seam.isalnum() and max(seam) < _FIRST_IDEOGRAPH
        if words and (continues or start < words[-1][1]):  # one character may take several tokens
            words[-1] = words[-1][0], end
        else:
            words.append((start, end))
    return words


def encode_windows(windows: Sequence[TagWindow]) -> tuple[list[EncodedText], list[range]]:
    """Return the windows as rows for the model, and the positions that each answers for."""
    positions = [range(window.own.start + window.shift, window.own.stop + window.shift) for window in windows]
    return [EncodedText.of(window.ids) for window in windows], positions


def build_pipeline(network: TaskNetwork, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """Return the pipeline that tags the rows of a table like `sample`."""
    trained_on = network.task.text_columns
    columns = TagColumns.find(sample.rows, sample.text.with_default(trained_on, sample.rows[0]))
    check_header(sample.rows, [columns.text], trained_on, sample.text)
    names = ["prediction", "predicted_tags"] if columns.has_words else ["prediction"]

    def run(rows: Sequence[Row]) -> list[Answer]:
        answers = tag_answers(network, tokenizer, [columns.read_row(row) for row in rows])
        return [{name: answer[name] for name in names} for _, answer in answers]

    check = check_each_row(columns.read_row)
    return Pipeline([columns.text], run, dict.fromkeys(names), NO_TEXT, check=check)


def tag_answers(
    network: TaskNetwork, tokenizer: Tokenizer, rows: Sequence[TaggedText]
) -> list[tuple[WindowedText, Answer]]:
    """Tag each row, and return its windows and its answer. A span's probability is its words' mean."""
    texts = [split_into_windows(row, tokenizer, network.seq_len) for row in rows]
    encoded, positions = encode_windows([window for text in texts for window in text.windows])
    best = run_head(network, encoded, positions).softmax(dim=1).max(dim=1)
    all_probs, all_labels, answers = iter(best.values.tolist()), iter(best.indices.tolist()), []
    for row, text in zip(rows, texts, strict=True):
        tokens = sum(len(window.own) for window in text.windows)
        probs, token_labels = list(islice(all_probs, tokens)), list(islice(all_labels, tokens))
        tags = word_tags(text, token_labels, network.task.labels)
        spans = []
        for first, last, label in tags_to_word_spans(tags):
            span = Entity(text.words[first][0], text.words[last - 1][1], label)
            prob = sum(probs[token or 0] for token in text.first_tokens[first:last]) / (last - first)
            spans.append(span._asdict() | {"text": row.text[span.start : span.end], "probability": prob})
        answers.append((text, {"prediction": spans, "predicted_tags": tags}))
    return answers


def word_tags(text: WindowedText, token_labels: Sequence[int], labels: Sequence[str]) -> list[str]:
    """Return each word's tag, which is the label of its first token."""
    return [OUTSIDE if first is None else labels[token_labels[first]] for first in text.first_tokens]


def entity_tallies(
    row: TaggedText, words: Sequence[Extent], tags: Sequence[str], types: Sequence[str]
) -> dict[str, Tensor]:
    """Count one row's right, predicted and true entities of each type, and its rightly tagged words."""
    predicted, true = set(tags_to_spans(tags, words)), set(row.spans)
    counts = [[0, 0, 0] for _ in types]
    for column, spans in enumerate((predicted & true, predicted, true)):
        for span in spans:
            counts[types.index(span.label)][column] += 1
    entities = are_entity_tags(row.tags or ())
    true_tags = spans_to_tags(row.spans, words, entities)
    right = sum(map(operator.eq, tags if entities else map(entity_type, tags), true_tags))
    return {"counts": torch.tensor(counts), "right": torch.tensor([right, len(words)])}


def entity_metrics(tallies: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the entities' F1, precision and recall, and the accuracy of the words' tags."""
    right, chosen, true = tallies["counts"].sum(dim=0).tolist()
    return {
        "f1": micro_f1(tallies["counts"]),
        "precision": safe_divide(right, chosen),
        "recall": safe_divide(right, true),
        "accuracy": safe_divide(*tallies["right"].tolist()),
    }


TOKEN_CLASSIFICATION = Task(
    kind=Tagger.kind,
    reader=TaggedDatasetBuilder,
    head=Tagger,
    stock_class="ForTokenClassification",
    metrics=lambda tallies, task: entity_metrics(tallies),
    pipeline=build_pipeline,
    title="token tagger",
    hub_task="token-classification",
    peft_task="TOKEN_CLS",
    per_token=True,
)
