"""Starting an encoder's attention on neighbouring tokens.

From random weights, a masked model predicts by token frequency alone for a long while, until
attention finds which positions are adjacent. Here the first features of the position table are
waves, and each head's queries are those waves shifted by its own offset: -1, +1, -2, +2 and so on.
"""

import torch
from torch import Tensor

from etude.model.deferred import edit, source_of
from etude.model.transformer import Block, Transformer

_FASTEST_WAVE = 2.5  # radians a token
_GAIN = 0.8  # sharp enough to prefer the offset, and soft enough to learn another


def attend_to_neighbours(transformer: Transformer) -> None:
    """Rewrites part of a network that already has random weights."""
    architecture, embeddings = transformer.architecture, transformer.embeddings
    waves = min(architecture.head_dim // 2, architecture.table_width // 8)
    if embeddings.positions is None or not waves:
        return
    rows = architecture.max_positions
    rates = _FASTEST_WAVE * (1 / rows) ** torch.linspace(0, 1, waves)
    angles = torch.arange(rows)[:, None] * rates
    edit(embeddings.tokens.weight, lambda tokens: tokens[:, : 2 * waves].zero_())
    tokens = source_of(embeddings.tokens.weight)

    def lay_waves(positions: Tensor) -> None:
        amplitude = tokens().norm(dim=1).mean() / waves**0.5  # positions weigh as much as tokens
        positions.zero_()[:, : 2 * waves] = amplitude * torch.cat([angles.sin(), angles.cos()], dim=1)

    edit(embeddings.positions.weight, lay_waves)
    for table in filter(None, (embeddings.types, embeddings.spans)):
        edit(table.weight, Tensor.zero_)
    if isinstance(embeddings.widen, torch.nn.Linear):
        edit(embeddings.widen.weight, torch.nn.init.eye_)
    # After the norm, the waves hold half of each vector's energy, however wide it is.
    gain = _GAIN * (128 / architecture.hidden * (architecture.head_dim / 32) ** 0.5) ** 0.5
    shifts = gain * torch.stack([_shift(rates, head) for head in range(architecture.heads)])

    def on_waves(weight: Tensor) -> Tensor:
        return weight.view(architecture.heads, architecture.head_dim, -1)[:, : 2 * waves, : 2 * waves]

    for block in transformer.blocks:
        assert isinstance(block, Block)
        edit(block.attention.query.weight, lambda weight: on_waves(weight).copy_(shifts))
        edit(block.attention.key.weight, lambda weight: on_waves(weight).copy_(gain * torch.eye(2 * waves)))


def _shift(rates: Tensor, head: int) -> Tensor:
    """The matrix that moves the waves by the head's offset."""
    turn = rates * (head // 2 + 1) * (1 if head % 2 else -1)
    cos, sin = turn.cos().diag(), turn.sin().diag()
    return torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
