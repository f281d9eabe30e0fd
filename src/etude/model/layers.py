"""The smallest parts. They start empty: `initialise` or a checkpoint fills them.

Fixed positions (Vaswani et al., 2017).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.config import TransformerConfig
from etude.ops.cross_entropy import SoftTargets, TokenLoss, linear_cross_entropy
from etude.ops.dispatch import eager_on_cpu
from etude.ops.layers import dropout, gelu_tanh, linear, rms_norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # by their names in `transformers`
    "gelu": F.gelu,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
}


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class BranchOutput(Linear):
    """The last projection of a residual branch."""


class OutputLayer(Linear):
    """Scores each class or token."""

    is_output = True

    def loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
        rows = getattr(self, "lora", None)  # the rows of some tokens may train while the table is frozen
        weight = self.weight if rows is None else rows.added_to(self.weight)
        return linear_cross_entropy(hidden, weight, self.bias, targets, soft=soft)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass

    @contextmanager
    def sparse_if_tied(self, head: nn.Linear) -> Iterator[None]:
        """For look-ups that reach the loss only through `head`. If that is tied to this table, their
        gradient is sparse, which on a CPU is added in place to the head's and spares a table of zeros."""
        self.sparse = head.weight is self.weight and eager_on_cpu(self.weight)
        try:
            yield
        finally:
            self.sparse = False


class Dropout(nn.Dropout):
    def forward(self, input: Tensor, onto: Tensor | None = None) -> Tensor:
        return dropout(input, self.p if self.training else 0.0, onto)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def make_norm(architecture: TransformerConfig, width: int) -> nn.Module:
    kind = RMSNorm if architecture.norm == "rms" else nn.LayerNorm
    return kind(width, architecture.norm_eps)


class MLP(nn.Module):
    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__()
        hidden, ffn, bias = architecture.hidden, architecture.ffn, architecture.mlp_bias
        self.gate = Linear(hidden, ffn, bias) if architecture.gated_mlp else None
        self.up = Linear(hidden, ffn, bias)
        self.down = BranchOutput(ffn, hidden, bias)
        self.activation = ACTIVATIONS[architecture.activation]

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


_SLOWEST_WAVE = 10000.0


def wave_angles(places: Tensor, width: int) -> Tensor:
    """[places, width / 2]"""
    return places[:, None] * _SLOWEST_WAVE ** -(torch.arange(0, width, 2, device=places.device) / width)


def sinusoids(positions: Tensor, length: int, width: int) -> Tensor:
    """[positions, width], sines and cosines in turn. All the positions are below `length`."""
    angles = wave_angles(torch.arange(length, device=positions.device), width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width].index_select(0, positions)
