"""Storing frozen weights once a run: which tensors a save may leave out, since a file has them already.

Needing no gradient does not keep a tensor from changing. A hook may write to it, and through `.data` even its
version counter stays the same. So each save compares the values themselves, on their device, with those at
the save before. A tensor that differs is saved with the trained weights, until it has held still again.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.distributed.context import DistributedContext
from etude.model.lazy_weights import get_unrounded
from etude.runs.checkpoint import FROZEN_FILE, Checkpoint, Checkpoints, part_of
from etude.utils.files import replace, sync, to_json, value_digest
from etude.utils.fingerprints import fingerprints

NEW_PART = "frozen"  # what a frozen part is called until its digest is known
_DIGEST_LENGTH = 16


class _Part(NamedTuple):
    tensors: list[str]  # those that still have the values in its files
    checksums: dict[str, str]  # by file
    stamp: list[tuple[int, int]] | None  # each file's size and time, which only rank 0 knows


class FrozenWeights:
    """Keeps track of a run's frozen parts. Every rank of `context` must call each method."""

    def __init__(self, checkpoints: Checkpoints, context: DistributedContext) -> None:
        self._checkpoints, self._context = checkpoints, context
        self._parts: dict[str, _Part] = {}
        self._fingerprints: dict[str, Any] = {}

    def adopt(self, checkpoint: Checkpoint, live: Mapping[str, Tensor]) -> None:
        """Go on with the frozen parts of the checkpoint that the `live` tensors were loaded from just now."""
        self._fingerprints = fingerprints(live)
        if self._context.is_rank_zero:
            self._checkpoints.add_frozen(checkpoint)
        files = checkpoint.frozen_files()
        for part, names in checkpoint.frozen_parts().items():
            saved = checkpoint.tensors(part)
            exact = [name for name in names if name in live and _saved_dtype(live[name]) == saved[name].dtype]
            checksums = {name: checksum for name, checksum in files.items() if part_of(name) == part}
            self._parts[part] = _Part(exact, checksums, self._stamp(checksums))

    def find_unsaved(self, live: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
        """Return the names of the tensors for a new frozen part, and of those that have just changed."""
        before, now = self._fingerprints, fingerprints(live)
        differs = self._context.any_rank([before.get(name, now[name]) != now[name] for name in live])
        changed = [name for name, flag in zip(live, differs, strict=True) if flag]
        still = live.keys() - changed
        parts, self._parts, self._fingerprints = self._parts, {}, now
        touched = self._context.any_rank([self._stamp(own.checksums) != own.stamp for own in parts.values()])
        for (part, own), is_touched in zip(parts.items(), touched, strict=True):
            if not is_touched and (names := [name for name in own.tensors if name in still]):
                self._parts[part] = own._replace(tensors=names)
                still -= set(names)
        return [name for name in live if name in still], changed

    def add_part(self, folder: Path, tensors: Iterable[str], checksums: Mapping[str, str]) -> None:
        """Name the `NEW_PART` in a checkpoint's scratch folder by its digest, and move it into the run's."""
        part = f"{NEW_PART}-{value_digest(sorted(checksums.values()))[:_DIGEST_LENGTH]}"
        names = {name: part + name.removeprefix(NEW_PART) for name in checksums}
        if self._context.is_rank_zero:
            for name, final in names.items():
                target = self._checkpoints.folder / final
                target.parent.mkdir(exist_ok=True)
                replace(folder / name, target)
                sync(target.parent)
            sync(self._checkpoints.folder)
            with suppress(FileNotFoundError):
                (folder / NEW_PART).rmdir()
        renamed = {final: checksums[name] for name, final in names.items()}
        self._parts[part] = _Part(list(tensors), renamed, self._stamp(renamed))

    @property
    def checksums(self) -> dict[str, str]:
        """The checksums of the frozen files that the checkpoint being written refers to."""
        return {name: checksum for own in self._parts.values() for name, checksum in own.checksums.items()}

    @property
    def listing(self) -> dict[str, str]:
        """The text of the file that says which tensors those hold for it, unless there are none."""
        parts = {part: own.tensors for part, own in self._parts.items()}
        return {FROZEN_FILE: to_json(parts)} if parts else {}

    def _stamp(self, names: Iterable[str]) -> list[tuple[int, int]] | None:
        """Return what changes if somebody deletes these files or writes to them."""
        with suppress(FileNotFoundError):
            if self._context.is_rank_zero:
                found = [(self._checkpoints.folder / name).stat() for name in names]
                return [(each.st_size, each.st_mtime_ns) for each in found]
        return None


def _saved_dtype(weight: Tensor) -> torch.dtype:
    unrounded = get_unrounded(weight)
    return weight.dtype if unrounded is None else unrounded.dtype
