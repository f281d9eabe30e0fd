"""The decoder families: GPT-2, and Llama with the many that are a few options away from it.

`Family`, in `base.py`, says what each argument means.
"""

from dataclasses import replace

from etude.hf.families.base import DropoutField, Family, Field, without
from etude.hf.families.converters import (
    AlternatingWindows,
    LongRopeFields,
    RotaryFields,
    RotaryFieldsByLayer,
    UniformWindow,
    UnrotatedLayers,
)
from etude.hf.task_config import stock_task_classes
from etude.model.config import CHOICE, CLASSIFICATION, REWARD, TAGGING

_SCORE = {"head": "score"}
_HEADS = {"causal": {"head": "lm_head"}} | dict.fromkeys((CLASSIFICATION, CHOICE, REWARD), _SCORE)
_HEAD_DROPOUTS = {TAGGING: (DropoutField(), DropoutField(("classifier_dropout", "hidden_dropout"), 0.1))}


def decoder_classes(stem: str, ending: str = "ForCausalLM") -> dict[str, str]:
    """Return a decoder's HF class for each kind of network, such as `LlamaForCausalLM` from `Llama`."""
    return {"causal": stem + ending} | stock_task_classes(stem, causal=True)


GPT2 = Family(
    model_type="gpt2",
    classes=decoder_classes("GPT2", "LMHeadModel"),
    fixed_options={},  # the defaults of `TransformerConfig` are GPT-2's
    fields={
        "vocab_size": Field("vocab_size", 50257),
        "max_positions": Field("n_positions", 1024),
        "layers": Field("n_layer", 12),
        "hidden": Field("n_embd", 768),
        "heads": Field("n_head", 12),
        "ffn": Field("n_inner"),
        "activation": Field("activation_function", "gelu_new"),
        "norm_eps": Field("layer_norm_epsilon", 1e-5),
        "tie_embeddings": Field("tie_word_embeddings", True),
        "embedding_dropout": Field("embd_pdrop", 0.1),
        "residual_dropout": Field("resid_pdrop", 0.1),
        "attention_dropout": Field("attn_pdrop", 0.1),
    },
    required_values={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    head_dropouts=_HEAD_DROPOUTS,
    body_prefix="transformer.",
    body={
        "embeddings.tokens": "wte",
        "embeddings.positions": "wpe",
        "blocks.{}.attention_norm": "h.{}.ln_1",
        "blocks.{}.attention.query": "h.{}.attn.c_attn",  # these three are fused
        "blocks.{}.attention.key": "h.{}.attn.c_attn",
        "blocks.{}.attention.value": "h.{}.attn.c_attn",
        "blocks.{}.attention.output": "h.{}.attn.c_proj",
        "blocks.{}.mlp_norm": "h.{}.ln_2",
        "blocks.{}.mlp.up": "h.{}.mlp.c_fc",
        "blocks.{}.mlp.down": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
    },
    heads=_HEADS | {TAGGING: {"head": "classifier"}},
    transposed=("c_attn", "c_proj", "c_fc"),
)

LLAMA = Family(
    model_type="llama",
    classes=decoder_classes("Llama"),
    fixed_options={"norm": "rms", "positions": "rotary", "gated_mlp": True},
    fields={
        "vocab_size": Field("vocab_size", 32000),
        "max_positions": Field("max_position_embeddings", 2048),
        "layers": Field("num_hidden_layers", 32),
        "hidden": Field("hidden_size", 4096),
        "heads": Field("num_attention_heads", 32),
        "kv_heads": Field("num_key_value_heads"),
        "head_dim": Field("head_dim"),
        "ffn": Field("intermediate_size", 11008),
        "activation": Field("hidden_act", "silu"),
        "norm_eps": Field("rms_norm_eps", 1e-6),
        "qkv_bias": Field("attention_bias", False),
        "attention_output_bias": Field("attention_bias", False),
        "mlp_bias": Field("mlp_bias", False),
        "tie_embeddings": Field("tie_word_embeddings", False),
        "attention_dropout": Field("attention_dropout", 0.0),
    },
    converters=(RotaryFields(),),
    head_dropouts=_HEAD_DROPOUTS,
    body_prefix="model.",
    body={
        "embeddings.tokens": "embed_tokens",
        "blocks.{}.attention_norm": "layers.{}.input_layernorm",
        "blocks.{}.attention.query": "layers.{}.self_attn.q_proj",
        "blocks.{}.attention.key": "layers.{}.self_attn.k_proj",
        "blocks.{}.attention.value": "layers.{}.self_attn.v_proj",
        "blocks.{}.attention.output": "layers.{}.self_attn.o_proj",
        "blocks.{}.attention.query_norm": "layers.{}.self_attn.q_norm",  # only with `qk_norm`, as in Qwen3
        "blocks.{}.attention.key_norm": "layers.{}.self_attn.k_norm",
        "blocks.{}.mlp_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.mlp.gate": "layers.{}.mlp.gate_proj",
        "blocks.{}.mlp.up": "layers.{}.mlp.up_proj",
        "blocks.{}.mlp.down": "layers.{}.mlp.down_proj",
        "final_norm": "norm",
    },
    heads=_HEADS | {TAGGING: {"head": "score"}},
    init="scaled",
)

_BIASES = ("qkv_bias", "attention_output_bias", "mlp_bias")
NO_BIASES = dict.fromkeys(_BIASES, False)
_QWEN_SIZES = {
    "vocab_size": Field("vocab_size", 151936),
    "max_positions": Field("max_position_embeddings", 32768),
    "ffn": Field("intermediate_size", 22016),
}

# Llama, with biases on the queries, keys and values.
QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    classes=decoder_classes("Qwen2"),
    fixed_options={**LLAMA.fixed_options, **NO_BIASES, "qkv_bias": True},
    fields=without(LLAMA.fields, *_BIASES) | _QWEN_SIZES,
    required_values={"use_sliding_window": False},
)

# Llama, with norms on the queries and keys.
QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    classes=decoder_classes("Qwen3"),
    fixed_options={**LLAMA.fixed_options, "qk_norm": True, "mlp_bias": False},
    fields=without(LLAMA.fields, "mlp_bias") | _QWEN_SIZES | {"head_dim": Field("head_dim", 128)},
    required_values=QWEN2.required_values,
)

QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    dense_type="qwen3",
    classes=decoder_classes("Qwen3Moe"),
    fields={
        **QWEN3.fields,
        "layers": Field("num_hidden_layers", 24),
        "hidden": Field("hidden_size", 2048),
        "kv_heads": Field("num_key_value_heads", 4),
        "head_dim": Field("head_dim"),
        "ffn": Field("intermediate_size", 6144),
        "expert_ffn": Field("moe_intermediate_size", 768),
        "normalise_gates": Field("norm_topk_prob", False),
        "experts": Field("num_local_experts", 128),
        "experts_per_token": Field("num_experts_per_tok", 8),
        "expert_every": Field("decoder_sparse_step", 1),
    },
    required_values={**QWEN3.required_values, "mlp_only_layers": []},
    legacy_fields={"num_local_experts": "num_experts"},
    body={
        **QWEN3.body,
        "blocks.{}.mlp.router": "layers.{}.mlp.gate",
        "blocks.{}.mlp.experts.gate": "layers.{}.mlp.experts.*.gate_proj",
        "blocks.{}.mlp.experts.up": "layers.{}.mlp.experts.*.up_proj",
        "blocks.{}.mlp.experts.down": "layers.{}.mlp.experts.*.down_proj",
    },
    init=None,
)

MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    dense_type="llama",
    classes=decoder_classes("Mixtral"),
    fixed_options={**LLAMA.fixed_options, **NO_BIASES, "expert_every": 1},
    fields={
        **without(LLAMA.fields, *_BIASES),
        "max_positions": Field("max_position_embeddings", 131072),
        "kv_heads": Field("num_key_value_heads", 8),
        "ffn": Field("intermediate_size", 14336),
        "norm_eps": Field("rms_norm_eps", 1e-5),
        "experts": Field("num_local_experts", 8),
        "experts_per_token": Field("num_experts_per_tok", 2),
    },
    converters=(RotaryFields(1e6),),
    required_values={"sliding_window": None, "router_jitter_noise": 0.0},
    aliases={"num_experts": "num_local_experts"},
    body={
        **LLAMA.body,
        "blocks.{}.mlp.router": "layers.{}.block_sparse_moe.gate",
        "blocks.{}.mlp.experts.gate": "layers.{}.block_sparse_moe.experts.*.w1",
        "blocks.{}.mlp.experts.up": "layers.{}.block_sparse_moe.experts.*.w3",
        "blocks.{}.mlp.experts.down": "layers.{}.block_sparse_moe.experts.*.w2",
    },
    init=None,
)

# Llama, with a sliding window in every layer.
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    classes=decoder_classes("Mistral"),
    fixed_options={**LLAMA.fixed_options, **NO_BIASES},
    fields={
        **without(LLAMA.fields, *_BIASES),
        "max_positions": Field("max_position_embeddings", 131072),
        "kv_heads": Field("num_key_value_heads", 8),
        "ffn": Field("intermediate_size", 14336),
    },
    converters=(RotaryFields(), UniformWindow(4096)),
    init=None,
)

# Mistral, with fused projections, dropout on its branches, and rotary positions of its own.
PHI3 = replace(
    MISTRAL,
    model_type="phi3",
    classes=decoder_classes("Phi3"),
    fields={
        **without(LLAMA.fields, *_BIASES),
        "vocab_size": Field("vocab_size", 32064),
        "max_positions": Field("max_position_embeddings", 4096),
        "hidden": Field("hidden_size", 3072),
        "ffn": Field("intermediate_size", 8192),
        "norm_eps": Field("rms_norm_eps", 1e-5),
        "residual_dropout": Field("resid_pdrop", 0.0),
    },
    converters=(LongRopeFields(), UniformWindow(None)),
    stretches_rotary=False,
    body={
        **LLAMA.body,
        "blocks.{}.attention.query": "layers.{}.self_attn.qkv_proj",
        "blocks.{}.attention.key": "layers.{}.self_attn.qkv_proj",
        "blocks.{}.attention.value": "layers.{}.self_attn.qkv_proj",
        "blocks.{}.mlp.gate": "layers.{}.mlp.gate_up_proj",
        "blocks.{}.mlp.up": "layers.{}.mlp.gate_up_proj",
    },
)

# Llama, with no rotary positions in every fourth layer.
SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    classes=decoder_classes("SmolLM3"),
    fields={
        **LLAMA.fields,
        "vocab_size": Field("vocab_size", 128256),
        "max_positions": Field("max_position_embeddings", 32768),
        "layers": Field("num_hidden_layers", 36),
        "hidden": Field("hidden_size", 2048),
        "heads": Field("num_attention_heads", 16),
        "kv_heads": Field("num_key_value_heads", 4),
        "tie_embeddings": Field("tie_word_embeddings", True),
    },
    converters=(RotaryFields(2e6), UnrotatedLayers()),
    required_values={"use_sliding_window": False},
    init=None,
)

# Llama, with four constant factors.
GRANITE = replace(
    LLAMA,
    model_type="granite",
    classes=decoder_classes("Granite"),
    missing_classes=(CLASSIFICATION, CHOICE, REWARD, TAGGING),
    fields={
        **LLAMA.fields,
        "embedding_scale": Field("embedding_multiplier", 1.0),
        "branch_scale": Field("residual_multiplier", 1.0),
        "attention_scale": Field("attention_multiplier", 1.0),
        "logit_divisor": Field("logits_scaling", 1.0),
    },
    init=None,
)

_OUTPUT_NORMS = {
    "blocks.{}.attention_output_norm": "layers.{}.post_attention_layernorm",
    "blocks.{}.mlp_output_norm": "layers.{}.post_feedforward_layernorm",
}

# Llama, with norms on each branch's output in place of its input, and on the whole queries and keys.
OLMO2 = replace(
    LLAMA,
    model_type="olmo2",
    classes=decoder_classes("Olmo2"),
    missing_classes=(TAGGING,),
    fixed_options={**QWEN3.fixed_options, "norm_place": "output", "qk_norm_spans_heads": True},
    fields={
        **without(LLAMA.fields, "mlp_bias"),
        "vocab_size": Field("vocab_size", 50304),
        "norm_eps": Field("rms_norm_eps", 1e-5),
    },
    body=without(LLAMA.body, "blocks.{}.attention_norm", "blocks.{}.mlp_norm") | _OUTPUT_NORMS,
    init=None,
)

# OLMo 2, with a window in three layers of every four.
OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    classes=decoder_classes("Olmo3"),
    converters=(AlternatingWindows(4), RotaryFieldsByLayer((5e5, 5e5), ("rope_theta",))),
)

# Qwen3, with norms on both ends of each branch, and a window in five layers of every six.
GEMMA3_TEXT = replace(
    LLAMA,
    model_type="gemma3_text",
    classes=decoder_classes("Gemma3Text") | {"causal": "Gemma3ForCausalLM"},
    missing_classes=(TAGGING,),
    fixed_options={**QWEN3.fixed_options, "norm": "offset_rms", "norm_place": "both", "scales_lookups": True},
    fields={
        **without(LLAMA.fields, "mlp_bias"),
        "vocab_size": Field("vocab_size", 262208),
        "max_positions": Field("max_position_embeddings", 131072),
        "layers": Field("num_hidden_layers", 26),
        "hidden": Field("hidden_size", 2304),
        "heads": Field("num_attention_heads", 8),
        "kv_heads": Field("num_key_value_heads", 4),
        "head_dim": Field("head_dim", 256),
        "attention_dim": Field("query_pre_attn_scalar", 256),
        "ffn": Field("intermediate_size", 9216),
        "activation": Field("hidden_activation", "gelu_pytorch_tanh"),
        "tie_embeddings": Field("tie_word_embeddings", True),
    },
    converters=(
        AlternatingWindows(6, "sliding_window_pattern"),
        RotaryFieldsByLayer((1e6, 1e4), ("rope_theta", "rope_local_base_freq")),
    ),
    required_values={
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    body={**LLAMA.body, "blocks.{}.mlp_norm": "layers.{}.pre_feedforward_layernorm", **_OUTPUT_NORMS},
    init=None,
)
