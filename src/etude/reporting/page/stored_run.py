"""What a run folder tells of its run, whether that is going, ended or was killed, and of whatever age."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from etude.config.keys import Settings, settings_of
from etude.config.stored import Whole, conforming
from etude.engine.history import History
from etude.engine.run_record import METRICS_FILE, RunRecord, config_in, is_locked, record_in, summary_in
from etude.errors import InputError
from etude.figures import Direction, direction_of
from etude.json_files import read_json
from etude.markers import HISTORY_FILE
from etude.reporting.page.series import NOTHING, MetricsLog, Series
from etude.reporting.page.wording import setting
from etude.summary import Summary


@dataclass(frozen=True)
class Event:
    """A line of the history."""

    event: str
    time: float
    step: Whole = 0
    steps: Whole | None = None
    phase: Whole = 0
    to: Whole = 0
    reason: str | None = None
    text: str = ""
    precision: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Whole] = field(default_factory=dict)
    best_by: str | None = None
    directions: dict[str, Direction] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredRun:
    path: Path
    record: RunRecord
    settings: Settings
    figures: dict[str, Series]
    events: list[Event]  # none from before there was a history
    summary: Summary | None
    running: bool

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        """From outside the process that trains it."""
        summary = summary_in(path)
        return cls.of(path, MetricsLog(path / METRICS_FILE), summary, not summary and is_locked(path))

    @classmethod
    def of(cls, path: Path, log: MetricsLog, summary: Summary | None, running: bool) -> "StoredRun":
        record, config, events = record_in(path), config_in(path), []
        for row in History(path / HISTORY_FILE).events():
            with suppress(InputError):
                events.append(conforming(Event, row, HISTORY_FILE))
        return cls(path, record, settings_of(config), log.series(), events, summary, running)

    def __getitem__(self, key: str) -> Series:
        return self.figures.get(key, NOTHING)

    def names(self, *prefixes: str) -> list[str]:
        """Of the figures under any of these, as they first appear."""
        parts = (key.partition("/") for key in self.figures)
        return list(dict.fromkeys(name for prefix, _, name in parts if prefix in prefixes))

    def validated(self, name: str) -> Series:
        """From its value before training on, which is logged at the first step."""
        before, later = self[f"initial/{name}"], self[f"valid/{name}"]
        return Series(np.append(before.steps - 1, later.steps), np.append(before.values, later.values))

    @cached_property
    def validated_sources(self) -> list[str]:
        """Those with scores of their own. Only validation has those, and a loss term may have a slash too."""
        names = [name for name in self.names("valid") if name.endswith("/loss") and not self[f"train/{name}"]]
        return [name.removesuffix("/loss") for name in names]

    def direction(self, key: str) -> Direction | None:
        """Which way a metric gets better, as the objective declared it."""
        if self.summary and self.summary.verdict and self.summary.verdict.directions:
            return direction_of(key, self.summary.verdict.directions)
        return direction_of(key, self.starts[-1].directions if self.starts else {})

    @cached_property
    def deciding_metric(self) -> str:
        """The one that chooses the best model. Older runs did not record it, but their metrics tell."""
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
        return [event for event in self.events if event.event != "warning"]

    @cached_property
    def starts(self) -> list[Event]:
        return [event for event in self.events if event.event == "started"]

    @cached_property
    def status(self) -> str:
        if self.summary:
            return self.summary.status
        if self.running:
            return "running"
        events = self.starts_and_stops
        return "crashed" if events and events[-1].event == "crashed" else "interrupted"

    @property
    def kept_step(self) -> int | None:
        """That of `model/`, once there is one."""
        return self.summary.best_step if self.summary and self.status == "finished" else None

    @cached_property
    def step(self) -> int:
        if self.summary:
            return self.summary.step
        logged = [int(series.steps[-1]) for series in (self["train/loss"], self["valid/loss"]) if series]
        return max([*logged, *(event.step for event in self.starts[-1:])], default=0)

    @property
    def steps(self) -> int | None:
        """With phases, the end of the present one."""
        if self.summary:
            return self.summary.steps
        return self.starts[-1].steps if self.starts else self.settings["train.steps"]

    @cached_property
    def origin(self) -> int:
        """The step that a branch began after."""
        if not self.settings["train.branch_from"]:
            return 0
        if self.starts and not self["initial/loss"]:
            return self.starts[0].step
        return int(min((series.steps[0] for series in self.figures.values() if series), default=1)) - 1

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
        return series.between(max(self.phase_starts, default=-1))

    @cached_property
    def skipped(self) -> list[int]:
        """Each is logged, whatever `log.every` is."""
        return sorted({*self["train/loss"].failures(), *self["train/grad_norm"].failures()})

    @property
    def tokens(self) -> float:
        return self.summary.tokens if self.summary else self["train/tokens"].last(0)

    @property
    def parameters(self) -> dict[str, int]:
        return self.starts[-1].parameters if self.starts else {}

    @cached_property
    def versions(self) -> dict[str, str]:
        """With each value that it has had, if the run went on elsewhere."""
        found: dict[str, dict[str, None]] = {}
        each = [start.environment | {"precision": start.precision} for start in self.starts]
        for environment in each or [self._last_environment()]:
            for name, value in environment.items():
                found.setdefault(name, {})[setting(name, value)] = None
        return {name: ", then ".join(values) for name, values in found.items()}

    def _last_environment(self) -> dict[str, Any]:
        """Without a history, only the checkpoints know."""
        states = self.path.glob("checkpoints/step-*/state.json")
        if last := max(states, key=lambda state: (len(state.parent.name), state.parent.name), default=None):
            with suppress(InputError):
                return conforming(dict[str, Any], read_json(last).get("environment"), last.name)
        return {}

    @cached_property
    def speed(self) -> float:
        """The usual tokens a second."""
        speeds = self["speed/tokens_per_second"].finite()
        return float(np.median(speeds.values)) if speeds else math.nan
