"""Masked language modelling, with BERT's or ALBERT's judgement of sentence pairs if asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from etude.config.schema import ObjectiveConfig
from etude.data.masking import Masker, Unit
from etude.data.order import Splits
from etude.data.packing import Passage
from etude.data.pairs import Pairing, pair_row, single_row
from etude.model.layout import Layout
from etude.model.networks import MaskedLM, MaskedPairLM, Network, TokenPredictor
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.rows import rows_layout
from etude.objectives.setup import Setup
from etude.ops.cross_entropy import TokenLoss
from etude.randomness import Stream

_NO_PAIR = -100


@dataclass(frozen=True)
class MaskedBatch(Batch):
    layout: Layout
    inputs: Tensor  # [tokens]
    types: Tensor  # [tokens]
    chosen: Tensor  # [masked], into the tokens
    targets: Tensor  # [masked]
    row_starts: Tensor  # [rows], into the tokens
    pair_labels: Tensor  # [rows]


class Masked(Objective[Passage, MaskedBatch]):
    class Options(ObjectiveConfig):
        mask_probability: Annotated[float, Field(gt=0, lt=1)] = 0.15
        """The share of each sequence to predict. Of those tokens 80% are masked, 10% random and 10% kept."""
        mask_unit: Unit = "token"
        """What is chosen at a time: token, word, or ngram (one to three words)."""
        pairs: Pairing = "none"
        """A second task, for BERT models: none, next_sentence or sentence_order."""

    data_appetite = 4.0  # it learns from few of the tokens that it reads

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.pairing: Pairing = setup.options.pairs
        self.tokenizer = setup.corpus.tokenizer
        self.tokenizer.required_id("mask")
        self.masker = Masker(self.tokenizer, setup.options.mask_probability, setup.options.mask_unit)
        self.model: TokenPredictor = setup.main_network(MaskedLM if self.pairing == "none" else MaskedPairLM)

    def networks(self) -> dict[str, Network]:
        return {"model": self.model}

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(reserved=2 if self.pairing == "none" else 3)

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> MaskedBatch:
        isolated = bool(self.setup.config.data.isolate_documents) and self.pairing == "none"
        rows, masked = [], []
        for passage, stream in zip(examples, streams, strict=True):
            random = stream.generator()
            if self.pairing == "none":
                rows.append(single_row(passage, self.tokenizer, isolated))
            else:
                rows.append(pair_row(passage, self.setup.seq_len - 3, self.tokenizer, self.pairing, random))
            masked.append(self.masker(rows[-1].tokens, random))
        lengths = [len(row.tokens) for row in rows]
        starts = np.cumsum(lengths) - lengths
        tokens = np.concatenate([row.tokens for row in rows])
        chosen = np.concatenate([start + part.chosen for start, part in zip(starts, masked, strict=True)])
        return MaskedBatch(
            counts={"masked_loss": len(chosen), "pair_loss": sum(row.label is not None for row in rows)},
            tokens=len(tokens),
            layout=rows_layout([row.tokens for row in rows], self.tokenizer, isolated),
            inputs=torch.from_numpy(np.concatenate([part.inputs for part in masked])),
            types=torch.from_numpy(
                np.concatenate([np.arange(len(r.tokens)) >= r.first_length for r in rows])
            ).long(),
            chosen=torch.from_numpy(chosen),
            targets=torch.from_numpy(tokens[chosen]),
            row_starts=torch.from_numpy(starts),
            pair_labels=torch.tensor([_NO_PAIR if row.label is None else row.label for row in rows]),
        )

    def forward(self, batch: MaskedBatch, carried: Tensors) -> Output:
        terms, tallies = {}, {}
        if self.pairing != "none" and isinstance(self.model, MaskedPairLM):
            hidden = self.model.transformer(
                batch.inputs,
                batch.layout,
                types=batch.types,
                wanted=torch.cat([batch.row_starts, batch.chosen]),
            )
            loss = self.model.head.loss(self.model.head_input(hidden[batch.layout.rows :]), batch.targets)
            logits, labels = (
                self.model.pair_logits(hidden[: batch.layout.rows]),
                batch.pair_labels,
            )
            terms["pair_loss"] = F.cross_entropy(
                logits.float(), labels, ignore_index=_NO_PAIR, reduction="sum"
            )
            tallies["pair_accuracy"] = _hits(
                (logits.argmax(dim=1) == labels).sum(), (labels != _NO_PAIR).sum()
            )
        else:
            loss = self.model.loss(batch.inputs, batch.layout, batch.targets, batch.chosen)
        return Output({"masked_loss": loss.total, **terms}, {**tallies, **self.tallies(batch, loss)})

    def tallies(self, batch: MaskedBatch, loss: TokenLoss) -> Tensors:
        if loss.best is None:
            return {}
        return {"accuracy": _hits((loss.best == batch.targets).sum(), (batch.targets >= 0).sum())}

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return {name: float(right / asked.clamp_min(1)) for name, (right, asked) in tallies.items()}


def _hits(right: Tensor, asked: Tensor) -> Tensor:
    return torch.stack([right, asked])
