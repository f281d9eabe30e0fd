"""The search for a supernet's best sub-model within a latency budget, by AutoTinyBERT's three methods.

Latency is the time that an encoder takes over one sequence, on one thread of this machine. It is measured for
some shapes, and predicted for the rest.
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
from etude.hf.export_model import sub_model_config
from etude.model.backbone import ModelInput
from etude.model.config import TransformerConfig
from etude.model.layout import Layout
from etude.model.lazy_weights import build_on_meta, initialise, materialize
from etude.model.networks import NativeNetwork, Network
from etude.model.supernet import SearchSpace, Shape
from etude.ops.dispatch import on_one_thread
from etude.utils.rng import Stream

_RUNS = 9
_HELD_OUT_SHARE = 0.2
METHODS = ("random", "fast", "evolutionary")
_WINDOW = 0.85, 1.1  # of the budget, by prediction
_FAST_FFN, _FAST_QKV = (1.6, 1.9), (0.7, 1.0)  # as multiples of the hidden size
_MUTATIONS = ((0.25, 1), (0.5, 1), (0.5, 2), (0.25, 2))  # for each axis: the chance, and the farthest step
_TRIES = 100


def build_timing_model(whole: TransformerConfig, shape: Shape) -> Network:
    """Build a network that is as slow as the sub-model of this shape, but quick to make."""
    network = build_on_meta(NativeNetwork, replace(sub_model_config(whole, shape), vocab_size=1))
    initialise(network, "classic", Stream(0))
    return materialize(network).eval()


@torch.inference_mode()
def milliseconds(networks: Sequence[Network], length: int, rounds: int = 1) -> list[float]:
    """Return each network's median latency, after a run to warm up. They take turns, since speed drifts."""
    inputs = ModelInput(Layout.of([length], causal=False), torch.zeros(length, dtype=torch.int64))
    times = [list[float]() for _ in networks]
    with on_one_thread():
        for _ in range(rounds):
            for network, runs in zip(networks, times, strict=True):
                runs += [_time_once(network, inputs) for _ in range(1 + _RUNS)][1:]
    return [1000 * median(runs) for runs in times]


def _time_once(network: Network, inputs: ModelInput) -> float:
    started = time.perf_counter()
    network.states(inputs, network.architecture.layers)
    return time.perf_counter() - started


@dataclass(frozen=True)
class LatencyPredictor:
    """Predicts latency as a linear function of the sizes of a layer's products and passes."""

    weights: NDArray[np.float64]
    rmse: float  # in milliseconds, on shapes that it was not fitted to
    relative_error: float  # the mean, on those

    @classmethod
    def fitted(cls, shapes: Sequence[Shape], measured: Sequence[float]) -> "LatencyPredictor":
        """Fit the predictor by relative error to most of the measurements, and test it on the rest."""
        features, times = _features(shapes), np.array(measured)
        fit = len(times) - int(_HELD_OUT_SHARE * len(times))
        scaled = features[:fit] / times[:fit, None]
        units = scaled.max(axis=0)
        weights = np.linalg.lstsq(scaled / units, np.ones(fit), rcond=None)[0] / units
        tested = slice(fit if fit < len(times) else 0, None)
        errors = (features @ weights - times)[tested]
        return cls(weights, float(np.sqrt(np.mean(errors**2))), float(np.mean(abs(errors) / times[tested])))

    def __call__(self, shapes: Any) -> NDArray[np.float64]:
        """Return the milliseconds of each shape, given as a `Shape` or as a row of an array."""
        return _features(shapes) @ self.weights


def _features(shapes: Any) -> NDArray[np.float64]:
    layers, hidden, ffn, heads, qkv = np.array(shapes, dtype=np.float64).T
    each_layer = (1, hidden, ffn, heads, qkv, hidden * ffn, hidden * qkv)
    return np.stack([np.ones_like(layers), *(layers * size for size in each_layer)], axis=1)


@dataclass(frozen=True)
class Strategy:
    """How to search: the method, how many shapes to try, and the seed."""

    method: str
    candidates: int  # in a generation
    generations: int
    seed: int


def shapes_within_budget(
    space: SearchSpace, predictor: LatencyPredictor, budget: float, method: str
) -> list[Shape]:
    """Return the shapes predicted to take about as long as is allowed, or if all are faster, the slowest."""
    shapes = space.all_shapes()
    times = predictor(shapes)
    if times.min() > _WINDOW[1] * budget:
        raise ConfigError(
            f"The budget is {budget:.3g} ms, but the smallest sub-model takes about {times.min():.3g}."
        )
    allowed = times <= _WINDOW[1] * budget
    if method == "fast":
        for column, (least, most) in ((2, _FAST_FFN), (4, _FAST_QKV)):
            hidden, size = shapes[:, 1], shapes[:, column]
            allowed &= (least * hidden <= size) & (size <= most * hidden)
        if not allowed.any():
            raise ConfigError(
                "No sub-model within the budget has the fast method's proportions. Try another method."
            )
    allowed &= times >= _WINDOW[0] * min(budget, times[allowed].max())
    return [Shape(*sizes) for sizes in shapes[allowed].tolist()]


def explore(
    space: SearchSpace, allowed: list[Shape], strategy: Strategy, fitness: Callable[[Shape], float]
) -> dict[Shape, float]:
    """Search the allowed shapes, and return each one that was tried with its fitness. Higher is better."""
    random = Stream(strategy.seed).fork("search").generator()
    tried, unseen = dict[Shape, float](), set(allowed)
    at_random = (allowed[index] for index in random.permutation(len(allowed)) if allowed[index] in unseen)
    for _ in range(strategy.generations if strategy.method == "evolutionary" else 1):
        parents = sorted(tried, key=lambda shape: -tried[shape])[: strategy.candidates]
        odds = np.array([tried[parent] - tried[parents[-1]] for parent in parents]) + 1e-12
        for _ in range(min(strategy.candidates, len(unseen))):
            tries = range(_TRIES if parents and random.random() < 0.5 else 0)
            drawn = (parents[random.choice(len(parents), p=odds / odds.sum())] for _ in tries)
            mutants = (_mutate(space, parent, random) for parent in drawn)
            shape = next((mutant for mutant in mutants if mutant in unseen), None) or next(at_random)
            unseen.remove(shape)
            tried[shape] = fitness(shape)
    return tried


def _mutate(space: SearchSpace, parent: Shape, random: np.random.Generator) -> Shape:
    place = space.indices(parent)
    for index, (chance, farthest) in enumerate(_MUTATIONS):
        if random.random() < chance:
            moved = place[index] + int(random.integers(-farthest, farthest + 1))
            place[index] = min(max(moved, 0), len(space.axes[index]) - 1)
    return space.at(place)
