"""AutoTinyBERT's three ways to look for the best shape within a budget. Each is a function of its scores."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from etude.errors import ConfigError
from etude.evaluation.latency import Predictor
from etude.model.shapes import Shape, Space
from etude.randomness import Stream

METHODS = ("random", "fast", "evolutionary")
_WINDOW = 0.85, 1.1  # of the budget, by prediction
_FAST_FFN, _FAST_QKV = (1.6, 1.9), (0.7, 1.0)  # as multiples of the width
_MUTATIONS = ((0.25, 1), (0.5, 1), (0.5, 2), (0.25, 2))  # for each axis: the chance, and the farthest step
_TRIES = 100


@dataclass(frozen=True)
class Strategy:
    method: str
    candidates: int  # in a generation
    generations: int
    seed: int


def within_budget(space: Space, predictor: Predictor, budget: float, method: str) -> list[Shape]:
    """Those predicted to take about as long as is allowed; or if all are faster, the slowest."""
    shapes = space.every()
    times = predictor(shapes)
    if times.min() > _WINDOW[1] * budget:
        raise ConfigError(
            f"The budget is {budget:.3g} ms, but the smallest sub-model takes about {times.min():.3g}."
        )
    allowed = times <= _WINDOW[1] * budget
    if method == "fast":
        for column, (least, most) in ((2, _FAST_FFN), (4, _FAST_QKV)):
            allowed &= (least * shapes[:, 1] <= shapes[:, column]) & (
                shapes[:, column] <= most * shapes[:, 1]
            )
        if not allowed.any():
            raise ConfigError(
                "No sub-model within the budget has the fast method's proportions. Try another method."
            )
    allowed &= times >= _WINDOW[0] * min(budget, times[allowed].max())
    return [Shape(*sizes) for sizes in shapes[allowed].tolist()]


def explore(
    space: Space, allowed: list[Shape], plan: Strategy, fitness: Callable[[Shape], float]
) -> dict[Shape, float]:
    """Each shape that was tried, once, with its fitness. More is better."""
    random, tried, unseen = Stream(plan.seed).fork("search").generator(), dict[Shape, float](), set(allowed)
    at_random = (allowed[index] for index in random.permutation(len(allowed)) if allowed[index] in unseen)
    for _ in range(plan.generations if plan.method == "evolutionary" else 1):
        parents = sorted(tried, key=lambda shape: -tried[shape])[: plan.candidates]
        odds = np.array([tried[parent] - tried[parents[-1]] for parent in parents]) + 1e-12
        for _ in range(min(plan.candidates, len(unseen))):
            tries = range(_TRIES if parents and random.random() < 0.5 else 0)
            mutants = (
                _mutant(space, parents[random.choice(len(parents), p=odds / odds.sum())], random)
                for _ in tries
            )
            shape = next((mutant for mutant in mutants if mutant in unseen), None) or next(at_random)
            unseen.remove(shape)
            tried[shape] = fitness(shape)
    return tried


def _mutant(space: Space, parent: Shape, random: np.random.Generator) -> Shape:
    place = space.place_of(parent)
    for index, (chance, farthest) in enumerate(_MUTATIONS):
        if random.random() < chance:
            moved = place[index] + int(random.integers(-farthest, farthest + 1))
            place[index] = min(max(moved, 0), len(space.axes[index]) - 1)
    return space.at(place)
