"""Texts and recordings as vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from etude.data.columns import Asked, text_columns
from etude.data.rows import Row
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError, suggest
from etude.inference.batches import by_length
from etude.inference.label import encoded_for
from etude.inference.listen import check_text, chunk_states, clips_in, frame_states, mean_state, usable
from etude.model.architecture import Architecture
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
ALL = "all"
_LONGEST_BY_DEFAULT = 2048


def depths_named(layer: int | str, architecture: Architecture) -> list[int]:
    """Layer 0 is the embeddings, and -1 the last."""
    count = architecture.layers + 1
    if layer == ALL:
        return list(range(count))
    if isinstance(layer, str) or not -count <= layer < count:
        raise ConfigError(f"layer is {layer}, but the model has 0 (the embeddings) to {architecture.layers}.")
    return [layer % count]


@dataclass(frozen=True)
class Embedding:
    """A row's vectors are [hidden]; unpooled [tokens, hidden]; of all layers [layers + 1, hidden], or
    unpooled [tokens, layers + 1, hidden]."""

    pooling: str = "mean"
    layer: int | str = -1
    normalize: bool = False
    context: int | None = None

    def __post_init__(self) -> None:
        if self.pooling not in POOLINGS:
            raise ConfigError(f"There is no pooling {self.pooling}. {suggest(self.pooling, POOLINGS)}")

    def of(
        self, network: Network, tokenizer: Tokenizer, rows: Sequence[Row], asked: Asked, observer: Observer
    ) -> list[Vectors]:
        if network.architecture.audio:
            return self._of_audio(network, rows, asked, observer)
        check_text(rows, asked)
        columns = text_columns(rows, asked)
        texts = [[row.text(column, asked.key) for column in columns] for row in rows]
        return self.of_texts(network, tokenizer, texts, observer)

    @torch.no_grad()
    def of_texts(
        self, network: Network, tokenizer: Tokenizer, rows: Sequence[Sequence[str]], observer: Observer
    ) -> list[Vectors]:
        """For each text or pair."""
        architecture, depths = network.architecture, depths_named(self.layer, network.architecture)
        encoded = encoded_for(tokenizer, rows, self._context(architecture), observer)
        lengths, vectors = [len(row.ids) for row in encoded], {}
        for batch in by_length(lengths, network.device, observer):
            inputs = Inputs.of([encoded[index] for index in batch], architecture.causal).to(network.device)
            states = network.states_at(inputs, depths).float().cpu()
            for index, own in zip(batch, states.split([lengths[index] for index in batch]), strict=True):
                vectors[index] = self._finished(POOLINGS[self.pooling](own))
        return [vectors[index] for index in range(len(rows))]

    def stacked(self, vectors: list[Vectors]) -> Vectors | list[Vectors]:
        return np.stack(vectors) if vectors and self.pooling != "none" else vectors

    def _context(self, architecture: Architecture) -> int:
        if self.context is not None and not 1 <= self.context <= architecture.context:
            raise ConfigError(
                f"context is {self.context}, but the model reads at most {architecture.context}."
            )
        return self.context or min(architecture.context, _LONGEST_BY_DEFAULT)

    def _of_audio(
        self, network: Network, rows: Sequence[Row], asked: Asked, observer: Observer
    ) -> list[Vectors]:
        depths, context = depths_named(self.layer, network.architecture), self._context(network.architecture)
        found, faults = clips_in(network, rows, asked, observer)
        if faults:
            raise DataError(f"{faults}\nEvery row gets a vector, so mend these or leave them out.")
        clips, pool = list(usable(found).values()), POOLINGS[self.pooling]
        vectors = []
        for clip, chunks in zip(clips, chunk_states(network, clips, depths, context, observer), strict=True):
            if self.pooling == "none":
                vectors.append(frame_states(network, clip, chunks))
            else:
                vectors.append(
                    mean_state(chunks) if self.pooling == "mean" else pool(torch.stack([*map(pool, chunks)]))
                )
        return list(map(self._finished, vectors))

    def _finished(self, pooled: Tensor) -> Vectors:
        pooled = pooled if self.layer == ALL else pooled.squeeze(-2)
        return (F.normalize(pooled, dim=-1) if self.normalize else pooled).numpy()
