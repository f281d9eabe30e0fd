"""Distillation for each kind of teacher: how its predictions and the student's are compared."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.errors import ConfigError
from etude.model.inputs import Inputs
from etude.model.labellers import label_scores
from etude.model.networks import Network, Outputs
from etude.objectives.base import Output, Tensors
from etude.objectives.causal import Causal, CausalBatch
from etude.objectives.classify import ClassBatch, Classify
from etude.objectives.distill import Distill, Logits
from etude.objectives.illustration import Piece, token_pieces
from etude.objectives.masked import Masked, MaskedBatch
from etude.objectives.setup import Setup
from etude.ops.cross_entropy import TokenLoss
from etude.ops.soft_targets import SoftTargets, divergences


class _DistillTokens(Distill):
    best_by = "task_loss"
    tallies: Callable[[Any, TokenLoss], Tensors]

    @property
    def _classes(self) -> int:
        return self.setup.corpus.tokenizer.vocab_size

    def _taught(self, outputs: Outputs, teacher: Network) -> Logits:
        device = outputs.values.device.type
        precision = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def logits(rows: slice) -> Tensor:
            with torch.no_grad(), torch.autocast(device, *precision):
                return outputs.logits(rows)[:, : self._classes]  # a table may be padded

        return logits

    def _compared(self, batch: Any, outputs: Outputs, taught: Logits | None) -> Output:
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
    def _inputs(self, batch: CausalBatch) -> Inputs:
        return Inputs(batch.layout, batch.inputs, None, None)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return super().metrics({"loss": means["task_loss"]}, tallies)


class DistillMasked(_DistillTokens, Masked):
    class Options(Distill.Options, Masked.Options):
        pass

    def _inputs(self, batch: MaskedBatch) -> Inputs:
        return Inputs(batch.layout, batch.inputs, None, batch.chosen)


class DistillClassify(Distill, Classify):
    fixed_options: ClassVar[tuple[str, ...]] = (*Distill.fixed_options, *Classify.fixed_options)

    class Options(Distill.Options, Classify.Options):
        pass

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self._opened.tokenizer.gives_types:  # for the student they are left out, if it takes none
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

    def _inputs(self, batch: ClassBatch) -> Inputs:
        return batch.inputs

    def _taught(self, outputs: Outputs, teacher: Network) -> Logits:
        task = teacher.architecture.task
        assert task is not None
        scores = label_scores(outputs.values.float(), task)
        return ((scores * task.scale + task.shift - self.shift) / self.scale).__getitem__

    def _compared(self, batch: ClassBatch, outputs: Outputs, taught: Logits | None) -> Output:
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
