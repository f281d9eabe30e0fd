"""For the transformers backend: generating with the cache that the `transformers` model keeps itself.

It serves the models that cannot take Etude's attention, and holds the states of recurrent layers too.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.hf.backend.loading import count_heads
from etude.model.layout import to_device


class OwnCache:
    """A batch of growing sequences, padded on the left, and all that the model remembers of them."""

    def __init__(self, model: Any) -> None:
        self._model, self._takes = model, inspect.signature(model.forward).parameters
        # A model that is recurrent throughout takes a mask of only the new tokens.
        self._recurrent = not count_heads(model.config.get_text_config())
        self._real = torch.empty(0, 0)  # [rows, width]
        self._caches: dict[str, Any] = {}  # by the argument's name, which differs between models and versions

    @property
    def rows(self) -> int:
        """The number of sequences."""
        return len(self._real)

    @property
    def width(self) -> int:
        """The number of tokens in each row so far, with its padding."""
        return self._real.size(1)

    def read(self, rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
        """Start again from these rows, and return [rows, vocabulary] of logits for their next tokens."""
        width, self._caches = max(map(len, rows)), {}
        pad = getattr(self._model.config.get_text_config(), "pad_token_id", 0) or 0
        self._real = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        return self._run(torch.tensor([[pad] * (width - len(row)) + [*row] for row in rows], device=device))

    def advance(self, tokens: Sequence[int], kept: Sequence[int]) -> Tensor:
        """Keep only the rows `kept`, add a token to each, and return the logits for their next tokens."""
        if len(kept) < self.rows:
            indices = to_device(np.array(kept), self._real.device)
            self._real = self._real[indices]
            for cache in self._caches.values():
                cache.reorder_cache(indices)
        self._real = torch.nn.functional.pad(self._real, (0, 1), value=1)
        return self._run(to_device(np.array(tokens), self._real.device)[:, None])

    def _run(self, tokens: Tensor) -> Tensor:
        from transformers import Cache

        positions = (self._real.cumsum(dim=1) - 1).clamp_min(0)[:, -tokens.size(1) :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self._takes}
        real = self._real[:, -tokens.size(1) :] if self._recurrent else self._real
        result = self._model(input_ids=tokens, attention_mask=real, use_cache=True, **self._caches, **options)
        self._caches = {name: value for name, value in result.items() if isinstance(value, Cache)}
        logits: Tensor = result.logits[:, -1]
        return logits
