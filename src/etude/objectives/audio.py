"""What the objectives on recordings share: their examples, their default features and their reader."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from etude.config.schema import Config
from etude.data.audio.clips import CachedFeatureReader, ClipSlice, FeatureReader
from etude.data.audio.dataset import AudioDataset
from etude.data.audio.features import FeatureConfig, input_features
from etude.data.io.cache import Cache
from etude.errors import ConfigError
from etude.objectives.setup import Setup
from etude.utils.rng import Stream

_DEFAULT_FEATURES = {
    "features": "fbank",
    "bands": 80,
    "deltas": 0,
    "normalise": True,
    "stack": 1,
    "target": "input",
}


class Utterance(NamedTuple):
    """One audio example: a slice of a recording, and its label if it has one."""

    clip_slice: ClipSlice
    max_frames: int | None  # if set, a longer slice is cropped anew each time that it is read
    target: Any = None

    @property
    def tokens(self) -> int:
        """The number of frames that the model reads."""
        return min(self.clip_slice.length, self.max_frames or self.clip_slice.length)

    @property
    def truncated(self) -> bool:
        """Whether the slice has more frames than the model reads."""
        return self.tokens < self.clip_slice.length

    def crop(self, stream: Stream) -> ClipSlice:
        """Return the slice, cut at a random offset if it is longer than `max_frames`."""
        if not self.truncated:
            return self.clip_slice
        return self.clip_slice.cropped(self.tokens, stream.fork("crop").generator())


def audio_defaults(**overrides: Any) -> dict[str, Any]:
    """Return the default `model.audio.*` settings, with these overrides."""
    return {f"model.audio.{name}": value for name, value in (_DEFAULT_FEATURES | overrides).items()}


class AudioReader:
    """Loads the features of a run's recordings: the model's input features, and any `others`."""

    def __init__(self, setup: Setup, *others: FeatureConfig) -> None:
        assert isinstance(setup.corpus, AudioDataset) and setup.architecture.audio
        self._setup, self._groups = setup, setup.corpus.groups
        self.features = input_features(setup.architecture)
        self._kinds = dict.fromkeys([self.features, *others])
        self._readers: dict[FeatureConfig, FeatureReader] = {}
        for clip in (clip for group in self._groups for clip in group):
            if clip.info.bands and len(self._kinds) > 1:
                raise ConfigError(
                    f"model.audio.target=linear needs recordings, but {clip.file.name} is none."
                )
            clip.check_fit(self.features)

    def prepare(self) -> None:
        """Open each kind of features, computing and caching it first if `data.cache_features` is on."""
        data = self._setup.config.data
        for kind in self._kinds.keys() - self._readers.keys():
            self._readers[kind] = (
                CachedFeatureReader(kind, self._groups, Cache(data.cache))
                if data.cache_features
                else FeatureReader(kind)
            )

    def read(self, slices: Sequence[ClipSlice], features: FeatureConfig | None = None) -> list[Any]:
        """Return each slice's frames, by default as the model's input features."""
        return self.reader(features).read(slices)

    def reader(self, features: FeatureConfig | None = None) -> FeatureReader:
        """Return what reads these features, by default the model's input."""
        self.prepare()
        return self._readers[features or self.features]


def audio_columns(config: Config) -> dict[str, Any]:
    """Return the fields of a `TaskConfig` by which a model finds the recordings of a table."""
    data = config.data
    times = None if data.segment_columns is None else tuple(data.segment_columns)
    return {"audio_column": data.audio_column, "segment_columns": times}
