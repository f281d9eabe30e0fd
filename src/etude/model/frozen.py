"""Which of a network's frozen weights stay small: in the 16 bits of their file or of the passes, or in NF4.

Only matrices do. Norms, biases and routers are few values, and stay in fp32. A layer keeps its class and
names, since its operations take a weight in any format (`ops/storage.py`).
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from etude.model.experts import StackedLinear, find_routers
from etude.model.layers import Embedding, Linear
from etude.model.lazy_weights import Source, defer, get_source, has_source, read_stored, store_as, swap_values
from etude.model.lora import base_parameters, is_transposed
from etude.model.networks import Network, find_networks
from etude.ops.matmul import PackedParameter
from etude.ops.storage import NF4_BLOCK, empty_nf4, full_shape, is_nf4, round_to_nf4
from etude.utils.logging import logger

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def find_frozen_matrices(root: nn.Module, trains: bool = True) -> set[Tensor]:
    """Return the weights that may keep their file's 16 bits. Unless `root` `trains`, all count as frozen.

    An objective's network that neither trains nor is among its `frozen` ones is left out. The objective may
    update it by hand, as a moving average, in steps that 16 bits would lose.
    """
    declared = {
        root,
        *(part for name in getattr(root, "frozen", ()) for part in root.get_submodule(name).modules()),
    }
    networks = [
        net
        for net in find_networks(root)
        if net in declared or any(p.requires_grad for p in net.parameters())
    ]
    matrices = {weight for network in networks for _, weight in _list_matrices(network)}
    return {weight for weight in matrices if not (trains and weight.requires_grad)}


def match_saved_dtypes(frozen: Iterable[Tensor], saved: Mapping[Tensor, torch.dtype]) -> None:
    """Defer in 16 bits each of the `frozen` weights that is `saved` so, before its values are read."""
    for weight in frozen:
        if weight.is_meta and not is_nf4(weight) and saved.get(weight) in (torch.bfloat16, torch.float16):
            store_as(weight, torch.empty(weight.shape, dtype=saved[weight], device="meta"))


def narrow(network: Network, dtype: torch.dtype) -> None:
    """Have the matrices that passes in a 16-bit `dtype` would cast load in it, if the network is only run."""
    for weight in _list_cast_matrices(network) if dtype != torch.float32 else ():
        store_as(weight, torch.empty(weight.shape, dtype=dtype, device="meta"))


def find_roundable(root: nn.Module) -> list[Tensor]:
    """Return the frozen matrices that every 16-bit pass would cast, unless they are in its dtype."""
    frozen = find_frozen_matrices(root)
    cast = (weight for network in find_networks(root) for weight in _list_cast_matrices(network))
    return list(dict.fromkeys(weight for weight in cast if weight in frozen))


def find_unsaved(root: nn.Module) -> set[Tensor]:
    """Return the parameters of an objective's `frozen` networks, which no checkpoint or export holds."""
    return {each for name in getattr(root, "frozen", ()) for each in root.get_submodule(name).parameters()}


def round_frozen(
    root: nn.Module,
    dtype: torch.dtype,
    device: torch.device,
    from_checkpoint: Mapping[Tensor, torch.dtype],
    saves: bool,
) -> dict[Tensor, Tensor]:
    """Put the roundable matrices on the device in `dtype`, and return on the host what they came from.

    Only a rank that `saves` needs that. One that will come `from_checkpoint` gets memory but no values.
    """
    unsaved, originals = find_unsaved(root), {}
    for weight in find_roundable(root):
        rounded = torch.empty(weight.shape, dtype=dtype, device=device)
        is_read = weight not in from_checkpoint
        if is_read:
            values = read_stored(weight, "cpu", keeps_16_bits=True)
            rounded.copy_(values)
        else:
            values = torch.empty(weight.shape, dtype=from_checkpoint[weight])
        if saves and values.dtype != dtype and weight not in unsaved:
            originals[weight] = values.to("cpu", copy=is_read)  # or it would hold its file open
        del values  # a parameter cannot be swapped while it has a view
        swap_values(weight, rounded)
    return originals


def find_vocabulary_layers(network: Network) -> list[nn.Linear]:
    """Return the layer that projects onto the vocabulary, if there is one."""
    vocabulary = set(network.vocabulary_tensors())
    return [each for each in network.modules() if isinstance(each, nn.Linear) and each.weight in vocabulary]


def find_quantizable(network: Network) -> dict[Tensor, nn.Module]:
    """Return the weights of the blocks' linear layers and experts, each with its layer."""
    in_blocks = {module for block in network.blocks for module in block.modules()}
    matrices = ((weight, layer) for layer, weight in _list_matrices(network) if layer in in_blocks)
    return {weight: layer for weight, layer in matrices if _is_quantizable(layer, weight)}


def quantize(network: Network, trains: bool = True) -> int:
    """Have the frozen linear layers and experts of the blocks packed as they load, and return how many are.

    Where a row is no whole number of NF4's blocks, the layer gets the same rounding but stays in fp32. So
    the model is the one that `transformers` makes with bitsandbytes, whatever its shape.
    """
    layers = find_quantizable(network)
    chosen, unpacked = [weight for weight in layers if not (trains and weight.requires_grad)], 0
    for weight in chosen:
        if is_nf4(weight):
            continue
        transposed = weight.ndim == 2 and is_transposed(layers[weight])
        if weight.size(-1) % NF4_BLOCK == 0 and not transposed:
            store_as(weight, empty_nf4(weight.shape, "meta"))
            continue
        unpacked += 1
        if has_source(weight):  # or a checkpoint has it rounded
            source = get_source(weight)
            store_as(weight, torch.empty(weight.shape, device="meta"))
            defer(weight, partial(_read_rounded, source, transposed))
    if unpacked:
        logger.warning(
            f"nf4 saves no memory on {unpacked:,} of {len(chosen):,} matrices, whose rows do not divide into "
            f"blocks of {NF4_BLOCK}. They are rounded as it rounds, and kept in fp32."
        )
    if chosen:
        network.is_quantized = True
    return len(chosen)


def dequantize(network: Network) -> None:
    """Have any NF4 weights of the network widened to fp32 as they load."""
    for weight in filter(is_nf4, network.parameters()):
        store_as(weight, torch.empty(full_shape(weight), device="meta"))


def _list_matrices(network: Network) -> Iterator[tuple[nn.Module, Tensor]]:
    """Yield each of the base model's matrices that a pass can widen, with the layer that holds it."""
    base = set(base_parameters(network).values())
    routers = find_routers(network)
    for layer in (network.hf_model or network).modules():
        widens = network.hf_model is not None or isinstance(layer, Linear | Embedding | StackedLinear)
        for name, weight in layer.named_parameters(recurse=False) if widens and layer not in routers else ():
            # Any other subclass of `Parameter` is the format of a model that was saved quantized.
            is_plain = type(weight) in (nn.Parameter, PackedParameter) and (
                weight.is_floating_point() or is_nf4(weight)
            )
            if weight in base and is_plain and weight.ndim > 1 and "bias" not in name:
                yield layer, weight


def _list_cast_matrices(network: Network) -> Iterator[Tensor]:
    """Yield what autocast rounds: the blocks' matrices, with any adapter's, and that onto the vocabulary."""
    routers = find_routers(network)
    in_blocks = (layer for block in network.blocks for layer in block.modules() if layer not in routers)
    for layer in (*in_blocks, *find_vocabulary_layers(network)):
        for name, weight in layer.named_parameters(recurse=False):
            is_plain = type(weight) is nn.Parameter and weight.dtype in _FLOATS and weight.ndim > 1
            if is_plain and "bias" not in name and _is_quantizable(layer, weight):
                yield weight


def _is_quantizable(layer: nn.Module, weight: Tensor) -> bool:
    if len(full_shape(weight)) == 3:
        return isinstance(layer, StackedLinear) or "Expert" in type(layer).__name__
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def _read_rounded(source: Source, transposed: bool) -> Tensor:
    return round_to_nf4(source().T).T if transposed else round_to_nf4(source())
