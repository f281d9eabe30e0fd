"""Building a run's parts from its resolved config: the data, the models that it reads, and the objective."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from etude.assembly.architecture import derive_architecture
from etude.assembly.load_model import find_model, load_weights
from etude.assembly.splits import keep_own_split
from etude.config.phases import list_phases
from etude.config.schema import OWN_OBJECTIVE, Config, ModelConfig, ResolvedConfig
from etude.config.settings import (
    as_resolved,
    build_options,
    phase_config,
    to_settings,
    validate_stored,
)
from etude.data.dataset import Dataset, DatasetBuilder
from etude.distributed.device import find_device
from etude.errors import ConfigError, DataError, ModelError
from etude.hf.import_model import SavedModel
from etude.hf.peft.import_adapter import AdapterModel, StartingAdapter
from etude.hf.pretrained import Pretrained, upgrade_saved_configs
from etude.hf.task_config import read_task_config
from etude.model.config import LoRA
from etude.model.frozen import quantize
from etude.model.networks import Network
from etude.objectives.base import Objective
from etude.objectives.registry import find_objective
from etude.objectives.setup import FrozenModel, Setup
from etude.runs.run_folder import RunFolder
from etude.training.evaluator import PromptSampler
from etude.training.own_metrics import check_metric_functions
from etude.training.state import saved_tensors
from etude.utils.files import RECORD_FILE
from etude.utils.logging import silenced
from etude.utils.rng import Stream

_FROZEN_DIGEST = "the weights of "  # in `saved_configs`, before the key that names a frozen model
_ADAPTER = "the adapter of model.pretrained"  # its key in `saved_configs`


@dataclass(frozen=True)
class RunInputs:
    """All that a run's objective is built from: the resolved config, the data, and the saved models."""

    config: ResolvedConfig
    corpus: Dataset
    # The config of each model that the run reads, and the digest of each frozen one. Filled as they open.
    saved_configs: dict[str, Any]
    # Where each was found, since a run that is still training might give a later checkpoint the next time.
    model_paths: dict[str, str] = field(default_factory=dict)

    def build_objective(self, phase: int = 0, starting: bool = False) -> Objective[Any, Any]:
        """Build the objective of a phase, with its networks, whose weights are yet to be filled.

        Only when a run is `starting`, with no checkpoint yet, are saved models opened and notes logged.
        """
        config, vocab_size = phase_config(self.config, phase), self.corpus.tokenizer.vocab_size

        def open_model(name: str) -> Pretrained:
            saved = self._find(name) if starting or not self.saved_configs.get(name) else None
            return Pretrained(self.saved_configs[name], config.model, saved)

        pretrained = open_model(config.model.pretrained) if config.model.pretrained else None
        adapter = None
        if pretrained and _ADAPTER in self.saved_configs:
            saved = pretrained.saved if isinstance(pretrained.saved, AdapterModel) else None
            lora = validate_stored(LoRA, self.saved_configs[_ADAPTER], f"{RECORD_FILE}: {_ADAPTER}")
            adapter = StartingAdapter(lora, saved)
            pretrained = replace(pretrained, saved=saved.adapted_base if saved else pretrained.saved)
        if pretrained:
            architecture = pretrained.architecture(vocab_size)
        else:
            architecture = derive_architecture(config.model, vocab_size, config.data.seq_len)
        phases = list_phases(self.config)
        longest = max(each.config.data.seq_len for each in phases)
        if longest > architecture.context:
            raise ConfigError(
                f"data.seq_len={longest}, but the model reads at most {architecture.context}. "
                f"model.max_positions={longest} lengthens its context."
            )
        kind = find_objective(config.objective.name)
        if missing := ", ".join(sorted(kind.__abstractmethods__)):
            raise ConfigError(f"objective.name={config.objective.name}: it has yet to define {missing}.")
        options = build_options(kind.Options, config)
        models = pretrained, open_model, self._open_frozen
        setup = Setup(config, options, self.corpus, architecture, *models, phases, phase, adapter)
        # PyTorch's own layers draw their first weights from the global generator.
        with silenced(not starting), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(setup.stream.fork("init", "own").key)
            objective = kind(setup)
            _check_objective(objective)
            if config.model.quantize:
                self._quantize(objective)
        return objective

    def _quantize(self, objective: Objective[Any, Any]) -> None:
        """Quantize what is frozen of the networks that train. A teacher was quantized as it was opened."""
        count = sum(map(quantize, objective.networks().values()))
        if not count and not any(name.startswith(_FROZEN_DIGEST) for name in self.saved_configs):
            raise ConfigError(
                "model.quantize is for frozen blocks, and this run has none. Set model.lora.rank for QLoRA, "
                "or model.freeze."
            )

    def _find(self, name: str) -> SavedModel:
        with silenced():
            saved = find_model(self.model_paths.get(name, name))
        self.model_paths[name] = str(Path(saved.name).absolute()) if Path(saved.name).exists() else name
        if not self.saved_configs.get(name):  # a starting model's config depends on its weights too
            self.describe(name, saved, saved.starting_config())
        return saved

    def describe(self, name: str, saved: SavedModel, config: dict[str, Any]) -> None:
        """Keep all that is needed to build the model `name` again without opening it."""
        self.saved_configs[name] = self.saved_configs.get(name) or config
        if name == self.config.model.pretrained and isinstance(saved, AdapterModel):
            self.saved_configs.setdefault(_ADAPTER, asdict(saved.lora))
            # No run may replace a model that is listed here. `null` says that this one has not been opened.
            self.saved_configs.setdefault(saved.lora.base, None)

    def _open_frozen(self, key: str, headless: bool, name: str | None = None) -> FrozenModel:
        """Open the model that a config key names, such as a teacher, and check that it has not changed."""
        saved = self._find(name or to_settings(self.config)[key])
        digest, saved_tokenizer = saved.digest(), saved.tokenizer()
        if self.saved_configs.setdefault(_FROZEN_DIGEST + key, digest) != digest:
            raise ModelError(f"{key}: {saved.name} has other weights than when this run began.")
        tokenizer = saved_tokenizer.extended()

        def open_network() -> Network:
            if tokenizer is saved_tokenizer:
                return saved.network(headless)
            # The saved tokenizer lacked an end token, so the embeddings need a row for it.
            model = Pretrained(saved.starting_config(), ModelConfig(), saved)
            with silenced():
                return model.network(model.saved_kind, tokenizer, Stream(0), read_task_config(model.config))

        def network() -> Network:
            frozen = open_network().requires_grad_(False)
            if self.config.model.quantize:
                quantize(frozen)
            return frozen

        return FrozenModel(
            network(),
            tokenizer,
            digest + (self.config.model.quantize or ""),
            lambda: load_weights(network(), find_device(self.config.train.device)).eval(),
        )


def open_data(config: Config) -> DatasetBuilder:
    """Find the run's data files, and return the builder that its objective reads them with."""
    name = config.objective.name
    return (Objective if name == OWN_OBJECTIVE else find_objective(name)).open_data(config)


def load_run_inputs(config: Config, model_paths: dict[str, str]) -> RunInputs:
    """Rebuild the inputs of a run that has begun, from the data as this machine has it."""
    run, builder = RunFolder(Path(str(config.out))), open_data(config)
    record = run.record()
    for key, fingerprint in builder.fingerprints().items():
        if fingerprint != record.data.get(key):
            raise DataError(f"{key} has other content on this machine than the run was started with.")
    keep_own_split(builder, run, config)
    data = builder.tokenize(builder.load_tokenizer(run.tokenizer))
    saved_configs = upgrade_saved_configs(record.saved_configs, config.model)
    return RunInputs(as_resolved(config), data, saved_configs, model_paths)


def _check_objective(objective: Objective[Any, Any]) -> None:
    """Raise `ConfigError` for the faults that show once an objective is built, before its run begins."""
    config = objective.setup.config
    if "model" not in objective.networks():
        raise ConfigError(
            f"objective.name={config.objective.name} has no model. "
            "Keep its network as self.model, or name one `model` in `networks`."
        )
    if not any(tensor.requires_grad for tensor in saved_tensors(objective).values()):
        raise ConfigError("model.freeze leaves nothing to train: the head is tied to the embeddings.")
    if config.data.weights and len(objective.setup.weights or ()) < 2:
        raise ConfigError("data.weights would have no effect: data.train has only one source.")
    check_metric_functions(objective)
    if config.eval.samples.prompts:
        PromptSampler(objective).check()
