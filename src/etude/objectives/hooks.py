"""The optional hooks of an objective. Each has a default, so an objective overrides only those it needs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from etude.config.recipes import Recipe
from etude.config.schema import Config
from etude.data.dataset import DatasetBuilder
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.masking import has_own_masks, prepare_for_infilling
from etude.data.text.tokenizer import Tokenizer
from etude.evaluation.result import EvalResult
from etude.hf.pretrained import Pretrained
from etude.utils.rng import Stream

Tensors = Mapping[str, Tensor]


class AssemblyHooks:
    """What is asked of an objective's class while a run is put together, before there is an instance."""

    fixed_options: ClassVar[tuple[str, ...]] = ()  # the options that no phase or branch may change
    movable_keys: ClassVar[tuple[str, ...]] = ()  # keys of files and frozen models that are known by content
    token_budget_factor: ClassVar[float] = 1.0  # scales the default length of pre-training
    prepares: ClassVar[bool] = False  # whether `etude prepare` should call `splits`, for its slow work

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        """Return replacements for the recipe's own values that depend on a MODEL, such as a teacher.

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

    def before_phase(self) -> None:
        """Run once, without gradients, before the first step of a run or a phase."""

    def before_epoch(self, epoch: int) -> None:
        """Run before each epoch, without gradients or dropout. Keep any results in buffers."""


class EvaluationHooks:
    """What an objective can add to a validation or a test, beyond its `metrics`."""

    independent_rows = False  # whether held-out examples are shuffled into batches; not with a carry
    predicts = False  # whether `forward` gives `answers` for held-out examples, which a finished run writes
    draws = False  # whether `examine` gives pictures
    training_data_name = "the training data"  # for the verdict: what an epoch reads, if only a sample

    def details(self, tallies: Tensors) -> dict[str, Any]:
        """Return what a split's tallies show that is no single number, in values that JSON can hold."""
        return {}

    def examine(self) -> EvalResult:
        """Return results that take passes of their own.

        This runs on every rank at each validation, without gradients or dropout.
        """
        return EvalResult({})
