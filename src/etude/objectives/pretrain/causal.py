"""Causal language modelling: the mean cross-entropy of each token, given those before it.

Radford et al. (2018), "Improving Language Understanding by Generative Pre-Training".

With `model.memory`, each row goes on where it left off, and each layer also attends to the inputs that it
kept from the steps before. That memory is the state that a row carries from step to step. Dai et al. (2019),
"Transformer-XL: Attentive Language Models Beyond a Fixed-Length Context".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.data.collate import Segment, collate_segments
from etude.data.sampler import Splits
from etude.data.text.packing import Passage
from etude.errors import ConfigError
from etude.evaluation.perplexity import bits_per_byte, to_perplexity
from etude.model.cache import MemoryUpdate, XLMemory
from etude.model.config import TransformerConfig
from etude.model.layout import Layout, Movable
from etude.model.networks import CausalLM, TokenPredictor
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.setup import Setup
from etude.objectives.unigram import Unigram
from etude.ops.cross_entropy import TokenLoss
from etude.utils.rng import Stream

_NO_STREAM = -1


@dataclass(frozen=True)
class MemoryRows(Movable):
    """Where the rows of a batch are in their text, which decides whether their XL memory is valid."""

    update: MemoryUpdate
    starts: Tensor  # [rows]
    stops: Tensor  # [rows]

    @classmethod
    def of(cls, passages: Sequence[Passage | None], segments: Sequence[Segment], size: int) -> "MemoryRows":
        """Locate each passage. None stands for a row that is no part of its stream of text."""
        bounds = [
            (passage.start, passage.start + passage.length) if passage else (_NO_STREAM, _NO_STREAM)
            for passage in passages
        ]
        return cls(collate_segments(segments, size), *torch.tensor(bounds).T)


@dataclass(frozen=True)
class CausalBatch(Batch):
    """Rows of text end to end, with each token's successor as its target."""

    layout: Layout
    inputs: Tensor  # [tokens]
    targets: Tensor  # [tokens]
    target_bytes: Tensor  # [tokens]
    memory_rows: MemoryRows | None


class Causal(Objective[Passage, CausalBatch]):
    """Trains a decoder to predict the next token."""

    baseline_name = Unigram.description

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.main_network(CausalLM)
        if weight := setup.config.optim.output_z_loss_weight:
            head = self.model.plain_output_layer()
            if head is None:
                raise ConfigError(
                    "optim.output_z_loss_weight needs logits that come straight from a linear layer, and "
                    "this model caps or changes them. Leave the key out."
                )
            head.z_loss_weight = weight

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(streamed=True)

    def initial_carry(self) -> Tensors:
        return empty_xl_memory(self.setup.architecture)

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> CausalBatch:
        tokenizer = self.setup.corpus.tokenizer
        windows = [passage.window(tokenizer.start_id) for passage in examples]
        inputs, targets, opens = (np.concatenate(part) for part in zip(*windows, strict=True))
        lengths = [passage.length for passage in examples]
        isolated, memory_rows = bool(self.setup.config.data.isolate_documents), None
        if size := self.setup.architecture.memory:
            segments = [Segment.left_to_right(window.opens & isolated) for window in windows]
            memory_rows = MemoryRows.of(examples, segments, size)
        return CausalBatch(
            counts={"loss": len(targets)},
            tokens=len(inputs),
            layout=Layout.of(lengths, causal=True, opens=opens if isolated else None),
            inputs=torch.from_numpy(inputs),
            targets=torch.from_numpy(targets),
            target_bytes=torch.from_numpy(tokenizer.token_bytes[targets]),
            memory_rows=memory_rows,
        )

    def forward(self, batch: CausalBatch, carried: Tensors) -> Output:
        inputs = batch.inputs, batch.layout, batch.targets, None
        loss, carried = loss_with_xl_memory(self.model, inputs, batch.memory_rows, carried)
        return Output({"loss": loss.total}, self.tallies(batch, loss), carried)

    def baseline_output(self, batch: CausalBatch) -> Output | None:
        """Score a unigram model of the training text."""
        loss = self.setup.unigram.loss(batch.targets)
        return Output({"loss": loss.total}, self.tallies(batch, loss))

    def tallies(self, batch: CausalBatch, loss: TokenLoss) -> Tensors:
        """Return the sums for bits per byte. The end of a document is learned, but it is not text."""
        sums = {"text_nats": (loss.each * (batch.target_bytes > 0)).sum(), "bytes": batch.target_bytes.sum()}
        if loss.z_losses is None:
            return sums
        return sums | {"z_losses": loss.z_losses.sum(), "targets": torch.ones_like(batch.targets).sum()}

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        metrics = {
            "perplexity": to_perplexity(means["loss"]),
            "bits_per_byte": bits_per_byte(float(tallies["text_nats"]), float(tallies["bytes"])),
        }
        if "z_losses" in tallies:  # in training
            metrics["output_z_loss"] = float(tallies["z_losses"] / tallies["targets"])
        return metrics


def empty_xl_memory(architecture: TransformerConfig) -> Tensors:
    """Return the initial carry of one row: empty XL memory, or nothing for a model without it."""
    if not architecture.memory:
        return {}
    states = torch.zeros(architecture.layers, architecture.memory, architecture.hidden)
    return {"memory": states, "memory_length": torch.tensor(0), "memory_stop": torch.tensor(0)}


def loss_with_xl_memory(
    network: TokenPredictor,
    inputs: tuple[Tensor, Layout, Tensor, Tensor | None],
    memory_rows: MemoryRows | None,
    carried: Tensors,
) -> tuple[TokenLoss, Tensors]:
    """Return the loss and the next carry. A row's memory counts only if it ends where the row begins."""
    if memory_rows is None:
        return network.loss(*inputs), {}
    outside, stops = memory_rows.starts == _NO_STREAM, carried["memory_stop"]
    lengths = carried["memory_length"] * (outside | (stops == memory_rows.starts))
    memory = XLMemory(carried["memory"], lengths, memory_rows.update)
    loss = network.loss(*inputs, memory)
    states, lengths = memory.next_state()
    stops = stops.where(outside, memory_rows.stops)
    return loss, {"memory": states, "memory_length": lengths, "memory_stop": stops}
