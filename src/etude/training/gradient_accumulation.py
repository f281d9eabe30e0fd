"""Gradient accumulation: split a global batch into each rank's micro-batches, and add up their gradients.

An objective returns each loss term as a sum. Each is divided by its count in the whole global batch, which is
known before the first forward pass, so the gradients depend on neither the micro-batch size nor the ranks.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.data.sampler import Feed
from etude.distributed.context import DistributedContext
from etude.distributed.context_parallel import context_parallel
from etude.distributed.device import seed_generators
from etude.distributed.parallelize import ParallelModel
from etude.objectives.base import Batch, Contrastive, Objective, Output, Tensors
from etude.training.gradient_cache import GradientCache
from etude.training.metrics import DeviceSums, Stopwatch, term_counts, term_weight
from etude.training.state import Carry, TrainState
from etude.utils.rng import Stream

Forward = Callable[[Any, Tensors], Any]  # from a batch and its rows' recurrent state, to an `Output`


class MicroBatch(NamedTuple):
    """The input of one forward pass. Filler, which keeps a rank in step with the others, has no rows."""

    batch: Batch
    rows: range  # of the global batch

    @property
    def weight(self) -> float:
        """The factor for this pass's loss: zero for filler, so that it adds no gradient."""
        return 1.0 if self.rows else 0.0


class LocalBatch(NamedTuple):
    """This rank's micro-batches, with the loss terms' counts and the tokens of the whole global batch."""

    micro_batches: list[MicroBatch]
    counts: Counter[str]
    tokens: int

    @property
    def amounts(self) -> list[float]:
        """The counts and the tokens, in one list."""
        return [*self.counts.values(), self.tokens]

    def with_amounts(self, amounts: Sequence[float]) -> "LocalBatch":
        """Return the same micro-batches with other `amounts`, such as their sums over the ranks."""
        counts = Counter(dict(zip(self.counts, amounts[:-1], strict=True)))
        return LocalBatch(self.micro_batches, counts, int(amounts[-1]))


class MicroBatcher:
    """Collates global batches into micro-batches. Every rank gets equally many, with filler if need be."""

    def __init__(self, objective: Objective[Any, Any], context: DistributedContext, batch_size: int) -> None:
        self._objective, self._context, self._batch_size = objective, context, batch_size

    def split(
        self,
        examples: Feed[Any] | Sequence[Any],
        positions: Sequence[int],
        micro_batch_size: int,
        stream: Stream,
        step: int | None = None,
    ) -> LocalBatch:
        """Return this rank's part of the examples at `positions`, for training `step` or for evaluation."""
        batch = self.collate(examples, positions, micro_batch_size, stream, step)
        amounts = self._context.all_reduce(torch.tensor(batch.amounts, dtype=torch.float64))
        return batch.with_amounts(amounts.tolist())

    def collate(
        self,
        examples: Feed[Any] | Sequence[Any],
        positions: Sequence[int],
        micro_batch_size: int,
        stream: Stream,
        step: int | None,
    ) -> LocalBatch:
        """Return what `split` does, but with amounts that are yet to be summed over the ranks."""
        objective, context = self._objective, self._context
        own_rows = context.local_rows(self._batch_size)
        most_rows = min(math.ceil(self._batch_size / context.data_parallel_size), len(positions))
        micro_batches, tokens = [], 0
        for start in range(own_rows.start, own_rows.start + most_rows, micro_batch_size):
            rows = range(start, min(start + micro_batch_size, own_rows.stop, len(positions)))
            chosen = [positions[row] for row in rows or [0]]
            streams = [stream.fork("example", position) for position in chosen]
            batch = objective.collate([examples[position] for position in chosen], streams)
            passes = [batch] if step is None else objective.passes(batch, stream.fork("passes", step))
            micro_batches += [MicroBatch(each, rows) for each in passes]
            tokens += batch.tokens if rows else 0

        weighted = [(micro.weight, term_counts(objective, micro.batch)) for micro in micro_batches]
        names = sorted({name for _, counts in weighted for name in counts})
        local = [sum(weight * counts.get(name, 0) for weight, counts in weighted) for name in names]
        amounts = context.zero_on_duplicates(torch.tensor([*local, tokens], dtype=torch.float64))
        return LocalBatch(micro_batches, Counter(names), 0).with_amounts(amounts.tolist())


def accumulate_gradients(
    model: ParallelModel, state: TrainState, batch: LocalBatch, carry: Carry, stopwatch: Stopwatch
) -> DeviceSums:
    """Run each micro-batch forward and backward, and return the sums of their loss terms and metrics."""
    objective, context, sums = state.objective, state.context, DeviceSums()
    scale = state.loss_scale.value * model.loss_factor

    def weigh(terms: Tensors, weight: float = 1.0) -> list[Tensor]:
        return [
            term * (weight * scale * term_weight(objective, name) / (batch.counts[name] or 1))
            for name, term in terms.items()
        ]

    cache = GradientCache(objective, context, sums, weigh) if isinstance(objective, Contrastive) else None
    if cache:
        with torch.no_grad(), stopwatch.on_device("forward"):
            for index, micro in list(enumerate(batch.micro_batches))[1:]:
                _seed_dropout(state, micro, index)
                output = forward_micro_batch(objective, state, micro, carry, DeviceSums(), state.dtype)
                cache.add(micro.rows, output.features)
    for index, micro in enumerate(batch.micro_batches):
        _seed_dropout(state, micro, index)
        with model.gradient_sync(last=index == len(batch.micro_batches) - 1):
            with stopwatch.on_device("forward"):
                output = forward_micro_batch(model.module, state, micro, carry, sums, state.dtype)
                losses = weigh(output.terms, micro.weight)
                losses += cache.stand_in_losses(micro.rows, output.features) if cache else []
                loss = torch.stack(losses).sum()
            context.beat()
            with stopwatch.on_device("backward"), context_parallel(context):  # which may repeat a pass
                loss.backward()
    model.finish_backward()
    return sums


def _seed_dropout(state: TrainState, micro: MicroBatch, index: int) -> None:
    """Make dropout a function of the step and the rows, and not of what was drawn before."""
    dropout = Stream(state.config.seed).fork("noise", state.progress.step + 1, micro.rows.start, index)
    seed_generators(dropout.key, state.context.device)


def forward_micro_batch(
    forward: Forward, state: TrainState, micro: MicroBatch, carry: Carry, sums: DeviceSums, dtype: torch.dtype
) -> Output:
    """Run one forward pass under autocast to `dtype`, and add its output to `sums` and `carry`."""
    device = state.context.device
    state.context.beat()
    with context_parallel(state.context), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        output = forward(micro.batch.to(device), carry.read(micro.rows))
    carry.propose(micro.rows, output.carried)
    sums.add(output, micro.weight)
    return output
