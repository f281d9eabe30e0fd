"""The families that load into our own transformer, and what a config says of its model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etude.hub.adapter_config import language_kind
from etude.hub.decoder_families import GPT2, LLAMA, QWEN2, QWEN3
from etude.hub.encoder_families import BERT, DISTILBERT, ELECTRA, ROBERTA, XLM_ROBERTA
from etude.hub.expert_families import MIXTRAL, QWEN3_MOE, with_experts
from etude.hub.family import Family
from etude.hub.own_families import GLM, GLM_XL, SLICED_BERT, SPEECH, XL
from etude.hub.task_config import task_of
from etude.model.architecture import Architecture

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


def family_for(architecture: Architecture) -> Family:
    """The one to save it as: a stock class if any fits."""
    if not architecture.experts:
        return FAMILIES[architecture.family]
    return next(
        family
        for family in _SPARSE
        if family.dense == architecture.family
        and all(getattr(architecture, option) == value for option, value in family.fixed.items())
    )


def for_kind(architecture: Architecture, kind: str) -> Architecture | None:
    """For a new network of this kind, if the family or a variant of it has one."""
    family = FAMILIES[architecture.family]
    if variant := family.variants.get(kind):
        return replace(architecture, family=variant, **FAMILIES[variant].fixed)
    return architecture if kind in family.classes or (kind == "headless" and family.bare) else None


def why_adapted(config: Mapping[str, Any]) -> str | None:
    """What keeps this model out of our transformer, if anything does."""
    family = FAMILIES.get(config.get("model_type", ""))
    return family.unsupported(config) if family else f"model_type={config.get('model_type')}"


def reads_audio(config: Mapping[str, Any]) -> bool:
    family = FAMILIES.get(config.get("model_type", ""))
    return family is not None and family.has("features")


def is_bare(config: Mapping[str, Any]) -> bool:
    """Whether it is an encoder whose class has no head."""
    name = "".join(config.get("architectures") or ())
    return name.endswith("Model") and not name.endswith("HeadModel") and kind_of(config) == "masked"


def kind_of(config: Mapping[str, Any]) -> str:
    """The kind of network it was saved as, or else its architecture's usual one."""
    if why_adapted(config) is None:
        kinds, classes = FAMILIES[config["model_type"]].classes, config.get("architectures") or ()
        kind = next((kind for kind, name in kinds.items() if name in classes), next(iter(kinds)))
    else:
        kind = language_kind(config)
    return task.kind if (task := task_of(config)) else kind
