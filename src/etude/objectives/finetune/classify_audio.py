"""Classification and regression of recordings, with a head on the mean of their frames' hidden states."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from etude.config.schema import Config
from etude.data.audio.clips import ClipSlice
from etude.data.audio.dataset import AudioRecord
from etude.data.collate import collate_clips
from etude.data.sampler import Splits
from etude.errors import ConfigError
from etude.model.backbone import ModelInput
from etude.model.config import MIX
from etude.objectives.audio import AudioReader, Utterance, audio_columns, audio_defaults
from etude.objectives.finetune.base import BUCKETED_BATCHES
from etude.objectives.finetune.classify import ClassifyBase
from etude.objectives.setup import Setup
from etude.tasks.audio import AUDIO_CLASSIFICATION
from etude.utils.rng import Stream

_MAX_FRAMES = 2**14  # of one recording in a pass. A longer one gives evenly spaced chunks.


class ClassifyAudio(ClassifyBase[AudioRecord, Utterance]):
    """Trains a classifier or a regressor on a speech encoder."""

    class Options(ClassifyBase.Options):
        layer: int | Literal["mix"] | None = None
        """The states that the head reads: those after this many blocks, or mix for a learned mix of all.
        Default: mix with model.freeze=all, else the last."""

    task = AUDIO_CLASSIFICATION
    bucketed_batches = BUCKETED_BATCHES
    default_seq_len = 1500
    prepares = True
    fixed_options = (*ClassifyBase.fixed_options, "layer")

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "objective.layer": MIX if config.model.freeze == "all" else -1,
            "data.long_recordings": "crop",
        }
        if config.optim.name == "adamw" and not (config.model.pretrained or config.model.size):
            settings["optim.lr"] = 1e-3  # it hardly learns at the usual learning rate for its hidden size
        return super().defaults(config) | audio_defaults() | settings

    def __init__(self, setup: Setup) -> None:
        layer, layers = setup.options.layer, setup.architecture.layers
        if layer != MIX and not -layers - 1 <= layer <= layers:
            raise ConfigError(f"objective.layer={layer}, but the model has 0 (the embeddings) to {layers}.")
        super().__init__(setup, layer=layer, **audio_columns(setup.config))
        self.audio = AudioReader(setup)

    def examples(self, records: Sequence[AudioRecord], training: bool) -> list[Utterance]:
        crops = training and self.setup.config.data.long_recordings == "crop"
        features, max_frames = self.audio.features, self.setup.seq_len if crops else None
        return [Utterance(ClipSlice.whole(clip, features), max_frames, target) for clip, target in records]

    def splits(self) -> Splits[Utterance]:
        self.audio.prepare()
        return super().splits()

    def inputs(self, examples: Sequence[Utterance], streams: Sequence[Stream]) -> ModelInput:
        """Load the recordings. The chunks of a long one are encoded apart, and pooled together."""
        pairs = zip(examples, streams, strict=True)
        clips = [example.crop(stream).chunks(self.setup.seq_len) for example, stream in pairs]
        max_chunks = max(1, _MAX_FRAMES // self.setup.seq_len)
        clips = [chunks[:: math.ceil(len(chunks) / max_chunks)] for chunks in clips]
        frames = iter(self.audio.read([chunk for chunks in clips for chunk in chunks]))
        return collate_clips([[next(frames) for _ in chunks] for chunks in clips])

    def _describe_input(self, example: Utterance, inputs: ModelInput) -> str:
        return f"[{len(inputs.tokens):,} frames of {example.clip_slice.clip.file.name}]"
