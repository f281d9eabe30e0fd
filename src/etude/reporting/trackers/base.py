"""What is sent to a tracker, and when. A thread sends it, so training never waits for a server."""

import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from queue import SimpleQueue
from typing import Any, NamedTuple

from etude.config.settings import Settings, to_settings
from etude.reporting.redaction import PathShortener, hide_secrets
from etude.runs.logs import History
from etude.runs.run_folder import RunFolder
from etude.utils.files import read_json_lines, value_digest
from etude.utils.logging import logger
from etude.utils.metric_logger import MetricLogger
from etude.utils.rng import preserve_global_random
from etude.utils.summary import Summary
from etude.utils.urls import redact

WAIT_SECONDS = 60.0  # at the end, for what has yet to be sent
DEFAULT_PROJECT = "etude"
_QUOTED_CHARACTERS = 300
_LOCAL_PATH = re.compile(r"(?:^|(?<=[\s=,(\['\"]))(?:file://|~)?/[^\s,)\]}'\"]+")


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
                earlier = list(read_json_lines(self._folder.metrics_file))
                with preserve_global_random():  # it imports the tracker's library, and may log in
                    self._run = self._kind(_describe_run(self._folder))
                rows = _group_by_step(earlier)
                self._unsent = rows.pop() if rows else self._unsent
                self._put(partial(self._open, rows, step))
                self._context = copy_context()  # so that its warnings reach the terminal and the history
                self._thread.start()
        self._step = step

    def log_step(self, step: int, loss: float, tokens: int) -> None:
        self._step = step
        self._queue_up_to(step - 1)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._queue_up_to(step - 1)
        self._unsent = Row(step, self._unsent.metrics | _only_finite(metrics))

    def finish(self, summary: Summary) -> None:
        self._queue_up_to(summary.step)
        metrics = summary.metrics | {f"{key}_stderr": own.stderr for key, own in summary.spreads.items()}
        if summary.status == "finished" and summary.best_step:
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


def shorten_paths(text: str) -> str:
    """Return a message or an argument with each absolute path cut down to its name."""
    return _LOCAL_PATH.sub(lambda path: PathShortener().shorten(path[0]), text)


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


def _group_by_step(lines: Sequence[Mapping[str, Any]]) -> list[Row]:
    return [
        Row(step, _only_finite({key: value for line in own for key, value in line.items() if key != "step"}))
        for step, own in groupby(lines, lambda line: line["step"])
    ]


def _only_finite(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}
