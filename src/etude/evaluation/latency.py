"""How long an encoder takes over one sequence on one thread of this machine, measured and predicted."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from etude.hub.sub_models import shaped
from etude.model.architecture import Architecture
from etude.model.deferred import filled, unfilled
from etude.model.initialise import initialise
from etude.model.inputs import Inputs
from etude.model.layout import Layout
from etude.model.networks import Network, OwnNetwork
from etude.model.shapes import Shape
from etude.randomness import Stream

_RUNS = 9
_HELD_OUT_SHARE = 0.2


def stand_in(whole: Architecture, shape: Shape) -> Network:
    """As slow as a sub-model, and quick to make."""
    network = unfilled(OwnNetwork, replace(shaped(whole, shape), vocab_size=1))
    initialise(network, "classic", Stream(0))
    return filled(network).eval()


@torch.inference_mode()
def milliseconds(networks: Sequence[Network], length: int, rounds: int = 1) -> list[float]:
    """The median of each one's runs, after one to warm up. They take turns, since speed drifts."""
    inputs = Inputs(Layout.of([length], causal=False), torch.zeros(length, dtype=torch.int64), None, None)
    times, threads = [list[float]() for _ in networks], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(rounds):
            for network, own in zip(networks, times, strict=True):
                own += [_timed(network, inputs) for _ in range(1 + _RUNS)][1:]
    finally:
        torch.set_num_threads(threads)
    return [1000 * median(own) for own in times]


def _timed(network: Network, inputs: Inputs) -> float:
    started = time.perf_counter()
    network.states(inputs, network.architecture.layers)
    return time.perf_counter() - started


@dataclass(frozen=True)
class Predictor:
    """Linear in the sizes of a layer's products and passes. It is fitted to relative errors."""

    weights: NDArray[np.float64]
    rmse: float  # in milliseconds, on shapes that it was not fitted to
    relative_error: float  # the mean, on those

    @classmethod
    def fitted(cls, shapes: Sequence[Shape], measured: Sequence[float]) -> "Predictor":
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
