"""Writing files so that a kill at any instant leaves either the old state or the new one.

Checksums of files and of settings.

The JSON that Etude stores.

The files by which Etude knows its own folders.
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
from itertools import count
from pathlib import Path
from typing import Any

from etude.errors import InputError

_SCRATCH_SUFFIX = ".etude-partial"
_IN_USE = (5, 32)  # Windows' codes for a file that is open, and for a folder that holds one
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1, 3)  # seconds
_CANNOT_SYNC = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


@contextmanager
def atomic_file(path: Path, writer: str = "") -> Iterator[Path]:
    """Yield a scratch file that becomes `path` once it is complete and on disk. It replaces a file that was
    there from the start; one that has appeared since is someone else's, and moves aside."""
    scratch, was_there = _scratch_for(path, writer), path.exists()
    try:
        yield scratch
        sync(scratch)
        if path.exists() and not (was_there or writer):
            set_aside(path)
        replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, writer: str = "") -> None:
    """Several who may write at once each name themselves as a `writer`."""
    with atomic_file(path, writer) as scratch:
        scratch.write_bytes(text.encode())


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    """Fill a folder that `atomic_folder` has yet to publish."""
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that replaces `folder` once it is complete and on disk.

    Of what `folder` held, only the files that the new one also has are lost.
    """
    scratch = _scratch_for(folder)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        remove_own(folder, lambda name: (scratch / name).exists())
        _patiently(scratch.rename, folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def fill_empty_folder(folder: Path) -> Iterator[Path]:
    """As `atomic_folder`, for an empty folder that must stay, such as a mount point. Its `config.json` comes
    last, so that until then nothing takes it for a model."""
    scratch, listing = _scratch_for(folder / "files"), _scratch_for(folder / "names")
    _undo_filling(folder)
    scratch.mkdir()
    try:
        yield scratch
        paths = sorted(scratch.iterdir(), key=lambda path: path.name == "config.json")
        listing.write_bytes("\n".join(path.name for path in paths).encode())
        for path in (*paths, listing):
            sync(path)
        for path in paths:
            _patiently(path.rename, folder / path.name)
        sync(folder)
        listing.unlink()
    finally:
        _undo_filling(folder)


def is_vacant(folder: Path) -> bool:
    """Whether it holds nothing but what a killed `fill_empty_folder` left."""
    left = _half_filled(folder)
    return all(path in left or path.name.endswith(_SCRATCH_SUFFIX) for path in folder.iterdir())


def _half_filled(folder: Path) -> list[Path]:
    listing = _scratch_for(folder / "names")
    names = listing.read_text(encoding="utf-8", errors="replace").split("\n") if listing.is_file() else []
    return [path for path in folder.iterdir() if path.name in names]


def _undo_filling(folder: Path) -> None:
    for path in _half_filled(folder):
        remove(path)
    remove_partial_files(folder)


def remove_own(path: Path, is_own: Callable[[str], bool]) -> None:
    """Files in a folder that are not ours, by their names from there, first move to NAME.kept beside it."""
    inside = sorted(path.rglob("*")) if path.is_dir() and not path.is_symlink() else []
    names = [each.relative_to(path).as_posix() for each in inside if each.is_symlink() or not each.is_dir()]
    kept = _aside(path)
    for name in names:
        if not (is_own(name) or _SCRATCH_SUFFIX in name):
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            _patiently((path / name).rename, kept / name)
    remove(path)


def set_aside(path: Path) -> None:
    """Move a user's file out of the way, to NAME.kept."""
    _patiently(path.rename, _aside(path))


def _aside(path: Path) -> Path:
    names = (f"{path.name}.kept{f'-{number}' * (number > 1)}" for number in count(1))
    return next(place for name in names if not os.path.lexists(place := path.with_name(name)))


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so none is ever seen half deleted."""
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError):
            _patiently(path.unlink)
        return
    doomed = path.with_name(f".{path.name}.old{_SCRATCH_SUFFIX}")
    shutil.rmtree(doomed, ignore_errors=True)
    _patiently(path.rename, doomed)
    _patiently(shutil.rmtree, doomed)


def replace(source: Path, target: Path) -> None:
    """Move a file or folder. A file that is in its way goes at the same instant."""
    _patiently(source.replace, target)


def _patiently(change: Callable[..., object], *paths: Path) -> None:
    """Windows neither moves nor deletes what another program is reading, as a virus scanner reads all."""
    for pause in (*_PAUSES, None):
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
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def expand_user(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path's raises for an unknown user


def display_path(path: Path) -> str:
    """The path as a user would type it from the working directory."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _scratch_for(path: Path, writer: str = "") -> Path:
    return path.with_name(f".{path.name}{writer}{_SCRATCH_SUFFIX}")


def sync(path: Path) -> None:
    """Windows opens no folder and syncs only what is open for writing, and some disks sync nothing."""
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
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_json(path: Path, value: Any, writer: str = "") -> None:
    write_text(path, to_json(value), writer)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def to_json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: to_json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path, error: type[InputError] = InputError) -> dict[str, Any]:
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
    """The objects of a log, which may be missing, or have lines that a kill cut short."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(line), dict):
                        yield row


RECORD_FILE = "etude-run.json"  # in a run folder, and copied into each checkpoint
SPLIT_FILE = "etude-split.safetensors"  # in a run folder
MANIFEST = "manifest.json"  # in a checkpoint
PREDICTIONS = "predictions.jsonl"  # in a finished run, if its objective makes any
PICTURES = "pictures"  # in a run folder, if its objective draws any
PICTURE_NAME = r"(?:initial|valid)-\w+-step-(\d+)\.png"
HISTORY_FILE = "etude-history.jsonl"  # in a run folder
REPORT = "report.html"  # in a run folder, sealed
MODEL_CARD = "README.md"  # in a model's folder, sealed
MEMORY_FILE = "etude-memory.json"  # in a run folder, once a micro-batch has been found to fit
CACHE_TAG = "CACHEDIR.TAG"  # a convention that backup tools follow too


def is_run_folder(folder: Path) -> bool:
    return (folder / RECORD_FILE).is_file() and not (folder / MANIFEST).exists()


def is_output_folder(folder: Path) -> bool:
    """A run, a checkpoint or a cache: never part of a user's data."""
    return (folder / RECORD_FILE).is_file() or (folder / CACHE_TAG).is_file()


def seal(text: str) -> str:
    """HTML or Markdown with a checksum in a last comment, for a file whose name a user's might have too."""
    return f"{text}\n<!-- etude {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def unseal(text: str) -> str:
    return text.rpartition("\n<!-- etude ")[0]


def is_sealed(path: Path) -> bool:
    """Whether Etude wrote it, and nobody has edited it since."""
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    return text == seal(unseal(text))
