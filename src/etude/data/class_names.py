"""The names that a `datasets` data set declares for its classes, with `ClassLabel`.

Its rows hold ids. Parquet keeps the names in its metadata, and a copy of data from Python in a file beside
the rows. Either way the rows come out with a `ClassName` in each such cell.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.data.rows import Row
from etude.json_files import read_json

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


def named(value: Any, feature: Any) -> Any:
    """`value` with a `ClassName` for each class's id, however deep it lies.

    `feature` describes it as `Features.to_dict` does. What that does not explain is left as it is.
    """
    if isinstance(feature, list) and feature:  # how older data sets describe a list
        feature = feature[0]
    if not isinstance(feature, dict):
        return value
    if "feature" in feature and "_type" in feature:
        return named(value, feature["feature"])
    if isinstance(value, list):
        return [named(item, feature) for item in value]
    if isinstance(value, dict):
        return {name: named(item, feature.get(name)) for name, item in value.items()}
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
