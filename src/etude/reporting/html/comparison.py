"""The page that compares several runs. It ranks together only the scores that measure the same thing."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from etude.config.settings import FREE_KEYS
from etude.reporting.html import plots
from etude.reporting.html.results import Score, is_leading, is_score, read_scores, score_order
from etude.reporting.html.run_page import PagePaths, render
from etude.reporting.redaction import hide_home
from etude.reporting.stored_run import Series, StoredRun, seconds_spent, time_shares
from etude.reporting.verdict import diagnose
from etude.reporting.wording import MISSING, SPLIT_TITLES, format_setting, task_title, to_title
from etude.utils.files import file_digest, value_digest
from etude.utils.metrics import TASKS, Direction, to_cost
from etude.utils.summary import Finding

# Their metrics are of rows or words, whatever the tokens are.
_TASKS = (
    "classify",
    "classify_audio",
    "distill_classify",
    "choice",
    "tag",
    "cloze",
    "reward",
    "qa",
    "embedder",
)
_READING_KEYS = (
    "data.text_column",
    "data.label_column",
    "data.audio_column",
    "data.documents",
    "data.encoding",
    "data.limit",
)
_SPLITTING_KEYS = ("data.split_seed", "data.group_column")
_TOKENIZER_FREE = ("bits_per_byte", "wer", "cer", "exact_match", "rouge_l", "bleu", "chrf", "reward")
_PROMPT_KEYS = ("objective.pattern", "objective.system")  # which change no token that is scored
_CAVEATS = {
    "valid": "Their validation data, or its split, differs.",
    "test": "Their test data, or its split, differs.",
    "tokenizer": "Their tokenizers differ, so metrics for each token, such as loss and perplexity, "
    "do not compare. Bits per byte does.",
    "masking": "They mask different shares or units of the held-out text, so one task is the harder.",
    "objective": "Their objective or its options differ, so their losses may measure different things.",
}
_SPEED = "speed/tokens_per_second"
_COMMON_CURVES = {"learning rate": "train/lr", "gradient norm": "train/grad_norm", "tokens a second": _SPEED}
_POINTS = 3000  # in a plot, shared between the runs
_REACH = 4  # times the highest value of the runs that did not diverge
_MOST_HINTS, _LONGEST_HINT = 3, 32


class ScoreBasis(NamedTuple):
    """What a run's scores rest on. None stands for something that has no bearing on them."""

    valid: str | None
    test: str | None
    tokenizer: str | None
    masking: str | None
    objective: str | None

    @classmethod
    def from_run(cls, run: StoredRun) -> "ScoreBasis":
        """Read the basis from a run's settings and files."""
        settings, tokenizer = run.settings, run.path / "tokenizer" / "tokenizer.json"
        by_token = settings["objective.name"] not in _TASKS and tokenizer.is_file()
        options = {key: value for key, value in settings.items() if key.startswith("objective.")}
        options = {key: value for key, value in options.items() if key not in _PROMPT_KEYS}
        share, unit = options.get("objective.mask_probability"), options.get("objective.mask_unit", "token")
        return cls(
            _held_out_digest(run, "data.valid"),
            _held_out_digest(run, "data.test") if settings["data.test"] else None,
            file_digest(tokenizer) if by_token else None,
            f"{share} by {unit}" if share else None,
            value_digest(options),
        )

    def for_metric(self, key: str) -> "ScoreBasis":
        """Return only the parts that bear on a metric. Runs that agree in them can be ranked by it."""
        split, name = key.partition("/")[0], key.rpartition("/")[2]
        return ScoreBasis(
            None if split == "test" else self.valid,
            self.test if split == "test" else None,
            None if name in _TOKENIZER_FREE else self.tokenizer,
            self.masking,
            self.objective if name == "loss" else None,
        )

    def explain_difference(self, other: "ScoreBasis", key: str) -> str | None:
        """Return why two runs cannot be ranked by a metric, or None if they can."""
        parts = zip(self._fields, self.for_metric(key), other.for_metric(key), strict=True)
        return next((_CAVEATS[field] for field, ours, theirs in parts if ours != theirs), None)


@dataclass(eq=False)
class ComparedRun:
    """A run, with all that the comparison shows of it."""

    name: str
    run: StoredRun
    scores: dict[str, Score]
    basis: ScoreBasis
    findings: list[Finding]
    seconds: float
    number: int = 0
    hint: str = ""  # the keys that were typed otherwise for it

    @property
    def diverged(self) -> bool:
        """Whether the run has a problem, so that its metrics may be of any size and flatten the others'."""
        return any(finding.level == "problem" for finding in self.findings)

    @property
    def style(self) -> str:
        """The CSS class of its colour. Beyond the colours that can be told apart, it is grey."""
        return f"c{self.number - 1}" if self.number <= plots.COLOURS else "grey"


class Bar(NamedTuple):
    """One run's row in a ranking."""

    entry: ComparedRun
    score: Score
    # Of the value, then of the interval's ends, in hundredths. There are none if it is off the axis.
    places: tuple[float, ...]


class Ranking(NamedTuple):
    """The runs whose scores on one metric can be compared, the best first."""

    ticks: list[tuple[float, str]]
    bars: list[Bar]
    verdict: str


class Difference(NamedTuple):
    """A setting in which the runs differ: each run's value, and the runs that have each value."""

    key: str
    by_run: dict[ComparedRun, str]
    groups: dict[str, list[ComparedRun]]


def comparison_page(runs: Sequence[StoredRun], left_out: Sequence[str] = ()) -> str:
    """Return the page's HTML. `left_out` has the reasons why other runs could not be read."""
    return render("comparison.html", **comparison_values(runs, left_out))


def comparison_values(runs: Sequence[StoredRun], left_out: Sequence[str] = ()) -> dict[str, Any]:
    """Return all that the template of a comparison shows."""
    names = PagePaths(runs)
    compared = [
        ComparedRun(
            name,
            run,
            read_scores(run),
            ScoreBasis.from_run(run),
            names.findings(diagnose(run)),
            sum(time_shares(run).values()),
        )
        for name, run in zip(_distinct_names([run.path for run in runs]), runs, strict=True)
    ]
    shown = [key for own in compared for key in own.scores if own.scores[key].value or is_score(own.run, key)]
    rankings = {key: _rankings(compared, key) for key in sorted(dict.fromkeys(shown), key=score_order)}
    leading = _leading(rankings)
    lead = max(leading, key=lambda key: len(rankings[key][0].bars), default=None)
    if lead and len(compared) > plots.COLOURS:  # the best come first, and so get the colours
        ranked = (bar.entry for ranking in rankings[lead] for bar in ranking.bars)
        compared = list(dict.fromkeys([*ranked, *compared]))
    settings = _differences({own: _settings(own.run, names) for own in compared})
    for number, entry in enumerate(compared, 1):
        entry.number, entry.hint = number, _hint(entry, settings)
    scores = {key: (_title(key), _better(_direction(compared, key)), own) for key, own in rankings.items()}
    main, others = _curves(compared)
    return {
        "compared": compared,
        "left_out": list(map(names.shorten, left_out)),
        "caveats": _caveats(compared),
        "lead": lead and (_title(lead), lead),
        "scores": [scores[key] for key in leading],
        "more_scores": [scores[key] for key in scores if key not in leading],
        "main": main,
        "curves": others,
        "differences": [each for each in settings if each.key not in FREE_KEYS],
        "free": [each for each in settings if each.key in FREE_KEYS],
        "versions": _differences({own: own.run.versions for own in compared}),
    }


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """Return as much of the end of each path as tells them apart."""
    folders = [list(map(hide_home, path.parts[1:])) for path in paths]  # without the root
    for count in range(1, max(map(len, folders)) + 1):
        names = ["/".join(parts[-count:]) for parts in folders]
        if len(set(names)) == len(paths):
            break
    return names


def _direction(compared: Sequence[ComparedRun], key: str) -> Direction | None:
    """Return which way a metric gets better, or None unless the runs that know agree."""
    known = {own.run.direction(key) for own in compared if key in own.scores} - {None, "neither"}
    return known.pop() if len(known) == 1 else None


def _better(direction: Direction | None) -> str | None:
    """Return the words that go before "is better", such as `lower`."""
    return direction if direction is None or isinstance(direction, str) else f"nearer to {direction:g}"


def _title(key: str) -> str:
    split, _, name = key.partition("/")
    return f"{SPLIT_TITLES.get(split, split)} {to_title(name)}"


def _group(compared: Iterable[ComparedRun], by: Callable[[ComparedRun], Hashable]) -> list[list[ComparedRun]]:
    """Return the runs in groups of equal key, the largest group first."""
    groups: dict[Hashable, list[ComparedRun]] = {}
    for entry in compared:
        groups.setdefault(by(entry), []).append(entry)
    return sorted(groups.values(), key=lambda group: -len(group))


def _caveats(compared: Sequence[ComparedRun]) -> list[tuple[str, list[list[ComparedRun]]]]:
    found = []
    for field, caveat in _CAVEATS.items():
        parts = {own: getattr(own.basis, field) for own in compared if own.scores}
        groups = _group(filter(parts.get, parts), parts.get)
        if len(groups) > 1:
            found.append((caveat, groups))
    return found


def _leading(rankings: Mapping[str, list[Ranking]]) -> list[str]:
    """Return the metrics to show first. Perplexity is not one, since it only repeats the loss."""
    keys = [key for key in rankings if is_leading(key) and "perplexity" not in key] or list(rankings)
    return [key for key in keys if len(rankings[key][0].bars) > 1] or keys


def _rankings(compared: Sequence[ComparedRun], key: str) -> list[Ranking]:
    rankings, direction = [], _direction(compared, key)
    scored = (own for own in compared if key in own.scores)
    for group in _group(scored, lambda own: own.basis.for_metric(key)):
        if direction is not None:
            group.sort(key=lambda own: to_cost(own.scores[key].value, direction))
        scores = [own.scores[key] for own in group]
        ends = [(score.value, *(score.interval or ())) for score in scores]
        sound = [own for own, entry in zip(ends, group, strict=True) if not entry.diverged] or ends
        axis = plots.Axis(min(map(min, sound)), max(map(max, sound)), margin=0.06)
        places = [
            tuple(round(axis.place(end) / 10, 2) for end in own) if all(map(axis.holds, own)) else ()
            for own in ends
        ]
        bars = list(map(Bar, group, scores, places))
        rankings.append(Ranking(axis.ticks(), bars, "" if direction is None else _compare_best_two(bars)))
    return rankings


def _compare_best_two(bars: Sequence[Bar]) -> str:
    first, second = (bars[0].score.interval, bars[1].score.interval) if len(bars) > 1 else (None, None)
    if not first or not second:
        return ""
    overlap = first[0] <= second[1] and second[0] <= first[1]
    return f"The intervals of the best two {'overlap' if overlap else 'are apart'}."


def _settings(run: StoredRun, names: PagePaths) -> dict[str, str]:
    return {key: format_setting(key, value) for key, value in names.settings(run).items() if key != "out"}


def _differences(values: Mapping[ComparedRun, Mapping[str, str]]) -> list[Difference]:
    found = []
    for key in dict.fromkeys(key for own in values.values() for key in own):
        row = {entry: own.get(key, MISSING) for entry, own in values.items()}
        groups = _group(row, row.get)
        if len(groups) > 1:
            groups.sort(key=lambda group: _numeric_order(row[group[0]]))
            found.append(Difference(key, row, {row[group[0]]: group for group in groups}))
    return sorted(found, key=lambda each: each.key.partition(".")[0] if "." in each.key else "")


def _numeric_order(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return math.inf, value


def _hint(entry: ComparedRun, differences: Sequence[Difference]) -> str:
    """Return a run's rarest typed settings, since folders' names seldom say how runs differ."""
    shares = {
        f"{each.key}={each.by_run[entry]}": len(each.groups[each.by_run[entry]]) / len(each.by_run)
        for each in differences
        if each.key in entry.run.record.typed and each.key != "train.steps"  # which has a column
        if len(each.key + each.by_run[entry]) < _LONGEST_HINT
    }
    rare = sorted((hint for hint, share in shares.items() if share <= 0.5), key=shares.__getitem__)
    return " ".join(hint for hint in shares if hint in rare[:_MOST_HINTS])


def _curves(compared: Sequence[ComparedRun]) -> tuple[list[plots.Chart], list[plots.Chart]]:
    """Return the charts of the two losses, and those of every other metric that two runs or more have."""
    validated = {
        name
        for own in compared
        for name in own.run.metric_names("valid")
        if own.run[f"valid/{name}"].values.any()
    }
    metrics = Counter(name for own in compared for name in plots.find_metric_names(own.run) if name != "loss")
    logged = Counter(
        name for own in compared for name in own.run.metric_names("callbacks")[: plots.MOST_CALLBACK_CURVES]
    )
    keys = [
        f"{'valid' if name in validated else 'train'}/{name}" for name, runs in metrics.items() if runs > 1
    ]
    others = {_title(key): key for key in keys} | _COMMON_CURVES
    others |= {to_title(name): f"callbacks/{name}" for name, runs in logged.items() if runs > 1}
    scored = Counter(name for own in compared for name in own.run.task_scores)
    others |= {task_title(name): f"{TASKS}/{name}" for name, runs in scored.items() if runs > 1}
    losses = [plots.Chart(_title(key), _views(compared, key)) for key in ("valid/loss", "train/loss")]
    overlays = {title: _overlay(compared, key) for title, key in others.items()}
    charts = [plots.Chart(title, {"": drawn}) for title, drawn in overlays.items() if drawn]
    return [chart for chart in losses if chart.views], charts


def _views(compared: Sequence[ComparedRun], key: str) -> dict[str, plots.Plot]:
    middle = (min(own.run.branch_step for own in compared) + min(own.run.step for own in compared)) / 2
    views = plots.draw_views(lambda after, log: _overlay(compared, key, after, log), middle)
    others = {f"by {unit}": _overlay(compared, key, unit=unit) for unit in ("tokens", "seconds")}
    return views | {name: view for name, view in others.items() if view}


def _overlay(
    compared: Sequence[ComparedRun], key: str, after: float = -1, log: bool | None = None, unit: str = "step"
) -> plots.Plot | None:
    lines, parts = dict[ComparedRun, plots.Line](), max(40, min(150, _POINTS // len(compared)))
    for own in sorted(compared, key=lambda own: own.style != "grey"):  # so that colours are on top
        prefix, _, name = key.partition("/")
        held_out = {"valid": own.run.validation_curve, TASKS: own.run.task_curve}.get(prefix)
        whole = held_out(name) if held_out else own.run[key]
        series = whole.between(after)
        smooth = not held_out and key != "train/lr" and len(series) > plots.NOISY
        points = series.trend(min(parts, len(series) // 2)) if smooth else series.outline(parts // 2)
        if unit != "step":
            totals = _totals(own.run, unit)
            if not totals:
                continue
            places = np.interp([x for x, _ in points], totals.steps, totals.values).round(2).tolist()
            points = [(x, y) for x, (_, y) in zip(places, points, strict=True)]
        dots = plots.dots_style(series) if held_out and len(compared) <= plots.COLOURS else ""
        lines[own] = plots.Line(own.name, points, f"{own.style} run run-{own.number}{dots}")
    runs = [own.run for own in compared]
    first, last = min(run.branch_step for run in runs), max(run.step for run in runs)
    span = (max(after, first), last) if unit == "step" else ()
    steady = key in ("train/lr", _SPEED)  # which no divergence changes
    drawn = list(lines.values()) if steady else _clip_diverged(lines)
    return plots.plot(drawn, (), unit, span, log, from_zero=steady)


def _clip_diverged(lines: Mapping[ComparedRun, plots.Line]) -> list[plots.Line]:
    """Break off the line of a run that diverged, where it is far above all the others."""
    sound = (abs(y) for own, line in lines.items() if not own.diverged for _, y in line.points)
    top = _REACH * max(filter(math.isfinite, sound), default=0) or math.inf
    return [
        line._replace(points=[(x, y if y <= top else math.nan) for x, y in line.points])
        for line in lines.values()
    ]


def _totals(run: StoredRun, unit: str) -> Series:
    """Return the tokens, or the seconds in steps, up to each logged step. A branch's tokens go on."""
    if unit == "tokens":
        totals = run["train/tokens"].finite()
    else:
        seconds = seconds_spent(run, "step")
        totals = Series(seconds.steps, seconds.values.cumsum())
    if not totals:
        return totals
    inherits = unit == "tokens" and run.branch_step
    first = totals.values[0] * run.branch_step / totals.steps[0] if inherits else 0
    return Series(np.append(run.branch_step, totals.steps), np.append(first, totals.values))


def _held_out_digest(run: StoredRun, key: str) -> str:
    """Identify held-out data by content. A share depends on how it was split, and on the other share."""
    settings, data = run.settings, run.record.data
    parts = [data.get(key), *(settings[name] for name in _READING_KEYS)]
    if not isinstance(data.get(key), list):
        sources = data.get("data.train")
        shares = [data.get(name) for name in ("data.valid", "data.test")]
        parts += [sources, run.record.split, *(settings[name] for name in _SPLITTING_KEYS)]
        parts += [share if isinstance(share, float) else None for share in shares]
    if key == "data.valid" and settings["eval.max_batches"]:
        parts += [settings[name] for name in ("eval.max_batches", "train.batch_size", "data.seq_len")]
    return value_digest(parts)
