"""Rows to tag: lists of words with a tag each, or texts with spans of characters."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from etude.data.columns import Asked, text_columns, unclear, usual_columns
from etude.data.conll import read_conll
from etude.data.labels import label_text
from etude.data.rows import Row, as_list, brief, is_blank, spelled_in
from etude.data.spans import OUTSIDE, Extent, Span, spans_of
from etude.data.tables import is_table, read_table
from etude.data.text_files import content_suffix, open_text

_WORDS = ("tokens", "words")
_TAGS = ("tags", "ner_tags", "labels", "label", "ner", "pos_tags", "upos", "pos")
_SPANS = ("spans", "entities", "labels", "label", "annotations")
_SPAN_FIELDS = (("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "type", "entity_group"))


class Tagged(NamedTuple):
    text: str
    words: list[Extent] | None  # if the row came as words
    spans: list[Span]  # in order
    tags: list[str] | None = None  # as the row gave them


def read_tagged(path: Path, label: Asked) -> Iterator[Row]:
    """A table, or else CoNLL, for which `label` may be the number of the tags' column."""
    if is_table(path):
        if content_suffix(path) != ".tsv":
            return read_table(path)
        with open_text(path) as file:
            if any("[" in line and "]" in line for line in (file.readline(), file.readline())):
                return read_table(path)
    numbers = [int(name) for name in label.names if name.isdecimal()]
    return read_conll(path, numbers[0] if numbers else None)


@dataclass(frozen=True)
class TagColumns:
    text: str
    of_words: bool
    label: str | None = None
    names: Sequence[str] | None = None  # for tags that are given as numbers
    untyped: bool = False  # its tags are B, I and O alone

    @classmethod
    def find(
        cls, rows: Sequence[Row], text: Asked, label: Asked | None = None, names: Sequence[str] | None = None
    ) -> "TagColumns":
        """Without `label`, for rows whose tags are yet to be predicted."""
        column, *others = usual_columns(rows, text, _WORDS) or text_columns(rows, text)
        if others:
            raise unclear(rows[0], "the text", f"{text.key} to one")
        of_words = as_list(rows[0].value(column)) is not None
        if label is None:
            return cls(column, of_words)
        if all(name.isdecimal() and not rows[0].has(name) for name in label.names):
            label = Asked(None, label.key)
        if len(found := usual_columns(rows, label, _TAGS if of_words else _SPANS, [column])) != 1:
            raise unclear(rows[0], "the tags" if of_words else "the spans", f"{label.key} to one")
        tags = {str(tag).strip() for row in rows if of_words for tag in row.items(found[0])}
        return cls(column, of_words, found[0], names, "B" in tags and tags <= set("BIOESLU"))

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
        tags = [self._tag(tag, row) for tag in row.items(self.label)]
        if len(tags) != len(words):
            raise row.error(f"{len(words)} words, but {len(tags)} tags")
        return Tagged(" ".join(words), extents, spans_of(tags, extents), tags)

    def _tag(self, value: Any, row: Row) -> str:
        if is_blank(value):
            raise row.error("a word has no tag")
        if not (tag := label_text(value, row)).isdecimal():
            return (
                f"{tag}-ENTITY"
                if self.untyped and tag != OUTSIDE
                else re.sub(r"^([BIES])_(?=.)", r"\1-", tag)
            )
        if int(tag) >= len(self.names or ()):
            raise row.error(
                f"the tag {tag} is a number. Name the tags in order: objective.tag_names=[O, B-PER, ...]"
            )
        return (self.names or ())[int(tag)]

    def _spans(self, row: Row, text: str) -> list[Span]:
        if self.label is None or is_blank(row.value(self.label)):
            return []
        spans = sorted({_span(item, row, text) for item in row.items(self.label)})
        for first, second in pairwise(spans):
            if first.end > second.start:
                raise row.error(f"the spans {list(first)} and {list(second)} overlap, and a word has one tag")
        return spans


def _span(item: Any, row: Row, text: str) -> Span:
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
    return Span(start, start + len(words), label_text(label, row))
