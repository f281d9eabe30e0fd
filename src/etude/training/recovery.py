"""Going back to before a spike in the loss, and leaving out the batches that led to it.

The steps up to those batches are taken again just as they were, so it does not matter which
checkpoint they start from.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from etude.config.schema import RollbackConfig
from etude.data.sampler import Derived, Feed
from etude.runs.checkpoint import Checkpoints, DamagedCheckpoint
from etude.training.state import Progress

Skips = list[list[int]]  # each a position in the data as the run reads it, and the examples left out there

_AVERAGED_STEPS = 20


def skipped_before(skips: Sequence[Sequence[int]], position: int) -> int:
    return sum(count for at, count in skips if at < position)


def skip_examples(feed: Feed[Any], skips: Skips) -> Feed[Any]:
    """The run keeps its length, and reads that much further."""
    if not skips:
        return feed
    return Derived(feed.epoch_size, lambda at: feed[at + skipped_before(skips, at + 1)], feed.rows)


def last_intact(checkpoints: Checkpoints, steps: range) -> int | None:
    for step in reversed(checkpoints.steps()):
        with suppress(DamagedCheckpoint):
            if step in steps and checkpoints.at(step).verified():
                return step
    return None


class Restart(NamedTuple):
    """A new loop is to go on from the checkpoint at `step`."""

    step: int
    phase: int
    skips: Skips | None = None  # after a spike: all that are known
    rollbacks: int = 0


class Spike(NamedTuple):
    steps: range  # to blame
    skips: Skips  # with their batches


class SpikeWatch:
    """All that it remembers is in the run's progress."""

    def __init__(self, config: RollbackConfig, progress: Progress, batch_size: int) -> None:
        self._config, self._progress, self._batch_size = config, progress, batch_size

    @property
    def on(self) -> bool:
        return self._config.ratio is not None

    def after_step(self, loss: float, cursor: int) -> Spike | None:
        """`cursor` is where the step's batch began."""
        progress, ratio = self._progress, self._config.ratio
        if ratio is None:
            return None
        usual = loss if progress.usual_loss is None else progress.usual_loss
        if math.isfinite(loss) and loss - usual <= (ratio - 1) * abs(usual):
            weight = 1 / min(_AVERAGED_STEPS, progress.step - self._floor)
            progress.usual_loss, progress.high_in_a_row = usual + weight * (loss - usual), 0
            return None
        progress.high_in_a_row += 1
        return self.blame(cursor) if progress.high_in_a_row >= self._config.patience else None

    def blame(self, cursor: int) -> Spike:
        """Never further back than the last rollback went, before which no checkpoint may be left."""
        progress = self._progress
        since = cursor - max((at for at, _ in progress.skips if at <= cursor), default=0)
        first = max(self._sound_step(progress.step) + 1, progress.step - since // self._batch_size)
        steps = range(first, progress.step + 1)
        at = cursor - (len(steps) - 1) * self._batch_size
        earlier = [skip for skip in progress.skips if skip[0] < at]
        within = sum(count for _, count in progress.skips[len(earlier) :])
        return Spike(steps, [*earlier, [at, within + len(steps) * self._batch_size]])

    def needed(self, checkpoints: Checkpoints) -> set[int | None]:
        """The checkpoints that a later spike could send the run back to, and the best before each."""
        if not self.on:
            return set()
        steps, sound = checkpoints.steps(), self._sound_step(self._progress.step + 1)
        first = max((step for step in steps if step <= sound), default=0)
        needed: set[int | None] = {step for step in steps if step >= first}
        for step in steps[steps.index(first) if first in steps else 0 :]:
            with suppress(DamagedCheckpoint):
                needed.add(checkpoints.at(step).values()["progress"]["best_step"])
        return needed

    @property
    def _floor(self) -> int:
        return max(self._progress.phase_start, self._progress.branched_at)

    def _sound_step(self, step: int) -> int:
        """The last that a spike found at `step` would not blame."""
        return max(self._floor, step - self._config.patience - self._config.steps)
