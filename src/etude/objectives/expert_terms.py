"""The losses and figures that a network with experts adds to any objective's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.config.schema import ModelConfig
from etude.model.experts import Routing

LOAD = "expert_load"


def expert_weights(model: ModelConfig) -> dict[str, float]:
    return {"balance_loss": model.balance_weight, "z_loss": model.z_loss_weight}


def expert_terms(routings: Sequence[Routing]) -> tuple[dict[str, Tensor], Tensor]:
    """Summed over the tokens and averaged over the layers; and the load, [layers, experts + 1]."""
    balance, z, load = map(torch.stack, zip(*routings, strict=True))
    return {"balance_loss": balance.mean(), "z_loss": z.mean()}, load


def load_figures(load: Tensor) -> dict[str, float]:
    """The busiest and the idlest expert of any layer, as multiples of an even share."""
    chosen, dropped = load[:, :-1], load[:, -1]
    shares = chosen / chosen.mean(dim=1, keepdim=True)
    return {
        f"{LOAD}_max": float(shares.max()),
        f"{LOAD}_min": float(shares.min()),
        "expert_dropped": float(dropped.sum() / chosen.sum()),
    }
