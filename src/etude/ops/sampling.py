"""Drawing tokens from distributions over a vocabulary, by random numbers that the caller gives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CHUNK_ELEMENTS = 2**23
_ID_BLOCK = 128  # a block of ids is found first, which spares two slow scans of the whole vocabulary


@torch.no_grad()
def sample_tokens(
    hidden: Tensor, head: nn.Linear, draws: Tensor, choices: int, temperature: float, excluded: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a sampled id and the likeliest id, among the first `choices`, for each row of `hidden`.

    `draws` are uniform in [0, 1), so a row's sample depends on nothing but that row. No row samples
    its `excluded` id.
    """
    samples, best = (torch.empty(len(hidden), dtype=torch.long, device=hidden.device) for _ in range(2))
    rows = max(1, _CHUNK_ELEMENTS // choices)
    for chunk in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
        logits = F.pad(head(hidden[chunk])[:, :choices].float(), (0, -choices % _ID_BLOCK), value=-torch.inf)
        blocks = logits.view(len(logits), -1, _ID_BLOCK)
        block = blocks.amax(dim=2).argmax(dim=1)
        best[chunk] = block * _ID_BLOCK + _one_block(blocks, block).argmax(dim=1)
        if excluded is not None:
            logits.scatter_(1, excluded[chunk, None], -torch.inf)
        if temperature != 1:
            logits /= temperature
        weights = torch.softmax(logits, dim=1, out=logits if logits.is_cpu else None)
        samples[chunk] = draw_columns(weights, draws[chunk])
    return samples.clamp_max_(choices - 1), best.clamp_max_(choices - 1)


def draw_columns(weights: Tensor, draws: Tensor) -> Tensor:
    """Return a column for each row of `weights`, with a chance in proportion to it, by `draws` in [0, 1)."""
    spare = -weights.size(1) % _ID_BLOCK
    blocks = (F.pad(weights, (0, spare)) if spare else weights).unflatten(1, (-1, _ID_BLOCK))
    block, rest = _invert_cdf(blocks.sum(dim=2), draws)
    return (block * _ID_BLOCK + _invert_cdf(_one_block(blocks, block), rest)[0]).clamp_max_(
        weights.size(1) - 1
    )


def _one_block(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device), chosen]


def _invert_cdf(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column that each row's draw falls in, and how far into it, from 0 to 1."""
    ends = weights.cumsum(dim=1)
    # Just below the total, so that rounding cannot carry a draw past the last column that has any weight.
    targets = draws[:, None] * (ends[:, -1:] * (1 - 2**-22))
    found = torch.searchsorted(ends, targets, right=True).clamp_max_(weights.size(1) - 1)
    into = 1 - (ends.gather(1, found) - targets) / weights.gather(1, found)
    return found.squeeze(1), into.squeeze(1).clamp_(0, 1)
