"""Training only part of a network.

Weights as they are exported: with LoRA's products and a regression's unit folded into them.
"""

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


def freeze(network: Network, extent: int | str, keeps_tables: bool) -> None:
    """`embeddings`, those and a number of blocks, or `all` of the body. A tied head follows its table."""
    body, blocks = _body_parameters(network), network.blocks
    if isinstance(extent, int) and extent > len(blocks):
        raise ConfigError(f"model.freeze={extent}, but the model has {len(blocks)} blocks.")
    if extent != "all":
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        body = list(takewhile(lambda parameter: parameter not in in_blocks, body))
        body += [
            p for block in blocks[: count_frozen_blocks(extent, len(blocks))] for p in block.parameters()
        ]
    for parameter in body:
        parameter.requires_grad_(False)
    for table in network.vocabulary_tensors() if keeps_tables else ():
        table.requires_grad_(True)


def count_frozen_blocks(extent: int | str | None, blocks: int) -> int:
    return extent if isinstance(extent, int) else blocks if extent == "all" else 0


def apply_lora(network: Network, lora: LoRA, stream: Stream) -> None:
    """What trains is the products, a task's head, and the tables if they grew, or else some tokens' rows."""
    for parameter in _body_parameters(network):
        parameter.requires_grad_(False)
    for table in network.vocabulary_tensors():
        table.requires_grad_(lora.trains_tables)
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
    """From the input upwards. `transformers` keeps a pooler in the body, but only a head uses it."""
    return [parameter for name, parameter in network.body.named_parameters() if not name.startswith("pooler")]


def base_parameters(network: Network) -> dict[str, Tensor]:
    """All but those of LoRA and of prompts, for which no family has a place."""
    parameters = network.named_parameters()
    return {name: each for name, each in parameters if ".lora." not in name and not name.startswith("cloze.")}


def merge_lora(network: Network) -> dict[Tensor, Source]:
    """For each of its own parameters. The network stays as it is."""
    sources = {parameter: get_source(parameter) for parameter in base_parameters(network).values()}
    layer: Any
    for layer in network.modules():
        added = getattr(layer, "lora", None)
        if isinstance(added, LowRank):
            sources[layer.weight] = partial(_merged, sources[layer.weight], layer)
        elif isinstance(added, TokenRows):  # from the table's own values, since tied layers both come here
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


def _with_rows(table: Source, rows: TokenRows) -> Tensor:
    return rows.added_to(table().float(), update=get_source(rows.update)())


def _rescaled(source: Source, scale: float, shift: float) -> Tensor:
    return source() * scale + shift
