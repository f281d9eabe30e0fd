"""The one loop. Every process runs it in step; only the leader keeps records."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn

from etude.config.fields import settled
from etude.data.table_output import write_table
from etude.engine.checkpoint import Checkpoint, DamagedCheckpoint
from etude.engine.length import Length
from etude.engine.rollback import Restart, Spike, SpikeWatch, last_intact, skipped_before, without
from etude.engine.run_folder import RunFolder, Summary
from etude.engine.saving import Saver
from etude.engine.step import Stepper, StepResult
from etude.engine.stopping import Pause, Signals
from etude.engine.timing import Stopwatch
from etude.errors import DivergedError, InputError
from etude.evaluation.findings import Findings
from etude.files import publishing, shown
from etude.objectives.base import Objective
from etude.observer import Observer
from etude.optim.schedule import Schedule
from etude.parallel.device import peak_memory
from etude.parallel.world import World

_MOST_STEPS_BETWEEN_VALIDATIONS = 1000  # by default


class Loop:
    """Runs the phase that `objective` was built for. Most runs have only one."""

    def __init__(
        self,
        objective: Objective[Any, Any],
        rebuild: Callable[[], Objective[Any, Any]],
        start: Checkpoint | None,
        folder: RunFolder,
        world: World,
        observer: Observer,
        signals: Signals,
        restart: Restart | None = None,
    ) -> None:
        self.config = config = objective.setup.config
        self.objective, self.rebuild, self.folder = objective, rebuild, folder
        self.world, self.observer, self.signals = world, observer, signals
        self.splits = objective.splits()
        self.stopwatch = Stopwatch(world.device)
        self.stepper = Stepper(
            objective,
            config,
            world,
            self.stopwatch,
            self.splits.tokens_per_example,
            resumes=start is not None,
            memory_file=folder.memory_file,
            observer=observer,
        )
        self.saver = Saver(folder, world, config.checkpoint.keep)
        self.state = self.stepper.state
        if start is not None:
            self.state.restore(start)
            self._note_changes(start.value("environment", dict[str, Any]))
        self.progress = self.state.progress = self.state.progress.entering(objective.setup.phase)
        if restart and restart.skips:
            self.progress.skips, self.progress.rollbacks = restart.skips, restart.rollbacks
        self.feed = without(self.splits.train, self.progress.skips)
        self.spikes = SpikeWatch(config.train.rollback, self.progress, settled(config.train.batch_size))
        self.length = Length.of(config.train, self.splits, self.progress)
        self.schedule = Schedule(
            config.optim, self.length.steps, self.progress.branched_at, self.progress.phase_start
        )
        self.saved_step = self.progress.step if start else None
        self.saved_at = time.monotonic()
        self.logged = replace(self.progress)

    def run(self) -> Summary | Restart:
        progress = self.progress
        if self.world.leads:
            self.folder.reopen(progress.step)
        self.observer.started(progress.step, self.length.steps)
        self.world.wait()
        try:
            with self.world.pulse.watching():
                stop = self._train()
        except Exception:
            self.saver.salvage()
            raise
        if isinstance(stop, Spike):
            return self._roll_back(stop)
        if stop:
            return self._end("paused", stop.value)
        if progress.phase + 1 < len(self.config.phases or ()):
            self._save()
            self._finish_saving()
            return Restart(progress.step, progress.phase + 1)
        return self._finish()

    def _train(self) -> Pause | Spike | None:
        progress = self.progress
        self.stepper.measure(self.feed)
        if self.spikes.on:  # so that there is a checkpoint to go back to
            self._save()
        if progress.step == progress.branched_at and self.splits.valid:
            self.stepper.begin(self.feed, self.saver.wait_until_read)
            findings = self.stepper.validate(self.splits.valid, self.config.eval.max_batches)
            self._record(progress.step + 1, "initial", findings)
            self._check_score(findings)
        while progress.step < self.length.steps and not self._out_of_patience:
            pause, save_is_overdue = self._agree()
            if pause or (save_is_overdue and not progress.skipped_in_a_row):
                self._save()
            if pause:
                return pause
            if spike := self._step():
                return spike
        return None

    @property
    def _out_of_patience(self) -> bool:
        return 0 < self.config.train.patience <= self.progress.validations_since_best

    def _step(self) -> Spike | None:
        config, progress = self.config, self.progress
        cursor, lr_factor = progress.cursor, self.schedule.factor(progress.step + 1)
        with self.stopwatch.on_host("step"):
            result = self.stepper.train(self.feed, self.length, lr_factor, self.saver.wait_until_read)
        self.observer.stepped(progress.step, result.figures["loss"], result.tokens)
        if spike := self.spikes.after_step(result.figures["loss"], cursor):
            return spike

        def due(every: int | Literal["epoch"]) -> bool:
            if progress.step == self.length.steps:
                return True
            if every == "epoch":
                return (
                    cursor // self.splits.train.epoch_size < progress.cursor // self.splits.train.epoch_size
                )
            return every > 0 and progress.step % every == 0

        if due(config.log.every) or progress.skipped_in_a_row:
            self._log(result, lr_factor)
        if progress.skipped_in_a_row >= config.train.max_skipped_steps:
            self._diverge(f"the last {progress.skipped_in_a_row} steps were not finite")
        if self.splits.valid and due(self._validation_interval()) and not self._validate():
            if self.spikes.on:
                return self.spikes.blame(cursor)
            self._diverge("the validation loss is not finite")
        if progress.high_in_a_row and (progress.step == self.length.steps or self._out_of_patience):
            return self.spikes.blame(cursor)  # no step is left to show whether it would pass
        # During a streak of bad steps, new checkpoints would push out the last good ones.
        routine = due(config.checkpoint.every) and not progress.skipped_in_a_row
        if routine or progress.step in (progress.best_step, self.schedule.last_stable_step):
            self._save()
        return None

    def _roll_back(self, spike: Spike) -> Restart:
        self._finish_saving()
        progress, news = self.progress, f"the loss spiked at step {self.progress.step:,}"
        before = range(progress.phase_start, spike.steps.start)
        sound = last_intact(self.folder.checkpoints, before) if self.world.leads else None
        self.saved_step = sound = self.world.from_leader(sound)  # the later ones are not good
        if sound is None:
            self._diverge(f"{news}, and no checkpoint from before that is left")
        if progress.rollbacks >= self.config.train.rollback.most:
            self._diverge(f"{news}, after {progress.rollbacks} rollbacks")
        self.observer.warn(
            f"{news}. Going back to step {sound:,}, to leave out the batches of steps "
            f"{spike.steps.start:,} to {spike.steps[-1]:,}"
        )
        return Restart(sound, progress.phase, spike.skips, progress.rollbacks + 1)

    def _agree(self) -> tuple[Pause | None, bool]:
        """Whether to pause, and whether the clock calls for a save: yes for all if yes for one."""
        train, minutes = self.config.train, self.config.checkpoint.minutes
        reasons = {
            Pause.INTERRUPT: self.signals.received is Pause.INTERRUPT,
            Pause.SIGNAL: self.signals.received is Pause.SIGNAL,
            Pause.TIME_LIMIT: self.signals.minutes >= (train.max_minutes or math.inf),
            Pause.STOP_AT: self.progress.step >= (train.stop_at or math.inf),
        }
        overdue = time.monotonic() - self.saved_at >= 60 * (minutes or math.inf)
        *votes, overdue_votes = self.world.sum_numbers([*reasons.values(), overdue])
        return next(
            (pause for pause, vote in zip(reasons, votes, strict=True) if vote), None
        ), overdue_votes > 0

    def _note_changes(self, before: Mapping[str, Any]) -> None:
        now = self.stepper.environment
        if changes := [
            f"{name} {before.get(name)} to {now[name]}" for name in now if before.get(name) != now[name]
        ]:
            outcome = "the same steps follow, up to float rounding and dropout's masks"
            self.observer.note(f"Changed {', '.join(changes)}: {outcome}")

    def _log(self, result: StepResult, lr_factor: float) -> None:
        """The step's own losses, which no pause can change; speed and time since the last line."""
        progress, seconds = self.progress, self.stopwatch.take()
        steps, tokens = progress.step - self.logged.step, progress.tokens - self.logged.tokens
        sequences, self.logged = progress.cursor - self.logged.cursor, replace(progress)
        figures = result.figures | {
            "lr": settled(self.config.optim.lr) * lr_factor,
            "skipped_steps": progress.skipped_steps,
            "tokens": progress.tokens,
            "epoch": progress.cursor / self.splits.train.epoch_size,
        }
        if self.spikes.on:
            figures["skipped_examples"] = skipped_before(progress.skips, progress.cursor)
        costs = {
            "memory/micro_batch_size": self.stepper.micro_batch_size,
            "speed/tokens_per_second": tokens / seconds["step"],
            "speed/sequences_per_second": sequences / seconds["step"],
        }
        costs |= {f"time/{phase}": total / steps for phase, total in seconds.items()}
        costs |= {"memory/peak_bytes": max(self.world.from_each(peak_memory(self.world.device)))}
        self.observer.recorded(progress.step, _under("train", figures) | costs)

    def _validation_interval(self) -> int | Literal["epoch"]:
        every = self.config.eval.every
        return (
            min(-(-(self.length.steps - self.progress.phase_start) // 5), _MOST_STEPS_BETWEEN_VALIDATIONS)
            if every is None
            else every
        )

    def _validate(self) -> bool:
        """Whether the loss was finite."""
        progress = self.progress
        with self.stopwatch.on_host("validation"):
            findings = self.stepper.validate(self.splits.valid, self.config.eval.max_batches)
        self._record(progress.step, "valid", findings)
        if not math.isfinite(findings.figures["loss"]):
            return False
        score = self.objective.score
        progress.validations_since_best += 1
        if progress.best_step is None or score(findings.figures) < score(progress.best_metrics):
            progress.take_as_best(findings)
        return True

    def _check_score(self, findings: Findings) -> None:
        """A figure that does not exist should not wait for the first validation to be missed."""
        try:
            self.objective.score(findings.figures)
        except InputError as error:
            self._end("failed", str(error))
            self.world.part()
            raise

    def _record(self, step: int, split: str, findings: Findings) -> None:
        self.observer.recorded(step, _under(split, findings.figures))
        if findings.details:
            self.observer.described(step, _under(split, findings.details))
        if findings.pictures:
            self.observer.pictured(step, _under(split, findings.pictures))

    def _save(self) -> None:
        step = self.progress.step
        if step == self.saved_step:
            return
        if not self.state.weights_are_finite():
            if self.spikes.on and step < self.length.steps:  # the next steps' losses will roll it back
                return
            self._diverge("the weights are not finite")
        with self.stopwatch.on_host("checkpoint"):
            self.saver.finish()
            self.observer.flush()
            notes = {"steps": self.length.steps, "environment": self.stepper.environment}
            contents = self.state.contents(self.saver.writes, **notes)
            if self.saver.writes:
                kept = {self.progress.best_step, self.schedule.last_stable_step}
                self.saver.start(step, contents, kept | self.spikes.needed(self.folder.checkpoints))
        self.saved_step, self.saved_at = step, time.monotonic()

    def _finish_saving(self) -> None:
        self.saver.finish()
        self.world.wait()

    def _finish(self) -> Summary:
        progress = self.progress
        if progress.skipped_in_a_row >= max(2, (progress.step - progress.branched_at) // 2):
            self._diverge(f"the last {progress.skipped_in_a_row} steps were not finite")
        self._save()
        self._finish_saving()
        self._return_to_best()
        self.world.wait()
        with self.world.pulse.watching():
            test = self.stepper.evaluate(self.splits.test) if self.splits.test else Findings({})
            answered = test if self.splits.test or not self.objective.predicts else self._whole_validation()
        if test.figures:
            self._record(progress.step, "test", test)
        if self.world.leads:
            self._export()
            if answered.predictions and not self.config.data.confidential:
                write_table(self.folder.predictions_file, answered.predictions)
        figures = _under("valid", progress.best_metrics) | _under("test", test.figures)
        details = _under("valid", progress.best_details) | _under("test", test.details)
        reason = "patience" if progress.step < self.length.steps else None
        return self._end("finished", reason, Findings(figures, details))

    def _whole_validation(self) -> Findings:
        return self.stepper.evaluate(self.splits.valid) if self.splits.valid else Findings({})

    def _export(self) -> None:
        """Split weights are read back from their checkpoint, a tensor at a time, by the leader alone."""
        objective = self.objective
        if self.world.meshes is not None:
            objective = self.rebuild()
            objective.take_weights(
                self.folder.checkpoints.at(settled(self.progress.best_step)).tensors("weights")
            )
        for name in objective.exports():
            with publishing(self.folder.path / name) as folder:
                objective.export(name, folder)

    def _return_to_best(self) -> None:
        progress = self.progress
        if progress.best_step is None or progress.best_step == progress.step:
            progress.best_step = progress.step
            return
        best, intact = self.folder.checkpoints.at(progress.best_step), True
        try:
            if self.world.leads:
                best.verified()
        except DamagedCheckpoint as damage:
            self.observer.warn(f"{damage} It was the best checkpoint; the model is the last one instead.")
            intact = False
        if self.world.from_leader(intact):
            self.state.restore_weights(best)
        else:
            progress.take_as_best(self.stepper.validate(self.splits.valid, self.config.eval.max_batches))

    def _diverge(self, evidence: str) -> NoReturn:
        self._end("failed", evidence)
        self.world.part()
        last = "There is no good checkpoint."
        if self.saved_step is not None:
            last = f"The last good checkpoint is {shown(self.folder.checkpoints.at(self.saved_step).path)}."
        raise DivergedError(
            f"The run diverged at step {self.progress.step}: {evidence}. {last} "
            "Try a lower optim.lr, in a new run or with train.branch_from."
        )

    def _end(
        self,
        status: Literal["finished", "paused", "failed"],
        reason: str | None = None,
        findings: Findings | None = None,
    ) -> Summary:
        progress = self.progress
        self._finish_saving()
        summary = Summary(
            status=status,
            step=progress.step,
            steps=self.length.steps,
            reason=reason,
            best_step=progress.best_step,
            tokens=progress.tokens,
            skipped_steps=progress.skipped_steps,
            metrics=dict(findings.figures) if findings else {},
            details=dict(findings.details) if findings else {},
        )
        if self.world.leads:
            self.observer.flush()
            self.folder.write_summary(summary)
        self.world.wait()
        return summary


def _under(prefix: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in figures.items()}
