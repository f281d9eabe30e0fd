"""MODEL: a run folder, a checkpoint, a Hugging Face folder or a hub name."""

from pathlib import Path

import torch

from etude.data.tokenizer import Tokenizer
from etude.engine.checkpoint import Checkpoint
from etude.engine.run_folder import RunFolder
from etude.errors import ModelError
from etude.files import read_json, shown
from etude.hub.convert import network_from_config
from etude.hub.download import download_config, download_weights
from etude.hub.model_folder import read_network
from etude.hub.tokenizer import load_tokenizer
from etude.inference.model import Model
from etude.markers import MANIFEST
from etude.model.networks import Network
from etude.objectives.base import MODEL_FILE
from etude.observer import Observer
from etude.parallel.device import find_device


def load_model(name: str, observer: Observer, device: str = "auto") -> Model:
    path = _within_run(Path(name).expanduser(), observer)
    source = shown(path) if path.exists() else name
    if (path / MANIFEST).is_file() and (path / MODEL_FILE).is_file():
        network, tokenizer = _read_checkpoint(Checkpoint(path).verified()), Tokenizer.load(path)
    elif path.exists():
        if not (path / "config.json").is_file():
            raise ModelError(f"{source} is not a run, a checkpoint, or a model folder with a config.json.")
        network, tokenizer = read_network(path), load_tokenizer(str(path))
    else:
        download_config(name)
        network, tokenizer = read_network(download_weights(name)), load_tokenizer(name)
    if tokenizer.vocab_size > network.architecture.vocab_size:
        sizes = f"{tokenizer.vocab_size:,} tokens, but the model has {network.architecture.vocab_size:,}"
        raise ModelError(f"The tokenizer of {source} has {sizes}.")
    observer.note(f"Using {source}")
    return Model(network.to(find_device(device)).eval(), tokenizer, source)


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


@torch.no_grad()
def _read_checkpoint(checkpoint: Checkpoint) -> Network:
    description = read_json(checkpoint.path / MODEL_FILE, ModelError)
    network, weights = network_from_config(description["config"]), checkpoint.tensors("weights")
    for name, parameter in network.named_parameters():
        parameter.copy_(weights[description["tensors"][name]])
    return network
