"""What an evaluation returns, and the standard errors of its metrics."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from etude.utils.metric_logger import Picture
from etude.utils.summary import Spread


class EvalResult(NamedTuple):
    figures: Mapping[str, float]
    details: Mapping[str, Any] = MappingProxyType({})  # what is no single number, as JSON would hold it
    predictions: Sequence[Mapping[str, Any]] = ()  # one for each row
    pictures: Mapping[str, Picture] = MappingProxyType({})
    spreads: Mapping[str, Spread] = MappingProxyType({})  # of the figures

    def with_metrics(self, more: Mapping[str, float]) -> "EvalResult":
        """Return the result with these metrics added."""
        return self._replace(figures={**self.figures, **more})


def mean_with_stderr(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean, and from two values on, its standard error."""
    figures = {name: float(np.mean(values))}
    if len(values) > 1:
        figures[f"{name}_stderr"] = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return figures


def bootstrap_stderr(name: str, counts: Any, figure: Any, draws: int = 1000) -> dict[str, float]:
    """The bootstrap's standard error of a `figure` of summed `counts`, which are [rows, ...]."""
    if (rows := len(counts)) < 2:
        return {}
    random, flat = np.random.default_rng(0), np.asarray(counts, np.float64).reshape(rows, -1)
    kinds, frequencies = np.unique(flat, axis=0, return_counts=True)
    sums = random.multinomial(rows, frequencies / rows, size=draws) @ kinds
    values = [figure(total.reshape(np.shape(counts)[1:])) for total in sums]
    return {f"{name}_stderr": float(np.std(values, ddof=1))}
