"""Importing a saved model from a folder or the hub: its config, checked, and its weights, read on demand."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.config.settings import validate_stored
from etude.data.text.tokenizer import STOP_IDS, NoTokenizer, Tokenizer
from etude.errors import ModelError, error_context
from etude.hf import inheritance
from etude.hf.backend.loading import INHERITANCE, find_tied_tensors, read_backend_config
from etude.hf.backend.model import HFModel
from etude.hf.convert import canonical_names, check_depth, import_tensors, network_from_config
from etude.hf.download import (
    CONFIG_FILE,
    GENERATION_FILE,
    WEIGHTS_FILE,
    download_config,
    download_weights,
    find_file,
)
from etude.hf.families.registry import FAMILIES, has_no_tokenizer, is_headless, read_kind, why_not_native
from etude.hf.limits import check_counts
from etude.hf.task_config import read_cloze, read_pad_id, read_task_config
from etude.hf.tensor_files import LazyTensor, open_weights
from etude.hf.tokenizer import STOP_IDS_TYPE, load_tokenizer
from etude.hf.vocabulary_files import with_ctc_files
from etude.model.config import CTC
from etude.model.networks import Companion, Inheritance, Inherited, NativeNetwork, Network
from etude.tasks.registry import find_only_task
from etude.utils.files import display_path, read_json

FORMAT = 1  # the version of the model folders that Etude writes: `etude_format` in config.json
_DIGESTED_VALUES = 1024  # of each tensor


@dataclass(frozen=True)
class SavedModel(ABC):
    """A model in the terms of `transformers`, wherever it is kept: a folder, the hub or a checkpoint."""

    name: str  # as a user would type it

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Return its config, as `transformers` writes it."""

    @abstractmethod
    def as_folder(self) -> AbstractContextManager[Path]:
        """Return a context that gives the model as a folder that `transformers` loads."""

    @abstractmethod
    def tensors(self) -> dict[str, LazyTensor]:
        """Return its weights, under their names in `transformers`."""

    @abstractmethod
    def network(self, headless: bool = False) -> Network:
        """Return its network, whose weights are deferred if it is native. If `headless`, a body will do."""

    def network_for_export(self) -> Network:
        """Return its network, with all else that an export of it keeps."""
        return self.network()

    @property
    def is_local(self) -> bool:
        """Whether its weights can be opened without the hub."""
        return Path(self.name).exists()

    def tokenizer(self) -> Tokenizer:
        """Load its tokenizer."""
        return load_tokenizer(self.name)

    def starting_config(self) -> dict[str, Any]:
        """Return its config as the weights bear it out, with all that a run which starts from it inherits.

        The run stores this, and so needs the model no more once it has a checkpoint.
        """
        config = self.config()
        return inheritance.with_inherited(config, inheritance.read_inherited(config) or Inherited())

    def weightless_config(self) -> dict[str, Any]:
        """Return `starting_config` as far as that can be known without fetching the model's weights."""
        config = self.config()
        if inheritance.read_inherited(config):
            return config
        inherited = inheritance.find_inherited(config, {}, self.companion_file)
        return inheritance.with_inherited(config, replace(inherited, dtype=inheritance.stated_dtype(config)))

    def companion_file(self, name: str) -> Path | None:
        """Return a file of its folder other than the weights, such as `1_Pooling/config.json`, or None."""
        return None

    def generation(self) -> dict[str, Any]:
        """Return its generation config, which an older model keeps within its config."""
        path = self.companion_file(GENERATION_FILE)
        return read_json(path, ModelError) if path else inheritance.generation_fields(self.config())

    def read_companion(self, companion: Companion) -> Tensor:
        """Read one of the tensors that `starting_config` lists as inherited."""
        raise ModelError(f"{self.name} lacks {companion.name}.")

    def digest(self) -> str:
        """Hash values spread over every tensor: enough to tell that the model was trained or replaced."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.tensors().items()):
            values = tensor.read().flatten()
            digest.update(values[:: len(values) // _DIGESTED_VALUES | 1].float().contiguous().numpy().data)
        return digest.hexdigest()


class HubFormatModel(SavedModel):
    """A model folder on disk, or a model on the hub."""

    def config(self) -> dict[str, Any]:
        folder = Path(self.name) if Path(self.name).exists() else self._downloaded_config
        if not (folder / CONFIG_FILE).is_file():
            raise ModelError(f"{self.name} is not a run, a checkpoint, or a model folder with a config.json.")
        return read_model_config(folder, self.companion_file)

    def as_folder(self) -> AbstractContextManager[Path]:
        return nullcontext(self._folder())

    def tensors(self) -> dict[str, LazyTensor]:
        tensors, config = self._weights, self.config()
        if not why_not_native(config):
            with error_context(self.name):
                check_depth(config, tensors)
        return tensors

    def network(self, headless: bool = False) -> Network:
        return read_network(self._folder(), headless)

    def network_for_export(self) -> Network:
        """Keep the poolers and heads that the network does not run: nothing trained, so they still fit."""
        network, config, tensors = self.network(), self.config(), self.tensors()
        if isinstance(network, HFModel):
            with error_context(self.name):
                network.refuse_saved_quantization()
        inherited = inheritance.find_inherited(config, tensors, self.companion_file)
        spare = {name: tensors[name] for name in network.unused_tensors if name in tensors}
        spare = {name: tensor for name, tensor in spare.items() if tensor.dtype.is_floating_point}
        companions = dict.fromkeys((*inherited.companions, *inheritance.to_companions(WEIGHTS_FILE, spare)))
        inherited = replace(inherited, companions=tuple(companions))
        network.inheritance = Inheritance(config, inherited, self.read_companion)
        network.unused_tensors = [name for name in network.unused_tensors if name not in spare]
        return network

    def tokenizer(self) -> Tokenizer:
        """Load its tokenizer, and add the end tokens of its generation config to those that it stops at."""
        config = self.config()
        if has_no_tokenizer(config):
            return NoTokenizer()
        tokenizer, path = self._own_tokenizer(), self.companion_file(GENERATION_FILE)
        image = tokenizer.special_token("image")
        if image and tokenizer.special_id("image") == config.get("vocab_size"):
            # The small Gemma 3 models share the large ones' tokenizer, but read no images and lack this row.
            tokenizer = tokenizer.without_added_token(image)
        ends = self.generation().get("eos_token_id")
        if path is None and not isinstance(ends, list):
            return tokenizer  # a lone id in config.json is often its class's default, which nobody chose
        ends = [id_ for id_ in inheritance.to_id_list(ends) if id_ is not None]
        ends = validate_stored(STOP_IDS_TYPE, ends, f"{path}: eos_token_id")
        if set(ends) <= set(tokenizer.stop_ids):
            return tokenizer
        return tokenizer.with_settings(**{STOP_IDS: ends})

    def starting_config(self) -> dict[str, Any]:
        config, tensors = self.config(), self.tensors()
        with error_context(self.name):
            config = _untie_if_saved_apart(config, tensors)
        inherited = inheritance.find_inherited(config, tensors, self.companion_file)
        return inheritance.with_inherited(config, inherited)

    def companion_file(self, name: str) -> Path | None:
        if Path(self.name).exists():
            return find_file(self.name, name)
        if name not in self._downloaded_files:
            self._downloaded_files[name] = find_file(self.name, name)
        return self._downloaded_files[name]

    def read_companion(self, companion: Companion) -> Tensor:
        folder = companion.file.rpartition("/")[0]
        tensors = inheritance.open_module_tensors(folder, self.companion_file) if folder else self._weights
        tensor = tensors.get(companion.name)
        return tensor.read() if tensor else super().read_companion(companion)

    def _own_tokenizer(self) -> Tokenizer:
        return super().tokenizer()

    @cached_property
    def _weights(self) -> dict[str, LazyTensor]:
        return open_weights(self._folder())

    def _folder(self) -> Path:
        self.config()  # refuses a bad model before its weights are downloaded
        return Path(self.name) if Path(self.name).exists() else self._downloaded_weights

    # Each download is a request to the hub, even for a file that is in its cache, so none is repeated.

    @cached_property
    def _downloaded_config(self) -> Path:
        return download_config(self.name)

    @cached_property
    def _downloaded_weights(self) -> Path:
        return download_weights(self.name)

    @cached_property
    def _downloaded_files(self) -> dict[str, Path | None]:
        return {}


def read_model_config(folder: Path, find: inheritance.FindFile | None = None) -> dict[str, Any]:
    """Read and check a folder's config.json. `find` fetches any other file that a hub model may need."""
    config = read_json(folder / CONFIG_FILE, ModelError)
    config.pop(INHERITANCE, None)
    if config.get("model_type") == "mistral" and config.get("layer_types"):  # as `AutoConfig` reads it
        config["model_type"] = "ministral"
    if family := FAMILIES.get(str(config.get("model_type"))):
        config = family.resolve_aliases(config)
    check_config(config, display_path(folder / CONFIG_FILE))
    if (task := find_only_task(config)) and task.kind == CTC:
        with error_context(display_path(folder)):
            return with_ctc_files(config, find or partial(find_file, str(folder)))
    return config


def check_config(config: Mapping[str, Any], file: str) -> None:
    """Refuse a config that no network can be built from, with a `ModelError` that names `file`."""
    validate_stored(dict[str, Any], config, file)
    with error_context(file):
        if validate_stored(int, config.get("etude_format", FORMAT), "etude_format") > FORMAT:
            raise ModelError("The model was written by a later Etude. Upgrade to open it.")
        validate_stored(str, config.get("model_type"), "model_type")
        validate_stored(list[str] | None, config.get("architectures"), "architectures")
        check_counts(config)
        inheritance.read_inherited(config)
        task = read_task_config(config)
        if why_not_native(config):
            read_backend_config(config)
            return
        family = FAMILIES[config["model_type"]]
        layers = family.read_config(config).layers
        if task and task.kind not in family.classes:
            raise ModelError(f"A {family.model_type} model has no head for {task.kind}.")
        if task and isinstance(task.layer, int) and not -layers - 1 <= task.layer <= layers:
            raise ModelError(f"Its head reads layer {task.layer}, but it has {layers}.")


def read_network(folder: Path, headless: bool = False) -> Network:
    """Return a folder's network. A missing weight is an error, unless its saved class lacks that head."""
    config, name = read_model_config(folder), display_path(folder)
    with error_context(name):
        tensors = open_weights(folder)
    return load_network(name, config, tensors, lambda: nullcontext(folder), folder, headless)


def load_network(
    name: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor],
    as_folder: Callable[[], AbstractContextManager[Path]],
    cloze_folder: Path | None,
    headless: bool,
) -> Network:
    """Return the network of the model `name`. `as_folder` gives the same `tensors` to `transformers`."""
    try:
        with error_context(name):
            network = _load_weights(config, tensors, as_folder, headless)
            network.saved_pad_id = read_pad_id(config)
            network.cloze = read_cloze(cloze_folder, network) if cloze_folder and not headless else None
            return network
    except ModelError:
        if not headless and is_headless(config):
            return load_network(name, config, tensors, as_folder, cloze_folder, headless=True)
        raise


def _load_weights(
    config: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor],
    as_folder: Callable[[], AbstractContextManager[Path]],
    headless: bool,
) -> Network:
    network: Network
    config = _untie_if_saved_apart(config, tensors)
    kind = NativeNetwork.kind if headless else read_kind(config)
    if why_not_native(config):
        network, report = HFModel.from_saved(as_folder(), config, kind)
        if missing := [name for name in report.new if not (headless and name.startswith("pooler"))]:
            raise ModelError(f"The weights lack {missing[0]}, which config.json implies.")
    else:
        check_depth(config, tensors)
        network = network_from_config(config, kind=kind)
        report = import_tensors(network, tensors)
    network.unused_tensors = report.unused
    return network


def _untie_if_saved_apart(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """Untie the config's embedding and output layer if their saved weights differ, as `transformers` does."""
    if why_not_native(config):
        pair = find_tied_tensors(config, tensors)
    else:
        family = FAMILIES[config["model_type"]]
        tied = family.tied_tensor_names() if family.read_config(config).tie_embeddings else []
        saved = canonical_names(family, tensors)
        pair = [tensors[saved[name]] for name in tied if name in saved]
    if len(pair) != 2 or torch.equal(*(tensor.read().float() for tensor in pair)):
        return dict(config)
    return untied(config)


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with an output layer apart from its embedding."""
    apart = {"tie_word_embeddings": False}
    nested = {"text_config": config["text_config"] | apart} if config.get("text_config") else {}
    return {**config, **apart, **nested}
