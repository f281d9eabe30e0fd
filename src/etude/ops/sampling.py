"""Sampling from a vocabulary projection, a chunk of tokens at a time."""

import torch
from torch import Tensor, nn

_CHUNK_ELEMENTS = 2**23


@torch.no_grad()
def sample_tokens(
    hidden: Tensor, head: nn.Linear, draws: Tensor, choices: int, temperature: float, excluded: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A sample and the likeliest id, among the first `choices`, for each row of `hidden`.

    `draws` are uniform in [0, 1), so a row's sample depends on nothing but that row. No row samples
    its `excluded` id.
    """
    samples, best = (torch.empty(len(hidden), dtype=torch.long, device=hidden.device) for _ in range(2))
    rows = max(1, _CHUNK_ELEMENTS // choices)
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        logits = head(hidden[chunk])[:, :choices].float()
        best[chunk] = logits.max(dim=1).indices
        if excluded is not None:
            logits.scatter_(1, excluded[chunk, None], -torch.inf)
        cumulative = logits.div_(temperature).softmax(dim=1).cumsum_(dim=1)
        # Just below the total, so that rounding cannot carry a draw past the last id that has any weight.
        targets = draws[chunk, None] * (cumulative[:, -1:] * (1 - 2**-22))
        samples[chunk] = (
            torch.searchsorted(cumulative, targets, right=True).squeeze(1).clamp_max_(choices - 1)
        )
    return samples, best
