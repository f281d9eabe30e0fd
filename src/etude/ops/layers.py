"""Faster CPU versions of the small layers: GELU, SwiGLU, RMSNorm and dropout.

Each falls back on plain PyTorch on an accelerator, and under `torch.compile`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from etude.ops.dispatch import eager_on_cpu, fake_pass

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
_GELU_CHUNK = 2**17  # stays in the cores' own caches over all the passes
_NORM_FEW_ROWS = 32  # up to here, calls from Python cost more than passes over the data do
_DROPOUT_LEVELS = 2**16  # a 16-bit word decides each value


def gelu_tanh(x: Tensor) -> Tensor:
    """Apply GELU's tanh approximation, as x * sigmoid(ax + bx³). PyTorch's CPU kernel has a slow tanh.

    It may overwrite `x`, which should be the fresh output of a linear layer.
    """
    if eager_on_cpu(x) and x.requires_grad and x.element_size() >= 4 and x.is_contiguous():
        return _GeluTanh.apply(x)
    return F.gelu(x, approximate="tanh")


class _GeluTanh(torch.autograd.Function):
    """Computes the derivative while the sigmoid is at hand, and saves that instead of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        derivative, scratch = torch.empty_like(x), x.new_empty(_GELU_CHUNK)
        a, one = x.new_tensor(_A), x.new_ones(())
        parts, gradients = x.view(-1).split(_GELU_CHUNK), derivative.view(-1).split(_GELU_CHUNK)
        for part, gradient in zip(parts, gradients, strict=True):
            gate = torch.addcmul(a, part, part, value=_B, out=scratch[: len(part)]).mul_(part).sigmoid_()
            torch.addcmul(a, part, part, value=3 * _B, out=gradient)
            gradient.mul_(part.mul_(gate)).lerp_(one, gate)  # gate + (1 - gate) * value * (a + 3bx²)
        ctx.mark_dirty(x)
        ctx.save_for_backward(derivative)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].mul_(grad)  # a second backward pass would notice the change, and raise


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. On a CPU it saves only its inputs for the backward pass, and not the SiLU."""
    return _SwiGLU.apply(gate, up) if eager_on_cpu(gate) and torch.is_grad_enabled() else F.silu(gate) * up


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, F.silu(gate).mul_(grad)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm. On a CPU, PyTorch would compose it from a dozen passes over the data."""
    if x.shape[0] <= _NORM_FEW_ROWS and not torch.is_grad_enabled() and x.dtype == weight.dtype:
        return torch.rms_norm(x, weight.shape, weight, eps)
    if eager_on_cpu(x) and weight.itemsize >= 4:
        return _RMSNorm.apply(x.to(weight.dtype).contiguous(), weight, eps).to(x.dtype)
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale.square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        # LayerNorm's fused backward pass, given a mean of zero, differs only by centring its result.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        centring = (grad @ weight).unsqueeze_(-1).mul_(scale)
        return grad_x.add_(centring, alpha=1 / x.size(-1)), grad_weight, None


class DropoutMasks:
    """Dropout masks from raw random bits. PyTorch's CPU kernel draws one slow Bernoulli sample a value.

    The bits are seeded from PyTorch's generator, which lets activation checkpointing replay them.
    """

    def __init__(self, p: float) -> None:
        self._threshold = min(round(p * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))
        self.scale = _DROPOUT_LEVELS / (_DROPOUT_LEVELS - self._threshold)  # of what is kept

    def draw(self, shape: Sequence[int]) -> Tensor:
        """Return 1 to keep a value and 0 to drop it, as bytes: a quarter of what autograd would save."""
        if fake_pass.get():  # NumPy would allocate real memory, and the planner would not see it
            return torch.empty(shape, dtype=torch.uint8)
        count = math.prod(shape)
        words = self._bits.random_raw(math.ceil(count / 4)).view(np.uint16)[:count]
        return torch.from_numpy((words >= self._threshold).view(np.uint8)).view(*shape)


def dropout(x: Tensor, p: float, residual: Tensor | None = None) -> Tensor:
    """Apply dropout to `x`, and add any `residual` in the same pass."""
    if p and eager_on_cpu(x):
        masks = DropoutMasks(p)
        x = x if residual is None else x.to(torch.promote_types(x.dtype, residual.dtype))
        return _MaskedDropout.apply(x, residual, masks.draw(x.shape), masks.scale)
    if p:
        x = F.dropout(x, p)
    return x if residual is None else residual + x


class _MaskedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _apply_mask(x, keep, scale, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        through = grad if ctx.needs_input_grad[1] else None
        return _apply_mask(grad, ctx.saved_tensors[0], ctx.scale, None), through, None, None


def _apply_mask(x: Tensor, keep: Tensor, scale: float, residual: Tensor | None) -> Tensor:
    result, base = keep.to(x.dtype), x.new_zeros(()) if residual is None else residual
    return torch.addcmul(base, x, result, value=scale, out=result)
