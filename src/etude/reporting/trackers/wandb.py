"""Sending a run to Weights & Biases."""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from etude.config.settings import nest
from etude.reporting.redaction import hide_secret_argument
from etude.reporting.trackers.base import (
    DEFAULT_PROJECT,
    WAIT_SECONDS,
    Row,
    RunInfo,
    TrackedRun,
    shorten_paths,
)

# The charts' axis. W&B's own step can never go back, as ours does in a rollback.
_STEP = "train/step"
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


class WandbRun(TrackedRun):
    """A run in Weights & Biases: the user's active one, or one that is started or resumed here."""

    def __init__(self, info: RunInfo) -> None:
        import wandb

        super().__init__(info)
        self._is_users = wandb.run is not None
        self._run = wandb.run or _start_run(wandb, info)  # here, since it may ask for a login
        self._sections: set[str] = set()
        self._command = shlex.join(_arguments_to_share())

    def open(self) -> int | None:
        run, info = self._run, self.info
        run.config.update(nest(info.settings), allow_val_change=True)
        reached = run.summary.get(_STEP, 0) if run.summary.get("etude/id") == info.id else 0
        run.summary.update({"etude/id": info.id, "etude/status": "running", "etude/command": self._command})
        return None if run.offline and not self._is_users else reached

    def send(self, rows: Sequence[Row]) -> None:
        for step, metrics in rows:
            for section in sorted({key.partition("/")[0] for key in metrics} - self._sections):
                self._sections.add(section)
                self._run.define_metric(f"{section}/*", step_metric=_STEP)
            self._run.log({_STEP: step, **metrics})

    def end(self, status: str, reason: str | None, final: Row) -> None:
        self._run.summary.update({"etude/status": status, "etude/reason": reason, **final.metrics})
        if not self._is_users:
            self._run.finish(exit_code=0 if status in ("finished", "paused") else 1)


def _arguments_to_share() -> list[str]:
    return [shorten_paths(hide_secret_argument(word)) for word in sys.argv]


def _set_by_user(setting: str) -> bool:
    """W&B reads `x_disable_stats` from WANDB_X_DISABLE_STATS or WANDB__DISABLE_STATS."""
    names = {setting, setting.removeprefix("x")}
    return any(f"WANDB_{name.upper()}" in os.environ for name in names)


def _start_run(wandb: Any, info: RunInfo) -> Any:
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
