"""The families that load into our own transformer, and what a config says of its model.

What the `model` keys ask of a model trained from scratch: its family, and whether it has a size.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etude.config.schema import ModelConfig
from etude.errors import ConfigError, suggest
from etude.hf.backend_loading import language_kind
from etude.hf.families.base import CUSTOM_PREFIX, Family
from etude.hf.families.custom import GLM, GLM_XL, SLICED_BERT, SPEECH, XL
from etude.hf.families.decoders import GPT2, LLAMA, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, with_experts
from etude.hf.families.encoders import BERT, DISTILBERT, ELECTRA, ROBERTA, XLM_ROBERTA
from etude.hf.task_config import read_task_config
from etude.model.config import TransformerConfig

_DENSE = (
    GPT2,
    LLAMA,
    QWEN2,
    QWEN3,
    BERT,
    ROBERTA,
    XLM_ROBERTA,
    DISTILBERT,
    ELECTRA,
    GLM,
    GLM_XL,
    XL,
    SLICED_BERT,
    SPEECH,
)
_SPARSE = (QWEN3_MOE, MIXTRAL, *(with_experts(family) for family in _DENSE if family is not QWEN3))
FAMILIES = {family.name: family for family in (*_DENSE, *_SPARSE)}


def find_export_family(architecture: TransformerConfig) -> Family:
    """The one to save it as: a stock class if any fits."""
    if not architecture.experts:
        return FAMILIES[architecture.family]
    return next(
        family
        for family in _SPARSE
        if family.dense == architecture.family
        and all(getattr(architecture, option) == value for option, value in family.fixed.items())
    )


def adapt_to_kind(architecture: TransformerConfig, kind: str) -> TransformerConfig | None:
    """For a new network of this kind, if the family or a variant of it has one."""
    family = FAMILIES[architecture.family]
    if variant := family.variants.get(kind):
        return replace(architecture, family=variant, **FAMILIES[variant].fixed)
    return architecture if kind in family.classes or (kind == "headless" and family.bare) else None


def why_not_native(config: Mapping[str, Any]) -> str | None:
    """What keeps this model out of our transformer, if anything does."""
    family = FAMILIES.get(config.get("model_type", ""))
    return family.unsupported(config) if family else f"model_type={config.get('model_type')}"


def reads_audio(config: Mapping[str, Any]) -> bool:
    family = FAMILIES.get(config.get("model_type", ""))
    return family is not None and family.has_option("features")


def is_headless(config: Mapping[str, Any]) -> bool:
    """Whether it is an encoder whose class has no head."""
    name = "".join(config.get("architectures") or ())
    return name.endswith("Model") and not name.endswith("HeadModel") and read_kind(config) == "masked"


def read_kind(config: Mapping[str, Any]) -> str:
    """The kind of network it was saved as, or else its architecture's usual one."""
    if why_not_native(config) is None:
        kinds, classes = FAMILIES[config["model_type"]].classes, config.get("architectures") or ()
        kind = next((kind for kind, name in kinds.items() if name in classes), next(iter(kinds)))
    else:
        kind = language_kind(config)
    return task.kind if (task := read_task_config(config)) else kind


def find_buildable_family(model: ModelConfig) -> Family:
    buildable = {name.removeprefix(CUSTOM_PREFIX): family for name, family in FAMILIES.items() if family.init}
    if model.family not in buildable:
        raise ConfigError(
            f"model.family={model.family} is not one for a new model. {suggest(model.family, buildable)}"
        )
    return buildable[model.family]


def has_chosen_size(model: ModelConfig) -> bool:
    """Whether the user asked for a model of their own size, by name or by a shape beyond the quick default.

    Such a run gets the vocabulary, length and batch that suit its size, and not those of a few CPU minutes.
    """
    layers, hidden = find_buildable_family(model).quick_shape
    return bool(model.size) or (model.layers or layers) * (model.hidden or hidden) ** 2 > layers * hidden**2


def find_published_size(model: ModelConfig) -> str | None:
    """Name the published shape that `model.layers` and `model.hidden` spell out, if they do."""
    shapes = find_buildable_family(model).shapes
    return next((name for name, shape in shapes.items() if shape == (model.layers, model.hidden)), None)
