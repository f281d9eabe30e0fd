"""The values that a model's config may have. The limits are far above any published model's sizes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from etude.config.settings import validate_stored
from etude.errors import ConfigError, ModelError
from etude.model.config import TransformerConfig

MAX_LAYERS = 2**12
MAX_EXPERTS = 2**16
MAX_LABELS = 2**20
MAX_TOKENS = 2**24
MAX_POSITIONS = 2**31
MAX_DISTANCES = 2**17  # of relative positions, whose embeddings each pass computes and no weight bounds
MAX_DIMENSION = 2**20


def int_between(low: int, high: int) -> Any:
    """Return a pydantic type for the integers in a range. It takes 4096.0, which some writers give."""
    exact = BeforeValidator(
        lambda value: int(value) if isinstance(value, float) and value.is_integer() else value
    )
    return Annotated[int, Field(ge=low, le=high), exact]


DIMENSION = int_between(1, MAX_DIMENSION)
FRACTION = Annotated[float, Field(ge=0, le=1)]
FINITE = Annotated[float, Field(allow_inf_nan=False)]
POSITIVE = Annotated[FINITE, Field(gt=0)]
_BOOL = Annotated[bool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]
_OPTION_TYPES: dict[str, Any] = {  # for each option of `TransformerConfig` that a config.json can set
    "vocab_size": int_between(1, MAX_TOKENS),
    "max_positions": int_between(1, MAX_POSITIONS),
    "positions_after": int_between(-1, MAX_TOKENS),
    **dict.fromkeys(("layers", "expert_every"), int_between(1, MAX_LAYERS)),
    **dict.fromkeys(("hidden", "ffn", "expert_ffn", "embedding_size", "attention_dim"), DIMENSION),
    **dict.fromkeys(("heads", "kv_heads", "head_dim", "bands", "stack"), int_between(1, 2**14)),
    "token_types": int_between(0, MAX_DIMENSION),
    "memory": int_between(0, MAX_DISTANCES),
    "experts": int_between(0, MAX_EXPERTS),
    "experts_per_token": int_between(1, MAX_EXPERTS),
    "norm_eps": FRACTION,
    **dict.fromkeys(("embedding_scale", "branch_scale", "attention_scale", "logit_divisor"), POSITIVE),
    **dict.fromkeys(("activation", "head_activation", "pooler_activation"), str),
    "pooling": Literal["cls", "mean"],
    **{f"{site}_dropout": FRACTION for site in ("embedding", "residual", "attention", "head")},
    **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias", "tie_embeddings"), _BOOL),
    **dict.fromkeys(("normalise_gates", "normalise", "norm_bias", "head_dense_bias"), _BOOL),
    "features": Literal["fbank", "mel", "precomputed"],
    "deltas": int_between(0, 2),
    "target": Literal["input", "linear"],
}
_CONFIG_KEYS = {  # the key that sets an option, where that is not `model.` and the option's name
    "vocab_size": "tokenizer.vocab_size",
    "max_positions": "model.max_positions, or else data.seq_len,",
    "head_dim": "model.hidden over model.heads",
    "stack": "model.audio.stack",
}
_COUNT_LIMITS = {"layer": MAX_LAYERS, "layers": MAX_LAYERS, "experts": MAX_EXPERTS, "labels": MAX_LABELS}
_MAX_TENSOR_VALUES = 2**58  # in one tensor, whose size in bytes must fit 64 bits


def validate_option(option: str, value: Any, field: str) -> Any:
    """Return the value of a config.json's `field`, checked against the range of the option that it sets."""
    return validate_stored(_OPTION_TYPES[option], value, field)


def check_loadable(architecture: TransformerConfig) -> None:
    """Refuse to train a model that is past the limits, and so could not be loaded once it was saved."""
    for option, expected in _OPTION_TYPES.items():
        if value := getattr(architecture, option):
            validate_stored(expected, value, _CONFIG_KEYS.get(option, f"model.{option}"), ConfigError)
    if architecture.positions == "relative":
        validate_stored(
            _OPTION_TYPES["memory"], architecture.max_positions, _CONFIG_KEYS["max_positions"], ConfigError
        )


def check_counts(config: Mapping[str, Any]) -> None:
    """Limit the layers, experts and labels, under any name: `transformers` allocates for each at once."""
    for name, value in config.items():
        limit = _COUNT_LIMITS.get(name.rpartition("_")[2])
        if isinstance(value, Mapping) and name.endswith("config"):
            check_counts(value)
        elif limit and name.startswith(("n_", "num_")) and isinstance(value, int | float) and value > limit:
            raise ModelError(f"{name} is past the limit of {limit:,}.")


def check_consistent(sizes: TransformerConfig) -> None:
    """Refuse sizes that do not fit each other, where the shapes of the weights would not show it."""
    if sizes.head_dim < 1 or sizes.heads % sizes.kv_heads:
        raise ModelError(f"{sizes.heads} heads do not fit its hidden size, or its key and value heads.")
    for rotary in filter(None, (sizes.rotary, sizes.window_rotary)):
        dim = rotary.dim(sizes.head_dim)
        if (dim % 2 or not dim) and (sizes.positions == "rotary" or sizes.rotary_places):
            raise ModelError(f"Rotary positions need heads of an even size, not {dim}.")
        lengths = {len(rotary.short_factor or ()), len(rotary.long_factor or ())}
        if rotary.switches_at and lengths != {dim // 2}:
            raise ModelError(f"short_factor and long_factor should each have {dim // 2} numbers.")
    if sizes.positions == "relative" and sizes.max_positions > MAX_DISTANCES:
        raise ModelError(
            f"max_position_embeddings is past the limit of {MAX_DISTANCES:,} relative positions."
        )
    if sizes.context < 1:
        raise ModelError("Its pad_token_id leaves it no positions.")
    if 0 < sizes.experts < sizes.experts_per_token:
        raise ModelError(f"A token goes to {sizes.experts_per_token} experts, but there are {sizes.experts}.")
    if sizes.experts * sizes.hidden * (sizes.expert_ffn or sizes.ffn) > _MAX_TENSOR_VALUES:
        raise ModelError("Its experts are larger than a tensor can be.")
