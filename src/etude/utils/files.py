"""Etude's own files: their names, their JSON and checksums, and how they are written.

Writes are atomic, so a kill at any instant leaves either the old state or the new one. A user's file that is
in the way is never deleted: it moves to NAME.kept.
"""

import errno
import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from etude.errors import InputError

_SCRATCH_SUFFIX = ".etude-partial"
_IN_USE = (5, 32)  # Windows' codes for a file that is open, and for a folder that holds one
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3)
_CANNOT_SYNC = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)

# The files by which Etude knows its own folders.
RECORD_FILE = "etude-run.json"  # in a run folder, and copied into each checkpoint
SPLIT_FILE = "etude-split.safetensors"  # in a run folder
SWEEP_FILE = "etude-sweep.json"  # in a sweep's folder, beside the run folders of its trials
MANIFEST = "manifest.json"  # in a checkpoint
PREDICTIONS = "predictions.jsonl"  # in a finished run, if its objective makes any
PICTURES = "pictures"  # in a run folder, if its objective draws any
PICTURE_NAME = r"(?:initial|valid)-\w+-step-(\d+)\.png"
HISTORY_FILE = "etude-history.jsonl"  # in a run folder
REPORT = "report.html"  # in a run folder, sealed
MODEL_CARD = "README.md"  # in a model's folder, sealed
MEMORY_FILE = "etude-memory.json"  # in a run folder, once a micro-batch has been found to fit
CACHE_TAG = "CACHEDIR.TAG"  # a convention that backup tools follow too


@contextmanager
def atomic_file(path: Path, writer: str = "") -> Iterator[Path]:
    """Yield a scratch file that becomes `path` once it is complete and on disk.

    It replaces a file that was there from the start. One that has appeared since is someone else's and moves
    aside, unless several processes are meant to write at once: each of those gives its own `writer` name.
    """
    scratch, was_there = _scratch_path(path, writer), path.exists()
    try:
        yield scratch
        sync(scratch)
        if path.exists() and not (was_there or writer):
            set_aside(path)
        replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, writer: str = "") -> None:
    """Write a UTF-8 file atomically. `writer` is as for `atomic_file`."""
    with atomic_file(path, writer) as scratch:
        scratch.write_bytes(text.encode())


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write texts or bytes by file name, not atomically, as into the scratch folder of `atomic_folder`."""
    for name, text in files.items():
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that replaces `folder` once it is complete and on disk.

    Of what `folder` held, only the files that the new one also has are lost.
    """
    scratch = _scratch_path(folder)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        remove_own(folder, lambda name: (scratch / name).exists())
        _retry_while_in_use(scratch.rename, folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def fill_empty_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files move into an empty `folder` that must stay, such as a mount point.

    `config.json` moves last, so that until then nothing takes the folder for a model.
    """
    scratch, listing = _scratch_path(folder / "files"), _scratch_path(folder / "names")
    _undo_fill(folder)
    scratch.mkdir()
    try:
        yield scratch
        paths = sorted(scratch.iterdir(), key=lambda path: path.name == "config.json")
        listing.write_bytes("\n".join(path.name for path in paths).encode())
        for path in (*paths, listing):
            sync(path)
        for path in paths:
            _retry_while_in_use(path.rename, folder / path.name)
        sync(folder)
        listing.unlink()
    finally:
        _undo_fill(folder)


def is_vacant(folder: Path) -> bool:
    """Return whether a folder holds nothing but what a killed `fill_empty_folder` left."""
    left = _partly_moved(folder)
    return all(path in left or path.name.endswith(_SCRATCH_SUFFIX) for path in folder.iterdir())


def _partly_moved(folder: Path) -> list[Path]:
    listing = _scratch_path(folder / "names")
    names = listing.read_text(encoding="utf-8", errors="replace").split("\n") if listing.is_file() else []
    return [path for path in folder.iterdir() if path.name in names]


def _undo_fill(folder: Path) -> None:
    for path in _partly_moved(folder):
        remove(path)
    remove_partial_files(folder)


def remove_own(path: Path, is_own: Callable[[str], bool]) -> None:
    """Delete a file or folder, but first move to NAME.kept the files whose relative names fail `is_own`."""
    inside = sorted(path.rglob("*")) if path.is_dir() and not path.is_symlink() else []
    names = [each.relative_to(path).as_posix() for each in inside if each.is_symlink() or not each.is_dir()]
    kept = _free_kept_path(path)
    for name in names:
        if not (is_own(name) or _SCRATCH_SUFFIX in name):
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            _retry_while_in_use((path / name).rename, kept / name)
    remove(path)


def set_aside(path: Path) -> None:
    """Move a user's file out of the way, to NAME.kept."""
    _retry_while_in_use(path.rename, _free_kept_path(path))


def _free_kept_path(path: Path) -> Path:
    names = chain([f"{path.name}.kept"], (f"{path.name}.kept-{number}" for number in count(2)))
    return next(place for place in map(path.with_name, names) if not os.path.lexists(place))


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so none is ever seen half deleted."""
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError):
            _retry_while_in_use(path.unlink)
        return
    doomed = path.with_name(f".{path.name}.old{_SCRATCH_SUFFIX}")
    shutil.rmtree(doomed, ignore_errors=True)
    _retry_while_in_use(path.rename, doomed)
    _retry_while_in_use(shutil.rmtree, doomed)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where the disk has no hard links or is another one."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def replace(source: Path, target: Path) -> None:
    """Move a file or folder. A file that is in its way goes at the same instant."""
    _retry_while_in_use(source.replace, target)


def _retry_while_in_use(change: Callable[..., object], *paths: Path) -> None:
    """Retry a move or a deletion, which Windows refuses while a program such as a virus scanner reads."""
    for pause in (*_RETRY_SECONDS, None):
        try:
            change(*paths)
            return
        except PermissionError as error:
            if pause is None or getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(pause)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left in `folder`."""
    for path in folder.glob(f".*{_SCRATCH_SUFFIX}"):
        _retry_while_in_use(shutil.rmtree if path.is_dir() else Path.unlink, path)


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Return the path with a leading `~` expanded, if it names a known user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path's raises for an unknown user


def display_path(path: Path) -> str:
    """Return the path as a user would type it from the working directory."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _scratch_path(path: Path, writer: str = "") -> Path:
    return path.with_name(f".{path.name}{writer}{_SCRATCH_SUFFIX}")


def sync(path: Path) -> None:
    """Flush a file or folder to the disk, where that is possible.

    Windows opens no folder and syncs only what is open for writing, and some disks sync nothing.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: Any) -> str:
    """Return the SHA-256 of a value's JSON, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_json(path: Path, value: Any, writer: str = "") -> None:
    """Write a JSON file atomically. `writer` is as for `atomic_file`."""
    write_text(path, to_json(value), writer)


def to_json(value: Any) -> str:
    """Return a value as the indented JSON that Etude stores."""
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def to_json_safe(value: Any) -> Any:
    """Return the value with None for each NaN and infinity, which JSON lacks."""
    return map_leaves(
        lambda leaf: None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf, value
    )


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to every value within nested mappings and lists. Tuples become lists."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(function, item) for item in value]
    return function(value)


def read_json(path: Path, error: type[InputError] = InputError) -> dict[str, Any]:
    """Return the JSON object in a file, or raise `error` with the reason why it cannot be read."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device may never end
            raise error(f"{path} is not a file.")
        value = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON: {cause}.") from None
    if not isinstance(value, dict):
        raise error(f"{path} should hold a JSON object.")
    return value


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects of a log, which may be missing, or have lines that a kill cut short."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):
                    row = json.loads(line)
                    if isinstance(row, dict):
                        yield row


def is_run_folder(folder: Path) -> bool:
    """Return whether a folder is a run's. A checkpoint has a run's record too, but is not one."""
    return (folder / RECORD_FILE).is_file() and not (folder / MANIFEST).exists()


def is_output_folder(folder: Path) -> bool:
    """Return whether a folder is a run, a checkpoint, a sweep or a cache, and so is never a user's data."""
    return any((folder / name).is_file() for name in (RECORD_FILE, SWEEP_FILE, CACHE_TAG))


def seal(text: str) -> str:
    """Append a checksum comment to HTML or Markdown, to tell Etude's file from a user's of that name."""
    return f"{text}\n<!-- etude {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def unseal(text: str) -> str:
    """Return the text without the comment that `seal` added."""
    return text.rpartition("\n<!-- etude ")[0]


def is_sealed(path: Path) -> bool:
    """Return whether Etude wrote the file, and nobody has edited it since."""
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    return text == seal(unseal(text))
