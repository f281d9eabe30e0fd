"""The transformer's smallest modules. Their weights start empty: `initialise` or a checkpoint fills them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.config import TransformerConfig
from etude.ops.cross_entropy import SoftTargets, TokenLoss, linear_cross_entropy
from etude.ops.dispatch import eager_on_cpu
from etude.ops.layers import dropout, gelu_tanh, linear, rms_norm

_SLOWEST_WAVE = 10000.0
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # by their names in `transformers`
    "gelu": F.gelu,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
}


class Linear(nn.Linear):
    """A linear layer that is not initialised, and has a faster path on a CPU."""

    def reset_parameters(self) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class BranchOutput(Linear):
    """The last projection of a residual branch."""


class OutputLayer(Linear):
    """A head's last projection, which scores each class or token."""

    is_output = True

    def loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
        """Return the cross-entropy of its logits, without holding them all at once."""
        rows = getattr(self, "lora", None)  # the rows of some tokens may train while the embedding is frozen
        weight = self.weight if rows is None else rows.added_to(self.weight)
        return linear_cross_entropy(hidden, weight, self.bias, targets, soft=soft)


class Embedding(nn.Embedding):
    """An embedding that is not initialised."""

    def reset_parameters(self) -> None:
        pass

    @contextmanager
    def sparse_if_tied(self, head: nn.Linear) -> Iterator[None]:
        """Within the context, make look-ups give a sparse gradient if `head` is tied to this embedding.

        On a CPU, that is added in place to the head's gradient, which spares a matrix of zeros. The look-ups
        must reach the loss only through `head`.
        """
        self.sparse = head.weight is self.weight and eager_on_cpu(self.weight)
        try:
            yield
        finally:
            self.sparse = False


class Dropout(nn.Dropout):
    """Dropout that can add its result to a residual in the same pass."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return dropout(input, self.p if self.training else 0.0, residual)


class RMSNorm(nn.Module):
    """Root-mean-square normalisation with a learned scale."""

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def make_norm(config: TransformerConfig, dim: int) -> nn.Module:
    """Build the kind of norm that the config names."""
    kind = RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(dim, config.norm_eps)


class MLP(nn.Module):
    """A block's feed-forward layer, gated or not."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden, ffn, bias = config.hidden, config.ffn, config.mlp_bias
        self.gate = Linear(hidden, ffn, bias) if config.gated_mlp else None
        self.up = Linear(hidden, ffn, bias)
        self.down = BranchOutput(ffn, hidden, bias)
        self.activation = ACTIVATIONS[config.activation]

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


def wave_angles(positions: Tensor, dim: int) -> Tensor:
    """Return the angles of sinusoidal encodings, [positions, dim / 2]."""
    return positions[:, None] * _SLOWEST_WAVE ** -(torch.arange(0, dim, 2, device=positions.device) / dim)


def sinusoids(positions: Tensor, length: int, dim: int) -> Tensor:
    """Return fixed encodings (Vaswani et al., 2017) of positions below `length`, as [positions, dim].

    Sines and cosines alternate.
    """
    angles = wave_angles(torch.arange(length, device=positions.device), dim)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :dim].index_select(0, positions)
