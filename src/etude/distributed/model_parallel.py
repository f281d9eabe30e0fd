"""Tensor parallelism and expert parallelism.

Under tensor parallelism each rank holds some heads, some of each MLP and some of the vocabulary. The weights
are DTensors, but the layers compute on plain local shards, so the tuned kernels still apply. Between blocks
every rank has the whole hidden state.

Under expert parallelism each rank holds some of a layer's experts, and tokens travel to them.
"""

import math
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from etude.distributed.device import fork_generators
from etude.model.attention import Attention, QueriesAndKeys
from etude.model.experts import Experts, SparseMLP, StackedLinear
from etude.model.layers import MLP, Embedding, Linear, OutputLayer, Projection, RMSNorm
from etude.model.networks import find_networks
from etude.ops.collectives import all_to_all, copy_to_group, max_over_group, sum_over_group
from etude.ops.cross_entropy import VocabularySplit
from etude.ops.grouped import Groups, add_biases, grouped_linear
from etude.ops.layers import rms_norm
from etude.ops.linear import linear
from etude.ops.storage import NF4_BLOCK, full_shape, is_nf4, widen_rows
from etude.utils.dtensor import is_sharded_along, local_shard, local_slices

Split = Literal["column", "row", "vocabulary"]  # a rank has some of a layer's outputs, inputs or tokens


def find_split_layers(root: nn.Module, size: int = 1) -> dict[Any, Split]:
    """Return the layers that tensor parallelism divides between `size` ranks, and how it divides each."""
    splittable = (network for network in find_networks(root) if network.capabilities.tensor_parallel)
    vocabulary = {tensor for network in splittable for tensor in network.vocabulary_tensors()}
    splits: dict[Any, Split] = {}
    for module in root.modules():
        # A second network, such as a small generator, may have too few heads to divide.
        if type(module) is Attention and module.key.out_features // module.head_dim % size == 0:
            splits |= dict.fromkeys((module.query, module.key, module.value, module.distance), "column")
            splits[module.output] = "row"
        elif isinstance(module, MLP | Experts):
            splits |= {module.gate: "column", module.up: "column", module.down: "row"}
        elif isinstance(module, Embedding | OutputLayer) and module.weight in vocabulary:
            splits[module] = "vocabulary"
    return {layer: split for layer, split in splits.items() if layer is not None}


def apply_tensor_parallel(root: nn.Module, group: Any) -> dict[Tensor, int]:
    """Convert the layers to work on shards. Return the dimension to shard each of their weights on."""
    shard_dims: dict[Tensor, int] = {}
    splits = find_split_layers(root, dist.get_world_size(group))

    def convert(module: nn.Module, kind: type[nn.Module], **dims: int) -> None:
        module.__class__, module.group = kind, group
        for name, parameter in module.named_parameters(recurse=False):
            # NF4's blocks cannot be cut, so if they do not divide evenly, each rank keeps them all.
            by_blocks = is_nf4(parameter) and dims.get(name) == parameter.ndim - 2
            if name in dims and not (by_blocks and parameter.size(-2) % dist.get_world_size(group)):
                shard_dims[parameter] = dims[name]

    for layer, split in splits.items():
        lora: Any = getattr(layer, "lora", None)
        if split == "vocabulary":
            kind = VocabParallelEmbedding if isinstance(layer, Embedding) else VocabParallelOutput
            convert(layer, kind, weight=0, bias=0)
        elif isinstance(layer, StackedLinear) and split == "column":  # dimension 0 has the experts
            shard_dims |= dict.fromkeys(layer.parameters(recurse=False), 1)
            if lora is not None:
                convert(lora.down, ReplicatedStackedLinear)
                shard_dims[lora.up.weight] = 1
        elif isinstance(layer, StackedLinear):
            convert(layer, RowParallelStackedLinear, weight=2)
            if lora is not None:
                convert(lora.down, RowParallelStackedLinear, weight=2)
        elif split == "column":
            convert(layer, ColumnParallelLinear, weight=0, bias=0)
            if lora is not None:
                convert(lora.down, ReplicatedLinear)
                convert(lora.up, ColumnParallelLinear, weight=0)
        else:
            convert(layer, RowParallelLinear, weight=1)
            if lora is not None:
                convert(lora.down, RowParallelLinear, weight=1)

    for module in root.modules():
        if isinstance(module, Attention) and module.output in splits:
            convert(module, HeadParallelAttention)
            for norm in (module.query_norm, module.key_norm):
                if isinstance(norm, RMSNorm):
                    convert(norm, ProjectionParallelNorm if module.norms_span_heads else HeadParallelNorm)
        elif isinstance(module, MLP | Experts):
            module.register_forward_pre_hook(lambda _, inputs: (copy_to_group(group, inputs[0]), *inputs[1:]))
        elif isinstance(module, SparseMLP):
            # Ranks that routed differently would add different tokens' outputs together.
            module.router.register_forward_hook(lambda _, inputs, logits: max_over_group(group, logits))
    return shard_dims


@torch.no_grad()
def reconcile_gradients(root: nn.Module, group: Any) -> None:
    """Make the ranks agree on the gradients of unsharded weights.

    On GPUs their last bits may differ, and the copies would drift apart.
    """
    whole = (parameter for parameter in root.parameters() if not is_sharded_along("tensor", parameter))
    if grads := [local_shard(parameter.grad) for parameter in whole if parameter.grad is not None]:
        flat = max_over_group(group, torch.cat([grad.flatten() for grad in grads]))
        for grad, values in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(values.view_as(grad))


class HeadParallelAttention(Attention):
    """Attention over this rank's heads."""

    group: Any

    def forward(self, x: Tensor, *others: Any) -> tuple[Tensor, QueriesAndKeys | None]:
        x = copy_to_group(self.group, x)
        if not (self.training and self.dropout):
            return super().forward(x, *others)
        # Other heads need other masks, while all later dropout must stay the same on every rank.
        with fork_generators(dist.get_rank(self.group), x.device):
            return super().forward(x, *others)

    def local_heads(self, values: Tensor) -> Tensor:
        parts = copy_to_group(self.group, values).chunk(dist.get_world_size(self.group), dim=1)
        return parts[dist.get_rank(self.group)]

    def gather_heads(self, x: Tensor) -> Tensor:
        before, size = dist.get_rank(self.group) * x.size(1), dist.get_world_size(self.group) * x.size(1)
        return sum_over_group(self.group, F.pad(x, (0, 0, before, size - before - x.size(1))))


class HeadParallelNorm(RMSNorm):
    """A query or key norm, whose one weight gets gradients from every rank's heads."""

    group: Any

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, copy_to_group(self.group, self.gain), self.eps)


class ProjectionParallelNorm(RMSNorm):
    """A query or key norm that spans all the heads, of which this rank has some."""

    group: Any

    def forward(self, x: Tensor) -> Tensor:
        group, wide = self.group, x.float()
        squares = copy_to_group(group, sum_over_group(group, wide.square().sum(dim=-1, keepdim=True)))
        gain = copy_to_group(group, self.gain).chunk(dist.get_world_size(group))[dist.get_rank(group)]
        return (wide * (squares / len(self.gain) + self.eps).rsqrt() * gain).to(x.dtype)


class ColumnParallelLinear(Linear):
    """A linear layer that computes this rank's share of the outputs."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, local_shard(self.weight), local_shard(self.bias))


class ReplicatedLinear(Linear):
    """A layer that is whole on every rank and feeds a column-parallel one, so its gradients are summed."""

    group: Any

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, copy_to_group(self.group, self.weight))


class ReplicatedStackedLinear(StackedLinear):
    """A `ReplicatedLinear` for a stack of experts."""

    group: Any

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        return grouped_linear(x, copy_to_group(self.group, local_shard(self.weight)), None, groups)


class RowParallelLinear(Linear):
    """A linear layer that takes this rank's share of the inputs, and sums its outputs over the ranks."""

    group: Any

    def forward(self, input: Tensor) -> Tensor:
        total = sum_over_group(self.group, linear(*_own_columns(self, input), None))
        return total if self.bias is None else total + self.bias.to(total.dtype)


class RowParallelStackedLinear(StackedLinear):
    """A `RowParallelLinear` for a stack of experts."""

    group: Any

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        total = sum_over_group(self.group, grouped_linear(*_own_columns(self, x), None, groups))
        return total if self.bias is None else add_biases(total, local_shard(self.bias), groups)


def _own_columns(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input and the weight of this rank's part of a row-parallel product.

    Of an NF4 weight that is whole, it takes the blocks that the input reaches, and pads the input to them.
    """
    weight = local_shard(layer.weight)
    if not is_nf4(weight) or is_sharded_along("tensor", layer.weight):
        return x, weight
    share = math.ceil(full_shape(weight)[-1] / dist.get_world_size(layer.group))
    first, before = divmod(share * dist.get_rank(layer.group), NF4_BLOCK)
    x = F.pad(x, (before, -(before + x.size(-1)) % NF4_BLOCK))
    return x, weight.narrow(-2, first, x.size(-1) // NF4_BLOCK)


def _vocabulary_split(layer: Any) -> VocabularySplit:
    return VocabularySplit(layer.group, local_slices(layer.weight)[0], len(layer.weight))


class VocabParallelEmbedding(Embedding):
    """An embedding that holds this rank's share of the vocabulary."""

    group: Any

    def forward(self, input: Tensor) -> Tensor:
        """Look up the ids that this rank holds, give zeros for the others, and all-reduce."""
        rows, here = _vocabulary_split(self).locate(input)
        vectors = widen_rows(F.embedding(rows, local_shard(self.weight)))
        return sum_over_group(self.group, vectors * here[..., None])


class VocabParallelOutput(OutputLayer):
    """An output layer that holds this rank's share of the vocabulary. Only `forward` gathers the logits."""

    group: Any

    def forward(self, input: Tensor) -> Tensor:
        _, ids, size = _vocabulary_split(self)
        own = linear(copy_to_group(self.group, input), local_shard(self.weight), local_shard(self.bias))
        return sum_over_group(self.group, F.pad(own, (ids.start, size - ids.stop)))

    def projection(self, hidden: Tensor) -> Projection:
        hidden, _, _, _, rows = super().projection(copy_to_group(self.group, hidden))
        rows = rows and rows._replace(update=copy_to_group(self.group, rows.update))
        return Projection(
            hidden, local_shard(self.weight), local_shard(self.bias), _vocabulary_split(self), rows
        )


def find_split_experts(root: nn.Module) -> dict[SparseMLP, nn.Module]:
    """Return each sparse layer with its part that expert parallelism divides between the ranks."""
    return {module: module.experts for module in root.modules() if isinstance(module, SparseMLP)}


def apply_expert_parallel(root: nn.Module, group: Any) -> list[nn.Module]:
    """Convert the sparse layers. Return the modules whose weights to shard on their first dimension."""
    experts = find_split_experts(root)
    for layer in experts:
        layer.__class__, layer.group = ExpertParallelMLP, group
    return list(experts.values())


class ExpertParallelMLP(SparseMLP):
    """A mixture of experts that sends each token to its expert's rank, and the result back."""

    group: Any
    needs_sizes_on_host = True

    def run_experts(self, x: Tensor, groups: Groups) -> Tensor:
        leaving = torch.tensor(groups.sizes).view(dist.get_world_size(self.group), -1)  # [ranks, experts]
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.group)
        sent, received = leaving.sum(dim=1).tolist(), arriving.sum(dim=1).tolist()
        experts = torch.arange(arriving.size(1), device=x.device).repeat(len(arriving))
        repeats = arriving.flatten().to(x.device, non_blocking=True)
        order = experts.repeat_interleave(repeats, output_size=sum(received)).argsort(stable=True)
        tokens = all_to_all(self.group, x, sent, received).index_select(0, order)
        outputs = self.experts(tokens, Groups.of(arriving.sum(dim=0).tolist(), x.device))
        return all_to_all(self.group, outputs.index_select(0, order.argsort()), received, sent)
