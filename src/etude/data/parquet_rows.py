"""Rows of Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.data import limits
from etude.data.class_names import named, parquet_features
from etude.data.compression import open_seekable
from etude.data.rows import Row
from etude.errors import DataError
from etude.privacy import quoted

_FEWEST_ROWS, _MOST_ROWS = 16, 1024  # in a batch
_BATCH_BYTES = 2**30


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with open_seekable(path, b"PAR1") as stream:
        try:
            yield from _rows(pyarrow.parquet.ParquetFile(stream), path)
        except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
            cause = quoted(str(error).partition("\n")[0])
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
                name: named(fields[name], feature) for name, feature in classes.items() if name in fields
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
