"""`log.trackers`: a run's settings and metrics in Weights & Biases or MLflow."""

import os
from importlib.util import find_spec

from etude.config.schema import Config, LogConfig
from etude.errors import ConfigError
from etude.reporting.trackers.base import TrackedRun, Tracker
from etude.reporting.trackers.mlflow import MlflowRun
from etude.reporting.trackers.wandb import WandbRun
from etude.runs.run_folder import RunFolder
from etude.utils.metric_logger import MetricLogger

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
