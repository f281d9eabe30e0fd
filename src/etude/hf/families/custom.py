"""The families that `transformers` has no class for. Those with blocks of their own keep our names."""

from dataclasses import replace

from etude.hf.families.base import CUSTOM_PREFIX, Family, Field, link
from etude.hf.families.encoders import BERT
from etude.hf.task_config import stock_task_classes
from etude.model.config import CLASSIFICATION
from etude.tasks.registry import TASKS

_BLOCK_PARTS = (
    "attention_norm",
    *(f"attention.{part}" for part in ("query", "key", "value", "distance", "output")),
    *("attention.query_norm", "attention.key_norm", "mlp_norm", "mlp.gate", "mlp.up", "mlp.down"),
)
_BODY = (
    *("embeddings.tokens", "embeddings.positions", "embeddings.spans", "relative", "final_norm"),
    *(f"blocks.{{}}.{part}" for part in _BLOCK_PARTS),
)
_BLOCKS = {
    "norm": "rms",
    "norm_eps": 1e-6,
    "qk_norm": True,
    "gated_mlp": True,
    "activation": "silu",
    **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), False),
}
_INFILLING = {"causal": False, "span_positions": True}
_FIELDS = (
    Field("vocab_size", "vocab_size", 32768),
    Field("max_positions", "max_position_embeddings", 512),
    Field("layers", "num_hidden_layers", 12),
    Field("hidden", "hidden_size", 768),
    Field("heads", "num_attention_heads", 12),
    Field("ffn", "intermediate_size"),
    Field("tie_embeddings", "tie_word_embeddings", False),
    Field("embedding_dropout", "embedding_dropout", 0.0),
    Field("residual_dropout", "residual_dropout", 0.0),
    Field("attention_dropout", "attention_dropout", 0.0),
)
_HEAD = link("head", "head")

GLM = Family(
    name=f"{CUSTOM_PREFIX}glm",
    classes={"infilling": "EtudeGlmForInfilling"} | stock_task_classes("EtudeGlm"),
    fixed=_BLOCKS | _INFILLING | {"rotary_places": True, "rope_theta": 1000.0},
    fields=_FIELDS,
    assumed={},
    prefix="transformer.",
    body=tuple(link(name, name) for name in _BODY),
    heads=dict.fromkeys(("causal", "infilling"), (_HEAD,))
    | dict.fromkeys(TASKS, (link("pooler", "pooler"), link("classifier", "head"))),
    init="scaled",
    shapes={"base": (12, 768), "large": (24, 1024)},
)

GLM_XL = replace(
    GLM,
    name=f"{CUSTOM_PREFIX}glm_xl",
    classes={"infilling": "EtudeGlmXlForInfilling"} | stock_task_classes("EtudeGlmXl"),
    fixed=_BLOCKS | _INFILLING | {"positions": "relative"},
    fields=(*_FIELDS, Field("kv_heads", "num_key_value_heads"), Field("memory", "memory_length", 0)),
    init=None,
)

XL = replace(
    GLM_XL,
    name=f"{CUSTOM_PREFIX}xl",
    classes={"causal": "EtudeXlForCausalLM"} | stock_task_classes("EtudeXl", causal=True),
    fixed=_BLOCKS | {"positions": "relative"},
    variants={"infilling": GLM_XL.name},
    init="scaled",
)

# A BERT whose heads together are not as wide as it is.
SLICED_BERT = replace(
    BERT,
    name=f"{CUSTOM_PREFIX}sliced_bert",
    classes={kind: f"EtudeSliced{name}" for kind, name in BERT.classes.items()},
    bare="EtudeSlicedBertModel",
    fields=(*BERT.fields, Field("head_dim", "head_dim")),
    init=None,
)

# BERT's blocks, under their names there, between a projection of the frames and a head.
SPEECH = Family(
    name=f"{CUSTOM_PREFIX}speech",
    classes={"speech": "EtudeSpeechForPreTraining", CLASSIFICATION: "EtudeSpeechForSequenceClassification"},
    fixed={**BERT.fixed, "positions": "sinusoidal", "vocab_size": 0},
    fields=(
        *(entry for entry in BERT.fields if entry.ours not in ("vocab_size", "token_types")),
        Field("features", "audio.features", "fbank"),
        Field("bands", "audio.bands", 80),
        Field("deltas", "audio.deltas", 0),
        Field("normalise", "audio.normalise", True),
        Field("stack", "audio.stack", 1),
        Field("target", "audio.target", "input"),
    ),
    assumed={},
    prefix="speech.",
    body=(link("embeddings.projection", "embeddings.tokens"), *BERT.body[1:]),
    heads={
        "speech": (
            link("head.dense", "head_dense"),
            link("head.LayerNorm", "head_norm"),
            link("head.output", "head"),
        ),
        CLASSIFICATION: (link("layer_mix", "mix"), link("pooler", "pooler"), link("classifier", "head")),
    },
    shapes={"base": (3, 768), "medium": (6, 768), "large": (12, 768)},
)
