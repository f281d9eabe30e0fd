"""Starting weights. Each tensor has its own stream, so none depends on which others exist."""

import torch
from torch import nn

from etude.model.layers import BranchOutput, OutputLayer
from etude.model.neighbours import attend_to_neighbours
from etude.model.networks import OwnNetwork
from etude.randomness import Stream

_CLASSIC_STD = 0.02


@torch.no_grad()
def initialise(network: OwnNetwork, scheme: str, stream: Stream) -> None:
    """Fill the tables and matrices by the scheme that `model.init` names. Norms start as built."""
    outputs = {id(module.weight) for module in network.modules() if isinstance(module, OutputLayer)}
    filled: set[int] = set()
    for name, module in network.named_modules():
        if not isinstance(module, nn.Linear | nn.Embedding):
            continue
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.zero_()
        if id(module.weight) not in filled:
            filled.add(id(module.weight))
            if scheme != "scaled":
                depth = 2 * network.architecture.layers if isinstance(module, BranchOutput) else 1
                std = _CLASSIC_STD / depth**0.5
            else:
                std = _scaled_std(module, is_output=id(module.weight) in outputs)
            module.weight.normal_(0, std, generator=torch.Generator().manual_seed(stream.fork(name).key))
    if scheme == "neighbours":
        attend_to_neighbours(network.transformer)


def _scaled_std(module: nn.Linear | nn.Embedding, is_output: bool) -> float:
    if isinstance(module, BranchOutput | OutputLayer):
        return 0.0
    if isinstance(module, nn.Embedding) and not is_output:
        return 1.0
    return module.weight.size(1) ** -0.5
