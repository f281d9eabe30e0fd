"""For several labels a row: average precision, and the threshold above which each label is chosen.

Both come from histograms of the logits, which can be summed over batches and processes.
"""

import torch
from torch import Tensor

_LARGEST_LOGIT = 16.0
_FEWEST_BINS, _MOST_BINS = 64, 4096
_MOST_CELLS = 2**18  # of labels times bins, unless that leaves too few bins
# A label with this many true rows gets a threshold halfway between its own best and the one for all labels.
_SHRINKAGE_ROWS = 10


def label_histograms(logits: Tensor, true: Tensor) -> Tensor:
    """[labels, 2, bins]: how many false and true rows had each logit. Both arguments are [rows, labels]."""
    labels = logits.size(1)
    bins = min(_MOST_BINS, max(_FEWEST_BINS, 2 ** (_MOST_CELLS // labels).bit_length() // 2))
    scaled = logits.detach().float().nan_to_num() * (bins / 2 / _LARGEST_LOGIT)
    places = (scaled.ceil() + (bins // 2 - 1)).clamp(0, bins - 1).long()
    places += bins * (true.long() + 2 * torch.arange(labels, device=logits.device))
    counts = scaled.new_zeros(labels * 2 * bins)
    return counts.index_add_(0, places.flatten(), torch.ones_like(scaled).flatten()).view(labels, 2, bins)


def average_precisions(histograms: Tensor) -> Tensor:
    """[labels]: the mean of the precision at each true row's logit. NaN for a label with no true row."""
    right, chosen = _at_or_above(histograms)
    return (histograms[:, 1] * right / chosen.clamp_min(1)).sum(dim=1) / right[:, 0]


def choose_thresholds(histograms: Tensor) -> Tensor:
    """[labels] of logits, for the best F1 on rows like those of the histograms.

    The best threshold for a label with few true rows is mostly chance. So each label's is drawn towards the
    one threshold that gives the best micro F1, the more so the fewer its true rows are.
    """
    true_rows = histograms[:, 1].sum(dim=1).double()
    if not true_rows.any():
        return torch.zeros(len(histograms))
    shared = _best_thresholds(histograms.sum(dim=0, keepdim=True))
    return torch.lerp(shared, _best_thresholds(histograms), true_rows / (true_rows + _SHRINKAGE_ROWS)).float()


def _best_thresholds(histograms: Tensor) -> Tensor:
    """[labels]: the logit with the best F1, in the middle of the first stretch of such logits."""
    right, chosen = _at_or_above(histograms)
    f1 = 2 * right / (chosen + right[:, :1]).clamp_min(1)
    first = f1.argmax(dim=1, keepdim=True)
    width = (chosen == chosen.gather(1, first)).sum(dim=1)  # no row lies between these thresholds
    bins = histograms.size(2)
    # Below the lowest row the stretch has no lower end, so the threshold stays just under that row.
    middle = torch.where(first[:, 0] == 0, width - 1, first[:, 0] + (width - 1) / 2)
    return (middle.double() - bins // 2) * (2 * _LARGEST_LOGIT / bins)


def _at_or_above(histograms: Tensor) -> tuple[Tensor, Tensor]:
    """[labels, bins] each: the true rows, and all the rows, in that bin or a higher one."""
    above = histograms.double().flip(2).cumsum(dim=2).flip(2)
    return above[:, 1], above.sum(dim=1)
