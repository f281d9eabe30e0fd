"""`etude export`: writing a model, a sub-model or a LoRA adapter to a folder, for use outside Etude."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from etude.assembly.load_model import find_model, find_run, with_tokenizer
from etude.data.chat.prompt_format import PATTERN
from etude.distributed.device import DTYPES
from etude.errors import ConfigError, ModelError, suggest
from etude.hf.convert import export_config
from etude.hf.export_model import default_export_dtype, export_tokenizer, extract_sub_model, write_model
from etude.hf.export_onnx import write_onnx
from etude.hf.gguf.architectures import Graph
from etude.hf.gguf.writer import GGUF_DTYPES, write_gguf
from etude.hf.import_model import SavedModel, read_model_config
from etude.hf.peft.export_adapter import LORA_FOLDER, copy_lora, write_lora
from etude.model.supernet import Shape
from etude.reporting.model_card import Provenance, copy_users_card, write_card
from etude.runs.run_folder import RunFolder
from etude.utils.extras import require_extra
from etude.utils.files import atomic_folder, display_path, expand_user, fill_empty_folder, is_vacant
from etude.utils.logging import logger
from etude.workflows.export_gguf import find_use

# A `Path` keeps only one of a URL's two slashes.
_URL = re.compile(r"(?:[\w+.-]+::)*([A-Za-z][\w+.-]+):[/\\]")
_WRITERS: dict[str, Callable[..., None]] = {
    "hf": write_model,
    "peft": write_lora,
    "onnx": write_onnx,
    "gguf": write_gguf,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def export(name: str, destination: str | Path, format: str, dtype: str | None, shape: str | None) -> Path:
    """Write the export and return its folder. Without `dtype`, `hf` and `gguf` have their base's."""
    if format not in _WRITERS:
        raise ConfigError(f"There is no export format {format}. {suggest(format, _WRITERS)}")
    dtypes = list(GGUF_DTYPES if format == "gguf" else DTYPES)
    if dtype is not None and dtype not in dtypes:
        if dtype in GGUF_DTYPES:
            raise ConfigError(f"--dtype {dtype} is for --format gguf.")
        raise ConfigError(f"There is no dtype {dtype}. Choose from: {', '.join(dtypes)}.")
    if (shape and format == "peft") or (dtype not in (None, "fp32") and format == "onnx"):
        raise ConfigError(f"--format {format} takes no --{'shape' if format == 'peft' else 'dtype'}.")
    if scheme := _URL.match(os.fspath(destination)):
        raise ConfigError(
            f"The destination is a {scheme[1]}:// URL, and an export goes only to a folder, or to the "
            "hub as hf://OWNER/NAME."
        )
    destination = expand_user(destination).resolve()
    if destination.exists() and (not destination.is_dir() or not is_vacant(destination)):
        raise ConfigError(f"{display_path(destination)} exists already. Export to a new or empty folder.")
    if format in ("gguf", "onnx"):
        require_extra(format)  # before a model takes minutes to download
    source = _open_source(name, format, dtype, shape)
    provenance = source.provenance
    if format in ("onnx", "gguf") or dtype not in (None, source.dtype):
        command = f"etude export --format {format} --dtype {dtype or source.dtype}"
        provenance = provenance.with_change(f"Converted by `{command}`.")
    options: dict[str, Any] = {}
    if format == "gguf":
        options["dtype"] = dtype or source.dtype
    elif dtype or format != "hf":
        options["dtype"] = DTYPES[dtype or source.dtype]
    # A folder that exists may be a mount point or the working directory, and cannot be replaced.
    with fill_empty_folder(destination) if destination.exists() else atomic_folder(destination) as folder:
        source.write(folder=folder, **options)
        copy_users_card(source.folder, folder)
        write_card(folder, provenance, source.merged)
    return destination


class _Source(NamedTuple):
    """A model that is ready to export: the function that writes it, and what its model card needs."""

    write: Callable[..., None]
    folder: Path  # which does not exist, for a hub name
    provenance: Provenance
    merged: Mapping[str, Any] | None  # the model's config, for a format that has no config.json
    dtype: str = "fp32"  # in which it is written by default


def _open_source(name: str, format: str, dtype: str | None, shape: str | None) -> _Source:
    run = find_run(expand_user(name))
    adapter = run.path / LORA_FOLDER
    if format == "peft" and run.exists and adapter.is_dir():
        logger.info(f"Using {display_path(adapter)}")
        merged = read_model_config(run.model) if run.model.is_dir() else None
        return _Source(partial(copy_lora, adapter), adapter, Provenance.from_saved(str(adapter)), merged)
    saved = find_model(name)
    provenance, folder = Provenance.from_saved(saved.name), Path(saved.name)
    if format == "gguf":
        Graph.of(saved.config())  # which refuses most models before their weights are downloaded
    if format == "onnx" or (dtype and format != "peft"):
        saved = _unrounded(saved, run, DTYPES.get(dtype or "fp32", torch.float32))
    model = with_tokenizer(saved, saved.network() if format == "peft" else saved.network_for_export())
    network = model.network
    if format == "peft" and network.lora is None:
        raise ModelError(
            f"{model.source} has no adapter. Name a run with model.lora.rank, or a checkpoint of one."
        )
    if shape:
        part = Shape.parse(shape, network.architecture)
        network, provenance = extract_sub_model(network, part), provenance.cut_to(part)
    default_dtype = _DTYPE_NAMES[default_export_dtype(network)] if format in ("hf", "gguf") else "fp32"
    write = partial(_WRITERS[format], network=network, tokenizer=export_tokenizer(network, model.tokenizer))
    if format == "gguf":
        write = partial(write, use=find_use(model))
    merged = export_config(network) if format in ("peft", "gguf") else None
    if merged and format == "gguf":  # which has no tokenizer's files to tell the card of a pattern
        merged[PATTERN] = model.tokenizer.settings.get(PATTERN)
    return _Source(write, folder, provenance, merged, default_dtype)


def _unrounded(saved: SavedModel, run: RunFolder, dtype: torch.dtype) -> SavedModel:
    """Return the run's best checkpoint if its exported model was rounded to 16 bits of another `dtype`."""
    summary = run.summary() if run.exists and run.model.is_dir() else None
    if summary is None or saved.config().get("dtype") in ("float32", str(dtype).removeprefix("torch.")):
        return saved
    if summary.best_step is None or summary.best_step not in run.checkpoints.steps():
        logger.warning(f"the run no longer has the checkpoint of {saved.name}, so the weights stay rounded")
        return saved
    return find_model(str(run.checkpoints.at(summary.best_step).path))
