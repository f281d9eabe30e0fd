"""The rules for defaults that follow from the sizes of the data and the model. `resolve.py` applies them.

They give the vocabulary's size, the run's length, the learning rates, and a new model's architecture.
"""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache

from etude.config.schema import OWN_OBJECTIVE, Config, ModelConfig
from etude.config.settings import Pretraining, Settings, flatten
from etude.data.text.corpus import TextDataset
from etude.data.text.packing import passage_splits
from etude.errors import ConfigError
from etude.hf.families.base import Family
from etude.hf.families.registry import find_buildable_family, has_chosen_size
from etude.hf.limits import check_loadable
from etude.model.config import TransformerConfig, with_expert_options
from etude.model.long_context import with_context_options
from etude.objectives.registry import find_objective, list_variants
from etude.utils.rng import Stream
from etude.utils.summary import HARMLESS_EPOCHS

_QUICK_RUN_TOKENS = 2_000_000  # a few minutes on a CPU
_QUICK_RUN_FLOPS = 2e13
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
_MIN_STEPS = 20
# The run on which the learning rates below were tuned.
_TUNED_HIDDEN_SIZE, _TUNED_VOCAB_SIZE, _TUNED_STEPS = 128, 4096, 500
# By `model.init`: Muon's learning rate, AdamW's ratio to it, and the embeddings' ratio to that.
_LR_BY_INIT = {"scaled": (0.02, 0.4, 12.0), "classic": (0.02, 0.4, 1.0), "neighbours": (0.01, 0.2, 0.1)}
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_HIDDEN_PER_LAYER = 64  # the usual ratio of the hidden size to the depth


def default_vocab_size(config: Config, text_bytes: int, alphabet: int = 0) -> int:
    """Return the vocabulary size for a new tokenizer, which grows with the square root of the text.

    A small model would spend most of its time on a large vocabulary. A large alphabet comes on top.
    """
    largest = 32768 if has_chosen_size(config.model) else 4096
    return min(largest, max(512, 2 ** round(math.log2(text_bytes) / 2))) + 512 * round(alphabet / 512)


def text_length_defaults(
    config: Config, architecture: TransformerConfig, corpus: TextDataset
) -> tuple[Settings, float]:
    """Return the sequence length, batch size and length of a run on text, and the epochs that they make."""
    if config.model.pretrained:
        quick = _QUICK_RUN_FLOPS / (6 * architecture.parameter_count())
        # All of the text is read once, whatever that costs, and up to three times where that is quick.
        budget = corpus.train_tokens * min(3, max(1, quick // corpus.train_tokens))
        seq_len = config.model.max_positions or min(256, architecture.context)
    else:
        budget, seq_len = _pretraining_tokens(config, architecture, corpus.train_tokens), architecture.context
    settings, tokens = _batch_and_length(config, config.data.seq_len or seq_len, budget, corpus)
    return settings, tokens / corpus.train_tokens


def _pretraining_tokens(config: Config, architecture: TransformerConfig, data_tokens: int) -> float:
    if has_chosen_size(config.model):
        tokens: float = _TOKENS_PER_PARAMETER * architecture.parameter_count()
    else:
        tokens = min(900 * math.sqrt(data_tokens), _QUICK_RUN_TOKENS)
    factor = find_objective(config.objective.name).token_budget_factor
    return min(tokens, HARMLESS_EPOCHS * data_tokens) * factor


def _batch_and_length(
    config: Config, seq_len: int, budget: float, corpus: TextDataset
) -> tuple[Settings, float]:
    """Return the batch size and the length for a `budget` of tokens, and the tokens that they make."""
    train = config.train
    tokens = train.tokens or corpus.train_tokens * (train.epochs or 0) or budget
    example_tokens = passage_splits(corpus, seq_len, config.data.packing, Stream(0)).tokens_per_example
    batch_tokens = max(1024, 2 ** round(math.log2(1.4 * math.sqrt(tokens))))
    row_tokens = seq_len if config.data.packing else example_tokens
    batch_size = train.batch_size or max(1, round(batch_tokens / row_tokens))
    settings: Settings = {"data.seq_len": seq_len, "train.batch_size": batch_size}
    if train.tokens or train.epochs:
        return settings, tokens
    steps = train.steps or max(_MIN_STEPS, 10 * round(tokens / (batch_size * example_tokens) / 10))
    is_one_epoch = not train.steps and tokens == corpus.train_tokens
    if is_one_epoch and tokens > _MIN_STEPS / 2 * batch_size * example_tokens:
        return settings | {"train.epochs": 1}, tokens  # a round number of steps could leave some of it unread
    return settings | {"train.steps": steps}, steps * batch_size * example_tokens


def new_model_defaults(config: Config, architecture: TransformerConfig, epochs: float) -> Settings:
    """Return the shape, dropout and initialization of a model that is trained from scratch."""
    dropout = config.model.dropout
    if dropout is None:
        dropout = 0.1 if round(epochs) > HARMLESS_EPOCHS else 0.0
    has_dropout = find_buildable_family(config.model).has_option("residual_dropout")
    shape = ("layers", "hidden", "heads", "kv_heads", "ffn", "tie_embeddings")
    return {f"model.{name}": getattr(architecture, name) for name in shape} | {
        "model.dropout": dropout,
        "model.attention_dropout": dropout if has_dropout else 0.0,
        "model.init": _default_init(config),
    }


def _default_init(config: Config) -> str:
    """Return `model.init`, or its default."""
    usual = find_buildable_family(config.model).init or "classic"
    # LAMB moves a tensor in proportion to its norm, so one that starts at zero would hardly move.
    return config.model.init or ("classic" if usual == "scaled" and config.optim.name == "lamb" else usual)


def pretraining_lr_defaults(config: Config, architecture: TransformerConfig, steps: float | None) -> Settings:
    """Return the learning rates of a run from scratch. `steps` is its length, if it trains on text."""
    size_ratio = _TUNED_HIDDEN_SIZE / max(_TUNED_HIDDEN_SIZE, architecture.hidden)
    init = _default_init(config)
    muon_lr, adamw_ratio, embedding_ratio = _LR_BY_INIT[init]
    if steps and config.optim.name == "muon" and init == "scaled" and config.optim.adamw_lr_ratio is None:
        # Each row of a small head is trained often, and wants small steps, if there are enough of them
        # to carry it from zero. The embeddings keep their learning rate.
        share = min(1, math.sqrt(architecture.vocab_size / _TUNED_VOCAB_SIZE) * max(1, _TUNED_STEPS / steps))
        adamw_ratio, embedding_ratio = adamw_ratio * share, round(embedding_ratio / share, 1)
    return {
        "optim.lr": muon_lr if config.optim.name == "muon" else float(f"{3e-3 * size_ratio:.2g}"),
        "optim.adamw_lr_ratio": round(adamw_ratio * math.sqrt(size_ratio), 3),
        "optim.embedding_lr_ratio": embedding_ratio,
    }


def fine_tuning_lr_defaults(
    config: Config, architecture: TransformerConfig, pretraining: Pretraining | None, is_task: bool
) -> Settings:
    """Return the learning rates of a run that starts from a model. `config` must have its batch size."""
    continues = _continues_pretraining(config)
    if continues and pretraining and pretraining.lr and pretraining.name == config.optim.name:
        assert config.train.batch_size and config.data.seq_len
        batch_tokens = config.train.batch_size * config.data.seq_len
        share = min(1.0, math.sqrt(batch_tokens / pretraining.batch_tokens))  # a smaller batch is noisier
        return {
            "optim.lr": float(f"{pretraining.lr * share:.2g}"),
            "optim.adamw_lr_ratio": pretraining.adamw_lr_ratio,
            "optim.embedding_lr_ratio": pretraining.embedding_lr_ratio,
        }
    if is_task:  # this passes near the usual learning rates of MiniLM, BERT base and BERT large
        lr = min(5e-4, max(1e-5, 1e-4 * (384 / architecture.hidden) ** 1.5))
    else:  # and this near those of GPT-2 and of models with billions of parameters
        lr = min(1e-3, max(1e-5, 5e-5 * (768 / architecture.hidden) ** 1.5))
    if pretraining and pretraining.name == "muon" and pretraining.embedding_lr_ratio > 1:
        # model.init=scaled has larger weights.
        lr = 3e-3 * min(1, _TUNED_HIDDEN_SIZE / architecture.hidden) ** 1.5
    if config.model.lora.rank:
        lr = max(lr, min(1e-3, max(2e-4, 10 * lr)))
    elif config.model.freeze == "all":
        lr = 3e-3
    return {
        "optim.lr": 1e-3 if config.optim.name == "muon" else float(f"{lr:.2g}"),
        "optim.adamw_lr_ratio": 0.05,
        "optim.embedding_lr_ratio": 1.0,
    }


def inherited_optimizer(config: Config, typed: Collection[str], pretraining: Pretraining | None) -> Settings:
    """Return the optimizer that pre-trained the model, if this run continues that pre-training in full.

    Weights that Muon has grown are too large for the steps with which published models are fine-tuned.
    Keys that the user has `typed` are left out.
    """
    if pretraining is None or not _continues_pretraining(config):
        return {}
    if "optim.name" in typed and config.optim.name != pretraining.name:
        return {}
    if "optim.lr" in typed and "optim.name" not in typed:  # then it is meant for the recipe's optimizer
        return {}
    optim = pretraining.model_dump(include={"name", "orthogonalisation", "betas"}) | {"schedule": "wsd"}
    return {key: value for key, value in flatten(optim, "optim.").items() if key not in typed}


def _continues_pretraining(config: Config) -> bool:
    return config.objective.name in list_variants(OWN_OBJECTIVE) and not config.model.lora.rank


def default_weight_decay(config: Config, epochs: float, steps: float | None) -> float:
    """Return 0, or for Muon on much-repeated text a decay that forgets in about two epochs at the peak lr."""
    if not (steps and config.optim.name == "muon" and config.optim.lr and round(epochs) > HARMLESS_EPOCHS):
        return 0.0
    return float(f"{min(0.1, epochs / (2 * steps * config.optim.lr)):.2g}")


def derive_architecture(model: ModelConfig, vocab_size: int, seq_len: int | None) -> TransformerConfig:
    """Return the architecture that the keys describe. Those not set are derived from those that are."""
    layers, hidden = _shape_for_size(model, vocab_size, seq_len)
    architecture = _build_architecture(
        model, model.layers or layers, model.hidden or hidden, vocab_size, seq_len
    )
    _check_shape(architecture, model)
    architecture = with_context_options(with_expert_options(architecture, model), model)
    check_loadable(architecture)
    dropout = model.dropout or 0.0
    return replace(
        architecture,
        embedding_dropout=dropout,
        residual_dropout=dropout,
        attention_dropout=model.attention_dropout or 0.0,
    )


def _build_architecture(
    model: ModelConfig, layers: int, hidden: int, vocab_size: int, seq_len: int | None
) -> TransformerConfig:
    family = find_buildable_family(model)
    heads = model.heads or _default_heads(hidden, model.kv_heads or 1)
    # A gated MLP is narrower, so that it has as many parameters.
    ffn = 32 * math.ceil(hidden / 12) if family.fixed_options.get("gated_mlp") else 4 * hidden
    positions = model.max_positions or seq_len or _default_seq_len(hidden, family)
    memory = positions if model.memory is None else model.memory
    return family.make_architecture(
        vocab_size=vocab_size + -vocab_size % (model.vocab_multiple or 1),
        embedding_size=model.embedding_size or (hidden if family.has_option("embedding_size") else None),
        max_positions=positions,
        memory=memory if family.has_option("memory") else None,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=model.kv_heads or heads,
        head_dim=hidden // heads,
        ffn=model.ffn or ffn,
        tie_embeddings=model.tie_embeddings,
        **(model.audio.model_dump() if family.has_option("features") else {}),
    )


@cache
def _default_heads(hidden: int, multiple_of: int) -> int:
    target = hidden / (32 if hidden <= 128 else 64)
    fitting = [heads for heads in range(multiple_of, hidden + 1, multiple_of) if hidden % (2 * heads) == 0]
    return min(fitting, key=lambda heads: abs(heads - target), default=multiple_of)


def _default_seq_len(hidden: int, family: Family) -> int:
    if family.has_option("features"):
        return min(1500, max(256, 2 * hidden))
    if "masked" in family.classes or family.has_option("memory"):  # XL memory makes up for a short sequence
        return min(512, max(64, 2 ** round(math.log2(hidden / 2))))
    return min(2048, max(64, 2 ** round(math.log2(hidden))))


def _shape_for_size(model: ModelConfig, vocab_size: int, seq_len: int | None) -> tuple[int, int]:
    """Return the layers and the hidden size for `model.size`, which is a name or a parameter count."""
    family = find_buildable_family(model)
    if model.size is None:
        return family.quick_shape
    if model.size.lower() in family.shapes:
        return family.shapes[model.size.lower()]
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmb]?)", model.size.lower())
    if not match or not float(match[1]):
        names = ", ".join(family.shapes)
        raise ConfigError(
            f"model.size={model.size}: give a parameter count such as 30m or 1b, or one of {names}."
        )
    target = float(match[1]) * _UNITS[match[2]]

    def misfit(shape: tuple[int, int]) -> float:
        count = _build_architecture(model, *shape, vocab_size, seq_len).parameter_count()
        return 8 * abs(math.log(count / target)) + abs(math.log(shape[1] / shape[0] / _HIDDEN_PER_LAYER))

    usual = [32, 64, 96, *range(128, 1024, 64), *range(1024, 8193, 256)]
    heads = 2 * (model.heads or model.kv_heads or 1)
    hidden_sizes = [model.hidden] if model.hidden else [heads * math.ceil(size / heads) for size in usual]
    depths = [model.layers] if model.layers else range(1, 129)
    return min(((layers, hidden) for hidden in hidden_sizes for layers in depths), key=misfit)


def _check_shape(architecture: TransformerConfig, model: ModelConfig) -> None:
    family = find_buildable_family(model)
    hidden, heads, kv_heads = architecture.hidden, architecture.heads, architecture.kv_heads
    if hidden % heads:
        raise ConfigError(f"model.hidden={hidden} should be a multiple of model.heads={heads}.")
    if (architecture.positions == "rotary" or architecture.rotary_places) and architecture.head_dim % 2:
        raise ConfigError(
            f"Rotary positions need model.hidden={hidden} to be a multiple of twice model.heads={heads}."
        )
    if architecture.positions == "relative" and hidden % 2:
        raise ConfigError(f"Relative positions need model.hidden={hidden} to be even.")
    if architecture.target == "linear" and model.audio.features not in (None, "mel"):
        raise ConfigError("model.audio.target=linear has the frames of model.audio.features=mel.")
    if model.memory and not family.has_option("memory"):
        raise ConfigError("model.memory needs relative positions. Add model.family=xl.")
    if heads % kv_heads:
        raise ConfigError(f"model.heads={heads} should be a multiple of model.kv_heads={kv_heads}.")
    if model.tie_embeddings is False and not family.has_option("tie_embeddings"):
        raise ConfigError(f"model.tie_embeddings=false: the {model.family} family always ties them.")
    if model.embedding_size and not family.has_option("embedding_size"):
        raise ConfigError(
            f"model.embedding_size: the {model.family} family's embeddings have the hidden size."
        )
    if kv_heads != heads and not family.has_option("kv_heads"):
        raise ConfigError(
            f"model.kv_heads={kv_heads}: the {model.family} family has no grouped-query attention."
        )
