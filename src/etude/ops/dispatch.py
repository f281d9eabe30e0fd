"""When a tuned kernel applies."""

import torch
from torch import Tensor


def eager_on_cpu(x: Tensor) -> bool:
    """Accelerators have fused kernels of their own, and the compiler does best with plain operations."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()
