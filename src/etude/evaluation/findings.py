"""What an evaluation finds."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from etude.observer import Picture
from etude.summary import Spread


class Findings(NamedTuple):
    figures: Mapping[str, float]
    details: Mapping[str, Any] = MappingProxyType({})  # what is no single number, as JSON would hold it
    predictions: Sequence[Mapping[str, Any]] = ()  # one for each row
    pictures: Mapping[str, Picture] = MappingProxyType({})
    spreads: Mapping[str, Spread] = MappingProxyType({})  # of the figures


def with_error(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean, and from two values on, its standard error."""
    figures = {name: float(np.mean(values))}
    if len(values) > 1:
        figures[f"{name}_stderr"] = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return figures


def resampled_error(name: str, counts: Any, figure: Any, draws: int = 1000) -> dict[str, float]:
    """The bootstrap's standard error of a `figure` of summed `counts`, which are [rows, ...]."""
    if (rows := len(counts)) < 2:
        return {}
    random, flat = np.random.default_rng(0), np.asarray(counts, np.float64).reshape(rows, -1)
    kinds, frequencies = np.unique(flat, axis=0, return_counts=True)
    sums = random.multinomial(rows, frequencies / rows, size=draws) @ kinds
    values = [figure(total.reshape(np.shape(counts)[1:])) for total in sums]
    return {f"{name}_stderr": float(np.std(values, ddof=1))}
