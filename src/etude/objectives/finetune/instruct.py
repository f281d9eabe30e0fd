"""Supervised fine-tuning (SFT): the mean cross-entropy of the answers' tokens, end tokens included.

The prompts are read but not predicted. An infilling model writes its answer into one long blank.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.config.schema import Config
from etude.config.settings import Settings
from etude.data.chat.dataset import ChatDatasetBuilder, ChatRecord
from etude.data.chat.encode import EncodedChat
from etude.data.chat.template import TUNED_ON_CHAT, ChatTemplate
from etude.data.collate import ScoredInputs
from etude.data.io.rows import naming_place
from etude.data.text.masking import InfillTokens
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError
from etude.evaluation.perplexity import to_perplexity
from etude.hf.import_model import SavedModel
from etude.hf.pretrained import Pretrained
from etude.model.networks import CausalLM, InfillingLM
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.finetune.base import count_truncated, truncation_metrics
from etude.objectives.finetune.chat import ChatObjective, with_progress
from etude.objectives.illustration import Illustration, scored_pieces
from etude.objectives.setup import Setup
from etude.objectives.unigram import Unigram
from etude.utils.logging import logger
from etude.utils.rng import Stream

_NEGLIGIBLE = 0.05  # of the median norm of an embedding's rows
_ROWS_AT_ONCE = 4096


class Example(NamedTuple):
    """A sequence of token ids, and which of them are targets."""

    ids: NDArray[np.int32]
    scored: NDArray[np.bool_]
    truncated: bool

    @classmethod
    def cut(cls, encoded: EncodedChat, answers: int, limit: int) -> list["Example"]:
        """Cut to `limit` tokens the sequences of a conversation, which has so many `answers` in all."""
        last = len(encoded.sequences) - 1 if encoded.answers < answers else None
        return [
            cls(np.array(ids[:limit], np.int32), np.array(scored[:limit]), len(ids) > limit or index == last)
            for index, (ids, scored) in enumerate(encoded.sequences)
        ]

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads for this example."""
        return len(self.ids) - 1


@dataclass(frozen=True)
class InstructBatch(Batch):
    """Sequences end to end, with their answers' tokens as targets."""

    inputs: ScoredInputs
    truncated: Tensor


class Instruct(ChatObjective[ChatRecord, Example, InstructBatch]):
    """Trains a language model to answer, on chats or on prompts and completions."""

    Files = ChatDatasetBuilder
    baseline_name = Unigram.description

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.marks = InfillTokens.of(self.tokenizer) if setup.architecture.span_positions else None
        if self.marks and self.chats:
            raise ConfigError("An infilling model learns from prompts and completions, and cannot chat.")
        self.model = setup.main_network(InfillingLM if self.marks else CausalLM)
        self._counts = Counter[str]()  # what `examples` has met, over all the splits

    def report_examples(self) -> None:
        counts = self._counts
        fills = f"whose prompt fills data.seq_len={self.setup.seq_len}"
        if counts["rows left out"]:
            logger.warning(f"left out {counts['rows left out']:,} row(s) {fills}")
        if counts["answers left out"]:
            logger.warning(f"left out {counts['answers left out']:,} later answer(s) {fills}")
        if counts["unknown"]:
            logger.warning(
                f"{counts['unknown']:,} row(s) have characters that the tokenizer lacks, which the model "
                f"reads and learns as {self.tokenizer.special_token('unk')}"
            )
        if self.chats:
            logger.info(
                f"Checked {counts['rows']:,} rows against the chat template: it leaves out no part of them, "
                f"and each of {counts['answers']:,} answers follows its inference prompt token for token, "
                f"in {counts['sequences']:,} sequences"
            )

    def examples(self, records: Sequence[ChatRecord], training: bool) -> list[Example]:
        """Encode each row as one example, or as several if one sequence cannot hold all of its turns."""
        examples, limit = [], self.setup.seq_len + (0 if self.marks else 1)
        unknown = self.tokenizer.special_id("unk")
        unknown = None if unknown in self.tokenizer.stop_ids + self.tokenizer.affixes[0] else unknown
        for record in with_progress(records):
            with naming_place(record.place):
                encoded = self.encoder.encode(record.conversation, limit)
            sequences, answers = encoded
            examples += Example.cut(encoded, len(record.conversation.answers), limit)
            left_out = len(record.conversation.answers) - answers
            self._counts.update(
                {"rows": 1, "answers": answers, "sequences": len(sequences), "answers left out": left_out}
                if sequences
                else {"rows left out": 1}
            )
            self._counts["unknown"] += unknown is not None and any(unknown in ids for ids, _ in sequences)
        return examples

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> InstructBatch:
        inputs = self._inputs(examples)
        counts = {"loss": len(inputs.targets)}
        tokens = len(inputs.tokens) if self.marks else sum(example.tokens for example in examples)
        return InstructBatch(counts, tokens, inputs, count_truncated(examples))

    def _inputs(self, examples: Sequence[Example]) -> ScoredInputs:
        if self.marks:
            build = self.marks.build_continuation
            return ScoredInputs.of([build(each.ids.tolist(), int(each.scored.sum())) for each in examples])
        ids, scored, _ = zip(*examples, strict=True)
        return ScoredInputs.causal(ids, scored, self.shares_prefixes)

    def forward(self, batch: InstructBatch, carried: Tensors) -> Output:
        inputs = batch.inputs
        loss = self.model.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored)
        return Output({"loss": loss.total}, {"truncated": batch.truncated})

    def baseline_output(self, batch: InstructBatch) -> Output | None:
        """Score a unigram model on the answers' tokens."""
        loss = self._unigram.loss(batch.inputs.targets)
        return Output({"loss": loss.total}, {"truncated": batch.truncated})

    @cached_property
    def _unigram(self) -> Unigram:
        examples = (example for source in self.splits().sources for example in source)
        return Unigram.of_tokens((each.ids[each.scored] for each in examples), self.tokenizer.vocab_size)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return {"perplexity": to_perplexity(means["loss"])} | truncation_metrics(tallies)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        pieces = scored_pieces(self.tokenizer, self.collate([example], [stream]).inputs)
        return Illustration(pieces, "The model learns to write the marked answer, and only reads the rest.")


def train_tokens_defaults(config: Config, tokenizer: Tokenizer, saved: SavedModel) -> Settings:
    """Return `model.train_tokens` for a new run: the tokens that it needs and its model never learned.

    With the embeddings frozen, a model cannot learn to write such a token, and if that token ends a turn, no
    answer stops. The setting is stored, since a resumed run does not open its base model.
    """
    model = config.model
    if (model.lora.rank is None and model.freeze is None) or model.train_tokens is not None:
        return {}
    rows = Pretrained(saved.config(), model).saved_architecture.vocab_size
    if config.tokenizer.add_tokens or tokenizer.vocab_size > rows:
        return {}  # the embeddings grow, and train whole
    try:
        saved_tokenizer = saved.tokenizer()
    except ModelError:  # a folder of weights alone
        saved_tokenizer = tokenizer
    # Another tokenizer may have more tokens, which fit in rows that only padded the embeddings.
    new_ids = range(saved_tokenizer.vocab_size, tokenizer.vocab_size)
    tokens = [tokenizer.backend.id_to_token(id_) for id_ in new_ids]
    if TUNED_ON_CHAT in tokenizer.settings and not _can_end(tokenizer.end_id, saved_tokenizer, saved, rows):
        tokens.append(tokenizer.backend.id_to_token(tokenizer.end_id))
        if tokenizer.settings[TUNED_ON_CHAT]:
            tokens += ChatTemplate(tokenizer).control_tokens
    return {"model.train_tokens": list(dict.fromkeys(filter(None, tokens)))} if tokens else {}


def _can_end(end_id: int, tokenizer: Tokenizer, saved: SavedModel, rows: int) -> bool:
    """Return whether the saved model stops at this token by its settings, and has learned it."""
    if end_id not in tokenizer.stop_ids:
        return False
    embeddings = (
        tensor for tensor in saved.tensors().values() if len(tensor.shape) == 2 and tensor.shape[0] == rows
    )
    return not any(_is_untrained(embedding.read(), end_id) for embedding in embeddings)


def _is_untrained(embedding: Tensor, id_: int) -> bool:
    """Return whether no text reached this token.

    Such rows decay to zero, or all get the same gradient and so end up alike.
    """
    row, lengths, distances = embedding[id_].float(), [], []
    for part in embedding.split(_ROWS_AT_ONCE):
        lengths.append(part.float().norm(dim=1))
        distances.append((part.float() - row).norm(dim=1))
    nearest_other = torch.cat(distances).kthvalue(2).values
    return bool(torch.minimum(row.norm(), nearest_other) <= _NEGLIGIBLE * torch.cat(lengths).median())
