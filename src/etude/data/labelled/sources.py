"""Rows for text-to-text models: a source, and the targets that count as right for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from etude.config.settings import Settings
from etude.data.chat.references import split_references
from etude.data.io.columns import ColumnChoice, find_columns, find_text_columns, unclear_column_error
from etude.data.io.rows import Row, format_names, is_blank, match_name
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.errors import DataError
from etude.utils.logging import logger

SUMMARIES = ("summary", "highlights", "abstract", "tldr", "headline")
_SOURCES = (
    *("source", "src", "source_text", "input", "inputs", "input_text", "prompt"),
    *("dialogue", "article", "document", "text", "question"),
)
_TARGETS = (
    "target",
    "tgt",
    "target_text",
    "targets",
    "output",
    *SUMMARIES,
    "completion",
    "response",
    "answer",
)
_REFERENCES = "references"
_IDS = ("id", "idx", "index", "", "Unnamed: 0")


class Translation(NamedTuple):
    """A source with its targets, of which the first is the one to learn."""

    source: str
    targets: Sequence[str]


def unnest(row: Row) -> Row:
    """Return a row with a column for each language of its `translation`, as `datasets` nests them."""
    nested = row.fields.get("translation")
    others = {name: value for name, value in row.fields.items() if name != "translation"}
    return replace(row, fields=others | nested) if isinstance(nested, dict) else row


def find_source_column(rows: Sequence[Row], chosen: ColumnChoice) -> str:
    """Return the column that holds the sources of a table that need have no targets."""
    found = find_columns(rows, chosen, _SOURCES) or find_text_columns(rows, chosen)
    if len(found) != 1:
        raise unclear_column_error(rows[0], "the source", f"{chosen.key} to one")
    return found[0]


@dataclass(frozen=True)
class TranslationColumns:
    """Which column of a table holds the sources, and which hold their targets."""

    source: str
    targets: Sequence[str]

    @classmethod
    def find(cls, rows: Sequence[Row], sources: ColumnChoice, targets: ColumnChoice) -> "TranslationColumns":
        """Find the columns by their names. Failing that, a table of two has its source first."""
        source = find_columns(rows, sources, _SOURCES, targets.names)
        target = find_columns(rows, targets, (*_TARGETS, _REFERENCES), source)
        rest = [name for name in rows[0].fields if name not in source + target and not match_name(_IDS, name)]
        if len(rest) == (not source) + (not target):
            if rest and not rows[0].headed and any(len(name.split()) > 2 for name in rest):
                raise DataError(
                    f"{rows[0].path} seems to lack a header. Add one, such as `source` and `target`."
                )
            source, target = source or rest[:1], target or rest[-1:]
        if len(source) != 1:
            raise unclear_column_error(rows[0], "the source", f"{sources.key} to one")
        if not target:
            raise unclear_column_error(rows[0], "the target", targets.key)
        for name in () if sources.names else rest:
            if match_name(("instruction",), name) and name not in (*source, *target):
                raise DataError(
                    f"{rows[0].path} has both {name!r} and {source[0]!r}, but a source is one column. Join "
                    f"them into one, or name the one to read as {sources.key}."
                )
        logger.info(f"Reading {source[0]!r} as the source, and {format_names(target)} as its target")
        return cls(source[0], target)

    def read(self, row: Row) -> Translation | None:
        """Read a row with any further `references`, or return None if its source or its target is empty."""
        names = [*self.targets, *([_REFERENCES] if row.has(_REFERENCES) else [])]
        targets = [row.as_answer(cell, name) for name in names for cell in split_references(row, name)]
        source = row.text(self.source)
        return None if is_blank(source) or not targets else Translation(source, list(dict.fromkeys(targets)))


class TranslationDatasetBuilder(RowDatasetBuilder[Translation]):
    """Builds a dataset of sources and targets. Rows with the same source stay in one split."""

    _unusable_reason = "an empty source or target"

    def _interpret(self, rows: Sequence[Row], train_rows: int) -> tuple[list[Translation | None], Settings]:
        rows = list(map(unnest, rows))
        columns = TranslationColumns.find(rows, self._text, self._label)
        found = {"data.text_column": columns.source, "data.label_column": columns.targets}
        return list(map(columns.read, rows)), found

    def _texts(self, record: Translation) -> Sequence[str]:
        return [record.source, *record.targets]

    def _identifying_texts(self, record: Translation) -> Sequence[str]:
        return [record.source]
