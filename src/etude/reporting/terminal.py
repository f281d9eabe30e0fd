"""Showing a command's messages and progress: on a terminal, in a log file or in a notebook's cell."""

import html
import io
import locale
import logging
import math
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple, cast

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.live import Live
from rich.text import Text

from etude.reporting.wording import group_task_scores, sample_lines, to_title
from etude.utils.formatting import escape_controls, format_duration, format_metric, to_one_line
from etude.utils.metrics import TASKS, MetricLogger
from etude.utils.summary import Summary

_NARROWEST_BAR, _WIDEST_BAR = 6, 30
_LEAST_LOG_SECONDS, _MOST_LOG_SECONDS = 10, 60  # between lines of progress
_CELL_SECONDS = 0.5  # between updates
_CELL_LINES, _OPENING_LINES = 30, 10
_STEPS_FOR_SPEED, _STEPS_FOR_LOSS = 50, 10
_BRIEF_SECONDS = 3  # a shorter task between two steps does not take their line
_EVALUATION_LABELS = {"initial": "before training", "valid": "validation"}


class Terminal(MetricLogger):
    """Decides what to show of messages, progress and a run's metrics. `handler` feeds it log records."""

    def __init__(self, console: Console | None = None) -> None:
        self._screen = choose_screen(console)
        self.handler = _TerminalHandler(self)
        self._steps = 0
        self._training: Status | None = None  # which comes back when another task is done
        self._advanced = -math.inf  # when it last changed
        self._first: _Step | None = None  # the clock starts at its end, since it may have had to compile
        self._recent: deque[_Step] = deque(maxlen=_STEPS_FOR_SPEED)
        self._shown: deque[Mapping[str, float]] = deque(maxlen=_STEPS_FOR_LOSS)

    def note(self, message: str) -> None:
        """Show a message, with its control characters spelled out."""
        self._screen.write_line(escape_controls(message))

    def warn(self, message: str) -> None:
        """Show a warning, with its control characters spelled out."""
        self._screen.write_line(escape_controls(f"Warning: {message}"), is_warning=True)

    def show_progress(self, task: str, done: int, total: int) -> None:
        """Show how far a task has come. A brief task between two steps leaves the training line in place."""
        is_brief = time.monotonic() - self._advanced < _BRIEF_SECONDS
        if self._training and (is_brief or 0 < total <= done):
            self._screen.show(self._training._replace(is_milestone=False))
        else:
            share = f"{done / total:.0%}" if total else f"{done:,}"
            self._screen.show(Status(to_one_line(task), done, total, [share]))

    def start(self, step: int, steps: int) -> None:
        self._steps, self._first = steps, None
        self._recent.clear()
        self._shown.clear()
        self._show_step(step, [], is_milestone=True)

    def log_step(self, step: int, metrics: Mapping[str, float], tokens: int) -> None:
        now = _Step(step, time.monotonic(), self._recent[-1].tokens + tokens if self._recent else 0)
        self._recent.append(now)
        self._shown.append(metrics)
        self._first = first = self._first or now
        fields = [_format_mean(name, [each[name] for each in self._shown]) for name in metrics]
        if seconds := now.ended - self._recent[0].ended:
            speed = (now.tokens - self._recent[0].tokens) / seconds
            # Over all the steps so far, so that it allows for validations and checkpoints.
            left = (self._steps - step) * (now.ended - first.ended) / (step - first.number)
            fields += [f"{speed:,.0f} tokens/s", f"{format_duration(left)} left"]
        self._show_step(step, fields, is_milestone=step == self._steps)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if not math.isfinite(metrics.get("train/loss", 0) + metrics.get("train/grad_norm", 0)):
            self.warn(f"step {step:,} was not finite, and was skipped")
        for prefix, label in _EVALUATION_LABELS.items():
            names = [key.removeprefix(f"{prefix}/") for key in metrics if key.startswith(f"{prefix}/")]
            fields = [format_metric(name, metrics[f"{prefix}/{name}"]) for name in names if "/" not in name]
            if fields:
                when = f" at step {step:,}" if prefix == "valid" else ""
                self.note(f"{label}{when}: {', '.join(fields)}")
        for prefix, when in ((f"initial/{TASKS}", "before training"), (TASKS, f"at step {step:,}")):
            for task, names in group_task_scores(metrics, prefix).items():
                keys = {name: f"{prefix}/{task}/{name}" for name in names}
                fields = [
                    format_metric(n, metrics[key], metrics.get(f"{key}_stderr")) for n, key in keys.items()
                ]
                self.note(f"{task} {when}: {', '.join(fields)}")

    def log_details(self, step: int, details: Mapping[str, Any]) -> None:
        for line in sample_lines(details.get("valid/samples") or details.get("train/samples", ())):
            self.note(line)

    def finish(self, summary: Summary) -> None:
        """Show the verdict's gist, since a Python program that has gone wrong prints no ending of its own."""
        findings = summary.verdict.findings if summary.verdict else []
        if titles := [finding.title for finding in findings if finding.level != "note"]:
            self.note(to_one_line(f"Verdict: {'. '.join(titles)}."))

    def close(self) -> None:
        self._screen.close()

    def _show_step(self, step: int, fields: list[str], is_milestone: bool) -> None:
        self._training = Status(f"step {step:,}/{self._steps:,}", step, self._steps, fields, is_milestone)
        self._advanced = time.monotonic()
        self._screen.show(self._training)


def _format_mean(name: str, values: Sequence[float]) -> str:
    """Return a metric's field in the line of progress: the mean of its last finite values."""
    mean = fmean(list(filter(math.isfinite, values)) or values[-1:])
    return f"{to_title(name)} {mean:.{0 if name.endswith('tokens') else 3}f}"


class _TerminalHandler(logging.Handler):
    def __init__(self, terminal: "Terminal") -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        show = self._terminal.warn if record.levelno >= logging.WARNING else self._terminal.note
        show(record.getMessage())


class _Step(NamedTuple):
    number: int
    ended: float
    tokens: int  # since the first one's end


class Status(NamedTuple):
    """One line of progress."""

    task: str
    done: int
    total: int  # 0 if it is not known
    fields: Sequence[str]
    is_milestone: bool = False  # the start or the end of training, which no screen passes over

    def __str__(self) -> str:
        return "  ".join([self.task, *self.fields])


class Screen(ABC):
    """A place where messages and progress are drawn. Text comes to it already escaped."""

    @abstractmethod
    def write_line(self, message: str, is_warning: bool = False) -> None:
        """Add a message. Any thread may call this."""

    @abstractmethod
    def show(self, status: Status) -> None:
        """Show a status in place of the last one. This may be called thousands of times a second."""

    def close(self) -> None:  # noqa: B027  a log file has nothing to close
        """Finish drawing, since no more will come."""


def choose_screen(console: Console | None) -> Screen:
    """Return the kind of screen that suits the console, which is by default standard error."""
    if console is None:
        stream = _ForgivingStream(sys.stderr or io.StringIO())
        # Left to itself, rich would take a file for a terminal wherever FORCE_COLOR is set.
        console = Console(file=cast(Any, stream), force_terminal=stream.isatty())
    if console.is_jupyter:
        return NotebookCell()
    return LiveLine(console) if console.is_interactive else LogFile(console.file)


class _ForgivingStream:
    """Ignores failed writes: an ended `tee`, a closed window or an encoding must not cost a run its save."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with suppress(OSError):
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


class LiveLine(Screen):
    """A terminal. Progress is one line under the messages, which never wraps and is gone at the end."""

    def __init__(self, console: Console) -> None:
        self._console, self._status = console, Status("", 0, 0, ())
        self._live = Live(self, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
        # The command always writes UTF-8, so only the locale tells what the terminal reads.
        is_unicode = all(name.lower().startswith("utf") for name in (console.encoding, locale.getencoding()))
        self._filled, self._empty = "━─" if is_unicode else "#-"

    def write_line(self, message: str, is_warning: bool = False) -> None:
        self._console.print(Text(message, "yellow" if is_warning else ""), soft_wrap=True)

    def show(self, status: Status) -> None:
        self._status = status
        self._live.start()

    def close(self) -> None:
        self._live.stop()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        """Draw the line. For want of room the bar goes first, and then the fields, from the second on."""
        status, width = self._status, options.max_width - 1  # some terminals wrap at the last column
        while status.fields and cell_len(str(status)) > width:
            first, *others = status.fields
            status = status._replace(fields=[first, *others[1:]] if others else [])
        line, cells = Text(status.task), min(width - cell_len(str(status)) - 2, _WIDEST_BAR)
        if status.total and cells >= _NARROWEST_BAR:
            filled = cells * min(status.done, status.total) // status.total
            line.append(f"  {self._filled * filled}", "green").append(self._empty * (cells - filled), "dim")
        line.append("".join(f"  {field}" for field in status.fields)).truncate(width, overflow="crop")
        yield line


class LogFile(Screen):
    """A file or pipe. Whole lines are flushed; progress and all that follows it have the time in front."""

    def __init__(self, file: Any) -> None:
        self._file, self._is_timed = file, False
        self._opened = self._last_shown = time.monotonic()

    def write_line(self, message: str, is_warning: bool = False) -> None:
        self._file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S  ') if self._is_timed else ''}{message}\n")
        self._file.flush()

    def show(self, status: Status) -> None:
        now = time.monotonic()
        interval = min(max((now - self._opened) / 10, _LEAST_LOG_SECONDS), _MOST_LOG_SECONDS)
        if status.is_milestone or now - self._last_shown >= interval:
            self._last_shown, self._is_timed = now, True
            self.write_line(str(status))


class _Line(NamedTuple):
    text: str
    is_warning: bool


class NotebookCell(Screen):
    """A notebook. One output of plain HTML is replaced as the work goes on, so it needs no widgets."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._left_out = 0
        self._status: Status | None = None
        self._output: Any = None
        self._last_drawn, self._lock = -math.inf, threading.Lock()

    def write_line(self, message: str, is_warning: bool = False) -> None:
        with self._lock:
            self._lines.append(_Line(message, is_warning))
            if len(self._lines) > _CELL_LINES:  # the oldest goes, but a warning only if all are warnings
                later = range(_OPENING_LINES, len(self._lines) - 1)
                del self._lines[min(later, key=lambda index: self._lines[index].is_warning)]
                self._left_out += 1
            self._draw(at_once=not self._left_out)

    def show(self, status: Status) -> None:
        with self._lock:
            self._status = status
            self._draw(at_once=status.is_milestone)

    def close(self) -> None:
        with self._lock:
            if self._output is not None:
                self._draw(at_once=True)

    def _draw(self, at_once: bool) -> None:
        from IPython.display import display

        if not at_once and time.monotonic() - self._last_drawn < _CELL_SECONDS:
            return
        self._last_drawn = time.monotonic()
        if self._output is None:
            self._output = display(self._contents(), raw=True, display_id=True)
        else:
            self._output.update(self._contents(), raw=True)

    def _contents(self) -> dict[str, str]:
        lines = list(self._lines)
        if self._left_out:
            lines.insert(_OPENING_LINES, _Line(f"({self._left_out:,} earlier lines are left out)", False))
        plain = [line.text for line in lines]
        marked = [f"<b>{html.escape(text)}</b>" if bold else html.escape(text) for text, bold in lines]
        if status := self._status:
            bar = f'<progress value="{status.done}" max="{status.total}"></progress>  '
            plain.append(str(status))
            marked.append((bar if status.total else "") + html.escape(str(status)))
        # The class keeps MathJax from taking a text's dollar signs for formulas.
        opening = '<pre class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap">'
        return {"text/plain": "\n".join(plain), "text/html": opening + "\n".join(marked) + "</pre>"}
