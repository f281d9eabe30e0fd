"""What the objectives that read recordings have in common."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from etude.config.schema import Config
from etude.data.audio.dataset import AudioDataset, detect_media
from etude.data.audio.feature_store import CachedFeatureReader, ClipSlice, FeatureReader
from etude.data.audio.features import FeatureConfig
from etude.data.io.cache import Cache
from etude.errors import ConfigError, ModelError
from etude.hf.pretrained import Pretrained
from etude.objectives.setup import Setup
from etude.utils.rng import Stream

BUCKETED_BATCHES = 16
_USUAL = {"features": "fbank", "bands": 80, "deltas": 0, "normalise": True, "stack": 1, "target": "input"}


class Utterance(NamedTuple):
    stretch: ClipSlice
    longest: int | None  # if it is cropped, anew at each reading
    target: Any = None

    @property
    def tokens(self) -> int:
        return min(self.stretch.length, self.longest or self.stretch.length)

    @property
    def truncated(self) -> bool:
        return self.tokens < self.stretch.length

    def drawn(self, stream: Stream) -> ClipSlice:
        if not self.truncated:
            return self.stretch
        return self.stretch.cropped(self.tokens, stream.fork("crop").generator())


def reads_audio(config: Config, model_of: Callable[[str], Pretrained]) -> bool:
    """Whether a recipe that takes text or audio is given audio. Of a table with both, the model decides."""
    if config.model.family == "speech" or config.data.audio_column:
        return True
    audio, text = detect_media(config.data)
    if audio and config.model.pretrained:
        with suppress(ModelError):  # a run that continues no longer needs it
            return model_of(config.model.pretrained).saved_architecture.audio is not None
    return audio and not text


def audio_defaults(**own: Any) -> dict[str, Any]:
    return {f"model.audio.{name}": value for name, value in (_USUAL | own).items()}


class AudioReader:
    """The features of a run's recordings. They are computed when they are first needed."""

    def __init__(self, setup: Setup, *others: FeatureConfig) -> None:
        assert isinstance(setup.corpus, AudioDataset) and setup.architecture.audio
        self._setup, self._groups = setup, setup.corpus.groups
        self.features = setup.architecture.audio
        self._kinds, self._sources = (
            dict.fromkeys([self.features, *others]),
            dict[FeatureConfig, FeatureReader](),
        )
        for clip in (clip for group in self._groups for clip in group):
            if clip.info.bands and len(self._kinds) > 1:
                raise ConfigError(
                    f"model.audio.target=linear needs recordings, but {clip.sound.name} is none."
                )
            clip.check_fit(self.features)

    def prepare(self) -> None:
        data = self._setup.config.data
        for kind in self._kinds.keys() - self._sources.keys():
            self._sources[kind] = (
                CachedFeatureReader(kind, self._groups, Cache(data.cache))
                if data.cache_features
                else FeatureReader(kind)
            )

    def read(self, stretches: Sequence[ClipSlice], features: FeatureConfig | None = None) -> list[Any]:
        self.prepare()
        return self._sources[features or self.features].read(stretches)
