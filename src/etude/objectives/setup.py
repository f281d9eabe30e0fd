"""What an objective is built from: its settings, its data, and ways to make its networks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from etude.config.fields import settled
from etude.config.pretraining import PRETRAINING, Pretraining
from etude.config.schema import Config
from etude.data.corpus import Corpus
from etude.data.data_files import Data
from etude.data.order import Splits
from etude.data.packing import Passage, passage_splits
from etude.data.streams import stream_splits
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.hub.families import for_kind
from etude.hub.pretrained import Pretrained
from etude.model.architecture import Architecture
from etude.model.deferred import unfilled
from etude.model.inheritance import Inheritance, Inherited
from etude.model.initialise import initialise
from etude.model.networks import CausalLM, InfillingLM, MaskedLM, Network, OwnNetwork
from etude.model.task import Task
from etude.objectives.restriction import restrict
from etude.observer import Observer
from etude.randomness import Stream

NetworkT = TypeVar("NetworkT", bound=OwnNetwork)


class Frozen(NamedTuple):
    """A MODEL that a run reads but never changes, and so opens anew each time that it continues."""

    network: Network
    tokenizer: Tokenizer
    digest: str  # of its weights
    load: Callable[[], Network]  # another copy, whole and on this process's device


@dataclass(frozen=True)
class Setup:
    """The networks get their values only after the objective is built."""

    config: Config
    options: Any  # an instance of its `Options`
    corpus: Data
    architecture: Architecture
    pretrained: Pretrained | None
    open_model: Callable[[str], Pretrained]
    # By the key that names it, and whether a body without a head will do.
    open_frozen: Callable[[str, bool], Frozen]
    phase: int
    observer: Observer  # a real one only as a run begins

    @property
    def seq_len(self) -> int:
        return settled(self.config.data.seq_len)

    @property
    def batch_size(self) -> int:
        return settled(self.config.train.batch_size)

    @property
    def stream(self) -> Stream:
        return Stream(self.config.seed)

    @property
    def order(self) -> Stream:
        return self.stream.fork("order", self.phase) if self.phase else self.stream.fork("order")

    def passages(self, reserved: int = 0, streamed: bool = False) -> Splits[Passage]:
        """The text in pieces that leave `reserved` tokens of a sequence free.

        If `streamed`, each row of a model with memory goes on where it left off.
        """
        if self.seq_len <= reserved:
            raise ConfigError(f"data.seq_len={self.seq_len} leaves no room beside {reserved} special tokens.")
        length, packing = self.seq_len - reserved, self.config.data.packing
        assert isinstance(self.corpus, Corpus)
        if not (streamed and self.architecture.memory):
            splits = passage_splits(self.corpus, length, packing, self.order)
        elif packing:
            splits = stream_splits(self.corpus, length, self.batch_size)
        else:
            raise ConfigError(
                "A model with memory reads documents end to end. Set model.memory=0 or pack them."
            )
        return replace(splits, tokens_per_example=splits.tokens_per_example + reserved)

    @property
    def language_network(self) -> type[OwnNetwork]:
        """The kind of language model that the architecture makes."""
        if self.architecture.span_positions:
            return InfillingLM
        return CausalLM if self.architecture.causal else MaskedLM

    def main_network(self, kind: type[OwnNetwork], task: Task | None = None) -> Any:
        """A new one, or `model.pretrained`, which may come as an adapter instead."""
        if self.pretrained is None:
            return self.new_network(kind, architecture=replace(self.architecture, task=task))
        network = self.pretrained.network(kind.kind, self.corpus.tokenizer, self.stream.fork("init"), task)
        restrict(
            network, self.config, self.pretrained, self.stream.fork("init", "lora"), self.corpus.tokenizer
        )
        return network

    def saved_network(self, name: str, kind: type[NetworkT]) -> NetworkT:
        """Another MODEL, such as one that the objective's options name."""
        network = self.open_model(name).network(
            kind.kind, self.corpus.tokenizer, self.stream.fork("init", name)
        )
        if not isinstance(network, kind):
            raise ConfigError(f"{name} runs only through the adapter, which this objective cannot use.")
        return network

    def new_network(
        self, kind: type[NetworkT], name: str = "model", architecture: Architecture | None = None
    ) -> NetworkT:
        if not (architecture := for_kind(architecture or self.architecture, kind.kind)):
            raise ConfigError(
                f"model.family={self.config.model.family} has no {kind.kind} model for this objective."
            )
        network = unfilled(kind, architecture)
        initialise(network, self.config.model.init or "classic", self.stream.fork("init", name))
        if self.pretrained is None:  # a run that goes on from it takes its rates from these
            how = {PRETRAINING: Pretraining.of(self.config).model_dump(mode="json")}
            network.inheritance = Inheritance(how, Inherited())
        return network
