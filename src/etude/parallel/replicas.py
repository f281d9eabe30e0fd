"""A whole copy of the model in each process, whose gradients are averaged."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_STDERR = 2


def replicated(module: nn.Module, exchange: torch.dtype, synchronise: bool) -> DistributedDataParallel:
    def average_in(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """PyTorch's own hook for bf16 refuses gloo."""
        narrow = bucket.buffer().div_(dist.get_world_size()).to(dtype)
        summed = dist.all_reduce(narrow, async_op=True).get_future()
        return summed.then(lambda _: bucket.buffer().copy_(narrow))

    _use_up_the_warning()
    # Looking for unused weights also stops DDP from regrouping its buckets after the first
    # step, which would make a resumed run add gradients in another order.
    replica = DistributedDataParallel(
        module, find_unused_parameters=True, gradient_as_bucket_view=True, init_sync=synchronise
    )
    if exchange != torch.float32:
        replica.register_comm_hook(exchange, average_in)
    return replica


@cache
def _use_up_the_warning() -> None:
    """DDP's C++ says once, past Python's filters, that it found no unused weights and need not look."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        shown = os.dup(_STDERR)
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            with torch.enable_grad():
                trial = DistributedDataParallel(nn.PReLU(), find_unused_parameters=True, init_sync=False)
                trial(torch.zeros(1))
        finally:
            os.dup2(shown, _STDERR)
            os.close(shown)
