"""Which layouts can work, and the nearest one to any that cannot.

Which weights FSDP gathers in 16 bits.

A block's matrices are: autocast would round them to 16 bits anyway, and from gathered fp32 weights it would
keep those copies for the whole model, on every rank, until the backward pass. All that autocast leaves in
fp32 stays so, and is gathered once a pass with the root: the embeddings and heads, so that a tied table's
two gradients add up in fp32, and the blocks' norms and routers.
"""

from typing import NamedTuple

import torch
from torch import nn

from etude.config.schema import BACKEND_FAMILY, ParallelConfig
from etude.errors import ConfigError
from etude.model.config import TransformerConfig
from etude.model.experts import SparseMLP


class _Sizes(NamedTuple):
    processes: int
    tensor: int
    expert: int


def process_count(parallel: ParallelConfig, device: torch.device) -> int:
    """How many to start on this machine."""
    if parallel.processes:
        return parallel.processes
    fewest = parallel.tensor * parallel.expert
    return (
        max(1, torch.cuda.device_count() // fewest) * fewest
        if parallel.shard and device.type == "cuda"
        else fewest
    )


def check_layout(parallel: ParallelConfig, processes: int, architecture: TransformerConfig) -> None:
    if parallel.offload and not parallel.shard:
        raise ConfigError(
            "parallel.offload moves shards. The nearest layout that works adds parallel.shard=true."
        )
    asked = _Sizes(processes, parallel.tensor, parallel.expert)
    if fault := _fault(asked, architecture):
        # A count that the user or torchrun chose stands for the devices there are.
        follows = parallel.processes is None and processes == asked.tensor * asked.expert
        nearest = _nearest(asked, architecture, follows)
        keys = f"parallel.tensor={nearest.tensor}" * (nearest.tensor != asked.tensor)
        keys += f" parallel.expert={nearest.expert}" * (nearest.expert != asked.expert)
        raise ConfigError(f"{fault}. The nearest layout that works has {keys.strip()}.")


def check_tensor_parallel(tensor: int, architecture: TransformerConfig) -> None:
    """For a model that is only run."""
    asked = _Sizes(tensor, tensor, 1)
    if fault := _fault(asked, architecture):
        fault = fault.replace("parallel.tensor=", "--tensor ")
        raise ConfigError(
            f"{fault}. The nearest that works is --tensor {_nearest(asked, architecture, True).tensor}."
        )


def list_valid_splits(
    processes: int, architecture: TransformerConfig, most_tensor: int
) -> list[tuple[int, int]]:
    """Each `parallel.tensor` with each `parallel.expert`, the smallest first."""
    return [
        (tensor, expert)
        for tensor in range(1, most_tensor + 1)
        for expert in range(1, max(1, architecture.experts) + 1)
        if not _fault(_Sizes(processes, tensor, expert), architecture)
    ]


def describe_layout(parallel: ParallelConfig, processes: int) -> str:
    replicas = processes // parallel.tensor
    parts = {
        f"{replicas} {'shards' if parallel.shard else 'replicas'}": replicas > 1,
        "offloaded": parallel.offload,
        f"tensors split {parallel.tensor} ways": parallel.tensor > 1,
        f"experts split {parallel.expert} ways": parallel.expert > 1,
    }
    return ", ".join(text for text, present in parts.items() if present)


def _fault(sizes: _Sizes, architecture: TransformerConfig) -> str | None:
    processes, tensor, expert = sizes
    if tensor > 1 and architecture.family == BACKEND_FAMILY:
        return f"parallel.tensor={tensor}: a model on the transformers backend cannot have its layers split"
    for count, what in ((architecture.heads, "heads"), (architecture.kv_heads, "key and value heads")):
        if count % tensor:
            return f"parallel.tensor={tensor} does not divide the model's {count} {what}"
    if expert > 1 and not architecture.experts:
        return f"parallel.expert={expert}, but the model has no experts; model.experts gives it some"
    if architecture.experts % expert:
        return f"parallel.expert={expert} does not divide the model's {architecture.experts} experts"
    if processes % (tensor * expert):
        keys = [
            f"parallel.{key}={size}" for key, size in (("tensor", tensor), ("expert", expert)) if size > 1
        ]
        return f"{' with '.join(keys)} needs a multiple of {tensor * expert} processes, not {processes}"
    return None


def _nearest(asked: _Sizes, architecture: TransformerConfig, processes_follow: bool) -> _Sizes:
    """It never takes more processes."""
    most = asked.processes
    working = [
        sizes
        for tensor in range(1, most + 1)
        for expert in range(1, most // tensor + 1)
        if not _fault(
            sizes := _Sizes(tensor * expert if processes_follow else most, tensor, expert), architecture
        )
    ]
    return min(working, key=lambda sizes: abs(sizes.tensor - asked.tensor) + abs(sizes.expert - asked.expert))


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
