"""MODEL: a run folder, a checkpoint, a Hugging Face folder or a hub name."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.data.tokenizer import NoTokenizer, Tokenizer
from etude.engine.checkpoint import Checkpoint
from etude.engine.run_folder import RunFolder
from etude.errors import ModelError
from etude.files import read_json, shown
from etude.hub.convert import export_tensors, network_from_config
from etude.hub.families import reads_audio
from etude.hub.model_folder import write_model
from etude.hub.saved import HubFormatModel, SavedModel
from etude.hub.tensor_files import LazyTensor
from etude.inference.model import Model
from etude.markers import MANIFEST
from etude.model.cloze import ClozeHead
from etude.model.deferred import filled, supply
from etude.model.freezing import adapt
from etude.model.lora import LoRA
from etude.model.networks import Network
from etude.objectives.base import MODEL_FILE
from etude.observer import Observer
from etude.ops.allocator import keep_freed_memory
from etude.parallel.device import find_device
from etude.randomness import Stream


def find_model(name: str, observer: Observer) -> SavedModel:
    path = _within_run(Path(name).expanduser(), observer)
    if (path / MANIFEST).is_file() and (path / MODEL_FILE).is_file():
        return _CheckpointModel(shown(Checkpoint(path).verified().path))
    return HubFormatModel(shown(path) if path.exists() else name)


def load_model(name: str, observer: Observer, device: str = "auto", headless: bool = False) -> Model:
    model = open_model(name, observer, headless)
    if filled(model.network, find_device(device)).device.type == "cpu":
        keep_freed_memory()
    return model


def open_model(name: str, observer: Observer, headless: bool = False) -> Model:
    """Its weights are deferred, unless it runs through the adapter."""
    saved = find_model(name, observer)
    network, tokenizer = saved.network(headless), saved.tokenizer()
    if tokenizer.vocab_size > network.architecture.vocab_size:
        sizes = f"{tokenizer.vocab_size:,} tokens, but the model has {network.architecture.vocab_size:,}"
        raise ModelError(f"The tokenizer of {saved.name} has {sizes}.")
    observer.note(f"Using {saved.name}")
    return Model(network.eval(), tokenizer, saved.name)


def _within_run(path: Path, observer: Observer) -> Path:
    run = RunFolder(path)
    if not run.exists:
        return path
    run.record()
    if run.model.is_dir():
        return run.model
    latest = run.checkpoints.latest(observer)
    if latest is None:
        raise ModelError(f"The run in {run} has no checkpoint yet.")
    observer.note(f"The run in {run} is not finished; taking its latest checkpoint")
    return latest.path


class _CheckpointModel(SavedModel):
    def config(self) -> dict[str, Any]:
        return self._description()["config"]

    def tokenizer(self) -> Tokenizer:
        return NoTokenizer() if reads_audio(self.config()) else Tokenizer.load(Path(self.name))

    def tensors(self) -> dict[str, LazyTensor]:
        return export_tensors(self.network())

    def network(self, headless: bool = False) -> Network:
        description, weights = self._description(), Checkpoint(Path(self.name)).tensors("weights")
        network = network_from_config(description["config"], description["adapted"])
        if lora := description.get("lora"):
            adapt(network, LoRA(**lora), Stream(0))
        if cloze := description.get("cloze"):
            network.cloze = ClozeHead.described(cloze)
        live = network.state_dict(keep_vars=True)
        for name, saved_as in description["tensors"].items():
            supply(live[name], weights[saved_as].read)
        return network

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="etude-") as folder:
            write_model(Path(folder), self.network(), self.tokenizer())
            yield Path(folder)

    def _description(self) -> dict[str, Any]:
        return read_json(Path(self.name) / MODEL_FILE, ModelError)
