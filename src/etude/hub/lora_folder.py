"""LoRA's weights as a folder that `peft` loads."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.files import write_files
from etude.hub.adapter import Adapter
from etude.hub.cloze_files import write_cloze
from etude.hub.convert import export_tensors, their_layers
from etude.hub.tensor_files import LazyTensor, open_tensors, write_tensors
from etude.json_files import read_json, to_json
from etude.model.deferred import source_of
from etude.model.lora import is_transposed
from etude.model.networks import Network
from etude.model.task import CLASSIFICATION, TAGGING

FOLDER = "adapter"  # in a run
_WEIGHTS = "adapter_model.safetensors"
_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_TASK_TYPES = {"causal": "CAUSAL_LM", CLASSIFICATION: "SEQ_CLS", TAGGING: "TOKEN_CLS"}


def write_lora(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32
) -> None:
    """With all else that was trained: a task's head, and the tables if they grew."""
    assert network.lora is not None
    lora, tensors = network.lora, export_tensors(network, only_trained=True)
    tables = {tuple(table.shape) for table in network.vocabulary_tensors()}
    heads = {
        "pooler" if "pooler" in name else name.partition(".")[0]
        for name, tensor in tensors.items()
        if tuple(tensor.shape) not in tables
    }
    adapted = {name: layers for name, layers in their_layers(network).items() if hasattr(layers[0], "lora")}
    for name, layers in adapted.items():
        tensors[f"{name}.lora_A.weight"] = _joined([layers[0].lora.down.weight])
        tensors[f"{name}.lora_B.weight"] = _joined([layer.lora.up.weight for layer in layers])
    write_tensors(folder / _WEIGHTS, {_PREFIX + name: t._replace(dtype=dtype) for name, t in tensors.items()})
    transposed = isinstance(network, Adapter) and any(is_transposed(layers[0]) for layers in adapted.values())
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(network.kind),
        "base_model_name_or_path": lora.base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(adapted),
        "modules_to_save": sorted(heads) if network.architecture.task else None,
        "fan_in_fan_out": transposed or lora.fused_attention,
        "inference_mode": True,
    }
    write_files(folder, {_CONFIG: to_json(config)} | tokenizer.files())
    write_cloze(folder, network.cloze)


def copy_lora(source: Path, folder: Path, dtype: torch.dtype) -> None:
    rank = read_json(source / _CONFIG, ModelError).get("r")
    products = [(name, t.shape) for name, t in open_tensors(source / _WEIGHTS).items() if ".lora_" in name]
    if not products or any(len(shape) != 2 or shape[".lora_B" in name] != rank for name, shape in products):
        raise ModelError(f"The rank in {source / _CONFIG} is not that of {_WEIGHTS}.")
    descriptions = list(source.glob("*.json"))
    for path in descriptions:
        read_json(path, ModelError)  # so that a damaged one leaves nothing half exported
    for path in source.glob("*.safetensors"):
        write_tensors(folder / path.name, {n: t._replace(dtype=dtype) for n, t in open_tensors(path).items()})
    for path in descriptions:
        shutil.copyfile(path, folder / path.name)


def _joined(parameters: Sequence[Tensor]) -> LazyTensor:
    read = partial(
        lambda sources: torch.cat([source() for source in sources]), list(map(source_of, parameters))
    )
    return LazyTensor((sum(map(len, parameters)), parameters[0].size(1)), read)
