"""Direct preference optimization (Rafailov et al., 2023), with the losses of IPO and SimPO.

The reference is the model as the run finds it. So its log-probabilities are computed by the live model before
the first step, and every checkpoint holds them. No second model is ever loaded.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from etude.config.fields import NonNegative, Positive
from etude.config.schema import Config
from etude.data.chat.messages import Conversation
from etude.data.chat.preferences import PreferenceDatasetBuilder, PreferenceRecord
from etude.data.collate import ScoredInputs
from etude.data.io.cache import Cache
from etude.data.io.rows import naming_place
from etude.data.sampler import Splits
from etude.errors import ConfigError
from etude.model.lora import base_parameters, without_lora
from etude.objectives.align.base import AlignObjective, token_log_probs
from etude.objectives.base import Batch, Output, Precision, Tensors
from etude.objectives.finetune.base import count_truncated, truncation_metrics
from etude.objectives.finetune.chat import ChatOptions, with_progress
from etude.objectives.finetune.instruct import Example
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.setup import Setup
from etude.objectives.stored import StoredOutputs
from etude.tasks.base import join_batches, map_by_length
from etude.tasks.replicas import gather_ranks
from etude.tasks.reward import longer_answer_wins
from etude.utils.files import value_digest
from etude.utils.fingerprints import fingerprints
from etude.utils.logging import logger, report_progress
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

_MEANS = ("accuracy", "margin", "chosen_log_prob", "rejected_log_prob")  # over pairs
_TIE = 1e-3  # nats: a smaller difference, as before the first step, is only rounding


class Pair(NamedTuple):
    """The sequences that teach a chosen answer, and those of the rejected one. Most answers take one."""

    sides: tuple[Sequence[Example], Sequence[Example]]
    number: int  # its row in the reference's log-probabilities
    longer_wins: float  # what it adds to the accuracy of preferring the longer answer

    @property
    def tokens(self) -> int:
        """The number of tokens in both sides, each with its prompt."""
        return sum(each.tokens for each in chain(*self.sides))

    @property
    def truncated(self) -> bool:
        """Whether either answer was cut to fit."""
        return any(each.truncated for each in chain(*self.sides))


@dataclass(frozen=True)
class PairBatch(Batch):
    """The sequences of some pairs end to end, with their answers' tokens as targets."""

    inputs: ScoredInputs
    slots: Tensor  # [targets]: where each is in a padded view of [pairs, 2, width]
    width: int
    lengths: Tensor  # [pairs, 2]: the targets of the chosen answer, and of the rejected one
    numbers: Tensor  # [pairs]
    longer_wins: Tensor  # [pairs]
    truncated: Tensor


class Dpo(AlignObjective[PreferenceRecord, Pair, PairBatch]):
    """Trains a language model to prefer the chosen answers more than it did at the start."""

    Files = PreferenceDatasetBuilder
    fixed_options = (*AlignObjective.fixed_options, "loss", "chat", "extra_column")
    fixed_data = True
    lr_factors = 0.1, 1.5  # with more, the chosen answers lose their probability too
    baseline_name = "preferring the longer answer"
    progress_metrics = ("loss", "accuracy")
    declared_metrics = (
        *AlignObjective.declared_metrics,
        Metric("margin", "higher"),
        Metric("chosen_log_prob", "higher"),
        Metric("rejected_log_prob", "lower"),
    )
    reference: Tensor  # [pairs of all splits, 2]

    class Options(ChatOptions):
        loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
        """DPO's own loss; IPO's, which aims at a fixed margin; or SimPO's, which needs no reference."""
        beta: Positive | None = None
        """The scale of the margin between two answers. A higher one keeps the model nearer to its start.
        Default: 0.1, or for simpo 2."""
        gamma: NonNegative = 0.5
        """For simpo, the margin that the chosen answer should win by."""
        label_smoothing: float = Field(0.0, ge=0, lt=0.5)
        """The share of pairs that are taken to be labelled the wrong way round."""
        sft_weight: NonNegative = 0.0
        """The weight of the chosen answers' ordinary loss, which keeps their probability from falling."""

        def unused(self) -> dict[str, str]:
            unused = {} if self.loss == "simpo" else {"gamma": "for objective.loss=simpo"}
            return unused | ({"label_smoothing": "not for objective.loss=ipo"} if self.loss == "ipo" else {})

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if len({phase.config.data.seq_len for phase in setup.phases}) > 1:
            raise ConfigError(
                "dpo computes its reference once, so data.seq_len cannot change between phases."
            )
        self.model = self.causal_network()
        self.term_weights = {"sft_loss": self.options.sft_weight}
        self._pairs: list[Pair] = []  # of all splits, by number
        rows = sum(len(records) for sources in self.records.splits.values() for records in sources.values())
        self.register_buffer("reference", torch.zeros(rows, 2))

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        is_simpo = config.objective.model_dump()["loss"] == "simpo"
        return super().defaults(config) | {"objective.beta": 2.0 if is_simpo else 0.1}

    def examples(self, records: Sequence[PreferenceRecord], training: bool) -> list[Pair]:
        """Encode each row as a pair, unless its answers do not differ within `data.seq_len`."""
        first, limit, left_out = len(self._pairs), self.setup.seq_len + 1, list[str]()
        for record in with_progress(records):
            with naming_place(record.place):
                chosen, rejected = (self._encode(each, limit) for each in record.conversations)
            if chosen and rejected and _describe(chosen) != _describe(rejected):
                self._pairs.append(Pair((chosen, rejected), len(self._pairs), longer_answer_wins(record)))
            else:
                left_out.append(record.place)
        if left_out:
            logger.warning(
                f"left out {len(left_out):,} pair(s) whose answers have no different tokens within "
                f"data.seq_len={self.setup.seq_len}, such as {left_out[0]}"
            )
        return self._pairs[first:]

    def _encode(self, conversation: Conversation, limit: int) -> list[Example]:
        return Example.cut(self.encoder.encode(conversation, limit), len(conversation.answers), limit)

    def before_run(self, precision: Precision) -> None:
        """Fill in the reference's log-probabilities, from the cache if another run has left them there."""
        if self.options.loss == "simpo":
            return
        splits = self.splits()
        cache, key = Cache(self.setup.config.data.cache), self._reference_key(precision)
        stored = StoredOutputs(cache, "references", key, {"log_probs": np.float32}, width=2)
        if "" in gather_ranks("found" if stored.exists else ""):
            found = self._run_reference(splits, precision)
            stored.fill(lambda: [([len(found)], [found])])
        else:
            (found,) = stored.of([0])
        self.reference[: len(found)] = torch.from_numpy(found)

    def _run_reference(self, splits: Splits[Pair], precision: Precision) -> NDArray[np.float32]:
        """Score each pair in the precision in which the model will, so that their rounding is alike."""
        device, results, done = self.reference.device, [], 0
        held_out = [*splits.valid.values(), *splits.test.values()]
        for sources, dtype in zip((splits.sources, held_out), precision, strict=True):
            pairs = list(chain(*sources))

            def run(batch: list[int], pairs: list[Pair] = pairs) -> Tensor:
                return self._log_probs(self.collate([pairs[index] for index in batch], ()).to(device))

            with (
                nullcontext() if self.setup.adapter else without_lora(self.model),  # a new one adds zeros
                torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
            ):
                for batch, own in map_by_length(run, [pair.tokens for pair in pairs], device, progress=False):
                    results.append(([pairs[index].number for index in batch], own))
                    done += len(batch)
                    report_progress("Running the reference", done, len(self._pairs))
        return join_batches(results).numpy()

    def _reference_key(self, precision: Precision) -> list[Any]:
        """Return all that the reference's bits depend on. Every rank must call this."""
        setup, tokens = self.setup, hashlib.sha256()
        for pair in self._pairs:
            tokens.update(repr(list(map(_describe, pair.sides))).encode())
        weights = dict(self.model.named_parameters()) if setup.adapter else base_parameters(self.model)
        model = (
            setup.architecture,
            setup.pretrained and setup.pretrained.config,
            setup.adapter and self.model.lora,
        )
        machine = torch.__version__, self.reference.device.type, torch.get_num_threads(), precision
        layout = setup.config.parallel, self.shares_prefixes, [len(each) for each in self.splits().sources]
        by_rank = gather_ranks(value_digest(repr([fingerprints(weights), model, machine, layout])))
        return [tokens.hexdigest(), by_rank]

    def collate(self, examples: Sequence[Pair], streams: Sequence[Stream]) -> PairBatch:
        sides = [side for pair in examples for side in pair.sides]
        ids, scored, _ = zip(*chain(*sides), strict=True)
        lengths = np.array([sum(int(each.scored.sum()) for each in side) for side in sides])
        slots = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
        counts = {"preference_loss": len(examples), "sft_loss": int(lengths[::2].sum())}
        return PairBatch(
            counts if self.options.sft_weight else {"loss": len(examples)},
            sum(pair.tokens for pair in examples),
            ScoredInputs.causal(ids, scored, self.shares_prefixes),
            torch.from_numpy(slots),
            int(lengths.max()),
            torch.from_numpy(lengths).view(-1, 2),
            torch.tensor([pair.number for pair in examples]),
            torch.tensor([pair.longer_wins for pair in examples]),
            count_truncated(examples),
        )

    def forward(self, batch: PairBatch, carried: Tensors) -> Output:
        options, log_probs = self.options, self._log_probs(batch)
        scores = log_probs if options.loss == "simpo" else log_probs - self.reference[batch.numbers]
        if options.loss != "sigmoid":
            scores = scores / batch.lengths
        lead = scores[:, 0] - scores[:, 1]
        loss = self._pair_losses(lead).sum()
        chosen, rejected = log_probs.sum(dim=0)
        lead = lead.where(lead.abs() >= _TIE, 0)
        tallies = {
            "pairs": torch.ones_like(lead).sum(),
            "accuracy": (lead.sign() + 1).sum() / 2,
            "margin": options.beta * lead.sum(),
            "chosen_log_prob": chosen,
            "rejected_log_prob": rejected,
            "truncated": batch.truncated,
        }
        terms = {"preference_loss": loss, "sft_loss": -chosen} if options.sft_weight else {"loss": loss}
        return Output(terms, tallies)

    def baseline_output(self, batch: PairBatch) -> Output:
        """Prefer the answer with more characters, as raters tend to."""
        wins = batch.longer_wins
        return Output(
            {}, {"pairs": torch.ones_like(wins).sum(), "accuracy": wins.sum(), "truncated": batch.truncated}
        )

    def _log_probs(self, batch: PairBatch) -> Tensor:
        """Return [pairs, 2]: the log-probability of each chosen answer, and of each rejected one."""
        each = token_log_probs(self.model, batch.inputs)
        padded = each.new_zeros(batch.lengths.numel() * batch.width).index_copy(0, batch.slots, each)
        return padded.view(-1, 2, batch.width).sum(dim=2)

    def _pair_losses(self, lead: Tensor) -> Tensor:
        """Return each pair's loss, from how far its chosen answer's score is above the other's."""
        options, wrong = self.options, self.options.label_smoothing
        if options.loss == "ipo":
            return (lead - 1 / (2 * options.beta)).square()
        logits = options.beta * lead - (options.gamma if options.loss == "simpo" else 0)
        return -(1 - wrong) * F.logsigmoid(logits) - wrong * F.logsigmoid(-logits)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        found = {name: float(tallies[name] / tallies["pairs"]) for name in _MEANS if name in tallies}
        return found | truncation_metrics(tallies)

    def illustrate(self, example: Pair, stream: Stream) -> Illustration:
        def text(ids: NDArray[np.int32]) -> str:
            return decoded(self.tokenizer, torch.from_numpy(ids))

        first = example.sides[0][0]
        chosen, rejected = ("".join(text(each.ids[each.scored]) for each in side) for side in example.sides)
        pieces = [
            Piece(text(first.ids[: first.scored.argmax()])),
            Piece(chosen, chosen),
            Piece(f"\n{rejected}"),
        ]
        caption = "The model learns to prefer the marked answer to the one after it, for the same prompt."
        return Illustration(pieces, caption)


def _describe(side: Sequence[Example]) -> list[tuple[bytes, bytes]]:
    return [(each.ids.tobytes(), each.scored.tobytes()) for each in side]
