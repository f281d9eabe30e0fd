"""A teacher's distribution as a second target, beside the true token (Hinton et al., 2015)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.collectives import reduced


class SoftTargets(NamedTuple):
    """The loss is `hard_weight` times the cross-entropy, and `soft_weight` times the divergence."""

    logits: Callable[[slice], Tensor]  # the teacher's, for some of the tokens; ids beyond them are impossible
    temperature: float
    hard_weight: float
    soft_weight: float

    def probabilities(self, tokens: slice, vocabulary: int) -> Tensor:
        return self.softened(self.logits(tokens), vocabulary)

    def softened(self, logits: Tensor, vocabulary: int) -> Tensor:
        softened = (logits.float() / self.temperature).softmax(dim=1)
        return (
            softened
            if softened.size(1) == vocabulary
            else F.pad(softened, (0, vocabulary - softened.size(1)))
        )


def divergences(logits: Tensor, probabilities: Tensor, temperature: float) -> Tensor:
    """[rows]: KL(teacher ‖ student), times the temperature squared so that its gradient keeps its size."""
    own = (logits / temperature).log_softmax(dim=1)
    return temperature**2 * F.kl_div(own, probabilities, reduction="none").sum(dim=1)


def divergences_and_slopes(
    logits: Tensor, probabilities: Tensor, temperature: float, group: Any = None
) -> tuple[Tensor, Tensor]:
    """And their gradient. In a `group`, each process has some of the columns."""
    own = logits / temperature
    if group is None:
        own = torch.log_softmax(own, dim=1, out=own if own.is_cpu else None)
    else:
        own -= reduced(group, own.amax(dim=1, keepdim=True), "MAX")
        own -= reduced(group, own.exp().sum(dim=1, keepdim=True)).log()
    each = (
        probabilities.clamp_min(torch.finfo(own.dtype).tiny).log_().sub_(own).mul_(probabilities).sum(dim=1)
    )
    apart = own.exp_().sub_(probabilities)
    each += apart.sum(dim=1)  # zero but for the rounding of the two softmaxes, which it takes out again
    each = each if group is None else reduced(group, each)
    return temperature**2 * each, apart.mul_(temperature)
