"""Cloze fine-tuning: a pattern turns a row into a text with a blank, and a verbalizer a label into a word.

A candidate's score is its log-probability in the blank, under the language model's own head. The loss is the
cross-entropy of the right one among them. Schick and Schütze (2021), "Exploiting Cloze-Questions for
Few-Shot Text Classification and Natural Language Inference".

Learned vectors may stand in for words of the pattern. Liu et al. (2021), "GPT Understands, Too".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import Natural, NonNegative, settled
from etude.config.schema import Config, ObjectiveConfig
from etude.data.cloze import ClozeRow
from etude.data.cloze_files import ClozeFiles
from etude.data.cloze_presets import ClozeOptions
from etude.data.order import Derived, Interrupted, Shuffled, Splits
from etude.data.patterns import Blank
from etude.data.row_files import RowFiles
from etude.data.rows import listed
from etude.data.table_output import joined
from etude.errors import ConfigError
from etude.evaluation.classes import (
    CLASS_DIRECTIONS,
    baseline_tallies,
    class_details,
    class_figures,
    class_tallies,
    guessed,
    right_and_asked,
    share,
)
from etude.figures import Direction
from etude.hub.saved import SavedModel
from etude.inference.cloze import cloze_answer, tokens_in
from etude.model.candidates import Candidates
from etude.model.cloze import Encoder
from etude.model.inputs import ScoredInputs
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.illustration import Illustration, pieces_of, token_pieces
from etude.objectives.own_text import OwnText
from etude.objectives.prompting import add_cloze, cloze_task_of, saved_cloze
from etude.objectives.setup import Setup
from etude.objectives.tasks import TaskObjective, truncated_among, truncation_figures
from etude.randomness import Stream

Loss = Literal["cross_entropy", "hinge", "generative", "mix"]


class Example(NamedTuple):
    question: ClozeRow
    blank: Blank
    tokens: int
    as_text: bool = False  # to be learned as plain text, with the model's own objective

    @property
    def truncated(self) -> bool:
        return self.blank.truncated


@dataclass(frozen=True)
class ClozeBatch(Batch):
    candidates: Candidates | None
    text: ScoredInputs | None  # in their place, in a batch of infilling
    answers: Tensor  # [questions]
    truncated: Tensor
    questions: Sequence[ClozeRow]


class Cloze(TaskObjective[ClozeRow, Example, ClozeBatch]):
    Files = ClozeFiles
    usual_batch_size = 16
    predicts = True
    fixed_options = (*ClozeOptions.model_fields, "prompts", "prompt_encoder", "prompt_init")

    class Options(ClozeOptions, ObjectiveConfig):
        answers_from: Literal["auto", 0, 1] = "auto"
        """The number of a row's first choice, where answers are numbers. auto: as the rows show."""
        loss: Loss = "cross_entropy"
        """Over the candidates' scores: cross_entropy; hinge; generative, the right one's negative
        score; or mix, the first and the third together."""
        length_penalty: NonNegative | None = None
        """A candidate's log-probability is divided by this power of its length in tokens. Default: 0, or
        the starting model's."""
        prompts: Natural = 0
        """Learned vectors to put before the pattern. [PROMPT] or [PROMPT:3] in it places others."""
        prompt_encoder: Encoder | None = None
        """What the vectors pass through in training: lstm, mlp or none. Default: lstm, but none for vectors
        that go on from the starting model's."""
        prompt_init: Literal["label_words", "random"] = "label_words"
        """label_words: each starts between a label word's embedding and a common token's. random:
        from a normal distribution."""
        infilling_ratio: NonNegative = 0.0
        """For each cloze batch, this many in which the rows are plain text for the model's own
        objective: blanks, masks or the next token."""

        def unused(self) -> dict[str, str]:
            unused = super().unused()
            if not (self.prompts or "[PROMPT" in (self.pattern or "")):
                purpose = "for learned prompts, which objective.prompts turns on"
                unused |= dict.fromkeys(("prompt_encoder", "prompt_init"), purpose)
            if self.label_words:
                unused["answers_from"] = "for rows with choices of their own, and these have labels"
            return unused

    options: Options

    @classmethod
    def read_like(cls, saved: SavedModel, files: RowFiles[Any]) -> None:
        assert isinstance(files, ClozeFiles)
        if head := saved_cloze(saved):
            files.go_on_from(head.task, head.length_penalty)

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {"objective.length_penalty": 0.0, "objective.prompt_encoder": "lstm"}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.cloze = cloze_task_of(setup, self.records.train[0])
        self.best_by = "macro_f1" if self.cloze.labels else "accuracy"
        self.baseline_name = "guessing from the labels' frequencies" if self.cloze.labels else "guessing"
        self.model = setup.main_network(setup.language_network)
        self.own_text = OwnText(self.model, self.tokenizer, setup.seq_len)
        add_cloze(self.model, self.cloze, setup, self.records.train)
        if self.options.infilling_ratio and not any(p.requires_grad for p in self.model.body.parameters()):
            raise ConfigError("objective.infilling_ratio trains the backbone, which model.freeze=all keeps.")

    def examples(self, records: Sequence[ClozeRow], training: bool) -> list[Example]:
        blanks = (self.cloze.blank(record, self.tokenizer, self.setup.seq_len) for record in records)
        ends = self.cloze.pattern.ends_at_blank or not self.setup.architecture.causal
        return [Example(r, blank, tokens_in(blank, ends)) for r, blank in zip(records, blanks, strict=True)]

    def splits(self) -> Splits[Example]:
        splits, ratio = super().splits(), self.options.infilling_ratio
        if not ratio:
            return splits
        size = splits.train.epoch_size
        order = Shuffled.of(range(size), self.setup.order.fork("infilling"))
        texts = Derived(size, lambda position: splits.train[order[position]]._replace(as_text=True))
        return replace(
            splits, train=Interrupted(splits.train, texts, ratio / (1 + ratio), self.setup.batch_size)
        )

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> ClozeBatch:
        questions, candidates, text = [example.question for example in examples], None, None
        if examples[0].as_text:
            text = self.own_text.inputs(
                [" ".join(question.fields.values()) for question in questions], streams
            )
            counts, tokens = {"infilling_loss": len(text.targets)}, len(text.tokens)
        else:
            blanks, ends = [example.blank for example in examples], self.cloze.pattern.ends_at_blank
            candidates = Candidates.of(blanks, self.model, self.tokenizer, ends)
            counts, tokens = {"cloze_loss": len(examples)}, len(candidates.tokens)
        answers = torch.tensor([question.answer for question in questions])
        truncated = truncated_among(examples)
        return ClozeBatch(counts, tokens, candidates, text, answers, truncated, questions)

    def forward(self, batch: ClozeBatch, carried: Tensors) -> Output:
        if (text := batch.text) is not None:
            loss = self.model.loss(text.tokens, text.layout, text.targets, text.scored)
            return Output({"infilling_loss": loss.total})
        assert batch.candidates is not None
        only_compared = self.options.loss in ("cross_entropy", "hinge")
        scores = batch.candidates.scores(self.model, settled(self.options.length_penalty), only_compared)
        terms = {"cloze_loss": cloze_losses(scores, batch.answers, self.options.loss).sum()}
        answers = [] if self.training else self._answers(scores, batch.questions)
        return Output(terms, self._tallies(scores, batch) | {"truncated": batch.truncated}, answers=answers)

    def baseline_output(self, batch: ClozeBatch) -> Output:
        """Only the cross-entropy has a trivial value, since the other losses depend on the scores' scale."""
        device, tallies = batch.answers.device, {"truncated": batch.truncated}
        if self.cloze.labels:
            priors = self._log_priors.to(device)
            loss = -priors.log_softmax(dim=0)[batch.answers].sum()
            tallies |= baseline_tallies(priors, batch.answers, "single_label")
        else:
            choices = torch.tensor([float(len(row.candidates)) for row in batch.questions], device=device)
            loss, tallies["right"] = choices.log().sum(), guessed(choices)
        return Output({"cloze_loss": loss} if self.options.loss == "cross_entropy" else {}, tallies)

    @cached_property
    def _log_priors(self) -> Tensor:
        answers = torch.tensor([record.answer for record in self.records.train])
        return (torch.bincount(answers, minlength=len(self.cloze.labels)) + 0.5).log()

    def metric_directions(self) -> dict[str, Direction]:
        return (
            super().metric_directions()
            | CLASS_DIRECTIONS
            | {"cloze_loss": "lower", "infilling_loss": "lower"}
        )

    def _tallies(self, scores: Tensor, batch: ClozeBatch) -> dict[str, Tensor]:
        if self.cloze.labels:
            return class_tallies(scores, batch.answers, "single_label", held_out=not self.training)
        return {"right": right_and_asked(scores.argmax(dim=1) == batch.answers)}

    def _answers(self, scores: Tensor, questions: Sequence[ClozeRow]) -> list[dict[str, Any]]:
        each = zip(questions, scores.cpu().double(), strict=True)
        return [joined(row.row.fields, cloze_answer(own, row, self.cloze)) for row, own in each]

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        if not tallies:
            return {}
        figures = class_figures(tallies, "single_label") if self.cloze.labels else {}
        return figures | {"accuracy": share(*tallies["right"].tolist())} | truncation_figures(tallies)

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.cloze.labels)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        """The row of the right candidate, without the others' branches."""
        if (text := self.collate([example], [stream]).text) is not None:
            caption = (
                "This row is plain text for the model's own objective, which predicts the marked tokens."
            )
            return Illustration(pieces_of(self.tokenizer, text), caption)
        question, blank, answer = example.question, example.blank, example.question.answer or 0
        alone = blank._replace(candidates=[blank.candidates[answer]])
        row = Candidates.of([alone], self.model, self.tokenizer, self.cloze.pattern.ends_at_blank)
        pieces = token_pieces(self.tokenizer, row.tokens, row.read, row.picks[1], row.layout.causal)
        caption = "The marked tokens are the right filling of the blank, and are scored together"
        if self.options.loss != "generative":
            caption += (
                f" against {listed([own for at, own in enumerate(question.candidates) if at != answer])}"
            )
        return Illustration(pieces, f"{caption}.")


def cloze_losses(scores: Tensor, answers: Tensor, loss: Loss) -> Tensor:
    """[questions], from scores of [questions, candidates]."""
    right = scores.gather(1, answers[:, None])
    if loss == "hinge":
        return F.relu(1 + scores - right).scatter(1, answers[:, None], 0.0).sum(dim=1)
    if loss == "generative":
        return -right[:, 0]
    competing = F.cross_entropy(scores, answers, reduction="none")
    return competing - right[:, 0] if loss == "mix" else competing
