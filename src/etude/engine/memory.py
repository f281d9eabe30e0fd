"""Running out of memory, and the micro-batch that a run has found to fit."""

import operator
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from etude.errors import InputError, OutOfMemoryError
from etude.json_files import read_json, write_json
from etude.parallel.pulse import Recoverable

FORMAT = 1
_SIGNS = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


class MicroBatchHalved(OutOfMemoryError, Recoverable):
    """Other processes may be waiting inside a collective, so the smaller size needs a new start."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, and inside some of CUDA's libraries, it is a plain RuntimeError."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error)))
    )


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Around work that no smaller micro-batch would save."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            "Out of memory, and no smaller micro-batch would help. Try train.activation_checkpointing=true, "
            "parallel.shard=true, or a lower data.seq_len."
        ) from None


class MicroBatches:
    """The size from each step on. Steps that are taken again have the sizes they had, and so the same bits.

    What was found holds only under the same `conditions`. A step and a half is the validation after it.
    """

    def __init__(self, path: Path, conditions: Mapping[str, Any], rank: int = 0) -> None:
        self._path, self._conditions, self._rank = path, dict(conditions), rank
        self.found = [(each["step"], each["size"]) for each in self._stored() if each["under"] == conditions]

    def at(self, step: float, most: int) -> int:
        return min([most, *(size for first, size in self.found if first <= step)])

    def limit(self, step: float, size: int, writes: bool = True) -> None:
        self.found.append((step, size))
        if writes:  # several processes may fail at once, and all find the same
            sizes = [*self._stored(), {"step": step, "size": size, "under": self._conditions}]
            write_json(self._path, {"format": FORMAT, "sizes": sizes}, writer=str(self._rank))

    def _stored(self) -> list[dict[str, Any]]:
        """A damaged record costs only the time to find out again."""
        with suppress(InputError, KeyError, TypeError):
            stored = read_json(self._path)
            if stored["format"] == FORMAT:
                sizes = stored["sizes"]
                return [e for e in sizes if e["under"] and e["step"] >= 0 and operator.index(e["size"]) > 0]
        return []
