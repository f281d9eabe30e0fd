"""The report's charts: `plot` lays out lines, ticks and marks, and `Curves` chooses a run's charts.

Places are shares of a plot's width and height, so that it takes any size while its text keeps one: hundredths
for ticks, and thousandths in paths.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from etude.reporting.html.results import is_score
from etude.reporting.stored_run import Points, Series, StoredRun
from etude.reporting.wording import format_compact, task_title, to_title

_MARGIN = 0.05  # of the range, above and below
_WILD = 8  # times the usual value: a linear scale would flatten the rest
NOISY = 60  # with more values than this, a trend is drawn
COLOURS = 8
_COUNTERS = {"tokens", "epoch", "skipped_steps", "skipped_examples", "truncated_rows"}
_OPTIMIZER_METRICS = {"lr", "grad_norm", "loss_scale"}
_LOADS = {"expert_load_max": "busiest", "expert_load_min": "idlest"}
_EXPERT_METRICS = (*_LOADS, "expert_dropped")
_PARTS, _WIDE_PARTS, _MOST_DOTS = 120, 360, 40
MOST_CALLBACK_CURVES = 48


class Line(NamedTuple):
    """A series of points to draw, in the data's own units."""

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
    """A line after layout, as SVG paths."""

    name: str
    style: str
    path: str
    dots: str
    readings: str  # for each point of the path, its x and y, or its note


class Plot(NamedTuple):
    """One drawing after layout, ready for the template."""

    x_title: str
    log: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    traces: list[Trace]
    rules: dict[str, str]  # paths, by style
    legend: dict[str, str]  # styles, by name


class Chart(NamedTuple):
    """A titled chart with one or more views of the same data."""

    title: str
    views: dict[str, Plot]  # the first is shown, and the reader may choose another
    caption: str = ""

    @property
    def legend(self) -> dict[str, str]:
        """The legend of the first view, which the chart shows for all of them."""
        return next(iter(self.views.values())).legend


def plot(
    lines: Sequence[Line],
    marks: Sequence[Mark] = (),
    x_title: str = "step",
    span: Sequence[float] = (),
    log: bool | None = None,
    from_zero: bool = False,
    x_axis: "Axis | None" = None,
) -> Plot | None:
    """Lay out a plot whose x axis covers `span` too. Return None if it is empty, or cannot be `log`."""
    ys = [y for line in lines for _, y in line.points if not math.isnan(y)]
    if not ys or (log and min(ys) <= 0):
        return None
    low, high = min(ys), max(ys)
    if log is None:
        log = not from_zero and low > 0 and high > _WILD * median(ys)
    xs = [*span, *(x for line in lines for x, _ in line.points)]
    x_axis = x_axis or Axis(min(xs), max(xs), whole=x_title in ("step", "tokens"))
    y_axis = Axis(min(low, 0) if from_zero else low, high, _MARGIN, log)
    lines = [line for line in lines if line.points]
    legend, rules = {line.name: line.style for line in lines if line.name}, dict[str, set[str]]()
    for mark in marks:
        axis = y_axis if mark.level else x_axis
        if axis.holds(mark.at):
            place = axis.place(mark.at)
            rule = f"M0,{1000 - place:.0f}h1000" if mark.level else f"M{place:.0f},0v1000"
            rules.setdefault(mark.style, set()).add(rule)
            legend[mark.name] = f"rule {mark.style} level" if mark.level else f"rule {mark.style}"
    return Plot(
        x_title,
        log,
        x_axis.ticks(),
        [(round(100 - place, 2), label) for place, label in y_axis.ticks()],
        [_trace(line, x_axis, y_axis) for line in lines],
        {style: "".join(sorted(own)) for style, own in rules.items()},
        legend,
    )


class Axis:
    """A linear or logarithmic axis. With `whole`, its ticks are integers."""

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
        """Return where a value lies on the axis, in thousandths."""
        return 1000 * ((math.log10(value) if self._log else value) - self._start) / (self._end - self._start)

    def holds(self, value: float) -> bool:
        """Return whether a value lies within the axis."""
        return (value > 0 or not self._log) and 0 <= self.place(value) <= 1000

    def ticks(self) -> list[tuple[float, str]]:
        """Return the ticks at round numbers, each as its place in hundredths and its label."""
        start, end = self._start, self._end
        if not self._log:
            values = _round_numbers(start, end, self._whole)
        elif end - start < 0.9:
            values = _round_numbers(10**start, 10**end, self._whole)
        else:
            powers = range(math.floor(start), math.ceil(end) + 1, math.ceil((end - start) / 6))
            firsts = (1, 2, 5) if end - start < 2 else (1, 3) if end - start < 3 else (1,)
            values = [first * 10.0**power for power in powers for first in firsts]
        within = filter(self.holds, values)
        return [(round(self.place(value) / 10, 2), format_compact(value, 8)) for value in within]


def _round_numbers(low: float, high: float, whole: bool) -> list[float]:
    least = max((high - low) / 5.5, whole)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(first * power for first in (1, 2, 5, 10) if first * power >= least)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _trace(line: Line, x_axis: Axis, y_axis: Axis) -> Trace:
    path, places, readings, broken = [], [], [], True
    for x, y in line.points:
        if math.isnan(y):
            broken = True
            continue
        place = f"{x_axis.place(x):.1f},{1000 - y_axis.place(y):.0f}"
        path.append(f"M{place}h0L{place}" if broken else place)  # so that a point alone shows
        places.append(place)
        readings.append(f"{x:.10g};{y:.5g}")
        broken = False
    dots = "".join(f"M{place}h0" for place in places) if "dots" in line.style or len(places) == 1 else ""
    return Trace(line.name, line.style, " ".join(path), dots, "|".join(line.notes or readings))


def find_metric_names(run: StoredRun) -> list[str]:
    """Return the metrics that the objective logs, the losses first, but no count that is always zero."""
    names = [
        name
        for name in run.metric_names("train", "valid")
        # Only validation has a single source's metrics, and an objective's own names may have a slash too.
        if ("/" not in name or run[f"train/{name}"])
        and name not in _COUNTERS | _OPTIMIZER_METRICS
        and not name.endswith("/epoch")
        and (is_score(run, name) or run[f"train/{name}"].values.any() or run[f"valid/{name}"].values.any())
    ]
    return sorted(names, key=lambda name: (name != "loss", "loss" not in name))


def draw_views(draw: Callable[[float, bool | None], Plot | None], middle: float) -> dict[str, Plot]:
    """Return a chart's views. `draw` takes the step to start after, and whether the scale is logarithmic."""
    whole = draw(-1, None)
    if whole is None:
        return {}
    other = "linear scale" if whole.log else "log scale"
    views = {"whole": whole, other: draw(-1, not whole.log), "second half": draw(middle, None)}
    return {name: view for name, view in views.items() if view}


def dots_style(series: Series) -> str:
    """Return the CSS class that shows a series' points, if it has few enough."""
    return " dots" if len(series) <= _MOST_DOTS else ""


class Curves:
    """The charts of one run. A chart with nothing to show is left out."""

    def __init__(self, run: StoredRun) -> None:
        self._run, self._span = run, (run.branch_step, run.step)
        self._phases = [Mark("new phase", step, "phase") for step in run.phase_starts]

    def progress(self) -> Chart | None:
        """Return the main chart, of the loss or what stands for it, with the run's events marked."""
        run, marks, name = self._run, self._events(), self._run.progress_metric

        def draw(after: float, log: bool | None) -> Plot | None:
            lines = self._train_and_valid(name, _WIDE_PARTS, after)
            return plot(lines, marks, span=(max(after, run.branch_step), run.step), log=log)

        if len(run["train/loss"]) > NOISY // 3:
            return _chart(to_title(name), draw_views(draw, sum(self._span) / 2))
        return _chart(to_title(name), {"": draw(-1, None)})

    def objective(self) -> list[Chart]:
        """Return the charts of the validation loss by source, and of the objective's other metrics."""
        run = self._run
        drawn_elsewhere = run.progress_metric, *_EXPERT_METRICS
        names = [name for name in find_metric_names(run) if name not in drawn_elsewhere]
        by_source = [
            self._validation_line(f"{source}/loss", source, f"c{index % COLOURS}")
            for index, source in enumerate(run.validated_sources)
        ]
        return _drop_empty(
            self._chart_lines("validation loss by source", by_source),
            *(self._chart_lines(to_title(name), self._train_and_valid(name)) for name in names),
        )

    def tasks(self) -> list[Chart]:
        """Return a chart for each score of `eval.tasks`, between lines one standard error to either side."""
        charts = []
        for name in self._run.task_scores:
            scores, errors = self._run.task_curve(name), self._run.task_curve(f"{name}_stderr")
            steps, own, their = np.intersect1d(scores.steps, errors.steps, return_indices=True)
            bounds = (Series(steps, scores.values[own] + side * errors.values[their]) for side in (-1, 1))
            lines = [Line("", bound.outline(_PARTS), "c1 raw mute") for bound in bounds]
            lines.append(Line("", scores.outline(_PARTS), "c1" + dots_style(scores)))
            charts.append(self._chart_lines(task_title(name), lines))
        return _drop_empty(*charts)

    def experts(self) -> list[Chart]:
        """Return the charts of a mixture of experts' load and dropped tokens."""
        run = self._run
        if not run["train/expert_load_max"]:
            return []
        loads = [
            line
            for index, (name, title) in enumerate(_LOADS.items())
            for line in self._training_lines(run[f"train/{name}"], title, f"c{2 + index}")
        ]
        even, dropped = Mark("even share", 1, "limit", level=True), run["train/expert_dropped"]
        drops = self._training_lines(dropped) if dropped.values.any() else []
        return _drop_empty(
            self._chart_lines("expert load in training", loads, even, from_zero=True),
            self._chart_lines("share of choices dropped", drops, from_zero=True),
        )

    def optimizer(self) -> list[Chart]:
        """Return the charts of the learning rate, the gradient norm and the loss scale."""
        run, clip = self._run, self._run.settings["optim.clip"]
        lr, scale = run["train/lr"], run["train/loss_scale"]
        scaling = [Line("", scale.outline(_PARTS), "c0")] if (scale.values != 1).any() else []
        clipping = [Mark("clipped above", clip, "limit", level=True)] if clip else []
        return _drop_empty(
            self._chart_lines("learning rate", [Line("", lr.outline(_PARTS), "c0")], from_zero=True),
            self._chart_lines("gradient norm", self._training_lines(run["train/grad_norm"]), *clipping),
            self._chart_lines("loss scale", scaling),
        )

    def callbacks(self) -> list[Chart]:
        """Return a chart for each metric that the callbacks logged."""
        names = self._run.metric_names("callbacks")[:MOST_CALLBACK_CURVES]
        lines = {name: self._training_lines(self._run[f"callbacks/{name}"]) for name in names}
        return _drop_empty(*(self._chart_lines(to_title(name), lines[name]) for name in names))

    def costs(self) -> list[Chart]:
        """Return the charts of speed and memory."""
        speed, memory = self._run["speed/tokens_per_second"], self._run["memory/peak_bytes"]
        gigabytes = Series(memory.steps, memory.values / 1e9).outline(_PARTS)
        return _drop_empty(
            self._chart_lines("tokens a second", self._training_lines(speed), from_zero=True),
            self._chart_lines("peak memory of a rank, GB", [Line("", gigabytes, "c0")], from_zero=True),
        )

    def _events(self) -> list[Mark]:
        run = self._run
        resumed = [
            later.step
            for earlier, later in pairwise(run.starts_and_stops)
            if later.event == "started" and earlier.event not in ("phase_ended", "rolled_back")
        ]
        best = run.kept_step
        return [
            *self._phases,
            *(Mark("resumed", step, "resumed") for step in resumed),
            *(Mark("rolled back to", e.to, "rollback") for e in run.events if e.event == "rolled_back"),
            *(Mark("skipped", step, "skipped") for step in run.skipped),
            *([Mark("model kept", best, "best")] if best is not None and best < run.step else []),
        ]

    def _train_and_valid(self, name: str, parts: int = _PARTS, after: float = -1) -> list[Line]:
        training = self._training_lines(self._run[f"train/{name}"].between(after), "training", "c0", parts)
        return [*training, self._validation_line(name, after=after)]

    def _validation_line(
        self, name: str, title: str = "validation", style: str = "c1", after: float = -1
    ) -> Line:
        series = self._run.validation_curve(name).between(after)
        return Line(title, series.outline(_PARTS), style + dots_style(series))

    def _training_lines(
        self, series: Series, title: str = "", style: str = "c0", parts: int = _PARTS
    ) -> list[Line]:
        if len(series) <= NOISY:
            return [Line(title, series.outline(parts), style)]
        ends, each = pairwise([-1, *self._run.phase_starts, math.inf]), min(parts / 2 / len(series), 0.5)
        phases = (series.between(after, last) for after, last in ends)
        trend = [point for own in phases for point in own.trend(math.ceil(each * len(own)))]
        return [Line(title, series.outline(parts), f"{style} raw"), Line(title, trend, f"{style} trend")]

    def _chart_lines(
        self, title: str, lines: Sequence[Line], *marks: Mark, from_zero: bool = False
    ) -> Chart | None:
        return _chart(title, {"": plot(lines, [*self._phases, *marks], span=self._span, from_zero=from_zero)})


def _chart(title: str, views: Mapping[str, Plot | None]) -> Chart | None:
    drawn = {name: view for name, view in views.items() if view}
    return Chart(title, drawn) if drawn else None


def _drop_empty(*charts: Chart | None) -> list[Chart]:
    return [chart for chart in charts if chart]
