"""Newton-Schulz iterations. Each step maps a singular value s to as + bs³ + cs⁵."""

import torch
from torch import Tensor

_CLASSIC = [(3.4445, -4.7750, 2.0315)] * 5  # Jordan et al. (2024)
# Each is the quintic nearest to 1 over what the one before gives, with 2% to spare, as in Amsel et al.
# (2025). Together they take every value from 0.01 to 1 to within 0.29 of 1.
_QUICK = [(7.9424, -22.2873, 15.8239), (3.5875, -2.5845, 0.4893), (2.6604, -1.9134, 0.4194)]


def orthogonalise(matrices: Tensor, quick: bool = False) -> Tensor:
    """Bring the singular values of [batch, rows, columns] matrices near 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # the Gram matrix takes the short side
    x = x / _norms(x)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.half() if quick else x.bfloat16()  # the steeper quintics need the finer rounding
    x = _quick(x) if quick else _classic(x)
    return (x.mT if tall else x).to(matrices.dtype)


def _classic(x: Tensor) -> Tensor:
    for a, b, c in _CLASSIC:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _quick(x: Tensor) -> Tensor:
    for step, (a, b, c) in enumerate(_QUICK):
        gram = x @ x.mT
        if step == 0:  # its norm is a closer bound on the largest value, which spares a step
            bound = _norms(gram.float())
            x, gram = x.div_(bound.sqrt()), gram.div_(bound)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = factor @ x
    return x


def _norms(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
