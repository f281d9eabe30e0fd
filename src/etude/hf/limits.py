"""What a model's config may say. The limits are far above any published model's sizes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from etude.config.stored import validate_stored
from etude.errors import ConfigError, ModelError
from etude.model.config import TransformerConfig

MAX_LAYERS = 2**12
MAX_EXPERTS = 2**16
MAX_LABELS = 2**20
MAX_TOKENS = 2**24
MAX_POSITIONS = 2**31
MAX_DISTANCES = 2**17  # with relative positions, whose table every pass computes and no weight bounds
MAX_DIMENSION = 2**20


def int_between(least: int, most: int) -> Any:
    """Some writers give 4096.0 for 4096."""
    exact = BeforeValidator(
        lambda value: int(value) if isinstance(value, float) and value.is_integer() else value
    )
    return Annotated[int, Field(ge=least, le=most), exact]


DIMENSION = int_between(1, MAX_DIMENSION)
FRACTION = Annotated[float, Field(ge=0, le=1)]
FINITE = Annotated[float, Field(allow_inf_nan=False)]
_SWITCH = Annotated[bool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]
_KINDS: dict[str, Any] = {
    "vocab_size": int_between(1, MAX_TOKENS),
    "max_positions": int_between(1, MAX_POSITIONS),
    "positions_after": int_between(-1, MAX_TOKENS),
    **dict.fromkeys(("layers", "expert_every"), int_between(1, MAX_LAYERS)),
    **dict.fromkeys(("hidden", "ffn", "expert_ffn", "embedding_size"), DIMENSION),
    **dict.fromkeys(("heads", "kv_heads", "head_dim", "bands", "stack"), int_between(1, 2**14)),
    "token_types": int_between(0, MAX_DIMENSION),
    "memory": int_between(0, MAX_DISTANCES),
    "experts": int_between(0, MAX_EXPERTS),
    "experts_per_token": int_between(1, MAX_EXPERTS),
    "norm_eps": FRACTION,
    "rope_theta": Annotated[FINITE, Field(gt=0)],
    "activation": str,
    **{f"{site}_dropout": FRACTION for site in ("embedding", "residual", "attention", "head")},
    **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias", "tie_embeddings"), _SWITCH),
    **dict.fromkeys(("normalise_gates", "normalise"), _SWITCH),
    "features": Literal["fbank", "mel", "precomputed"],
    "deltas": int_between(0, 2),
    "target": Literal["input", "linear"],
}
_KEYS = {  # that set an option, if not `model.` and its name
    "vocab_size": "tokenizer.vocab_size",
    "max_positions": "model.max_positions, or else data.seq_len,",
    "head_dim": "model.hidden over model.heads",
    "stack": "model.audio.stack",
}
_COUNTS = {"layer": MAX_LAYERS, "layers": MAX_LAYERS, "experts": MAX_EXPERTS, "labels": MAX_LABELS}
_MOST_VALUES = 2**58  # in one tensor, whose size in bytes must fit 64 bits


def validate_option(option: str, value: Any, field: str) -> Any:
    """The value of their `field`, as our `option`."""
    return validate_stored(_KINDS[option], value, field)


def check_loadable(architecture: TransformerConfig) -> None:
    """Of a model that is about to be trained, which would otherwise be refused only once it was saved."""
    for option, kind in _KINDS.items():
        if value := getattr(architecture, option):
            validate_stored(kind, value, _KEYS.get(option, f"model.{option}"), ConfigError)
    if architecture.positions == "relative":
        validate_stored(_KINDS["memory"], architecture.max_positions, _KEYS["max_positions"], ConfigError)


def check_counts(config: Mapping[str, Any]) -> None:
    """Whatever an architecture calls them: `transformers` makes a list or a module for each, unasked."""
    for name, value in config.items():
        limit = _COUNTS.get(name.rpartition("_")[2])
        if isinstance(value, Mapping) and name.endswith("config"):
            check_counts(value)
        elif limit and name.startswith(("n_", "num_")) and isinstance(value, int | float) and value > limit:
            raise ModelError(f"{name} is past the limit of {limit:,}.")


def check_consistent(sizes: TransformerConfig) -> None:
    """Mistakes that the shapes of the weights would not show."""
    if sizes.head_dim < 1 or sizes.heads % sizes.kv_heads:
        raise ModelError(f"{sizes.heads} heads do not fit its width, or its key and value heads.")
    if sizes.head_dim % 2 and (sizes.positions == "rotary" or sizes.rotary_places):
        raise ModelError(f"Rotary positions need heads of an even width, not {sizes.head_dim}.")
    if sizes.positions == "relative" and sizes.max_positions > MAX_DISTANCES:
        raise ModelError(
            f"max_position_embeddings is past the limit of {MAX_DISTANCES:,} relative positions."
        )
    if sizes.context < 1:
        raise ModelError("Its pad_token_id leaves it no positions.")
    if 0 < sizes.experts < sizes.experts_per_token:
        raise ModelError(f"A token goes to {sizes.experts_per_token} experts, but there are {sizes.experts}.")
    if sizes.experts * sizes.hidden * (sizes.expert_ffn or sizes.ffn) > _MOST_VALUES:
        raise ModelError("Its experts are larger than a tensor can be.")
