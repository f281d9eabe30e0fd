"""Cloze fine-tuning (Schick and Schütze, 2021): the right answer is the best filling of a pattern's blank."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import Natural, NonNegative
from etude.config.keys import Settings
from etude.config.schema import ObjectiveConfig
from etude.data.cloze import ClozeRow, ClozeTask
from etude.data.cloze_presets import ClozeOptions, find_task
from etude.data.columns import in_table_order, names_of
from etude.data.labels import merged_note, other_spellings
from etude.data.order import Derived, Interrupted, Shuffled, Splits
from etude.data.patterns import Blank, Pattern, columns_in
from etude.data.row_files import RowFiles
from etude.data.rows import Row
from etude.data.table_output import joined
from etude.errors import ConfigError
from etude.evaluation.classes import class_details, class_figures, class_tallies, share
from etude.inference.cloze import cloze_answer, tokens_in
from etude.model.candidates import Candidates
from etude.model.cloze import Encoder
from etude.model.inputs import ScoredInputs
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.own_text import OwnText
from etude.objectives.prompting import add_cloze
from etude.objectives.setup import Setup
from etude.objectives.tasks import TaskObjective
from etude.privacy import quoted
from etude.randomness import Stream

Loss = Literal["cross_entropy", "hinge", "generative", "mix"]


class ClozeFiles(RowFiles[ClozeRow]):
    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[ClozeRow | None], Settings]:
        options = ClozeOptions(**{name: self._options[name] for name in ClozeOptions.model_fields})
        task = find_task(rows[:given], options, self._text, self._label, self._grouping)
        summary = task.summary if rows[0].headed else quoted(task.summary)
        self._observer.note(f"Reading {summary}, to predict {rows[0].named(task.label_column)}")
        if task.labels and (merged := other_spellings(rows, task.label_column, task.labels)):
            self._observer.note(merged_note(merged))
        self._stratified = bool(task.labels)
        found = {
            "objective.pattern": task.text,
            "objective.label_words": dict(zip(task.labels, task.words, strict=True)) or None,
            "objective.choice_column": list(task.choice_columns) or None,
            "data.text_column": [*task.text_columns, *(c for w in task.words for c in columns_in(w))],
            "data.label_column": task.label_column,
        }
        questions = task.answered(rows)
        return [q if q.answer is not None and any(q.fields.values()) else None for q in questions], found

    def _texts(self, record: ClozeRow) -> Sequence[str]:
        return [*record.fields.values(), *record.candidates]

    def _stratum(self, record: ClozeRow) -> Hashable:
        return record.answer if self._stratified else None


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
        loss: Loss = "cross_entropy"
        """Over the candidates' scores: cross_entropy; hinge; generative, the right one's negative
        score; or mix, the first and the third together."""
        length_penalty: NonNegative = 0.0
        """A candidate's log-probability is divided by this power of its length in tokens."""
        prompts: Natural = 0
        """Learned vectors to put before the pattern. [PROMPT] or [PROMPT:3] in it places others."""
        prompt_encoder: Encoder = "lstm"
        """What the vectors pass through in training: lstm, mlp or none."""
        prompt_init: Literal["label_words", "random"] = "label_words"
        """label_words: each starts between a label word's embedding and a common token's. random:
        from a normal distribution."""
        infilling_ratio: NonNegative = 0.0
        """For each cloze batch, this many in which the rows are plain text for the model's own
        objective: blanks, masks or the next token."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.options: Cloze.Options = setup.options
        options, words = self.options, self.options.label_words or {}
        pattern = f"[PROMPT:{options.prompts}]" * bool(options.prompts) + (options.pattern or "")
        self.cloze = ClozeTask(
            pattern,
            list(words),
            list(words.values()),
            names_of(options.choice_column),
            names_of(setup.config.data.label_column)[0],
            in_table_order([self.records.train[0].row], Pattern(pattern, "objective.pattern").columns),
        )
        self.cloze.check_words(self.tokenizer)
        self.best_by = "macro_f1" if words else "accuracy"
        self.model = setup.main_network(setup.language_network)
        self.own_text = OwnText(self.model, self.tokenizer, setup.seq_len)
        add_cloze(self.model, self.cloze, setup, self.records.train)
        if options.infilling_ratio and not any(p.requires_grad for p in self.model.body.parameters()):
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
        truncated = torch.tensor(sum(example.truncated for example in examples))
        return ClozeBatch(counts, tokens, candidates, text, answers, truncated, questions)

    def forward(self, batch: ClozeBatch, carried: Tensors) -> Output:
        if batch.text is not None:
            loss = self.model.loss(
                batch.text.tokens, batch.text.layout, batch.text.targets, batch.text.scored
            )
            return Output({"infilling_loss": loss.total})
        assert batch.candidates is not None
        only_compared = self.options.loss in ("cross_entropy", "hinge")
        scores = batch.candidates.scores(self.model, self.options.length_penalty, only_compared)
        if self.cloze.labels:
            tallies = class_tallies(scores, batch.answers, "single_label", confusion=not self.training)
        else:
            right = scores.argmax(dim=1) == batch.answers
            tallies = {"right": torch.stack([right, torch.ones_like(right)]).sum(dim=1)}
        answers = [
            joined(question.row.fields, cloze_answer(own, question, self.cloze))
            for question, own in zip(
                batch.questions, () if self.training else scores.cpu().double(), strict=False
            )
        ]
        terms = {"cloze_loss": cloze_losses(scores, batch.answers, self.options.loss).sum()}
        return Output(terms, tallies | {"truncated": batch.truncated}, answers=answers)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        if not tallies:
            return {}
        figures = class_figures(tallies, "single_label") if self.cloze.labels else {}
        accuracy, truncated = share(*tallies["right"].tolist()), round(float(tallies["truncated"]))
        return figures | {"accuracy": accuracy, "truncated_rows": truncated}

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.cloze.labels)


def cloze_losses(scores: Tensor, answers: Tensor, loss: Loss) -> Tensor:
    """[questions], from scores of [questions, candidates]."""
    right = scores.gather(1, answers[:, None])
    if loss == "hinge":
        return F.relu(1 + scores - right).scatter(1, answers[:, None], 0.0).sum(dim=1)
    if loss == "generative":
        return -right[:, 0]
    competing = F.cross_entropy(scores, answers, reduction="none")
    return competing - right[:, 0] if loss == "mix" else competing
