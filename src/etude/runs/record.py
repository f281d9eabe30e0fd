"""What a run folder says of itself: which run it is, and how that stands. This imports no PyTorch.

How much of its training data a run reads, in numbers and in words. This imports no PyTorch.

The names of the files that Etude writes in a run's folders. Any other file there is the user's.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from etude.config.recipes import read_config
from etude.config.schema import Config
from etude.config.settings import build_config
from etude.config.stored import upgrade_settings, validate_stored
from etude.errors import InputError
from etude.utils.files import (
    MODEL_CARD,
    PICTURE_NAME,
    PICTURES,
    RECORD_FILE,
    REPORT,
    display_path,
    is_sealed,
    read_json,
    remove_own,
    set_aside,
)
from etude.utils.summary import Source, Summary, Verdict

FORMAT = 2
CONFIG_FILE, SUMMARY_FILE, LOCK_FILE = "config.yaml", "summary.json", ".etude-lock"
METRICS_FILE, DETAILS_FILE = "metrics.jsonl", "details.jsonl"


@dataclass(frozen=True)
class RunRecord:
    """What identifies a run, beside its config."""

    recipe: str | None
    typed: dict[str, Any]  # the user's own keys that affect the result
    data: dict[str, Any]  # fingerprints, by key
    settings: dict[str, Any]  # the resolved config it began with, which no edit to config.yaml changes
    exports: list[str]  # the folders that its networks go to, and its predictions
    saved_configs: dict[str, Any]  # of the models it started from, so that continuing needs none of them
    launchers: list[str] = field(default_factory=list)  # of the command that began it
    split: str | None = None  # the digest of its `SPLIT_FILE`, which a run of format 1 does not have
    format: int = FORMAT


def read_record(path: Path) -> RunRecord:
    values = read_json(path / RECORD_FILE)
    if isinstance(version := values.get("format"), int) and version > FORMAT:
        raise InputError(f"{display_path(path)} was written by a later Etude. Upgrade to open it.")
    record: RunRecord = validate_stored(RunRecord, values, display_path(path / RECORD_FILE), InputError)
    typed, settings = (upgrade_settings(each, fill=False) for each in (record.typed, record.settings))
    return replace(record, typed=typed, settings=settings)


def read_run_config(path: Path) -> Config:
    file = path / CONFIG_FILE
    return read_config(file) if file.is_file() else build_config(upgrade_settings(read_record(path).settings))


def read_summary(path: Path) -> Summary | None:
    """None while the run is going on, or after it was killed."""
    if not (file := path / SUMMARY_FILE).is_file():
        return None
    values = read_json(file)
    metrics = {key: value for key, value in values.items() if "/" in key and value is not None}
    return validate_stored(Summary, values | {"metrics": metrics}, display_path(file), InputError)


def is_locked(path: Path) -> bool:
    """A command that starts just now waits longer than this holds the lock."""
    lock = path / LOCK_FILE
    try:
        if lock.is_file():
            with FileLock(lock, timeout=0):
                return False
    except Timeout:
        return True
    except OSError:  # somebody else's folder
        return False
    return False


_HARMLESS_EPOCHS = 4  # Muennighoff et al. (2023), "Scaling Data-Constrained Language Models"
_MOST_NAMED = 8


def fraction_read(sources: Mapping[str, Source], phases: Sequence[float] = (1.0,)) -> float:
    """The share of the data that is read at least once, if each phase takes `sources` that many times over.

    Each phase shuffles the data anew, so for several this is the expected share. With no sources, the data is
    read evenly.
    """
    return sum(
        source.share * (1 - math.prod(1 - min(1.0, source.epochs * own) for own in phases))
        for source in list(sources.values()) or [Source(1.0, 1.0)]
    )


def find_repeated_sources(sources: Mapping[str, Source], epochs: float) -> list[str]:
    """Those whose weight has them read far more often than the rest, and often enough to be memorised."""
    return [name for name, source in sources.items() if source.epochs > max(_HARMLESS_EPOCHS, 2 * epochs)]


def format_times(epochs: float) -> str:
    """`12%` of one epoch, or `2.5 times`."""
    if epochs >= 0.995:
        return "once" if epochs < 1.05 else f"{epochs:,.1f} times"
    return f"{epochs:.0%}" if epochs >= 0.095 else f"{100 * epochs:.2g}%"


def describe_reading(share: float, data_name: str, epochs: float, sources: Mapping[str, Source]) -> str:
    """`12% of the training data (0.12 epochs)`, with the epochs by source if there are several."""
    detail = _epochs(epochs)
    if len(sources) > 1:
        most_read = sorted(sources, key=lambda name: -sources[name].epochs)[:_MOST_NAMED]
        detail = ", ".join(
            f"{_epochs(sources[name].epochs)} of {name}" for name in sources if name in most_read
        )
        if len(sources) > _MOST_NAMED:
            detail += f", and no more of {len(sources) - _MOST_NAMED:,} other sources"
    return f"{format_times(share) if share < 0.995 else '100%'} of {data_name} ({detail})"


def _epochs(epochs: float) -> str:
    return f"{epochs:,.2f} epochs" if epochs >= 0.01 else f"{epochs:.2g} epochs"


def describe_data_read(verdict: Verdict) -> str | None:
    """The `describe_reading` of a finished run, if that is known."""
    if verdict.data_read is None or verdict.epochs is None:
        return None
    return describe_reading(verdict.data_read, verdict.data_name, verdict.epochs, verdict.sources)


_TOKENIZER = r"tokenizer(_config)?\.json"
_CHECKPOINT = (
    rf"{_TOKENIZER}|(manifest|state|model|etude-run)\.json|config\.yaml|(weights|optimizer|carried)\.safetensors"
    r"|(weights|optimizer)/(shard-\d+-)?model-\d+-of-\d+\.safetensors"
)
_MODEL = (
    rf"{_TOKENIZER}|(config|generation_config|adapter_config|etude_cloze|model\.safetensors\.index)\.json"
    r"|(model(-\d+-of-\d+)?|adapter_model|etude_prompts)\.safetensors"
    # What a base model hands down: a multimodal one's processors, and sentence-transformers' modules.
    r"|((video_)?preprocessor_config|processor_config|chat_template)\.json"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
_BY_FOLDER = {
    "checkpoints": rf"step-\d+/({_CHECKPOINT})",
    "tokenizer": _TOKENIZER,
    "tensorboard": r"events\.out\.tfevents\.[^/]+",
    PICTURES: PICTURE_NAME,
}


def is_run_file(folder: Path, name: str) -> bool:
    """`folder` is a checkpoint, or is at the top of a run."""
    if name == MODEL_CARD:
        return is_sealed(folder / name)
    pattern = _CHECKPOINT if re.fullmatch(r"step-\d+", folder.name) else _BY_FOLDER.get(folder.name, _MODEL)
    return bool(re.fullmatch(pattern, name))


def remove_run_files(path: Path) -> None:
    """Delete one of a run's files or folders, but for what the user has put inside."""
    if path.name == REPORT and path.exists() and not is_sealed(path):
        set_aside(path)
    remove_own(path, partial(is_run_file, path))
