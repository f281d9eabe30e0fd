"""Saving checkpoints during a run: which are written and kept, and which one the run goes back to.

The files themselves are written by `etude.runs.checkpoint_writer`.
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from etude.optim.schedule import Schedule
from etude.runs.checkpoint import DamagedCheckpoint
from etude.runs.checkpoint_writer import AsyncCheckpointWriter
from etude.runs.run_folder import RunFolder
from etude.training.metrics import Stopwatch
from etude.training.recovery import Divergence, Restart, Spike, SpikeDetector
from etude.training.state import TrainState
from etude.utils.files import display_path
from etude.utils.logging import logger


class CheckpointManager:
    """Saves the state, calling `before_save` first. Every rank must call each of its methods."""

    def __init__(
        self,
        state: TrainState,
        folder: RunFolder,
        schedule: Schedule,
        spikes: SpikeDetector,
        stopwatch: Stopwatch,
        before_save: Callable[[], None],
        resumed: bool,
    ) -> None:
        self._state, self._checkpoints, self._schedule = state, folder.checkpoints, schedule
        self._spikes, self._stopwatch, self._before_save = spikes, stopwatch, before_save
        self._config, self._progress, self._context = state.config, state.progress, state.context
        self._writer = AsyncCheckpointWriter(folder, state.context, state.config.checkpoint.keep)
        # For the step, before it changes the weights; and for the trainer, after a crash.
        self.wait_until_read, self.salvage = self._writer.wait_until_read, self._writer.salvage
        self._saved_step = state.progress.step if resumed else None
        self._saved_at = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether `checkpoint.minutes` have passed since the last save, by this rank's clock."""
        return time.monotonic() - self._saved_at >= 60 * (self._config.checkpoint.minutes or math.inf)

    @property
    def last_good_path(self) -> str | None:
        """The path of the last checkpoint that is known to be good, for a message."""
        return None if self._saved_step is None else display_path(self._checkpoints.at(self._saved_step).path)

    def save(self, environment: Mapping[str, Any]) -> None:
        """Start writing a checkpoint of this step in the background, unless there is one already."""
        step, schedule, writer = self._progress.step, self._schedule, self._writer
        if step == self._saved_step:
            return
        if not self._state.weights_are_finite():
            if self._spikes.enabled and step < schedule.steps:
                return  # the next steps' losses will roll it back
            raise Divergence("the weights are not finite")
        with self._stopwatch.on_host("checkpoint"):
            writer.finish()
            self._before_save()
            contents = self._state.to_checkpoint(writer.writes, steps=schedule.steps, environment=environment)
            if writer.writes:
                protected = {self._progress.best_step, schedule.last_stable_step}
                writer.start(step, contents, protected | self._spikes.rollback_steps(self._checkpoints))
        self._saved_step, self._saved_at = step, time.monotonic()

    def wait(self) -> None:
        """Block until every rank's part of the last checkpoint is on disk."""
        self._writer.finish()
        self._context.barrier()

    def load_best_weights(self) -> bool:
        """Load the weights of the best step. If their checkpoint is damaged, warn and return False."""
        best, intact = self._checkpoints.at(self._progress.best_step or 0), True
        try:
            if self._context.is_rank_zero:
                best.verify()
        except DamagedCheckpoint as damage:
            logger.warning(f"{damage} It was the best checkpoint; the model is the last one instead.")
            intact = False
        intact = self._context.broadcast(intact)
        if intact:
            self._state.load_weights(best)
        return intact

    def roll_back(self, spike: Spike) -> Restart:
        """Return the restart from the last intact checkpoint before a spike, or raise `Divergence`."""
        self.wait()
        progress, news = self._progress, f"the loss spiked at step {self._progress.step:,}"
        before = range(progress.phase_start, spike.steps.start)
        step = self._checkpoints.find_intact_step(before) if self._context.is_rank_zero else None
        self._saved_step = step = self._context.broadcast(step)  # the later ones are not good
        if step is None:
            raise Divergence(f"{news}, and no checkpoint from before that is left")
        if progress.rollbacks >= self._config.train.rollback.most:
            raise Divergence(f"{news}, after {progress.rollbacks} rollbacks")
        logger.warning(
            f"{news}. Going back to step {step:,}, to leave out the batches of steps "
            f"{spike.steps.start:,} to {spike.steps[-1]:,}"
        )
        return Restart(step, progress.phase, spike.skips, progress.rollbacks + 1)
