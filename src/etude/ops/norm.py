"""RMSNorm. On a CPU, PyTorch composes it from a dozen passes over the data."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu

_FEW_ROWS = 32  # for which calls from Python cost more than passes do


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.shape[0] <= _FEW_ROWS and not torch.is_grad_enabled() and x.dtype == weight.dtype:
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
