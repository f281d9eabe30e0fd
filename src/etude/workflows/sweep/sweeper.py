"""The course of a sweep: drawing trials, stopping the poor ones by successive halving, and testing the best.

All the trials of a round train up to a rung, a fraction of their length, and pause there. The best third go
on to the next rung, and at last to their end. A trial waits for the others at each rung, so no decision
depends on the clock, on the number of devices, or on where a sweep was killed.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from etude.config.recipes import Recipe
from etude.config.search_space import first_values
from etude.distributed.environment import Pause
from etude.errors import ConfigError, DivergedError, EtudeError, InputError, OutOfMemoryError, PausedEarly
from etude.reporting.html.comparison import ScoreBasis
from etude.reporting.stored_run import StoredRun
from etude.reporting.sweep_results import SweepResults, describe_settings
from etude.reporting.wording import format_score, to_title
from etude.runs.run_folder import RunFolder
from etude.runs.sweep_folder import DEFAULTS, SweepFolder, SweepRecord, Trial
from etude.utils.logging import logger, reword
from etude.utils.summary import Summary
from etude.utils.urls import split_url
from etude.workflows.sweep.runner import Runner, TrialJob
from etude.workflows.sweep.sampling import draw_settings

_RUNGS = (0.2, 0.5)  # fractions of a run's length
_REDUCTION, _FEWEST_KEPT = 3, 2  # one trial in so many passes a rung, but at least so many
_ROUND_SIZE = 16  # enough to halve twice, and to give the next round something to learn from
# A run without these would be another kind of run, so the defaults take their first values.
_KEYS_WITHOUT_DEFAULT = ("model.pretrained", "model.lora.rank", "data.train", "objective.teacher")


class Sweeper:
    """Takes a sweep from wherever its record stands to its end. `shown` are the warnings given so far."""

    def __init__(
        self, recipe: Recipe, folder: SweepFolder, record: SweepRecord, runner: Runner, shown: set[str]
    ) -> None:
        self._recipe, self._folder, self._record, self._runner = recipe, folder, record, runner
        self._config, self._shown = recipe.config(), shown
        self._rungs = (*(_RUNGS if record.prune else ()), 1.0)
        self._basis: tuple[str, ScoreBasis] | None = None  # of the first trial that was scored

    def run(self, trials: int) -> None:
        """Run that many trials beside the defaults, and name the winner. A pause raises `PausedEarly`."""
        record = self._record
        for trial in record.trials:
            if trial.status == "failed":
                trial.status, trial.reason = "waiting", None
        while any(trial.status == "waiting" for trial in record.trials) or self._draw_round(trials):
            self._run_round([trial for trial in record.trials if trial.status == "waiting"])
        best = SweepResults(self._folder, record).ranked[0]
        failed = [trial for trial in record.trials if trial.status in ("failed", "diverged")]
        if best.status != "finished" or all(trial in failed for trial in record.trials[1:]):
            raise EtudeError(f"No trial finished. {failed[-1].name} {failed[-1].status}: {failed[-1].reason}")
        self._test(best)
        record.best = best.name
        self._folder.write_record(record)

    def _run_round(self, trials: Sequence[Trial]) -> None:
        for rung in range(len(self._rungs)):
            waiting = [trial for trial in trials if trial.status == "waiting"]
            self._train_to(rung, [trial for trial in waiting if len(trial.scores) <= rung])
            self._stop_poor_trials(rung, trials)

    def _draw_round(self, total: int) -> bool:
        """Add the next round's trials to the record, and return whether there are any."""
        record = self._record
        if not record.trials:
            first = first_values(record.space)
            needed = [key for key in _KEYS_WITHOUT_DEFAULT if key in first and key not in self._recipe.typed]
            record.trials.append(Trial(DEFAULTS, {key: first[key] for key in needed}))
        drawn = len(record.trials) - 1
        if drawn >= total:
            return False
        rounds_left = math.ceil((total - drawn) / _ROUND_SIZE)
        settings = draw_settings(record, math.ceil((total - drawn) / rounds_left), total, self._config.seed)
        record.trials += [
            Trial(f"trial-{number:02}", each) for number, each in enumerate(settings, drawn + 1)
        ]
        if settings:
            record.best = None
            self._folder.write_record(record)
        return bool(settings)

    def _train_to(self, rung: int, trials: Sequence[Trial]) -> None:
        """Run the trials up to a rung, and record each one's score there as it arrives.

        If a kill kept a score off the record, that run is there already, and only gives its score again.
        """
        changes = {"eval.test": False, "train.stop_at": self._rungs[rung] if self._rungs[rung] < 1 else None}
        by_name = {trial.name: trial for trial in trials}
        with closing(self._runner.run([self._job_of(trial, changes) for trial in trials])) as outcomes:
            for name, error in outcomes:
                trial, run = by_name[name], self._run_of(by_name[name])
                # A run that has begun has shown that its swept keys fit, so a bad key is the command's own.
                is_misfit = isinstance(error, ConfigError) and not run.begun
                if error and (is_misfit or isinstance(error, DivergedError | OutOfMemoryError)):
                    self._record_failure(trial, error)
                elif error:
                    raise error
                elif (summary := run.summary()) and _has_arrived(summary):
                    self._record_score(trial, summary)
                else:
                    raise PausedEarly((summary and summary.reason) or Pause.SIGNAL.value)

    def _stop_poor_trials(self, rung: int, trials: Sequence[Trial]) -> None:
        """Stop those trials that are not among the best third of all that have paused at the rung.

        A run so short that it has ended there is no measure for those that are midway. The defaults always
        run to their end, since the winner is compared with them.
        """
        record = self._record
        reached = [trial for trial in record.trials if trial.is_midway_at(rung) and trial.name != DEFAULTS]
        reached.sort(key=lambda trial: record.cost(trial.scores[rung][1]))
        for trial in reached[max(_FEWEST_KEPT, math.ceil(len(reached) / _REDUCTION)) :]:
            if trial in trials and trial.status == "waiting":
                trial.status = "stopped"
        self._folder.write_record(record)

    def _test(self, best: Trial) -> None:
        """Have the winner's finished run score its test data, if it has any and has not done so."""
        run = self._run_of(best)
        if not run.begun:
            raise InputError(
                f"The sweep's winner, {run}, is gone. Put it back, or start again with --overwrite."
            )
        if self._config.eval.test and run.config().data.test:
            for _, error in self._runner.run([self._job_of(best, {})]):
                if error:
                    raise error

    def _run_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self._folder.run_path(trial))

    def _job_of(self, trial: Trial, changes: Mapping[str, Any]) -> TrialJob:
        mirror = self._config.checkpoint.mirror
        own = {
            "out": str(self._run_of(trial).path),
            "checkpoint.mirror": mirror and trial_mirror(mirror, trial),
        }
        return TrialJob(trial.name, self._recipe.with_overrides({**trial.settings, **own, **changes}))

    def _record_score(self, trial: Trial, summary: Summary) -> None:
        """Record the best validation score so far of a trial that has come to a rung, or to its end."""
        run, record = StoredRun.read(self._run_of(trial).path), self._record
        self._show_warnings(run)
        self._check_comparable(trial, run)
        key, step = f"valid/{record.metric}", summary.step
        scores = run.in_last_phase(run[key]).between(-1, step).values.tolist()
        scores += [summary.metrics[key]] if key in summary.metrics else []
        if not scores:
            self._record_failure(trial, DivergedError(f"its {to_title(run.deciding_metric)} is not a number"))
            return
        record.best = None
        trial.scores.append((step, min(scores, key=record.cost)))
        if summary.status == "finished":
            trial.status = "finished"
            trial.scores += trial.scores[-1:] * (len(self._rungs) - len(trial.scores))
        self._folder.write_record(record)
        swept = f", with {describe_settings(trial.settings)}" if trial.settings else ""
        score = f"{to_title(run.deciding_metric)} {format_score(trial.score)}"
        logger.info(f"{trial.name} at step {step:,} of {run.steps:,}: {score}{swept}")

    def _record_failure(self, trial: Trial, error: EtudeError) -> None:
        trial.status = "diverged" if isinstance(error, DivergedError) else "failed"
        trial.reason = reword(str(error))
        self._folder.write_record(self._record)
        swept = describe_settings(trial.settings) or "no swept key"
        logger.warning(f"{trial.name} {trial.status}, with {swept}: {trial.reason}")

    def _check_comparable(self, trial: Trial, run: StoredRun) -> None:
        """Raise unless a trial's score measures the same as the others'. The first trial sets the metric."""
        record, metric = self._record, run.deciding_metric
        if record.metric is None:
            record.metric, record.direction = metric, run.direction(metric) or "lower"
        if self._basis is None:
            first = next((each for each in record.trials if each.scores and self._run_of(each).exists), trial)
            self._basis = first.name, ScoreBasis.from_run(StoredRun.read(self._run_of(first).path))
        name, basis = self._basis
        why = basis.explain_difference(ScoreBasis.from_run(run), f"valid/{metric}")
        if why or metric != record.metric:
            raise ConfigError(
                f"{name} and {trial.name} cannot be ranked by their {to_title(record.metric)}. {why or ''} "
                "Give data.valid a file of its own, or eval.best_by a metric that means the same for all, "
                "and start again with --overwrite."
            )

    def _show_warnings(self, run: StoredRun) -> None:
        """Give each warning once, though most come from every trial."""
        for event in run.events:
            if event.event == "warning" and event.text not in self._shown:
                self._shown.add(event.text)
                logger.warning(event.text)


def trial_mirror(mirror: str, trial: Trial) -> str:
    """Return the URL of a trial's own folder within a sweep's mirror."""
    head, path, tail = split_url(mirror)
    return f"{head}{path.rstrip('/')}/{trial.name}{tail}"


def _has_arrived(summary: Summary) -> bool:
    """Return whether a run ended where it was meant to, and not at a signal or at the time limit."""
    return summary.status == "finished" or summary.reason == Pause.STOP_AT.value
