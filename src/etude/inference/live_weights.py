"""Generating from a network that is in training, whose weights are in the wrong form for that.

A pass over a few rows costs little more than reading the weights. Casting them first, or adding LoRA's
product to each layer, would more than double that for every token. So it is done once for many tokens.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from etude.inference.precision import autocast_passes
from etude.model.layers import BranchOutput, Linear, OutputLayer
from etude.model.lora import LowRank
from etude.model.networks import Network
from etude.ops.matmul import choose_packed, is_packed, is_real_on_cpu, onednn_linear, pack
from etude.ops.storage import is_nf4

# Bytes. The copies are gone before the backward pass, whose activations then take their place. What is free
# has no say, so that a resumed run chooses the same.
_ROOM_FOR_COPIES = 2**31


@contextmanager
def ready_to_generate(network: Network, dtype: torch.dtype) -> Iterator[None]:
    """Within the block, make passes in `dtype` without gradients. The weights must not change meanwhile.

    A CPU gets packed copies of the matrices, in fp32 with LoRA merged in.
    Elsewhere autocast keeps what it has cast.
    """
    with ExitStack() as undo, torch.no_grad():
        for layer in _choose_layers(network, dtype):
            if is_real_on_cpu(layer.weight):
                _use_copy(layer, _copy_dtype(layer, dtype), undo)
        undo.enter_context(autocast_passes(network, dtype))
        undo.enter_context(torch.autocast(network.device.type, enabled=False))  # whose exit clears the casts
        yield


def count_copied_bytes(network: Network, dtype: torch.dtype) -> int:
    """Return the bytes of the copies that `ready_to_generate` makes on a CPU."""
    return sum(
        each.weight.numel() * _copy_dtype(each, dtype).itemsize for each in _choose_layers(network, dtype)
    )


def _choose_layers(network: Network, dtype: torch.dtype) -> list[nn.Linear]:
    kinds = (Linear, BranchOutput, OutputLayer)  # and no subclass that holds only a rank's part
    layers = [each for each in network.modules() if isinstance(each, nn.Linear) and type(each) in kinds]
    weights = (layer.weight for layer in layers if not is_nf4(layer.weight))
    chosen = set(choose_packed(weights, dtype, _ROOM_FOR_COPIES))
    return [layer for layer in layers if layer.weight in chosen]


def _copy_dtype(layer: nn.Linear, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if isinstance(layer, OutputLayer) else dtype  # 16 bits would round the logits


def _use_copy(layer: nn.Linear, dtype: torch.dtype, undo: ExitStack) -> None:
    weight, product = layer.weight, getattr(layer, "lora", None)
    if isinstance(product, LowRank) and dtype == torch.float32:  # 16 bits would round a small update away
        weight = torch.addmm(weight.float(), product.up.weight, product.down.weight, alpha=product.scale)
        product.is_on = False
        undo.callback(setattr, product, "is_on", True)
    if not is_packed(weight, dtype):  # as a frozen one may be already
        vars(layer)["forward"] = partial(_multiply, pack(weight.to(dtype)), layer.bias)
        undo.callback(vars(layer).pop, "forward")


def _multiply(packed: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    x = input.to(packed.dtype)
    return onednn_linear(x, packed, bias) if len(x) else x.new_empty(0, packed.size(0))
