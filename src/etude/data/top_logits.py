"""A teacher's largest logits for each example, as files in the cache."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from etude.errors import DataError

Top = tuple[NDArray[np.float16], NDArray[np.int32]]  # [scored, k]: the logits, and their ids


def write_top_logits(folder: Path, batches: Iterable[tuple[Sequence[int], Top]]) -> None:
    """Each batch comes with how many scored positions each of its examples has."""
    counts = [0]
    with (folder / "logits.bin").open("wb") as logits, (folder / "ids.bin").open("wb") as ids:
        for own, (values, places) in batches:
            counts += own
            logits.write(values.tobytes())
            ids.write(places.tobytes())
    np.save(folder / "offsets.npy", np.cumsum(counts, dtype=np.int64))


class TopLogits:
    def __init__(self, folder: Path, k: int) -> None:
        try:
            self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
            shape = int(self._offsets[-1]), k
            self._logits = np.memmap(folder / "logits.bin", np.float16, "r", shape=shape)
            self._ids = np.memmap(folder / "ids.bin", np.int32, "r", shape=shape)
        except (OSError, ValueError, EOFError):
            raise DataError(
                f"The teacher's stored logits in {folder} are damaged. Delete that folder."
            ) from None

    def of(self, examples: Sequence[int]) -> Top:
        rows = np.concatenate([np.arange(*self._offsets[index : index + 2]) for index in examples])
        return self._logits[rows], self._ids[rows]
