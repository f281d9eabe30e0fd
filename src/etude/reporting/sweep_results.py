"""What a sweep has found: its trials in order, and whether the winner is better than the defaults."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from etude.reporting.score_diagnosis import Scores
from etude.reporting.stored_run import StoredRun
from etude.reporting.wording import format_score, format_setting, table_lines, to_title
from etude.runs.sweep_folder import DEFAULTS, SweepFolder, SweepRecord, Trial
from etude.utils.files import display_path, is_run_folder
from etude.utils.formatting import to_one_line

_STATUS_ORDER = ("finished", "stopped", "waiting", "diverged", "failed")


@dataclass(frozen=True)
class SweepResults:
    """A sweep's record, read together with the runs of its trials."""

    folder: SweepFolder
    record: SweepRecord

    @cached_property
    def runs(self) -> dict[str, StoredRun]:
        """The run of each trial that has begun, by the trial's name."""
        paths = {trial.name: self.folder.run_path(trial) for trial in self.record.trials}
        return {name: StoredRun.read(path) for name, path in paths.items() if is_run_folder(path)}

    @cached_property
    def ranked(self) -> list[Trial]:
        """The trials, the best first. One that was stopped comes after all that ran for longer."""

        def order(trial: Trial) -> tuple[int, int, float]:
            cost = 0.0 if trial.score is None else self.record.cost(trial.score)
            return _STATUS_ORDER.index(trial.status), -len(trial.scores), cost

        return sorted(self.record.trials, key=order)

    @property
    def best(self) -> Trial | None:
        """The winner, once all trials are done."""
        return self.record.find(self.record.best)

    @property
    def best_metrics(self) -> dict[str, float]:
        """The winner's `valid/` and `test/` metrics, if there is one and its run is still there."""
        run = self.runs.get(self.record.best or "")
        return run.summary.metrics if run and run.summary else {}

    @property
    def metric_title(self) -> str:
        """The metric by which trials are ranked, as in `validation macro F1`."""
        return f"validation {to_title(self.record.metric or 'score')}"

    @cached_property
    def noise(self) -> float | None:
        """How far the winner's score or the defaults' may be off by the choice of data, if known."""
        key, noises = f"valid/{self.record.metric}", []
        for run in (run for name, run in self.runs.items() if name in (self.record.best, DEFAULTS)):
            # Nothing is known of a user's own metric, not even that it is a share of the rows.
            if (
                run.summary
                and run.summary.verdict
                and (key in run.summary.spreads or not run.settings["eval.metrics"])
            ):
                noises.append(Scores(run, run.summary.verdict).sampling_noise(key))
        return max((noise for noise in noises if noise is not None), default=None)

    @property
    def gain(self) -> float | None:
        """How much better the winner is than the defaults, if both have finished."""
        best, defaults = self.best, self.record.find(DEFAULTS)
        if not (best and defaults and defaults.status == "finished"):
            return None
        assert best.score is not None and defaults.score is not None
        return self.record.cost(defaults.score) - self.record.cost(best.score)

    @property
    def is_within_noise(self) -> bool | None:
        """Whether the winner is no clearer ahead of the defaults than chance could put it."""
        return None if self.gain is None or self.noise is None else self.gain <= self.noise

    def conclusion(self) -> str:
        """Return the sentences that compare the winner with the defaults."""
        best, defaults = self.best, self.record.find(DEFAULTS)
        if not (best and defaults):
            return "The sweep is not finished. The same command continues it."
        score = f"a {self.metric_title} of {format_score(best.score)}"
        if best is defaults:
            return f"No trial was better than the defaults, which have {score}."
        found = f"The best is {best.name}, with {describe_settings(best.settings)} and {score}."
        if self.gain is None:
            return f"{found} The defaults {defaults.status}, so there is nothing to compare it with."
        if self.noise is None:
            return (
                f"{found} The defaults have {format_score(defaults.score)}. The score has no standard "
                "error, so that difference may be noise."
            )
        against = (
            f"{format_score(defaults.score)}, where the validation data alone accounts for {self.noise:.2g}"
        )
        if self.is_within_noise:
            return f"{found} That is within noise of the defaults' {against}. The defaults may be as good."
        return f"{found} That is beyond noise: the defaults have {against}."

    def value(self, trial: Trial, key: str) -> Any:
        """Return the value that a trial gave a swept key, which for the defaults only their run knows."""
        run = self.runs.get(trial.name)
        return trial.settings.get(key, run.settings.get(key) if run else None)

    def describe_status(self, trial: Trial) -> str:
        """Return words such as `stopped at step 150`."""
        if trial.reason:
            return f"{trial.status}: {trial.reason.partition('. ')[0].rstrip('.')}"
        is_partial = trial.scores and trial.status != "finished"
        return f"{trial.status} at step {trial.scores[-1][0]:,}" if is_partial else trial.status

    def table(self) -> list[list[str]]:
        """Return a header, and for each trial its name, its swept values, its score and how it ended."""
        rows = [["", *self.record.space, to_title(self.record.metric or "score"), ""]]
        for trial in self.ranked:
            values = [format_value(key, self.value(trial, key)) for key in self.record.space]
            score = "" if trial.score is None else format_score(trial.score)
            rows.append([trial.name, *values, score, self.describe_status(trial)])
        return rows

    def lines(self) -> list[str]:
        """Return the table as lines of text."""
        rows = [list(map(to_one_line, row)) for row in self.table()]
        aligned = table_lines([row[:-1] for row in rows])
        width = max(map(len, aligned))
        return [f"{line:{width}}  {row[-1]}".rstrip() for line, row in zip(aligned, rows, strict=True)]

    def summary(self) -> dict[str, Any]:
        """Return what `summary.json` holds. Of the scores, only the winner's are at its top level."""
        best, defaults = self.best, self.record.find(DEFAULTS)
        return {
            "status": "finished" if best else "paused",
            "metric": self.record.metric and f"valid/{self.record.metric}",
            "best": best and str(self.folder.run_path(best)),
            "settings": best and best.settings,
            "within_noise": self.is_within_noise,
            "noise": self.noise,
            **self.best_metrics,
            "defaults": defaults and self._describe(defaults),
            "trials": [self._describe(trial) for trial in self.record.trials if trial is not defaults],
        }

    def _describe(self, trial: Trial) -> dict[str, Any]:
        return {
            "folder": str(self.folder.run_path(trial)),
            "settings": trial.settings,
            "status": trial.status,
            "step": trial.scores[-1][0] if trial.scores else 0,
            "score": trial.score,
        } | ({"reason": trial.reason} if trial.reason else {})


def describe_settings(settings: Mapping[str, Any]) -> str:
    """Return settings as `key=value` words."""
    return " ".join(f"{key}={format_value(key, value)}" for key, value in settings.items())


def format_value(key: str, value: Any) -> str:
    """Return a key's value as a user would type it."""
    if value is None or isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_path = isinstance(value, str) and Path(value).is_absolute()
    return display_path(Path(value)) if is_path else format_setting(key, value)
