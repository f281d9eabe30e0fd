"""The trainer: the life of a run, from its first step to its exported model. Start reading at `fit`.

Every rank runs the same code and makes the same choices. Rank 0 writes the run's files, but for
checkpoint shards.
"""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from etude.config.settings import validate_stored
from etude.data.io.writers import write_table
from etude.distributed.context import DistributedContext
from etude.distributed.environment import Pause, Signals
from etude.distributed.parallelize import ParallelModel
from etude.errors import DivergedError, InputError
from etude.evaluation.result import EvalResult
from etude.objectives.base import Objective
from etude.optim.optimizer import Optimizer
from etude.runs.checkpoint import Checkpoint
from etude.runs.run_folder import RunFolder
from etude.training.callbacks import Callback, CallbackRunner
from etude.training.checkpoint_manager import (
    CheckpointManager,
    Divergence,
    Restart,
    Spike,
    SpikeDetector,
)
from etude.training.eval_tasks import TaskEvaluator, TaskScorers
from etude.training.evaluator import Evaluator
from etude.training.metrics import Stopwatch, deciding_metric, find_directions, prefix_keys, validation_cost
from etude.training.micro_batch_size import MicroBatchSizer
from etude.training.phase import TrainingPhase
from etude.training.recorder import Recorder
from etude.training.state import (
    TrainState,
    assign_weights,
    find_export_rounding,
    saved_tensors,
    training_dtype,
)
from etude.training.step import TrainStep
from etude.utils.logging import logger
from etude.utils.metrics import MetricLogger
from etude.utils.summary import Summary, Verdict


class Trainer:
    """Trains an objective through all of a run's phases, from the start or from `checkpoint`.

    `build_objective` builds the objective of a phase, with no weights yet. Only rank 0 needs `loggers`,
    `check_data`, `judge` and `export`. `check_data` runs before anything is saved, and raises if the data
    files have changed. `judge` gives a finished run's verdict, and `export` writes its models.
    """

    def __init__(
        self,
        objective: Objective[Any, Any],
        checkpoint: Checkpoint | None,
        folder: RunFolder,
        context: DistributedContext,
        signals: Signals,
        build_objective: Callable[[int], Objective[Any, Any]],
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[MetricLogger] = (),
        check_data: Callable[[], None] = lambda: None,
        judge: Callable[[Path, Summary], Verdict] | None = None,
        export: Callable[[Objective[Any, Any], Summary], None] | None = None,
        tasks: TaskScorers | None = None,
    ) -> None:
        self.folder, self.context, self.signals = folder, context, signals
        self._build_objective, self._user_callbacks, self._loggers = build_objective, callbacks, loggers
        self._check_data, self._judge, self._export, self._tasks = check_data, judge, export, tasks or {}
        self._checkpoint_at = folder.checkpoints.at
        self._set_up(objective, checkpoint)

    def _set_up(
        self, objective: Objective[Any, Any], checkpoint: Checkpoint | None, restart: Restart | None = None
    ) -> None:
        """Put the objective on its devices, load the checkpoint, and build the parts that train one phase."""
        config, folder, context = objective.setup.config, self.folder, self.context
        if config.phases:
            logger.info(f"Phase {objective.setup.phase + 1} of {len(config.phases)}")
        self.objective, self.config, self._resumed_from = objective, config, checkpoint
        self.phase = phase = TrainingPhase.starting_from(checkpoint, objective, self._build_objective)
        self.splits, self.length, self.schedule = phase.splits, phase.length, phase.schedule

        live = saved_tensors(objective)
        saved = checkpoint.check_fit("weights", live) if checkpoint else {}
        from_checkpoint = {live[name]: tensor.dtype for name, tensor in saved.items()}
        dtype = training_dtype(objective, context.device, checkpoint)
        model = ParallelModel(objective.train(), config, context, dtype, from_checkpoint)
        optimizer = Optimizer(objective, config.optim, context.device_group)
        state = TrainState(objective, optimizer, config, context, dtype)
        if checkpoint:
            state.load(checkpoint)
        self.progress = progress = state.progress = phase.progress
        if restart and restart.skips:
            progress.skips, progress.rollbacks = restart.skips, restart.rollbacks

        splits, length = self.splits, self.length
        self.spikes = SpikeDetector(config.train.rollback, progress, length)
        self.stopwatch = stopwatch = Stopwatch(context.device)
        self.recorder = Recorder(state, phase, folder, self._loggers, self._check_data)
        self.checkpoints = CheckpointManager(
            state, folder, phase, self.spikes, stopwatch, self.recorder.flush, checkpoint
        )
        sizer = MicroBatchSizer(
            objective, config, context, splits.tokens_per_example, folder.micro_batch_size_file
        )
        before_update = self.checkpoints.wait_until_read
        self.train_step = TrainStep(model, state, phase.reader.feed, length, sizer, stopwatch, before_update)
        self._exchanged_flags: list[bool] = []
        self._validation: EvalResult | None = None  # of the latest step, if that had one
        self.evaluator = Evaluator(model, state, splits, sizer, self.train_step.discard_partial_step)
        self.tasks = TaskEvaluator(self._tasks, model, state)
        self.callbacks = CallbackRunner(self._user_callbacks, state, length.steps, folder.path)

    def fit(self) -> Summary:
        """Train until the run finishes or pauses, and return its summary.

        Most runs go round this loop once. A further phase, or a rollback after a spike in the loss, starts
        again from a checkpoint, just as a resumed run does.
        """
        while True:
            self.recorder.start(self.train_step.environment, self._resumed_from)
            try:
                with self.context.watched():
                    stop = self._train_phase()
                if isinstance(stop, Pause):
                    self.checkpoints.wait()
                    return self.recorder.end(self._summarize_pause(stop))
                if isinstance(stop, Spike):
                    restart = self.checkpoints.roll_back(stop)
                    self.recorder.stop("rolled_back", to=restart.step)
                else:
                    self._end_phase()
                    if self.phase.is_last:
                        return self.recorder.end(self._finish())
                    self.recorder.stop("phase_ended")
                    restart = Restart(self.progress.step, self.progress.phase + 1)
            except Divergence as evidence:
                self._record_failure(str(evidence))
                raise DivergedError(self._describe_divergence(evidence)) from None
            except Exception as error:
                self.checkpoints.wait_after_failure()
                self.recorder.record_crash(error)
                raise
            except SystemExit:  # from a callback or an objective. Only a second Ctrl-C abandons a save.
                self.checkpoints.wait_after_failure()
                raise
            self._restart(restart)

    def _train_phase(self) -> Pause | Spike | None:
        """Take steps until the phase is over, or return the pause or the spike that comes first."""
        self.train_step.measure_micro_batch_size()
        if self.spikes.enabled:  # so that there is a checkpoint to roll back to
            self._save_checkpoint()
        self._evaluate_before_training()
        while not self._is_phase_over:
            pause, save_is_overdue = self._sync_stop_flags()
            if pause:
                self._save_checkpoint()
                return pause
            if save_is_overdue and not self.progress.skipped_in_a_row:
                self._save_checkpoint()
            if spike := self._step():
                return spike
        return None

    def _step(self) -> Spike | None:
        """Take one optimizer step, then log, validate and save a checkpoint if they are due."""
        config, progress = self.config, self.progress
        cursor, lr_factor = progress.cursor, self.schedule.factor(progress.step + 1)
        self._validation = None

        with self.stopwatch.on_host("step"):
            result = self.train_step.run(lr_factor, self._read_flags)
        self._exchanged_flags = result.flags if self.context.world_size > 1 else []
        self.recorder.log_step(result)
        if spike := self.spikes.after_step(result.metrics["loss"], cursor):
            return spike
        self.callbacks.call("after_step", result.metrics)

        self.recorder.accumulate(result)
        # Without validation, the first step's loss is all that shows where the model started.
        shows_start = progress.step == 1 and not self.splits.valid
        if self._is_due(config.log.every, cursor) or progress.skipped_in_a_row or shows_start:
            self.recorder.log_training(result, lr_factor, self.stopwatch.take())
        if progress.skipped_in_a_row >= config.train.max_skipped_steps:
            raise Divergence(f"the last {progress.skipped_in_a_row} steps were not finite")

        evaluates = self._is_due(self.length.validation_interval(config.eval, progress), cursor)
        if evaluates and self.splits.valid:
            is_finite = self._validate()
            if not is_finite and self.spikes.enabled:
                return self.spikes.locate(cursor)
            if not is_finite:
                raise Divergence("the validation loss is not finite")
        if progress.high_in_a_row and self._is_phase_over:  # no step is left for the loss to recover in
            return self.spikes.locate(cursor)
        if evaluates and self._tasks:
            with self.stopwatch.on_host("validation"):
                self.recorder.log_metrics(progress.step, self.tasks.evaluate())
            self._exchanged_flags = []  # a signal may have come since

        callback_metrics, callback_saves = self.callbacks.take_requests()
        self.recorder.log_metrics(progress.step, callback_metrics)
        routine = callback_saves or self._is_due(config.checkpoint.every, cursor)
        needed = progress.step in (progress.best_step, self.schedule.last_step_before_decay)
        # During a streak of skipped steps, routine checkpoints would push out the last good ones.
        if needed or self.checkpoints.is_at_milestone or (routine and not progress.skipped_in_a_row):
            self._save_checkpoint()
        return None

    def _validate(self) -> bool:
        """Validate, note if this model is the best, and return whether the loss is finite."""
        progress, cost = self.progress, partial(validation_cost, self.objective)
        with self.stopwatch.on_host("validation"):
            scores = self.evaluator.validate()
        self._exchanged_flags = []  # a signal may have come since
        self.recorder.log_evaluation(progress.step, "valid", scores)
        if not math.isfinite(scores.metrics["loss"]):
            return False
        self._validation = scores
        progress.validations_since_best += 1
        if progress.best_step is None or cost(scores.metrics) < cost(progress.best_metrics):
            progress.record_best(scores)
        self.callbacks.call("after_validation", scores.metrics)
        return True

    def _evaluate_before_training(self) -> None:
        """Score the model that a run or its last phase starts from, for the verdict.

        Scoring draws no random numbers that training would draw.
        """
        progress, splits = self.progress, self.splits
        if progress.step == progress.branched_at:
            progress.weighs_sources, progress.start_test_metrics = True, {}
            if splits.valid or splits.test:
                self.train_step.run_epoch_hooks()
            if splits.valid:
                scores = self.evaluator.validate()
                self.recorder.log_evaluation(progress.step + 1, "initial", scores)
                try:  # an `eval.best_by` that names no metric should fail now, not at the first validation
                    validation_cost(self.objective, scores.metrics)
                except InputError as error:
                    self._record_failure(str(error))
                    raise
            if splits.test:
                progress.start_test_metrics = dict(self.evaluator.evaluate("test").metrics)
            self.recorder.log_metrics(progress.step + 1, prefix_keys("initial", self.tasks.evaluate()))
        elif progress.step == progress.phase_start and self.phase.is_last and splits.valid:
            self.train_step.run_epoch_hooks()
            progress.phase_start_metrics = dict(self.evaluator.validate().metrics)

    def _save_checkpoint(self) -> None:
        self.checkpoints.save(self.train_step.environment)

    def _sync_stop_flags(self) -> tuple[Pause | None, bool]:
        """Return the most urgent reason to pause, if any, and whether the checkpoint timer has run out.

        Signals and clocks differ between ranks, so a flag set on any rank counts for all. The last step has
        usually exchanged them already.
        """
        flags, self._exchanged_flags = self._exchanged_flags or self.context.any_rank(self._read_flags()), []
        *is_set, overdue = flags
        is_set.append(self._is_at_stop)
        pauses = Pause.INTERRUPT, Pause.SIGNAL, Pause.TIME_LIMIT, Pause.STOP_AT
        return next((pause for pause, flag in zip(pauses, is_set, strict=True) if flag), None), overdue

    @property
    def _is_at_stop(self) -> bool:
        """Whether the run has come to `train.stop_at`, which is a step or a fraction of its last phase."""
        stop_at, progress = self.config.train.stop_at or math.inf, self.progress
        if stop_at >= 1:
            return progress.step >= stop_at
        start = max(progress.phase_start, progress.branched_at)
        return self.phase.is_last and (progress.step - start) / (self.length.steps - start) >= stop_at

    def _summarize_pause(self, pause: Pause) -> Summary:
        """Return the summary of a saved run. At a fraction, it has scores by which to compare it with others.

        They choose no best model and use no patience, so the run resumes as if it had never been scored.
        """
        summary, stop_at = self.recorder.summarize("paused", pause.value), self.config.train.stop_at
        if pause is not Pause.STOP_AT or not (stop_at and stop_at < 1 and self.splits.valid):
            return summary
        with self.context.watched():
            scores = self._validation or self.evaluator.validate()
        metrics = prefix_keys("valid", _drop_non_finite(scores.metrics))
        return replace(summary, metrics=metrics, spreads=prefix_keys("valid", scores.spreads))

    def _read_flags(self) -> list[bool]:
        """Return whether this rank has been interrupted or signalled, is out of time, and is due to save."""
        received, most = self.signals.received, self.config.train.max_minutes or math.inf
        signalled = [received is Pause.INTERRUPT, received is Pause.SIGNAL]
        return [*signalled, self.signals.minutes >= most, self.checkpoints.is_overdue]

    def _is_due(self, every: int | Literal["epoch"], cursor_before: int) -> bool:
        """Return whether this interval has elapsed with the step just taken. On the final step it has."""
        progress, feed = self.progress, self.splits.train
        if progress.step == self.length.steps or progress.cut_short:
            return True
        if every == "epoch":
            return cursor_before // feed.epoch_size < progress.cursor // feed.epoch_size
        return every > 0 and progress.step % every == 0

    @property
    def _early_stop_reason(self) -> str | None:
        patience = self.config.train.patience
        if patience and self.progress.validations_since_best >= patience:
            return "patience"
        return "callback" if self.progress.cut_short else None

    @property
    def _is_phase_over(self) -> bool:
        return self.progress.step >= self.length.steps or self._early_stop_reason is not None

    def _end_phase(self) -> None:
        """Save the phase's last checkpoint. A run that skipped the second half of its steps has diverged."""
        skipped, steps = self.progress.skipped_in_a_row, self.progress.step - self.progress.branched_at
        if self.phase.is_last and skipped >= max(2, steps // 2):
            raise Divergence(f"the last {skipped} steps were not finite")
        self._save_checkpoint()
        self.checkpoints.wait()

    def _restart(self, restart: Restart) -> None:
        """Start again from a checkpoint, after dropping all that holds the model, since two may not fit."""
        del self.objective, self.phase, self.splits, self.train_step, self.evaluator
        del self.recorder, self.checkpoints, self.callbacks, self.tasks
        gc.collect()
        self._set_up(self._build_objective(restart.phase), self._checkpoint_at(restart.step), restart)

    def _finish(self) -> Summary:
        """Go back to the best weights, test them, judge the run, and export its models."""
        progress, context = self.progress, self.context
        if progress.best_step in (None, progress.step):
            progress.best_step = progress.step
        elif not self.checkpoints.load_best_weights():
            progress.record_best(self.evaluator.validate())
        context.barrier()

        with context.watched():
            test = self.evaluator.evaluate("test") if self.splits.test else EvalResult({})
            predictions = test.predictions if self.splits.test else self.evaluator.predict_validation()
        if test.metrics:
            self.recorder.log_evaluation(progress.step, "test", test)
        reason = self._early_stop_reason if progress.step < self.length.steps else None
        summary = replace(
            self.recorder.summarize("finished", reason),
            metrics=prefix_keys("valid", progress.best_metrics) | prefix_keys("test", test.metrics),
            details=prefix_keys("valid", progress.best_details) | prefix_keys("test", test.details),
            spreads=prefix_keys("valid", progress.best_spreads) | prefix_keys("test", test.spreads),
        )
        summary = self.tasks.add_scores(replace(summary, verdict=self._make_verdict(summary)))

        if context.is_rank_zero:
            if self._export:
                self._export(self._unsharded_objective(progress.best_step or 0), summary)
            if predictions and not self.config.data.confidential:
                write_table(self.folder.predictions_file, predictions)
        context.barrier()
        self.callbacks.call("after_finish", summary.metrics)
        return summary

    def _make_verdict(self, summary: Summary) -> Verdict:
        """Score the baseline on all ranks, and let rank 0, which has the run's files, judge for all."""
        objective, progress, reader = self.objective, self.progress, self.phase.reader
        with self.context.watched():
            baseline = self.evaluator.evaluate_baseline(summary.metrics)
        verdict = Verdict(
            metric=deciding_metric(objective),
            directions=find_directions(objective, [key.rpartition("/")[2] for key in summary.metrics]),
            start=_drop_non_finite(prefix_keys("test", progress.start_test_metrics)),
            last_phase_start=_drop_non_finite(prefix_keys("valid", progress.phase_start_metrics)),
            baseline=_drop_non_finite({key: baseline[key] for key in baseline if key in summary.metrics}),
            baseline_name=getattr(objective, "baseline_name", "a trivial baseline") if baseline else None,
            epochs=reader.epochs(progress.cursor),
            data_name=objective.training_data_name,
            sources=reader.sources(progress.cursor),
            data_read=reader.fraction_read(progress.cursor) if progress.bookmark else None,
            rounded_to=find_export_rounding(objective),
        )
        if self.context.is_rank_zero and self._judge:
            verdict = self._judge(self.folder.path, replace(summary, verdict=verdict))
        return validate_stored(Verdict, self.context.broadcast(asdict(verdict)), "the verdict")

    def _unsharded_objective(self, step: int) -> Objective[Any, Any]:
        """Return the objective with whole weights. Sharded ones are read lazily from a checkpoint."""
        if not self.context.shards_weights:
            return self.objective
        objective = self._build_objective(self.progress.phase)
        assign_weights(objective, self._checkpoint_at(step).tensors("weights"))
        return objective

    def _record_failure(self, reason: str) -> None:
        self.checkpoints.wait()
        self.recorder.end(self.recorder.summarize("failed", reason))
        self.context.agree_to_exit()

    def _describe_divergence(self, evidence: Divergence) -> str:
        last = self.checkpoints.last_good_path
        return (
            f"The run diverged at step {self.progress.step}: {evidence}. "
            + (f"The last good checkpoint is {last}." if last else "There is no good checkpoint.")
            + " Try a lower optim.lr, in a new run or with train.branch_from."
        )


def _drop_non_finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if math.isfinite(value)}
