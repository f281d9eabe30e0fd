"""An export's config, generation config and tokenizer: the base model's, but for what training changed."""

from collections.abc import Mapping, Sequence
from typing import Any

from etude.data.tokenizer import GENERIC_CLASS, Tokenizer
from etude.hub.convert import config_of
from etude.hub.download import GENERATION_FILE
from etude.model.networks import Network
from etude.model.task import CHOICE


def exported_config(network: Network, tokenizer: Tokenizer) -> dict[str, Any]:
    config = config_of(network)
    if network.architecture.audio:
        return config
    ids = _token_ids(tokenizer)
    # With the end token as its pad id, `transformers` would freeze that token's embedding. But a
    # decoder's classifier finds the end of each row by that id.
    finds_ends = network.architecture.causal and network.architecture.task is not None
    if ids["pad_token_id"] == ids["eos_token_id"] and network.architecture.task is None:
        ids["pad_token_id"] = None
    text = config.get("text_config") or config  # a multimodal model keeps its token ids there
    own = _within(text, network.architecture.vocab_size)
    text |= {name: id_ for name, id_ in ids.items() if own.get(name) is None}
    if finds_ends and ids["pad_token_id"] is not None:
        text["pad_token_id"] = ids["pad_token_id"]
    if network.kind == "causal" and (end := ids["eos_token_id"]) is not None:
        several = isinstance(text["eos_token_id"], list)
        text["eos_token_id"] = _with_ends(text["eos_token_id"], [end]) if several else end
    return config


def exported_generation_config(network: Network, tokenizer: Tokenizer) -> dict[str, Any]:
    """With every token that ends an answer, whether the base model or the training made it one."""
    inherited: Any = network.inheritance.inherited.files.get(GENERATION_FILE) if network.inheritance else None
    given = _within(inherited or {}, network.architecture.vocab_size)
    # That mark lets `transformers` rebuild the file from config.json, which lacks the added end tokens.
    given.pop("_from_model_config", None)
    stops = [id_ for id_ in tokenizer.stop_ids if id_ < network.architecture.vocab_size]
    ends = _with_ends(given.get("eos_token_id"), stops)
    return _token_ids(tokenizer) | given | {"eos_token_id": ends}


def exported_tokenizer(network: Network, tokenizer: Tokenizer) -> Tokenizer:
    """It names its base's class, unless the model reads pairs that the run parted with an end token.

    Some classes, such as GPT-NeoX's, build their own rule for pairs as they load, and would drop that token.
    """
    task = network.architecture.task
    reads_pairs = task is not None and (task.kind == CHOICE or len(task.text_columns) > 1)
    if reads_pairs and tokenizer.frame == ([], []):
        return tokenizer.with_settings(tokenizer_class=GENERIC_CLASS)
    return tokenizer


def _token_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    return {f"{role}_token_id": tokenizer.special_id(role) for role in ("bos", "eos", "pad")}


def _within(fields: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Those that are set, but for the ids of tokens that do not exist, which a class's defaults can be."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None
        and not (name.endswith("_token_id") and isinstance(value, int) and value >= vocab_size)
    }


def _with_ends(field: Any, ends: Sequence[int | None]) -> Any:
    """An `eos_token_id`, which is one id or a list of them, that includes these `ends`."""
    known = field if isinstance(field, list) else [] if field is None else [field]
    if not (lacking := [id_ for id_ in ends if id_ is not None and id_ not in known]):
        return field
    return lacking + known if len(lacking + known) > 1 else lacking[0]
