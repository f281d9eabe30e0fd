"""Turning queries and keys by rotary positions, with a faster path on a CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu


class Rotation(NamedTuple):
    """Rotary positions. They pair feature i with feature i + dim / 2, as `transformers` does."""

    cos: Tensor  # [tokens, 1, dim]
    sin: Tensor  # [tokens, 1, dim], its first half negated

    @classmethod
    def by(cls, angles: Tensor, scale: float = 1.0) -> "Rotation":
        """Return the rotation by these angles, [tokens, dim / 2], which also multiplies by `scale`."""
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        if scale != 1:
            cos, sin = cos * scale, sin * scale
        return cls(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn queries or keys, [tokens, heads, head_dim]. Features past the rotation's stay as they are."""
    cos, sin = rotation if x.dtype == rotation.cos.dtype else (part.to(x.dtype) for part in rotation)
    if cos.size(-1) < x.size(-1):
        turned, still = x.split([cos.size(-1), x.size(-1) - cos.size(-1)], dim=-1)
        return torch.cat([rotate(turned, rotation), still], dim=-1)
    if eager_on_cpu(x):
        return _Rotate.apply(x, cos, sin) if x.requires_grad else _rotated(x, cos, sin)
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * sin


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x.roll(x.size(-1) // 2, dims=-1).mul_(sin).addcmul_(x, cos)


class _Rotate(torch.autograd.Function):
    """Works in place on one new tensor. The gradient is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return grad.roll(grad.size(-1) // 2, dims=-1).mul_(-sin).addcmul_(grad, cos), None, None
