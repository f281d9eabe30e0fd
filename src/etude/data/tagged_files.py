"""Files in which each row is a text, with tags for its words or spans."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from etude.config.keys import Settings
from etude.data.class_names import declared_names
from etude.data.labels import merged_note
from etude.data.row_files import RowFiles
from etude.data.rows import Row, listed
from etude.data.spans import OUTSIDE, marks_entities, type_of
from etude.data.tagged import TagColumns, Tagged, read_tagged
from etude.data.tokenizer import Tokenizer
from etude.errors import DataError
from etude.privacy import quoted


class TaggedFiles(RowFiles[Tagged]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _read(self, path: Path) -> Iterator[Row]:
        return read_tagged(path, self._label, self._text, self._config.encoding)

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Tagged | None], Settings]:
        columns = TagColumns.find(rows, self._text, self._label, self._options["tag_names"])
        records = [columns.tagged(row) for row in rows]
        types = sorted({span.label for record in records for span in record.spans})
        if not types:
            raise DataError(f"{rows[0].path}: nothing in {columns.label!r} is tagged.")
        used = _labels_used(rows, records, types)
        labels = self._options["labels"] or self._in_known_order(used, rows, columns)
        known = set(map(type_of, labels))
        for row, record in zip(rows, records, strict=True):
            if unknown := [span.label for span in record.spans if span.label not in known]:
                raise row.error(f"{quoted(repr(unknown[0]))} is not among objective.labels")
        self._observer.note(
            f"Reading {rows[0].named(columns.text)} to predict {columns.label!r}: {listed(types)}"
        )
        if columns.respelled:
            self._observer.note(merged_note(columns.respelled))
        found = {
            "data.text_column": columns.text,
            "data.label_column": columns.label,
            "objective.labels": labels,
        }
        return [record if record.text.strip() else None for record in records], found

    def _in_known_order(self, used: list[str], rows: Sequence[Row], columns: TagColumns) -> list[str]:
        """The tags as the data set declares them, if it does, together with the starting model's."""
        declared = declared_names(row.value(columns.label or "") for row in rows) or []
        keep_order = set(used) <= set(declared)
        labels = declared if keep_order else used
        return self._head.extended(labels, keep_order) if self._head and self._head.tags else labels

    def _texts(self, record: Tagged) -> Sequence[str]:
        return [record.text]


def _labels_used(rows: Sequence[Row], records: Sequence[Tagged], types: Sequence[str]) -> list[str]:
    """Entities get O, B- and I-, whichever scheme marked them."""
    tags = {tag for record in records for tag in record.tags or ()}
    if marks_entities(tags):
        return [OUTSIDE, *(f"{place}-{name}" for name in types for place in "BI")]
    if len(plain := sorted(tag for tag in tags if not marks_entities([tag]))) < len(tags - {OUTSIDE}):
        row = next(row for row, record in zip(rows, records, strict=True) if plain[0] in (record.tags or ()))
        raise row.error(f"the tag {quoted(repr(plain[0]))} lacks the B- or I- that others have")
    return sorted(tags)
