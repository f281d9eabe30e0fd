"""Transformer-XL's relative positions (Dai et al., 2019)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from etude.model.architecture import Architecture
from etude.model.layout import Layout
from etude.model.sinusoids import wave_angles


class Distances(NamedTuple):
    waves: Tensor  # [distances, hidden]
    between: Tensor  # [rows, 1, queries, keys], into the distances
    query_biases: Tensor  # [2, heads, 1, head_dim]: for scoring content, and for scoring distance


class RelativePositions(nn.Module):
    """What all the layers share."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.bias = nn.Parameter(torch.zeros(2 * architecture.heads * architecture.head_dim))

    def forward(self, layout: Layout, keys: Tensor, window: int) -> tuple[Distances, Tensor]:
        """keys: [rows, keys, 2] of places. Also gives [rows, 1, queries, keys]: which are near enough."""
        architecture, queries = self.architecture, layout.places()[:, None, :, None]
        distances = queries[..., 0] - keys[:, None, None, :, 0]
        if layout.span_positions is not None:  # a span's tokens all stand where its mask does
            distances = torch.where(distances == 0, queries[..., 1] - keys[:, None, None, :, 1], distances)
        least = 0 if layout.causal and not architecture.span_positions else 1 - window
        angles = wave_angles(torch.arange(least, window, device=keys.device), architecture.hidden)
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(self.bias.dtype)
        biases = self.bias.view(2, architecture.heads, 1, -1)
        return Distances(waves, distances.clamp(least, window - 1) - least, biases), distances < window


def position_scores(queries: Tensor, encoded: Tensor, between: Tensor, bias: Tensor | None) -> Tensor:
    """queries: [rows, heads, width, head_dim]; encoded: [distances, heads, head_dim]. Added to `bias`."""
    by_distance = queries @ (encoded * queries.size(-1) ** -0.5).permute(1, 2, 0)
    scores = by_distance.gather(3, between.expand(-1, queries.size(1), -1, -1))
    return scores if bias is None else scores.add_(bias)
