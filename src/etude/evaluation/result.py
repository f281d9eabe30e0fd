"""What an evaluation returns, and the standard errors of its metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from etude.tasks.text_metrics import Tally, text_metric
from etude.utils.metrics import Picture
from etude.utils.summary import Spread

BOOTSTRAP_DRAWS = 1000
_MEANS = ("exact_match", "rouge_l")  # the metrics of text that each row has a value of


class EvalResult(NamedTuple):
    """What an evaluation found: its metrics by name, and whatever else it has to show."""

    metrics: Mapping[str, float]
    details: Mapping[str, Any] = MappingProxyType({})  # what is no single number, as JSON would hold it
    predictions: Sequence[Mapping[str, Any]] = ()  # one for each row
    pictures: Mapping[str, Picture] = MappingProxyType({})
    spreads: Mapping[str, Spread] = MappingProxyType({})  # of the metrics

    def with_metrics(self, more: Mapping[str, float]) -> "EvalResult":
        """Return the result with these metrics added."""
        return self._replace(metrics={**self.metrics, **more})


def mean_with_stderr(name: str, values: Sequence[float]) -> dict[str, float]:
    """Return the mean as the metric `name`, and with two values or more its `name_stderr`."""
    metrics = {name: float(np.mean(values))}
    if len(values) > 1:
        metrics[f"{name}_stderr"] = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return metrics


def ratio_with_stderr(name: str, sums: Any, counts: Any) -> dict[str, float]:
    """Return the total of `sums` over that of `counts` as `name`, and with two rows or more `name_stderr`.

    Both have a value for each row, such as a document. The error is over those, since the tokens of one are
    not independent.
    """
    rows, total = len(sums), max(1.0, float(np.sum(counts)))
    metrics = {name: float(np.sum(sums)) / total}
    if rows > 1:
        squares = np.sum((sums - metrics[name] * counts) ** 2)
        metrics[f"{name}_stderr"] = math.sqrt(squares * rows / (rows - 1)) / total
    return metrics


def bootstrap_stderr(name: str, counts: Any, metric: Callable[[Any], float]) -> dict[str, float]:
    """Return `name_stderr`, by the bootstrap, for a `metric` of the sum of [rows, ...] of `counts`."""
    rows = len(counts)
    if rows < 2:
        return {}
    random, flat = np.random.default_rng(0), np.asarray(counts, np.float64).reshape(rows, -1)
    distinct, frequencies = np.unique(flat, axis=0, return_counts=True)
    sums = random.multinomial(rows, frequencies / rows, size=BOOTSTRAP_DRAWS) @ distinct
    values = [metric(total.reshape(np.shape(counts)[1:])) for total in sums]
    return {f"{name}_stderr": float(np.std(values, ddof=1))}


def text_metrics_with_stderr(tallies: Mapping[str, Tally]) -> dict[str, float]:
    """Return the metrics of `text_tallies`, each with its standard error."""
    metrics: dict[str, float] = {}
    for name, tally in tallies.items():
        if name in _MEANS:
            metrics |= mean_with_stderr(name, tally[:, 0].tolist())
        else:
            metric = partial(text_metric, name)
            metrics |= {name: metric(tally.sum(axis=0)), **bootstrap_stderr(name, tally, metric)}
    return metrics
