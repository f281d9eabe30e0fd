"""How fast recordings become cached features, and in how much memory, at two sizes of corpus."""

import argparse
import json
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import soundfile
import soxr

from benchmarks.process import machine, measure, peak_bytes
from etude.config.settings import build_config
from etude.data.audio.clips import CachedFeatureReader
from etude.data.audio.dataset import AudioDatasetBuilder
from etude.data.audio.features import FeatureConfig
from etude.data.io.cache import Cache
from etude.data.text.tokenizer import NoTokenizer

_MEL = FeatureConfig("mel", 80, deltas=1)
_KINDS = {"fbank": [FeatureConfig("fbank", 80)], "mel and linear": [_MEL, _MEL.linear]}
_CORPORA = {  # suffix, sample_rate, and whether it is all one file
    "FLAC utterances, 16 kHz": (".flac", 16000, False),
    "MP3 utterances, 44.1 kHz": (".mp3", 44100, False),
    "one FLAC file, 16 kHz": (".flac", 16000, True),
}


def utterances(folder: Path, minutes: float, sample_rate: int) -> Iterator[Any]:
    """Over and over, each time a little quieter, since the cache would hold equal files once."""
    waves = [soxr.resample(*soundfile.read(path), sample_rate) for path in sorted(folder.iterdir())]
    seconds = 0.0
    for wave in cycle(waves):
        if seconds >= 60 * minutes:
            return
        yield wave * (0.9 - 0.5 * seconds / (60 * minutes))
        seconds += len(wave) / sample_rate


def write_corpus(
    source: Path, folder: Path, minutes: float, suffix: str, sample_rate: int, joined: bool
) -> None:
    folder.mkdir()
    if joined:
        with soundfile.SoundFile(folder / f"all{suffix}", "w", sample_rate, 1) as file:
            for wave in utterances(source, minutes, sample_rate):
                file.write(wave)
        return
    for index, wave in enumerate(utterances(source, minutes, sample_rate)):
        soundfile.write(folder / f"{index}{suffix}", wave, sample_rate)


def extract(folder: Path, kind: str) -> None:
    """What `etude prepare` does with audio: find, hash, check, decode, compute and write to the disk."""
    started, cache = time.perf_counter(), folder.with_name("cache")
    config = build_config({"data.train": folder, "data.valid": 0, "data.cache": cache})
    groups = AudioDatasetBuilder(config).tokenize(NoTokenizer()).groups
    for features in _KINDS[kind]:
        CachedFeatureReader(features, groups, Cache(str(cache)))
    speed = sum(clip.info.seconds for clip in groups[0]) / (time.perf_counter() - started)
    print(json.dumps([speed, peak_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)]))
    shutil.rmtree(cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder of a few mono recordings, such as LibriSpeech's")
    parser.add_argument("--minutes", type=float, default=15, help="in the smaller corpus")
    parser.add_argument("--extract", choices=_KINDS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.extract:
        extract(arguments.speech, arguments.extract)
        return
    print(machine())
    for title, form in _CORPORA.items():
        for minutes in (arguments.minutes, 10 * arguments.minutes):
            with tempfile.TemporaryDirectory() as scratch:
                corpus = Path(scratch, "corpus")
                write_corpus(arguments.speech, corpus, minutes, *form)
                for kind in _KINDS:
                    speed, peak = json.loads(
                        measure("-m", "benchmarks.features", corpus, "--extract", kind).stdout
                    )
                    print(
                        f"{title:26}{minutes:5.0f} min  {kind:16}{speed:7,.0f}x  {peak / 1e6:4.0f} MB",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
