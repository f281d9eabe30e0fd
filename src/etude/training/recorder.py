"""What the trainer writes down: metrics for the loggers, the run's history, and its summary."""

import math
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from etude.distributed.device import peak_memory
from etude.evaluation.result import EvalResult
from etude.runs.checkpoint import Checkpoint
from etude.runs.record import HISTORY_FORMAT, History
from etude.runs.run_folder import RunFolder
from etude.training.metrics import deciding_metric, declared_directions, prefix_keys
from etude.training.phase import TrainingPhase
from etude.training.state import TrainState, count_parameters
from etude.training.step import StepResult
from etude.utils.logging import logger
from etude.utils.metrics import MetricLogger
from etude.utils.summary import Summary, describe_reading, find_repeated_sources, format_times

_MOST_DETAILS, _LEAST_STEPS_BETWEEN_DETAILS = 20, 10  # of the training steps in a run


class Recorder:
    """Records one phase of a run. Every rank makes the calls, and only rank 0 has loggers or writes."""

    def __init__(
        self,
        state: TrainState,
        phase: TrainingPhase,
        folder: RunFolder,
        loggers: Sequence[MetricLogger],
        check_data: Callable[[], None],
    ) -> None:
        self._objective, self._config, self._dtype = state.objective, state.config, state.dtype
        self._progress, self._context = state.progress, state.context
        self._phase, self._reader, self._length = phase, phase.reader, phase.length
        self._folder, self._loggers, self._check_data = folder, loggers, check_data
        self._history, self._is_running = History(folder.history_file), False
        self._last_logged = replace(state.progress)

    def start(self, environment: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Clear away what came after the checkpoint, and record that training starts from there."""
        objective, progress = self._objective, self._progress
        if checkpoint:
            _note_changes(checkpoint.value("environment", dict[str, Any]), environment)
        if self._context.is_rank_zero:
            self._folder.reopen(progress.step)
            self._history.record_kill(self._folder.metrics_file)
            self._history.add(
                "started",
                format=HISTORY_FORMAT,
                step=progress.step,
                steps=self._length.steps,
                phase=progress.phase,
                environment=environment | {"python": platform.python_version(), "system": platform.system()},
                precision=str(self._dtype).removeprefix("torch."),
                parameters=count_parameters(objective),
                best_by=deciding_metric(objective),
                progress_metrics=list(objective.progress_metrics),
                directions=declared_directions(objective),
            )
            self._is_running = True
        if progress.step == max(progress.branched_at, progress.phase_start) and not progress.rollbacks:
            self._announce_data_use()
        for each in self._loggers:
            each.start(progress.step, self._length.steps)
        self._context.barrier()

    def log_step(self, result: StepResult) -> None:
        """Tell the loggers that a step has ended, and now and then give them its details."""
        step, shown = (
            self._progress.step,
            {name: result.metrics[name] for name in self._objective.progress_metrics},
        )
        every = max(_LEAST_STEPS_BETWEEN_DETAILS, math.ceil(self._length.steps / _MOST_DETAILS))
        is_due = (step == 1 or step % every == 0) and not self._config.data.confidential
        for each in self._loggers:
            each.log_step(step, shown, result.tokens)
            if result.details and is_due:
                each.log_details(step, prefix_keys("train", result.details))

    def accumulate(self, result: StepResult) -> None:
        """Add a good step's metrics to the sums for the next line.

        Checkpoints hold those sums, so neither a pause nor a rollback changes a mean.
        """
        progress = self._progress
        if not progress.skipped_in_a_row:
            for name, value in result.metrics.items():
                total, steps = progress.unlogged.get(name, (0.0, 0))
                progress.unlogged[name] = total + value, steps + 1

    def log_training(self, result: StepResult, lr_factor: float, seconds: Mapping[str, float]) -> None:
        """Log the training metrics, the speed and the time, each as its mean since the last line.

        A skipped step's line has that step's own metrics, and leaves the good steps before it to the next.
        """
        config, progress, context, last = self._config, self._progress, self._context, self._last_logged
        self._last_logged, metrics = replace(progress), dict(result.metrics)
        if not progress.skipped_in_a_row:
            metrics = {name: total / count for name, (total, count) in progress.unlogged.items()}
            progress.unlogged = {}
        metrics |= {
            "loss_scale": result.metrics["loss_scale"],
            "lr": config.optim.lr * lr_factor,
            "skipped_steps": progress.skipped_steps,
            "tokens": progress.tokens,
            "epoch": self._reader.epochs(progress.cursor),
        }
        sizes = {each.config.train.batch_size for each in self._objective.setup.phases}
        if config.train.ramp.is_on or len(sizes) > 1:
            metrics["batch_size"] = result.examples
        sources = self._reader.sources(progress.cursor)
        if len(sources) > 1:
            metrics |= {f"{name}/epoch": source.epochs for name, source in sources.items()}
        if config.train.rollback.ratio is not None:
            metrics["skipped_examples"] = progress.count_skipped(progress.cursor)
        costs = {
            "memory/micro_batch_size": result.micro_batch_size,
            "speed/tokens_per_second": (progress.tokens - last.tokens) / seconds["step"],
            "speed/sequences_per_second": (progress.cursor - last.cursor) / seconds["step"],
            **{f"time/{part}": total / (progress.step - last.step) for part, total in seconds.items()},
            "memory/peak_bytes": max(context.all_gather(peak_memory(context.device))),
        }
        self.log_metrics(progress.step, prefix_keys("train", metrics) | costs)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Pass metrics to the loggers, if there are any."""
        for each in self._loggers if metrics else ():
            each.log_metrics(step, metrics)

    def log_evaluation(self, step: int, split: str, scores: EvalResult) -> None:
        """Log an evaluation's metrics, details and pictures, with `split/` before each key."""
        self.log_metrics(step, prefix_keys(split, scores.metrics))
        for each in self._loggers:
            if scores.details:
                each.log_details(step, prefix_keys(split, scores.details))
            if scores.pictures:
                each.log_pictures(step, prefix_keys(split, scores.pictures))

    def flush(self) -> None:
        """Check that the data is unchanged, and get all that was logged onto the disk."""
        self._check_data()
        for each in self._loggers:
            each.flush()

    def stop(self, event: str, **values: Any) -> None:
        """Add to the history the event that ended this stretch of training, unless one is there."""
        if self._is_running:
            self._is_running = False
            self._history.add(event, step=self._progress.step, **values)

    def record_crash(self, error: Exception) -> None:
        """Add a crash to the history by the error's class alone, since its message may quote the data."""
        with suppress(OSError):  # it may be that the disk is full
            self.stop("crashed", reason=type(error).__name__)

    def summarize(self, status: Literal["finished", "paused", "failed"], reason: str | None) -> Summary:
        """Return a summary of how far the run has come, with no scores."""
        progress, steps = self._progress, self._length.steps
        return Summary(
            status, progress.step, steps, reason, progress.best_step, progress.tokens, progress.skipped_steps
        )

    def end(self, summary: Summary) -> Summary:
        """Record how the run ended. `summary.json` comes last, since it makes a run count as finished."""
        if self._context.is_rank_zero:
            self.flush()
            self.stop(summary.status, reason=summary.reason)
            for each in self._loggers:
                each.finish(summary)
            self._folder.write_summary(summary)
        self._context.barrier()
        return summary

    def _announce_data_use(self) -> None:
        """Say how much of the data will be read, while it costs nothing to stop and change that."""
        progress, reader, end = self._progress, self._reader, self._phase.last_cursor
        sources, epochs = reader.sources(end), reader.epochs(end)
        who = "With its parent, it will" if reader.epochs(progress.cursor) else "It will"
        if self._config.phases:
            who = "With the earlier ones, this phase will" if progress.phase else "This phase will"
        data_name = self._objective.training_data_name
        logger.info(f"{who} read {describe_reading(reader.fraction_read(end), data_name, epochs, sources)}")
        for name, fraction in reader.find_early_repeats().items():
            logger.warning(
                f"{name} starts again in another order, so about {fraction:.0%} of what is read of it now "
                "has been read before. A source that had the weight 0 until now would be new"
            )
        for name in find_repeated_sources(sources, epochs):
            logger.warning(
                f"{name} will be read {format_times(sources[name].epochs)}, far more often than the other "
                "sources, and the model may overfit it. Its weight in data.train sets that"
            )


def _note_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changed = (name for name in now if before.get(name, now[name]) != now[name])
    changes = [f"{name} {before[name]} to {now[name]}" for name in changed]
    if changes:
        logger.info(
            f"Changed {', '.join(changes)}: the same steps follow, up to float rounding and dropout's masks"
        )
