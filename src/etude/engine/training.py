"""One phase of a run, made ready for the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from etude.config.fields import settled
from etude.engine.callbacks import Callback, Callbacks, Run
from etude.engine.checkpoint import Checkpoint
from etude.engine.length import Length
from etude.engine.rollback import Restart, SpikeWatch, without
from etude.engine.run_folder import RunFolder
from etude.engine.sources import held_out_weights, training_sources
from etude.engine.step import HeldOut, Stepper
from etude.engine.timing import Stopwatch
from etude.evaluation.findings import Findings
from etude.objectives.base import Objective
from etude.observer import Observer
from etude.optim.schedule import Schedule
from etude.parallel.world import World
from etude.summary import Source, Summary, Verdict


@dataclass(frozen=True)
class Surroundings:
    """What stays the same from phase to phase."""

    folder: RunFolder
    world: World
    observer: Observer
    callbacks: Sequence[Callback]
    build_objective: Callable[[int], Objective[Any, Any]]  # for a phase, with no weights yet
    # Draws the conclusions from the facts in a finished run's summary, and from the files in its folder.
    judge: Callable[[RunFolder, Summary], Verdict]


class Training:
    def __init__(
        self,
        objective: Objective[Any, Any],
        start: Checkpoint | None,
        around: Surroundings,
        restart: Restart | None = None,
    ) -> None:
        self.objective, self.start, self.around = objective, start, around
        self.config = config = objective.setup.config
        self.splits = objective.splits()
        self.stopwatch = Stopwatch(around.world.device)
        self.stepper = Stepper(
            objective,
            config,
            around.world,
            self.stopwatch,
            self.splits.tokens_per_example,
            resumes=start is not None,
            memory_file=around.folder.memory_file,
            observer=around.observer,
        )
        self.state = state = self.stepper.state
        if start is not None:
            state.restore(start)
        self.progress = progress = state.progress = state.progress.entering(objective.setup.phase)
        if restart and restart.skips:
            progress.skips, progress.rollbacks = restart.skips, restart.rollbacks
        self.feed = without(self.splits.train, progress.skips)
        self.spikes = SpikeWatch(config.train.rollback, progress, settled(config.train.batch_size))
        self.length = Length.of(config.train, self.splits, progress)
        self.schedule = Schedule(config.optim, self.length.steps, progress.branched_at, progress.phase_start)
        run = Run(state, self.length.steps, around.folder.path, around.world, around.observer)
        self.callbacks = Callbacks(around.callbacks, run, around.world)

    @property
    def early_end(self) -> str | None:
        """Why no further step is to be taken, though the schedule may have more."""
        if 0 < (self.config.train.patience or 0) <= self.progress.validations_since_best:
            return "patience"
        return "callback" if self.progress.cut_short else None

    @property
    def is_last_phase(self) -> bool:
        return self.progress.phase + 1 >= len(self.config.phases or ())

    @property
    def is_over(self) -> bool:
        return self.progress.step >= self.length.steps or self.early_end is not None

    def validate(self) -> Findings:
        return self.stepper.validate(self.held_out("valid"))

    def held_out(self, split: Literal["valid", "test"]) -> HeldOut:
        """As it is scored: only validation stops at `eval.max_batches`."""
        sources, weights = getattr(self.splits, split), None
        if self.progress.weighs_sources:
            weights = held_out_weights(self.config.data, self.objective.setup.corpus, split, sources)
        return HeldOut(sources, weights, self.config.eval.max_batches if split == "valid" else None)

    def sources_at(self, cursor: int) -> dict[str, Source]:
        """How often this phase has read each source of the training data by that position."""
        feed = self.splits.train
        return training_sources(self.objective.setup.corpus, feed, cursor / feed.epoch_size)
