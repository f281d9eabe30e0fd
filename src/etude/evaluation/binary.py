"""Figures of a yes-or-no classifier, from a histogram that can be summed over batches and processes."""

import torch
from torch import Tensor

_BINS = 4096
_LARGEST_LOGIT = 16.0


def score_histogram(logits: Tensor, labels: Tensor) -> Tensor:
    """[2, bins]: how many negatives and positives had each score. The upper half is above zero."""
    scaled = logits.detach().float().nan_to_num() * (_BINS / 2 / _LARGEST_LOGIT)
    bins = (scaled.ceil() + (_BINS // 2 - 1)).clamp(0, _BINS - 1).long() + _BINS * labels
    return scaled.new_zeros(2 * _BINS).index_add_(0, bins, torch.ones_like(scaled)).view(2, _BINS)


def binary_figures(histogram: Tensor) -> dict[str, float]:
    negatives, positives = histogram
    (true_no, false_yes), (false_no, true_yes) = histogram.view(2, 2, -1).sum(dim=2).tolist()
    # The chance that a positive outscores a negative, a tie counting half.
    wins = float((positives * (negatives.cumsum(0) - negatives / 2)).sum())
    pairs = (true_no + false_yes) * (false_no + true_yes)
    return {
        "accuracy": (true_yes + true_no) / max(1, float(histogram.sum())),
        "precision": true_yes / max(1, true_yes + false_yes),
        "recall": true_yes / max(1, true_yes + false_no),
        "auc": wins / pairs if pairs else 0.5,
    }
