"""Dropout from raw random bits. PyTorch's CPU kernel draws one slow Bernoulli sample a value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu

_LEVELS = 2**16  # a 16-bit word decides each value


class Masks:
    """Seeded from PyTorch's generator, which lets activation checkpointing replay them."""

    def __init__(self, p: float) -> None:
        self._threshold = min(round(p * _LEVELS), _LEVELS - 1)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))
        self.scale = _LEVELS / (_LEVELS - self._threshold)  # of what is kept

    def draw(self, shape: Sequence[int]) -> Tensor:
        """Bytes, a quarter of what autograd would keep: 1 to keep a value, 0 to drop it."""
        count = math.prod(shape)
        words = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy((words >= self._threshold).view(np.uint8)).view(*shape)


def dropout(x: Tensor, p: float, onto: Tensor | None = None) -> Tensor:
    """Added to `onto`, if that is given, in the same pass."""
    if p and eager_on_cpu(x) and (onto is None or onto.dtype == x.dtype):
        masks = Masks(p)
        return _Masked.apply(x, onto, masks.draw(x.shape), masks.scale)
    if p:
        x = dropout(x, p) if eager_on_cpu(x) else F.dropout(x, p)
    return x if onto is None else onto + x


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, onto: Tensor | None, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _apply_mask(x, keep, scale, onto)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        through = grad if ctx.needs_input_grad[1] else None
        return _apply_mask(grad, ctx.saved_tensors[0], ctx.scale, None), through, None, None


def _apply_mask(x: Tensor, keep: Tensor, scale: float, onto: Tensor | None) -> Tensor:
    result = keep.to(x.dtype)
    return torch.addcmul(x.new_zeros(()) if onto is None else onto, x, result, value=scale, out=result)
