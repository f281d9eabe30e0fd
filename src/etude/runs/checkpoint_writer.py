"""Writing a checkpoint in the background."""

import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from etude.distributed.context import DistributedContext
from etude.hf.tensor_files import LazyTensor, write_tensors
from etude.runs.checkpoint import sync_and_checksum, write_manifest
from etude.runs.run_folder import RunFolder
from etude.utils.dtensor import is_dtensor
from etude.utils.files import atomic_folder

_SALVAGE_SECONDS = 1


class CheckpointContents(NamedTuple):
    """Its tensors are in host memory."""

    values: Mapping[str, Any]
    tensors: Mapping[str, Mapping[str, Tensor]]  # by part
    files: Mapping[str, str]
    live: bool  # they are the run's own tensors, not copies


class AsyncCheckpointWriter:
    """One save at a time. Split weights are written by all processes, and whole ones by the leader.

    Weights that are in host memory anyway are not copied, which would nearly double it. They are read
    during the next step's passes, and only its update waits; checksums and the disk hold up nothing.
    """

    def __init__(self, folder: RunFolder, world: DistributedContext, keep: int) -> None:
        self._folder, self._heartbeat, self._keep = folder, world.heartbeat, keep
        self._split = world.shards_weights
        self._writers = world.for_another_thread() if self._split else DistributedContext(world.device)
        self.writes = world.is_rank_zero or self._split
        self._thread: threading.Thread | None = None
        self._read = threading.Event()
        self._read.set()
        self._error: Exception | None = None

    def start(self, step: int, contents: CheckpointContents, kept: Collection[int | None]) -> None:
        """After `finish`. Older checkpoints go once this one is whole, but for the steps in `kept`."""
        if contents.live:
            self._read.clear()
        self._thread = threading.Thread(
            target=self._run, args=([contents], step, kept), name="save", daemon=True
        )
        self._thread.start()

    def wait_until_read(self) -> None:
        with self._waiting():
            self._read.wait()

    def finish(self) -> None:
        with self._waiting():
            if self._thread:
                self._thread.join()

    def salvage(self) -> None:
        """The run has failed, but not its checkpoint. A split one needs processes that may be gone."""
        if self._thread:
            self._thread.join(_SALVAGE_SECONDS if self._split else None)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        with self._heartbeat.watching(False):
            yield
        if self._error:
            raise self._error

    def _run(self, handed: list[CheckpointContents], step: int, kept: Collection[int | None]) -> None:
        writers, checkpoints = self._writers, self._folder.checkpoints
        try:
            with ExitStack() as stack:
                scratch = (
                    stack.enter_context(atomic_folder(checkpoints.at(step).path))
                    if writers.is_rank_zero
                    else ""
                )
                folder = Path(writers.broadcast(str(scratch)))
                values, tensors, files, _ = handed.pop()
                paths = [path for part in tensors for path in self._write(folder / part, tensors[part])]
                del tensors  # a copy of a device's is large
                self._read.set()
                checksums = writers.all_gather(sync_and_checksum(folder, paths))
                if writers.is_rank_zero:
                    merged = {name: checksum for own in checksums for name, checksum in own.items()}
                    write_manifest(folder, values, {**files, **self._folder.own_files()}, merged)
            if writers.is_rank_zero:
                checkpoints.prune(self._keep, also=kept)
        except Exception as error:
            self._error = error
        finally:
            self._read.set()

    def _write(self, stem: Path, tensors: Mapping[str, Tensor]) -> list[Path]:
        if any(map(is_dtensor, tensors.values())):
            from etude.runs.sharded_checkpoint import write_shards

            return write_shards(stem, tensors, self._writers.group)
        if not self._writers.is_rank_zero:
            return []
        path = stem.with_suffix(".safetensors")
        write_tensors(path, {name: LazyTensor.of(tensor) for name, tensor in tensors.items()})
        return [path]
