"""The cache: a folder of derived data, in which each entry is named after everything it was derived from.

It also stores the hashes of files, and `ChangeDetector` notices when a hashed file changes.
"""

import copy
import json
import os
import platform
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from etude.data.io.sharing import count_cores, current_share
from etude.errors import ConfigError, DataError
from etude.utils.files import (
    CACHE_TAG,
    atomic_folder,
    display_path,
    expand_user,
    file_digest,
    is_sealed,
    remove,
    replace,
    seal,
    sync,
    unseal,
    value_digest,
    write_files,
)
from etude.utils.logging import report_progress

Item = TypeVar("Item")
Result = TypeVar("Result")
_Stamp = tuple[str, int, int, int]  # a file's path and inode, its size, and when it was written and changed

_MAX_THREADS = 16

FORMAT = 1  # part of every key: raise it when the same inputs would give another entry
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Etude rebuilds whatever is deleted here.\n"
_ALWAYS_HASHED_BYTES = 2**20  # less than this is quicker to hash again
_GROUP_BYTES = 2**24  # about this much of files have their digests cached together
_SLOW_BYTES = 2**28  # hashing this much is worth showing, and sharing with other machines
COPY_FOLDER, COPY_FILE = "from-python", "rows.jsonl"  # the end of the path of a copy of rows from Python
_VALUE_FILE = "value"  # JSON, and a checksum
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest time stamps among common file systems


class Cache:
    """The cache in `folder`, or else in `$ETUDE_CACHE`, or else in the user's cache folder."""

    def __init__(self, folder: str | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "etude")
        place = folder or os.environ.get("ETUDE_CACHE") or default
        self.folder = expand_user(place).absolute()

    def entry(self, kind: str, inputs: Any, build: Callable[[Path], object]) -> Path:
        """Return the folder for `inputs`, calling `build` to fill it if it is new. Other processes wait."""
        folder = self.locate(kind, inputs)
        self.fill(folder, build)
        return folder

    def locate(self, kind: str, inputs: Any, prefix: str = "") -> Path:
        """Return the folder for `inputs`, built or not. Related entries can be found by a common `prefix`."""
        return self.folder / kind / (prefix + value_digest([FORMAT, inputs])[:32])

    def fill(self, folder: Path, build: Callable[[Path], object], wait: bool = True) -> bool:
        """Build an entry if it is new. Without `wait`, return False if another process is building it."""
        if folder.is_dir():
            return True
        self._create(folder.parent)
        try:
            lock = FileLock(folder.with_name(f".{folder.name}.lock")).acquire(blocking=wait)
        except Timeout:
            return False
        with lock:
            if not (folder.parent / CACHE_TAG).exists():
                (folder.parent / CACHE_TAG).write_text(_TAG_TEXT, encoding="utf-8")
            if not folder.is_dir():
                _publish(folder, build)
        return True

    @staticmethod
    def list_entries(kind_folder: Path) -> set[str]:
        """Return the names in the folder of a kind of entry, which is quicker than asking for many."""
        return set(os.listdir(kind_folder)) if kind_folder.is_dir() else set()  # noqa: PTH208  Path's is slow

    def keep(self, kind: str, inputs: Any, value: Any) -> None:
        """Store a JSON value that only saves time. If the cache cannot be written, nothing happens."""
        with suppress(ConfigError, OSError, NotImplementedError):  # the last from a disk without locks
            self.entry(kind, inputs, lambda to: write_files(to, {_VALUE_FILE: seal(json.dumps(value))}))

    def recall(self, kind: str, inputs: Any) -> Any:
        """Return the value that `keep` stored, or None. A damaged one is deleted, to be stored again."""
        folder = self.locate(kind, inputs)
        with suppress(OSError):
            if folder.is_dir():
                if is_sealed(folder / _VALUE_FILE):
                    return json.loads(unseal((folder / _VALUE_FILE).read_text(encoding="utf-8")))
                remove(folder)
        return None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Give a private folder, from which files can be moved into an entry, and clear abandoned ones.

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
        """Return a file's SHA-256."""
        return self.digests([path])[0]

    def digests(self, paths: Sequence[Path]) -> list[str]:
        """Return each file's SHA-256. For large or many files, it is cached until one is touched."""
        try:
            stamps = {path: _stamp(path) for path in paths}
            names = {path: value_digest(str(path)) for path in stamps}
            groups = group_stably(list(stamps), lambda path: stamps[path][1], names.__getitem__, _GROUP_BYTES)
            digests = self._hash_groups(current_share().order(groups), stamps)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or paths[0]}: {error.strerror}.") from None
        return [digests[path] for path in paths]

    def _hash_groups(self, groups: Sequence[list[Path]], stamps: dict[Path, _Stamp]) -> dict[Path, str]:
        entries = [self._digests_entry([stamps[path] for path in group]) for group in groups]
        sizes = [  # the bytes that have yet to be hashed
            0 if entry and entry.is_dir() else sum(stamps[path][1] for path in group)
            for group, entry in zip(groups, entries, strict=True)
        ]
        digests, done, total = dict[Path, str](), 0, sum(sizes)
        if total >= _SLOW_BYTES and len(groups) > 1:
            current_share().ask_for_help()
        found = parallel_map(lambda at: self._hash_group(groups[at], entries[at]), range(len(groups)))
        for group, size, own in zip(groups, sizes, found, strict=True):
            digests.update(zip(group, own, strict=True))
            done += size
            if total >= _SLOW_BYTES:
                report_progress("Hashing the data", done, total)
        return digests

    def _digests_entry(self, stamps: Sequence[_Stamp]) -> Path | None:
        """Return the entry for the digests of these files, or None if they are too small or new to keep."""
        now = time.time_ns()  # on Windows `changed` is the time of the file's creation
        ages = (min(abs(now - written), now - changed) for *_, written, changed in stamps)
        just_written = any(age < _CLOCK_TICK_NS for age in ages)
        is_small = sum(size for _, size, *_ in stamps) < _ALWAYS_HASHED_BYTES
        return None if is_small or just_written else self.locate("digests", stamps)

    def _hash_group(self, paths: Sequence[Path], entry: Path | None) -> list[str]:
        if entry is None:
            return list(map(file_digest, paths))
        self.fill(entry, lambda to: write_files(to, {"sha256": " ".join(map(file_digest, paths))}))
        return (entry / "sha256").read_text(encoding="utf-8").split()

    def _create(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot write the cache in {self.folder}: {error.strerror}. "
                "Set data.cache to another folder."
            ) from None


def _publish(folder: Path, build: Callable[[Path], object]) -> None:
    """Build an entry under this host's name, since some file systems show a lock to no other host."""
    own = folder.with_name(f".{folder.name}.{value_digest(platform.node())[:8]}")
    with atomic_folder(own) as scratch:
        build(scratch)
    try:
        replace(own, folder)
    except OSError:
        remove(own)
        if not folder.is_dir():
            raise
    sync(folder.parent)


def group_stably(
    items: Sequence[Item], size: Callable[[Item], int], digest: Callable[[Item], str], group_size: int
) -> list[list[Item]]:
    """Cut items into runs of about `group_size`, so that adding or removing one changes no other run.

    Each item's own `digest`, in hexadecimal, decides whether a run ends with it, as in content-defined
    chunking. One of `group_size` or more stands alone.
    """
    groups: list[list[Item]] = [[]]
    for item in items:
        if size(item) >= group_size:
            groups.append([])
        groups[-1].append(item)
        if int(digest(item)[:12], 16) % group_size < size(item):
            groups.append([])
    return [group for group in groups if group]


def _discard(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        scratch.with_suffix(".lock").unlink()


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return f"{path.absolute()}:{status.st_ino}", status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ChangeDetector:
    """Notices by their sizes and times that files have changed. It ignores one that is missing."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _size_and_time(path) for path in paths}

    def only(self, paths: Iterable[Path]) -> "ChangeDetector":
        """Return a detector for some of the files, which compares them with how this one found them."""
        part = copy.copy(self)
        part._stamps = {path: self._stamps[path] for path in paths}
        return part

    def size(self, path: Path) -> int:
        """Return the size that a file had, or 0 if it was missing."""
        return (self._stamps[path] or (0, 0))[0]

    def check(self) -> None:
        """Raise a `DataError` if a file has changed."""
        for path, stamp in self._stamps.items():
            if _size_and_time(path) not in (stamp, None):
                raise DataError(
                    f"{display_path(path)} changed while it was being read. If its content is as it was, or "
                    "is put back, the same command resumes."
                )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check after a block whose result is cached under the files' hashes, even if the block fails."""
        try:
            yield
        finally:
            self.check()


def _size_and_time(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return _stamp(path)[1:3]
    return None


def is_python_copy(path: Path) -> bool:
    """Return whether a file is the cache's copy of rows that were given from Python."""
    return path.parts[-2:] == (COPY_FOLDER, COPY_FILE)


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in threads and in order. Unlike an executor's `map`, it runs only a little ahead, to bound memory.

    It uses every core if `work` releases the GIL.
    """
    threads, pending = min(count_cores(), _MAX_THREADS), deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
