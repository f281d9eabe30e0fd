"""Starting weights. Each tensor has its own stream, so none depends on which others exist."""

from functools import partial

import torch
from torch import Tensor, nn

from etude.model.deferred import defer
from etude.model.experts import SparseMLP, StackedBranchOutput
from etude.model.layers import BranchOutput, OutputLayer
from etude.model.neighbours import attend_to_neighbours
from etude.model.networks import OwnNetwork
from etude.randomness import Stream

_CLASSIC_STD = 0.02
_BRANCH_OUTPUTS = (BranchOutput, StackedBranchOutput)


def initialise(network: OwnNetwork, scheme: str, stream: Stream) -> None:
    """Give each parameter of an unfilled network its source, by the scheme that `model.init` names."""
    outputs = {id(module.weight) for module in network.modules() if isinstance(module, OutputLayer)}
    routers = {id(module.router.weight) for module in network.modules() if isinstance(module, SparseMLP)}
    tables = network.transformer.embeddings
    # Where rotation tells positions apart from the start, random tables would only be noise.
    spare = (tables.positions, tables.spans) if network.architecture.rotary_places else ()
    for name, parameter in network.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = network.get_submodule(path)
        if leaf == "bias" or parameter.ndim == 1:
            defer(parameter, partial(torch.zeros if leaf == "bias" else torch.ones, parameter.shape))
            continue
        if id(parameter) in routers:
            std = _CLASSIC_STD
        elif scheme == "scaled":
            std = (
                0.0
                if module in spare
                else _scaled_std(module, parameter.size(-1), is_output=id(parameter) in outputs)
            )
        else:
            depth = 2 * network.architecture.layers if isinstance(module, _BRANCH_OUTPUTS) else 1
            std = _CLASSIC_STD / depth**0.5
        defer(parameter, partial(_normal, parameter.shape, std, stream.fork(path)))
    if scheme == "neighbours":
        attend_to_neighbours(network.transformer)


def _scaled_std(module: nn.Module, inputs: int, is_output: bool) -> float:
    if isinstance(module, (*_BRANCH_OUTPUTS, OutputLayer)):
        return 0.0
    if isinstance(module, nn.Embedding) and not is_output:
        return 1.0
    return inputs**-0.5


def _normal(shape: torch.Size, std: float, stream: Stream) -> Tensor:
    return torch.empty(shape).normal_(0, std, generator=torch.Generator().manual_seed(stream.key))
