"""Resolving a config: from a recipe, its data and its model to a `ResolvedConfig`, which the run stores.

The keys get their values in this order. What the user has set always stays, and each step from 5 on fills in
only keys that are still None.

1. The built-in recipe, and over it the user's files and overrides (`config/recipes.py`).
2. Recipe defaults that depend on another model, such as a teacher (`apply_recipe_defaults`).
3. The defaults of the objective's `Options` (`check_config`). A run that resumes, or branches from another,
   takes the rest from the stored config. Only a new run goes through `resolve`:
4. The starting model: its context, its audio features, its objective, its optimizer. Or a new model's
   published size.
5. What the data shows, such as its text and label columns.
6. The objective's `defaults`.
7. The tokenizer: the size of its vocabulary, and the tokens to train. Now the data is tokenized.
8. The sequence length, the batch size and the length of the run.
9. The model's shape and dropout, the learning rates and their decay, and the weight decay (`defaults.py`).

A key that would have no effect on a new run is refused, and not ignored (`unused_keys.py`).
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.assembly import defaults
from etude.assembly.adapter import check_lora_is_on, with_adapter_settings
from etude.assembly.architecture import derive_architecture
from etude.assembly.identity import typed_settings
from etude.assembly.load_model import find_model
from etude.assembly.splits import find_source_run, keep_models_split
from etude.assembly.unused_keys import chosen_settings, refuse_unused_keys
from etude.config.fields import split_revision
from etude.config.recipes import Recipe
from etude.config.schema import (
    OWN_OBJECTIVE,
    AudioConfig,
    Config,
    ModelConfig,
    ResolvedConfig,
    TokenizerConfig,
)
from etude.config.settings import (
    PRETRAINING,
    ConfigT,
    Pretraining,
    Settings,
    as_resolved,
    build_options,
    merge,
    phase_config,
    phase_configs,
    to_settings,
    validate_stored,
    with_settings,
)
from etude.data.chat.prompt_format import NO_FORMAT
from etude.data.dataset import Dataset, DatasetBuilder
from etude.data.labelled.dataset import RowDataset, RowDatasetBuilder
from etude.data.text.corpus import TextDataset
from etude.data.text.tokenizer import NoTokenizer, Tokenizer
from etude.errors import ConfigError, ModelError
from etude.hf.families.registry import find_published_size, why_not_native
from etude.hf.import_model import SavedModel
from etude.hf.pretrained import Pretrained
from etude.hf.tokenizer import load_tokenizer
from etude.model.config import TransformerConfig
from etude.model.networks import NativeNetwork
from etude.objectives.finetune.base import TaskObjective, reads_audio
from etude.objectives.finetune.instruct import train_tokens_defaults
from etude.objectives.registry import PRETRAINING_OBJECTIVES, find_objective
from etude.runs.run_folder import RunFolder
from etude.training.callbacks import build_callbacks
from etude.training.own_metrics import find_metric_functions
from etude.training.ramp import check_ramp_ends
from etude.utils.files import MANIFEST
from etude.utils.logging import logger, silenced

# The `model` keys that `model.pretrained` decides.
_SHAPE_KEYS = ("size", "layers", "hidden", "heads", "kv_heads", "ffn", "embedding_size")
_NEW_MODEL_KEYS = (*_SHAPE_KEYS, "vocab_multiple", "tie_embeddings", "init")
_EXPERT_KEYS = ("experts", "experts_per_token", "expert_every")


def resolve(recipe: Recipe, config: Config, builder: DatasetBuilder) -> tuple[ResolvedConfig, Dataset]:
    """Fill in the derived keys of a new run (steps 4 to 9), and return its config and its tokenized data."""
    if teacher := config.objective.model_dump().get("teacher"):  # it passes on what it was trained on
        with silenced():
            teacher_name = find_model(teacher).name
        keep_models_split(builder, config, teacher_name)
    saved, pretrained, pretraining = None, None, None
    if config.model.pretrained:
        saved = find_model(config.model.pretrained)
        if config.model.lora.rank and (Path(saved.name) / MANIFEST).is_file():
            # An adapter names its base, and an unfinished run's name will come to mean other weights.
            config = with_settings(config, {"model.pretrained": str(Path(saved.name).absolute())})
        config = with_adapter_settings(config, recipe.typed, saved)
        config = with_settings(config, Pretrained(saved.config(), config.model).context_defaults())
        pretrained = Pretrained(saved.config(), config.model)
        _check_modality(config, builder, pretrained.saved_architecture, saved.name)
        config = _with_own_objective(_fill(config, pretrained.audio_settings()), pretrained)
        pretraining = _find_pretraining(saved.name, pretrained.config)
        optimizer = defaults.inherited_optimizer(config, typed_settings(recipe, config), pretraining)
        config = with_settings(config, optimizer)
        if config.model.pretrained != teacher:
            keep_models_split(builder, config, saved.name)
        kind = find_objective(config.objective.name)
        if isinstance(builder, RowDatasetBuilder) and issubclass(kind, TaskObjective):
            kind.adopt_model_settings(saved, builder)
        reason = why_not_native(pretrained.config)
        backend = f", on the transformers backend because of {reason}" if reason else ""
        logger.info(f"Starting from {saved.name}{backend}")
    else:
        config = _fill(config, {"model.size": find_published_size(config.model)})
        family = f"model.family={config.model.family}"
        _check_modality(config, builder, derive_architecture(config.model, 1, None), family)
        if builder.labelled:
            logger.warning("model.pretrained is not set, so a new model learns from these rows alone")

    config = _fill(config, builder.inferred_settings())
    config = _fill(config, find_objective(config.objective.name).defaults(config))
    shape = pretrained.architecture() if pretrained else derive_architecture(config.model, 1, None)
    refuse_unused_keys(chosen_settings(recipe), config, builder, shape)

    config, tokenizer = _resolve_tokenizer(config, builder, saved)
    data = builder.tokenize(tokenizer)
    return _resolve_sizes(config, data, pretrained, pretraining), data


def apply_recipe_defaults(recipe: Recipe) -> Recipe:
    """Add the defaults that depend on another model (step 2). A branch takes only its parent's objective."""
    config = recipe.config()
    name, parent = config.objective.name, config.train.branch_from
    if name == OWN_OBJECTIVE:  # which objective it is can wait, but not which kind of data it reads
        added = {"objective.name": _speech_objective(config)} if reads_audio(config, _describe_model) else {}
    elif parent is None:
        added = find_objective(name).recipe_defaults(recipe, _describe_model)
    else:
        stored = _parent_config(config)
        if stored is None or not _is_variant(stored.objective.name, name):
            return recipe
        added = {"objective.name": stored.objective.name}
    typed = dict(recipe.typed)
    if "objective.name" in added:
        typed.pop("objective.name", None)
    return replace(recipe, defaults=merge(recipe.defaults, added), typed=typed)


def check_config(config: Config) -> Config:
    """Raise for the mistakes that need no data to be seen, and fill in the objective's options (step 3)."""
    build_callbacks(config.callbacks)
    find_metric_functions(config.eval)
    _check_revision(config.model)
    has_tokenizer = config.tokenizer.pretrained or config.model.pretrained
    if config.tokenizer.vocab_size and has_tokenizer:
        raise ConfigError("tokenizer.vocab_size is for a new tokenizer, but this run takes a pretrained one.")
    if config.tokenizer.lowercase and (config.tokenizer.kind != "wordpiece" or has_tokenizer):
        raise ConfigError("tokenizer.lowercase is for a new tokenizer with tokenizer.kind=wordpiece.")
    switches = any(phase.optim.schedule == "switch_linear" for phase in phase_configs(config))
    if switches and not config.train.branch_from:
        raise ConfigError("optim.schedule=switch_linear starts from a checkpoint. Set train.branch_from.")
    lora = config.model.lora
    if not config.model.pretrained:
        check_lora_is_on(config)
        adapts = lora.rank or config.model.freeze is not None or config.model.keep_layers
        if adapts and not config.train.branch_from:
            raise ConfigError(
                "model.lora, model.freeze and model.keep_layers are for model.pretrained, which is not set."
            )
        derive_architecture(config.model, config.tokenizer.vocab_size or 1024, config.data.seq_len)
    else:
        allowed = {"layers": len(config.model.keep_layers)} if config.model.keep_layers else {}
        for name in _NEW_MODEL_KEYS:
            if getattr(config.model, name) not in (None, allowed.get(name)):
                raise ConfigError(f"model.{name} is for a new model, but model.pretrained has its own.")
    if config.objective.name == OWN_OBJECTIVE:
        if not (config.model.pretrained or config.train.branch_from):
            raise ConfigError("This recipe trains a model further. Name one with model.pretrained=MODEL.")
        return config
    kind = find_objective(config.objective.name)
    options = build_options(kind.Options, config).model_dump(mode="json")
    for phase in phase_configs(config):
        own = build_options(kind.Options, phase).model_dump(mode="json")
        if changed := [name for name in kind.fixed_options if own[name] != options[name]]:
            raise ConfigError(f"objective.{changed[0]} cannot change from phase to phase.")
    return with_settings(config, {f"objective.{key}": value for key, value in options.items()})


def _check_revision(model: ModelConfig) -> None:
    if not model.revision:
        return
    if not model.pretrained or Path(model.pretrained).is_absolute():
        raise ConfigError("model.revision is for a model.pretrained on the hub. Leave it out.")
    if split_revision(model.pretrained)[1] != model.revision:
        raise ConfigError(f"model.revision={model.revision}, but {model.pretrained} names another.")


def is_confidential(config: Config) -> bool:
    """Return `data.confidential`, as the user set it or as a branch inherits it."""
    stored = _parent_config(config)
    return config.data.confidential or (stored is not None and stored.data.confidential)


def _resolve_tokenizer(
    config: Config, builder: DatasetBuilder, saved: SavedModel | None
) -> tuple[Config, Tokenizer]:
    """Load or train the run's tokenizer, and fill in the keys that follow from it (step 7)."""
    if builder.is_audio:
        return config, saved.tokenizer() if saved else NoTokenizer()
    named = config.tokenizer.pretrained or (None if saved else builder.bundled_tokenizer())
    if named:
        run = RunFolder(Path(named))
        tokenizer = load_tokenizer(str(run.tokenizer if run.exists else named))
    elif saved:
        tokenizer = saved.tokenizer()
    else:
        if config.tokenizer.vocab_size is None:
            sizes = builder.train_bytes(), builder.alphabet_size(config.tokenizer.kind)
            config = _fill(config, {"tokenizer.vocab_size": defaults.default_vocab_size(config, *sizes)})
        tokenizer = builder.train_tokenizer(config.tokenizer)
    # A model remembers only a pattern and a system prompt that its own rows are written with.
    tokenizer = NO_FORMAT.save_in(tokenizer)
    tokenizer = builder.fitted(tokenizer.extended(config.tokenizer.add_tokens))
    tokenizer = find_objective(config.objective.name).fitted(tokenizer, config)
    if saved:
        config = _fill(config, train_tokens_defaults(config, tokenizer, saved))
    return config, tokenizer


def _resolve_sizes(
    config: Config, data: Dataset, pretrained: Pretrained | None, pretraining: Pretraining | None
) -> ResolvedConfig:
    """Fill in the keys that follow from the sizes of the data and the model (steps 8 and 9)."""
    kind = find_objective(config.objective.name)
    if pretrained:
        architecture = pretrained.architecture(data.tokenizer.vocab_size)
        if config.model.family == "xl" and architecture.positions != "relative":
            raise ConfigError(
                "xl needs relative positions, which model.pretrained lacks. Use the finetune recipe."
            )
        config = with_settings(config, {"model.family": architecture.family})
    else:
        architecture = derive_architecture(config.model, data.tokenizer.vocab_size, config.data.seq_len)

    run = None
    if isinstance(data, TextDataset):
        derived, run = defaults.text_length_defaults(config, architecture, data)
        check_ramp_ends(config.train.ramp, run.tokens)
        epochs = run.epochs
    else:
        assert isinstance(data, RowDataset) and issubclass(kind, TaskObjective)
        derived, epochs = kind.length_defaults(config, architecture, data)

    if pretrained:
        sized, is_task = _fill(config, derived), data.has_rows
        derived |= defaults.fine_tuning_lr_defaults(sized, architecture, pretraining, is_task)
    else:
        derived |= defaults.new_model_defaults(config, architecture, epochs)
        derived |= defaults.pretraining_lr_defaults(config, architecture, run)
    if architecture.experts:
        derived |= {f"model.{name}": getattr(architecture, name) for name in _EXPERT_KEYS}
    if architecture.positions == "relative":
        derived["model.memory"] = architecture.memory
    if config.model.lora.rank:
        derived["model.lora.alpha"] = 2.0 * config.model.lora.rank
    config = _fill(config, derived | {"data.isolate_documents": True})
    if issubclass(kind, TaskObjective):
        config = _fill(config, kind.lr_defaults(config, pretrained))

    config = _fill(config, {"optim.decay": defaults.default_lr_decay(run)})
    weight_decay = defaults.default_weight_decay(config, architecture, run)
    resolved = as_resolved(_fill(config, {"optim.weight_decay": weight_decay, "train.patience": 0}))
    longest = max(phase.data.seq_len for phase in phase_configs(resolved))
    return resolved if pretrained else _fill(resolved, {"model.max_positions": longest})


def _fill(config: ConfigT, values: Settings) -> ConfigT:
    """Set those of the keys that are still None."""
    current = to_settings(config)
    return with_settings(config, {key: value for key, value in values.items() if current[key] is None})


def _check_modality(
    config: Config, builder: DatasetBuilder, architecture: TransformerConfig, model: str
) -> None:
    is_audio = builder.is_audio
    modality, other, keys = ("audio", "text", "tokenizer") if is_audio else ("text", "audio", "model.audio")
    if is_audio != bool(architecture.audio):
        raise ConfigError(f"This run reads {modality}, but {model} reads {other}.")
    is_set = config.tokenizer != TokenizerConfig() if is_audio else config.model.audio != AudioConfig()
    if is_set:
        raise ConfigError(f"This run reads {modality}, so the {keys} keys do not apply.")


def _with_own_objective(config: Config, pretrained: Pretrained) -> Config:
    """Replace `objective.name=own` by the objective that the pretrained model was made with."""
    if config.objective.name != OWN_OBJECTIVE:
        return config
    kind = pretrained.saved_kind
    if kind not in PRETRAINING_OBJECTIVES:
        pretrained.check_kind(NativeNetwork.kind)  # some architectures take no other head
        saved = pretrained.saved_architecture
        other = "glm" if saved.span_positions else "causal" if saved.causal else "masked"
        raise ConfigError(
            f"model.pretrained is a {kind} model. objective.name={other} trains it with a new head."
        )
    return check_config(with_settings(config, {"objective.name": PRETRAINING_OBJECTIVES[kind]}))


def _find_pretraining(model: str, saved_config: Mapping[str, Any]) -> Pretraining | None:
    """Find how Etude first trained this model, in its config or else in the run folder that holds it."""
    if PRETRAINING in saved_config:
        return validate_stored(Pretraining, saved_config[PRETRAINING], f"{model}: {PRETRAINING}")
    run = find_source_run(Path(model))
    if run is None or run.config().model.pretrained:
        return None
    return Pretraining.from_config(phase_config(as_resolved(run.config()), 0))


def _is_variant(stored: str, name: str) -> bool:
    """Return whether an objective is a subclass of `name`, or a sibling as classify_audio is of classify."""
    return stored.startswith(f"{name}_") or issubclass(find_objective(stored), find_objective(name))


def _speech_objective(config: Config) -> str:
    with suppress(ModelError):  # the model may be gone, but a run that resumes has stored its objective
        name = config.model.pretrained
        if name and _describe_model(name).saved_architecture.features == "mel":
            return "mockingjay"
    return "tera"


def _parent_config(config: Config) -> Config | None:
    """Return the config that a branch inherits: its parent's, or its own if the parent is gone."""
    folders = (config.train.branch_from, config.out) if config.train.branch_from else ()
    runs = (RunFolder(Path(folder)) for folder in folders if folder)
    return next((run.config() for run in runs if run.config_file.is_file()), None)


def _describe_model(name: str) -> Pretrained:
    with silenced():
        return Pretrained(find_model(name).config(), ModelConfig())
