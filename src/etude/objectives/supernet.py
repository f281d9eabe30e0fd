"""AutoTinyBERT's supernet (Yin et al., 2021): one encoder, trained so that all of its sub-models work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from etude.config.fields import Count, ModelName, NonNegative
from etude.config.keys import build_options
from etude.config.recipes import Recipe
from etude.config.schema import ObjectiveConfig
from etude.data.masking import Masker
from etude.data.order import Splits
from etude.data.packing import Passage
from etude.data.pairs import single_row
from etude.errors import ConfigError
from etude.hub.adapter_config import ADAPTER
from etude.hub.pretrained import Pretrained
from etude.hub.sub_models import can_be_sliced, shaped
from etude.model.deferred import unfilled
from etude.model.inputs import Inputs, ScoredInputs
from etude.model.networks import MaskedLM, Network, OwnNetwork
from etude.model.shapes import Shape, Space
from etude.model.slicing import run_as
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
from etude.objectives.rows import rows_layout
from etude.objectives.setup import Setup
from etude.objectives.students import Student, origin_of
from etude.ops.cross_entropy import linear_cross_entropy
from etude.randomness import Stream

Range = tuple[Count, Count]
_VALIDATED = {"smallest": 0.0, "middle": 0.5, "largest": 1.0}
_WITH_A_TEACHER = ("qkv", "hidden_weight", "attention_weight")
_WITHOUT_A_TEACHER = ("heads", "mask_probability")
_STEP = 4
_FROM_A_MODEL = {"optim.adamw_lr_ratio": 0.25, "model.dropout": 0.0, "eval.max_batches": 8}
_RATES_FROM_A_MODEL = {"muon": 2e-3, "adamw": 3e-4}


@dataclass(frozen=True)
class SupernetBatch(Batch):
    inputs: Inputs
    targets: Tensor | None  # [masked], without a teacher
    shapes: Sequence[Shape]
    taught: list[Trace]  # shared by a batch's passes, so that the teacher runs once
    last: bool = True  # of those passes


class Supernet(Objective[Passage, SupernetBatch]):
    class Options(ObjectiveConfig):
        teacher: ModelName | None = None
        """Learn this encoder's last hidden states and attention scores. Default: masked LM."""
        student: Student | None = None
        """cut: start from the teacher's weights, if it is a BERT. new: from nothing. Default:
        model.pretrained; else new if a width or size is set; else cut."""
        layers: Range | None = None
        """The fewest and the most, as in [1, 6]. Default: from 1 to the model's."""
        hidden: Range | None = None
        """The widths, in steps of 4. Default: from a third of the model's."""
        ffn: Range | None = None
        """The inner widths of the MLP, in steps of 4. Default: from a sixth of the model's."""
        heads: Range | None = None
        """Without a teacher: how many of the heads. Default: from 1."""
        qkv: Range | None = None
        """With a teacher, whose heads it keeps: their width together. Default: from a third."""
        samples: Count = 2
        """The sub-models that each batch trains."""
        mask_probability: Annotated[float, Field(gt=0, lt=1)] = 0.15
        """Without a teacher: the share of each sequence to predict."""
        hidden_weight: NonNegative = 1.0
        """The weight of the squared error to the teacher's states."""
        attention_weight: NonNegative = 1.0
        """The weight of the squared error to its attention scores."""

    data_appetite = 2.0
    fixed_options = ("teacher", "student")
    movable_keys = ("objective.teacher",)

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        options, origin = build_options(cls.Options, recipe.config()), origin_of(recipe)
        teacher = model_of(options.teacher).saved_architecture if options.teacher else None
        packing = {"data.isolate_documents": False} if teacher and teacher.family == ADAPTER else {}
        from_a_model = _FROM_A_MODEL | {"optim.lr": _RATES_FROM_A_MODEL.get(recipe.config().optim.name)}
        if origin == "pretrained":
            return from_a_model | packing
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
        return defaults | packing

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.options: Supernet.Options = setup.options
        options, self.tokenizer = self.options, setup.corpus.tokenizer
        if not can_be_sliced(setup.architecture) or setup.config.model.lora.rank:
            raise ConfigError("A supernet is a BERT, with no experts and no LoRA.")
        if setup.config.train.compile or setup.config.parallel.tensor > 1:
            raise ConfigError(
                "A supernet has another shape at every step, so it takes neither train.compile nor "
                "parallel.tensor. parallel.shard=true works."
            )
        for name in _WITHOUT_A_TEACHER if options.teacher else _WITH_A_TEACHER:
            if getattr(options, name) != self.Options.model_fields[name].default:
                other = "without" if options.teacher else "with"
                raise ConfigError(f"objective.{name} is for a supernet {other} a teacher.")
        self.model: Any = setup.main_network(OwnNetwork if options.teacher else MaskedLM)
        self.space = self._space()
        self.validated = {name: self.space.along(share) for name, share in _VALIDATED.items()}
        if not options.teacher:
            self.masker = Masker(self.tokenizer, options.mask_probability, "token")
            return
        self.teacher, self.frozen = open_teacher(setup, headless=True).network, ("teacher",)
        self.term_weights = {"hidden_loss": options.hidden_weight, "attention_loss": options.attention_weight}
        if options.attention_weight:
            check_attention(self.model, self.teacher)
        elif not options.hidden_weight:
            raise ConfigError("objective.hidden_weight and objective.attention_weight are both 0.")
        widths = setup.architecture.hidden, self.teacher.architecture.hidden
        self.projection = Projection(*widths, setup.stream.fork("init", "projection"))

    def _space(self) -> Space:
        options, whole = self.options, Shape.of(self.setup.architecture)

        def sizes(name: str, least: int, step: int) -> Sequence[int]:
            least, most = getattr(options, name) or (least, getattr(whole, name))
            if not least <= most <= getattr(whole, name) or (name == "qkv" and most % step):
                raise ConfigError(
                    f"objective.{name}=[{least}, {most}] should rise "
                    f"to at most the model's {getattr(whole, name)}"
                    + f", and to a multiple of its {step} heads" * (name == "qkv")
                    + "."
                )
            return range(most, max(1, least) - 1, -step)[::-1]

        if options.teacher:
            attention = [(whole.heads, qkv) for qkv in sizes("qkv", whole.qkv // 3, whole.heads)]
        else:
            attention = [(heads, heads * whole.qkv // whole.heads) for heads in sizes("heads", 1, 1)]
        return Space(
            sizes("layers", 1, 1),
            sizes("hidden", whole.hidden // 3, _STEP),
            sizes("ffn", whole.ffn // 6, _STEP),
            attention,
        )

    def networks(self) -> dict[str, Network]:
        return {"model": self.model}

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(reserved=2)

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> SupernetBatch:
        isolated = bool(self.setup.config.data.isolate_documents)
        rows = [single_row(passage, self.tokenizer, isolated).tokens for passage in examples]
        layout = rows_layout(rows, self.tokenizer, isolated)
        if self.options.teacher:
            inputs, targets = Inputs(layout, torch.from_numpy(np.concatenate(rows)), None, None), None
            counts = {"hidden_loss": len(inputs.tokens), "attention_loss": int(seen_pairs(layout).sum())}
        else:
            masked = ScoredInputs.masked(
                rows, [self.masker(r, s.generator()) for r, s in zip(rows, streams, strict=True)]
            )
            inputs, targets = Inputs(layout, masked.tokens, None, masked.scored), masked.targets
            counts = {"masked_loss": len(targets)}
        return SupernetBatch(counts, len(inputs.tokens), inputs, targets, list(self.validated.values()), [])

    def passes(self, batch: SupernetBatch, stream: Stream) -> Sequence[SupernetBatch]:
        turns = range(self.options.samples)
        return [replace(batch, shapes=[self.space.drawn(stream.fork(t))], last=t == turns[-1]) for t in turns]

    def forward(self, batch: SupernetBatch, carried: Tensors) -> Output:
        """The mean over its shapes: one that was drawn, or those that are validated."""
        if self.options.teacher and not batch.taught:
            with torch.no_grad():
                depth = self.teacher.architecture.layers
                batch.taught.append(
                    self.teacher.traced(batch.inputs, Trace([depth] * bool(self.options.attention_weight)))
                )
        each = [self._losses(batch, shape) for shape in batch.shapes]
        if batch.last:
            batch.taught.clear()
        losses = {name: torch.stack([own[name] for own in each]) for name in each[0]}
        terms = {name: values.mean() for name, values in losses.items()}
        return Output(terms, {} if self.training else losses)

    def _losses(self, batch: SupernetBatch, shape: Shape) -> dict[str, Tensor]:
        small, whole = unfilled(type(self.model), shaped(self.setup.architecture, shape)), self.model
        tokens, layout, like = batch.inputs.tokens, batch.inputs.layout, small.transformer
        if batch.targets is not None:
            hidden = whole.transformer(tokens, layout, wanted=batch.inputs.read, like=like)
            hidden = whole.head_activation(run_as(small.head_dense, whole.head_dense, hidden))
            hidden = run_as(small.head_norm, whole.head_norm, hidden)
            table = whole.head.weight[:, : shape.hidden]
            return {"masked_loss": linear_cross_entropy(hidden, table, whole.head.bias, batch.targets).total}
        trace = Trace([shape.layers] if self.options.attention_weight else [])
        whole.transformer(tokens, layout, trace=trace, like=like)
        depths = [(shape.layers, self.teacher.architecture.layers)]
        losses = {"hidden_loss": hidden_loss(trace, batch.taught[0], depths, self.projection)}
        if trace.probed:
            losses["attention_loss"] = attention_loss(trace, batch.taught[0], depths, layout)
        return losses

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        """Each validated shape's loss, from its share of each term."""
        shares = [
            self.weight_of(name) * means[name] * own / (own.mean() or 1) for name, own in tallies.items()
        ]
        losses = torch.stack(shares).sum(dim=0).tolist() if shares else []
        return {f"{name}_loss": loss for name, loss in zip(self.validated, losses, strict=False)}
