"""Parallel layouts: which can work, the nearest to one that cannot, and what FSDP gathers in 16 bits."""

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
    """Return how many ranks to start on this machine."""
    if parallel.processes:
        return parallel.processes
    fewest = parallel.tensor * parallel.expert
    if parallel.shard and device.type == "cuda":
        return max(1, torch.cuda.device_count() // fewest) * fewest
    return fewest


def check_layout(parallel: ParallelConfig, processes: int, architecture: TransformerConfig) -> None:
    """Raise if the model cannot be trained in this layout, and name the nearest that works."""
    if parallel.offload and not parallel.shard:
        raise ConfigError(
            "parallel.offload moves shards. The nearest layout that works adds parallel.shard=true."
        )
    asked = _Sizes(processes, parallel.tensor, parallel.expert)
    if problem := _find_problem(asked, architecture):
        # A count that the user or torchrun chose stands for the devices there are.
        follows = parallel.processes is None and processes == asked.tensor * asked.expert
        nearest = _nearest_valid(asked, architecture, follows)
        changed = [key for key in ("tensor", "expert") if getattr(nearest, key) != getattr(asked, key)]
        keys = " ".join(f"parallel.{key}={getattr(nearest, key)}" for key in changed)
        raise ConfigError(f"{problem}. The nearest layout that works has {keys}.")


def check_tensor_parallel(tensor: int, architecture: TransformerConfig) -> None:
    """Raise if the model cannot be run with `--tensor`, and name the nearest size that works."""
    asked = _Sizes(tensor, tensor, 1)
    if problem := _find_problem(asked, architecture):
        problem = problem.replace("parallel.tensor=", "--tensor ")
        nearest = _nearest_valid(asked, architecture, processes_follow=True)
        raise ConfigError(f"{problem}. The nearest that works is --tensor {nearest.tensor}.")


def list_valid_splits(
    processes: int, architecture: TransformerConfig, most_tensor: int
) -> list[tuple[int, int]]:
    """Return each pair of `parallel.tensor` and `parallel.expert` that works, the smallest first."""
    return [
        (tensor, expert)
        for tensor in range(1, most_tensor + 1)
        for expert in range(1, max(1, architecture.experts) + 1)
        if not _find_problem(_Sizes(processes, tensor, expert), architecture)
    ]


def describe_layout(parallel: ParallelConfig, processes: int, stored: bool = False) -> str:
    """Return the layout in words, which are none for one plain rank.

    A run's files hold the `stored` wording, which a resumed run compares with its own, so it must not change.
    """
    ranks, tensor, expert = processes // parallel.tensor, parallel.tensor, parallel.expert
    kind, copies = ("FSDP", "shards") if parallel.shard else ("DDP", "replicas")
    parts = [
        (ranks > 1, f"{kind} {ranks} ways", f"{ranks} {copies}"),
        (parallel.offload, "offloaded", "offloaded"),
        (tensor > 1, f"tensor parallel {tensor} ways", f"tensors split {tensor} ways"),
        (expert > 1, f"expert parallel {expert} ways", f"experts split {expert} ways"),
    ]
    return ", ".join(in_files if stored else shown for present, shown, in_files in parts if present)


def gather_dtype(shard: bool, compute_dtype: torch.dtype) -> torch.dtype | None:
    """Return the dtype that FSDP gathers a block's matrices in, or None to gather them as they are stored.

    Autocast would round them to 16 bits anyway, and from gathered fp32 weights it would keep those copies for
    the whole model, on every rank, until the backward pass. All that autocast leaves in fp32 stays so, and is
    gathered once a pass with the root: the embeddings and heads, so that a tied embedding's two gradients add
    up in fp32, and the blocks' norms and routers.
    """
    return compute_dtype if shard and compute_dtype != torch.float32 else None


def rounds_frozen_weights(device_type: str, compute_dtype: torch.dtype, splits_weights: bool) -> bool:
    """Return whether frozen matrices are rounded to the dtype of the passes once, and not in each of them.

    What they were saved as then stays in host memory, which on a CPU would save nothing. Shards stay as they
    are, since checkpoints are written from them.
    """
    return device_type == "cuda" and compute_dtype != torch.float32 and not splits_weights


def fp32_layers(block: nn.Module) -> list[nn.Module]:
    """Return the small layers of a block that must not be rounded: routers, and norms and their like."""
    layers: list[nn.Module] = []
    for module in block.modules():
        parameters = list(module.parameters())
        is_leaf = next(module.children(), None) is None
        if isinstance(module, SparseMLP):
            layers.append(module.router)
        elif is_leaf and parameters and all(parameter.ndim < 2 for parameter in parameters):
            layers.append(module)
    return layers


def _find_problem(sizes: _Sizes, architecture: TransformerConfig) -> str | None:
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


def _nearest_valid(asked: _Sizes, architecture: TransformerConfig, processes_follow: bool) -> _Sizes:
    """Return the nearest layout that works, which never takes more ranks."""
    most = asked.processes
    candidates = [
        _Sizes(tensor * expert if processes_follow else most, tensor, expert)
        for tensor in range(1, most + 1)
        for expert in range(1, most // tensor + 1)
    ]
    working = [sizes for sizes in candidates if not _find_problem(sizes, architecture)]
    return min(working, key=lambda sizes: abs(sizes.tensor - asked.tensor) + abs(sizes.expert - asked.expert))
