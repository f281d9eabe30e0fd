"""The unigram model that a language model is compared with."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.data.dataset import Dataset
from etude.data.text.corpus import TextDataset
from etude.data.text.token_store import TokenView
from etude.ops.cross_entropy import TokenLoss

_SAMPLED_STRETCHES, _STRETCH_TOKENS = 256, 4096


class Unigram:
    """The trivial baseline of every objective that predicts tokens: their frequencies, whatever the context.

    It is mixed with a uniform guess, so that a token it never saw is not impossible. The uniform part gets
    one count for each distinct token that was seen (Witten-Bell smoothing).
    """

    description = "guessing tokens by their frequency"

    def __init__(self, counts: NDArray[Any]) -> None:
        smoothed = counts + max(1, int(np.count_nonzero(counts))) / len(counts)
        self._losses = torch.from_numpy(-np.log(smoothed / smoothed.sum())).float()

    @classmethod
    def of_tokens(cls, rows: Iterable[Sequence[int] | NDArray[Any]], vocab_size: int) -> "Unigram":
        """Fit the model to the token ids that the training rows have as targets."""
        counts = np.zeros(vocab_size)
        for ids in rows:
            np.add.at(counts, np.asarray(ids, np.int64), 1)
        return cls(counts)

    @classmethod
    def of_corpus(cls, corpus: Dataset) -> "Unigram":
        """Fit the model to about a million tokens of each training source, weighted as in training."""
        assert isinstance(corpus, TextDataset)
        views = list(corpus.train.values())
        counts = [np.bincount(_sample(view), minlength=corpus.tokenizer.vocab_size) for view in views]
        shares = [source / source.sum() for source in counts]
        mixed = np.average(shares, axis=0, weights=corpus.weights or [len(view) for view in views])
        return cls(mixed * np.sum(counts))

    def loss(self, targets: Tensor) -> TokenLoss:
        """Return what a language model's head would for these targets, on their device."""
        each = self._losses[targets.cpu()].to(targets.device)
        return TokenLoss(each.sum(), each, torch.full_like(targets, int(self._losses.argmin())))


def _sample(view: TokenView) -> NDArray[Any]:
    """Return all the tokens of a short text, or evenly spaced stretches of a long one."""
    if len(view) <= _SAMPLED_STRETCHES * _STRETCH_TOKENS:
        return view.read(0, len(view))[0]
    spacing = len(view) // _SAMPLED_STRETCHES
    return np.concatenate([view.read(at * spacing, _STRETCH_TOKENS)[0] for at in range(_SAMPLED_STRETCHES)])
