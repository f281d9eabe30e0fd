"""`export`: a model or a part of one, as a folder that stands on its own, or as an adapter for its base."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from etude.engine.run_folder import RunFolder
from etude.errors import ConfigError, ModelError, suggest
from etude.files import expanded, filling, is_vacant, publishing, shown
from etude.hub.convert import config_of
from etude.hub.lora_folder import FOLDER, copy_lora, write_lora
from etude.hub.model_config import read_model_config
from etude.hub.model_folder import write_model
from etude.hub.onnx_folder import write_onnx
from etude.hub.sub_models import extracted
from etude.model.shapes import Shape
from etude.observer import Observer
from etude.parallel.device import DTYPES
from etude.reporting.model_card import copy_users_card, write_card
from etude.reporting.model_card.origin import Origin
from etude.workflows.load import open_model

_WRITERS: dict[str, Callable[..., None]] = {"hf": write_model, "peft": write_lora, "onnx": write_onnx}


def export(
    name: str, destination: Path, format: str, dtype: str, shape: str | None, observer: Observer
) -> Path:
    if format not in _WRITERS:
        raise ConfigError(f"There is no export format {format}. {suggest(format, _WRITERS)}")
    if dtype not in DTYPES:
        raise ConfigError(f"There is no dtype {dtype}. Choose from: {', '.join(DTYPES)}.")
    if (shape and format == "peft") or (dtype != "fp32" and format == "onnx"):
        raise ConfigError(f"--format {format} takes no --{'shape' if format == 'peft' else 'dtype'}.")
    destination = expanded(destination).resolve()
    if destination.exists() and (not destination.is_dir() or not is_vacant(destination)):
        raise ConfigError(f"{shown(destination)} exists already. Export to a new or empty folder.")
    source = _source(name, format, shape, observer)
    origin = source.origin
    if (format, dtype) not in (("hf", "fp32"), ("peft", "fp32")):
        origin = origin.changed(f"Converted by `etude export --format {format} --dtype {dtype}`.")
    # A folder that exists may be a mount point or the working directory, and cannot be replaced.
    with filling(destination) if destination.exists() else publishing(destination) as folder:
        source.write(folder=folder, dtype=DTYPES[dtype])
        copy_users_card(source.folder, folder)
        write_card(folder, origin, source.merged)
    return destination


class _Source(NamedTuple):
    write: Callable[..., None]
    folder: Path  # which does not exist, for a hub name
    origin: Origin
    merged: Mapping[str, Any] | None  # for an adapter: the config of the model with it merged in


def _source(name: str, format: str, shape: str | None, observer: Observer) -> _Source:
    run = RunFolder(expanded(name))
    if format == "peft" and run.exists and (adapter := run.path / FOLDER).is_dir():
        observer.note(f"Using {shown(adapter)}")
        merged = read_model_config(run.model) if run.model.is_dir() else None
        return _Source(partial(copy_lora, adapter), adapter, Origin.of_saved(str(adapter)), merged)
    model = open_model(name, observer)
    network, origin = model.network, Origin.of_saved(model.source)
    if format == "peft" and network.lora is None:
        raise ModelError(
            f"{model.source} has no adapter. Name a run with model.lora.rank, or a checkpoint of one."
        )
    if shape:
        part = Shape.named(shape, network.architecture)
        network, origin = extracted(network, part), origin.cut_to(part)
    write = partial(_WRITERS[format], network=network, tokenizer=model.tokenizer)
    return _Source(write, Path(model.source), origin, config_of(network) if format == "peft" else None)
