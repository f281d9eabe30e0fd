"""Multiple choice: each choice is read with its question, and a head gives it one score.

The loss is the cross-entropy of the right choice, under the softmax of its question's scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.schema import Columns, ObjectiveConfig
from etude.data.collate import collate_rows
from etude.data.io.columns import to_name_list
from etude.data.text.encode import EncodedText, encode_texts
from etude.model.backbone import ModelInput
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.finetune.base import HeadObjective, count_truncated
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.setup import Setup
from etude.tasks.base import Answer
from etude.tasks.choice import MULTIPLE_CHOICE, Question
from etude.tasks.metrics import accuracy_tally, chance_tally
from etude.utils.rng import Stream


class Example(NamedTuple):
    """A question encoded with each of its choices, and the index of the right one."""

    choices: list[EncodedText]
    answer: int | None

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads for this example."""
        return sum(len(choice.ids) for choice in self.choices)

    @property
    def truncated(self) -> bool:
        """Whether any of its text was cut to fit."""
        return any(choice.truncated for choice in self.choices)


@dataclass(frozen=True)
class ChoiceBatch(Batch):
    """The choices of several questions end to end, and which question each belongs to."""

    inputs: ModelInput  # a row for each choice
    max_choices: int  # in any question
    slots: Tensor  # [choices], into [questions, max_choices]
    answers: Tensor  # [questions]
    truncated: Tensor


class Choice(HeadObjective[Question, Example, ChoiceBatch]):
    """Trains a model to score the right choice of a question above the others."""

    task = MULTIPLE_CHOICE
    default_batch_size = 16
    predicts_for_metrics = True
    best_by = "accuracy"
    baseline_name = "guessing"

    class Options(ObjectiveConfig):
        choice_column: Columns | None = None
        """The column that holds a row's list of choices, or a column for each. Default: whichever is
        plain to see."""
        answers_from: Literal["auto", 0, 1] = "auto"
        """The number of the first choice, where answers are numbers. auto: as the rows show."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        columns = tuple(to_name_list(setup.options.choice_column))
        first = self.records.train[0].answers_from
        self.model = self.build_network(["score"], choice_columns=columns, answers_from=first)

    def examples(self, records: Sequence[Question], training: bool) -> list[Example]:
        pairs = [(record.context, choice) for record in records for choice in record.choices]
        encoded = iter(encode_texts(self.tokenizer, pairs, self.setup.seq_len))
        return [Example([next(encoded) for _ in record.choices], record.answer) for record in records]

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> ChoiceBatch:
        counts = np.array([len(example.choices) for example in examples])
        rows = [row for example in examples for row in example.choices]
        return ChoiceBatch(
            counts={"loss": len(examples)},
            tokens=sum(example.tokens for example in examples),
            inputs=collate_rows(rows, self.setup.architecture.causal),
            max_choices=int(counts.max()),
            slots=torch.from_numpy(np.flatnonzero(np.arange(counts.max()) < counts[:, None])),
            answers=torch.tensor([example.answer for example in examples]),
            truncated=count_truncated(examples),
        )

    def forward(self, batch: ChoiceBatch, carried: Tensors) -> Output:
        scores = self.model.scores(batch.inputs).float().squeeze(1)
        absent = scores.new_full((len(batch.answers) * batch.max_choices,), -torch.inf)
        scores = absent.index_copy(0, batch.slots, scores).view(-1, batch.max_choices)
        loss = F.cross_entropy(scores, batch.answers, reduction="sum")
        right = accuracy_tally(scores.argmax(dim=1) == batch.answers)
        answers = self._answers(scores, batch) if self.predicts and not self.training else []
        return Output({"loss": loss}, {"right": right, "truncated": batch.truncated}, answers=answers)

    def _answers(self, scores: Tensor, batch: ChoiceBatch) -> list[Answer]:
        """Return each question's right and chosen choice, counted from 0, and the choices' probabilities."""
        rows = (row[row != -torch.inf] for row in scores.cpu())
        return [
            {"label": label, "prediction": int(row.argmax()), "probabilities": row.softmax(0).tolist()}
            for label, row in zip(batch.answers.tolist(), rows, strict=True)
        ]

    def baseline_output(self, batch: ChoiceBatch) -> Output:
        """Score a uniform guess among each question's choices."""
        choices = torch.bincount(batch.slots // batch.max_choices).float()
        tallies = {"right": chance_tally(choices), "truncated": batch.truncated}
        return Output({"loss": choices.log().sum()}, tallies)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        batch, pieces = self.collate([example], [stream]), list[Piece]()
        rows = batch.inputs.tokens.split([len(choice.ids) for choice in example.choices])
        for index, row in enumerate(rows):
            pieces.append(Piece(("\n" if index else "") + decoded(self.tokenizer, row)))
            if index == int(batch.answers):
                pieces.append(Piece("", "the right choice"))
        return Illustration(
            pieces, "Each choice is read with the question, and the right one is to score best."
        )
