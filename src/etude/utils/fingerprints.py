"""Quick checksums of tensors, computed on the devices that hold them."""

from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from etude.utils.dtensor import local_shard

_CHUNK = 2**20  # 32-bit words that are multiplied at a time


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return a value for this rank's shard of each tensor, which changes with any of its bits.

    It is the dot product of their words with random numbers, modulo 2**64, so a change has at most one chance
    in 2**32 to go unseen. That takes one pass over the tensor where it is, and a few bytes come to the host.
    """
    shards = {name: local_shard(tensor.detach()) for name, tensor in tensors.items()}
    if not shards:
        return {}
    drawn = torch.randint(-(2**63), 2**63 - 1, (_CHUNK,), generator=torch.Generator().manual_seed(0))
    found = {}
    for device in {shard.device for shard in shards.values()}:
        factors = (
            drawn.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else drawn.to(device)
        )
        chunks = {
            name: _words(shard).split(_CHUNK) for name, shard in shards.items() if shard.device == device
        }
        sums = [each.long().mul_(factors[: len(each)]).sum() for each in chain(*chunks.values())]
        values = iter(torch.stack(sums).tolist())  # with one wait for the device
        for name, own in chunks.items():
            found[name] = shards[name].dtype, shards[name].shape, list(islice(values, len(own)))
    return found


def _words(tensor: Tensor) -> Tensor:
    """Return a tensor's bits as 32-bit integers, or as bytes if they do not divide into those."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    octets = tensor.contiguous().view(-1).view(torch.uint8)
    return octets if len(octets) % 4 or octets.storage_offset() % 4 else octets.view(torch.int32)
