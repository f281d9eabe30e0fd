"""Sorting an adapter's tensors into products that stay apart, and tensors that replace the base model's.

Etude keeps a product apart on the blocks' linear layers and experts. Any other, such as one on the embedding,
is added to its weight, and so are the rows of trainable tokens.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from etude.errors import ModelError
from etude.hf.peft.config import PeftConfig
from etude.hf.peft.targets import (
    STACK_PARTS,
    body_stem,
    factor_prefixes,
    find_targets,
    saved_name_shortener,
    short_name,
)
from etude.hf.tensor_files import LazyTensor, is_in_a_block, without_constants
from etude.model.lazy_weights import Source
from etude.model.lora import lora_scale
from etude.model.networks import Network

PREFIX = "base_model.model."  # of every name in an adapter's file
ROWS = ".token_adapter.trainable_tokens_delta"  # ends the name of the rows of trainable tokens
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")


class Product(NamedTuple):
    """A pair of factors. Those of experts have a first dimension more."""

    rank: int
    alpha: float
    down: Source  # [rank, inputs]
    up: Source  # [outputs, rank]


class Edit(NamedTuple):
    """A change to one of the base model's weights."""

    apply: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]  # that the weight must have. With `token_ids`, it may have any number of rows.
    token_ids: Sequence[int] = ()


class AdapterTensors:
    """The content of an adapter's file, checked against its config and the layers of a network."""

    def __init__(self, config: PeftConfig, tensors: Mapping[str, LazyTensor], network: Network) -> None:
        self.config, self.shorten = config, saved_name_shortener(network)
        self.products: dict[str, Product] = {}  # by their targets' short names
        self.whole: dict[str, LazyTensor] = {}  # by their names in `transformers`
        self.edits: dict[str, list[Edit]] = defaultdict(list)  # the same
        self._pairs: dict[str, dict[str, LazyTensor]] = defaultdict(dict)  # A and B, by module
        self._embeddings = set[str]()  # the modules whose factors are those of an embedding
        for name in without_constants(tensors):
            self._add(name.removeprefix(PREFIX), tensors[name])
        if not self._pairs:
            raise ModelError("Its weights have no LoRA factors.")
        self._modules = {
            self.shorten(f"{module}.weight").removesuffix(".weight"): module for module in self._pairs
        }
        self._take_products(network)
        for module in list(self._pairs):
            self._merge(module)

    def _add(self, name: str, tensor: LazyTensor) -> None:
        if factor := _FACTOR.fullmatch(name):
            self._pairs[factor[1]][factor[2] or factor[3]] = tensor
            self._embeddings |= {factor[1]} if factor[3] else set()
        elif name.endswith(ROWS):
            module = name.removesuffix(ROWS)
            ids = self.config.token_ids(module)
            if len(tensor.shape) != 2 or not 0 < len(set(ids)) == len(ids) == tensor.shape[0]:
                raise ModelError(f"{name} does not have a row for each of trainable_token_indices.")
            self.edits[f"{module}.weight"].append(
                Edit(partial(_with_rows, ids, tensor.read), tensor.shape, ids)
            )
        elif ".lora_" in name:
            raise ModelError(f"Its weights have {name}, which plain LoRA has no place for.")
        elif ".original_module." not in name:  # a copy of the base's, beside the module that replaces it
            self.whole[_WRAPPERS.sub("", name)] = tensor

    def _take_products(self, network: Network) -> None:
        targets = find_targets(network)
        # An adapter that was trained on a body without a head has names without the prefix.
        stem = body_stem(network)
        absent = "" if any(stem in module for module in self._pairs) else stem
        names = {name: name.removeprefix(absent) for name in targets}
        stacks = {n: t for n, t in targets.items() if t.is_stack and self.config.adapts_parameter(names[n])}
        prefixes = factor_prefixes(stacks)
        for name, target in targets.items():
            short, shape = short_name(network, name), target.shape
            module = self._modules.get(short_name(network, prefixes.get(name, name)))
            if module is not None:
                product = self._take(module, shape, names[name] if target.is_stack else None)
            elif target.is_stack and (separate := self._take_separate_experts(short, shape)):
                product = separate
            elif name in stacks or (not target.is_stack and self.config.adapts_module(names[name])):
                raise ModelError(f"Its config targets {name}, for which its weights have no factors.")
            else:
                continue
            self.products[short] = product

    def _take(self, module: str, shape: Sequence[int], parameter: str | None = None) -> Product:
        """Remove and return the factors saved under `module`, which must suit a weight of this shape."""
        # With `ensure_weight_tying`, the output layer has the embedding's factors without being a target.
        is_tied = self.config.ensure_weight_tying and self._embeddings and not is_in_a_block(f"{module}.")
        if parameter is None and not (is_tied or self.config.adapts_module(module)):
            parameter = f"{module}.weight"
            if not self.config.adapts_parameter(parameter):
                raise ModelError(f"Its weights have factors for {module}, which its config does not target.")
        pair, (rank, alpha) = self._pairs.pop(module), self.config.rank_and_alpha(parameter or module)
        *experts, outputs, inputs = shape
        total = rank * (experts[0] if experts else 1)
        for side, implied in (("A", (total, inputs)), ("B", (outputs, total))):
            if side not in pair:
                raise ModelError(f"Its weights lack {module}.lora_{side}.")
            if pair[side].shape != implied:
                raise ModelError(
                    f"{module}.lora_{side} has shape {list(pair[side].shape)}, but the rank in its config "
                    f"and its base model imply {list(implied)}."
                )
        down, up = pair["A"].read, pair["B"].read
        if not experts:
            return Product(rank, alpha, down, up)
        return Product(
            rank,
            alpha,
            lambda: down().reshape(*experts, rank, inputs),
            lambda: up().reshape(outputs, rank, *experts).permute(2, 0, 1),
        )

    def _take_separate_experts(self, stack: str, shape: Sequence[int]) -> Product | None:
        """Join the factors of an adapter from transformers 4, in which each expert was a module."""
        (owner, _, leaf), (count, outputs, inputs) = stack.rpartition("."), shape
        parts = STACK_PARTS.get(leaf, ())
        modules = [
            next(filter(None, (self._modules.get(f"{owner}.{expert}.{name}") for name in names)), None)
            for expert in range(count)
            for names in parts
        ]
        if not any(modules):
            return None
        products = [self._take(module, (outputs // len(parts), inputs)) for module in modules if module]
        if len(products) < len(modules) or len({each[:2] for each in products}) > 1:
            raise ModelError(f"It adapts only part of {stack}, or parts with different ranks or alphas.")
        experts = [products[at : at + len(parts)] for at in range(0, len(products), len(parts))]
        # Side by side, the parts have the sum of their ranks. Alpha grows so as to keep the scale.
        return Product(
            products[0].rank * len(parts),
            products[0].alpha / lora_scale(len(parts), 1.0, self.config.use_rslora),
            lambda: torch.stack([torch.cat([part.down() for part in expert]) for expert in experts]),
            lambda: torch.stack([torch.block_diag(*(part.up() for part in expert)) for expert in experts]),
        )

    def _merge(self, module: str) -> None:
        """Merge a product as an edit. Its weight's shape is checked once the base's tensors are opened."""
        shapes = {side: factor.shape or (0,) for side, factor in self._pairs[module].items()}
        shape = shapes.get("B", (0,))[0], shapes.get("A", (0,))[-1]
        product, transposed = self._take(module, shape), module in self._embeddings
        scale = lora_scale(product.rank, product.alpha, self.config.use_rslora)
        edit = Edit(partial(_with_product, product, scale, transposed), shape[::-1] if transposed else shape)
        self.edits[f"{module}.weight"].append(edit)


def _with_rows(ids: Sequence[int], rows: Source, weight: Tensor) -> Tensor:
    return weight.index_copy(0, torch.tensor(ids), rows().float())


def _with_product(product: Product, scale: float, transposed: bool, weight: Tensor) -> Tensor:
    update = scale * product.up().float() @ product.down().float()
    return weight + (update.T if transposed else update)
