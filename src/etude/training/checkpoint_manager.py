"""Which checkpoints a run writes and keeps, and which one it goes back to."""

import math
import time

from etude.runs.checkpoint_writer import AsyncCheckpointWriter
from etude.training.phase import Training
from etude.training.recovery import Restart, Spike, last_intact
from etude.utils.files import display_path
from etude.utils.logging import logger


class Divergence(Exception):
    """Its message is the evidence. All processes raise it together."""


class CheckpointManager:
    def __init__(self, training: Training) -> None:
        self._training, self._progress = training, training.progress
        self._world, self._checkpoints = training.around.world, training.around.folder.checkpoints
        self.saver = AsyncCheckpointWriter(
            training.around.folder, self._world, training.config.checkpoint.keep
        )
        self._saved_step = training.progress.step if training.start else None
        self._saved_at = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """By this process's clock."""
        minutes = self._training.config.checkpoint.minutes
        return time.monotonic() - self._saved_at >= 60 * (minutes or math.inf)

    @property
    def last_good(self) -> str | None:
        return None if self._saved_step is None else display_path(self._checkpoints.at(self._saved_step).path)

    def save(self) -> None:
        training, step, saver = self._training, self._progress.step, self.saver
        if step == self._saved_step:
            return
        if not training.state.weights_are_finite():
            if training.spikes.on and step < training.length.steps:
                return  # the next steps' losses will roll it back
            raise Divergence("the weights are not finite")
        with training.stopwatch.on_host("checkpoint"):
            saver.finish()
            training.around.flush()
            notes = {"steps": training.length.steps, "environment": training.stepper.environment}
            contents = training.state.contents(saver.writes, **notes)
            if saver.writes:
                kept = {self._progress.best_step, training.schedule.last_stable_step}
                saver.start(step, contents, kept | training.spikes.needed(self._checkpoints))
        self._saved_step, self._saved_at = step, time.monotonic()

    def settle(self) -> None:
        """Until every process's part of the last checkpoint is on disk."""
        self.saver.finish()
        self._world.wait()

    def roll_back(self, spike: Spike) -> Restart:
        self.settle()
        progress, news = self._progress, f"the loss spiked at step {self._progress.step:,}"
        before = range(progress.phase_start, spike.steps.start)
        sound = last_intact(self._checkpoints, before) if self._world.is_rank_zero else None
        self._saved_step = sound = self._world.broadcast(sound)  # the later ones are not good
        if sound is None:
            raise Divergence(f"{news}, and no checkpoint from before that is left")
        if progress.rollbacks >= self._training.config.train.rollback.most:
            raise Divergence(f"{news}, after {progress.rollbacks} rollbacks")
        logger.warning(
            f"{news}. Going back to step {sound:,}, to leave out the batches of steps "
            f"{spike.steps.start:,} to {spike.steps[-1]:,}"
        )
        return Restart(sound, progress.phase, spike.skips, progress.rollbacks + 1)
