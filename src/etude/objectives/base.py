"""The interface between the trainer and what a model learns.

The trainer owns the loop, the parallel layout, the backward pass and the checkpoints. An objective builds its
networks, says what the examples are, collates some into a batch, and returns the batch's losses as sums.
The rest is optional: the three classes of hooks, each hook with a default, and the protocols at the end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from etude.config.recipes import Recipe
from etude.config.schema import Config, ObjectiveConfig
from etude.data.dataset import DatasetBuilder
from etude.data.sampler import Example, Splits
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.masking import has_own_masks, prepare_for_infilling
from etude.data.text.tokenizer import Tokenizer
from etude.evaluation.result import EvalResult
from etude.hf.pretrained import Pretrained
from etude.inference.model import Model
from etude.model.backbone import collect_aux_losses
from etude.model.layout import Movable
from etude.model.networks import Network
from etude.model.transformer import Transformer
from etude.objectives.illustration import Illustration, illustrate_next_tokens
from etude.objectives.setup import Setup
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

MODEL_FILE = "model.json"  # in a checkpoint: how to find the main network among its weights
EXPERT_LOAD = "expert_load"  # a tally of [layers, experts + 1]: each expert's tokens, then the dropped ones
Tensors = Mapping[str, Tensor]
_NONE: Tensors = MappingProxyType({})


@dataclass(frozen=True)
class Batch(Movable):
    """The input of `Objective.forward`. A subclass adds its tensors as fields."""

    counts: Mapping[str, float]  # how many things each loss term will sum over
    tokens: int  # the real input tokens, for tokens per second


BatchT = TypeVar("BatchT", bound=Batch)


class Output(NamedTuple):
    """The result of `Objective.forward`. Every call gives the same keys, so that ranks can add theirs."""

    terms: Tensors  # summed losses; the trainer divides each by its count in the whole step
    tallies: Tensors = _NONE  # sums of any fixed shape, for `metrics`
    carried: Tensors = _NONE  # [rows, ...] for the next step, kept only if this one is not skipped
    answers: Sequence[Mapping[str, Any]] = ()  # if it `predicts` and is not training: one for each example
    features: Tensors = _NONE  # if it is `Contrastive`: what `compare` needs of these examples


class HeldOutScores(NamedTuple):
    """The result of `EvaluationHooks.score_held_out`, which is the same on every rank."""

    tallies: Tensors = _NONE  # [examples, ...] on the host, which add to those of `forward`
    answers: Sequence[Mapping[str, Any]] = ()  # one for each example, if it `predicts` by these


class Precision(NamedTuple):
    """The dtypes in which a run makes its passes."""

    training: torch.dtype
    scoring: torch.dtype  # of held-out data


class Rollout(NamedTuple):
    """The result of `OnPolicy.roll_out`, which is the same on every rank."""

    examples: Sequence[Any]  # for `collate`: at least one, and for held-out prompts one for each
    details: Mapping[str, Any] = MappingProxyType({})  # to show now and then, in values that JSON can hold


class AssemblyHooks:
    """What is asked of an objective's class while a run is put together, before there is an instance."""

    fixed_options: ClassVar[tuple[str, ...]] = ()  # the options that no phase or branch may change
    fixed_data: ClassVar[bool] = False  # whether its buffers are about its examples, which so cannot change
    movable_keys: ClassVar[tuple[str, ...]] = ()  # keys whose paths may change on resume, if contents match
    token_budget_factor: ClassVar[float] = 1.0  # scales the default length of pre-training
    prepares: ClassVar[bool] = False  # whether `etude prepare` should call `splits`, for its slow work

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        """Return replacements for the recipe's own values that depend on a saved model, such as a teacher.

        They may name another objective. Unlike `defaults`, they are found before the data is opened.
        """
        return {}

    @classmethod
    def open_data(cls, config: Config) -> DatasetBuilder:
        """Return the reader of the run's data files. By default they are plain text."""
        return TextDatasetBuilder(config.data)

    @classmethod
    def other_files(cls, config: Config) -> dict[str, list[str]]:
        """Return the files that the options name, by key. Their content is part of a run's identity."""
        return {}

    @classmethod
    def fitted(cls, tokenizer: Tokenizer, config: Config) -> Tokenizer:
        """Return the tokenizer of a new run, with any special tokens that the objective needs."""
        infills = config.model.family == "glm" and not config.model.pretrained
        return prepare_for_infilling(tokenizer, has_own_masks(tokenizer)) if infills else tokenizer


class TrainingHooks:
    """What the trainer calls around the steps, on every rank."""

    def passes(self, batch: Any, stream: Stream) -> Sequence[Any]:
        """Return a batch for each forward and backward pass to make over a training micro-batch.

        `stream` is the step's, the same in every micro-batch and on every rank.
        """
        return [batch]

    def initial_carry(self) -> Tensors:
        """Return the starting value of the state that one row of the batch hands from step to step."""
        return {}

    def before_run(self, precision: Precision) -> None:
        """Run once on the weights that a run starts from, without gradients or dropout.

        Here `map_batches` divides work among the ranks. Keep any results in buffers.
        """

    def before_phase(self) -> None:
        """Run once, without gradients, before the first step of a run or a phase."""

    def before_epoch(self, epoch: int) -> None:
        """Run before each epoch, without gradients or dropout. Keep any results in buffers."""


class EvaluationHooks:
    """What an objective can add to a validation or a test, beyond its `metrics`."""

    independent_rows = False  # whether held-out examples are shuffled; never with recurrent state
    predicts = False  # whether `forward` gives `answers` for held-out examples, which a finished run writes
    draws = False  # whether `examine` gives pictures
    training_data_name = "the training data"  # the verdict's name for it, if it is only a subset

    def details(self, tallies: Tensors) -> dict[str, Any]:
        """Return what a split's tallies show that is no single number, in values that JSON can hold."""
        return {}

    def score_held_out(self, examples: Sequence[Any]) -> HeldOutScores:
        """Score one source's held-out examples in ways that `forward` cannot, as by generating answers.

        This runs on every rank, without gradients or dropout, and `map_batches` divides work among them.
        """
        return HeldOutScores()

    def examine(self) -> EvalResult:
        """Return results that take passes of their own.

        This runs on every rank at each validation, without gradients or dropout.
        """
        return EvalResult({})


class Objective(AssemblyHooks, TrainingHooks, EvaluationHooks, nn.Module, ABC, Generic[Example, BatchT]):
    """What a model learns. A subclass builds `self.model`, and defines `splits`, `collate` and `forward`.

    Its parameters that require gradients are trained. All of its parameters and buffers are checkpointed,
    except for those of the `frozen` submodules.
    """

    Options: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig  # its fields are the `objective.*` keys
    model: Any  # the main network, unless `networks` names another
    frozen: tuple[str, ...] = ()  # the names of submodules that are neither trained nor saved
    declared_metrics: Sequence[Metric] = ()  # needed only where a name does not give the direction
    best_by = "loss"  # the validation metric that chooses the best model
    progress_metrics: Sequence[str] = ("loss",)  # the training metrics that show how it is going

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.term_weights: dict[str, float] = {}  # of the loss terms, each 1 unless it is given here

    @cached_property
    def options(self) -> Any:
        """The run's values of its `Options`."""
        return self.setup.options

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer of the run's data."""
        return self.setup.corpus.tokenizer

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        """Return settings for a new run, by dotted key. They apply where the user and recipe gave none."""
        return {}

    def networks(self) -> dict[str, Network]:
        """Return the networks that the run exports, by folder. The one named `model` is the run's model."""
        return {"model": self.model} if hasattr(self, "model") else {}

    def as_model(self) -> Model:
        """Return the run's model with its live weights, for the tasks of `etude eval`."""
        return Model(self.networks()["model"], self.tokenizer, "the run's model")

    @abstractmethod
    def splits(self) -> Splits[Example]:
        """Return the training examples in their order, and the validation and test examples."""

    @abstractmethod
    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> BatchT:
        """Make a batch. Draw an example's randomness from its own stream, so that batching has no effect."""

    @abstractmethod
    def forward(self, batch: BatchT, carried: Tensors) -> Output:
        """Return the batch's loss terms as sums. `carried` is what its rows kept from the step before."""

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        """Return further metrics, from each term's mean and the summed tallies of a step or a split."""
        return {}

    def illustrate(self, example: Example, stream: Stream) -> Illustration | None:
        """Show what `collate` makes of an example, for `etude plan`. The networks have no weights yet.

        By default this shows only a batch whose `targets` are the next tokens of its `inputs`.
        """
        batch = self.collate([example], [stream])
        inputs, targets = getattr(batch, "inputs", None), getattr(batch, "targets", None)
        return illustrate_next_tokens(self.setup.corpus.tokenizer, inputs, targets)

    def train(self, mode: bool = True) -> Any:
        """Set the mode as any module does, but keep the `frozen` submodules without dropout or gradients."""
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval().requires_grad_(False)
        return self

    @cached_property
    def expert_backbones(self) -> list[nn.Module]:
        """The backbones that are trained and have experts."""
        frozen = {module for name in self.frozen for module in self.get_submodule(name).modules()}
        return [module for module in self.modules() if module not in frozen and _has_routers(module)]

    def __call__(self, *args: Any, **kwargs: Any) -> Output:
        """Run `forward`, and add the routers' losses, summed over the tokens and averaged over the layers.

        The trainer cannot add them later: DDP takes a weight that the output does not depend on for unused.
        """
        with collect_aux_losses(self.expert_backbones) as collected:
            output: Output = super().__call__(*args, **kwargs)
        layers = [layer for losses in collected.values() for layer in losses]
        if not layers:
            return output
        balance, z, load = map(torch.stack, zip(*layers, strict=True))
        terms = {**output.terms, "balance_loss": balance.mean(), "z_loss": z.mean()}
        return output._replace(terms=terms, tallies={**output.tallies, EXPERT_LOAD: load})


@runtime_checkable
class HasBaseline(Protocol):
    """An objective with a trivial baseline, which the verdict shows beside the model.

    An attribute `baseline_name` may describe it, in words that can follow "no better than".
    """

    def baseline_output(self, batch: Any) -> Output | None:
        """Return what `forward` would for this held-out batch, from a predictor that ignores its input.

        Such a predictor gives the commonest class, say, or the mean, as found in the training data. It runs
        no network. The trainer sums these outputs as it does the model's and hands them to `metrics`, so both
        are scored on the same examples, masks and weights. Leave out a term that has no trivial value.
        """


@runtime_checkable
class OnPolicy(Protocol):
    """An objective that learns from what the model itself writes. Its `splits` give only the prompts.

    `collate` must also take those, as if they had their longest answers, since memory is planned on them.
    """

    def roll_out(
        self, prompts: Sequence[Any], streams: Sequence[Stream], dtype: torch.dtype, training: bool
    ) -> Rollout:
        """Answer the prompts of a whole step, or those that are held out, with passes in `dtype`.

        This runs on every rank, without gradients or dropout, and `map_batches` divides work among them.
        """


@runtime_checkable
class Contrastive(Protocol):
    """An objective whose loss compares the examples of a global batch with each other.

    Its `forward` gives only `features`. The trainer joins those of all micro-batches and ranks along their
    first dimension, so the loss and its gradients depend on neither.
    """

    def compare(self, features: Tensors) -> Output:
        """Return the loss terms and tallies of a whole global batch. This must use no weights."""


@runtime_checkable
class Calibrated(Protocol):
    """An objective that chooses something other than weights, such as thresholds, on the validation data."""

    calibrates: bool  # whether each validation begins with a pass for `calibrate`

    def calibrate(self, tallies: Tensors) -> None:
        """Choose from the tallies of that pass, on every rank, and keep the choice in buffers."""

    def apply_calibration(self) -> None:
        """Copy the choice into the model's config, which is about to be saved or exported."""


def _has_routers(module: nn.Module) -> bool:
    if isinstance(module, Transformer):
        return bool(module.architecture.experts)
    return isinstance(module, Network) and module.capabilities.router_losses
