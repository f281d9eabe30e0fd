"""Writing a checkpoint to disk, in a background thread."""

import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from etude.distributed.context import DistributedContext
from etude.hf.tensor_files import LazyTensor, write_tensors
from etude.model.lazy_weights import as_saved
from etude.runs.checkpoint import Checkpoint, part_of, sync_and_checksum, write_manifest
from etude.runs.frozen_weights import NEW_PART, FrozenWeights
from etude.runs.host_copy import HostCopies
from etude.runs.run_folder import RunFolder
from etude.utils.dtensor import is_dtensor
from etude.utils.files import atomic_folder

_SALVAGE_SECONDS = 1


class CheckpointContents(NamedTuple):
    """What goes into a checkpoint: JSON values, tensors on any device, and small text files."""

    values: Mapping[str, Any]
    tensors: Mapping[str, Mapping[str, Tensor]]  # by the stem of their file, such as `weights`
    frozen: Mapping[str, Tensor]  # the rest of the weights
    files: Mapping[str, str]
    live: bool  # whether any that is being trained is in host memory, and so is written without a copy


class AsyncCheckpointWriter:
    """Writes one checkpoint at a time. All ranks write sharded weights, and rank 0 alone whole ones.

    A GPU's tensors are copied to the host during the next passes. CPU tensors are written without a copy,
    which would nearly double the memory. The next optimizer update waits until either have been read, but not
    for checksums or fsync. Frozen weights are written only if no file has them yet. Any pass could change
    those, so then all of training waits until they have been read.
    """

    def __init__(self, folder: RunFolder, context: DistributedContext, keep: int) -> None:
        self._folder, self._context, self._keep = folder, context, keep
        self._sharded = context.shards_weights
        self._writers = context.for_another_thread() if self._sharded else DistributedContext(context.device)
        self.writes = context.is_rank_zero or self._sharded  # whether this rank is to call `start`
        self._frozen = FrozenWeights(folder.checkpoints, context if self._sharded else self._writers)
        self._thread: threading.Thread | None = None
        self._read = threading.Event()
        self._read.set()
        self._error: Exception | None = None

    def continue_from(self, checkpoint: Checkpoint, frozen: Mapping[str, Tensor]) -> None:
        """Share the frozen parts of a checkpoint that was loaded just now, into these tensors and others."""
        if self.writes:
            self._frozen.adopt(checkpoint, frozen)

    def start(self, step: int, contents: CheckpointContents, protected: Collection[int | None]) -> None:
        """Begin to write; call `finish` first. Once it is written, prune old unprotected checkpoints."""
        frozen, copies = contents.frozen, HostCopies()
        new, changed = self._frozen.find_unsaved(frozen)
        tensors = {
            part: {name: copies.reserve(tensor) for name, tensor in named.items()}
            for part, named in contents.tensors.items()
        }
        tensors["weights"] |= {name: as_saved(frozen[name]).to("cpu", copy=True) for name in changed}
        if new and self._sharded:
            tensors[NEW_PART] = {name: copies.reserve(frozen[name]) for name in new}
        elif new:  # whole tensors come to the host one at a time, as they are written
            tensors[NEW_PART] = {name: as_saved(frozen[name]) for name in new}
        copies.follow_queued_work()
        self._read.clear()
        # In a list that the thread empties, to free the tensors early.
        handed = [contents._replace(tensors=tensors, live=contents.live or bool(new))]
        self._thread = self._folder.start_writer(
            partial(self._write_checkpoint, handed, copies, step, protected)
        )
        if new:
            self.wait_until_read()

    def wait_until_read(self) -> None:
        """Block until the run's own tensors have been read, and may change again."""
        with self._waiting():
            self._read.wait()

    def finish(self) -> None:
        """Block until this rank's files are written, and raise any error that the thread met."""
        with self._waiting():
            if self._thread:
                self._thread.join()

    def wait_after_failure(self) -> None:
        """Let a failed run's checkpoint finish. A sharded one gets little time: its ranks may be gone."""
        if self._thread:
            self._thread.join(_SALVAGE_SECONDS if self._sharded else None)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        with self._context.unwatched():
            yield
        if self._error:
            raise self._error

    def _write_checkpoint(
        self,
        handed: list[CheckpointContents],
        copies: HostCopies,
        step: int,
        protected: Collection[int | None],
    ) -> None:
        writers, checkpoints, frozen = self._writers, self._folder.checkpoints, self._frozen
        try:
            copies.fill()
            if not handed[0].live:
                self._read.set()
            with ExitStack() as stack:
                path = checkpoints.at(step).path
                scratch = stack.enter_context(atomic_folder(path)) if writers.is_rank_zero else ""
                folder = Path(writers.broadcast(str(scratch)))
                values, tensors, _, files, _ = handed.pop()
                newly_frozen = list(tensors.get(NEW_PART, ()))
                paths = [path for part in tensors for path in self._write_part(folder / part, tensors[part])]
                del tensors  # free the host copy of a GPU's tensors
                self._read.set()
                gathered = writers.all_gather(sync_and_checksum(folder, paths))
                checksums = {name: checksum for own in gathered for name, checksum in own.items()}
                if newly_frozen:
                    new = {name: checksums.pop(name) for name in list(checksums) if part_of(name) == NEW_PART}
                    frozen.add_part(folder, newly_frozen, new)
                if writers.is_rank_zero:
                    checkpoints.link_frozen(frozen.checksums, folder)
                    texts = {**files, **frozen.listing, **self._folder.own_files()}
                    write_manifest(folder, values, texts, checksums | frozen.checksums)
            if writers.is_rank_zero:
                checkpoints.prune(self._keep, also=protected)
        except Exception as error:
            self._error = error
        finally:
            self._read.set()

    def _write_part(self, stem: Path, tensors: Mapping[str, Tensor]) -> list[Path]:
        if any(map(is_dtensor, tensors.values())):
            from etude.runs.sharded_checkpoint import write_shards

            return write_shards(stem, tensors, self._writers.group)
        if not self._writers.is_rank_zero:
            return []
        path = stem.with_suffix(".safetensors")
        write_tensors(path, {name: LazyTensor.of(tensor) for name, tensor in tensors.items()})
        return [path]
