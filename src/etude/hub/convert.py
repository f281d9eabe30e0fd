"""Networks to and from `transformers`' configs and tensors, by their family's table."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from etude.errors import ModelError
from etude.hub.families import FAMILIES
from etude.model.networks import NETWORKS, Network


def config_of(network: Network) -> dict[str, Any]:
    return FAMILIES[network.architecture.family].write_config(network.architecture, network.kind)


def network_from_config(config: Mapping[str, Any]) -> Network:
    """A network whose weights have yet to be filled."""
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise ModelError(f"{config.get('model_type')} models are not supported, only {', '.join(FAMILIES)}.")
    classes = config.get("architectures") or ()
    kind = next(
        (kind for kind, name in family.classes.items() if name in classes), next(iter(family.classes))
    )
    return NETWORKS[kind](family.read_config(config))


def export_tensors(network: Network) -> dict[str, Tensor]:
    tensors = {}
    for name, parts, transposed in _linked_parameters(network):
        whole = torch.cat([part.detach().cpu() for part in parts])
        tensors[name] = whole.T.contiguous() if transposed else whole
    return tensors


@torch.no_grad()
def import_tensors(network: Network, tensors: Mapping[str, Tensor]) -> None:
    prefix = FAMILIES[network.architecture.family].prefix
    for name, parts, transposed in _linked_parameters(network):
        whole = tensors.get(name, tensors.get(name.removeprefix(prefix)))
        if whole is None:
            raise ModelError(f"The weights lack {name}.")
        sizes = [len(part) for part in parts]
        shape = (sum(sizes), *parts[0].shape[1:])[:: -1 if transposed else 1]
        if whole.shape != shape:
            raise ModelError(f"{name} has shape {list(whole.shape)}, but the config implies {list(shape)}.")
        for part, values in zip(parts, (whole.T if transposed else whole).split(sizes), strict=True):
            part.copy_(values)


def _linked_parameters(network: Network) -> Iterator[tuple[str, list[Tensor], bool]]:
    """Their tensor's name, our parameters in it, and whether it is transposed. A tied one comes once."""
    family = FAMILIES[network.architecture.family]
    unlinked: dict[str, Tensor] = dict(network.named_parameters())
    for theirs, ours, transposed in family.links(network.architecture, network.kind):
        for leaf in ("weight", "bias"):
            if f"{ours[0]}.{leaf}" in unlinked:
                parts = [unlinked.pop(f"{name}.{leaf}") for name in ours]
                yield f"{theirs}.{leaf}", parts, transposed and leaf == "weight"
    assert not unlinked, f"the {family.name} table has no place for {list(unlinked)}"
