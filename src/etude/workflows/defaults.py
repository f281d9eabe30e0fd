"""Defaults that follow from the size of the data and of the model. A run stores what they came to."""

import math

from etude.config.fields import settled
from etude.config.keys import Settings, settings_of, updated
from etude.config.phases import phase_configs
from etude.config.schema import Config
from etude.data.corpus import Corpus
from etude.data.data_files import Data
from etude.data.packing import passage_splits
from etude.data.row_files import Records
from etude.errors import ConfigError
from etude.hub.adapter_config import ADAPTER
from etude.hub.pretrained import Pretrained
from etude.model.architecture import Architecture
from etude.objectives.registry import find_objective
from etude.objectives.tasks import TaskObjective
from etude.randomness import Stream
from etude.workflows.shape import architecture_of, family_of

_QUICK_RUN_TOKENS = 2_000_000  # a few minutes on a CPU
_QUICK_RUN_FLOPS = 2e13
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
_HARMLESS_EPOCHS = 4  # Muennighoff et al. (2023)
_FEWEST_STEPS = 20
_TUNED_WIDTH, _TUNED_VOCABULARY, _TUNED_STEPS = 128, 4096, 500
_EXPERT_OPTIONS = ("experts", "experts_per_token", "expert_every")
# By `model.init`: Muon's rate, AdamW's ratio to it, and the tables' ratio to that.
_RATES = {"scaled": (0.02, 0.4, 12.0), "classic": (0.02, 0.4, 1.0), "neighbours": (0.01, 0.2, 0.1)}


def default_vocab_size(config: Config, text_bytes: int, alphabet: int = 0) -> int:
    """A small model would spend most of its time on a large vocabulary. But a large alphabet comes on top."""
    largest = 32768 if config.model.size or (config.model.hidden or 0) > 256 else 4096
    return min(largest, max(512, 2 ** round(math.log2(text_bytes) / 2))) + 512 * round(alphabet / 512)


def resolve(config: Config, data: Data, pretrained: Pretrained | None) -> Config:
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
        derived |= _fine_tuning_rates(config, architecture, for_a_task=not isinstance(data, Corpus))
    else:
        derived |= _model(config, architecture, epochs) | _rates(config, architecture, steps)
    if architecture.experts:
        derived |= {f"model.{name}": getattr(architecture, name) for name in _EXPERT_OPTIONS}
    if architecture.positions == "relative":
        derived["model.memory"] = architecture.memory
    if config.model.lora.rank:
        derived["model.lora.alpha"] = 2.0 * config.model.lora.rank
    derived["data.isolate_documents"] = config.model.family != ADAPTER
    config = filled(config, derived)
    config = filled(config, {"optim.weight_decay": _weight_decay(config, epochs, steps)})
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
    if pretrained.adapted and config.data.isolate_documents and config.data.packing:
        raise ConfigError("The adapter cannot isolate packed documents. data.packing=false keeps them apart.")
    return updated(config, {"model.family": architecture.family})


def _text_length(config: Config, architecture: Architecture, corpus: Corpus) -> tuple[Settings, float]:
    """With the epochs that it comes to."""
    if config.model.pretrained:
        budget = min(3 * corpus.train_tokens, _QUICK_RUN_FLOPS / (6 * architecture.parameter_count()))
        seq_len = min(256, architecture.context)
    else:
        budget, seq_len = _pretraining_tokens(config, architecture, corpus.train_tokens), architecture.context
    settings, tokens = _length(config, config.data.seq_len or seq_len, budget, corpus)
    return settings, tokens / corpus.train_tokens


def _fine_tuning_rates(config: Config, architecture: Architecture, for_a_task: bool) -> Settings:
    """The rule for tasks passes near the usual rates of MiniLM, BERT base and BERT large."""
    lr = min(5e-4, max(1e-5, 1e-4 * (384 / architecture.hidden) ** 1.5)) if for_a_task else 5e-5
    if config.model.lora.rank:
        lr = min(1e-3, max(2e-4, 10 * lr))
    elif config.model.freeze == "all":
        lr = 3e-3
    return {
        "optim.lr": 1e-3 if config.optim.name == "muon" else float(f"{lr:.2g}"),
        "optim.adamw_lr_ratio": 0.05,
        "optim.embedding_lr_ratio": 1.0,
    }


def _pretraining_tokens(config: Config, architecture: Architecture, data_tokens: int) -> float:
    if config.model.size:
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
    return settings | {"train.steps": steps}, steps * batch_size * example


def _model(config: Config, architecture: Architecture, epochs: float) -> Settings:
    family, dropout = family_of(config.model), config.model.dropout
    if dropout is None:
        dropout = 0.1 if round(epochs) > _HARMLESS_EPOCHS else 0.0
    shape = ("layers", "hidden", "heads", "kv_heads", "ffn", "tie_embeddings")
    return {f"model.{name}": getattr(architecture, name) for name in shape} | {
        "model.dropout": dropout,
        "model.attention_dropout": dropout if family.has("residual_dropout") else 0.0,
        "model.init": _init(config),
    }


def _weight_decay(config: Config, epochs: float, steps: float | None) -> float:
    """Pre-training that repeats its text forgets, at the peak rate, over about two epochs."""
    if not (steps and config.optim.name == "muon" and config.optim.lr and round(epochs) > _HARMLESS_EPOCHS):
        return 0.0
    return float(f"{min(0.1, epochs / (2 * steps * config.optim.lr)):.2g}")


def _init(config: Config) -> str | None:
    usual = family_of(config.model).init
    # LAMB moves a tensor in proportion to its norm, so one that starts at zero would hardly move.
    return config.model.init or ("classic" if usual == "scaled" and config.optim.name == "lamb" else usual)


def _rates(config: Config, architecture: Architecture, steps: float | None) -> Settings:
    narrowness = _TUNED_WIDTH / max(_TUNED_WIDTH, architecture.hidden)
    muon, adamw_ratio, embedding_ratio = _RATES[settled(_init(config))]
    if (
        steps
        and config.optim.name == "muon"
        and _init(config) == "scaled"
        and config.optim.adamw_lr_ratio is None
    ):
        # Each row of a small head is trained often, and wants small steps, if there are enough of them
        # to carry it from zero. The tables keep their rate.
        share = min(1, math.sqrt(architecture.vocab_size / _TUNED_VOCABULARY) * max(1, _TUNED_STEPS / steps))
        adamw_ratio, embedding_ratio = adamw_ratio * share, round(embedding_ratio / share, 1)
    return {
        "optim.lr": muon if config.optim.name == "muon" else float(f"{3e-3 * narrowness:.2g}"),
        "optim.adamw_lr_ratio": round(adamw_ratio * math.sqrt(narrowness), 3),
        "optim.embedding_lr_ratio": embedding_ratio,
    }
