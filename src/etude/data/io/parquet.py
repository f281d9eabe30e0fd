"""Rows of Parquet.

Writing a stream of rows as Parquet, whose columns must each have one type.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.data.io import limits
from etude.data.io.columns import attach_class_names, parquet_features
from etude.data.io.rows import Row, iter_chunks
from etude.data.io.text_files import open_seekable
from etude.errors import DataError
from etude.utils.logging import quote_data

_FEWEST_ROWS, _MOST_ROWS = 16, 1024  # in a batch
_BATCH_BYTES = 2**30


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with open_seekable(path, b"PAR1") as stream:
        try:
            yield from _rows(pyarrow.parquet.ParquetFile(stream), path)
        except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
            cause = quote_data(str(error).partition("\n")[0])
            raise DataError(f"Cannot read {path} as Parquet: {cause}") from None


def _rows(file: Any, path: Path) -> Iterator[Row]:
    """The sizes that a file declares leave out its repeats, so what comes out of it is counted too."""
    # Not the columns' own metadata: where that is damaged, asking pyarrow for it aborts the process.
    size, groups = path.stat().st_size, list(map(file.metadata.row_group, range(file.num_row_groups)))
    if limits.expands_too_far(size, sum(g.total_byte_size + g.num_rows * g.num_columns for g in groups)):
        raise DataError(f"{path}: {limits.expansion_problem()}.")
    if any(
        file.schema.column(index).path.count(".") > 2 * limits.NESTING for index in range(len(file.schema))
    ):
        raise DataError(f"{path}: {limits.nesting_problem()}.")
    longest = max([1, *(group.total_byte_size for group in groups)])  # a value that every row could repeat
    classes = parquet_features(file.schema_arrow.metadata)
    done = unpacked = 0
    for batch in file.iter_batches(max(_FEWEST_ROWS, min(_MOST_ROWS, _BATCH_BYTES // longest))):
        batch = _plain(batch)
        for index in range(len(batch) if batch.nbytes > limits.RECORD else 0):
            if batch.slice(index, 1).nbytes > limits.RECORD:
                raise DataError(f"{path}, row {done + index + 1}: {limits.record_problem()}.")
        if limits.expands_too_far(size, unpacked := unpacked + batch.nbytes):
            raise DataError(f"{path}, row {done + len(batch)}: {limits.expansion_problem()}.")
        for number, fields in enumerate(batch.to_pylist(), done + 1):
            names = {
                name: attach_class_names(fields[name], feature)
                for name, feature in classes.items()
                if name in fields
            }
            yield Row(path, number, fields | names, "row")
        done += len(batch)


def _plain(batch: Any) -> Any:
    """A data frame's categories, spelled out so that their size counts."""
    import pyarrow

    columns = [
        own.dictionary_decode() if isinstance(own, pyarrow.DictionaryArray) else own for own in batch.columns
    ]
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)


def write_parquet(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """A column whose values have no type in common, as JSON allows, holds them as text.

    The last row may add a column or widen a type, so chunks wait in a temporary file until then.
    """
    import pyarrow.parquet

    types: dict[str, set[Any]] = defaultdict(set)
    sizes = []
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        for chunk in iter_chunks(rows, lambda row: row):
            names = dict.fromkeys(name for row in chunk for name in row)
            table = pyarrow.table({name: _array([row.get(name) for row in chunk]) for name in names})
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
                writer.write_table(pyarrow.table([_column(table, field) for field in schema], schema=schema))


def _array(values: Sequence[Any]) -> Any:
    import pyarrow

    try:
        return pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return _as_text(values)


def _as_text(values: Sequence[Any]) -> Any:
    import pyarrow

    texts = [value if isinstance(value, str | None) else json.dumps(value, default=str) for value in values]
    return pyarrow.array(texts, pyarrow.string())


def _common_type(types: Iterable[Any]) -> Any:
    import pyarrow.parquet

    schemas = [pyarrow.schema({"column": own}) for own in sorted(types, key=str)]
    try:
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        pyarrow.parquet.write_table(
            schema.empty_table(), pyarrow.BufferOutputStream()
        )  # {} has no type there
    except pyarrow.ArrowException:
        return pyarrow.string()
    return schema.types[0]


def _column(table: Any, field: Any) -> Any:
    """A chunk's column, in the type of the whole file's."""
    import pyarrow

    if field.name not in table.column_names:
        return pyarrow.nulls(len(table), field.type)
    column = table[field.name]
    if column.type == field.type:
        return column
    if field.type == pyarrow.string():
        return _as_text(column.to_pylist())
    if pyarrow.types.is_nested(field.type):
        return pyarrow.array(column.to_pylist(), field.type)
    return column.cast(field.type, safe=False)  # which lets a huge integer be rounded among floats
