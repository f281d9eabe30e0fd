"""What a command says of its work. `screens.py` has the places that it goes to."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from rich.console import Console

from etude.observer import Observer
from etude.reporting.findings import sample_lines
from etude.reporting.screens import Status, screen_for
from etude.reporting.text import duration, figure, one_line, printable
from etude.summary import Summary

_STEPS_FOR_SPEED, _STEPS_FOR_LOSS = 50, 10
_BRIEF_SECONDS = 3  # a shorter task between two steps does not take their line
_HELD_OUT = {"initial": "before training", "valid": "validation"}


class _Step(NamedTuple):
    number: int
    ended: float
    tokens: int  # since the first one's end


class Terminal(Observer):
    def __init__(self, console: Console | None = None) -> None:
        self._screen = screen_for(console)
        self._steps = 0
        self._training: Status | None = None  # which comes back when another task is done
        self._advanced = -math.inf  # when it last changed
        self._first: _Step | None = None  # the clock starts at its end, since it may have had to compile
        self._recent: deque[_Step] = deque(maxlen=_STEPS_FOR_SPEED)
        self._losses: deque[float] = deque(maxlen=_STEPS_FOR_LOSS)

    def note(self, message: str) -> None:
        self._screen.say(printable(message))

    def warn(self, message: str) -> None:
        self._screen.say(printable(f"Warning: {message}"), is_warning=True)

    def working(self, task: str, done: int, total: int) -> None:
        is_brief = time.monotonic() - self._advanced < _BRIEF_SECONDS
        if self._training and (is_brief or 0 < total <= done):
            self._screen.show(self._training._replace(is_milestone=False))
        else:
            share = f"{done / total:.0%}" if total else f"{done:,}"
            self._screen.show(Status(one_line(task), done, total, [share]))

    def started(self, step: int, steps: int) -> None:
        self._steps, self._first = steps, None
        self._recent.clear()
        self._losses.clear()
        self._show_step(step, [], is_milestone=True)

    def stepped(self, step: int, loss: float, tokens: int) -> None:
        now = _Step(step, time.monotonic(), self._recent[-1].tokens + tokens if self._recent else 0)
        self._recent.append(now)
        self._losses.append(loss)
        self._first = first = self._first or now
        losses = list(filter(math.isfinite, self._losses)) or [loss]
        figures = [f"loss {sum(losses) / len(losses):.3f}"]
        if seconds := now.ended - self._recent[0].ended:
            speed = (now.tokens - self._recent[0].tokens) / seconds
            # Over all the steps so far, so that it allows for validations and checkpoints.
            left = (self._steps - step) * (now.ended - first.ended) / (step - first.number)
            figures += [f"{speed:,.0f} tokens/s", f"{duration(left)} left"]
        self._show_step(step, figures, is_milestone=step == self._steps)

    def recorded(self, step: int, metrics: Mapping[str, float]) -> None:
        if not math.isfinite(metrics.get("train/loss", 0) + metrics.get("train/grad_norm", 0)):
            self.warn(f"step {step:,} was not finite, and was skipped")
        for prefix, label in _HELD_OUT.items():
            names = [key.removeprefix(f"{prefix}/") for key in metrics if key.startswith(f"{prefix}/")]
            if figures := [figure(name, metrics[f"{prefix}/{name}"]) for name in names if "/" not in name]:
                when = f" at step {step:,}" if prefix == "valid" else ""
                self.note(f"{label}{when}: {', '.join(figures)}")

    def described(self, step: int, details: Mapping[str, Any]) -> None:
        for line in sample_lines(details.get("valid/samples", ())):
            self.note(line)

    def ended(self, summary: Summary) -> None:
        """A Python program prints no ending of its own, and must still be seen to have gone wrong."""
        findings = summary.verdict.findings if summary.verdict else []
        if titles := [finding.title for finding in findings if finding.level != "note"]:
            self.note(one_line(f"Verdict: {'. '.join(titles)}."))

    def close(self) -> None:
        self._screen.close()

    def _show_step(self, step: int, figures: list[str], is_milestone: bool) -> None:
        self._training = Status(f"step {step:,}/{self._steps:,}", step, self._steps, figures, is_milestone)
        self._advanced = time.monotonic()
        self._screen.show(self._training)
