"""A sweep's page: its verdict, the score against each swept key, and the comparison of its runs."""

from collections.abc import Sequence
from typing import Any

from etude.config.search_space import Choices, Range
from etude.reporting.html.comparison import comparison_values
from etude.reporting.html.plots import Axis, Chart, Line, Mark, plot
from etude.reporting.html.run_page import PagePaths, render
from etude.reporting.sweep_results import SweepResults, format_value
from etude.reporting.wording import format_score
from etude.runs.sweep_folder import DEFAULTS, Trial

_MARGIN = 0.06  # of an axis of numbers, at each end
_LONGEST_LABEL = 24
_STYLES = {"stopped early": "grey", "finished": "c0", "defaults": "c2 big", "best": "c1 big"}


def sweep_page(results: SweepResults) -> str:
    """Return the page's HTML."""
    runs = [results.runs[trial.name] for trial in results.ranked if trial.name in results.runs]
    paths = PagePaths(runs)
    charts = [_chart(results, key, values, paths) for key, values in results.record.space.items()]
    tested = {key: value for key, value in results.best_metrics.items() if key.startswith("test/")}
    return render(
        "sweep.html",
        **comparison_values(runs),
        name=results.folder.path.name,
        conclusion=paths.shorten(results.conclusion()),
        is_doubtful=bool(results.is_within_noise),
        tested={key.removeprefix("test/"): value for key, value in tested.items()},
        table=[list(map(paths.shorten, row)) for row in results.table()],
        by_key=[chart for chart in charts if chart],
    )


class _Categories(Axis):
    """An axis with a place for each of a key's values, at 0, 1 and so on."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(-0.5, len(labels) - 0.5)
        self._labels = [
            text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}" for text in labels
        ]

    def ticks(self) -> list[tuple[float, str]]:
        return [(round(self.place(index) / 10, 2), label) for index, label in enumerate(self._labels)]


def _chart(results: SweepResults, key: str, values: Choices | Range, paths: PagePaths) -> Chart | None:
    """Return a dot for each trial that has a score, at its value of the key."""
    scored = [(trial, results.value(trial, key)) for trial in results.ranked if trial.score is not None]
    axis: Axis
    if isinstance(values, Range):
        # The defaults may have no number for the key, or one that a logarithmic axis has no place for.
        points = [
            (trial, x) for trial, x in scored if isinstance(x, int | float) and (x > 0 or not values.log)
        ]
        ends = [values.low, values.high, *(x for _, x in points)]
        axis = Axis(min(ends), max(ends), _MARGIN, values.log, whole=isinstance(values.low, int))
    else:
        categories = _order(values.values + [value for _, value in scored if value not in values.values])
        points = [(trial, categories.index(value)) for trial, value in scored]
        axis = _Categories([paths.shorten(format_value(key, value)) for value in categories])

    lines = []
    for kind, style in _STYLES.items():
        own = [(trial, x) for trial, x in points if _kind(results, trial) == kind]
        notes = [
            f"{trial.name}: {format_score(trial.score)}, {results.describe_status(trial)}" for trial, _ in own
        ]
        lines.append(Line(kind, [(x, trial.score or 0.0) for trial, x in own], f"{style} dots loose", notes))
    defaults = results.record.find(DEFAULTS)
    marks = (
        [Mark("the defaults' score", defaults.score, "limit", level=True)]
        if defaults and defaults.score
        else []
    )
    drawn = plot(lines, marks, key, x_axis=axis)
    return Chart(f"{results.metric_title} against {key}", {"": drawn}) if drawn else None


def _order(values: list[Any]) -> list[Any]:
    return sorted(values) if all(isinstance(value, int | float) for value in values) else values


def _kind(results: SweepResults, trial: Trial) -> str:
    if trial is results.best:
        return "best"
    if trial.name == DEFAULTS:
        return "defaults"
    return "finished" if trial.status == "finished" else "stopped early"
