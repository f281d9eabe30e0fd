"""The interface between the engine and what a model learns.

The engine owns the loop, the layout, the backward pass and the checkpoints. An objective says what
the examples are, turns some into a batch, and returns the batch's losses as sums.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from etude.config.recipes import Recipe
from etude.config.schema import Config, ObjectiveConfig
from etude.data.dataset import DatasetBuilder
from etude.data.sampler import Example, Splits
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.masking import has_own_masks, prepare_for_infilling
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, suggest
from etude.evaluation.result import EvalResult
from etude.hf.model_folder import export_dtype
from etude.hf.pretrained import Pretrained
from etude.hf.tensor_files import LazyTensor
from etude.model.layout import Movable
from etude.model.lazy_weights import set_values
from etude.model.networks import Network
from etude.objectives.expert_terms import EXPERT_DIRECTIONS, LOAD, ExpertTerms, load_figures
from etude.objectives.exporting import described, export_names, write_export
from etude.objectives.illustration import Illustration, illustrate_next_tokens
from etude.objectives.samples import Sampler
from etude.objectives.setup import Setup
from etude.utils.files import to_json
from etude.utils.metrics import Direction, Metric, find_direction, to_cost
from etude.utils.rng import Stream

MODEL_FILE = "model.json"  # in a checkpoint: how to find the main network among its weights

Tensors = Mapping[str, Tensor]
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
    answers: Sequence[Mapping[str, Any]] = ()  # if it `predicts` and is not training: one for each example


class Objective(nn.Module, ABC, Generic[Example, BatchT]):
    """Its parameters that require gradients are trained. They and its buffers are checkpointed."""

    Options: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    frozen: tuple[str, ...] = ()  # submodules that never change: not trained, not saved
    fixed_options: ClassVar[tuple[str, ...]] = ()  # those that no phase or branch may change
    movable_keys: ClassVar[tuple[str, ...]] = ()  # of its `other_files` and frozen models, known by content
    token_budget_factor: ClassVar[float] = 1.0  # scales the default length of a run
    best_by = "loss"  # the validation figure that chooses the best model
    declared_metrics: Sequence[Metric] = ()
    baseline_name = "a trivial baseline"  # what `baseline_output` does, to follow "no better than"
    training_data_name = "the training data"  # what an epoch reads, if that is only a sample of it
    independent_rows = False  # whether held-out examples are mixed into batches; not with a carry
    predicts = False  # whether a finished run writes its answers for the held-out examples
    draws = False  # whether `examine` gives pictures
    prepares = False  # whether `splits` does slow work that it caches, and which `etude prepare` should do
    calibrates = False  # whether each validation begins with a pass for `calibrate`
    chats = False  # whether a prompt goes through the chat template
    model: Any  # the main network, unless `networks` names another

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.term_weights: dict[str, float] = {}  # 1 unless given

    @cached_property
    def options(self) -> Any:
        """An instance of its `Options`."""
        return self.setup.options

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.setup.corpus.tokenizer

    # Asked before it is built.

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        """In place of the recipe's own, where they depend on a MODEL. They may name another objective."""
        return {}

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        """Settings for a new run, by dotted key. They apply where the user gave none."""
        return {}

    @classmethod
    def open_data(cls, config: Config) -> DatasetBuilder:
        return TextDatasetBuilder(config.data)

    @classmethod
    def other_files(cls, config: Config) -> dict[str, list[str]]:
        """Those that its options name, by key. Like the data, their content is part of a run's identity."""
        return {}

    @classmethod
    def fitted(cls, tokenizer: Tokenizer, config: Config) -> Tokenizer:
        """The tokenizer of a new run, with any tokens that the objective needs."""
        infills = config.model.family == "glm" and not config.model.pretrained
        return prepare_for_infilling(tokenizer, has_own_masks(tokenizer)) if infills else tokenizer

    # What it learns.

    def networks(self) -> dict[str, Network]:
        """What the run exports, by folder. The one named `model` is the run's model."""
        return {"model": self.model} if hasattr(self, "model") else {}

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

    def before_phase(self) -> None:
        """Runs once in every process, without gradients, before the first step of a run or phase."""

    def before_epoch(self, epoch: int) -> None:
        """Runs in every process, without gradients or dropout. Keep what it finds in buffers."""

    def calibrate(self, tallies: Tensors) -> None:
        """Choose what is no weight, such as thresholds, from the tallies of a pass over the validation data.

        The validation is then scored with that choice. Runs in every process. Keep what it finds in buffers.
        """

    # What it reports.

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        """More figures, from each term's mean and the tallies of a step or a whole split."""
        return {}

    def baseline_output(self, batch: BatchT) -> Output | None:
        """What `forward` would return for this held-out batch from a predictor that ignores its input.

        Such a predictor gives the commonest class, say, or the mean, as found in the training data. It runs
        no network. The engine sums these outputs as it does the model's and hands them to `metrics`, so both
        are scored on the same examples, masks and weights. Leave out a term that has no trivial value.
        """
        return None

    def details(self, tallies: Tensors) -> dict[str, Any]:
        """What a whole split's tallies show that is no single number, as JSON would hold it."""
        return {}

    def examine(self) -> EvalResult:
        """Runs in every process at each validation, without gradients or dropout, to add to its findings."""
        return self.sampler() if self.sampler else EvalResult({})

    def illustrate(self, example: Example, stream: Stream) -> Illustration | None:
        """For `etude plan`: what `collate` makes of this example. The networks have no weights yet.

        By default there is one only if the batch has `targets` that are the next tokens of its `inputs`.
        """
        batch = self.collate([example], [stream])
        inputs, targets = getattr(batch, "inputs", None), getattr(batch, "targets", None)
        return illustrate_next_tokens(self.setup.corpus.tokenizer, inputs, targets)

    def score(self, metrics: Mapping[str, float]) -> tuple[float, float]:
        """The best model is the one with the lowest score on validation.

        The loss breaks a tie. A metric that is not a number is worse than any that is.
        """
        name = self.deciding_metric
        if name not in metrics:
            raise ConfigError(f"eval.best_by={name} is not a validation figure. {suggest(name, metrics)}")
        direction = self.directions_of(metrics).get(name)
        if direction is None:
            raise ConfigError(
                f"eval.best_by={name} cannot choose the best model: {type(self).__name__} does not say which "
                f"way it gets better. Give the class "
                f'declared_metrics = [Metric("{name.rpartition("/")[2]}", "lower")], or "higher".'
            )
        if direction == "neither":
            raise ConfigError(f"eval.best_by={name} describes a run, and is neither better high nor low.")
        cost = to_cost(metrics[name], direction) + 1e-9 * metrics["loss"]  # equal but for rounding is a tie
        return math.inf if math.isnan(cost) else cost, metrics["loss"]

    # What the engine asks of every objective alike.

    @property
    def deciding_metric(self) -> str:
        """The validation metric that chooses the best model: the user's, or else the objective's."""
        return (self.setup.config.eval.best_by or self.best_by).removeprefix("valid/")

    @property
    def declared_directions(self) -> dict[str, Direction]:
        return EXPERT_DIRECTIONS | {metric.name: metric.direction for metric in self.declared_metrics}

    def directions_of(self, keys: Iterable[str]) -> dict[str, Direction]:
        """The direction of each of these metrics, but for those whose direction is unknown."""
        found = {key: find_direction(key, self.declared_directions) for key in keys}
        return {key: direction for key, direction in found.items() if direction is not None}

    @property
    def has_baseline(self) -> bool:
        """Whether `baseline_output` belongs to this `forward`.

        A subclass with a `forward` of its own may have other terms and tallies than its base's baseline
        gives, so it has no baseline unless it defines one too.
        """
        for owner in type(self).__mro__:
            if "baseline_output" in vars(owner) or "forward" in vars(owner):
                return "baseline_output" in vars(owner) and owner is not Objective
        return False

    @property
    def rounded_to(self) -> str | None:
        """The name of the 16-bit type that exporting rounds the main network to, if it does."""
        dtype = export_dtype(self.networks()["model"])
        return None if dtype == torch.float32 else str(dtype).removeprefix("torch.")

    def check(self) -> None:
        """Once it is built, so that a fault shows before the run begins."""
        if "model" not in self.networks():
            raise ConfigError(
                f"objective.name={self.setup.config.objective.name} has no model. "
                "Keep its network as self.model, or name one `model` in `networks`."
            )
        if not any(parameter.requires_grad for parameter in self.saved_tensors().values()):
            raise ConfigError("model.freeze leaves nothing to train: the head is tied to the embeddings.")
        if self.sampler:
            self.sampler.check()

    @cached_property
    def sampler(self) -> Sampler | None:
        if not (config := self.setup.config).eval.samples.prompts:
            return None
        return Sampler(config, self.networks()["model"], self.setup.corpus.tokenizer, self.chats)

    def counts(self, batch: BatchT) -> Mapping[str, float]:
        return {**batch.counts, **dict.fromkeys(self._expert_terms.weights, batch.tokens)}

    def weight_of(self, term: str) -> float:
        return self.term_weights.get(term, self._expert_terms.weights.get(term, 1.0))

    def figures(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        """`loss` leaves out the experts' terms, so that it compares with a dense model's."""
        loss = sum(
            self.weight_of(name) * mean
            for name, mean in means.items()
            if name not in self._expert_terms.weights
        )
        own = self.metrics(means, {name: tally for name, tally in tallies.items() if name != LOAD})
        return {**means, "loss": loss, **own, **(load_figures(tallies[LOAD]) if LOAD in tallies else {})}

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

    def parameter_counts(self) -> dict[str, int]:
        """`total` leaves out the frozen networks."""
        own = [each for each in self.saved_tensors().values() if isinstance(each, nn.Parameter)]
        return {
            "total": sum(parameter.numel() for parameter in own),
            "trained": sum(parameter.numel() for parameter in own if parameter.requires_grad),
        }

    def take_weights(self, saved: Mapping[str, LazyTensor]) -> None:
        for name, tensor in self.saved_tensors().items():
            set_values(tensor, saved[name].read)

    def checkpoint_files(self) -> dict[str, str]:
        """What makes a checkpoint usable as a model without this class."""
        description = described(self.networks()["model"], self.saved_tensors())
        return {MODEL_FILE: to_json(description), **self.setup.corpus.tokenizer.files()}

    def exports(self) -> list[str]:
        """The folders that a finished run has for its models."""
        return export_names(self.networks())

    def export(self, name: str, folder: Path) -> None:
        write_export(name, folder, self.networks(), self.setup.corpus.tokenizer)

    @cached_property
    def _expert_terms(self) -> ExpertTerms:
        frozen = {part for name in self.frozen for part in self.get_submodule(name).modules()}
        return ExpertTerms((part for part in self.modules() if part not in frozen), self.setup.config.model)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Run `forward`, and add the auxiliary losses of any experts that it ran."""
        output, terms, load = self._expert_terms.run(partial(super().__call__, *arguments, **named))
        if not terms:
            return output
        return output._replace(terms={**output.terms, **terms}, tallies={**output.tallies, **load})
