"""A config that ties the output layer to the token table, beside weights that have two different ones."""

from collections.abc import Mapping
from typing import Any

import torch

from etude.hub.adapter_loading import tied_pair
from etude.hub.convert import canonical_names
from etude.hub.families import FAMILIES, why_adapted
from etude.hub.tensor_files import LazyTensor


def tied_as_saved(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """The config, untied if the weights are. `transformers` too believes the weights."""
    pair = tied_pair(config, tensors) if why_adapted(config) else _own_pair(config, tensors)
    if len(pair) != 2 or torch.equal(*(tensor.read().float() for tensor in pair)):
        return dict(config)
    untied = {"tie_word_embeddings": False}
    nested = {"text_config": config["text_config"] | untied} if config.get("text_config") else {}
    return {**config, **untied, **nested}


def _own_pair(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> list[LazyTensor]:
    family = FAMILIES[config["model_type"]]
    if not family.read_config(config).tie_embeddings:
        return []
    saved = canonical_names(family, tensors)
    return [tensors[saved[name]] for name in family.tied_names() if name in saved]
