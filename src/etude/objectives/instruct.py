"""Learning to answer: the mean cross-entropy of the answers' tokens, and of the token that ends each.

The prompts are read but not predicted. An infilling model writes its answer into one long blank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.config.schema import ObjectiveConfig
from etude.data.chat import Chat
from etude.data.dialogue_files import Dialogue, DialogueFiles
from etude.data.dialogues import as_plain_prompt
from etude.data.infilling import Marks
from etude.errors import ConfigError, DataError
from etude.evaluation.perplexity import perplexity_of
from etude.model.inputs import ScoredInputs
from etude.model.layout import Layout
from etude.model.networks import CausalLM, InfillingLM
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.illustration import Illustration, pieces_of
from etude.objectives.setup import Setup
from etude.objectives.tasks import TaskObjective, truncated_among, truncation_figures
from etude.randomness import Stream


class Example(NamedTuple):
    ids: NDArray[np.int32]
    scored: NDArray[np.bool_]
    truncated: bool

    @property
    def tokens(self) -> int:
        return len(self.ids) - 1


@dataclass(frozen=True)
class InstructBatch(Batch):
    inputs: ScoredInputs
    truncated: Tensor


class Instruct(TaskObjective[Dialogue, Example, InstructBatch]):
    Files = DialogueFiles
    longest = 2048
    usual_batch_size = 8
    usual_steps = 100

    class Options(ObjectiveConfig):
        chat: bool | None = None
        """Write rows with the tokenizer's chat template. Default: on for messages; off for a prompt
        and a completion, which are joined as they are."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.chats = setup.options.chat
        self.marks = Marks.of(self.tokenizer) if setup.architecture.span_positions else None
        if self.marks and self.chats:
            raise ConfigError("An infilling model learns from prompts and completions, and cannot chat.")
        self.model = setup.main_network(InfillingLM if self.marks else CausalLM)

    def examples(self, records: Sequence[Dialogue], training: bool) -> list[Example]:
        examples, kept = [], self.setup.seq_len + (0 if self.marks else 1)
        for record in records:
            ids, scored = self._encode(record)
            if any(scored[1:kept]):
                examples.append(
                    Example(np.array(ids[:kept], np.int32), np.array(scored[:kept]), len(ids) > kept)
                )
        if 0 < len(examples) < len(records):
            self.setup.observer.warn(
                f"left out {len(records) - len(examples):,} row(s) "
                f"whose prompt fills data.seq_len={self.setup.seq_len}"
            )
        return examples

    def _encode(self, record: Dialogue) -> tuple[list[int], list[bool]]:
        if self.chats:
            try:
                return self._chat.example(record.messages)
            except DataError as error:
                raise DataError(f"{record.place}: {error}") from None
        # Apart, since that is how a prompt reaches the model afterwards.
        prompt, completion = as_plain_prompt(record.messages[:-1]), record.messages[-1]["content"]
        head = self.tokenizer.encode(prompt)[: -1 if self.marks else None] or [self.tokenizer.start_id]
        tail = [*self.tokenizer.encode_pieces([completion], [False])[0], self.tokenizer.end_id]
        return head + tail, [False] * len(head) + [True] * len(tail)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.tokenizer)

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> InstructBatch:
        inputs = self._inputs(examples)
        return InstructBatch(
            counts={"loss": len(inputs.targets)},
            tokens=len(inputs.tokens),
            inputs=inputs,
            truncated=truncated_among(examples),
        )

    def _inputs(self, examples: Sequence[Example]) -> ScoredInputs:
        if self.marks:
            return ScoredInputs.of(
                [self.marks.continuing(each.ids.tolist(), int(each.scored.sum())) for each in examples]
            )
        scored = np.flatnonzero(np.concatenate([example.scored[1:] for example in examples]))
        tokens = np.concatenate([example.ids[:-1] for example in examples], dtype=np.int64)
        following = np.concatenate([example.ids[1:] for example in examples], dtype=np.int64)
        layout = Layout.of([example.tokens for example in examples], causal=True)
        return ScoredInputs(layout, *map(torch.from_numpy, (tokens, scored, following[scored])))

    def forward(self, batch: InstructBatch, carried: Tensors) -> Output:
        inputs = batch.inputs
        loss = self.model.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored)
        return Output({"loss": loss.total}, {"truncated": batch.truncated})

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return {"perplexity": perplexity_of(means["loss"])} | truncation_figures(tallies)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        pieces = pieces_of(self.tokenizer, self.collate([example], [stream]).inputs)
        return Illustration(pieces, "The model learns to write the marked answer, and only reads the rest.")
