"""Files of rows: CSV, TSV, JSON Lines, a JSON array, Parquet or an Excel workbook."""

from collections.abc import Callable, Iterator
from pathlib import Path

from etude.data.compression import content_suffix
from etude.data.delimited import delimited_rows
from etude.data.json_rows import json_rows
from etude.data.parquet_rows import parquet_rows
from etude.data.rows import Row
from etude.data.text_files import numbered_lines, open_text
from etude.data.workbooks import workbook_rows
from etude.errors import DataError

_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows),
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited_rows),
    ".parquet": parquet_rows,
    ".xlsx": workbook_rows,
}
_UNREAD = (".xls", ".arrow")


def is_table(path: Path) -> bool:
    return content_suffix(path) in (*_READERS, *_UNREAD)


def read_table(path: Path) -> Iterator[Row]:
    """A file of another suffix is taken for delimited text. Rows with nothing in them are passed over."""
    suffix = content_suffix(path)
    if suffix in _UNREAD:
        raise DataError(f"Cannot read {path}. Save it as CSV, JSON Lines, Parquet or .xlsx.")
    return _READERS.get(suffix, delimited_rows)(path)


def read_table_or_lines(path: Path, column: str = "text") -> Iterator[Row]:
    """A line of plain text is a row with one column."""
    if is_table(path):
        yield from read_table(path)
        return
    with open_text(path) as file:
        for number, line in numbered_lines(file, path):
            yield Row(path, number, {column: line.removesuffix("\n")})
