"""Classification and regression, with a head on one token that has seen all the others of its row.

The loss is the mean over the rows of the cross-entropy, of each label's binary cross-entropy, or of the
squared error to the scaled number. The focal loss multiplies a cross-entropy by (1 - p)^gamma, where p is
the chance given to the truth. Lin et al. (2017), "Focal Loss for Dense Object Detection".
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import Fraction, NonNegative
from etude.config.recipes import Recipe
from etude.config.schema import Config, ObjectiveConfig
from etude.config.settings import Settings
from etude.data.collate import collate_rows
from etude.data.io.rows import format_names
from etude.data.labelled.dataset import RowDataset
from etude.data.labelled.labels import Problem, Target, sort_labels, to_target_array
from etude.data.labelled.saved_head import match_head_rows
from etude.data.text.encode import EncodedText, encode_texts
from etude.errors import ConfigError
from etude.hf.pretrained import Pretrained
from etude.hf.task_config import read_saved_head
from etude.model.backbone import ModelInput
from etude.model.config import TaskConfig, TransformerConfig
from etude.model.heads import TaskNetwork
from etude.model.lazy_weights import edit_values, set_values
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.finetune.base import HeadObjective, Sized, count_truncated, reads_audio
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.setup import Setup
from etude.tasks.base import Answer
from etude.tasks.classification import TEXT_CLASSIFICATION, LabelledText, class_answers
from etude.tasks.metrics import baseline_tallies, choose_thresholds, class_details, class_tallies
from etude.utils.logging import logger
from etude.utils.rng import Stream

_MANY_CLASSES = 16
_HEAD_LR, _TUNED_HIDDEN = 1e-2, 384
_MAX_LR_RATIO = 500.0
_MIN_PROBABILITY = 1e-7
_ANSWERS = {"single_label": "its class", "multi_label": "all of its labels", "regression": "its number"}
_STEPS_PER_LABEL, _MAX_SPARSE_EPOCHS = 20, 30  # where each label is rare


class HasTarget(Protocol):
    """A record or an example with a class, several labels or a number to predict."""

    @property
    def target(self) -> Target:
        """The class, labels or number to predict."""


class SizedWithTarget(HasTarget, Sized, Protocol):
    """What a classifier needs of an example."""


RecordT = TypeVar("RecordT", bound=HasTarget)
ExampleT = TypeVar("ExampleT", bound=SizedWithTarget)


class Example(NamedTuple):
    """An encoded text or pair of texts, and its target."""

    encoded: EncodedText
    target: Target
    texts: Sequence[str] = ()

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads for this example."""
        return len(self.encoded.ids)

    @property
    def truncated(self) -> bool:
        """Whether any of its text was cut to fit."""
        return self.encoded.truncated


@dataclass(frozen=True)
class ClassBatch(Batch):
    """Rows end to end, with a target for each."""

    inputs: ModelInput
    targets: Tensor  # [rows], or for several labels [rows, labels]
    weights: Tensor  # [labels]
    truncated: Tensor
    texts: Sequence[Sequence[str]] = ()  # of each row: one, two, or for a recording none


class ClassifyBase(HeadObjective[RecordT, ExampleT, ClassBatch]):
    """The loss, metrics and defaults of a classifier. A subclass turns its text or audio into `inputs`."""

    fixed_options: ClassVar[tuple[str, ...]] = ("one_logit", "threshold")
    predicts_for_metrics = True
    best_by = "macro_f1"  # for a regression, the loss
    baseline_name = "guessing from the labels' frequencies"

    class Options(ObjectiveConfig):
        problem: Problem | None = None
        """single_label, multi_label or regression. Default: as the labels show."""
        labels: list[str] | None = None
        """The labels in order, which also names those that the data gives as 0, 1 and so on. Default:
        the starting model's and the data's, as a data set declares them or else sorted."""
        numbered: bool | None = None
        """Whether a file may give a label by its place among the labels. Default: unless that comes from
        sorting their names."""
        one_logit: bool | None = None
        """Score two classes with one output, the log-odds of the second. Default: if the starting model
        does, as a reranker does."""
        threshold: Literal["tuned"] | Fraction | None = None
        """For several labels a row, the probability above which one is chosen. Default: tuned, for each
        label on the validation rows."""
        summary_rows: Literal["refuse", "keep"] = "refuse"
        """What to do with a row that looks like a total or an average of the others."""
        loss: Literal["plain", "focal"] = "plain"
        """plain: cross-entropy, or for regression the squared error. focal: easy rows count for less."""
        gamma: NonNegative = 2.0
        """The exponent of the focal loss."""
        class_weights: Literal["none", "balanced"] | list[NonNegative] | None = None
        """none; balanced, the rarest label's count over each label's own; or a list in the order of
        objective.labels. Default: balanced for the focal loss, else none."""

        def unused(self) -> dict[str, str]:
            unused = super().unused()
            if self.loss != "focal":
                unused["gamma"] = f"for the focal loss, and objective.loss is {self.loss}"
            if self.problem != "multi_label":
                unused["threshold"] = f"for several labels a row, and objective.problem is {self.problem}"
            return unused

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        several = config.objective.model_dump()["problem"] == "multi_label"
        return {"objective.threshold": "tuned"} if several else {}

    @classmethod
    def step_budget(cls, config: Config) -> tuple[int, int]:
        steps, max_epochs = super().step_budget(config)
        if not _has_sparse_targets(config):
            return steps, max_epochs
        labels = config.objective.model_dump()["labels"]
        return max(steps, _STEPS_PER_LABEL * len(labels)), _MAX_SPARSE_EPOCHS

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: TransformerConfig, data: RowDataset[RecordT]
    ) -> tuple[Settings, float]:
        """Add patience: a small table's epochs are so short that three may pass before a new head learns."""
        settings, epochs = super().length_defaults(config, architecture, data)
        return settings | {"train.patience": max(3, int(epochs) // 3)}, epochs

    @classmethod
    def lr_defaults(cls, config: Config, pretrained: Pretrained | None) -> Settings:
        """Return `optim.head_lr_ratio`, if a head with sparse targets has new labels to learn.

        Adam moves a logit by about the learning rate times the summed sizes of the head's inputs, so a wider
        model gets a lower one. A decoder's states pass through no pooler to bound them, and are several times
        larger.
        """
        optim = config.optim
        if not (pretrained and optim.lr and optim.name == "adamw" and _has_sparse_targets(config)):
            return {}
        head, architecture = read_saved_head(pretrained.config), pretrained.saved_architecture
        rows = head.match_labels(config.objective.model_dump()["labels"]) if head else None
        if rows and None not in rows:
            return {}
        lr = _HEAD_LR * min(1.0, _TUNED_HIDDEN / architecture.hidden) ** 1.5
        ratio = lr / optim.lr / (10 if architecture.causal else 1)
        return {"optim.head_lr_ratio": float(f"{min(_MAX_LR_RATIO, max(1.0, ratio)):.2g}")}

    def __init__(self, setup: Setup, **details: Any) -> None:
        super().__init__(setup)
        options, targets = setup.options, [record.target for record in self.records.train]
        self.problem, self.labels = options.problem, options.labels
        self.gamma = options.gamma if options.loss == "focal" else 0.0
        self.weights, self.shift, self.scale = torch.ones(len(self.labels)), 0.0, 1.0
        if self.problem != "regression":
            self.weights = torch.tensor(_class_weights(targets, setup))
        elif options.loss == "focal" or options.class_weights not in (None, "none") or len(self.labels) > 1:
            raise ConfigError("Regression has no labels, class weights or focal loss.")
        else:  # a decoder's head has no bias to hold a shift
            values = to_target_array(targets, self.problem, 1)
            self.best_by = "loss" if self.best_by == "macro_f1" else self.best_by
            self.baseline_name = "always giving the mean"
            self.shift = 0.0 if setup.architecture.causal else float(values.mean())
            self.scale = float(np.sqrt(np.square(values - self.shift).mean())) or 1.0
            details["target_range"] = tuple(np.percentile(values, (5, 95)).tolist())
            details["whole_targets"] = bool((values == values.round()).all())
        if options.one_logit and (self.problem, len(self.labels)) != ("single_label", 2):
            raise ConfigError("objective.one_logit is for two classes.")
        numbered = self.labels != sort_labels(self.labels) if options.numbered is None else options.numbered
        details |= {"numbered": numbered, "one_logit": bool(options.one_logit)}
        self.model = self.build_network(
            self.labels, problem=self.problem, shift=self.shift, scale=self.scale, **details
        )
        self.priors = _prior_scores(targets, self.model.task)
        if _has_sparse_targets(setup.config):
            _init_head(self.model, self.priors, setup)
        # Thresholds that are tuned belong to the weights that they were tuned for, and are saved with them.
        self.calibrates = options.threshold == "tuned" and self.problem == "multi_label"
        self.thresholds: Tensor  # [labels] of logits
        if isinstance(options.threshold, float):
            thresholds = torch.tensor([options.threshold] * len(self.labels)).logit()
        else:
            thresholds = _initial_thresholds(self.model.task, setup)
        self.register_buffer("thresholds", thresholds, persistent=self.calibrates)

    @abstractmethod
    def inputs(self, examples: Sequence[ExampleT], streams: Sequence[Stream]) -> ModelInput:
        """Return the network's inputs for these examples."""

    def collate(self, examples: Sequence[ExampleT], streams: Sequence[Stream]) -> ClassBatch:
        targets = to_target_array([example.target for example in examples], self.problem, len(self.labels))
        if self.problem != "single_label":
            targets = ((targets - self.shift) / self.scale).astype(np.float32)
        return ClassBatch(
            counts={"loss": len(examples)},
            tokens=sum(example.tokens for example in examples),
            inputs=self.inputs(examples, streams),
            targets=torch.from_numpy(targets),
            weights=self.weights,
            truncated=count_truncated(examples),
            texts=[getattr(example, "texts", ()) for example in examples] if self.predicts else (),
        )

    def forward(self, batch: ClassBatch, carried: Tensors) -> Output:
        scores = self.model.scores(batch.inputs).float()
        return self.judged(scores, batch)._replace(answers=self._answers(scores, batch))

    def _answers(self, scores: Tensor, batch: ClassBatch) -> list[Answer]:
        """Return each held-out row's `label` with what `etude predict` would add, if the run wants them."""
        if self.training or not self.predicts:
            return []
        scores, targets, task = scores.cpu(), batch.targets.cpu(), self.model.task
        if self.problem == "regression":
            scores, labels = scores * self.scale + self.shift, (targets * self.scale + self.shift).tolist()
        elif self.problem == "multi_label":
            task = replace(task, thresholds=self._threshold_probabilities())
            labels = [list(compress(self.labels, row)) for row in targets.tolist()]
        else:
            labels = [self.labels[index] for index in targets.tolist()]
        each = zip(batch.texts, labels, class_answers(scores, task), strict=True)
        return [
            dict(zip(("text", "text_pair"), texts, strict=False)) | {"label": label} | answer
            for texts, label, answer in each
        ]

    def judged(self, scores: Tensor, batch: ClassBatch) -> Output:
        """Return the loss and tallies for `scores` of [rows, labels]. Override this for another loss."""
        if self.problem == "regression":
            losses = (scores[:, 0] - batch.targets).square()
        elif self.problem == "multi_label":
            entropies = F.binary_cross_entropy_with_logits(scores, batch.targets, reduction="none")
            losses = (focal(entropies, self.gamma) * batch.weights).mean(dim=1)
        else:
            entropies = F.cross_entropy(scores, batch.targets, reduction="none")
            losses = focal(entropies, self.gamma) * batch.weights[batch.targets]
        tallies = class_tallies(scores, batch.targets, self.problem, not self.training, self.thresholds)
        return Output({"loss": losses.sum()}, tallies | {"truncated": batch.truncated})

    def baseline_output(self, batch: ClassBatch) -> Output | None:
        """Score a predictor that gives every row the training data's label frequencies or mean."""
        priors = self.priors.to(batch.targets.device)
        output = self.judged(priors.expand(len(batch.targets), -1), batch)
        guesses = baseline_tallies(priors, batch.targets, self.problem)
        return output._replace(tallies={**output.tallies, **guesses})

    def calibrate(self, tallies: Tensors) -> None:
        """Choose each label's threshold for the best F1 on the validation rows."""
        self.thresholds.copy_(choose_thresholds(tallies["histograms"]))

    def apply_calibration(self) -> None:
        """Put the thresholds in the model's config, so that its predictions use them."""
        task = replace(self.model.task, thresholds=self._threshold_probabilities())
        self.model.architecture = replace(self.model.architecture, task=task)

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.labels, self._threshold_probabilities())

    def _threshold_probabilities(self) -> tuple[float, ...]:
        if self.problem != "multi_label":
            return ()
        return tuple(self.thresholds.cpu().double().sigmoid().tolist())

    def illustrate(self, example: ExampleT, stream: Stream) -> Illustration | None:
        pieces = self._pieces(example, self.collate([example], [stream]))
        return Illustration(pieces, f"The model reads the whole row, and gives {_ANSWERS[self.problem]}.")

    def _pieces(self, example: ExampleT, batch: ClassBatch) -> list[Piece]:
        target = example.target
        if isinstance(target, tuple):
            answer = ", ".join(self.labels[index] for index in target) or "no label"
        else:
            answer = f"{target:.15g}" if self.problem == "regression" else self.labels[int(target)]
        return [Piece(self._describe_input(example, batch.inputs)), Piece("", answer)]

    def _describe_input(self, example: ExampleT, inputs: ModelInput) -> str:
        return decoded(self.tokenizer, inputs.tokens)


class Classify(ClassifyBase[LabelledText, Example]):
    """Trains a classifier or a regressor of a text, or of a pair of texts."""

    task = TEXT_CLASSIFICATION

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        """Switch to `classify_audio` if the data is recordings."""
        audio = cls is Classify and reads_audio(recipe.config(), model_of)
        return {"objective.name": "classify_audio", "model.family": "speech"} if audio else {}

    def examples(self, records: Sequence[LabelledText], training: bool) -> list[Example]:
        encoded = encode_texts(self.tokenizer, [record.texts for record in records], self.setup.seq_len)
        return [
            Example(row, record.target, record.texts) for row, record in zip(encoded, records, strict=True)
        ]

    def inputs(self, examples: Sequence[Example], streams: Sequence[Stream]) -> ModelInput:
        return collate_rows([example.encoded for example in examples], self.setup.architecture.causal)


def _prior_scores(targets: Sequence[Target], task: TaskConfig) -> Tensor:
    """Return the best score for each label that ignores the row, from the training rows' `targets`."""
    if task.problem == "regression":
        return torch.tensor([(np.mean(targets) - task.shift) / task.scale], dtype=torch.float32)
    counts = _count_labels(targets)
    # Half a row each way keeps the logit finite for a label that no row has, or that every row has.
    shares = torch.tensor([counts[index] + 0.5 for index in range(len(task.labels))]) / (len(targets) + 1)
    return shares.logit() if task.problem == "multi_label" else shares.log()


def focal(losses: Tensor, gamma: float) -> Tensor:
    """Turn cross-entropies into focal losses. The floor keeps the gradient finite where a row is certain."""
    return losses * (-torch.expm1(-losses)).clamp_min(1e-12) ** gamma if gamma else losses


def _count_labels(targets: Sequence[Target]) -> Counter[float]:
    """Return how many rows have each label, by its index."""
    return Counter(
        index for target in targets for index in (target if isinstance(target, tuple) else [target])
    )


def _class_weights(targets: Sequence[Target], setup: Setup) -> list[float]:
    """Return how much each label counts for in the loss."""
    options, labels = setup.options, setup.options.labels
    if len(set(labels)) < len(labels):
        raise ConfigError("objective.labels has one label twice.")
    counts = _count_labels(targets)
    if unseen := [label for index, label in enumerate(labels) if not counts[index]]:
        logger.warning(f"no training row has the label(s) {format_names(unseen)}")
    chosen: Any = options.class_weights or ("balanced" if options.loss == "focal" else "none")
    if chosen == "none":
        return [1.0] * len(labels)
    if chosen == "balanced":
        rarest = min(filter(None, counts.values()), default=1)
        chosen = [rarest / (counts[index] or rarest) for index in range(len(labels))]
    if len(chosen) != len(labels):
        raise ConfigError(f"objective.class_weights needs one weight for each of {format_names(labels)}.")
    weights = [f"{label} {weight:.3g}" for label, weight in zip(labels, chosen, strict=True)]
    logger.info(f"Class weights: {', '.join(weights[:20])}" + (", ..." if len(weights) > 20 else ""))
    return chosen


def _has_sparse_targets(config: Config) -> bool:
    """Return whether each output of the head is rarely true: with several labels a row, or many classes.

    At the learning rate that suits a pretrained body, such a head takes thousands of steps to tell its labels
    apart. So it gets more steps, a higher learning rate and a better initialisation.
    """
    options = config.objective.model_dump()
    return options["problem"] == "multi_label" or len(options["labels"] or ()) >= _MANY_CLASSES


def _init_head(network: TaskNetwork, priors: Tensor, setup: Setup) -> None:
    """Start each new label's bias at its logit among `priors`, and a new head's pooler as the identity.

    Without the bias, the first steps bend the whole body to say that labels are rare. A pooler that was not
    trained with the head only distorts the states: all-MiniLM-L6-v2's shrinks them to a sixth.
    """
    if setup.pretrained and setup.pretrained.saved is None:  # a checkpoint will fill the network
        return
    rows, bias = match_head_rows(network.task, setup.saved_task), network.output_layer.bias
    # Classes compete, so a new one's bias has to stay on the scale of those that were kept.
    if bias is not None and (rows is None or network.task.problem == "multi_label"):
        new = torch.tensor([row is None for row in rows or [None] * len(priors)])
        edit_values(bias, lambda values: values.copy_(torch.where(new, priors, values)))
    if rows is None and setup.pretrained:
        for pooler in network.poolers():
            set_values(pooler.weight, partial(torch.eye, pooler.in_features))
            if pooler.bias is not None:
                set_values(pooler.bias, partial(torch.zeros, pooler.in_features))


def _initial_thresholds(task: TaskConfig, setup: Setup) -> Tensor:
    """Return each label's threshold as a logit: the starting model's, or else a probability of a half."""
    saved = setup.saved_task
    rows = match_head_rows(task, saved)
    if not (saved and saved.thresholds and rows):
        return torch.zeros(len(task.labels))
    probabilities = [0.5 if row is None else saved.thresholds[row] for row in rows]
    return torch.tensor(probabilities, dtype=torch.float64).logit(_MIN_PROBABILITY).float()
