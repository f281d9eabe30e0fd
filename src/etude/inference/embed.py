"""Texts as vectors."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from etude.data.tokenizer import Tokenizer
from etude.errors import InputError, suggest
from etude.inference.batches import by_length
from etude.inference.label import encoded_for
from etude.model.inputs import Inputs
from etude.model.networks import Network
from etude.observer import Observer

Vectors = NDArray[np.float32]

POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda states: states.mean(dim=0),
    "first": lambda states: states[0].clone(),
    "last": lambda states: states[-1].clone(),
    "max": lambda states: states.amax(dim=0),
    "none": lambda states: states,
}
_LONGEST_BY_DEFAULT = 2048


def check_pooling(pooling: str) -> None:
    if pooling not in POOLINGS:
        raise InputError(f"There is no pooling {pooling}. {suggest(pooling, POOLINGS)}")


@torch.no_grad()
def embed(
    network: Network,
    tokenizer: Tokenizer,
    rows: Sequence[Sequence[str]],
    observer: Observer,
    *,
    pooling: str = "mean",
    layer: int = -1,
    normalize: bool = False,
    context: int | None = None,
) -> list[Vectors]:
    """For each text or pair: [hidden], or unpooled, [tokens, hidden]. Layer 0 is the embeddings."""
    check_pooling(pooling)
    architecture, device = network.architecture, network.device
    if not -architecture.layers - 1 <= layer <= architecture.layers:
        raise InputError(f"layer is {layer}, but the model has 0 (the embeddings) to {architecture.layers}.")
    if context is not None and not 1 <= context <= architecture.context:
        raise InputError(f"context is {context}, but the model reads at most {architecture.context}.")
    encoded = encoded_for(
        tokenizer, rows, context or min(architecture.context, _LONGEST_BY_DEFAULT), observer
    )
    lengths, vectors = [len(row.ids) for row in encoded], {}
    for batch in by_length(lengths, device, observer):
        inputs = Inputs.of([encoded[index] for index in batch], architecture.causal).to(device)
        states = network.states(inputs, layer % (architecture.layers + 1)).float().cpu()
        for index, own in zip(batch, states.split([lengths[index] for index in batch]), strict=True):
            pooled = POOLINGS[pooling](own)
            vectors[index] = (F.normalize(pooled, dim=-1) if normalize else pooled).numpy()
    return [vectors[index] for index in range(len(rows))]
