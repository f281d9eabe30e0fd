"""Reading a run from its folder: its settings, its metrics by step, its history and where its time went.

The run may be going, ended or killed, and may have been written by any release.
"""

import math
from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from etude.config.settings import Settings, StoredInt, to_settings, validate_stored
from etude.errors import InputError
from etude.reporting.wording import format_setting, group_task_scores
from etude.runs.record import (
    METRICS_FILE,
    History,
    RunRecord,
    is_locked,
    read_record,
    read_run_config,
    read_summary,
)
from etude.utils.files import HISTORY_FILE, read_json
from etude.utils.metrics import TASKS, Direction, find_direction
from etude.utils.summary import Summary

Numbers = NDArray[np.float64]
Points = list[tuple[float, float]]

_LARGEST = 1e100  # beyond it a value counts as not finite, so that sums and squares stay so
_IN_A_STEP = {
    "data": "reading data",
    "rollout": "sampling and rewards",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
}
_BETWEEN_STEPS = {"validation": "validation", "checkpoint": "checkpoints"}


@dataclass(frozen=True)
class Series:
    """One metric's logged values, in the order of their steps."""

    steps: Numbers
    values: Numbers  # NaN for one that was not finite

    def __len__(self) -> int:
        return len(self.steps)

    def finite(self) -> "Series":
        """Return the series without the values that were not finite."""
        return self._where(~np.isnan(self.values))

    def failures(self) -> list[int]:
        """Return the steps whose value was not finite."""
        return self.steps[np.isnan(self.values)].astype(int).tolist()

    def between(self, after: float, last: float = math.inf) -> "Series":
        """Return the part with `after < step <= last`."""
        return self._where(slice(*self.steps.searchsorted((after, last), side="right")))

    def last(self, default: float = math.nan) -> float:
        """Return the last value, or `default` if there is none."""
        return float(self.values[-1]) if len(self) else default

    def has_risen(self) -> bool:
        """Return whether a loss ends well above its lowest, also by the scale of its first value.

        Near zero, a large share of a loss is still nothing.
        """
        low = self.values.min()
        return bool(self.last() - low > max(0.02 * abs(low), 0.01 * abs(self.values[0])))

    def outline(self, parts: int) -> Points:
        """Return points to draw. A long series keeps its ends and each part's extremes, so every spike."""
        if len(self) <= 2 * parts:
            return self._points()
        own = self.finite()
        if len(own) <= 2 * parts:
            return own._points()
        size = math.ceil(len(own) / parts)
        rows = np.pad(own.values, (0, -len(own) % size), "edge").reshape(-1, size)
        starts = size * np.arange(len(rows))
        chosen = np.concatenate([[0, len(own) - 1], starts + rows.argmin(1), starts + rows.argmax(1)])
        return own._where(np.unique(chosen))._points()

    def trend(self, parts: int) -> Points:
        """Return smoothed points to draw: means of neighbours, of few at first, where a curve is steepest."""
        own = self.finite()
        starts = np.unique((len(own) * np.linspace(0, 1, parts, endpoint=False) ** 1.4).astype(int))
        if len(own) <= len(starts):
            return own._points()
        counts = np.diff(starts, append=len(own))
        steps, values = (np.add.reduceat(each, starts) / counts for each in (own.steps, own.values))
        return Series(_smooth(steps).round(int(own.steps[-1] < 1000)), _smooth(values))._points()

    def _points(self) -> Points:
        return list(zip(self.steps.tolist(), self.values.tolist(), strict=True))

    def _where(self, chosen: slice | NDArray[np.bool_] | NDArray[np.intp]) -> "Series":
        return Series(self.steps[chosen], self.values[chosen])


EMPTY_SERIES = Series(np.empty(0), np.empty(0))


def stderr_of_mean(values: Numbers, count: int) -> float:
    """Estimate the standard error of the mean of `count` consecutive values of a training curve.

    The differences between neighbours show the noise of the batches, and hardly the trend.
    """
    return 1.5 * float(np.median(abs(np.diff(values)))) / math.sqrt(count)


class MetricsLog:
    """Reads `metrics.jsonl`, each line once however often it is asked. The file may only grow meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        self._rows: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))  # by their keys

    def series(self) -> dict[str, Series]:
        """Return every metric that has been logged so far, by its key."""
        self._catch_up()
        found: dict[str, Series] = {}
        for keys, rows in self._rows.items():
            columns = np.frombuffer(rows).reshape(-1, len(keys)).T.copy()
            columns[~((columns < _LARGEST) & (columns > -_LARGEST))] = np.nan
            steps = columns[keys.index("step")]
            for key, values in zip(keys, columns, strict=True):
                own = Series(steps, values)
                found[key] = _merge(found[key], own) if key in found else own
        return found

    def _catch_up(self) -> None:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written, or a kill cut it short
                    break
                self._read += len(line)
                with suppress(ValueError, OverflowError):
                    self._add(from_json(line))

    def _add(self, row: object) -> None:
        if isinstance(row, dict) and isinstance(row.get("step"), int) and 0 <= row["step"] < 2**53:
            rows, values = self._rows[tuple(row)], list(row.values())
            try:
                rows.fromlist(values)
            except TypeError:
                rows.fromlist([value if isinstance(value, int | float) else math.nan for value in values])


def _smooth(values: Numbers) -> Numbers:
    return np.convolve(np.pad(values, 2, "edge"), np.array([1, 4, 6, 4, 1]) / 16, "valid")


def _from_start(before: Series, later: Series) -> Series:
    return Series(np.append(before.steps - 1, later.steps), np.append(before.values, later.values))


def _merge(first: Series, second: Series) -> Series:
    steps, values = np.concatenate([first.steps, second.steps]), np.concatenate([first.values, second.values])
    order = steps.argsort(kind="stable")
    return Series(steps[order], values[order])


@dataclass(frozen=True)
class Event:
    """A line of the run's history."""

    event: str
    time: float
    step: StoredInt = 0
    steps: StoredInt | None = None
    phase: StoredInt = 0
    to: StoredInt = 0
    reason: str | None = None
    text: str = ""
    precision: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, StoredInt] = field(default_factory=dict)
    best_by: str | None = None
    progress_metrics: tuple[str, ...] = ("loss",)
    directions: dict[str, Direction] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredRun:
    """What a run's folder holds. `run[key]` is a metric's series, which is empty if it was never logged."""

    path: Path
    record: RunRecord
    settings: Settings
    metrics: dict[str, Series]
    events: list[Event]  # none from before there was a history
    summary: Summary | None
    running: bool

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        """Read a run from outside the process that trains it."""
        summary = read_summary(path)
        return cls.from_log(path, MetricsLog(path / METRICS_FILE), summary, not summary and is_locked(path))

    @classmethod
    def from_log(cls, path: Path, log: MetricsLog, summary: Summary | None, running: bool) -> "StoredRun":
        """Read a run whose metrics log, summary and state the caller already has."""
        record, config, events = read_record(path), read_run_config(path), []
        for row in History(path / HISTORY_FILE).events():
            with suppress(InputError):
                events.append(validate_stored(Event, row, HISTORY_FILE))
        return cls(path, record, to_settings(config), log.series(), events, summary, running)

    def __getitem__(self, key: str) -> Series:
        return self.metrics.get(key, EMPTY_SERIES)

    def metric_names(self, *prefixes: str) -> list[str]:
        """Return the names of the metrics under any of these prefixes, as they first appear."""
        parts = (key.partition("/") for key in self.metrics)
        return list(dict.fromkeys(name for prefix, _, name in parts if prefix in prefixes))

    def validation_curve(self, name: str) -> Series:
        """Return a metric's validations, from the one before training, which is logged at the first step."""
        return _from_start(self[f"initial/{name}"], self[f"valid/{name}"])

    def task_curve(self, name: str) -> Series:
        """Return the values of a metric of `eval.tasks`, such as `lambada/accuracy`, in the same way."""
        return _from_start(self[f"initial/{TASKS}/{name}"], self[f"{TASKS}/{name}"])

    @cached_property
    def task_scores(self) -> list[str]:
        """The scores that `eval.tasks` have logged, each as `NAME/METRIC`."""
        grouped = group_task_scores(dict.fromkeys(key.removeprefix("initial/") for key in self.metrics))
        return [f"{task}/{name}" for task, names in grouped.items() for name in names]

    @cached_property
    def validated_sources(self) -> list[str]:
        """The sources with their own scores. Only validation has those; a loss term may have a slash too."""
        losses = [name for name in self.metric_names("valid") if name.endswith("/loss")]
        return [name.removesuffix("/loss") for name in losses if not self[f"train/{name}"]]

    def direction(self, key: str) -> Direction | None:
        """Return which way a metric gets better, as the objective declared it."""
        if self.summary and self.summary.verdict and self.summary.verdict.directions:
            return find_direction(key, self.summary.verdict.directions)
        return find_direction(key, self.starts[-1].directions if self.starts else {})

    @property
    def progress_metric(self) -> str:
        """The training metric that shows best how the run is going, which for most is the loss."""
        return self.starts[-1].progress_metrics[0] if self.starts else "loss"

    @cached_property
    def deciding_metric(self) -> str:
        """The metric that chooses the best model. Older runs did not record it, but their metrics tell."""
        if self.summary and self.summary.verdict:
            return self.summary.verdict.metric
        named = self.settings["eval.best_by"] or (self.starts and self.starts[-1].best_by)
        if named:
            return named.removeprefix("valid/")
        if self.settings["objective.name"] in ("choice", "cloze") and not self["valid/macro_f1"]:
            return "accuracy"
        return next((name for name in ("macro_f1", "f1") if self[f"valid/{name}"]), "loss")

    @cached_property
    def starts_and_stops(self) -> list[Event]:
        """The events of the run's life, in order and without its warnings."""
        return [event for event in self.events if event.event != "warning"]

    @cached_property
    def starts(self) -> list[Event]:
        """The event of the first start, and one for each resume."""
        return [event for event in self.events if event.event == "started"]

    @cached_property
    def status(self) -> str:
        """One of finished, paused, failed, running, crashed and interrupted."""
        if self.summary:
            return self.summary.status
        if self.running:
            return "running"
        events = self.starts_and_stops
        return "crashed" if events and events[-1].event == "crashed" else "interrupted"

    @property
    def kept_step(self) -> int | None:
        """The step that `model/` is from, once the run has finished."""
        return self.summary.best_step if self.summary and self.status == "finished" else None

    @cached_property
    def step(self) -> int:
        """The last step that the run is known to have taken."""
        if self.summary:
            return self.summary.step
        logged = [int(series.steps[-1]) for series in (self["train/loss"], self["valid/loss"]) if series]
        return max([*logged, *(event.step for event in self.starts[-1:])], default=0)

    @property
    def steps(self) -> int | None:
        """The step that the run is to end at; with phases, the end of the present one."""
        if self.summary:
            return self.summary.steps
        return self.starts[-1].steps if self.starts else self.settings["train.steps"]

    @cached_property
    def branch_step(self) -> int:
        """The step that a branch began after, or 0 for any other run."""
        if not self.settings["train.branch_from"]:
            return 0
        if self.starts and not self["initial/loss"]:
            return self.starts[0].step
        return int(min((series.steps[0] for series in self.metrics.values() if series), default=1)) - 1

    @cached_property
    def phase_starts(self) -> list[int]:
        """The steps after which a later phase began. Without a history: where the data began again."""
        if not self.settings["phases"]:
            return []
        if ended := sorted({event.step for event in self.events if event.event == "phase_ended"}):
            return [step for step in ended if step < self.step]
        epochs = self["train/epoch"]
        return epochs.steps[:-1][np.diff(epochs.values) < 0].astype(int).tolist()

    def in_last_phase(self, series: Series) -> Series:
        """Return the finite values of a series that were logged in the latest phase."""
        return series.between(max(self.phase_starts, default=-1)).finite()

    @cached_property
    def skipped(self) -> list[int]:
        """The steps that were skipped as not finite. Each is logged, whatever `log.every` is."""
        return sorted({*self["train/loss"].failures(), *self["train/grad_norm"].failures()})

    @property
    def tokens(self) -> float:
        """The tokens trained on: by the summary, or by the last logged step if there is none yet."""
        return self.summary.tokens if self.summary else self["train/tokens"].last(0)

    @property
    def parameters(self) -> dict[str, int]:
        """The `total` and the `trained` number of parameters, or nothing if the run has not started."""
        return self.starts[-1].parameters if self.starts else {}

    @cached_property
    def versions(self) -> dict[str, str]:
        """The software and hardware, each with all the values that it has had, if the run was moved."""
        found: dict[str, dict[str, None]] = {}
        each = [start.environment | {"precision": start.precision} for start in self.starts]
        for environment in each or [self._last_environment()]:
            for name, value in environment.items():
                found.setdefault(name, {})[format_setting(name, value)] = None
        return {name: ", then ".join(values) for name, values in found.items()}

    def _last_environment(self) -> dict[str, Any]:
        """Read the environment from the last checkpoint, for a run that has no history."""
        states = self.path.glob("checkpoints/step-*/state.json")
        if last := max(states, key=lambda state: (len(state.parent.name), state.parent.name), default=None):
            with suppress(InputError):
                return validate_stored(dict[str, Any], read_json(last).get("environment"), last.name)
        return {}

    @cached_property
    def speed(self) -> float:
        """The median number of tokens a second."""
        speeds = self["speed/tokens_per_second"].finite()
        return float(np.median(speeds.values)) if speeds else math.nan


def seconds_spent(run: StoredRun, part: str) -> Series:
    """Return the seconds that a part of the step took, over the steps that each logged line stands for."""
    each, lines = run[f"time/{part}"].finite(), np.append(run.branch_step, run["time/step"].steps)
    before = lines[np.maximum(lines.searchsorted(each.steps) - 1, 0)]
    return Series(each.steps, each.values * (each.steps - before))


def time_shares(run: StoredRun) -> dict[str, float]:
    """Return the run's seconds by what they went to."""
    parts = ("step", *_IN_A_STEP, *_BETWEEN_STEPS)
    seconds = {part: float(seconds_spent(run, part).values.sum()) for part in parts}
    shares = {title: seconds[part] for part, title in _IN_A_STEP.items()}
    shares["rest of the step"] = max(0, seconds["step"] - sum(shares.values()))
    shares |= {title: seconds[part] for part, title in _BETWEEN_STEPS.items()}
    shares["other"] = max(0, _seconds_by_the_clock(run) - sum(shares.values()))
    return shares


def _seconds_by_the_clock(run: StoredRun) -> float:
    """Return the run's wall-clock time. A start with no end yet counts for what has been logged since."""
    events = run.starts_and_stops
    ended = [(start, end) for start, end in pairwise(events) if start.event == "started" != end.event]
    seconds = sum(max(0, end.time - start.time) for start, end in ended)
    if events and events[-1].event == "started":
        for part in ("step", *_BETWEEN_STEPS):
            seconds += seconds_spent(run, part).between(events[-1].step).values.sum()
    return seconds
