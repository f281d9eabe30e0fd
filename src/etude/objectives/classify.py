"""Giving a row a class, several labels or a number."""

from abc import abstractmethod
from collections import Counter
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
from etude.data.rows import listed
from etude.errors import ConfigError
from etude.evaluation.classes import class_details, class_figures, class_tallies
from etude.hub.pretrained import Pretrained
from etude.model.inputs import Inputs
from etude.model.labellers import Classifier
from etude.model.task import CLASSIFICATION
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.listening import listens
from etude.objectives.setup import Setup
from etude.objectives.tasks import Sized, TaskObjective
from etude.randomness import Stream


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
            self.best_by, self.weights = "macro_f1", torch.tensor(self._class_weights(targets))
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

    def _class_weights(self, targets: Sequence[Target]) -> list[float]:
        options = self.setup.options
        if len(set(self.labels)) < len(self.labels):
            raise ConfigError("objective.labels has one label twice.")
        counts = Counter(index for own in targets for index in (own if isinstance(own, tuple) else [own]))
        if unseen := [label for index, label in enumerate(self.labels) if not counts[index]]:
            self.setup.observer.warn(f"no training row has the label(s) {listed(unseen)}")
        chosen: Any = options.class_weights or ("balanced" if options.loss == "focal" else "none")
        if chosen == "none":
            return [1.0] * len(self.labels)
        if chosen == "balanced":
            rarest = min(filter(None, counts.values()), default=1)
            chosen = [rarest / (counts[index] or rarest) for index in range(len(self.labels))]
        if len(chosen) != len(self.labels):
            raise ConfigError(f"objective.class_weights needs one weight for each of {listed(self.labels)}.")
        shown = [f"{label} {weight:.3g}" for label, weight in zip(self.labels, chosen, strict=True)]
        self.setup.observer.note(f"Class weights: {', '.join(shown[:20])}" + ", ..." * (len(shown) > 20))
        return chosen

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
            truncated=torch.tensor(sum(example.truncated for example in examples)),
        )

    def forward(self, batch: ClassBatch, carried: Tensors) -> Output:
        return self.judged(self.model.scores(batch.inputs).float(), batch)

    def judged(self, scores: Tensor, batch: ClassBatch) -> Output:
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
        return class_figures(tallies, self.problem, self.scale) | {
            "truncated_rows": round(float(tallies["truncated"]))
        }

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.labels)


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
    """Lin et al. (2017), from cross-entropies. The floor keeps the slope finite where a row is certain."""
    return losses * (-torch.expm1(-losses)).clamp_min(1e-12) ** gamma if gamma else losses
