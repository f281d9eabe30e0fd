"""LoRA's weights as a folder that `peft` loads."""

import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from etude.data.text.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.hf.convert import export_tensors, modules_by_hf_name
from etude.hf.task_config import write_cloze
from etude.hf.tensor_files import LazyTensor, open_tensors, write_tensors
from etude.model.freezing import merge_lora
from etude.model.lazy_weights import Source, get_source
from etude.model.lora import LowRank, TokenRows, is_transposed
from etude.model.networks import Network
from etude.tasks.registry import TASKS
from etude.utils.files import expand_user, read_json, to_json, write_files

FOLDER = "adapter"  # in a run
_WEIGHTS = "adapter_model.safetensors"
_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_TASK_TYPES = {"causal": "CAUSAL_LM"} | {kind: task.peft_task for kind, task in TASKS.items()}


def write_lora(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32
) -> None:
    """With all else that was trained: a task's head, the tables if they grew, and the rows of some tokens."""
    assert network.lora is not None
    lora, tensors = network.lora, export_tensors(network, only_trained=True)
    tables = {tuple(table.shape) for table in network.vocabulary_tensors()}
    heads = {
        "pooler" if "pooler" in name else name.partition(".")[0]
        for name, tensor in tensors.items()
        if tuple(tensor.shape) not in tables
    }
    adapted = _layers_with(LowRank, network)
    for name, layers in adapted.items():
        tensors[f"{name}.lora_A.weight"] = _joined([layers[0].lora.down.weight])
        tensors[f"{name}.lora_B.weight"] = _joined([layer.lora.up.weight for layer in layers])
    token_rows = _token_rows(network)
    for name, rows in token_rows.items():
        tensors[f"{name}.token_adapter.trainable_tokens_delta"] = rows
    write_tensors(folder / _WEIGHTS, {_PREFIX + name: t._replace(dtype=dtype) for name, t in tensors.items()})
    transposed = any(is_transposed(layers[0]) for layers in adapted.values())
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(network.kind),
        "base_model_name_or_path": portable_base(lora.base),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(adapted),
        "modules_to_save": sorted(heads) if network.architecture.task else None,
        "fan_in_fan_out": transposed or lora.fused_attention,
        "inference_mode": True,
    }
    if token_rows:
        config["trainable_token_indices"] = {name: list(lora.token_ids) for name in token_rows}
    write_files(folder, {_CONFIG: to_json(config)} | tokenizer.files())
    write_cloze(folder, network.cloze)


def copy_lora(source: Path, folder: Path, dtype: torch.dtype) -> None:
    config = read_json(source / _CONFIG, ModelError)
    rank = config.get("r")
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
    if isinstance(base := config.get("base_model_name_or_path"), str):
        write_files(folder, {_CONFIG: to_json(config | {"base_model_name_or_path": portable_base(base)})})


def portable_base(base: str) -> str:
    """How an adapter names its base without saying where on this machine that is.

    `peft` reads it as a hub name or as a path from the working directory. Where that path would spell out
    the user's home folder, or lead to another drive, the base gets just its name.
    """
    path, here = Path(base), Path.cwd()
    if not path.is_absolute():
        return base
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+$", path.as_posix()):
        return cached[1].replace("--", "/")
    names_home = path.is_relative_to(expand_user("~")) and not here.is_relative_to(expand_user("~"))
    if path.anchor == here.anchor and not names_home:
        return Path(os.path.relpath(path, here)).as_posix()
    return f"{path.parent.name}/model" if path.name == "model" else path.name


def _layers_with(kind: type[nn.Module], network: Network) -> dict[str, list[Any]]:
    layers = modules_by_hf_name(network).items()
    return {name: own for name, own in layers if isinstance(getattr(own[0], "lora", None), kind)}


def _token_rows(network: Network) -> dict[str, LazyTensor]:
    """By layer, the trained rows, which `peft` puts in place of the base's. It ties a head itself."""
    layers = {name: own[0] for name, own in _layers_with(TokenRows, network).items()}
    folded, table = merge_lora(network), network.token_embedding
    return {
        name: LazyTensor(
            tuple(layer.lora.update.shape), partial(_rows_of, folded[layer.weight], layer.lora.ids)
        )
        for name, layer in layers.items()
        if layer is table or layer.weight is not table.weight
    }


def _rows_of(table: Source, ids: list[int]) -> Tensor:
    return table()[ids]


def _joined(parameters: Sequence[Tensor]) -> LazyTensor:
    read = partial(
        lambda sources: torch.cat([source() for source in sources]), list(map(get_source, parameters))
    )
    return LazyTensor((sum(map(len, parameters)), parameters[0].size(1)), read)
