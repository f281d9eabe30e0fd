"""The linear layer, for a weight in any format, with faster paths on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from etude.ops.dispatch import eager_on_cpu
from etude.ops.matmul import add_product, is_packed, matmul, packed_linear, suits_onednn
from etude.ops.storage import full_shape, is_compact, rows_to_widen, widen

_FEW_ROWS, _SOME_ROWS, _MANY_ROWS = 4, 12, 48  # where the method changes
_OUTPUT_BLOCK = 32
_WIDENED_PER_THREAD = 2**19  # values: few enough to be read back from the core's cache


def for_products(x: Tensor) -> Tensor:
    """Return `x` as autocast would give it to a product. Cast once, it serves several, and is saved once."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with a weight in any format. A widened copy lives no longer than its product."""
    x, with_gradient = for_products(x), torch.is_grad_enabled()
    is_widened = is_compact(weight) and weight.dtype != x.dtype and not weight.requires_grad
    if is_widened or is_packed(weight, x.dtype) or suits_onednn(x, len(weight)):
        return (_Linear.apply if with_gradient else _project)(x, weight, _as(bias, x.dtype))
    if not with_gradient and eager_on_cpu(x) and x.dtype == weight.dtype == torch.float32:
        return _project(x, weight, bias)
    return F.linear(x, weight.to(x.dtype) if is_compact(weight) else weight, bias)


def _as(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if bias is None else bias.to(dtype)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute the layer's output, without a gradient."""
    if x.ndim != 2:
        return _project(x.reshape(-1, x.size(-1)), weight, bias).view(*x.shape[:-1], len(weight))
    if len(x) and is_packed(weight, x.dtype):
        return packed_linear(x, weight, bias)
    has_few_rows = eager_on_cpu(x) and 0 < len(x) <= _MANY_ROWS
    rows = len(weight)
    if weight.dtype != x.dtype:
        rows = _rows_in_cache(weight) if has_few_rows else rows_to_widen(weight)

    def project(part: Tensor, bias: Tensor | None) -> Tensor:
        part = widen(part, x.dtype)
        if has_few_rows and x.itemsize > 2 and (len(x) <= _SOME_ROWS or not suits_onednn(x, len(part))):
            return _project_few_rows(x, part, bias)
        return matmul(x, part.T, bias)

    if len(weight) <= rows:
        return project(weight, bias)
    product = x.new_empty(len(x), len(weight))
    for start in range(0, len(weight), rows):
        product[:, start : start + rows] = project(weight[start : start + rows], None)
    return product if bias is None else product.add_(bias)


def _rows_in_cache(weight: Tensor) -> int:
    """Return how many rows to widen at once so that only the small format is read from memory."""
    values = _WIDENED_PER_THREAD * torch.get_num_threads()
    return max(1, values // full_shape(weight)[1] // _OUTPUT_BLOCK) * _OUTPUT_BLOCK


def _project_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Project a few rows. Their cost is that of reading the weight, which MKL would do several times."""
    rows = x.shape[0]
    if rows == 1 and bias is not None:
        return torch.addmv(bias, weight, x[0])[None]
    if rows < _FEW_ROWS:
        return F.linear(x, weight, bias)
    if rows > _SOME_ROWS:
        product = (weight @ x.T).T.contiguous()
    else:  # a block of outputs at a time stays in the cache
        blocks, rest = divmod(len(weight), _OUTPUT_BLOCK)
        stacked = weight[: blocks * _OUTPUT_BLOCK].view(blocks, _OUTPUT_BLOCK, weight.size(1))
        product = torch.bmm(x.expand(blocks, -1, -1), stacked.mT).transpose(0, 1).flatten(1)
        product = torch.cat([product, F.linear(x, weight[-rest:])], dim=1) if rest else product
    return product if bias is None else product.add_(bias)


class _Linear(torch.autograd.Function):
    """Saves the weight as it is stored, and widens it again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # Autograd lets nothing overwrite a view, which is what more than two dimensions give.
        return _project(x, weight, bias).contiguous().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (x, weight), grad_x, grad_weight = ctx.saved_tensors, None, None
        flat = grad.reshape(-1, len(weight))
        if ctx.needs_input_grad[0]:
            rows = len(weight) if weight.dtype == grad.dtype else rows_to_widen(weight)
            for grads, part in zip(flat.split(rows, dim=1), weight.split(rows), strict=True):
                grad_x = add_product(grad_x, grads, widen(part, grad.dtype))
            assert grad_x is not None
            grad_x = grad_x.reshape(*grad.shape[:-1], grad_x.size(1))
        if ctx.needs_input_grad[1]:
            grad_weight = matmul(flat.T, x.reshape(-1, x.size(-1))).contiguous()
        return grad_x, grad_weight, flat.sum(dim=0) if ctx.needs_input_grad[2] else None


def add_low_rank(output: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Add LoRA's product, `scale * x @ down.T @ up.T`, to the fresh `output` of a layer, in place."""
    return _LowRank.apply(output, x.to(output.dtype), down, up, scale)


class _LowRank(torch.autograd.Function):
    """One node in place of a dozen, which for matrices so thin cost more than the products do."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        inner = matmul(x, down.to(x.dtype).T).mul_(scale)
        ctx.save_for_backward(x, inner, down, up)
        ctx.mark_dirty(output)
        ctx.scale = scale
        return output.addmm_(inner, up.to(x.dtype).T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, inner, down, up = ctx.saved_tensors
        grad_inner = matmul(grad, up.to(x.dtype)).mul_(ctx.scale)
        grad_x = matmul(grad_inner, down.to(x.dtype)) if ctx.needs_input_grad[1] else None
        return grad, grad_x, matmul(grad_inner.T, x), matmul(inner.T, grad).T, None
