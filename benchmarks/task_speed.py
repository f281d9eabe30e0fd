"""Timing `qa`, `embedder`, `seq2seq` and `transcribe`. The sides take their steps in turn."""

import re
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.models import fetch_model
from benchmarks.results import ETUDE, Result, print_results
from benchmarks.rows import DIALOGUES, PASSAGES, SENTENCES, TRIPLETS, Row, Sampler, write_rows
from benchmarks.turns import Side
from benchmarks.workloads import Workload

_WORDS_A_SECOND = 2.5


def draw_rows(recipe: str, sampler: Sampler, folder: Path) -> Iterator[Row]:
    """Yield rows without end. Questions and recordings are made up, since only their lengths matter."""
    sentences = (text for (text,) in sampler.rows(SENTENCES))
    if recipe == "qa":
        for (context,) in sampler.rows(PASSAGES):
            word = sampler.random.choice(list(re.finditer(r"\w+", context)))
            answers = {"text": [word[0]], "answer_start": [word.start()]}
            yield {"question": next(sentences), "context": context, "answers": answers}
    elif recipe == "transcribe":
        yield from _draw_recordings(sentences, sampler, folder)
    source = TRIPLETS if recipe == "embedder" else DIALOGUES
    yield from (dict(zip(source.columns, row, strict=True)) for row in sampler.rows(source))


def _draw_recordings(sentences: Iterator[str], sampler: Sampler, folder: Path) -> Iterator[Row]:
    import numpy as np
    import soundfile

    for number, sentence in enumerate(sentences):
        words, path = re.findall("[A-Za-z]+", sentence)[:20] or ["a"], folder / f"{number}.wav"
        samples = int(16000 * (1 + len(words) / _WORDS_A_SECOND))
        soundfile.write(path, np.random.default_rng([sampler.seed, number]).normal(0, 0.05, samples), 16000)
        yield {"audio": str(path), "text": " ".join(words)}


def time_task(workload: Workload, options: Namespace, folder: Path) -> None:
    """Time a run of one epoch in each round, so that both sides read the same rows, each in its own order."""
    model, (peer,) = fetch_model(str(workload.pretrained), folder), workload.peers
    rows = draw_rows(workload.recipe, Sampler(options.data, options.seed), folder)
    speeds, peaks = {ETUDE: list[float](), peer: []}, {}
    for round_ in range(options.rounds):
        data = write_rows(folder / f"{round_}.jsonl", islice(rows, workload.steps * workload.batch_size))
        own = {"model.pretrained": model, "data.train": data, "data.cache": folder / "cache"}
        settings = workload.settings() | own | {"train.steps": workload.steps, "out": folder / "etude"}
        del settings["model.dropout"]  # both sides have the model's own
        words = (f"{key}={value}" for key, value in settings.items())
        sides = {
            ETUDE: Side("benchmarks.etude_side", 0, workload.batch_size, workload.recipe, *words),
            peer: Side(
                "benchmarks.task_side", workload.as_json(), model, data, workload.steps, folder / "peer"
            ),
        }
        for _ in range(workload.steps):
            for side in sides.values():
                side.step()
        for name, side in sides.items():
            speeds[name].append(
                sum(turn.count for turn in side.turns) / sum(turn.seconds for turn in side.turns)
            )
            peaks[name] = max(peaks.get(name, 0), side.finish())
    print_results({name: Result(speeds[name], peaks[name], None, "") for name in speeds}, "rows")
