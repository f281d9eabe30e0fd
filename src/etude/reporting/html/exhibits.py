"""What an objective shows beside its curves: samples, classes, pictures, and details of a user's own.

A run's held-out figures, and how far each could be off.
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

from etude.config.stored import StoredInt, validate_stored
from etude.errors import InputError
from etude.reporting.stored_run import StoredRun
from etude.reporting.wording import SPLIT_TITLES, find_mistakes, format_score, to_title
from etude.runs.record import DETAILS_FILE
from etude.utils.files import PICTURE_NAME, PICTURES, read_json_lines

_WIDEST_MATRIX, _MOST_ROWS, _MOST_MISTAKES, _MOST_CELLS = 24, 60, 20, 10_000
_MOST_SAMPLES, _EARLIER_SAMPLES, _LONGEST_TEXT = 12, 3, 2000
_LARGEST_PICTURE = 2**21
_PNG = b"\x89PNG\r\n\x1a\n"


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: list[list[StoredInt]] = field(default_factory=list)  # a row for each true class
    # In place of those, for many classes: the true class, the chosen one and the count, where that is not 0.
    cells: list[tuple[StoredInt, StoredInt, StoredInt]] = field(default_factory=list)

    @property
    def rows(self) -> int:
        """How many were classified."""
        return sum(map(sum, self.counts)) + sum(count for _, _, count in self.cells)


@dataclass(frozen=True)
class Sample:
    prompt: str | list[dict[str, Any]]
    text: str


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    left_out: int = 0


class HeatMap(NamedTuple):
    title: str
    caption: str
    columns: list[str]
    rows: list[tuple[str, list[tuple[str, float]]]]  # each cell's text, and its shade from 0 to 1
    numbered: bool = True  # whether there is room for the text


@dataclass
class Details:
    heat_maps: list[HeatMap] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    texts: list[tuple[str, str]] = field(default_factory=list)
    samples: list[tuple[str, list[tuple[str, str]]]] = field(default_factory=list)  # by when, latest first
    pictures: list[tuple[str, str]] = field(default_factory=list)  # each with its bytes, in base 64

    def __bool__(self) -> bool:
        return any(vars(self).values())


def read_details(run: StoredRun) -> Details:
    """Labels are shown of confidential data too, as they are everywhere. Nothing else is."""
    exhibits, secret = Details(), run.settings["data.confidential"]
    details, samples = _details(run)
    for key, value in details.items():
        split, _, name = key.partition("/")
        title = f"{to_title(name)}, {SPLIT_TITLES.get(split, split)}"
        if name == "confusion" and (confusion := parse_confusion(value)):
            _add_confusion(exhibits, SPLIT_TITLES.get(split, split), confusion)
        elif secret and name != "classes":
            continue
        elif table := _as(dict[str, dict[str, int | float | None]], value):
            columns = list(dict.fromkeys(column for row in table.values() for column in row))
            rows = [[label, *(format_score(row.get(c)) for c in columns)] for label, row in table.items()]
            exhibits.tables.append(
                Table(title, ["", *map(to_title, columns)], rows[:_MOST_ROWS], len(rows[_MOST_ROWS:]))
            )
        elif (matrix := _as(list[list[float]], value)) and 0 < sum(map(len, matrix)) <= _MOST_CELLS:
            exhibits.heat_maps.append(_heat_map(title, matrix))
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=1)
            exhibits.texts.append((title, _cut(text)))
    if not secret:
        exhibits.samples, exhibits.pictures = samples, _pictures(run)
    return exhibits


def parse_confusion(value: Any) -> Confusion | None:
    found = _as(Confusion, value) if value else None
    if found and found.cells:
        return (
            found if all(max(true, chosen) < len(found.labels) for true, chosen, _ in found.cells) else None
        )
    square = found and {len(found.counts), *map(len, found.counts)} == {len(found.labels)}
    return found if square else None


def _as(kind: Any, value: Any) -> Any:
    try:
        return validate_stored(kind, value, "")
    except InputError:
        return None


def _details(run: StoredRun) -> tuple[dict[str, Any], list[tuple[str, list[tuple[str, str]]]]]:
    """Those of the model that was kept, or else the latest; and samples from throughout the run."""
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
    samples = [(when, list(map(_pair, own))) for when, value in chosen if (own := _as(list[Sample], value))]
    if samples:
        details.pop("valid/samples", None)
    return details, samples


def _pair(sample: Sample) -> tuple[str, str]:
    prompt = sample.prompt
    if not isinstance(prompt, str):
        prompt = "".join(f"{turn.get('role')}: {turn.get('content')}\n" for turn in prompt)
    return "…" * (len(prompt) > _LONGEST_TEXT) + prompt[-_LONGEST_TEXT:], _cut(sample.text)


def _cut(text: str) -> str:
    return text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT)


def _add_confusion(exhibits: Details, split: str, confusion: Confusion) -> None:
    labels, counts = confusion.labels, confusion.counts
    if counts and len(labels) <= _WIDEST_MATRIX:
        rows = [
            (label, [(f"{count:,}", count / (sum(row) or 1)) for count in row])
            for label, row in zip(labels, counts, strict=True)
        ]
        caption = "A row for each true class, and a column for each prediction. Shades are shares of the row."
        exhibits.heat_maps.append(HeatMap(f"confusion matrix, {split}", caption, labels, rows))
        return
    mistakes = find_mistakes(vars(confusion))
    worst = [
        [labels[true], labels[chosen], f"{count:,}"] for count, true, chosen in mistakes[:_MOST_MISTAKES]
    ]
    columns = ["true class", "taken for", "rows"]
    exhibits.tables.append(Table(f"most confused, {split}", columns, worst, len(mistakes) - len(worst)))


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


def _pictures(run: StoredRun) -> list[tuple[str, str]]:
    """Of each kind, that before training, and that of the model that was kept or else the latest."""
    named = (re.fullmatch(PICTURE_NAME, path.name) for path in (run.path / PICTURES).glob("*.png"))
    order = sorted(filter(None, named), key=lambda name: (int(name[1]) == run.kept_step, int(name[1])))
    chosen = {name[0].rpartition("-step-")[0]: name for name in order}
    pictures = []
    for kind, name in sorted(chosen.items(), key=lambda item: item[0].split("-")[::-1]):
        path, (split, title) = run.path / PICTURES / name[0], kind.split("-")
        if (
            path.is_file()
            and path.stat().st_size <= _LARGEST_PICTURE
            and (data := path.read_bytes()).startswith(_PNG)
        ):
            when = "before training" if split == "initial" else f"step {int(name[1]):,}"
            pictures.append((f"{to_title(title)}, {when}", base64.b64encode(data).decode()))
    return pictures


_CONFIDENCE = 0.95
# A tagger's accuracy is mostly that of the words outside entities, so its F1 comes first.
_LEADING = ("f1", "accuracy", "macro_f1", "pearson", "rmse", "bits_per_byte", "loss", "perplexity")
_SHARES = re.compile("(accuracy|f1|precision|recall|auc)$")


class Score(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None


def read_scores(run: StoredRun) -> dict[str, Score]:
    """Of the model that was kept; or until there is one, of the last validation. The most telling first."""
    if not run.summary or not run.summary.metrics:
        found = {f"valid/{name}": Score(run[f"valid/{name}"].last()) for name in run.names("valid")}
    else:
        found = {key: Score(value, _interval(run, key, value)) for key, value in run.summary.metrics.items()}
    chosen = run.deciding_metric if run.deciding_metric != "loss" else None  # bits per byte say more
    order = sorted(found, key=lambda key: (key.partition("/")[2] != chosen, score_order(key)))
    return {key: found[key] for key in order if math.isfinite(found[key].value)}


def find_scored_step(run: StoredRun) -> int | None:
    if run.summary and run.summary.metrics:
        return run.summary.best_step
    return int(valid.steps[-1]) if (valid := run["valid/loss"]) else None


def score_order(key: str) -> tuple[int, bool, bool]:
    name = key.partition("/")[2]
    return _LEADING.index(name) if name in _LEADING else len(_LEADING), "/" in name, key.startswith("test/")


def is_score(run: StoredRun, key: str) -> bool:
    """Whether it judges the model, so that a zero is news. A count of zero is not."""
    return run.direction(key) != "neither" and not key.endswith(("truncated_rows", "expert_dropped"))


def is_leading(key: str) -> bool:
    return key.split("/", 1)[-1] in _LEADING


@cache
def student_t(freedom: int) -> float:
    """How many standard errors hold the truth. As t = √freedom · tan θ, θ's density is a power of cos θ."""
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.append(0, (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum())
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges))


def wilson(share: float, count: int) -> tuple[float, float]:
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    middle, reach = (
        share + z * z / (2 * count),
        z * math.sqrt(share * (1 - share) / count + (z / 2 / count) ** 2),
    )
    return (middle - reach) / (1 + z * z / count), (middle + reach) / (1 + z * z / count)


def _interval(run: StoredRun, key: str, value: float) -> tuple[float, float] | None:
    """Parts that all agree, as at an accuracy of 1, do not show that there is no error."""
    assert run.summary
    spread, (split, _, name) = run.summary.spreads.get(key), key.partition("/")
    if spread and spread.parts > 1 and 0 < spread.stderr < math.inf:
        reach = student_t(spread.parts - 1) * spread.stderr
        if _SHARES.search(name) and 0 <= value <= 1:
            return max(value - reach, 0), min(value + reach, 1)
        return value - reach, value + reach
    confusion = parse_confusion(run.summary.details.get(f"{split}/confusion"))
    if name == "accuracy" and 0 <= value <= 1 and confusion and confusion.rows:
        return wilson(value, confusion.rows)
    return None
