"""Starting an encoder's attention on neighbouring tokens.

From random weights, a masked model predicts by token frequency alone for a long while, until
attention finds which positions are adjacent. Here the first features of the position table are
waves, and each head's queries are those waves shifted by its own offset: -1, +1, -2, +2 and so on.
"""

import torch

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
    tokens = embeddings.tokens.weight
    tokens[:, : 2 * waves] = 0
    amplitude = tokens.norm(dim=1).mean() / waves**0.5  # positions weigh as much as tokens
    embeddings.positions.weight.zero_()[:, : 2 * waves] = amplitude * torch.cat(
        [angles.sin(), angles.cos()], dim=1
    )
    if embeddings.types is not None:
        embeddings.types.weight.zero_()
    if isinstance(embeddings.widen, torch.nn.Linear):
        torch.nn.init.eye_(embeddings.widen.weight)
    # After the norm, the waves hold half of each vector's energy, however wide it is.
    gain = _GAIN * (128 / architecture.hidden * (architecture.head_dim / 32) ** 0.5) ** 0.5
    for block in transformer.blocks:
        assert isinstance(block, Block)
        queries, keys = (
            layer.weight.view(architecture.heads, architecture.head_dim, -1)[:, : 2 * waves, : 2 * waves]
            for layer in (block.attention.query, block.attention.key)
        )
        for head in range(architecture.heads):
            turn = rates * (head // 2 + 1) * (1 if head % 2 else -1)
            cos, sin = turn.cos().diag(), turn.sin().diag()
            queries[head] = gain * torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
            keys[head] = gain * torch.eye(2 * waves)
