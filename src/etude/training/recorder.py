"""What a run logs and writes down. Every rank makes the calls; only rank 0 writes."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from etude.distributed.device import peak_memory
from etude.evaluation.options import Findings
from etude.runs.logs import FORMAT, History
from etude.runs.record import describe_reading, find_repeated_sources, format_times, fraction_read
from etude.training.phase import Training
from etude.training.recovery import skipped_before
from etude.training.step import StepResult
from etude.utils.logging import logger
from etude.utils.summary import Summary

Status = Literal["finished", "paused", "failed"]


class Records:
    def __init__(self, training: Training) -> None:
        around = training.around
        self._training, self._progress = training, training.progress
        self._folder, self._world, self._loggers = around.folder, around.world, around.metric_loggers
        self._history, self._logged = History(around.folder.history_file), replace(training.progress)
        self._open = False

    def begin(self) -> None:
        training, progress = self._training, self._progress
        environment = training.stepper.environment
        if training.start is not None:
            self._note_changes(training.start.value("environment", dict[str, Any]), environment)
        if self._world.is_rank_zero:
            self._folder.reopen(progress.step)
            self._history.record_kill(self._folder.metrics_file)
            self._history.add(
                "started",
                format=FORMAT,
                step=progress.step,
                steps=training.length.steps,
                phase=progress.phase,
                environment=environment | {"python": platform.python_version(), "system": platform.system()},
                precision=str(training.state.dtype).removeprefix("torch."),
                parameters=training.objective.parameter_counts(),
                best_by=training.objective.deciding_metric,
                directions=training.objective.declared_directions,
            )
            self._open = True
        if progress.step == max(progress.branched_at, progress.phase_start) and not progress.rollbacks:
            self._announce_reading()
        for each in self._loggers:
            each.start(progress.step, training.length.steps)
        self._world.wait()

    def accumulate(self, result: StepResult) -> None:
        """Add a good step's metrics to the sums for the next line. Checkpoints hold those sums, so neither a
        pause nor a rollback changes a mean."""
        progress = self._progress
        if progress.skipped_in_a_row:
            return
        for name, value in result.figures.items():
            total, steps = progress.unlogged.get(name, (0.0, 0))
            progress.unlogged[name] = total + value, steps + 1

    def step(self, result: StepResult, lr_factor: float) -> None:
        """Log the training metrics, the speed and the time, each as its mean since the last line.

        A skipped step's line has that step's own metrics, and leaves the good steps before it to the next.
        """
        training, progress, seconds = self._training, self._progress, self._training.stopwatch.take()
        steps, tokens = progress.step - self._logged.step, progress.tokens - self._logged.tokens
        sequences, self._logged = progress.cursor - self._logged.cursor, replace(progress)
        figures = dict(result.figures)
        if not progress.skipped_in_a_row:
            figures = {name: total / count for name, (total, count) in progress.unlogged.items()}
            progress.unlogged = {}
        figures |= {
            "loss_scale": result.figures["loss_scale"],
            "lr": training.config.optim.lr * lr_factor,
            "skipped_steps": progress.skipped_steps,
            "tokens": progress.tokens,
            "epoch": progress.cursor / training.splits.train.epoch_size,
        }
        if len(sources := training.sources_at(progress.cursor)) > 1:
            figures |= {f"{name}/epoch": source.epochs for name, source in sources.items()}
        if training.spikes.on:
            figures["skipped_examples"] = skipped_before(progress.skips, progress.cursor)
        costs = {
            "memory/micro_batch_size": training.stepper.micro_batch_size,
            "speed/tokens_per_second": tokens / seconds["step"],
            "speed/sequences_per_second": sequences / seconds["step"],
        }
        costs |= {f"time/{phase}": total / steps for phase, total in seconds.items()}
        costs |= {"memory/peak_bytes": max(self._world.all_gather(peak_memory(self._world.device)))}
        for each in self._loggers:
            each.log_metrics(progress.step, prefix_keys("train", figures) | costs)

    def findings(self, step: int, split: str, findings: Findings) -> None:
        for each in self._loggers:
            each.log_metrics(step, prefix_keys(split, findings.figures))
            if findings.details:
                each.log_details(step, prefix_keys(split, findings.details))
            if findings.pictures:
                each.log_pictures(step, prefix_keys(split, findings.pictures))

    def stopped(self, event: str, **values: Any) -> None:
        if self._open:
            self._open = False
            self._history.add(event, step=self._progress.step, **values)

    def crashed(self, error: Exception) -> None:
        """Only its kind, since its message may quote the data."""
        with suppress(OSError):  # it may be that the disk is full
            self.stopped("crashed", reason=type(error).__name__)

    def summary(self, status: Status, reason: str | None = None) -> Summary:
        progress = self._progress
        return Summary(
            status=status,
            step=progress.step,
            steps=self._training.length.steps,
            reason=reason,
            best_step=progress.best_step,
            tokens=progress.tokens,
            skipped_steps=progress.skipped_steps,
        )

    def end(self, summary: Summary) -> Summary:
        """The summary's file comes last, since it is what makes a run count as finished."""
        if self._world.is_rank_zero:
            self._training.around.flush()
            self.stopped(summary.status, reason=summary.reason)
            for each in self._loggers:
                each.finish(summary)
            self._folder.write_summary(summary)
        self._world.wait()
        return summary

    def _announce_reading(self) -> None:
        """Before the first step of a run or a phase, while it costs nothing to stop and change that."""
        training, progress, length = self._training, self._progress, self._training.length
        end = length.last_position or progress.cursor + (length.steps - progress.step) * length.batch_size
        sources, epochs = training.sources_at(end), end / training.splits.train.epoch_size
        share = fraction_read(sources) if sources else min(1.0, epochs)
        who = "This phase" if training.config.phases else "With its parent, it" if progress.cursor else "It"
        reading = describe_reading(share, training.objective.training_data_name, epochs, sources)
        logger.info(f"{who} will read {reading}")
        for name in find_repeated_sources(sources, epochs):
            logger.warning(
                f"{name} will be read {format_times(sources[name].epochs)}, far more often "
                "than the other sources, "
                "and the model may overfit it. Its weight in data.train sets that"
            )

    def _note_changes(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changed = [name for name in now if before.get(name) != now[name]]
        if changes := ", ".join(f"{name} {before.get(name)} to {now[name]}" for name in changed):
            logger.info(f"Changed {changes}: the same steps follow, up to float rounding and dropout's masks")


def prefix_keys(prefix: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in figures.items()}
