"""Distillation: a student's own objective, with losses on how far it is from a frozen teacher."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from etude.config.fields import Count, ModelName, NonNegative, Positive
from etude.config.keys import FREE_KEYS, settings_of
from etude.config.recipes import Recipe
from etude.config.schema import ObjectiveConfig
from etude.data.order import Splits
from etude.data.row_files import Records
from etude.data.tokenizer import Tokenizer
from etude.data.top_logits import TopLogits
from etude.errors import ConfigError
from etude.hub.families import is_bare
from etude.hub.pretrained import Pretrained
from etude.hub.task_config import task_of
from etude.model.inputs import Inputs
from etude.model.networks import Network, Outputs, OwnNetwork
from etude.model.task import CLASSIFICATION
from etude.model.transformer import Trace
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.imitation import (
    Projection,
    attention_loss,
    check_attention,
    hidden_loss,
    open_teacher,
    seen_pairs,
)
from etude.objectives.setup import Setup
from etude.objectives.stored_teacher import Numbered, StoredTeacher, spread
from etude.objectives.students import Student, student_defaults
from etude.observer import Observer
from etude.randomness import Stream

_BY_TEACHER = {"causal": "causal", "masked": "masked", "pairs": "masked", CLASSIFICATION: "classify"}
_WITHOUT_A_HEAD = {"objective.task_weight": 0, "objective.kl_weight": 0, "objective.hidden_weight": 1}
_TERMS = ("task", "kl", "hidden", "attention")

Logits = Callable[[slice], Tensor]


@dataclass(frozen=True)
class DistillBatch(Batch):
    own: Any  # the student's objective's
    inputs: Inputs
    top_logits: Tensor | None  # [read, k], if the teacher's are stored
    top_ids: Tensor | None


class Distill(Objective[Any, Any]):
    """Each subclass has the objective of one kind of teacher behind it. A recipe's teacher chooses which."""

    class Options(ObjectiveConfig):
        teacher: ModelName | None = None
        """The model to learn from: causal, masked or a classifier. The options of the recipe that would
        train such a model apply too."""
        student: Student | None = None
        """cut: model.layers of the teacher's blocks, by default half, or model.keep_layers. new: of the
        model keys' shape. Default: model.pretrained; else new if a width or size is set; else cut."""
        task_weight: NonNegative = 0.6
        """The weight of the student's own loss."""
        kl_weight: NonNegative = 0.4
        """The weight of the divergence from the teacher's softened predictions."""
        temperature: Positive = 1.0
        """Divides both models' logits for that."""
        hidden_weight: NonNegative = 0.0
        """The weight of the squared error to the teacher's hidden states, through a learned projection."""
        attention_weight: NonNegative = 0.0
        """The weight of the squared error to its attention scores."""
        matched: Literal["all", "last"] = "all"
        """The student's layers that those two apply to: all, or the last."""
        stored_logits: Count | None = None
        """Run the teacher once, and keep this many of its largest logits at each position in data.cache."""

    prepares = True
    fixed_options = ("teacher", "student", "stored_logits")
    movable_keys = ("objective.teacher",)
    model: Any

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        if cls is not Distill:
            return {}
        if not (name := recipe.config().objective.model_dump().get("teacher")):
            raise ConfigError("Name the model to learn from with objective.teacher=MODEL.")
        teacher = model_of(str(name))
        if (kind := teacher.own_kind) not in _BY_TEACHER:
            raise ConfigError(
                f"objective.teacher should be causal, masked or a classifier, but its kind is {kind}."
            )
        defaults = student_defaults(recipe, teacher, for_a_task=kind == CLASSIFICATION)
        if (task := task_of(teacher.config)) and task.problem != "regression":
            defaults["objective.labels"] = list(task.labels)
        defaults |= _WITHOUT_A_HEAD if is_bare(teacher.config) else {}
        defaults |= {"objective.problem": task.problem} if task else {}
        return defaults | {"objective.name": f"distill_{_BY_TEACHER[kind]}"}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.distilling: Distill.Options = setup.options
        options = self.distilling
        self.term_weights = {f"{term}_loss": getattr(options, f"{term}_weight") for term in _TERMS}
        self._check_options()
        self._opened = open_teacher(setup)
        teacher, self._teachers_tokenizer = self._opened.network, self._opened.tokenizer
        self._check_teacher(teacher)
        if not options.stored_logits and (options.kl_weight or self._looks_inside):
            self.teacher, self.frozen = teacher, ("teacher",)
        if options.hidden_weight:
            widths = setup.architecture.hidden, teacher.architecture.hidden
            self.projection = Projection(*widths, setup.stream.fork("init", "projection"))
        own, theirs = setup.architecture.layers, teacher.architecture.layers
        self._depths = [(depth, -(-depth * theirs // own)) for depth in range(own + 1)]
        self._probed = self._depths[1:]
        uncut = setup.pretrained.saved_architecture.layers if setup.pretrained else 0
        if (kept := setup.config.model.keep_layers) and uncut == theirs:
            self._probed = [(depth, block + 1) for depth, block in enumerate(kept, start=1)]
        if options.matched == "last":
            self._depths, self._probed = self._depths[-1:], self._probed[-1:]
        if not (options.task_weight or options.kl_weight):  # nothing trains its head
            self.best_by = "loss"

    @property
    def _looks_inside(self) -> bool:
        return bool(self.distilling.hidden_weight or self.distilling.attention_weight)

    def _check_teacher(self, teacher: Network) -> None:
        headless = teacher.kind == OwnNetwork.kind
        if headless and self.distilling.kl_weight:
            raise ConfigError("objective.kl_weight must be 0, since the teacher has no head.")
        fitting = "masked" if headless else _BY_TEACHER.get(teacher.kind)
        if self.setup.config.objective.name != f"distill_{fitting}":
            raise ConfigError(f"objective.teacher is a {teacher.kind} model. Set objective.name=distill.")
        if self.distilling.attention_weight:
            check_attention(self.model, teacher)

    def _check_options(self) -> None:
        options = self.distilling
        if not any(self.term_weights.values()):
            raise ConfigError("objective.task_weight and the other three weights are all 0.")
        if options.stored_logits and (self._looks_inside or not options.kl_weight):
            raise ConfigError(
                "objective.stored_logits is for the divergence, and keeps no hidden states or attention."
            )
        if self.setup.architecture.memory or getattr(options, "pairs", "none") != "none":
            raise ConfigError("Distillation takes neither model.memory nor objective.pairs.")

    @abstractmethod
    def _inputs(self, batch: Any) -> Inputs: ...

    @abstractmethod
    def _taught(self, outputs: Outputs, teacher: Network) -> Logits:
        """The teacher's logits, as the student's are to be."""

    @abstractmethod
    def _compared(self, batch: Any, outputs: Outputs, taught: Logits | None) -> Output:
        """With the term `task_loss`, and if anything is `taught`, `kl_loss`."""

    @property
    @abstractmethod
    def _classes(self) -> int: ...

    def splits(self) -> Splits[Any]:
        return self._stored[0] if self.distilling.stored_logits else super().splits()  # type: ignore[safe-super]

    @cached_property
    def _stored(self) -> tuple[Splits[Any], TopLogits]:
        config, stored = self.setup.config, StoredTeacher(super().splits(), self.setup)  # type: ignore[safe-super]
        settings = settings_of(config) | self.open_data(config, Observer()).fingerprints()
        ignored = {*FREE_KEYS, *(f"objective.{name}" for name in Distill.Options.model_fields)}
        reading = {
            k: v for k, v in settings.items() if k.startswith(("data.", "objective.")) and k not in ignored
        }
        # Validation rows are reordered when only some of them are scored.
        reordered = bool(config.eval.max_batches) and isinstance(self.setup.corpus, Records)
        key = [self._opened.digest, self.setup.corpus.tokenizer.digest, reading, reordered]
        logits = stored.open(
            key,
            min(self.distilling.stored_logits or 0, self._classes),
            self._opened.load,
            lambda examples: self._inputs(self._own_batch(examples, ())),
            lambda teacher, inputs: self._taught(
                teacher.outputs(_as_read_by(self._teachers_tokenizer, inputs)), teacher
            ),
        )
        return stored.splits, logits

    def _own_batch(self, examples: Sequence[Any], streams: Sequence[Stream]) -> Any:
        if isinstance(examples[0], Numbered):
            examples, streams = [each.example for each in examples], [each.stream for each in examples]
        return super().collate(examples, streams)  # type: ignore[safe-super]

    def collate(self, examples: Sequence[Any], streams: Sequence[Stream]) -> Any:
        own, logits, ids = self._own_batch(examples, streams), None, None
        inputs = self._inputs(own)
        counts = dict.fromkeys(("task_loss", "kl_loss"), len(own.targets)) | {"hidden_loss": own.tokens}
        if self.distilling.attention_weight:
            counts["attention_loss"] = int(seen_pairs(inputs.layout).sum())
        if self.distilling.stored_logits:
            top = self._stored[1].of([each.number for each in examples])
            logits, ids = torch.from_numpy(top[0]).float(), torch.from_numpy(top[1]).long()
        return DistillBatch(counts, own.tokens, own, inputs, logits, ids)

    @torch.no_grad()
    def _teach(self, batch: DistillBatch, trace: Trace | None) -> Logits | None:
        """The teacher does only what some loss has a use for."""
        if batch.top_logits is not None and batch.top_ids is not None:
            return spread((batch.top_logits, batch.top_ids), self._classes)
        inputs = _as_read_by(self._teachers_tokenizer, batch.inputs)
        if self.distilling.kl_weight:
            return self._taught(self.teacher.outputs(inputs, trace), self.teacher)
        if trace:
            self.teacher.traced(inputs, trace)
        return None

    def forward(self, batch: Any, carried: Tensors) -> Output:
        options, own, theirs = self.distilling, None, None
        if self._looks_inside:
            probed = self._probed if options.attention_weight else []
            own, theirs = (Trace([pair[side] for pair in probed]) for side in (0, 1))
        taught = self._teach(batch, theirs)
        outputs = self.model.outputs(_as_read_by(self.setup.corpus.tokenizer, batch.inputs), own)
        with nullcontext() if options.task_weight or options.kl_weight else torch.no_grad():
            output = self._compared(batch.own, outputs, taught)
        terms = dict(output.terms)
        if own and theirs and options.hidden_weight:
            terms["hidden_loss"] = hidden_loss(own, theirs, self._depths, self.projection)
        if own and theirs and options.attention_weight:
            terms["attention_loss"] = attention_loss(own, theirs, self._probed, batch.inputs.layout)
        return output._replace(terms=terms)


def _as_read_by(tokenizer: Tokenizer, inputs: Inputs) -> Inputs:
    return inputs if tokenizer.gives_types else replace(inputs, types=None)
