"""From a config to a corpus and an objective."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from etude.assembly.identity import typed_settings
from etude.assembly.load_model import find_model
from etude.assembly.model_shape import derive_architecture
from etude.assembly.resolve import default_vocab_size, filled, pretraining_of, resolve, with_its_optimizer
from etude.assembly.splits import keep_models_split, keep_own_split
from etude.assembly.unused_keys import chosen_settings, refuse_unused_keys
from etude.config.recipes import Recipe
from etude.config.schema import (
    OWN_OBJECTIVE,
    AudioConfig,
    Config,
    LoraConfig,
    ModelConfig,
    ResolvedConfig,
    TokenizerConfig,
)
from etude.config.settings import (
    as_resolved,
    build_options,
    phase_config,
    phase_configs,
    to_settings,
    with_settings,
)
from etude.data.dataset import Dataset, DatasetBuilder
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.text.tokenizer import NoTokenizer, Tokenizer
from etude.distributed.device import find_device
from etude.errors import ConfigError, DataError, ModelError
from etude.hf.families.registry import published_size, why_not_native
from etude.hf.pretrained import Pretrained, as_first_read
from etude.hf.saved_model import SavedModel
from etude.hf.task_config import read_task_config
from etude.hf.tokenizer import load_tokenizer
from etude.model.config import TransformerConfig
from etude.model.lazy_weights import filled as with_weights
from etude.model.networks import Network
from etude.objectives.base import Objective
from etude.objectives.finetune.base import TaskObjective
from etude.objectives.finetune.instruct import train_tokens_defaults
from etude.objectives.registry import OWN_OBJECTIVES, find_objective
from etude.objectives.setup import FrozenModel, Setup
from etude.runs.run_folder import RunFolder
from etude.training.callbacks import build_callbacks
from etude.utils.logging import logger, silenced
from etude.utils.rng import Stream

_FIXED_BY_A_MODEL = (
    "size",
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "ffn",
    "embedding_size",
    "max_positions",
    "vocab_multiple",
    "tie_embeddings",
    "init",
)


@dataclass(frozen=True)
class RunInputs:
    """What an objective is built from. The config is resolved."""

    config: ResolvedConfig
    corpus: Dataset
    # Of the models that the run reads, by name, and the digests of frozen ones. Filled as they are opened.
    saved_configs: dict[str, Any]
    # Where they were found. Asked again, a run that is still training might give a later checkpoint.
    saved_places: dict[str, str] = field(default_factory=dict)

    def objective(self, phase: int = 0, starting: bool = False) -> Objective[Any, Any]:
        """Only when a run is `starting`, with no checkpoint yet, are saved models opened and notes logged."""
        config, vocab_size = phase_config(self.config, phase), self.corpus.tokenizer.vocab_size

        def open_model(name: str) -> Pretrained:
            if not starting and name in self.saved_configs:
                return Pretrained(self.saved_configs[name], config.model)
            saved = self._find(name)
            return Pretrained(self.saved_configs[name], config.model, saved)

        pretrained = open_model(config.model.pretrained) if config.model.pretrained else None
        if pretrained:
            architecture = pretrained.architecture(vocab_size)
        else:
            architecture = derive_architecture(config.model, vocab_size, config.data.seq_len)
        for length in (each.data.seq_len for each in phase_configs(self.config)):
            if length > architecture.context:
                raise ConfigError(
                    f"data.seq_len={length}, but the model reads at most {architecture.context}."
                )
        kind = find_objective(config.objective.name)
        if missing := ", ".join(sorted(kind.__abstractmethods__)):
            raise ConfigError(f"objective.name={config.objective.name}: it has yet to define {missing}.")
        options = build_options(kind.Options, config)
        models = pretrained, open_model, self._open_frozen
        setup = Setup(config, options, self.corpus, architecture, *models, phase)
        # PyTorch's own layers draw their first weights from the global generator.
        with silenced(not starting), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(setup.stream.fork("init", "own").key)
            objective = kind(setup)
            objective.check()
        return objective

    def _find(self, name: str) -> SavedModel:
        with silenced():
            saved = find_model(self.saved_places.get(name, name))
        self.saved_places[name] = str(Path(saved.name).absolute()) if Path(saved.name).exists() else name
        if name not in self.saved_configs:  # the config of a start is read from its weights too
            self.saved_configs[name] = saved.starting_config()
        return saved

    def _open_frozen(self, key: str, headless: bool) -> FrozenModel:
        saved = self._find(to_settings(self.config)[key])
        digest, own = saved.digest(), saved.tokenizer()
        if self.saved_configs.setdefault(f"the weights of {key}", digest) != digest:
            raise ModelError(f"{key}: {saved.name} has other weights than when this run began.")
        tokenizer = own.extended()

        def network() -> Network:
            if tokenizer is own:
                return saved.network(headless)
            # It lacks an end token.
            model = Pretrained(saved.starting_config(), ModelConfig(), saved)
            with silenced():
                return model.network(model.own_kind, tokenizer, Stream(0), read_task_config(model.config))

        return FrozenModel(
            network(),
            tokenizer,
            digest,
            lambda: with_weights(network(), find_device(self.config.train.device)).eval(),
        )


def open_data(config: Config) -> DatasetBuilder:
    if config.objective.name == OWN_OBJECTIVE:
        return Objective.open_data(config)
    return find_objective(config.objective.name).open_data(config)


def checked(config: Config) -> Config:
    """With the objective's options filled in. Finds the mistakes that need no data to be seen."""
    build_callbacks(config)
    borrowed = config.tokenizer.pretrained or config.model.pretrained
    if config.tokenizer.vocab_size and borrowed:
        raise ConfigError("tokenizer.vocab_size is for a new tokenizer, but this run takes a pretrained one.")
    if config.tokenizer.lowercase and (config.tokenizer.kind != "wordpiece" or borrowed):
        raise ConfigError("tokenizer.lowercase is for a new tokenizer with tokenizer.kind=wordpiece.")
    switches = any(phase.optim.schedule == "switch_linear" for phase in phase_configs(config))
    if switches and not config.train.branch_from:
        raise ConfigError("optim.schedule=switch_linear goes on from a checkpoint. Set train.branch_from.")
    lora = config.model.lora
    if lora.rank is None and lora != LoraConfig():
        raise ConfigError("model.lora is off until model.lora.rank is set.")
    if not config.model.pretrained:
        keeps = lora.rank or config.model.freeze is not None or config.model.keep_layers
        if keeps and not config.train.branch_from:
            raise ConfigError(
                "model.lora, model.freeze and model.keep_layers are for model.pretrained, which is not set."
            )
        derive_architecture(config.model, config.tokenizer.vocab_size or 1024, config.data.seq_len)
    elif given := [
        name for name in _FIXED_BY_A_MODEL if getattr(config.model, name) not in _allowed(config, name)
    ]:
        raise ConfigError(f"model.{given[0]} is for a new model, but model.pretrained has its own.")
    if config.objective.name == OWN_OBJECTIVE:
        if not (config.model.pretrained or config.train.branch_from):
            raise ConfigError("This recipe goes on training a model. Name one with model.pretrained=MODEL.")
        return config
    kind = find_objective(config.objective.name)
    options = build_options(kind.Options, config).model_dump(mode="json")
    for phase in phase_configs(config):
        own = build_options(kind.Options, phase).model_dump(mode="json")
        if changed := [name for name in kind.fixed_options if own[name] != options[name]]:
            raise ConfigError(f"objective.{changed[0]} cannot change from phase to phase.")
    return with_settings(config, {f"objective.{key}": value for key, value in options.items()})


def _allowed(config: Config, key: str) -> tuple[int | None, ...]:
    """Beside `model.pretrained`."""
    return (None, len(config.model.keep_layers)) if key == "layers" and config.model.keep_layers else (None,)


def new_materials(config: Config, recipe: Recipe, raw: DatasetBuilder) -> RunInputs:
    """Resolve the config of a new run, and prepare its data."""
    saved, pretrained, pretraining = None, None, None
    if teacher := config.objective.model_dump().get("teacher"):  # it hands on what it was trained on
        with silenced():
            keep_models_split(raw, config, find_model(teacher).name)
    if config.model.pretrained:
        saved = find_model(config.model.pretrained)
        pretrained = Pretrained(saved.config(), config.model)
        _check_medium(config, raw, pretrained.saved_architecture, saved.name)
        config = _with_own_objective(filled(config, pretrained.audio_settings()), pretrained)
        pretraining = pretraining_of(saved.name, pretrained.config)
        config = with_its_optimizer(config, typed_settings(recipe, config), pretraining)
        if config.model.pretrained != teacher:
            keep_models_split(raw, config, saved.name)
        kind = find_objective(config.objective.name)
        if isinstance(raw, RowDatasetBuilder) and issubclass(kind, TaskObjective):
            kind.adopt_model_settings(saved, raw)
        reason = why_not_native(pretrained.config)
        logger.info(
            f"Starting from {saved.name}"
            + (f", on the transformers backend because of {reason}" if reason else "")
        )
    else:
        config = filled(config, {"model.size": published_size(config.model)})
        _check_medium(
            config, raw, derive_architecture(config.model, 1, None), f"model.family={config.model.family}"
        )
        if raw.labelled:
            logger.warning("model.pretrained is not set, so a new model learns from these rows alone")
    config = filled(config, raw.inferred_settings())
    config = filled(config, find_objective(config.objective.name).defaults(config))
    shape = pretrained.architecture() if pretrained else derive_architecture(config.model, 1, None)
    refuse_unused_keys(chosen_settings(recipe), config, raw, shape)
    config, tokenizer = _new_tokenizer(config, raw, saved)
    if saved and not raw.is_audio:
        config = filled(config, train_tokens_defaults(config, tokenizer, saved))
    corpus = raw.tokenize(tokenizer)
    return RunInputs(resolve(config, corpus, pretrained, pretraining), corpus, {})


def _check_medium(config: Config, raw: DatasetBuilder, architecture: TransformerConfig, model: str) -> None:
    medium, other, keys = ("audio", "text", "tokenizer") if raw.is_audio else ("text", "audio", "model.audio")
    if raw.is_audio != bool(architecture.audio):
        raise ConfigError(f"This run reads {medium}, but {model} reads {other}.")
    if config.tokenizer != TokenizerConfig() if raw.is_audio else config.model.audio != AudioConfig():
        raise ConfigError(f"This run reads {medium}, so the {keys} keys do not apply.")


def load_run_inputs(config: Config, saved_places: dict[str, str]) -> RunInputs:
    """Of a run that has begun, with the data as this machine has it."""
    run, raw = RunFolder(Path(str(config.out))), open_data(config)
    record = run.record()
    for key, fingerprint in raw.fingerprints().items():
        if fingerprint != record.data.get(key):
            raise DataError(f"{key} has other content on this machine than the run was started with.")
    keep_own_split(raw, run, config)
    data = raw.tokenize(raw.load_tokenizer(run.tokenizer))
    return RunInputs(
        as_resolved(config), data, as_first_read(record.saved_configs, config.model), saved_places
    )


def _with_own_objective(config: Config, pretrained: Pretrained) -> Config:
    if config.objective.name != OWN_OBJECTIVE:
        return config
    if (kind := pretrained.own_kind) not in OWN_OBJECTIVES:
        saved = pretrained.saved_architecture
        other = "glm" if saved.span_positions else "causal" if saved.causal else "masked"
        raise ConfigError(
            f"model.pretrained is a {kind} model. objective.name={other} trains it with a new head."
        )
    return checked(with_settings(config, {"objective.name": OWN_OBJECTIVES[kind]}))


def _new_tokenizer(config: Config, raw: DatasetBuilder, saved: SavedModel | None) -> tuple[Config, Tokenizer]:
    """The tokenizer for a new run, and the config with what was decided about it."""
    if raw.is_audio:
        return config, NoTokenizer()
    named = config.tokenizer.pretrained or (None if saved else raw.bundled_tokenizer())
    if named:
        run = RunFolder(Path(named))
        tokenizer = load_tokenizer(str(run.tokenizer if run.exists else named))
    elif saved:
        tokenizer = saved.tokenizer()
    else:
        vocab_size = config.tokenizer.vocab_size or default_vocab_size(
            config, raw.train_bytes(), raw.alphabet_size(config.tokenizer.kind)
        )
        config = with_settings(config, {"tokenizer.vocab_size": vocab_size})
        tokenizer = raw.train_tokenizer(config.tokenizer)
    tokenizer = raw.fitted(tokenizer.extended(config.tokenizer.add_tokens))
    return config, find_objective(config.objective.name).fitted(tokenizer, config)
