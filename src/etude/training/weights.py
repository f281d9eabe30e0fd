"""An objective's weights: which of them a checkpoint holds, and exporting its networks as models."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from etude.config.schema import BACKEND_FAMILY
from etude.hf.convert import export_config
from etude.hf.export_model import default_export_dtype, export_tokenizer, write_model
from etude.hf.export_peft import LORA_FOLDER, write_lora
from etude.hf.inheritance import with_inherited
from etude.hf.tensor_files import LazyTensor
from etude.model.lazy_weights import set_values
from etude.objectives.base import MODEL_FILE, Calibrated, Objective
from etude.utils.files import to_json


def saved_tensors(objective: Objective[Any, Any]) -> dict[str, Tensor]:
    """Return the live parameters and buffers that a checkpoint holds, a tied one under its first name."""
    skipped = tuple(f"{name}." for name in objective.frozen)
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in objective.state_dict(keep_vars=True).items():
        if not name.startswith(skipped):
            unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def count_parameters(objective: Objective[Any, Any]) -> dict[str, int]:
    """Return the `total` and the `trained` number of parameters. Neither counts the frozen networks."""
    parameters = [tensor for tensor in saved_tensors(objective).values() if isinstance(tensor, nn.Parameter)]
    return {
        "total": sum(parameter.numel() for parameter in parameters),
        "trained": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
    }


def assign_weights(objective: Objective[Any, Any], saved: Mapping[str, LazyTensor]) -> None:
    """Give an objective that is not on a device yet a checkpoint's weights, to be read when needed."""
    for name, tensor in saved_tensors(objective).items():
        set_values(tensor, saved[name].read)


def checkpoint_files(objective: Objective[Any, Any]) -> dict[str, str]:
    """Return the files that make a checkpoint usable as a model without the objective's class.

    They are the tokenizer's, and one that says how to build the main network and which tensors are its own.
    """
    if isinstance(objective, Calibrated):
        objective.apply_calibration()
    network, tokenizer = objective.networks()["model"], objective.setup.corpus.tokenizer
    saved = saved_tensors(objective)
    saved_as = {id(tensor): name for name, tensor in saved.items()}
    inherited = network.inheritance.inherited if network.inheritance else None
    description = {
        "config": with_inherited(export_config(network, merged=False), inherited),
        "adapted": network.architecture.family == BACKEND_FAMILY,
        "lora": network.lora and asdict(network.lora),
        "cloze": network.cloze and network.cloze.description(),
        "tensors": {
            name: saved_as[id(tensor)] for name, tensor in network.state_dict(keep_vars=True).items()
        },
    }
    return {MODEL_FILE: to_json(description), **tokenizer.files()}


def list_exports(objective: Objective[Any, Any]) -> list[str]:
    """Return the names of the folders that a finished run has for its models."""
    networks = objective.networks()
    return list(networks) if networks["model"].lora is None else [LORA_FOLDER, *networks]


def write_export(objective: Objective[Any, Any], name: str, folder: Path) -> None:
    """Write one of those models, or the LoRA adapter, to `folder`."""
    if isinstance(objective, Calibrated):
        objective.apply_calibration()
    networks, tokenizer = objective.networks(), objective.setup.corpus.tokenizer
    tokenizer = export_tokenizer(networks["model"], tokenizer)
    if name == LORA_FOLDER:
        write_lora(folder, networks["model"], tokenizer)
    else:
        write_model(folder, networks[name], tokenizer)


def find_export_rounding(objective: Objective[Any, Any]) -> str | None:
    """Return the name of the 16-bit type that exporting rounds the main network to, if it does."""
    dtype = default_export_dtype(objective.networks()["model"])
    return None if dtype == torch.float32 else str(dtype).removeprefix("torch.")
