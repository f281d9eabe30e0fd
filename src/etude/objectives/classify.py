"""Giving a text, or a pair of texts, a class, several labels or a number."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import NonNegative
from etude.config.keys import Settings
from etude.config.schema import ObjectiveConfig
from etude.data.columns import label_columns, text_columns, usual_columns
from etude.data.encoding import Encoded, encode_texts
from etude.data.labels import Labelling, Problem, Target, find_names, find_problem, target_array
from etude.data.row_files import RowFiles
from etude.data.rows import Row, listed
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError
from etude.evaluation.classes import class_details, class_figures, class_tallies
from etude.model.inputs import Inputs
from etude.model.labellers import Classifier
from etude.model.task import CLASSIFICATION
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.setup import Setup
from etude.objectives.tasks import TaskObjective
from etude.randomness import Stream


class Labelled(NamedTuple):
    texts: tuple[str, ...]
    target: Target


class LabelledFiles(RowFiles[Labelled]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Labelled | None], Settings]:
        taken = [*usual_columns(rows, self._label, ["label", "labels"]), *self._grouping]
        texts = text_columns(rows, self._text, taken)
        columns = label_columns(rows, self._label, [*texts, *self._grouping])
        problem = self._options["problem"] or find_problem(rows[:given], columns)
        if len(columns) > 1 and problem != "multi_label":
            raise ConfigError(f"data.label_column names several columns, but objective.problem is {problem}.")
        names, merged = (
            (self._options["labels"], [])
            if self._options["labels"]
            else find_names(rows[:given], columns, problem)
        )
        if columns[0] in names and len(columns) == 1 and problem != "regression" and not self._label.names:
            raise DataError(
                f"{rows[0].path} seems to lack a header: its first row has the label {columns[0]!r}."
            )
        what = "a number" if problem == "regression" else f"{problem.replace('_', '-')}: {listed(names)}"
        self._observer.note(f"Reading {' and '.join(map(repr, texts))} to predict {listed(columns)} ({what})")
        if merged:
            self._observer.note(f"Merged labels that differ from another only in case: {listed(merged)}")
        labelling, records = Labelling(columns, problem, names), list[Labelled | None]()
        targets = labelling.targets(rows)
        self._counts = Counter(label for own in targets[:given] if isinstance(own, tuple) for label in own)
        for row, target in zip(rows, targets, strict=True):
            own = tuple(row.text(column, self._text.key) for column in texts)
            records.append(Labelled(own, target) if target is not None and "".join(own).strip() else None)
        found = {"objective.problem": problem, "objective.labels": names}
        return records, found | {"data.text_column": texts, "data.label_column": columns}

    def _texts(self, record: Labelled) -> Sequence[str]:
        return record.texts

    def _stratum(self, record: Labelled) -> Hashable:
        if isinstance(record.target, tuple):  # most combinations are too rare to divide
            return min(record.target, key=lambda label: self._counts[label], default=None)
        return None if isinstance(record.target, float) else record.target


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


class Classify(TaskObjective[Labelled, Example, ClassBatch]):
    Files = LabelledFiles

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

    def __init__(self, setup: Setup) -> None:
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
            CLASSIFICATION, self.labels, problem=self.problem, shift=self.shift, scale=self.scale
        )
        self.model = setup.main_network(Classifier, task)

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

    def examples(self, records: Sequence[Labelled], training: bool) -> list[Example]:
        encoded = encode_texts(self.tokenizer, [record.texts for record in records], self.setup.seq_len)
        return [Example(row, record.target) for row, record in zip(encoded, records, strict=True)]

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> ClassBatch:
        targets = target_array([example.target for example in examples], self.problem, len(self.labels))
        if self.problem != "single_label":
            targets = ((targets - self.shift) / self.scale).astype(np.float32)
        return ClassBatch(
            counts={"loss": len(examples)},
            tokens=sum(example.tokens for example in examples),
            inputs=Inputs.of([example.encoded for example in examples], self.setup.architecture.causal),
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


def focal(losses: Tensor, gamma: float) -> Tensor:
    """Lin et al. (2017), from cross-entropies. The floor keeps the slope finite where a row is certain."""
    return losses * (-torch.expm1(-losses)).clamp_min(1e-12) ** gamma if gamma else losses
