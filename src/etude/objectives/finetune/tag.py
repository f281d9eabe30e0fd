"""Tagging words: entities, or parts of speech.

The loss is the mean cross-entropy of each token's tag, which is its word's. A word's first token decides
what is predicted for it. A long text is read in windows that overlap.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.schema import ObjectiveConfig
from etude.data.collate import collate_rows
from etude.data.labelled.conll import OUTSIDE, are_entity_tags, entity_type, spans_to_tags, tags_to_spans
from etude.model.backbone import ModelInput
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.finetune.base import HeadObjective
from etude.objectives.illustration import Illustration, labelled_pieces
from etude.objectives.setup import Setup
from etude.tasks.base import Answer
from etude.tasks.metrics import class_details, stack_tallies
from etude.tasks.tagging import (
    TOKEN_CLASSIFICATION,
    TaggedText,
    TagWindow,
    WindowedText,
    encode_windows,
    entity_tallies,
    split_into_windows,
    word_tags,
)
from etude.utils.logging import logger
from etude.utils.rng import Stream

_UNTAGGED = -100


class Example(NamedTuple):
    """One window of a text to train on, or all of them to score, since an entity may cross windows."""

    windows: list[TagWindow]
    labels: list[int]  # of all the text's tokens
    row: TaggedText
    text: WindowedText
    truncated: bool = False

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads for this example."""
        return sum(len(window.ids) for window in self.windows)


@dataclass(frozen=True)
class TagBatch(Batch):
    """Windows end to end, with a tag for each output position."""

    inputs: ModelInput
    targets: Tensor  # [output positions]
    examples: Sequence[Example]


class Tag(HeadObjective[TaggedText, Example, TagBatch]):
    """Trains a model to tag each word of a text."""

    task = TOKEN_CLASSIFICATION
    default_batch_size = 16
    default_steps = 1000
    predicts_for_metrics = True
    best_by = "f1"
    baseline_name = "always giving the commonest tag"

    class Options(ObjectiveConfig):
        labels: list[str] | None = None
        """The model's tags in order. Default: the starting model's and the data's; for
        entities, O, B- and I-."""
        tag_names: list[str] | None = None
        """For data that gives tags as numbers: the tag that each stands for, from 0."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.labels: list[str] = setup.options.labels
        self.types = sorted(set(map(entity_type, self.labels)) - {OUTSIDE})
        self.model = self.build_network(self.labels, tag_names=tuple(setup.options.tag_names or ()))

    def examples(self, records: Sequence[TaggedText], training: bool) -> list[Example]:
        indices = {tag: index for index, tag in enumerate(self.labels)}
        entities = are_entity_tags(self.labels)
        examples, long_texts, misaligned = [], 0, 0
        for row in records:
            text = split_into_windows(row, self.tokenizer, self.setup.seq_len)
            labels = [indices.get(tag, _UNTAGGED) for tag in spans_to_tags(row.spans, text.tokens, entities)]
            parts = [[window] for window in text.windows] if training else [text.windows]
            examples += [Example(windows, labels, row, text) for windows in parts if windows]
            starts, ends = {start for start, _ in text.words}, {end for _, end in text.words}
            misaligned += sum(span.start not in starts or span.end not in ends for span in row.spans)
            long_texts += len(text.windows) > 1
        if training and long_texts:
            logger.info(f"{long_texts:,} long training text(s) are read in windows that overlap")
        if misaligned:
            logger.warning(
                f"{misaligned:,} span(s) begin or end inside a word, and cannot be predicted exactly"
            )
        return examples

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> TagBatch:
        rows, positions = encode_windows([window for example in examples for window in example.windows])
        targets = [each.labels[token] for each in examples for window in each.windows for token in window.own]
        return TagBatch(
            counts={"loss": len(targets) - targets.count(_UNTAGGED)},
            tokens=sum(example.tokens for example in examples),
            inputs=collate_rows(rows, self.setup.architecture.causal, positions),
            targets=torch.tensor(targets),
            examples=examples,
        )

    def forward(self, batch: TagBatch, carried: Tensors) -> Output:
        scores = self.model.scores(batch.inputs).float()
        answers = self._answers(scores, batch.examples) if self.predicts and not self.training else []
        return self._to_output(scores, batch)._replace(answers=answers)

    def baseline_output(self, batch: TagBatch) -> Output:
        """Score a predictor that gives every word the training data's tag frequencies."""
        priors = self._log_priors.to(batch.targets.device)
        return self._to_output(priors.expand(len(batch.targets), -1), batch)

    @cached_property
    def _log_priors(self) -> Tensor:
        examples = (example for source in self.splits().sources for example in source)
        counts = Counter(example.labels[token] for example in examples for token in example.windows[0].own)
        return torch.tensor([counts[index] + 0.5 for index in range(len(self.labels))]).log()

    def _to_output(self, scores: Tensor, batch: TagBatch) -> Output:
        loss = F.cross_entropy(scores, batch.targets, ignore_index=_UNTAGGED, reduction="sum")
        return Output({"loss": loss}, {} if self.training else self._tallies(scores, batch.examples))

    def _predict_tags(self, scores: Tensor, examples: Sequence[Example]) -> list[list[str]]:
        chosen = scores.argmax(dim=1).cpu().split([len(example.labels) for example in examples])
        each = zip(examples, chosen, strict=True)
        return [word_tags(example.text, labels.tolist(), self.labels) for example, labels in each]

    def _answers(self, scores: Tensor, examples: Sequence[Example]) -> list[Answer]:
        """Return each row's text, with its true and its predicted spans."""
        return [
            {
                "text": example.row.text,
                "label": [span._asdict() for span in example.row.spans],
                "prediction": [span._asdict() for span in tags_to_spans(tags, example.text.words)],
            }
            for example, tags in zip(examples, self._predict_tags(scores, examples), strict=True)
        ]

    def _tallies(self, scores: Tensor, examples: Sequence[Example]) -> Tensors:
        row_tallies = [
            entity_tallies(example.row, example.text.words, tags, self.types)
            for example, tags in zip(examples, self._predict_tags(scores, examples), strict=True)
        ]
        return {name: rows.sum(dim=0).to(scores.device) for name, rows in stack_tallies(row_tallies).items()}

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return self.task.metrics(tallies, self.model.task) if tallies else {}

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.types)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        batch = self.collate([example], [stream])
        assert batch.inputs.output_positions is not None
        targets = zip(batch.inputs.output_positions.tolist(), batch.targets.tolist(), strict=True)
        tags = {place: self.labels[target] for place, target in targets if target != _UNTAGGED}
        pieces = labelled_pieces(self.tokenizer, batch.inputs.tokens, tags)
        return Illustration(pieces, "The model gives each marked token its tag.")
