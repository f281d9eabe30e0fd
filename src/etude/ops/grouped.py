"""Grouped products: each of a stack of matrices times its own run of rows, as a mixture of experts needs.

One kernel makes them all, and reads where the runs end on the device, so the host does not wait. Where it
does not apply, they are a loop, which needs the runs' sizes on the host.
"""

from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import fake_pass, kernel_works
from etude.ops.linear import linear
from etude.ops.storage import is_nf4

_KERNEL_ARCHITECTURES = (9, 10)  # Hopper and Blackwell. On others PyTorch loops, and waits in every product.
_MAX_GROUPS = 1023
_SIZE_MULTIPLE = 8  # a row of each factor must be a multiple of 16 bytes


class Groups:
    """Divides rows into consecutive runs. These cover all rows, since the kernel leaves others unwritten."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        self.ends = ends  # [groups] of int32, on the device of the rows
        self.rows = rows

    @classmethod
    def of(cls, sizes: list[int], device: torch.device) -> "Groups":
        """Make runs whose sizes the host knows."""
        ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32)
        groups = cls(ends.to(device, non_blocking=device.type == "cuda"), sum(sizes))
        groups.sizes = sizes
        return groups

    @cached_property
    def sizes(self) -> list[int]:
        """The number of rows in each run. If the host does not know them yet, it waits for the device."""
        return [end - start for start, end in pairwise([0, *self.ends[:-1].tolist(), self.rows])]


def has_grouped_kernel(device: torch.device) -> bool:
    """Return whether the kernel applies: under bf16 autocast, on the cards that PyTorch has it for."""
    kind = device.type
    if not (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16):
        return False
    fake = fake_pass.get()
    return _grouped_works(device) if fake is None else not fake.for_cpu


def grouped_linear(x: Tensor, weights: Tensor, biases: Tensor | None, groups: Groups) -> Tensor:
    """Apply [groups, outputs, inputs] of `weights`, in any format, and any biases, each to its run of `x`.

    A group without rows gets gradients of zero, so that all ranks have gradients for the same weights.
    """
    if not _suits_kernel(x, weights):
        each = [None] * len(weights) if biases is None else biases.unbind()
        return torch.cat(list(map(linear, x.split(groups.sizes), weights.unbind(), each)))
    weights = weights.bfloat16() if weights.requires_grad else weights
    product = _GroupedProduct.apply(x.bfloat16().contiguous(), weights, groups.ends)
    return product if biases is None else add_biases(product, biases, groups)


def add_biases(x: Tensor, biases: Tensor, groups: Groups) -> Tensor:
    """Add each of [groups, outputs] of biases to its run of `x`."""
    if not has_grouped_kernel(x.device):
        return torch.cat(list(map(torch.add, x.split(groups.sizes), biases.to(x.dtype).unbind())))
    # As a product, since the gradient of a look-up would add up in bf16, and in no fixed order.
    rows = torch.arange(len(x), device=x.device)[:, None]
    is_member = (rows >= F.pad(groups.ends[:-1], (1, 0))) & (rows < groups.ends)
    return torch.addmm(x, is_member.to(x.dtype), biases)


def _suits_kernel(x: Tensor, weights: Tensor) -> bool:
    if is_nf4(weights) or not (x.numel() and weights.numel()) or len(weights) > _MAX_GROUPS:
        return False
    return not any(size % _SIZE_MULTIPLE for size in weights.shape[1:]) and has_grouped_kernel(x.device)


class _GroupedProduct(torch.autograd.Function):
    """Saves the weights as they are stored, so a frozen stack in another dtype leaves no copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights, ends)
        return F.grouped_mm(x, weights.bfloat16().contiguous().mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weights, ends = ctx.saved_tensors
        grad, grad_x = grad.contiguous(), None  # only with whole rows may a run have any size
        if ctx.needs_input_grad[0]:
            grad_x = F.grouped_mm(grad, weights.bfloat16().contiguous(), offs=ends)
        return grad_x, None if x is None else _weight_gradient(grad, x, ends), None


def _weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Return [groups, outputs, inputs]. On some cards the kernel writes nothing for a group without rows."""
    is_empty = ends == F.pad(ends[:-1], (1, 0))
    return F.grouped_mm(grad.T, x, offs=ends).masked_fill_(is_empty[:, None, None], 0)


@cache
def _grouped_works(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device)[0] in _KERNEL_ARCHITECTURES
        and kernel_works("The grouped product for experts", device, _grouped_trial)
    )


def _grouped_trial(values: Tensor) -> tuple[Tensor, Tensor]:
    """Make the three products of a step, over runs of odd sizes, of which one is empty."""
    x, weights = values[:256].view(16, 16).bfloat16(), values[256:].view(3, 16, 16).bfloat16()
    groups = Groups.of([5, 0, 11], values.device)
    tuned = [F.grouped_mm(x, factor, offs=groups.ends) for factor in (weights.mT, weights)]
    tuned += _weight_gradient(x, x, groups.ends).unbind()
    runs, wide = x.float().split(groups.sizes), weights.float()
    plain = [run @ matrix for factor in (wide.mT, wide) for run, matrix in zip(runs, factor, strict=True)]
    return torch.cat(tuned), torch.cat([*plain, *(run.T @ run for run in runs)])
