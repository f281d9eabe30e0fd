"""Writing files so that a kill at any instant leaves either the old state or the new one."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from etude.errors import InputError

_SCRATCH_SUFFIX = ".etude-partial"


@contextmanager
def publishing_file(path: Path, writer: str = "") -> Iterator[Path]:
    """Yield a scratch file that becomes `path` once it is complete and on disk. It replaces a file that was
    there from the start; one that has appeared since is someone else's, and moves aside."""
    scratch, was_there = _scratch_for(path, writer), path.exists()
    try:
        yield scratch
        sync(scratch)
        if path.exists() and not (was_there or writer):
            path.rename(_aside(path))
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, writer: str = "") -> None:
    """Several who may write at once each name themselves as a `writer`."""
    with publishing_file(path, writer) as scratch:
        scratch.write_bytes(text.encode())


def write_json(path: Path, value: Any, writer: str = "") -> None:
    write_text(path, to_json(value), writer)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    """Fill a folder that `publishing` has yet to publish."""
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())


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


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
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
        scratch.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """As `publishing`, for an empty folder that must stay, such as a mount point. Its `config.json` comes
    last, so that until then nothing takes it for a model."""
    scratch, listing = _scratch_for(folder / "files"), _scratch_for(folder / "names")
    _undo_filling(folder)
    scratch.mkdir()
    try:
        yield scratch
        paths = sorted(scratch.iterdir(), key=lambda path: path.name == "config.json")
        listing.write_text("\n".join(path.name for path in paths), encoding="utf-8")
        for path in (*paths, listing):
            sync(path)
        for path in paths:
            path.rename(folder / path.name)
        sync(folder)
        listing.unlink()
    finally:
        _undo_filling(folder)


def is_vacant(folder: Path) -> bool:
    """Whether it holds nothing but what a killed `filling` left."""
    left = _half_filled(folder)
    return all(path in left or path.name.endswith(_SCRATCH_SUFFIX) for path in folder.iterdir())


def _half_filled(folder: Path) -> list[Path]:
    listing = _scratch_for(folder / "names")
    names = listing.read_text(encoding="utf-8", errors="replace").split("\n") if listing.is_file() else []
    return [path for path in folder.iterdir() if path.name in names]


def _undo_filling(folder: Path) -> None:
    for path in _half_filled(folder):
        remove(path)
    sweep(folder)


def remove_own(path: Path, is_own: Callable[[str], bool]) -> None:
    """Files in a folder that are not ours, by their names from there, first move to NAME.kept beside it."""
    inside = sorted(path.rglob("*")) if path.is_dir() and not path.is_symlink() else []
    names = [each.relative_to(path).as_posix() for each in inside if each.is_symlink() or not each.is_dir()]
    kept = _aside(path)
    for name in names:
        if not (is_own(name) or _SCRATCH_SUFFIX in name):
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).rename(kept / name)
    remove(path)


def _aside(path: Path) -> Path:
    names = (f"{path.name}.kept{f'-{number}' * (number > 1)}" for number in count(1))
    return next(place for name in names if not os.path.lexists(place := path.with_name(name)))


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so none is ever seen half deleted."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    doomed = path.with_name(f".{path.name}.old{_SCRATCH_SUFFIX}")
    shutil.rmtree(doomed, ignore_errors=True)
    path.rename(doomed)
    shutil.rmtree(doomed)


def sweep(folder: Path) -> None:
    """Delete what killed writers left in `folder`."""
    for path in folder.glob(f".*{_SCRATCH_SUFFIX}"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def shown(path: Path) -> str:
    """The path as a user would type it from the working directory."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _scratch_for(path: Path, writer: str = "") -> Path:
    return path.with_name(f".{path.name}{writer}{_SCRATCH_SUFFIX}")


def sync(path: Path) -> None:
    # Some systems cannot open a folder, or sync what is open for reading. A full disk still raises.
    with suppress(PermissionError):
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
