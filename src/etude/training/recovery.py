"""Rolling back to before a spike in the loss, and skipping the batches that led to it.

The steps up to those batches are taken again just as they were, so it does not matter which
checkpoint they start from.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from etude.config.schema import RollbackConfig
from etude.data.sampler import Derived, Feed
from etude.runs.checkpoint import Checkpoints, DamagedCheckpoint
from etude.training.state import Progress

Skips = list[list[int]]  # each a position in the data as the run reads it, and the examples left out there

_AVERAGED_STEPS = 20


class Divergence(Exception):
    """The run cannot recover. The message is the evidence, and all ranks raise it together."""


class Spike(NamedTuple):
    """The steps that are taken to have caused a spike, and the run's skips with their batches added."""

    steps: range
    skips: Skips


class Restart(NamedTuple):
    """Where training starts again: in `phase`, from the checkpoint at `step`."""

    step: int
    phase: int
    skips: Skips | None = None  # after a spike: all that are known
    rollbacks: int = 0


class SpikeDetector:
    """Compares each loss with its running average. All of its state is in the run's progress."""

    def __init__(self, config: RollbackConfig, progress: Progress, batch_size: int) -> None:
        self._config, self._progress, self._batch_size = config, progress, batch_size
        self._first_step = max(progress.phase_start, progress.branched_at)
        self.enabled = config.ratio is not None

    def after_step(self, loss: float, cursor: int) -> Spike | None:
        """Return a spike if the loss has been high for long enough. The step's batch began at `cursor`."""
        progress, ratio = self._progress, self._config.ratio
        if ratio is None:
            return None
        usual = loss if progress.usual_loss is None else progress.usual_loss
        if math.isfinite(loss) and loss - usual <= (ratio - 1) * abs(usual):
            weight = 1 / min(_AVERAGED_STEPS, progress.step - self._first_step)
            progress.usual_loss, progress.high_in_a_row = usual + weight * (loss - usual), 0
            return None
        progress.high_in_a_row += 1
        return self.locate(cursor) if progress.high_in_a_row >= self._config.patience else None

    def locate(self, cursor: int) -> Spike:
        """Return the spike that ends at this step, whose batch began at `cursor`.

        It never reaches further back than the last rollback went, before which no checkpoint may be left.
        """
        progress = self._progress
        since = cursor - max((at for at, _ in progress.skips if at <= cursor), default=0)
        first = max(self._last_sound_step(progress.step) + 1, progress.step - since // self._batch_size)
        steps = range(first, progress.step + 1)
        at = cursor - (len(steps) - 1) * self._batch_size
        earlier = [skip for skip in progress.skips if skip[0] < at]
        within = sum(count for _, count in progress.skips[len(earlier) :])
        return Spike(steps, [*earlier, [at, within + len(steps) * self._batch_size]])

    def rollback_steps(self, checkpoints: Checkpoints) -> set[int | None]:
        """Return the checkpoints that a later spike could roll back to, and the best one before each."""
        if not self.enabled:
            return set()
        steps, sound = checkpoints.steps(), self._last_sound_step(self._progress.step + 1)
        first = max((step for step in steps if step <= sound), default=0)
        needed: set[int | None] = set()
        for step in (step for step in steps if step >= first):
            needed.add(step)
            with suppress(DamagedCheckpoint):
                needed.add(checkpoints.at(step).values()["progress"]["best_step"])
        return needed

    def _last_sound_step(self, step: int) -> int:
        """Return the last step that a spike found at `step` would not include."""
        return max(self._first_step, step - self._config.patience - self._config.steps)


def count_skipped(skips: Skips, position: int) -> int:
    """Return how many examples were skipped before a position."""
    return sum(count for at, count in skips if at < position)


def skip_examples(feed: Feed[Any], skips: Skips) -> Feed[Any]:
    """Return the feed without the skipped examples. The run keeps its length, and reads that much further."""
    if not skips:
        return feed
    return Derived(feed.epoch_size, lambda at: feed[at + count_skipped(skips, at + 1)], feed.rows)
