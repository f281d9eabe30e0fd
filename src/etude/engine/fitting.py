"""Keeping the micro-batch to what fits in memory."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from etude.config.fields import settled
from etude.engine.headroom import free_memory, total_memory
from etude.engine.memory import MicroBatches, MicroBatchHalved, is_out_of_memory
from etude.objectives.base import Objective
from etude.observer import Observer
from etude.parallel.layouts import describe_layout
from etude.parallel.world import World

Result = TypeVar("Result")

_HEADROOM = 2  # for what a pass needs beside the activations that it keeps
_BEYOND_THE_DEFAULT = 4  # on a device; on a CPU, larger passes are no faster


class Fitting:
    def __init__(
        self, objective: Objective[Any, Any], world: World, usual: int, record: Path, observer: Observer
    ) -> None:
        config, self._world, self._observer = objective.setup.config, world, observer
        asked, self._seq_len = config.train.micro_batch_size, settled(config.data.seq_len)
        usual *= _BEYOND_THE_DEFAULT if asked == "auto" and world.device.type != "cpu" else 1
        share = -(-settled(config.train.batch_size) // world.replicas)
        self._most = min(asked if isinstance(asked, int) else usual, share)
        conditions = {
            "asked": asked,
            "phase": objective.setup.phase,
            "device": [world.device.type, total_memory(world.device)],
            "layout": describe_layout(config.parallel, world.size),
            "activation_checkpointing": config.train.activation_checkpointing,
        }
        self._sizes = MicroBatches(record, world.from_leader(conditions), world.rank)
        self._sizes.found = world.from_leader(self._sizes.found)
        self.unmeasured = asked == "auto" and not self._sizes.found

    def size_at(self, step: float) -> int:
        return self._sizes.at(step, self._most)

    def measure(self, trial: Callable[[int], tuple[int, float]], undo: Callable[[], None]) -> None:
        """`trial` runs so many copies of an example, and gives the bytes kept and the tokens of each."""
        world, (one, tokens) = self._world, trial(1)
        room = free_memory(world.device, world.size) / _HEADROOM
        size = 1
        if self._most > 1 and not world.sum_numbers([room < 2 * one])[0]:
            two, _ = self.attempt(0, trial, undo, most=2)
            each = max(1, two - one)  # without what does not grow with the rows
            size = int(
                min(self.size_at(0), max(1, (room - one + each) / (each * max(1, self._seq_len / tokens))))
            )
        size, self.unmeasured = min(world.from_each(size)), False
        undo()
        self._sizes.limit(0, size, writes=world.leads)
        self._observer.note(f"The micro-batch is {size} sequence(s), by the memory that one takes")

    def attempt(
        self, step: float, work: Callable[[int], Result], undo: Callable[[], None], most: int | None = None
    ) -> Result:
        """Do `work` at the size for `step`, and again at half of that for as long as memory runs out."""
        while True:
            size = self._sizes.at(step, most or self._most)
            try:
                return work(size)
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            # Here the traceback no longer holds the tensors.
            undo()
            gc.collect()
            torch.cuda.empty_cache()
            self._sizes.limit(step, half := -(-size // 2))
            news = f"out of memory at step {int(step):,} with {size} sequences at a time"
            news += f", so the micro-batch is now {half}"
            if self._world.group is not None:
                raise MicroBatchHalved(f"It ran {news}.")
            self._observer.warn(news)
