"""Sharded tensors in a checkpoint, each rank saving its own through PyTorch's distributed checkpoint.

Its safetensors storage keeps each shard's offsets in the file's header, so nothing is pickled and any layout
can read them. This is slow to import.
"""

import errno
import math
import warnings
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from etude.errors import ModelError
from etude.hf.tensor_files import LazyTensor
from etude.utils.dtensor import count_shards

_FILE_BYTES = 2**26  # the storage puts a whole file together in memory


def write_shards(folder: Path, tensors: Mapping[str, Tensor], group: Any) -> list[Path]:
    """Write this rank's shards, and return its files, which are not yet synced. Every rank must call this."""
    files, end = {}, 0
    for name, tensor in tensors.items():
        files[name] = 1 + end // _FILE_BYTES
        end += tensor.numel() * tensor.element_size() // count_shards(tensor)
    writer = _Writer(str(folder), files)
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(errno.EIO, f"Rank {rank} could not save: {cause}", str(folder)) from None
    return [folder / name for name in writer.written]


class Shards:
    """Reads a folder that `write_shards` wrote, into any layout."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._reader = _Reader(str(self._folder))

    def tensors(self) -> dict[str, LazyTensor]:
        """Return the whole tensors, each to be put together when it is read."""
        return {
            name: LazyTensor(tuple(saved.size), partial(self._whole, name), saved.properties.dtype)
            for name, saved in self._reader.read_metadata().state_dict_metadata.items()
        }

    def load_into(self, live: Mapping[str, Tensor]) -> None:
        """Fill the `live` tensors. Each rank reads only what overlaps its shards, and needs no other."""
        try:
            with warnings.catch_warnings(action="ignore"):  # that it is reading alone
                dcp.load(dict(live), storage_reader=self._reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise ModelError(f"Cannot read the tensors in {self._folder}: {error.failures[0][0]}") from None

    def _whole(self, name: str) -> Tensor:
        saved = self._reader.read_metadata().state_dict_metadata[name]
        whole = torch.empty(saved.size, dtype=saved.properties.dtype)
        self.load_into({name: whole})
        return whole


class _Writer(dcp.HuggingFaceStorageWriter):
    def __init__(self, path: str, files: dict[str, int]) -> None:
        super().__init__(path, files, save_distributed=True)
        self.sync_files = False  # training would wait for it
        self.per_thread_copy_ahead = 0  # or this thread would use the first GPU, on every rank
        self.written: set[str] = set()

    def write_data(self, plan: Any, planner: Any) -> Any:
        results = super().write_data(plan, planner)
        self.written = {result.storage_data.relative_path for result in results.wait()}
        return results


class _Reader(dcp.HuggingFaceStorageReader):
    _metadata: Any = None

    def read_metadata(self) -> Any:
        """Read and check the headers once, however many tensors are read one by one."""
        if self._metadata is None:
            try:
                metadata = super().read_metadata()
            except Exception as error:  # it takes the offsets in each header on trust
                raise ModelError(f"Cannot read the tensors in {self.path}: {error!r}") from None
            for name, saved in metadata.state_dict_metadata.items():
                assert isinstance(saved, dcp.TensorStorageMetadata)
                shards = tuple((own.offsets, own.sizes) for own in saved.chunks)
                if not _tile_exactly(tuple(saved.size), shards):
                    raise ModelError(f"The shards of {name} in {self.path} leave a gap, or overlap.")
            self._metadata = metadata
        return self._metadata


@lru_cache(maxsize=64)  # each layer is split like the last
def _tile_exactly(shape: tuple[int, ...], shards: tuple[tuple[torch.Size, torch.Size], ...]) -> bool:
    """Return whether the shards hold each value once. A gap would be read as whatever was in memory."""
    shards = tuple((offsets, sizes) for offsets, sizes in shards if math.prod(sizes))
    if sum(math.prod(sizes) for _, sizes in shards) != math.prod(shape):
        return False
    if any(not len(at) == len(sizes) == len(shape) or min(at, default=0) < 0 for at, sizes in shards):
        return False
    starts, extents = (np.array([shard[part] for shard in shards]) for part in (0, 1))
    ends = starts + extents
    return all(
        ((starts < end) & (start < ends)).all(1).sum() == 1 for start, end in zip(starts, ends, strict=True)
    )
