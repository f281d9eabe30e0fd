"""Reading run folders, and comparing them.

Made-up text, and settings for runs that take a fraction of a second.
"""

import json
import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from etude.runs.checkpoint import Checkpoint

Folder = str | os.PathLike[str]


def rows_of(run: Folder) -> list[dict[str, Any]]:
    text = (Path(run) / "metrics.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n")[:-1]]


def series(run: Folder, key: str) -> dict[int, Any]:
    return {row["step"]: row[key] for row in rows_of(run) if key in row}


def learning_record(run: Folder) -> list[dict[str, Any]]:
    """All that was logged, in order, but for speed, time and memory."""
    costs = ("speed/", "time/", "memory/")
    return [{key: value for key, value in row.items() if not key.startswith(costs)} for row in rows_of(run)]


def checkpoint_steps(run: Folder) -> list[int]:
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/step-*"))


def checkpoint_of(run: Folder, step: int | None = None) -> Path:
    return Path(run) / "checkpoints" / f"step-{checkpoint_steps(run)[-1] if step is None else step}"


def saved(run: Folder, part: str, step: int | None = None) -> dict[str, Tensor]:
    return {name: lazy.read() for name, lazy in Checkpoint(checkpoint_of(run, step)).tensors(part).items()}


def gradients(run: Folder) -> dict[str, Tensor]:
    """Of a run with the settings of `ONE_GRADIENT`."""
    moments = {name: value for name, value in saved(run, "optimizer").items() if not name.endswith("square")}
    assert any(value.any() for value in moments.values())
    return moments


def worst_relative_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Over tensors. One that is zero but for rounding, as a key bias's gradient is, is held to the others."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max((float(tensor.double().norm()) for tensor in expected.values()), default=0) or 1e-30
    errors = [
        float((actual[name].double() - tensor.double()).norm()) / max(float(tensor.double().norm()), floor)
        for name, tensor in expected.items()
    ]
    return float(torch.tensor([0.0, *errors]).max())  # unlike the built-in, this keeps a NaN


def assert_same_bytes(first: Folder, second: Folder) -> None:
    """The exported networks, the last checkpoint's tensors and callbacks, and all that was logged."""

    def contents(run: Folder) -> dict[Any, Any]:
        exports = {path.relative_to(run): path.read_bytes() for path in Path(run).glob("*/*.safetensors")}
        assert exports
        parts = {part: saved(run, part) for part in ("weights", "optimizer", "carried")}
        tensors = {(part, name): t.numpy().tobytes() for part in parts for name, t in parts[part].items()}
        progress = Checkpoint(checkpoint_of(run)).values()["progress"]
        states = {name: repr(state) for name, state in progress.get("callbacks", {}).items() if state}
        return {**exports, **tensors, **states}

    ours, theirs = contents(first), contents(second)
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    assert learning_record(first) == learning_record(second)


def assert_same_figures(actual: Folder, expected: Folder, tolerance: float) -> None:
    for got, wanted in zip(learning_record(actual), learning_record(expected), strict=True):
        assert got == pytest.approx(wanted, rel=tolerance)


ANIMALS = ["cat", "dog", "heron", "otter", "badger", "lynx", "wren", "toad"]
VERBS = ["sees", "follows", "greets", "avoids", "wakes"]
PLACES = ["river", "meadow", "barn", "café", "forest"]

# The classic start has no zero matrices, which would hide errors upstream of them.
COMMON: dict[str, Any] = {"model.init": "classic", "model.dropout": 0, "data.test": 0.05}
DROPOUT: dict[str, Any] = {"model.dropout": 0.1, "model.attention_dropout": 0.1}
# After one step at a rate of zero, AdamW's and Muon's first moments are a multiple of the gradient.
ONE_GRADIENT: dict[str, Any] = {"train.steps": 1, "optim.lr": 0, "optim.clip": 0}


def stories(count: int, seed: int = 0) -> list[str]:
    """Short documents of unequal length."""
    draw = random.Random(seed)

    def sentence() -> str:
        subject, thing = draw.sample(ANIMALS, 2)
        return f"The {subject} {draw.choice(VERBS)} the {thing} near the {draw.choice(PLACES)}."

    return [" ".join(sentence() for _ in range(draw.randint(1, 5))) for _ in range(count)]


def tiny_settings(data: Any) -> dict[str, Any]:
    return {
        "data.train": data,
        "data.seq_len": 16,
        "tokenizer.vocab_size": 320,
        "model.layers": 2,
        "model.hidden": 32,
        "model.heads": 4,
        "train.steps": 8,
        "train.batch_size": 8,
        "train.device": "cpu",
        "log.every": 1,
        "eval.every": 0,
    }
