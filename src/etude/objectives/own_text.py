"""Short texts under the objective that a language model was pre-trained with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from etude.data.blanks import Blanker
from etude.data.infilling import TokenRow
from etude.data.masking import Masker
from etude.data.tokenizer import Tokenizer
from etude.model.inputs import ScoredInputs
from etude.model.networks import InfillingLM, Network
from etude.randomness import Stream

_MASK_PROBABILITY = 0.15


@dataclass(frozen=True)
class OwnText:
    network: Network
    tokenizer: Tokenizer
    seq_len: int

    def inputs(self, texts: Sequence[str], streams: Sequence[Stream]) -> ScoredInputs:
        start, end = self.tokenizer.start_id, self.tokenizer.end_id
        encoded = self.tokenizer.encode_pieces(texts, [True] * len(texts))
        rows = [np.array([start, *ids[: self.seq_len - 2], end]) for ids in encoded]
        randoms = [stream.generator() for stream in streams]
        if isinstance(self.network, InfillingLM):
            return ScoredInputs.of(
                [self._blanker(r[1:], "short", g) for r, g in zip(rows, randoms, strict=True)]
            )
        if self.network.architecture.causal:
            return ScoredInputs.of([TokenRow(row[:-1], row[1:]) for row in rows])
        masked = list(map(Masker(self.tokenizer, _MASK_PROBABILITY, "token"), rows, randoms))
        return ScoredInputs.masked(rows, masked)

    @cached_property
    def _blanker(self) -> Blanker:
        return Blanker(self.tokenizer)
