"""Fixed positions (Vaswani et al., 2017)."""

import torch
from torch import Tensor

_SLOWEST_WAVE = 10000.0


def wave_angles(places: Tensor, width: int) -> Tensor:
    """[places, width / 2]"""
    return places[:, None] * _SLOWEST_WAVE ** -(torch.arange(0, width, 2, device=places.device) / width)


def sinusoids(positions: Tensor, length: int, width: int) -> Tensor:
    """[positions, width], sines and cosines in turn. All the positions are below `length`."""
    angles = wave_angles(torch.arange(length, device=positions.device), width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width].index_select(0, positions)
