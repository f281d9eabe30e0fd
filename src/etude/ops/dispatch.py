"""When a tuned kernel applies."""

import warnings
from functools import cache

import torch
from torch import Tensor


def eager_on_cpu(x: Tensor) -> bool:
    """Accelerators have fused kernels of their own, and the compiler does best with plain operations."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


@cache
def has_triton(device: torch.device) -> bool:
    """Found by trying: some builds of PyTorch lack it, and it needs a C compiler and Python's headers."""
    if device.type != "cuda":
        return False
    logits, targets = torch.zeros(1, 64, device=device), torch.zeros(1, dtype=torch.long, device=device)
    try:
        from etude.ops.softmax_kernel import softmax_loss_

        softmax_loss_(logits, None, targets, 64, logits.new_empty(1))
    except Exception as error:
        warnings.warn(f"Triton does not work here, so the loss takes a slower way: {error}", stacklevel=1)
        return False
    return True
