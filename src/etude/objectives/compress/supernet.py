"""A supernet: one BERT, trained so that every smaller one inside it works too.

A sub-model is the first layers, and the leading rows and columns of each weight. Each step draws a few, and
they share its gradient. Their loss is the masked cross-entropy; or with a teacher, the squared errors to its
last hidden states and attention scores.

Yin et al. (2021), "AutoTinyBERT: Automatic Hyper-parameter Optimization for Efficient Pre-trained Language
Models".
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.config.fields import Count, ModelName, NonNegative, OpenFraction
from etude.config.recipes import Recipe
from etude.config.schema import ObjectiveConfig
from etude.config.settings import build_options
from etude.data.collate import ScoredInputs
from etude.data.sampler import Splits
from etude.data.text.masking import Masker
from etude.data.text.packing import Passage
from etude.errors import ConfigError
from etude.hf.export_model import can_be_sliced, sub_model_config
from etude.hf.pretrained import Pretrained
from etude.model.backbone import ModelInput
from etude.model.lazy_weights import build_on_meta
from etude.model.networks import MaskedLM, NativeNetwork, Network
from etude.model.supernet import SearchSpace, Shape, call_sliced
from etude.model.transformer import Trace, run_traced, sub_model_layers
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.compress.teacher import (
    Projection,
    Student,
    attention_loss,
    check_attention,
    find_student_origin,
    hidden_loss,
    open_teacher,
    visible_pairs,
)
from etude.objectives.illustration import Illustration, Piece, decoded, token_pieces
from etude.objectives.pretrain.masked import encoder_rows
from etude.objectives.setup import Setup
from etude.objectives.unigram import Unigram
from etude.ops.cross_entropy import linear_cross_entropy
from etude.utils.rng import Stream

_STEP = 4
_FROM_A_MODEL = {"optim.adamw_lr_ratio": 0.25, "model.dropout": 0.0, "eval.max_batches": 8}
_LRS_FROM_A_MODEL = {"muon": 2e-3, "adamw": 3e-4}
Range = tuple[Count, Count]
_VALIDATED = {"smallest": 0.0, "middle": 0.5, "largest": 1.0}
_WITH_A_TEACHER = ("qkv", "hidden_weight", "attention_weight")
_WITHOUT_A_TEACHER = ("heads", "mask_probability")


@dataclass(frozen=True)
class SupernetBatch(Batch):
    """Rows end to end, and the shapes of the sub-models that are to run on them."""

    inputs: ModelInput
    targets: Tensor | None  # [masked], without a teacher
    shapes: Sequence[Shape]
    teacher_traces: list[Trace]  # shared by a batch's passes, so that the teacher runs once
    last: bool = True  # of those passes


class Supernet(Objective[Passage, SupernetBatch]):
    """Trains the sub-models of one BERT, by masked language modelling or from a teacher."""

    class Options(ObjectiveConfig):
        teacher: ModelName | None = None
        """Learn this encoder's last hidden states and attention scores. Default: masked LM."""
        student: Student | None = None
        """cut: start from the teacher's weights, if it is a BERT. new: from nothing. Default:
        model.pretrained; else new if a size, such as model.hidden, is set; else cut."""
        layers: Range | None = None
        """The fewest and the most, as in [1, 6]. Default: from 1 to the model's."""
        hidden: Range | None = None
        """The hidden sizes, in steps of 4. Default: from a third of the model's."""
        ffn: Range | None = None
        """The inner sizes of the MLP, in steps of 4. Default: from a sixth of the model's."""
        heads: Range | None = None
        """Without a teacher: how many of the heads. Default: from 1."""
        qkv: Range | None = None
        """With a teacher, whose heads it keeps: their total size. Default: from a third."""
        samples: Count = 2
        """The sub-models that each batch trains."""
        mask_probability: OpenFraction = 0.15
        """Without a teacher: the share of each sequence to predict."""
        hidden_weight: NonNegative = 1.0
        """The weight of the squared error to the teacher's states."""
        attention_weight: NonNegative = 1.0
        """The weight of the squared error to its attention scores."""

    options: Options
    token_budget_factor = 2.0
    baseline_name = Unigram.description
    fixed_options = ("teacher", "student")
    movable_keys = ("objective.teacher",)

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        """Make the supernet as large as its model or teacher, or else as the largest sub-model asked for."""
        options: Any = build_options(cls.Options, recipe.config())
        origin = find_student_origin(recipe)
        teacher = model_of(options.teacher).saved_architecture if options.teacher else None
        from_a_model = _FROM_A_MODEL | {"optim.lr": _LRS_FROM_A_MODEL.get(recipe.config().optim.name)}
        if origin == "pretrained":
            return from_a_model
        if teacher and origin == "cut" and can_be_sliced(teacher) and "model.layers" not in recipe.typed:
            return from_a_model | {
                "model.pretrained": options.teacher,
                "data.seq_len": min(64, teacher.context),
            }
        if options.student == "cut":
            raise ConfigError("objective.student=cut needs a teacher that is a BERT, and takes its shape.")
        most = {name: getattr(options, name) for name in ("layers", "hidden", "ffn", "heads")}
        defaults: dict[str, Any] = {f"model.{name}": bounds[1] for name, bounds in most.items() if bounds}
        if teacher:
            shape = {"model.layers": min(4, teacher.layers), "model.hidden": 16 * teacher.heads}
            shape = {} if recipe.typed.get("model.size") else shape
            defaults = (
                shape | defaults | {"tokenizer.pretrained": options.teacher, "model.heads": teacher.heads}
            )
        return defaults

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        _check_options(setup)
        self.model = setup.main_network(NativeNetwork if options.teacher else MaskedLM)
        self.space = _build_space(setup)
        self.validated = {name: self.space.interpolate(share) for name, share in _VALIDATED.items()}
        if not options.teacher:
            self.masker = Masker(self.tokenizer, options.mask_probability, "token")
            return
        self.teacher, self.frozen = open_teacher(setup, headless=True).network, ("teacher",)
        self.term_weights = {"hidden_loss": options.hidden_weight, "attention_loss": options.attention_weight}
        if options.attention_weight:
            check_attention(self.model, self.teacher)
        elif not options.hidden_weight:
            raise ConfigError("objective.hidden_weight and objective.attention_weight are both 0.")
        self.projection = Projection.for_teacher(self.teacher, setup)

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(reserved=2)

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> SupernetBatch:
        rows, layout = encoder_rows(examples, self.setup)
        if self.options.teacher:
            inputs, targets = ModelInput(layout, torch.from_numpy(np.concatenate(rows))), None
            counts = {"hidden_loss": len(inputs.tokens), "attention_loss": int(visible_pairs(layout).sum())}
        else:
            generators = [stream.generator() for stream in streams]
            masked = ScoredInputs.masked(rows, list(map(self.masker, rows, generators)))
            inputs, targets = ModelInput(layout, masked.tokens, None, masked.scored), masked.targets
            counts = {"masked_loss": len(targets)}
        return SupernetBatch(counts, len(inputs.tokens), inputs, targets, list(self.validated.values()), [])

    def passes(self, batch: SupernetBatch, stream: Stream) -> Sequence[SupernetBatch]:
        """Make one pass for each sub-model that the step draws."""
        turns = range(self.options.samples)
        return [
            replace(batch, shapes=[self.space.sample(stream.fork(t))], last=t == turns[-1]) for t in turns
        ]

    def forward(self, batch: SupernetBatch, carried: Tensors) -> Output:
        """Return the mean over the batch's shapes: one that was drawn, or those that are validated."""
        compute_losses = self._imitation_losses if self.options.teacher else self._masked_losses
        if self.options.teacher and not batch.teacher_traces:
            with torch.no_grad():
                batch.teacher_traces.append(self.teacher.traced(batch.inputs, self._trace(self.teacher)))
        by_shape = [compute_losses(self._sub_model(shape), batch) for shape in batch.shapes]
        if batch.last:
            batch.teacher_traces.clear()
        losses = {name: torch.stack([one[name] for one in by_shape]) for name in by_shape[0]}
        terms = {name: values.mean() for name, values in losses.items()}
        return Output(terms, {} if self.training else losses)

    def _sub_model(self, shape: Shape) -> Any:
        """Return a network with no weights, which only says which of the supernet's to use."""
        return build_on_meta(type(self.model), sub_model_config(self.setup.architecture, shape))

    def _masked_losses(self, small: MaskedLM, batch: SupernetBatch) -> dict[str, Tensor]:
        assert batch.targets is not None
        whole, inputs = self.model, batch.inputs
        layers = sub_model_layers(whole.transformer, small.transformer)
        hidden = whole.transformer.run(layers, inputs).hidden_states
        hidden = whole.head_activation(call_sliced(small.head_dense, whole.head_dense, hidden))
        hidden = call_sliced(small.head_norm, whole.head_norm, hidden)
        embedding = whole.head.weight[:, : small.architecture.hidden]
        return {"masked_loss": linear_cross_entropy(hidden, embedding, whole.head.bias, batch.targets).total}

    def _imitation_losses(self, small: NativeNetwork, batch: SupernetBatch) -> dict[str, Tensor]:
        trace, (teacher_trace,), layout = self._trace(small), batch.teacher_traces, batch.inputs.layout
        whole = self.model.transformer
        run_traced(whole, batch.inputs, trace, sub_model_layers(whole, small.transformer))
        last = [(small.architecture.layers, self.teacher.architecture.layers)]
        losses = {"hidden_loss": hidden_loss(trace, teacher_trace, last, self.projection)}
        if trace.attention_depths:
            losses["attention_loss"] = attention_loss(trace, teacher_trace, last, layout)
        return losses

    def _trace(self, network: Network) -> Trace:
        return Trace([network.architecture.layers] if self.options.attention_weight else [])

    def baseline_output(self, batch: SupernetBatch) -> Output | None:
        """Guess tokens by their frequency. Imitating a teacher's states has no trivial baseline."""
        if batch.targets is None:
            return None
        total = self.setup.unigram.loss(batch.targets).total
        return Output({"masked_loss": total}, {"masked_loss": total.expand(len(batch.shapes))})

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        """Return each validated shape's loss, from its share of each term."""
        shares = [
            self.term_weights.get(name, 1.0) * means[name] * sums / (sums.mean() or 1)
            for name, sums in tallies.items()
        ]
        losses = torch.stack(shares).sum(dim=0).tolist() if shares else []
        return {f"{name}_loss": loss for name, loss in zip(self.validated, losses, strict=False)}

    def illustrate(self, example: Passage, stream: Stream) -> Illustration:
        batch, subject = self.collate([example], [stream]), "Each sub-model that a step draws"
        tokens = batch.inputs.tokens
        if batch.targets is None:
            piece = Piece(decoded(self.tokenizer, tokens), "the teacher's last layer")
            return Illustration([piece], f"{subject} imitates the teacher at every token.")
        pieces = token_pieces(self.tokenizer, tokens, batch.inputs.output_positions, batch.targets, False)
        caption = f"{subject} restores the marked tokens, which were masked, changed or kept."
        return Illustration(pieces, caption)


def _check_options(setup: Setup) -> None:
    options = setup.options
    if not can_be_sliced(setup.architecture) or setup.config.model.lora.rank:
        raise ConfigError("A supernet is a BERT, with no experts and no LoRA.")
    if setup.config.model.quantize and setup.config.model.freeze is not None:
        raise ConfigError(
            "A supernet slices its weights, so model.quantize cannot pack those of model.freeze."
        )
    if setup.config.train.compile or setup.config.parallel.tensor > 1:
        raise ConfigError(
            "A supernet has another shape at every step, so it takes neither train.compile nor "
            "parallel.tensor. parallel.shard=true works."
        )
    for name in _WITHOUT_A_TEACHER if options.teacher else _WITH_A_TEACHER:
        if getattr(options, name) != Supernet.Options.model_fields[name].default:
            other = "without" if options.teacher else "with"
            raise ConfigError(f"objective.{name} is for a supernet {other} a teacher.")


def _build_space(setup: Setup) -> SearchSpace:
    """Return the sizes that the sub-models may have."""
    options, whole = setup.options, Shape.of(setup.architecture)

    def sizes(name: str, least: int, step: int) -> Sequence[int]:
        least, most = getattr(options, name) or (least, getattr(whole, name))
        if not least <= most <= getattr(whole, name) or (name == "qkv" and most % step):
            limit = f"at most the model's {getattr(whole, name)}"
            multiple = f", and to a multiple of its {step} heads" if name == "qkv" else ""
            raise ConfigError(f"objective.{name}=[{least}, {most}] should rise to {limit}{multiple}.")
        return range(most, max(1, least) - 1, -step)[::-1]

    if options.teacher:
        attention = [(whole.heads, qkv) for qkv in sizes("qkv", whole.qkv // 3, whole.heads)]
    else:
        attention = [(heads, heads * whole.qkv // whole.heads) for heads in sizes("heads", 1, 1)]
    layers, hidden = sizes("layers", 1, 1), sizes("hidden", whole.hidden // 3, _STEP)
    return SearchSpace(layers, hidden, sizes("ffn", whole.ffn // 6, _STEP), attention)
