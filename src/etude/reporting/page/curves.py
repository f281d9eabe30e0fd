"""Which curves a run has, and how each is drawn."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from etude.reporting.page.plots import Chart, Line, Mark, Plot, plot
from etude.reporting.page.scores import is_score
from etude.reporting.page.series import Series
from etude.reporting.page.stored_run import StoredRun
from etude.reporting.page.wording import title_of

NOISY = 60  # with more values than this, a trend is drawn
COLOURS = 8
_COUNTERS = {
    "lr",
    "grad_norm",
    "loss_scale",
    "tokens",
    "epoch",
    "skipped_steps",
    "skipped_examples",
    "truncated_rows",
}
_LOADS = {"expert_load_max": "busiest", "expert_load_min": "idlest"}
_OF_EXPERTS = (*_LOADS, "expert_dropped")
_PARTS, _WIDE_PARTS, _MOST_DOTS = 120, 360, 40
MOST_CALLBACK_CURVES = 48


def figure_names(run: StoredRun) -> list[str]:
    """All that the objective logs, the losses first. A count that is zero throughout tells nothing."""
    names = [
        name
        for name in run.names("train", "valid")
        if not _is_of_one_source(run, name)
        and name not in _COUNTERS
        and not name.endswith("/epoch")
        and (is_score(run, name) or run[f"train/{name}"].values.any() or run[f"valid/{name}"].values.any())
    ]
    return sorted(names, key=lambda name: (name != "loss", "loss" not in name))


def _is_of_one_source(run: StoredRun, name: str) -> bool:
    """Only validation has those, and an objective's own names may have a slash too."""
    return "/" in name and not run[f"train/{name}"]


def views_of(draw: Callable[[float, bool | None], Plot | None], middle: float) -> dict[str, Plot]:
    """`draw` takes the step to start after, and whether the scale is logarithmic."""
    if (whole := draw(-1, None)) is None:
        return {}
    other = "linear scale" if whole.log else "log scale"
    views = {"whole": whole, other: draw(-1, not whole.log), "second half": draw(middle, None)}
    return {name: view for name, view in views.items() if view}


def dotted(series: Series) -> str:
    return " dots" * (len(series) <= _MOST_DOTS)


class Curves:
    def __init__(self, run: StoredRun) -> None:
        self._run, self._span = run, (run.origin, run.step)
        self._phases = [Mark("new phase", step, "phase") for step in run.phase_starts]

    def loss(self) -> Chart | None:
        run, marks = self._run, self._events()

        def draw(after: float, log: bool | None) -> Plot | None:
            lines = self._both("loss", _WIDE_PARTS, after)
            return plot(lines, marks, span=(max(after, run.origin), run.step), log=log)

        if len(run["train/loss"]) > NOISY // 3:
            return _chart("loss", views_of(draw, sum(self._span) / 2))
        return _chart("loss", {"": draw(-1, None)})

    def objective(self) -> list[Chart]:
        run = self._run
        names = [name for name in figure_names(run) if name not in ("loss", *_OF_EXPERTS)]
        by_source = [
            self._validated(f"{source}/loss", source, f"c{index % COLOURS}")
            for index, source in enumerate(run.validated_sources)
        ]
        return _present(
            self._of("validation loss by source", by_source),
            *(self._of(title_of(name), self._both(name)) for name in names),
        )

    def experts(self) -> list[Chart]:
        run = self._run
        if not run["train/expert_load_max"]:
            return []
        loads = [
            line
            for index, (name, title) in enumerate(_LOADS.items())
            for line in self._logged(run[f"train/{name}"], title, f"c{2 + index}")
        ]
        even, dropped = Mark("even share", 1, "limit", level=True), run["train/expert_dropped"]
        return _present(
            self._of("expert load in training", loads, even, from_zero=True),
            self._one("share of choices dropped", dropped, from_zero=True) if dropped.values.any() else None,
        )

    def optimizer(self) -> list[Chart]:
        run, clip = self._run, self._run.settings["optim.clip"]
        rate, scale = run["train/lr"], run["train/loss_scale"]
        clipping = [Mark("clipped above", clip, "limit", level=True)] if clip else []
        return _present(
            self._of("learning rate", [Line("", rate.outline(_PARTS), "c0")], from_zero=True),
            self._of("gradient norm", self._logged(run["train/grad_norm"]), *clipping),
            self._of("loss scale", [Line("", scale.outline(_PARTS), "c0")] * bool((scale.values != 1).any())),
        )

    def callbacks(self) -> list[Chart]:
        names = self._run.names("callbacks")[:MOST_CALLBACK_CURVES]
        return _present(*(self._one(title_of(name), self._run[f"callbacks/{name}"]) for name in names))

    def costs(self) -> list[Chart]:
        run, memory = self._run, self._run["memory/peak_bytes"]
        gigabytes = Series(memory.steps, memory.values / 1e9).outline(_PARTS)
        return _present(
            self._one("tokens a second", run["speed/tokens_per_second"], from_zero=True),
            self._of("peak memory of a process, GB", [Line("", gigabytes, "c0")], from_zero=True),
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

    def _both(self, name: str, parts: int = _PARTS, after: float = -1) -> list[Line]:
        trained = self._run[f"train/{name}"].between(after)
        return [*self._logged(trained, "training", "c0", parts), self._validated(name, after=after)]

    def _validated(self, name: str, title: str = "validation", style: str = "c1", after: float = -1) -> Line:
        series = self._run.validated(name).between(after)
        return Line(title, series.outline(_PARTS), style + dotted(series))

    def _logged(self, series: Series, title: str = "", style: str = "c0", parts: int = _PARTS) -> list[Line]:
        if len(series) <= NOISY:
            return [Line(title, series.outline(parts), style)]
        ends, each = pairwise([-1, *self._run.phase_starts, math.inf]), min(parts / 2 / len(series), 0.5)
        phases = (series.between(after, last) for after, last in ends)
        trend = [point for own in phases for point in own.trend(math.ceil(each * len(own)))]
        return [Line(title, series.outline(parts), f"{style} raw"), Line(title, trend, f"{style} trend")]

    def _one(self, title: str, series: Series, from_zero: bool = False) -> Chart | None:
        return self._of(title, self._logged(series), from_zero=from_zero)

    def _of(self, title: str, lines: Sequence[Line], *marks: Mark, from_zero: bool = False) -> Chart | None:
        return _chart(title, {"": plot(lines, [*self._phases, *marks], span=self._span, from_zero=from_zero)})


def _chart(title: str, views: Mapping[str, Plot | None]) -> Chart | None:
    drawn = {name: view for name, view in views.items() if view}
    return Chart(title, drawn) if drawn else None


def _present(*charts: Chart | None) -> list[Chart]:
    return [chart for chart in charts if chart]
