"""A run's logs, each a file of JSON lines: its metrics, its details and its history."""

import json
import mmap
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.utils.files import read_json_lines, to_json_safe
from etude.utils.metric_logger import MetricLogger

FORMAT = 1  # of the history: in each `started`, for the lines up to the next


class MetricsFiles(MetricLogger):
    """Writes `metrics.jsonl` and `details.jsonl`: one object a line, in the order of the steps."""

    def __init__(self, metrics: Path, details: Path) -> None:
        self._metrics, self._details = metrics, details

    def start(self, step: int, steps: int) -> None:
        """Drop what a killed process logged after its last checkpoint."""
        self._metrics.touch()
        for path in self._existing:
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
        for path in self._existing:
            with path.open("ab") as file:
                os.fsync(file.fileno())

    @property
    def _existing(self) -> list[Path]:
        return [path for path in (self._metrics, self._details) if path.exists()]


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
        return [row for row in read_json_lines(self._path) if isinstance(row.get("event"), str)]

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
            step, seen = max(read_last_step(metrics), last.get("step", 0)), metrics.stat().st_mtime
            self.add("killed", step=step, time=round(max(seen, last.get("time", 0)), 3))

    def add_warning(self, message: str) -> None:
        """Append a warning, whose text is already redacted."""
        self.add("warning", text=message)


def read_last_step(path: Path) -> int:
    """Return the highest step in a metrics file, or 0."""
    return max((row["step"] for row in read_json_lines(path) if isinstance(row.get("step"), int)), default=0)


def _append(path: Path, step: int, values: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(json.dumps({"step": step, **to_json_safe(values)}) + "\n")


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
