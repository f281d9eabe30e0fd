"""Networks that give labels to rows or to tokens.

Networks that read audio.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.data.audio.features import FeatureConfig
from etude.model.backbone import AudioInput, ModelInput
from etude.model.config import TransformerConfig
from etude.model.layers import ACTIVATIONS, Dropout, Linear, OutputLayer, make_norm
from etude.model.networks import (
    HeadOutput,
    NativeNetwork,
    Network,
)
from etude.model.task import CHOICE, CLASSIFICATION, MIX, TAGGING, TaskConfig
from etude.model.transformer import Trace

_POOLER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "relu": F.relu,
}
FrameInputs = AudioInput  # MOVING: to backbone.AudioInput and data.collate.collate_clips


class TaskNetwork(Network, ABC):
    @property
    def task(self) -> TaskConfig:
        assert self.architecture.task is not None
        return self.architecture.task

    @property
    def seq_len(self) -> int:
        return self.task.seq_len or min(self.architecture.context, 2048)

    @property
    @abstractmethod
    def output_layer(self) -> nn.Linear: ...

    def scores(self, inputs: ModelInput) -> Tensor:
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


def label_scores(outputs: Tensor, task: TaskConfig) -> Tensor:
    """[rows, labels] from a head's [rows, outputs]. Beside a lone logit, the first class gets zero."""
    return F.pad(outputs, (1, 0)) if task.one_logit else outputs


class _OwnLabeller(NativeNetwork, TaskNetwork):
    def __init__(self, architecture: TransformerConfig, pools: bool, plain: bool) -> None:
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

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        if self.pooler is not None:
            activation = _POOLER_ACTIVATIONS[self.architecture.pooler_activation]
            hidden = activation(self.pooler(self.pooler_dropout(hidden)))
        return HeadOutput(self.head(self.dropout(hidden)))


class Classifier(_OwnLabeller):
    kind = CLASSIFICATION

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture, pools=not architecture.causal, plain=architecture.causal)


class Chooser(Classifier):
    """Gives one score to a question together with one of its choices."""

    kind = CHOICE


class Tagger(_OwnLabeller):
    kind = TAGGING

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture, pools=False, plain=False)


def target_of(architecture: TransformerConfig) -> FeatureConfig:
    """What an acoustic model predicts."""
    assert architecture.audio is not None
    return architecture.audio.linear if architecture.target == "linear" else architecture.audio


class AcousticModel(NativeNetwork):
    """Restores a spectrogram."""

    kind = "speech"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.head_dense = Linear(architecture.hidden, architecture.hidden)
        self.head_activation = ACTIVATIONS[architecture.activation]
        self.head_norm = make_norm(architecture, architecture.hidden)
        self.head = OutputLayer(architecture.hidden, target_of(architecture).width * architecture.stack)

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        return HeadOutput(self.head(self.head_norm(self.head_activation(self.head_dense(hidden)))))


class LayerMix(nn.Module):
    def __init__(self, depths: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(depths))

    def forward(self, states: Tensor) -> Tensor:
        # What the layers share would cancel in the weights' gradient, and leave only its rounding.
        shared = states.mean(dim=1).detach()
        return shared + ((states - shared[:, None]) * self.bias.softmax(dim=0)[:, None]).sum(dim=1)


class AudioClassifier(Classifier):
    """Reads the mean over a clip's frames."""

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.mix = LayerMix(architecture.layers + 1) if self.task.layer == MIX else None

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        assert isinstance(inputs, AudioInput)
        states = self.states_at(inputs, self.depths).float()
        sums = states.new_zeros(len(inputs.clip_lengths), *states.shape[1:]).index_add(
            0, inputs.clip_indices, states
        )
        return self.from_means(sums / inputs.clip_lengths[:, None, None])

    @property
    def depths(self) -> list[int]:
        """Those whose states it reads."""
        every, layer = list(range(self.architecture.layers + 1)), self.task.layer
        return every if layer == MIX else [every[layer if isinstance(layer, int) else -1]]

    def from_means(self, means: Tensor) -> HeadOutput:
        """[clips, depths, hidden]"""
        return self.apply_head(means[:, 0] if self.mix is None else self.mix(means))


def features_of(network: Network) -> FeatureConfig:
    assert network.architecture.audio is not None
    return network.architecture.audio
