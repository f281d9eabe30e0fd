"""Gradient caching (Gao et al., 2021): a loss over the global batch, at any micro-batch size and layout.

The features of all examples are found first, and from them the loss's gradient for each. Every micro-batch
then makes a backward pass from those gradients alone. A rank's first micro-batch keeps its activations
meanwhile, so only the others run twice, and a batch that fits whole costs nothing more.
"""

import io
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from etude.distributed.context import DistributedContext
from etude.objectives.base import Contrastive, Output, Tensors
from etude.training.metrics import DeviceSums


class GradientCache:
    """The features of one step's micro-batches on this rank, and then the loss's gradient for them.

    `weigh` turns loss terms into the parts of the loss that is differentiated.
    """

    def __init__(
        self,
        objective: Contrastive,
        context: DistributedContext,
        sums: DeviceSums,
        weigh: Callable[[Tensors], list[Tensor]],
    ) -> None:
        self._objective, self._context, self._sums, self._weigh = objective, context, sums, weigh
        self._features: dict[int, Tensors] = {}  # by the micro-batch's first row
        self._is_complete = False

    def add(self, rows: range, features: Tensors) -> None:
        """Keep the features of these rows of the global batch. Filler has no rows."""
        if rows:
            leaves = {
                name: each.detach().requires_grad_(each.is_floating_point())
                for name, each in features.items()
            }
            self._features[rows.start] = leaves

    def stand_in_losses(self, rows: range, features: Tensors) -> list[Tensor]:
        """Return terms that give these features the loss's gradient. All others must have been added."""
        if not self._is_complete:
            self.add(rows, features)
            output = compare_globally(self._objective, self._context, self._features, self._sums)
            if self._features:
                torch.stack(self._weigh(output.terms)).sum().backward()
            self._is_complete = True
        gradients = {name: each.grad for name, each in self._features[rows.start].items()} if rows else {}
        return [
            (each * (0 if (gradient := gradients.get(name)) is None else gradient)).sum()
            for name, each in features.items()
            if each.requires_grad
        ]


def compare_globally(
    objective: Contrastive, context: DistributedContext, local: Mapping[int, Tensors], sums: DeviceSums
) -> Output:
    """Return the output of a global batch, from this rank's features by first row, and add it to `sums`."""
    parts = dict(local)
    if context.world_size > 1:
        encoded = io.BytesIO()
        torch.save(
            {row: {name: each.detach() for name, each in own.items()} for row, own in local.items()}, encoded
        )
        for payload in context.all_gather_bytes(encoded.getvalue()):
            parts = torch.load(io.BytesIO(payload), context.device, weights_only=True) | parts
    ordered = [parts[row] for row in sorted(parts)]
    output = objective.compare({name: torch.cat([own[name] for own in ordered]) for name in ordered[0]})
    sums.add(output, float(context.local_rows(context.data_parallel_size).start == 0))  # all ranks have it
    return output
