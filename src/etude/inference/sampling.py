"""Choosing the next token of each row from its logits, on the device that has them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.errors import ModelError
from etude.model.layout import to_device
from etude.ops.sampling import draw_columns

# How many tokens a CPU tries first for top-p: sorting the whole vocabulary can take longer than the model.
_USUAL_NUCLEI = (512, 8192)
_LEAST_TEMPERATURE = 1e-30  # a lower one may be zero in fp32


class TokenSampler(NamedTuple):
    """The settings that shape the distribution, with Etude's defaults."""

    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def choose(self, logits: Tensor, seen: Sequence[Sequence[int]], draws: Sequence[float]) -> list[int]:
        """Choose a token for each row of `logits`, given its tokens so far and a random number in [0, 1).

        A row's choice depends on no other row. The host waits for the device only to read the result.
        """
        logits = logits.float() if self.repetition_penalty == 1 else self._penalise(logits.float(), seen)
        peaks = logits.amax(dim=1)
        if self.temperature == 0:  # NumPy's is several times as fast
            chosen = (
                torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
            )
        else:
            scaled = (logits - peaks[:, None]).div_(max(self.temperature, _LEAST_TEMPERATURE))
            weights, ids = self._candidates(scaled.softmax(dim=1))
            chosen = draw_columns(weights, to_device(np.array(draws, np.float32), logits.device))
            chosen = chosen if ids is None else ids.gather(1, chosen[:, None]).squeeze(1)
        tokens: list[int] = chosen.masked_fill(~peaks.isfinite(), -1).tolist()
        if -1 in tokens:
            raise ModelError(
                "The model's logits are not finite. Either its weights are damaged, or its values overflow "
                "fp16: then set the precision to bf16 or fp32."
            )
        return tokens

    def _penalise(self, logits: Tensor, seen: Sequence[Sequence[int]]) -> Tensor:
        width = max(map(len, seen))  # a token that is named again gets the same value again
        ids = to_device(np.array([[*row, *[row[-1]] * (width - len(row))] for row in seen]), logits.device)
        old, penalty = logits.gather(1, ids), self.repetition_penalty
        return logits.scatter(1, ids, torch.where(old > 0, old / penalty, old * penalty))

    def _candidates(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the probabilities that top-k and then top-p leave, and their ids, or None for all."""
        if not self.top_k and self.top_p == 1:
            return weights, None
        vocabulary = weights.size(1)
        for size in (*(_USUAL_NUCLEI if weights.is_cpu and not self.top_k else ()), self.top_k or vocabulary):
            best, ids = weights.topk(min(size, vocabulary))
            if self.top_k or size >= vocabulary or (best.sum(dim=1) >= self.top_p).all():
                break
        if self.top_p == 1:
            return best, ids
        mass = self.top_p * (best.sum(dim=1, keepdim=True) if self.top_k else 1)
        best[:, 1:] *= best.cumsum(dim=1)[:, :-1] < mass
        return best, ids
