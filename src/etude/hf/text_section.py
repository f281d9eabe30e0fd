"""The part of a `transformers` config that describes the text model, which a multimodal model nests."""

from collections.abc import Mapping
from typing import Any

_SECTION = "text_config"


def text_section(config: Mapping[str, Any]) -> Any:
    """Return the text model's fields: their own section, or else the whole config. Neither is a copy."""
    return config.get(_SECTION) or config


def with_text_section(config: Mapping[str, Any], text: dict[str, Any]) -> dict[str, Any]:
    """Return the config with `text` in place of what `text_section` returns."""
    return {**config, _SECTION: text} if config.get(_SECTION) else text
