"""Rows from memory as a file in the cache, so that other processes and later commands can read them.

It is JSON Lines because those bytes depend on the rows alone, and on no library's version.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.data.cache import Cache
from etude.data.class_names import CLASSES_FILE, declared_names
from etude.data.rows import Row
from etude.errors import DataError
from etude.files import shown
from etude.json_files import write_json
from etude.observer import Observer

_FOLDER, _FILE, _RECORDINGS = "from-python", "rows.jsonl", "recordings"
_REPORTED_ROWS = 256


@contextmanager
def copy_of(rows: Iterable[Row], called: str, cache: Cache, observer: Observer, kept: bool) -> Iterator[Path]:
    """A `kept` copy is named after its content. Any other is its owner's alone, and ends with the block."""
    with cache.scratch() as scratch:
        (folder := scratch / _FOLDER).mkdir()
        digest = _write(rows, folder, called, observer)
        if not kept:
            yield folder / _FILE
            return

        def keep(entry: Path) -> None:
            folder.rename(entry / _FOLDER)

        entry = cache.entry("rows", digest, keep)
    yield entry / _FOLDER / _FILE


def is_copy(path: Path) -> bool:
    return path.parts[-2:] == (_FOLDER, _FILE)


def as_called(message: str, copy: Path, called: str) -> str:
    """With the argument for its copy, and a row's index for its line."""

    def place(found: re.Match[str]) -> str:
        row = int(found["line"]) - 1 if found["line"] else found["row"]
        return called if row is None else f"{called}, row {row}"

    folder = "|".join(map(re.escape, (str(copy.parent), shown(copy.parent))))
    inside = rf"{re.escape(_FILE)}(, line (?P<line>\d+))?|{_RECORDINGS}.(?P<row>\d+)-\w+\.\w+"
    return re.sub(rf"({folder}).({inside})", place, message)


def _write(rows: Iterable[Row], folder: Path, called: str, observer: Observer) -> str:
    digest, count, classes = hashlib.sha256(), 0, dict[str, list[str]]()
    encode = json.JSONEncoder(ensure_ascii=False, default=_stand_in).encode
    with (folder / _FILE).open("wb") as file:
        for count, row in enumerate(rows, start=1):
            fields = {name: _beside(cell, row, folder) for name, cell in row.fields.items()}
            for column in fields.keys() - classes.keys():
                if names := declared_names([fields[column]]):
                    classes[column] = names
            try:
                # Half of a surrogate pair becomes JSON's escape, and is refused only if its column is read.
                line = f"{encode(fields)}\n".encode(errors="backslashreplace")
            except ValueError:
                raise row.error("a number is too long") from None
            digest.update(line)
            file.write(line)
            if count % _REPORTED_ROWS == 0:
                observer.working(f"Reading {called}", count, 0)
    if not count:
        raise DataError(f"{called} holds no rows.")
    if classes:
        write_json(folder / CLASSES_FILE, classes)
        digest.update(json.dumps(classes, sort_keys=True).encode())
    observer.note(f"Read {count:,} row(s) from {called}")
    return digest.hexdigest()


def _beside(cell: Any, row: Row, folder: Path) -> Any:
    """A recording that the cell holds becomes a file that it names."""
    if not (isinstance(cell, dict) and isinstance(content := cell.get("bytes"), bytes)):
        return cell
    suffix = found[0] if (found := re.search(r"\.[A-Za-z0-9]{1,5}\Z", str(cell.get("path")))) else ".wav"
    name = f"{_RECORDINGS}/{row.number}-{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
    (folder / _RECORDINGS).mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    return name


def _stand_in(value: Any) -> Any:
    """An object with no text of its own must not pass for a text, nor be known by its address in memory."""
    if isinstance(value, bytes | bytearray):
        return {"bytes": hashlib.sha256(value).hexdigest()[:16]}
    kind: Any = type(value)
    return {"object": kind.__name__} if kind.__str__ is object.__str__ else str(value)
