"""Transcribing recordings of any length, with a CTC head or with Whisper, and the rates of their errors."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.data.audio.clips import Clip
from etude.data.audio.decoding import import_speech_library
from etude.data.audio.features import input_features
from etude.data.audio.pauses import cut_at_pauses
from etude.data.audio.transcripts import TranscriptDatasetBuilder, normalize_transcript
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.model.config import SPEECH_DECODER, SPEECH_ENCODER, SPEECH_SEQ2SEQ, WAVE_ENCODER, TaskConfig
from etude.model.encoder_decoder import EncoderDecoder
from etude.model.heads import TaskNetwork, Transcriber
from etude.model.networks import Network
from etude.tasks.audio import build_clip_pipeline
from etude.tasks.base import Answer, Pipeline, TableSample, Task, in_row_order, map_by_length
from etude.tasks.ctc import collate_audio, count_frames, decode_frames
from etude.tasks.metrics import safe_divide
from etude.tasks.text_metrics import space_out
from etude.tasks.whisper import collate_spectrograms, find_language, list_languages, start_tokens

ERROR_RATES = ("wer", "cer")
_WHISPER_ROW = 256  # the tokens that a window counts as in a batch. Decoding gains from several at once.
_WHISPER_PART = 2 / 3  # of a window. Asked for no times, it leaves words out of a full one.
_LOOP_COMPRESSION = 2.4
_SHORTEST_RETRIED = 3.0  # seconds
_USAGE = """import librosa
from transformers import AutoProcessor

processor, (wave, rate) = AutoProcessor.from_pretrained(folder), librosa.load("recording.wav", sr=16000)
inputs = processor(wave, sampling_rate=rate, return_tensors="pt")
print(processor.batch_decode({}))"""


@torch.no_grad()
def transcribe(
    network: Network, tokenizer: Tokenizer, clips: Sequence[Clip], language: str | None = None
) -> list[str]:
    """Return each clip's transcript. One that is longer than the model reads is cut at its pauses."""
    features = input_features(network.architecture)
    seconds = (network.seq_len - 1) * features.stack / features.frames_per_second
    part_seconds = seconds
    if isinstance(network, EncoderDecoder):
        seconds = network.architecture.context / features.frames_per_second
        part_seconds = _WHISPER_PART * seconds
    by_clip = [cut_at_pauses(clip, part_seconds) if clip.info.seconds > seconds else [clip] for clip in clips]
    parts = [part for own in by_clip for part in own]
    if isinstance(network, EncoderDecoder):
        texts = _generate(network, tokenizer, parts, language)
    elif language:
        raise ConfigError("A language is for Whisper, and this model has a CTC head.")
    else:
        assert isinstance(network, TaskNetwork)
        texts = _label_frames(network, parts)
    return _join_parts(texts, by_clip)


def _join_parts(texts: Sequence[str], by_clip: Iterable[Sequence[Clip]]) -> list[str]:
    """Return each clip's transcript, from the `texts` of all the clips' parts in order."""
    remaining = iter(texts)
    return [" ".join(filter(None, islice(remaining, len(parts)))) for parts in by_clip]


def _label_frames(network: TaskNetwork, clips: Sequence[Clip]) -> list[str]:
    frames = [count_frames(network, clip) for clip in clips]

    def run(batch: list[int]) -> list[str]:
        inputs = collate_audio(network, [clips[at] for at in batch]).to(network.device)
        chosen = network.scores(inputs).argmax(dim=1).cpu().split([frames[at] for at in batch])
        return [decode_frames(each.tolist(), network.task.labels) for each in chosen]

    return in_row_order(map_by_length(run, frames, network.device))


def _generate(
    network: EncoderDecoder, tokenizer: Tokenizer, clips: Sequence[Clip], language: str | None
) -> list[str]:
    """Have Whisper write each clip's text. Where it falls into a loop, it hears the clip again in parts."""
    most = min(network.target_context, network.generation.get("max_length") or network.target_context)
    options: dict[str, Any] = {
        "max_new_tokens": most - len(start_tokens(network)),
        "return_timestamps": False,
    }
    code = language and find_language(network, language)
    if list_languages(network):
        options |= {"task": "transcribe"} | ({"language": code} if code else {})

    def run(batch: list[int]) -> list[str]:
        source = collate_spectrograms(network, [clips[at] for at in batch]).to(network.device)
        return [tokenizer.decode(tokens).strip() for tokens in network.generate(source, **options)]

    texts = in_row_order(map_by_length(run, [_WHISPER_ROW] * len(clips), network.device))
    retried = {
        at: cut_at_pauses(clip, clip.info.seconds * 2 / 3)
        for at, clip in enumerate(clips)
        if clip.info.seconds > _SHORTEST_RETRIED and _is_looping(texts[at])
    }
    if retried:
        again = _generate(network, tokenizer, [part for own in retried.values() for part in own], language)
        for at, text in zip(retried, _join_parts(again, retried.values()), strict=True):
            texts[at] = text
    return texts


def _is_looping(text: str) -> bool:
    """Return whether a text repeats itself more than speech does, by the test of Radford et al. (2022)."""
    encoded = text.encode()
    return len(encoded) > _LOOP_COMPRESSION * len(zlib.compress(encoded))


def tally_errors(transcripts: Sequence[str], references: Sequence[str]) -> dict[str, NDArray[np.float64]]:
    """Return [rows, 2] for `wer` and for `cer`: a row's errors, and its normalised reference's length."""
    jiwer, tallies = import_speech_library("jiwer"), {name: list[tuple[int, int]]() for name in ERROR_RATES}
    for pair in zip(references, transcripts, strict=True):
        plain = list(map(normalize_transcript, pair))
        aligned = jiwer.process_words(*map(space_out, plain)), jiwer.process_characters(*plain)
        for name, own in zip(ERROR_RATES, aligned, strict=True):
            wrong = own.substitutions + own.deletions
            tallies[name].append((wrong + own.insertions, wrong + own.hits))
    return {name: np.array(rows, np.float64) for name, rows in tallies.items()}


def _build_pipeline(network: Network, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    def answer_clips(clips: list[Clip]) -> list[Answer]:
        return [{"prediction": text} for text in transcribe(network, tokenizer, clips, sample.language)]

    return build_clip_pipeline(network, sample, answer_clips, {"prediction": None})


def _metrics(tallies: Mapping[str, Tensor], task: TaskConfig) -> dict[str, float]:
    return {name: safe_divide(*tallies[name].tolist()) for name in ERROR_RATES if name in tallies}


CTC_TRANSCRIPTION = Task(
    kind=Transcriber.kind,
    reader=TranscriptDatasetBuilder,
    head=Transcriber,
    stock_class="ForCTC",
    metrics=_metrics,
    pipeline=_build_pipeline,
    title="speech recogniser",
    hub_task="automatic-speech-recognition",
    bodies=(SPEECH_ENCODER, WAVE_ENCODER),
    model_types=("wav2vec2", "hubert"),
    usage=_USAGE.format("model(**inputs).logits.argmax(-1)"),
    per_token=True,
)
WHISPER_TRANSCRIPTION = replace(
    CTC_TRANSCRIPTION,
    kind=SPEECH_SEQ2SEQ,
    head=None,
    stock_class="ForSpeechSeq2Seq",
    bodies=(SPEECH_DECODER,),
    model_types=("whisper",),
    outputs=(),
    usage=_USAGE.format("model.generate(**inputs), skip_special_tokens=True"),
)
