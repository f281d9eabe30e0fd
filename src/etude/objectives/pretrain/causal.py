"""Language modelling: the mean cross-entropy of each token, given those before it.

Radford et al. (2018), "Improving Language Understanding by Generative Pre-Training".

With `model.memory`, each row goes on where it left off, and each layer also attends to the inputs that it
kept from the steps before. Dai et al. (2019), "Transformer-XL: Attentive Language Models Beyond a
Fixed-Length Context".

Memory as the state that each row of a batch carries from step to step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from etude.data.sampler import Splits
from etude.data.text.packing import Passage
from etude.evaluation.perplexity import bits_per_byte, to_perplexity
from etude.model.config import TransformerConfig
from etude.model.layout import Layout, Movable
from etude.model.networks import CausalLM, TokenPredictor
from etude.model.xl_memory import MemoryUpdate, Segment, XLMemory
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.baselines import Unigram
from etude.objectives.setup import Setup
from etude.ops.cross_entropy import TokenLoss
from etude.utils.metrics import Direction
from etude.utils.rng import Stream

_ASIDE = -1


@dataclass(frozen=True)
class MemoryRows(Movable):
    """Where the rows of a batch are in their text."""

    handover: MemoryUpdate
    starts: Tensor  # [rows]
    stops: Tensor  # [rows]

    @classmethod
    def of(cls, passages: Sequence[Passage | None], segments: Sequence[Segment], size: int) -> "MemoryRows":
        """None stands for a row that is no part of its stream."""
        bounds = [(own.start, own.start + own.length) if own else (_ASIDE, _ASIDE) for own in passages]
        return cls(MemoryUpdate.of(segments, size), *torch.tensor(bounds).T)


def empty_memory(architecture: TransformerConfig) -> Tensors:
    if not architecture.memory:
        return {}
    states = torch.zeros(architecture.layers, architecture.memory, architecture.hidden)
    return {"memory": states, "memory_length": torch.tensor(0), "memory_stop": torch.tensor(0)}


def loss_with_memory(
    network: TokenPredictor,
    inputs: tuple[Tensor, Layout, Tensor, Tensor | None],
    streams: MemoryRows | None,
    carried: Tensors,
) -> tuple[TokenLoss, Tensors]:
    """And what to carry on. Memory is void unless it ends where its row begins."""
    if streams is None:
        return network.loss(*inputs), {}
    aside, stops = streams.starts == _ASIDE, carried["memory_stop"]
    lengths = carried["memory_length"] * (aside | (stops == streams.starts))
    memory = XLMemory(carried["memory"], lengths, streams.handover)
    loss = network.loss(*inputs, memory)
    states, lengths = memory.next_state()
    return loss, {
        "memory": states,
        "memory_length": lengths,
        "memory_stop": stops.where(aside, streams.stops),
    }


@dataclass(frozen=True)
class CausalBatch(Batch):
    layout: Layout
    inputs: Tensor  # [tokens]
    targets: Tensor  # [tokens]
    target_bytes: Tensor  # [tokens]
    streams: MemoryRows | None


class Causal(Objective[Passage, CausalBatch]):
    baseline_name = Unigram.description

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.main_network(CausalLM)

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(streamed=True)

    def initial_carry(self) -> Tensors:
        return empty_memory(self.setup.architecture)

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> CausalBatch:
        tokenizer = self.setup.corpus.tokenizer
        windows = [passage.window(tokenizer.start_id) for passage in examples]
        inputs, targets, opens = (np.concatenate(part) for part in zip(*windows, strict=True))
        lengths = [passage.length for passage in examples]
        isolated, place = bool(self.setup.config.data.isolate_documents), None
        if size := self.setup.architecture.memory:
            place = MemoryRows.of(
                examples, [Segment.left_to_right(w.opens & isolated) for w in windows], size
            )
        return CausalBatch(
            counts={"loss": len(targets)},
            tokens=len(inputs),
            layout=Layout.of(lengths, causal=True, opens=opens if isolated else None),
            inputs=torch.from_numpy(inputs),
            targets=torch.from_numpy(targets),
            target_bytes=torch.from_numpy(tokenizer.token_bytes[targets]),
            streams=place,
        )

    def forward(self, batch: CausalBatch, carried: Tensors) -> Output:
        inputs = batch.inputs, batch.layout, batch.targets, None
        loss, carried = loss_with_memory(self.model, inputs, batch.streams, carried)
        return Output({"loss": loss.total}, self.tallies(batch, loss), carried)

    def metric_directions(self) -> dict[str, Direction]:
        return super().metric_directions() | {"perplexity": "lower", "bits_per_byte": "lower"}

    def baseline_output(self, batch: CausalBatch) -> Output | None:
        loss = self._unigram.loss(batch.targets)
        return Output({"loss": loss.total}, self.tallies(batch, loss))

    @cached_property
    def _unigram(self) -> Unigram:
        return Unigram.of_corpus(self.setup.corpus)

    def tallies(self, batch: CausalBatch, loss: TokenLoss) -> Tensors:
        """The end of a document is learned, but it is not text."""
        return {"text_nats": (loss.each * (batch.target_bytes > 0)).sum(), "bytes": batch.target_bytes.sum()}

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return {
            "perplexity": to_perplexity(means["loss"]),
            "bits_per_byte": bits_per_byte(float(tallies["text_nats"]), float(tallies["bytes"])),
        }
