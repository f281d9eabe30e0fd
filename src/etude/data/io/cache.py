"""A folder of derived data, each entry named after everything it was derived from.

Work on every core, for functions that let go of the interpreter's lock.

Noticing that a file has changed since it was hashed.

Rows from memory as a file in the cache, so that other processes and later commands can read them.

It is JSON Lines because those bytes depend on the rows alone, and on no library's version.
"""

import hashlib
import json
import os
import platform
import re
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from etude.data.io.columns import CLASSES_FILE, declared_names
from etude.data.io.rows import Row
from etude.errors import ConfigError, DataError
from etude.utils.files import (
    CACHE_TAG,
    atomic_folder,
    display_path,
    expand_user,
    file_digest,
    value_digest,
    write_json,
    write_text,
)
from etude.utils.logging import logger, report_progress

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 16


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """In order. Unlike an executor's `map`, it runs only a little ahead, so memory stays flat."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, pending = min(cores, _MOST_THREADS), deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


FORMAT = 1  # part of every key: raise it when the same inputs would give another entry
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Etude rebuilds whatever is deleted here.\n"
_ALWAYS_HASHED_BYTES = 2**20
_ALONE_BYTES = 2**24
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest time stamps among common file systems


class Cache:
    def __init__(self, folder: str | None = None) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "etude")
        place = folder or os.environ.get("ETUDE_CACHE") or usual
        self.folder = expand_user(place).absolute()

    def entry(self, kind: str, inputs: Any, build: Callable[[Path], object]) -> Path:
        """The folder for `inputs`. Of all the processes that ask, one builds it while the rest wait."""
        folder = self.folder / kind / value_digest([FORMAT, inputs])[:32]
        if not folder.is_dir():
            self._create(folder.parent)
            with FileLock(folder.with_name(f".{folder.name}.lock")):
                if not (folder.parent / CACHE_TAG).exists():
                    (folder.parent / CACHE_TAG).write_text(_TAG_TEXT, encoding="utf-8")
                if not folder.is_dir():
                    with atomic_folder(folder) as scratch:
                        build(scratch)
        return folder

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder, from which files can be moved into an entry. What killed processes left goes now.

        Each host has its own, since on some file systems a lock is not seen from the others.
        """
        parent = self.entry("scratch", platform.node(), lambda _: None)
        for left in filter(Path.is_dir, parent.iterdir()):
            with suppress(OSError):  # the Timeout of one that is in use
                with FileLock(left.with_suffix(".lock"), timeout=0):
                    pass
                _discard(left)
        folder = parent / secrets.token_hex(8)
        try:
            with FileLock(folder.with_suffix(".lock")):
                folder.mkdir(mode=0o700)
                yield folder
        finally:
            _discard(folder)

    def digest(self, path: Path) -> str:
        """A file's SHA-256."""
        return self.digests([path])[0]

    def digests(self, paths: Sequence[Path]) -> list[str]:
        """Those of a large file, or of many small ones, are remembered until one is touched."""
        try:
            stamps = {path: _stamp(path) for path in paths}
            small = [path for path, stamp in stamps.items() if stamp[1] < _ALONE_BYTES]
            groups = [small, *([path] for path, stamp in stamps.items() if stamp[1] >= _ALONE_BYTES)]
            found = parallel_map(lambda group: self._remembered(group, [stamps[p] for p in group]), groups)
            digests = {
                p: d
                for group, own in zip(groups, found, strict=True)
                for p, d in zip(group, own, strict=True)
            }
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or paths[0]}: {error.strerror}.") from None
        return [digests[path] for path in paths]

    def _remembered(self, paths: Sequence[Path], stamps: Sequence[tuple[str, int, int, int]]) -> list[str]:
        now = time.time_ns()  # on Windows the second stamp is of the file's creation
        just_written = any(
            min(abs(now - written), now - changed) < _CLOCK_TICK_NS for *_, written, changed in stamps
        )
        if sum(stamp[1] for stamp in stamps) < _ALWAYS_HASHED_BYTES or just_written:
            return list(map(file_digest, paths))
        entry = self.entry(
            "digests", stamps, lambda to: write_text(to / "sha256", " ".join(map(file_digest, paths)))
        )
        return (entry / "sha256").read_text(encoding="utf-8").split()

    def _create(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot write the cache in {self.folder}: {error.strerror}. "
                "Set data.cache to another folder."
            ) from None


def _discard(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        scratch.with_suffix(".lock").unlink()


def _stamp(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return f"{path.absolute()}:{status.st_ino}", status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ChangeDetector:
    """Files' sizes and times, to notice that one changes while it is read. A missing file is let be."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _file_stamp(path) for path in paths}

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if _file_stamp(path) not in (stamp, None):
                raise DataError(
                    f"{display_path(path)} changed while it was being read. If its content is "
                    "as it was, or is "
                    "put back, the same command continues."
                )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around work whose result is kept under the files' hashes. A change may also be why it failed."""
        try:
            yield
        finally:
            self.check()


def _file_stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


_FOLDER, _FILE, _RECORDINGS = "from-python", "rows.jsonl", "recordings"
_REPORTED_ROWS = 256


@contextmanager
def copy_to_cache(rows: Iterable[Row], called: str, cache: Cache, kept: bool) -> Iterator[Path]:
    """A `kept` copy is named after its content. Any other is its owner's alone, and ends with the block."""
    with cache.scratch() as scratch:
        (folder := scratch / _FOLDER).mkdir()
        digest = _write(rows, folder, called)
        if not kept:
            yield folder / _FILE
            return

        def keep(entry: Path) -> None:
            folder.rename(entry / _FOLDER)

        entry = cache.entry("rows", digest, keep)
    yield entry / _FOLDER / _FILE


def is_python_copy(path: Path) -> bool:
    return path.parts[-2:] == (_FOLDER, _FILE)


def reword_copy_paths(message: str, copy: Path, called: str) -> str:
    """With the argument for its copy, and a row's index for its line."""

    def place(found: re.Match[str]) -> str:
        row = int(found["line"]) - 1 if found["line"] else found["row"]
        return called if row is None else f"{called}, row {row}"

    folder = "|".join(map(re.escape, (str(copy.parent), display_path(copy.parent))))
    inside = rf"{re.escape(_FILE)}(, line (?P<line>\d+))?|{_RECORDINGS}.(?P<row>\d+)-\w+\.\w+"
    return re.sub(rf"({folder}).({inside})", place, message)


def _write(rows: Iterable[Row], folder: Path, called: str) -> str:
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
                report_progress(f"Reading {called}", count, 0)
    if not count:
        raise DataError(f"{called} holds no rows.")
    if classes:
        write_json(folder / CLASSES_FILE, classes)
        digest.update(json.dumps(classes, sort_keys=True).encode())
    logger.info(f"Read {count:,} row(s) from {called}")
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
