"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from etude.model.experts import SparseMLP
from etude.ops.collectives import all_to_all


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

    def run_experts(self, x: Tensor, counts: list[int]) -> Tensor:
        leaving = torch.tensor(counts).view(dist.get_world_size(self.group), -1)  # [ranks, experts each]
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.group)
        sent, received = leaving.sum(dim=1).tolist(), arriving.sum(dim=1).tolist()
        experts = torch.arange(arriving.size(1)).repeat(len(arriving))
        expert_of_token = experts.repeat_interleave(arriving.flatten())
        order = expert_of_token.argsort(stable=True).to(x.device)
        tokens = all_to_all(self.group, x, sent, received).index_select(0, order)
        outputs = self.experts(tokens, arriving.sum(dim=0).tolist())
        return all_to_all(self.group, outputs.index_select(0, order.argsort()), received, sent)
