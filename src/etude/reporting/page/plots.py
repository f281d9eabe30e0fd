"""Where lines, ticks and marks go in a plot. Places are shares of its width and height, so that it takes any
size while its text keeps one: hundredths for ticks, and thousandths in paths."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from etude.reporting.page.series import Points
from etude.reporting.page.wording import compact

_MARGIN = 0.05  # of the range, above and below
_WILD = 8  # times the usual value: a linear scale would flatten the rest


class Line(NamedTuple):
    name: str  # one without is left out of the legend
    points: Points  # a y of NaN breaks the line
    style: str  # CSS classes. With `dots` its points show, and with `loose` nothing joins them.
    notes: Sequence[str] = ()  # what the pointer shows at each point, in place of its numbers


class Mark(NamedTuple):
    """A rule across the plot: upright at an x, or `level` at a y."""

    name: str
    at: float
    style: str
    level: bool = False


class Trace(NamedTuple):
    name: str
    style: str
    path: str
    dots: str
    readings: str  # for each point of the path, its x and y, or its note


class Plot(NamedTuple):
    x_title: str
    log: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    traces: list[Trace]
    rules: dict[str, str]  # paths, by style
    legend: dict[str, str]  # styles, by name


class Chart(NamedTuple):
    title: str
    views: dict[str, Plot]  # the first is shown, and the reader may choose another
    caption: str = ""

    @property
    def legend(self) -> dict[str, str]:
        return next(iter(self.views.values())).legend


def plot(
    lines: Sequence[Line],
    marks: Sequence[Mark] = (),
    x_title: str = "step",
    span: Sequence[float] = (),
    log: bool | None = None,
    from_zero: bool = False,
) -> Plot | None:
    """None if there is nothing to draw, or it cannot be on a `log` scale. The x axis covers `span` too."""
    ys = [y for line in lines for _, y in line.points if not math.isnan(y)]
    if not ys or (log and min(ys) <= 0):
        return None
    low, high = min(ys), max(ys)
    if log is None:
        log = not from_zero and low > 0 and high > _WILD * median(ys)
    xs = [*span, *(x for line in lines for x, _ in line.points)]
    across = Axis(min(xs), max(xs), whole=x_title in ("step", "tokens"))
    up = Axis(min(low, 0) if from_zero else low, high, _MARGIN, log)
    lines = [line for line in lines if line.points]
    legend, rules = {line.name: line.style for line in lines if line.name}, dict[str, set[str]]()
    for mark in marks:
        if (up if mark.level else across).holds(mark.at):
            rule = (
                f"M0,{1000 - up.place(mark.at):.0f}h1000"
                if mark.level
                else f"M{across.place(mark.at):.0f},0v1000"
            )
            rules.setdefault(mark.style, set()).add(rule)
            legend[mark.name] = f"rule {mark.style}" + " level" * mark.level
    return Plot(
        x_title,
        log,
        across.ticks(),
        [(round(100 - place, 2), label) for place, label in up.ticks()],
        [_trace(line, across, up) for line in lines],
        {style: "".join(sorted(own)) for style, own in rules.items()},
        legend,
    )


class Axis:
    def __init__(
        self, low: float, high: float, margin: float = 0, log: bool = False, whole: bool = False
    ) -> None:
        self._log, self._whole = log, whole
        start, end = (math.log10(low), math.log10(high)) if log else (low, high)
        if end - start <= max(1e-6 * abs(end), 1e-100):  # one value, but for rounding
            room = 1 if whole or not end else max(0.1 * abs(end), 1e-100)
        else:
            room = margin * (end - start)
        self._start, self._end = start - (0 if low == 0 and not log else room), end + room

    def place(self, value: float) -> float:
        return 1000 * ((math.log10(value) if self._log else value) - self._start) / (self._end - self._start)

    def holds(self, value: float) -> bool:
        return (value > 0 or not self._log) and 0 <= self.place(value) <= 1000

    def ticks(self) -> list[tuple[float, str]]:
        start, end = self._start, self._end
        if not self._log:
            values = _round_numbers(start, end, self._whole)
        elif end - start < 0.9:
            values = _round_numbers(10**start, 10**end, self._whole)
        else:
            powers = range(math.floor(start), math.ceil(end) + 1, math.ceil((end - start) / 6))
            firsts = (1, 2, 5) if end - start < 2 else (1, 3) if end - start < 3 else (1,)
            values = [first * 10.0**power for power in powers for first in firsts]
        return [
            (round(self.place(value) / 10, 2), compact(value, 8)) for value in values if self.holds(value)
        ]


def _round_numbers(low: float, high: float, whole: bool) -> list[float]:
    least = max((high - low) / 5.5, whole)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(first * power for first in (1, 2, 5, 10) if first * power >= least)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _trace(line: Line, across: Axis, up: Axis) -> Trace:
    path, places, readings, broken = [], [], [], True
    for x, y in line.points:
        if math.isnan(y):
            broken = True
            continue
        place = f"{across.place(x):.1f},{1000 - up.place(y):.0f}"
        path.append(f"M{place}h0L{place}" if broken else place)  # so that a point alone shows
        places.append(place)
        readings.append(f"{x:.10g};{y:.5g}")
        broken = False
    dots = "".join(f"M{place}h0" for place in places) if "dots" in line.style or len(places) == 1 else ""
    return Trace(line.name, line.style, " ".join(path), dots, "|".join(line.notes or readings))
