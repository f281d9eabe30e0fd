"""Which weights FSDP gathers in 16 bits.

A block's matrices are: autocast would round them to 16 bits anyway, and from gathered fp32 weights it would
keep those copies for the whole model, on every rank, until the backward pass. All that autocast leaves in
fp32 stays so, and is gathered once a pass with the root: the embeddings and heads, so that a tied table's
two gradients add up in fp32, and the blocks' norms and routers.
"""

import torch
from torch import nn

from etude.model.experts import SparseMLP


def gather_dtype(shard: bool, compute_dtype: torch.dtype) -> torch.dtype | None:
    """The dtype of a block's gathered matrices, or None if they are gathered as they are stored."""
    return compute_dtype if shard and compute_dtype != torch.float32 else None


def fp32_layers(block: nn.Module) -> list[nn.Module]:
    """The small layers of a block that must not be rounded: routers, and those with no matrix, as norms."""
    layers: list[nn.Module] = []
    for module in block.modules():
        parameters = list(module.parameters())
        is_leaf = next(module.children(), None) is None
        if isinstance(module, SparseMLP):
            layers.append(module.router)
        elif is_leaf and parameters and all(parameter.ndim < 2 for parameter in parameters):
            layers.append(module)
    return layers
