"""Choosing and hiding tokens, for masked language models."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.store import Ids
from etude.data.tokenizer import Tokenizer

Unit = Literal["token", "word", "ngram"]
_NGRAM_ODDS = np.array([6, 3, 2]) / 11  # of one, two and three words
_MASKED_SHARE, _KEPT_SHARE = 0.8, 0.1  # the rest turn into random tokens


class MaskedTokens(NamedTuple):
    inputs: Ids
    chosen: Ids  # positions, in order


@dataclass(frozen=True)
class Masker:
    tokenizer: Tokenizer
    probability: float
    unit: Unit

    def __call__(self, tokens: Ids, random: np.random.Generator) -> MaskedTokens:
        chosen = self.choose(tokens, random)
        inputs, draws, ordinary = tokens.copy(), random.random(len(chosen)), self.tokenizer.ordinary_ids
        inputs[chosen[draws < _MASKED_SHARE]] = self.tokenizer.required_id("mask")
        swapped = chosen[draws >= _MASKED_SHARE + _KEPT_SHARE]
        inputs[swapped] = ordinary[random.integers(len(ordinary), size=len(swapped))]
        return MaskedTokens(inputs, chosen)

    def choose(self, tokens: Ids, random: np.random.Generator) -> Ids:
        """At most the budget, and never a special token."""
        eligible = self.tokenizer.token_bytes[tokens] > 0
        budget = max(1, round(self.probability * len(tokens)))
        if self.unit == "token":
            return np.sort(random.permutation(np.flatnonzero(eligible))[:budget])
        return np.flatnonzero(self._choose_words(tokens, eligible, budget, random))

    def _choose_words(
        self, tokens: Ids, eligible: NDArray[np.bool_], budget: int, random: np.random.Generator
    ) -> NDArray[np.bool_]:
        starts = self.tokenizer.starts_word[tokens] | ~eligible | np.append(True, ~eligible[:-1])
        bounds = [*np.flatnonzero(starts).tolist(), len(tokens)]
        words = len(bounds) - 1
        counts = (
            random.choice(3, words, p=_NGRAM_ODDS) + 1 if self.unit == "ngram" else np.ones(words, dtype=int)
        )
        free = eligible.copy()
        for word in random.permutation(words).tolist():
            start = bounds[word]
            stops = [stop for stop in bounds[word + 1 : word + 1 + counts[word]] if stop - start <= budget]
            if stops and free[start : stops[-1]].all():
                free[start : stops[-1]] = False
                budget -= stops[-1] - start
                if not budget:
                    break
        return eligible & ~free
