"""Families whose text model is one part of a larger one, which also reads images.

Etude runs and trains the text model. The other parts' weights pass from the base to the export untouched.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from etude.config.settings import validate_stored
from etude.hf.families.base import FOLDER_FIELDS, Family
from etude.hf.families.decoders import GEMMA3_TEXT, decoder_classes
from etude.model.config import TransformerConfig

_TEXT = "text_config"
_TIED = "tie_word_embeddings"  # which is the whole model's to say


@dataclass(frozen=True, kw_only=True)
class MultimodalFamily(Family):
    """A family whose `fields` and `converters` are for the section `text_config`."""

    text_type: str  # that section's model type

    def read_config(self, config: Mapping[str, Any]) -> TransformerConfig:
        return super().read_config(_text_section(config))

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        text = _text_section(config)
        if text.get("model_type", self.text_type) != self.text_type:
            return f"a text model of the type {text['model_type']}"
        return super().find_unsupported(text | {"quantization_config": config.get("quantization_config")})

    def write_config(
        self, architecture: TransformerConfig, kind: str, base: Mapping[str, Any]
    ) -> dict[str, Any]:
        text = super().write_config(architecture, kind, _text_section(base))
        outer = {name: value for name, value in base.items() if name not in FOLDER_FIELDS}
        outer |= {name: text.pop(name) for name in ("model_type", "architectures")}
        outer.pop("torch_dtype", None)
        return outer | {_TIED: text[_TIED], _TEXT: text | {"model_type": self.text_type}}


def _text_section(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's config, from the whole model's or from itself."""
    if _TEXT not in config:
        return dict(config)
    return validate_stored(dict[str, Any], config[_TEXT] or {}, _TEXT) | {_TIED: config.get(_TIED)}


GEMMA3 = replace(
    MultimodalFamily(**vars(GEMMA3_TEXT), text_type=GEMMA3_TEXT.model_type),
    model_type="gemma3",
    classes=decoder_classes("Gemma3", "ForConditionalGeneration"),
    aliases={f"{token}_token_id": f"{token}_token_index" for token in ("image", "boi", "eoi")},
    body_prefix="model.language_model.",
    saved_prefixes=("language_model.model.", "language_model."),
    towers=("vision_tower.", "multi_modal_projector."),
)
