"""The encoder families: BERT, RoBERTa, XLM-RoBERTa, ELECTRA, DistilBERT and ModernBERT.

`Family`, in `base.py`, says what each argument means.
"""

from dataclasses import replace

from etude.hf.families.base import DropoutField, Family, Field
from etude.hf.families.converters import RotaryFieldsByLayer, TwoSidedWindows
from etude.hf.task_config import stock_task_classes
from etude.model.config import CHOICE, CLASSIFICATION, QA, REWARD, TAGGING

_SEQUENCE_KINDS = (CLASSIFICATION, REWARD)  # both are a `ForSequenceClassification`
_EMBEDDINGS = {
    "embeddings.tokens": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.types": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
}
_BERT_LM_HEAD = {
    "head_dense": "cls.predictions.transform.dense",
    "head_norm": "cls.predictions.transform.LayerNorm",
    "head": "cls.predictions",
}
# The classifiers of RoBERTa and ELECTRA hold a pooler of their own.
_TWO_LAYER_CLASSIFIER = {"pooler": "classifier.dense", "head": "classifier.out_proj"}
_CLASSIFIER_DROPOUT = DropoutField(("classifier_dropout", "hidden_dropout_prob"), 0.1)
_NO_DROPOUT = {QA: (DropoutField(), DropoutField())}


def _task_heads(pooler: str) -> dict[str, dict[str, str]]:
    """Return the modules of each task's head, for a family whose pooler has this name in HF."""
    pooled = {"pooler": pooler, "head": "classifier"}
    by_token = {TAGGING: {"head": "classifier"}, QA: {"head": "qa_outputs"}}
    return dict.fromkeys((*_SEQUENCE_KINDS, CHOICE), pooled) | by_token


BERT = Family(
    model_type="bert",
    classes={"masked": "BertForMaskedLM", "pairs": "BertForPreTraining"} | stock_task_classes("Bert"),
    fixed_options={"causal": False, "norm_place": "sum", "embedding_norm": True},
    fields={
        "vocab_size": Field("vocab_size", 30522),
        "max_positions": Field("max_position_embeddings", 512),
        "token_types": Field("type_vocab_size", 2),
        "layers": Field("num_hidden_layers", 12),
        "hidden": Field("hidden_size", 768),
        "heads": Field("num_attention_heads", 12),
        "ffn": Field("intermediate_size", 3072),
        "activation": Field("hidden_act", "gelu"),
        "norm_eps": Field("layer_norm_eps", 1e-12),
        "embedding_dropout": Field("hidden_dropout_prob", 0.1),
        "residual_dropout": Field("hidden_dropout_prob", 0.1),
        "attention_dropout": Field("attention_probs_dropout_prob", 0.1),
        "head_dropout": Field("classifier_dropout"),
    },
    required_values={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    },
    head_dropouts=_NO_DROPOUT,
    body_prefix="bert.",
    body={
        **_EMBEDDINGS,
        "embeddings.widen": "embeddings_project",  # only with `embedding_size`, as in ELECTRA
        "blocks.{}.attention.query": "encoder.layer.{}.attention.self.query",
        "blocks.{}.attention.key": "encoder.layer.{}.attention.self.key",
        "blocks.{}.attention.value": "encoder.layer.{}.attention.self.value",
        "blocks.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "blocks.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "blocks.{}.mlp.up": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.mlp.down": "encoder.layer.{}.output.dense",
        "blocks.{}.mlp_norm": "encoder.layer.{}.output.LayerNorm",
    },
    heads={
        "masked": _BERT_LM_HEAD,
        "pairs": _BERT_LM_HEAD | {"pooler": "bert.pooler.dense", "pair_head": "cls.seq_relationship"},
        **_task_heads("bert.pooler.dense"),
    },
    init="neighbours",
    quick_shape=(2, 128),
    shapes={"mini": (4, 256), "small": (4, 512), "base": (12, 768), "large": (24, 1024)},
)

# BERT, with positions that count from after the pad id.
ROBERTA = replace(
    BERT,
    model_type="roberta",
    classes={"masked": "RobertaForMaskedLM"} | stock_task_classes("Roberta"),
    fixed_options={**BERT.fixed_options, "head_activation": "gelu"},
    fields={
        **BERT.fields,
        "vocab_size": Field("vocab_size", 50265),
        "positions_after": Field("pad_token_id", 1),
    },
    head_dropouts={
        **_NO_DROPOUT,
        **dict.fromkeys(_SEQUENCE_KINDS, (_CLASSIFIER_DROPOUT, _CLASSIFIER_DROPOUT)),
        CHOICE: (DropoutField(), DropoutField(("hidden_dropout_prob",), 0.1)),
    },
    body_prefix="roberta.",
    heads={
        "masked": {"head_dense": "lm_head.dense", "head_norm": "lm_head.layer_norm", "head": "lm_head"},
        **_task_heads("roberta.pooler.dense"),
        **dict.fromkeys(_SEQUENCE_KINDS, _TWO_LAYER_CLASSIFIER),
    },
    init=None,
)

XLM_ROBERTA = replace(
    ROBERTA,
    model_type="xlm-roberta",
    classes={"masked": "XLMRobertaForMaskedLM"} | stock_task_classes("XLMRoberta"),
)

# BERT, with embeddings that may be smaller than the hidden size. Its generator is of the masked kind.
ELECTRA = replace(
    BERT,
    model_type="electra",
    classes={"masked": "ElectraForMaskedLM", "discriminator": "ElectraForPreTraining"}
    | stock_task_classes("Electra"),
    fixed_options={**BERT.fixed_options, "head_activation": "gelu", "pooler_activation": "gelu"},
    fields={
        **BERT.fields,
        "hidden": Field("hidden_size", 256),
        "heads": Field("num_attention_heads", 4),
        "ffn": Field("intermediate_size", 1024),
        "embedding_size": Field("embedding_size", 128),
    },
    required_values={
        **BERT.required_values,
        "summary_type": "first",
        "summary_use_proj": True,
        "summary_activation": "gelu",
    },
    head_dropouts={
        **_NO_DROPOUT,
        **dict.fromkeys(_SEQUENCE_KINDS, (_CLASSIFIER_DROPOUT, _CLASSIFIER_DROPOUT)),
        CHOICE: (DropoutField(("summary_first_dropout",)), DropoutField(("summary_last_dropout",), 0.1)),
    },
    body_prefix="electra.",
    heads={
        "masked": {
            "head_dense": "generator_predictions.dense",
            "head_norm": "generator_predictions.LayerNorm",
            "head": "generator_lm_head",
        },
        "discriminator": {
            "head_dense": "discriminator_predictions.dense",
            "head": "discriminator_predictions.dense_prediction",
        },
        **_task_heads("sequence_summary.summary"),
        **dict.fromkeys(_SEQUENCE_KINDS, _TWO_LAYER_CLASSIFIER),
    },
    shapes={"small": (12, 256), "base": (12, 768), "large": (24, 1024)},
)

DISTILBERT = Family(
    model_type="distilbert",
    classes={"masked": "DistilBertForMaskedLM"} | stock_task_classes("DistilBert"),
    fixed_options={
        **BERT.fixed_options,
        "pooler_activation": "relu",
        "norm_eps": 1e-12,
        "attention_output_dropout": "none",
    },
    fields={
        "vocab_size": Field("vocab_size", 30522),
        "max_positions": Field("max_position_embeddings", 512),
        "layers": Field("n_layers", 6),
        "hidden": Field("dim", 768),
        "heads": Field("n_heads", 12),
        "ffn": Field("hidden_dim", 3072),
        "activation": Field("activation", "gelu"),
        "embedding_dropout": Field("dropout", 0.1),
        "residual_dropout": Field("dropout", 0.1),
        "attention_dropout": Field("attention_dropout", 0.1),
        "head_dropout": Field("seq_classif_dropout", 0.2),
    },
    required_values={"sinusoidal_pos_embds": False, "tie_word_embeddings": True},
    aliases={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    head_dropouts={
        TAGGING: (DropoutField(), DropoutField(("dropout",), 0.1)),
        QA: (DropoutField(), DropoutField(("qa_dropout",), 0.1)),
    },
    body_prefix="distilbert.",
    body={
        **_EMBEDDINGS,
        "blocks.{}.attention.query": "transformer.layer.{}.attention.q_lin",
        "blocks.{}.attention.key": "transformer.layer.{}.attention.k_lin",
        "blocks.{}.attention.value": "transformer.layer.{}.attention.v_lin",
        "blocks.{}.attention.output": "transformer.layer.{}.attention.out_lin",
        "blocks.{}.attention_norm": "transformer.layer.{}.sa_layer_norm",
        "blocks.{}.mlp.up": "transformer.layer.{}.ffn.lin1",
        "blocks.{}.mlp.down": "transformer.layer.{}.ffn.lin2",
        "blocks.{}.mlp_norm": "transformer.layer.{}.output_layer_norm",
    },
    heads={
        "masked": {
            "head_dense": "vocab_transform",
            "head_norm": "vocab_layer_norm",
            "head": "vocab_projector",
        },
        **_task_heads("pre_classifier"),
    },
    init=None,
)

_MODERNBERT_TASK_HEAD = {"pooler": "head.dense", "pooler_norm": "head.norm", "head": "classifier"}

# An encoder of Llama's kind of blocks. Two layers in three see only a window on each side.
MODERNBERT = Family(
    model_type="modernbert",
    classes={"masked": "ModernBertForMaskedLM"} | stock_task_classes("ModernBert"),
    fixed_options={
        "causal": False,
        "embedding_norm": True,
        "positions": "rotary",
        "gated_mlp": True,
        "normed_pooler": True,
        "attention_output_dropout": "attention",
    },
    fields={
        "vocab_size": Field("vocab_size", 50368),
        "max_positions": Field("max_position_embeddings", 8192),
        "layers": Field("num_hidden_layers", 22),
        "hidden": Field("hidden_size", 768),
        "heads": Field("num_attention_heads", 12),
        "ffn": Field("intermediate_size", 1152),
        "activation": Field("hidden_activation", "gelu"),
        "head_activation": Field("classifier_activation", "gelu"),
        "pooler_activation": Field("classifier_activation", "gelu"),
        "pooling": Field("classifier_pooling", "cls"),
        "norm_eps": Field("norm_eps", 1e-5),
        "norm_bias": Field("norm_bias", False),
        "qkv_bias": Field("attention_bias", False),
        "attention_output_bias": Field("attention_bias", False),
        "mlp_bias": Field("mlp_bias", False),
        "head_dense_bias": Field("classifier_bias", False),
        "tie_embeddings": Field("tie_word_embeddings", True),
        "embedding_dropout": Field("embedding_dropout", 0.0),
        "attention_dropout": Field("attention_dropout", 0.0),
        "head_dropout": Field("classifier_dropout", 0.0),
    },
    converters=(
        TwoSidedWindows(3, "global_attn_every_n_layers"),
        RotaryFieldsByLayer((160000.0, 10000.0), ("global_rope_theta", "local_rope_theta"), True),
    ),
    required_values={"decoder_bias": True, "mlp_dropout": 0.0},
    body_prefix="model.",
    body={
        "embeddings.tokens": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
        "blocks.{}.attention_norm": "layers.{}.attn_norm",
        "blocks.{}.attention.query": "layers.{}.attn.Wqkv",
        "blocks.{}.attention.key": "layers.{}.attn.Wqkv",
        "blocks.{}.attention.value": "layers.{}.attn.Wqkv",
        "blocks.{}.attention.output": "layers.{}.attn.Wo",
        "blocks.{}.mlp_norm": "layers.{}.mlp_norm",
        "blocks.{}.mlp.gate": "layers.{}.mlp.Wi",
        "blocks.{}.mlp.up": "layers.{}.mlp.Wi",
        "blocks.{}.mlp.down": "layers.{}.mlp.Wo",
        "final_norm": "final_norm",
    },
    heads={
        "masked": {"head_dense": "head.dense", "head_norm": "head.norm", "head": "decoder"},
        **dict.fromkeys((*_SEQUENCE_KINDS, CHOICE, TAGGING, QA), _MODERNBERT_TASK_HEAD),
    },
    init=None,
)
