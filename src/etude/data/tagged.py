"""Rows to tag: lists of words with a tag each, or texts with spans of characters."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from etude.data.class_names import ClassName
from etude.data.columns import Asked, text_columns, unclear, usual_columns
from etude.data.compression import content_suffix
from etude.data.conll import read_conll
from etude.data.labels import folded, label_text
from etude.data.rows import Row, as_list, brief, is_blank, spelled_in
from etude.data.spans import OUTSIDE, Entity, Extent, spans_of
from etude.data.tables import is_table, read_table
from etude.data.text_files import numbered_lines, open_text
from etude.privacy import quoted

_WORDS = ("tokens", "words")
_TAGS = ("tags", "ner_tags", "labels", "label", "ner", "pos_tags", "upos", "pos")
_SPANS = ("spans", "entities", "labels", "label", "annotations")
_SPAN_FIELDS = (("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "type", "entity_group"))
_ANY = Asked(None, "")


class Tagged(NamedTuple):
    text: str
    words: list[Extent] | None  # if the row came as words
    spans: list[Entity]  # in order
    tags: list[str] | None = None  # as the row gave them


def read_tagged(path: Path, label: Asked, text: Asked = _ANY, encoding: str | None = None) -> Iterator[Row]:
    """A table, or else CoNLL, for which `text` and `label` may be the numbers of columns."""
    if is_table(path):
        if content_suffix(path) != ".tsv":
            return read_table(path, encoding)
        with open_text(path, encoding) as file:
            if any("[" in line and "]" in line for _, line in islice(numbered_lines(file, path), 2)):
                return read_table(path, encoding)
    return read_conll(path, _column_number(label), _column_number(text), encoding)


def _column_number(asked: Asked) -> int | None:
    """Of a CoNLL file, if the column was asked for by its number."""
    return next((int(name) for name in asked.names if name.isdecimal()), None)


def _by_name(asked: Asked, row: Row) -> Asked:
    """A number has done its work when the CoNLL file was read."""
    return Asked(None, asked.key) if all(n.isdecimal() and not row.has(n) for n in asked.names) else asked


@dataclass(frozen=True)
class TagColumns:
    text: str
    of_words: bool
    label: str | None = None
    names: Sequence[str] | None = None  # for tags that are given as numbers
    untyped: bool = False  # its tags are B, I and O alone
    respelled: Mapping[str, str] = field(default_factory=dict)  # entities' tags, as most rows spell them

    @classmethod
    def find(
        cls, rows: Sequence[Row], text: Asked, label: Asked | None = None, names: Sequence[str] | None = None
    ) -> "TagColumns":
        """Without `label`, for rows whose tags are yet to be predicted."""
        text = _by_name(text, rows[0])
        column, *others = usual_columns(rows, text, _WORDS) or text_columns(rows, text)
        if others:
            raise unclear(rows[0], "the text", f"{text.key} to one")
        of_words = as_list(rows[0].value(column)) is not None
        if label is None:
            return cls(column, of_words)
        label = _by_name(label, rows[0])
        if len(found := usual_columns(rows, label, _TAGS if of_words else _SPANS, [column])) != 1:
            raise unclear(rows[0], "the tags" if of_words else "the spans", f"{label.key} to one")
        tags = {str(tag).strip() for row in rows if of_words for tag in row.items(found[0])}
        columns = cls(column, of_words, found[0], names, "B" in tags and tags <= set("BIOESLU"))
        if of_words:
            return replace(columns, respelled=_respelled_tags(Counter(columns._tags(rows))))
        labels = Counter(span.label for row in rows for span in columns.tagged(row).spans)
        return replace(columns, respelled=_respelled(labels))

    def tagged(self, row: Row) -> Tagged:
        if not self.of_words:
            row.text(self.text)
            text = row.value(self.text) or ""  # with its own line ends, which the offsets count
            return Tagged(text, None, self._spans(row, text))
        words = [row.as_text(str(word), self.text) for word in row.items(self.text)]
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        extents = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        if self.label is None:
            return Tagged(" ".join(words), extents, [])
        tags = [self.respelled.get(tag, tag) for tag in self._tags([row])]
        if len(tags) != len(words):
            raise row.error(f"{len(words)} words, but {len(tags)} tags")
        return Tagged(" ".join(words), extents, spans_of(tags, extents), tags)

    def _tags(self, rows: Sequence[Row]) -> Iterator[str]:
        return (self._tag(tag, row) for row in rows for tag in row.items(self.label or ""))

    def _tag(self, value: Any, row: Row) -> str:
        if is_blank(value):
            raise row.error("a word has no tag")
        if isinstance(value, ClassName) and self.names:
            value = value.id
        if not (tag := label_text(value, row)).isdecimal():
            return (
                f"{tag}-ENTITY"
                if self.untyped and tag != OUTSIDE
                else re.sub(r"^([BIES])_(?=.)", r"\1-", tag)
            )
        if len(tag) > 9 or int(tag) >= len(self.names or ()):
            raise row.error(
                f"the tag {quoted(tag[:40])} is a number. "
                "Name the tags in order: objective.tag_names=[O, B-PER, ...]"
            )
        return (self.names or ())[int(tag)]

    def _spans(self, row: Row, text: str) -> list[Entity]:
        if self.label is None or is_blank(row.value(self.label)):
            return []
        given = (_span(item, row, text) for item in row.items(self.label))
        spans = sorted({span._replace(label=self.respelled.get(span.label, span.label)) for span in given})
        for first, second in pairwise(spans):
            if first.end > second.start:
                both = quoted(f"{list(first)} and {list(second)}")
                raise row.error(f"the spans {both} overlap, and a word has one tag")
        return spans


def _respelled(counts: Counter[str]) -> dict[str, str]:
    usual: dict[str, str] = {}
    return {
        name: own for name, _ in counts.most_common() if (own := usual.setdefault(folded(name), name)) != name
    }


def _respelled_tags(counts: Counter[str]) -> dict[str, str]:
    """Only those of entities: some sets of parts of speech tell `Ng` from `ng`."""
    if not any(re.match("[BI]-.", tag) for tag in counts):
        return {}
    marked = {tag: count for tag, count in counts.items() if re.match("(?i)[BIESLU]-.", tag)}
    types: Counter[str] = Counter()
    for tag, count in marked.items():
        types[tag[2:]] += count
    usual = _respelled(types)
    spelled = {tag: tag[:2].upper() + usual.get(tag[2:], tag[2:]) for tag in marked} | {"o": OUTSIDE}
    return {tag: own for tag, own in spelled.items() if own != tag and tag in counts}


def _span(item: Any, row: Row, text: str) -> Entity:
    parts = item
    if isinstance(item, dict):
        keys = [next(filter(None, (spelled_in(item, name) for name in names)), "") for names in _SPAN_FIELDS]
        parts = [item.get(key) for key in keys]
    if not (isinstance(parts, list | tuple) and len(parts) == 3) or is_blank(parts[2]):
        raise row.error(f"a span has a start, an end and a label, unlike {brief(item)}")
    start, end, label = parts
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)):
        raise row.error(f"the span {brief(item)} is not within the text's {len(text)} characters")
    if not (words := text[start:end].strip()):
        raise row.error(f"the span {brief(item)} holds only spaces")
    start = text.index(words, start)
    return Entity(start, start + len(words), label_text(label, row))
