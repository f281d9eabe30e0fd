"""Reading Parquet within the limits on memory, and writing a stream of rows as Parquet."""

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

_MIN_ROWS, _MAX_ROWS = 16, 1024  # in a batch
_BATCH_BYTES = 2**30


def read_parquet(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file, with the class names that `datasets` stored in it."""
    import pyarrow.parquet

    with open_seekable(path, b"PAR1") as stream:
        try:
            yield from _read_rows(pyarrow.parquet.ParquetFile(stream), path)
        except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
            cause = quote_data(str(error).partition("\n")[0])
            raise DataError(f"Cannot read {path} as Parquet: {cause}") from None


def _read_rows(file: Any, path: Path) -> Iterator[Row]:
    """Yield the rows. A file's declared sizes leave out its repeats, so what comes out is counted too."""
    # Not the columns' own metadata: where that is damaged, asking pyarrow for it aborts the process.
    size, groups = path.stat().st_size, list(map(file.metadata.row_group, range(file.num_row_groups)))
    if limits.expands_too_far(size, sum(g.total_byte_size + g.num_rows * g.num_columns for g in groups)):
        raise DataError(f"{path}: {limits.expansion_problem()}.")
    depths = (file.schema.column(index).path.count(".") for index in range(len(file.schema)))
    if any(depth > 2 * limits.NESTING for depth in depths):
        raise DataError(f"{path}: {limits.nesting_problem()}.")
    longest = max([1, *(group.total_byte_size for group in groups)])  # a value that every row could repeat
    classes = parquet_features(file.schema_arrow.metadata)
    done = unpacked = 0
    for batch in file.iter_batches(max(_MIN_ROWS, min(_MAX_ROWS, _BATCH_BYTES // longest))):
        batch = _decode_dictionaries(batch)
        for index in range(len(batch) if batch.nbytes > limits.RECORD else 0):
            if batch.slice(index, 1).nbytes > limits.RECORD:
                raise DataError(f"{path}, row {done + index + 1}: {limits.record_problem()}.")
        unpacked += batch.nbytes
        if limits.expands_too_far(size, unpacked):
            raise DataError(f"{path}, row {done + len(batch)}: {limits.expansion_problem()}.")
        for number, fields in enumerate(batch.to_pylist(), done + 1):
            for name in classes.keys() & fields.keys():
                fields[name] = attach_class_names(fields[name], classes[name])
            yield Row(path, number, fields, "row")
        done += len(batch)


def _decode_dictionaries(batch: Any) -> Any:
    """Spell out a data frame's categories, so that their size counts."""
    import pyarrow

    columns = [c.dictionary_decode() if isinstance(c, pyarrow.DictionaryArray) else c for c in batch.columns]
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)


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
