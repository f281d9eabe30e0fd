"""Scaled dot-product attention."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from etude.ops.dispatch import eager_on_cpu
from etude.ops.dropout import dropout

_FOR_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool, p: float
) -> Tensor:
    """All are [rows, heads, width, head_dim]; keys and values may have fewer heads.

    `bias` is added to the scores and leaves each query some key. If given, it alone decides who is seen.
    """
    causal = causal and bias is None and queries.size(2) > 1  # one query alone is the last
    groups = queries.size(1) // keys.size(1)
    if queries.is_cuda:
        return _attend_on_cuda(queries, keys, values, bias, causal, p)
    if not (p and eager_on_cpu(queries)):
        return F.scaled_dot_product_attention(
            queries, keys, values, bias, dropout_p=p, is_causal=causal, enable_gqa=groups > 1
        )
    # With dropout PyTorch leaves its fused CPU kernel anyway, and then draws the mask slowly.
    if groups > 1:
        keys, values = keys.repeat_interleave(groups, dim=1), values.repeat_interleave(groups, dim=1)
    scores = (queries * queries.size(-1) ** -0.5) @ keys.mT
    if causal:
        bias = torch.full(scores.shape[-2:], -torch.inf).triu_(1)
    if bias is not None:
        scores += bias
    return dropout(scores.softmax(dim=-1), p) @ values


def _attend_on_cuda(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool, p: float
) -> Tensor:
    groups = queries.size(1) // keys.size(1)
    # The kernel for masks and for fp32 takes no groups, and the last resort keeps every score.
    if groups > 1 and (bias is not None or values.dtype == torch.float32) and queries.size(2) > 1:
        keys, values, groups = keys.repeat_interleave(groups, 1), values.repeat_interleave(groups, 1), 1
    # cuDNN's is the fastest, but is built anew for each shape, which only training on full rows repays.
    few_shapes = bias is None and torch.is_grad_enabled()
    with nullcontext() if few_shapes else sdpa_kernel(_FOR_ANY_SHAPE):
        return F.scaled_dot_product_attention(
            queries, keys, values, bias, dropout_p=p, is_causal=causal, enable_gqa=groups > 1
        )
