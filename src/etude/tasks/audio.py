"""Running a speech model over recordings, and audio classification."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from etude.data.audio.clips import (
    BadClip,
    Clip,
    ClipSlice,
    FeatureReader,
    apply_segments,
    find_audio_column,
    locate_audio,
    measure_clips,
    report_bad_clips,
)
from etude.data.audio.dataset import LabelledAudioBuilder
from etude.data.audio.features import input_features
from etude.data.collate import collate_clips
from etude.data.io.columns import ColumnChoice
from etude.data.io.downloads import command_cache
from etude.data.io.rows import Row
from etude.data.text.tokenizer import Tokenizer
from etude.model.config import SPEECH_ENCODER
from etude.model.heads import AudioClassifier, label_scores
from etude.model.networks import Network
from etude.tasks.base import Answer, Pipeline, TableSample, in_row_order, map_by_length
from etude.tasks.classification import TEXT_CLASSIFICATION, class_answers, empty_answer
from etude.tasks.replicas import map_batches
from etude.utils.logging import logger, report_progress

_FRAMES_AT_ONCE = 2**15  # read together, and sorted by length
_CLIPS_AT_ONCE = 2048  # in a pass of a classifier's head


class ClipFinder:
    """Finds the recordings, or segments of them, that the rows of a table like `sample` name."""

    def __init__(self, network: Network, sample: Sequence[Row], column: ColumnChoice) -> None:
        task = network.architecture.task
        if task and task.audio_column:
            column = column.with_default([task.audio_column], sample[0])
        self.column = find_audio_column(sample, column)
        self._key, self._features = column.key, input_features(network.architecture)
        self._cache = command_cache()
        times = task.segment_columns if task else None
        self._times = times if times is not None and all(map(sample[0].has, times)) else None
        self._any_usable = False

    def clips(self, rows: Sequence[Row]) -> tuple[list[Clip | BadClip], str | None]:
        """Return each row's clip, and a report of the bad ones. They raise while no row has been usable."""
        recordings = measure_clips(locate_audio(rows, self.column, self._key), self._cache)
        found = apply_segments(recordings, rows, self._times)
        for clip in usable_clips(found).values():
            clip.check_fit(self._features)
            self._any_usable = True
        return found, report_bad_clips(found, self._cache, others_usable=self._any_usable)


def find_clips(network: Network, rows: Sequence[Row], column: ColumnChoice) -> dict[int, Clip]:
    """Return the usable clips of a whole table by the index of their row, and warn of the others."""
    found, report = ClipFinder(network, rows, column).clips(rows)
    if report:
        logger.warning(report)
    return usable_clips(found)


def usable_clips(found: Sequence[Clip | BadClip]) -> dict[int, Clip]:
    """Return the clips that can be read, by the index of their row."""
    return {index: clip for index, clip in enumerate(found) if isinstance(clip, Clip)}


def chunk_states(
    network: Network, clips: Sequence[Clip], depths: Sequence[int], context: int
) -> Iterator[Iterator[Tensor]]:
    """Yield, for each clip, the hidden states of its chunks: [stacked frames, depths, hidden] each.

    They are computed lazily, so memory does not grow with the audio. Exhaust one clip's before taking the
    next.
    """
    chunks = [ClipSlice.whole(clip, input_features(network.architecture)).chunks(context) for clip in clips]
    states = _iter_states(network, [chunk for own in chunks for chunk in own], depths)
    return (islice(states, len(own)) for own in chunks)


def frame_states(network: Network, clip: Clip, chunks: Iterator[Tensor]) -> Tensor:
    """Return [frames, depths, hidden] for a clip, with a stack's state repeated for each of its frames."""
    features, states = input_features(network.architecture), torch.cat(list(chunks))
    return states[(torch.arange(clip.frames(features)) // features.stack).clamp_max(len(states) - 1)]


def mean_state(chunks: Iterator[Tensor]) -> Tensor:
    """Return the mean of the chunks' states over all their frames."""
    sums, sizes = zip(*((chunk.sum(dim=0), len(chunk)) for chunk in chunks), strict=True)
    return torch.stack(sums).sum(dim=0) / sum(sizes)


@torch.no_grad()
def _iter_states(network: Network, chunks: Sequence[ClipSlice], depths: Sequence[int]) -> Iterator[Tensor]:
    at_once = max(1, _FRAMES_AT_ONCE * len(chunks) // sum(chunk.length for chunk in chunks) // len(depths))
    for first in range(0, len(chunks), at_once):
        states = _read_and_run(network, chunks[first : first + at_once], depths)
        report_progress("Running the model", first + len(states), len(chunks))
        yield from states


def _read_and_run(network: Network, chunks: Sequence[ClipSlice], depths: Sequence[int]) -> list[Tensor]:
    """Return each chunk's states. Replicas divide the decoding too, which may take as long as the model."""
    reader, device = FeatureReader(input_features(network.architecture)), network.device

    def read(batch: list[int]) -> list[Tensor]:
        return list(map(torch.from_numpy, reader.read([chunks[index] for index in batch])))

    def run(batch: list[int]) -> Sequence[Tensor]:
        inputs = collate_clips([[frames[index].numpy()] for index in batch])
        states = network.states_at(inputs.to(device), depths).float().cpu()
        return states.split(inputs.clip_lengths.tolist())

    frames = in_row_order(map_batches(read, [range(len(chunks))]))
    return in_row_order(map_by_length(run, list(map(len, frames)), device, progress=False))


@torch.no_grad()
def audio_scores(network: AudioClassifier, clips: Sequence[Clip]) -> Tensor:
    """Return [clips, labels] of scores, in the target's own unit."""
    means, scores = map(mean_state, chunk_states(network, clips, network.depths, network.seq_len)), []
    while group := list(islice(means, _CLIPS_AT_ONCE)):
        scores.append(network.from_means(torch.stack(group).to(network.device)).values.cpu())
    return label_scores(torch.cat(scores), network.task).double() * network.task.scale + network.task.shift


def build_clip_pipeline(
    network: Network, sample: TableSample, answer_clips: Callable[[list[Clip]], list[Answer]], empty: Answer
) -> Pipeline[Answer]:
    """Return the pipeline that answers for recordings. One that cannot be read gets an `error` instead."""
    finder = ClipFinder(network, sample.rows, sample.text)

    def run(rows: Sequence[Row]) -> list[Answer]:
        found, report = finder.clips(rows)
        if report:
            logger.warning(report)
        answers = iter(answer_clips(list(usable_clips(found).values())))
        return [
            {"prediction": None, "error": each.reason} if isinstance(each, BadClip) else next(answers)
            for each in found
        ]

    return Pipeline([finder.column], run, empty, "no recording, so their prediction is null")


def build_pipeline(network: AudioClassifier, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    """Return the pipeline that classifies the recordings of a table like `sample`."""

    def classify(clips: list[Clip]) -> list[Answer]:
        return class_answers(audio_scores(network, clips), network.task) if clips else []

    return build_clip_pipeline(network, sample, classify, empty_answer(network.task))


AUDIO_CLASSIFICATION = replace(
    TEXT_CLASSIFICATION,
    reader=LabelledAudioBuilder,
    head=AudioClassifier,
    pipeline=build_pipeline,
    bodies=(SPEECH_ENCODER,),
    title="speech classifier",
    hub_task="audio-classification",
)
