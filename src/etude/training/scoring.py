"""From an objective's sums to its loss and metrics, and from those to the choice of the best model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from etude.errors import ConfigError, suggest
from etude.objectives.base import EXPERT_LOAD, Batch, Objective, Tensors
from etude.utils.metrics import Direction, Metric, find_direction, to_cost

_EXPERT_METRICS = (
    Metric("expert_load_max", "lower"),
    Metric("expert_load_min", "higher"),
    Metric("expert_dropped", "lower"),
)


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
    return {**means, "loss": loss, **objective.metrics(means, tallies), **load}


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
    """Return the directions of the objective's declared metrics, and of the experts'."""
    return {metric.name: metric.direction for metric in (*_EXPERT_METRICS, *objective.declared_metrics)}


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
            f"eval.best_by={name} cannot choose the best model: {type(objective).__name__} does not say "
            "which way it gets better. Give the class "
            f'declared_metrics = [Metric("{name.rpartition("/")[2]}", "lower")], or "higher".'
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
