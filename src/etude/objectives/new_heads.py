"""How a classifier's head starts and how fast it learns, where each of its outputs is rarely true.

That is so with several labels a row, and with many classes. At the rate that suits a pretrained body, such a
head takes thousands of steps to tell its labels apart.
"""

from functools import partial

import torch
from torch import Tensor

from etude.config.keys import Settings
from etude.config.schema import Config
from etude.hub.pretrained import Pretrained
from etude.hub.task_config import head_of, task_of
from etude.model.deferred import edit, supply
from etude.model.labellers import Labeller
from etude.model.task import Task
from etude.objectives.setup import Setup

_MANY_CLASSES = 16
_HEAD_RATE, _TUNED_WIDTH = 1e-2, 384
_MOST_RATIO = 500.0
_SMALLEST_CHANCE = 1e-7


def has_sparse_targets(config: Config) -> bool:
    options = config.objective.model_dump()
    return options["problem"] == "multi_label" or len(options["labels"] or ()) >= _MANY_CLASSES


def head_rate_defaults(config: Config, pretrained: Pretrained | None) -> Settings:
    """optim.head_lr_ratio, if the head has new labels to learn.

    Adam moves a logit by about the rate times the summed sizes of the head's inputs, so a wider model gets a
    lower rate. A decoder's states pass through no pooler to bound them, and are several times larger.
    """
    if not (pretrained and config.optim.lr and config.optim.name == "adamw" and has_sparse_targets(config)):
        return {}
    head, architecture = head_of(pretrained.config), pretrained.saved_architecture
    rows = head.rows_for(config.objective.model_dump()["labels"]) if head else None
    if rows and None not in rows:
        return {}
    rate = _HEAD_RATE * min(1.0, _TUNED_WIDTH / architecture.hidden) ** 1.5
    ratio = rate / config.optim.lr / (10 if architecture.causal else 1)
    return {"optim.head_lr_ratio": float(f"{min(_MOST_RATIO, max(1.0, ratio)):.2g}")}


def start_head(network: Labeller, priors: Tensor, setup: Setup) -> None:
    """Start each new label's bias at its logit among `priors`, and a new head's pooler as the identity.

    Without the bias, the first steps bend the whole body to say that labels are rare. A pooler that was not
    trained with the head only distorts the states: all-MiniLM-L6-v2's shrinks them to a sixth.
    """
    if setup.pretrained and setup.pretrained.saved is None:  # a checkpoint will fill the network
        return
    rows, bias = network.task.rows_in(_saved_task(setup)), network.output_layer.bias
    # Classes compete, so a new one's bias has to stay on the scale of those that were kept.
    if bias is not None and (rows is None or network.task.problem == "multi_label"):
        new = torch.tensor([row is None for row in rows or [None] * len(priors)])
        edit(bias, lambda values: values.copy_(torch.where(new, priors, values)))
    if rows is None and setup.pretrained:
        for pooler in network.poolers():
            supply(pooler.weight, partial(torch.eye, pooler.in_features))
            if pooler.bias is not None:
                supply(pooler.bias, partial(torch.zeros, pooler.in_features))


def starting_thresholds(task: Task, setup: Setup) -> Tensor:
    """[labels] of logits: the starting model's, where it has them, and otherwise a probability of a half."""
    saved = _saved_task(setup)
    rows = task.rows_in(saved)
    if not (saved and saved.thresholds and rows):
        return torch.zeros(len(task.labels))
    chances = [0.5 if row is None else saved.thresholds[row] for row in rows]
    return torch.tensor(chances, dtype=torch.float64).logit(_SMALLEST_CHANCE).float()


def _saved_task(setup: Setup) -> Task | None:
    return task_of(setup.pretrained.config) if setup.pretrained else None
