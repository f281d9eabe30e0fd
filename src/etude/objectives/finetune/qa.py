"""Extractive question answering.

The loss of a window is the mean of two cross-entropies, of the answer's start and of its end, each over the
tokens of the context and the one that stands for no answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from etude.config.schema import ObjectiveConfig
from etude.data.collate import collate_rows
from etude.data.labelled.questions import Question
from etude.model.backbone import ModelInput
from etude.model.layout import Layout
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.finetune.base import HeadObjective, count_truncated
from etude.objectives.illustration import Illustration, labelled_pieces
from etude.objectives.setup import Setup
from etude.tasks.base import Answer
from etude.tasks.questions import (
    QUESTION_ANSWERING,
    USUAL_ANSWER_TOKENS,
    WINDOW_TOKENS,
    Window,
    WindowedQuestion,
    choose_answers,
    encode_questions,
    score_answer,
)
from etude.utils.logging import logger
from etude.utils.rng import Stream

_SAMPLED_QUESTIONS = 2000
_COVERED_PERCENT = 99  # of the training answers, that the longest span is to hold


class Example(NamedTuple):
    """One window of a question to train on, or all of them to answer it from."""

    windows: list[Window]
    encoded: WindowedQuestion
    answer: range | None  # its tokens in the context

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads for this example."""
        return sum(len(window.encoded.ids) for window in self.windows)

    @property
    def truncated(self) -> bool:
        """Whether the question lost its end."""
        return self.encoded.truncated


@dataclass(frozen=True)
class QaBatch(Batch):
    """Windows end to end, with an output at each token that they may point at."""

    inputs: ModelInput
    outputs: Layout  # with a row for each window's outputs
    targets: Tensor  # [windows, 2]: the start and the end, among a window's outputs
    truncated: Tensor
    examples: Sequence[Example]


class Qa(HeadObjective[Question, Example, QaBatch]):
    """Trains an encoder to point at the answer to a question in its context."""

    task = QUESTION_ANSWERING
    default_seq_len = WINDOW_TOKENS
    default_batch_size = 16
    best_by = "f1"
    predicts = True
    baseline_name = "never answering"

    class Options(ObjectiveConfig):
        max_answer_tokens: PositiveInt | None = None
        """The longest span that the model may answer with. Default: 30, or as many as 99% of the training
        answers need."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        abstains = not all(question.references for question in self.records.train)
        longest = self.options.max_answer_tokens or self._find_longest_answer()
        self.model = self.build_network(["start", "end"], max_answer_tokens=longest, abstains=abstains)
        # It moves a softmax's logits alike, so its gradient is only rounding, which Adam would amplify.
        self.model.output_layer.bias.requires_grad_(False)

    def _find_longest_answer(self) -> int:
        questions = self.records.train
        some = questions[:: max(1, len(questions) // _SAMPLED_QUESTIONS)]
        answers = self.tokenizer.encode_pieces([each.text for own in some for each in own.references[:1]])
        return max(USUAL_ANSWER_TOKENS, int(np.percentile([0, *map(len, answers)], _COVERED_PERCENT)))

    def examples(self, records: Sequence[Question], training: bool) -> list[Example]:
        """Encode the questions. One whose answer no window holds would teach that there is none."""
        examples, unfit = list[Example](), 0
        for encoded in encode_questions(self.tokenizer, records, self.setup.seq_len):
            answer = encoded.answer_tokens
            if not training:
                examples.append(Example(encoded.windows, encoded, answer))
            elif answer is None or any(window.point_at(answer)[0] for window in encoded.windows):
                examples += [Example([window], encoded, answer) for window in encoded.windows]
            else:
                unfit += 1
        if unfit:
            logger.warning(
                f"left out {unfit:,} question(s) whose answer fits in no window of data.seq_len="
                f"{self.setup.seq_len}"
            )
        return examples

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> QaBatch:
        windows = [window for example in examples for window in example.windows]
        return QaBatch(
            counts={"loss": len(windows)},
            tokens=sum(example.tokens for example in examples),
            inputs=collate_rows(
                [each.encoded for each in windows], False, [each.outputs.tolist() for each in windows]
            ),
            outputs=Layout.of([len(window.outputs) for window in windows], causal=False),
            targets=torch.tensor([own.point_at(each.answer) for each in examples for own in each.windows]),
            truncated=count_truncated(examples),
            examples=examples,
        )

    def forward(self, batch: QaBatch, carried: Tensors) -> Output:
        logits = self.model.scores(batch.inputs).float()  # [outputs, 2]
        is_padding = ~batch.outputs.pad(torch.ones_like(logits, dtype=torch.bool))
        by_window = batch.outputs.pad(logits).masked_fill(is_padding, -torch.inf)
        terms = {"loss": F.cross_entropy(by_window, batch.targets, reduction="sum") / 2}
        if self.training:
            return Output(terms, {"truncated": batch.truncated})
        questions, task = [example.encoded for example in batch.examples], self.model.task
        answers = choose_answers(questions, logits.cpu(), task, task.abstains)
        return self._score(terms, answers, batch)

    def baseline_output(self, batch: QaBatch) -> Output | None:
        """Say that no question has an answer, which is right for those that have none."""
        silence = [{"prediction": ""}] * len(batch.examples)
        return self._score({}, silence, batch) if self.model.task.abstains else None

    def _score(self, terms: Tensors, answers: Sequence[Answer], batch: QaBatch) -> Output:
        questions = [example.encoded.question for example in batch.examples]
        pairs = list(zip(answers, questions, strict=True))
        scores = torch.tensor([[*score_answer(answer["prediction"], own), 1] for answer, own in pairs])
        rows = [
            {"question": own.question, "answers": [each.text for each in own.references]} | answer
            for answer, own in pairs
        ]
        tallies = {"scores": scores.sum(dim=0).to(batch.targets.device), "truncated": batch.truncated}
        return Output(terms, tallies, answers=rows)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        window = example.windows[0]
        start, end = (int(window.outputs[at]) for at in window.point_at(example.answer))
        marks = {start: "start and end"} if start == end else {start: "start", end: "end"}
        pieces = labelled_pieces(self.tokenizer, torch.from_numpy(window.encoded.ids), marks)
        return Illustration(
            pieces, "The model points at the answer, or at the first token if it is not here."
        )
