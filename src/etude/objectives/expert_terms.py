"""The losses and figures that a network with experts adds to any objective's."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from etude.config.schema import ModelConfig
from etude.model.backbone import collect_aux_losses
from etude.model.transformer import Transformer
from etude.utils.metrics import Direction

T = TypeVar("T")
LOAD = "expert_load"
EXPERT_DIRECTIONS: dict[str, Direction] = {
    "balance_loss": "lower",
    "z_loss": "lower",
    f"{LOAD}_max": "lower",
    f"{LOAD}_min": "higher",
    "expert_dropped": "lower",
}


class ExpertTerms:
    """Of the transformers with experts among those being `trained`. With none, it adds nothing."""

    def __init__(self, trained: Iterable[nn.Module], config: ModelConfig) -> None:
        self._routed = [own for own in trained if isinstance(own, Transformer) and own.architecture.experts]
        weights = {"balance_loss": config.balance_weight, "z_loss": config.z_loss_weight}
        self.weights = weights if self._routed else {}

    def run(self, forward: Callable[[], T]) -> tuple[T, dict[str, Tensor], dict[str, Tensor]]:
        """Call `forward`, and return its result with the terms and the tallies of the routers that it ran.

        The terms are summed over the tokens and averaged over the layers. The load is [layers, experts + 1].
        """
        with collect_aux_losses(self._routed) as collected:
            result = forward()
        layers = [layer for transformer in self._routed for layer in collected[transformer]]
        if not layers:
            return result, {}, {}
        balance, z, load = map(torch.stack, zip(*layers, strict=True))
        return result, {"balance_loss": balance.mean(), "z_loss": z.mean()}, {LOAD: load}


def load_figures(load: Tensor) -> dict[str, float]:
    """The busiest and the idlest expert of any layer, as multiples of an even share."""
    chosen, dropped = load[:, :-1], load[:, -1]
    shares = chosen / chosen.mean(dim=1, keepdim=True)
    return {
        f"{LOAD}_max": float(shares.max()),
        f"{LOAD}_min": float(shares.min()),
        "expert_dropped": float(dropped.sum() / chosen.sum()),
    }
