"""Going through a Python object that holds data, a batch of rows at a time.

Neither pandas nor `datasets` is imported: whoever has one of their objects has imported them already.
"""

import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain, repeat
from typing import Any

from etude.config.arguments import described
from etude.data.class_names import class_features, named
from etude.data.rows import listed
from etude.errors import DataError
from etude.privacy import quoted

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


def items_of(data: Any, called: str) -> Iterator[Any]:
    """A table's rows as mappings, or else whatever it holds. `called` names it in messages."""
    if has_splits(data):
        if len(data) != 1:
            raise DataError(f"{called} has the splits {listed(list(map(str, data)))}. Give one of them.")
        (data,) = data.values()
    if isinstance(data, Set):
        raise DataError(f"{called} is a set, whose order changes from one process to the next. Sort it.")
    if not holds_data(data):
        raise DataError(f"{called} should be texts, rows or a table, not {described(data)}.")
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
                f"{called}: the column {name!r} should be a list of values, not {described(column)}. "
                "A single row goes in a list."
            )
    end = object()
    padded = [chain(items_of(own, f"{called}[{name!r}]"), repeat(end)) for name, own in columns.items()]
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
        raise DataError(f"Cannot read {called}: {quoted(str(error).splitlines()[0])}") from None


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
        names = {name: named(batch[name], feature) for name, feature in labelled.items() if name in batch}
        yield from _rows(batch, {**batch, **names}.values(), called)
