"""Distillation: a student learns its own task, and from a frozen teacher.

The loss is a weighted sum. `task` is the student's own. `kl` is T^2 KL(teacher || student), of their
predictions at temperature T: Hinton et al. (2015), "Distilling the Knowledge in a Neural Network".
`hidden` and `attention` are squared errors to the teacher's states and attention scores, layer by layer:
Jiao et al. (2020), "TinyBERT: Distilling BERT for Natural Language Understanding".
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import Count, ModelName, NonNegative, Positive
from etude.config.recipes import Recipe, load_recipe
from etude.config.schema import ObjectiveConfig
from etude.data.sampler import Splits
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.hf.families.registry import is_headless
from etude.hf.pretrained import Pretrained
from etude.hf.task_config import read_task_config
from etude.model.backbone import ModelInput
from etude.model.config import CLASSIFICATION
from etude.model.heads import label_scores
from etude.model.networks import HeadOutput, NativeNetwork, Network
from etude.model.transformer import Trace
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.compress.teacher import (
    IndexedExample,
    Projection,
    StoredTeacher,
    Student,
    attention_loss,
    check_attention,
    find_student_origin,
    hidden_loss,
    match_layers,
    open_teacher,
    visible_pairs,
)
from etude.objectives.finetune.classify import ClassBatch, Classify
from etude.objectives.illustration import Illustration, Piece, decoded, token_pieces
from etude.objectives.pretrain.causal import Causal, CausalBatch
from etude.objectives.pretrain.masked import Masked, MaskedBatch
from etude.objectives.setup import Setup
from etude.objectives.stored import StoredOutputs
from etude.ops.cross_entropy import SoftTargets, TokenLoss, divergences
from etude.utils.logging import silenced
from etude.utils.rng import Stream

_TERMS = ("task", "kl", "hidden", "attention")
_IMITATED = {"kl": "predictions at the marks", "hidden": "hidden states", "attention": "attention scores"}
Logits = Callable[[slice], Tensor]
_OBJECTIVE_BY_TEACHER = {
    "causal": "causal",
    "masked": "masked",
    "pairs": "masked",
    CLASSIFICATION: "classify",
}
_WITHOUT_A_HEAD = {"objective.task_weight": 0, "objective.kl_weight": 0, "objective.hidden_weight": 1}
_CUT_LR = 2e-4  # what is left of a language model has more to learn than one that is fine-tuned
_SEQ_LEN = 128


@dataclass(frozen=True)
class DistillBatch(Batch):
    """The student's own batch, with the inputs for both networks and any stored logits."""

    task: Any  # the batch of the student's own objective
    inputs: ModelInput
    top_logits: Tensor | None  # [output positions, k], if the teacher's are stored
    top_ids: Tensor | None


class Distill(Objective[Any, Any]):
    """Adds a teacher's losses to another objective. Each subclass is for one kind of teacher."""

    class Options(ObjectiveConfig):
        teacher: ModelName | None = None
        """The model to learn from: causal, masked or a classifier. The options of the recipe that would
        train such a model apply too."""
        student: Student | None = None
        """cut: model.layers of the teacher's blocks, by default half, or model.keep_layers. new: of the
        model keys' shape. Default: model.pretrained; else new if a size is set; else cut."""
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
        """Choose the subclass for the teacher's kind, and the student's shape and settings."""
        return _teacher_defaults(recipe, model_of) if cls is Distill else {}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        self.term_weights = {f"{term}_loss": getattr(options, f"{term}_weight") for term in _TERMS}
        self._trains_head = bool(options.task_weight or options.kl_weight)
        self._needs_traces = bool(options.hidden_weight or options.attention_weight)
        _check_options(setup)
        self._frozen_teacher = open_teacher(setup)
        teacher = self._frozen_teacher.network
        _check_teacher(teacher, self.model, setup)
        if not options.stored_logits and (options.kl_weight or self._needs_traces):
            self.teacher, self.frozen = teacher, ("teacher",)
        if options.hidden_weight:
            self.projection = Projection.for_teacher(teacher, setup)
        self._matched = match_layers(teacher, setup)
        if not self._trains_head:
            self.best_by = "loss"

    def splits(self) -> Splits[Any]:
        return self._stored[0] if self.options.stored_logits else super().splits()  # type: ignore[safe-super]

    def collate(self, examples: Sequence[Any], streams: Sequence[Stream]) -> Any:
        batch, logits, ids = self._task_batch(examples, streams), None, None
        inputs = self._inputs(batch)
        counts = dict.fromkeys(("task_loss", "kl_loss"), len(batch.targets)) | {"hidden_loss": batch.tokens}
        if self.options.attention_weight:
            counts["attention_loss"] = int(visible_pairs(inputs.layout).sum())
        if self.options.stored_logits:
            top = self._stored[1].of([each.number for each in examples])
            logits, ids = torch.from_numpy(top[0]).float(), torch.from_numpy(top[1]).long()
        return DistillBatch(counts, batch.tokens, batch, inputs, logits, ids)

    def _task_batch(self, examples: Sequence[Any], streams: Sequence[Stream]) -> Any:
        if isinstance(examples[0], IndexedExample):
            examples, streams = [each.example for each in examples], [each.stream for each in examples]
        return super().collate(examples, streams)  # type: ignore[safe-super]

    def forward(self, batch: Any, carried: Tensors) -> Output:
        options, matched, student_trace, teacher_trace = self.options, self._matched, None, None
        if self._needs_traces:
            student_trace, teacher_trace = (Trace([pair[side] for pair in matched.scores]) for side in (0, 1))
        teacher_logits = self._run_teacher(batch, teacher_trace)
        outputs = self.model.outputs(_for_tokenizer(self.setup.corpus.tokenizer, batch.inputs), student_trace)
        with nullcontext() if self._trains_head else torch.no_grad():
            output = self._compare(batch.task, outputs, teacher_logits)
        terms = dict(output.terms)
        if student_trace and teacher_trace and options.hidden_weight:
            terms["hidden_loss"] = hidden_loss(student_trace, teacher_trace, matched.states, self.projection)
        if student_trace and teacher_trace and options.attention_weight:
            layout = batch.inputs.layout
            terms["attention_loss"] = attention_loss(student_trace, teacher_trace, matched.scores, layout)
        return output._replace(terms=terms)

    def baseline_output(self, batch: Any) -> Output | None:
        """Return the baseline of the student's own task. Imitating a teacher has no trivial one."""
        output = super().baseline_output(batch.task) if self._trains_head else None  # type: ignore[misc]
        if output is None:
            return None
        (loss,) = output.terms.values()
        return output._replace(terms={"task_loss": loss})

    @torch.no_grad()
    def _run_teacher(self, batch: DistillBatch, trace: Trace | None) -> Logits | None:
        """Run as much of the teacher as the losses need, and return its logits if they do."""
        top, ids, size = batch.top_logits, batch.top_ids, self._classes
        if top is not None and ids is not None:  # with -inf where none is stored
            return lambda at: top.new_full((len(top[at]), size), -torch.inf).scatter_(1, ids[at], top[at])
        inputs = _for_tokenizer(self._frozen_teacher.tokenizer, batch.inputs)
        if self.options.kl_weight:
            return self._teacher_logits(self.teacher.outputs(inputs, trace), self.teacher)
        if trace:
            self.teacher.traced(inputs, trace)
        return None

    @cached_property
    def _stored(self) -> tuple[Splits[Any], StoredOutputs]:
        frozen, stored = self._frozen_teacher, StoredTeacher(super().splits(), self.setup)  # type: ignore[safe-super]
        with silenced():
            files = self.open_data(self.setup.config)

        def to_logits(teacher: Network, inputs: ModelInput) -> Logits:
            return self._teacher_logits(teacher.outputs(_for_tokenizer(frozen.tokenizer, inputs)), teacher)

        logits = stored.open(
            stored.key(frozen.digest, files, Distill.Options.model_fields),
            min(self.options.stored_logits or 0, self._classes),
            frozen.load,
            lambda examples: self._inputs(self._task_batch(examples, ())),
            to_logits,
        )
        return stored.splits, logits

    def illustrate(self, example: Any, stream: Stream) -> Illustration:
        batch = self._task_batch([example], [stream])  # `collate` may run the teacher over all of the data
        imitated = " and ".join(what for term, what in _IMITATED.items() if self.term_weights[f"{term}_loss"])
        if not self._trains_head:
            piece = Piece(decoded(self.tokenizer, self._inputs(batch).tokens), f"the teacher's {imitated}")
            return Illustration([piece], "The student imitates the teacher at every token.")
        pieces = self._pieces(example.example if isinstance(example, IndexedExample) else example, batch)
        learned = ["the marked targets"] if self.options.task_weight else []
        learned += [f"the teacher's {imitated}"] if imitated else []
        return Illustration(pieces, f"The student learns {', and '.join(learned)}.")

    # What each kind of teacher defines.

    @abstractmethod
    def _inputs(self, batch: Any) -> ModelInput:
        """Return what the networks read of the student's own batch."""

    @abstractmethod
    def _teacher_logits(self, outputs: HeadOutput, teacher: Network) -> Logits:
        """Return the teacher's logits, in the form that the student's have."""

    @abstractmethod
    def _compare(self, batch: Any, outputs: HeadOutput, teacher_logits: Logits | None) -> Output:
        """Return the term `task_loss`, and `kl_loss` if there are `teacher_logits`."""

    @property
    @abstractmethod
    def _classes(self) -> int:
        """The number of logits at each position."""


class _DistillTokens(Distill):
    """Distillation of a language model, whose divergence is computed inside the fused cross-entropy."""

    best_by = "task_loss"
    tallies: Callable[[Any, TokenLoss], Tensors]

    @property
    def _classes(self) -> int:
        return self.setup.corpus.tokenizer.vocab_size

    def _teacher_logits(self, outputs: HeadOutput, teacher: Network) -> Logits:
        device = outputs.values.device.type
        precision = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def logits(rows: slice) -> Tensor:
            with torch.no_grad(), torch.autocast(device, *precision):
                return outputs.logits(rows)[:, : self._classes]  # an embedding may be padded

        return logits

    def _compare(self, batch: Any, outputs: HeadOutput, teacher_logits: Logits | None) -> Output:
        weights = self.options.task_weight, self.options.kl_weight
        if teacher_logits is None:
            loss = outputs.loss(batch.targets)
            return Output({"task_loss": loss.total}, self.tallies(batch, loss))
        loss = outputs.loss(batch.targets, SoftTargets(teacher_logits, self.options.temperature, *weights))
        assert loss.divergences is not None
        # One pass found the gradient of their weighted sum. Each term has its own value, and a share of that.
        gradient = (loss.total - loss.total.detach()) / sum(weights)
        terms = {"task_loss": loss.each.sum() + gradient, "kl_loss": loss.divergences.sum() + gradient}
        return Output(terms, self.tallies(batch, loss))

    def _pieces(self, example: Any, batch: Any) -> list[Piece]:
        inputs = self._inputs(batch)
        return token_pieces(
            self.tokenizer, inputs.tokens, inputs.output_positions, batch.targets, inputs.layout.causal
        )


class DistillCausal(_DistillTokens, Causal):
    """Distils a causal language model."""

    def _inputs(self, batch: CausalBatch) -> ModelInput:
        return ModelInput(batch.layout, batch.inputs)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return super().metrics({"loss": means["task_loss"]}, tallies)


class DistillMasked(_DistillTokens, Masked):
    """Distils a masked language model, or an encoder without a head."""

    class Options(Distill.Options, Masked.Options):
        pass

    def _inputs(self, batch: MaskedBatch) -> ModelInput:
        return ModelInput(batch.layout, batch.inputs, None, batch.chosen)


class DistillClassify(Distill, Classify):
    """Distils a classifier or a regressor."""

    fixed_options: ClassVar[tuple[str, ...]] = (*Distill.fixed_options, *Classify.fixed_options)

    class Options(Distill.Options, Classify.Options):
        pass

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self._frozen_teacher.tokenizer.uses_token_types:  # they are left out if the student takes none
            self.tokenizer = self.tokenizer.with_settings(model_input_names=["token_type_ids"])
        task, own = self._frozen_teacher.network.architecture.task, self.model.task
        if task is None or (task.problem, len(task.labels)) != (own.problem, len(own.labels)):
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

    def _teacher_logits(self, outputs: HeadOutput, teacher: Network) -> Logits:
        task = teacher.architecture.task
        assert task is not None
        scores = label_scores(outputs.values.float(), task)
        return ((scores * task.scale + task.shift - self.shift) / self.scale).__getitem__

    def _compare(self, batch: ClassBatch, outputs: HeadOutput, teacher_logits: Logits | None) -> Output:
        scores, temperature = label_scores(outputs.values.float(), self.model.task), self.options.temperature
        output = self.judged(scores, batch)._replace(answers=self._answers(scores, batch))
        if teacher_logits is None:
            return output._replace(terms={"task_loss": output.terms["loss"]})
        targets = teacher_logits(slice(None))
        if self.problem == "regression":
            divergence = (scores - targets).square()
        elif self.problem == "multi_label":  # each label is a choice between yes and no
            student, teacher = (F.pad(logits.reshape(-1, 1), (0, 1)) for logits in (scores, targets))
            divergence = divergences(student, (teacher / temperature).softmax(dim=1), temperature)
            divergence = divergence / self._classes
        else:
            divergence = divergences(scores, (targets / temperature).softmax(dim=1), temperature)
        return output._replace(terms={"task_loss": output.terms["loss"], "kl_loss": divergence.sum()})


def _teacher_defaults(recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
    """Return the defaults that follow from the teacher, among them the objective for its kind."""
    name = recipe.config().objective.model_dump().get("teacher")
    if not name:
        raise ConfigError("Name the model to learn from with objective.teacher=MODEL.")
    teacher = model_of(str(name))
    kind = teacher.saved_kind
    if kind not in _OBJECTIVE_BY_TEACHER:
        raise ConfigError(
            f"objective.teacher should be causal, masked or a classifier, but its kind is {kind}."
        )
    defaults = _student_defaults(recipe, teacher, for_a_task=kind == CLASSIFICATION)
    task = read_task_config(teacher.config)
    if task and task.problem != "regression":
        defaults["objective.labels"] = list(task.labels)
        defaults["objective.numbered"] = task.numbered
    defaults |= _WITHOUT_A_HEAD if is_headless(teacher.config) and teacher.saved_kind != "causal" else {}
    defaults |= {"objective.problem": task.problem} if task else {}
    return defaults | {"objective.name": f"distill_{_OBJECTIVE_BY_TEACHER[kind]}"}


def _student_defaults(recipe: Recipe, teacher: Pretrained, for_a_task: bool) -> dict[str, Any]:
    """Return the defaults of the recipe that would train the student alone, and where it starts from."""
    config, origin, architecture = recipe.config(), find_student_origin(recipe), teacher.saved_architecture
    name, family = config.objective.model_dump()["teacher"], "gpt" if architecture.causal else "bert"
    base_recipe = "classify" if for_a_task else family if origin == "new" else "finetune"
    defaults = load_recipe(base_recipe).defaults | {"model.memory": 0 if architecture.memory else None}
    # Stored logits are of sequences of one length, whichever student is to use them.
    is_unsized = origin == "new" and not config.model.size
    if not for_a_task and (recipe.typed.get("objective.stored_logits") or is_unsized):
        defaults["data.seq_len"] = min(_SEQ_LEN, architecture.context)
    if origin == "new":
        defaults |= {
            "tokenizer.pretrained": name,
            "model.family": load_recipe(family).defaults["model.family"],
        }
    if origin != "cut":
        return defaults
    if config.model.lora.rank:
        raise ConfigError(
            "model.lora is for a student that model.pretrained names. One that is cut trains whole."
        )
    if teacher.uses_backend:
        raise ConfigError(
            f"{name} runs through the transformers backend, and cannot be cut. "
            "Name a student with model.pretrained, or set objective.student=new."
        )
    layers = config.model.layers or max(1, architecture.layers // 2)
    if layers > architecture.layers:
        raise ConfigError(
            f"model.layers={layers}, but the teacher has only {architecture.layers} to cut from."
        )
    kept = np.linspace(0, architecture.layers - 1, layers).round().astype(int).tolist()
    defaults |= {"model.pretrained": name, "model.keep_layers": kept}
    return defaults | ({} if for_a_task or "optim.name" in recipe.typed else {"optim.lr": _CUT_LR})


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
    fitting = "masked" if headless else _OBJECTIVE_BY_TEACHER.get(teacher.kind)
    if setup.config.objective.name != f"distill_{fitting}":
        raise ConfigError(f"objective.teacher is a {teacher.kind} model. Set objective.name=distill.")
    if setup.options.attention_weight:
        check_attention(student, teacher)


def _for_tokenizer(tokenizer: Tokenizer, inputs: ModelInput) -> ModelInput:
    return inputs if tokenizer.uses_token_types else replace(inputs, token_types=None)
