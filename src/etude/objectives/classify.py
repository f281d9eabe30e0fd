"""Giving a row a class, several labels or a number, from a head on one token that has seen all the others.

The loss is the mean over the rows of the cross-entropy, of each label's binary cross-entropy, or of the
squared error to the scaled number. The focal loss multiplies a cross-entropy by (1 - p)^gamma, where p is
the chance given to the truth. Lin et al. (2017), "Focal Loss for Dense Object Detection".
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import NonNegative
from etude.config.recipes import Recipe
from etude.config.schema import ObjectiveConfig
from etude.data.encoding import Encoded, encode_texts
from etude.data.labelled_files import Labelled, LabelledFiles
from etude.data.labels import Problem, Target, target_array
from etude.errors import ConfigError
from etude.evaluation.classes import class_details, class_figures, class_tallies
from etude.hub.pretrained import Pretrained
from etude.model.inputs import Inputs
from etude.model.labellers import Classifier
from etude.model.task import CLASSIFICATION
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.class_weights import class_weights
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.listening import listens
from etude.objectives.setup import Setup
from etude.objectives.tasks import Sized, TaskObjective, truncated_among, truncation_figures
from etude.randomness import Stream

_ANSWERS = {"single_label": "its class", "multi_label": "all of its labels", "regression": "its number"}


class HasTarget(Protocol):
    @property
    def target(self) -> Target: ...


class SizedWithTarget(HasTarget, Sized, Protocol): ...


RecordT = TypeVar("RecordT", bound=HasTarget)
ExampleT = TypeVar("ExampleT", bound=SizedWithTarget)


class Example(NamedTuple):
    encoded: Encoded
    target: Target

    @property
    def tokens(self) -> int:
        return len(self.encoded.ids)

    @property
    def truncated(self) -> bool:
        return self.encoded.truncated


@dataclass(frozen=True)
class ClassBatch(Batch):
    inputs: Inputs
    targets: Tensor  # [rows], or for several labels [rows, labels]
    weights: Tensor  # [labels]
    truncated: Tensor


class Classifying(TaskObjective[RecordT, ExampleT, ClassBatch]):
    """All but what a row is made of."""

    Network: ClassVar[type[Classifier]] = Classifier

    class Options(ObjectiveConfig):
        problem: Problem | None = None
        """single_label, multi_label or regression. Default: as the labels show."""
        labels: list[str] | None = None
        """The labels in order, which also names those that the data gives as 0, 1 and so on. Default:
        those in the data, sorted."""
        loss: Literal["plain", "focal"] = "plain"
        """plain: cross-entropy, or for regression the squared error. focal: easy rows count for less."""
        gamma: NonNegative = 2.0
        """The exponent of the focal loss."""
        class_weights: Literal["none", "balanced"] | list[NonNegative] | None = None
        """none; balanced, the rarest label's count over each label's own; or a list in the order of
        objective.labels. Default: balanced for the focal loss, else none."""

    def __init__(self, setup: Setup, **details: Any) -> None:
        super().__init__(setup)
        options, targets = setup.options, [record.target for record in self.records.train]
        self.problem, self.labels = options.problem, options.labels
        self.gamma = options.gamma if options.loss == "focal" else 0.0
        self.weights, self.shift, self.scale = torch.ones(len(self.labels)), 0.0, 1.0
        if self.problem != "regression":
            self.best_by, self.weights = "macro_f1", torch.tensor(class_weights(targets, setup))
        elif options.loss == "focal" or options.class_weights not in (None, "none") or len(self.labels) > 1:
            raise ConfigError("Regression has no labels, class weights or focal loss.")
        else:  # a decoder's head has no bias to hold a shift
            values = target_array(targets, self.problem, 1)
            self.shift = 0.0 if setup.architecture.causal else float(values.mean())
            self.scale = float(np.sqrt(np.square(values - self.shift).mean())) or 1.0
        task = self.task(
            CLASSIFICATION, self.labels, problem=self.problem, shift=self.shift, scale=self.scale, **details
        )
        self.model = setup.main_network(self.Network, task)

    @abstractmethod
    def inputs(self, examples: Sequence[ExampleT], streams: Sequence[Stream]) -> Inputs: ...

    def collate(self, examples: Sequence[ExampleT], streams: Sequence[Stream]) -> ClassBatch:
        targets = target_array([example.target for example in examples], self.problem, len(self.labels))
        if self.problem != "single_label":
            targets = ((targets - self.shift) / self.scale).astype(np.float32)
        return ClassBatch(
            counts={"loss": len(examples)},
            tokens=sum(example.tokens for example in examples),
            inputs=self.inputs(examples, streams),
            targets=torch.from_numpy(targets),
            weights=self.weights,
            truncated=truncated_among(examples),
        )

    def forward(self, batch: ClassBatch, carried: Tensors) -> Output:
        return self.judged(self.model.scores(batch.inputs).float(), batch)

    def judged(self, scores: Tensor, batch: ClassBatch) -> Output:
        """scores: [rows, labels]"""
        if self.problem == "regression":
            losses = (scores[:, 0] - batch.targets).square()
        elif self.problem == "multi_label":
            each = F.binary_cross_entropy_with_logits(scores, batch.targets, reduction="none")
            losses = (focal(each, self.gamma) * batch.weights).mean(dim=1)
        else:
            each = F.cross_entropy(scores, batch.targets, reduction="none")
            losses = focal(each, self.gamma) * batch.weights[batch.targets]
        tallies = class_tallies(scores, batch.targets, self.problem, confusion=not self.training)
        return Output({"loss": losses.sum()}, tallies | {"truncated": batch.truncated})

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return class_figures(tallies, self.problem, self.scale) | truncation_figures(tallies)

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.labels)

    def illustrate(self, example: ExampleT, stream: Stream) -> Illustration | None:
        pieces = self._pieces(example, self.collate([example], [stream]))
        return Illustration(pieces, f"The model reads the whole row, and gives {_ANSWERS[self.problem]}.")

    def _pieces(self, example: ExampleT, batch: ClassBatch) -> list[Piece]:
        if isinstance(target := example.target, tuple):
            answer = ", ".join(self.labels[index] for index in target) or "no label"
        else:
            answer = f"{target:.15g}" if self.problem == "regression" else self.labels[int(target)]
        return [Piece(self._described(example, batch.inputs)), Piece("", answer)]

    def _described(self, example: ExampleT, inputs: Inputs) -> str:
        return decoded(self.tokenizer, inputs.tokens)


class Classify(Classifying[Labelled, Example]):
    """Of a text, or a pair of texts."""

    Files = LabelledFiles

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        audio = cls is Classify and listens(recipe.config(), model_of)
        return {"objective.name": "classify_audio", "model.family": "speech"} if audio else {}

    def examples(self, records: Sequence[Labelled], training: bool) -> list[Example]:
        encoded = encode_texts(self.tokenizer, [record.texts for record in records], self.setup.seq_len)
        return [Example(row, record.target) for row, record in zip(encoded, records, strict=True)]

    def inputs(self, examples: Sequence[Example], streams: Sequence[Stream]) -> Inputs:
        return Inputs.of([example.encoded for example in examples], self.setup.architecture.causal)


def focal(losses: Tensor, gamma: float) -> Tensor:
    """From cross-entropies. The floor keeps the slope finite where a row is certain."""
    return losses * (-torch.expm1(-losses)).clamp_min(1e-12) ** gamma if gamma else losses
