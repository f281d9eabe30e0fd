"""Finding the columns of a table that hold the text and the labels.

The names that a `datasets` data set declares for its classes, with `ClassLabel`.

Its rows hold ids. Parquet keeps the names in its metadata, and a copy of data from Python in a file beside
the rows. Either way the rows come out with a `ClassName` in each such cell.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from etude.data.io.rows import Row, is_blank, match_name, normalize_name
from etude.errors import ConfigError, DataError
from etude.utils.files import read_json

Names = Sequence[str]
_TEXTS = (
    *("sentence1 sentence2", "premise hypothesis", "question1 question2", "text1 text2", "text_a text_b"),
    *("sentence_a sentence_b", "text text_pair", "question sentence", "question passage", "query passage"),
    *("text hypothesis", "question answer"),
    *("text", "sentence", "review", "tweet", "comment", "content", "message", "document", "question"),
)
_LABELS = (
    "label",
    "labels",
    "target",
    "class",
    "category",
    "sentiment",
    "intent",
    "topic",
    "score",
    "rating",
)
_TIMES = ("start", "end", "starttime", "endtime", "offset", "duration")  # of a segment of a recording
_SAMPLED_ROWS = 1000
_LONGEST_NAME = 200


def to_name_list(columns: str | Names | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


class ColumnChoice(NamedTuple):
    """What the user said about some columns, if anything, and the setting with which they can."""

    columns: str | Names | None
    key: str

    @property
    def names(self) -> list[str]:
        return to_name_list(self.columns)

    def with_default(self, columns: Names, row: Row) -> "ColumnChoice":
        """With a model's own columns, if the user named none and the table has them."""
        return self if self.columns or not all(map(row.has, columns)) else ColumnChoice(columns, self.key)


def choose_input_column(
    text: str | Names | None, audio: str | None, keys: tuple[str, str] = ("--text-column", "--audio-column")
) -> ColumnChoice:
    """From a command's options, or the arguments that `keys` name."""
    if text and audio:
        raise ConfigError(f"Give {' or '.join(keys)}, not both.")
    return ColumnChoice(audio, keys[1]) if audio else ColumnChoice(text, keys[0])


def find_columns(
    rows: Sequence[Row], asked: ColumnChoice, usual: Names, taken: Collection[str] = ()
) -> list[str]:
    """Those asked for, or the first group of `usual` names that the table has, as the table spells them."""
    every = _names(rows)
    if absent := [column for column in asked.names if not match_name(every, column)]:
        rows[0].value(absent[0], asked.key)  # raises
    if asked.names:
        return [match_name(every, column) or column for column in asked.names]
    names = [name for name in every if name not in taken]
    for group in usual:
        if all(found := [match_name(names, name) for name in group.split()]):
            return [name for name in found if name]
    return []


def find_text_columns(rows: Sequence[Row], asked: ColumnChoice, taken: Collection[str] = ()) -> list[str]:
    """One, or a pair. Failing a usual name, the only column of sentences."""
    if not (found := find_columns(rows, asked, _TEXTS, taken)):
        names = _names(rows, taken)
        found = names if len(names) == 1 else [name for name in names if _holds_sentences(rows, name)]
        if len(found) != 1:
            raise unclear_column_error(rows[0], "the text", f"{asked.key} to one, or to two for pairs")
    if len(found) > 2:
        raise DataError(f"{asked.key} names {len(found)} columns, but a model reads one text or a pair.")
    return found


def sort_columns(rows: Sequence[Row], columns: Names) -> list[str]:
    """A usual pair has its usual order."""
    order = [
        normalize_name(name) for name in (*find_columns(rows, ColumnChoice(None, ""), _TEXTS), *_names(rows))
    ]
    return sorted(columns, key=lambda name: [*order, normalize_name(name)].index(normalize_name(name)))


def find_label_columns(rows: Sequence[Row], asked: ColumnChoice, taken: Collection[str]) -> list[str]:
    """Failing one usual name, the only column left whose values repeat."""
    if found := find_columns(rows, asked, _LABELS[:2], taken):
        return found
    names = _names(rows, taken)
    found = [name for usual in _LABELS if (name := match_name(names, usual))]
    found = found or [name for name in names if _repeats(rows, name) and normalize_name(name) not in _TIMES]
    if len(found) != 1:
        raise unclear_column_error(rows[0], "the label", asked.key)
    return found


def find_unread_texts(rows: Sequence[Row], read: Collection[str]) -> list[str]:
    """Columns of sentences that the user may have meant the model to see."""
    read = {normalize_name(name) for name in read}
    return [
        name for name in _names(rows) if normalize_name(name) not in read and _holds_sentences(rows, name)
    ]


def has_text_column(rows: Sequence[Row], taken: Collection[str]) -> bool:
    return bool(find_columns(rows, ColumnChoice(None, ""), _TEXTS, taken) or find_unread_texts(rows, taken))


def is_standard_name(name: str) -> bool:
    return len(name) <= _LONGEST_NAME and normalize_name(name) in (*_TEXTS, *_LABELS, "prompt")


def has_text_and_label(names: Names) -> bool:
    plain = set(map(normalize_name, names))
    texts = (set(map(normalize_name, group.split())) for group in _TEXTS)
    return not plain.isdisjoint(_LABELS) and any(map(plain.issuperset, texts))


def unclear_column_error(row: Row, what: str, remedy: str) -> DataError:
    return DataError(f"{row.path}: which column holds {what}? It has {row.format_columns()}. Set {remedy}.")


def _names(rows: Sequence[Row], taken: Collection[str] = ()) -> list[str]:
    """A row of JSON may leave out a field that others have."""
    return [name for name in dict.fromkeys(name for row in rows for name in row.fields) if name not in taken]


def _values(rows: Sequence[Row], name: str) -> list[object]:
    spread = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    return [value for row in spread if not is_blank(value := row.fields.get(name))]


def _holds_sentences(rows: Sequence[Row], name: str) -> bool:
    texts = [value for value in _values(rows, name) if isinstance(value, str)]
    if not texts or _repeats(rows, name):
        return False
    return mean(len(text.split()) for text in texts) >= 3 or mean(not text.isascii() for text in texts) > 0.9


def _repeats(rows: Sequence[Row], name: str) -> bool:
    values = [str(value) for value in _values(rows, name)]
    return 0 < len(set(values)) <= len(values) / 3


CLASSES_FILE = "etude_classes.json"  # beside a copy of data from Python: each column's names


class ClassName(str):
    """The name of a declared class. That of an unlabelled row, whose id is negative, is empty."""

    id: int
    names: Sequence[str]  # of all the classes, by id

    @classmethod
    def of(cls, id: int, names: Sequence[str]) -> "ClassName":
        name = cls(names[id] if id >= 0 else "")
        name.id, name.names = id, names
        return name


def declared_names(values: Iterable[Any]) -> list[str] | None:
    """The names declared for these cells or lists of them: the first data set's, then others' new ones."""
    declared = {id(name.names): name.names for value in values for name in _class_names(value)}
    return list(dict.fromkeys(name for names in declared.values() for name in names)) or None


def _class_names(value: Any) -> list[ClassName]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, ClassName)]


def attach_class_names(value: Any, feature: Any) -> Any:
    """`value` with a `ClassName` for each class's id, however deep it lies.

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
    """Of the features of a data set's columns, those that declare classes."""
    return {name: feature for name, feature in features.items() if "ClassLabel" in repr(feature)}


def parquet_features(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    """The `class_features` in the metadata of an Arrow schema, if `datasets` wrote it."""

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
    """The rows of a file. If it is a copy of data from Python, its classes' names regain their ids."""
    if path.suffix != ".jsonl" or not (beside := path.with_name(CLASSES_FILE)).is_file():
        return rows
    classes = {
        column: {name: ClassName.of(id, names) for id, name in enumerate(names)}
        for column, names in read_json(beside).items()
    }

    def restored(value: Any, by_name: Mapping[str, ClassName]) -> Any:
        if isinstance(value, list):
            return [restored(item, by_name) for item in value]
        return by_name.get(value, value) if isinstance(value, str) else value

    def restore(row: Row) -> Row:
        for column in classes.keys() & row.fields.keys():
            row.fields[column] = restored(row.fields[column], classes[column])
        return row

    return map(restore, rows)
