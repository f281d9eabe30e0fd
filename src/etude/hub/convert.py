"""Networks to and from `transformers`' configs and tensors, by their family's table."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from etude.errors import ModelError
from etude.hub.adapter import Adapter
from etude.hub.families import FAMILIES, kind_of, why_adapted
from etude.model.networks import NETWORKS, Network, OwnNetwork

_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}  # from TensorFlow's BERT


def config_of(network: Network) -> dict[str, Any]:
    if isinstance(network, Adapter):
        config = json.loads(network.model.config.to_json_string(use_diff=False))
        return config | {"architectures": [type(network.model).__name__]}
    return FAMILIES[network.architecture.family].write_config(network.architecture, network.kind)


def network_from_config(config: Mapping[str, Any], adapted: bool = False) -> Network:
    """A network whose weights have yet to be filled."""
    if adapted or why_adapted(config):
        return Adapter.from_config(config, kind_of(config))
    return NETWORKS[kind_of(config)](FAMILIES[config["model_type"]].read_config(config))


def export_tensors(network: OwnNetwork) -> dict[str, Tensor]:
    tensors = {}
    for name, parts, transposed in _linked_parameters(network):
        whole = torch.cat([part.detach().cpu() for part in parts])
        tensors[name] = whole.T.contiguous() if transposed else whole
    return tensors


@torch.no_grad()
def import_tensors(
    network: OwnNetwork,
    tensors: Mapping[str, Tensor],
    vocab_size: int | None = None,
    initialise: Callable[[], None] | None = None,
) -> list[str]:
    """Fill the network, whose tables may be longer than the saved `vocab_size`.

    Given a way to `initialise`, its head may be absent. Returns the names of what was.
    """
    prefix = FAMILIES[network.architecture.family].prefix
    found = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.removeprefix(prefix).rpartition(".")
        found[f"{module}.{_OLD_LEAVES.get(leaf, leaf)}"] = tensor
    linked = list(_linked_parameters(network))
    missing = {name: parts[0] for name, parts, _ in linked if name.removeprefix(prefix) not in found}
    body = set(map(id, network.transformer.parameters()))
    for name, parameter in missing.items():
        if initialise is None or id(parameter) in body:
            raise ModelError(f"The weights lack {name}.")
    if missing and initialise:
        initialise()
    tables = set(map(id, network.vocabulary_tensors()))
    for name, parts, transposed in linked:
        if name in missing:
            continue
        whole = found[name.removeprefix(prefix)]
        parts = [part[:vocab_size] if id(part) in tables else part for part in parts]
        sizes = [len(part) for part in parts]
        shape = (sum(sizes), *parts[0].shape[1:])[:: -1 if transposed else 1]
        if whole.shape != shape:
            raise ModelError(f"{name} has shape {list(whole.shape)}, but the config implies {list(shape)}.")
        for part, values in zip(parts, (whole.T if transposed else whole).split(sizes), strict=True):
            part.copy_(values)
    return list(missing)


def _linked_parameters(network: OwnNetwork) -> Iterator[tuple[str, list[Tensor], bool]]:
    """Their tensor's name, our parameters in it, and whether it is transposed. A tied one comes once."""
    family = FAMILIES[network.architecture.family]
    unlinked: dict[str, Tensor] = dict(network.named_parameters())
    for theirs, ours, transposed in family.links(network.architecture, network.kind):
        for leaf in ("weight", "bias"):
            if f"{ours[0]}.{leaf}" in unlinked:
                parts = [unlinked.pop(f"{name}.{leaf}") for name in ours]
                yield f"{theirs}.{leaf}", parts, transposed and leaf == "weight"
    assert not unlinked, f"the {family.name} table has no place for {list(unlinked)}"
