"""Text to text with an encoder-decoder.

The decoder reads the target after its start token, and the loss is the mean cross-entropy of the target's
tokens and its end token. Held-out rows are also scored on the text that the model generates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from etude.config.schema import ObjectiveConfig
from etude.data.collate import collate_rows, collate_targets
from etude.data.io.columns import to_name_list
from etude.data.labelled.sources import Translation
from etude.data.text.encode import EncodedText
from etude.hf.download import GENERATION_FILE
from etude.model.encoder_decoder import EncoderDecoder, EncoderDecoderInput
from etude.objectives.base import Batch, HeldOutScores, Output, Tensors
from etude.objectives.finetune.base import BUCKETED_BATCHES, HeadObjective, count_truncated
from etude.objectives.illustration import Illustration, Piece, decoded, token_pieces
from etude.objectives.setup import Setup
from etude.tasks.seq2seq import TEXT_TO_TEXT, choose_prefix, encode_sources, encode_targets, write_targets
from etude.tasks.text_metrics import text_tallies
from etude.utils.logging import logger
from etude.utils.rng import Stream

_USUAL_BEAMS = 4
_SAMPLED_TARGETS = 2000
_LENGTH_FIELDS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens")


class Example(NamedTuple):
    """A source and its first target, as tokens."""

    source: EncodedText
    target: EncodedText
    row: Translation

    @property
    def tokens(self) -> int:
        """The number of tokens that the encoder and the decoder read."""
        return len(self.source.ids) + len(self.target.ids)

    @property
    def truncated(self) -> bool:
        """Whether either was cut to fit."""
        return self.source.truncated or self.target.truncated


@dataclass(frozen=True)
class Seq2SeqBatch(Batch):
    """Sources with their targets."""

    inputs: EncoderDecoderInput
    targets: Tensor  # [output positions]
    truncated: Tensor


def set_generation(network: EncoderDecoder, longest: int, **fields: Any) -> None:
    """Change how the run's model generates, here and in its exports, to suit targets of `longest` tokens.

    The starting model's lengths were for other targets: a summariser's would not let a short answer end.
    """
    kept = {name: value for name, value in network.generation.items() if name not in _LENGTH_FIELDS}
    kept.pop("_from_model_config", None)  # with which `transformers` would rebuild it from config.json
    limit = min(network.target_context, max(32, 2 * longest))
    network.generation = kept | {"decoder_start_token_id": network.start_id, "max_length": limit} | fields
    assert network.inheritance is not None
    inherited = network.inheritance.inherited
    network.inheritance.inherited = replace(
        inherited, files={**inherited.files, GENERATION_FILE: network.generation}
    )


class Seq2Seq(HeadObjective[Translation, Example, Seq2SeqBatch]):
    """Trains an encoder-decoder to write each source's target."""

    task = TEXT_TO_TEXT
    model: Any
    default_batch_size = 16
    default_steps = 150
    bucketed_batches = BUCKETED_BATCHES
    predicts = True
    fixed_options = ("prefix",)
    lr_factors = 4.0, 15.0

    class Options(ObjectiveConfig):
        prefix: str | None = None
        """A text to put before each source, such as "summarize: ". The model remembers it. Default: the
        starting model's own, or the one that a T5 model lists for columns of these names."""
        beams: PositiveInt | None = None
        """The width of the beam search, in validation and in the export. Default: the model's, or 4."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = self.build_network((), prefix=self._choose_prefix())
        rows = self.records.train
        some = [row.targets[0] for row in rows[:: max(1, len(rows) // _SAMPLED_TARGETS)]]
        longest = max(len(each.ids) for each in encode_targets(self.tokenizer, some, setup.seq_len))
        beams = self.options.beams or self.model.generation.get("num_beams") or _USUAL_BEAMS
        set_generation(self.model, longest, num_beams=beams, do_sample=False)

    def _choose_prefix(self) -> str:
        data, pretrained = self.setup.config.data, self.setup.pretrained
        if self.options.prefix is not None or pretrained is None:
            return self.options.prefix or ""
        source, target = (to_name_list(each)[0] for each in (data.text_column, data.label_column))
        return choose_prefix(pretrained.config, self.setup.saved_task, source, target, "objective.prefix")

    def examples(self, records: Sequence[Translation], training: bool) -> list[Example]:
        tokenizer, seq_len = self.tokenizer, self.setup.seq_len
        sources = encode_sources(tokenizer, [row.source for row in records], self.model.task.prefix, seq_len)
        targets = encode_targets(tokenizer, [row.targets[0] for row in records], seq_len)
        unknown = tokenizer.special_id("unk")
        unspelled = sum(unknown in each.ids for each in targets) if training else 0
        if unspelled:
            logger.warning(
                f"{unspelled:,} of {len(targets):,} targets have characters that the tokenizer lacks, "
                "which the model can never write. Add them with tokenizer.add_tokens"
            )
        return list(map(Example, sources, targets, records))

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> Seq2SeqBatch:
        source = collate_rows([example.source for example in examples], causal=False)
        inputs, targets = collate_targets(
            source, [self.model.start_id], [each.target.ids for each in examples]
        )
        tokens = sum(example.tokens for example in examples)
        return Seq2SeqBatch({"loss": len(targets)}, tokens, inputs, targets, count_truncated(examples))

    def forward(self, batch: Seq2SeqBatch, carried: Tensors) -> Output:
        loss = self.model.outputs(batch.inputs).loss(batch.targets)
        return Output({"loss": loss.total}, {"truncated": batch.truncated})

    def score_held_out(self, examples: Sequence[Example]) -> HeldOutScores:
        """Generate each source's target, and score that against all of the row's."""
        written = write_targets(self.model, self.tokenizer, [example.source for example in examples])
        tallies = text_tallies([each.text for each in written], [example.row.targets for example in examples])
        answers = [
            {"source": example.row.source, "target": example.row.targets[0], "prediction": each.text}
            for example, each in zip(examples, written, strict=True)
        ]
        return HeldOutScores({name: torch.from_numpy(each) for name, each in tallies.items()}, answers)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        batch = self.collate([example], [stream])
        target = token_pieces(self.tokenizer, batch.inputs.tokens, None, batch.targets, causal=True)
        source = Piece(decoded(self.tokenizer, batch.inputs.source.tokens) + "\n")
        return Illustration(
            [source, *target], "The encoder reads the first line, and the decoder writes the marked tokens."
        )
