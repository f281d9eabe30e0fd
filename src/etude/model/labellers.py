"""Networks that give labels to rows or to tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.architecture import Architecture
from etude.model.inputs import Inputs
from etude.model.layers import Dropout, Linear, OutputLayer
from etude.model.networks import (
    CausalLM,
    Discriminator,
    InfillingLM,
    MaskedLM,
    MaskedPairLM,
    Network,
    Outputs,
    OwnNetwork,
)
from etude.model.task import CHOICE, CLASSIFICATION, TAGGING, Task

_POOLER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "relu": F.relu,
}


class Labeller(Network, ABC):
    @property
    def task(self) -> Task:
        assert self.architecture.task is not None
        return self.architecture.task

    @property
    def seq_len(self) -> int:
        return self.task.seq_len or min(self.architecture.context, 2048)

    @property
    @abstractmethod
    def output_layer(self) -> nn.Linear: ...

    def scores(self, inputs: Inputs) -> Tensor:
        """[read, labels]"""
        return label_scores(self.outputs(inputs).values, self.task)

    def output_parameters(self) -> list[nn.Parameter]:
        """Those that train at optim.head_lr_ratio."""
        return list(self.output_layer.parameters())

    def poolers(self) -> list[nn.Linear]:
        """The head's square layers before its output. `transformers` may keep one in the body."""
        body = {module for name, module in self.body.named_modules() if not name.startswith("pooler")}
        layers = (each for each in self.modules() if isinstance(each, nn.Linear) and each not in body)
        return [
            each for each in layers if each is not self.output_layer and each.in_features == each.out_features
        ]


def label_scores(outputs: Tensor, task: Task) -> Tensor:
    """[rows, labels] from a head's [rows, outputs]. Beside a lone logit, the first class gets zero."""
    return F.pad(outputs, (1, 0)) if task.one_logit else outputs


class _OwnLabeller(OwnNetwork, Labeller):
    def __init__(self, architecture: Architecture, pools: bool, plain: bool) -> None:
        """A `plain` head has no dropout and no bias."""
        super().__init__(architecture)
        hidden, (before_pooler, before_head) = architecture.hidden, architecture.head_dropouts
        self.pooler_dropout = Dropout(before_pooler)
        self.pooler = Linear(hidden, hidden) if pools else None
        self.dropout = Dropout(0 if plain else before_head)
        self.head = OutputLayer(hidden, len(self.task.outputs), bias=not plain)

    @property
    def output_layer(self) -> nn.Linear:
        return self.head

    def _headed(self, hidden: Tensor) -> Outputs:
        if self.pooler is not None:
            activation = _POOLER_ACTIVATIONS[self.architecture.pooler_activation]
            hidden = activation(self.pooler(self.pooler_dropout(hidden)))
        return Outputs(self.head(self.dropout(hidden)))


class Classifier(_OwnLabeller):
    kind = CLASSIFICATION

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, pools=not architecture.causal, plain=architecture.causal)


class Chooser(Classifier):
    """Gives one score to a question together with one of its choices."""

    kind = CHOICE


class Tagger(_OwnLabeller):
    kind = TAGGING

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, pools=False, plain=False)


NETWORKS: dict[str, type[OwnNetwork]] = {
    network.kind: network
    for network in (CausalLM, InfillingLM, MaskedLM, MaskedPairLM, Discriminator, Classifier, Chooser, Tagger)
}
