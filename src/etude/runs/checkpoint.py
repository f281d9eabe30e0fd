"""The checkpoint format: safetensors and JSON under a manifest of checksums.

This module reads, verifies and prunes checkpoints. `checkpoint_writer` writes them, whole or not at all.
"""

import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.config.settings import StoredInt, validate_stored
from etude.errors import ModelError
from etude.hf.tensor_files import LazyTensor, open_tensors
from etude.runs.record import remove_run_files
from etude.utils.dtensor import local_shard, local_slices
from etude.utils.files import (
    MANIFEST,
    RECORD_FILE,
    atomic_folder,
    display_path,
    file_digest,
    read_json,
    sync,
    to_json,
    write_files,
)
from etude.utils.logging import logger

FORMAT = 1
_VALUES = "state.json"
_OWN_NAME = re.compile(r"(\w{1,200}/)?\w[\w.-]{0,200}")
# Whatever is there under these names gets read, so it must be under a checksum.
_READ_PATTERNS = (
    "*/*.safetensors",
    *(f"{part}.safetensors" for part in ("weights", "optimizer", "carried")),
    *("model.json", "config.yaml", RECORD_FILE),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


class DamagedCheckpoint(ModelError):
    """A file is missing, or is not as it was written."""


@dataclass(frozen=True)
class _Position:
    """The part of a run's progress that is used to seek and to index."""

    step: StoredInt
    phase: StoredInt
    cursor: StoredInt
    phase_start: StoredInt = 0
    branched_at: StoredInt = 0
    best_step: StoredInt | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder. Its tensors are in the parts `weights`, `optimizer` and `carried`."""

    path: Path

    def values(self) -> dict[str, Any]:
        """Read `state.json`, which holds all that is no tensor."""
        return read_json(self.path / _VALUES, DamagedCheckpoint)

    def value(self, name: str, kind: Any) -> Any:
        """Read one entry of `state.json`, validated as a `kind`."""
        where = f"{display_path(self.path / _VALUES)}: {name}"
        return validate_stored(kind, self.values().get(name), where, DamagedCheckpoint)

    def tensors(self, part: str) -> dict[str, LazyTensor]:
        """Return a part's whole tensors, to be read lazily. A part is one file, or a folder of shards."""
        shards = self._shards(part)
        return shards.tensors() if shards else open_tensors(self.path / f"{part}.safetensors")

    def check_fit(self, part: str, live: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
        """Return a part's tensors, or raise if their names and shapes are not those of `live`."""
        saved = self.tensors(part)
        for name in sorted(live.keys() | saved.keys()):
            if name not in saved or name not in live or saved[name].shape != live[name].shape:
                raise ModelError(f"{self.path} does not fit this run: its {part} differ at {name}.")
        return saved

    @torch.no_grad()
    def load_into(self, part: str, live: Mapping[str, Tensor]) -> None:
        """Copy a part into the `live` tensors, each rank into its own shards."""
        saved = self.check_fit(part, live)
        if shards := self._shards(part):
            shards.load_into(live)
            return
        for name, tensor in live.items():
            local_shard(tensor).copy_(saved[name].read()[local_slices(tensor)])

    def read_rows(self, part: str, row: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Read a part that holds any number of rows, each shaped as in `row`."""
        saved = self.tensors(part)
        for name, tensor in row.items():
            if name not in saved or not saved[name].shape or saved[name].shape[1:] != tensor.shape:
                raise ModelError(f"{self.path} does not fit this run: its {part} differ at {name}.")
        return {name: saved[name].read() for name in row}

    def copy_to(self, target: "Checkpoint", values: Mapping[str, Any], files: Mapping[str, str]) -> None:
        """Write a copy that has other values, and some files replaced."""
        replaced = (_VALUES, *files)
        same = {name: checksum for name, checksum in self._checksums().items() if name not in replaced}
        with atomic_folder(target.path) as folder:
            for name in same:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.path / name, folder / name)
            write_manifest(folder, values, files, same)

    def verify(self, step: int | None = None) -> "Checkpoint":
        """Check every file against the manifest, and the progress against `step`. Return the checkpoint."""
        checksums = self._checksums()
        for name, checksum in checksums.items():
            path = self.path / name
            if not path.is_file() or file_digest(path) != checksum:
                raise DamagedCheckpoint(f"{display_path(path)} is missing or damaged.")
        for path in (path for pattern in _READ_PATTERNS for path in self.path.glob(pattern)):
            if path.relative_to(self.path).as_posix() not in checksums:
                raise DamagedCheckpoint(f"{display_path(path)} is no part of its checkpoint.")
        position = self.value("progress", _Position)
        shown = display_path(self.path / _VALUES)
        if step not in (None, position.step):
            raise DamagedCheckpoint(f"{shown} is from step {position.step}, not {step}.")
        if max(position.phase_start, position.branched_at, position.best_step or 0) > position.step:
            raise DamagedCheckpoint(f"{shown} names a step later than its own.")
        return self

    def _checksums(self) -> dict[str, str]:
        path = self.path / MANIFEST
        manifest = read_json(path, DamagedCheckpoint)
        version, checksums = manifest.get("format"), manifest.get("sha256")
        if isinstance(version, int) and version > FORMAT:
            raise ModelError(f"{display_path(self.path)} was written by a later Etude. Upgrade to open it.")
        if version != FORMAT or not isinstance(checksums, dict) or _VALUES not in checksums:
            raise DamagedCheckpoint(f"{display_path(path)} is damaged.")
        if not all(map(_OWN_NAME.fullmatch, checksums)):
            raise DamagedCheckpoint(f"{display_path(path)} names a file outside its checkpoint.")
        return checksums

    def _shards(self, part: str) -> Any:
        if not (self.path / part).is_dir():
            return None
        from etude.runs.sharded_checkpoint import Shards

        return Shards(self.path / part)


@dataclass(frozen=True)
class Checkpoints:
    """The `checkpoints` folder of a run."""

    folder: Path

    def at(self, step: int) -> Checkpoint:
        """Return the checkpoint of a step, which need not exist."""
        return Checkpoint(self.folder / f"step-{step}")

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order."""
        names = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> Checkpoint | None:
        """Return the last intact checkpoint, or None if there never was any."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.at(step).verify(step)
            except DamagedCheckpoint as damage:
                if step == steps[0]:
                    raise ModelError(
                        f"{damage} No earlier checkpoint is left; --overwrite starts again."
                    ) from None
                logger.warning(f"{damage} Going back to an earlier checkpoint.")
        return None

    def find_intact_step(self, steps: range) -> int | None:
        """Return the last of these steps that has an intact checkpoint."""
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpoint):
                if step in steps and self.at(step).verify():
                    return step
        return None

    def prune(self, keep: int, also: Collection[int | None]) -> None:
        """Keep the last `keep`, or all for 0, and the steps in `also`."""
        for step in self.steps()[:-keep]:
            if step not in also:
                with suppress(PermissionError):  # on Windows, while it is read; the next save tries again
                    remove_run_files(self.at(step).path)


def sync_and_checksum(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Get files that this rank wrote into a checkpoint onto the disk, and return their checksums."""
    checksums = {}
    for path in paths:
        checksums[path.relative_to(folder).as_posix()] = file_digest(path)
        sync(path)
    return checksums


def write_manifest(
    folder: Path, values: Mapping[str, Any], files: Mapping[str, str], tensor_checksums: Mapping[str, str]
) -> None:
    """Complete a checkpoint whose tensors are there: write its small files, and last the manifest."""
    files = {_VALUES: to_json(values), **files}
    write_files(folder, files)
    checksums = {name: file_digest(folder / name) for name in files} | dict(tensor_checksums)
    write_files(folder, {MANIFEST: to_json({"format": FORMAT, "sha256": dict(sorted(checksums.items()))})})
