"""Weights as they are exported: with LoRA's products and a regression's unit folded into them."""

from functools import partial
from typing import Any

from torch import Tensor

from etude.model.deferred import Source, source_of
from etude.model.labellers import Labeller
from etude.model.lora import LowRank, is_transposed
from etude.model.networks import Network
from etude.model.token_rows import TokenRows


def own_parameters(network: Network) -> dict[str, Tensor]:
    """All but those of LoRA and of prompts, for which no family has a place."""
    parameters = network.named_parameters()
    return {name: each for name, each in parameters if ".lora." not in name and not name.startswith("cloze.")}


def folded_sources(network: Network) -> dict[Tensor, Source]:
    """For each of its own parameters. The network stays as it is."""
    sources = {parameter: source_of(parameter) for parameter in own_parameters(network).values()}
    layer: Any
    for layer in network.modules():
        added = getattr(layer, "lora", None)
        if isinstance(added, LowRank):
            sources[layer.weight] = partial(_merged, sources[layer.weight], layer)
        elif isinstance(added, TokenRows):  # from the table's own values, since tied layers both come here
            sources[layer.weight] = partial(_with_rows, source_of(layer.weight), added)
    if isinstance(network, Labeller) and network.task.problem == "regression":
        task, head = network.task, network.output_layer
        sources[head.weight] = partial(_rescaled, sources[head.weight], task.scale, 0.0)
        if head.bias is not None:
            sources[head.bias] = partial(_rescaled, sources[head.bias], task.scale, task.shift)
    return sources


def _merged(weight: Source, layer: Any) -> Tensor:
    product = layer.lora.scale * source_of(layer.lora.up.weight)() @ source_of(layer.lora.down.weight)()
    return weight() + (product.T if is_transposed(layer) else product)


def _with_rows(table: Source, rows: TokenRows) -> Tensor:
    return rows.added_to(table().float(), update=source_of(rows.update)())


def _rescaled(source: Source, scale: float, shift: float) -> Tensor:
    return source() * scale + shift
