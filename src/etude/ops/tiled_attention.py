"""Attention on a CPU, in tiles of some heads and some queries that stay in the cache.

PyTorch's fused kernel multiplies keys that no query of a block sees, and has no dropout. This leaves
those keys out. It keeps the weights for the backward pass, where that kernel computes them again.
"""

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.ops.dropout import Masks

BLOCK = 64  # queries: fewer would skip more keys, in less efficient products
_TILE_ELEMENTS = 2**19


class Band(NamedTuple):
    """Some queries, which see no key from `keys` on."""

    queries: slice
    keys: int


def bands_of(queries: int, keys: int, bias: Tensor | None, causal: bool) -> list[Band]:
    """Blocks of queries, with neighbours joined where they need the same keys."""
    bands, start = [], 0
    for needed, blocks in groupby(_keys_needed(queries, keys, bias, causal)):
        stop = start + BLOCK * len(list(blocks))
        bands.append(Band(slice(start, stop), needed))
        start = stop
    return bands


def _keys_needed(queries: int, keys: int, bias: Tensor | None, causal: bool) -> list[int]:
    """For each block of queries: the count up to the last key that one of them sees, in any row or head."""
    starts = range(0, queries, BLOCK)
    if bias is None or len(starts) == 1:
        return [min(start + BLOCK, queries, keys) if causal else keys for start in starts]
    seen = (bias.detach().amax(dim=(0, 1)) != -torch.inf).expand(queries, keys)  # a NaN must get through
    by_query = (seen * torch.arange(1, keys + 1)).amax(dim=1).tolist()
    return [max(by_query[start : start + BLOCK]) for start in starts]


def attend_in_tiles(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    bands: list[Band],
    causal: bool,
    p: float,
) -> Tensor:
    """All are [rows, heads, width, head_dim], and `bias` is [rows or 1, heads or 1, queries, keys]."""
    queries, keys = queries.to(values.dtype), keys.to(values.dtype)
    if bias is not None:
        bias = bias.expand(len(queries), -1, queries.size(2), -1)
    with torch.autocast("cpu", enabled=False):
        return _Tiled.apply(queries, keys, values, bias, bands, causal, Masks(p) if p else None)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor | None,
        bands: list[Band],
        causal: bool,
        masks: Masks | None,
    ) -> Tensor:
        rows, heads, width, head_dim = queries.shape
        largest = max(len(range(width)[band.queries]) * band.keys for band in bands)
        at_once = max(1, _TILE_ELEMENTS // (heads * largest))
        ctx.groups = [slice(start, start + at_once) for start in range(0, rows, at_once)]
        ctx.bands, ctx.sharpness, ctx.gain = bands, head_dim**-0.5, masks.scale if masks else 1.0
        ctx.shapes = queries.shape, keys.shape, values.shape, None if bias is None else bias.shape
        future = torch.full((width, keys.size(2)), -torch.inf).triu_(1) if causal else None
        mixed, kept = _by_token(values, (rows, heads, width, values.size(3))), list[Any]()
        for group in ctx.groups:
            own_queries, own_keys, own_values = (x[group].flatten(0, 1) for x in (queries, keys, values))
            kept += own_queries, own_keys, own_values
            for asking, end in bands:
                weights = _product(own_queries[:, asking], own_keys[:, :end].mT, ctx.sharpness)
                if future is not None:
                    weights[:, :, asking.start :] += future[asking, asking.start : end]
                if bias is not None:
                    weights.unflatten(0, (-1, heads)).add_(bias[group, :, asking, :end])
                torch.softmax(weights, dim=2, out=weights)
                keep = masks.draw(weights.shape) if masks else None
                kept += weights, keep
                if keep is not None:
                    weights = keep.to(weights.dtype).mul_(weights)
                _put(mixed[group, :, asking], _product(weights, own_values[:, :end], ctx.gain))
        ctx.save_for_backward(*kept)  # for each group its three inputs, then each band's weights and mask
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_queries, grad_keys, grad_values = (_by_token(grad, shape) for shape in ctx.shapes[:3])
        grad_bias = grad.new_zeros(ctx.shapes[3]) if ctx.needs_input_grad[3] else None
        kept, both = iter(ctx.saved_tensors), ctx.sharpness * ctx.gain
        for group in ctx.groups:
            queries, keys, values, own_grad = next(kept), next(kept), next(kept), grad[group].flatten(0, 1)
            tiles = [(band, next(kept), next(kept)) for band in ctx.bands]
            tiles.sort(key=lambda tile: -tile[0].keys)  # the widest sets the keys' gradients, and others add
            grad_keys[group, :, tiles[0][0].keys :] = grad_values[group, :, tiles[0][0].keys :] = 0
            for index, ((asking, end), weights, keep) in enumerate(tiles):
                slopes, used = torch.bmm(own_grad[:, asking], values[:, :end].mT), weights
                if keep is not None:
                    slopes *= (used := keep.to(weights.dtype))
                    used *= weights
                _put(grad_values[group, :, :end], _product(used.mT, own_grad[:, asking], ctx.gain), index > 0)
                torch.ops.aten._softmax_backward_data(slopes, weights, 2, slopes.dtype, grad_input=slopes)
                _put(grad_queries[group, :, asking], _product(slopes, keys[:, :end], both))
                _put(grad_keys[group, :, :end], _product(slopes.mT, queries[:, asking], both), index > 0)
                if grad_bias is not None:
                    part, by_row = grad_bias[group, :, asking, :end], slopes.unflatten(0, (-1, grad.size(1)))
                    part.add_(by_row.sum_to_size(part.shape), alpha=ctx.gain)
        return grad_queries, grad_keys, grad_values, grad_bias, None, None, None


def _by_token(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """[rows, heads, width, head_dim], laid out as the flat tokens are, so that no copy follows."""
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=like.dtype)


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    result = left.new_empty(len(left), left.size(1), right.size(2))
    return result.baddbmm_(left, right, beta=0, alpha=scale)


def _put(place: Tensor, tile: Tensor, adding: bool = False) -> None:
    (place.add_ if adding else place.copy_)(tile.view(place.shape))
