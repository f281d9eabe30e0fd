"""Batches of rows of about one length."""

from collections.abc import Iterator, Sequence

import torch

from etude.observer import Observer

_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}


def rows_at_once(length: int, device: torch.device) -> int:
    return max(1, _TOKENS[device.type] // length)


def by_length(
    lengths: Sequence[int], device: torch.device, observer: Observer | None = None
) -> Iterator[list[int]]:
    """The rows' indices, longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    first, done, total = 0, 0, sum(lengths)
    while first < len(order):
        batch = order[first : first + rows_at_once(lengths[order[first]], device)]
        yield batch
        first, done = first + len(batch), done + sum(lengths[index] for index in batch)
        if observer:
            observer.working("Running the model", done, total)
