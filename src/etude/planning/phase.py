"""What is left of one phase of a run: its steps, its tokens and its micro-batch."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from etude.config.schema import Config, ResolvedConfig
from etude.config.settings import Settings, with_settings
from etude.distributed.context import DistributedContext
from etude.objectives.base import Objective
from etude.objectives.illustration import Illustration
from etude.planning.machine import Machine
from etude.training.gradient_accumulation import MicroBatcher
from etude.training.micro_batch_size import MicroBatchSizer
from etude.training.recovery import skip_examples
from etude.training.state import Progress, RunLength
from etude.utils.logging import silenced
from etude.utils.rng import Stream

_SAMPLED_PASSES = 48
_SECONDS_TO_COUNT = 3.0
_KEYS = {"micro_batch_size": "train", "activation_checkpointing": "train"}


@dataclass(frozen=True)
class Arrangement:
    """The keys that change what a run needs, and not what it learns."""

    processes: int
    shard: bool
    tensor: int
    expert: int
    offload: bool
    activation_checkpointing: bool
    micro_batch_size: int | str | None

    @classmethod
    def of(cls, config: Config, processes: int) -> "Arrangement":
        parallel, train = config.parallel, config.train
        splits = parallel.shard, parallel.tensor, parallel.expert, parallel.offload
        return cls(processes, *splits, train.activation_checkpointing, train.micro_batch_size)

    @property
    def replicas(self) -> int:
        return self.processes // self.tensor

    @property
    def settings(self) -> Settings:
        return {f"{_KEYS.get(name, 'parallel')}.{name}": value for name, value in vars(self).items()}


class Tokens(NamedTuple):
    number: int
    exact: bool


class _Leader(DistributedContext):
    """Of processes that do not exist."""

    def broadcast(self, value: Any) -> Any:
        return value


class Stage:
    def __init__(
        self, objective: Objective[Any, Any], progress: Progress, memory_file: Path, is_over: bool
    ) -> None:
        self.objective, self.config = objective.train(), objective.setup.config
        self.progress = progress.enter_phase(objective.setup.phase)
        with silenced():
            self.splits = objective.splits()
        self.feed = skip_examples(self.splits.train, self.progress.skips)
        self.length = RunLength.from_config(self.config.train, self.splits, self.progress)
        self.batch_size = self.config.train.batch_size
        self.steps_left = 0 if is_over else max(0, self.length.steps - self.progress.step)
        self._memory_file = memory_file
        self._weighed = cache(lambda size: {part: self.tokens_in(part) for part in self._sample(size)})

    @property
    def ending(self) -> Progress:
        return replace(self.progress, step=self.length.steps)

    def rows(self, arrangement: Arrangement) -> int:
        """Of a step, in the process that has the most."""
        return -(-self.batch_size // arrangement.replicas)

    def micro_batch_size(self, arrangement: Arrangement, machine: Machine) -> int:
        """As the engine finds it. Where that is yet to measure it, the most that it would take."""
        device = torch.device(machine.device)
        context = _Leader(device, world_size=arrangement.processes, tensor_parallel_size=arrangement.tensor)
        config = with_settings(self.arranged(arrangement), {"train.precision": machine.precision})
        each, memory = self.splits.tokens_per_example, machine.memory if device.type == "cuda" else 0
        sizer = MicroBatchSizer(self.objective, config, context, each, self._memory_file, memory)
        return sizer.size_at(self.progress.step + 1)

    def arranged(self, arrangement: Arrangement) -> ResolvedConfig:
        return with_settings(self.config, arrangement.settings)

    def heaviest(self, size: int) -> range:
        """The positions of the pass with the most tokens, among some from all over the phase."""
        sample = self._weighed(size)
        return max(sample, key=sample.__getitem__)

    def varies(self, size: int) -> bool:
        """Whether passes of that many rows commonly differ in their tokens."""
        return median(tokens := self._weighed(size).values()) < 0.98 * max(tokens)

    @cached_property
    def tokens(self) -> Tokens:
        """Those that are left: counted if that is quick, and else from a sample."""
        if not self.steps_left:
            return Tokens(0, True)
        size = min(self.batch_size, max(1, int(2048 / self.splits.tokens_per_example)))
        sample, started = self._sample(size), time.thread_time()
        found, rows = sum(map(self.tokens_in, sample)), sum(map(len, sample))
        examples = self._batch(self.steps_left - 1).stop - self.progress.cursor
        if rows == examples:
            return Tokens(found, True)
        if (time.thread_time() - started) * examples / rows > _SECONDS_TO_COUNT:
            return Tokens(round(found * examples / rows), False)
        passes = (part for step in range(self.steps_left) for part in _parts(self._batch(step), size))
        return Tokens(sum(map(self.tokens_in, passes)), True)

    def tokens_in(self, positions: range) -> int:
        batcher = MicroBatcher(self.objective, DistributedContext(torch.device("cpu")), len(positions))
        return batcher.split(self.feed, positions, len(positions), Stream(self.config.seed)).tokens

    def illustration(self) -> Illustration | None:
        """Of the next example."""
        at = self.progress.cursor
        return self.objective.illustrate(self.feed[at], Stream(self.config.seed).fork("example", at))

    def times_due(self, every: int | str) -> int:
        """In the steps that are left, the last among them."""
        first, last = self.progress.step, self.length.steps
        if every == "epoch":
            return min(self.steps_left, math.ceil(self.steps_left * self.batch_size / self.feed.epoch_size))
        return (-(-last // int(every)) - first // int(every) if every else 1) * (self.steps_left > 0)

    @property
    def validations(self) -> int:
        every = self.length.validation_interval(self.config.eval, self.progress)
        return self.times_due(every) if self.splits.valid else 0

    def _batch(self, step: int) -> range:
        """`step` counts from the next."""
        return self.length.batch_positions(self.progress.cursor + step * self.batch_size)

    def _sample(self, size: int) -> Sequence[range]:
        each, stream = -(-self.batch_size // size), Stream(0).fork("plan")
        if not (passes := self.steps_left * each):
            return [range(size)]
        drawn = (divmod(stream.permute(index, passes), each) for index in range(min(passes, _SAMPLED_PASSES)))
        parts = (self._batch(step)[part * size :][:size] for step, part in drawn)
        return [part for part in parts if part] or [self._batch(0)[:size]]


def _parts(positions: range, size: int) -> Iterator[range]:
    return (positions[start : start + size] for start in range(0, len(positions), size))
