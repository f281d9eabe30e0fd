"""`predict`: an answer for each row of a file, in order."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from etude.data.clips import audio_rows, without_sound
from etude.data.columns import Asked
from etude.data.conll import is_conll, read_conll
from etude.data.downloads import local
from etude.data.python_rows import python_rows
from etude.data.remarks import remarks_to
from etude.data.rows import Row
from etude.data.sound import is_sound
from etude.data.sources import find_audio_files, place_named
from etude.data.table_output import check_output, joined, write_table
from etude.data.tables import read_table_or_lines
from etude.errors import DataError
from etude.files import expanded
from etude.observer import Observer
from etude.workflows.load import load_model


def predict(
    name: str, file: Any, output: Path | None, text: Asked, choices: Asked, observer: Observer
) -> list[dict[str, Any]]:
    """Each row keeps its fields."""
    if output:
        check_output(output)
    rows = rows_in(file, text, observer)
    answers = load_model(name, observer).answer(rows, text, choices, observer)
    if shared := [field for field in answers[0] if field in rows[0].fields]:
        observer.warn(f"the input's own {shared[0]!r} is kept as 'input_{shared[0]}'")
    results = [joined(without_sound(row).fields, answer) for row, answer in zip(rows, answers, strict=True)]
    if output:
        with remarks_to(observer):
            write_table(output, results)
    return results


def rows_in(file: Any, text: Asked, observer: Observer) -> list[Row]:
    """Of a path, or of data in memory. A folder or a glob is one of recordings."""
    called: Path | str = "file"
    if isinstance(file, str | os.PathLike):
        called = expanded(local(place_named(file, "FILE"), "FILE"))
        with remarks_to(observer):
            found = list(_rows(called, text, observer))
    else:
        found = list(python_rows(file, str(called), *text.names[:1]))
    if not found:
        raise DataError(f"{called} holds no rows.")
    return found


def _rows(path: Path, text: Asked, observer: Observer) -> Iterable[Row]:
    if is_sound(path) or path.is_dir() or not path.exists():
        return (row for file in find_audio_files(str(path), "FILE", observer)[0] for row in audio_rows(file))
    return read_conll(path) if is_conll(path) else read_table_or_lines(path, column=(*text.names, "text")[0])
