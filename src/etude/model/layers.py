"""The transformer's smallest modules, up to the MLP and the mixture of experts that may take its place.

Their weights start empty: `initialise` or a checkpoint fills them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.config import TransformerConfig
from etude.model.layout import Layout
from etude.ops.cross_entropy import AddedRows, SoftTargets, TokenLoss, linear_cross_entropy
from etude.ops.dispatch import eager_on_cpu
from etude.ops.layers import dropout, gelu_tanh, linear, plain_linear, rms_norm, widen_rows
from etude.utils.dtensor import local_shard

_SINUSOID_BASE = 10000.0
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # by their names in `transformers`
    "gelu": F.gelu,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
}
_MIN_CAPACITY = 4  # tokens that an expert may always take from a sequence


class Linear(nn.Linear):
    """A linear layer that is not initialised, and has a faster path on a CPU."""

    def reset_parameters(self) -> None:
        """Do nothing: the weights are drawn or loaded later, once the layer is on its device."""

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features]."""
        return linear(input, self.weight, self.bias)


class BranchOutput(Linear):
    """The last projection of a residual branch."""


class OutputLayer(Linear):
    """A head's last projection, which scores each class or token."""

    is_output = True

    def loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
        """Return the cross-entropy of its logits, without holding them all at once."""
        rows = getattr(self, "lora", None)  # the rows of some tokens may train while the embedding is frozen
        added = rows and AddedRows(rows.ids, rows.update)
        return linear_cross_entropy(hidden, self.weight, self.bias, targets, soft=soft, rows=added)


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
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class RouterLosses(NamedTuple):
    """One router's auxiliary losses and load, summed over the tokens. No row affects another's part."""

    balance: Tensor  # the load-balancing loss, which each token takes from its own sequence
    z: Tensor  # the router's z-loss
    load: Tensor  # [experts + 1]: how often each was chosen, then how many choices were dropped


def router_losses(logits: Tensor, probabilities: Tensor, chosen: Tensor, layout: Layout) -> RouterLosses:
    """Return the losses of a router with these [tokens, experts] scores, before any choice is dropped."""
    loads = _mark_choices(logits, chosen, layout).sum(dim=1)
    balance = logits.size(1) * (loads / loads.sum(dim=1, keepdim=True) * layout.pad(probabilities).sum(dim=1))
    load = torch.cat([loads.sum(dim=0), loads.new_zeros(1)])
    return RouterLosses(balance.sum(), logits.logsumexp(dim=1).square().sum(), load)


def _mark_choices(logits: Tensor, chosen: Tensor, layout: Layout) -> Tensor:
    """Turn [tokens, per_token] of indices into [rows, width, experts] of ones and zeros."""
    return layout.pad(torch.zeros_like(logits).scatter_(1, chosen, 1.0))


class StackedLinear(nn.Module):
    """A linear layer for each expert. It takes the tokens sorted by expert, and `counts` for each."""

    is_stack = True

    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(experts, outputs)) if bias else None

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        """Apply each expert's layer to its consecutive `counts[expert]` rows of `x`."""
        # Idle experts run too, so that all ranks have the same gradients.
        biases = [None] * len(counts) if self.bias is None else local_shard(self.bias).unbind()
        return torch.cat(list(map(plain_linear, x.split(counts), local_shard(self.weight).unbind(), biases)))


class StackedBranchOutput(StackedLinear):
    """The last projection of each expert."""


class Experts(nn.Module):
    """The MLPs of all the experts."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        count, hidden, bias = config.experts, config.hidden, config.mlp_bias
        ffn = config.expert_ffn or config.ffn
        self.gate = StackedLinear(count, hidden, ffn, bias) if config.gated_mlp else None
        self.up = StackedLinear(count, hidden, ffn, bias)
        self.down = StackedBranchOutput(count, ffn, hidden, bias)
        self.activation = ACTIVATIONS[config.activation]

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        """Apply each expert to its tokens. They come sorted by expert, and each expert has `counts`."""
        inner = self.up(x, counts)
        if self.gate is None:
            return self.down(self.activation(inner), counts)
        return self.down(self.activation(self.gate(x, counts)) * inner, counts)


class SparseMLP(nn.Module):
    """A router and its experts."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.architecture = config
        self.router = OutputLayer(config.hidden, config.experts, bias=False)
        self.experts = Experts(config)

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, RouterLosses]:
        """Return the gated sum of each token's experts, and the router's losses."""
        count, per_token = self.architecture.experts, self.architecture.experts_per_token
        with torch.autocast(x.device.type, enabled=False):
            logits = self.router(x.to(self.router.weight.dtype))  # [tokens, experts]
        probabilities = logits.softmax(dim=1)
        gates, chosen = probabilities.topk(per_token)  # [tokens, per_token]
        if self.architecture.normalise_gates:
            total = gates.sum(dim=1, keepdim=True)
            gates = gates / (total if per_token > 1 else total.detach())  # or one gate would have no gradient
        losses = router_losses(logits, probabilities, chosen, layout)
        if self.training and self.architecture.expert_capacity:
            overflowing = self._overflowing(_mark_choices(logits, chosen, layout), layout)
            chosen = chosen.masked_fill(overflowing.gather(1, chosen), count)
            losses.load[count] = (chosen == count).sum()
        outputs = self.dispatch(x, chosen)
        return (outputs * gates[..., None]).sum(dim=1).to(outputs.dtype), losses

    def dispatch(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Return each chosen expert's output, [tokens, per_token, hidden]. A dropped choice gives zeros."""
        tokens, per_token = chosen.shape
        # A dropped choice is marked as the expert after the last.
        counts = chosen.flatten().bincount(minlength=self.architecture.experts + 1)[:-1].tolist()
        order = chosen.flatten().argsort(stable=True)[: sum(counts)]
        # With a copy for each choice no index repeats, so gradients add in the same order on any device.
        copies = x[:, None].expand(-1, per_token, -1).flatten(0, 1)
        outputs = self.run_experts(copies.index_select(0, order), counts)
        return outputs.new_zeros(copies.shape).index_copy(0, order, outputs).view(tokens, per_token, -1)

    def run_experts(self, x: Tensor, counts: list[int]) -> Tensor:
        """Apply the experts to the sorted tokens. Expert parallelism overrides this."""
        return self.experts(x, counts)

    def _overflowing(self, choices: Tensor, layout: Layout) -> Tensor:
        """Mark the [tokens, experts] past capacity. Earlier tokens go first, so later ones affect none."""
        even_share = choices.sum(dim=(1, 2), keepdim=True) / self.architecture.experts
        capacity = (even_share * self.architecture.expert_capacity).ceil().clamp_min(_MIN_CAPACITY)
        return layout.unpad(choices.cumsum(dim=1) > capacity)


def wave_angles(positions: Tensor, dim: int) -> Tensor:
    """Return the angles of sinusoidal encodings, [positions, dim / 2]."""
    return positions[:, None] * _SINUSOID_BASE ** -(torch.arange(0, dim, 2, device=positions.device) / dim)


def sinusoids(positions: Tensor, length: int, dim: int) -> Tensor:
    """Return fixed encodings (Vaswani et al., 2017) of positions below `length`, as [positions, dim].

    Sines and cosines alternate.
    """
    angles = wave_angles(torch.arange(length, device=positions.device), dim)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :dim].index_select(0, positions)
