"""The rules for defaults that follow from the sizes of the data and the model. `resolve.py` applies them."""

import math
from collections.abc import Collection

from etude.config.schema import OWN_OBJECTIVE, Config
from etude.config.settings import (
    Settings,
    flatten,
)
from etude.config.stored import Pretraining
from etude.data.text.corpus import TextDataset
from etude.data.text.packing import passage_splits
from etude.hf.families.registry import find_buildable_family, has_chosen_size
from etude.model.config import TransformerConfig
from etude.objectives.registry import find_objective, list_variants
from etude.utils.rng import Stream

_QUICK_RUN_TOKENS = 2_000_000  # a few minutes on a CPU
_QUICK_RUN_FLOPS = 2e13
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
_HARMLESS_EPOCHS = 4  # Muennighoff et al. (2023)
_MIN_STEPS = 20
# The run on which the learning rates below were tuned.
_TUNED_HIDDEN_SIZE, _TUNED_VOCAB_SIZE, _TUNED_STEPS = 128, 4096, 500
# By `model.init`: Muon's learning rate, AdamW's ratio to it, and the embeddings' ratio to that.
_LR_BY_INIT = {"scaled": (0.02, 0.4, 12.0), "classic": (0.02, 0.4, 1.0), "neighbours": (0.01, 0.2, 0.1)}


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
        seq_len = min(256, architecture.context)
    else:
        budget, seq_len = _pretraining_tokens(config, architecture, corpus.train_tokens), architecture.context
    settings, tokens = _batch_and_length(config, config.data.seq_len or seq_len, budget, corpus)
    return settings, tokens / corpus.train_tokens


def _pretraining_tokens(config: Config, architecture: TransformerConfig, data_tokens: int) -> float:
    if has_chosen_size(config.model):
        tokens: float = _TOKENS_PER_PARAMETER * architecture.parameter_count()
    else:
        tokens = min(900 * math.sqrt(data_tokens), _QUICK_RUN_TOKENS)
    return (
        min(tokens, _HARMLESS_EPOCHS * data_tokens)
        * find_objective(config.objective.name).token_budget_factor
    )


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
        dropout = 0.1 if round(epochs) > _HARMLESS_EPOCHS else 0.0
    shape = ("layers", "hidden", "heads", "kv_heads", "ffn", "tie_embeddings")
    return {f"model.{name}": getattr(architecture, name) for name in shape} | {
        "model.dropout": dropout,
        "model.attention_dropout": dropout
        if find_buildable_family(config.model).has_option("residual_dropout")
        else 0.0,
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
        lr = (
            3e-3 * min(1, _TUNED_HIDDEN_SIZE / architecture.hidden) ** 1.5
        )  # model.init=scaled has larger weights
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
    if not (steps and config.optim.name == "muon" and config.optim.lr and round(epochs) > _HARMLESS_EPOCHS):
        return 0.0
    return float(f"{min(0.1, epochs / (2 * steps * config.optim.lr)):.2g}")
