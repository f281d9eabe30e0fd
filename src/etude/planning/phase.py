"""What is left of one phase of a run: its steps, its tokens and its micro-batch."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from etude.config.schema import Config
from etude.config.settings import Settings, with_settings
from etude.distributed.context import DistributedContext
from etude.objectives.base import Objective, OnPolicy
from etude.objectives.illustration import Illustration
from etude.planning.machine import Machine
from etude.training.gradient_accumulation import MicroBatcher
from etude.training.micro_batch_size import MicroBatchSizer
from etude.training.phase import TrainingPhase
from etude.utils.rng import Stream
from etude.utils.summary import Source

_SAMPLE_SIZE = 48  # micro-batches
_SECONDS_TO_COUNT = 3.0
_TRAIN_KEYS = ("micro_batch_size", "activation_checkpointing")


@dataclass(frozen=True)
class Strategy:
    """The keys that change what a run needs, and not what it learns: its layout and use of memory."""

    processes: int
    shard: bool
    replicas: int | str
    tensor: int
    context: int
    expert: int
    offload: bool
    activation_checkpointing: bool
    micro_batch_size: int | str | None

    @classmethod
    def from_config(cls, config: Config, processes: int) -> "Strategy":
        """Return the strategy that the config asks for."""
        parallel, train = config.parallel, config.train
        splits = parallel.shard, parallel.replicas, parallel.tensor, parallel.context, parallel.expert
        return cls(
            processes, *splits, parallel.offload, train.activation_checkpointing, train.micro_batch_size
        )

    @property
    def data_parallel_size(self) -> int:
        """The number of ranks that train on different rows. Tensor and context groups share theirs."""
        return self.processes // (self.tensor * self.context)

    def count_replicas(self, machine: Machine) -> int:
        """Return the replicas of hybrid sharding."""
        return self.replicas if isinstance(self.replicas, int) else machine.count_machines(self.processes)

    @property
    def settings(self) -> Settings:
        """The fields, by their config keys."""
        return {f"{'train' if key in _TRAIN_KEYS else 'parallel'}.{key}": v for key, v in vars(self).items()}


class TokenCount(NamedTuple):
    """A number of tokens, which is exact unless it comes from a sample, or counts answers not yet written."""

    number: int
    exact: bool


class _LoneRankZero(DistributedContext):
    """Rank 0 of ranks that do not exist."""

    def broadcast(self, value: Any) -> Any:
        return value


class RemainingPhase:
    """The steps of a phase that are still to come. A run without `phases` is one phase."""

    def __init__(self, phase: TrainingPhase, memory_file: Path, is_over: bool) -> None:
        self.objective, self.config, self._phase = phase.objective.train(), phase.config, phase
        self.progress, self.splits, self.feed = phase.progress, phase.splits, phase.reader.feed
        self.length, self.schedule = phase.length, phase.schedule
        self.batch_size = self.config.train.batch_size
        self.steps_left = 0 if is_over else max(0, self.length.steps - self.progress.step)
        self._memory_file = memory_file
        self._sample_tokens = cache(lambda size: {part: self._count(part) for part in self._sample(size)})

    def with_objective(self, objective: Objective[Any, Any]) -> "RemainingPhase":
        """Return the same steps for another build of the objective."""
        phase = TrainingPhase(objective, self.progress, self._phase.build_objective)
        return RemainingPhase(phase, self._memory_file, is_over=not self.steps_left)

    @property
    def sources(self) -> dict[str, Source]:
        """Each source's epochs from the run's start to the phase's end. Not every objective tells them."""
        return self._phase.reader.sources(self._last_cursor)

    @property
    def epochs(self) -> float:
        """The epochs of all the data, from the run's start to the phase's end."""
        return self._phase.reader.epochs(self._last_cursor)

    @property
    def milestones(self) -> int:
        """The number of milestones that are left to save."""
        every, step = self.config.checkpoint.keep_every, self.progress.step
        return (step + self.steps_left) // every - step // every if every else 0

    @property
    def _last_cursor(self) -> int:
        return self.length.cursor_after(self.progress.cursor, self.steps_left)

    def rows_per_rank(self, strategy: Strategy) -> int:
        """Return the rows of a step on the rank that has the most."""
        return math.ceil(self.batch_size / strategy.data_parallel_size)

    def micro_batch_size(self, strategy: Strategy, machine: Machine) -> int:
        """Return the size that the trainer would take, or the most if it has yet to measure that."""
        device = torch.device(machine.device)
        context = _LoneRankZero(
            device,
            world_size=strategy.processes,
            tensor_parallel_size=strategy.tensor,
            context_parallel_size=strategy.context,
        )
        config = with_settings(self.config, strategy.settings | {"train.precision": machine.precision})
        each, memory = self.splits.tokens_per_example, machine.memory if device.type == "cuda" else 0
        sizer = MicroBatchSizer(self.objective, config, context, each, self._memory_file, memory)
        return sizer.size_at(self.progress.step + 1)

    def largest_micro_batch(self, size: int) -> range:
        """Return the positions of the micro-batch with the most tokens, among a sample of the phase's."""
        sample = self._sample_tokens(size)
        return max(sample, key=sample.__getitem__)

    def micro_batches_vary(self, size: int) -> bool:
        """Return whether micro-batches of that many rows commonly differ in their number of tokens."""
        tokens = self._sample_tokens(size).values()
        return median(tokens) < 0.98 * max(tokens)

    @cached_property
    def tokens(self) -> TokenCount:
        """The tokens that are left: counted if that is quick, and else estimated from a sample."""
        if not self.steps_left:
            return TokenCount(0, True)
        size = min(self.batch_size, max(1, int(2048 / self.splits.tokens_per_example)))
        sample, started = self._sample(size), time.thread_time()
        found, rows = sum(map(self._count, sample)), sum(map(len, sample))
        examples = self._last_cursor - self.progress.cursor
        is_known = not isinstance(self.objective, OnPolicy)  # whose answers are counted at their longest
        if rows == examples:
            return TokenCount(found, is_known)
        if (time.thread_time() - started) * examples / rows > _SECONDS_TO_COUNT:
            return TokenCount(round(found * examples / rows), False)
        batches = map(self._batch, range(self.steps_left))
        parts = (batch[start : start + size] for batch in batches for start in range(0, len(batch), size))
        return TokenCount(sum(map(self._count, parts)), is_known)

    def illustrate_next_example(self) -> Illustration | None:
        """Return the next training example as the objective shows it."""
        at = self.progress.cursor
        return self.objective.illustrate(self.feed[at], Stream(self.config.seed).fork("example", at))

    def times_due(self, every: int | str) -> int:
        """Return how often something that happens `every` so many steps, and at the last, is still due."""
        if every == "epoch":
            examples = self._last_cursor - self.progress.cursor
            return min(self.steps_left, math.ceil(examples / self.feed.epoch_size))
        if not (every and self.steps_left):
            return min(1, self.steps_left)
        return math.ceil(self.length.steps / int(every)) - self.progress.step // int(every)

    @property
    def validations(self) -> int:
        """The number of validations that are left."""
        every = self.length.validation_interval(self.config.eval, self.progress)
        return self.times_due(every) if self.splits.valid else 0

    def _count(self, positions: range) -> int:
        """Return the tokens of the examples at these positions."""
        batcher = MicroBatcher(self.objective, DistributedContext(torch.device("cpu")), len(positions))
        return batcher.split(self.feed, positions, len(positions), Stream(self.config.seed)).tokens

    def _batch(self, step: int) -> range:
        """Return the positions of a step's examples. The next step is 0."""
        return self.length.batch_positions(self.length.cursor_after(self.progress.cursor, step))

    def _sample(self, size: int) -> Sequence[range]:
        """Return the positions of some micro-batches from all over the steps that are left."""
        per_step, stream = math.ceil(self.batch_size / size), Stream(0).fork("plan")
        total = self.steps_left * per_step
        if not total:
            return [range(size)]
        drawn = (divmod(stream.permute(i, total), per_step) for i in range(min(total, _SAMPLE_SIZE)))
        parts = (self._batch(step)[part * size :][:size] for step, part in drawn)
        return [part for part in parts if part] or [self._batch(0)[:size]]
