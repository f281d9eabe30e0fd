"""Classifying with a language model that was never trained to: which label's word fits the pattern best?"""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.data.patterns import Pattern
from etude.data.rows import Row
from etude.evaluation.likelihood import log_likelihoods, requests_for
from etude.inference.cloze import blank_scores
from etude.inference.model import Model
from etude.observer import Observer


def word_scores(
    model: Model,
    pattern: Pattern,
    rows: Sequence[Row],
    words: Sequence[str],
    shots: Sequence[tuple[Row, str]],
    observer: Observer,
) -> Tensor:
    """[rows, words] of log-likelihoods."""
    examples = "".join(word.join(pattern.around(row)) + "\n\n" for row, word in shots)
    if model.network.kind == "causal":
        halves = map(pattern.around, rows)
        groups = [
            requests_for(model.tokenizer, examples + head, [w + tail for w in words]) for head, tail in halves
        ]
        scores = log_likelihoods(model, groups, observer)
        return torch.tensor([[score.log_likelihood for score in row] for row in scores], dtype=torch.float64)
    network = model.language_model if model.marks else model.masked_model
    context = network.architecture.context
    blanks = [pattern.encoded(model.tokenizer, pattern.fields(row), words, examples) for row in rows]
    for row, blank in zip(rows, blanks, strict=True):
        if blank.length + sum(map(len, model.tokenizer.frame)) > context:
            raise row.error(f"with its pattern it is over the model's {context} tokens")
    # A masked model predicts a word's tokens apart, so their sum is no likelihood, and the mean is used.
    return torch.stack(blank_scores(network, model.tokenizer, blanks, observer, 0.0 if model.marks else 1.0))
