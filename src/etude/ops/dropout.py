"""Dropout from raw random bits. PyTorch's CPU kernel draws one slow Bernoulli sample a value."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu

_LEVELS = 2**16  # a 16-bit word decides each value


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if not eager_on_cpu(x):
        return F.dropout(x, p)
    threshold = min(round(p * _LEVELS), _LEVELS - 1)
    # Seeding from PyTorch's generator lets activation checkpointing replay the mask.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
    keep = torch.from_numpy((bits.view(np.uint16)[: x.numel()] >= threshold).view(np.uint8))
    return _Masked.apply(x, keep.view(x.shape), _LEVELS / (_LEVELS - threshold))


class _Masked(torch.autograd.Function):
    """Keeps the mask as bytes, a quarter of what autograd would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _apply_mask(x, keep, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _apply_mask(grad, ctx.saved_tensors[0], ctx.scale), None, None


def _apply_mask(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    result = keep.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), x, result, value=scale, out=result)
