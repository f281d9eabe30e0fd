"""Running out of memory, and the micro-batch that a run has found to fit."""

import math
import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.errors import EtudeError, InputError
from etude.files import read_json, write_json

FORMAT = 1
HALVED = "so the micro-batch is now"
_SIGNS = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


class OutOfMemory(EtudeError):
    local = True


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
        raise OutOfMemory(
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


@contextmanager
def counting_activations(weights: Iterable[Tensor]) -> Iterator[dict[int, int]]:
    """The bytes that a forward pass keeps for the backward one, by address."""
    kept, skipped = dict[int, int](), set(map(id, weights))

    def count(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and id(tensor._base) not in skipped:
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()  # an output that held itself would never be freed

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield kept


def total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def free_memory(device: torch.device, sharing: int) -> float:
    """What this process may still take. `sharing` processes divide a machine's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if sys.platform != "linux":
        return math.inf
    import resource

    group, limit = "/sys/fs/cgroup/memory", resource.getrlimit(resource.RLIMIT_AS)[0]
    of_machine = 1024 * _number("/proc/meminfo", "MemAvailable:", math.inf)
    of_group = _number(f"{group}.max", "", math.inf) - _number(f"{group}.stat", "anon ", 0)
    of_process = (
        limit - _number("/proc/self/statm", "", 0) * os.sysconf("SC_PAGE_SIZE") if limit > 0 else math.inf
    )
    return min(of_machine / sharing, of_group / sharing, of_process)


def _number(path: str, label: str, otherwise: float) -> float:
    with suppress(OSError):
        if found := re.search(rf"(?m)^{label}\s*(\d+)", Path(path).read_text(encoding="ascii")):
            return int(found[1])
    return otherwise
