"""What a speech model makes of recordings."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from etude.data.cache import Cache
from etude.data.clips import AUDIO, Clip, Fault, audio_column, clips_of, fault_report, sounds_in
from etude.data.columns import Asked
from etude.data.feature_store import ClipStretch, FeatureSource
from etude.data.rows import Row
from etude.data.segments import segments_of
from etude.errors import ModelError
from etude.inference.batches import by_length
from etude.model.labellers import label_scores
from etude.model.listeners import AudioClassifier, FrameInputs, features_of
from etude.model.networks import Network
from etude.observer import Observer

_FRAMES_AT_ONCE = 2**15  # read together, and sorted by length


class ClipFinder:
    """Finds the recordings, or segments of them, that a table like `sample` names for a network."""

    def __init__(self, network: Network, sample: Sequence[Row], asked: Asked) -> None:
        task = network.architecture.task
        if task and task.audio_column:
            asked = asked.or_else([task.audio_column], sample[0])
        self.column = audio_column(sample, asked)
        self._key, self._features, self._cache = asked.key, features_of(network), Cache()
        times = task.segment_columns if task else None
        self._times = times if times is not None and all(map(sample[0].has, times)) else None
        self._any_usable = False

    def clips(self, rows: Sequence[Row], observer: Observer) -> tuple[list[Clip | Fault], str | None]:
        """One for each row, and a report of the faults. That is an error while no row has been usable."""
        recordings = clips_of(sounds_in(rows, self.column, self._key), self._cache, observer)
        found = segments_of(recordings, rows, self._times)
        for clip in usable(found).values():
            clip.check_fit(self._features)
            self._any_usable = True
        return found, fault_report(found, self._cache, others_usable=self._any_usable)


def clips_in(
    network: Network, rows: Sequence[Row], asked: Asked, observer: Observer
) -> tuple[list[Clip | Fault], str | None]:
    """One for each row of a whole table, and a report of the faults among them."""
    return ClipFinder(network, rows, asked).clips(rows, observer)


def check_text(rows: Sequence[Row], asked: Asked) -> None:
    """For a model that reads text, which would take the names of recordings for that."""
    if rows[0].is_recording or "audio" in asked.key or list(rows[0].fields) == [AUDIO]:
        raise ModelError(f"The model reads text, not audio such as that of {rows[0].path}.")


def usable(found: Sequence[Clip | Fault]) -> dict[int, Clip]:
    """By row."""
    return {index: clip for index, clip in enumerate(found) if isinstance(clip, Clip)}


def chunk_states(
    network: Network, clips: Sequence[Clip], depths: Sequence[int], context: int, observer: Observer
) -> Iterator[Iterator[Tensor]]:
    """For each clip in turn, and each chunk of it: [stacked frames, depths, hidden].

    They are made as they are taken, so memory does not grow with the audio. Take all of one clip's first.
    """
    chunks = [ClipStretch.whole(clip, features_of(network)).chunks(context) for clip in clips]
    states = _states(network, [chunk for own in chunks for chunk in own], depths, observer)
    return (islice(states, len(own)) for own in chunks)


def frame_states(network: Network, clip: Clip, chunks: Iterator[Tensor]) -> Tensor:
    """[frames, depths, hidden], at the features' rate: a stack's state stands for each of its frames."""
    features, states = features_of(network), torch.cat(list(chunks))
    return states[(torch.arange(clip.frames(features)) // features.stack).clamp_max(len(states) - 1)]


def mean_state(chunks: Iterator[Tensor]) -> Tensor:
    sums, sizes = zip(*((chunk.sum(dim=0), len(chunk)) for chunk in chunks), strict=True)
    return torch.stack(sums).sum(dim=0) / sum(sizes)


@torch.no_grad()
def audio_scores(network: AudioClassifier, clips: Sequence[Clip], observer: Observer) -> Tensor:
    """[clips, labels], in the target's own unit."""
    scores = [
        network.from_means(mean_state(chunks)[None].to(network.device)).values.cpu()
        for chunks in chunk_states(network, clips, network.depths, network.seq_len, observer)
    ]
    return label_scores(torch.cat(scores), network.task).double() * network.task.scale + network.task.shift


@torch.no_grad()
def _states(
    network: Network, chunks: Sequence[ClipStretch], depths: Sequence[int], observer: Observer
) -> Iterator[Tensor]:
    source, device = FeatureSource(features_of(network)), network.device
    at_once = max(1, _FRAMES_AT_ONCE * len(chunks) // sum(chunk.length for chunk in chunks) // len(depths))
    for first in range(0, len(chunks), at_once):
        frames, found = source.read(chunks[first : first + at_once]), dict[int, Tensor]()
        for batch in by_length(list(map(len, frames)), device):
            inputs = FrameInputs.of_clips([[frames[index]] for index in batch])
            states = network.states_at(inputs.to(device), depths).float().cpu()
            found.update(zip(batch, states.split(inputs.sizes.tolist()), strict=True))
        observer.working("Running the model", first + len(frames), len(chunks))
        yield from (found[index] for index in range(len(frames)))
