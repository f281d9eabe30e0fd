"""A language model's loss over the rows of documents, in batches, and with its memory if it has any."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from etude.data.infilling import TokenRow
from etude.inference.batches import by_length, rows_at_once
from etude.model.inputs import ScoredInputs
from etude.model.memory import Handover, Memory, Segment
from etude.model.networks import TokenPredictor

_ROWS_SORTED = 4096  # at a time

Note = TypeVar("Note")


class NotedRow(NamedTuple, Generic[Note]):
    note: Note  # whatever the caller wants to know it by
    row: TokenRow
    text: int  # how many tokens of the document it adds to a memory


class Scored(NamedTuple, Generic[Note]):
    note: Note
    losses: NDArray[np.float32]  # [targets]
    hits: NDArray[np.bool_]  # [targets]: whether each was the likeliest


def scored_pieces(
    network: TokenPredictor, documents: Iterable[Iterable[NotedRow[Note]]], memory: int = 0
) -> Iterator[Scored[Note]]:
    """In any order. With a `memory`, the pieces of a document are consecutive segments."""
    if memory:
        yield from _in_streams(network, map(iter, documents), memory)
        return
    pieces = (piece for document in documents for piece in document)
    while pool := list(islice(pieces, _ROWS_SORTED)):
        for batch in by_length([len(piece.row.inputs) for piece in pool], network.device):
            yield from _score(network, [pool[index] for index in batch], None)


def _in_streams(
    network: TokenPredictor, documents: Iterator[Iterator[NotedRow[Note]]], size: int
) -> Iterator[Scored[Note]]:
    """Each row of a batch reads one document to its end, and then takes the next."""
    architecture, device = network.architecture, network.device
    lanes: list[Iterator[NotedRow[Note]]] = [iter(())] * rows_at_once(architecture.reach, device)
    empty = torch.zeros(1, architecture.layers, size, architecture.hidden, device=device)
    states = empty.expand(len(lanes), -1, -1, -1)
    lengths = torch.zeros(len(lanes), dtype=torch.int64, device=device)
    while True:
        busy, pieces, segments = list[int](), list[NotedRow[Note]](), list[Segment]()
        for index, lane in enumerate(lanes):
            piece, fresh = next(lane, None), False
            while piece is None and (document := next(documents, None)) is not None:
                lanes[index], piece, fresh = document, next(document, None), True
            if piece is not None:
                opens = (np.arange(piece.text) == 0) & fresh
                plain = piece.row.order is None
                segments.append(
                    Segment.left_to_right(opens) if plain else Segment.with_blanks(piece.row, opens)
                )
                busy, pieces = [*busy, index], [*pieces, piece]
        if not busy:
            return
        memory = Memory(states[busy], lengths[busy], Handover.of(segments, size).to(device))
        yield from _score(network, pieces, memory)
        lanes, (states, lengths) = [lanes[index] for index in busy], memory.handed_on()


@torch.no_grad()
def _score(
    network: TokenPredictor, pieces: Sequence[NotedRow[Note]], memory: Memory | None
) -> list[Scored[Note]]:
    inputs = ScoredInputs.of([piece.row for piece in pieces]).to(network.device)
    loss = network.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored, memory)
    assert loss.best is not None  # nothing is being trained
    cuts = np.cumsum([len(piece.row.targets) for piece in pieces])[:-1]
    losses, hits = (
        np.split(values.cpu().numpy(), cuts) for values in (loss.each, inputs.targets.eq(loss.best))
    )
    return list(map(Scored, (piece.note for piece in pieces), losses, hits))
