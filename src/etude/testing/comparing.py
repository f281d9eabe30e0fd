"""Read what a run stored, and assert that two runs agree."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from etude.runs.checkpoint import Checkpoint

Folder = str | os.PathLike[str]


def read_metrics(run: Folder) -> list[dict[str, Any]]:
    """Return the complete rows of `metrics.jsonl`, which the run may still be writing."""
    text = (Path(run) / "metrics.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n")[:-1]]


def series(run: Folder, key: str) -> dict[int, Any]:
    """Return the logged values of one metric, by step."""
    return {row["step"]: row[key] for row in read_metrics(run) if key in row}


def learning_record(run: Folder) -> list[dict[str, Any]]:
    """Return the logged rows without speed, time and memory, which differ between equal runs."""
    costs = ("speed/", "time/", "memory/")
    return [
        {key: value for key, value in row.items() if not key.startswith(costs)} for row in read_metrics(run)
    ]


def checkpoint_steps(run: Folder) -> list[int]:
    """Return the steps that have a checkpoint, in order."""
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/step-*"))


def find_checkpoint(run: Folder, step: int | None = None) -> Path:
    """Return the folder of a step's checkpoint, by default the last."""
    return Path(run) / "checkpoints" / f"step-{checkpoint_steps(run)[-1] if step is None else step}"


def load_tensors(run: Folder, part: str, step: int | None = None) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint's `weights`, `optimizer` or `carried` part."""
    return {name: lazy.read() for name, lazy in Checkpoint(find_checkpoint(run, step)).tensors(part).items()}


def gradients(run: Folder) -> dict[str, Tensor]:
    """Return a multiple of the gradients of a run that was trained with `ONE_GRADIENT`."""
    moments = {
        name: value for name, value in load_tensors(run, "optimizer").items() if not name.endswith("square")
    }
    assert any(value.any() for value in moments.values())
    return moments


def worst_relative_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Return the largest norm of a tensor's error, relative to the norm of the expected tensor."""
    assert actual.keys() == expected.keys()
    # A tensor that is zero but for rounding, as a key bias's gradient is, is measured against the largest.
    floor = 1e-4 * max((float(tensor.double().norm()) for tensor in expected.values()), default=0) or 1e-30
    errors = [
        float((actual[name].double() - tensor.double()).norm()) / max(float(tensor.double().norm()), floor)
        for name, tensor in expected.items()
    ]
    return float(torch.tensor([0.0, *errors]).max())  # unlike the built-in, this keeps a NaN


def assert_same_bytes(first: Folder, second: Folder, exported: bool = True) -> None:
    """Assert that the last checkpoints, the logged metrics and the final models are equal bit for bit.

    The final model is the export, or for runs that were not `exported` the weights of the best checkpoint.
    """

    def contents(run: Folder) -> dict[Any, Any]:
        paths = (path for path in Path(run).glob("*/*.safetensors") if path.parent.name != "checkpoints")
        exports = {path.relative_to(run): path.read_bytes() for path in paths}
        assert bool(exports) == exported
        parts = {part: load_tensors(run, part) for part in ("weights", "optimizer", "carried")}
        progress = Checkpoint(find_checkpoint(run)).values()["progress"]
        if not exported:
            parts["best"] = load_tensors(run, "weights", progress["best_step"])
        tensors = {(part, name): _to_bytes(t) for part in parts for name, t in parts[part].items()}
        states = {name: repr(state) for name, state in progress.get("callbacks", {}).items() if state}
        return {**exports, **tensors, **states}

    ours, theirs = contents(first), contents(second)
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    assert learning_record(first) == learning_record(second)


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()  # NumPy has no bf16


def assert_same_metrics(actual: Folder, expected: Folder, tolerance: float) -> None:
    """Assert that two runs logged the same metrics, up to a relative tolerance."""
    for actual_row, expected_row in zip(learning_record(actual), learning_record(expected), strict=True):
        assert actual_row == pytest.approx(expected_row, rel=tolerance)
