"""Data that is given from Python: lists, data frames, Arrow tables and `datasets` data sets.

`read_python_rows` gives their rows the plain values that a file's rows have. `copy_to_cache` writes those as
JSON Lines, whose bytes depend on no library's version, so that other ranks and later commands can read them.
Neither pandas nor `datasets` is imported: whoever has one of their objects has imported it already.
"""

import copy
import glob
import hashlib
import json
import math
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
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
from etude.data.io.cache import COPY_FILE, COPY_FOLDER, Cache
from etude.data.io.columns import CLASSES_FILE, ClassName, attach_class_names, class_features, declared_names
from etude.data.io.rows import Row, format_names
from etude.errors import DataError
from etude.utils.files import display_path, expand_user, write_json
from etude.utils.logging import logger, quote_data, report_progress
from etude.utils.urls import is_url

_BATCH_ROWS = 256
_RECORDINGS = "recordings"  # a folder beside a copy

_PLAIN = frozenset((str, int, bool, NoneType))
_MISSING = ("NAType", "NaTType", "MaskedConstant")  # pandas' and NumPy's

SAMPLED_ENTRIES = 100  # the start of a list, by which `are_texts` judges it
_MIN_TEXT_CHARS = 200
_MAX_SPACED_PATH = 255
_SENTENCE_END = re.compile(r"""(\s\S*[.!?…]|[。！？])["'”’)]*\Z""")
_LINK = re.compile(r"\s\S*://\S*")
_SUFFIX = re.compile(r"\w\.[A-Za-z]\w{0,7}\Z")


def read_python_rows(data: Any, origin: str, column: str = "text") -> Iterator[Row]:
    """Yield rows, numbered from 0. A bare string is a row with one `column`; a bare path is a recording."""
    path = Path(origin)
    for number, item in enumerate(iter_items(data, origin)):
        row = Row(path, number, {}, "row")
        try:
            value = {AUDIO: os.fspath(item)} if isinstance(item, os.PathLike) else _to_plain(item)
        except RecursionError:
            raise row.error(limits.nesting_problem()) from None
        except _BadSamples:
            raise row.error("a recording needs an array of numbers, and a sampling_rate in Hz") from None
        if not isinstance(value, dict | str | None):
            raise row.error(f"should be a text or a mapping of named columns, not {describe_value(item)}")
        row.fields.update(value if isinstance(value, dict) else {column: value})
        yield row


def iter_items(data: Any, origin: str) -> Iterator[Any]:
    """Yield a table's rows as mappings, or else whatever `data` holds. `origin` is its name in messages."""
    if has_splits(data):
        if len(data) != 1:
            raise DataError(f"{origin} has the splits {format_names(map(str, data))}. Give one of them.")
        (data,) = data.values()
    if isinstance(data, Set):
        raise DataError(f"{origin} is a set, whose order changes from one process to the next. Sort it.")
    if not holds_data(data):
        raise DataError(f"{origin} should be texts, rows or a table, not {describe_value(data)}.")
    if _is_instance(data, "pandas", "DataFrame"):
        return _frame_rows(data, origin)
    if _is_dataset(data):
        return _dataset_rows(data, origin)
    if _is_arrow_table(data):
        return _arrow_rows(data, origin)
    if isinstance(data, Mapping):
        return _column_rows(data, origin)
    if names := getattr(getattr(data, "dtype", None), "names", None):  # NumPy's records
        return _column_rows({name: data[name] for name in names}, origin)
    items = data if isinstance(data, Iterable) else (data[index] for index in range(len(data)))
    return (item.as_py() if hasattr(item, "as_py") else item for item in items)


def holds_data(value: Any) -> bool:
    """Return whether a value is data itself, and not the name of some."""
    return not isinstance(value, str | bytes | os.PathLike) and (_has_items(value) or has_columns(value))


def has_columns(value: Any) -> bool:
    """Return whether a value is a data frame, a data set or an Arrow table."""
    return _is_instance(value, "pandas", "DataFrame") or _is_dataset(value) or _is_arrow_table(value)


def has_splits(value: Any) -> bool:
    """Return whether a value is a `DatasetDict`."""
    return _is_instance(value, "datasets", "DatasetDict", "IterableDatasetDict")


def is_unlabelled(data: Any) -> bool:
    """Return whether a data set's classes are all -1, as in the test split of many public benchmarks."""
    features = data.features.items() if _is_instance(data, "datasets", "Dataset") else ()
    names = (name for name, kind in features if _is_instance(kind, "datasets", "ClassLabel"))
    return any(all(label == -1 for label in data.with_format(None)[name]) for name in names)


def _is_instance(value: Any, library: str, *classes: str) -> bool:
    """Test `isinstance` against a library's classes, without importing the library."""
    module = sys.modules.get(library)  # which may be a user's own of that name
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


def _is_dataset(value: Any) -> bool:
    return _is_instance(value, "datasets", "Dataset", "IterableDataset")


def _is_arrow_table(value: Any) -> bool:
    """Return whether a value is a table in Arrow's protocols. A single column may offer a stream too."""
    kind = type(value)
    if hasattr(kind, "__arrow_c_stream__"):
        return hasattr(kind, "schema") or not isinstance(value, Iterable)
    return hasattr(kind, "to_batches")


def _has_items(value: Any) -> bool:
    indexed = hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")
    return (isinstance(value, Iterable) or indexed) and getattr(value, "ndim", None) != 0


def _zip_columns(
    names: Iterable[Any], columns: Iterable[Iterable[Any]], origin: str
) -> Iterator[dict[str, Any]]:
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise DataError(f"{origin}: two columns are named {max(names, key=names.count)!r}.")
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=False))


def _column_rows(columns: Mapping[Any, Any], origin: str) -> Iterator[dict[str, Any]]:
    for name, column in columns.items():
        if not holds_data(column) or has_columns(column) or isinstance(column, Mapping):
            raise DataError(
                f"{origin}: the column {name!r} should be a list of values, not {describe_value(column)}. "
                "A single row goes in a list."
            )
    end = object()
    padded = [chain(iter_items(cells, f"{origin}[{name!r}]"), repeat(end)) for name, cells in columns.items()]
    for number, row in enumerate(_zip_columns(columns, padded, origin)):
        if ended := [name for name, cell in row.items() if cell is end]:
            if len(ended) < len(row):
                raise DataError(f"{origin}: the column {ended[0]!r} has {number:,} values, and others more.")
            return
        yield row


def _frame_rows(frame: Any, origin: str) -> Iterator[dict[str, Any]]:
    """Yield a data frame's rows. An index that has a name is a column too."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    for start in range(0, len(frame), _BATCH_ROWS):
        part = frame.iloc[start : start + _BATCH_ROWS]
        columns = [*map(part.index.get_level_values, levels), *(column for _, column in part.items())]
        yield from _zip_columns([*levels, *frame.columns], [column.tolist() for column in columns], origin)


def _arrow_rows(table: Any, origin: str) -> Iterator[dict[str, Any]]:
    import pyarrow

    try:
        streams = hasattr(table, "__arrow_c_stream__")
        for batch in pyarrow.RecordBatchReader.from_stream(table) if streams else table.to_batches():
            for start in range(0, len(batch), _BATCH_ROWS):
                columns = [column.to_pylist() for column in batch.slice(start, _BATCH_ROWS).columns]
                yield from _zip_columns(batch.schema.names, columns, origin)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise DataError(f"Cannot read {origin}: {quote_data(str(error).splitlines()[0])}") from None


def _dataset_rows(dataset: Any, origin: str) -> Iterator[dict[str, Any]]:
    """Yield a data set's rows, with recordings left encoded. A transform applies, but a format does not."""
    features = dataset.features or {}
    if not (_is_instance(dataset, "datasets", "Dataset") and dataset.format["type"] == "custom"):
        dataset = dataset.with_format(None)
        for name, feature in features.items():
            if _is_instance(feature, "datasets", "Audio", "Image", "Video", "Pdf"):
                encoded = copy.copy(feature)
                encoded.decode = False
                dataset = dataset.cast_column(name, encoded)
    labelled = class_features(dataset.features.to_dict() if features else {})
    for batch in dataset.iter(_BATCH_ROWS):
        columns = [attach_class_names(batch[name], labelled.get(name)) for name in batch]
        yield from _zip_columns(batch, columns, origin)


def is_missing(value: Any) -> bool:
    """Return whether a value is None, NaN, or what pandas and NumPy use for a missing one."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in _MISSING


class _BadSamples(Exception):
    """A decoded recording has no valid array or sampling rate."""


def _to_plain(value: Any) -> Any:
    """Convert a value to the types of JSON. What has no counterpart there, such as a date, stays as it is."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, ClassName):
        return value if value.id >= 0 else None
    if isinstance(value, Mapping):
        if "array" in value and "sampling_rate" in value:  # as `datasets` gives decoded audio
            content = _to_wav(value["array"], value["sampling_rate"])
            return {"bytes": content, "path": _to_plain(value.get("path"))}
        return {str(name): _to_plain(item) for name, item in value.items()}
    if hasattr(value, "_asdict"):
        return _to_plain(value._asdict())
    if isinstance(value, list | tuple):
        return list(map(_to_plain, value))
    if is_missing(value):
        return None
    if isinstance(value, Enum):
        return _to_plain(value.value)
    if isinstance(value, str | os.PathLike):
        return str(os.fsdecode(value))
    if isinstance(value, Real | Decimal) and not isinstance(value, Integral):
        return None if math.isnan(value) else float(value)
    if hasattr(value, "tolist"):
        return _to_plain(value.tolist())
    if isinstance(value, Set):
        return sorted(map(_to_plain, value), key=str)
    if is_dataclass(value):
        return {field.name: _to_plain(getattr(value, field.name)) for field in fields(value)}
    return value


def _to_wav(array: Any, rate: Any) -> bytes:
    """Encode samples as mono WAV. libsndfile would add a time stamp, and no two calls would be equal."""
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


def are_texts(entries: Sequence[str]) -> bool:
    """Return whether a list of strings is data, and not paths. docs/reference/python.md states the rule.

    A doubtful list is taken for paths: that ends in an error, where the other mistake would train on file
    names.
    """
    entries = [entry.strip() for entry in entries]
    if 2 * sum(map(_looks_like_path, entries)) >= len(entries):
        return False
    return sum(map(len, entries)) >= _MIN_TEXT_CHARS or any(map(_ends_as_sentence, entries))


def are_clearly_paths(entries: Sequence[str]) -> bool:
    """Return whether one of these strings names something that exists, or all have a file's suffix."""
    return any(map(_names_something, entries)) or all(_SUFFIX.search(entry) for entry in entries)


def _looks_like_path(entry: str) -> bool:
    if "\n" in entry or not entry:
        return False
    if _names_something(entry):
        return True
    if _ends_as_sentence(entry) or (" " in entry and len(entry) > _MAX_SPACED_PATH):
        return False
    rest = _LINK.sub("", entry)
    return "/" in rest or "\\" in rest or bool(_SUFFIX.search(rest)) or (entry.isascii() and " " not in entry)


def _ends_as_sentence(entry: str) -> bool:
    return bool(_SENTENCE_END.search(entry[-_MAX_SPACED_PATH:]))


def _names_something(entry: str) -> bool:
    if is_url(entry):
        return " " not in entry or bool(_SUFFIX.search(entry))
    path = str(expand_user(entry)) if entry and can_be_path(entry) else ""
    patterns = glob.escape(path), glob.escape(f"{path}.idx"), path
    return bool(path) and any(next(glob.iglob(pattern), None) for pattern in patterns)  # noqa: PTH207


@contextmanager
def copy_to_cache(rows: Iterable[Row], origin: str, cache: Cache, kept: bool) -> Iterator[Path]:
    """Write rows to a file in the cache, and give its path.

    A `kept` copy is named after its content. Any other is its owner's alone, and is deleted after the block.
    """
    with cache.scratch() as scratch:
        folder = scratch / COPY_FOLDER
        folder.mkdir()
        digest = _write_copy(rows, folder, origin)
        if not kept:
            yield folder / COPY_FILE
            return

        entry = cache.entry("rows", digest, lambda to: folder.rename(to / COPY_FOLDER))
    yield entry / COPY_FOLDER / COPY_FILE


def reword_copy_paths(message: str, copy: Path, origin: str) -> str:
    """Rewrite a message to give the argument's name for its copy, and a row's index for its line."""

    def place(found: re.Match[str]) -> str:
        row = int(found["line"]) - 1 if found["line"] else found["row"]
        return origin if row is None else f"{origin}, row {row}"

    folder = "|".join(map(re.escape, (str(copy.parent), display_path(copy.parent))))
    inside = rf"{re.escape(COPY_FILE)}(, line (?P<line>\d+))?|{_RECORDINGS}.(?P<row>\d+)-\w+\.\w+"
    return re.sub(rf"({folder}).({inside})", place, message)


def _write_copy(rows: Iterable[Row], folder: Path, origin: str) -> str:
    """Write the rows, their recordings and their class names into `folder`, and return their digest."""
    digest, count, classes = hashlib.sha256(), 0, dict[str, list[str]]()
    encode = json.JSONEncoder(ensure_ascii=False, default=_json_stand_in).encode
    with (folder / COPY_FILE).open("wb") as file:
        for count, row in enumerate(rows, start=1):
            fields = {name: _extract_recording(cell, row, folder) for name, cell in row.fields.items()}
            for column in fields.keys() - classes.keys():
                if names := declared_names([fields[column]]):
                    classes[column] = names
            try:
                # Half of a surrogate pair becomes JSON's escape, and is refused only if its column is read.
                line = f"{encode(fields)}\n".encode(errors="backslashreplace")
            except ValueError:
                raise row.error("a number is too long") from None
            digest.update(line)
            file.write(line)
            if count % _BATCH_ROWS == 0:
                report_progress(f"Reading {origin}", count, 0)
    if not count:
        raise DataError(f"{origin} holds no rows.")
    if classes:
        write_json(folder / CLASSES_FILE, classes)
        digest.update(json.dumps(classes, sort_keys=True).encode())
    logger.info(f"Read {count:,} row(s) from {origin}")
    return digest.hexdigest()


def _extract_recording(cell: Any, row: Row, folder: Path) -> Any:
    """Write a recording that the cell holds to a file, and return that file's name as the cell."""
    content = cell.get("bytes") if isinstance(cell, dict) else None
    if not isinstance(content, bytes):
        return cell
    found = re.search(r"\.[A-Za-z0-9]{1,5}\Z", str(cell.get("path")))
    suffix = found[0] if found else ".wav"
    name = f"{_RECORDINGS}/{row.number}-{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
    (folder / _RECORDINGS).mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    return name


def _json_stand_in(value: Any) -> Any:
    """Return JSON for any other object. Its default repr would pass for a text, and differ between runs."""
    if isinstance(value, bytes | bytearray):
        return {"bytes": hashlib.sha256(value).hexdigest()[:16]}
    kind: Any = type(value)
    return {"object": kind.__name__} if kind.__str__ is object.__str__ else str(value)
