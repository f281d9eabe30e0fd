"""Cloze fine-tuning: a pattern turns a row into a text with a blank, and a verbalizer a label into a word.

A candidate's score is its log-probability in the blank, under the language model's own head. The loss is the
cross-entropy of the right one among them. Schick and Schütze (2021), "Exploiting Cloze-Questions for
Few-Shot Text Classification and Natural Language Inference".

Learned vectors may stand in for words of the pattern. Liu et al. (2021), "GPT Understands, Too".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import Natural, NonNegative
from etude.config.schema import Config, ObjectiveConfig
from etude.data.collate import ScoredInputs
from etude.data.io.columns import ClassName, sort_columns, to_name_list
from etude.data.io.rows import format_names, is_numeral
from etude.data.io.writers import merge_fields
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.labelled.labels import sort_labels
from etude.data.sampler import Derived, Interrupted, Shuffled, Splits
from etude.data.text.masking import Masker, SpanMasker, TokenRow
from etude.errors import ConfigError
from etude.hf.import_model import SavedModel
from etude.hf.task_config import CLOZE_FILE
from etude.model.lazy_weights import defer, get_source
from etude.model.networks import ClozeHead, Network, PromptEncoder
from etude.objectives.base import MODEL_FILE, Batch, Output, Tensors
from etude.objectives.finetune.base import TaskObjective, count_truncated, truncation_metrics
from etude.objectives.illustration import Illustration, scored_pieces, token_pieces
from etude.objectives.setup import Setup
from etude.tasks.cloze import Blank, ClozeDatasetBuilder, ClozeOptions, ClozeRow, ClozeTask, Pattern
from etude.tasks.cloze_scoring import Candidates, cloze_answer, count_blank_tokens
from etude.tasks.metrics import (
    accuracy_tally,
    baseline_tallies,
    chance_tally,
    class_details,
    class_metrics,
    class_tallies,
    safe_divide,
)
from etude.utils.rng import Stream

_COMMON_IDS = 5000
_ROWS_FOR_WORDS = 100  # where each has candidates of its own
_MASK_PROBABILITY = 0.15
Loss = Literal["cross_entropy", "hinge", "generative", "mix"]


class Example(NamedTuple):
    """A row, and its encoded text with a blank."""

    question: ClozeRow
    blank: Blank
    tokens: int
    as_text: bool = False  # to be learned as plain text, with the model's own objective

    @property
    def truncated(self) -> bool:
        """Whether any of its text was cut to fit."""
        return self.blank.truncated


@dataclass(frozen=True)
class ClozeBatch(Batch):
    """The candidates for each row's blank, or else the rows as plain text."""

    candidates: Candidates | None
    text: ScoredInputs | None  # in their place, in a batch of infilling
    answers: Tensor  # [questions]
    truncated: Tensor
    questions: Sequence[ClozeRow]


class Cloze(TaskObjective[ClozeRow, Example, ClozeBatch]):
    """Trains a language model to fill the blank of a pattern with the right word."""

    Files = ClozeDatasetBuilder
    default_batch_size = 16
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
        prompt_encoder: PromptEncoder | None = None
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
    def adopt_model_settings(cls, saved: SavedModel, files: RowDatasetBuilder[Any]) -> None:
        assert isinstance(files, ClozeDatasetBuilder)
        if head := _load_cloze_head(saved):
            files.use_saved_task(head.task, head.length_penalty)

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {"objective.length_penalty": 0.0, "objective.prompt_encoder": "lstm"}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.cloze = _build_task(setup, self.records.train[0])
        self.best_by = "macro_f1" if self.cloze.labels else "accuracy"
        self.baseline_name = "guessing from the labels' frequencies" if self.cloze.labels else "guessing"
        self.model = setup.main_network(setup.language_network)

        _add_cloze_head(self.model, self.cloze, setup, self.records.train)
        if self.options.infilling_ratio and not any(p.requires_grad for p in self.model.body.parameters()):
            raise ConfigError("objective.infilling_ratio trains the backbone, which model.freeze=all keeps.")

    def examples(self, records: Sequence[ClozeRow], training: bool) -> list[Example]:
        blanks = (self.cloze.blank(record, self.tokenizer, self.setup.seq_len) for record in records)
        ends = self.cloze.pattern.ends_at_blank or not self.setup.architecture.causal
        return [
            Example(r, blank, count_blank_tokens(blank, ends))
            for r, blank in zip(records, blanks, strict=True)
        ]

    def splits(self) -> Splits[Example]:
        splits, ratio = super().splits(), self.options.infilling_ratio
        if not ratio:
            return splits
        size = splits.train.epoch_size
        order = Shuffled.of(range(size), self.setup.order.fork("infilling"))
        texts = Derived(size, lambda position: splits.train[order[position]]._replace(as_text=True))
        train = Interrupted(splits.train, texts, ratio / (1 + ratio), self.setup.batch_size)
        return replace(splits, train=train)

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> ClozeBatch:
        questions, candidates, text = [example.question for example in examples], None, None
        if examples[0].as_text:
            text = self._text_inputs([" ".join(question.fields.values()) for question in questions], streams)
            counts, tokens = {"infilling_loss": len(text.targets)}, len(text.tokens)
        else:
            blanks, ends = [example.blank for example in examples], self.cloze.pattern.ends_at_blank
            candidates = Candidates.of(blanks, self.model, self.tokenizer, ends)
            counts, tokens = {"cloze_loss": len(examples)}, len(candidates.tokens)
        answers = torch.tensor([question.answer for question in questions])
        truncated = count_truncated(examples)
        return ClozeBatch(counts, tokens, candidates, text, answers, truncated, questions)

    def _text_inputs(self, texts: Sequence[str], streams: Sequence[Stream]) -> ScoredInputs:
        """Encode texts for the model's own pre-training objective: blanks, masks or next tokens."""
        tokenizer, randoms = self.tokenizer, [stream.generator() for stream in streams]
        encoded = (ids[: self.setup.seq_len - 2] for ids in tokenizer.encode_pieces(texts))
        rows = [np.array([tokenizer.start_id, *ids, tokenizer.end_id]) for ids in encoded]
        if self.model.fills_blanks:
            masker = SpanMasker(tokenizer)
            return ScoredInputs.of([masker(r[1:], "short", g) for r, g in zip(rows, randoms, strict=True)])
        if self.model.architecture.causal:
            return ScoredInputs.of([TokenRow(row[:-1], row[1:]) for row in rows])
        masked = list(map(Masker(tokenizer, _MASK_PROBABILITY, "token"), rows, randoms))
        return ScoredInputs.masked(rows, masked)

    def forward(self, batch: ClozeBatch, carried: Tensors) -> Output:
        text = batch.text
        if text is not None:
            loss = self.model.loss(text.tokens, text.layout, text.targets, text.scored)
            return Output({"infilling_loss": loss.total})
        assert batch.candidates is not None
        only_compared = self.options.loss in ("cross_entropy", "hinge")
        scores = batch.candidates.scores(self.model, self.options.length_penalty or 0.0, only_compared)
        terms = {"cloze_loss": cloze_losses(scores, batch.answers, self.options.loss).sum()}
        answers = [] if self.training else self._answers(scores, batch.questions)
        return Output(terms, self._tallies(scores, batch) | {"truncated": batch.truncated}, answers=answers)

    def baseline_output(self, batch: ClozeBatch) -> Output:
        """Guess. Only the cross-entropy has a trivial value: the other losses depend on the scores' scale."""
        device, tallies = batch.answers.device, {"truncated": batch.truncated}
        if self.cloze.labels:
            priors = self._log_priors.to(device)
            loss = -priors.log_softmax(dim=0)[batch.answers].sum()
            tallies |= baseline_tallies(priors, batch.answers, "single_label")
        else:
            choices = torch.tensor([float(len(row.candidates)) for row in batch.questions], device=device)
            loss, tallies["right"] = choices.log().sum(), chance_tally(choices)
        return Output({"cloze_loss": loss} if self.options.loss == "cross_entropy" else {}, tallies)

    @cached_property
    def _log_priors(self) -> Tensor:
        answers = torch.tensor([record.answer for record in self.records.train])
        return (torch.bincount(answers, minlength=len(self.cloze.labels)) + 0.5).log()

    def _tallies(self, scores: Tensor, batch: ClozeBatch) -> dict[str, Tensor]:
        if self.cloze.labels:
            return class_tallies(scores, batch.answers, "single_label", held_out=not self.training)
        return {"right": accuracy_tally(scores.argmax(dim=1) == batch.answers)}

    def _answers(self, scores: Tensor, questions: Sequence[ClozeRow]) -> list[dict[str, Any]]:
        pairs = zip(questions, scores.cpu().double(), strict=True)
        return [
            merge_fields(row.row.fields, cloze_answer(row_scores, row, self.cloze))
            for row, row_scores in pairs
        ]

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        if not tallies:
            return {}
        metrics = class_metrics(tallies, "single_label") if self.cloze.labels else {}
        return metrics | {"accuracy": safe_divide(*tallies["right"].tolist())} | truncation_metrics(tallies)

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.cloze.labels)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        """Show the row with its right candidate, without the others' branches."""
        text = self.collate([example], [stream]).text
        if text is not None:
            caption = (
                "This row is plain text for the model's own objective, which predicts the marked tokens."
            )
            return Illustration(scored_pieces(self.tokenizer, text), caption)
        question, blank, answer = example.question, example.blank, example.question.answer or 0
        alone = blank._replace(candidates=[blank.candidates[answer]])
        row = Candidates.of([alone], self.model, self.tokenizer, self.cloze.pattern.ends_at_blank)
        pieces = token_pieces(
            self.tokenizer, row.tokens, row.output_positions, row.picks[1], row.layout.causal
        )
        caption = "The marked tokens are the right filling of the blank, and are scored together"
        if self.options.loss != "generative":
            others = [candidate for at, candidate in enumerate(question.candidates) if at != answer]
            caption += f" against {format_names(others)}"
        return Illustration(pieces, f"{caption}.")


def cloze_losses(scores: Tensor, answers: Tensor, loss: Loss) -> Tensor:
    """Return each question's loss, from `scores` of [questions, candidates]."""
    right = scores.gather(1, answers[:, None])
    if loss == "hinge":
        return F.relu(1 + scores - right).scatter(1, answers[:, None], 0.0).sum(dim=1)
    if loss == "generative":
        return -right[:, 0]
    competing = F.cross_entropy(scores, answers, reduction="none")
    return competing - right[:, 0] if loss == "mix" else competing


def _build_task(setup: Setup, first: ClozeRow) -> ClozeTask:
    """Build the cloze task that the options describe. The `first` row shows the order of the columns."""
    options, words = setup.options, setup.options.label_words or {}
    pattern = (f"[PROMPT:{options.prompts}]" if options.prompts else "") + (options.pattern or "")
    label_column = to_name_list(setup.config.data.label_column)[0]
    label = first.row.value(label_column)
    task = ClozeTask(
        pattern,
        list(words),
        list(words.values()),
        to_name_list(options.choice_column),
        label_column,
        sort_columns([first.row], Pattern(pattern, "objective.pattern").columns),
        first.answers_from,
        numbered=isinstance(label, ClassName) or is_numeral(label) or list(words) != sort_labels(words),
    )
    task.check_words(setup.corpus.tokenizer)
    return task


def _load_cloze_head(saved: SavedModel | None) -> ClozeHead | None:
    """Load the pattern and prompts of a model or a checkpoint that was fine-tuned with them."""
    if saved and (saved.companion_file(CLOZE_FILE) or Path(saved.name, MODEL_FILE).is_file()):
        return saved.network().cloze
    return None


def _add_cloze_head(network: Network, task: ClozeTask, setup: Setup, rows: Sequence[ClozeRow]) -> None:
    """Give the network its task and prompts. With prompts to train, `model.freeze=all` freezes the head."""
    config, options, tokenizer = setup.config, setup.options, setup.corpus.tokenizer
    if task.pattern.prompts_after_blank and network.architecture.causal:
        raise ConfigError(
            "objective.pattern has a [PROMPT] after its blank, where a causal model cannot see it."
        )
    if task.pattern.prompts and config.model.freeze == "all" and not config.tokenizer.add_tokens:
        network.requires_grad_(False)
    embedding: Any = network.token_embedding.weight
    stream = setup.stream.fork("init", "prompts")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(stream.key)
        head = ClozeHead(
            task, setup.seq_len, options.length_penalty, embedding.size(1), options.prompt_encoder
        )
    earlier = _load_cloze_head(setup.pretrained.saved) if setup.pretrained and head.prompts else None
    kept = earlier.prompts if earlier and options.prompt_encoder == "none" else None
    if head.prompts and kept and len(kept.vectors) == len(head.prompts.vectors):
        defer(head.prompts.vectors, kept.final_vectors)
    elif head.prompts is not None:
        blanks = [task.blank(row, tokenizer, setup.seq_len) for row in rows[:_ROWS_FOR_WORDS]]
        words = sorted({id_ for blank in blanks for ids in blank.candidates for id_ in ids})
        count, common = task.pattern.prompts, min(_COMMON_IDS, tokenizer.vocab_size)

        def draw() -> Tensor:
            random, embeddings = stream.generator(), get_source(embedding)().float()
            if options.prompt_init == "random":  # with the standard deviation of the embeddings
                draws = torch.from_numpy(random.standard_normal((count, embedding.size(1))))
                return draws.float() * float(embeddings.std())
            # Each starts between the embedding of a label word and that of a common token.
            shares, embeddings = torch.from_numpy(random.random((count, 1))).float(), embeddings.cpu()
            ids, own = random.integers(common, size=count).tolist(), random.choice(words, count).tolist()
            return shares * embeddings[ids] + (1 - shares) * embeddings[own]

        defer(head.prompts.vectors, draw)
    network.cloze = head
