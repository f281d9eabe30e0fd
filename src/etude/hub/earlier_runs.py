"""Runs whose record has no inheritance, which began when Etude read fewer of a config's fields."""

from collections.abc import Mapping
from typing import Any

from etude.config.schema import ModelConfig
from etude.hub.adapter_config import ADAPTER, INHERITANCE, is_multimodal
from etude.hub.families import FAMILIES

_UNREAD = (
    "is_causal",
    "layer_types",
    "per_layer_config",
    "partial_rotary_factor",
    "token_classification_bias",
)


def as_first_read(saved_configs: Mapping[str, Any], model: ModelConfig) -> dict[str, Any]:
    """A record's `saved_configs`, with that of `model.pretrained` describing what the checkpoints hold."""
    name = model.pretrained or ""
    config = saved_configs.get(name)
    if not isinstance(config, dict) or INHERITANCE in config or not isinstance(config.get("model_type"), str):
        return dict(saved_configs)
    if model.family != ADAPTER and config["model_type"] in FAMILIES:
        config = {field: value for field, value in config.items() if field not in _UNREAD}
        if isinstance(rope := config.get("rope_parameters"), dict):
            config["rope_parameters"] = {key: rope[key] for key in ("rope_type", "rope_theta") if key in rope}
    elif is_multimodal(config):  # it was built as its type's causal class, which may be the text model alone
        config = config | {"architectures": None}
    return {**saved_configs, name: config}
