"""What this machine can run: checks of whether a tuned kernel applies, and the tuning of glibc's malloc."""

import ctypes
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # the options of mallopt


class FakePass(NamedTuple):
    """What kernels must know in the planner's dry run, whose tensors are on the CPU and have no values."""

    for_cpu: bool  # whether the planned run is on a CPU
    causal: bool  # whether no query can see a later key, which a fake bias cannot tell


fake_pass: ContextVar[FakePass | None] = ContextVar("fake_pass", default=None)


def eager_on_cpu(x: Tensor) -> bool:
    """Return whether the tuned CPU kernels apply.

    Accelerators have fused kernels of their own, and `torch.compile` does best with plain operations.
    """
    if not x.is_cpu or torch.compiler.is_compiling():
        return False
    fake = fake_pass.get()
    return fake is None or fake.for_cpu


@torch.no_grad()
def kernel_works(kernel: str, device: torch.device, trial: Callable[[Tensor], tuple[Tensor, Tensor]]) -> bool:
    """Return whether a kernel runs here and gives the plain result, and warn if not.

    `trial` gets 1,024 values, and returns the kernel's result and the plain one.
    """
    try:
        with torch.autocast(device.type, enabled=False):
            values = (torch.arange(1024.0, device=device) ** 1.5).sin()  # a draw would disturb dropout
            torch.testing.assert_close(*trial(values), atol=0.01, rtol=0.01, check_dtype=False)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        warnings.warn(f"{kernel} does not work here, so a slower way is taken: {error}", stacklevel=1)
        return False
    return True


@cache
def has_triton(device: torch.device) -> bool:
    """Try the Triton kernel. Some builds of PyTorch lack it, and it needs a C compiler and Python headers."""
    return device.type == "cuda" and kernel_works("The Triton kernel for the loss", device, _softmax_trial)


def _softmax_trial(values: Tensor) -> tuple[Tensor, Tensor]:
    from etude.ops.softmax_kernel import softmax_loss_

    logits, targets = 4 * values.view(16, 64), torch.arange(16, device=values.device)
    plain, losses = logits[:, :60].log_softmax(dim=1), values.new_empty(16)
    grad_logits = F.pad(plain.exp(), (0, 4)) - F.one_hot(targets, 64)
    softmax_loss_(logits, None, targets, 60, losses)
    return torch.column_stack([logits, losses]), torch.column_stack([grad_logits, -plain.diagonal()])


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Within the context, PyTorch's operations on the CPU use one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def keep_freed_memory() -> None:
    """From now on keep freed blocks, for speed: if returned, their pages are faulted in again each step.

    Under `ulimit -v` they are returned instead. One pass that is too large would fill the address space for
    good, and leave none for a new thread or for the code that oneDNN generates.
    """
    if sys.platform == "linux" and psutil.Process().rlimit(psutil.RLIMIT_AS)[0] > 0:
        return_freed_memory()
    else:
        _configure_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """From now on return large freed blocks, for room: gathered or widened weights fragment the heap."""
    _configure_malloc({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**18, _M_TRIM_THRESHOLD: 2**24})


def _configure_malloc(options: dict[int, int]) -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # another C library, such as musl
            mallopt = ctypes.CDLL(None).mallopt
            for option, value in options.items():
                mallopt(option, value)
