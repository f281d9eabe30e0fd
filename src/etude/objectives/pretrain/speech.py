"""Masked acoustic modelling: a spectrogram is altered, and the model restores it.

The loss is the mean absolute error over the cells that were chosen. Mockingjay alters spans of time:
Liu et al. (2020), "Mockingjay: Unsupervised Speech Representation Learning with Deep Bidirectional
Transformer Encoders". TERA also zeroes a band of frequencies, and may add noise: Liu et al. (2021), "TERA:
Self-Supervised Learning of Transformer Encoder Representation for Speech".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from etude.config.fields import Count, NonNegative, Probability
from etude.config.schema import Config, ObjectiveConfig
from etude.config.settings import Settings
from etude.data.audio.clips import ClipSlice
from etude.data.audio.dataset import AudioDatasetBuilder, AudioRecord
from etude.data.audio.features import FeatureConfig, Frames, input_features, target_features, unstack_frames
from etude.data.collate import collate_clips
from etude.data.labelled.dataset import RowDataset
from etude.data.sampler import Splits
from etude.errors import ConfigError
from etude.evaluation.result import EvalResult
from etude.hf.families.registry import has_chosen_size
from etude.model.backbone import AudioInput
from etude.model.config import TransformerConfig
from etude.model.heads import AcousticModel
from etude.objectives.audio import AudioReader, Utterance, audio_defaults
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.finetune.base import BUCKETED_BATCHES, TaskObjective
from etude.objectives.illustration import Illustration, Piece
from etude.objectives.setup import Setup
from etude.utils.formatting import format_count
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

_ZEROED, _SUBSTITUTED = 0.8, 0.1  # the spans of the other utterances stay as they are
_QUICK_RUN_FRAMES = 3_000_000  # a few minutes on a CPU
_FRAMES_PER_PARAMETER = 100
_MAX_EPOCHS = 100
_QUICK_BATCH_FRAMES = 1400
_PICTURED_FRAMES = 400
_AVERAGED_UTTERANCES = 64


class Altered(NamedTuple):
    """A spectrogram after masking, with the spans of time and the band of frequencies that were chosen."""

    frames: Frames
    spans: NDArray[np.bool_]  # [frames]: those that were chosen
    hidden: bool  # whether they were changed
    band: slice  # of the bands


@dataclass(frozen=True)
class SpectrogramMasker:
    """Alters a spectrogram in spans of time and in one band of frequencies."""

    features: FeatureConfig
    time_share: float
    span_widths: tuple[int, int]  # the least and the most
    span_spacing: float  # in widths; 0 lets spans overlap
    widest_band: int

    def __call__(self, clean: Frames, random: np.random.Generator) -> Altered:
        frames, spans, hidden = clean.copy(), np.zeros(len(clean), np.bool_), False
        if self.time_share:
            # A very short clip keeps something to go by.
            width = min(int(random.integers(*self.span_widths, endpoint=True)), max(1, len(clean) // 2))
            chosen = self._draw_span_starts(len(clean), width, random)[:, None] + np.arange(width)
            draw = random.random()
            spans[chosen], hidden = True, draw < _ZEROED + _SUBSTITUTED
            if draw < _ZEROED:
                frames[spans] = 0
            elif hidden:
                others = random.integers(len(clean) - width + 1, size=(len(chosen), 1))
                frames[chosen] = clean[others + np.arange(width)]
        height = int(random.integers(self.widest_band + 1))
        lowest = int(random.integers(self.features.bands - height + 1))
        band = slice(lowest, lowest + height)
        frames.reshape(-1, self.features.bands)[:, band] = 0  # in each stacked frame, and in the deltas too
        return Altered(frames, spans, hidden, band)

    def scored(self, altered: Altered, target: FeatureConfig) -> NDArray[np.bool_]:
        """Return which cells of the target the loss reads, as [frames, stack * features]."""
        if target.kind == self.features.kind:
            in_band = np.zeros(target.bands, np.bool_)
            in_band[altered.band] = True
        else:
            in_band = self.features.linear_bins(altered.band)
        everything = not (self.time_share or self.widest_band)
        return altered.spans[:, None] | np.tile(in_band | everything, target.stack * (1 + target.deltas))

    def _draw_span_starts(self, length: int, width: int, random: np.random.Generator) -> NDArray[np.int64]:
        last, spacing = max(length - width - 1, 0), round(width * self.span_spacing)
        places = np.arange(random.integers(min(spacing, last + 1)) if spacing else 0, last + 1, spacing or 1)
        count = max(1, round(self.time_share * length / width))
        return random.choice(places, min(count, len(places)), replace=False)


@dataclass(frozen=True)
class AcousticBatch(Batch):
    """Altered spectrograms end to end, with the cells that the model is to restore."""

    inputs: AudioInput  # its output positions are the frames that have a scored cell
    targets: Tensor  # [outputs, features]
    scored: Tensor  # [outputs, features]
    hidden: Tensor  # [outputs], when not training: the frames that were zeroed or replaced
    copy_error: Tensor  # at those, that of the nearest unaltered frame
    streams: Sequence[Stream]


class Acoustic(TaskObjective[AudioRecord, Utterance, AcousticBatch]):
    """Trains a speech encoder to restore an altered spectrogram. Its subclasses differ in their defaults."""

    class Options(ObjectiveConfig):
        time_share: Probability = 0.15
        """The share of each utterance's frames to choose, in spans. In 80% of the utterances the spans
        are zeroed, in 10% replaced by others, and in 10% left."""
        span_width: Count | tuple[Count, Count] | None = None
        """Stacked frames in a span, or the least and the most. Default: 7; with stacks of 2, 3; else 1."""
        span_spacing: Literal[0] | Annotated[float, Field(ge=1)] = 0
        """Start spans on a grid of this many widths, such as 1.5; or 0 to let them overlap."""
        band_width: NonNegative | None = None
        """The widest band of frequencies to zero, in bands, or as a share of them if below 1. Default: 0.2
        for TERA, and 0 for Mockingjay."""
        noise_probability: Probability = 0.0
        """The share of the steps in which the inputs get Gaussian noise."""
        noise: NonNegative = 0.2
        """Its standard deviation."""
        loss: Literal["l1", "mse"] = "l1"
        """l1 or mse, over the cells in the spans and the band; with neither, over all."""

        def unused(self) -> dict[str, str]:
            unused = super().unused()
            if not self.noise_probability:
                unused["noise"] = "for the noise that objective.noise_probability turns on"
            if not self.time_share:
                unused |= dict.fromkeys(
                    ("span_width", "span_spacing"), "for spans, and objective.time_share is 0"
                )
            return unused

    options: Options
    Files = AudioDatasetBuilder
    bucketed_batches = BUCKETED_BATCHES
    prepares = draws = True
    baseline_name = "giving every frame the mean of the training frames"
    # The error of copying a neighbouring frame, which no model has a part in.
    declared_metrics = (Metric("copy_mae", "neither"),)
    band_width: ClassVar[float]
    published: ClassVar[tuple[float, int]]  # AdamW's learning rate and the batch size, for a model.size

    @classmethod
    def feature_defaults(cls, config: Config) -> Settings:
        """Return the method's own `model.audio` defaults."""
        return {}

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        settings = audio_defaults(**cls.feature_defaults(config)) | {"objective.band_width": cls.band_width}
        stack = config.model.audio.stack or int(settings["model.audio.stack"])
        settings["objective.span_width"] = {1: 7, 2: 3}.get(stack, 1)
        if not config.model.size:
            return settings
        lr, batch_size = cls.published
        settings |= {"model.dropout": 0.1, "train.batch_size": batch_size, "data.seq_len": 1500}
        return settings | ({"optim.lr": lr} if config.optim.name == "adamw" else {})

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: TransformerConfig, data: RowDataset[AudioRecord]
    ) -> tuple[Settings, float]:
        """Size the batch and the run in frames, not in rows."""
        train, seq_len = config.train, config.data.seq_len or architecture.context
        lengths = [each.tokens for each in _to_utterances(data.train, config, architecture, seq_len, True)]
        frames, mean = sum(lengths), sum(lengths) / len(lengths)
        batch_size = train.batch_size or min(32, max(2, round(_QUICK_BATCH_FRAMES / mean)))

        if config.model.pretrained:  # fine-tuning reads all of the audio at least once
            budget = max(frames, _QUICK_RUN_FRAMES)
        elif has_chosen_size(config.model):
            budget = _FRAMES_PER_PARAMETER * architecture.parameter_count()
        else:
            budget = _QUICK_RUN_FRAMES
        steps = train.steps or 10 * math.ceil(min(budget, _MAX_EPOCHS * frames) / (batch_size * mean) / 10)
        settings: Settings = {"data.seq_len": seq_len, "train.batch_size": batch_size}
        settings |= {} if train.epochs or train.tokens else {"train.steps": steps}
        return settings, train.epochs or (train.tokens or steps * batch_size * mean) / frames

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.main_network(AcousticModel)
        self.target = target_features(self.model.architecture)
        self.audio = AudioReader(setup, self.target)
        self.masker = _build_masker(self.audio.features, self.options)

    def examples(self, records: Sequence[AudioRecord], training: bool) -> list[Utterance]:
        setup = self.setup
        return _to_utterances(records, setup.config, setup.architecture, setup.seq_len, training)

    def splits(self) -> Splits[Utterance]:
        self.audio.prepare()
        return super().splits()

    def collate(self, examples: Sequence[Utterance], streams: Sequence[Stream]) -> AcousticBatch:
        altered, targets = self._alter(examples, streams)
        scored = np.concatenate([self.masker.scored(clip, self.target) for clip in altered])
        positions = np.flatnonzero(scored.any(axis=1))
        held_out = not self.training
        hidden = [clip.spans & (clip.hidden and held_out and not clip.spans.all()) for clip in altered]
        output_positions = torch.from_numpy(positions) if len(positions) < len(scored) else None
        return AcousticBatch(
            counts={"loss": int(np.count_nonzero(scored))},
            tokens=len(scored),
            inputs=collate_clips([[clip.frames] for clip in altered], output_positions),
            targets=torch.from_numpy(np.concatenate(targets)[positions]),
            scored=torch.from_numpy(scored[positions]),
            hidden=torch.from_numpy(np.concatenate(hidden)[positions]),
            copy_error=torch.tensor(copy_error(targets, hidden)),
            streams=streams,
        )

    def passes(self, batch: AcousticBatch, stream: Stream) -> Sequence[AcousticBatch]:
        """Add noise in some steps. The step decides whether there is any; each utterance draws its own."""
        if stream.generator().random() >= self.options.noise_probability:
            return [batch]
        frames, sizes = batch.inputs.tokens, batch.inputs.clip_lengths.tolist()
        noise = [
            clip_stream.fork("noise").generator().standard_normal((size, frames.size(1)), np.float32)
            for clip_stream, size in zip(batch.streams, sizes, strict=True)
        ]
        noisy = frames + self.options.noise * torch.from_numpy(np.concatenate(noise))
        return [replace(batch, inputs=replace(batch.inputs, tokens=noisy))]

    def forward(self, batch: AcousticBatch, carried: Tensors) -> Output:
        return self._to_output(self.model.outputs(batch.inputs).values.float(), batch)

    def baseline_output(self, batch: AcousticBatch) -> Output | None:
        """Score a predictor that always gives the mean frame."""
        return self._to_output(self._mean_frame.to(batch.targets.device), batch)

    @cached_property
    def _mean_frame(self) -> Tensor:
        """The mean target frame of the first few training utterances."""
        train = self.splits().train
        examples = [train[at] for at in range(min(train.epoch_size, _AVERAGED_UTTERANCES))]
        _, targets = self._alter(examples, [Stream(at) for at in range(len(examples))])
        return torch.from_numpy(np.concatenate(targets).mean(axis=0))

    def _to_output(self, predicted: Tensor, batch: AcousticBatch) -> Output:
        errors = torch.where(batch.scored, predicted - batch.targets, 0)
        loss = errors.abs().sum() if self.options.loss == "l1" else errors.square().sum()
        if self.training:
            return Output({"loss": loss})
        in_spans = (errors.abs().mean(dim=1) * batch.hidden).sum()
        spans = torch.stack([in_spans, batch.copy_error, batch.hidden.sum()])
        return Output({"loss": loss}, {"spans": spans})

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        error, copied, frames = tallies["spans"].tolist() if "spans" in tallies else (0, 0, 0)
        return {"span_mae": error / frames, "copy_mae": copied / frames} if frames else {}

    def examine(self) -> EvalResult:
        """Picture the longest of the first few held-out utterances, altered in the same way each time."""
        if self.setup.config.data.confidential:
            return EvalResult({})
        first_rows = next(iter(self.splits().valid.values()))[:16]
        clip_slice = max(first_rows, key=lambda each: each.tokens).clip_slice
        example = Utterance(clip_slice.chunks(_PICTURED_FRAMES)[0], None)
        tries = (self._alter([example], [Stream(seed)]) for seed in range(8))
        (altered,), (true,) = max(tries, key=lambda found: np.count_nonzero(found[0][0].frames == 0))
        inputs = collate_clips([[altered.frames]]).to(self.model.device)
        predicted = self.model.outputs(inputs).values.float().cpu().numpy()
        panels = {"altered": (altered.frames, self.audio.features), "predicted": (predicted, self.target)}
        panels["true"] = true, self.target
        # Unstacked, and without the deltas.
        picture = {
            name: unstack_frames(frames, kind.stack)[:, : kind.bands]
            for name, (frames, kind) in panels.items()
        }
        return EvalResult({}, pictures={"spectrograms": picture})

    def illustrate(self, example: Utterance, stream: Stream) -> Illustration:
        (altered,), _ = self._alter([example], [stream])
        cells = np.count_nonzero(self.masker.scored(altered, self.target))
        name = example.clip_slice.clip.file.name
        caption = f"The model restores the {cells:,} marked values in the spectrogram of {name}."
        return Illustration(_frame_pieces(altered, self.masker), caption)

    def _alter(
        self, examples: Sequence[Utterance], streams: Sequence[Stream]
    ) -> tuple[list[Altered], list[Frames]]:
        """Load and alter the utterances, and return them with their targets."""
        slices = [example.crop(stream) for example, stream in zip(examples, streams, strict=True)]
        clean = self.audio.read(slices)
        altered = [self.masker(clip, stream.generator()) for clip, stream in zip(clean, streams, strict=True)]
        return altered, clean if self.target == self.audio.features else self.audio.read(slices, self.target)


class Tera(Acoustic):
    """TERA, which alters both time and frequency, on filter-bank features."""

    band_width = 0.2
    published = 2e-4, 32


class Mockingjay(Acoustic):
    """Mockingjay, which alters only time, on mel features with their deltas."""

    band_width = 0
    published = 4e-4, 6

    @classmethod
    def feature_defaults(cls, config: Config) -> Settings:
        large = (config.model.size or "").lower() == "large"
        return {"features": "mel", "deltas": 1} | ({"stack": 3, "target": "linear"} if large else {})


def _build_masker(features: FeatureConfig, options: Any) -> SpectrogramMasker:
    span, band = options.span_width, options.band_width
    widths = span if isinstance(span, tuple) else (span, span)
    if widths[0] > widths[1]:
        raise ConfigError(f"objective.span_width={list(widths)}: give the least first.")
    if band > features.bands:
        raise ConfigError(f"objective.band_width={band:g}, but there are {features.bands} bands.")
    widest = int(band * features.bands if band < 1 else band)
    return SpectrogramMasker(features, options.time_share, widths, options.span_spacing, widest)


def _to_utterances(
    records: Sequence[AudioRecord],
    config: Config,
    architecture: TransformerConfig,
    seq_len: int,
    training: bool,
) -> list[Utterance]:
    """Crop or chunk the recordings to `seq_len`. Held-out ones are chunked, so that all of each is scored."""
    whole = [ClipSlice.whole(record.clip, input_features(architecture)) for record in records]
    if training and config.data.long_recordings == "crop":
        return [Utterance(clip_slice, seq_len) for clip_slice in whole]
    return [Utterance(chunk, None) for clip_slice in whole for chunk in clip_slice.chunks(seq_len)]


def copy_error(targets: Sequence[Frames], hidden: Sequence[NDArray[np.bool_]]) -> float:
    """Return the summed error of the `hidden` frames, had each been copied from the nearest that is not."""
    clips = [(target, spans) for target, spans in zip(targets, hidden, strict=True) if spans.any()]
    errors = (np.abs(target[spans] - target[nearest_unaltered(spans)]) for target, spans in clips)
    return float(sum(error.mean(axis=1).sum() for error in errors))


def nearest_unaltered(spans: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return, for each frame of the spans, the nearest frame that is in none. There must be one."""
    chosen, kept = np.flatnonzero(spans), np.flatnonzero(~spans)
    following = np.searchsorted(kept, chosen)
    before, after = kept[np.maximum(following - 1, 0)], kept[np.minimum(following, len(kept) - 1)]
    return np.where(np.abs(chosen - before) <= np.abs(after - chosen), before, after)


def _frame_pieces(altered: Altered, masker: SpectrogramMasker) -> list[Piece]:
    """Describe the frames in order, and then the band."""
    if not (masker.time_share or masker.widest_band):
        return [Piece(f"[{len(altered.frames):,} frames]", "the true frames")]
    fate = "kept" if not altered.hidden else "replaced" if altered.frames[altered.spans].any() else "zeroed"
    pieces = []
    for chosen, run in groupby(altered.spans.tolist()):
        frames = format_count(len(list(run)), "frame")
        pieces.append(Piece(f"[{frames} {fate}]", "the true frames") if chosen else Piece(f"[{frames}]"))
    first, last = altered.band.start + 1, altered.band.stop
    if last >= first:
        bands = f"band {last}" if last == first else f"bands {first} to {last}"
        pieces.append(Piece(f"[{bands} zeroed throughout]", "the true bands"))
    return pieces
