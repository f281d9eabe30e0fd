"""ELECTRA's generator as a MODEL while it is still inside a checkpoint: `CHECKPOINT/generator`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.schema import ModelConfig
from etude.data.tokenizer import Tokenizer
from etude.engine.checkpoint import Checkpoint
from etude.engine.run_folder import RunFolder
from etude.errors import ModelError
from etude.files import shown
from etude.hub.convert import config_of, export_tensors
from etude.hub.model_folder import write_model
from etude.hub.pretrained import Pretrained
from etude.hub.saved import SavedModel
from etude.hub.tensor_files import LazyTensor
from etude.hub.tokenizer import read_tokenizer
from etude.json_files import read_json
from etude.markers import MANIFEST, holds_run
from etude.model.architecture import Architecture
from etude.model.deferred import supply, unfilled
from etude.model.networks import MaskedLM, Network
from etude.objectives.base import MODEL_FILE
from etude.objectives.electra_networks import GENERATOR, scaled_generator
from etude.observer import Observer

_TOKEN_TABLE = "transformer.embeddings.tokens.weight"


def generator_in_checkpoint(path: Path, observer: Observer) -> SavedModel | None:
    """What `path` names, if that is the generator of a checkpoint, or of a run yet to export one."""
    owner = path.parent
    if path.name != GENERATOR or path.exists():
        return None
    if (owner / MANIFEST).is_file():
        checkpoint: Checkpoint | None = Checkpoint(owner).verified()
    elif holds_run(owner):
        checkpoint = RunFolder(owner).checkpoints.latest(observer)
    else:
        return None
    if checkpoint is None or GENERATOR not in RunFolder(owner).record().exports:
        raise ModelError(f"{shown(owner)} has no saved generator.")
    return _CheckpointGenerator(shown(checkpoint.path / GENERATOR), checkpoint)


@dataclass(frozen=True)
class _CheckpointGenerator(SavedModel):
    checkpoint: Checkpoint

    def config(self) -> dict[str, Any]:
        return config_of(unfilled(MaskedLM, self._architecture()))

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.checkpoint.path)

    def tensors(self) -> dict[str, LazyTensor]:
        return export_tensors(self.network())

    def network(self, headless: bool = False) -> Network:
        network, weights = unfilled(MaskedLM, self._architecture()), self.checkpoint.tensors("weights")
        for name, parameter in network.named_parameters():
            # A shared table is saved once, under its name in the discriminator. The head may be tied to it.
            shared = _TOKEN_TABLE if name == "head.weight" else name
            saved = weights.get(f"{GENERATOR}.{name}") or weights.get(f"model.{shared}")
            if saved is None or saved.shape != parameter.shape:
                raise ModelError(f"{self.name}: the weights lack {name} of shape {list(parameter.shape)}.")
            supply(parameter, saved.read)
        return network

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="etude-", ignore_cleanup_errors=True) as folder:
            write_model(Path(folder), self.network(), self.tokenizer())
            yield Path(folder)

    def _architecture(self) -> Architecture:
        """As the run built it. A checkpoint describes only its main network, but has the settings."""
        run = RunFolder(self.checkpoint.path)
        config = run.config()
        options = config.objective.model_dump()
        if start := options["generator"]:
            started_from = Pretrained(run.record().saved_configs[start], config.model)
            return started_from.architecture(self.tokenizer().vocab_size)
        discriminator = read_json(self.checkpoint.path / MODEL_FILE, ModelError)["config"]
        return scaled_generator(Pretrained(discriminator, ModelConfig()).saved_architecture, options)
