"""A reward model: a head scores a prompt with each of two answers, and the chosen one should score higher.

The loss is that of Bradley and Terry, -log sigmoid(r+ - r- - margin), where most rows have no margin. It
depends only on differences, so an optional (r+ + r-)^2 centres the rewards on zero (Eisenstein et al., 2023).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from etude.data.chat.template import TUNED_ON_CHAT
from etude.data.chat.whole import WholeEncoder
from etude.data.collate import collate_rows
from etude.data.io.rows import naming_place
from etude.data.labelled.dataset import RowDatasetBuilder
from etude.data.text.encode import EncodedText
from etude.hf.import_model import SavedModel
from etude.hf.task_config import read_pad_id, read_task_config
from etude.model.backbone import ModelInput
from etude.model.prefixes import share_prefixes
from etude.objectives.align.base import AlignObjective
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.finetune.base import HeadObjective, count_truncated
from etude.objectives.finetune.chat import ChatOptions, with_progress
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.setup import Setup
from etude.tasks.metrics import accuracy_tally
from etude.tasks.reward import (
    REWARD_MODELLING,
    RewardDatasetBuilder,
    RewardRecord,
    longer_answer_wins,
)
from etude.utils.logging import logger
from etude.utils.metrics import Metric
from etude.utils.rng import Stream


class Example(NamedTuple):
    """A prompt encoded with each of its two answers."""

    chosen: EncodedText
    rejected: EncodedText
    margin: float
    longer_wins: float  # 1 if the chosen answer is the longer, 0 if the other is, and else a half

    @property
    def tokens(self) -> int:
        """The number of tokens in its two rows."""
        return len(self.chosen.ids) + len(self.rejected.ids)

    @property
    def truncated(self) -> bool:
        """Whether any of its text was cut to fit."""
        return self.chosen.truncated or self.rejected.truncated


@dataclass(frozen=True)
class RewardBatch(Batch):
    """Pairs end to end, each as the row of its chosen answer and then that of its rejected one."""

    inputs: ModelInput
    margins: Tensor  # [pairs]
    longer_wins: Tensor  # [pairs]
    truncated: Tensor


class Reward(
    AlignObjective[RewardRecord, Example, RewardBatch], HeadObjective[RewardRecord, Example, RewardBatch]
):
    """Trains a model to score the chosen answer to a prompt above the rejected one."""

    task = REWARD_MODELLING
    default_batch_size = 16
    max_epochs = 2  # a reward model soon learns its pairs by heart
    best_by = "accuracy"
    baseline_name = "preferring the longer answer"
    declared_metrics = (*HeadObjective.declared_metrics, Metric("margin", "neither"))
    progress_metrics = ("loss", "accuracy")
    fixed_options = (*AlignObjective.fixed_options, "margin_column")

    class Options(ChatOptions):
        center_weight: NonNegativeFloat = 0.0
        """The weight of the square of a pair's summed rewards, which centres them on zero. 0.01 is usual."""
        margin_column: str | list[str] | None = None
        """The column that says by how much a row's chosen answer should win. Default: `margin`, if the table
        has one. [] reads none."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = self.build_network(["score"])
        self._left_out = Counter[str]()  # the pairs of all the splits, by the reason

    @classmethod
    def adopt_model_settings(cls, saved: SavedModel, files: RowDatasetBuilder[Any]) -> None:
        """Keep a reward model's own pad token, which decides at which token its head reads a row."""
        super().adopt_model_settings(saved, files)
        assert isinstance(files, RewardDatasetBuilder)
        task = read_task_config(saved.config())
        files.pad_id = read_pad_id(saved.config()) if task and task.yes_or_no else None

    def report_examples(self) -> None:
        for reason, count in self._left_out.items():
            logger.warning(f"left out {count:,} pair(s) {reason}")

    def examples(self, records: Sequence[RewardRecord], training: bool) -> list[Example]:
        """Encode each pair, but for those that the model could not tell apart by what was judged."""
        tokenizer, causal, limit = self.tokenizer, self.setup.architecture.causal, self.setup.seq_len
        chats = bool(tokenizer.settings.get(TUNED_ON_CHAT))  # an encoder reads even messages without one
        encoder, examples = WholeEncoder(tokenizer, causal, chats, limit, tokenizer.special_id("pad")), []
        for record in with_progress(records):
            with naming_place(record.place):
                chosen, rejected = map(encoder.encode, record.conversations)
            example = Example(chosen, rejected, record.margin, longer_answer_wins(record))
            if causal and example.truncated:
                self._left_out[f"longer than data.seq_len={limit}"] += 1
            elif np.array_equal(chosen.ids, rejected.ids):
                self._left_out["whose answers are the same tokens, as far as the model reads them"] += 1
            else:
                examples.append(example)
        return examples

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> RewardBatch:
        return RewardBatch(
            counts={"loss": len(examples)},
            tokens=sum(example.tokens for example in examples),
            inputs=self._inputs([row for each in examples for row in (each.chosen, each.rejected)]),
            margins=torch.tensor([example.margin for example in examples]),
            longer_wins=torch.tensor([example.longer_wins for example in examples]),
            truncated=count_truncated(examples),
        )

    def _inputs(self, rows: Sequence[EncodedText]) -> ModelInput:
        """Batch the rows, with what several begin with held once where the model allows that."""
        ids, causal = [row.ids.astype(np.int64) for row in rows], self.setup.architecture.causal
        shared = causal and self.shares_prefixes and share_prefixes(ids)
        if not shared:
            return collate_rows(rows, causal)
        layout, places = shared
        tokens = np.concatenate(ids)[np.unique(places, return_index=True)[1]]
        lasts = places[np.cumsum(list(map(len, ids))) - 1]
        return ModelInput(layout, torch.from_numpy(tokens), output_positions=torch.from_numpy(lasts))

    def forward(self, batch: RewardBatch, carried: Tensors) -> Output:
        chosen, rejected = self.model.scores(batch.inputs).float().view(-1, 2).unbind(dim=1)
        ahead = chosen - rejected
        losses = self.options.center_weight * (chosen + rejected).square() - F.logsigmoid(
            ahead - batch.margins
        )
        right = accuracy_tally((ahead.sign() + 1) / 2)
        return Output(
            {"loss": losses.sum()}, {"right": right, "margin": ahead.sum(), "truncated": batch.truncated}
        )

    def baseline_output(self, batch: RewardBatch) -> Output:
        """Prefer the answer with more characters, as raters tend to. That gives no scores, and so no loss."""
        return Output({}, {"right": accuracy_tally(batch.longer_wins), "truncated": batch.truncated})

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        chosen, rejected = (decoded(self.tokenizer, torch.from_numpy(row.ids)) for row in example[:2])
        pieces = [Piece(chosen), Piece("", "the chosen answer"), Piece(f"\n{rejected}")]
        return Illustration(
            pieces, "Each answer is read with the prompt, and the chosen one is to score higher."
        )
