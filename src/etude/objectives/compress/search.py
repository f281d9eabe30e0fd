"""AutoTinyBERT's three ways to look for the best shape within a budget. Each is a function of its scores.

How long an encoder takes over one sequence on one thread of this machine, measured and predicted.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from etude.errors import ConfigError
from etude.hf.convert import shaped
from etude.model.config import TransformerConfig
from etude.model.initialize import initialise
from etude.model.inputs import ModelInput
from etude.model.layout import Layout
from etude.model.lazy_weights import build_on_meta, filled
from etude.model.networks import NativeNetwork, Network
from etude.model.supernet import SearchSpace, Shape
from etude.utils.rng import Stream

_RUNS = 9
_HELD_OUT_SHARE = 0.2


def build_timing_model(whole: TransformerConfig, shape: Shape) -> Network:
    """As slow as a sub-model, and quick to make."""
    network = build_on_meta(NativeNetwork, replace(shaped(whole, shape), vocab_size=1))
    initialise(network, "classic", Stream(0))
    return filled(network).eval()


@torch.inference_mode()
def milliseconds(networks: Sequence[Network], length: int, rounds: int = 1) -> list[float]:
    """The median of each one's runs, after one to warm up. They take turns, since speed drifts."""
    inputs = ModelInput(Layout.of([length], causal=False), torch.zeros(length, dtype=torch.int64), None, None)
    times, threads = [list[float]() for _ in networks], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(rounds):
            for network, own in zip(networks, times, strict=True):
                own += [_timed(network, inputs) for _ in range(1 + _RUNS)][1:]
    finally:
        torch.set_num_threads(threads)
    return [1000 * median(own) for own in times]


def _timed(network: Network, inputs: ModelInput) -> float:
    started = time.perf_counter()
    network.states(inputs, network.architecture.layers)
    return time.perf_counter() - started


@dataclass(frozen=True)
class LatencyPredictor:
    """Linear in the sizes of a layer's products and passes. It is fitted to relative errors."""

    weights: NDArray[np.float64]
    rmse: float  # in milliseconds, on shapes that it was not fitted to
    relative_error: float  # the mean, on those

    @classmethod
    def fitted(cls, shapes: Sequence[Shape], measured: Sequence[float]) -> "LatencyPredictor":
        features, times = _features(shapes), np.array(measured)
        fit = len(times) - int(_HELD_OUT_SHARE * len(times))
        scaled = features[:fit] / times[:fit, None]
        units = scaled.max(axis=0)
        weights = np.linalg.lstsq(scaled / units, np.ones(fit), rcond=None)[0] / units
        errors = (features @ weights - times)[fit:] if fit < len(times) else features @ weights - times
        return cls(
            weights, float(np.sqrt(np.mean(errors**2))), float(np.mean(abs(errors) / times[-len(errors) :]))
        )

    def __call__(self, shapes: Any) -> NDArray[np.float64]:
        """Of shapes, or of an array with a row for each."""
        return _features(shapes) @ self.weights


def _features(shapes: Any) -> NDArray[np.float64]:
    layers, hidden, ffn, heads, qkv = np.array(shapes, dtype=np.float64).T
    each_layer = (1, hidden, ffn, heads, qkv, hidden * ffn, hidden * qkv)
    return np.stack([np.ones_like(layers), *(layers * size for size in each_layer)], axis=1)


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


def shapes_within_budget(
    space: SearchSpace, predictor: LatencyPredictor, budget: float, method: str
) -> list[Shape]:
    """Those predicted to take about as long as is allowed; or if all are faster, the slowest."""
    shapes = space.all_shapes()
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
    space: SearchSpace, allowed: list[Shape], plan: Strategy, fitness: Callable[[Shape], float]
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


def _mutant(space: SearchSpace, parent: Shape, random: np.random.Generator) -> Shape:
    place = space.indices(parent)
    for index, (chance, farthest) in enumerate(_MUTATIONS):
        if random.random() < chance:
            moved = place[index] + int(random.integers(-farthest, farthest + 1))
            place[index] = min(max(moved, 0), len(space.axes[index]) - 1)
    return space.at(place)
