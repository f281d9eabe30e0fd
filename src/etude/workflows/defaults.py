"""Defaults that follow from the size of the data and of the model. A run stores what they came to."""

import math

from etude.config.keys import Settings, settings_of, updated
from etude.config.schema import Config
from etude.data.corpus import Corpus
from etude.model.architecture import Architecture
from etude.workflows.shape import architecture_of, family_of

_QUICK_RUN_TOKENS = 2_000_000  # a few minutes on a CPU
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
_HARMLESS_EPOCHS = 4  # Muennighoff et al. (2023)
_FEWEST_STEPS = 20
_TUNED_WIDTH = 128


def default_vocab_size(config: Config, text_bytes: int) -> int:
    """A small model would spend most of its time on a large vocabulary."""
    largest = 32768 if config.model.size or (config.model.hidden or 0) > 256 else 4096
    return min(largest, max(512, 2 ** round(math.log2(text_bytes) / 2)))


def resolve(config: Config, corpus: Corpus) -> Config:
    architecture = architecture_of(config.model, corpus.tokenizer.vocab_size, config.data.seq_len)
    length, tokens = _length(config, architecture, corpus.train_tokens)
    derived = (
        length | _model(config, architecture, tokens / corpus.train_tokens) | _rates(config, architecture)
    )
    given = settings_of(config)
    return updated(config, {key: value for key, value in derived.items() if given[key] is None})


def _length(config: Config, architecture: Architecture, data_tokens: int) -> tuple[Settings, float]:
    """The batch size and the steps, and how many tokens the run comes to."""
    train, seq_len = config.train, min(architecture.max_positions, data_tokens)
    tokens: float
    if train.tokens or train.epochs:
        tokens = train.tokens or data_tokens * (train.epochs or 0)
    elif config.model.size:
        tokens = min(_TOKENS_PER_PARAMETER * architecture.parameter_count(), _HARMLESS_EPOCHS * data_tokens)
    else:
        tokens = min(_HARMLESS_EPOCHS * data_tokens, 900 * math.sqrt(data_tokens), _QUICK_RUN_TOKENS)
    batch_tokens = max(1024, 2 ** round(math.log2(1.4 * math.sqrt(tokens))))
    batch_size = train.batch_size or max(1, batch_tokens // architecture.max_positions)
    settings: Settings = {"data.seq_len": architecture.max_positions, "train.batch_size": batch_size}
    if train.tokens or train.epochs:
        return settings, tokens
    steps = train.steps or max(_FEWEST_STEPS, 10 * round(tokens / (batch_size * seq_len) / 10))
    return settings | {"train.steps": steps}, steps * batch_size * seq_len


def _model(config: Config, architecture: Architecture, epochs: float) -> Settings:
    family, dropout = family_of(config.model), config.model.dropout
    if dropout is None:
        dropout = 0.1 if round(epochs) > _HARMLESS_EPOCHS else 0.0
    shape = ("layers", "hidden", "heads", "kv_heads", "ffn", "tie_embeddings")
    return {f"model.{name}": getattr(architecture, name) for name in shape} | {
        "model.dropout": dropout,
        "model.attention_dropout": dropout if family.has("residual_dropout") else 0.0,
        "model.init": family.init,
    }


def _rates(config: Config, architecture: Architecture) -> Settings:
    narrowness = _TUNED_WIDTH / max(_TUNED_WIDTH, architecture.hidden)
    unit_embeddings = (config.model.init or family_of(config.model).init) == "scaled"
    return {
        "optim.lr": 0.02 if config.optim.name == "muon" else float(f"{3e-3 * narrowness:.2g}"),
        "optim.adamw_lr_ratio": round(0.4 * math.sqrt(narrowness), 3),
        "optim.embedding_lr_ratio": 12.0 if unit_embeddings else 1.0,
    }
