"""Copying tensors through a small buffer, as a checkpoint's come from a GPU."""

import math

import pytest
import torch

from etude.runs.host_copy import copy_through


@pytest.mark.parametrize("size", [1, 7, 64, 183, 1000])
def test_every_byte_arrives_with_one_wait_for_each_bufferful(size):
    values = torch.randn(40, generator=torch.Generator().manual_seed(0))
    sources = [
        values[:3].to(torch.int8),
        values.view(5, 8).T,
        values[:0].clone(),
        values[:6].bfloat16(),
        torch.tensor(7),
    ]
    targets = [torch.zeros(each.shape, dtype=each.dtype) for each in sources]
    buffer, waits = torch.zeros(size, dtype=torch.uint8), []

    def wait():
        """The copies into the buffer count only from here on, so what is read before is wrong."""
        waits.append(buffer.bitwise_not_())

    copy_through(buffer, list(zip(sources, targets, strict=True)), wait)
    for source, target in zip(sources, targets, strict=True):
        expected = source.contiguous().view(-1).view(torch.uint8)
        assert torch.equal(target.view(-1).view(torch.uint8).bitwise_not(), expected) or not source.numel()
    assert len(waits) == math.ceil(183 / size)
