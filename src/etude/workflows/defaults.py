"""Defaults that follow from the size of the data and of the model. A run stores what they came to."""

import math

from etude.config.fields import settled
from etude.config.keys import Settings, settings_of, updated
from etude.config.phases import phase_configs
from etude.config.pretraining import Pretraining
from etude.config.schema import Config
from etude.data.corpus import Corpus
from etude.data.data_files import Data
from etude.data.packing import passage_splits
from etude.data.row_files import Records
from etude.errors import ConfigError
from etude.hub.new_models import family_of, has_chosen_size
from etude.hub.pretrained import Pretrained
from etude.model.architecture import Architecture
from etude.objectives.registry import find_objective
from etude.objectives.tasks import TaskObjective
from etude.randomness import Stream
from etude.workflows.rates import fine_tuning_rates, init_of, new_model_rates
from etude.workflows.shape import architecture_of

_QUICK_RUN_TOKENS = 2_000_000  # a few minutes on a CPU
_QUICK_RUN_FLOPS = 2e13
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
_HARMLESS_EPOCHS = 4  # Muennighoff et al. (2023)
_FEWEST_STEPS = 20
_EXPERT_OPTIONS = ("experts", "experts_per_token", "expert_every")


def default_vocab_size(config: Config, text_bytes: int, alphabet: int = 0) -> int:
    """A small model would spend most of its time on a large vocabulary. But a large alphabet comes on top."""
    largest = 32768 if has_chosen_size(config.model) else 4096
    return min(largest, max(512, 2 ** round(math.log2(text_bytes) / 2))) + 512 * round(alphabet / 512)


def resolve(
    config: Config, data: Data, pretrained: Pretrained | None, pretraining: Pretraining | None
) -> Config:
    if pretrained:
        config = _fitted_to(pretrained, config)
        architecture = pretrained.architecture(data.tokenizer.vocab_size)
    else:
        architecture = architecture_of(config.model, data.tokenizer.vocab_size, config.data.seq_len)
    steps = None  # of pre-training on text
    if isinstance(data, Corpus):
        derived, epochs = _text_length(config, architecture, data)
        if not pretrained:
            batch_tokens = derived["train.batch_size"] * derived["data.seq_len"]
            steps = derived.get("train.steps") or epochs * data.train_tokens / batch_tokens
    else:
        kind = find_objective(config.objective.name)
        assert isinstance(data, Records) and issubclass(kind, TaskObjective)
        derived, epochs = kind.length_defaults(config, architecture, data)
    if pretrained:
        sized = filled(config, derived)
        derived |= fine_tuning_rates(sized, architecture, pretraining, not isinstance(data, Corpus))
    else:
        derived |= _model(config, architecture, epochs) | new_model_rates(config, architecture, steps)
    if architecture.experts:
        derived |= {f"model.{name}": getattr(architecture, name) for name in _EXPERT_OPTIONS}
    if architecture.positions == "relative":
        derived["model.memory"] = architecture.memory
    if config.model.lora.rank:
        derived["model.lora.alpha"] = 2.0 * config.model.lora.rank
    derived["data.isolate_documents"] = True
    config = filled(config, derived)
    if issubclass(kind := find_objective(config.objective.name), TaskObjective):
        config = filled(config, kind.rate_defaults(config, pretrained))
    config = filled(config, {"optim.weight_decay": _weight_decay(config, epochs, steps), "train.patience": 0})
    longest = max(settled(phase.data.seq_len) for phase in phase_configs(config))
    return config if pretrained else filled(config, {"model.max_positions": longest})


def filled(config: Config, defaults: Settings) -> Config:
    given = settings_of(config)
    return updated(config, {key: value for key, value in defaults.items() if given[key] is None})


def _fitted_to(pretrained: Pretrained, config: Config) -> Config:
    architecture = pretrained.architecture()
    if config.model.family == "xl" and architecture.positions != "relative":
        raise ConfigError(
            "xl needs relative positions, which model.pretrained lacks. Use the finetune recipe."
        )
    return updated(config, {"model.family": architecture.family})


def _text_length(config: Config, architecture: Architecture, corpus: Corpus) -> tuple[Settings, float]:
    """With the epochs that it comes to."""
    if config.model.pretrained:
        quick = _QUICK_RUN_FLOPS / (6 * architecture.parameter_count())
        # All of the text is read once, whatever that costs, and up to three times where that is quick.
        budget = corpus.train_tokens * min(3, max(1, quick // corpus.train_tokens))
        seq_len = min(256, architecture.context)
    else:
        budget, seq_len = _pretraining_tokens(config, architecture, corpus.train_tokens), architecture.context
    settings, tokens = _length(config, config.data.seq_len or seq_len, budget, corpus)
    return settings, tokens / corpus.train_tokens


def _pretraining_tokens(config: Config, architecture: Architecture, data_tokens: int) -> float:
    if has_chosen_size(config.model):
        tokens: float = min(
            _TOKENS_PER_PARAMETER * architecture.parameter_count(), _HARMLESS_EPOCHS * data_tokens
        )
    else:
        tokens = min(_HARMLESS_EPOCHS * data_tokens, 900 * math.sqrt(data_tokens), _QUICK_RUN_TOKENS)
    return tokens * find_objective(config.objective.name).data_appetite


def _length(config: Config, seq_len: int, budget: float, corpus: Corpus) -> tuple[Settings, float]:
    """The batch size and the steps, and how many tokens the run comes to."""
    train = config.train
    tokens = train.tokens or corpus.train_tokens * (train.epochs or 0) or budget
    example = passage_splits(corpus, seq_len, config.data.packing, Stream(0)).tokens_per_example
    batch_tokens = max(1024, 2 ** round(math.log2(1.4 * math.sqrt(tokens))))
    batch_size = train.batch_size or max(
        1, round(batch_tokens / (seq_len if config.data.packing else example))
    )
    settings: Settings = {"data.seq_len": seq_len, "train.batch_size": batch_size}
    if train.tokens or train.epochs:
        return settings, tokens
    steps = train.steps or max(_FEWEST_STEPS, 10 * round(tokens / (batch_size * example) / 10))
    if (
        not train.steps
        and tokens == corpus.train_tokens
        and tokens > _FEWEST_STEPS / 2 * batch_size * example
    ):
        return settings | {"train.epochs": 1}, tokens  # a round number of steps could leave some of it unread
    return settings | {"train.steps": steps}, steps * batch_size * example


def _model(config: Config, architecture: Architecture, epochs: float) -> Settings:
    family, dropout = family_of(config.model), config.model.dropout
    if dropout is None:
        dropout = 0.1 if round(epochs) > _HARMLESS_EPOCHS else 0.0
    shape = ("layers", "hidden", "heads", "kv_heads", "ffn", "tie_embeddings")
    return {f"model.{name}": getattr(architecture, name) for name in shape} | {
        "model.dropout": dropout,
        "model.attention_dropout": dropout if family.has("residual_dropout") else 0.0,
        "model.init": init_of(config),
    }


def _weight_decay(config: Config, epochs: float, steps: float | None) -> float:
    """Pre-training that repeats its text forgets, at the peak rate, over about two epochs."""
    if not (steps and config.optim.name == "muon" and config.optim.lr and round(epochs) > _HARMLESS_EPOCHS):
        return 0.0
    return float(f"{min(0.1, epochs / (2 * steps * config.optim.lr)):.2g}")
