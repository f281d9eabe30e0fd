"""Memory as the state that each row of a batch carries from step to step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from etude.data.packing import Passage
from etude.model.architecture import Architecture
from etude.model.layout import Layout
from etude.model.memory import Handover, Memory, Segment
from etude.model.movable import Movable
from etude.model.networks import TokenPredictor
from etude.objectives.base import Tensors
from etude.ops.cross_entropy import TokenLoss

_ASIDE = -1


@dataclass(frozen=True)
class Streams(Movable):
    """Where the rows of a batch are in their text."""

    handover: Handover
    starts: Tensor  # [rows]
    stops: Tensor  # [rows]

    @classmethod
    def of(cls, passages: Sequence[Passage | None], segments: Sequence[Segment], size: int) -> "Streams":
        """None stands for a row that is no part of its stream."""
        bounds = [(own.start, own.start + own.length) if own else (_ASIDE, _ASIDE) for own in passages]
        return cls(Handover.of(segments, size), *torch.tensor(bounds).T)


def empty_memory(architecture: Architecture) -> Tensors:
    if not architecture.memory:
        return {}
    states = torch.zeros(architecture.layers, architecture.memory, architecture.hidden)
    return {"memory": states, "memory_length": torch.tensor(0), "memory_stop": torch.tensor(0)}


def loss_with_memory(
    network: TokenPredictor,
    inputs: tuple[Tensor, Layout, Tensor, Tensor | None],
    streams: Streams | None,
    carried: Tensors,
) -> tuple[TokenLoss, Tensors]:
    """And what to carry on. Memory is void unless it ends where its row begins."""
    if streams is None:
        return network.loss(*inputs), {}
    aside, stops = streams.starts == _ASIDE, carried["memory_stop"]
    lengths = carried["memory_length"] * (aside | (stops == streams.starts))
    memory = Memory(carried["memory"], lengths, streams.handover)
    loss = network.loss(*inputs, memory)
    states, lengths = memory.handed_on()
    return loss, {
        "memory": states,
        "memory_length": lengths,
        "memory_stop": stops.where(aside, streams.stops),
    }
