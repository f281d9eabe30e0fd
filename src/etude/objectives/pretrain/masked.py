"""Masked language modelling, as in BERT: the model restores hidden tokens from the text on both sides.

With `objective.pairs` a row has two parts, and its first token also judges whether the second follows.
The loss is the sum of the two mean cross-entropies.

Devlin et al. (2019), "BERT: Pre-training of Deep Bidirectional Transformers for Language Understanding".
For n-grams and sentence order, Lan et al. (2020), "ALBERT: A Lite BERT for Self-supervised Learning of
Language Representations".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from etude.config.fields import OpenFraction
from etude.config.schema import ObjectiveConfig
from etude.data.collate import ScoredInputs
from etude.data.sampler import Splits
from etude.data.text.masking import Masker, MaskUnit
from etude.data.text.packing import Pairing, Passage, build_pair_row, build_single_row
from etude.data.text.token_store import Ids
from etude.data.text.tokenizer import Tokenizer
from etude.model.backbone import ModelInput
from etude.model.layout import Layout
from etude.model.networks import MaskedLM, MaskedPairLM, TokenPredictor
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.illustration import Illustration, Piece, token_pieces
from etude.objectives.setup import Setup
from etude.objectives.unigram import Unigram
from etude.ops.cross_entropy import TokenLoss
from etude.utils.rng import Stream

_NO_PAIR = -100
_PAIR_ANSWERS = {"next_sentence": ("is next", "is not next"), "sentence_order": ("in order", "swapped")}


@dataclass(frozen=True)
class MaskedBatch(Batch):
    """Rows end to end with some tokens masked, and the originals of those as targets."""

    layout: Layout
    inputs: Tensor  # [tokens]
    types: Tensor  # [tokens]
    chosen: Tensor  # [masked], into the tokens
    targets: Tensor  # [masked]
    row_starts: Tensor  # [rows], into the tokens
    pair_labels: Tensor  # [rows]


class Masked(Objective[Passage, MaskedBatch]):
    """Trains an encoder to restore masked tokens, and optionally to judge pairs of sentences."""

    class Options(ObjectiveConfig):
        mask_probability: OpenFraction = 0.15
        """The share of each sequence to predict. Of those tokens 80% are masked, 10% random and 10% kept."""
        mask_unit: MaskUnit = "token"
        """What is chosen at a time: token, word, or ngram (one to three words)."""
        pairs: Pairing = "none"
        """A second task, for BERT models: none, next_sentence or sentence_order."""

    token_budget_factor = 4.0  # it learns from few of the tokens that it reads
    baseline_name = Unigram.description

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.pairing: Pairing = setup.options.pairs
        self.tokenizer.required_id("mask")
        self.masker = Masker(self.tokenizer, setup.options.mask_probability, setup.options.mask_unit)
        self.model: TokenPredictor = setup.main_network(MaskedLM if self.pairing == "none" else MaskedPairLM)

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(reserved=2 if self.pairing == "none" else 3)

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> MaskedBatch:
        isolated = bool(self.setup.config.data.isolate_documents) and self.pairing == "none"
        rows, masked = [], []
        for passage, stream in zip(examples, streams, strict=True):
            random = stream.generator()
            if self.pairing == "none":
                rows.append(build_single_row(passage, self.tokenizer, isolated))
            else:
                room = self.setup.seq_len - 3
                rows.append(build_pair_row(passage, room, self.tokenizer, self.pairing, random))
            masked.append(self.masker(rows[-1].tokens, random))
        lengths = [len(row.tokens) for row in rows]
        inputs = ScoredInputs.masked([row.tokens for row in rows], masked)
        in_second_part = np.concatenate([np.arange(len(row.tokens)) >= row.first_length for row in rows])
        labels = [_NO_PAIR if row.label is None else row.label for row in rows]
        return MaskedBatch(
            counts={"masked_loss": len(inputs.targets), "pair_loss": len(labels) - labels.count(_NO_PAIR)},
            tokens=sum(lengths),
            layout=_encoder_layout([row.tokens for row in rows], self.tokenizer, isolated),
            inputs=inputs.tokens,
            types=torch.from_numpy(in_second_part).long(),
            chosen=inputs.scored,
            targets=inputs.targets,
            row_starts=torch.from_numpy(np.cumsum(lengths) - lengths),
            pair_labels=torch.tensor(labels),
        )

    def forward(self, batch: MaskedBatch, carried: Tensors) -> Output:
        if self.pairing != "none" and isinstance(self.model, MaskedPairLM):
            return self._forward_with_pairs(self.model, batch)
        loss = self.model.loss(batch.inputs, batch.layout, batch.targets, batch.chosen)
        return Output({"masked_loss": loss.total}, self.tallies(batch, loss))

    def _forward_with_pairs(self, model: MaskedPairLM, batch: MaskedBatch) -> Output:
        rows, labels = batch.layout.rows, batch.pair_labels
        positions = torch.cat([batch.row_starts, batch.chosen])
        inputs = ModelInput(batch.layout, batch.inputs, batch.types, output_positions=positions)
        hidden = model.backbone(inputs).hidden_states
        loss = model.head.loss(model.head_input(hidden[rows:]), batch.targets)
        logits = model.pair_logits(hidden[:rows])
        pair_loss = F.cross_entropy(logits.float(), labels, ignore_index=_NO_PAIR, reduction="sum")
        tallies = {"pair_accuracy": _count_correct(logits.argmax(dim=1), labels), **self.tallies(batch, loss)}
        return Output({"masked_loss": loss.total, "pair_loss": pair_loss}, tallies)

    def baseline_output(self, batch: MaskedBatch) -> Output | None:
        """Guess tokens by their frequency, and toss a coin for each pair."""
        loss = self.setup.unigram.loss(batch.targets)
        terms, tallies = {"masked_loss": loss.total}, dict(self.tallies(batch, loss))
        if self.pairing != "none":
            pairs = (batch.pair_labels != _NO_PAIR).sum().float()
            terms["pair_loss"] = pairs * math.log(2)
            tallies["pair_accuracy"] = torch.stack([pairs / 2, pairs])
        return Output(terms, tallies)

    def tallies(self, batch: MaskedBatch, loss: TokenLoss) -> Tensors:
        """Return the sums for the masked tokens' accuracy, if the head found its likeliest tokens."""
        return {} if loss.best is None else {"accuracy": _count_correct(loss.best, batch.targets)}

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return {name: float(correct / total.clamp_min(1)) for name, (correct, total) in tallies.items()}

    def illustrate(self, example: Passage, stream: Stream) -> Illustration | None:
        batch = self.collate([example], [stream])
        if not isinstance(batch, MaskedBatch):  # a subclass may have a batch of its own
            return None
        pieces = token_pieces(self.tokenizer, batch.inputs, batch.chosen, batch.targets, causal=False)
        caption = "The model restores the marked tokens, which were masked, changed or kept"
        label = int(batch.pair_labels)
        if label == _NO_PAIR:
            return Illustration(pieces, f"{caption}.")
        answer = Piece("", _PAIR_ANSWERS[self.pairing][label])
        return Illustration([*pieces, answer], f"{caption}, and says whether the second part follows.")


def _count_correct(predicted: Tensor, targets: Tensor) -> Tensor:
    """Return how many predictions were right, and how many targets there were. Negative ones are ignored."""
    return torch.stack([(predicted == targets).sum(), (targets >= 0).sum()])


def encoder_rows(passages: Sequence[Passage], setup: Setup) -> tuple[list[Ids], Layout]:
    """Return each passage as an encoder's row, between its special tokens, and the rows' layout."""
    tokenizer, isolated = setup.corpus.tokenizer, bool(setup.config.data.isolate_documents)
    rows = [build_single_row(passage, tokenizer, isolated).tokens for passage in passages]
    return rows, _encoder_layout(rows, tokenizer, isolated)


def _encoder_layout(rows: Sequence[Ids], tokenizer: Tokenizer, isolated: bool) -> Layout:
    """Lay out the rows. If `isolated`, a document begins after each separator, which no text encodes to."""
    separators = np.concatenate(rows) == tokenizer.end_id
    opens = np.append(False, separators[:-1] & ~separators[1:])
    return Layout.of([len(row) for row in rows], causal=False, opens=opens if isolated else None)
