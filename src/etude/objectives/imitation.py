"""A student's losses on a teacher's inner workings: its hidden states and its attention scores."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.errors import ConfigError
from etude.hub.adapter import Adapter
from etude.model.layout import Layout
from etude.model.networks import Network
from etude.model.transformer import Trace
from etude.objectives.setup import Frozen, Setup
from etude.randomness import Stream

Depths = Sequence[tuple[int, int]]  # the student's, and the teacher's that it is to match


class Matched(NamedTuple):
    states: Depths
    scores: Depths  # of attention


class Projection(nn.Linear):
    """From the student's width to the teacher's. A narrower student uses its leading columns."""

    def __init__(self, inputs: int, outputs: int, stream: Stream) -> None:
        self._stream = stream
        super().__init__(inputs, outputs)

    @classmethod
    def to_width_of(cls, teacher: Network, setup: Setup) -> "Projection":
        return cls(
            setup.architecture.hidden, teacher.architecture.hidden, setup.stream.fork("init", "projection")
        )

    def reset_parameters(self) -> None:
        """A student that began as its teacher matches it from the start."""
        nn.init.zeros_(self.bias)
        if self.in_features == self.out_features:
            nn.init.eye_(self.weight)
        else:
            generator = torch.Generator().manual_seed(self._stream.key)
            nn.init.normal_(self.weight, std=0.5 * self.in_features**-0.5, generator=generator)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight[:, : input.size(1)], self.bias)


def open_teacher(setup: Setup, headless: bool = False) -> Frozen:
    name = setup.options.teacher
    teacher, tokenizer = setup.open_frozen("objective.teacher", headless), setup.corpus.tokenizer
    if not (tokenizer.includes(teacher.tokenizer) and teacher.tokenizer.includes(tokenizer)):
        raise ConfigError(
            f"The student's vocabulary, of {tokenizer.vocab_size:,} tokens, is not that of {name}, of "
            f"{teacher.tokenizer.vocab_size:,}. Each id must mean the same to both."
        )
    architecture = teacher.network.architecture
    if setup.seq_len > architecture.context:
        raise ConfigError(
            f"data.seq_len={setup.seq_len}, but the teacher reads at most {architecture.context}."
        )
    if architecture.causal != setup.architecture.causal:
        raise ConfigError(f"One of the student and {name} is an encoder, and the other a decoder.")
    return teacher


def check_attention(student: Network, teacher: Network) -> None:
    for network in (student, teacher):
        if isinstance(network, Adapter) or network.architecture.positions == "relative":
            raise ConfigError(
                "objective.attention_weight must be 0: this architecture does not give its scores."
            )
    if (own := student.architecture.heads) != teacher.architecture.heads:
        raise ConfigError(
            f"objective.attention_weight needs the teacher's {teacher.architecture.heads} heads, "
            f"but the student has {own}."
        )


def matched_depths(teacher: Network, setup: Setup) -> Matched:
    """Evenly spread. But a block that was cut from the teacher imitates its own attention there."""
    own, theirs = setup.architecture.layers, teacher.architecture.layers
    states = [(depth, -(-depth * theirs // own)) for depth in range(own + 1)]
    scores = states[1:]
    uncut = setup.pretrained.saved_architecture.layers if setup.pretrained else 0
    if (kept := setup.config.model.keep_layers) and uncut == theirs:
        scores = [(depth, block + 1) for depth, block in enumerate(kept, start=1)]
    first = -1 if setup.options.matched == "last" else 0
    return Matched(states[first:], scores[first:] if setup.options.attention_weight else [])


def hidden_loss(student: Trace, teacher: Trace, depths: Depths, projection: Projection) -> Tensor:
    """Summed over the tokens, and averaged over the features and the depths."""
    errors = [
        projection(student.states[own]).float() - teacher.states[theirs].float() for own, theirs in depths
    ]
    return torch.stack([error.square().sum() / error.size(1) for error in errors]).mean()


def attention_loss(student: Trace, teacher: Trace, depths: Depths, layout: Layout) -> Tensor:
    """Summed over the pairs of a query and a key that it sees, and averaged over the heads and the depths."""
    seen, losses = seen_pairs(layout)[:, None], []
    for own, theirs in depths:
        error = student.heads[own].scores(layout).float() - teacher.heads[theirs].scores(layout).float()
        losses.append((error * seen).square().sum() / error.size(1))
    return torch.stack(losses).mean()


def seen_pairs(layout: Layout) -> Tensor:
    """[rows, queries, keys], without the padding."""
    real = layout.pad(torch.ones_like(layout.positions, dtype=torch.bool))
    return layout.visible() & real[:, :, None] & real[:, None, :]
