"""What an objective is built from: its settings, its data, and ways to make its networks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from etude.config.phases import PhaseConfig
from etude.config.schema import ResolvedConfig
from etude.config.settings import PRETRAINING, Pretraining
from etude.data.dataset import Dataset
from etude.data.sampler import Splits
from etude.data.text.corpus import TextDataset
from etude.data.text.packing import Passage, passage_splits, stream_splits
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.hf.families.registry import adapt_to_kind
from etude.hf.peft.import_adapter import StartingAdapter
from etude.hf.peft.targets import apply_lora
from etude.hf.pretrained import Pretrained
from etude.hf.task_config import read_task_config
from etude.model.config import LoRA, TaskConfig, TransformerConfig
from etude.model.lazy_weights import build_on_meta, initialise
from etude.model.lora import count_frozen_blocks, freeze
from etude.model.networks import (
    CausalLM,
    InfillingLM,
    Inheritance,
    Inherited,
    MaskedLM,
    NativeNetwork,
    Network,
)
from etude.objectives.unigram import Unigram
from etude.tasks.registry import TASKS, find_task, network_class
from etude.utils.files import is_run_folder
from etude.utils.rng import Stream

NetworkT = TypeVar("NetworkT", bound=NativeNetwork)


class FrozenModel(NamedTuple):
    """A MODEL that a run reads but never changes, and so opens anew each time that it resumes."""

    network: Network
    tokenizer: Tokenizer
    digest: str  # of its weights, and of how they are quantized
    load: Callable[[], Network]  # another copy, unsharded and on this rank's device


class OpenFrozen(Protocol):
    """The type of `Setup.open_frozen`."""

    def __call__(self, key: str, headless: bool, name: str | None = None) -> FrozenModel:
        """Open the MODEL that a config key names, or `name` for that key. If `headless`, a body will do."""


@dataclass(frozen=True)
class Setup:
    """The argument of an objective's constructor. The networks that it makes get their weights later."""

    config: ResolvedConfig
    options: Any  # an instance of the objective's `Options`
    corpus: Dataset
    architecture: TransformerConfig
    pretrained: Pretrained | None
    open_model: Callable[[str], Pretrained]  # takes a run, a folder or a hub name
    open_frozen: OpenFrozen
    phases: Sequence[PhaseConfig]  # all of the run's
    phase: int
    adapter: StartingAdapter | None = None  # if `model.pretrained` is one; `pretrained` is then its base

    @property
    def seq_len(self) -> int:
        """The most tokens in a row, which is `data.seq_len`."""
        return self.config.data.seq_len

    @property
    def batch_size(self) -> int:
        """The rows in one step over all ranks, which is `train.batch_size`."""
        return self.config.train.batch_size

    @property
    def stream(self) -> Stream:
        """The root of the run's randomness."""
        return Stream(self.config.seed)

    @property
    def has_steady_batches(self) -> bool:
        """Whether all batches from one shuffle to the next are alike, so that a feed may sort ahead."""
        shuffles = {each.shuffle for each in self.phases}
        return len(shuffles) == len(self.phases) and not self.config.train.ramp.is_on

    @property
    def validation_rows(self) -> int | None:
        """The most rows of a source to validate on. Phases that go on in the data score the same ones."""
        alike = [each.config for each in self.phases if each.shuffle == self.shuffle] or [self.config]
        batches = self.config.eval.max_batches
        return batches and batches * max(config.train.batch_size for config in alike)

    @cached_property
    def weights(self) -> list[float] | None:
        """The weight of each training source in this phase, if they have any."""
        given, names = self.config.data.weights, list(self.corpus.train_sizes())
        if given is None:
            return self.corpus.weights
        where = f"Phase {self.phase + 1} in phases: data.weights" if self.config.phases else "data.weights"
        if unknown := [name for name in given if name not in names]:
            raise ConfigError(f"{where}: data.train has no source {unknown[0]}. It has {', '.join(names)}.")
        if missing := [name for name in names if name not in given]:
            raise ConfigError(f"{where} lacks {missing[0]}. Give every source a weight, which may be 0.")
        return [given[name] for name in names]

    @property
    def shuffle(self) -> int:
        """The phase in which the data was last shuffled anew. A branch keeps it as its `phase`."""
        return self.phases[self.phase].shuffle if self.config.phases else self.phase

    @property
    def order(self) -> Stream:
        """The randomness that shuffles this phase's data."""
        return self.stream.fork("order", self.shuffle) if self.shuffle else self.stream.fork("order")

    @cached_property
    def saved_task(self) -> TaskConfig | None:
        """The task that the starting model's head was trained for, if any."""
        return read_task_config(self.pretrained.config) if self.pretrained else None

    @cached_property
    def unigram(self) -> Unigram:
        """The token frequencies of the training text, for a baseline."""
        return Unigram.of_corpus(replace(self.corpus, weights=self.weights))

    def passages(self, reserved: int = 0, streamed: bool = False) -> Splits[Passage]:
        """Return the text, cut into passages that leave `reserved` tokens of a sequence free.

        If `streamed`, each row of a model with XL memory goes on where it left off.
        """
        if self.seq_len <= reserved:
            raise ConfigError(f"data.seq_len={self.seq_len} leaves no room beside {reserved} special tokens.")
        length, packing = self.seq_len - reserved, self.config.data.packing
        assert isinstance(self.corpus, TextDataset)
        if not (streamed and self.architecture.memory):
            splits = passage_splits(replace(self.corpus, weights=self.weights), length, packing, self.order)
        elif packing:
            splits = stream_splits(self.corpus, length, self.batch_size)
        else:
            raise ConfigError(
                "A model with memory reads documents end to end. Set model.memory=0 or pack them."
            )
        return replace(splits, tokens_per_example=splits.tokens_per_example + reserved)

    @property
    def language_network(self) -> type[NativeNetwork]:
        """The kind of language model that the architecture makes."""
        if self.architecture.span_positions:
            return InfillingLM
        return CausalLM if self.architecture.causal else MaskedLM

    def main_network(self, kind: type[NativeNetwork], task: TaskConfig | None = None) -> Any:
        """Build the run's model: a new one, or `model.pretrained`, which may come as an `HFModel` instead."""
        name = task.kind if task else kind.kind
        if task and not find_task(name, self.architecture):
            wanted = TASKS[name]
            model = "model.pretrained" if self.pretrained else "a new model of this recipe"
            raise ConfigError(
                f"A {wanted.title} starts from {' or '.join(wanted.bodies)}, but {model} is "
                f"{self.architecture.body}."
            )
        if self.pretrained is None:
            return self.new_network(kind, architecture=replace(self.architecture, task=task))
        network = self.pretrained.network(name, self.corpus.tokenizer, self.stream.fork("init"), task)
        _freeze_or_add_lora(network, self)
        return network

    def task_network(self, task: TaskConfig) -> Any:
        """Build the run's model with the head of a registered task."""
        return self.main_network(network_class(task.kind, self.architecture), task)

    def saved_network(self, name: str, kind: type[NetworkT]) -> NetworkT:
        """Load another MODEL, such as one that the objective's options name."""
        stream = self.stream.fork("init", name)
        network = self.open_model(name).network(kind.kind, self.corpus.tokenizer, stream)
        if not isinstance(network, kind):
            raise ConfigError(
                f"{name} runs only through the transformers backend, which this objective cannot use."
            )
        return network

    def new_network(
        self, kind: type[NetworkT], name: str = "model", architecture: TransformerConfig | None = None
    ) -> NetworkT:
        """Build a network with random weights, which `name` seeds. By default it has the run's shape."""
        architecture = adapt_to_kind(architecture or self.architecture, kind.kind)
        if architecture is None:
            raise ConfigError(
                f"model.family={self.config.model.family} has no {kind.kind} model for this objective."
            )
        network = build_on_meta(kind, architecture)
        initialise(network, self.config.model.init or "classic", self.stream.fork("init", name))
        if self.pretrained is None:  # a run that starts from this model takes its learning rates from these
            pretraining = {PRETRAINING: Pretraining.from_config(self.config).model_dump(mode="json")}
            network.inheritance = Inheritance(pretraining, Inherited())
        return network


def _freeze_or_add_lora(network: Network, setup: Setup) -> None:
    """Apply `model.freeze` and `model.lora` to a pretrained network.

    Embeddings with new rows train whatever else is frozen, and so do the rows of `model.train_tokens`.
    """
    assert setup.pretrained is not None
    config, model, saved = setup.config, setup.config.model, setup.pretrained.saved_architecture
    grown = bool(config.tokenizer.add_tokens) or network.architecture.vocab_size > saved.vocab_size
    token_ids = _find_token_ids(model.train_tokens or (), setup.corpus.tokenizer)
    if model.lora.rank is None and setup.adapter is None:
        if model.freeze is not None:
            freeze(network, model.freeze, train_embeddings=grown or bool(token_ids))
        return
    if network.architecture.experts != saved.experts:
        raise ConfigError("model.lora would leave the new experts untrained. Upcycle the model first.")
    if setup.adapter:
        setup.adapter.add_to(network, model.lora.dropout, grown, token_ids)
        return
    base, targets = model.pretrained, model.lora.targets
    assert base is not None and model.lora.rank is not None and model.lora.alpha is not None
    lora = LoRA(
        rank=model.lora.rank,
        alpha=model.lora.alpha,
        dropout=model.lora.dropout,
        targets=targets if isinstance(targets, str) else tuple(targets),
        first_block=count_frozen_blocks(model.freeze, len(network.blocks)),
        trains_tables=grown,
        base=str(Path(base) / "model") if is_run_folder(Path(base)) else base,
        token_ids=() if grown else token_ids,
    )
    apply_lora(network, lora, setup.stream.fork("init", "lora"))


def _find_token_ids(tokens: Sequence[str], tokenizer: Tokenizer) -> tuple[int, ...]:
    ids = set[int]()
    for token in tokens:
        id_ = tokenizer.backend.token_to_id(token)
        if id_ is None:
            raise ConfigError(f"model.train_tokens has {token!r}, which is not one token of the tokenizer.")
        ids.add(id_)
    return tuple(sorted(ids))
