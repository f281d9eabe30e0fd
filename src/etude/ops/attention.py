"""Scaled dot-product attention."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from etude.ops.dispatch import eager_on_cpu
from etude.ops.tiled_attention import attend_in_tiles, bands_of

# With fewer, tiles skip too little. With more, the fused kernel skips too, and the weights would fill memory.
_KEYS_WORTH_TILES = range(256, 513)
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
    needed = p > 0 or (bias is not None and bias.requires_grad)  # PyTorch's fused kernel has neither
    if eager_on_cpu(queries) and (needed or (values.requires_grad and keys.size(2) in _KEYS_WORTH_TILES)):
        if bias is not None:
            bias = bias[(None,) * (4 - bias.ndim)]
        bands = bands_of(queries.size(2), keys.size(2), bias, causal)
        if needed or len(bands) > 1:
            if groups > 1:
                keys, values = keys.repeat_interleave(groups, dim=1), values.repeat_interleave(groups, dim=1)
            return attend_in_tiles(queries, keys, values, bias, bands, causal, p)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (queries, keys, values))
    if p > 0 and not queries.is_cpu and not needs_gradient:
        # As in a frozen block. PyTorch would take MPS's kernel for inference, which refuses dropout.
        return _attend_unfused(queries, keys, values, bias, causal, p)
    return F.scaled_dot_product_attention(
        queries, keys, values, bias, dropout_p=p, is_causal=causal, enable_gqa=groups > 1
    )


def _attend_unfused(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool, p: float
) -> Tensor:
    """Attention by plain operations, which every device has."""
    groups = queries.size(1) // keys.size(1)
    keys, values = keys.repeat_interleave(groups, dim=1), values.repeat_interleave(groups, dim=1)
    scores = (queries * queries.size(3) ** -0.5) @ keys.mT  # [rows, heads, queries, keys]
    if causal:
        bias = torch.full(scores.shape[2:], -torch.inf, device=scores.device).triu(1)
    weights = (scores if bias is None else scores + bias).softmax(dim=3, dtype=torch.float32)
    return F.dropout(weights, p).to(values.dtype) @ values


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
