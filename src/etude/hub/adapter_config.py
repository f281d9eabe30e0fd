"""What the config of an architecture that has no table here says about it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from etude.config.stored import conforming
from etude.errors import EtudeError, ModelError
from etude.hub.blame import first_line
from etude.hub.limits import FINITE, option_from
from etude.hub.task_config import task_of
from etude.model.architecture import Architecture

ADAPTER = "adapter"
INHERITANCE = "etude_inheritance"  # a field of the configs that runs store, and of no model folder's
_DROPOUT_FIELD = re.compile(r".*(dropout(_prob|_rate)?|pdrop)")


def language_kind(config: Mapping[str, Any]) -> str:
    """Whether the architecture is a causal or a masked one."""
    from transformers.models.auto import modeling_auto

    classes, model_type = config.get("architectures") or (), config.get("model_type")
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(model_type)
    if is_multimodal(config):
        return "causal"
    if config.get("is_encoder_decoder") or not (causal or masked):
        raise ModelError(f"{model_type} is not a causal or masked language model that transformers has.")
    return "causal" if causal and (not masked or causal in classes or config.get("is_decoder")) else "masked"


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Whether it was saved as a causal language model that also reads images."""
    if "text_config" not in config or config.get("is_encoder_decoder"):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as classes

    return config.get("architectures") == [classes.get(config.get("model_type"))]


def adapted_architecture(config: Mapping[str, Any]) -> Architecture:
    """Only its sizes, which are all that defaults and limits need."""
    causal = language_kind(config) == "causal"
    with explaining_failure():
        theirs = their_config(config).get_text_config()
        vocab_size = option_from("vocab_size", theirs.vocab_size, "vocab_size")
        layers = option_from("layers", theirs.num_hidden_layers, "num_hidden_layers")
        hidden = option_from("hidden", theirs.hidden_size, "hidden_size")
        heads = option_from("heads", getattr(theirs, "num_attention_heads", 1), "num_attention_heads")
        positions = getattr(theirs, "max_position_embeddings", None) or 2048
        counts_from_pad = re.search("roberta|camembert|mpnet|longformer|data2vec", theirs.model_type)
        pad_id = (
            option_from("positions_after", theirs.pad_token_id, "pad_token_id") if counts_from_pad else -1
        )
    return Architecture(
        family=ADAPTER,
        vocab_size=vocab_size,
        max_positions=int(conforming(FINITE, positions, "max_position_embeddings")),
        positions_after=pad_id,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=4 * hidden,
        causal=causal,
        task=task_of(config),
    )


def with_dropout(config: Mapping[str, Any], dropout: float | None, attention: float | None) -> dict[str, Any]:
    """Architectures name these fields as they please, but recognisably."""
    with explaining_failure():
        full = their_config(config).to_dict()
    text = full.get("text_config") or full  # only that part of a multimodal model trains
    for name, value in text.items():
        wanted = attention if name.startswith(("attention", "attn")) else dropout
        if wanted is not None and isinstance(value, float | int) and _DROPOUT_FIELD.fullmatch(name):
            text[name] = wanted
    return full


def their_config(config: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    for name, value in config.items():
        if name.endswith(("_implementation", "_implementation_internal")) and "/" in str(value):
            raise ModelError(f"{name} names code on the hub, which is never run. Remove that field.")
    kept = {
        name: value
        for name, value in config.items()
        if name not in (INHERITANCE, "transformers_weights")  # the last may name any file as the weights
        # For another implementation, such as flash attention, it fetches a kernel that is not installed.
        and (not name.endswith("_implementation") or value in ("eager", "sdpa"))
    }
    return CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(kept))


@contextmanager
def explaining_failure() -> Iterator[None]:
    """And silencing the library's own reports, which ours replace."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except EtudeError:
        raise
    except Exception as error:  # each architecture meets a wrong field in its own way
        raise ModelError(f"transformers cannot use this model: {first_line(error)}") from None
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
