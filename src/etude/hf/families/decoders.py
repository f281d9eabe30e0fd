"""The tables of the decoder families.

The tables of mixtures of experts: the stock ones, and our own format for the families that have none.
"""

from dataclasses import replace

from etude.hf.families.base import CUSTOM_PREFIX, Family, Field, Link, Rate, link
from etude.hf.task_config import stock_task_classes
from etude.model.config import CHOICE, CLASSIFICATION, TAGGING


def decoder_classes(stem: str, ending: str = "ForCausalLM") -> dict[str, str]:
    return {"causal": stem + ending} | stock_task_classes(stem, causal=True)


def _heads(tagging: str) -> dict[str, tuple[Link, ...]]:
    names = {"causal": "lm_head", CLASSIFICATION: "score", CHOICE: "score", TAGGING: tagging}
    return {kind: (link(name, "head"),) for kind, name in names.items()}


_HEAD_DROPOUTS = {TAGGING: (Rate(), Rate(("classifier_dropout", "hidden_dropout"), 0.1))}

GPT2 = Family(
    name="gpt2",
    classes=decoder_classes("GPT2", "LMHeadModel"),
    fixed={},
    fields=(
        Field("vocab_size", "vocab_size", 50257),
        Field("max_positions", "n_positions", 1024),
        Field("layers", "n_layer", 12),
        Field("hidden", "n_embd", 768),
        Field("heads", "n_head", 12),
        Field("ffn", "n_inner"),
        Field("activation", "activation_function", "gelu_new"),
        Field("norm_eps", "layer_norm_epsilon", 1e-5),
        Field("tie_embeddings", "tie_word_embeddings", True),
        Field("embedding_dropout", "embd_pdrop", 0.1),
        Field("residual_dropout", "resid_pdrop", 0.1),
        Field("attention_dropout", "attn_pdrop", 0.1),
    ),
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    assumed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    prefix="transformer.",
    body=(
        link("wte", "embeddings.tokens"),
        link("wpe", "embeddings.positions"),
        link("h.{}.ln_1", "blocks.{}.attention_norm"),
        link(
            "h.{}.attn.c_attn",
            "blocks.{}.attention.query",
            "blocks.{}.attention.key",
            "blocks.{}.attention.value",
            transposed=True,
        ),
        link("h.{}.attn.c_proj", "blocks.{}.attention.output", transposed=True),
        link("h.{}.ln_2", "blocks.{}.mlp_norm"),
        link("h.{}.mlp.c_fc", "blocks.{}.mlp.up", transposed=True),
        link("h.{}.mlp.c_proj", "blocks.{}.mlp.down", transposed=True),
        link("ln_f", "final_norm"),
    ),
    heads=_heads("classifier"),
    head_dropouts=_HEAD_DROPOUTS,
)

QWEN3 = Family(
    name="qwen3",
    classes=decoder_classes("Qwen3"),
    fixed={"norm": "rms", "qk_norm": True, "positions": "rotary", "gated_mlp": True, "mlp_bias": False},
    fields=(
        Field("vocab_size", "vocab_size", 151936),
        Field("max_positions", "max_position_embeddings", 32768),
        Field("layers", "num_hidden_layers", 32),
        Field("hidden", "hidden_size", 4096),
        Field("heads", "num_attention_heads", 32),
        Field("kv_heads", "num_key_value_heads"),
        Field("head_dim", "head_dim", 128),
        Field("ffn", "intermediate_size", 22016),
        Field("activation", "hidden_act", "silu"),
        Field("norm_eps", "rms_norm_eps", 1e-6),
        Field("rope_theta", "rope_parameters.rope_theta", 10000.0),
        Field("qkv_bias", "attention_bias", False),
        Field("attention_output_bias", "attention_bias", False),
        Field("tie_embeddings", "tie_word_embeddings", False),
        Field("attention_dropout", "attention_dropout", 0.0),
    ),
    older_fields={"rope_parameters.rope_theta": "rope_theta"},
    assumed={"rope_parameters.rope_type": "default", "rope_scaling": None, "use_sliding_window": False},
    prefix="model.",
    body=(
        link("embed_tokens", "embeddings.tokens"),
        link("layers.{}.input_layernorm", "blocks.{}.attention_norm"),
        link("layers.{}.self_attn.q_proj", "blocks.{}.attention.query"),
        link("layers.{}.self_attn.k_proj", "blocks.{}.attention.key"),
        link("layers.{}.self_attn.v_proj", "blocks.{}.attention.value"),
        link("layers.{}.self_attn.o_proj", "blocks.{}.attention.output"),
        link("layers.{}.self_attn.q_norm", "blocks.{}.attention.query_norm"),
        link("layers.{}.self_attn.k_norm", "blocks.{}.attention.key_norm"),
        link("layers.{}.post_attention_layernorm", "blocks.{}.mlp_norm"),
        link("layers.{}.mlp.gate_proj", "blocks.{}.mlp.gate"),
        link("layers.{}.mlp.up_proj", "blocks.{}.mlp.up"),
        link("layers.{}.mlp.down_proj", "blocks.{}.mlp.down"),
        link("norm", "final_norm"),
    ),
    heads=_heads("score"),
    head_dropouts=_HEAD_DROPOUTS,
    init="scaled",
)

_LLAMA_LIKE = {"norm": "rms", "positions": "rotary", "gated_mlp": True}


def _qwen3_fields_but(*options: str) -> tuple[Field, ...]:
    return tuple(entry for entry in QWEN3.fields if entry.ours not in options)


QWEN2 = replace(
    QWEN3,
    name="qwen2",
    classes=decoder_classes("Qwen2"),
    fixed=_LLAMA_LIKE | {"qkv_bias": True, "attention_output_bias": False, "mlp_bias": False},
    fields=(
        *_qwen3_fields_but("head_dim", "qkv_bias", "attention_output_bias"),
        Field("head_dim", "head_dim"),
    ),
)

LLAMA = replace(
    QWEN3,
    name="llama",
    classes=decoder_classes("Llama"),
    fixed=_LLAMA_LIKE,
    fields=(
        *_qwen3_fields_but("vocab_size", "max_positions", "head_dim", "ffn"),
        Field("vocab_size", "vocab_size", 32000),
        Field("max_positions", "max_position_embeddings", 2048),
        Field("head_dim", "head_dim"),
        Field("ffn", "intermediate_size", 11008),
        Field("mlp_bias", "mlp_bias", False),
    ),
    assumed={"rope_parameters.rope_type": "default", "rope_scaling": None},
)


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
        name=f"{CUSTOM_PREFIX}{dense.name.removeprefix(CUSTOM_PREFIX)}_moe",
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
