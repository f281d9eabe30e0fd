"""One phase of a run, made ready for the loop.

The sources of a run's data: how much of each it reads, and how much each counts in a held-out score.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from etude.config.schema import DataConfig
from etude.data.dataset import Dataset
from etude.data.labelled.dataset import RowDataset
from etude.data.sampler import Feed
from etude.data.text.corpus import TextDataset
from etude.distributed.context import DistributedContext
from etude.evaluation.options import Findings
from etude.objectives.base import Objective
from etude.optim.schedule import Schedule
from etude.runs.checkpoint import Checkpoint
from etude.runs.run_folder import RunFolder
from etude.training.callbacks import Callback, Callbacks, Run
from etude.training.metrics import Stopwatch
from etude.training.recovery import Restart, SpikeWatch, skip_examples
from etude.training.state import RunLength
from etude.training.step import HeldOut, Stepper
from etude.utils.logging import silenced
from etude.utils.metric_logger import MetricLogger
from etude.utils.summary import Source, Summary, Verdict


def training_sources(data: Dataset, feed: Feed[Any], epochs: float) -> dict[str, Source]:
    """Each source after this many epochs of the whole feed. Empty if the feed does not tell them apart."""
    sizes = _sizes(data)
    if len(feed.source_epochs) != len(sizes):
        return {}
    total, each = sum(sizes.values()), zip(sizes.items(), feed.source_epochs, strict=True)
    return {name: Source(share=size / total, epochs=epochs * own) for (name, size), own in each}


def held_out_weights(
    config: DataConfig, data: Dataset, split: Literal["valid", "test"], sources: Mapping[str, Any]
) -> dict[str, float] | None:
    """The share of the tokens that each of a split's sources is to stand for, or None to pool them.

    A score has to measure what training optimises, and the amounts that are held out do not follow the
    mixture: a small source gives a larger part of itself. So sources count by their own weights if they were
    given some, and else as they do in training.
    """
    given = getattr(config, split)
    if len(sources) < 2 or not isinstance(data, TextDataset | RowDataset):
        return None
    if isinstance(given, list) and len(given) == len(sources) and all(source.weight for source in given):
        return {name: source.weight for name, source in zip(sources, given, strict=True)}
    sizes = _sizes(data)
    if not sources.keys() <= sizes.keys():
        return None
    if data.weights:
        return dict(zip(sizes, data.weights, strict=True))
    # Rows are held out in proportion already, and files that were named count by their own size.
    return dict(sizes) if isinstance(data, TextDataset) and not isinstance(given, list) else None


def _sizes(data: Dataset) -> dict[str, int]:
    """Of each training source, in tokens or in rows."""
    if isinstance(data, TextDataset):
        return {name: len(view) for name, view in data.train.items()}
    if isinstance(data, RowDataset):
        return {name: len(rows) for name, rows in data.splits["train"].items()}
    return {}


ExportHook = Callable[[str, Path, Summary], None]  # may add files to the folder that becomes a named export


@dataclass(frozen=True)
class Surroundings:
    """What stays the same from phase to phase."""

    folder: RunFolder
    world: DistributedContext
    metric_loggers: Sequence[MetricLogger]  # only rank 0 has any
    check_data: Callable[[], None]  # raises if a file that the run reads in place has changed
    on_export: ExportHook
    callbacks: Sequence[Callback]
    build_objective: Callable[[int], Objective[Any, Any]]  # for a phase, with no weights yet
    # Draws the conclusions from the facts in a finished run's summary, and from the files in its folder.
    judge: Callable[[RunFolder, Summary], Verdict]

    def flush(self) -> None:
        """Before a checkpoint or the summary: refuse changed data, and get the metrics onto the disk."""
        self.check_data()
        for each in self.metric_loggers:
            each.flush()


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
        with silenced():  # they were reported when the run began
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
        )
        self.state = state = self.stepper.state
        if start is not None:
            state.restore(start)
        self.progress = progress = state.progress = state.progress.enter_phase(objective.setup.phase)
        if restart and restart.skips:
            progress.skips, progress.rollbacks = restart.skips, restart.rollbacks
        self.feed = skip_examples(self.splits.train, progress.skips)
        self.spikes = SpikeWatch(config.train.rollback, progress, config.train.batch_size)
        self.length = RunLength.of(config.train, self.splits, progress)
        self.schedule = Schedule(config.optim, self.length.steps, progress.branched_at, progress.phase_start)
        run = Run(state, self.length.steps, around.folder.path, around.world, around.metric_loggers)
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
