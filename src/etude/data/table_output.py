"""Writing rows to a new file, in the format that its suffix names."""

import csv
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.data.workbook_output import write_workbook
from etude.errors import ConfigError
from etude.files import publishing_file, shown
from etude.json_files import json_safe

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
_FORMULA = re.compile(r"(?![+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$)([\s\x00-\x1f]*[=+\-@＝＋－＠]|[\t\r])")

Rows = Sequence[Mapping[str, Any]]


class Ranking(dict[str, float]):
    """The likeliest few of many labels. Rows differ in which they have, so a table holds it as JSON."""


def check_output(path: Path, formats: Collection[str] = FORMATS) -> None:
    """Before the work, so that none is lost."""
    if path.suffix.lower() not in formats:
        raise ConfigError(f"Cannot write {shown(path)}: its name should end in one of {', '.join(formats)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {shown(path)}: there is no folder {shown(path.parent)}.")
    if path.exists():
        raise ConfigError(f"{shown(path)} exists already. Give the output a new name.")


def joined(fields: Mapping[str, Any], answer: Mapping[str, Any]) -> dict[str, Any]:
    """A row's own fields and then the answer's. One of its own with the same name gains `input_`."""
    result = {}
    for name, value in fields.items():
        moved = name
        while moved in answer or (moved != name and moved in fields):
            moved = f"input_{moved}"
        result[moved] = value
    return result | dict(answer)


def write_table(path: Path, rows: Rows) -> None:
    suffix = path.suffix.lower()
    with publishing_file(path) as scratch:
        if suffix == ".parquet":
            _write_parquet(scratch, rows)
        elif suffix == ".xlsx":
            rows = [_spread(row) for row in rows]
            write_workbook(scratch, path, _columns(rows), rows)
        elif suffix in (".csv", ".tsv"):
            _write_cells(scratch, rows, "," if suffix == ".csv" else "\t")
        elif suffix == ".json":
            scratch.write_bytes(("[" + ",\n".join(map(json_line, rows)) + "]\n").encode())
        else:
            scratch.write_bytes("".join(json_line(row) + "\n" for row in rows).encode())


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(json_safe(row), default=str)


def _columns(rows: Rows) -> list[str]:
    return list({name: None for row in rows for name in row})


def _write_cells(path: Path, rows: Rows, delimiter: str) -> None:
    rows = [_spread(row) for row in rows]
    names = _columns(rows)
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def _spread(row: Mapping[str, Any]) -> dict[str, Any]:
    """A spreadsheet gets a column for each label's probability."""
    if not isinstance(chances := row.get("probabilities"), dict) or isinstance(chances, Ranking):
        return dict(row)
    rest = {name: value for name, value in row.items() if name != "probabilities"}
    return {**rest, **{f"probability_{label}": chance for label, chance in chances.items()}, **rest}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _write_parquet(path: Path, rows: Rows) -> None:
    import pyarrow.parquet

    def column(name: str) -> Any:
        values = [row.get(name) for row in rows]
        values = [json.dumps(value) if isinstance(value, Ranking) else value for value in values]
        try:
            array = pyarrow.array(values)
            pyarrow.parquet.write_table(pyarrow.table({name: array[:0]}), pyarrow.BufferOutputStream())
            return array
        except (pyarrow.ArrowException, OverflowError):  # JSON has mixed types and empty objects
            return pyarrow.array(
                [v if isinstance(v, str | None) else json.dumps(v, default=str) for v in values]
            )

    pyarrow.parquet.write_table(pyarrow.table({name: column(name) for name in _columns(rows)}), path)
