"""The keys and values of the tokens read so far, for generation."""

import torch
from torch import Tensor

from etude.model.layout import Layout


class KeyValueCache:
    """Slot p of a row holds the token at position p, so rows of any lengths share one tensor.

    A row's padding lands just past its end, where later tokens overwrite it before they look.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, Tensor] = {}  # [2, rows, kv_heads, capacity, head_dim]
        self._slots = torch.empty(0)
        self._span = 0

    def begin(self, layout: Layout) -> Tensor:
        """Make ready for the tokens of `layout`, and return their attention bias over the cache."""
        device = layout.positions.device
        self._slots = layout.pad(layout.positions)[:, :1] + torch.arange(layout.width, device=device)
        self._span = int(self._slots.max()) + 1
        visible = torch.arange(self._span, device=device) <= self._slots[:, None, :, None]
        return torch.where(visible, 0.0, -torch.inf)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store [rows, kv_heads, width, head_dim] tensors, and return them after all the earlier ones."""
        rows, heads, _, head_dim = keys.shape
        if layer not in self._layers:
            self._layers[layer] = keys.new_zeros(2, rows, heads, self.capacity, head_dim)
        stored = self._layers[layer]
        slots = self._slots[:, None, :, None].expand_as(keys)
        stored[0].scatter_(2, slots, keys)
        stored[1].scatter_(2, slots, values)
        return stored[0, :, :, : self._span], stored[1, :, :, : self._span]

    def keep_rows(self, rows: list[int]) -> None:
        self._layers = {layer: stored[:, rows] for layer, stored in self._layers.items()}

    def replace_rows(self, rows: list[int], other: "KeyValueCache") -> None:
        for layer, stored in self._layers.items():
            stored[:, rows] = other._layers[layer]
