"""The files by which Etude knows its own folders."""

from pathlib import Path

RECORD_FILE = "etude-run.json"  # in a run folder, and copied into each checkpoint
MANIFEST = "manifest.json"  # in a checkpoint
PREDICTIONS = "predictions.jsonl"  # in a finished run, if its objective makes any
PICTURES = "pictures"  # in a run folder, if its objective draws any
PICTURE_NAME = r"(?:initial|valid)-\w+-step-(\d+)\.png"
MEMORY_FILE = "etude-memory.json"  # in a run folder, once a micro-batch has been found to fit
CACHE_TAG = "CACHEDIR.TAG"  # a convention that backup tools follow too


def holds_run(folder: Path) -> bool:
    return (folder / RECORD_FILE).is_file() and not (folder / MANIFEST).exists()


def holds_output(folder: Path) -> bool:
    """A run, a checkpoint or a cache: never part of a user's data."""
    return (folder / RECORD_FILE).is_file() or (folder / CACHE_TAG).is_file()
