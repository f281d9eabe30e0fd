"""GELU's tanh approximation, as x * sigmoid(ax + bx³). PyTorch's CPU kernel has a slow tanh."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
_CHUNK = 2**17  # stays in the cores' own caches over all the passes


def gelu_tanh(x: Tensor) -> Tensor:
    """May overwrite `x`, which should be the fresh output of a linear layer."""
    if eager_on_cpu(x) and x.requires_grad and x.element_size() >= 4 and x.is_contiguous():
        return _GeluTanh.apply(x)
    return F.gelu(x, approximate="tanh")


class _GeluTanh(torch.autograd.Function):
    """Finds the slope while the sigmoid is at hand, and keeps that instead of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        slope, scratch, a, one = torch.empty_like(x), x.new_empty(_CHUNK), x.new_tensor(_A), x.new_ones(())
        for part, gradient in zip(x.view(-1).split(_CHUNK), slope.view(-1).split(_CHUNK), strict=True):
            gate = torch.addcmul(a, part, part, value=_B, out=scratch[: len(part)]).mul_(part).sigmoid_()
            torch.addcmul(a, part, part, value=3 * _B, out=gradient)
            gradient.mul_(part.mul_(gate)).lerp_(one, gate)  # gate + (1 - gate) * value * (a + 3bx²)
        ctx.mark_dirty(x)
        ctx.save_for_backward(slope)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].mul_(grad)  # a second backward pass would notice the change, and raise
