"""Writing files so that a kill at any instant leaves either the old state or the new one."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from etude.errors import InputError

_SCRATCH_SUFFIX = ".etude-partial"


@contextmanager
def publishing_file(path: Path) -> Iterator[Path]:
    """Yield a scratch file that replaces `path` once it is complete and on disk."""
    scratch = _scratch_for(path)
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with publishing_file(path) as scratch:
        scratch.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value))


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
        value = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    except ValueError as cause:
        raise error(f"{path} is not valid JSON: {cause}.") from None
    if not isinstance(value, dict):
        raise error(f"{path} should hold a JSON object.")
    return value


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that replaces `folder` once it is complete and on disk."""
    scratch = _scratch_for(folder)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        remove(folder)
        scratch.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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


def _scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}{_SCRATCH_SUFFIX}")


def sync(path: Path) -> None:
    # Some systems cannot open a folder, or sync what is open for reading. A full disk still raises.
    with suppress(PermissionError):
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
