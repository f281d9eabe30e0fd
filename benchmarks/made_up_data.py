"""Data for the training workloads. It is made up wherever its content does not change their speed."""

import json
import random
import string
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.process import measure
from benchmarks.rows import (
    DIALOGUES,
    INSTRUCTIONS,
    LONG_SYSTEM_PROMPT,
    REVIEWS,
    SHORT_SYSTEM_PROMPT,
    Row,
    Sampler,
    write_rows,
)
from benchmarks.workloads import BANDS, MEAN_ROW, Workload

_ROW_SPREAD = 11  # in tokens, as SST-2 has it
_ROWS = 6920  # as in SST-2's training set
_CHATS = {
    "short": ([INSTRUCTIONS], SHORT_SYSTEM_PROMPT),
    "long": ([DIALOGUES], LONG_SYSTEM_PROMPT),
    "mixed": ([INSTRUCTIONS, DIALOGUES], SHORT_SYSTEM_PROMPT),
}


def prepare(workload: Workload, folder: Path, sampler: Sampler, steps: int) -> tuple[list[str], str]:
    """Write the data, and return Etude's arguments and the data for its peers."""
    if workload.is_chat:
        sources, system = _CHATS[workload.chats]
        chats = sampler.chats(sources, steps * workload.batch_size, system, answered=True)
        data = write_rows(folder / "chats.jsonl", chats)
    elif workload.is_classification:
        texts = sampler.texts(REVIEWS, _ROWS) if sampler.folder else made_up_reviews(sampler.random)
        data = write_rows(folder / "rows.jsonl", (row | {"label": at % 2} for at, row in enumerate(texts)))
    elif workload.recipe == "tera":
        data = write_utterances(folder / "utterances", workload.seq_len)
    else:
        data = write_text(folder / "text.txt", 2 if workload.device == "cuda" else 1)
    settings = workload.settings() | {"data.train": data, "data.cache": folder / "cache"}
    words = [workload.recipe, *(f"{key}={value}" for key, value in settings.items())]
    if workload.recipe in ("classify", "instruct", "tera"):
        return words, str(data)
    store = measure("-m", "etude", "prepare", *words).stdout.strip().partition(" tokens in ")[2]
    tokenizer = json.loads((Path(store).parent / "tokenizer.json").read_text(encoding="utf-8"))
    assert len(tokenizer["model"]["vocab"]) == workload.vocab_size, "the two sides would not do the same work"
    return words, store


def read_blocks(store: str, length: int) -> np.ndarray:
    """Return the tokens that Etude prepared, as [rows, length]."""
    tokens = np.fromfile(f"{store}.bin", dtype=np.uint16).astype(np.int64)
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def write_text(path: Path, scale: int = 1) -> Path:
    """Made-up words with Zipf's frequencies, varied enough to fill a vocabulary. GPT-2's takes `scale` 2."""
    draw = random.Random(0)
    words = [
        "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(40_000 * scale)
    ]
    chosen = draw.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=400_000 * scale)
    path.write_text(" ".join(chosen), encoding="utf-8")
    return path


def made_up_reviews(draw: random.Random) -> Iterator[Row]:
    """Yield sentences of words that are one token each, with two special tokens to come."""
    words = ["the", "film", "is", "not", "very", "good", "bad", "and", "long", "funny"]
    for _ in range(_ROWS):
        length = min(56, max(2, round(draw.gauss(MEAN_ROW - 2, _ROW_SPREAD))))
        yield {"text": " ".join(draw.choices(words, k=length))}


def write_utterances(folder: Path, longest: int) -> Path:
    """Write utterances of features, from a quarter of `longest` frames to all of it."""
    folder.mkdir()
    draw = np.random.default_rng(0)
    for index, frames in enumerate(draw.integers(longest // 4, longest, 200)):
        np.save(folder / f"{index}.npy", draw.standard_normal((frames, BANDS), np.float32))
    return folder
