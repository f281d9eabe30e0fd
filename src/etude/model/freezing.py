"""Training only part of a network."""

from itertools import takewhile

from torch import Tensor

from etude.errors import ConfigError, ModelError
from etude.model.lora import LoRA, add_lora
from etude.model.networks import Network
from etude.model.token_rows import add_token_rows
from etude.randomness import Stream


def freeze(network: Network, extent: int | str, keeps_tables: bool) -> None:
    """`embeddings`, those and a number of blocks, or `all` of the body. A tied head follows its table."""
    body, blocks = _body_parameters(network), network.blocks
    if isinstance(extent, int) and extent > len(blocks):
        raise ConfigError(f"model.freeze={extent}, but the model has {len(blocks)} blocks.")
    if extent != "all":
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        body = list(takewhile(lambda parameter: parameter not in in_blocks, body))
        body += [p for block in blocks[: frozen_blocks(extent, len(blocks))] for p in block.parameters()]
    for parameter in body:
        parameter.requires_grad_(False)
    for table in network.vocabulary_tensors() if keeps_tables else ():
        table.requires_grad_(True)


def frozen_blocks(extent: int | str | None, blocks: int) -> int:
    return extent if isinstance(extent, int) else blocks if extent == "all" else 0


def adapt(network: Network, lora: LoRA, stream: Stream) -> None:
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
