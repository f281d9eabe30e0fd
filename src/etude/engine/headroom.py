"""How much memory a device has left, and how much a pass keeps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from etude.data.held_rows import free_host_memory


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
    return free_host_memory(sharing)
