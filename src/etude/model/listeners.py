"""Networks that read audio."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from etude.data.features import Features, Frames
from etude.model.architecture import Architecture
from etude.model.inputs import Inputs
from etude.model.labellers import NETWORKS, Classifier
from etude.model.layers import ACTIVATIONS, Linear, OutputLayer, make_norm
from etude.model.layout import Layout
from etude.model.networks import Network, Outputs, OwnNetwork
from etude.model.task import CLASSIFICATION, MIX
from etude.model.transformer import Trace


@dataclass(frozen=True)
class FrameInputs(Inputs):
    """Its tokens are [frames, width]. A row of the layout is a clip, or a chunk of one."""

    owners: Tensor  # [frames], into the clips
    sizes: Tensor  # [clips], in frames

    @classmethod
    def of_clips(cls, clips: Sequence[Sequence[Frames]], read: Tensor | None = None) -> "FrameInputs":
        rows, sizes = [row for clip in clips for row in clip], [sum(map(len, clip)) for clip in clips]
        layout = Layout.of([len(row) for row in rows], causal=False)
        owners = torch.from_numpy(np.repeat(np.arange(len(clips)), sizes))
        return cls(layout, torch.from_numpy(np.concatenate(rows)), None, read, owners, torch.tensor(sizes))


def target_of(architecture: Architecture) -> Features:
    """What an acoustic model predicts."""
    assert architecture.audio is not None
    return architecture.audio.linear if architecture.target == "linear" else architecture.audio


class AcousticModel(OwnNetwork):
    """Restores a spectrogram."""

    kind = "speech"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.head_dense = Linear(architecture.hidden, architecture.hidden)
        self.head_activation = ACTIVATIONS[architecture.activation]
        self.head_norm = make_norm(architecture, architecture.hidden)
        self.head = OutputLayer(architecture.hidden, target_of(architecture).width * architecture.stack)

    def _headed(self, hidden: Tensor) -> Outputs:
        return Outputs(self.head(self.head_norm(self.head_activation(self.head_dense(hidden)))))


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

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.mix = LayerMix(architecture.layers + 1) if self.task.layer == MIX else None

    def outputs(self, inputs: Inputs, trace: Trace | None = None) -> Outputs:
        assert isinstance(inputs, FrameInputs)
        states = self.states_at(inputs, self.depths).float()
        sums = states.new_zeros(len(inputs.sizes), *states.shape[1:]).index_add(0, inputs.owners, states)
        return self.from_means(sums / inputs.sizes[:, None, None])

    @property
    def depths(self) -> list[int]:
        """Those whose states it reads."""
        every, layer = list(range(self.architecture.layers + 1)), self.task.layer
        return every if layer == MIX else [every[layer if isinstance(layer, int) else -1]]

    def from_means(self, means: Tensor) -> Outputs:
        """[clips, depths, hidden]"""
        return self._headed(means[:, 0] if self.mix is None else self.mix(means))


def network_class(kind: str, architecture: Architecture) -> type[OwnNetwork]:
    """For a kind that is none of ours, one without a head."""
    listeners: dict[str, type[OwnNetwork]] = {"speech": AcousticModel, CLASSIFICATION: AudioClassifier}
    return (listeners if architecture.audio else NETWORKS).get(kind, OwnNetwork)


def features_of(network: Network) -> Features:
    assert network.architecture.audio is not None
    return network.architecture.audio
