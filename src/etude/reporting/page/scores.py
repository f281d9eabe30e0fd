"""A run's held-out figures, and how far each could be off."""

import math
import re
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from etude.reporting.page.exhibits import confusion_in
from etude.reporting.page.stored_run import StoredRun

_CONFIDENCE = 0.95
# A tagger's accuracy is mostly that of the words outside entities, so its F1 comes first.
_LEADING = ("f1", "accuracy", "macro_f1", "pearson", "rmse", "bits_per_byte", "loss", "perplexity")
_SHARES = re.compile("(accuracy|f1|precision|recall|auc)$")


class Score(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None


def scores_of(run: StoredRun) -> dict[str, Score]:
    """Of the model that was kept; or until there is one, of the last validation. The most telling first."""
    if not run.summary or not run.summary.metrics:
        found = {f"valid/{name}": Score(run[f"valid/{name}"].last()) for name in run.names("valid")}
    else:
        found = {key: Score(value, _interval(run, key, value)) for key, value in run.summary.metrics.items()}
    chosen = run.deciding_metric if run.deciding_metric != "loss" else None  # bits per byte say more
    order = sorted(found, key=lambda key: (key.partition("/")[2] != chosen, rank_of(key)))
    return {key: found[key] for key in order if math.isfinite(found[key].value)}


def scored_at(run: StoredRun) -> int | None:
    if run.summary and run.summary.metrics:
        return run.summary.best_step
    return int(valid.steps[-1]) if (valid := run["valid/loss"]) else None


def rank_of(key: str) -> tuple[int, bool, bool]:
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
    confusion = confusion_in(run.summary.details.get(f"{split}/confusion"))
    if name == "accuracy" and 0 <= value <= 1 and confusion and confusion.rows:
        return wilson(value, confusion.rows)
    return None
