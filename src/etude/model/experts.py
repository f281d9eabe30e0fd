"""The mixture of experts that may replace a block's MLP: a router, the experts, and its losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from etude.model.config import TransformerConfig
from etude.model.layers import ACTIVATIONS, OutputLayer
from etude.model.layout import Layout
from etude.model.token_split import UNSPLIT, TokenSplit
from etude.ops.grouped import Groups, grouped_linear, has_grouped_kernel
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
    """A linear layer for each expert. It takes the tokens sorted by expert, in `Groups`."""

    is_stack = True

    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(experts, outputs)) if bias else None

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        """Apply each expert's layer to its run of the rows of `x`."""
        return grouped_linear(x, local_shard(self.weight), local_shard(self.bias), groups)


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

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        """Apply each expert to its tokens. They come sorted by expert, in these `groups`."""
        inner = self.up(x, groups)
        if self.gate is None:
            return self.down(self.activation(inner), groups)
        return self.down(self.activation(self.gate(x, groups)) * inner, groups)


class SparseMLP(nn.Module):
    """A router and its experts."""

    needs_sizes_on_host = False  # whether `run_experts` reads how many tokens each expert has

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.architecture = config
        self.router = OutputLayer(config.hidden, config.experts, bias=False)
        self.experts = Experts(config)

    def forward(self, x: Tensor, layout: Layout, split: TokenSplit = UNSPLIT) -> tuple[Tensor, RouterLosses]:
        """Return the gated sum of each token's experts, and the router's losses.

        `x` has this rank's tokens of the `split`. Balance and capacity are of whole rows, so it routes all.
        """
        count, per_token = self.architecture.experts, self.architecture.experts_per_token
        with torch.autocast(x.device.type, enabled=False):
            logits = split.gather(self.router(x.to(self.router.weight.dtype)))  # [tokens, experts]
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
        outputs = self.dispatch(x, split.own(chosen))
        return (outputs * split.own(gates)[..., None]).sum(dim=1).to(outputs.dtype), losses

    def dispatch(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Return each chosen expert's output, [tokens, per_token, hidden]. A dropped choice gives zeros."""
        tokens, per_token = chosen.shape
        count, choices = self.architecture.experts, chosen.flatten()
        experts, order = choices.sort(stable=True)  # a dropped choice is marked as the expert after the last
        stays_on_device = not self.needs_sizes_on_host and has_grouped_kernel(x.device)
        if stays_on_device:  # the host cannot cut off the dropped choices, so the last expert runs on them
            x, every = x.bfloat16(), torch.arange(count, device=x.device)
            ends = torch.searchsorted(experts.clamp_max(count - 1), every, right=True, out_int32=True)
            groups = Groups(ends, len(order))
        else:  # on a GPU, `bincount` would wait more than once
            groups = Groups.of(choices.cpu().bincount(minlength=count + 1)[:-1].tolist(), x.device)
            order = order[: groups.rows]
        # With a copy for each choice no index repeats, so gradients add in the same order on any device.
        copies = x[:, None].expand(-1, per_token, -1).flatten(0, 1)
        outputs = self.run_experts(copies.index_select(0, order), groups)
        if stays_on_device and self.training and self.architecture.expert_capacity:
            outputs = outputs.masked_fill(experts[:, None] == count, 0)
        return outputs.new_zeros(copies.shape).index_copy(0, order, outputs).view(tokens, per_token, -1)

    def run_experts(self, x: Tensor, groups: Groups) -> Tensor:
        """Apply the experts to the sorted tokens. Expert parallelism overrides this."""
        return self.experts(x, groups)

    def _overflowing(self, choices: Tensor, layout: Layout) -> Tensor:
        """Mark the [tokens, experts] past capacity. Earlier tokens go first, so later ones affect none."""
        even_share = choices.sum(dim=(1, 2), keepdim=True) / self.architecture.experts
        capacity = (even_share * self.architecture.expert_capacity).ceil().clamp_min(_MIN_CAPACITY)
        return layout.unpad(choices.cumsum(dim=1) > capacity)


def find_routers(root: nn.Module) -> set[OutputLayer]:
    """Return the router of each mixture of experts within `root`."""
    return {module.router for module in root.modules() if isinstance(module, SparseMLP)}
