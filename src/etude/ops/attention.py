"""Scaled dot-product attention: `attend` for padded rows, and `attend_varlen` for flat tokens on a GPU.

On a CPU, `attend` may work in tiles of some heads and some queries, which stay in the cache. PyTorch's fused
kernel multiplies keys that no query of a block sees, and has no dropout. The tiles leave those keys out, and
keep the attention weights for the backward pass, where that kernel computes them again.
"""

from contextlib import nullcontext
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from etude.ops.dispatch import eager_on_cpu, fake_pass, kernel_works
from etude.ops.layers import DropoutMasks

BLOCK = 64  # queries: fewer would skip more keys, in less efficient products
_TILE_ELEMENTS = 2**19
# With fewer keys, tiles skip too little. With more, the fused kernel skips too, and weights fill memory.
_KEYS_WORTH_TILES = range(256, 513)
_FOR_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_HEAD_DIM = 192  # beyond it, some cards have no backward pass for the variable-length kernel
_HEAD_MULTIPLE = 8


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None = None,
) -> Tensor:
    """Attend over padded rows of [rows, heads, width, head_dim]. Keys and values may have fewer heads.

    `bias` is added to the scores, and must leave each query some key. If given, it alone decides who is seen.
    The scores are multiplied by `scale`, which by default is one over the square root of `head_dim`.
    """
    scale = queries.size(3) ** -0.5 if scale is None else scale
    causal = causal and bias is None and queries.size(2) > 1  # one query alone is the last
    groups = queries.size(1) // keys.size(1)
    if groups > 1 and queries.size(2) == 1 and (bias is None or bias.shape[-3:-1] == (1, 1)):
        # As the queries of one head, those that share keys read them once.
        together = queries.reshape(len(queries), keys.size(1), groups, -1)
        return attend(together, keys, values, bias, False, dropout, scale).reshape(*queries.shape[:3], -1)
    if queries.is_cuda:
        return _attend_on_cuda(queries, keys, values, bias, causal, dropout, scale)
    needed = dropout > 0 or (bias is not None and bias.requires_grad)  # PyTorch's fused kernel has neither
    trains = eager_on_cpu(queries) and values.requires_grad
    # The fused kernel's backward pass is three times as slow in bf16, unless the rows are long.
    needed |= trains and values.dtype == torch.bfloat16 and keys.size(2) <= _KEYS_WORTH_TILES[-1]
    if eager_on_cpu(queries) and (needed or (trains and keys.size(2) in _KEYS_WORTH_TILES)):
        if bias is not None:
            bias = bias[(None,) * (4 - bias.ndim)]
        bands = split_into_bands(queries.size(2), keys.size(2), bias, causal)
        if needed or len(bands) > 1:
            if groups > 1:
                keys, values = keys.repeat_interleave(groups, dim=1), values.repeat_interleave(groups, dim=1)
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
            if bias is not None:
                bias = bias.expand(len(queries), -1, queries.size(2), -1)
            masks = DropoutMasks(dropout) if dropout else None
            with torch.autocast("cpu", enabled=False):
                return _TiledAttention.apply(queries, keys, values, bias, bands, causal, masks, scale)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (queries, keys, values))
    if dropout > 0 and not queries.is_cpu and not needs_gradient:
        # As in a frozen block. PyTorch would take MPS's kernel for inference, which refuses dropout.
        return _attend_unfused(queries, keys, values, bias, causal, dropout, scale)
    return F.scaled_dot_product_attention(
        queries, keys, values, bias, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=groups > 1
    )


def _attend_unfused(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
) -> Tensor:
    """Attend by plain operations, which every device has."""
    groups = queries.size(1) // keys.size(1)
    keys, values = keys.repeat_interleave(groups, dim=1), values.repeat_interleave(groups, dim=1)
    scores = (queries * scale) @ keys.mT  # [rows, heads, queries, keys]
    if causal:
        bias = torch.full(scores.shape[2:], -torch.inf, device=scores.device).triu(1)
    weights = (scores if bias is None else scores + bias).softmax(dim=3, dtype=torch.float32)
    return F.dropout(weights, dropout).to(values.dtype) @ values


def _attend_on_cuda(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
) -> Tensor:
    groups = queries.size(1) // keys.size(1)
    # The kernel for masks and for fp32 takes no groups, and the last resort keeps every score.
    if groups > 1 and (bias is not None or values.dtype == torch.float32):
        keys, values, groups = keys.repeat_interleave(groups, 1), values.repeat_interleave(groups, 1), 1
    # cuDNN's is the fastest, but is built anew for each shape, which only training on full rows repays.
    few_shapes = bias is None and torch.is_grad_enabled()
    with nullcontext() if few_shapes else sdpa_kernel(_FOR_ANY_SHAPE):
        return F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            bias,
            dropout_p=dropout,
            is_causal=causal,
            scale=scale,
            enable_gqa=groups > 1,
        )


def has_varlen_kernel(
    device: torch.device, head_dim: int, windowed: bool = False, continued: bool = False
) -> bool:
    """Return whether `attend_varlen` applies: under 16-bit autocast, on NVIDIA cards from Ampere on.

    Runs are `continued` if they have more keys than queries.
    """
    return (
        device.type == "cuda"
        and head_dim <= _MAX_HEAD_DIM
        and torch.is_autocast_enabled("cuda")
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and _varlen_works(device, windowed, continued)
    )


def attend_varlen(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    longest: int,
    causal: bool,
    dropout: float,
    scale: float | None = None,
    window: int | None = None,
    key_runs: tuple[Tensor, int] | None = None,
) -> Tensor:
    """Attend within each run of flat tokens, by FlashAttention's variable-length kernel, with no mask.

    All are [tokens, heads, head_dim], and keys and values may have fewer heads. `bounds` is [runs + 1] of
    int32: where each run begins and the last ends. No run is longer than `longest`. With a `window`, a query
    sees only the keys that are fewer than that many tokens away. `key_runs` are the keys' own `bounds` and
    `longest`, if a run's queries are only its last tokens.
    """
    key_bounds, most_keys = key_runs or (bounds, longest)
    head_dim, parts = queries.size(2), [x.to(values.dtype) for x in (queries, keys, values)]
    if spare := -head_dim % _HEAD_MULTIPLE:
        parts = [F.pad(x, (0, spare)) for x in parts]
    options: dict[str, float] = {"scale": head_dim**-0.5 if scale is None else scale}
    if window is not None:
        options |= {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
    # The public `varlen_attn` calls this too, but offers no dropout.
    mixed = torch.ops.aten._flash_attention_forward(
        *parts, bounds, key_bounds, longest, most_keys, dropout, causal, False, **options
    )[0]
    return mixed[..., :head_dim] if spare else mixed


@cache
def _varlen_works(device: torch.device, windowed: bool, continued: bool) -> bool:
    """Try the kernel, since it is not among PyTorch's public names and a release may change it."""
    kernel = "Variable-length attention" + (" with a window" if windowed else "")
    kernel += " after earlier keys" if continued else ""
    return kernel_works(
        kernel, device, partial(_varlen_trial, 7 if windowed else None, 3 if continued else 0)
    )


def _varlen_trial(window: int | None, skipped: int, values: Tensor) -> tuple[Tensor, Tensor]:
    """Attend within two runs. The first `skipped` tokens of the first have keys, but no queries."""
    x, bounds = values.view(32, 2, 16), torch.tensor([0, 5, 32], dtype=torch.int32, device=values.device)
    seen = torch.ones(32, 32, dtype=torch.bool, device=values.device).tril().triu(1 - (window or 32))
    seen[5:, :5] = False
    by_head = x.transpose(0, 1)
    plain = F.scaled_dot_product_attention(by_head, by_head, by_head, seen).transpose(0, 1)
    x, query_bounds = x.half(), (bounds - skipped).clamp_min(0)
    mixed = attend_varlen(x[skipped:], x, x, query_bounds, 27, True, 0.0, None, window, (bounds, 27))
    return mixed, plain[skipped:]


class Band(NamedTuple):
    """A slice of the queries, none of which sees any but the first `keys` keys."""

    queries: slice
    keys: int


def split_into_bands(queries: int, keys: int, bias: Tensor | None, causal: bool) -> list[Band]:
    """Cut the queries into blocks, and join neighbouring blocks that need the same keys."""
    bands, start = [], 0
    for needed, blocks in groupby(_keys_needed(queries, keys, bias, causal)):
        stop = start + BLOCK * len(list(blocks))
        bands.append(Band(slice(start, stop), needed))
        start = stop
    return bands


def _keys_needed(queries: int, keys: int, bias: Tensor | None, causal: bool) -> list[int]:
    """For each block of queries, count the keys up to the last that it sees in any row or head."""
    starts = range(0, queries, BLOCK)
    if bias is None or len(starts) == 1:
        return [min(start + BLOCK, queries, keys) if causal else keys for start in starts]
    seen = (bias.detach().amax(dim=(0, 1)) != -torch.inf).expand(queries, keys)  # a NaN must get through
    by_query = (seen * torch.arange(1, keys + 1)).amax(dim=1).tolist()
    needed, fake = [max(by_query[start : start + BLOCK]) for start in starts], fake_pass.get()
    if fake and not all(needed):  # the bias is fake, so take all that the model may see, XL memory included
        needed = _keys_needed(queries, keys, None, fake.causal)
        return [count + keys - needed[-1] for count in needed]
    return needed


class _TiledAttention(torch.autograd.Function):
    """Attends on a CPU a band at a time. `bias` is [rows, heads or 1, queries, keys]."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor | None,
        bands: list[Band],
        causal: bool,
        masks: DropoutMasks | None,
        scale: float,
    ) -> Tensor:
        rows, heads, width, _ = queries.shape
        largest = max(len(range(width)[band.queries]) * band.keys for band in bands)
        at_once = max(1, _TILE_ELEMENTS // (heads * largest))
        ctx.groups = [slice(start, start + at_once) for start in range(0, rows, at_once)]
        ctx.bands, ctx.score_scale, ctx.dropout_scale = bands, scale, masks.scale if masks else 1.0
        ctx.shapes = queries.shape, keys.shape, values.shape, None if bias is None else bias.shape
        future = torch.full((width, keys.size(2)), -torch.inf).triu_(1) if causal else None
        mixed, saved = _empty_by_token(values, (rows, heads, width, values.size(3))), list[Any]()
        exact = torch.promote_types(values.dtype, torch.float32)
        for group in ctx.groups:
            own_queries, own_keys, own_values = (x[group].flatten(0, 1) for x in (queries, keys, values))
            saved += own_queries, own_keys, own_values
            # A key's bias can make scores large, and in 16 bits their differences would then be lost.
            own_queries, own_keys = own_queries.to(exact), own_keys.to(exact)
            for some, end in bands:
                weights = _bmm(own_queries[:, some], own_keys[:, :end].mT, ctx.score_scale)
                if future is not None:
                    weights[:, :, some.start :] += future[some, some.start : end]
                if bias is not None:
                    weights.unflatten(0, (-1, heads)).add_(bias[group, :, some, :end])
                weights = torch.softmax(weights, dim=2, out=weights).to(values.dtype)
                keep = masks.draw(weights.shape) if masks else None
                saved += weights, keep
                if keep is not None:
                    weights = keep.to(weights.dtype).mul_(weights)
                _store(mixed[group, :, some], _bmm(weights, own_values[:, :end], ctx.dropout_scale))
        ctx.save_for_backward(*saved)  # for each group its three inputs, then each band's weights and mask
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_queries, grad_keys, grad_values = (_empty_by_token(grad, shape) for shape in ctx.shapes[:3])
        grad_bias = grad.new_zeros(ctx.shapes[3]) if ctx.needs_input_grad[3] else None
        saved, scale = iter(ctx.saved_tensors), ctx.score_scale * ctx.dropout_scale
        for group in ctx.groups:
            queries, keys, values, own_grad = next(saved), next(saved), next(saved), grad[group].flatten(0, 1)
            tiles = [(band, next(saved), next(saved)) for band in ctx.bands]
            tiles.sort(key=lambda tile: -tile[0].keys)  # the widest sets the keys' gradients, and others add
            grad_keys[group, :, tiles[0][0].keys :] = grad_values[group, :, tiles[0][0].keys :] = 0
            for index, ((some, end), weights, keep) in enumerate(tiles):
                grad_mixed, dropped, adding = own_grad[:, some], weights, index > 0
                grads = torch.bmm(grad_mixed, values[:, :end].mT)  # of the weights, and then of the scores
                if keep is not None:
                    dropped = keep.to(weights.dtype)
                    grads *= dropped
                    dropped *= weights
                _store(grad_values[group, :, :end], _bmm(dropped.mT, grad_mixed, ctx.dropout_scale), adding)
                torch.ops.aten._softmax_backward_data(grads, weights, 2, grads.dtype, grad_input=grads)
                _store(grad_queries[group, :, some], _bmm(grads, keys[:, :end], scale))
                _store(grad_keys[group, :, :end], _bmm(grads.mT, queries[:, some], scale), adding)
                if grad_bias is not None:
                    part, by_row = grad_bias[group, :, some, :end], grads.unflatten(0, (-1, grad.size(1)))
                    part.add_(by_row.sum_to_size(part.shape), alpha=ctx.dropout_scale)
        return grad_queries, grad_keys, grad_values, grad_bias, None, None, None, None


def _empty_by_token(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Allocate [rows, heads, width, head_dim] in the flat tokens' memory order, so that no copy follows."""
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=like.dtype)


def _bmm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    result = left.new_empty(len(left), left.size(1), right.size(2))
    return result.baddbmm_(left, right, beta=0, alpha=scale)


def _store(target: Tensor, tile: Tensor, adding: bool = False) -> None:
    (target.add_ if adding else target.copy_)(tile.view(target.shape))
