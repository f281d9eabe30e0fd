"""Classifying with a language model that was never trained to: which label's word fits the pattern best?"""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.data.patterns import Pattern
from etude.data.rows import Row
from etude.evaluation.likelihood import count_cut_rows, log_likelihoods, requests_for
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
) -> tuple[Tensor, dict[str, float]]:
    """[rows, words] of log-likelihoods, and the count of the rows that were too long for the model."""
    examples = "".join(word.join(pattern.around(row)) + "\n\n" for row, word in shots)
    if model.network.kind == "causal":
        halves = map(pattern.around, rows)
        groups = [
            requests_for(model.tokenizer, examples + head, [w + tail for w in words]) for head, tail in halves
        ]
        scores = log_likelihoods(model, groups, observer)
        sums = [[score.log_likelihood for score in row] for row in scores]
        return torch.tensor(sums, dtype=torch.float64), count_cut_rows(model, scores, observer)
    network = model.language_model if model.marks else model.masked_model
    context = network.architecture.context
    blanks = [pattern.encoded(model.tokenizer, pattern.fields(row), words, examples) for row in rows]
    for row, blank in zip(rows, blanks, strict=True):
        if blank.length + sum(map(len, model.tokenizer.frame)) > context:
            raise row.error(f"with its pattern it is over the model's {context} tokens")
    # A masked model predicts a word's tokens apart, so their sum is no likelihood, and the mean is used.
    length_penalty = 0.0 if model.marks else 1.0
    return torch.stack(blank_scores(network, model.tokenizer, blanks, observer, length_penalty)), {}
