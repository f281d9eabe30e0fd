"""Choosing the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from etude.errors import ConfigError

_USUAL_NUCLEUS = 512  # sorting the whole vocabulary can take as long as the model does


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 100
    temperature: float = 0.8
    seed: int | None = None  # None for another sample each time
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: Sequence[str] = ()
    samples: int = 1
    chat: bool | None = None  # whether a text is a user's message; None for yes if the model is tuned on chat

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        for name, sound, should in (
            ("max_new_tokens", self.max_new_tokens >= 1, "at least 1"),
            ("temperature", 0 <= self.temperature < math.inf, "0 (greedy) or more"),
            ("top_k", self.top_k >= 0, "0 (off) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("stop", all(self.stop), "text"),
            ("samples", self.samples >= 1, "at least 1"),
        ):
            if not sound:
                raise ConfigError(
                    f"{name.replace('_', '-')} is {getattr(self, name)}, but should be {should}."
                )

    def choose(self, logits: Tensor, seen: Sequence[Sequence[int]], draws: Sequence[float]) -> list[int]:
        """For each row of `logits`, given its tokens so far and a number in [0, 1)."""
        if self.repetition_penalty != 1:
            logits = logits.clone()
            for row, tokens in zip(logits, seen, strict=True):
                used = torch.tensor(list(set(tokens)), device=row.device)
                old = row[used]
                row[used] = torch.where(old > 0, old / self.repetition_penalty, old * self.repetition_penalty)
        if self.temperature == 0:
            return logits.numpy().argmax(axis=1).tolist() if logits.is_cpu else logits.argmax(dim=1).tolist()
        logits = logits.cpu().double()
        weights, ids = self._candidates(
            ((logits - logits.amax(dim=1, keepdim=True)) / self.temperature).exp()
        )
        cumulative = weights.cumsum(dim=1)
        places = torch.searchsorted(cumulative, cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:])
        return (places if ids is None else ids.gather(1, places)).squeeze(1).tolist()

    def _candidates(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """What top-k and then top-p leave, and the ids of those, unless they are all."""
        if not self.top_k and self.top_p == 1:
            return weights, None
        best, ids = weights.topk(min(self.top_k or _USUAL_NUCLEUS, weights.size(1)))
        wanted = self.top_p * (best if self.top_k else weights).sum(dim=1, keepdim=True)
        if not self.top_k and (best.sum(dim=1, keepdim=True) < wanted).any():
            best, ids = weights.sort(descending=True)
        return best * (best.cumsum(dim=1) - best < wanted), ids
