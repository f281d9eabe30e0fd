"""The families that `transformers` has no class for: GLM, Transformer-XL, sliced BERT, speech, and any MoE.

They are saved in the same format as the others, under model types that only Etude loads.
"""

from dataclasses import replace

from etude.hf.families.base import CUSTOM_PREFIX, Family, Field, without
from etude.hf.families.decoders import NO_BIASES, QWEN3, decoder_classes
from etude.hf.families.encoders import BERT
from etude.hf.task_config import stock_task_classes
from etude.model.config import CLASSIFICATION, CTC
from etude.model.rotary import Rotary
from etude.tasks.registry import TASKS

# GLM and Transformer-XL have blocks like Qwen3's, and save their modules under Etude's own names.
_MODULES = (
    *QWEN3.body,
    "embeddings.positions",
    "embeddings.spans",
    "relative",
    "blocks.{}.attention.distance",
)
_BLOCKS = {
    "norm": "rms",
    "norm_eps": 1e-6,
    "qk_norm": True,
    "gated_mlp": True,
    "activation": "silu",
} | NO_BIASES
_INFILLING = {"causal": False, "span_positions": True}
_CLASSIFIER = {"pooler": "pooler", "head": "classifier"}

GLM = Family(
    model_type=f"{CUSTOM_PREFIX}glm",
    classes={"infilling": "EtudeGlmForInfilling"} | stock_task_classes("EtudeGlm"),
    fixed_options=_BLOCKS | _INFILLING | {"rotary_places": True, "rotary": Rotary(rope_theta=1000.0)},
    fields={
        "vocab_size": Field("vocab_size", 32768),
        "max_positions": Field("max_position_embeddings", 512),
        "layers": Field("num_hidden_layers", 12),
        "hidden": Field("hidden_size", 768),
        "heads": Field("num_attention_heads", 12),
        "ffn": Field("intermediate_size"),
        "tie_embeddings": Field("tie_word_embeddings", False),
        "embedding_dropout": Field("embedding_dropout", 0.0),
        "residual_dropout": Field("residual_dropout", 0.0),
        "attention_dropout": Field("attention_dropout", 0.0),
    },
    body_prefix="transformer.",
    body={name: name for name in _MODULES},
    heads={"causal": {"head": "head"}, "infilling": {"head": "head"}} | dict.fromkeys(TASKS, _CLASSIFIER),
    init="scaled",
    shapes={"base": (12, 768), "large": (24, 1024)},
)

# GLM with Transformer-XL's relative positions and memory.
GLM_XL = replace(
    GLM,
    model_type=f"{CUSTOM_PREFIX}glm_xl",
    classes={"infilling": "EtudeGlmXlForInfilling"} | stock_task_classes("EtudeGlmXl"),
    fixed_options=_BLOCKS | _INFILLING | {"positions": "relative"},
    fields={**GLM.fields, "kv_heads": Field("num_key_value_heads"), "memory": Field("memory_length", 0)},
    init=None,
)

XL = replace(
    GLM_XL,
    model_type=f"{CUSTOM_PREFIX}xl",
    classes=decoder_classes("EtudeXl"),
    fixed_options=_BLOCKS | {"positions": "relative"},
    variants={"infilling": GLM_XL.model_type},
    init="scaled",
)

# A supernet's sub-model: a BERT whose heads do not add up to its hidden size.
SLICED_BERT = replace(
    BERT,
    model_type=f"{CUSTOM_PREFIX}sliced_bert",
    classes={kind: f"EtudeSliced{name}" for kind, name in BERT.classes.items()},
    fields={**BERT.fields, "head_dim": Field("head_dim")},
    init=None,
)

# BERT's blocks, under BERT's names, between a projection of the audio frames and a head.
SPEECH = Family(
    model_type=f"{CUSTOM_PREFIX}speech",
    classes={
        "speech": "EtudeSpeechForPreTraining",
        CLASSIFICATION: "EtudeSpeechForSequenceClassification",
        CTC: "EtudeSpeechForCTC",
    },
    fixed_options={**BERT.fixed_options, "positions": "sinusoidal", "vocab_size": 0},
    fields={
        **without(BERT.fields, "vocab_size", "token_types"),
        "features": Field("audio.features", "fbank"),
        "bands": Field("audio.bands", 80),
        "deltas": Field("audio.deltas", 0),
        "normalise": Field("audio.normalise", True),
        "stack": Field("audio.stack", 1),
        "target": Field("audio.target", "input"),
    },
    body_prefix="speech.",
    body={**BERT.body, "embeddings.tokens": "embeddings.projection"},
    heads={
        "speech": {"head_dense": "head.dense", "head_norm": "head.LayerNorm", "head": "head.output"},
        CLASSIFICATION: {"mix": "layer_mix", **_CLASSIFIER},
        CTC: {"head": "lm_head"},
    },
    shapes={"base": (3, 768), "medium": (6, 768), "large": (12, 768)},
)


def with_experts(dense: Family) -> Family:
    """Return a dense family as a mixture of experts.

    It gets a model type that `transformers` refuses, since that would load the dense class without its MLPs.
    """
    return replace(
        dense,
        model_type=f"{CUSTOM_PREFIX}{dense.model_type.removeprefix(CUSTOM_PREFIX)}_moe",
        dense_type=dense.model_type,
        classes={kind: f"EtudeMoe{name.removeprefix('Etude')}" for kind, name in dense.classes.items()},
        fields={
            **dense.fields,
            "experts": Field("num_local_experts"),
            "experts_per_token": Field("num_experts_per_tok", 2),
            "expert_every": Field("decoder_sparse_step", 1),
        },
        body={
            **dense.body,
            "blocks.{}.mlp.router": "experts.{}.router",
            "blocks.{}.mlp.experts.gate": "experts.{}.gate",
            "blocks.{}.mlp.experts.up": "experts.{}.up",
            "blocks.{}.mlp.experts.down": "experts.{}.down",
        },
        init=None,
    )
