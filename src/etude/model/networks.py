"""The transformer with a head: the unit that is saved, exported and loaded."""

from typing import ClassVar

import torch
from torch import nn

from etude.model.architecture import Architecture
from etude.model.layers import OutputLayer
from etude.model.transformer import Transformer


class Network(nn.Module):
    kind: ClassVar[str]

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.transformer = Transformer(architecture)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class CausalLM(Network):
    kind = "causal"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.head = OutputLayer(architecture.hidden, architecture.vocab_size, bias=False)
        if architecture.tie_embeddings:
            self.head.weight = self.transformer.embeddings.tokens.weight


NETWORKS: dict[str, type[Network]] = {network.kind: network for network in (CausalLM,)}
