"""Distillation: a student learns its own task, and from a frozen teacher.

The loss is a weighted sum. `task` is the student's own. `kl` is T^2 KL(teacher || student), of their
predictions at temperature T: Hinton et al. (2015), "Distilling the Knowledge in a Neural Network".
`hidden` and `attention` are squared errors to the teacher's states and attention scores, layer by layer:
Jiao et al. (2020), "TinyBERT: Distilling BERT for Natural Language Understanding".

Distillation for each kind of teacher: how its predictions and the student's are compared.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import Count, ModelName, NonNegative, Positive
from etude.config.recipes import Recipe
from etude.config.schema import ObjectiveConfig
from etude.data.sampler import Splits
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.hf.pretrained import Pretrained
from etude.model.heads import label_scores
from etude.model.inputs import ModelInput
from etude.model.networks import HeadOutput, NativeNetwork, Network
from etude.model.transformer import Trace
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.compress.student import BY_TEACHER, Student, distill_defaults
from etude.objectives.compress.teacher import (
    IndexedExample,
    Projection,
    StoredTeacher,
    TopLogits,
    attention_loss,
    check_attention,
    expand_top_logits,
    hidden_loss,
    matched_depths,
    open_teacher,
    visible_pairs,
)
from etude.objectives.finetune.classify import ClassBatch, Classify
from etude.objectives.illustration import Illustration, Piece, decoded, token_pieces
from etude.objectives.pretrain.causal import Causal, CausalBatch
from etude.objectives.pretrain.masked import Masked, MaskedBatch
from etude.objectives.setup import Setup
from etude.ops.cross_entropy import SoftTargets, TokenLoss, divergences
from etude.utils.logging import silenced
from etude.utils.metrics import Direction
from etude.utils.rng import Stream

_TERMS = ("task", "kl", "hidden", "attention")
_TAUGHT = {"kl": "predictions at the marks", "hidden": "hidden states", "attention": "attention scores"}

Logits = Callable[[slice], Tensor]


@dataclass(frozen=True)
class DistillBatch(Batch):
    own: Any  # the student's objective's
    inputs: ModelInput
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

        def unused(self) -> dict[str, str]:
            unused = super().unused()
            if not self.kl_weight:
                unused["temperature"] = "for the divergence, and objective.kl_weight is 0"
            if not (self.hidden_weight or self.attention_weight):
                unused["matched"] = "for objective.hidden_weight and objective.attention_weight, which are 0"
            return unused

    options: Options
    prepares = True
    fixed_options: ClassVar[tuple[str, ...]] = ("teacher", "student", "stored_logits")
    movable_keys = ("objective.teacher",)
    _pieces: Callable[[Any, Any], list[Piece]]  # of an example, from the batch of the student's objective

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        return distill_defaults(recipe, model_of) if cls is Distill else {}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        self.term_weights = {f"{term}_loss": getattr(options, f"{term}_weight") for term in _TERMS}
        self._trains_head = bool(options.task_weight or options.kl_weight)
        self._looks_inside = bool(options.hidden_weight or options.attention_weight)
        _check_options(setup)
        self._opened = open_teacher(setup)
        teacher = self._opened.network
        _check_teacher(teacher, self.model, setup)
        if not options.stored_logits and (options.kl_weight or self._looks_inside):
            self.teacher, self.frozen = teacher, ("teacher",)
        if options.hidden_weight:
            self.projection = Projection.to_width_of(teacher, setup)
        self._matched = matched_depths(teacher, setup)
        if not self._trains_head:
            self.best_by = "loss"

    def splits(self) -> Splits[Any]:
        return self._stored[0] if self.options.stored_logits else super().splits()  # type: ignore[safe-super]

    def collate(self, examples: Sequence[Any], streams: Sequence[Stream]) -> Any:
        own, logits, ids = self._own_batch(examples, streams), None, None
        inputs = self._inputs(own)
        counts = dict.fromkeys(("task_loss", "kl_loss"), len(own.targets)) | {"hidden_loss": own.tokens}
        if self.options.attention_weight:
            counts["attention_loss"] = int(visible_pairs(inputs.layout).sum())
        if self.options.stored_logits:
            top = self._stored[1].of([each.number for each in examples])
            logits, ids = torch.from_numpy(top[0]).float(), torch.from_numpy(top[1]).long()
        return DistillBatch(counts, own.tokens, own, inputs, logits, ids)

    def _own_batch(self, examples: Sequence[Any], streams: Sequence[Stream]) -> Any:
        if isinstance(examples[0], IndexedExample):
            examples, streams = [each.example for each in examples], [each.stream for each in examples]
        return super().collate(examples, streams)  # type: ignore[safe-super]

    def forward(self, batch: Any, carried: Tensors) -> Output:
        options, matched, own, theirs = self.options, self._matched, None, None
        if self._looks_inside:
            own, theirs = (Trace([pair[side] for pair in matched.scores]) for side in (0, 1))
        taught = self._teach(batch, theirs)
        outputs = self.model.outputs(_as_read_by(self.setup.corpus.tokenizer, batch.inputs), own)
        with nullcontext() if self._trains_head else torch.no_grad():
            output = self._compared(batch.own, outputs, taught)
        terms = dict(output.terms)
        if own and theirs and options.hidden_weight:
            terms["hidden_loss"] = hidden_loss(own, theirs, matched.states, self.projection)
        if own and theirs and options.attention_weight:
            terms["attention_loss"] = attention_loss(own, theirs, matched.scores, batch.inputs.layout)
        return output._replace(terms=terms)

    def baseline_output(self, batch: Any) -> Output | None:
        """That of the student's own task. Imitating a teacher has no trivial baseline."""
        output = super().baseline_output(batch.own) if self._trains_head else None
        if output is None:
            return None
        (loss,) = output.terms.values()
        return output._replace(terms={"task_loss": loss})

    def metric_directions(self) -> dict[str, Direction]:
        return super().metric_directions() | dict.fromkeys((f"{term}_loss" for term in _TERMS), "lower")

    @torch.no_grad()
    def _teach(self, batch: DistillBatch, trace: Trace | None) -> Logits | None:
        """The teacher does only what some loss has a use for."""
        if batch.top_logits is not None and batch.top_ids is not None:
            return expand_top_logits((batch.top_logits, batch.top_ids), self._classes)
        inputs = _as_read_by(self._opened.tokenizer, batch.inputs)
        if self.options.kl_weight:
            return self._taught(self.teacher.outputs(inputs, trace), self.teacher)
        if trace:
            self.teacher.traced(inputs, trace)
        return None

    @cached_property
    def _stored(self) -> tuple[Splits[Any], TopLogits]:
        opened, stored = self._opened, StoredTeacher(super().splits(), self.setup)  # type: ignore[safe-super]
        with silenced():
            files = self.open_data(self.setup.config)

        def taught(teacher: Network, inputs: ModelInput) -> Logits:
            return self._taught(teacher.outputs(_as_read_by(opened.tokenizer, inputs)), teacher)

        logits = stored.open(
            stored.key(opened.digest, files, Distill.Options.model_fields),
            min(self.options.stored_logits or 0, self._classes),
            opened.load,
            lambda examples: self._inputs(self._own_batch(examples, ())),
            taught,
        )
        return stored.splits, logits

    def illustrate(self, example: Any, stream: Stream) -> Illustration:
        batch = self._own_batch([example], [stream])  # `collate` may run the teacher over all of the data
        taught = " and ".join(what for term, what in _TAUGHT.items() if self.weight_of(f"{term}_loss"))
        if not self._trains_head:
            piece = Piece(decoded(self.tokenizer, self._inputs(batch).tokens), f"the teacher's {taught}")
            return Illustration([piece], "The student imitates the teacher at every token.")
        pieces = self._pieces(example.example if isinstance(example, IndexedExample) else example, batch)
        learned = ["the marked targets"] * bool(self.options.task_weight)
        learned += [f"the teacher's {taught}"] * bool(taught)
        return Illustration(pieces, f"The student learns {', and '.join(learned)}.")

    # What each kind of teacher defines.

    @abstractmethod
    def _inputs(self, batch: Any) -> ModelInput: ...

    @abstractmethod
    def _taught(self, outputs: HeadOutput, teacher: Network) -> Logits:
        """The teacher's logits, as the student's are to be."""

    @abstractmethod
    def _compared(self, batch: Any, outputs: HeadOutput, taught: Logits | None) -> Output:
        """With the term `task_loss`, and if anything is `taught`, `kl_loss`."""

    @property
    @abstractmethod
    def _classes(self) -> int: ...


def _check_options(setup: Setup) -> None:
    options = setup.options
    if not any(getattr(options, f"{term}_weight") for term in _TERMS):
        raise ConfigError("objective.task_weight and the other three weights are all 0.")
    if options.stored_logits and (options.hidden_weight or options.attention_weight or not options.kl_weight):
        raise ConfigError(
            "objective.stored_logits is for the divergence, and keeps no hidden states or attention."
        )
    if setup.architecture.memory or getattr(options, "pairs", "none") != "none":
        raise ConfigError("Distillation takes neither model.memory nor objective.pairs.")


def _check_teacher(teacher: Network, student: Network, setup: Setup) -> None:
    headless = teacher.kind == NativeNetwork.kind
    if headless and setup.options.kl_weight:
        raise ConfigError("objective.kl_weight must be 0, since the teacher has no head.")
    fitting = "masked" if headless else BY_TEACHER.get(teacher.kind)
    if setup.config.objective.name != f"distill_{fitting}":
        raise ConfigError(f"objective.teacher is a {teacher.kind} model. Set objective.name=distill.")
    if setup.options.attention_weight:
        check_attention(student, teacher)


def _as_read_by(tokenizer: Tokenizer, inputs: ModelInput) -> ModelInput:
    return inputs if tokenizer.uses_token_types else replace(inputs, types=None)


class _DistillTokens(Distill):
    best_by = "task_loss"
    tallies: Callable[[Any, TokenLoss], Tensors]

    @property
    def _classes(self) -> int:
        return self.setup.corpus.tokenizer.vocab_size

    def _taught(self, outputs: HeadOutput, teacher: Network) -> Logits:
        device = outputs.values.device.type
        precision = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def logits(rows: slice) -> Tensor:
            with torch.no_grad(), torch.autocast(device, *precision):
                return outputs.logits(rows)[:, : self._classes]  # a table may be padded

        return logits

    def _compared(self, batch: Any, outputs: HeadOutput, taught: Logits | None) -> Output:
        weights = self.options.task_weight, self.options.kl_weight
        if taught is None:
            loss = outputs.loss(batch.targets)
            return Output({"task_loss": loss.total}, self.tallies(batch, loss))
        loss = outputs.loss(batch.targets, SoftTargets(taught, self.options.temperature, *weights))
        assert loss.divergences is not None
        # One pass found the gradient of their weighted sum. Each term has its own value, and a share of that.
        slope = (loss.total - loss.total.detach()) / sum(weights)
        terms = {"task_loss": loss.each.sum() + slope, "kl_loss": loss.divergences.sum() + slope}
        return Output(terms, self.tallies(batch, loss))

    def _pieces(self, example: Any, batch: Any) -> list[Piece]:
        inputs = self._inputs(batch)
        return token_pieces(self.tokenizer, inputs.tokens, inputs.read, batch.targets, inputs.layout.causal)


class DistillCausal(_DistillTokens, Causal):
    def _inputs(self, batch: CausalBatch) -> ModelInput:
        return ModelInput(batch.layout, batch.inputs, None, None)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return super().metrics({"loss": means["task_loss"]}, tallies)


class DistillMasked(_DistillTokens, Masked):
    class Options(Distill.Options, Masked.Options):
        pass

    def _inputs(self, batch: MaskedBatch) -> ModelInput:
        return ModelInput(batch.layout, batch.inputs, None, batch.chosen)


class DistillClassify(Distill, Classify):
    fixed_options: ClassVar[tuple[str, ...]] = (*Distill.fixed_options, *Classify.fixed_options)

    class Options(Distill.Options, Classify.Options):
        pass

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self._opened.tokenizer.uses_token_types:  # for the student they are left out, if it takes none
            self.tokenizer = self.tokenizer.with_settings(model_input_names=["token_type_ids"])
        task, own = self._opened.network.architecture.task, self.model.task
        if task is None or task.problem != own.problem or len(task.labels) != len(own.labels):
            raise ConfigError(
                "objective.labels and objective.problem must fit the teacher's. Leave them out."
            )
        if own.labels != task.labels and sorted(own.labels) == sorted(task.labels):
            raise ConfigError("objective.labels has the teacher's labels in another order. Leave it out.")
        if self.problem == "multi_label" and (setup.options.stored_logits or self._classes) < self._classes:
            raise ConfigError(
                f"With several labels a row, objective.stored_logits must keep all {self._classes}."
            )

    @property
    def _classes(self) -> int:
        return len(self.labels)

    def _inputs(self, batch: ClassBatch) -> ModelInput:
        return batch.inputs

    def _taught(self, outputs: HeadOutput, teacher: Network) -> Logits:
        task = teacher.architecture.task
        assert task is not None
        scores = label_scores(outputs.values.float(), task)
        return ((scores * task.scale + task.shift - self.shift) / self.scale).__getitem__

    def _compared(self, batch: ClassBatch, outputs: HeadOutput, taught: Logits | None) -> Output:
        scores, temperature = label_scores(outputs.values.float(), self.model.task), self.options.temperature
        output = self.judged(scores, batch)
        if taught is None:
            return output._replace(terms={"task_loss": output.terms["loss"]})
        wanted = taught(slice(None))
        if self.problem == "regression":
            apart = (scores - wanted).square()
        elif self.problem == "multi_label":  # each label is a choice between yes and no
            own, theirs = (F.pad(logits.reshape(-1, 1), (0, 1)) for logits in (scores, wanted))
            apart = divergences(own, (theirs / temperature).softmax(dim=1), temperature) / self._classes
        else:
            apart = divergences(scores, (wanted / temperature).softmax(dim=1), temperature)
        return output._replace(terms={"task_loss": output.terms["loss"], "kl_loss": apart.sum()})
