"""Dealing a global batch out to processes and micro-batches."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from etude.data.order import Feed
from etude.objectives.base import Batch, Objective
from etude.optim.optimizer import parameters_by_role
from etude.parallel.world import World
from etude.randomness import Stream

_MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 8192}
_MOST_CUDA_TOKENS = 32768
_BYTES_A_PARAMETER = 20  # the weight, its 16-bit copy, its gradient and the optimizer's state
_BYTES_A_FEATURE = 5  # kept for the backward pass in 16-bit training, for each input and output of a matrix


def default_micro_batch_size(
    objective: Objective[Any, Any], tokens_each: float, device: torch.device, dtype: torch.dtype
) -> int:
    """Small ones save memory. But each pass goes over the tables' whole gradients several times, which
    on a CPU is much of the work of a model that is mostly tables."""
    sizes = {
        role: sum(p.numel() for p in group.values()) for role, group in parameters_by_role(objective).items()
    }
    mostly_tables = device.type == "cpu" and sum(sizes.values()) > 2 * sizes.get("matrix", 0)
    tokens = _MICRO_BATCH_TOKENS[device.type] * (2 if mostly_tables else 1)
    # In fp32, or with relative positions, attention may also keep all of its scores.
    if (
        device.type == "cuda"
        and dtype != torch.float32
        and objective.setup.architecture.positions != "relative"
    ):
        while 2 * tokens <= min(_MOST_CUDA_TOKENS, _tokens_that_fit(objective, device)):
            tokens *= 2  # a GPU finishes small passes sooner than the host can issue them
    return max(1, int(tokens / tokens_each))


def _tokens_that_fit(objective: Objective[Any, Any], device: torch.device) -> float:
    """In half of what the parameters leave. Free memory has no say, so a resumed run chooses the same."""
    parameters = list(objective.parameters())
    room = torch.cuda.get_device_properties(device).total_memory
    room -= _BYTES_A_PARAMETER * sum(parameter.numel() for parameter in parameters)
    features = sum(p.numel() // p.size(-1) + p.numel() // p.size(-2) for p in parameters if p.ndim > 1)
    return room / 2 / (_BYTES_A_FEATURE * max(1, features))


class Pass(NamedTuple):
    batch: Batch
    rows: range  # of the global batch; empty for filler

    @property
    def weight(self) -> float:
        return 1.0 if self.rows else 0.0


class Share(NamedTuple):
    """This process's part of a global batch, with the counts of the whole."""

    passes: list[Pass]
    counts: Counter[str]
    tokens: int


class Dealer:
    """Every process gets as many micro-batches as any other, with filler where it has no rows."""

    def __init__(self, objective: Objective[Any, Any], world: World, batch_size: int) -> None:
        self._objective, self._world, self.batch_size = objective, world, batch_size

    def held_out(self, count: int, most: int | None, stream: Stream) -> list[Sequence[int]]:
        """The positions in each batch. A table's rows are mixed: a score's spread is found between batches,
        and would be far too wide if they were sorted by label."""
        size, order = self.batch_size, range(count)[: most and most * self.batch_size]
        positions: Sequence[int] = order
        if self._objective.independent_rows:
            positions = [stream.permute(index, len(order)) for index in order]
        return [positions[start : start + size] for start in order[::size]]

    def deal(
        self,
        examples: Feed[Any] | Sequence[Any],
        positions: Sequence[int],
        micro_batch_size: int,
        stream: Stream,
        step: int | None = None,
    ) -> Share:
        """The examples at `positions`, for training step `step` or else for evaluation."""
        mine = self._world.rows(self.batch_size)
        longest = min(-(-self.batch_size // self._world.replicas), len(positions))
        passes, tokens = [], 0
        for offset in range(0, longest, micro_batch_size):
            start = mine.start + offset
            rows = range(start, min(start + micro_batch_size, mine.stop, len(positions)))
            chosen = [positions[row] for row in rows or [0]]
            streams = [stream.fork("example", position) for position in chosen]
            batch = self._objective.collate([examples[position] for position in chosen], streams)
            variants = [batch] if step is None else self._objective.passes(batch, stream.fork("passes", step))
            passes += [Pass(variant, rows) for variant in variants]
            tokens += batch.tokens if rows else 0
        each = [(part.weight, self._objective.counts(part.batch)) for part in passes]
        names = sorted({name for _, counts in each for name in counts})
        own = [sum(weight * counts.get(name, 0) for weight, counts in each) for name in names]
        sums = self._world.sum(self._world.counted_once(torch.tensor([*own, tokens], dtype=torch.float64)))
        return Share(passes, Counter(dict(zip(names, sums[:-1].tolist(), strict=True))), int(sums[-1]))
