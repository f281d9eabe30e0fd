"""Speech recognition: CTC on a speech encoder, or Whisper's cross-entropy on the transcript's tokens.

`Transcribe` has what the two share, and a recipe's model decides which of its subclasses trains it. Held-out
recordings are also scored on the transcripts that the model writes.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.config.fields import Fraction
from etude.config.recipes import Recipe
from etude.config.schema import BACKEND_FAMILY, Config, ObjectiveConfig
from etude.data.audio.clips import Clip
from etude.data.audio.dataset import AudioRecord
from etude.data.audio.decoding import import_speech_library
from etude.data.collate import collate_targets
from etude.data.sampler import Splits
from etude.hf.pretrained import Pretrained
from etude.model.backbone import ModelInput
from etude.model.config import CTC, SPEECH_DECODER
from etude.model.encoder_decoder import EncoderDecoderInput
from etude.model.heads import WaveEncoder
from etude.objectives.audio import AudioReader, audio_columns, audio_defaults
from etude.objectives.base import Batch, BatchT, HeldOutScores, Output, Precision, Tensors
from etude.objectives.finetune.base import BUCKETED_BATCHES, HeadObjective
from etude.objectives.finetune.seq2seq import set_generation
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.setup import Setup
from etude.tasks import ctc, whisper
from etude.tasks.replicas import map_batches
from etude.tasks.transcription import CTC_TRANSCRIPTION, WHISPER_TRANSCRIPTION, tally_errors, transcribe
from etude.utils.logging import logger
from etude.utils.rng import Stream

_MASKED_SPAN = 10  # frames
_CLIPS_FOR_LANGUAGE = 16


class Example(NamedTuple):
    """A recording with its transcript."""

    clip: Clip
    text: str
    targets: list[int]
    tokens: int  # the frames that the model reads
    truncated: bool = False  # never, since a part of a recording would not say its text


class Transcribe(HeadObjective[AudioRecord, Example, BatchT]):
    """What CTC and Whisper share: their rows, and how their transcripts are scored."""

    task = CTC_TRANSCRIPTION
    model: Any
    default_batch_size = 16
    default_seq_len = 3500
    best_by = "wer"
    predicts = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        import_speech_library("jiwer")  # now, and not at the first validation

    def build_network(self, labels: Sequence[str], **details: Any) -> Any:
        return super().build_network(labels, **details, **audio_columns(self.setup.config))

    @abstractmethod
    def encode(self, clip: Clip, text: str) -> Example | str:
        """Return a row's example, or why it cannot be one, in words that follow "recordings"."""

    @abstractmethod
    def spell(self, target: int) -> str:
        """Return the text of one of an example's targets."""

    def examples(self, records: Sequence[AudioRecord], training: bool) -> list[Example]:
        encoded = [self.encode(*record) for record in records]
        for reason, count in Counter(each for each in encoded if isinstance(each, str)).items():
            first = records[encoded.index(reason)].clip.file.name
            logger.warning(f"left out {count:,} of {len(records):,} recordings {reason}, such as {first}")
        return [each for each in encoded if isinstance(each, Example)]

    def score_held_out(self, examples: Sequence[Example]) -> HeldOutScores:
        """Transcribe each recording as `etude predict` would, and count the errors."""
        texts = transcribe(self.model, self.tokenizer, [example.clip for example in examples])
        tallies = tally_errors(texts, [example.text for example in examples])
        answers = [
            {"audio": example.clip.file.name, "text": example.text, "prediction": text}
            for example, text in zip(examples, texts, strict=True)
        ]
        return HeldOutScores({name: torch.from_numpy(each) for name, each in tallies.items()}, answers)

    def metrics(self, means: Any, tallies: Tensors) -> dict[str, float]:
        return self.task.metrics(tallies, self.model.task)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        heard = Piece(f"[{example.clip.info.seconds:.1f} seconds of {example.clip.file.name}] ")
        pieces = [heard, *(Piece(each, each) for each in map(self.spell, example.targets))]
        return Illustration(pieces, "The model hears the recording, and writes the marked text.")


@dataclass(frozen=True)
class CtcBatch(Batch):
    """Recordings end to end, with the characters that each says."""

    inputs: ModelInput
    frames: list[int]
    targets: list[list[int]]


class TranscribeCtc(Transcribe[CtcBatch]):
    """Trains a speech encoder to give each frame a character or a blank."""

    bucketed_batches = BUCKETED_BATCHES
    prepares = True

    class Options(ObjectiveConfig):
        mask_probability: Fraction = 0.05
        """The share of frames to hide in training, in spans of ten (SpecAugment; Park et al., 2019)."""

    @classmethod
    def recipe_defaults(cls, recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
        """Choose the other objective for a Whisper model."""
        name = recipe.config().model.pretrained
        is_whisper = name and model_of(name).saved_architecture.body == SPEECH_DECODER
        return {"objective.name": "transcribe_whisper"} if is_whisper else {}

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {} if config.model.pretrained else audio_defaults() | {"optim.lr": 1e-3}

    @classmethod
    def step_budget(cls, config: Config) -> tuple[int, int]:
        """A new head writes only blanks for hundreds of steps, and a small encoder then learns slowly."""
        return (1500, 30) if config.model.family == BACKEND_FAMILY else (5000, 100)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        saved = setup.saved_task.labels if setup.saved_task and setup.saved_task.kind == CTC else ()
        self.labels = ctc.choose_labels((record.target for record in self.records.train), saved)
        self._indices = {label: at for at, label in enumerate(self.labels)}
        self._blank = ctc.find_blank(self.labels)
        self.model = self.build_network(self.labels)
        self._audio = None if isinstance(self.model, WaveEncoder) else AudioReader(setup)

    def splits(self) -> Splits[Example]:
        if self._audio:
            self._audio.prepare()
        return super().splits()

    def spell(self, target: int) -> str:
        return self.labels[target]

    def encode(self, clip: Clip, text: str) -> Example | str:
        # Only a held-out text has a character that the head lacks. Its loss leaves that out.
        targets = [self._indices[each] for each in ctc.spell(text, self.labels) if each in self._indices]
        frames = ctc.count_frames(self.model, clip)
        if frames > self.setup.seq_len:
            return f"of more than data.seq_len={self.setup.seq_len} frames"
        if frames < ctc.count_needed_frames(targets):
            return "that are too short for their text, with fewer frames than it has characters"
        return Example(clip, text, targets, frames)

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> CtcBatch:
        frames, targets = [each.tokens for each in examples], [each.targets for each in examples]
        masked = np.concatenate(list(map(self._draw_mask, frames, streams))) if self.training else None
        reader = self._audio.reader() if self._audio else None
        inputs = ctc.collate_audio(self.model, [example.clip for example in examples], reader, masked)
        return CtcBatch({"loss": sum(map(len, targets))}, sum(frames), inputs, frames, targets)

    def _draw_mask(self, frames: int, stream: Stream) -> NDArray[np.bool_]:
        starts = stream.fork("mask").generator().random(frames) < self.options.mask_probability / _MASKED_SPAN
        return np.convolve(starts, np.ones(_MASKED_SPAN))[:frames] > 0

    def forward(self, batch: CtcBatch, carried: Tensors) -> Output:
        logits = self.model.scores(batch.inputs)
        return Output(
            {"loss": ctc.ctc_loss(logits, batch.inputs.layout, batch.frames, batch.targets, self._blank)}
        )


@dataclass(frozen=True)
class WhisperBatch(Batch):
    """Windows of audio, with their transcripts after the tokens that set the task."""

    inputs: EncoderDecoderInput
    targets: Tensor  # [output positions]


class TranscribeWhisper(Transcribe[WhisperBatch]):
    """Fine-tunes Whisper to write transcripts without times, in one language."""

    task = WHISPER_TRANSCRIPTION
    default_steps, min_epochs, max_epochs = 60, 1, 4
    lr_factors = 0.3, 5.0  # with more, it forgets what the new recordings do not say
    fixed_options = ("language",)
    calibrates = False

    class Options(ObjectiveConfig):
        language: str | None = None
        """The recordings' language, such as de or german. Default: the one that the starting model was tuned
        for, or else the one that it hears in a sample of them."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = self.build_network(())
        self._start, self._languages = whisper.start_tokens(self.model), whisper.list_languages(self.model)
        named = self.options.language or self.model.generation.get("language")
        self._is_named = bool(named)
        code = whisper.find_language(self.model, named or next(iter(self._languages), "en"))
        if named and not self.options.language:
            logger.info(
                f"Keeping the language {code}, as the model was tuned; objective.language names another"
            )
        self.language: Tensor
        self.register_buffer("language", torch.tensor(self._languages.get(code, 0)))
        encoded = [self._encode_text(record.target) for record in self.records.train]
        self._longest, written = max(map(len, encoded)), {token for tokens in encoded for token in tokens}
        suppressed = self.model.generation.get("suppress_tokens") or ()
        self._suppressed = [token for token in suppressed if token not in written]  # such as quotation marks

    @torch.no_grad()
    def before_run(self, precision: Precision) -> None:
        """Find the language that the model hears in a sample of the training recordings."""
        if self._is_named or not self._languages:
            return
        examples = [example for source in self.splits().sources for example in source]
        clips = [each.clip for each in examples[:: max(1, len(examples) // _CLIPS_FOR_LANGUAGE)]]
        candidates = torch.tensor(list(self._languages.values()))

        def score_languages(some: list[Clip]) -> Tensor:
            source = whisper.collate_spectrograms(self.model, some)
            inputs, _ = collate_targets(source, self._start[:1], [np.zeros(1, np.int64)] * len(some))
            logits = self.model.outputs(inputs.to(self.model.device)).logits()
            return logits.float().cpu()[:, candidates].log_softmax(dim=1).sum(dim=0)

        batches = (clips[at : at + 2] for at in range(0, len(clips), 2))
        log_probs = torch.stack([each for _, each in map_batches(score_languages, batches)])
        best = int(log_probs.sum(dim=0).argmax())
        self.language.fill_(candidates[best])
        logger.info(
            f"The recordings sound like {list(self._languages)[best]}; objective.language names another"
        )

    def calibrate(self, tallies: Tensors) -> None:
        """Do nothing, since the language is chosen before the run."""

    def apply_calibration(self) -> None:
        """Have the model generate in the run's language."""
        codes = [code for code, token in self._languages.items() if token == int(self.language)]
        task = {"language": codes[0], "task": "transcribe"} if codes else {}
        # A window to transcribe later may hold more than any that it was trained on.
        longest = max(self._longest, self.model.target_context)
        set_generation(self.model, longest, suppress_tokens=self._suppressed, forced_decoder_ids=None, **task)

    def spell(self, target: int) -> str:
        return decoded(self.tokenizer, torch.tensor([target]))

    def _encode_text(self, text: str) -> list[int]:
        """Return a transcript's tokens and its end.

        Whisper writes a space before its first word, but may not begin with a space alone, as Chinese would.
        """
        spaced, plain, space = self.tokenizer.encode_pieces([f" {text}", text, " "])
        return [*(plain if spaced[:1] == space else spaced), self.tokenizer.end_id]

    def encode(self, clip: Clip, text: str) -> Example | str:
        targets, frames = self._encode_text(text), self.setup.architecture.context
        if clip.info.resampled > frames * whisper.SAMPLES_PER_FRAME:
            return (
                f"of more than the {frames * whisper.SAMPLES_PER_FRAME / 16000:g} seconds that Whisper hears"
            )
        if len(self._start) + len(targets) > self.model.target_context:
            return f"whose text has more than the {self.model.target_context} tokens that Whisper writes"
        return Example(clip, text, targets, frames)

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> WhisperBatch:
        source = whisper.collate_spectrograms(self.model, [example.clip for example in examples])
        inputs, targets = collate_targets(source, self._start, [np.array(each.targets) for each in examples])
        return WhisperBatch({"loss": len(targets)}, sum(each.tokens for each in examples), inputs, targets)

    def forward(self, batch: WhisperBatch, carried: Tensors) -> Output:
        inputs = batch.inputs
        if self._languages:
            is_language = inputs.layout.positions == whisper.LANGUAGE_PLACE
            inputs = replace(inputs, tokens=torch.where(is_language, self.language, inputs.tokens))
        return Output({"loss": self.model.outputs(inputs).loss(batch.targets).total})

    def score_held_out(self, examples: Sequence[Example]) -> HeldOutScores:
        self.apply_calibration()
        return super().score_held_out(examples)
