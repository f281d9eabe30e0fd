"""The networks whose heads label rows or tokens, and those that read audio."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.model.backbone import AudioInput, ModelInput
from etude.model.config import (
    CHOICE,
    CLASSIFICATION,
    CTC,
    MIX,
    QA,
    REWARD,
    TAGGING,
    TaskConfig,
    TransformerConfig,
)
from etude.model.layers import ACTIVATIONS, Dropout, Linear, OutputLayer, make_norm, optional_norm
from etude.model.layout import select
from etude.model.networks import HeadOutput, NativeNetwork, Network
from etude.model.transformer import Trace

_DEFAULT_SEQ_LEN = 2048  # for a head that does not say what it was trained with
_POOLER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, **ACTIVATIONS}


class TaskNetwork(Network, ABC):
    """A network whose head was trained for a labelling task, native or on the transformers backend."""

    @property
    def seq_len(self) -> int:
        return self.task.seq_len or min(self.architecture.context, _DEFAULT_SEQ_LEN)

    @property
    @abstractmethod
    def output_layer(self) -> nn.Linear:
        """The head's last layer, which has a row for each output."""

    def scores(self, inputs: ModelInput) -> Tensor:
        """Return the logit of each label, [output positions, labels]."""
        return label_scores(self.outputs(inputs).values, self.task)

    def output_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that train at optim.head_lr_ratio."""
        return list(self.output_layer.parameters())

    def poolers(self) -> list[nn.Linear]:
        """Return the head's square layers before its output. `transformers` may keep one in the body."""
        body = {module for name, module in self.body.named_modules() if not name.startswith("pooler")}
        layers = (each for each in self.modules() if isinstance(each, nn.Linear) and each not in body)
        square = (layer for layer in layers if layer.in_features == layer.out_features)
        return [layer for layer in square if layer is not self.output_layer]


def label_scores(outputs: Tensor, task: TaskConfig) -> Tensor:
    """Turn a head's [rows, outputs] into [rows, labels]. Beside a lone logit, the first class gets zero."""
    return F.pad(outputs, (1, 0)) if task.one_logit else outputs


class _NativeTaskNetwork(NativeNetwork, TaskNetwork):
    def __init__(self, architecture: TransformerConfig, pools: bool, plain: bool) -> None:
        """Build the head. A `plain` one has no dropout and no bias."""
        super().__init__(architecture)
        hidden, (before_pooler, before_head) = architecture.hidden, architecture.head_dropouts
        self.pooler_dropout = Dropout(before_pooler)
        self.pooler = Linear(hidden, hidden, architecture.head_dense_bias) if pools else None
        self.pooler_norm = optional_norm(architecture, architecture.normed_pooler)
        self.dropout = Dropout(0 if plain else before_head)
        self.head = OutputLayer(hidden, len(self.task.outputs), bias=not plain)

    @property
    def output_layer(self) -> nn.Linear:
        return self.head

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        if self.pooler is not None:
            activation = _POOLER_ACTIVATIONS[self.architecture.pooler_activation]
            hidden = self.pooler_norm(activation(self.pooler(self.pooler_dropout(hidden))))
        return HeadOutput(self.head(self.dropout(hidden)))


class Classifier(_NativeTaskNetwork):
    """Labels a row: an encoder by a pooler on its first token or its mean, and a decoder by its last."""

    kind = CLASSIFICATION

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture, pools=not architecture.causal, plain=architecture.causal)

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        if self.architecture.pooling == "cls":
            return super().outputs(inputs, trace)
        layout, firsts = inputs.layout, inputs.output_positions
        hidden = self.hidden_states(replace(inputs, output_positions=None), trace)
        runs = layout.pad(layout.run_ids() + 1)  # [rows, width], with 0 for padding
        own = runs == select(layout.unpad(runs), firsts)[:, None]  # a row has one output position
        return self.apply_head(
            (layout.pad(hidden) * own[:, :, None]).sum(dim=1) / own.sum(dim=1, keepdim=True)
        )


class Chooser(Classifier):
    """For multiple choice: it gives one score to a question together with one of its choices."""

    kind = CHOICE


class RewardModel(Classifier):
    """Gives one score to a prompt together with an answer."""

    kind = REWARD


class Tagger(_NativeTaskNetwork):
    """Labels each token."""

    kind = TAGGING

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture, pools=architecture.normed_pooler, plain=False)


class Answerer(Tagger):
    """Scores each token as the start of the answer to a question, and as its end."""

    kind = QA


class Transcriber(Tagger):
    """Gives each frame of a speech encoder a character or a blank, for CTC."""

    kind = CTC


class WaveEncoder(TaskNetwork, ABC):
    """A `Transcriber` that makes its own frames, from a `WaveInput`."""

    @abstractmethod
    def count_frames(self, samples: int) -> int:
        """Return the number of frames that it makes of this many samples."""


class AcousticModel(NativeNetwork):
    """A speech encoder with the head for pre-training, which restores a spectrogram."""

    kind = "speech"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.head_dense = Linear(architecture.hidden, architecture.hidden)
        self.head_activation = ACTIVATIONS[architecture.activation]
        self.head_norm = make_norm(architecture, architecture.hidden)
        self.head = OutputLayer(architecture.hidden, architecture.target_dim)

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        return HeadOutput(self.head(self.head_norm(self.head_activation(self.head_dense(hidden)))))


class LayerMix(nn.Module):
    """A learned weighted mean over depths, from [clips, depths, hidden] to [clips, hidden]."""

    def __init__(self, depths: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(depths))

    def forward(self, states: Tensor) -> Tensor:
        """Average the depths, with weights that are a softmax of one learned number for each."""
        # What the layers share would cancel in the weights' gradient, and leave only its rounding.
        shared = states.mean(dim=1).detach()
        return shared + ((states - shared[:, None]) * self.bias.softmax(dim=0)[:, None]).sum(dim=1)


class AudioClassifier(Classifier):
    """Labels a clip from the mean of its frames' hidden states."""

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.mix = LayerMix(architecture.layers + 1) if self.task.layer == MIX else None

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        assert isinstance(inputs, AudioInput)
        states = self.states_at(inputs, self.depths).float()
        lengths = inputs.clip_lengths
        sums = states.new_zeros(len(lengths), *states.shape[1:]).index_add(0, inputs.clip_indices, states)
        return self.from_means(sums / lengths[:, None, None])

    @property
    def depths(self) -> list[int]:
        """The depths whose hidden states the head reads."""
        every, layer = list(range(self.architecture.layers + 1)), self.task.layer
        return every if layer == MIX else [every[layer if isinstance(layer, int) else -1]]

    def from_means(self, means: Tensor) -> HeadOutput:
        """Run the head on each clip's mean states, [clips, depths, hidden]."""
        return self.apply_head(means[:, 0] if self.mix is None else self.mix(means))
