"""The formats that a frozen weight is stored in: 16 bits, or the 4 of NF4. Its dtype and shape tell which.

NF4 (Dettmers et al., 2023) gives each block of 64 values a scale, and each value one of 16 levels. A matrix
of [outputs, inputs] is packed as bytes, [outputs, inputs / 64, 36]: a block's levels, then its fp32 scale.
So it is one ordinary tensor, which can be saved, and sharded by rows or by blocks, like any other.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu, fake_pass
from etude.utils.extras import require_extra

NF4_BLOCK = 64
_LEVEL_BYTES, _BLOCK_BYTES = NF4_BLOCK // 2, NF4_BLOCK // 2 + 4
_PACKED_AT_ONCE = 2**14  # blocks: quantizing takes several times their values' memory
# Values at once. Larger buffers would each leave a hole in a CPU's heap, which together outweigh the weights.
_WIDENED_ON_A_CPU, _WIDENED_ON_AN_ACCELERATOR = 2**21, 2**27
_ROW_ALIGNMENT = 64


def is_nf4(weight: Any) -> bool:
    """Return whether a tensor, or the header of a saved one, is packed as NF4."""
    return weight.dtype == torch.uint8 and len(weight.shape) > 2 and weight.shape[-1] == _BLOCK_BYTES


def is_compact(weight: Any) -> bool:
    """Return whether a tensor, or the header of a saved one, is in 16 bits or in NF4."""
    return weight.dtype in (torch.bfloat16, torch.float16) or is_nf4(weight)


def full_shape(weight: Any) -> torch.Size:
    """Return the shape of a weight's values, however they are stored."""
    shape = weight.shape
    return torch.Size((*shape[:-2], shape[-2] * NF4_BLOCK) if is_nf4(weight) else shape)


def empty_nf4(shape: torch.Size, device: torch.device | str) -> Tensor:
    """Return room for values of this shape, whose last size must be a multiple of `NF4_BLOCK`."""
    return torch.empty(*shape[:-1], shape[-1] // NF4_BLOCK, _BLOCK_BYTES, dtype=torch.uint8, device=device)


def pack_nf4(values: Tensor, device: torch.device | str) -> Tensor:
    """Quantize the values on `device`, to the same levels and scales as `transformers` would."""
    packed, quantize = empty_nf4(values.shape, device), _bitsandbytes().quantize_4bit
    parts = values.reshape(-1, NF4_BLOCK).split(_PACKED_AT_ONCE)
    for part, blocks in zip(parts, packed.view(-1, _BLOCK_BYTES).split(_PACKED_AT_ONCE), strict=True):
        levels, state = quantize(part.to(device), blocksize=NF4_BLOCK, quant_type="nf4")
        blocks[:, :_LEVEL_BYTES] = levels.view(len(part), -1)
        blocks[:, _LEVEL_BYTES:] = state.absmax.view(torch.uint8).view(len(part), -1)
    return packed


def round_to_nf4(values: Tensor) -> Tensor:
    """Return in fp32 what NF4 makes of values of any shape. A block may then span several rows."""
    flat = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % NF4_BLOCK))
    rounded = widen(pack_nf4(flat.view(-1, NF4_BLOCK), values.device))
    return rounded.flatten()[: values.numel()].view(values.shape)


def widen(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a weight's values in `dtype` and in their full shape."""
    if not is_nf4(weight):
        return weight.to(dtype)
    # The planner only counts the result, and must do without the extra.
    if not torch.compiler.is_compiling() and fake_pass.get():
        return weight[..., :1].expand(*weight.shape[:-1], NF4_BLOCK).to(dtype).flatten(-2)
    shape, functional = full_shape(weight), _bitsandbytes()
    words = weight.view(torch.int32)  # which are copied faster than bytes
    levels = words[..., :-1].contiguous().view(torch.uint8).view(-1, 1)
    scales = words[..., -1].contiguous().view(torch.float32).view(-1)
    matrix = torch.Size((shape[:-1].numel(), shape[-1]))
    state = functional.QuantState(scales, matrix, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
    return functional.dequantize_4bit(levels, state).view(shape)


def widen_rows(rows: Tensor) -> Tensor:
    """Return what was looked up in an embedding, in fp32 if the embedding is kept in 16 bits."""
    return rows.float() if is_compact(rows) else rows


def rows_to_widen(weight: Tensor, accelerator_elements: int = _WIDENED_ON_AN_ACCELERATOR) -> int:
    """Return how many of a matrix's rows to widen at once.

    On an accelerator, that is as many as fit in `accelerator_elements`. A CPU has a smaller, fixed limit.
    """
    most = _WIDENED_ON_A_CPU if eager_on_cpu(weight) else accelerator_elements
    return max(1, most // full_shape(weight)[1] // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _bitsandbytes() -> Any:
    """Return its functional interface. `torch.compile` can trace this, once the library is imported."""
    if not torch.compiler.is_compiling():
        import_bitsandbytes()
    import bitsandbytes.functional

    return bitsandbytes.functional


@cache
def import_bitsandbytes() -> None:
    """Import bitsandbytes so that it uses its own kernels, and fetches none from the hub."""
    require_extra("quantize")
    with _without_kernels_package():
        from bitsandbytes import functional

        if torch.backends.mps.is_available():  # there it looks at its first call, and remembers a failure
            values = torch.ones(2, NF4_BLOCK, device="mps")
            functional.dequantize_4bit(*functional.quantize_4bit(values, quant_type="nf4"))


@contextmanager
def _without_kernels_package() -> Iterator[None]:
    """Make `import kernels` fail, as if it were not installed, and drop the warning to install it."""
    modules: dict[str, Any] = sys.modules
    imported, log = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    was_disabled, log.disabled, modules["kernels"] = log.disabled, True, None
    try:
        yield
    finally:
        log.disabled = was_disabled
        del modules["kernels"]
        if imported:
            modules["kernels"] = imported
