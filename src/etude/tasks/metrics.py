"""Metrics of classifiers and regressors, from tallies that can be summed over batches and ranks.

Average precision, AUC and the thresholds of several labels come from histograms of the logits, which sum too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_MAX_LOGIT = 16.0
_MIN_BINS, _MAX_BINS = 64, 4096
_MAX_CELLS = 2**18  # of labels times bins, unless that leaves too few bins
# A label with this many true rows gets a threshold halfway between its own best and the one for all labels.
_SHRINKAGE_ROWS = 10
_MAX_DENSE_CLASSES = 24  # with more, a stored confusion matrix lists only its cells that are not zero


def class_tallies(
    scores: Tensor, targets: Tensor, problem: str, held_out: bool, thresholds: Tensor | float = 0.0
) -> dict[str, Tensor]:
    """Tally [rows, labels] of scores against [rows] of classes or numbers, or [rows, labels] of 0 and 1.

    `held_out` adds the tallies that cost too much for every training step. `thresholds` are logits.
    """
    scores, labels = scores.detach(), scores.size(1)
    if problem == "regression":
        x, y = scores[:, 0], targets
        parts = [torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y).square(), (x - y).abs()]
        return {"moments": torch.stack(parts).sum(dim=1)}
    predicted, true = to_label_masks(scores, targets, problem, thresholds)
    right = (predicted == true).all(dim=1)
    tallies = {
        "counts": torch.stack([predicted & true, predicted, true], dim=2).sum(dim=0),
        "right": accuracy_tally(right),
    }
    if held_out and problem == "multi_label":
        tallies["histograms"] = label_histograms(scores, true)
    elif held_out:  # sparse, so that its size is that of the rows and not the square of the classes
        cells = torch.stack([targets, scores.argmax(dim=1)]).cpu()
        ones = torch.ones(len(targets))
        tallies["confusion"] = torch.sparse_coo_tensor(cells, ones, (labels, labels), check_invariants=False)
    return tallies


def baseline_tallies(priors: Tensor, targets: Tensor, problem: str) -> dict[str, Tensor]:
    """Tally the best guesses that ignore the row, from `priors`, which are [labels] of logits.

    Accuracy is best with the commonest answer. F1 is better with every label of several, and for classes with
    guesses at their frequencies, which are counted at their expected value.
    """
    tallies = class_tallies(priors.expand(len(targets), -1), targets, problem, held_out=True)
    if problem != "regression":
        probs = priors.softmax(dim=0) if problem == "single_label" else torch.ones_like(priors)
        true = tallies["counts"][:, 2]
        tallies["counts"] = torch.stack([probs * true, probs * len(targets), true], dim=1)
    return tallies


def to_label_masks(
    scores: Tensor, targets: Tensor, problem: str, thresholds: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the predicted labels and the true ones, as two masks of [rows, labels]."""
    if problem == "multi_label":
        return scores > thresholds, targets > 0
    labels = torch.arange(scores.size(1), device=scores.device)
    return scores.argmax(dim=1, keepdim=True) == labels, targets[:, None] == labels


def class_metrics(tallies: Mapping[str, Tensor], problem: str, scale: float = 1.0) -> dict[str, float]:
    """Compute the metrics. `scale` is a regression's unit. With several labels, accuracy is exact match."""
    if problem == "regression":
        means = tallies["moments"] / tallies["moments"][0].clamp_min(1)
        _, x, y, xx, yy, xy, squared, absolute = means.tolist()
        spread = max(0.0, xx - x * x) * max(0.0, yy - y * y)
        return {
            "rmse": scale * math.sqrt(squared),
            "mae": scale * absolute,
            "pearson": (xy - x * y) / math.sqrt(spread) if spread else 0.0,
            "r2": 1 - squared / (yy - y * y) if yy > y * y else 0.0,
        }
    metrics = {"accuracy": safe_divide(*tallies["right"].tolist()), "macro_f1": macro_f1(tallies["counts"])}
    if problem == "multi_label":
        metrics["micro_f1"] = micro_f1(tallies["counts"])
    if "histograms" in tallies:
        metrics["average_precision"] = float(average_precisions(tallies["histograms"]).nanmean().nan_to_num())
    return metrics


def class_details(
    tallies: Mapping[str, Tensor], labels: Sequence[str], thresholds: Sequence[float] = ()
) -> dict[str, Any]:
    """Return each label's metrics, and the confusion matrix. `thresholds` are probabilities."""
    details: dict[str, Any] = {}
    if "counts" in tallies:
        details["classes"] = {
            label: {
                "precision": safe_divide(right, predicted),
                "recall": safe_divide(right, true),
                "f1": safe_divide(2 * right, predicted + true),
                "support": round(true),
            }
            for label, (right, predicted, true) in zip(labels, tallies["counts"].tolist(), strict=True)
        }
    if "histograms" in tallies:
        precisions = average_precisions(tallies["histograms"]).nan_to_num().tolist()
        for index, label in enumerate(labels):
            threshold = thresholds[index] if thresholds else 0.5
            details["classes"][label] |= {"average_precision": precisions[index], "threshold": threshold}
    if "confusion" in tallies:
        details["confusion"] = {"labels": list(labels), **_stored_matrix(tallies["confusion"].coalesce())}
    return details


def _stored_matrix(confusion: Tensor) -> dict[str, list[list[int]]]:
    """Return `counts`, a row for each true class; or for many classes `cells` of true, predicted, count."""
    if len(confusion) <= _MAX_DENSE_CLASSES:
        return {"counts": confusion.to_dense().round().long().tolist()}
    cells = torch.cat([confusion.indices(), confusion.values().round().long()[None]]).T
    return {"cells": cells[cells[:, 2] > 0].tolist()}


def macro_f1(counts: Any) -> float:
    """Return the mean F1 of [labels, 3] counts of right, predicted and true, leaving out unseen labels."""
    right, predicted, true = torch.as_tensor(counts).double().T
    seen = predicted + true > 0
    return safe_divide(float((2 * right[seen] / (predicted + true)[seen]).sum()), int(seen.sum()))


def micro_f1(counts: Any) -> float:
    """Return the F1 of the same counts, summed over the labels."""
    right, predicted, true = counts.sum(0).tolist()
    return safe_divide(2 * right, predicted + true)


def accuracy_tally(right: Tensor) -> Tensor:
    """Return the number of right answers and of all answers, from whether each was right."""
    return torch.stack([right, torch.ones_like(right)]).sum(dim=1)


def chance_tally(choices: Tensor) -> Tensor:
    """Return the expected `accuracy_tally` of random guesses, from each question's number of choices."""
    return torch.stack([1 / choices, torch.ones_like(choices)]).sum(dim=1)


def stack_tallies(each: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Stack the rows' tallies, as [rows, ...] for each name."""
    return {name: torch.stack([tallies[name] for tallies in each]) for name in each[0]}


def safe_divide(part: float, whole: float) -> float:
    """Divide, with 0 for a `whole` of 0."""
    return part / whole if whole else 0.0


def label_histograms(logits: Tensor, true: Tensor) -> Tensor:
    """Count the false and true rows with each logit, [labels, 2, bins], from [rows, labels] of both."""
    labels = logits.size(1)
    bins = min(_MAX_BINS, max(_MIN_BINS, 2 ** (_MAX_CELLS // labels).bit_length() // 2))
    scaled = logits.detach().float().nan_to_num() * (bins / 2 / _MAX_LOGIT)
    places = (scaled.ceil() + (bins // 2 - 1)).clamp(0, bins - 1).long()
    places += bins * (true.long() + 2 * torch.arange(labels, device=logits.device))
    counts = scaled.new_zeros(labels * 2 * bins)
    return counts.index_add_(0, places.flatten(), torch.ones_like(scaled).flatten()).view(labels, 2, bins)


def average_precisions(histograms: Tensor) -> Tensor:
    """Return each label's mean precision at its true rows' logits, or NaN if it has no true row."""
    right, predicted = _at_or_above(histograms)
    return (histograms[:, 1] * right / predicted.clamp_min(1)).sum(dim=1) / right[:, 0]


def choose_thresholds(histograms: Tensor) -> Tensor:
    """Return [labels] of logits that give the best F1 on rows like those of the histograms.

    The best threshold for a label with few true rows is mostly chance. So each label's is drawn towards the
    one threshold that gives the best micro F1, the more so the fewer its true rows are.
    """
    true_rows = histograms[:, 1].sum(dim=1).double()
    if not true_rows.any():
        return torch.zeros(len(histograms))
    shared = _best_thresholds(histograms.sum(dim=0, keepdim=True))
    return torch.lerp(shared, _best_thresholds(histograms), true_rows / (true_rows + _SHRINKAGE_ROWS)).float()


def _best_thresholds(histograms: Tensor) -> Tensor:
    """Return each label's logit with the best F1, from the middle of the first stretch of such logits."""
    right, predicted = _at_or_above(histograms)
    f1 = 2 * right / (predicted + right[:, :1]).clamp_min(1)
    first = f1.argmax(dim=1, keepdim=True)
    width = (predicted == predicted.gather(1, first)).sum(dim=1)  # no row lies between these thresholds
    bins = histograms.size(2)
    # Below the lowest row the stretch has no lower end, so the threshold stays just under that row.
    middle = torch.where(first[:, 0] == 0, width - 1, first[:, 0] + (width - 1) / 2)
    return (middle.double() - bins // 2) * (2 * _MAX_LOGIT / bins)


def _at_or_above(histograms: Tensor) -> tuple[Tensor, Tensor]:
    """Count the true rows, and all the rows, in each bin or a higher one: [labels, bins] each."""
    above = histograms.double().flip(2).cumsum(dim=2).flip(2)
    return above[:, 1], above.sum(dim=1)


def score_histogram(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [2, bins]: how many negatives and positives had each logit. The upper half is above zero."""
    return label_histograms(logits[:, None], labels[:, None])[0]


def binary_metrics(histogram: Tensor) -> dict[str, float]:
    """Return a yes-or-no classifier's metrics, from its `score_histogram`."""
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
