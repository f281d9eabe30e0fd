"""Converting a network's config and tensors to and from those of `transformers` (HF), by its `Family`.

No value is read here: tensors are converted one at a time, when a network is filled or a file is written.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.errors import ModelError
from etude.hf.backend.loading import LoadReport, check_block_index, has_tied_output
from etude.hf.backend.model import HFModel
from etude.hf.families.base import FOLDER_FIELDS, Family
from etude.hf.families.registry import FAMILIES, find_export_family, is_headless, read_kind, why_not_native
from etude.hf.task_config import read_task_config, with_task_config
from etude.hf.tensor_files import LazyTensor, without_constants
from etude.model.heads import TaskNetwork
from etude.model.lazy_weights import Source, build_on_meta, defer
from etude.model.lora import base_parameters, merge_lora
from etude.model.networks import NativeNetwork, Network
from etude.ops.storage import full_shape
from etude.tasks.registry import network_class

_LEGACY_LEAVES = {"gamma": "weight", "beta": "bias"}  # from TensorFlow's BERT


def network_from_config(
    config: Mapping[str, Any], use_backend: bool = False, kind: str | None = None
) -> Network:
    """Build the network that an HF config describes. Its weights have yet to be filled."""
    kind = kind or (NativeNetwork.kind if is_headless(config) else read_kind(config))
    if use_backend or why_not_native(config):
        return HFModel.from_config(config, kind)
    family = FAMILIES[config["model_type"]]
    task, dropouts = read_task_config(config), family.read_head_dropouts(config, kind)
    architecture = replace(family.read_config(config), task=task, task_dropouts=dropouts)
    return build_on_meta(network_class(kind, architecture), architecture)


def export_config(network: Network, merged: bool = True) -> dict[str, Any]:
    """Return a network's HF config.

    If `merged`, it describes the weights of `export_tensors`, in which a regression's shift and scale are
    part of the head. Otherwise it describes the network's own.
    """
    architecture, task = network.architecture, network.architecture.task
    if network.hf_model is not None:
        text = network.hf_model.config.to_json_string(use_diff=False)
        config = json.loads(text, object_hook=_without_folder_fields)
        config["architectures"] = [type(network.hf_model).__name__]
        if network.architecture.decoder_layers:
            config["tie_word_embeddings"] = has_tied_output(network.hf_model)
    else:
        architecture = replace(architecture, expert_ffn=architecture.expert_ffn or architecture.ffn)
        base = network.inheritance.config if network.inheritance else {}
        config = find_export_family(architecture).write_config(architecture, network.kind, base)
    return with_task_config(config, replace(task, shift=0.0, scale=1.0) if task and merged else task)


def import_tensors(
    network: Network, tensors: Mapping[str, LazyTensor], head_is_optional: bool = False
) -> LoadReport:
    """Make HF tensors the sources of an unfilled native network's weights, and report what did not match."""
    family, tied = find_export_family(network.architecture), network.architecture.tie_embeddings
    found = canonical_names(family, tensors)
    embedding, *output = family.tied_tensor_names()
    if tied and output and output[0] in found:
        found.setdefault(embedding, found[output[0]])  # a file may hold a tied pair under either name
    body, missing, used = set(network.body.parameters()), [], set[str]()
    for mapping in _map_parameters(network):
        reads = []
        for name in mapping.hf_names:
            saved_as = found.get(name.removeprefix(family.body_prefix))
            if saved_as is None:
                if not head_is_optional or mapping.parameters[0] in body:
                    raise ModelError(f"The weights lack {name}, which config.json implies.")
                missing.append(name)
                continue
            saved, implied = list(tensors[saved_as].shape), list(mapping.hf_shape)
            if saved != implied:
                raise ModelError(f"{name} has shape {saved}, but config.json implies {implied}.")
            reads.append(tensors[saved_as].read)
            used.add(saved_as)
        sizes = [len(parameter) for parameter in mapping.parameters]
        for index, parameter in enumerate(mapping.parameters if reads else ()):
            if mapping.per_expert:
                defer(parameter, partial(_stack_experts, reads))
            else:
                defer(parameter, partial(_unfuse, reads[0], mapping.transposed, sizes, index))
    if tied:  # then one of the two is a copy of the other
        used |= {found[name] for name in family.tied_tensor_names() if name in found}
    # A masked head's bias may be saved under two names.
    used |= {name for name in tensors if found.get(_canonical_name(family, name)) in used}
    used |= set(filter(family.is_in_a_tower, tensors))  # an export inherits them
    return LoadReport(missing, without_constants(tensors.keys() - used))


def export_tensors(network: Network, only_trained: bool = False) -> dict[str, LazyTensor]:
    """Return a network's weights under their HF names, with LoRA merged. A tied weight appears once."""
    merged = merge_lora(network)
    head = set(network.output_parameters()) if isinstance(network, TaskNetwork) else set()
    kept = {each for each in merged if each.requires_grad or each in head or not only_trained}
    if network.hf_model is not None:
        return {
            name: LazyTensor(tuple(full_shape(parameter)), merged[parameter])
            for name, parameter in network.hf_model.named_parameters()
            if parameter in kept
        }
    read_stack = lru_cache(maxsize=1)(lambda source: source())  # a stack's experts are asked for in turn
    tensors = {}
    for mapping in _map_parameters(network):
        sources = [merged[parameter] for parameter in mapping.parameters]
        for expert, name in enumerate(mapping.hf_names):
            if mapping.per_expert:
                read = partial(_select_expert, read_stack, sources[0], expert)
            else:
                read = partial(fuse, sources, mapping.transposed)
            if mapping.parameters[0] in kept:
                tensors[name] = LazyTensor(mapping.hf_shape, read)
    return tensors


def modules_by_hf_name(network: Network) -> dict[str, list[Any]]:
    """Return the network's modules under their HF names. A name has several where HF fuses them."""
    if network.hf_model is not None:
        return {name: [module] for name, module in network.hf_model.named_modules()}
    modules = dict(network.named_modules())
    pairs = find_export_family(network.architecture).map_modules(network.architecture.layers, network.kind)
    return {hf_name: [modules[name] for name in names] for hf_name, names in pairs if names[0] in modules}


def canonical_names(family: Family, tensors: Iterable[str]) -> dict[str, str]:
    """Map the name that the family expects for each saved tensor, without `body_prefix`, to its saved one."""
    # Of a masked head's two biases, `transformers` computes with its decoder's, so that one comes last.
    ordered = sorted(tensors, key=lambda name: ".decoder." in name)
    return {_canonical_name(family, name): name for name in ordered}


def check_depth(config: Mapping[str, Any], tensors: Iterable[str]) -> None:
    """Refuse a config with too few layers, which would silently give the lower part of the model."""
    family = FAMILIES[config["model_type"]]
    layers = family.read_config(config).layers
    for name in tensors:
        check_block_index(name, family.find_block_index(name) or 0, layers, config)


class _ParameterMapping(NamedTuple):
    """Parameters that HF fuses into one tensor, or a stack of experts that HF saves as one tensor each."""

    hf_name: str  # with `*` for an expert's index
    parameters: list[Tensor]
    transposed: bool

    @property
    def per_expert(self) -> bool:
        return "*" in self.hf_name

    @property
    def hf_names(self) -> list[str]:
        count = len(self.parameters[0]) if self.per_expert else 1
        return [self.hf_name.replace("*", str(expert)) for expert in range(count)]

    @property
    def hf_shape(self) -> tuple[int, ...]:
        rows = () if self.per_expert else (sum(map(len, self.parameters)),)
        shape = (*rows, *full_shape(self.parameters[0])[1:])
        return shape[::-1] if self.transposed else shape


def _map_parameters(network: Network) -> Iterator[_ParameterMapping]:
    """Pair all of a native network's parameters with their HF names. A tied one appears once."""
    family = find_export_family(network.architecture)
    unmapped = base_parameters(network)
    for hf_name, names in family.map_modules(network.architecture.layers, network.kind):
        for leaf in ("weight", "bias"):
            if f"{names[0]}.{leaf}" in unmapped:
                parameters = [unmapped.pop(f"{name}.{leaf}") for name in names]
                transposed = leaf == "weight" and hf_name.endswith(family.transposed)
                yield _ParameterMapping(f"{hf_name}.{leaf}", parameters, transposed)
    assert not unmapped, f"the {family.model_type} family has no HF name for {list(unmapped)}"


def fuse(sources: Sequence[Source], transposed: bool = False) -> Tensor:
    """Read several weights and join their rows, as HF holds those of a fused module."""
    # Transposed first, weights that were read from such a tensor are joined in the order of their memory.
    parts = [source().T if transposed else source() for source in sources]
    return torch.cat(parts, dim=int(transposed)) if len(parts) > 1 else parts[0]


def _unfuse(read: Source, transposed: bool, sizes: list[int], index: int) -> Tensor:
    return (read().T if transposed else read()).split(sizes)[index]


def _stack_experts(reads: Sequence[Source]) -> Tensor:
    return torch.stack([read() for read in reads])


def _select_expert(read_stack: Callable[[Source], Tensor], source: Source, expert: int) -> Tensor:
    return read_stack(source)[expert]


def _canonical_name(family: Family, tensor: str) -> str:
    module, _, leaf = family.without_prefix(tensor).rpartition(".")
    return f"{module.removesuffix('.decoder')}.{_LEGACY_LEAVES.get(leaf, leaf)}"


def _without_folder_fields(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if name not in FOLDER_FIELDS}
