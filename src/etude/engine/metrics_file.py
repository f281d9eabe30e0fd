"""`metrics.jsonl` and `details.jsonl`: one object a line, in the order of the steps."""

import json
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.json_files import json_lines, json_safe
from etude.observer import Observer


class MetricsFiles(Observer):
    def __init__(self, metrics: Path, details: Path) -> None:
        self._metrics, self._details = metrics, details

    def started(self, step: int, steps: int) -> None:
        """Drop what a killed process logged after its last checkpoint."""
        self._metrics.touch()
        for path in self._existing:
            with path.open("ab+") as file:
                if file.tell():
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                        end = text.rfind(b"\n") + 1
                        while end and _is_void(
                            text[(start := text.rfind(b"\n", 0, end - 1) + 1) : end], step
                        ):
                            end = start
                    file.truncate(end)

    def recorded(self, step: int, metrics: Mapping[str, float]) -> None:
        _append(self._metrics, step, metrics)

    def described(self, step: int, details: Mapping[str, Any]) -> None:
        _append(self._details, step, details)

    def flush(self) -> None:
        for path in self._existing:
            with path.open("ab") as file:
                os.fsync(file.fileno())

    @property
    def _existing(self) -> list[Path]:
        return [path for path in (self._metrics, self._details) if path.exists()]


def last_step(path: Path) -> int:
    return max((row["step"] for row in json_lines(path) if isinstance(row.get("step"), int)), default=0)


def _append(path: Path, step: int, values: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(json.dumps({"step": step, **json_safe(values)}) + "\n")


def _is_void(line: bytes, step: int) -> bool:
    try:
        row = json.loads(line)
    except ValueError:
        return True
    # The test comes after the last checkpoint, though at the same step.
    return row["step"] > step or any(key.startswith("test/") for key in row)
