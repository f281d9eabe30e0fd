"""One phase of a run: its data, its length and its schedule, as they follow from the phases before it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from etude.config.settings import StoredInt
from etude.data.bookmark import Bookmark
from etude.data.sampler import Feed
from etude.errors import ConfigError
from etude.objectives.base import Objective
from etude.optim.schedule import Schedule, Span
from etude.runs.checkpoint import Checkpoint
from etude.training.reader import Reader, go_on
from etude.training.state import Progress, RunLength
from etude.utils.logging import silenced

BuildObjective = Callable[[int], Objective[Any, Any]]  # from the index of a phase


class Handover(NamedTuple):
    """What a checkpoint tells a later phase or a branch, beside the progress."""

    steps: int  # the step at which its phase was to end
    bookmark: Bookmark | None  # which checkpoints of earlier releases lack

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Handover":
        """Read it from `state.json`."""
        return cls(checkpoint.value("steps", StoredInt), checkpoint.value("bookmark", Bookmark | None))


class TrainingPhase:
    """The phase of an objective, from `progress` on. A run without `phases` is one phase.

    If `progress` is still in the phase before, `handover` says how that ended.
    """

    def __init__(
        self,
        objective: Objective[Any, Any],
        progress: Progress,
        build_objective: BuildObjective,
        handover: Handover | None = None,
    ) -> None:
        self.objective, self.config, self.build_objective = objective, objective.setup.config, build_objective
        with silenced():  # they were reported when the run began
            self.splits = objective.splits()
        if not self.config.eval.test:
            self.splits = replace(self.splits, test={})
        enters = progress.phase != objective.setup.phase
        if enters:
            assert handover
            progress = self._enter(progress, handover.bookmark)
        elif not progress.step:
            progress = replace(progress, bookmark=Bookmark())
        self.progress = progress
        self.reader = Reader(self.splits.train, objective.setup.corpus, progress)
        earlier = objective.setup.phases[objective.setup.shuffle : progress.phase]
        lengths = [phase.config.train for phase in earlier]
        self.length = RunLength.from_config(self.config.train, self.splits, progress, lengths)
        if enters and handover and (span := progress.schedule):
            unused = handover.steps - progress.step  # if the phase before ended early
            end = span.end - unused if self._shares_schedule_with_next else self.length.steps
            progress.schedule = replace(span, end=end)

    @classmethod
    def starting_from(
        cls, checkpoint: Checkpoint | None, objective: Objective[Any, Any], build_objective: BuildObjective
    ) -> "TrainingPhase":
        """Return the objective's phase from a checkpoint on, or from the start of the run."""
        if checkpoint is None:
            return cls(objective, Progress(), build_objective)
        progress = checkpoint.value("progress", Progress)
        return cls(objective, progress, build_objective, Handover.read(checkpoint))

    @property
    def is_last(self) -> bool:
        """Whether the run ends with this phase."""
        return self.progress.phase + 1 >= len(self.config.phases or ())

    @property
    def last_cursor(self) -> int:
        """The cursor after the phase's last step."""
        return self.length.cursor_after(self.progress.cursor, self.length.steps - self.progress.step)

    @cached_property
    def schedule(self) -> Schedule:
        """The schedule. Where it goes on through later phases, finding its end builds their objectives."""
        progress, last = self.progress, self
        if progress.schedule is None:
            while last._shares_schedule_with_next:
                last = last._build_next()
            progress.schedule = Span(last.length.steps, progress.phase_start, progress.branched_at)
        return Schedule(self.config.optim, progress.schedule)

    def following(self) -> "TrainingPhase":
        """Return the next phase as it will be if this one runs to its end."""
        self.progress.schedule = self.schedule.span
        return self._build_next()

    def _build_next(self) -> "TrainingPhase":
        progress, steps, cursor = self.progress, self.length.steps, self.last_cursor
        tokens = progress.tokens + round((cursor - progress.cursor) * self.splits.tokens_per_example)
        at_end = replace(progress, step=steps, cursor=cursor, tokens=tokens)
        objective, bookmark = self.build_objective(progress.phase + 1), self.reader.bookmark(cursor)
        return TrainingPhase(objective, at_end, self.build_objective, Handover(steps, bookmark))

    @property
    def _shares_schedule_with_next(self) -> bool:
        return not (self.is_last or self.objective.setup.phases[self.progress.phase + 1].restarts_schedule)

    def _enter(self, progress: Progress, reached: Bookmark | None) -> Progress:
        """Return the progress at the phase's start. It has no best yet, since its losses may not compare."""
        setup = self.objective.setup
        earlier, own = setup.phases[setup.phase - 1 : setup.phase + 1]
        shuffles = own.shuffle == setup.phase
        is_alike = not own.restarts_schedule and own.config.data == earlier.config.data
        if reached and progress.bookmark:
            sources, has_memory = range(len(reached.sources)), bool(self.objective.initial_carry())
            progress = go_on(progress, reached, self.splits.train, sources, has_memory, shuffles)
        progress = (progress.with_data_rewound() if shuffles else progress).without_best()
        return replace(
            progress,
            phase=setup.phase,
            phase_start=progress.step,
            phase_cursor=progress.cursor,
            schedule=None if own.restarts_schedule else progress.schedule,
            epochs_begun=0,
            usual_loss=progress.usual_loss if is_alike else None,  # other data may well be harder
            high_in_a_row=0,
        )


def check_feed(objective: Objective[Any, Any], feed: Feed[Any]) -> None:
    """Raise if the run asks for a ramp or for other weights, and the objective's feed cannot give them."""
    setup = objective.setup
    if setup.config.train.ramp.is_on and (feed.rows > 1 or objective.initial_carry()):
        raise ConfigError(
            "train.ramp changes the batch from step to step, but here each row has a memory, or each step "
            "is of one kind. Give each of several phases a train.batch_size instead."
        )
    if any(phase.config.data.weights for phase in setup.phases) and not feed.places(0):
        raise ConfigError(
            "data.weights is for sources that are shuffled and mixed, but this run reads them in an order "
            "of its own, as a model with memory does. A branch can have another data.train."
        )
