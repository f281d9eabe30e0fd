"""What a run records of itself: which run it is, how that stands, which files are its own, and its logs.

Each log (metrics, details and history) is a file of JSON lines. This module imports no PyTorch.
"""

import json
import mmap
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from etude.config.recipes import read_config
from etude.config.schema import Config
from etude.config.settings import build_config, upgrade_settings, validate_stored
from etude.errors import InputError
from etude.utils import files
from etude.utils.metrics import MetricLogger
from etude.utils.summary import Summary

FORMAT = 2  # of the record
HISTORY_FORMAT = 1  # in each `started`, for the lines up to the next
CONFIG_FILE, SUMMARY_FILE, LOCK_FILE = "config.yaml", "summary.json", ".etude-lock"
METRICS_FILE, DETAILS_FILE = "metrics.jsonl", "details.jsonl"
_LOCK_SECONDS = 1.0  # the lock of a process killed just now takes a moment to go

# The names that Etude writes in a run's folders. Any other file there is the user's.
_TOKENIZER_FILES = r"tokenizer(_config)?\.json"
_SHARD_FILE = r"(shard-\d+-)?model-\d+-of-\d+\.safetensors"
FROZEN_PART = r"frozen-[0-9a-f]{16}"
FROZEN_FILES = rf"{FROZEN_PART}(\.safetensors|/{_SHARD_FILE})"
_CHECKPOINT_FILES = (
    rf"{_TOKENIZER_FILES}|(manifest|state|model|frozen|etude-run)\.json|config\.yaml"
    rf"|(weights|optimizer|carried)\.safetensors|(weights|optimizer)/{_SHARD_FILE}|{FROZEN_FILES}"
)
_MODEL_FILES = (
    rf"{_TOKENIZER_FILES}|(config|generation_config|adapter_config|etude_cloze|model\.safetensors\.index)\.json"
    r"|etude_(adapter|license)\.json|(target_)?vocab\.json|(source|target)\.spm"
    r"|(model(-\d+-of-\d+)?|adapter_model|etude_prompts)\.safetensors"
    # What a base model hands down: a multimodal one's processors, and sentence-transformers' modules.
    r"|((video_)?preprocessor_config|processor_config|chat_template)\.json"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
_FILES_BY_FOLDER = {
    "checkpoints": rf"step-\d+/({_CHECKPOINT_FILES})|{FROZEN_FILES}",
    "tokenizer": _TOKENIZER_FILES,
    "tensorboard": r"events\.out\.tfevents\.[^/]+",
    files.PICTURES: files.PICTURE_NAME,
}


@dataclass(frozen=True)
class RunRecord:
    """What identifies a run, beside its config."""

    recipe: str | None
    typed: dict[str, Any]  # the user's own keys that affect the result
    data: dict[str, Any]  # fingerprints, by key
    settings: dict[str, Any]  # the resolved config it began with, which no edit to config.yaml changes
    exports: list[str]  # the folders that its networks go to, and its predictions
    saved_configs: dict[str, Any]  # of the models it started from, so that resuming needs none of them
    launchers: list[str] = field(default_factory=list)  # of the command that began it
    split: str | None = None  # the digest of its `SPLIT_FILE`, which a run of format 1 does not have
    format: int = FORMAT


def read_record(path: Path) -> RunRecord:
    """Read a run folder's record, with its keys as they are called now."""
    values = files.read_json(path / files.RECORD_FILE)
    if isinstance(values.get("format"), int) and values["format"] > FORMAT:
        raise InputError(f"{files.display_path(path)} was written by a later Etude. Upgrade to open it.")
    record: RunRecord = validate_stored(
        RunRecord, values, files.display_path(path / files.RECORD_FILE), InputError
    )
    typed, settings = (upgrade_settings(each, fill=False) for each in (record.typed, record.settings))
    return replace(record, typed=typed, settings=settings)


def read_run_config(path: Path) -> Config:
    """Read a run's `config.yaml`, or if that is gone, the settings in its record."""
    file = path / CONFIG_FILE
    return read_config(file) if file.is_file() else build_config(upgrade_settings(read_record(path).settings))


def read_summary(path: Path) -> Summary | None:
    """Read how a run ended. There is nothing to read while it goes on, or after it was killed."""
    file = path / SUMMARY_FILE
    if not file.is_file():
        return None
    values = files.read_json(file)
    metrics = {key: value for key, value in values.items() if "/" in key and value is not None}
    return validate_stored(Summary, values | {"metrics": metrics}, files.display_path(file), InputError)


@contextmanager
def lock_folder(folder: Path, record_file: str) -> Iterator[None]:
    """Keep other commands out of a folder. One that is made for the block goes again if it gets no record."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock, name = FileLock(folder / LOCK_FILE), files.display_path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise InputError(f"Another process is training in {name}. Stop it, or choose another out.") from None
    except OSError as error:
        raise InputError(f"out: cannot write to {name}: {error.strerror}.") from None
    try:
        yield
    finally:
        if not (folder / record_file).is_file():  # the command failed before its work began
            with suppress(OSError):
                Path(lock.lock_file).unlink()
                for path in created:
                    path.rmdir()
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether a command is working in the run folder."""
    try:
        if (path / LOCK_FILE).is_file():
            with FileLock(path / LOCK_FILE, timeout=0):  # a command that starts just now waits for longer
                return False
    except OSError as error:  # any but a timeout means somebody else's folder
        return isinstance(error, Timeout)
    return False


def is_run_file(folder: Path, name: str) -> bool:
    """Return whether Etude wrote the file `name` in `folder`, a checkpoint or a folder at a run's top."""
    if name == files.MODEL_CARD:
        return files.is_sealed(folder / name)
    is_checkpoint = re.fullmatch(r"step-\d+", folder.name)
    pattern = _CHECKPOINT_FILES if is_checkpoint else _FILES_BY_FOLDER.get(folder.name, _MODEL_FILES)
    return bool(re.fullmatch(pattern, name))


def remove_run_files(path: Path) -> None:
    """Delete one of a run's files or folders, except for what the user has put inside."""
    if path.name == files.REPORT and path.exists() and not files.is_sealed(path):
        files.set_aside(path)
    files.remove_own(path, partial(is_run_file, path))


class MetricsFiles(MetricLogger):
    """Writes `metrics.jsonl` and `details.jsonl`: one object a line, in the order of the steps."""

    def __init__(self, metrics: Path, details: Path) -> None:
        self._metrics, self._details = metrics, details

    def start(self, step: int, steps: int) -> None:
        """Drop what a killed process logged after its last checkpoint."""
        self._metrics.touch()
        for path in filter(Path.exists, (self._metrics, self._details)):
            with path.open("ab+") as file:
                if file.tell():
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                        end = _find_end(text, step)
                    file.truncate(end)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        _append(self._metrics, step, metrics)

    def log_details(self, step: int, details: Mapping[str, Any]) -> None:
        _append(self._details, step, details)

    def flush(self) -> None:
        for path in filter(Path.exists, (self._metrics, self._details)):
            with path.open("ab") as file:
                os.fsync(file.fileno())


class History:
    """`etude-history.jsonl`: when a run started and stopped, and what it warned of.

    Unlike the metrics it is never cut back, so it also tells of work that was lost. Each line has an `event`
    and its `time`, in seconds since 1970. `started` is followed by one of `finished`, `paused`, `failed`,
    `crashed`, `killed`, `rolled_back` and `phase_ended`, each with its `step`. A `warning` has a `text`, and
    may come anywhere.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def events(self) -> list[dict[str, Any]]:
        """Return the events so far, the oldest first."""
        return [row for row in files.read_json_lines(self._path) if isinstance(row.get("event"), str)]

    def add(self, event: str, **values: Any) -> None:
        """Append an event, with the present time."""
        line = json.dumps({"event": event, "time": round(time.time(), 3), **values}) + "\n"
        with self._path.open("ab+") as file:
            if file.tell():  # a kill may have cut the last line short
                file.seek(-1, os.SEEK_END)
                line = line if file.read(1) == b"\n" else f"\n{line}"
            file.write(line.encode())

    def record_kill(self, metrics: Path) -> None:
        """Add the last line that a killed process could not write. Its metrics show how far it came."""
        last = next((row for row in reversed(self.events()) if row["event"] != "warning"), None)
        if last and last["event"] == "started" and metrics.is_file():
            logged = [
                row["step"] for row in files.read_json_lines(metrics) if isinstance(row.get("step"), int)
            ]
            step, seen = max([*logged, last.get("step", 0)]), metrics.stat().st_mtime
            self.add("killed", step=step, time=round(max(seen, last.get("time", 0)), 3))

    def add_warning(self, message: str) -> None:
        """Append a warning, whose text is already redacted."""
        self.add("warning", text=message)


def _append(path: Path, step: int, values: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(json.dumps({"step": step, **files.to_json_safe(values)}) + "\n")


def _find_end(text: mmap.mmap, step: int) -> int:
    """Return the offset after the last line that the checkpoint at `step` covers."""
    end = text.rfind(b"\n") + 1
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        if not _is_void(text[start:end], step):
            break
        end = start
    return end


def _is_void(line: bytes, step: int) -> bool:
    try:
        row = json.loads(line)
    except ValueError:
        return True
    # The test comes after the last checkpoint, though at the same step.
    return row["step"] > step or any(key.startswith("test/") for key in row)
