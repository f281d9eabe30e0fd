"""Sums over micro-batches, passes and processes.

Where the time goes, measured without waiting for the device.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from etude.distributed.context import DistributedContext
from etude.evaluation.options import Findings
from etude.objectives.base import Objective, Output
from etude.utils.summary import Spread

_FEWEST_PARTS, _MOST_PARTS = 3, 20


@dataclass
class MetricAccumulator:
    """In host memory and double precision."""

    terms: dict[str, Tensor] = field(default_factory=dict)
    tallies: dict[str, Tensor] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    tokens: float = 0

    def merge(self, other: "MetricAccumulator") -> None:
        _add(self.terms, other.terms)
        _add(self.tallies, other.tallies)
        self.counts.update(other.counts)
        self.tokens += other.tokens

    def scaled(self, factor: float) -> "MetricAccumulator":
        """As if each example had been scored `factor` times."""
        terms, tallies = (
            {name: total * factor for name, total in sums.items()} for sums in (self.terms, self.tallies)
        )
        counts = {name: count * factor for name, count in self.counts.items()}
        return MetricAccumulator(terms, tallies, Counter(counts), self.tokens * factor)

    def without(self, part: "MetricAccumulator") -> "MetricAccumulator":
        terms, tallies = (
            {name: total - own[name] if name in own else total for name, total in sums.items()}
            for sums, own in ((self.terms, part.terms), (self.tallies, part.tallies))
        )
        return MetricAccumulator(terms, tallies, self.counts - part.counts, self.tokens - part.tokens)

    def figures(self, objective: Objective[Any, Any]) -> dict[str, float]:
        means = {name: float(total) / (self.counts[name] or 1) for name, total in self.terms.items()}
        absent = {name for name in means if not self.counts[name] and name != "loss"}  # which is not a zero
        return {
            name: value
            for name, value in objective.figures(means, self.tallies).items()
            if name not in absent
        }


class Jackknife:
    """Totals of held-out batches, whole and in parts. How a figure moves when each part is left out in turn
    gives its spread."""

    def __init__(self) -> None:
        self.whole = MetricAccumulator()
        self._parts: list[MetricAccumulator] = []
        self._dealt = 0

    def add(self, batch: MetricAccumulator) -> None:
        self.whole.merge(batch)
        self._deal(batch)

    @classmethod
    def mixed(cls, sources: Mapping[str, "Jackknife"], weights: Mapping[str, float] | None) -> "Jackknife":
        """The sources together. With `weights`, each is scaled to stand for that share of the tokens."""
        mixture, tokens = cls(), sum(source.whole.tokens for source in sources.values())
        for name, source in sources.items():
            factor = 1.0
            if weights and source.whole.tokens:
                factor = weights[name] / sum(map(weights.__getitem__, sources)) * tokens / source.whole.tokens
            mixture.whole.merge(source.whole.scaled(factor))
            for part in source._parts:
                mixture._deal(part.scaled(factor))
        return mixture

    def _deal(self, totals: MetricAccumulator) -> None:
        """To each part in turn, since neighbouring batches are alike."""
        if self._dealt < _MOST_PARTS:
            self._parts.append(MetricAccumulator())
        self._parts[self._dealt % _MOST_PARTS].merge(totals)
        self._dealt += 1

    def spreads(self, objective: Objective[Any, Any]) -> dict[str, Spread]:
        count, spreads = len(self._parts), dict[str, Spread]()
        if count < _FEWEST_PARTS:
            return spreads
        with suppress(ArithmeticError):  # a figure may not exist without one of them
            rests = [self.whole.without(part).figures(objective) for part in self._parts]
            for name in rests[0]:
                values = [rest.get(name, math.nan) for rest in rests]
                mean = sum(values) / count
                stderr = math.sqrt(sum((value - mean) ** 2 for value in values) * (count - 1) / count)
                if isinstance(values[0], float) and math.isfinite(stderr):
                    spreads[name] = Spread(stderr, count)
        return spreads


def findings_of(
    objective: Objective[Any, Any], sources: Mapping[str, Jackknife], weights: Mapping[str, float] | None
) -> Findings:
    """Over all the sources and, if there are several, for each as `source/figure`.

    Only scores are weighted. Details, and figures that count something, are of the examples as they are.
    """
    pooled, overall = Jackknife.mixed(sources, None), Jackknife.mixed(sources, weights)
    figures = overall.whole.figures(objective)
    if weights:
        directions = objective.directions_of(figures)
        counted = pooled.whole.figures(objective)
        figures |= {name: value for name, value in counted.items() if directions.get(name) == "neither"}
    if len(sources) > 1:
        for name, source in sources.items():
            figures |= {f"{name}/{key}": value for key, value in source.whole.figures(objective).items()}
    return Findings(figures, objective.details(pooled.whole.tallies), spreads=overall.spreads(objective))


class DeviceTotals:
    """Gathers the outputs of one step without waiting for the device."""

    def __init__(self) -> None:
        self._terms: dict[str, Tensor] = {}
        self._tallies: dict[str, Tensor] = {}

    def add(self, output: Output, weight: float) -> None:
        for sums, values in ((self._terms, output.terms), (self._tallies, output.tallies)):
            _add(sums, {name: value.detach().float() * weight for name, value in values.items()})

    def collect(
        self, world: DistributedContext, counts: Counter[str], norm: Tensor | None = None
    ) -> tuple[MetricAccumulator, float]:
        """The step's one wait for the device. The root mean square of each process's `norm` rides along."""
        dense = {name: tally for name, tally in self._tallies.items() if not tally.is_sparse}
        parts = [sums[name] for sums in (self._terms, dense) for name in sorted(sums)]
        norm = parts[0].new_zeros(()) if norm is None else norm.to(parts[0].device)
        own = torch.cat([part.flatten() for part in (*parts, norm)]).cpu().double()
        flat = world.sum(torch.cat([world.count_once(own[:-1]), own[-1:].square() / world.size]))
        pieces = iter(flat[:-1].split([part.numel() for part in parts]))
        terms, tallies = (
            {name: next(pieces).view(sums[name].shape) for name in sorted(sums)}
            for sums in (self._terms, dense)
        )
        for name in sorted(self._tallies.keys() - dense.keys()):
            tallies[name] = _sum_sparse(self._tallies[name], world)
        return MetricAccumulator(terms, tallies, counts), float(flat[-1].sqrt())


def _sum_sparse(tally: Tensor, world: DistributedContext) -> Tensor:
    """Over the processes, which exchange only the cells that are not zero."""
    tally = tally.coalesce()
    shares = world.all_gather([tally.indices().T.tolist(), world.count_once(tally.values()).tolist()])
    cells = torch.tensor([cell for own, _ in shares for cell in own], dtype=torch.long).view(-1, tally.ndim)
    values = torch.tensor([value for _, own in shares for value in own], dtype=torch.float64)
    return torch.sparse_coo_tensor(cells.T, values, tally.shape, check_invariants=False).coalesce()


def _add(sums: dict[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        sums[name] = sums[name] + value if name in sums else value


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._in_flight: list[tuple[str, Any, Any]] = []

    @contextmanager
    def on_host(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - start

    @contextmanager
    def on_device(self, phase: str) -> Iterator[None]:
        """A GPU runs behind the host, so its phases are timed by events in its own queue."""
        if not self._on_cuda:
            with self.on_host(phase):
                yield
            return
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._in_flight.append((phase, start, end))
        while self._in_flight and self._in_flight[0][2].query():
            phase, start, end = self._in_flight.pop(0)
            self._seconds[phase] += start.elapsed_time(end) / 1000

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)
