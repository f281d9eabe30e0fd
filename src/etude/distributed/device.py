"""A rank's hardware: choosing its device and precision, measuring its memory, and sharing out the cores."""

import os
import re
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from etude.config.schema import TrainConfig
from etude.data.io.tables import free_host_memory
from etude.distributed.context import DistributedContext
from etude.errors import ConfigError
from etude.ops.dispatch import keep_freed_memory, return_freed_memory
from etude.ops.matmul import cpu_has_bf16
from etude.ops.storage import is_nf4

_LARGE_NF4_BYTES = 2**28
_LEAST_HIDDEN_FOR_CPU_BF16 = 256  # in a narrower model, the casts take most of what the products save
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def find_device(name: str = "auto", local_rank: int = 0, local_size: int = 1) -> torch.device:
    """Return the device that `train.device` gives one of a machine's `local_size` ranks."""
    if local_size > 1:
        check_distributed()
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":  # MPS has no collectives
        name = next(kind for kind in present if present[kind] and (kind != "mps" or local_size == 1))
    if not present[name]:
        raise ConfigError(f"train.device={name}, but PyTorch finds no such device here. Use auto or cpu.")
    devices = {"cuda": torch.cuda.device_count(), "mps": 1, "cpu": local_size}[name]
    if local_size > devices:
        raise ConfigError(f"{local_size} processes need a {name} device each, but there are {devices}.")
    return torch.device("cuda", local_rank) if name == "cuda" else torch.device(name)


def check_distributed() -> None:
    """Raise if this build of PyTorch cannot run several ranks."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise ConfigError(
            "This build of PyTorch lacks torch.distributed with gloo, so it runs in one process only. "
            "Leave out the parallel keys, or --processes and --tensor."
        )


def compute_dtype(precision: str, device: torch.device, hidden: int = 0) -> torch.dtype:
    """Return the dtype that `train.precision` stands for on a device, for a model of this hidden size."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cpu" and hidden >= _LEAST_HIDDEN_FOR_CPU_BF16 and cpu_has_bf16():
        return torch.bfloat16
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def inference_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype that `--precision` stands for on a device, for a model that is only run.

    Only on CUDA is `auto` 16 bits. In fp32 a result equals that of `transformers`, whatever its batch.
    """
    if precision == "auto":
        return compute_dtype(precision, device) if device.type == "cuda" else torch.float32
    if precision not in DTYPES:
        raise ConfigError(f"There is no precision {precision}. Choose from: auto, {', '.join(DTYPES)}.")
    return DTYPES[precision]


@contextmanager
def configure_torch(device: torch.device, config: TrainConfig, sharing: int, frugal: bool) -> Iterator[None]:
    """Set PyTorch up for a run whose threads `sharing` ranks divide, and put it back afterwards.

    If `frugal`, host memory counts for more than speed.
    """
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(config.threads or max(1, threads // sharing))
    switch_kernels = config.deterministic and device.type != "cpu"
    if switch_kernels:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if frugal:
        return_freed_memory()
    elif device.type == "cpu":
        keep_freed_memory()
    try:
        with _preserve_generators(device):
            yield
    finally:
        torch.set_num_threads(threads)
        if switch_kernels:
            torch.use_deterministic_algorithms(deterministic)


def is_large_and_quantized(weights: Iterable[torch.Tensor]) -> bool:
    """Return whether a CPU run should be frugal, which for a small model is not worth its time."""
    return sum(weight.nbytes for weight in weights if is_nf4(weight)) > _LARGE_NF4_BYTES


def is_asynchronous(device: torch.device) -> bool:
    """Return whether the host only queues the device's work, and is free meanwhile."""
    return device.type != "cpu"


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the global generators of the CPU and of this device."""
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, which is slow
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@contextmanager
def fork_generators(rank: int, device: torch.device) -> Iterator[None]:
    """Within the block, ranks whose generators agree draw different numbers. Afterwards they agree again."""
    seed = int(torch.randint(2**62, ())) + rank
    with _preserve_generators(device):
        seed_generators(seed, device)
        yield


def _preserve_generators(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that ends by restoring the CPU's global generator, and this device's under CUDA."""
    return torch.random.fork_rng([device.index] if device.type == "cuda" else [])


def total_memory(device: torch.device) -> int:
    """Return the bytes of a CUDA device's memory, or 0 for another device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def free_memory(device: torch.device, sharing: int) -> float:
    """Return the bytes that this rank may still take. `sharing` ranks divide a machine's host memory."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return free_host_memory(sharing)


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes of device memory, or on a CPU of resident memory, or 0 if that is unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    with suppress(OSError):  # Linux's `ru_maxrss` begins at the size of the program that started this one
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(found[1])
    try:
        resource = import_module("resource")
    except ImportError:  # on Windows
        return getattr(import_module("psutil").Process().memory_info(), "peak_wset", 0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def pin_cores(context: DistributedContext, threads: int | None) -> Iterator[None]:
    """Give each of a machine's ranks its own cores within the block.

    Only ranks that may all use the same cores divide them, so a scheduler's binding stands. They do not if
    that would leave a rank fewer cores than the `threads` that the user asked for.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    place = [socket.gethostname(), sorted(allowed)]
    sharing = [rank for rank, other in enumerate(context.all_gather(place)) if other == place]
    each = len(allowed) // len(sharing)
    if len(sharing) == 1 or each < (threads or 1):
        yield
        return
    first = sharing.index(context.rank) * each
    _set_affinity(set(sorted(allowed, key=_core_order)[first : first + each]))
    try:
        yield
    finally:
        _set_affinity(allowed)


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Keep threads that start within the block from seizing the core of the thread that wakes them.

    Gloo's would, and then spin on a lock which that one holds, until the kernel takes the core back.
    """
    changed = False
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            changed = os.sched_getscheduler(0) == os.SCHED_OTHER
            if changed:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        if sys.platform == "linux" and changed:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _core_order(core: int) -> list[int]:
    """Sort cores so that a rank gets both threads of a physical core, and cores of one socket."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    with suppress(OSError, ValueError):
        return [*(int((topology / name).read_bytes()) for name in ("physical_package_id", "core_id")), core]
    return [core]


def _set_affinity(cores: set[int]) -> None:
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # it has just ended
                os.sched_setaffinity(int(thread.name), cores)
