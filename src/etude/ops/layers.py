"""Faster CPU versions of the small layers: GELU, RMSNorm, dropout and the linear layer.

Each falls back on plain PyTorch on an accelerator, and under `torch.compile`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu, fake_pass
from etude.ops.storage import full_shape, is_compact, rows_to_widen, widen

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
_GELU_CHUNK = 2**17  # stays in the cores' own caches over all the passes
_NORM_FEW_ROWS = 32  # up to here, calls from Python cost more than passes over the data do
_DROPOUT_LEVELS = 2**16  # a 16-bit word decides each value
_FEW_ROWS, _SOME_ROWS, _MANY_ROWS = 4, 12, 48  # where `linear` changes its method
_OUTPUT_BLOCK = 32
_WIDENED_PER_THREAD = 2**19  # values: few enough to be read back from the core's cache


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


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm. On a CPU, PyTorch would compose it from a dozen passes over the data."""
    if x.shape[0] <= _NORM_FEW_ROWS and not torch.is_grad_enabled() and x.dtype == weight.dtype:
        return torch.rms_norm(x, weight.shape, weight, eps)
    if eager_on_cpu(x) and not torch.is_autocast_enabled("cpu"):
        return _RMSNorm.apply(x.contiguous(), weight, eps)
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
        grad = grad.contiguous()
        # LayerNorm's fused backward pass, given a mean of zero, differs only by centring its result.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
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
    if p and eager_on_cpu(x) and (residual is None or residual.dtype == x.dtype):
        masks = DropoutMasks(p)
        return _MaskedDropout.apply(x, residual, masks.draw(x.shape), masks.scale)
    if p:
        x = dropout(x, p) if eager_on_cpu(x) else F.dropout(x, p)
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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with a weight in any format, faster on a CPU for the few rows of generation.

    Their cost is that of reading the weight, which the CPU's matrix library would go over several times.
    """
    rows = x.shape[0]
    if not (eager_on_cpu(x) and x.ndim == 2):
        return plain_linear(x, weight, bias)
    if bias is not None and rows > _MANY_ROWS and not torch.is_autocast_enabled("cpu"):
        # The product hides the wait for fresh memory; a copy does not.
        return plain_linear(x, weight, None).add_(bias)
    if torch.is_grad_enabled() or is_compact(weight):
        return plain_linear(x, weight, bias)
    return _linear_without_gradients(x, weight, bias)


def _linear_without_gradients(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.shape[0]
    if rows == 1 and bias is not None and not torch.is_autocast_enabled("cpu"):  # which passes addmv by
        return torch.addmv(bias, weight, x[0])[None]
    if not _FEW_ROWS <= rows <= _MANY_ROWS:
        return F.linear(x, weight, bias)
    if rows > _SOME_ROWS:
        product = (weight @ x.T).T.contiguous()
    else:  # a block of outputs at a time stays in the cache
        blocks, rest = divmod(len(weight), _OUTPUT_BLOCK)
        stacked = weight[: blocks * _OUTPUT_BLOCK].view(blocks, _OUTPUT_BLOCK, weight.size(1))
        product = torch.bmm(x.expand(blocks, -1, -1), stacked.mT).transpose(0, 1).flatten(1)
        product = torch.cat([product, F.linear(x, weight[-rest:])], dim=1) if rest else product
    return product if bias is None else product.add_(bias)


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with a weight in any format. A widened copy lives no longer than its product."""
    if not is_compact(weight):
        return F.linear(x, weight, bias)
    device = x.device.type
    autocasts = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else x.dtype
    if weight.dtype == dtype or weight.requires_grad:
        return F.linear(x, weight.to(dtype), bias)
    if autocasts:
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if torch.is_grad_enabled():
        return _WideningLinear.apply(x, weight, bias)
    if eager_on_cpu(x) and 0 < math.prod(x.shape[:-1]) <= _MANY_ROWS:
        return _widen_in_cache(x, weight, bias)
    return _widen_and_project(x, weight, bias)


def _widen_and_project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = rows_to_widen(weight)
    if len(weight) <= rows:
        return F.linear(x, widen(weight, x.dtype), bias)
    product = x.new_empty(*x.shape[:-1], len(weight))
    for start in range(0, len(weight), rows):
        product[..., start : start + rows] = F.linear(x, widen(weight[start : start + rows], x.dtype))
    return product if bias is None else product.add_(bias)


def _widen_in_cache(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Widen a few rows at a time. Only the small format is read from memory, which pays for the widening."""
    outputs, inputs = full_shape(weight)
    rows = max(1, _WIDENED_PER_THREAD * torch.get_num_threads() // inputs // _OUTPUT_BLOCK) * _OUTPUT_BLOCK
    flat = x.reshape(-1, inputs)
    if outputs <= rows:
        product = _linear_without_gradients(flat, widen(weight, x.dtype), bias)
    else:
        parts = [_linear_without_gradients(flat, widen(part, x.dtype), None) for part in weight.split(rows)]
        product = torch.cat(parts, dim=1) if bias is None else torch.cat(parts, dim=1).add_(bias)
    return product.view(*x.shape[:-1], outputs)


class _WideningLinear(torch.autograd.Function):
    """Saves the weight as it is stored, and widens it again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        # Autograd lets nothing overwrite a view, which is what `F.linear` gives for more than two dimensions.
        return _widen_and_project(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (weight,), grad_x = ctx.saved_tensors, None
        flat = grad.reshape(-1, len(weight))
        if ctx.needs_input_grad[0]:
            rows = rows_to_widen(weight)
            for grads, part in zip(flat.split(rows, dim=1), weight.split(rows), strict=True):
                grad_x = add_product(grad_x, grads, widen(part, grad.dtype))
            assert grad_x is not None
            grad_x = grad_x.view(*grad.shape[:-1], grad_x.size(1))
        return grad_x, None, flat.sum(dim=0) if ctx.needs_input_grad[2] else None


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add a matrix product to the `total` so far, in place if it can. Products in 16 bits add up in fp32."""
    if total is None:
        return left @ right
    return total.addmm_(left, right) if left.itemsize > 2 else total.float().add_(left @ right)


def widen_rows(rows: Tensor) -> Tensor:
    """Return what was looked up in an embedding, in fp32 if the embedding is kept in 16 bits."""
    return rows.float() if is_compact(rows) else rows
