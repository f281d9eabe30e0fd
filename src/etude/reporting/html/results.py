"""A run's evaluation results as the report shows them.

`read_scores` gives its held-out scores, with how far each could be off. `read_details` gives the rest:
samples, confusion matrices, pictures, and whatever a user's objective has kept.
"""

import base64
import json
import math
import re
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from etude.config.settings import StoredInt, validate_stored
from etude.errors import InputError
from etude.reporting.stored_run import StoredRun
from etude.reporting.wording import (
    SPLIT_TITLES,
    find_mistakes,
    format_compact,
    format_score,
    task_title,
    to_title,
)
from etude.runs.record import DETAILS_FILE
from etude.utils.files import PICTURE_NAME, PICTURES, read_json_lines
from etude.utils.metrics import TASKS, without_tasks

_WIDEST_MATRIX, _MOST_ROWS, _MOST_MISTAKES, _MOST_CELLS = 24, 60, 20, 10_000
_MOST_SAMPLES, _EARLIER_SAMPLES, _LONGEST_TEXT = 12, 3, 2000
_LARGEST_PICTURE = 2**21
_TABLE = dict[str, dict[str, int | float | None]]  # numbers by row and column
_PNG = b"\x89PNG\r\n\x1a\n"
_CONFIDENCE = 0.95
# A tagger's accuracy is mostly that of the words outside entities, so its F1 comes first.
_LEADING = ("reward", "f1", "accuracy", "macro_f1", "pearson", "rmse", "bits_per_byte", "loss", "perplexity")
_SHARES = re.compile("(accuracy|f1|precision|recall|auc)$")


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix, as an evaluation stores it."""

    labels: list[str]
    counts: list[list[StoredInt]] = field(default_factory=list)  # a row for each true class
    # In place of those, for many classes: the true class, the chosen one and the count, where that is not 0.
    cells: list[tuple[StoredInt, StoredInt, StoredInt]] = field(default_factory=list)

    @property
    def rows(self) -> int:
        """The number of rows that were classified."""
        return sum(map(sum, self.counts)) + sum(count for _, _, count in self.cells)


@dataclass(frozen=True)
class Sample:
    """A generated text, with its prompt or the conversation that it answers."""

    prompt: str | list[dict[str, Any]]
    text: str
    note: str = ""  # such as its reward


class Table(NamedTuple):
    """A table of formatted cells, and how many further rows were left out."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    left_out: int = 0


class HeatMap(NamedTuple):
    """A matrix whose cells are shaded by their values."""

    title: str
    caption: str
    columns: list[str]
    rows: list[tuple[str, list[tuple[str, float]]]]  # each cell's text, and its shade from 0 to 1
    numbered: bool = True  # whether there is room for the text


@dataclass
class Details:
    """All that the report shows of a run's evaluations beside their scores."""

    heat_maps: list[HeatMap] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    texts: list[tuple[str, str]] = field(default_factory=list)
    samples: list[tuple[str, list[tuple[str, str]]]] = field(default_factory=list)  # by when, latest first
    pictures: list[tuple[str, str]] = field(default_factory=list)  # each with its bytes, in base 64

    def __bool__(self) -> bool:
        return any(vars(self).values())


def read_details(run: StoredRun) -> Details:
    """Return a run's details. Of confidential data they have only the labels, which are shown everywhere."""
    found, confidential = Details(), run.settings["data.confidential"]
    details, samples = _select_details(run)
    for key, value in details.items():
        split, _, name = key.partition("/")
        title = f"{to_title(name)}, {SPLIT_TITLES.get(split, split)}"
        confusion = parse_confusion(value) if name == "confusion" else None
        table, matrix = _try_parse(_TABLE, value), _try_parse(list[list[float]], value)
        if confusion:
            _add_confusion(found, SPLIT_TITLES.get(split, split), confusion)
        elif confidential and name != "classes":
            continue
        elif table:
            columns = list(dict.fromkeys(column for row in table.values() for column in row))
            rows = [[label, *(format_score(row.get(c)) for c in columns)] for label, row in table.items()]
            header = ["", *map(to_title, columns)]
            found.tables.append(Table(title, header, rows[:_MOST_ROWS], len(rows[_MOST_ROWS:])))
        elif matrix and 0 < sum(map(len, matrix)) <= _MOST_CELLS:
            found.heat_maps.append(_heat_map(title, matrix))
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=1)
            found.texts.append((title, _truncate(text)))
    if not confidential:
        found.samples, found.pictures = samples, _read_pictures(run)
    return found


def parse_confusion(value: Any) -> Confusion | None:
    """Return the confusion matrix that a stored value holds, or None if it is not a valid one."""
    found = _try_parse(Confusion, value) if value else None
    if found and found.cells:
        in_range = all(max(true, chosen) < len(found.labels) for true, chosen, _ in found.cells)
        return found if in_range else None
    square = found and {len(found.counts), *map(len, found.counts)} == {len(found.labels)}
    return found if square else None


def _try_parse(kind: Any, value: Any) -> Any:
    try:
        return validate_stored(kind, value, "")
    except InputError:
        return None


def _select_details(run: StoredRun) -> tuple[dict[str, Any], list[tuple[str, list[tuple[str, str]]]]]:
    """Return the kept model's details, or else the latest; and samples from throughout the run."""
    latest, written = dict[str, Any](), deque[tuple[str, Any]]()
    for row in read_json_lines(run.path / DETAILS_FILE):
        step = row.pop("step", None)
        for key, value in row.items():
            if key.endswith("/samples") and isinstance(step, int) and isinstance(value, list):
                when = "before training" if key.startswith("initial/") else f"at step {step:,}"
                written.append((when, value[:_MOST_SAMPLES]))
            if not key.startswith("initial/"):
                latest[key] = value
    details = dict(run.summary.details if run.summary and run.summary.details else latest)
    places = {(len(written) - 1) * index // _EARLIER_SAMPLES for index in range(_EARLIER_SAMPLES + 1)}
    chosen = [written[place] for place in sorted(places, reverse=True)] if written else []
    parsed = [(when, _try_parse(list[Sample], value)) for when, value in chosen]
    samples = [(when, list(map(_to_prompt_and_text, own))) for when, own in parsed if own]
    if samples:
        details = {
            key: value for key, value in details.items() if key not in ("valid/samples", "train/samples")
        }
    return details, samples


def _to_prompt_and_text(sample: Sample) -> tuple[str, str]:
    prompt = sample.prompt
    if not isinstance(prompt, str):
        prompt = "".join(f"{turn.get('role')}: {turn.get('content')}\n" for turn in prompt)
    if len(prompt) > _LONGEST_TEXT:
        prompt = f"…{prompt[-_LONGEST_TEXT:]}"
    return f"{prompt}\n[{sample.note}] " if sample.note else prompt, _truncate(sample.text)


def _truncate(text: str) -> str:
    return f"{text[:_LONGEST_TEXT]}…" if len(text) > _LONGEST_TEXT else text


def _add_confusion(found: Details, split: str, confusion: Confusion) -> None:
    labels, counts = confusion.labels, confusion.counts
    if counts and len(labels) <= _WIDEST_MATRIX:
        rows = [
            (label, [(f"{count:,}", count / (sum(row) or 1)) for count in row])
            for label, row in zip(labels, counts, strict=True)
        ]
        caption = "A row for each true class, and a column for each prediction. Shades are shares of the row."
        found.heat_maps.append(HeatMap(f"confusion matrix, {split}", caption, labels, rows))
        return
    mistakes = find_mistakes(vars(confusion))
    worst = [[labels[true], labels[chosen], f"{n:,}"] for n, true, chosen in mistakes[:_MOST_MISTAKES]]
    columns = ["true class", "taken for", "rows"]
    found.tables.append(Table(f"most confused, {split}", columns, worst, len(mistakes) - len(worst)))


def _heat_map(title: str, matrix: list[list[float]]) -> HeatMap:
    values = [value for row in matrix for value in row]
    low, high, width = min(0, *values), max(values), max(map(len, matrix))
    rows = [
        (str(index), [(f"{value:.3g}", (value - low) / (high - low or 1)) for value in row])
        for index, row in enumerate(matrix)
    ]
    caption = f"From {min(values):.3g} to {high:.3g}."
    if title.startswith("expert load"):
        caption = (
            f"A row for each layer with experts, and a column for each expert; 1 is an even share. {caption}"
        )
    return HeatMap(title, caption, list(map(str, range(width))), rows, width <= _WIDEST_MATRIX)


def _read_pictures(run: StoredRun) -> list[tuple[str, str]]:
    """Return, of each kind, the picture from before training, and the kept model's or else the latest."""
    named = (re.fullmatch(PICTURE_NAME, path.name) for path in (run.path / PICTURES).glob("*.png"))
    order = sorted(filter(None, named), key=lambda name: (int(name[1]) == run.kept_step, int(name[1])))
    chosen = {name[0].rpartition("-step-")[0]: name for name in order}
    pictures = []
    for kind, name in sorted(chosen.items(), key=lambda item: item[0].split("-")[::-1]):
        path, (split, title) = run.path / PICTURES / name[0], kind.split("-")
        data = path.read_bytes() if path.is_file() and path.stat().st_size <= _LARGEST_PICTURE else b""
        if data.startswith(_PNG):
            when = "before training" if split == "initial" else f"step {int(name[1]):,}"
            pictures.append((f"{to_title(title)}, {when}", base64.b64encode(data).decode()))
    return pictures


class Score(NamedTuple):
    """A held-out metric, with its 95% confidence interval if that is known."""

    value: float
    interval: tuple[float, float] | None = None


def read_scores(run: StoredRun) -> dict[str, Score]:
    """Return the kept model's scores, or until there is one the latest, the most telling first."""
    if not run.summary or not run.summary.metrics:
        found = {f"valid/{name}": Score(run[f"valid/{name}"].last()) for name in run.metric_names("valid")}
    else:
        kept = without_tasks(run.summary.metrics)
        found = {key: Score(value, _interval(run, key, value)) for key, value in kept.items()}
    chosen = run.deciding_metric if run.deciding_metric != "loss" else None  # bits per byte say more
    order = sorted(found, key=lambda key: (key.partition("/")[2] != chosen, score_order(key)))
    return {key: found[key] for key in order if math.isfinite(found[key].value)}


def read_task_scores(run: StoredRun) -> Table | None:
    """Return a table of `eval.tasks`: each score at the start, and the kept model's or else the latest."""
    rows, summary = [], run.summary if run.status == "finished" else None
    for name in run.task_scores:
        first, latest = (
            (run[key].last(), run[f"{key}_stderr"].last())
            for key in (f"initial/{TASKS}/{name}", f"{TASKS}/{name}")
        )
        if summary:
            spread = summary.spreads.get(key := f"{TASKS}/{name}")
            latest = summary.metrics.get(key, math.nan), spread.stderr if spread else math.nan
        rows.append([task_title(name), *(_with_stderr(*each) for each in (first, latest))])
    return Table("eval.tasks", ["", "start", "model" if summary else "latest"], rows) if rows else None


def _with_stderr(value: float, stderr: float) -> str:
    return format_score(value) + (f" ± {format_compact(stderr, 2)}" if math.isfinite(stderr) else "")


def find_scored_step(run: StoredRun) -> int | None:
    """Return the step that `read_scores` gives the scores of."""
    if run.summary and run.summary.metrics:
        return run.kept_step or run.step
    return int(run["valid/loss"].steps[-1]) if run["valid/loss"] else None


def score_order(key: str) -> tuple[int, bool, bool]:
    """Return a sort key that puts the most telling metrics first, and validation before test."""
    name = key.partition("/")[2]
    return _LEADING.index(name) if name in _LEADING else len(_LEADING), "/" in name, key.startswith("test/")


def is_score(run: StoredRun, key: str) -> bool:
    """Return whether a metric judges the model, so that a zero is news. A count of zero is not."""
    return run.direction(key) != "neither" and not key.endswith(("truncated_rows", "expert_dropped"))


def is_leading(key: str) -> bool:
    """Return whether a metric is one of the few that may head a page."""
    return key.split("/", 1)[-1] in _LEADING


@cache
def student_t(freedom: int) -> float:
    """Return the half-width of a 95% interval in standard errors, for these degrees of freedom.

    As t = √freedom · tan θ, θ's density is a power of cos θ.
    """
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.append(0, (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum())
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share that was measured on `count` rows."""
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    middle = share + z * z / (2 * count)
    reach = z * math.sqrt(share * (1 - share) / count + (z / 2 / count) ** 2)
    return (middle - reach) / (1 + z * z / count), (middle + reach) / (1 + z * z / count)


def _interval(run: StoredRun, key: str, value: float) -> tuple[float, float] | None:
    """Return a score's 95% interval. Parts that all agree, as at an accuracy of 1, do not give one."""
    assert run.summary
    spread, (split, _, name) = run.summary.spreads.get(key), key.partition("/")
    if spread and spread.parts > 1 and 0 < spread.stderr < math.inf:
        reach = student_t(spread.parts - 1) * spread.stderr
        if _SHARES.search(name) and 0 <= value <= 1:
            return max(value - reach, 0), min(value + reach, 1)
        return value - reach, value + reach
    confusion = parse_confusion(run.summary.details.get(f"{split}/confusion"))
    if name == "accuracy" and 0 <= value <= 1 and confusion and confusion.rows:
        return wilson_interval(value, confusion.rows)
    return None
