"""Writing a stream of rows or of vectors to a new file, in the format that its suffix names."""

import csv
import json
import re
import shutil
import tempfile
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from etude.data.io.excel import to_cell_value, write_workbook
from etude.data.io.rows import iter_chunks
from etude.errors import ConfigError
from etude.utils.files import atomic_file, display_path, to_json_safe

TABLE_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
ARRAY_FORMATS = (".npy", ".npz")
_FORMULA = re.compile(r"(?![+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$)([\s\x00-\x1f]*[=+\-@＝＋－＠]|[\t\r])")

Fields = Mapping[str, Any]


class Ranking(dict[str, float]):
    """The likeliest few of many labels. Rows differ in which they have, so a table holds it as JSON."""


def check_output(path: Path, formats: Collection[str] = TABLE_FORMATS) -> None:
    """Raise unless a new file can be written at `path`. Call it before the work, so that none is lost."""
    name = display_path(path)
    if path.suffix.lower() not in formats:
        raise ConfigError(f"Cannot write {name}: its name should end in one of {', '.join(formats)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {name}: there is no folder {display_path(path.parent)}.")
    if path.exists():
        raise ConfigError(f"{name} exists already. Give the output a new name.")


def merge_fields(fields: Mapping[str, Any], answer: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's fields and then the answer's. A field that clashes gains the prefix `input_`."""
    result = {}
    for name, value in fields.items():
        moved = name
        while moved in answer or (moved != name and moved in fields):
            moved = f"input_{moved}"
        result[moved] = value
    return result | dict(answer)


def write_table(path: Path, rows: Iterable[Fields]) -> None:
    """Write rows in bounded memory. The file appears only once it is complete."""
    suffix = path.suffix.lower()
    with atomic_file(path) as scratch:
        if suffix == ".parquet":
            write_parquet(scratch, map(_ranking_as_json, rows))
        elif suffix == ".xlsx":
            with _as_grid(rows, scratch.parent, partial(to_cell_value, path=path)) as (names, grid):
                write_workbook(scratch, path, names, grid)
        elif suffix in (".csv", ".tsv"):
            _write_delimited(scratch, rows, "," if suffix == ".csv" else "\t")
        else:
            _write_json(scratch, rows, as_array=suffix == ".json")


def to_json_line(row: Fields) -> str:
    """Return a row as one line of strict JSON."""
    return json.dumps(to_json_safe(row), default=str)


def _write_json(path: Path, rows: Iterable[Fields], as_array: bool) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if as_array:
            file.write("[")
            file.writelines((",\n" if index else "") + to_json_line(row) for index, row in enumerate(rows))
            file.write("]\n")
        else:
            file.writelines(to_json_line(row) + "\n" for row in rows)


def _write_delimited(path: Path, rows: Iterable[Fields], delimiter: str) -> None:
    with (
        _as_grid(rows, path.parent, _to_csv_cell) as (names, grid),
        path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_to_csv_cell, names))
        writer.writerows(grid)


@contextmanager
def _as_grid(
    rows: Iterable[Fields], folder: Path, cell: Callable[[Any], Any]
) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
    """Give the names of the columns, and each row's cells under them.

    The last row may bring a new column, so the rows wait in a temporary file in `folder` until then.
    """
    names: dict[str, None] = {}
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=folder) as waiting:
        for row in map(_spread_probabilities, rows):
            names |= dict.fromkeys(row)
            # A row's cells are in the order of the names so far, so an early row may be short.
            waiting.write(json.dumps([cell(row.get(name)) for name in names], default=str) + "\n")
        waiting.seek(0)
        yield list(names), (cells + [None] * (len(names) - len(cells)) for cells in map(json.loads, waiting))


def _spread_probabilities(row: Fields) -> dict[str, Any]:
    """Give each label's probability a column of its own, as suits a spreadsheet."""
    by_label = row.get("probabilities")
    if not isinstance(by_label, dict | None) or isinstance(by_label, Ranking):
        return dict(row)
    rest = {name: value for name, value in row.items() if name != "probabilities"}
    return {**rest, **{f"probability_{label}": p for label, p in (by_label or {}).items()}, **rest}


def _ranking_as_json(row: Fields) -> dict[str, Any]:
    return {name: json.dumps(value) if isinstance(value, Ranking) else value for name, value in row.items()}


def _to_csv_cell(value: Any) -> Any:
    """Return a value for a CSV, with an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_parquet(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write rows in bounded memory. A column whose values have no type in common holds them as text.

    The last row may add a column or widen a type, so chunks wait in a temporary file until then.
    """
    import pyarrow.parquet

    types: dict[str, set[Any]] = defaultdict(set)
    sizes = []
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        for chunk in iter_chunks(rows, lambda row: row):
            names = dict.fromkeys(name for row in chunk for name in row)
            table = pyarrow.table({name: _to_array([row.get(name) for row in chunk]) for name in names})
            for field in table.schema:
                types[field.name].add(field.type)
            start = waiting.tell()
            with pyarrow.ipc.new_stream(waiting, table.schema) as stream:
                stream.write_table(table)
            sizes.append(waiting.tell() - start)
        schema = pyarrow.schema({name: _common_type(found) for name, found in types.items()})
        waiting.seek(0)
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for size in sizes:
                table = pyarrow.ipc.open_stream(waiting.read(size)).read_all()
                columns = [_cast_column(table, field) for field in schema]
                writer.write_table(pyarrow.table(columns, schema=schema))


def _to_array(values: Sequence[Any]) -> Any:
    import pyarrow

    try:
        return pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return _to_text_array(values)


def _to_text_array(values: Sequence[Any]) -> Any:
    import pyarrow

    texts = [value if isinstance(value, str | None) else json.dumps(value, default=str) for value in values]
    return pyarrow.array(texts, pyarrow.string())


def _common_type(types: Iterable[Any]) -> Any:
    import pyarrow.parquet

    schemas = [pyarrow.schema({"column": kind}) for kind in sorted(types, key=str)]
    try:
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        # Parquet cannot store every type, such as that of {}.
        pyarrow.parquet.write_table(schema.empty_table(), pyarrow.BufferOutputStream())
    except pyarrow.ArrowException:
        return pyarrow.string()
    return schema.types[0]


def _cast_column(table: Any, field: Any) -> Any:
    """Return a chunk's column in the type that it has in the whole file."""
    import pyarrow

    if field.name not in table.column_names:
        return pyarrow.nulls(len(table), field.type)
    column = table[field.name]
    if column.type == field.type:
        return column
    if field.type == pyarrow.string():
        return _to_text_array(column.to_pylist())
    if pyarrow.types.is_nested(field.type):
        return pyarrow.array(column.to_pylist(), field.type)
    return column.cast(field.type, safe=False)  # which lets a huge integer be rounded among floats


def write_arrays(path: Path, blocks: Iterable[NDArray[np.float32]], extras: Mapping[str, Any]) -> None:
    """Write blocks of vectors to a .npy or .npz file, joined along their first axis, in bounded memory.

    A .npz file gets them as `vectors`, where each starts as `offsets`, and the `extras` as they are once the
    blocks have run out.
    """
    offsets, shape = array("q", [0]), tuple[int, ...]()
    with atomic_file(path) as scratch, tempfile.TemporaryFile(dir=scratch.parent) as waiting:
        for block in blocks:  # the header comes first in the file, and needs their total length
            waiting.write(np.ascontiguousarray(block, "<f4").tobytes())
            offsets.append(offsets[-1] + len(block))
            shape = (offsets[-1], *block.shape[1:])
        if path.suffix.lower() == ".npy":
            with scratch.open("wb") as file:
                _copy_as_npy(waiting, shape, file)
            return
        with zipfile.ZipFile(scratch, "w") as archive:
            with archive.open("vectors.npy", "w", force_zip64=True) as member:
                _copy_as_npy(waiting, shape, member)
            for name, values in {"offsets": offsets, **extras}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.asarray(values))


def _copy_as_npy(values: IO[bytes], shape: tuple[int, ...], file: IO[bytes]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    values.seek(0)
    shutil.copyfileobj(values, file)
