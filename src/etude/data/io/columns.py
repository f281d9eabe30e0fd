"""Finding the columns of a table that hold the text and the labels, and the names of their classes.

A `datasets` data set declares class names with `ClassLabel`, and its rows hold ids. Parquet keeps the names
in its metadata, and a copy of data from Python keeps them in a file beside the rows. Either way the rows are
read with a `ClassName` in each such cell.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from etude.data.io.rows import Row, is_blank, match_name, normalize_name, sample_evenly
from etude.errors import ConfigError, DataError
from etude.utils.files import read_json

Names = Sequence[str]
# The standard names, likeliest first. Names with a space between them are a pair of columns.
_TEXTS = (
    *("sentence1 sentence2", "premise hypothesis", "question1 question2", "text1 text2", "text_a text_b"),
    *("sentence_a sentence_b", "text text_pair", "question sentence", "question passage", "query passage"),
    *("text hypothesis", "question answer"),
    *("text", "sentence", "review", "tweet", "comment", "content", "message", "document", "question"),
)
_LABELS = (
    *("label", "labels", "target", "class", "category", "sentiment", "intent", "topic", "score", "rating"),
)
_TIMES = ("start", "end", "starttime", "endtime", "offset", "duration")  # of a segment of a recording
_SAMPLED_ROWS = 1000
_MAX_NAME_CHARS = 200

CLASSES_FILE = "etude_classes.json"  # beside a copy of data from Python: each column's names


class ColumnChoice(NamedTuple):
    """The columns that the user chose, if any, and the key or flag with which they can choose."""

    columns: str | Names | None
    key: str

    @property
    def names(self) -> list[str]:
        """The chosen columns as a list, which is empty if the user chose none."""
        return to_name_list(self.columns)

    def with_default(self, columns: Names, row: Row) -> "ColumnChoice":
        """Fall back on these columns, such as a model's own, if the user chose none and `row` has them."""
        return self if self.columns or not all(map(row.has, columns)) else ColumnChoice(columns, self.key)


NO_CHOICE = ColumnChoice(None, "")  # for finding columns by their standard names alone


def to_name_list(columns: str | Names | None) -> list[str]:
    """Return a setting that names no column, one or several as a list."""
    return [columns] if isinstance(columns, str) else list(columns or ())


def choose_input_column(
    text: str | Names | None, audio: str | None, keys: tuple[str, str] = ("--text-column", "--audio-column")
) -> ColumnChoice:
    """Return the choice of a text or an audio column, from the flags or arguments that `keys` names."""
    if text and audio:
        raise ConfigError(f"Give {' or '.join(keys)}, not both.")
    return ColumnChoice(audio, keys[1]) if audio else ColumnChoice(text, keys[0])


def find_columns(
    rows: Sequence[Row], choice: ColumnChoice, standard: Names, taken: Collection[str] = ()
) -> list[str]:
    """Return the chosen columns, or else the first `standard` group that the table has and is not `taken`.

    The names are spelled as the table spells them.
    """
    every = column_names(rows)
    for column in choice.names:
        if not match_name(every, column):
            rows[0].value(column, choice.key)  # raises the error for a missing column
    if choice.names:
        return [match_name(every, column) or column for column in choice.names]
    names = [name for name in every if name not in taken]
    for group in standard:
        found = [match_name(names, name) for name in group.split()]
        if all(found):
            return [name for name in found if name]
    return []


def find_text_columns(rows: Sequence[Row], choice: ColumnChoice, taken: Collection[str] = ()) -> list[str]:
    """Return the column of text, or a pair. Failing a standard name, it is the only column of sentences."""
    found = find_columns(rows, choice, _TEXTS, taken)
    if not found:
        names = column_names(rows, taken)
        found = names if len(names) == 1 else [name for name in names if _holds_sentences(rows, name)]
        if len(found) != 1:
            raise unclear_column_error(rows[0], "the text", f"{choice.key} to one, or to two for pairs")
    if len(found) > 2:
        raise DataError(f"{choice.key} names {len(found)} columns, but a model reads one text or a pair.")
    return found


def sort_columns(rows: Sequence[Row], columns: Names) -> list[str]:
    """Sort columns as the table has them, except that a standard pair keeps its standard order."""
    standard = find_columns(rows, NO_CHOICE, _TEXTS)
    order = [normalize_name(name) for name in (*standard, *column_names(rows))]
    return sorted(columns, key=lambda name: [*order, normalize_name(name)].index(normalize_name(name)))


def find_label_columns(rows: Sequence[Row], choice: ColumnChoice, taken: Collection[str]) -> list[str]:
    """Return the label columns. Failing one standard name, it is the only one left whose values repeat."""
    if found := find_columns(rows, choice, _LABELS[:2], taken):
        return found
    names = column_names(rows, taken)
    found = list(filter(None, (match_name(names, name) for name in _LABELS)))
    found = found or [name for name in names if _repeats(rows, name) and normalize_name(name) not in _TIMES]
    if len(found) != 1:
        raise unclear_column_error(rows[0], "the label", choice.key)
    return found


def find_unread_texts(rows: Sequence[Row], read: Collection[str]) -> list[str]:
    """Return the columns of sentences that are not `read`, which the user may have meant the model to see."""
    read = {normalize_name(name) for name in read}
    unread = (name for name in column_names(rows) if normalize_name(name) not in read)
    return [name for name in unread if _holds_sentences(rows, name)]


def has_text_column(rows: Sequence[Row], taken: Collection[str]) -> bool:
    """Return whether any column that is not `taken` looks like text, by its name or its cells."""
    return bool(find_columns(rows, NO_CHOICE, _TEXTS, taken) or find_unread_texts(rows, taken))


def is_standard_name(name: str) -> bool:
    """Return whether this is a common name for a column of text or labels."""
    return len(name) <= _MAX_NAME_CHARS and normalize_name(name) in (*_TEXTS, *_LABELS, "prompt")


def has_text_and_label(names: Names) -> bool:
    """Return whether these names include standard ones for both the text and the label."""
    plain = set(map(normalize_name, names))
    texts = (set(map(normalize_name, group.split())) for group in _TEXTS)
    return not plain.isdisjoint(_LABELS) and any(map(plain.issuperset, texts))


def unclear_column_error(row: Row, what: str, remedy: str) -> DataError:
    """Return the error for a table in which the column with `what` cannot be guessed."""
    return DataError(f"{row.path}: which column holds {what}? It has {row.format_columns()}. Set {remedy}.")


def column_names(rows: Sequence[Row], taken: Collection[str] = ()) -> list[str]:
    """Return the names that any row has, since a row of JSON may leave out a field."""
    return [name for name in dict.fromkeys(name for row in rows for name in row.fields) if name not in taken]


def _sample_values(rows: Sequence[Row], name: str) -> list[object]:
    spread = sample_evenly(rows, _SAMPLED_ROWS)
    return [row.fields[name] for row in spread if not is_blank(row.fields.get(name))]


def _holds_sentences(rows: Sequence[Row], name: str) -> bool:
    texts = [value for value in _sample_values(rows, name) if isinstance(value, str)]
    if not texts or _repeats(rows, name):
        return False
    return mean(len(text.split()) for text in texts) >= 3 or mean(not text.isascii() for text in texts) > 0.9


def _repeats(rows: Sequence[Row], name: str) -> bool:
    values = [str(value) for value in _sample_values(rows, name)]
    return 0 < len(set(values)) <= len(values) / 3


class ClassName(str):
    """The name of a declared class. That of an unlabelled row, whose id is negative, is empty."""

    id: int
    names: Sequence[str]  # of all the classes, by id

    @classmethod
    def of(cls, id: int, names: Sequence[str]) -> "ClassName":
        """Return the name of the class with this id."""
        name = cls(names[id] if id >= 0 else "")
        name.id, name.names = id, names
        return name


def declared_names(values: Iterable[Any]) -> list[str] | None:
    """Return the class names declared for these cells: the first data set's, then the others' new ones."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    declared = {id(item.names): item.names for item in items if isinstance(item, ClassName)}
    return list(dict.fromkeys(name for names in declared.values() for name in names)) or None


def attach_class_names(value: Any, feature: Any) -> Any:
    """Return `value` with a `ClassName` in place of each class's id, however deep it lies.

    `feature` describes it as `Features.to_dict` does. What that does not explain is left as it is.
    """
    if isinstance(feature, list) and feature:  # how older data sets describe a list
        feature = feature[0]
    if not isinstance(feature, dict):
        return value
    if "feature" in feature and "_type" in feature:
        return attach_class_names(value, feature["feature"])
    if isinstance(value, list):
        return [attach_class_names(item, feature) for item in value]
    if isinstance(value, dict):
        return {name: attach_class_names(item, feature.get(name)) for name, item in value.items()}
    names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
    if type(value) is int and isinstance(names, list) and value < len(names):
        return ClassName.of(value, names)
    return value


def class_features(features: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a data set's features that declare classes."""
    return {name: feature for name, feature in features.items() if "ClassLabel" in repr(feature)}


def parquet_features(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    """Return the `class_features` in the metadata of an Arrow schema, if `datasets` wrote it."""

    def with_text_names(feature: dict[str, Any]) -> dict[str, Any]:
        if isinstance(feature.get("names"), list) and feature.get("_type") == "ClassLabel":
            feature["names"] = list(map(str, feature["names"]))
        return feature

    try:
        stored = json.loads((metadata or {})[b"huggingface"], object_hook=with_text_names)
        return class_features(stored["info"]["features"])
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):  # the rows are whole without it
        return {}


def with_class_names(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """Turn class names back into `ClassName`s, if the rows are from a copy of data from Python."""
    beside = path.with_name(CLASSES_FILE)
    if path.suffix != ".jsonl" or not beside.is_file():
        return rows
    classes = {
        column: {name: ClassName.of(id, names) for id, name in enumerate(names)}
        for column, names in read_json(beside).items()
    }

    def restore_cell(value: Any, by_name: Mapping[str, ClassName]) -> Any:
        if isinstance(value, list):
            return [restore_cell(item, by_name) for item in value]
        return by_name.get(value, value) if isinstance(value, str) else value

    def restore(row: Row) -> Row:
        for column in classes.keys() & row.fields.keys():
            row.fields[column] = restore_cell(row.fields[column], classes[column])
        return row

    return map(restore, rows)
