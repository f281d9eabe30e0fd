"""The one loop. Every process runs it in step, and all make the same choices.

After the last step: back to the best weights, the test, and the exported models.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Literal

from etude.config.stored import validate_stored
from etude.data.io.writers import write_table
from etude.errors import DivergedError, InputError
from etude.evaluation.options import Findings
from etude.runs.checkpoint import DamagedCheckpoint
from etude.training.checkpoint_manager import CheckpointManager, Divergence
from etude.training.phase import Training
from etude.training.recorder import Records, prefix_keys
from etude.training.recovery import Restart, Spike
from etude.training.signals import Pause, Signals
from etude.training.step import HeldOut
from etude.utils.files import atomic_folder
from etude.utils.logging import logger
from etude.utils.summary import Summary, Verdict


def finish(training: Training, records: Records) -> Summary:
    progress, world = training.progress, training.around.world
    _return_to_best(training)
    world.wait()
    with world.pulse.watching():
        test, answered = _score(training)
    if test.figures:
        records.findings(progress.step, "test", test)
    summary = replace(
        records.summary("finished", training.early_end if progress.step < training.length.steps else None),
        metrics=prefix_keys("valid", progress.best_metrics) | prefix_keys("test", test.figures),
        details=prefix_keys("valid", progress.best_details) | prefix_keys("test", test.details),
        spreads=prefix_keys("valid", progress.best_spreads) | prefix_keys("test", test.spreads),
    )
    summary = replace(summary, verdict=_verdict(training, summary))
    if world.is_rank_zero:
        _export(training, summary)
        if answered.predictions and not training.config.data.confidential:
            write_table(training.around.folder.predictions_file, answered.predictions)
    world.wait()
    training.callbacks.call("after_finish", summary.metrics)
    return summary


def _return_to_best(training: Training) -> None:
    progress, around = training.progress, training.around
    if progress.best_step is None or progress.best_step == progress.step:
        progress.best_step = progress.step
        return
    best, intact = around.folder.checkpoints.at(progress.best_step), True
    try:
        if around.world.is_rank_zero:
            best.verified()
    except DamagedCheckpoint as damage:
        logger.warning(f"{damage} It was the best checkpoint; the model is the last one instead.")
        intact = False
    if around.world.broadcast(intact):
        training.state.restore_weights(best)
    else:
        progress.record_best(training.validate())


def _score(training: Training) -> tuple[Findings, Findings]:
    """On the test data; and on that whose predictions are written, for want of it the whole validation."""
    splits, nothing = training.splits, Findings({})
    if splits.test:
        return (test := training.stepper.evaluate(training.held_out("test"))), test
    wanted = splits.valid and training.objective.predicts
    return nothing, training.stepper.evaluate(HeldOut(splits.valid)) if wanted else nothing


def _verdict(training: Training, summary: Summary) -> Verdict:
    """Every process helps to score the baseline. The leader, which has the run's files, judges for all."""
    objective, progress, around = training.objective, training.progress, training.around
    baseline = dict[str, float]()
    with around.world.pulse.watching():
        for split in ("valid", "test"):
            scored = [key.removeprefix(f"{split}/") for key in summary.metrics if key.startswith(f"{split}/")]
            baseline |= prefix_keys(
                split, training.stepper.evaluate_baseline(training.held_out(split), scored)
            )
    verdict = Verdict(
        metric=objective.deciding_metric,
        directions=objective.directions_of(key.rpartition("/")[2] for key in summary.metrics),
        start=_finite(prefix_keys("test", progress.start_test_metrics)),
        last_phase_start=_finite(prefix_keys("valid", progress.phase_start_metrics)),
        baseline=_finite({key: value for key, value in baseline.items() if key in summary.metrics}),
        baseline_name=objective.baseline_name if baseline else None,
        epochs=progress.cursor / training.splits.train.epoch_size,
        data_name=objective.training_data_name,
        sources=training.sources_at(progress.cursor),
        rounded_to=objective.rounded_to,
    )
    if around.world.is_rank_zero:
        verdict = around.judge(around.folder, replace(summary, verdict=verdict))
    return validate_stored(Verdict, around.world.broadcast(asdict(verdict)), "the verdict")


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if math.isfinite(value)}


def _export(training: Training, summary: Summary) -> None:
    """Split weights are read back from their checkpoint, a tensor at a time, by the leader alone."""
    objective, around = training.objective, training.around
    if around.world.meshes is not None:
        objective = around.build_objective(objective.setup.phase)
        assert summary.best_step is not None
        objective.take_weights(around.folder.checkpoints.at(summary.best_step).tensors("weights"))
    for name in objective.exports():
        with atomic_folder(around.folder.path / name) as folder:
            objective.export(name, folder)
            around.on_export(name, folder, summary)


class Loop:
    """Runs one phase. Most runs have no other."""

    def __init__(self, training: Training, signals: Signals) -> None:
        self.training, self.signals = training, signals
        self.config, self.progress, self.world = training.config, training.progress, training.around.world
        self.records, self.keeper = Records(training), CheckpointManager(training)

    def run(self) -> Summary | Restart:
        self.records.begin()
        try:
            with self.world.pulse.watching():
                stop = self._train()
            return self._conclude(stop)
        except Divergence as evidence:
            self._fail(str(evidence))
            last = self.keeper.last_good
            raise DivergedError(
                f"The run diverged at step {self.progress.step}: {evidence}. "
                + (f"The last good checkpoint is {last}." if last else "There is no good checkpoint.")
                + " Try a lower optim.lr, in a new run or with train.branch_from."
            ) from None
        except Exception as error:
            self.keeper.saver.salvage()
            self.records.crashed(error)
            raise

    def _train(self) -> Pause | Spike | None:
        training, progress = self.training, self.progress
        training.stepper.measure(training.feed)
        if training.spikes.on:  # so that there is a checkpoint to go back to
            self.keeper.save()
        if progress.step == progress.branched_at:
            self._score_before_training()
        elif progress.step == progress.phase_start and training.is_last_phase and training.splits.valid:
            training.stepper.begin(training.feed, self.keeper.saver.wait_until_read)
            progress.phase_start_metrics = dict(training.validate().figures)
        while not training.is_over:
            pause, save_is_overdue = self._agree()
            if pause or (save_is_overdue and not progress.skipped_in_a_row):
                self.keeper.save()
            if pause:
                return pause
            if spike := self._step():
                return spike
        return None

    def _step(self) -> Spike | None:
        training, config, progress = self.training, self.config, self.progress
        cursor, lr_factor = progress.cursor, training.schedule.factor(progress.step + 1)

        with training.stopwatch.on_host("step"):
            result = training.stepper.train(
                training.feed, training.length, lr_factor, self.keeper.saver.wait_until_read
            )
        for each in training.around.metric_loggers:
            each.log_step(progress.step, result.figures["loss"], result.tokens)
        if spike := training.spikes.after_step(result.figures["loss"], cursor):
            return spike
        training.callbacks.call("after_step", result.figures)

        self.records.accumulate(result)
        # Without validation, the first step's loss is all that shows where the model started.
        is_start = progress.step == 1 and not training.splits.valid
        if self._is_due(config.log.every, cursor) or progress.skipped_in_a_row or is_start:
            self.records.step(result, lr_factor)
        if progress.skipped_in_a_row >= config.train.max_skipped_steps:
            raise Divergence(f"the last {progress.skipped_in_a_row} steps were not finite")

        interval = training.length.validation_interval(self.config.eval, progress)
        if training.splits.valid and self._is_due(interval, cursor) and not self._validate():
            if training.spikes.on:
                return training.spikes.blame(cursor)
            raise Divergence("the validation loss is not finite")
        if progress.high_in_a_row and training.is_over:  # no step is left to show whether it would pass
            return training.spikes.blame(cursor)

        # During a streak of bad steps, new checkpoints would push out the last good ones.
        routine = training.callbacks.end_step() or self._is_due(config.checkpoint.every, cursor)
        needed = progress.step in (progress.best_step, training.schedule.last_stable_step)
        if needed or (routine and not progress.skipped_in_a_row):
            self.keeper.save()
        return None

    def _conclude(self, stop: Pause | Spike | None) -> Summary | Restart:
        progress = self.progress
        if isinstance(stop, Spike):
            restart = self.keeper.roll_back(stop)
            self.records.stopped("rolled_back", to=restart.step)
            return restart
        if stop:
            self.keeper.settle()
            return self.records.end(self.records.summary("paused", stop.value))
        last_phase = self.training.is_last_phase
        if last_phase and progress.skipped_in_a_row >= max(2, (progress.step - progress.branched_at) // 2):
            raise Divergence(f"the last {progress.skipped_in_a_row} steps were not finite")
        self.keeper.save()
        self.keeper.settle()
        if last_phase:
            return self.records.end(finish(self.training, self.records))
        self.records.stopped("phase_ended")
        return Restart(progress.step, progress.phase + 1)

    def _agree(self) -> tuple[Pause | None, bool]:
        """Whether to pause, and whether the clock calls for a save: yes for all if yes for one."""
        reasons = {
            Pause.INTERRUPT: self.signals.received is Pause.INTERRUPT,
            Pause.SIGNAL: self.signals.received is Pause.SIGNAL,
            Pause.TIME_LIMIT: self.signals.minutes >= (self.config.train.max_minutes or math.inf),
            Pause.STOP_AT: self.progress.step >= (self.config.train.stop_at or math.inf),
        }
        *votes, overdue = self.world.all_reduce_numbers([*reasons.values(), self.keeper.is_overdue])
        pauses = (pause for pause, vote in zip(reasons, votes, strict=True) if vote)
        return next(pauses, None), overdue > 0

    def _is_due(self, every: int | Literal["epoch"], cursor_before: int) -> bool:
        progress, epoch_size = self.progress, self.training.splits.train.epoch_size
        if progress.step == self.training.length.steps or progress.cut_short:
            return True
        if every == "epoch":
            return cursor_before // epoch_size < progress.cursor // epoch_size
        return every > 0 and progress.step % every == 0

    def _validate(self) -> bool:
        """Whether the loss was finite."""
        training, progress = self.training, self.progress
        with training.stopwatch.on_host("validation"):
            findings = training.validate()
        self.records.findings(progress.step, "valid", findings)
        if not math.isfinite(findings.figures["loss"]):
            return False
        score = training.objective.score
        progress.validations_since_best += 1
        if progress.best_step is None or score(findings.figures) < score(progress.best_metrics):
            progress.record_best(findings)
        training.callbacks.call("after_validation", findings.figures)
        return True

    def _score_before_training(self) -> None:
        """The starting model's scores, for the verdict. Scoring draws nothing that training would draw."""
        training, progress = self.training, self.progress
        progress.weighs_sources, progress.start_test_metrics = True, {}
        if training.splits.valid or training.splits.test:
            training.stepper.begin(training.feed, self.keeper.saver.wait_until_read)
        if training.splits.valid:
            self._validate_before_training()
        if training.splits.test:
            progress.start_test_metrics = dict(training.stepper.evaluate(training.held_out("test")).figures)

    def _validate_before_training(self) -> None:
        training = self.training
        findings = training.validate()
        self.records.findings(self.progress.step + 1, "initial", findings)
        try:  # a figure that does not exist should not wait for the first validation to be missed
            training.objective.score(findings.figures)
        except InputError as error:
            self._fail(str(error))
            raise

    def _fail(self, reason: str) -> None:
        self.keeper.settle()
        self.records.end(self.records.summary("failed", reason))
        self.world.part()
