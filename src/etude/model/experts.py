"""The mixture of experts that may replace a block's MLP: a router, the experts, and its losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from etude.model.config import TransformerConfig
from etude.model.layers import ACTIVATIONS, OutputLayer
from etude.model.layout import Layout
from etude.ops.linear import linear
from etude.utils.dtensor import local_shard

_MIN_CAPACITY = 4  # tokens that an expert may always take from a sequence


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
        return torch.cat(list(map(linear, x.split(counts), local_shard(self.weight).unbind(), biases)))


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
