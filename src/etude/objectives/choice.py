"""Multiple choice: each choice is read with its question and scored, and the scores compete."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.keys import Settings
from etude.config.schema import Columns, ObjectiveConfig
from etude.data.columns import Asked, names_of
from etude.data.encoding import Encoded, encode_texts
from etude.data.questions import Question, QuestionColumns, answer_column, answered
from etude.data.row_files import RowFiles
from etude.data.rows import Row, listed
from etude.data.tokenizer import Tokenizer
from etude.evaluation.classes import share
from etude.model.inputs import Inputs
from etude.model.labellers import Chooser
from etude.model.task import CHOICE
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.setup import Setup
from etude.objectives.tasks import TaskObjective
from etude.randomness import Stream


class QuestionFiles(RowFiles[Question]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Question | None], Settings]:
        choices = Asked(self._options["choice_column"], "objective.choice_column")
        columns, label = QuestionColumns.find(rows, self._text, choices), answer_column(rows, self._label)
        questions, reading = answered(rows, columns, label)
        self._observer.note(
            f"Reading {listed(columns.context)} to choose from {listed(columns.choices)}; "
            f"{label!r} is {reading}"
        )
        found = {"data.text_column": columns.context, "objective.choice_column": columns.choices}
        return [None if q.answer is None else q for q in questions], found | {"data.label_column": label}

    def _texts(self, record: Question) -> Sequence[str]:
        return record.context, *record.choices


class Example(NamedTuple):
    choices: list[Encoded]
    answer: int | None

    @property
    def tokens(self) -> int:
        return sum(len(choice.ids) for choice in self.choices)

    @property
    def truncated(self) -> bool:
        return any(choice.truncated for choice in self.choices)


@dataclass(frozen=True)
class ChoiceBatch(Batch):
    inputs: Inputs  # a row for each choice
    width: int  # the most choices in a question
    slots: Tensor  # [choices], into [questions, width]
    answers: Tensor  # [questions]
    truncated: Tensor


class Choice(TaskObjective[Question, Example, ChoiceBatch]):
    Files = QuestionFiles
    usual_batch_size = 16
    best_by = "accuracy"

    class Options(ObjectiveConfig):
        choice_column: Columns | None = None
        """The column that holds a row's list of choices, or a column for each. Default: whichever is
        plain to see."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        columns = tuple(names_of(setup.options.choice_column))
        self.model = setup.main_network(Chooser, self.task(CHOICE, ["score"], choice_columns=columns))

    def examples(self, records: Sequence[Question], training: bool) -> list[Example]:
        pairs = [(record.context, choice) for record in records for choice in record.choices]
        encoded = iter(encode_texts(self.tokenizer, pairs, self.setup.seq_len))
        return [Example([next(encoded) for _ in record.choices], record.answer) for record in records]

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> ChoiceBatch:
        counts = np.array([len(example.choices) for example in examples])
        return ChoiceBatch(
            counts={"loss": len(examples)},
            tokens=sum(example.tokens for example in examples),
            inputs=Inputs.of(
                [row for each in examples for row in each.choices], self.setup.architecture.causal
            ),
            width=int(counts.max()),
            slots=torch.from_numpy(np.flatnonzero(np.arange(counts.max()) < counts[:, None])),
            answers=torch.tensor([example.answer for example in examples]),
            truncated=torch.tensor(sum(example.truncated for example in examples)),
        )

    def forward(self, batch: ChoiceBatch, carried: Tensors) -> Output:
        scores = self.model.scores(batch.inputs).float().squeeze(1)
        absent = scores.new_full((len(batch.answers) * batch.width,), -torch.inf)
        scores = absent.index_copy(0, batch.slots, scores).view(-1, batch.width)
        right = scores.argmax(dim=1) == batch.answers
        tallies = {
            "right": torch.stack([right, torch.ones_like(right)]).sum(dim=1),
            "truncated": batch.truncated,
        }
        return Output({"loss": F.cross_entropy(scores, batch.answers, reduction="sum")}, tallies)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return {
            "accuracy": share(*tallies["right"].tolist()),
            "truncated_rows": round(float(tallies["truncated"])),
        }
