"""Attention within runs of flat tokens, by FlashAttention's variable-length kernel. It needs no mask."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.dispatch import agrees

_WIDEST_HEAD = 192  # beyond it, some cards have no backward pass
_HEAD_MULTIPLE = 8


def attends_flat(device: torch.device, head_dim: int) -> bool:
    """Whether the kernel applies: under 16-bit autocast, on NVIDIA cards from Ampere on."""
    return (
        device.type == "cuda"
        and head_dim <= _WIDEST_HEAD
        and torch.is_autocast_enabled("cuda")
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and _works(device)
    )


def attend_flat(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, longest: int, causal: bool, p: float
) -> Tensor:
    """All are [tokens, heads, head_dim]; keys and values may have fewer heads.

    bounds: [runs + 1] of int32, where each run begins and the last ends. None is longer than `longest`.
    """
    head_dim, parts = queries.size(2), [x.to(values.dtype) for x in (queries, keys, values)]
    if spare := -head_dim % _HEAD_MULTIPLE:
        parts = [F.pad(x, (0, spare)) for x in parts]
    # The public `varlen_attn` calls this too, but offers no dropout.
    mixed = torch.ops.aten._flash_attention_forward(
        *parts, bounds, bounds, longest, longest, p, causal, False, scale=head_dim**-0.5
    )[0]
    return mixed[..., :head_dim] if spare else mixed


@cache
def _works(device: torch.device) -> bool:
    """The kernel is not among PyTorch's public names, so a release may change it."""
    return agrees("Variable-length attention", device, _trial)


def _trial(values: Tensor) -> tuple[Tensor, Tensor]:
    x, bounds = values.view(32, 2, 16), torch.tensor([0, 5, 32], dtype=torch.int32, device=values.device)
    runs = (run.transpose(0, 1) for run in x.split([5, 27]))
    plain = torch.cat([F.scaled_dot_product_attention(run, run, run, is_causal=True) for run in runs], dim=1)
    return attend_flat(x.half(), x.half(), x.half(), bounds, 27, True, 0.0), plain.transpose(0, 1)
