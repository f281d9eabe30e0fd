"""Bringing a checkpoint's tensors from a GPU to the host, while training goes on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from etude.utils.dtensor import local_shard

_PINNED_BYTES = 2**28  # PyTorch keeps pinned memory for good, so a whole checkpoint must not go into it


class HostCopies:
    """Hands out host tensors at once. Another thread then fills them, on a CUDA stream of its own."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []  # each a shard on the GPU, and its place on the host
        self._stream: torch.cuda.Stream | None = None

    def reserve(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the host. From CUDA it has no values, and must not change, until `fill`."""
        tensor = tensor.detach()
        shard = local_shard(tensor)
        if not shard.is_cuda:
            return tensor.to("cpu")
        host = torch.empty_like(tensor, device="cpu", memory_format=torch.contiguous_format)
        self._pairs.append((shard, local_shard(host)))
        return host

    def follow_queued_work(self) -> None:
        """Have the copies come after all that this thread has queued, such as the last update."""
        if self._pairs:
            device = self._pairs[0][0].device
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def fill(self) -> None:
        """Give the reserved tensors their values, and let go of them."""
        pairs, self._pairs = self._pairs, []
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)  # a new thread begins on the first GPU
            size = min(_PINNED_BYTES, max(1, sum(shard.nbytes for shard, _ in pairs)))
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            with torch.cuda.stream(self._stream):
                copy_through(buffer, pairs, self._stream.synchronize)


def copy_through(buffer: Tensor, pairs: Sequence[tuple[Tensor, Tensor]], wait: Callable[[], None]) -> None:
    """Copy each tensor to its contiguous partner by way of a buffer of bytes, with one `wait` a bufferful."""
    targets, used = list[Tensor](), 0

    def drain() -> None:
        wait()
        for target, values in zip(targets, buffer[:used].split(list(map(len, targets))), strict=True):
            target.copy_(values)
        targets.clear()

    for pair in (pair for pair in pairs if pair[0].numel()):
        source, target = (each.contiguous().view(-1).view(torch.uint8) for each in pair)
        while len(source):
            if used == len(buffer):
                drain()
                used = 0
            size = min(len(source), len(buffer) - used)
            buffer[used : used + size].copy_(source[:size], non_blocking=True)
            targets.append(target[:size])
            source, target, used = source[size:], target[size:], used + size
    drain()
