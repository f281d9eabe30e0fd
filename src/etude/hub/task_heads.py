"""The output layer of a task's head, made from the one that a saved model has."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from etude.model.deferred import Source, supply
from etude.model.labellers import Labeller


def keep_head(network: Labeller, saved: Mapping[str, Source], rows: Sequence[int | None]) -> None:
    """Give each label its row of the `saved` layer's `weight` and `bias`, as `Task.rows_in` maps them."""
    task = network.task
    for name, parameter in network.output_layer.named_parameters():
        # A saved regression head predicts in the target's unit, and one that trains in standardised units.
        shift = task.shift if name == "bias" else 0.0
        supply(parameter, partial(_rearranged, saved[name], rows, shift, task.scale))


def _rearranged(source: Source, rows: Sequence[int | None], shift: float, scale: float) -> Tensor:
    """A new label starts at the mean of the saved ones, so that it changes no prediction before training.

    Beside a lone logit it starts at zero, since a softmax over zero and that logit is the logit's sigmoid.
    """
    saved = source().float()
    new = saved.mean(dim=0) if len(saved) > 1 else torch.zeros_like(saved[0])
    return (torch.stack([new if row is None else saved[row] for row in rows]) - shift) / scale
