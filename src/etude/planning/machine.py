"""The devices that a plan is for: those here, or those that the user describes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import psutil
import torch
from pydantic import BeforeValidator, Field

from etude.config.fields import Count, Positive, Section
from etude.config.schema import Config
from etude.config.settings import build_section
from etude.distributed.device import DTYPES, compute_dtype, find_device, free_memory, total_memory
from etude.distributed.layouts import process_count
from etude.errors import ConfigError

# A CUDA device that is not here is taken for an H100 SXM.
_ASSUMED_BYTES = 80 * 10**9
_ASSUMED_TFLOPS = {2: 989.0, 4: 67.0}  # by the bytes of a value


def _as_bytes(value: Any) -> Any:
    if isinstance(value, int | float) and 10**6 <= value < math.inf:
        return int(value)
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt])(i?)b?", str(value).lower())):
        raise ValueError("should be a size with its unit, such as 80GB or 24GiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("mgt".index(found[2]) + 2))


class Described(Section):
    """The options of `etude plan`."""

    device: Literal["cpu", "cuda", "mps"] | None = None
    devices: Annotated[Count, Field(le=2**20)] | None = None
    memory: Annotated[int, Field(gt=0), BeforeValidator(_as_bytes)] | None = None
    tflops: Annotated[Positive, Field(ge=0.001)] | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Described":
        return build_section(cls, values, "machine.")


@dataclass(frozen=True)
class Machine:
    device: str
    is_here: bool  # whether this machine has such a device
    processes: int
    devices: int  # that a suggestion may use
    memory: int  # of each device
    shared: bool  # whether all the processes divide one device, this machine's CPU
    tflops: float | None  # of each device; None where it is to be measured
    precision: str

    @classmethod
    def of(cls, described: Described, config: Config) -> "Machine":
        """`config` has the described device already."""
        name, parallel = str(config.train.device), config.parallel
        if name == "auto":
            several = (parallel.processes or described.devices or 1) > 1
            name = "cpu" if (found := find_device().type) == "mps" and several else found
        device, here = torch.device(name), is_here(name)
        processes = parallel.processes or described.devices or process_count(parallel, device)
        present = torch.cuda.device_count() if name == "cuda" else 1
        if processes > (most := 1 if name == "mps" else described.devices or processes):
            raise ConfigError(f"{processes} processes need a {name} device each, but there are {most}.")
        if name == "mps" and not (here or (described.memory and described.tflops)):
            raise ConfigError("There is no mps device here. Describe it with --memory and --tflops.")
        precision = config.train.precision
        dtype = torch.bfloat16 if precision == "auto" and name == "cuda" and not here else None
        dtype = dtype or compute_dtype(precision, device)
        shared = name == "cpu" and not (described.devices or described.memory or described.tflops)
        return cls(
            device=name,
            is_here=here,
            processes=processes,
            devices=1 if shared else described.devices or max(processes, present),
            memory=described.memory or (_memory_here(device) if here else _ASSUMED_BYTES),
            shared=shared,
            tflops=described.tflops or (None if here else _ASSUMED_TFLOPS[dtype.itemsize]),
            precision=next(key for key, each in DTYPES.items() if each == dtype),
        )

    def room(self, processes: int) -> int:
        """For each of them."""
        return self.memory // processes if self.shared else self.memory

    def host_room(self, processes: int) -> int:
        """A host that is not here is taken to have as much as its devices."""
        local = self.is_here and processes <= torch.cuda.device_count()
        return _memory_here(torch.device("cpu")) // processes if local else self.memory


def is_here(name: str) -> bool:
    return name in ("auto", "cpu") or getattr(torch, name).is_available()


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _memory_here(device: torch.device) -> int:
    return total_memory(device) or int(free_memory(device, 1)) + resident_bytes() * (device.type == "cpu")
