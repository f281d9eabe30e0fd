"""A longer context for a model on the transformers backend, whose config holds its rotary positions."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, get_args

from etude.hf.backend.loading import to_hf_config, transformers_errors
from etude.hf.families.converters import FULL, read_rotary, write_rotary
from etude.hf.text_section import text_section
from etude.model.config import TransformerConfig
from etude.model.rotary import RopeType, Rotary


def read_backend_rotary(config: Mapping[str, Any]) -> Rotary | None:
    """Return the rotary positions of the layers without a window, if they are of a type that Etude knows."""
    with transformers_errors():
        text = to_hf_config(config).get_text_config().to_dict()
    parameters = _rope_parameters(text)
    if parameters.get("rope_type") not in get_args(RopeType) or not text.get("max_position_embeddings"):
        return None
    return read_rotary(parameters, text["max_position_embeddings"])


def with_backend_context(config: dict[str, Any], architecture: TransformerConfig) -> dict[str, Any]:
    """Return a config, as `transformers` writes it in full, with the architecture's context and positions."""
    config = deepcopy(config)
    text = text_section(config)
    if architecture.positions == "rotary":
        text["max_position_embeddings"] = architecture.max_positions
        _rope_parameters(text).update(write_rotary(architecture.rotary))
    return config


def _rope_parameters(text_config: Mapping[str, Any]) -> dict[str, Any]:
    parameters = text_config.get("rope_parameters") or {}
    return parameters.get(FULL) or parameters
