"""Tagging words: entities, or parts of speech. Every token learns its word's tag, and the first decides."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.keys import Settings
from etude.config.schema import ObjectiveConfig
from etude.data.labels import merged_note
from etude.data.row_files import RowFiles
from etude.data.rows import Row, listed
from etude.data.spans import OUTSIDE, marks_entities, tags_of, type_of
from etude.data.tagged import TagColumns, Tagged, read_tagged
from etude.data.tokenizer import Tokenizer
from etude.data.windows import TagWindow, Windowed, windowed
from etude.errors import DataError
from etude.evaluation.classes import class_details
from etude.evaluation.entities import entity_figures, entity_tallies
from etude.inference.label import window_rows, word_tags
from etude.model.inputs import Inputs
from etude.model.labellers import Tagger
from etude.model.task import TAGGING
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.setup import Setup
from etude.objectives.tasks import TaskObjective
from etude.privacy import quoted
from etude.randomness import Stream

_UNTAGGED = -100


class TaggedFiles(RowFiles[Tagged]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _read(self, path: Path) -> Iterator[Row]:
        return read_tagged(path, self._label)

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Tagged | None], Settings]:
        columns = TagColumns.find(rows, self._text, self._label, self._options["tag_names"])
        records = [columns.tagged(row) for row in rows]
        tags = {tag for record in records for tag in record.tags or ()}
        types = sorted({span.label for record in records for span in record.spans})
        if not types:
            raise DataError(f"{rows[0].path}: nothing in {columns.label!r} is tagged.")
        if marks_entities(tags):
            labels = [OUTSIDE, *(f"{place}-{name}" for name in types for place in "BI")]
        elif len(plain := sorted(tag for tag in tags if not marks_entities([tag]))) < len(tags - {OUTSIDE}):
            row = next(
                row for row, record in zip(rows, records, strict=True) if plain[0] in (record.tags or ())
            )
            raise row.error(f"the tag {quoted(repr(plain[0]))} lacks the B- or I- that others have")
        else:
            labels = sorted(tags)
        labels = self._options["labels"] or labels
        known = set(map(type_of, labels))
        for row, record in zip(rows, records, strict=True):
            if unknown := [span.label for span in record.spans if span.label not in known]:
                raise row.error(f"{quoted(repr(unknown[0]))} is not among objective.labels")
        self._observer.note(
            f"Reading {rows[0].named(columns.text)} to predict {columns.label!r}: {listed(types)}"
        )
        if columns.respelled:
            self._observer.note(merged_note(columns.respelled))
        found = {
            "data.text_column": columns.text,
            "data.label_column": columns.label,
            "objective.labels": labels,
        }
        return [record if record.text.strip() else None for record in records], found

    def _texts(self, record: Tagged) -> Sequence[str]:
        return [record.text]


class Example(NamedTuple):
    """To train on, one window. To be scored, all of a text's, since an entity may cross them."""

    windows: list[TagWindow]
    labels: list[int]  # of all the text's tokens
    row: Tagged
    text: Windowed
    truncated: bool = False

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)


@dataclass(frozen=True)
class TagBatch(Batch):
    inputs: Inputs
    targets: Tensor  # [read]
    examples: Sequence[Example]


class Tag(TaskObjective[Tagged, Example, TagBatch]):
    Files = TaggedFiles
    usual_batch_size = 16
    usual_steps = 1000
    best_by = "f1"

    class Options(ObjectiveConfig):
        labels: list[str] | None = None
        """The model's tags in order. Default: those of the data; for entities, O, B- and I-."""
        tag_names: list[str] | None = None
        """For data that gives tags as numbers: the tag that each stands for, from 0."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.labels: list[str] = setup.options.labels
        self.types = sorted(set(map(type_of, self.labels)) - {OUTSIDE})
        task = self.task(TAGGING, self.labels, tag_names=tuple(setup.options.tag_names or ()))
        self.model = setup.main_network(Tagger, task)

    def examples(self, records: Sequence[Tagged], training: bool) -> list[Example]:
        indices, entities = {tag: index for index, tag in enumerate(self.labels)}, marks_entities(self.labels)
        examples, split, misaligned = [], 0, 0
        for row in records:
            text = windowed(row, self.tokenizer, self.setup.seq_len)
            labels = [indices.get(tag, _UNTAGGED) for tag in tags_of(row.spans, text.tokens, entities)]
            parts = [[window] for window in text.windows] if training else [text.windows]
            examples += [Example(windows, labels, row, text) for windows in parts if windows]
            starts, ends = {start for start, _ in text.words}, {end for _, end in text.words}
            misaligned += sum(span.start not in starts or span.end not in ends for span in row.spans)
            split += len(text.windows) > 1
        if training and split:
            self.setup.observer.note(f"{split:,} long training text(s) are read in windows that overlap")
        if misaligned:
            self.setup.observer.warn(
                f"{misaligned:,} span(s) begin or end inside a word, and cannot be predicted exactly"
            )
        return examples

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> TagBatch:
        rows, read = window_rows([window for example in examples for window in example.windows])
        targets = [each.labels[token] for each in examples for window in each.windows for token in window.own]
        return TagBatch(
            counts={"loss": len(targets) - targets.count(_UNTAGGED)},
            tokens=sum(example.tokens for example in examples),
            inputs=Inputs.of(rows, self.setup.architecture.causal, read),
            targets=torch.tensor(targets),
            examples=examples,
        )

    def forward(self, batch: TagBatch, carried: Tensors) -> Output:
        scores = self.model.scores(batch.inputs).float()
        terms = {"loss": F.cross_entropy(scores, batch.targets, ignore_index=_UNTAGGED, reduction="sum")}
        if self.training:
            return Output(terms)
        chosen, each = (
            scores.argmax(dim=1).cpu().split([len(example.labels) for example in batch.examples]),
            [],
        )
        for example, labels in zip(batch.examples, chosen, strict=True):
            tags = word_tags(example.text, labels.tolist(), self.labels)
            each.append(entity_tallies(example.row, example.text.words, tags, self.types))
        sums = {name: torch.stack([tallies[name] for tallies in each]).sum(dim=0) for name in each[0]}
        return Output(terms, {name: total.to(scores.device) for name, total in sums.items()})

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return entity_figures(tallies) if tallies else {}

    def details(self, tallies: Tensors) -> dict[str, Any]:
        return class_details(tallies, self.types)
