"""`etude-history.jsonl`: when a run started and stopped, and what it warned of.

Unlike the metrics it is never cut back, so it also tells of work that was lost.
"""

import json
import os
import time
from pathlib import Path
from typing import Any

from etude.addresses import redacted
from etude.engine.metrics_file import last_step
from etude.json_files import json_lines
from etude.observer import Observer

FORMAT = 1  # in each `started`, for the lines up to the next


class History(Observer):
    """Each line has an `event` and its `time`, in seconds since 1970.

    `started` is followed by one of `finished`, `paused`, `failed`, `crashed`, `killed`, `rolled_back` and
    `phase_ended`, each with its `step`. A `warning` has a `text`, and may come anywhere.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def events(self) -> list[dict[str, Any]]:
        return [row for row in json_lines(self._path) if isinstance(row.get("event"), str)]

    def add(self, event: str, **values: Any) -> None:
        line = json.dumps({"event": event, "time": round(time.time(), 3), **values}) + "\n"
        with self._path.open("ab+") as file:
            if file.tell():  # a kill may have cut the last line short
                file.seek(-1, os.SEEK_END)
                line = "\n" * (file.read(1) != b"\n") + line
            file.write(line.encode())

    def notice_kill(self, metrics: Path) -> None:
        """A killed process writes no last line, but its metrics show how far it came."""
        last = next((row for row in reversed(self.events()) if row["event"] != "warning"), None)
        if last and last["event"] == "started" and metrics.is_file():
            step, seen = max(last_step(metrics), last.get("step", 0)), metrics.stat().st_mtime
            self.add("killed", step=step, time=round(max(seen, last.get("time", 0)), 3))

    def warn(self, message: str) -> None:
        self.add("warning", text=redacted(message))
