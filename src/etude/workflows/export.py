"""`export`: a model or a part of one, as a folder that stands on its own, or as an adapter for its base."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from etude.errors import InputError, ModelError, suggest
from etude.files import filling, is_vacant, publishing, shown
from etude.hub.lora_folder import FOLDER, copy_lora, write_lora
from etude.hub.model_folder import write_model
from etude.hub.onnx_folder import write_onnx
from etude.hub.sub_models import extracted
from etude.markers import holds_run
from etude.model.shapes import Shape
from etude.observer import Observer
from etude.parallel.device import DTYPES
from etude.workflows.load import open_model

FORMATS = ("hf", "peft", "onnx")


def export(
    name: str, destination: Path, format: str, dtype: str, shape: str | None, observer: Observer
) -> Path:
    if format not in FORMATS:
        raise InputError(f"There is no export format {format}. {suggest(format, FORMATS)}")
    if dtype not in DTYPES:
        raise InputError(f"There is no dtype {dtype}. Choose from: {', '.join(DTYPES)}.")
    if (shape and format == "peft") or (dtype != "fp32" and format == "onnx"):
        raise InputError(f"--format {format} takes no --{'shape' if format == 'peft' else 'dtype'}.")
    destination = destination.expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or not is_vacant(destination)):
        raise InputError(f"{shown(destination)} exists already. Export to a new or empty folder.")
    write = _writer(name, format, shape, observer)
    # A folder that exists may be a mount point or the working directory, and cannot be replaced.
    with filling(destination) if destination.exists() else publishing(destination) as folder:
        write(folder=folder, dtype=DTYPES[dtype])
    return destination


def _writer(name: str, format: str, shape: str | None, observer: Observer) -> Callable[..., None]:
    run = Path(name).expanduser()
    if format == "peft" and holds_run(run) and (run / FOLDER).is_dir():
        observer.note(f"Using {shown(run / FOLDER)}")
        return partial(copy_lora, run / FOLDER)
    model = open_model(name, observer)
    if format == "peft" and model.network.lora is None:
        raise ModelError(
            f"{model.source} has no adapter. Name a run with model.lora.rank, or a checkpoint of one."
        )
    network = (
        extracted(model.network, Shape.named(shape, model.network.architecture)) if shape else model.network
    )
    write = {"hf": write_model, "peft": write_lora, "onnx": write_onnx}[format]
    return partial(write, network=network, tokenizer=model.tokenizer)
