"""Where a run's time went, and when it stopped and started."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from etude.reporting.findings import EARLY_ENDS
from etude.reporting.page.series import Series
from etude.reporting.page.stored_run import Event, StoredRun
from etude.reporting.text import counted

_IN_A_STEP = {
    "data": "reading data",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
}
_BETWEEN_STEPS = {"validation": "validation", "checkpoint": "checkpoints"}
REASONS = {
    "stop_at": "at train.stop_at",
    "max_minutes": "at train.max_minutes",
    "signal": "by a signal",
    "interrupt": "by Ctrl-C",
    **{reason: f"early, {why}" for reason, why in EARLY_ENDS.items()},
}


class Entry(NamedTuple):
    time: float
    kind: str
    text: str


def spent(run: StoredRun, phase: str) -> Series:
    """Seconds in the steps that each line of the metrics stands for."""
    each, lines = run[f"time/{phase}"].finite(), np.append(run.origin, run["time/step"].steps)
    before = lines[np.maximum(lines.searchsorted(each.steps) - 1, 0)]
    return Series(each.steps, each.values * (each.steps - before))


def time_shares(run: StoredRun) -> dict[str, float]:
    """Seconds by what they went to."""
    seconds = {
        phase: float(spent(run, phase).values.sum()) for phase in ("step", *_IN_A_STEP, *_BETWEEN_STEPS)
    }
    shares = {title: seconds[phase] for phase, title in _IN_A_STEP.items()}
    shares["rest of the step"] = max(0, seconds["step"] - sum(shares.values()))
    shares |= {title: seconds[phase] for phase, title in _BETWEEN_STEPS.items()}
    shares["other"] = max(0, _seconds_by_the_clock(run) - sum(shares.values()))
    return shares


def entries(run: StoredRun) -> list[Entry]:
    found, previous = [], None
    for event in run.events:
        if text := _told(event, previous):
            found.append(Entry(event.time, event.event, text))
        previous = previous if event.event == "warning" else event
    return found


def _seconds_by_the_clock(run: StoredRun) -> float:
    """A start that has no end yet counts for what has been logged since."""
    events = run.starts_and_stops
    ended = [(start, end) for start, end in pairwise(events) if start.event == "started" != end.event]
    seconds = sum(max(0, end.time - start.time) for start, end in ended)
    if events and events[-1].event == "started":
        seconds += sum(
            spent(run, phase).between(events[-1].step).values.sum() for phase in ("step", *_BETWEEN_STEPS)
        )
    return seconds


def _told(event: Event, previous: Event | None) -> str | None:
    at, reason = f"step {event.step:,}", event.reason or ""
    match event.event:
        case "warning":
            return f"Warning: {event.text}"
        case "started" if previous is None:
            return f"Started from {at}" if event.step else "Started"
        case "started" if previous and previous.event == "phase_ended":
            return f"Began phase {event.phase + 1} after {at}"
        case "started" if previous and previous.event != "rolled_back":
            lost = previous.step - event.step
            return f"Resumed from {at}" + f", taking {counted(lost, 'step')} again" * (lost > 0)
        case "finished" | "paused":
            return f"{event.event.capitalize()} after {at}" + f", {REASONS.get(reason, reason)}" * bool(
                reason
            )
        case "failed" | "crashed":
            return f"{event.event.capitalize()} at {at}: {reason}"
        case "killed":
            return f"Killed; the last that it logged was {at}"
        case "rolled_back":
            return f"Rolled back from {at} to step {event.to:,}"
    return None
