"""GLM: autoregressive blank infilling.

Part A is a text with each chosen span collapsed to one mask, and is read in both directions. Part B has the
spans in a random order, each written from left to right. The loss is the mean cross-entropy over Part B.
A step's blanks are short spans, sentences or one long span; some steps may be labelled rows instead.

Du et al. (2022), "GLM: General Language Model Pretraining with Autoregressive Blank Infilling".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from etude.config.fields import Fraction, LocalPath, NonNegative, OpenFraction, Probability
from etude.config.schema import Columns, Config, ObjectiveConfig
from etude.config.settings import build_options
from etude.data.collate import ScoredInputs, Segment
from etude.data.io.columns import ColumnChoice
from etude.data.sampler import Derived, Feed, Interrupted, Mixture, Shuffled, Splits
from etude.data.text.masking import (
    MASKS,
    InfillMode,
    InfillTokens,
    Span,
    SpanMasker,
    TokenRow,
    has_own_masks,
    prepare_for_infilling,
)
from etude.data.text.packing import LazySequence, Passage
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError
from etude.evaluation.rows import read_eval_rows
from etude.model.networks import InfillingLM
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.illustration import Illustration, scored_pieces
from etude.objectives.pretrain.causal import MemoryRows, empty_xl_memory, loss_with_xl_memory
from etude.objectives.setup import Setup
from etude.objectives.unigram import Unigram
from etude.ops.cross_entropy import TokenLoss
from etude.tasks.cloze import ClozeOptions, find_cloze_task
from etude.utils.logging import logger
from etude.utils.rng import Stream

_KEY = "objective.tasks"
_MAX_ROWS_COUNTED = 200_000
_SIZE_EXPONENT = 0.8
_KINDS = (*MASKS, "task")
_BLANKS = {"short": "short blanks", "sentence": "blanks for sentences", "long": "one long blank"}
_MIN_PIECE = 8
_UNIGRAM_TOKENS = 2**17  # of text, whose blanks the baseline is counted from
_HELD_OUT = Stream(0).fork("modes")


class TaskOptions(ClozeOptions):
    """One entry of `objective.tasks`: a table of labelled rows, and how to make a cloze question of each."""

    path: LocalPath
    text_column: Columns | None = None
    label_column: str | None = None


class Sample(NamedTuple):
    """A passage, and the kind of blanks that it gets."""

    passage: Passage
    mode: InfillMode
    piece: int | None = None  # the length of the samples to cut it into


@dataclass(frozen=True)
class GlmBatch(Batch):
    """Rows of Part A and Part B, with the kind of blank that each target belongs to."""

    inputs: ScoredInputs
    kinds: Tensor  # [kinds, targets] of 0 and 1
    memory_rows: MemoryRows | None


class Glm(Objective[Sample | TokenRow, GlmBatch]):
    """Trains a model to fill blanks, optionally with labelled tasks mixed in."""

    class Options(ObjectiveConfig):
        short_weight: NonNegative = 0.5
        """The weight, among the batches, of those with short blanks."""
        sentence_weight: NonNegative = 0.3
        """The weight of those whose blanks are whole sentences."""
        long_weight: NonNegative = 0.2
        """The weight of those with one long blank, from which the model learns to continue a text."""
        mask_probability: OpenFraction = 0.15
        """The share of a sequence that short blanks cover."""
        mean_span: Annotated[float, Field(gt=0, le=39)] = 3.0
        """Their lengths follow a Poisson distribution with this mean, from 1 to 39 tokens."""
        piece_probability: Probability = 0.3
        """How often a batch with short blanks is cut into samples as brief as prompts. Not with memory."""
        sentence_share: OpenFraction = 0.15
        """The share of a sequence that sentence blanks cover."""
        least_long_share: OpenFraction = 0.5
        """A long blank covers at least this share."""
        suffix_probability: Probability = 0.5
        """How often a long blank is the end of its sequence."""
        own_masks: bool | None = None
        """Mark sentences with [sMASK] and long blanks with [gMASK], instead of [MASK]. Default: as
        model.pretrained does; else on."""
        tasks: list[TaskOptions] = Field(default=[])
        """Tables of labelled rows to learn from as well: each a {path, label_column, text_column},
        with the preset, pattern, label_words or choice_column that the cloze recipe would take."""
        task_ratio: Fraction = 0.1
        """The share of the batches that come from objective.tasks."""

        def unused(self) -> dict[str, str]:
            by_weight = {
                "short_weight": ("mask_probability", "mean_span", "piece_probability"),
                "sentence_weight": ("sentence_share",),
                "long_weight": ("least_long_share", "suffix_probability"),
            }
            unused = super().unused()
            for weight, names in by_weight.items():
                if not getattr(self, weight):
                    unused |= dict.fromkeys(names, f"for blanks that objective.{weight}=0 turns off")
            if not self.tasks:
                unused["task_ratio"] = "for objective.tasks, which names no table"
            return unused

    options: Options
    token_budget_factor = 2.0
    baseline_name = Unigram.description
    fixed_options = ("own_masks",)

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {"data.isolate_documents": False}

    @classmethod
    def other_files(cls, config: Config) -> dict[str, list[str]]:
        paths = [task.path for task in build_options(cls.Options, config).tasks]
        return {"objective.tasks": paths} if paths else {}

    @classmethod
    def fitted(cls, tokenizer: Tokenizer, config: Config) -> Tokenizer:
        own_masks = build_options(cls.Options, config).own_masks
        return prepare_for_infilling(tokenizer, has_own_masks(tokenizer) if own_masks is None else own_masks)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.main_network(InfillingLM)
        shares = ("mask_probability", "mean_span", "sentence_share", "least_long_share", "suffix_probability")
        self.masker = SpanMasker(self.tokenizer, **{name: getattr(self.options, name) for name in shares})
        self.weights = np.array([getattr(self.options, f"{mode}_weight") for mode in MASKS])
        if not self.weights.any():
            raise ConfigError("objective.short_weight, sentence_weight and long_weight are all 0.")
        if setup.config.data.isolate_documents and setup.config.data.packing:
            raise ConfigError("GLM cannot isolate packed documents. data.packing=false keeps them apart.")
        self.tasks = _build_task_feed(self.options.tasks, setup) if self.options.tasks else None

    def initial_carry(self) -> Tensors:
        return empty_xl_memory(self.setup.architecture)

    def splits(self) -> Splits[Sample | TokenRow]:
        """Give each training step one kind of blank. Held-out text has all kinds, the same each time."""
        text = self.setup.passages(reserved=2, streamed=True)
        rows, modes = self.setup.batch_size, self.setup.order

        def training(position: int) -> Sample:
            step = position // rows
            mode = self._draw_mode(modes.fork("mode", step))
            piece = self._draw_piece_length(modes.fork("piece", step)) if mode == "short" else None
            return Sample(text.train[position], mode, piece)

        def held_out(passages: Sequence[Passage], index: int) -> Sample:
            return Sample(passages[index], self._draw_mode(_HELD_OUT.fork(index)))

        train: Feed[Any] = Derived.of(text.train, training, rows)
        if self.tasks:
            train = Interrupted(train, self.tasks, self.options.task_ratio, rows)
        valid, test = (
            {name: LazySequence[Any](len(part), partial(held_out, part)) for name, part in split.items()}
            for split in (text.valid, text.test)
        )
        return Splits(train, valid, test, text.tokens_per_example)

    def _draw_mode(self, stream: Stream) -> InfillMode:
        return list(MASKS)[stream.generator().choice(len(MASKS), p=self.weights / self.weights.sum())]

    def _draw_piece_length(self, stream: Stream) -> int | None:
        """Return the length to cut a step's passages to, or None to leave them whole.

        If only long blanks ever left Part A short, a model would take every brief prompt for one.
        """
        chosen, size = stream.generator().random(2)
        if chosen >= self.options.piece_probability or self.setup.architecture.memory:
            return None
        return round(_MIN_PIECE * max(1.0, self.setup.seq_len / 2 / _MIN_PIECE) ** size)

    def collate(self, examples: Sequence[Sample | TokenRow], streams: Sequence[Stream]) -> GlmBatch:
        rows, segments, kinds = list[TokenRow](), list[Segment](), list[int]()
        for example, stream in zip(examples, streams, strict=True):
            if isinstance(example, Sample):
                text, opens = example.passage.read()
                pieces = np.array_split(text, max(1, len(text) // (example.piece or len(text))))
                random, kind = stream.generator(), _KINDS.index(example.mode)
                blanked = [self.masker(piece, example.mode, random) for piece in pieces]
                segments.append(Segment.with_blanks(blanked[0], opens))
            else:
                blanked, kind = [example], _KINDS.index("task")
                segments.append(Segment.aside(example))
            rows += blanked
            kinds += [kind] * sum(len(row.targets) for row in blanked)
        inputs, size = ScoredInputs.of(rows), self.setup.architecture.memory
        passages = [example.passage if isinstance(example, Sample) else None for example in examples]
        return GlmBatch(
            counts={"loss": len(inputs.targets)},
            tokens=len(inputs.tokens),
            inputs=inputs,
            kinds=torch.arange(len(_KINDS))[:, None] == torch.tensor(kinds),
            memory_rows=MemoryRows.of(passages, segments, size) if size else None,
        )

    def forward(self, batch: GlmBatch, carried: Tensors) -> Output:
        inputs = batch.inputs.tokens, batch.inputs.layout, batch.inputs.targets, batch.inputs.scored
        loss, carried = loss_with_xl_memory(self.model, inputs, batch.memory_rows, carried)
        return _to_output(batch, loss)._replace(carried=carried)

    def baseline_output(self, batch: GlmBatch) -> Output | None:
        """Score a unigram model on the blanks' tokens."""
        return _to_output(batch, self._unigram.loss(batch.inputs.targets))

    @cached_property
    def _unigram(self) -> Unigram:
        """The frequencies of the targets, not of the text: the token that ends a blank is the commonest."""
        train, stream = self.splits().train, Stream(0).fork("unigram")
        positions = range(min(train.epoch_size, math.ceil(_UNIGRAM_TOKENS / self.setup.seq_len)))
        batches = (self.collate([train[at]], [stream.fork(at)]) for at in positions)
        targets = (batch.inputs.targets.numpy() for batch in batches)
        return Unigram.of_tokens(targets, self.tokenizer.vocab_size)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        sums = zip(_KINDS, tallies["nats"].tolist(), tallies["targets"].tolist(), strict=True)
        return {f"{kind}_loss": nats / targets for kind, nats, targets in sums if targets}

    def illustrate(self, example: Sample | TokenRow, stream: Stream) -> Illustration:
        inputs = self.collate([example], [stream]).inputs
        blanks = _BLANKS[example.mode] if isinstance(example, Sample) else "a blank for its answer"
        text = "a text" if inputs.layout.rows == 1 else f"each of {inputs.layout.rows} brief texts"
        caption = f"The model reads {text} with {blanks} in both directions, and writes the marked spans."
        return Illustration(scored_pieces(self.tokenizer, inputs), caption)


def _to_output(batch: GlmBatch, loss: TokenLoss) -> Output:
    tallies = {"nats": (batch.kinds * loss.each).sum(dim=1), "targets": batch.kinds.sum(dim=1)}
    return Output({"loss": loss.total}, tallies)


def _build_task_feed(tasks: Sequence[TaskOptions], setup: Setup) -> Feed[TokenRow]:
    """Mix the tasks' rows. A large table weighs more than a small one, but less than in proportion."""
    tables = []
    for task in tasks:
        try:
            tables.append(_read_task_rows(task, setup))
        except ConfigError as error:
            raise ConfigError(f"{_KEY}, {task.path}: {str(error).replace('objective.', '')}") from None
    feeds = [Shuffled.of(rows, setup.order.fork("task", index)) for index, rows in enumerate(tables)]
    return Mixture(feeds, [min(len(rows), _MAX_ROWS_COUNTED) ** _SIZE_EXPONENT for rows in tables])


def _read_task_rows(options: TaskOptions, setup: Setup) -> list[TokenRow]:
    """Read a table, and return each row that has an answer as a text with a blank to fill."""
    tokenizer = setup.corpus.tokenizer
    table = read_eval_rows(options.path, _KEY, encoding=setup.config.data.encoding)
    text = ColumnChoice(options.text_column, f"its text_column in {_KEY}")
    label = ColumnChoice(options.label_column, f"its label_column in {_KEY}")
    task, marks, rows = find_cloze_task(table, options, text, label), InfillTokens.of(tokenizer), []
    if task.pattern.prompts:
        raise ConfigError("continuous prompts are for the cloze recipe.")
    task.check_words(tokenizer)
    for question in task.read_answers(table):
        if question.answer is not None:
            before, after, candidates, _ = task.blank(question, tokenizer, setup.seq_len)
            sample = np.array([marks.start, *before, *candidates[question.answer], *after, marks.end])
            answer = Span(1 + len(before), len(sample) - 1 - len(after))
            rows.append(marks.build_row(sample, [answer], "short"))
    if not rows:
        raise DataError(f"{options.path} has no row with an answer.")
    if len(rows) < len(table):
        logger.warning(f"left out {len(table) - len(rows):,} row(s) of {options.path} with no answer")
    logger.info(f"Mixing in {len(rows):,} rows of {options.path}, as {task.summary}")
    return rows
