"""Files of rows: CSV, TSV, JSON Lines, a JSON array, Parquet or an Excel workbook."""

from collections.abc import Iterator
from pathlib import Path

from etude.data.class_names import with_class_names
from etude.data.compression import content_suffix
from etude.data.delimited import delimited_rows
from etude.data.json_rows import json_rows
from etude.data.parquet_rows import parquet_rows
from etude.data.rows import Row
from etude.data.text_files import numbered_lines, open_text
from etude.data.workbooks import workbook_rows
from etude.errors import DataError

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv", ".tab")
_UNREAD = (".xls", ".arrow")


def is_table(path: Path) -> bool:
    return content_suffix(path) in (*_JSON, *_DELIMITED, ".parquet", ".xlsx", *_UNREAD)


def read_table(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    """A file of another suffix is taken for delimited text. `encoding` is as for `open_text`.

    What a spreadsheet has among its data, such as empty rows and totals, is passed over. `every_row` keeps
    it, for results that have to line up with the file.
    """
    suffix = content_suffix(path)
    if suffix in _UNREAD:
        raise DataError(f"Cannot read {path}. Save it as CSV, JSON Lines, Parquet or .xlsx.")
    if suffix in _JSON:
        return with_class_names(json_rows(path, encoding), path)
    if suffix == ".parquet":
        return with_class_names(parquet_rows(path), path)
    if suffix == ".xlsx":
        return workbook_rows(path, every_row)
    return delimited_rows(path, encoding, every_row)


def read_table_or_lines(
    path: Path, encoding: str | None = None, every_row: bool = False, column: str = "text"
) -> Iterator[Row]:
    """A line of plain text is a row with one `column`."""
    if is_table(path):
        yield from read_table(path, encoding, every_row)
        return
    with open_text(path, encoding) as file:
        for number, line in numbered_lines(file, path):
            yield Row(path, number, {column: line.removesuffix("\n")})
