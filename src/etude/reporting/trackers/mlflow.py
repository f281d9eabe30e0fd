"""Sending a run to MLflow."""

import json
import os
import random
import re
import sys
import time
from collections.abc import Sequence
from importlib.util import module_from_spec
from typing import Any

from etude.reporting.trackers.base import DEFAULT_PROJECT, Row, RunInfo, TrackedRun
from etude.utils.logging import logger

_ID, _STEP = "etude.id", "etude.step"  # tags
_STATUSES = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED", "crashed": "FAILED"}
_ROWS_IN_A_BATCH = 20
_MODULES_USING_RANDOM = ("mlflow.", "urllib3.util.retry")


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
        reached = int(run.data.tags.get(_STEP, 0)) if run.data.tags.get(_ID) == info.id else 0
        tags, params = {_ID: info.id, _STEP: reached, "etude.status": "running"}, []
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
            self._log(batch, {_STEP: batch[-1].step})

    def end(self, status: str, reason: str | None, final: Row) -> None:
        self._log([final], {"etude.status": status, "etude.reason": reason or ""})
        if not self._is_users:
            self._client.set_terminated(self._run_id, _STATUSES[status])

    def _find_or_create_run(self) -> Any:
        info, experiment = self.info, self._experiment()
        found = self._client.search_runs([experiment], f"tags.`{_ID}` = '{info.id}'", max_results=1)
        return (
            found[0]
            if found
            else self._client.create_run(experiment, tags={_ID: info.id}, run_name=info.name)
        )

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
