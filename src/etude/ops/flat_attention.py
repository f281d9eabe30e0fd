"""Attention within runs of flat tokens, by FlashAttention's variable-length kernel. It needs no mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
