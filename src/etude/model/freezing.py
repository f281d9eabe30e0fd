"""Training only part of a network, by freezing or by LoRA, and merging what was trained for export."""

from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from etude.errors import ConfigError, ModelError
from etude.model.heads import TaskNetwork
from etude.model.lazy_weights import Source, get_source
from etude.model.lora import LoRA, LowRank, TokenRows, add_lora, add_token_rows, is_transposed
from etude.model.networks import Network
from etude.utils.rng import Stream


def freeze(network: Network, extent: int | str, train_embeddings: bool) -> None:
    """Freeze the `embeddings`, those and a number of blocks, or `all` of the body.

    A tied head follows its embedding. With `train_embeddings`, the vocabulary's tensors train in any case.
    """
    body, blocks = _body_parameters(network), network.blocks
    if isinstance(extent, int) and extent > len(blocks):
        raise ConfigError(f"model.freeze={extent}, but the model has {len(blocks)} blocks.")
    if extent != "all":
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        body = list(takewhile(lambda parameter: parameter not in in_blocks, body))
        for block in blocks[: count_frozen_blocks(extent, len(blocks))]:
            body += block.parameters()
    for parameter in body:
        parameter.requires_grad_(False)
    for embedding in network.vocabulary_tensors() if train_embeddings else ():
        embedding.requires_grad_(True)


def count_frozen_blocks(extent: int | str | None, blocks: int) -> int:
    """Return how many of the `blocks` are frozen by this value of `model.freeze`."""
    return extent if isinstance(extent, int) else blocks if extent == "all" else 0


def apply_lora(network: Network, lora: LoRA, stream: Stream) -> None:
    """Freeze the body and add LoRA to its blocks.

    A task's head still trains, and so do the embeddings if they grew, or else the rows of `lora.token_ids`.
    """
    for parameter in _body_parameters(network):
        parameter.requires_grad_(False)
    for embedding in network.vocabulary_tensors():
        embedding.requires_grad_(lora.trains_tables)
    if lora.token_ids:
        if not all(0 <= id_ < network.architecture.vocab_size for id_ in lora.token_ids):
            raise ModelError("LoRA trains a token that the vocabulary lacks.")
        add_token_rows(network, network.vocabulary_tensors(), lora.token_ids)
    if lora.first_block >= len(network.blocks):
        raise ConfigError("model.freeze leaves no block for model.lora to adapt.")
    for index, block in enumerate(network.blocks):
        if index >= lora.first_block:
            add_lora(block, lora, stream.fork(index))
    network.lora = lora


def _body_parameters(network: Network) -> list[Tensor]:
    """List the body's parameters from the input up, without the pooler that `transformers` keeps there."""
    return [parameter for name, parameter in network.body.named_parameters() if not name.startswith("pooler")]


def base_parameters(network: Network) -> dict[str, Tensor]:
    """Return all the parameters but those of LoRA and of prompts, for which no family has a place."""
    parameters = network.named_parameters()
    return {name: each for name, each in parameters if ".lora." not in name and not name.startswith("cloze.")}


def merge_lora(network: Network) -> dict[Tensor, Source]:
    """Return a source of the exported value of each base parameter, leaving the network as it is.

    The values have LoRA merged in, and a regression head is rescaled to the unit of its targets.
    """
    sources = {parameter: get_source(parameter) for parameter in base_parameters(network).values()}
    layer: Any
    for layer in network.modules():
        added = getattr(layer, "lora", None)
        if isinstance(added, LowRank):
            sources[layer.weight] = partial(_merged, sources[layer.weight], layer)
        elif isinstance(added, TokenRows):  # from the unmerged values, since tied layers both come here
            sources[layer.weight] = partial(_with_rows, get_source(layer.weight), added)
    if isinstance(network, TaskNetwork) and network.task.problem == "regression":
        task, head = network.task, network.output_layer
        sources[head.weight] = partial(_rescaled, sources[head.weight], task.scale, 0.0)
        if head.bias is not None:
            sources[head.bias] = partial(_rescaled, sources[head.bias], task.scale, task.shift)
    return sources


def _merged(weight: Source, layer: Any) -> Tensor:
    product = layer.lora.scale * get_source(layer.lora.up.weight)() @ get_source(layer.lora.down.weight)()
    return weight() + (product.T if is_transposed(layer) else product)


def _with_rows(embedding: Source, rows: TokenRows) -> Tensor:
    return rows.added_to(embedding().float(), update=get_source(rows.update)())


def _rescaled(source: Source, scale: float, shift: float) -> Tensor:
    return source() * scale + shift
