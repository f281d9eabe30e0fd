"""The files by which Etude knows its own folders."""

import hashlib
from pathlib import Path

RECORD_FILE = "etude-run.json"  # in a run folder, and copied into each checkpoint
SPLIT_FILE = "etude-split.safetensors"  # in a run folder
MANIFEST = "manifest.json"  # in a checkpoint
PREDICTIONS = "predictions.jsonl"  # in a finished run, if its objective makes any
PICTURES = "pictures"  # in a run folder, if its objective draws any
PICTURE_NAME = r"(?:initial|valid)-\w+-step-(\d+)\.png"
HISTORY_FILE = "etude-history.jsonl"  # in a run folder
REPORT = "report.html"  # in a run folder, sealed
MODEL_CARD = "README.md"  # in a model's folder, sealed
MEMORY_FILE = "etude-memory.json"  # in a run folder, once a micro-batch has been found to fit
CACHE_TAG = "CACHEDIR.TAG"  # a convention that backup tools follow too


def holds_run(folder: Path) -> bool:
    return (folder / RECORD_FILE).is_file() and not (folder / MANIFEST).exists()


def holds_output(folder: Path) -> bool:
    """A run, a checkpoint or a cache: never part of a user's data."""
    return (folder / RECORD_FILE).is_file() or (folder / CACHE_TAG).is_file()


def sealed(text: str) -> str:
    """HTML or Markdown with a checksum in a last comment, for a file whose name a user's might have too."""
    return f"{text}\n<!-- etude {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def unsealed(text: str) -> str:
    return text.rpartition("\n<!-- etude ")[0]


def is_sealed(path: Path) -> bool:
    """Whether Etude wrote it, and nobody has edited it since."""
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    return text == sealed(unsealed(text))
