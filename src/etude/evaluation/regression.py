"""Logistic regression on standardised inputs, with or without a hidden layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_ITERATIONS = 500
_LEAST_SPREAD = 1e-3


def fit_classes(inputs: Tensor, targets: Tensor, hidden: int, seed: int) -> Callable[[Tensor], Tensor]:
    """A function from [rows, width] to classes. The penalty is half the squared weights against the summed
    loss, as in scikit-learn by default, and nothing is tuned."""
    mean, spread = inputs.mean(dim=0), inputs.std(dim=0, correction=0).clamp_min(_LEAST_SPREAD)
    inputs, classes = (inputs - mean).div_(spread), int(targets.max()) + 1
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        first = [nn.Linear(inputs.size(1), hidden), nn.GELU()] if hidden else []
        model = nn.Sequential(*first, last := nn.Linear(hidden or inputs.size(1), classes))
    nn.init.zeros_(last.weight)
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=_MOST_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = sum(weight.square().sum() for weight in model.parameters() if weight.ndim == 2)
        total = F.cross_entropy(model(inputs), targets) + penalty / (2 * len(inputs))
        total.backward()
        return total.detach()

    optimizer.step(loss)
    model.requires_grad_(False)
    return lambda rows: model((rows - mean) / spread).argmax(dim=1)
