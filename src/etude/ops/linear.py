"""A linear layer on a CPU. On the few rows that generation has, the cost is that of reading the weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import eager_on_cpu

_FEW, _SOME, _MANY = 4, 12, 48
_BLOCK = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a handful of rows the CPU's matrix library goes over the whole weight several times."""
    rows = x.shape[0]
    if not (eager_on_cpu(x) and x.ndim == 2):
        return F.linear(x, weight, bias)
    if bias is not None and rows > _MANY and not torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight).add_(bias)  # the product hides the wait for fresh memory; a copy does not
    if torch.is_grad_enabled():
        return F.linear(x, weight, bias)
    if rows == 1 and bias is not None and not torch.is_autocast_enabled("cpu"):  # which passes addmv by
        return torch.addmv(bias, weight, x[0])[None]
    if not _FEW <= rows <= _MANY:
        return F.linear(x, weight, bias)
    if rows > _SOME:
        product = (weight @ x.T).T.contiguous()
    else:  # a block of outputs at a time stays in the cache
        blocks, rest = divmod(len(weight), _BLOCK)
        stacked = weight[: blocks * _BLOCK].view(blocks, _BLOCK, weight.size(1))
        product = torch.bmm(x.expand(blocks, -1, -1), stacked.mT).transpose(0, 1).flatten(1)
        product = torch.cat([product, F.linear(x, weight[-rest:])], dim=1) if rest else product
    return product if bias is None else product.add_(bias)
