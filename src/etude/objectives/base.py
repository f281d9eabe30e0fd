"""The interface between the engine and what a model learns.

The engine owns the loop, the layout, the backward pass and the checkpoints. An objective says what
the examples are, turns some into a batch, and returns the batch's losses as sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from etude.config.fields import settled
from etude.config.schema import Config, ObjectiveConfig
from etude.data.corpus import Corpus
from etude.data.order import Example, Splits
from etude.files import to_json
from etude.hub.convert import config_of
from etude.hub.model_folder import write_model
from etude.model.architecture import Architecture
from etude.model.initialise import initialise
from etude.model.movable import Movable
from etude.model.networks import Network
from etude.randomness import Stream

MODEL_FILE = "model.json"  # in a checkpoint: how to find the main network among its weights

Tensors = Mapping[str, Tensor]
NetworkT = TypeVar("NetworkT", bound=Network)
_NONE: Tensors = MappingProxyType({})


@dataclass(frozen=True)
class Batch(Movable):
    """Objectives add their tensors as fields."""

    counts: Mapping[str, float]  # how many things each loss term will sum over
    tokens: int  # the real input tokens, for the speed figure


BatchT = TypeVar("BatchT", bound=Batch)


class Output(NamedTuple):
    """Every call gives the same keys, so that processes can add theirs together."""

    terms: Tensors  # summed losses; the engine divides each by its count in the whole step
    tallies: Tensors = _NONE  # sums of any fixed shape, for `metrics`
    carried: Tensors = _NONE  # [rows, ...] for the next step, kept only if this one is good


@dataclass(frozen=True)
class Setup:
    """What an objective is built from."""

    config: Config
    options: Any  # an instance of its `Options`
    corpus: Corpus
    architecture: Architecture

    @property
    def seq_len(self) -> int:
        return settled(self.config.data.seq_len)

    @property
    def stream(self) -> Stream:
        return Stream(self.config.seed)

    def new_network(
        self, kind: type[NetworkT], name: str = "model", architecture: Architecture | None = None
    ) -> NetworkT:
        network = kind(architecture or self.architecture)
        initialise(network, settled(self.config.model.init), self.stream.fork("init", name))
        return network


class Objective(nn.Module, ABC, Generic[Example, BatchT]):
    """Its parameters that require gradients are trained. They and its buffers are checkpointed."""

    Options: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    frozen: ClassVar[tuple[str, ...]] = ()  # submodules that never change: not trained, not saved

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.term_weights: dict[str, float] = {}  # 1 unless given

    @abstractmethod
    def networks(self) -> dict[str, Network]:
        """What the run exports, by folder. The one named `model` is the run's model."""

    @abstractmethod
    def splits(self) -> Splits[Example]: ...

    @abstractmethod
    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> BatchT:
        """Draw an example's randomness from its own stream, so that its neighbours do not matter."""

    @abstractmethod
    def forward(self, batch: BatchT, carried: Tensors) -> Output: ...

    def passes(self, batch: BatchT, stream: Stream) -> Sequence[BatchT]:
        """The forward and backward passes to make over a training batch.

        `stream` is the step's, the same in every micro-batch and process.
        """
        return [batch]

    def initial_carry(self) -> Tensors:
        """The state that one row of the batch hands from step to step, as it starts."""
        return _NONE

    def before_epoch(self, epoch: int) -> None:
        """Runs in every process, without gradients or dropout. Keep what it finds in buffers."""

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        """More figures, from each term's mean and the tallies of a step or a whole split."""
        return {}

    def score(self, metrics: Mapping[str, float]) -> float:
        """The best model is the one with the lowest score on validation."""
        return metrics["loss"]

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval().requires_grad_(False)
        return self

    def saved_tensors(self) -> dict[str, Tensor]:
        """The live parameters and buffers that a checkpoint holds, a tied one under its first name."""
        skipped = tuple(f"{name}." for name in self.frozen)
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if not name.startswith(skipped):
                unique.setdefault(id(tensor), (name, tensor))
        return dict(unique.values())

    def checkpoint_files(self) -> dict[str, str]:
        """What makes a checkpoint usable as a model without this class."""
        network = self.networks()["model"]
        saved_as = {id(tensor): name for name, tensor in self.saved_tensors().items()}
        tensors = {name: saved_as[id(parameter)] for name, parameter in network.named_parameters()}
        description = to_json({"config": config_of(network), "tensors": tensors})
        return {MODEL_FILE: description, **self.setup.corpus.tokenizer.files()}

    def export(self, name: str, folder: Path) -> None:
        write_model(folder, self.networks()[name], self.setup.corpus.tokenizer)
