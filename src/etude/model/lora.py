"""Training only part of a network, by freezing or by LoRA, and merging what was trained for export.

LoRA (Hu et al., 2021) trains a product of two thin matrices beside each frozen one. With it, a few rows of a
frozen embedding or output layer can train too, as `peft`'s trainable tokens do.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.errors import ConfigError, ModelError
from etude.model.config import LoRA
from etude.model.experts import StackedLinear
from etude.model.heads import TaskNetwork
from etude.model.layers import Dropout, Linear
from etude.model.layout import to_device
from etude.model.lazy_weights import Source, build_on_meta, defer, get_source
from etude.model.networks import Network
from etude.ops.linear import add_low_rank
from etude.ops.storage import full_shape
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


class Target(NamedTuple):
    """A weight that LoRA can adapt, as `transformers` holds it: one product covers all of its parts."""

    block: int
    path: str  # of its first part, within the block
    parts: Sequence[Any]  # the modules that hold its rows: several where `transformers` fuses them
    parameter: str = "weight"  # a module of `transformers` holds several stacks of experts, each by its name

    @property
    def is_stack(self) -> bool:
        """Whether it has a matrix for each expert."""
        return self.parameter != "weight" or isinstance(self.parts[0], StackedLinear)

    @property
    def is_attention(self) -> bool:
        """Whether it is one of the attention's layers."""
        return bool(re.search("att(n|ention)", self.path, re.IGNORECASE))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each part's [outputs, inputs], or [experts, outputs, inputs]."""
        return [_matrix_shape(part, self.parameter) for part in self.parts]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parts when they are fused."""
        *experts, _, inputs = self.shapes[0]
        return *experts, sum(shape[-2] for shape in self.shapes), inputs

    @property
    def products(self) -> list["LowRank"]:
        """Each part's product, or none if it is not adapted. They share one `down`."""
        found = (_find_products(part).get(self.parameter) for part in self.parts)
        return [product for product in found if product is not None]


def adapt(network: Network, lora: LoRA, targets: Mapping[str, Target], stream: Stream) -> None:
    """Freeze the body, and add a product to each of the targets.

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
    sizes = {name: (rank, alpha) for name, rank, alpha in lora.sizes}
    for name, target in targets.items():
        rank, alpha = sizes.get(name, (lora.rank, lora.alpha))
        scale = lora_scale(rank, alpha, lora.rslora)
        _add_products(target, rank, scale, lora.dropout, stream.fork(target.block).fork(target.path))
    network.lora = lora


def lora_scale(rank: int, alpha: float, rslora: bool) -> float:
    """Return what a product is multiplied by. Rank-stabilised LoRA is from Kalajdzievski (2023)."""
    return alpha / (rank**0.5 if rslora else rank)


def _body_parameters(network: Network) -> list[Tensor]:
    """List the body's parameters from the input up, without the pooler that `transformers` keeps there."""
    return [parameter for name, parameter in network.body.named_parameters() if not name.startswith("pooler")]


class LowRank(nn.Module):
    """The low-rank product that is added to one frozen layer's output, or one for each of its experts."""

    is_on = True

    def __init__(self, shape: tuple[int, ...], rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        *experts, outputs, inputs = shape
        layer = partial(StackedLinear, experts[0]) if experts else Linear
        self.scale = scale
        self.dropout = Dropout(0.0 if experts else dropout)  # `transformers` cannot drop an expert's inputs
        self.down = layer(inputs, rank, bias=False)
        self.up = layer(rank, outputs, bias=False)

    def forward(self, output: Tensor, x: Tensor, *groups: Any) -> Tensor:
        """Add the product for `x` to the frozen layer's `output`. Experts take their tokens' `groups` too."""
        x = self.dropout(x)
        is_whole = type(self.down) is type(self.up) is Linear  # neither split over ranks nor a stack
        if is_whole and output.ndim == 2 and not torch.compiler.is_compiling():
            return add_low_rank(output, x, self.down.weight, self.up.weight, self.scale)
        return output + self.up(self.down(x, *groups) * self.scale, *groups)


def _add_products(target: Target, rank: int, scale: float, dropout: float, stream: Stream) -> None:
    """Give each part a child, `lora`. It keeps its class and its names."""
    products = [build_on_meta(LowRank, shape, rank, scale, dropout) for shape in target.shapes]
    down = products[0].down.weight
    defer(down, partial(_uniform, down.shape, stream))
    for part, product in zip(target.parts, products, strict=True):
        product.down.weight = down
        defer(product.up.weight, partial(torch.zeros, product.up.weight.shape))
        if target.parameter == "weight":
            part.lora = product
            part.register_forward_hook(_add_product)
            continue
        if not hasattr(part, "lora"):
            part.lora = nn.ModuleDict()
            part.register_forward_pre_hook(_shadow_stacks)
            part.register_forward_hook(_unshadow_stacks, always_call=True)
        part.lora[target.parameter] = product


def _find_products(module: nn.Module) -> dict[str, Any]:
    """Return a module's own products, by the name of the parameter that each adapts."""
    added = getattr(module, "lora", None)
    if isinstance(added, nn.ModuleDict):
        return dict(added.items())
    return {"weight": added} if isinstance(added, LowRank) else {}


def _matrix_shape(module: Any, parameter: str) -> tuple[int, ...]:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    *experts, rows, columns = full_shape(getattr(module, parameter))
    return (*experts, columns, rows) if is_transposed(module) else (*experts, rows, columns)


def is_transposed(layer: nn.Module) -> bool:
    """Return whether its matrices are [inputs, outputs], as `transformers` has GPT-2's and some experts'."""
    return type(layer).__name__ == "Conv1D" or getattr(layer, "is_transposed", False)


@contextmanager
def without_lora(network: Network) -> Iterator[None]:
    """Within the context, run the network without its adapter, but with any embeddings that train whole."""
    added = [each for each in network.modules() if isinstance(each, LowRank | TokenRows)]
    for each in added:
        each.is_on = False
    try:
        yield
    finally:
        for each in added:
            each.is_on = True


def _add_product(layer: Any, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    return layer.lora(output, *inputs) if layer.lora.is_on else output


def _shadow_stacks(experts: Any, inputs: tuple[Any, ...]) -> None:
    """Hide each stack behind its adapted value for one pass, since the module reads them as it pleases."""
    for name, product in experts.lora.items():
        if product.is_on:
            update = _update(experts, product.scale, product.up.weight, product.down.weight)
            vars(experts)[name] = getattr(experts, name) + update


def _unshadow_stacks(experts: Any, inputs: tuple[Any, ...], output: Any) -> None:
    for name in experts.lora:
        vars(experts).pop(name, None)


def _update(layer: nn.Module, scale: float, up: Tensor, down: Tensor) -> Tensor:
    product = scale * up @ down
    return product.mT if is_transposed(layer) else product


def _uniform(shape: torch.Size, stream: Stream) -> Tensor:
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(stream.key))


class TokenRows(nn.Module):
    """What training adds to the rows of some tokens. It has gradients and optimizer state for those alone."""

    is_on = True

    def __init__(self, ids: Sequence[int], update: nn.Parameter) -> None:
        super().__init__()
        self.ids = list(ids)  # ascending
        self.update = update  # [ids, hidden]


def add_token_rows(root: nn.Module, weights: Sequence[Tensor], ids: Sequence[int]) -> None:
    """Give each layer whose weight is among `weights` a child, `lora`. Tied layers share one update."""
    updates = {
        weight: nn.Parameter(torch.empty(len(ids), weight.size(1), device="meta"))
        for weight in weights
        if weight.ndim == 2
    }
    for update in updates.values():
        defer(update, partial(torch.zeros, update.shape))
    for layer in list(root.modules()):
        if isinstance(layer, nn.Embedding | nn.Linear) and layer.weight in updates:
            layer.lora = TokenRows(ids, updates[layer.weight])
            hook = _add_to_logits if isinstance(layer, nn.Linear) else _add_to_embeddings
            layer.register_forward_hook(hook)


def _add_to_embeddings(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not layer.lora.is_on:
        return output
    tokens, update = inputs[0], layer.lora.update
    matches = tokens[..., None] == to_device(np.array(layer.lora.ids), tokens.device)  # [..., ids]
    scale = getattr(layer, "embed_scale", 1.0)  # Gemma's embedding scales the rows that it looks up
    return output + (matches.to(update.dtype) @ update * scale).to(output.dtype)


def _add_to_logits(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not layer.lora.is_on:
        return output
    ids = to_device(np.array(layer.lora.ids), output.device)
    return output.index_add(-1, ids, F.linear(inputs[0], layer.lora.update).to(output.dtype))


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
        for name, product in _find_products(layer).items():
            weight = getattr(layer, name)
            sources[weight] = partial(_merged, sources[weight], layer, product)
        added = getattr(layer, "lora", None)
        if isinstance(added, TokenRows):  # from the unmerged values, since tied layers both come here
            sources[layer.weight] = partial(_with_rows, get_source(layer.weight), added)
    if isinstance(network, TaskNetwork) and network.task.problem == "regression":
        task, head = network.task, network.output_layer
        sources[head.weight] = partial(_rescaled, sources[head.weight], task.scale, 0.0)
        if head.bias is not None:
            sources[head.bias] = partial(_rescaled, sources[head.bias], task.scale, task.shift)
    return sources


def _merged(weight: Source, layer: nn.Module, product: LowRank) -> Tensor:
    up, down = get_source(product.up.weight)(), get_source(product.down.weight)()
    return weight() + _update(layer, product.scale, up, down)


def _with_rows(embedding: Source, rows: TokenRows) -> Tensor:
    weight, update = embedding().float(), get_source(rows.update)().float()
    return weight.index_add(0, torch.tensor(rows.ids, dtype=torch.long, device=weight.device), update)


def _rescaled(source: Source, scale: float, shift: float) -> Tensor:
    return source() * scale + shift
