"""Figures of classifiers and regressors, from tallies that can be summed over batches and processes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def class_tallies(scores: Tensor, targets: Tensor, problem: str, confusion: bool) -> dict[str, Tensor]:
    """scores: [rows, labels]; targets: [rows] of classes or numbers, or [rows, labels] of 0 and 1."""
    scores, labels = scores.detach(), scores.size(1)
    if problem == "regression":
        x, y = scores[:, 0], targets
        parts = [torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y).square(), (x - y).abs()]
        return {"moments": torch.stack(parts).sum(dim=1)}
    chosen, true = marked(scores, targets, problem)
    right = (chosen == true).all(dim=1)
    tallies = {
        "counts": torch.stack([chosen & true, chosen, true], dim=2).sum(dim=0),
        "right": right_and_asked(right),
    }
    if confusion and problem == "single_label":
        cells = targets * labels + scores.argmax(dim=1)
        tallies["confusion"] = (
            cells.new_zeros(labels**2).index_add_(0, cells, torch.ones_like(cells)).view(labels, -1)
        )
    return tallies


def right_and_asked(right: Tensor) -> Tensor:
    """[2], from whether each answer was right."""
    return torch.stack([right, torch.ones_like(right)]).sum(dim=1)


def marked(scores: Tensor, targets: Tensor, problem: str) -> tuple[Tensor, Tensor]:
    """[rows, labels] each: those that were chosen, and the true ones."""
    if problem == "multi_label":
        return scores > 0, targets > 0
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
    return figures | ({"micro_f1": micro_f1(tallies["counts"])} if problem == "multi_label" else {})


def class_details(tallies: Mapping[str, Tensor], labels: Sequence[str]) -> dict[str, Any]:
    """The confusion matrix has a row for each true class."""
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
    if "confusion" in tallies:
        details["confusion"] = {
            "labels": list(labels),
            "counts": tallies["confusion"].round().long().tolist(),
        }
    return details


def macro_f1(counts: Any) -> float:
    """counts: [labels, 3] of right, chosen and true. A label that is neither true nor chosen has no say."""
    each = [2 * right / (chosen + true) for right, chosen, true in counts.tolist() if chosen + true]
    return share(sum(each), len(each))


def micro_f1(counts: Any) -> float:
    right, chosen, true = counts.sum(0).tolist()
    return share(2 * right, chosen + true)


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
