"""`log.trackers`: a run's settings and metrics in Weights & Biases or MLflow.

A thread sends them, so training never waits for a server.
"""

import json
import math
import os
import random
import re
import shlex
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec, module_from_spec
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from etude.config.schema import Config, LogConfig
from etude.config.settings import Settings, nest, to_settings
from etude.errors import ConfigError
from etude.reporting.redaction import PathShortener, hide_secret_argument, hide_secrets, shorten_paths
from etude.runs.record import History
from etude.runs.run_folder import RunFolder
from etude.utils.files import read_json_lines, value_digest
from etude.utils.logging import logger
from etude.utils.metrics import MetricLogger
from etude.utils.rng import preserve_global_random
from etude.utils.summary import Summary
from etude.utils.urls import redact

WAIT_SECONDS = 60.0  # at the end, for what has yet to be sent
DEFAULT_PROJECT = "etude"
_QUOTED_CHARACTERS = 300
# The axis of W&B's charts. Its own step can never go back, as ours does in a rollback.
_WANDB_STEP = "train/step"
# Left alone, W&B would describe the machine: its name, hardware and load, the installed packages, the working
# directory, the Git remote, the container, SLURM's variables and the script.
_NOTHING_OF_THE_MACHINE = {
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "host": "",
    "docker": "",
    "program": "etude",
}
_ID_TAG, _STEP_TAG = "etude.id", "etude.step"  # in MLflow
_MLFLOW_STATUSES = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED", "crashed": "FAILED"}
_ROWS_IN_A_BATCH = 20
_MODULES_USING_RANDOM = ("mlflow.", "urllib3.util.retry")


class Row(NamedTuple):
    """All that was logged at one step."""

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class RunInfo:
    """What a tracker is told of a run at its start."""

    id: str  # the same each time that the run resumes, and another after --overwrite
    name: str
    project: str | None
    settings: Settings
    confidential: bool


class TrackedRun(ABC):
    """A run in one tracker's service. It is made in the caller's thread, and used in the sending thread."""

    def __init__(self, info: RunInfo) -> None:
        self.info = info

    @abstractmethod
    def open(self) -> int | None:
        """Connect, and return the last step that the tracker has: 0 for none, and None if it cannot tell."""

    @abstractmethod
    def send(self, rows: Sequence[Row]) -> None:
        """Send metrics, in the order of their steps."""

    @abstractmethod
    def end(self, status: str, reason: str | None, final: Row) -> None:
        """Record how the run ended, with its final metrics."""


class Tracker(MetricLogger):
    """Sends a run's metrics to one tracker, and gives up with a warning if that fails.

    No tracker can take back a step. So after a kill, the steps that it has are not sent again, since they
    come out the same; after a rollback they are; and those that it lacks come from `metrics.jsonl`.
    """

    def __init__(self, name: str, kind: type[TrackedRun], folder: RunFolder) -> None:
        self._name, self._kind, self._folder = name, kind, folder
        self._queue: SimpleQueue[Row | Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=lambda: self._context.run(self._work), name=name, daemon=True)
        self._run: TrackedRun | None = None
        self._unsent = Row(0, {})  # the latest, to which a validation or a callback may yet add
        self._step, self._has_ended, self._has_failed = 0, False, False
        self._reached = 0  # the last step that the tracker has; only the sending thread uses it

    def start(self, step: int, steps: int) -> None:
        if self._run is not None:  # another phase, or a rollback
            self._queue_up_to(step)
            self._unsent = Row(0, {})
            self._put(partial(self._rewind, step))
        elif not self._has_failed:
            with self._giving_up_on_failure():
                rows = _read_rows(self._folder.metrics_file)
                with preserve_global_random():  # it imports the tracker's library, and may log in
                    self._run = self._kind(_describe_run(self._folder))
                self._unsent = rows.pop() if rows else self._unsent
                self._put(partial(self._open, rows, step))
                self._context = copy_context()  # so that its warnings reach the terminal and the history
                self._thread.start()
        self._step = step

    def log_step(self, step: int, metrics: Mapping[str, float], tokens: int) -> None:
        self._step = step
        self._queue_up_to(step - 1)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._queue_up_to(step - 1)
        self._unsent = Row(step, self._unsent.metrics | _only_finite(metrics))

    def finish(self, summary: Summary) -> None:
        self._queue_up_to(summary.step)
        metrics = summary.metrics | {f"{key}_stderr": own.stderr for key, own in summary.spreads.items()}
        if summary.status != "finished":
            metrics = {}
        elif summary.best_step:
            metrics["best_step"] = summary.best_step
        final = {f"final/{key}": value for key, value in _only_finite(metrics).items()}
        self._end(summary.status, summary.reason, Row(summary.step, final))

    def close(self) -> None:
        if not self._has_ended:
            self._end("crashed", None, Row(self._step, {}))
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(WAIT_SECONDS)
        if self._thread.is_alive():
            self._give_up(f"it had not taken everything after {WAIT_SECONDS:.0f} seconds")

    def _queue_up_to(self, step: int) -> None:
        if self._unsent.metrics and self._unsent.step <= step:
            self._put(self._unsent)
            self._unsent = Row(0, {})

    def _end(self, status: str, reason: str | None, final: Row) -> None:
        self._has_ended = True
        if self._run is not None:
            self._put(partial(self._run.end, status, reason and shorten_paths(reason), final))

    def _put(self, item: Row | Callable[[], None]) -> None:
        if not self._has_failed:
            self._queue.put(item)

    def _work(self) -> None:
        """Work through the queue, in the sending thread. Rows that have piled up are sent together."""
        with self._giving_up_on_failure():
            while not self._has_failed:
                items = [self._queue.get()]
                while isinstance(items[-1], Row) and not self._queue.empty():
                    items.append(self._queue.get())
                self._send([item for item in items if isinstance(item, Row)])
                if items[-1] is None:
                    return
                if callable(items[-1]):
                    items[-1]()

    def _open(self, earlier: Sequence[Row], step: int) -> None:
        assert self._run is not None
        reached = self._run.open()
        self._reached = step if reached is None else reached
        self._send(earlier)

    def _send(self, rows: Sequence[Row]) -> None:
        rows = [row for row in rows if row.step > self._reached]
        if self._run is not None and rows:
            self._run.send(rows)

    def _rewind(self, step: int) -> None:
        self._reached = min(self._reached, step)

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = " ".join(redact(str(error)).split())[:_QUOTED_CHARACTERS]
            self._give_up(f"{type(error).__name__}: {text}")

    def _give_up(self, reason: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            logger.warning(
                f"nothing more goes to {self._name}, but metrics.jsonl has every metric. The cause: {reason}"
            )


def _describe_run(folder: RunFolder) -> RunInfo:
    config, events = folder.config(), History(folder.history_file).events()
    began = next(event["time"] for event in events if event["event"] == "started")
    settings = {key: value for key, value in to_settings(config).items() if value is not None}
    return RunInfo(
        id=value_digest([folder.record().launchers, began])[:16],
        name=folder.path.name,
        project=config.log.project,
        settings=PathShortener().shorten_settings(hide_secrets(settings)),
        confidential=config.data.confidential,
    )


def _read_rows(path: Path) -> list[Row]:
    return [
        Row(step, _only_finite({key: value for line in own for key, value in line.items() if key != "step"}))
        for step, own in groupby(read_json_lines(path), lambda line: line["step"])
    ]


def _only_finite(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}


class WandbRun(TrackedRun):
    """A run in Weights & Biases: the user's active one, or one that is started or resumed here."""

    def __init__(self, info: RunInfo) -> None:
        import wandb

        super().__init__(info)
        self._is_users = wandb.run is not None
        self._run = wandb.run or _start_wandb_run(wandb, info)  # here, since it may ask for a login
        self._sections: set[str] = set()
        self._command = shlex.join(_arguments_to_share())

    def open(self) -> int | None:
        run, info = self._run, self.info
        run.config.update(nest(info.settings), allow_val_change=True)
        reached = run.summary.get(_WANDB_STEP, 0) if run.summary.get("etude/id") == info.id else 0
        run.summary.update({"etude/id": info.id, "etude/status": "running", "etude/command": self._command})
        return None if run.offline and not self._is_users else reached

    def send(self, rows: Sequence[Row]) -> None:
        for step, metrics in rows:
            for section in sorted({key.partition("/")[0] for key in metrics} - self._sections):
                self._sections.add(section)
                self._run.define_metric(f"{section}/*", step_metric=_WANDB_STEP)
            self._run.log({_WANDB_STEP: step, **metrics})

    def end(self, status: str, reason: str | None, final: Row) -> None:
        self._run.summary.update({"etude/status": status, "etude/reason": reason, **final.metrics})
        if not self._is_users:
            self._run.finish(exit_code=0 if status in ("finished", "paused") else 1)


def _arguments_to_share() -> list[str]:
    return [shorten_paths(hide_secret_argument(word)) for word in sys.argv]


def _set_by_user(setting: str) -> bool:
    """Return whether the environment has a setting, as WANDB_X_DISABLE_STATS or WANDB__DISABLE_STATS."""
    names = {setting, setting.removeprefix("x")}
    return any(f"WANDB_{name.upper()}" in os.environ for name in names)


def _start_wandb_run(wandb: Any, info: RunInfo) -> Any:
    defaults = _NOTHING_OF_THE_MACHINE | {
        "project": DEFAULT_PROJECT,
        "run_id": info.id,
        "resume": "allow",
        "console": "off",  # or it would upload every frame of the live line
        "finish_timeout": WAIT_SECONDS / 2,  # or an outage would keep the process from ending
    }
    settings = {
        name: value
        for name, value in defaults.items()
        if name in wandb.Settings.model_fields and not _set_by_user(name)
    }
    settings["run_name"] = os.environ.get("WANDB_NAME", info.name)
    if info.project:
        settings["project"] = info.project
    if info.confidential:  # a script or a notebook may quote the data
        settings |= {"save_code": False, "console": "off"}
    typed, sys.argv = sys.argv, _arguments_to_share()  # it writes them to its logs
    try:
        return wandb.init(settings=wandb.Settings(**settings))
    finally:
        sys.argv = typed


class MlflowRun(TrackedRun):
    """A run in MLflow: the user's active one, the one that this run made before, or a new one."""

    def __init__(self, info: RunInfo) -> None:
        import mlflow

        super().__init__(info)
        _separate_generator()
        # Standard output is for results.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        active = mlflow.active_run()  # here, since each thread has its own
        self._mlflow, self._is_users = mlflow, active is not None
        self._run_id = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        self._client: Any = None

    def open(self) -> int | None:
        info, self._client = self.info, self._mlflow.MlflowClient()
        _separate_generator()  # the client has only just imported its store
        run = self._client.get_run(self._run_id) if self._run_id else self._find_or_create_run()
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        reached = int(run.data.tags.get(_STEP_TAG, 0)) if run.data.tags.get(_ID_TAG) == info.id else 0
        tags, params = {_ID_TAG: info.id, _STEP_TAG: reached, "etude.status": "running"}, []
        for key, value in info.settings.items():
            name, text = _to_mlflow_name(key), value if isinstance(value, str) else json.dumps(value)
            if name not in run.data.params:
                params.append(self._mlflow.entities.Param(name, text))
            elif text != run.data.tags.get(f"etude.now.{name}", run.data.params[name]):
                tags[f"etude.now.{name}"] = text  # a parameter cannot change
        self._log([], tags, params)
        logger.info(f"MLflow has this as run {self._run_id} in {self._client.tracking_uri}")
        return reached

    def send(self, rows: Sequence[Row]) -> None:
        """Send batches small enough for one request, so that the step's tag never runs far ahead of them."""
        for start in range(0, len(rows), _ROWS_IN_A_BATCH):
            batch = rows[start : start + _ROWS_IN_A_BATCH]
            self._log(batch, {_STEP_TAG: batch[-1].step})

    def end(self, status: str, reason: str | None, final: Row) -> None:
        self._log([final], {"etude.status": status, "etude.reason": reason or ""})
        if not self._is_users:
            self._client.set_terminated(self._run_id, _MLFLOW_STATUSES[status])

    def _find_or_create_run(self) -> Any:
        info, experiment = self.info, self._experiment()
        found = self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{info.id}'", max_results=1)
        if found:
            return found[0]
        return self._client.create_run(experiment, tags={_ID_TAG: info.id}, run_name=info.name)

    def _experiment(self) -> str:
        """Return the experiment's id. `mlflow.set_experiment` sets MLFLOW_EXPERIMENT_ID too."""
        chosen = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if chosen and not self.info.project:
            return chosen
        name = self.info.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        try:
            return self._client.create_experiment(name)
        except self._mlflow.MlflowException:  # asking first would race with the other runs of a sweep
            experiment = self._client.get_experiment_by_name(name)
            if experiment is None:
                raise
            return experiment.experiment_id

    def _log(self, rows: Sequence[Row], tags: dict[str, Any], params: Sequence[Any] = ()) -> None:
        entities, now = self._mlflow.entities, round(1000 * time.time())
        metrics = [
            entities.Metric(_to_mlflow_name(key), value, now, row.step)
            for row in rows
            for key, value in row.metrics.items()
        ]
        labels = [entities.RunTag(name, str(value)) for name, value in tags.items()]
        self._client.log_batch(self._run_id, metrics, params, labels, synchronous=True)


def _separate_generator() -> None:
    """Give MLflow's loaded modules a copy of `random`, with a generator of its own.

    They draw from the global one for the id of an experiment, and for the pause before a retry. That happens
    in the sending thread at any moment, so it would shift the draws of a user's objective or callback, and
    saving and restoring the state there would undo some of those draws.
    """
    assert random.__spec__ is not None and random.__spec__.loader is not None
    separate = module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(separate)
    for name, module in list(sys.modules.items()):
        if name.startswith(_MODULES_USING_RANDOM) and getattr(module, "__dict__", {}).get("random") is random:
            vars(module)["random"] = separate


def _to_mlflow_name(name: str) -> str:
    return re.sub(r"[^/\w.\- ]", "_", name)


_RUNS: dict[str, type[TrackedRun]] = {"wandb": WandbRun, "mlflow": MlflowRun}


def check_trackers(config: LogConfig) -> None:
    """Raise a `ConfigError` if a tracker's packages are not installed."""
    for name in config.trackers:
        packages: dict[str, str] = {name: "mlflow-skinny" if name == "mlflow" else name}  # by module
        if name == "mlflow" and (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite").startswith("sqlite"):
            packages |= {"sqlalchemy": "sqlalchemy", "alembic": "alembic"}
        if missing := [package for module, package in packages.items() if not find_spec(module)]:
            raise ConfigError(f"log.trackers={name} needs more packages: pip install {' '.join(missing)}")


def build_trackers(config: Config, folder: RunFolder) -> list[MetricLogger]:
    """Return a metric logger for each of `log.trackers`."""
    return [Tracker(name, _RUNS[name], folder) for name in dict.fromkeys(config.log.trackers)]
