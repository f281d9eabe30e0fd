"""Masked acoustic modelling: a spectrogram is altered, and the model restores it.

The loss is the mean absolute error over the cells that were chosen. Mockingjay alters spans of time:
Liu et al. (2020), "Mockingjay: Unsupervised Speech Representation Learning with Deep Bidirectional
Transformer Encoders". TERA also zeroes a band of frequencies, and may add noise: Liu et al. (2021), "TERA:
Self-Supervised Learning of Transformer Encoder Representation for Speech".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from etude.config.fields import Chance, Count, NonNegative
from etude.config.keys import Settings
from etude.config.schema import Config, ObjectiveConfig
from etude.data.alteration import Altered
from etude.data.features import Frames
from etude.data.order import Splits
from etude.data.recording_files import Heard, RecordingFiles
from etude.data.row_files import Records
from etude.evaluation.findings import Findings
from etude.figures import Direction
from etude.model.architecture import Architecture
from etude.model.listeners import AcousticModel, FrameInputs, target_of
from etude.objectives.acoustic_settings import alteration_of, length_by_frames, utterances
from etude.objectives.base import Batch, Output, Tensors
from etude.objectives.illustration import Illustration
from etude.objectives.listening import BUCKETED_BATCHES, Ears, Utterance, audio_defaults
from etude.objectives.setup import Setup
from etude.objectives.spectrograms import copy_error, frame_pieces, panels
from etude.objectives.tasks import TaskObjective
from etude.randomness import Stream

_PICTURED_FRAMES = 400
_AVERAGED_UTTERANCES = 64


@dataclass(frozen=True)
class AcousticBatch(Batch):
    inputs: FrameInputs  # it reads the frames that have a scored cell
    targets: Tensor  # [read, width]
    scored: Tensor  # [read, width]
    hidden: Tensor  # [read], when not training: the frames that were zeroed or replaced
    copy_error: Tensor  # at those, that of the nearest unaltered frame
    streams: Sequence[Stream]


class Acoustic(TaskObjective[Heard, Utterance, AcousticBatch]):
    class Options(ObjectiveConfig):
        time_share: Chance = 0.15
        """The share of each utterance's frames to choose, in spans. In 80% of the utterances the spans
        are zeroed, in 10% replaced by others, and in 10% left."""
        span_width: Count | tuple[Count, Count] | None = None
        """Stacked frames in a span, or the least and the most. Default: 7; with stacks of 2, 3; else 1."""
        span_spacing: Literal[0] | Annotated[float, Field(ge=1)] = 0
        """Start spans on a grid of this many widths, such as 1.5; or 0 to let them overlap."""
        band_width: NonNegative | None = None
        """The widest band of frequencies to zero, in bands, or as a share of them if below 1. Default: 0.2
        for TERA, and 0 for Mockingjay."""
        noise_probability: Chance = 0.0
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
    Files = RecordingFiles
    bucketed_batches = BUCKETED_BATCHES
    prepares = draws = True
    baseline_name = "giving every frame the mean of the training frames"
    band_width: ClassVar[float]
    published: ClassVar[tuple[float, int]]  # AdamW's rate and the batch, for a model.size

    @classmethod
    def own_features(cls, config: Config) -> Settings:
        return {}

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        settings = audio_defaults(**cls.own_features(config)) | {"objective.band_width": cls.band_width}
        stack = config.model.audio.stack or int(settings["model.audio.stack"])
        settings["objective.span_width"] = {1: 7, 2: 3}.get(stack, 1)
        if not config.model.size:
            return settings
        rate, batch_size = cls.published
        settings |= {"model.dropout": 0.1, "train.batch_size": batch_size, "data.seq_len": 1500}
        return settings | ({"optim.lr": rate} if config.optim.name == "adamw" else {})

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: Architecture, data: Records[Heard]
    ) -> tuple[Settings, float]:
        return length_by_frames(config, architecture, data)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.main_network(AcousticModel)
        self.target = target_of(self.model.architecture)
        self.ears = Ears(setup, self.target)
        self.alter = alteration_of(self.ears.features, self.options)

    def examples(self, records: Sequence[Heard], training: bool) -> list[Utterance]:
        return utterances(records, self.setup.config, self.setup.architecture, self.setup.seq_len, training)

    def splits(self) -> Splits[Utterance]:
        self.ears.prepare()
        return super().splits()

    def collate(self, examples: Sequence[Utterance], streams: Sequence[Stream]) -> AcousticBatch:
        altered, targets = self._altered(examples, streams)
        scored = np.concatenate([self.alter.scored(own, self.target) for own in altered])
        read = np.flatnonzero(scored.any(axis=1))
        hidden = [own.spans & (own.hidden and not self.training and not own.spans.all()) for own in altered]
        return AcousticBatch(
            counts={"loss": int(np.count_nonzero(scored))},
            tokens=len(scored),
            inputs=FrameInputs.of_clips(
                [[own.frames] for own in altered], torch.from_numpy(read) if len(read) < len(scored) else None
            ),
            targets=torch.from_numpy(np.concatenate(targets)[read]),
            scored=torch.from_numpy(scored[read]),
            hidden=torch.from_numpy(np.concatenate(hidden)[read]),
            copy_error=torch.tensor(copy_error(targets, hidden)),
            streams=streams,
        )

    def passes(self, batch: AcousticBatch, stream: Stream) -> Sequence[AcousticBatch]:
        """The step decides whether there is noise, and each utterance draws its own."""
        if stream.generator().random() >= self.options.noise_probability:
            return [batch]
        frames, sizes = batch.inputs.tokens, batch.inputs.sizes.tolist()
        noise = [
            own.fork("noise").generator().standard_normal((size, frames.size(1)), np.float32)
            for own, size in zip(batch.streams, sizes, strict=True)
        ]
        noisy = frames + self.options.noise * torch.from_numpy(np.concatenate(noise))
        return [replace(batch, inputs=replace(batch.inputs, tokens=noisy))]

    def forward(self, batch: AcousticBatch, carried: Tensors) -> Output:
        return self._judged(self.model.outputs(batch.inputs).values.float(), batch)

    def baseline_output(self, batch: AcousticBatch) -> Output | None:
        return self._judged(self._mean_frame.to(batch.targets.device), batch)

    @cached_property
    def _mean_frame(self) -> Tensor:
        """[width], over the first few training utterances."""
        train = self.splits().train
        examples = [train[at] for at in range(min(train.epoch_size, _AVERAGED_UTTERANCES))]
        _, targets = self._altered(examples, [Stream(at) for at in range(len(examples))])
        return torch.from_numpy(np.concatenate(targets).mean(axis=0))

    def _judged(self, predicted: Tensor, batch: AcousticBatch) -> Output:
        errors = torch.where(batch.scored, predicted - batch.targets, 0)
        loss = errors.abs().sum() if self.options.loss == "l1" else errors.square().sum()
        if self.training:
            return Output({"loss": loss})
        in_spans = (errors.abs().mean(dim=1) * batch.hidden).sum()
        spans = torch.stack([in_spans, batch.copy_error, batch.hidden.sum()])
        return Output({"loss": loss}, {"spans": spans})

    def metric_directions(self) -> dict[str, Direction]:
        """`copy_mae` is the error of copying a neighbouring frame, which no model has a part in."""
        return super().metric_directions() | {"span_mae": "lower", "copy_mae": "neither"}

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        own, copied, frames = tallies["spans"].tolist() if "spans" in tallies else (0, 0, 0)
        return {"span_mae": own / frames, "copy_mae": copied / frames} if frames else {}

    def examine(self) -> Findings:
        """The longest of the first few held-out utterances, altered in the same way each time."""
        if self.setup.config.data.confidential:
            return Findings({})
        stretch = max(next(iter(self.splits().valid.values()))[:16], key=lambda each: each.tokens).stretch
        example = Utterance(stretch.chunks(_PICTURED_FRAMES)[0], None)
        tries = (self._altered([example], [Stream(seed)]) for seed in range(8))
        (altered,), (true,) = max(tries, key=lambda found: np.count_nonzero(found[0][0].frames == 0))
        inputs = FrameInputs.of_clips([[altered.frames]]).to(self.model.device)
        predicted = self.model.outputs(inputs).values.float().cpu().numpy()
        picture = panels(altered, predicted, true, self.ears.features, self.target)
        return Findings({}, pictures={"spectrograms": picture})

    def illustrate(self, example: Utterance, stream: Stream) -> Illustration:
        (altered,), _ = self._altered([example], [stream])
        cells = np.count_nonzero(self.alter.scored(altered, self.target))
        name = example.stretch.clip.sound.name
        caption = f"The model restores the {cells:,} marked values in the spectrogram of {name}."
        return Illustration(frame_pieces(altered, self.alter), caption)

    def _altered(
        self, examples: Sequence[Utterance], streams: Sequence[Stream]
    ) -> tuple[list[Altered], list[Frames]]:
        """With the targets."""
        stretches = [example.drawn(stream) for example, stream in zip(examples, streams, strict=True)]
        clean = self.ears.read(stretches)
        altered = [self.alter(own, stream.generator()) for own, stream in zip(clean, streams, strict=True)]
        return altered, clean if self.target == self.ears.features else self.ears.read(stretches, self.target)


class Tera(Acoustic):
    band_width = 0.2
    published = 2e-4, 32


class Mockingjay(Acoustic):
    band_width = 0
    published = 4e-4, 6

    @classmethod
    def own_features(cls, config: Config) -> Settings:
        large = (config.model.size or "").lower() == "large"
        return {"features": "mel", "deltas": 1} | ({"stack": 3, "target": "linear"} if large else {})
