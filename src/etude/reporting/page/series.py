"""The figures of `metrics.jsonl`, each by step."""

import math
from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

Numbers = NDArray[np.float64]
Points = list[tuple[float, float]]

_LARGEST = 1e100  # beyond it a value counts as not finite, so that sums and squares stay so


@dataclass(frozen=True)
class Series:
    steps: Numbers
    values: Numbers  # NaN for one that was not finite

    def __len__(self) -> int:
        return len(self.steps)

    def finite(self) -> "Series":
        return self._where(~np.isnan(self.values))

    def failures(self) -> list[int]:
        """The steps whose value was not finite."""
        return self.steps[np.isnan(self.values)].astype(int).tolist()

    def between(self, after: float, last: float = math.inf) -> "Series":
        return self._where(slice(*self.steps.searchsorted((after, last), side="right")))

    def last(self, default: float = math.nan) -> float:
        return float(self.values[-1]) if len(self) else default

    def has_risen(self) -> bool:
        """Whether a loss ends well above its lowest. Near zero, a large share of a loss is still nothing."""
        low = self.values.min()
        return bool(self.last() - low > max(0.02 * abs(low), 0.01 * abs(self.values[0])))

    def outline(self, parts: int) -> Points:
        """Of a long one, the ends and each part's lowest and highest, so that no spike is lost."""
        if len(self) <= 2 * parts:
            return self._points()
        own = self.finite()
        if len(own) <= 2 * parts:
            return own._points()
        size = -(-len(own) // parts)
        rows = np.pad(own.values, (0, -len(own) % size), "edge").reshape(-1, size)
        starts = size * np.arange(len(rows))
        chosen = np.concatenate([[0, len(own) - 1], starts + rows.argmin(1), starts + rows.argmax(1)])
        return own._where(np.unique(chosen))._points()

    def trend(self, parts: int) -> Points:
        """The means of neighbouring values: of few at first, where a curve is steepest."""
        own = self.finite()
        starts = np.unique((len(own) * np.linspace(0, 1, parts, endpoint=False) ** 1.4).astype(int))
        if len(own) <= len(starts):
            return own._points()
        counts = np.diff(starts, append=len(own))
        steps, values = (np.add.reduceat(each, starts) / counts for each in (own.steps, own.values))
        return Series(_blurred(steps).round(int(own.steps[-1] < 1000)), _blurred(values))._points()

    def _points(self) -> Points:
        return list(zip(self.steps.tolist(), self.values.tolist(), strict=True))

    def _where(self, chosen: slice | NDArray[np.bool_] | NDArray[np.intp]) -> "Series":
        return Series(self.steps[chosen], self.values[chosen])


NOTHING = Series(np.empty(0), np.empty(0))


class MetricsLog:
    """Reads each line once, however often it is asked. The file may only grow meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        self._tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))  # rows, by keys

    def series(self) -> dict[str, Series]:
        self._catch_up()
        found: dict[str, Series] = {}
        for keys, table in self._tables.items():
            columns = np.frombuffer(table).reshape(-1, len(keys)).T.copy()
            columns[~((columns < _LARGEST) & (columns > -_LARGEST))] = np.nan
            steps = columns[keys.index("step")]
            for key, values in zip(keys, columns, strict=True):
                own = Series(steps, values)
                found[key] = _merged(found[key], own) if key in found else own
        return found

    def _catch_up(self) -> None:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written, or a kill cut it short
                    break
                self._read += len(line)
                with suppress(ValueError, OverflowError):
                    self._add(from_json(line))

    def _add(self, row: object) -> None:
        if isinstance(row, dict) and isinstance(row.get("step"), int) and 0 <= row["step"] < 2**53:
            table, values = self._tables[tuple(row)], list(row.values())
            try:
                table.fromlist(values)
            except TypeError:
                table.fromlist([value if isinstance(value, int | float) else math.nan for value in values])


def _blurred(values: Numbers) -> Numbers:
    return np.convolve(np.pad(values, 2, "edge"), np.array([1, 4, 6, 4, 1]) / 16, "valid")


def _merged(first: Series, second: Series) -> Series:
    steps, values = np.concatenate([first.steps, second.steps]), np.concatenate([first.values, second.values])
    order = steps.argsort(kind="stable")
    return Series(steps[order], values[order])
