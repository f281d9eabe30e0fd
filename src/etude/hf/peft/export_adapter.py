"""Exporting the weights that a LoRA run trained as an adapter folder that `peft` loads."""

import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.config.fields import split_revision
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.hf.convert import export_config, export_tensors, modules_by_hf_name
from etude.hf.download import ADAPTER_CONFIG, ADAPTER_WEIGHT_FORMATS
from etude.hf.export_model import tokenizer_files, write_inherited_files
from etude.hf.families.registry import find_export_family
from etude.hf.peft.config import OWN_FILE, POSITIONS, QUANTIZE, PeftConfig, read_positions
from etude.hf.peft.targets import (
    as_loaded,
    body_prefix,
    factor_prefixes,
    find_targets,
    parameters_by_short_name,
    short_name,
    vocabulary_matrices,
)
from etude.hf.peft.tensors import PREFIX, ROWS
from etude.hf.task_config import read_task_config, with_task_config, write_cloze
from etude.hf.tensor_files import LazyTensor, open_tensors, write_tensors
from etude.model.lazy_weights import Source, get_source
from etude.model.lora import Target, TokenRows, is_transposed, merge_lora
from etude.model.networks import NativeNetwork, Network
from etude.tasks.registry import TASKS
from etude.utils.files import expand_user, read_json, to_json, write_files

LORA_FOLDER = "adapter"  # in a run
_WEIGHTS = ADAPTER_WEIGHT_FORMATS[0]
_BASE_FIELD = "base_model_name_or_path"
_TASK_TYPES = {kind: task.peft_task for kind, task in TASKS.items()}
_TASK_TYPES |= {"causal": "CAUSAL_LM", NativeNetwork.kind: "FEATURE_EXTRACTION"}


def write_lora(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32
) -> None:
    """Write LoRA's factors, and all else that was trained: a head, grown embeddings, some tokens' rows."""
    assert network.lora is not None
    lora, prefix = network.lora, body_prefix(network)
    absent = prefix if network.kind == NativeNetwork.kind else ""  # from the names in a model without a head
    targets = {
        name.removeprefix(absent): each for name, each in find_targets(network).items() if each.products
    }
    trained, tensors = export_tensors(network, only_trained=True), {}
    for name, tensor in trained.items():
        module, _, leaf = as_loaded(name).removeprefix(absent).rpartition(".")
        tensors[f"{module}.base_layer.{leaf}" if module in targets else f"{module}.{leaf}"] = tensor
    for name, module in factor_prefixes(targets).items():
        tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = _factors(targets[name])
    token_rows = {name.removeprefix(absent): rows for name, rows in _trained_token_rows(network).items()}
    for name, rows in token_rows.items():
        tensors[name + ROWS] = rows
    write_tensors(folder / _WEIGHTS, {PREFIX + name: t._replace(dtype=dtype) for name, t in tensors.items()})
    stacks = [name for name, target in targets.items() if target.is_stack]
    base, revision = (lora.base, None) if Path(lora.base).is_absolute() else split_revision(lora.base)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(network.kind),
        _BASE_FIELD: _portable_base_name(base),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0 if stacks else lora.dropout,  # `peft` refuses any beside experts
        "target_modules": [name for name in targets if name not in stacks],
        "modules_to_save": _modules_to_save(network, trained) or None,
        "fan_in_fan_out": not stacks and _has_transposed_layers(network, targets),
        "inference_mode": True,
    }
    if revision:
        config["revision"] = revision
    if lora.rslora:
        config["use_rslora"] = True
    if lora.sizes:
        names = {short_name(network, name): re.escape(name) for name in targets}
        config["rank_pattern"] = {names[name]: rank for name, rank, _ in lora.sizes}
        config["alpha_pattern"] = {names[name]: alpha for name, _, alpha in lora.sizes}
    if stacks:
        config["target_parameters"] = stacks
    if token_rows:
        config["trainable_token_indices"] = {name: list(lora.token_ids) for name in token_rows}
    write_files(folder, {ADAPTER_CONFIG: to_json(config)} | tokenizer_files(network, tokenizer))
    write_cloze(folder, network.cloze)
    if network.inheritance and (network.architecture.audio or network.kind == NativeNetwork.kind):
        write_inherited_files(folder, network.inheritance)  # which say how it pools, or what it listens to
    merged = export_config(network)
    own = with_task_config({POSITIONS: read_positions(merged)}, read_task_config(merged))
    write_files(folder, {OWN_FILE: to_json(own | ({QUANTIZE: "nf4"} if network.is_quantized else {}))})


def _modules_to_save(network: Network, trained: Mapping[str, LazyTensor]) -> list[str]:
    """List a task's head, and any untied embedding or output layer that an imported adapter trains."""
    assert network.lora is not None
    prefix, parameters, modules = body_prefix(network), parameters_by_short_name(network), set[str]()
    embeddings = set(vocabulary_matrices(network))
    for name in trained:
        if network.architecture.task and ("pooler" in name or not name.startswith(prefix)):
            modules.add("pooler" if "pooler" in name else name.partition(".")[0])
        elif network.lora.trains_whole and len(embeddings) == 2:
            is_embedding = parameters.get(short_name(network, name), [None])[0] in embeddings
            modules |= {name.rpartition(".")[0]} if is_embedding else set()
    return sorted(modules)


def copy_lora(source: Path, folder: Path, dtype: torch.dtype) -> None:
    """Check an adapter folder, and copy it with its tensors in this dtype."""
    config, peft = read_json(source / ADAPTER_CONFIG, ModelError), PeftConfig.read(source / ADAPTER_CONFIG)
    ranks = {peft.r, *(peft.rank_pattern or {}).values()}
    factors = [(name, t.shape) for name, t in open_tensors(source / _WEIGHTS).items() if ".lora_" in name]
    # A is [rank, inputs], and B is [outputs, rank]. Those of experts have the rank once for each.
    fits = [
        len(shape) == 2 and (shape[1 if ".lora_B" in name else 0] in ranks or "experts" in name)
        for name, shape in factors
    ]
    if not fits or not all(fits):
        raise ModelError(f"The rank in {source / ADAPTER_CONFIG} is not that of {_WEIGHTS}.")
    json_files = [*source.glob("*.json"), *source.glob("*/*.json")]  # sentence-transformers has subfolders
    for path in json_files:
        read_json(path, ModelError)  # so that a damaged one leaves nothing half exported
    for path in source.glob("*.safetensors"):
        write_tensors(folder / path.name, {n: t._replace(dtype=dtype) for n, t in open_tensors(path).items()})
    for path in (*json_files, *source.glob("*/*.safetensors"), *source.glob("*.spm")):
        (folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / path.relative_to(source))
    base = config.get(_BASE_FIELD)
    if isinstance(base, str):
        write_files(folder, {ADAPTER_CONFIG: to_json(config | {_BASE_FIELD: _portable_base_name(base)})})


def _portable_base_name(base: str) -> str:
    """Return a name for an adapter's base model that does not give away the user's folders.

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


def _has_transposed_layers(network: Network, targets: Mapping[str, Target]) -> bool:
    if network.hf_model is not None:
        return any(is_transposed(target.parts[0]) for target in targets.values())
    return any(name.endswith(find_export_family(network.architecture).transposed) for name in targets)


def _factors(target: Target) -> tuple[LazyTensor, LazyTensor]:
    """Return A, [rank, inputs], and B, [outputs, rank]. With experts, the rank is that many times as high."""
    down, ups = target.products[0].down.weight, [product.up.weight for product in target.products]
    rank, outputs = math.prod(down.shape[:-1]), sum(up.size(-2) for up in ups)
    return (
        LazyTensor((rank, down.size(-1)), lambda: get_source(down)().reshape(rank, -1)),
        LazyTensor((outputs, rank), partial(_read_ups, ups)),
    )


def _read_ups(ups: Sequence[Tensor]) -> Tensor:
    fused = torch.cat([get_source(up)() for up in ups], dim=-2)
    return fused if fused.ndim == 2 else fused.permute(1, 2, 0).flatten(1)  # the experts vary fastest


def _trained_token_rows(network: Network) -> dict[str, LazyTensor]:
    """Return each layer's trained rows, which `peft` puts in place of the base's. It ties a head itself."""
    layers = {name: modules[0] for name, modules in modules_by_hf_name(network).items()}
    merged, embedding = merge_lora(network), network.token_embedding
    return {
        name: LazyTensor(
            tuple(layer.lora.update.shape), partial(_read_rows, merged[layer.weight], layer.lora.ids)
        )
        for name, layer in layers.items()
        if isinstance(getattr(layer, "lora", None), TokenRows)
        and (layer is embedding or layer.weight is not embedding.weight)
    }


def _read_rows(embedding: Source, ids: list[int]) -> Tensor:
    return embedding()[ids]
