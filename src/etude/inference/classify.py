"""What a network with a task's head says about rows.

What a speech model makes of recordings.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from etude.data.audio.clips import (
    AUDIO,
    BadClip,
    Clip,
    apply_segments,
    find_audio_column,
    locate_audio,
    measure_clips,
    report_bad_clips,
)
from etude.data.audio.feature_store import ClipSlice, FeatureReader
from etude.data.io.cache import Cache
from etude.data.io.columns import ColumnChoice
from etude.data.io.rows import Row
from etude.data.io.writers import Ranking
from etude.data.labelled.choices import Question
from etude.data.labelled.conll import OUTSIDE, Entity, tags_to_word_spans
from etude.data.labelled.tagging import TaggedText, TagWindow, WindowedText, split_into_windows
from etude.data.text.encode import EncodedText, encode_texts
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.inference.batching import batch_by_length, warn_of_count
from etude.model.heads import AudioClassifier, FrameInputs, TaskNetwork, features_of, label_scores
from etude.model.inputs import ModelInput
from etude.model.networks import Network
from etude.model.task import TaskConfig
from etude.utils.logging import report_progress

Answer = dict[str, Any]
_MOST_LISTED, _TOP_FEW = 32, 5  # with more labels than the first, an answer lists only the likeliest


def encode_rows(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], seq_len: int) -> list[EncodedText]:
    encoded = encode_texts(tokenizer, rows, seq_len)
    warning = f"{{count:,}} of {{total:,}} texts were truncated to {seq_len:,} tokens"
    warn_of_count(warning, sum(row.truncated for row in encoded), len(rows))
    return encoded


@torch.inference_mode()
def run_head(
    network: TaskNetwork,
    rows: Sequence[EncodedText],
    read: Sequence[Sequence[int]] | None = None,
) -> list[Tensor]:
    """[read, labels] for each row, in the target's own unit."""
    scores, device = dict[int, Tensor](), network.device
    for batch in batch_by_length([len(row.ids) for row in rows], device, progress=True):
        places = read and [read[index] for index in batch]
        inputs = ModelInput.of([rows[index] for index in batch], network.architecture.causal, places)
        values = network.scores(inputs.to(device)).cpu().double() * network.task.scale + network.task.shift
        scores.update(zip(batch, values.split([len(own) for own in places] if places else 1), strict=True))
    return [scores[index] for index in range(len(rows))]


def class_answer(scores: Tensor, task: TaskConfig) -> Answer:
    """scores: [labels]"""
    if task.problem == "regression":
        return {"prediction": float(scores[0]) if len(scores) == 1 else scores.tolist()}
    several = task.problem == "multi_label"
    chances = scores.sigmoid() if several else scores.softmax(0)
    chosen = (scores > threshold_logits(task)).nonzero()[:, 0].tolist() if several else [int(scores.argmax())]
    prediction = [task.labels[index] for index in chosen] if several else task.labels[chosen[0]]
    if len(chances) <= _MOST_LISTED:
        return {
            "prediction": prediction,
            "probabilities": dict(zip(task.labels, chances.tolist(), strict=True)),
        }
    shown = {index: float(chances[index]) for index in [*chances.topk(_TOP_FEW).indices.tolist(), *chosen]}
    ranked = sorted(shown, key=lambda index: -shown[index])
    return {"prediction": prediction, "probabilities": Ranking({task.labels[at]: shown[at] for at in ranked})}


def threshold_logits(task: TaskConfig) -> Tensor:
    """[labels], or [1] for all: the logit above which each of several labels is chosen."""
    return torch.tensor(task.thresholds or [0.5], dtype=torch.float64).logit()


def choice_scores(
    network: TaskNetwork, tokenizer: Tokenizer, questions: Sequence[Question]
) -> Sequence[Tensor]:
    """[choices] for each question."""
    pairs = [(question.context, choice) for question in questions for choice in question.choices]
    scores = run_head(network, encode_rows(tokenizer, pairs, network.seq_len))
    return torch.cat(scores).squeeze(1).split([len(question.choices) for question in questions])


def choice_answer(scores: Tensor, question: Question) -> Answer:
    """The prediction is the choice's number, counted as the question's file counts."""
    best = int(scores.argmax())
    return {
        "prediction": best + question.answers_from,
        "choice": question.choices[best],
        "probabilities": scores.softmax(0).tolist(),
    }


def encode_windows(windows: Sequence[TagWindow]) -> tuple[list[EncodedText], list[range]]:
    """As rows, and where to read each."""
    read = [range(window.own.start + window.shift, window.own.stop + window.shift) for window in windows]
    return [EncodedText.of(window.ids) for window in windows], read


def word_tags(text: WindowedText, token_labels: Sequence[int], labels: Sequence[str]) -> list[str]:
    return [OUTSIDE if first is None else labels[token_labels[first]] for first in text.first_tokens]


def tag_answers(
    network: TaskNetwork, tokenizer: Tokenizer, rows: Sequence[TaggedText]
) -> list[tuple[WindowedText, Answer]]:
    """A span's probability is the mean of its words'."""
    texts = [split_into_windows(row, tokenizer, network.seq_len) for row in rows]
    encoded, read = encode_windows([window for text in texts for window in text.windows])
    scores, answers = iter(run_head(network, encoded, read)), []
    for row, text in zip(rows, texts, strict=True):
        best = [next(scores).softmax(dim=1).max(dim=1) for _ in text.windows]
        chances = [chance for part in best for chance in part.values.tolist()]
        tags = word_tags(
            text, [label for part in best for label in part.indices.tolist()], network.task.labels
        )
        spans = []
        for first, last, label in tags_to_word_spans(tags):
            span = Entity(text.words[first][0], text.words[last - 1][1], label)
            chance = sum(chances[token or 0] for token in text.first_tokens[first:last]) / (last - first)
            spans.append(span._asdict() | {"text": row.text[span.start : span.end], "probability": chance})
        answers.append((text, {"prediction": spans, "predicted_tags": tags}))
    return answers


_FRAMES_AT_ONCE = 2**15  # read together, and sorted by length


class ClipFinder:
    """Finds the recordings, or segments of them, that a table like `sample` names for a network."""

    def __init__(self, network: Network, sample: Sequence[Row], asked: ColumnChoice) -> None:
        task = network.architecture.task
        if task and task.audio_column:
            asked = asked.with_default([task.audio_column], sample[0])
        self.column = find_audio_column(sample, asked)
        self._key, self._features, self._cache = asked.key, features_of(network), Cache()
        times = task.segment_columns if task else None
        self._times = times if times is not None and all(map(sample[0].has, times)) else None
        self._any_usable = False

    def clips(self, rows: Sequence[Row]) -> tuple[list[Clip | BadClip], str | None]:
        """One for each row, and a report of the faults. That is an error while no row has been usable."""
        recordings = measure_clips(locate_audio(rows, self.column, self._key), self._cache)
        found = apply_segments(recordings, rows, self._times)
        for clip in usable_clips(found).values():
            clip.check_fit(self._features)
            self._any_usable = True
        return found, report_bad_clips(found, self._cache, others_usable=self._any_usable)


def find_clips(
    network: Network, rows: Sequence[Row], asked: ColumnChoice
) -> tuple[list[Clip | BadClip], str | None]:
    """One for each row of a whole table, and a report of the faults among them."""
    return ClipFinder(network, rows, asked).clips(rows)


def check_text(rows: Sequence[Row], asked: ColumnChoice) -> None:
    """For a model that reads text, which would take the names of recordings for that."""
    if rows[0].is_recording or "audio" in asked.key or list(rows[0].fields) == [AUDIO]:
        raise ModelError(f"The model reads text, not audio such as that of {rows[0].path}.")


def usable_clips(found: Sequence[Clip | BadClip]) -> dict[int, Clip]:
    """By row."""
    return {index: clip for index, clip in enumerate(found) if isinstance(clip, Clip)}


def chunk_states(
    network: Network, clips: Sequence[Clip], depths: Sequence[int], context: int
) -> Iterator[Iterator[Tensor]]:
    """For each clip in turn, and each chunk of it: [stacked frames, depths, hidden].

    They are made as they are taken, so memory does not grow with the audio. Take all of one clip's first.
    """
    chunks = [ClipSlice.whole(clip, features_of(network)).chunks(context) for clip in clips]
    states = _states(network, [chunk for own in chunks for chunk in own], depths)
    return (islice(states, len(own)) for own in chunks)


def frame_states(network: Network, clip: Clip, chunks: Iterator[Tensor]) -> Tensor:
    """[frames, depths, hidden], at the features' rate: a stack's state stands for each of its frames."""
    features, states = features_of(network), torch.cat(list(chunks))
    return states[(torch.arange(clip.frames(features)) // features.stack).clamp_max(len(states) - 1)]


def mean_state(chunks: Iterator[Tensor]) -> Tensor:
    sums, sizes = zip(*((chunk.sum(dim=0), len(chunk)) for chunk in chunks), strict=True)
    return torch.stack(sums).sum(dim=0) / sum(sizes)


@torch.no_grad()
def audio_scores(network: AudioClassifier, clips: Sequence[Clip]) -> Tensor:
    """[clips, labels], in the target's own unit."""
    scores = [
        network.from_means(mean_state(chunks)[None].to(network.device)).values.cpu()
        for chunks in chunk_states(network, clips, network.depths, network.seq_len)
    ]
    return label_scores(torch.cat(scores), network.task).double() * network.task.scale + network.task.shift


@torch.no_grad()
def _states(network: Network, chunks: Sequence[ClipSlice], depths: Sequence[int]) -> Iterator[Tensor]:
    source, device = FeatureReader(features_of(network)), network.device
    at_once = max(1, _FRAMES_AT_ONCE * len(chunks) // sum(chunk.length for chunk in chunks) // len(depths))
    for first in range(0, len(chunks), at_once):
        frames, found = source.read(chunks[first : first + at_once]), dict[int, Tensor]()
        for batch in batch_by_length(list(map(len, frames)), device):
            inputs = FrameInputs.of_clips([[frames[index]] for index in batch])
            states = network.states_at(inputs.to(device), depths).float().cpu()
            found.update(zip(batch, states.split(inputs.sizes.tolist()), strict=True))
        report_progress("Running the model", first + len(frames), len(chunks))
        yield from (found[index] for index in range(len(frames)))
