"""Recipes whose defaults depend on a model, such as a teacher.

Defaults that follow from the size of the data and of the model. A run stores what they came to.

Default learning rates: for a new model by its width, and for a trained one by how it was trained.

Finding the run that a starting model came from, for what a new run takes over from it.
"""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.assembly.load_model import find_model
from etude.assembly.model_shape import derive_architecture
from etude.config.recipes import Recipe
from etude.config.schema import OWN_OBJECTIVE, Config, ModelConfig, ResolvedConfig
from etude.config.settings import (
    Settings,
    as_resolved,
    flatten,
    merge,
    phase_config,
    phase_configs,
    to_settings,
    with_settings,
)
from etude.config.stored import PRETRAINING, Pretraining, validate_stored
from etude.data.dataset import Dataset
from etude.data.labelled.dataset import RowDataset
from etude.data.text.corpus import TextDataset
from etude.data.text.packing import passage_splits
from etude.errors import ConfigError, ModelError
from etude.hf.families.registry import family_of, has_chosen_size
from etude.hf.pretrained import Pretrained
from etude.model.config import TransformerConfig
from etude.objectives.audio import reads_audio
from etude.objectives.finetune.base import TaskObjective
from etude.objectives.registry import find_objective, list_variants
from etude.runs.run_folder import RunFolder, is_export
from etude.utils.files import MANIFEST, is_run_folder
from etude.utils.logging import silenced
from etude.utils.rng import Stream


def specialised(recipe: Recipe) -> Recipe:
    """With those defaults. A branch takes only the objective, which its parent had chosen."""
    config = recipe.config()

    def model_of(name: str) -> Pretrained:
        with silenced():
            return Pretrained(find_model(name).config(), ModelConfig())

    name, parent = config.objective.name, config.train.branch_from
    if name == OWN_OBJECTIVE:  # which model it is can wait, but not which kind of data
        defaults = (
            {"objective.name": _acoustic_method(config, model_of)} if reads_audio(config, model_of) else {}
        )
    elif parent is None:
        defaults = find_objective(name).recipe_defaults(recipe, model_of)
    elif (stored := _stored_config(parent, config.out)) and _is_kind_of(stored.objective.name, name):
        defaults = {"objective.name": stored.objective.name}
    else:
        return recipe
    typed = {
        key: value for key, value in recipe.typed.items() if key != "objective.name" or key not in defaults
    }
    return replace(recipe, defaults=merge(recipe.defaults, defaults), typed=typed)


def _is_kind_of(stored: str, name: str) -> bool:
    """A subclass; or a sibling that the recipe chose by its data, as classify_audio is of classify."""
    return stored.startswith(f"{name}_") or issubclass(find_objective(stored), find_objective(name))


def _acoustic_method(config: Config, model_of: Callable[[str], Pretrained]) -> str:
    with suppress(ModelError):  # a run that continues has it stored
        if config.model.pretrained and model_of(config.model.pretrained).saved_architecture.features == "mel":
            return "mockingjay"
    return "tera"


def is_confidential(config: Config) -> bool:
    """As typed, or as a branch inherits it."""
    parent = config.train.branch_from
    stored = _stored_config(parent, config.out) if parent else None
    return config.data.confidential or (stored is not None and stored.data.confidential)


def _stored_config(*folders: str | None) -> Config | None:
    """Of the first that is a run or a checkpoint."""
    runs = (RunFolder(Path(folder)) for folder in folders if folder)
    return next((run.config() for run in runs if run.config_file.is_file()), None)


def find_source_run(model: Path) -> RunFolder | None:
    """Return the folder with that run's config and record: a checkpoint's own, or an export's parent.

    A model that has been copied or exported elsewhere has none.
    """
    model = model.absolute()
    if (model / MANIFEST).is_file():
        run = RunFolder(model)
        return run if run.config_file.is_file() else None
    run = RunFolder(model.parent)
    return run if is_run_folder(run.path) and model.name in filter(is_export, run.record().exports) else None


_TUNED_WIDTH, _TUNED_VOCABULARY, _TUNED_STEPS = 128, 4096, 500
# By `model.init`: Muon's rate, AdamW's ratio to it, and the tables' ratio to that.
_RATES = {"scaled": (0.02, 0.4, 12.0), "classic": (0.02, 0.4, 1.0), "neighbours": (0.01, 0.2, 0.1)}


def pretraining_of(model: str, saved_config: Mapping[str, Any]) -> Pretraining | None:
    """Find how Etude first trained this model, in its config or else in the run that it lies in."""
    if PRETRAINING in saved_config:
        return validate_stored(Pretraining, saved_config[PRETRAINING], f"{model}: {PRETRAINING}")
    run = find_source_run(Path(model))
    if run is None or run.config().model.pretrained:
        return None
    return Pretraining.of(phase_config(as_resolved(run.config()), 0))


def with_its_optimizer(config: Config, typed: Collection[str], pretraining: Pretraining | None) -> Config:
    """Go on with the optimizer that made the model, where all of it is to learn more of the same kind.

    Weights that Muon has grown are too large for the steps with which published models are fine-tuned.
    """
    if pretraining is None or not _goes_on_pretraining(config):
        return config
    if "optim.name" in typed and config.optim.name != pretraining.name:
        return config
    if "optim.lr" in typed and "optim.name" not in typed:  # then the rate is for the recipe's optimizer
        return config
    own = pretraining.model_dump(include={"name", "orthogonalisation", "betas"}) | {"schedule": "wsd"}
    return with_settings(
        config, {key: value for key, value in flatten(own, "optim.").items() if key not in typed}
    )


def fine_tuning_rates(
    config: Config, architecture: TransformerConfig, pretraining: Pretraining | None, for_a_task: bool
) -> Settings:
    """Derive the rates of a run that starts from a model. `config` has its batch size already."""
    if (
        pretraining
        and pretraining.lr
        and pretraining.name == config.optim.name
        and _goes_on_pretraining(config)
    ):
        assert config.train.batch_size and config.data.seq_len
        batch_tokens = config.train.batch_size * config.data.seq_len
        share = min(1.0, math.sqrt(batch_tokens / pretraining.batch_tokens))  # a smaller batch is noisier
        return {
            "optim.lr": float(f"{pretraining.lr * share:.2g}"),
            "optim.adamw_lr_ratio": pretraining.adamw_lr_ratio,
            "optim.embedding_lr_ratio": pretraining.embedding_lr_ratio,
        }
    if for_a_task:  # this passes near the usual rates of MiniLM, BERT base and BERT large
        lr = min(5e-4, max(1e-5, 1e-4 * (384 / architecture.hidden) ** 1.5))
    else:  # and this near those of GPT-2 and of models with billions of parameters
        lr = min(1e-3, max(1e-5, 5e-5 * (768 / architecture.hidden) ** 1.5))
    if pretraining and pretraining.name == "muon" and pretraining.embedding_lr_ratio > 1:
        lr = 3e-3 * min(1, _TUNED_WIDTH / architecture.hidden) ** 1.5  # model.init=scaled has larger weights
    if config.model.lora.rank:
        lr = max(lr, min(1e-3, max(2e-4, 10 * lr)))
    elif config.model.freeze == "all":
        lr = 3e-3
    return {
        "optim.lr": 1e-3 if config.optim.name == "muon" else float(f"{lr:.2g}"),
        "optim.adamw_lr_ratio": 0.05,
        "optim.embedding_lr_ratio": 1.0,
    }


def _goes_on_pretraining(config: Config) -> bool:
    return config.objective.name in list_variants(OWN_OBJECTIVE) and not config.model.lora.rank


def init_of(config: Config) -> str | None:
    """Return `model.init`, or its default."""
    usual = family_of(config.model).init
    # LAMB moves a tensor in proportion to its norm, so one that starts at zero would hardly move.
    return config.model.init or ("classic" if usual == "scaled" and config.optim.name == "lamb" else usual)


def new_model_rates(config: Config, architecture: TransformerConfig, steps: float | None) -> Settings:
    """Derive the rates of a run from scratch. `steps` is its length, if it pre-trains on text."""
    narrowness = _TUNED_WIDTH / max(_TUNED_WIDTH, architecture.hidden)
    muon, adamw_ratio, embedding_ratio = _RATES[str(init_of(config))]
    if (
        steps
        and config.optim.name == "muon"
        and init_of(config) == "scaled"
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
    config: Config, data: Dataset, pretrained: Pretrained | None, pretraining: Pretraining | None
) -> ResolvedConfig:
    if pretrained:
        config = _fitted_to(pretrained, config)
        architecture = pretrained.architecture(data.tokenizer.vocab_size)
    else:
        architecture = derive_architecture(config.model, data.tokenizer.vocab_size, config.data.seq_len)
    steps = None  # of pre-training on text
    if isinstance(data, TextDataset):
        derived, epochs = _text_length(config, architecture, data)
        if not pretrained:
            batch_tokens = derived["train.batch_size"] * derived["data.seq_len"]
            steps = derived.get("train.steps") or epochs * data.train_tokens / batch_tokens
    else:
        kind = find_objective(config.objective.name)
        assert isinstance(data, RowDataset) and issubclass(kind, TaskObjective)
        derived, epochs = kind.length_defaults(config, architecture, data)
    if pretrained:
        sized = filled(config, derived)
        derived |= fine_tuning_rates(sized, architecture, pretraining, not isinstance(data, TextDataset))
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
        config = filled(config, kind.lr_defaults(config, pretrained))
    config = filled(config, {"optim.weight_decay": _weight_decay(config, epochs, steps), "train.patience": 0})
    resolved = as_resolved(config)
    longest = max(phase.data.seq_len for phase in phase_configs(resolved))
    return resolved if pretrained else as_resolved(filled(config, {"model.max_positions": longest}))


def filled(config: Config, defaults: Settings) -> Config:
    given = to_settings(config)
    return with_settings(config, {key: value for key, value in defaults.items() if given[key] is None})


def _fitted_to(pretrained: Pretrained, config: Config) -> Config:
    architecture = pretrained.architecture()
    if config.model.family == "xl" and architecture.positions != "relative":
        raise ConfigError(
            "xl needs relative positions, which model.pretrained lacks. Use the finetune recipe."
        )
    return with_settings(config, {"model.family": architecture.family})


def _text_length(
    config: Config, architecture: TransformerConfig, corpus: TextDataset
) -> tuple[Settings, float]:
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


def _pretraining_tokens(config: Config, architecture: TransformerConfig, data_tokens: int) -> float:
    if has_chosen_size(config.model):
        tokens: float = min(
            _TOKENS_PER_PARAMETER * architecture.parameter_count(), _HARMLESS_EPOCHS * data_tokens
        )
    else:
        tokens = min(_HARMLESS_EPOCHS * data_tokens, 900 * math.sqrt(data_tokens), _QUICK_RUN_TOKENS)
    return tokens * find_objective(config.objective.name).token_budget_factor


def _length(config: Config, seq_len: int, budget: float, corpus: TextDataset) -> tuple[Settings, float]:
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


def _model(config: Config, architecture: TransformerConfig, epochs: float) -> Settings:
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
