"""Networks to and from `transformers`' configs and tensors, by their family's table.

A sub-model of a BERT, as a model of its own.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from etude.errors import ModelError
from etude.hf.backend import HFModel
from etude.hf.backend_loading import LoadReport
from etude.hf.families.base import OF_THE_FOLDER, Family
from etude.hf.families.custom import SLICED_BERT
from etude.hf.families.encoders import BERT
from etude.hf.families.registry import FAMILIES, find_export_family, is_headless, read_kind, why_not_native
from etude.hf.inheritance import for_sub_model
from etude.hf.task_config import read_task_config, with_task_config
from etude.hf.tensor_files import LazyTensor, without_constants
from etude.model.config import TransformerConfig
from etude.model.freezing import base_parameters, merge_lora
from etude.model.lazy_weights import Source, build_on_meta, defer
from etude.model.networks import NativeNetwork, Network
from etude.model.supernet import Shape, slice_parameter
from etude.tasks.registry import network_class

_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}  # from TensorFlow's BERT


class _Linked(NamedTuple):
    """Several of our parameters in one of their tensors, or a stack of ours in one for each expert."""

    theirs: str
    ours: list[Tensor]
    transposed: bool

    @property
    def stacked(self) -> bool:
        return "*" in self.theirs

    @property
    def their_names(self) -> list[str]:
        return [
            self.theirs.replace("*", str(each)) for each in range(len(self.ours[0]) if self.stacked else 1)
        ]

    @property
    def their_shape(self) -> tuple[int, ...]:
        rows = () if self.stacked else (sum(map(len, self.ours)),)
        return (*rows, *self.ours[0].shape[1:])[:: -1 if self.transposed else 1]


def export_config(network: Network, folded: bool = True) -> dict[str, Any]:
    """`folded`: for the weights that `export_tensors` gives, and not for the network's own."""
    architecture, task = network.architecture, network.architecture.task
    if network.hf_model is not None:
        config = json.loads(network.hf_model.config.to_json_string(use_diff=False), object_hook=_portable)
        config["architectures"] = [type(network.hf_model).__name__]
    else:
        architecture = replace(architecture, expert_ffn=architecture.expert_ffn or architecture.ffn)
        family = find_export_family(architecture)
        config = family.unmodelled(network.inheritance.config) if network.inheritance else {}
        config |= family.write_config(architecture, network.kind)
    return with_task_config(config, replace(task, shift=0.0, scale=1.0) if task and folded else task)


def network_from_config(config: Mapping[str, Any], adapted: bool = False, kind: str | None = None) -> Network:
    """A network whose weights have yet to be filled."""
    kind = kind or (NativeNetwork.kind if is_headless(config) else read_kind(config))
    if adapted or why_not_native(config):
        return HFModel.from_config(config, kind)
    family = FAMILIES[config["model_type"]]
    architecture = replace(
        family.read_config(config),
        task=read_task_config(config),
        task_dropouts=family.task_dropouts(config, kind),
    )
    return build_on_meta(network_class(kind, architecture), architecture)


def export_tensors(network: Network, only_trained: bool = False) -> dict[str, LazyTensor]:
    """Under their names in `transformers`, with LoRA merged. A tied one comes once."""
    folded = merge_lora(network)
    if network.hf_model is not None:
        return {
            name: LazyTensor(tuple(parameter.shape), folded[parameter])
            for name, parameter in network.hf_model.named_parameters()
            if parameter in folded and (parameter.requires_grad or not only_trained)
        }
    last_stack = lru_cache(maxsize=1)(lambda source: source())  # its experts are asked for in turn
    tensors = {}
    for linked in _linked_parameters(network):
        sources = [folded[parameter] for parameter in linked.ours]
        for expert, name in enumerate(linked.their_names):
            if linked.stacked:
                read = partial(_one_of, last_stack, sources[0], expert)
            else:
                read = partial(_joined, sources, linked.transposed)
            if linked.ours[0].requires_grad or not only_trained:
                tensors[name] = LazyTensor(linked.their_shape, read)
    return tensors


def modules_by_hf_name(network: Network) -> dict[str, list[Any]]:
    """Each of their modules by name, with ours: several, where they fuse them."""
    if network.hf_model is not None:
        return {name: [module] for name, module in network.hf_model.named_modules()}
    modules = dict(network.named_modules())
    links = find_export_family(network.architecture).links(network.architecture, network.kind)
    return {theirs: [modules[name] for name in ours] for theirs, ours, _ in links if ours[0] in modules}


def import_tensors(
    network: NativeNetwork, tensors: Mapping[str, LazyTensor], head_is_optional: bool = False
) -> LoadReport:
    """Make them the sources of an unfilled network's weights."""
    family = find_export_family(network.architecture)
    found = canonical_names(family, tensors)
    table, *output = family.tied_names()
    if network.architecture.tie_embeddings and output and output[0] in found:
        found.setdefault(table, found[output[0]])  # a file may hold a tied pair under either name
    body, missing, used = set(network.transformer.parameters()), [], set[str]()
    for linked in _linked_parameters(network):
        reads = []
        for name in linked.their_names:
            if (saved_as := found.get(name.removeprefix(family.prefix))) is None:
                if not head_is_optional or linked.ours[0] in body:
                    raise ModelError(f"The weights lack {name}, which config.json implies.")
                missing.append(name)
            elif (saved := tensors[saved_as]).shape != (shape := linked.their_shape):
                raise ModelError(
                    f"{name} has shape {list(saved.shape)}, but config.json implies {list(shape)}."
                )
            else:
                reads.append(saved.read)
                used.add(saved_as)
        sizes = [len(parameter) for parameter in linked.ours]
        for index, parameter in enumerate(linked.ours if reads else ()):
            if linked.stacked:
                defer(parameter, partial(_stacked, reads))
            else:
                defer(parameter, partial(_part, reads[0], linked.transposed, sizes, index))
    if network.architecture.tie_embeddings:  # then one of the two is a copy of the other
        used |= {found[name] for name in family.tied_names() if name in found}
    # A masked head's bias may be saved under two names.
    used |= {name for name in tensors if found.get(_canonical(family, name)) in used}
    return LoadReport(missing, without_constants(tensors.keys() - used))


def canonical_names(family: Family, tensors: Iterable[str]) -> dict[str, str]:
    """From the name that the family's table gives each tensor, without the body's prefix, to its own."""
    # Of a masked head's two biases, `transformers` computes with its decoder's.
    return {_canonical(family, name): name for name in sorted(tensors, key=lambda name: ".decoder." in name)}


def _canonical(family: Family, tensor: str) -> str:
    module, _, leaf = tensor.removeprefix(family.prefix).rpartition(".")
    return f"{module.removesuffix('.decoder')}.{_OLD_LEAVES.get(leaf, leaf)}"


def check_depth(config: Mapping[str, Any], tensors: Iterable[str]) -> None:
    """A config with too few layers would silently give the lower part of the model."""
    family = FAMILIES[config["model_type"]]
    layers = family.read_config(config).layers
    spare = config.get("num_nextn_predict_layers")  # which follow the model's own, and are never run
    for name in tensors:
        if (family.layer_of(name) or 0) >= layers + (spare if isinstance(spare, int) and spare > 0 else 0):
            raise ModelError(f"The weights have {name}, but config.json gives only {layers} layers.")


def _portable(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if name not in OF_THE_FOLDER}


def _joined(sources: Sequence[Source], transposed: bool) -> Tensor:
    whole = torch.cat([source() for source in sources]) if len(sources) > 1 else sources[0]()
    return whole.T if transposed else whole


def _part(read: Source, transposed: bool, sizes: list[int], index: int) -> Tensor:
    return (read().T if transposed else read()).split(sizes)[index]


def _stacked(reads: Sequence[Source]) -> Tensor:
    return torch.stack([read() for read in reads])


def _one_of(read_stack: Callable[[Source], Tensor], source: Source, expert: int) -> Tensor:
    return read_stack(source)[expert]


def _linked_parameters(network: Network) -> Iterator[_Linked]:
    """A tied one comes once."""
    family = find_export_family(network.architecture)
    unlinked = base_parameters(network)
    for theirs, ours, transposed in family.links(network.architecture, network.kind):
        for leaf in ("weight", "bias"):
            if f"{ours[0]}.{leaf}" in unlinked:
                parts = [unlinked.pop(f"{name}.{leaf}") for name in ours]
                yield _Linked(f"{theirs}.{leaf}", parts, transposed and leaf == "weight")
    assert not unlinked, f"the {family.name} table has no place for {list(unlinked)}"


def can_be_sliced(architecture: TransformerConfig) -> bool:
    return architecture.family in (BERT.name, SLICED_BERT.name) and not architecture.experts


def sub_model_config(whole: TransformerConfig, shape: Shape) -> TransformerConfig:
    """A stock BERT if its heads together are as wide as it is."""
    return replace(
        whole,
        family=BERT.name if shape.qkv == shape.hidden else SLICED_BERT.name,
        layers=shape.layers,
        hidden=shape.hidden,
        ffn=shape.ffn,
        heads=shape.heads,
        kv_heads=shape.heads,
        head_dim=shape.qkv // shape.heads,
        task=whole.task and replace(whole.task, shift=0.0, scale=1.0),
    )


def extract_sub_model(network: Network, shape: Shape) -> NativeNetwork:
    """Deferred, with slices of the network's weights as they would be exported."""
    if not (isinstance(network, NativeNetwork) and can_be_sliced(network.architecture)) or network.cloze:
        raise ModelError("Only a BERT without experts or a cloze pattern has sub-models.")
    small, sources = (
        build_on_meta(type(network), sub_model_config(network.architecture, shape)),
        merge_lora(network),
    )
    head_dims = network.architecture.head_dim, small.architecture.head_dim
    for name, parameter in small.named_parameters():
        defer(
            parameter, partial(_slice, name, sources[network.get_parameter(name)], parameter.shape, head_dims)
        )
    if network.inheritance:
        small.inheritance = for_sub_model(network.inheritance, shape.hidden == network.architecture.hidden)
    return small


def _slice(name: str, source: Source, shape: Size, head_dims: tuple[int, int]) -> Tensor:
    return slice_parameter(name, source(), shape, head_dims)
