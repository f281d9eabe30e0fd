"""The list of model families, and the look-ups in it: by HF config, by architecture, and by `model` keys."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from etude.config.schema import ModelConfig
from etude.errors import ConfigError, suggest
from etude.hf.backend.loading import language_kind
from etude.hf.families.base import CUSTOM_PREFIX, Family
from etude.hf.families.decoders import (
    GEMMA3_TEXT,
    GPT2,
    GRANITE,
    LLAMA,
    MISTRAL,
    MIXTRAL,
    OLMO2,
    OLMO3,
    PHI3,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    SMOLLM3,
)
from etude.hf.families.encoders import BERT, DISTILBERT, ELECTRA, MODERNBERT, ROBERTA, XLM_ROBERTA
from etude.hf.families.etude_only import GLM, GLM_XL, SLICED_BERT, SPEECH, XL, with_experts
from etude.hf.families.multimodal import GEMMA3
from etude.hf.task_config import read_task_config
from etude.model.config import CTC, TransformerConfig
from etude.tasks.registry import find_only_task

# List a new family in one of these.
_DECODERS = (GPT2, LLAMA, QWEN2, QWEN3, MISTRAL, PHI3, SMOLLM3, GRANITE, OLMO2, OLMO3, GEMMA3_TEXT, GEMMA3)
_ENCODERS = (BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, ELECTRA, MODERNBERT)
_CUSTOM = (GLM, GLM_XL, XL, SLICED_BERT, SPEECH)
_HF_MOE = (QWEN3_MOE, MIXTRAL)

_DENSE = (*_DECODERS, *_ENCODERS, *_CUSTOM)
# Any family can be given experts. Qwen3 needs no format of Etude's for them, since it has Qwen3-MoE.
_MOE = (*_HF_MOE, *(with_experts(family) for family in _DENSE if family is not QWEN3))
FAMILIES = {family.model_type: family for family in (*_DENSE, *_MOE)}
# Those that can be trained from scratch, by their name in `model.family`.
FROM_SCRATCH_FAMILIES = {
    name.removeprefix(CUSTOM_PREFIX): family for name, family in FAMILIES.items() if family.init
}


def why_not_native(config: Mapping[str, Any]) -> str | None:
    """Return what in an HF config keeps the model off Etude's own transformer, or None if nothing does."""
    family = FAMILIES.get(config.get("model_type", ""))
    return family.find_unsupported(config) if family else f"model_type={config.get('model_type')}"


def has_stock_class(model_type: str, kind: str) -> bool:
    """Return whether `transformers` has a class that loads this kind of network of this model type."""
    family = FAMILIES.get(model_type)
    return not (model_type.startswith(CUSTOM_PREFIX) or (family and kind in family.missing_classes))


def find_tower_tensors(config: Mapping[str, Any], tensors: Iterable[str]) -> list[str]:
    """Return the tensors for other modalities, which a native network of this HF config has no place for."""
    return (
        [] if why_not_native(config) else list(filter(FAMILIES[config["model_type"]].is_in_a_tower, tensors))
    )


def has_no_tokenizer(config: Mapping[str, Any]) -> bool:
    """Return whether an HF config is that of a speech encoder, which neither reads nor writes tokens."""
    family, task = FAMILIES.get(config.get("model_type", "")), find_only_task(config)
    return (family is not None and family.has_option("features")) or (task is not None and task.kind == CTC)


def is_headless(config: Mapping[str, Any]) -> bool:
    """Return whether an HF config is that of a language model without its head, such as `BertModel`."""
    name = "".join(config.get("architectures") or ())
    return (
        name.endswith("Model")
        and "Head" not in name
        and not (find_only_task(config) or read_task_config(config))
    )


def read_kind(config: Mapping[str, Any]) -> str:
    """Return the kind of network that an HF config was saved as, or else its architecture's usual kind."""
    if why_not_native(config) is None:
        classes, saved_as = FAMILIES[config["model_type"]].classes, config.get("architectures") or ()
        kind = next((kind for kind, name in classes.items() if name in saved_as), next(iter(classes)))
    else:
        kind = language_kind(config)
    task = read_task_config(config)
    return task.kind if task else kind


def find_export_family(architecture: TransformerConfig) -> Family:
    """Return the family to save this architecture as. With experts, that is a stock one if any fits."""
    if not architecture.experts:
        return FAMILIES[architecture.family]
    return next(
        family
        for family in _MOE
        if family.dense_type == architecture.family
        and all(getattr(architecture, option) == value for option, value in family.fixed_options.items())
    )


def adapt_to_kind(architecture: TransformerConfig, kind: str) -> TransformerConfig | None:
    """Return the architecture for a new network of this kind, or None if no variant of its family has one."""
    family = FAMILIES[architecture.family]
    if variant := family.variants.get(kind):
        return replace(architecture, family=variant, **FAMILIES[variant].fixed_options)
    return architecture if kind in (*family.classes, "headless") else None


def find_buildable_family(model: ModelConfig) -> Family:
    """Return the family that `model.family` names for training from scratch."""
    if model.family not in FROM_SCRATCH_FAMILIES:
        hint = suggest(model.family, FROM_SCRATCH_FAMILIES)
        raise ConfigError(f"model.family={model.family} is not one for a new model. {hint}")
    return FROM_SCRATCH_FAMILIES[model.family]


def has_chosen_size(model: ModelConfig) -> bool:
    """Return whether the user asked for a size, by name or by a shape beyond the family's quick default.

    Such a run gets the vocabulary, length and batch that suit its size, and not those of a few CPU minutes.
    """
    layers, hidden = find_buildable_family(model).quick_shape
    return bool(model.size) or (model.layers or layers) * (model.hidden or hidden) ** 2 > layers * hidden**2


def find_published_size(model: ModelConfig) -> str | None:
    """Return the name of the published shape that `model.layers` and `model.hidden` spell out, if any."""
    shapes = find_buildable_family(model).shapes
    return next((name for name, shape in shapes.items() if shape == (model.layers, model.hidden)), None)
