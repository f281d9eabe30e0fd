"""Rows of data that is in memory, with the plain values that a file's rows have.

Going through a Python object that holds data, a batch of rows at a time.

Neither pandas nor `datasets` is imported: whoever has one of their objects has imported them already.

Whether a list of strings names data or is data. docs/reference/python.md states the rule.

A doubtful list is taken for paths: that ends in an error, where the other mistake would train on file names.
"""

import copy
import glob
import math
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from itertools import chain, repeat
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from etude.config.arguments import can_be_path, describe_value
from etude.data.audio.clips import AUDIO
from etude.data.io import limits
from etude.data.io.columns import ClassName, attach_class_names, class_features
from etude.data.io.rows import Row, format_names
from etude.errors import DataError
from etude.utils.files import expand_user
from etude.utils.logging import quote_data
from etude.utils.urls import is_url

_BATCH_ROWS = 256


def holds_data(value: Any) -> bool:
    """As against naming some."""
    return not isinstance(value, str | bytes | os.PathLike) and (_has_items(value) or has_columns(value))


def has_columns(value: Any) -> bool:
    return _is(value, "pandas", "DataFrame") or _is_dataset(value) or _is_arrow_table(value)


def has_splits(value: Any) -> bool:
    return _is(value, "datasets", "DatasetDict", "IterableDatasetDict")


def is_unlabelled(data: Any) -> bool:
    """As the test split of a public benchmark often is."""
    features = data.features.items() if _is(data, "datasets", "Dataset") else ()
    labels = (data.with_format(None)[name] for name, kind in features if _is(kind, "datasets", "ClassLabel"))
    return any(all(label == -1 for label in column) for column in labels)


def iter_items(data: Any, called: str) -> Iterator[Any]:
    """A table's rows as mappings, or else whatever it holds. `called` names it in messages."""
    if has_splits(data):
        if len(data) != 1:
            raise DataError(
                f"{called} has the splits {format_names(list(map(str, data)))}. Give one of them."
            )
        (data,) = data.values()
    if isinstance(data, Set):
        raise DataError(f"{called} is a set, whose order changes from one process to the next. Sort it.")
    if not holds_data(data):
        raise DataError(f"{called} should be texts, rows or a table, not {describe_value(data)}.")
    if _is(data, "pandas", "DataFrame"):
        return _frame_rows(data, called)
    if _is_dataset(data):
        return _dataset_rows(data, called)
    if _is_arrow_table(data):
        return _arrow_rows(data, called)
    if isinstance(data, Mapping):
        return _column_rows(data, called)
    if names := getattr(getattr(data, "dtype", None), "names", None):  # NumPy's records
        return _column_rows({name: data[name] for name in names}, called)
    items = data if isinstance(data, Iterable) else (data[index] for index in range(len(data)))
    return (item.as_py() if hasattr(item, "as_py") else item for item in items)


def _is(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)  # which may be a user's own of that name
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


def _is_dataset(value: Any) -> bool:
    return _is(value, "datasets", "Dataset", "IterableDataset")


def _is_arrow_table(value: Any) -> bool:
    """A single column may offer a stream too."""
    kind = type(value)
    if hasattr(kind, "__arrow_c_stream__"):
        return hasattr(kind, "schema") or not isinstance(value, Iterable)
    return hasattr(kind, "to_batches")


def _has_items(value: Any) -> bool:
    indexed = hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")
    return (isinstance(value, Iterable) or indexed) and getattr(value, "ndim", None) != 0


def _rows(names: Iterable[Any], columns: Iterable[Iterable[Any]], called: str) -> Iterator[dict[str, Any]]:
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise DataError(f"{called}: two columns are named {max(names, key=names.count)!r}.")
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=False))


def _column_rows(columns: Mapping[Any, Any], called: str) -> Iterator[dict[str, Any]]:
    for name, column in columns.items():
        if not holds_data(column) or has_columns(column) or isinstance(column, Mapping):
            raise DataError(
                f"{called}: the column {name!r} should be a list of values, not {describe_value(column)}. "
                "A single row goes in a list."
            )
    end = object()
    padded = [chain(iter_items(own, f"{called}[{name!r}]"), repeat(end)) for name, own in columns.items()]
    for number, row in enumerate(_rows(columns, padded, called)):
        if ended := [name for name, cell in row.items() if cell is end]:
            if len(ended) < len(row):
                raise DataError(f"{called}: the column {ended[0]!r} has {number:,} values, and others more.")
            return
        yield row


def _frame_rows(frame: Any, called: str) -> Iterator[dict[str, Any]]:
    """An index that has a name is a column too."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    for start in range(0, len(frame), _BATCH_ROWS):
        part = frame.iloc[start : start + _BATCH_ROWS]
        columns = [*map(part.index.get_level_values, levels), *(column for _, column in part.items())]
        yield from _rows([*levels, *frame.columns], [column.tolist() for column in columns], called)


def _arrow_rows(table: Any, called: str) -> Iterator[dict[str, Any]]:
    import pyarrow

    try:
        streams = hasattr(table, "__arrow_c_stream__")
        for batch in pyarrow.RecordBatchReader.from_stream(table) if streams else table.to_batches():
            for start in range(0, len(batch), _BATCH_ROWS):
                columns = [column.to_pylist() for column in batch.slice(start, _BATCH_ROWS).columns]
                yield from _rows(batch.schema.names, columns, called)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise DataError(f"Cannot read {called}: {quote_data(str(error).splitlines()[0])}") from None


def _dataset_rows(dataset: Any, called: str) -> Iterator[dict[str, Any]]:
    """Recordings stay encoded. A transform is part of the data, where a format, such as `torch`, is not."""
    features = dataset.features or {}
    if not (_is(dataset, "datasets", "Dataset") and dataset.format["type"] == "custom"):
        dataset = dataset.with_format(None)
        for name, feature in features.items():
            if _is(feature, "datasets", "Audio", "Image", "Video", "Pdf"):
                (encoded := copy.copy(feature)).decode = False
                dataset = dataset.cast_column(name, encoded)
    labelled = class_features(dataset.features.to_dict() if features else {})
    for batch in dataset.iter(_BATCH_ROWS):
        names = {
            name: attach_class_names(batch[name], feature)
            for name, feature in labelled.items()
            if name in batch
        }
        yield from _rows(batch, {**batch, **names}.values(), called)


_PLAIN = frozenset((str, int, bool, NoneType))
_MISSING = ("NAType", "NaTType", "MaskedConstant")  # pandas' and NumPy's


def read_python_rows(data: Any, called: str, column: str = "text") -> Iterator[Row]:
    """They count from 0. A bare string is a row with one `column`, and a bare path names a recording."""
    path = Path(called)
    for number, item in enumerate(iter_items(data, called)):
        row = Row(path, number, {}, "row")
        try:
            value = {AUDIO: os.fspath(item)} if isinstance(item, os.PathLike) else _plain(item)
        except RecursionError:
            raise row.error(limits.nesting_problem()) from None
        except _BadSamples:
            raise row.error("a recording needs an array of numbers, and a sampling_rate in Hz") from None
        if not isinstance(value, dict | str | None):
            raise row.error(f"should be a text or a mapping of named columns, not {describe_value(item)}")
        row.fields.update(value if isinstance(value, dict) else {column: value})
        yield row


def is_missing(value: Any) -> bool:
    return (
        value is None or type(value).__name__ in _MISSING or (isinstance(value, float) and math.isnan(value))
    )


class _BadSamples(Exception):
    pass


def _plain(value: Any) -> Any:
    """What has no counterpart in JSON, such as a date, stays as it is."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, ClassName):
        return value if value.id >= 0 else None
    if isinstance(value, Mapping):
        if "array" in value and "sampling_rate" in value:  # as `datasets` gives decoded audio
            return {"bytes": _wav(value["array"], value["sampling_rate"]), "path": _plain(value.get("path"))}
        return {str(name): _plain(item) for name, item in value.items()}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if is_missing(value):
        return None
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | os.PathLike):
        return str(os.fsdecode(value))
    if isinstance(value, Real | Decimal) and not isinstance(value, Integral):
        return None if math.isnan(value) else float(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=str)
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return value


def _wav(array: Any, rate: Any) -> bytes:
    """Mono, in floats. libsndfile would stamp the time on it, and no two calls would have the same rows."""
    try:
        wave = np.asarray(array)
        wave = wave.astype("<f4") / (2**15 if wave.dtype == np.int16 else 1)
        if wave.ndim == 2:  # the shorter axis is the channels
            wave = wave.mean(axis=int(np.argmin(wave.shape)))
        if wave.ndim != 1:
            raise _BadSamples
        form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, int(rate), 4 * int(rate), 4, 32)
        body = b"WAVE" + form + struct.pack("<4sI", b"data", wave.nbytes) + wave.tobytes()
        return struct.pack("<4sI", b"RIFF", len(body)) + body
    except (TypeError, ValueError, struct.error):
        raise _BadSamples from None


SAMPLED_ENTRIES = 100  # entries, from the start
_FEWEST_CHARACTERS = 200
_LONGEST_SPACED_PATH = 255
_SENTENCE_END = re.compile(r"""(\s\S*[.!?…]|[。！？])["'”’)]*\Z""")
_LINK = re.compile(r"\s\S*://\S*")
_SUFFIX = re.compile(r"\w\.[A-Za-z]\w{0,7}\Z")


def are_texts(entries: Sequence[str]) -> bool:
    entries = [entry.strip() for entry in entries]
    if 2 * sum(map(_looks_like_path, entries)) >= len(entries):
        return False
    return sum(map(len, entries)) >= _FEWEST_CHARACTERS or any(map(_ends_as_sentence, entries))


def are_clearly_paths(entries: Sequence[str]) -> bool:
    return any(map(_names_something, entries)) or all(_SUFFIX.search(entry) for entry in entries)


def _looks_like_path(entry: str) -> bool:
    if "\n" in entry or not entry:
        return False
    if _names_something(entry):
        return True
    if _ends_as_sentence(entry) or (" " in entry and len(entry) > _LONGEST_SPACED_PATH):
        return False
    own = _LINK.sub("", entry)
    return "/" in own or "\\" in own or bool(_SUFFIX.search(own)) or (entry.isascii() and " " not in entry)


def _ends_as_sentence(entry: str) -> bool:
    return bool(_SENTENCE_END.search(entry[-_LONGEST_SPACED_PATH:]))


def _names_something(entry: str) -> bool:
    if is_url(entry):
        return " " not in entry or bool(_SUFFIX.search(entry))
    path = str(expand_user(entry)) if entry and can_be_path(entry) else ""
    patterns = glob.escape(path), glob.escape(f"{path}.idx"), path
    return bool(path) and any(next(glob.iglob(pattern), None) for pattern in patterns)  # noqa: PTH207
