"""Writing a stream of rows as Parquet, whose columns must each have one type."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.data.chunks import in_chunks


def write_parquet(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """A column whose values have no type in common, as JSON allows, holds them as text.

    The last row may add a column or widen a type, so chunks wait in a temporary file until then.
    """
    import pyarrow.parquet

    types: dict[str, set[Any]] = defaultdict(set)
    sizes = []
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        for chunk in in_chunks(rows, lambda row: row):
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
