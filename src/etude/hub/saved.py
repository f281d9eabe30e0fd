"""A model on disk or on the hub, whose weights are read only when they are needed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.stored import conforming
from etude.data.tokenizer import STOP_IDS, NoTokenizer, Tokenizer
from etude.errors import ModelError
from etude.hub.blame import blaming
from etude.hub.convert import check_depth
from etude.hub.download import GENERATION_FILE, download_config, download_if_there, download_weights
from etude.hub.families import reads_audio, why_adapted
from etude.hub.model_config import CONFIG_FILE, read_model_config
from etude.hub.model_folder import read_network
from etude.hub.tensor_files import LazyTensor, open_weights
from etude.hub.tokenizer import STOP_IDS_KIND, load_tokenizer
from etude.json_files import read_json
from etude.model.networks import Network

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
        """Deferred, unless it is an adapter. If `headless`, a body will do."""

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

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        yield self._folder()

    def tokenizer(self) -> Tokenizer:
        if reads_audio(self.config()):
            return NoTokenizer()
        tokenizer, folder = super().tokenizer(), Path(self.name)
        path = folder / GENERATION_FILE if folder.exists() else download_if_there(self.name, GENERATION_FILE)
        ends = read_json(path, ModelError).get("eos_token_id") if path and path.is_file() else None
        ends = [id_ for id_ in (ends if isinstance(ends, list) else [ends]) if id_ is not None]
        ends = conforming(STOP_IDS_KIND, ends, f"{path}: eos_token_id")
        return (
            tokenizer if set(ends) <= set(tokenizer.stop_ids) else tokenizer.with_settings(**{STOP_IDS: ends})
        )

    def tensors(self) -> dict[str, LazyTensor]:
        tensors, config = open_weights(self._folder()), self.config()
        if not why_adapted(config):
            with blaming(self.name):
                check_depth(config, tensors)
        return tensors

    def network(self, headless: bool = False) -> Network:
        return read_network(self._folder(), headless)

    def _folder(self) -> Path:
        self.config()
        return Path(self.name) if Path(self.name).exists() else download_weights(self.name)
