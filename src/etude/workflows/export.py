"""`export`: a model as a folder that stands on its own."""

from contextlib import nullcontext
from pathlib import Path

from etude.errors import InputError, suggest
from etude.files import publishing, shown
from etude.hub.model_folder import write_model
from etude.observer import Observer
from etude.parallel.device import DTYPES
from etude.workflows.load import open_model

FORMATS = ("hf",)


def export(name: str, destination: Path, format: str, dtype: str, observer: Observer) -> Path:
    if format not in FORMATS:
        raise InputError(f"There is no export format {format}. {suggest(format, FORMATS)}")
    if dtype not in DTYPES:
        raise InputError(f"There is no dtype {dtype}. Choose from: {', '.join(DTYPES)}.")
    destination = destination.expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{shown(destination)} exists already. Export to a new or empty folder.")
    model = open_model(name, observer)
    # A folder that exists may be a mount point or the working directory, and cannot be replaced.
    with nullcontext(destination) if destination.exists() else publishing(destination) as folder:
        write_model(folder, model.network, model.tokenizer, DTYPES[dtype])
    return destination
