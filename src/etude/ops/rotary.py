"""Rotary positions, pairing feature i with feature i + head_dim / 2 as `transformers` does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu


class Rotation(NamedTuple):
    cos: Tensor  # [tokens, 1, head_dim]
    sin: Tensor  # [tokens, 1, head_dim], its first half negated


def rotation_at(positions: Tensor, head_dim: int, theta: float) -> Rotation:
    return _rotation(_angles(positions, head_dim // 2, theta))


def rotation_by_both(first: Tensor, second: Tensor, head_dim: int, theta: float) -> Rotation:
    """Half of the pairs of features turn with each of two positions."""
    some = head_dim // 4
    return _rotation(
        torch.cat([_angles(first, head_dim // 2 - some, theta), _angles(second, some, theta)], -1)
    )


def _angles(positions: Tensor, pairs: int, theta: float) -> Tensor:
    exponents = torch.arange(pairs, device=positions.device, dtype=torch.float32) / pairs
    return positions[:, None, None] * (1.0 / theta**exponents)


def _rotation(angles: Tensor) -> Rotation:
    cos, sin = angles.cos(), angles.sin()
    return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x: [tokens, heads, head_dim]"""
    cos, sin = rotation if x.dtype == rotation.cos.dtype else (part.to(x.dtype) for part in rotation)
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
