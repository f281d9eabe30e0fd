"""Making a model read further than it was trained to: `model.max_positions` and the `model.rope_` keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from etude.config.schema import ModelConfig
from etude.config.settings import build_config
from etude.errors import ConfigError
from etude.model.config import TransformerConfig
from etude.model.networks import NativeNetwork, Network
from etude.utils.logging import logger


def context_defaults(model: ModelConfig, before: TransformerConfig, earlier: ModelConfig) -> dict[str, float]:
    """Return the keys that follow from those in which `model` differs from `earlier`, which made `before`.

    A longer context stretches rotary positions as far, unless they get a new base, and the other way round.
    """
    factor = earlier.rope_factor or 1
    if model.max_positions in (None, before.context):
        stretched = round(before.context * (model.rope_factor or factor) / factor)
        return {"model.max_positions": stretched} if stretched > before.context else {}
    assert model.max_positions
    if model.max_positions < before.context:
        raise ConfigError(
            f"model.max_positions={model.max_positions}, but the model already reads {before.context:,} "
            "tokens. To train on shorter sequences, set data.seq_len."
        )
    is_chosen = (model.rope_theta, model.rope_factor) != (earlier.rope_theta, earlier.rope_factor)
    growth = model.max_positions / max(before.context, before.rotary.yarn_reach)
    if is_chosen or growth <= 1 or not _meets_new_distances(before):
        return {}
    return {"model.rope_factor": factor * growth}


def _meets_new_distances(architecture: TransformerConfig) -> bool:
    """Return whether a longer context shows a rotary layer distances that no window has kept it from."""
    layers = filter(architecture.rotary_of, range(architecture.layers))
    windows = (
        [architecture.window_of(layer) for layer in layers] if architecture.positions == "rotary" else []
    )
    return any(window is None or window > architecture.context for window in windows)


def with_context_options(architecture: TransformerConfig, model: ModelConfig) -> TransformerConfig:
    """Apply the keys. Windowed layers are not stretched, and keep any base of their own."""
    context, rotary = model.max_positions or architecture.context, architecture.rotary
    for key in ("rope_theta", "rope_factor"):
        if getattr(model, key) and architecture.positions != "rotary":
            raise ConfigError(f"model.{key} is for rotary positions, which this model lacks.")
    window_rotary = architecture.window_rotary
    if model.rope_theta:
        # Where both kinds of layer share one base, as in OLMo 3, both get the new one.
        if window_rotary and window_rotary.rope_theta == rotary.rope_theta:
            window_rotary = replace(window_rotary, rope_theta=model.rope_theta)
        rotary = replace(rotary, rope_theta=model.rope_theta)
    if model.rope_factor and model.rope_factor > 1:
        if model.rope_factor > context / 2:
            raise ConfigError(
                f"model.rope_factor={model.rope_factor:g} is too much for {context:,} positions."
            )
        # A model that was built from these very keys has the new context already.
        original = (
            architecture.context if context > architecture.context else round(context / model.rope_factor)
        )
        rotary = rotary.stretched(model.rope_factor, original)
    max_positions = context + architecture.positions_after + 1
    return replace(architecture, max_positions=max_positions, rotary=rotary, window_rotary=window_rotary)


@contextmanager
def lengthened(
    network: Network, context: int | None, rope_theta: float | None = None, rope_factor: float | None = None
) -> Iterator[None]:
    """Within the block, let a rotary network read at least `context` tokens, with no training."""
    own = network.architecture
    longer = context if context and context > own.context else None
    if not (longer or rope_theta or rope_factor):
        yield
        return
    if not isinstance(network, NativeNetwork) or own.positions != "rotary" or own.rotary.switches_at:
        raise ConfigError(
            f"The model reads at most {own.context:,} tokens, and its positions cannot be stretched as it is "
            "scored. Fine-tune it with a larger model.max_positions."
        )
    keys = {"model.max_positions": longer, "model.rope_theta": rope_theta, "model.rope_factor": rope_factor}
    model = build_config(keys | context_defaults(build_config(keys).model, own, ModelConfig())).model
    if longer:
        how = (
            f", with its positions stretched {model.rope_factor:g} times"
            if (model.rope_factor or 1) > 1
            else ""
        )
        logger.info(f"Reading {longer:,} tokens at once where the model was trained on {own.context:,}{how}")
    network.architecture = network.transformer.architecture = with_context_options(own, model)
    try:
        yield
    finally:
        network.architecture = network.transformer.architecture = own


def repeat_positions(embedding: Tensor, first: int, rows: int) -> Tensor:
    """Grow an embedding of learned positions to `rows` by repeating those from `first` on, as Longformer did.

    A short text reads as it did, and in a long one most tokens have neighbours at the offsets they know.
    """
    new = torch.arange(len(embedding), rows)
    return torch.cat([embedding, embedding[first + (new - first) % (len(embedding) - first)]])
