"""From the `model` keys about experts to an architecture."""

from dataclasses import replace

from etude.config.schema import ModelConfig
from etude.errors import ConfigError
from etude.model.architecture import Architecture


def with_expert_options(architecture: Architecture, model: ModelConfig) -> Architecture:
    """A model that has experts already keeps them as they are, but for how many a token goes to."""
    if architecture.experts:
        for option in ("experts", "expert_every"):
            if (asked := getattr(model, option)) not in (None, own := getattr(architecture, option)):
                raise ConfigError(
                    f"model.{option}={asked}, but model.pretrained has {own}. Leave the key out."
                )
    experts = architecture.experts or model.experts
    if not experts:
        for option in ("experts_per_token", "expert_every", "expert_capacity"):
            if getattr(model, option):
                raise ConfigError(f"model.{option} is for a mixture of experts. Set model.experts too.")
        return architecture
    per_token = model.experts_per_token or min(experts, architecture.experts_per_token)
    every = model.expert_every or architecture.expert_every
    if per_token > experts:
        raise ConfigError(f"model.experts_per_token={per_token}, but there are only {experts} experts.")
    if every > architecture.layers:
        raise ConfigError(f"model.expert_every={every}, but the model has only {architecture.layers} layers.")
    return replace(
        architecture,
        experts=experts,
        experts_per_token=per_token,
        expert_every=every,
        expert_capacity=model.expert_capacity or 0.0,
    )
