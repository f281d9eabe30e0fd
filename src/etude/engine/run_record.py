"""What a run folder says of itself: which run it is, and how that stands. This imports no PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from etude.config.keys import build_config
from etude.config.recipes import read_config
from etude.config.schema import Config
from etude.config.stored import conforming
from etude.config.upgrades import upgraded
from etude.errors import InputError
from etude.files import shown
from etude.json_files import read_json
from etude.markers import RECORD_FILE
from etude.summary import Summary

FORMAT = 2
CONFIG_FILE, SUMMARY_FILE, LOCK_FILE = "config.yaml", "summary.json", ".etude-lock"
METRICS_FILE, DETAILS_FILE = "metrics.jsonl", "details.jsonl"


@dataclass(frozen=True)
class RunRecord:
    """What identifies a run, beside its config."""

    recipe: str | None
    typed: dict[str, Any]  # the user's own keys that affect the result
    data: dict[str, Any]  # fingerprints, by key
    settings: dict[str, Any]  # the resolved config it began with, which no edit to config.yaml changes
    exports: list[str]  # the folders that its networks go to, and its predictions
    saved_configs: dict[str, Any]  # of the models it started from, so that continuing needs none of them
    launchers: list[str] = field(default_factory=list)  # of the command that began it
    split: str | None = None  # the digest of its `SPLIT_FILE`, which a run of format 1 does not have
    format: int = FORMAT


def record_in(path: Path) -> RunRecord:
    values = read_json(path / RECORD_FILE)
    if isinstance(version := values.get("format"), int) and version > FORMAT:
        raise InputError(f"{shown(path)} was written by a later Etude. Upgrade to open it.")
    return conforming(RunRecord, values, shown(path / RECORD_FILE), InputError)


def config_in(path: Path) -> Config:
    file = path / CONFIG_FILE
    return read_config(file) if file.is_file() else build_config(upgraded(record_in(path).settings))


def summary_in(path: Path) -> Summary | None:
    """None while the run is going on, or after it was killed."""
    if not (file := path / SUMMARY_FILE).is_file():
        return None
    values = read_json(file)
    metrics = {key: value for key, value in values.items() if "/" in key and value is not None}
    return conforming(Summary, values | {"metrics": metrics}, shown(file), InputError)


def is_locked(path: Path) -> bool:
    """A command that starts just now waits longer than this holds the lock."""
    lock = path / LOCK_FILE
    try:
        if lock.is_file():
            with FileLock(lock, timeout=0):
                return False
    except Timeout:
        return True
    except OSError:  # somebody else's folder
        return False
    return False
