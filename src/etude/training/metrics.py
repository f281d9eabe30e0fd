"""The metrics of training: their sums over micro-batches, batches and ranks, and their standard errors.

From the sums follow the loss, the objective's metrics and the choice of the best model. `Stopwatch` times a
step.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from etude.distributed.context import DistributedContext
from etude.errors import ConfigError, suggest
from etude.evaluation.result import EvalResult
from etude.objectives.base import EXPERT_LOAD, Batch, Objective, Output, Tensors
from etude.utils.metrics import Direction, Metric, find_direction, to_cost
from etude.utils.summary import Spread

_MIN_PARTS, _MAX_PARTS = 3, 20  # of a jackknife
_EXPERT_METRICS = (
    Metric("expert_load_max", "lower"),
    Metric("expert_load_min", "higher"),
    Metric("expert_dropped", "lower"),
)


@dataclass
class MetricAccumulator:
    """The sums that metrics are computed from, over all ranks, in host memory and double precision."""

    terms: dict[str, Tensor] = field(default_factory=dict)
    tallies: dict[str, Tensor] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    tokens: float = 0

    def merge(self, other: "MetricAccumulator") -> None:
        """Add another's sums to these."""
        _add(self.terms, other.terms)
        _add(self.tallies, other.tallies)
        self.counts.update(other.counts)
        self.tokens += other.tokens

    def scaled(self, factor: float) -> "MetricAccumulator":
        """Return the sums as if each example had been scored `factor` times."""
        terms = {name: total * factor for name, total in self.terms.items()}
        tallies = {name: total * factor for name, total in self.tallies.items()}
        counts = {name: count * factor for name, count in self.counts.items()}
        return MetricAccumulator(terms, tallies, Counter(counts), self.tokens * factor)

    def without(self, part: "MetricAccumulator") -> "MetricAccumulator":
        """Return the sums as if `part` had not been merged."""
        terms, tallies = (
            {name: total - own[name] if name in own else total for name, total in sums.items()}
            for sums, own in ((self.terms, part.terms), (self.tallies, part.tallies))
        )
        return MetricAccumulator(terms, tallies, self.counts - part.counts, self.tokens - part.tokens)

    def compute(self, objective: Objective[Any, Any]) -> dict[str, float]:
        """Return the objective's metrics. A loss term that counted nothing is left out: it is not a zero."""
        means = {name: float(total) / (self.counts[name] or 1) for name, total in self.terms.items()}
        absent = {name for name in means if not self.counts[name] and name != "loss"}
        metrics = compute_metrics(objective, means, self.tallies)
        return {name: value for name, value in metrics.items() if name not in absent}


class DeviceSums:
    """Adds up the outputs of this rank's micro-batches without waiting for the device."""

    def __init__(self) -> None:
        self._terms: dict[str, Tensor] = {}
        self._tallies: dict[str, Tensor] = {}

    def add(self, output: Output, weight: float) -> None:
        """Add a micro-batch's loss terms and tallies, times `weight`."""
        for sums, values in ((self._terms, output.terms), (self._tallies, output.tallies)):
            _add(sums, {name: value.detach().float() * weight for name, value in values.items()})

    def all_reduce(
        self,
        context: DistributedContext,
        counts: Counter[str],
        norm: Tensor | None = None,
        others: Sequence[float] = (),
    ) -> tuple[MetricAccumulator, float, list[float]]:
        """Return the sums over all ranks, the root mean square of their `norm`s, and the sums of `others`.

        Everything travels in one tensor, so this is a step's only wait for the device.
        """
        dense = {name: tally for name, tally in self._tallies.items() if not tally.is_sparse}
        parts = [sums[name] for sums in (self._terms, dense) for name in sorted(sums)]
        norm = parts[0].new_zeros(()) if norm is None else norm.to(parts[0].device)
        local = torch.cat([part.flatten() for part in (*parts, norm)])
        local = (local if local.is_cuda and context.world_size > 1 else local.cpu()).double()
        own = [context.zero_on_duplicates(local[:-1]), local[-1:].square() / context.world_size]
        own.append(torch.tensor(others, dtype=torch.float64).to(local.device, non_blocking=True))
        flat, square, totals = context.sum_to_host(torch.cat(own)).split([len(each) for each in own])
        pieces = iter(flat.split([part.numel() for part in parts]))
        terms = {name: next(pieces).view(self._terms[name].shape) for name in sorted(self._terms)}
        tallies = {name: next(pieces).view(dense[name].shape) for name in sorted(dense)}
        for name in sorted(self._tallies.keys() - dense.keys()):
            tallies[name] = _all_reduce_sparse(self._tallies[name], context)
        return MetricAccumulator(terms, tallies, counts), float(square.sqrt()), totals.tolist()


class Jackknife:
    """The sums of held-out batches, in total and in parts.

    How a metric moves when each part is left out in turn gives its standard error.
    """

    def __init__(self) -> None:
        self.total = MetricAccumulator()
        self._parts: list[MetricAccumulator] = []
        self._added = 0

    def add(self, batch: MetricAccumulator) -> None:
        """Add one batch's sums."""
        self.total.merge(batch)
        self._add_to_next_part(batch)

    @classmethod
    def mix(cls, sources: Mapping[str, "Jackknife"], weights: Mapping[str, float] | None) -> "Jackknife":
        """Return the sources together. With `weights`, each is scaled to that share of the tokens."""
        mixture, tokens = cls(), sum(source.total.tokens for source in sources.values())
        for name, source in sources.items():
            factor = 1.0
            if weights and source.total.tokens:
                factor = weights[name] / sum(weights[each] for each in sources) * tokens / source.total.tokens
            mixture.total.merge(source.total.scaled(factor))
            for part in source._parts:
                mixture._add_to_next_part(part.scaled(factor))
        return mixture

    def spreads(self, objective: Objective[Any, Any]) -> dict[str, Spread]:
        """Return each metric's standard error, or none if there were too few batches."""
        count, spreads = len(self._parts), dict[str, Spread]()
        if count < _MIN_PARTS:
            return spreads
        with suppress(ArithmeticError):  # a metric may not exist without one of the parts
            rests = [self.total.without(part).compute(objective) for part in self._parts]
            for name in rests[0]:
                values = [rest.get(name, math.nan) for rest in rests]
                mean = sum(values) / count
                stderr = math.sqrt(sum((value - mean) ** 2 for value in values) * (count - 1) / count)
                if isinstance(values[0], float) and math.isfinite(stderr):
                    spreads[name] = Spread(stderr, count)
        return spreads

    def _add_to_next_part(self, sums: MetricAccumulator) -> None:
        """Add to each part in turn, since neighbouring batches are alike."""
        if self._added < _MAX_PARTS:
            self._parts.append(MetricAccumulator())
        self._parts[self._added % _MAX_PARTS].merge(sums)
        self._added += 1


def combine_sources(
    objective: Objective[Any, Any], sources: Mapping[str, Jackknife], weights: Mapping[str, float] | None
) -> EvalResult:
    """Return the results over all the sources and, if there are several, for each as `source/metric`.

    Only scores are weighted. Details, and metrics that count something, are of the examples as they are.
    """
    pooled, weighted = Jackknife.mix(sources, None).total, Jackknife.mix(sources, weights)
    metrics = weighted.total.compute(objective)
    if weights:
        directions, counted = find_directions(objective, metrics), pooled.compute(objective)
        metrics |= {name: value for name, value in counted.items() if directions.get(name) == "neither"}
    if len(sources) > 1:
        for name, source in sources.items():
            metrics |= prefix_keys(name, source.total.compute(objective))
    return EvalResult(metrics, objective.details(pooled.tallies), spreads=weighted.spreads(objective))


def prefix_keys(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values under keys such as `valid/loss`."""
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _all_reduce_sparse(tally: Tensor, context: DistributedContext) -> Tensor:
    """Sum a sparse tally over the ranks, which exchange only the cells that are not zero."""
    tally = tally.coalesce()
    parts = context.all_gather(
        [tally.indices().T.tolist(), context.zero_on_duplicates(tally.values()).tolist()]
    )
    cells = torch.tensor([cell for own, _ in parts for cell in own], dtype=torch.long).view(-1, tally.ndim)
    values = torch.tensor([value for _, own in parts for value in own], dtype=torch.float64)
    return torch.sparse_coo_tensor(cells.T, values, tally.shape, check_invariants=False).coalesce()


def _add(sums: dict[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        sums[name] = sums[name] + value if name in sums else value


class Stopwatch:
    """Adds up the seconds that each part of a step takes, without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._in_flight: list[tuple[str, Any, Any]] = []

    @contextmanager
    def on_host(self, part: str) -> Iterator[None]:
        """Time the block by the host's clock."""
        start = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - start

    @contextmanager
    def on_device(self, part: str) -> Iterator[None]:
        """Time the block's work on the device. A GPU runs behind the host, so it is timed by CUDA events."""
        if not self._on_cuda:
            with self.on_host(part):
                yield
            return
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._in_flight.append((part, start, end))
        while self._in_flight and self._in_flight[0][2].query():
            part, start, end = self._in_flight.pop(0)
            self._seconds[part] += start.elapsed_time(end) / 1000

    def take(self) -> dict[str, float]:
        """Return the seconds of each part since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)


def term_counts(objective: Objective[Any, Any], batch: Batch) -> Mapping[str, float]:
    """Return how many things each loss term sums over in a batch, the routers' terms included."""
    return {**batch.counts, **dict.fromkeys(_router_weights(objective), batch.tokens)}


def term_weight(objective: Objective[Any, Any], term: str) -> float:
    """Return the weight of a term in the loss."""
    return objective.term_weights.get(term, _router_weights(objective).get(term, 1.0))


def compute_metrics(
    objective: Objective[Any, Any], means: Mapping[str, float], tallies: Tensors
) -> dict[str, float]:
    """Return each term's mean, the loss, and the objective's own metrics.

    `loss` leaves out the routers' terms, so that it compares with a dense model's.
    """
    routers, tallies = _router_weights(objective), dict(tallies)
    loss = sum(term_weight(objective, name) * mean for name, mean in means.items() if name not in routers)
    load = _expert_load_metrics(tallies.pop(EXPERT_LOAD)) if EXPERT_LOAD in tallies else {}
    own: Mapping[str, Any] = objective.metrics(means, tallies)
    numbers = {name: value.item() if isinstance(value, Tensor) else value for name, value in own.items()}
    return {**means, "loss": loss, **numbers, **load}


def score_answers(objective: Objective[Any, Any], answers: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return the metrics that are functions of all of a split's answers."""
    functions = {metric.name: metric.from_answers for metric in objective.declared_metrics}
    if any(functions.values()) and not answers:
        raise ConfigError(
            f"{type(objective).__name__} has a metric with from_answers, but gave no answers. "
            "Set predicts = True, and return Output.answers from forward."
        )
    return {name: float(function(answers)) for name, function in functions.items() if function}


def declared_directions(objective: Objective[Any, Any]) -> dict[str, Direction]:
    """Return the directions of the objective's declared metrics, of the experts', and of the user's."""
    config = objective.setup.config.eval
    directions = {metric.name: metric.direction for metric in (*_EXPERT_METRICS, *objective.declared_metrics)}
    if config.direction:
        directions[deciding_metric(objective).rpartition("/")[2]] = config.direction
    return directions


def find_directions(objective: Objective[Any, Any], keys: Iterable[str]) -> dict[str, Direction]:
    """Return the direction of each of these metrics, leaving out those whose direction is unknown."""
    declared = declared_directions(objective)
    found = {key: find_direction(key, declared) for key in keys}
    return {key: direction for key, direction in found.items() if direction is not None}


def deciding_metric(objective: Objective[Any, Any]) -> str:
    """Return the validation metric that chooses the best model: the user's, or else the objective's."""
    config = objective.setup.config
    return (config.eval.best_by or objective.best_by).removeprefix("valid/")


def validation_cost(objective: Objective[Any, Any], metrics: Mapping[str, float]) -> tuple[float, float]:
    """Return a key that is lowest for the best model.

    The loss breaks a tie. A metric that is not a number is worse than any that is.
    """
    name = deciding_metric(objective)
    if name not in metrics:
        raise ConfigError(f"eval.best_by={name} is not a validation metric. {suggest(name, metrics)}")
    direction = find_direction(name, declared_directions(objective))
    if direction is None:
        raise ConfigError(
            f"eval.best_by={name} cannot choose the best model, since nothing says which way it gets better. "
            "Set eval.direction=higher or lower. An objective of your own can say so for all its runs, with "
            f'declared_metrics = [Metric("{name.rpartition("/")[2]}", "lower")].'
        )
    if direction == "neither":
        raise ConfigError(f"eval.best_by={name} describes a run, and is neither better high nor low.")
    cost = to_cost(metrics[name], direction) + 1e-9 * metrics["loss"]  # equal but for rounding is a tie
    return math.inf if math.isnan(cost) else cost, metrics["loss"]


def has_baseline(objective: Objective[Any, Any]) -> bool:
    """Return whether the objective has a `baseline_output` that belongs to its `forward`.

    A subclass with a `forward` of its own may have other terms and tallies than its base's baseline gives,
    so it has no baseline unless it defines one too.
    """
    for owner in type(objective).__mro__:
        if "baseline_output" in vars(owner) or "forward" in vars(owner):
            return "baseline_output" in vars(owner)
    return False


def _router_weights(objective: Objective[Any, Any]) -> dict[str, float]:
    config = objective.setup.config
    weights = {"balance_loss": config.model.balance_weight, "z_loss": config.model.z_loss_weight}
    return weights if objective.expert_backbones else {}


def _expert_load_metrics(load: Tensor) -> dict[str, float]:
    """Return the busiest and the idlest expert's load in any layer, as multiples of an even share."""
    chosen, dropped = load[:, :-1], load[:, -1]
    shares = chosen / chosen.mean(dim=1, keepdim=True)
    return {
        "expert_load_max": float(shares.max()),
        "expert_load_min": float(shares.min()),
        "expert_dropped": float(dropped.sum() / chosen.sum()),
    }
