"""Checkpoints: safetensors and JSON under a manifest of checksums, published whole or not at all."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from etude.errors import ModelError
from etude.files import file_digest, publishing, read_json, remove, shown, to_json, write_files
from etude.hub.tensor_files import read_tensors, write_tensors
from etude.markers import MANIFEST
from etude.observer import Observer

FORMAT = 1
_VALUES = "state.json"


class DamagedCheckpoint(ModelError):
    """A file is missing, or is not as it was written."""


class Contents(NamedTuple):
    values: Mapping[str, Any]
    tensors: Mapping[str, Mapping[str, Tensor]]  # a file for each part
    files: Mapping[str, str]


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def values(self) -> dict[str, Any]:
        return read_json(self.path / _VALUES, DamagedCheckpoint)

    def tensors(self, part: str) -> dict[str, Tensor]:
        return read_tensors(self.path / f"{part}.safetensors")

    def contents(self) -> Contents:
        paths = [self.path / name for name in read_json(self.path / MANIFEST)["sha256"] if name != _VALUES]
        tensors = {path.stem: read_tensors(path) for path in paths if path.suffix == ".safetensors"}
        files = {
            path.name: path.read_text(encoding="utf-8") for path in paths if path.suffix != ".safetensors"
        }
        return Contents(self.values(), tensors, files)

    def verified(self) -> "Checkpoint":
        manifest = read_json(self.path / MANIFEST, DamagedCheckpoint)
        version, checksums = manifest.get("format"), manifest.get("sha256")
        if isinstance(version, int) and version > FORMAT:
            raise ModelError(f"{shown(self.path)} was written by a later Etude. Upgrade to open it.")
        if version != FORMAT or not isinstance(checksums, dict) or _VALUES not in checksums:
            raise DamagedCheckpoint(f"{shown(self.path / MANIFEST)} is damaged.")
        for name, checksum in checksums.items():
            path = self.path / name
            if Path(name).name != name or not path.is_file() or file_digest(path) != checksum:
                raise DamagedCheckpoint(f"{shown(path)} is missing or damaged.")
        return self


@dataclass(frozen=True)
class Checkpoints:
    """The `checkpoints` folder of a run."""

    folder: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step}")

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, contents: Contents) -> None:
        with publishing(self.at(step).path) as folder:
            write_files(folder, {_VALUES: to_json(contents.values), **contents.files})
            for part, tensors in contents.tensors.items():
                write_tensors(folder / f"{part}.safetensors", tensors)
            checksums = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
            write_files(folder, {MANIFEST: to_json({"format": FORMAT, "sha256": checksums})})

    def latest(self, observer: Observer) -> Checkpoint | None:
        """The last intact one, or None if there never was any."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.at(step).verified()
            except DamagedCheckpoint as damage:
                if step == steps[0]:
                    raise ModelError(
                        f"{damage} No earlier checkpoint is left; --overwrite starts again."
                    ) from None
                observer.warn(f"{damage} Going back to an earlier checkpoint.")
        return None

    def prune(self, keep: int, also: Collection[int | None]) -> None:
        """Keep the last `keep`, or all for 0, and the steps in `also`."""
        for step in self.steps()[:-keep]:
            if step not in also:
                remove(self.at(step).path)
