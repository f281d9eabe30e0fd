"""The tables of mixtures of experts: the stock ones, and our own format for the families that have none."""

from dataclasses import replace

from etude.hub.decoder_families import LLAMA, QWEN3, decoder_classes
from etude.hub.family import OWN_PREFIX, Family, Field, Link, link

_EVERY = Field("expert_every", "decoder_sparse_step", 1)


def _counts(experts: int | None, per_token: int) -> tuple[Field, ...]:
    return (
        Field("experts", "num_local_experts", experts),
        Field("experts_per_token", "num_experts_per_tok", per_token),
    )


def _links(router: str, gate: str, up: str, down: str) -> tuple[Link, ...]:
    return (
        link(router, "blocks.{}.mlp.router"),
        link(gate, "blocks.{}.mlp.experts.gate"),
        link(up, "blocks.{}.mlp.experts.up"),
        link(down, "blocks.{}.mlp.experts.down"),
    )


def with_experts(dense: Family) -> Family:
    """Under a name that `transformers` refuses, since it would load the dense class without its MLPs."""
    return replace(
        dense,
        name=f"{OWN_PREFIX}{dense.name.removeprefix(OWN_PREFIX)}_moe",
        dense=dense.name,
        classes={kind: f"EtudeMoe{name.removeprefix('Etude')}" for kind, name in dense.classes.items()},
        fields=(*dense.fields, *_counts(None, 2), _EVERY),
        body=(*dense.body, *_links(*(f"experts.{{}}.{part}" for part in ("router", "gate", "up", "down")))),
        init=None,
    )


QWEN3_MOE = replace(
    QWEN3,
    name="qwen3_moe",
    dense="qwen3",
    classes=decoder_classes("Qwen3Moe"),
    fields=(
        *QWEN3.fields,
        Field("layers", "num_hidden_layers", 24),
        Field("hidden", "hidden_size", 2048),
        Field("kv_heads", "num_key_value_heads", 4),
        Field("head_dim", "head_dim"),
        Field("ffn", "intermediate_size", 6144),
        Field("expert_ffn", "moe_intermediate_size", 768),
        Field("normalise_gates", "norm_topk_prob", False),
        *_counts(128, 8),
        _EVERY,
    ),
    older_fields={**QWEN3.older_fields, "num_local_experts": "num_experts"},
    assumed={**QWEN3.assumed, "mlp_only_layers": []},
    body=(
        *QWEN3.body,
        *_links(
            "layers.{}.mlp.gate",
            *(f"layers.{{}}.mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")),
        ),
    ),
    init=None,
)

_NOT_IN_MIXTRAL = {"qkv_bias": False, "attention_output_bias": False, "mlp_bias": False, "expert_every": 1}

MIXTRAL = replace(
    LLAMA,
    name="mixtral",
    dense="llama",
    classes=decoder_classes("Mixtral"),
    fixed={**LLAMA.fixed, **_NOT_IN_MIXTRAL},
    fields=(
        *(entry for entry in LLAMA.fields if entry.ours not in _NOT_IN_MIXTRAL),
        Field("max_positions", "max_position_embeddings", 131072),
        Field("kv_heads", "num_key_value_heads", 8),
        Field("ffn", "intermediate_size", 14336),
        Field("norm_eps", "rms_norm_eps", 1e-5),
        Field("rope_theta", "rope_parameters.rope_theta", 1e6),
        *_counts(8, 2),
    ),
    aliases={"num_experts": "num_local_experts"},
    assumed={**LLAMA.assumed, "sliding_window": None, "router_jitter_noise": 0.0},
    body=(
        *LLAMA.body,
        *_links(
            "layers.{}.block_sparse_moe.gate",
            *(f"layers.{{}}.block_sparse_moe.experts.*.{part}" for part in ("w1", "w3", "w2")),
        ),
    ),
    init=None,
)
