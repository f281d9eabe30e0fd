"""Matrix products on a CPU, each by the library that suits the processor, and weights packed for oneDNN.

PyTorch gives fp32 products to MKL, which uses AVX-512 only on Intel's processors. On AMD's, oneDNN is then
twice as fast. Both libraries rearrange the weight into blocks for every product, which is most of the work
when there are few rows. A weight that never changes can be packed in that order once.

Every choice here follows from the processor and the shapes, never from a timing, so a run repeats exactly.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from etude.ops.dispatch import eager_on_cpu, fake_pass

_LEAST_WORK = 2**22  # multiply-adds: a call costs more in oneDNN than in MKL, and each new shape far more
_LEAST_SIDE = 32  # MKL takes as long for a thinner matrix, such as one of LoRA's
_LEAST_PACKED = 2**16  # values
_ROWS_HINT = 256  # for one row, oneDNN would leave the weight as it is


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def _onednn_beats_mkl() -> bool:
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return is_amd and _has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def cpu_has_bf16() -> bool:
    """Return whether this processor multiplies bf16 matrices with instructions made for that."""
    features = torch.cpu.get_capabilities()
    has_instructions = features.get("avx512_bf16") or features.get("amx_bf16")
    return bool(has_instructions and _has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_real_on_cpu(x: Tensor) -> bool:
    """Return whether this is a whole tensor with values on a CPU, and no shard or stand-in for one."""
    return eager_on_cpu(x) and fake_pass.get() is None and type(x) in (Tensor, nn.Parameter, PackedParameter)


def suits_onednn(left: Tensor, columns: int) -> bool:
    """Return whether `matmul` gives oneDNN the product of `left` with a matrix of so many columns."""
    if left.dtype != torch.float32 or not is_real_on_cpu(left):
        return False
    sides = math.prod(left.shape[:-1]), left.size(-1), columns
    work = math.prod(max(side, _LEAST_SIDE) for side in sides)
    return min(sides) > 1 and work >= _LEAST_WORK and _onednn_beats_mkl()


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias`. It is fastest for two matrices, where no gradient is being recorded."""
    if torch.is_grad_enabled() or left.ndim != 2 or not suits_onednn(left, right.size(1)):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    # oneDNN reads its weight in either order, but needs a slow copy of any other operand that is transposed.
    if bias is None and left.stride(1) != 1 and len(left) > right.size(1):
        return onednn_linear(right.T, _dense(left), None).T
    return onednn_linear(left, _dense(right.T), bias)


def _dense(x: Tensor) -> Tensor:
    """Return the matrix without gaps between its rows or columns, for which oneDNN has no fast kernel."""
    return x if x.T.is_contiguous() else x.T.contiguous().T if x.stride(0) == 1 else x.contiguous()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` by oneDNN and without a gradient. The weight may be one that `pack` returned."""
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add a matrix product to the `total` so far, in place if it can. Products in 16 bits add up in fp32."""
    if total is None:
        return matmul(left, right)
    if left.itemsize == 2 or suits_onednn(left, right.size(1)):
        return total.float().add_(matmul(left, right))
    return total.addmm_(left, right)


class PackedParameter(nn.Parameter):
    """A frozen matrix with a copy in oneDNN's order, which is made again whenever the matrix has changed."""

    @property
    def data(self) -> Tensor:
        """Its values. Unlike PyTorch's own `data`, they count a write to them as a change of the matrix."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        vars(torch._C.TensorBase)["data"].__set__(self, values)


class _PackedCopy:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._values = self._original = torch.empty(0)
        self._version = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the values out of a pickle or a deep copy, which PyTorch cannot make of them."""
        return _PackedCopy, (self.dtype,)

    def of(self, weight: Tensor) -> Tensor:
        if weight._version != self._version or weight.data_ptr() != self._original.data_ptr():
            self._original, self._version = weight.detach(), weight._version
            self._values = pack(self._original.to(self.dtype))
        return self._values


def pack(weight: Tensor) -> Tensor:
    """Return a copy of a matrix in oneDNN's order, for `onednn_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _ROWS_HINT)


def choose_packed(weights: Iterable[Tensor], dtype: torch.dtype, room: float) -> list[Tensor]:
    """Return the frozen matrices that are worth packing in `dtype`: all, if they fit in `room` bytes."""
    has_kernel = _has_onednn() if dtype == torch.float32 else dtype == torch.bfloat16 and cpu_has_bf16()
    large = [each for each in weights if each.ndim == 2 and each.numel() >= _LEAST_PACKED and has_kernel]
    return large if sum(weight.numel() for weight in large) * dtype.itemsize <= room else []


def pack_weights(weights: Iterable[Tensor], dtype: torch.dtype, room: float) -> None:
    """Have a CPU's products in `dtype` use packed copies of the matrices that `choose_packed` returns."""
    # PyTorch does not count the changes of a tensor that was made in inference mode.
    tracked = (weight for weight in weights if is_real_on_cpu(weight) and not weight.is_inference())
    for weight in choose_packed(tracked, dtype, room):
        weight.__class__, vars(weight)["packed"] = PackedParameter, _PackedCopy(dtype)


def is_packed(weight: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `packed_linear` can multiply inputs of this dtype by the weight."""
    copy = vars(weight).get("packed") if type(weight) is PackedParameter and is_real_on_cpu(weight) else None
    return copy is not None and copy.dtype == dtype


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with the weight's packed copy, and without a gradient."""
    return onednn_linear(x, vars(weight)["packed"].of(weight), bias)
