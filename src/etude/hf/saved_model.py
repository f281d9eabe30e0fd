"""A model on disk or on the hub, whose weights are read only when they are needed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from etude.config.stored import validate_stored
from etude.data.text.tokenizer import STOP_IDS, NoTokenizer, Tokenizer
from etude.errors import ModelError, error_context
from etude.hf.convert import check_depth
from etude.hf.download import (
    GENERATION_FILE,
    WEIGHT_FILES,
    download_config,
    download_if_there,
    download_weights,
)
from etude.hf.families.registry import reads_audio, why_not_native
from etude.hf.inheritance import (
    find_inherited,
    generation_fields,
    module_tensors,
    read_inherited,
    to_companions,
    with_inherited,
)
from etude.hf.model_config import CONFIG_FILE, read_model_config
from etude.hf.model_folder import read_network, tied_as_saved
from etude.hf.tensor_files import LazyTensor, open_weights
from etude.hf.tokenizer import STOP_IDS_KIND, load_tokenizer
from etude.model.attachments import Companion, Inheritance, Inherited
from etude.model.networks import Network
from etude.utils.files import read_json

_DIGESTED_VALUES = 1024


@dataclass(frozen=True)
class SavedModel(ABC):
    name: str  # as a user would type it

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """As `transformers` writes it."""

    @abstractmethod
    def as_folder(self) -> AbstractContextManager[Path]:
        """A folder in `transformers`' format."""

    @abstractmethod
    def tensors(self) -> dict[str, LazyTensor]:
        """Under their names in `transformers`."""

    @abstractmethod
    def network(self, headless: bool = False) -> Network:
        """Deferred, unless it runs on the transformers backend. If `headless`, a body will do."""

    def starting_config(self) -> dict[str, Any]:
        """For a run that starts from it: the config as the weights bear it out, with all that the run's
        models inherit. The run stores this, and so needs the model no more once it has a checkpoint."""
        config = self.config()
        return with_inherited(config, read_inherited(config) or Inherited())

    def companion_file(self, name: str) -> Path | None:
        """A file of its folder other than the weights, such as `1_Pooling/config.json`, if it has one."""
        return None

    def read_companion(self, companion: Companion) -> Tensor:
        """The values of one of the tensors that `starting_config` lists as inherited."""
        raise ModelError(f"{self.name} lacks {companion.name}.")

    def network_for_export(self) -> Network:
        """With all that an export of it keeps."""
        return self.network()

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.name)

    def digest(self) -> str:
        """Of values spread over every tensor: enough to tell that it has been trained or replaced."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.tensors().items()):
            values = tensor.read().flatten()
            digest.update(values[:: len(values) // _DIGESTED_VALUES | 1].float().contiguous().numpy().data)
        return digest.hexdigest()


class HubFormatModel(SavedModel):
    """A folder, or a hub name."""

    def config(self) -> dict[str, Any]:
        folder = Path(self.name) if Path(self.name).exists() else download_config(self.name)
        if not (folder / CONFIG_FILE).is_file():
            raise ModelError(f"{self.name} is not a run, a checkpoint, or a model folder with a config.json.")
        return read_model_config(folder)

    def starting_config(self) -> dict[str, Any]:
        config, tensors = self.config(), self.tensors()
        with error_context(self.name):
            config = tied_as_saved(config, tensors)
        return with_inherited(config, find_inherited(config, tensors, self.companion_file))

    def companion_file(self, name: str) -> Path | None:
        path = Path(self.name, name) if Path(self.name).exists() else download_if_there(self.name, name)
        return path if path and path.is_file() else None

    def read_companion(self, companion: Companion) -> Tensor:
        folder = companion.file.rpartition("/")[0]
        tensors = module_tensors(folder, self.companion_file) if folder else self._weights
        return (
            tensors[companion.name].read() if companion.name in tensors else super().read_companion(companion)
        )

    def network_for_export(self) -> Network:
        """Nothing has trained, so the poolers and heads that it does not run are still right for it."""
        network, config, tensors = self.network(), self.config(), self.tensors()
        inherited = find_inherited(config, tensors, self.companion_file)
        spare = {name: tensors[name] for name in network.unused_tensors if name in tensors}
        spare = {name: tensor for name, tensor in spare.items() if tensor.dtype.is_floating_point}
        companions = dict.fromkeys((*inherited.companions, *to_companions(WEIGHT_FILES[0], spare)))
        inherited = replace(inherited, companions=tuple(companions))
        network.inheritance = Inheritance(config, inherited, self.read_companion)
        network.unused_tensors = [name for name in network.unused_tensors if name not in spare]
        return network

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        yield self._folder()

    def tokenizer(self) -> Tokenizer:
        if reads_audio(self.config()):
            return NoTokenizer()
        tokenizer, path = super().tokenizer(), self.companion_file(GENERATION_FILE)
        ends = read_json(path, ModelError).get("eos_token_id") if path else None
        if path is None and isinstance(listed := generation_fields(self.config()).get("eos_token_id"), list):
            ends = listed  # a lone id there is often its class's default, which nobody chose
        ends = [id_ for id_ in (ends if isinstance(ends, list) else [ends]) if id_ is not None]
        ends = validate_stored(STOP_IDS_KIND, ends, f"{path}: eos_token_id")
        return (
            tokenizer if set(ends) <= set(tokenizer.stop_ids) else tokenizer.with_settings(**{STOP_IDS: ends})
        )

    def tensors(self) -> dict[str, LazyTensor]:
        tensors, config = self._weights, self.config()
        if not why_not_native(config):
            with error_context(self.name):
                check_depth(config, tensors)
        return tensors

    def network(self, headless: bool = False) -> Network:
        return read_network(self._folder(), headless)

    @cached_property
    def _weights(self) -> dict[str, LazyTensor]:
        return open_weights(self._folder())

    def _folder(self) -> Path:
        self.config()
        return Path(self.name) if Path(self.name).exists() else download_weights(self.name)
