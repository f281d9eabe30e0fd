"""The transformer's smallest modules, up to the MLP.

Their weights start empty: `initialise` or a checkpoint fills them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.config import TransformerConfig
from etude.model.token_split import split_loss, split_tokens
from etude.ops.cross_entropy import AddedRows, SoftTargets, TokenLoss, VocabularySplit, linear_cross_entropy
from etude.ops.dispatch import eager_on_cpu
from etude.ops.layers import dropout, gelu_tanh, rms_norm, swiglu
from etude.ops.linear import for_products, linear
from etude.ops.log_probs import linear_log_probs
from etude.ops.storage import widen_rows

_SINUSOID_BASE = 10000.0
_FEW_OUTPUTS = 1024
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
        """Do nothing: the weights are drawn or loaded later, once the layer is on its device."""

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features]."""
        return linear(input, self.weight, self.bias)


class BranchOutput(Linear):
    """The last projection of a residual branch."""


class Projection(NamedTuple):
    """The operands of an output layer's product, as the fused losses take them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    split: VocabularySplit | None
    rows: AddedRows | None


class OutputLayer(Linear):
    """A head's last projection, which scores each class or token."""

    is_output = True
    z_loss_weight = 0.0

    @property
    def active_z_loss(self) -> float:
        """The weight of the z-loss in `loss`, which has one only in training."""
        return self.z_loss_weight if self.training else 0.0

    def forward(self, input: Tensor) -> Tensor:
        """Return the scores, in fp32 even under autocast where the weight is so and that costs little.

        bf16 would leave a regression three digits at best, and GPT-2's logits steps of 0.5.
        """
        is_cheap = eager_on_cpu(input) or self.out_features <= _FEW_OUTPUTS
        if not (
            is_cheap and self.weight.dtype == torch.float32 and torch.is_autocast_enabled(input.device.type)
        ):
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())

    def loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
        """Return the cross-entropy of its logits, without holding them all at once."""
        return split_loss(self._local_loss, hidden, targets, soft)

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Return each target's log-probability, [tokens], with its gradient and without all the logits."""
        tokens = split_tokens(hidden)
        hidden, weight, bias, split, rows = self.projection(tokens.own(hidden))
        if temperature != 1:
            hidden, bias = hidden / temperature, None if bias is None else bias / temperature
        return tokens.gather(linear_log_probs(hidden, weight, bias, tokens.own(targets), split, rows))

    def projection(self, hidden: Tensor) -> Projection:
        """Return what this rank multiplies for its logits. Tensor parallelism overrides this."""
        rows = getattr(self, "lora", None)  # the rows of some tokens may train while the embedding is frozen
        added = AddedRows(rows.ids, rows.update) if rows and rows.is_on else None
        return Projection(hidden, self.weight, self.bias, None, added)

    def _local_loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None) -> TokenLoss:
        hidden, weight, bias, split, rows = self.projection(hidden)
        return linear_cross_entropy(
            hidden, weight, bias, targets, split=split, soft=soft, rows=rows, z_loss_weight=self.active_z_loss
        )


class Embedding(nn.Embedding):
    """An embedding that is not initialised."""

    def reset_parameters(self) -> None:
        """Do nothing: the weights are drawn or loaded later, once the layer is on its device."""

    def forward(self, input: Tensor) -> Tensor:
        """Look up the ids. The result is in fp32 even if the weight is kept in 16 bits."""
        return widen_rows(super().forward(input))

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
        """Drop out elements of `input` while training, and add `residual` if there is one."""
        return dropout(input, self.p if self.training else 0.0, residual)


class RMSNorm(nn.RMSNorm):
    """Root-mean-square normalisation with a learned scale, and a faster path on a CPU."""

    eps: float

    def __init__(self, dim: int, eps: float, offset: float = 0.0) -> None:
        """Gemma has an `offset` of one, which is added to the weight."""
        super().__init__(dim, eps)
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        """Normalise the last dimension, and scale it."""
        return rms_norm(x, self.gain, self.eps)

    @property
    def gain(self) -> Tensor:
        """What it multiplies the normalised values by."""
        return self.weight + self.offset if self.offset else self.weight


def make_norm(config: TransformerConfig, dim: int) -> nn.Module:
    """Build the kind of norm that the config names."""
    if config.norm == "layer":
        return nn.LayerNorm(dim, config.norm_eps, bias=config.norm_bias)
    return RMSNorm(dim, config.norm_eps, offset=float(config.norm == "offset_rms"))


def optional_norm(config: TransformerConfig, wanted: bool, dim: int | None = None) -> nn.Module:
    """Build a norm, by default of the hidden size, or if it is not `wanted` a module that does nothing."""
    return make_norm(config, dim or config.hidden) if wanted else nn.Identity()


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
        """Map [tokens, hidden] to the same shape, through the wider inner layer."""
        x = for_products(x)
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        gate, up = self.gate(x), self.up(x)
        return self.down(swiglu(gate, up) if self.activation is F.silu else self.activation(gate) * up)


def wave_angles(positions: Tensor, dim: int) -> Tensor:
    """Return the angles of sinusoidal encodings, [positions, dim / 2]."""
    return positions[:, None] * _SINUSOID_BASE ** -(torch.arange(0, dim, 2, device=positions.device) / dim)


def sinusoids(positions: Tensor, length: int, dim: int) -> Tensor:
    """Return fixed encodings (Vaswani et al., 2017) of positions below `length`, as [positions, dim].

    Sines and cosines alternate.
    """
    angles = wave_angles(torch.arange(length, device=positions.device), dim)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :dim].index_select(0, positions)
