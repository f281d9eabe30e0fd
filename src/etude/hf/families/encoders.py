"""The tables of the encoder families."""

from dataclasses import replace

from etude.hf.families.base import Family, Field, Link, Rate, link
from etude.hf.task_config import stock_task_classes
from etude.model.config import CHOICE, CLASSIFICATION, TAGGING

_ENCODER = {"causal": False, "norm_first": False}
_FIELDS = (
    Field("vocab_size", "vocab_size", 30522),
    Field("max_positions", "max_position_embeddings", 512),
    Field("token_types", "type_vocab_size", 2),
    Field("activation", "hidden_act", "gelu"),
    Field("norm_eps", "layer_norm_eps", 1e-12),
    Field("layers", "num_hidden_layers", 12),
    Field("embedding_dropout", "hidden_dropout_prob", 0.1),
    Field("residual_dropout", "hidden_dropout_prob", 0.1),
    Field("attention_dropout", "attention_probs_dropout_prob", 0.1),
    Field("head_dropout", "classifier_dropout"),
)
_CLASSIFIER_RATE = Rate(("classifier_dropout", "hidden_dropout_prob"), 0.1)


def _widths(hidden: int, heads: int, ffn: int) -> tuple[Field, ...]:
    return (
        Field("hidden", "hidden_size", hidden),
        Field("heads", "num_attention_heads", heads),
        Field("ffn", "intermediate_size", ffn),
    )


def _task_heads(pooler: str, two_layers: bool = False) -> dict[str, tuple[Link, ...]]:
    """With `two_layers`, a classifier holds its own pooler."""
    head = link("classifier", "head")
    own = link("classifier.dense", "pooler"), link("classifier.out_proj", "head")
    pooled = link(pooler, "pooler"), head
    return {CLASSIFICATION: own if two_layers else pooled, CHOICE: pooled, TAGGING: (head,)}


_EMBEDDINGS = (
    link("embeddings.word_embeddings", "embeddings.tokens"),
    link("embeddings.position_embeddings", "embeddings.positions"),
    link("embeddings.token_type_embeddings", "embeddings.types"),
    link("embeddings.LayerNorm", "embeddings.norm"),
)
_BERT_HEAD = (
    link("cls.predictions.transform.dense", "head_dense"),
    link("cls.predictions.transform.LayerNorm", "head_norm"),
    link("cls.predictions", "head"),
)

BERT = Family(
    name="bert",
    classes={"masked": "BertForMaskedLM", "pairs": "BertForPreTraining"} | stock_task_classes("Bert"),
    fixed=_ENCODER,
    fields=(*_FIELDS, *_widths(768, 12, 3072)),
    assumed={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    },
    prefix="bert.",
    bare="BertModel",
    body=(
        *_EMBEDDINGS,
        link("embeddings_project", "embeddings.widen"),
        link("encoder.layer.{}.attention.self.query", "blocks.{}.attention.query"),
        link("encoder.layer.{}.attention.self.key", "blocks.{}.attention.key"),
        link("encoder.layer.{}.attention.self.value", "blocks.{}.attention.value"),
        link("encoder.layer.{}.attention.output.dense", "blocks.{}.attention.output"),
        link("encoder.layer.{}.attention.output.LayerNorm", "blocks.{}.attention_norm"),
        link("encoder.layer.{}.intermediate.dense", "blocks.{}.mlp.up"),
        link("encoder.layer.{}.output.dense", "blocks.{}.mlp.down"),
        link("encoder.layer.{}.output.LayerNorm", "blocks.{}.mlp_norm"),
    ),
    heads={
        "masked": _BERT_HEAD,
        "pairs": (
            *_BERT_HEAD,
            link("bert.pooler.dense", "pooler"),
            link("cls.seq_relationship", "pair_head"),
        ),
        **_task_heads("bert.pooler.dense"),
    },
    init="neighbours",
    quick_shape=(2, 128),
    shapes={"mini": (4, 256), "small": (4, 512), "base": (12, 768), "large": (24, 1024)},
)

ROBERTA = replace(
    BERT,
    name="roberta",
    classes={"masked": "RobertaForMaskedLM"} | stock_task_classes("Roberta"),
    fixed=_ENCODER | {"head_activation": "gelu"},
    fields=(
        *BERT.fields,
        Field("vocab_size", "vocab_size", 50265),
        Field("positions_after", "pad_token_id", 1),
    ),
    prefix="roberta.",
    bare="RobertaModel",
    heads={
        "masked": (
            link("lm_head.dense", "head_dense"),
            link("lm_head.layer_norm", "head_norm"),
            link("lm_head", "head"),
        ),
        **_task_heads("roberta.pooler.dense", two_layers=True),
    },
    head_dropouts={
        CLASSIFICATION: (_CLASSIFIER_RATE, _CLASSIFIER_RATE),
        CHOICE: (Rate(), Rate(("hidden_dropout_prob",), 0.1)),
    },
    init=None,
)

XLM_ROBERTA = replace(
    ROBERTA,
    name="xlm-roberta",
    bare="XLMRobertaModel",
    classes={"masked": "XLMRobertaForMaskedLM"} | stock_task_classes("XLMRoberta"),
)

ELECTRA = replace(
    BERT,
    name="electra",
    classes={"masked": "ElectraForMaskedLM", "discriminator": "ElectraForPreTraining"}
    | stock_task_classes("Electra"),
    fixed=_ENCODER | {"head_activation": "gelu", "pooler_activation": "gelu"},
    assumed={**BERT.assumed, "summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"},
    fields=(*_FIELDS, *_widths(256, 4, 1024), Field("embedding_size", "embedding_size", 128)),
    prefix="electra.",
    bare="ElectraModel",
    heads={
        "masked": (
            link("generator_predictions.dense", "head_dense"),
            link("generator_predictions.LayerNorm", "head_norm"),
            link("generator_lm_head", "head"),
        ),
        "discriminator": (
            link("discriminator_predictions.dense", "head_dense"),
            link("discriminator_predictions.dense_prediction", "head"),
        ),
        **_task_heads("sequence_summary.summary", two_layers=True),
    },
    head_dropouts={
        CLASSIFICATION: (_CLASSIFIER_RATE, _CLASSIFIER_RATE),
        CHOICE: (Rate(("summary_first_dropout",)), Rate(("summary_last_dropout",), 0.1)),
    },
    shapes={"small": (12, 256), "base": (12, 768), "large": (24, 1024)},
)

DISTILBERT = Family(
    name="distilbert",
    classes={"masked": "DistilBertForMaskedLM"} | stock_task_classes("DistilBert"),
    fixed=_ENCODER | {"pooler_activation": "relu", "norm_eps": 1e-12, "drop_attention_output": False},
    fields=(
        Field("vocab_size", "vocab_size", 30522),
        Field("max_positions", "max_position_embeddings", 512),
        Field("layers", "n_layers", 6),
        Field("hidden", "dim", 768),
        Field("heads", "n_heads", 12),
        Field("ffn", "hidden_dim", 3072),
        Field("activation", "activation", "gelu"),
        Field("embedding_dropout", "dropout", 0.1),
        Field("residual_dropout", "dropout", 0.1),
        Field("attention_dropout", "attention_dropout", 0.1),
        Field("head_dropout", "seq_classif_dropout", 0.2),
    ),
    aliases={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    head_dropouts={TAGGING: (Rate(), Rate(("dropout",), 0.1))},
    assumed={"sinusoidal_pos_embds": False, "tie_word_embeddings": True},
    prefix="distilbert.",
    bare="DistilBertModel",
    body=(
        *_EMBEDDINGS,
        link("transformer.layer.{}.attention.q_lin", "blocks.{}.attention.query"),
        link("transformer.layer.{}.attention.k_lin", "blocks.{}.attention.key"),
        link("transformer.layer.{}.attention.v_lin", "blocks.{}.attention.value"),
        link("transformer.layer.{}.attention.out_lin", "blocks.{}.attention.output"),
        link("transformer.layer.{}.sa_layer_norm", "blocks.{}.attention_norm"),
        link("transformer.layer.{}.ffn.lin1", "blocks.{}.mlp.up"),
        link("transformer.layer.{}.ffn.lin2", "blocks.{}.mlp.down"),
        link("transformer.layer.{}.output_layer_norm", "blocks.{}.mlp_norm"),
    ),
    heads={
        "masked": (
            link("vocab_transform", "head_dense"),
            link("vocab_layer_norm", "head_norm"),
            link("vocab_projector", "head"),
        ),
        **_task_heads("pre_classifier"),
    },
    init=None,
)
