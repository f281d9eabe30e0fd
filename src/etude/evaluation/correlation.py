"""Pearson's and Spearman's correlations, from tallies that sum over rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def tally_correlations(first: NDArray[Any], second: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """Return, for `spearman` and `pearson`, the [rows, 6] whose sum gives that `correlation`."""

    def moments(x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1)

    x, y = first.astype(np.float64), second.astype(np.float64)
    return {"spearman": moments(_quantiles(x), _quantiles(y)), "pearson": moments(x, y)}


def _quantiles(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the ranks as shares of their number. Equal values get the mean of theirs."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[groups]


def correlation(moments: Any) -> float:
    """Return Pearson's correlation from summed moments, or 0 if either side is constant."""
    count, x, y, xx, yy, xy = map(float, moments)
    spreads = count * xx - x * x, count * yy - y * y
    if spreads[0] <= 1e-12 * count * xx or spreads[1] <= 1e-12 * count * yy:
        return 0.0
    return float((count * xy - x * y) / (spreads[0] * spreads[1]) ** 0.5)
