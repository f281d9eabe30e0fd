"""Figures of classifiers and regressors, from tallies that can be summed over batches and processes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etude.evaluation.thresholds import average_precisions, label_histograms
from etude.figures import Direction

_WIDEST_DENSE_MATRIX = (
    24  # above this many classes, a stored confusion matrix lists its cells that are not zero
)
CLASS_DIRECTIONS: dict[str, Direction] = {
    **dict.fromkeys(("accuracy", "macro_f1", "micro_f1", "average_precision", "pearson", "r2"), "higher"),
    **dict.fromkeys(("rmse", "mae"), "lower"),
}


def class_tallies(
    scores: Tensor, targets: Tensor, problem: str, held_out: bool, thresholds: Tensor | float = 0.0
) -> dict[str, Tensor]:
    """scores: [rows, labels]; targets: [rows] of classes or numbers, or [rows, labels] of 0 and 1.

    `held_out` adds those that cost too much for every training step. `thresholds` are logits.
    """
    scores, labels = scores.detach(), scores.size(1)
    if problem == "regression":
        x, y = scores[:, 0], targets
        parts = [torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y).square(), (x - y).abs()]
        return {"moments": torch.stack(parts).sum(dim=1)}
    chosen, true = marked(scores, targets, problem, thresholds)
    right = (chosen == true).all(dim=1)
    tallies = {
        "counts": torch.stack([chosen & true, chosen, true], dim=2).sum(dim=0),
        "right": right_and_asked(right),
    }
    if held_out and problem == "multi_label":
        tallies["histograms"] = label_histograms(scores, true)
    elif held_out:  # sparse, so that its size is that of the rows and not the square of the classes
        cells = torch.stack([targets, scores.argmax(dim=1)]).cpu()
        ones = torch.ones(len(targets))
        tallies["confusion"] = torch.sparse_coo_tensor(cells, ones, (labels, labels), check_invariants=False)
    return tallies


def baseline_tallies(priors: Tensor, targets: Tensor, problem: str) -> dict[str, Tensor]:
    """The tallies of the best guesses that ignore the row, from `priors`, which are [labels] of logits.

    Accuracy is best with the commonest answer. F1 is better with every label of several, and for classes
    with guesses at their frequencies, which are counted at their expected value.
    """
    tallies = class_tallies(priors.expand(len(targets), -1), targets, problem, held_out=True)
    if problem != "regression":
        chances = priors.softmax(dim=0) if problem == "single_label" else torch.ones_like(priors)
        true = tallies["counts"][:, 2]
        tallies["counts"] = torch.stack([chances * true, chances * len(targets), true], dim=1)
    return tallies


def right_and_asked(right: Tensor) -> Tensor:
    """[2], from whether each answer was right."""
    return torch.stack([right, torch.ones_like(right)]).sum(dim=1)


def guessed(choices: Tensor) -> Tensor:
    """What `right_and_asked` comes to on average for guesses, from each question's number of choices."""
    return torch.stack([1 / choices, torch.ones_like(choices)]).sum(dim=1)


def marked(
    scores: Tensor, targets: Tensor, problem: str, thresholds: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """[rows, labels] each: those that were chosen, and the true ones."""
    if problem == "multi_label":
        return scores > thresholds, targets > 0
    labels = torch.arange(scores.size(1), device=scores.device)
    return scores.argmax(dim=1, keepdim=True) == labels, targets[:, None] == labels


def class_figures(tallies: Mapping[str, Tensor], problem: str, scale: float = 1.0) -> dict[str, float]:
    """`scale` is the unit of a regression's tallies. With several labels a row is right only if all are."""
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
    figures = {"accuracy": share(*tallies["right"].tolist()), "macro_f1": macro_f1(tallies["counts"])}
    if problem == "multi_label":
        figures["micro_f1"] = micro_f1(tallies["counts"])
    if "histograms" in tallies:
        figures["average_precision"] = float(average_precisions(tallies["histograms"]).nanmean().nan_to_num())
    return figures


def class_details(
    tallies: Mapping[str, Tensor], labels: Sequence[str], thresholds: Sequence[float] = ()
) -> dict[str, Any]:
    """Each label's metrics, and the confusion matrix. `thresholds` are probabilities."""
    details: dict[str, Any] = {}
    if "counts" in tallies:
        details["classes"] = {
            label: {
                "precision": share(right, chosen),
                "recall": share(right, true),
                "f1": share(2 * right, chosen + true),
                "support": round(true),
            }
            for label, (right, chosen, true) in zip(labels, tallies["counts"].tolist(), strict=True)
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
    """`counts`, with a row for each true class; or for many classes `cells` of true, predicted and count."""
    if len(confusion) <= _WIDEST_DENSE_MATRIX:
        return {"counts": confusion.to_dense().round().long().tolist()}
    cells = torch.cat([confusion.indices(), confusion.values().round().long()[None]]).T
    return {"cells": cells[cells[:, 2] > 0].tolist()}


def macro_f1(counts: Any) -> float:
    """counts: [labels, 3] of right, chosen and true. A label that is neither true nor chosen has no say."""
    right, chosen, true = torch.as_tensor(counts).double().T
    seen = chosen + true > 0
    return share(float((2 * right[seen] / (chosen + true)[seen]).sum()), int(seen.sum()))


def micro_f1(counts: Any) -> float:
    right, chosen, true = counts.sum(0).tolist()
    return share(2 * right, chosen + true)


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
