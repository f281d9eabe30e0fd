"""What a fixed model gives for each example, computed once and kept in the cache under its content.

A teacher's logits and the log-probabilities of DPO's reference are stored so.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from etude.data.io.cache import Cache
from etude.errors import DataError

# For some consecutive examples: how many rows each has, and for each column those rows, as [rows, width].
Part = tuple[Sequence[int], Sequence[NDArray[Any]]]
_OFFSETS = "offsets.npy"


class StoredOutputs:
    """Columns of [rows, `width`] in the cache, in which each example has a run of rows.

    `key` holds all that the values depend on, and `kind` names the cache's folder for such entries.
    """

    def __init__(
        self, cache: Cache, kind: str, key: Any, columns: Mapping[str, DTypeLike], width: int
    ) -> None:
        self._cache, self._folder = cache, cache.locate(kind, key)
        self._columns, self._width = {f"{name}.bin": dtype for name, dtype in columns.items()}, width

    @property
    def exists(self) -> bool:
        """Whether the cache has them."""
        return self._folder.is_dir()

    def fill(self, compute: Callable[[], Iterable[Part]]) -> None:
        """Store what `compute` yields, unless the cache has it already, and check that it can be read."""

        def write(folder: Path) -> None:
            counts = [0]
            with ExitStack() as stack:
                files = [stack.enter_context((folder / name).open("wb")) for name in self._columns]
                for rows, columns in compute():
                    counts += rows
                    for file, dtype, values in zip(files, self._columns.values(), columns, strict=True):
                        file.write(values.astype(dtype).tobytes())
            np.save(folder / _OFFSETS, np.cumsum(counts, dtype=np.int64))

        self._cache.fill(self._folder, write)
        self.of([0])

    def of(self, examples: Iterable[int]) -> list[NDArray[Any]]:
        """Return each column's rows for the examples with these numbers, end to end."""
        offsets, *columns = self._arrays
        rows = np.concatenate([np.arange(*offsets[index : index + 2]) for index in examples])
        return [column[rows] for column in columns]

    @cached_property
    def _arrays(self) -> list[NDArray[Any]]:
        try:
            offsets = np.load(self._folder / _OFFSETS, mmap_mode="r")
            shape, columns = (int(offsets[-1]), self._width), self._columns.items()
            return [
                offsets,
                *(np.memmap(self._folder / name, dtype, "r", shape=shape) for name, dtype in columns),
            ]
        except (OSError, ValueError, EOFError):
            raise DataError(
                f"The stored outputs in {self._folder} are damaged. Delete that folder."
            ) from None
