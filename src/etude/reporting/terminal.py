"""Progress on standard error: a live line on a terminal, and a line now and then in a log file."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from etude.observer import Observer
from etude.reporting.findings import detail_lines
from etude.reporting.text import duration, figure, one_line, printable

_SECONDS_BETWEEN_LINES = 10
_STEPS_AVERAGED = 50
_HELD_OUT = {"initial": "before training", "valid": "validation"}


class _LastingConsole(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `tee` after us. Exiting, as rich would, would skip the save."""
        self.quiet = True


class Terminal(Observer):
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or _LastingConsole(
            stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._live: tuple[Progress, TaskID] | None = None
        self._last_line = time.monotonic()
        self._steps = 0
        self._recent: deque[tuple[float, float, int]] = deque(maxlen=_STEPS_AVERAGED)  # time, loss, tokens

    def note(self, message: str) -> None:
        self._console.print(printable(message))

    def warn(self, message: str) -> None:
        self._console.print(printable(f"Warning: {message}"), style="yellow")

    def working(self, task: str, done: int, total: int) -> None:
        self._show(task, done, total, f"{done / total:.0%}" if total else f"{done:,}")

    def started(self, step: int, steps: int) -> None:
        self._steps = steps
        self._recent.clear()
        self._show(f"step {step:,}/{steps:,}", step, steps, "")

    def stepped(self, step: int, loss: float, tokens: int) -> None:
        now, recent = time.monotonic(), self._recent
        recent.append((now, loss, tokens))
        losses = [value for _, value, _ in list(recent)[-10:] if math.isfinite(value)] or [loss]
        details = f"loss {sum(losses) / len(losses):.3f}"
        if seconds := now - recent[0][0]:
            speed = sum(count for _, _, count in list(recent)[1:]) / seconds
            left = (self._steps - step) * seconds / (len(recent) - 1)
            details += f"  {speed:,.0f} tokens/s  {duration(left)} left"
        self._show(f"step {step:,}/{self._steps:,}", step, self._steps, details)

    def recorded(self, step: int, metrics: Mapping[str, float]) -> None:
        if not math.isfinite(metrics.get("train/loss", 0) + metrics.get("train/grad_norm", 0)):
            self.warn(f"step {step:,} was not finite, and was skipped")
        for prefix, label in _HELD_OUT.items():
            names = [key.removeprefix(f"{prefix}/") for key in metrics if key.startswith(f"{prefix}/")]
            if figures := [figure(name, metrics[f"{prefix}/{name}"]) for name in names if "/" not in name]:
                when = f" at step {step:,}" if prefix == "valid" else ""
                self.note(f"{label}{when}: {', '.join(figures)}")

    def described(self, step: int, details: Mapping[str, Any]) -> None:
        for line in detail_lines({"samples": details.get("valid/samples", ())}):
            self.note(line)

    def close(self) -> None:
        if self._live:
            self._live[0].stop()
            self._live = None

    def _show(self, task: str, done: int, total: int, details: str) -> None:
        if not self._console.is_interactive:
            if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self.note(f"{one_line(task)}  {details}")
            return
        if self._live is None:
            texts = [
                TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[details]}")
            ]
            progress = Progress(
                texts[0],
                BarColumn(20),
                texts[1],
                console=self._console,
                transient=True,
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._live = progress, progress.add_task(one_line(task), total=None, details=details)
            progress.start()
        progress, bar = self._live
        progress.update(bar, description=one_line(task), completed=done, total=total or None, details=details)
