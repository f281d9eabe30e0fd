"""What one side of a command's benchmark is to do: `python -m benchmarks.job MODULE:FUNCTION JOB_JSON`.

The function loads what it can keep, and then works through `job.turns()`. So one function is both the warm
side and, with a single turn, the minimal script that is timed from a cold start.
"""

import json
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.models import DTYPES
from benchmarks.rows import Row, read_rows, write_rows
from benchmarks.turns import end_turn

RESULTS, VECTORS, TOKENS, EXPORT = "results.jsonl", "vectors.npy", "tokens.arrow", "model"  # within `out`


class Job(NamedTuple):
    model: str
    rows: str  # a file of JSON Lines, which has other rows in each turn
    out: str  # a folder, which is emptied before each turn
    device: str
    precision: str
    batch_size: int  # of a peer that has to be told one
    max_new_tokens: int
    llama_server: str | None

    @property
    def dtype(self) -> str:
        return DTYPES[self.precision]

    def turns(self) -> Iterator[None]:
        """Wait for each turn. Its end reports the peak of GPU memory."""
        while end_turn(self._gpu_peak_bytes()):
            yield

    def column(self, name: str) -> list[Any]:
        return [row[name] for row in read_rows(Path(self.rows))]

    def write(self, results: Iterable[Row]) -> None:
        write_rows(Path(self.out, RESULTS), results)

    def _gpu_peak_bytes(self) -> int:
        if self.device != "cuda":
            return 0
        import torch

        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    pkgutil.resolve_name(sys.argv[1])(Job(*json.loads(sys.argv[2])))
