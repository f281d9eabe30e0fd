"""A sub-model of a BERT, as a model of its own."""

from dataclasses import replace
from functools import partial

from torch import Size, Tensor

from etude.errors import ModelError
from etude.hub.encoder_families import BERT
from etude.hub.inherited_files import for_sub_model
from etude.hub.own_families import SLICED_BERT
from etude.model.architecture import Architecture
from etude.model.deferred import Source, defer, unfilled
from etude.model.folding import folded_sources
from etude.model.networks import Network, OwnNetwork
from etude.model.shapes import Shape
from etude.model.slicing import sliced


def can_be_sliced(architecture: Architecture) -> bool:
    return architecture.family in (BERT.name, SLICED_BERT.name) and not architecture.experts


def shaped(whole: Architecture, shape: Shape) -> Architecture:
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


def extracted(network: Network, shape: Shape) -> OwnNetwork:
    """Deferred, with slices of the network's weights as they would be exported."""
    if not (isinstance(network, OwnNetwork) and can_be_sliced(network.architecture)) or network.cloze:
        raise ModelError("Only a BERT without experts or a cloze pattern has sub-models.")
    small, sources = unfilled(type(network), shaped(network.architecture, shape)), folded_sources(network)
    head_dims = network.architecture.head_dim, small.architecture.head_dim
    for name, parameter in small.named_parameters():
        defer(
            parameter, partial(_slice, name, sources[network.get_parameter(name)], parameter.shape, head_dims)
        )
    if network.inheritance:
        small.inheritance = for_sub_model(network.inheritance, shape.hidden == network.architecture.hidden)
    return small


def _slice(name: str, source: Source, shape: Size, head_dims: tuple[int, int]) -> Tensor:
    return sliced(name, source(), shape, head_dims)
