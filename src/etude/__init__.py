"""Etude trains transformers. Its public names are those here, in `etude.extend` and in `etude.testing`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from etude.api import (
    doctor,
    embed,
    eval,
    export,
    generate,
    load,
    plan,
    predict,
    prepare,
    recipes,
    report,
    search,
    sweep,
    train,
)
from etude.errors import (
    ConfigError,
    DataError,
    DivergedError,
    EtudeError,
    InputError,
    ModelError,
    OutOfMemoryError,
    PausedEarly,
    ProcessError,
)
from etude.version import __version__

if TYPE_CHECKING:
    from etude.inference.model import Model
    from etude.planning.result import Plan
    from etude.workflows.sweep.command import SweepResult
    from etude.workflows.train import RunResult

__all__ = [
    "ConfigError",
    "DataError",
    "DivergedError",
    "EtudeError",
    "InputError",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "PausedEarly",
    "Plan",
    "ProcessError",
    "RunResult",
    "SweepResult",
    "__version__",
    "doctor",
    "embed",
    "eval",
    "export",
    "generate",
    "load",
    "plan",
    "predict",
    "prepare",
    "recipes",
    "report",
    "search",
    "sweep",
    "train",
]
# OpenMP's idle threads spin for milliseconds, and beside a busy process they take the core from the thread
# that they wait for. It reads this variable once, as PyTorch is imported, which none of the above does.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "500")
# oneDNN and PyTorch's wrapper of it each keep 1,024 kernels, one for each shape. With rows of varied lengths
# those are seldom used again, and they pin enough of the heap to double a small run's memory.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
_WITH_TORCH = {
    "Model": "inference.model",
    "Plan": "planning.result",
    "RunResult": "workflows.train",
    "SweepResult": "workflows.sweep.command",
}


def __getattr__(name: str) -> Any:
    """Import a class that needs PyTorch at its first use, so that `etude --help` stays fast."""
    if name not in _WITH_TORCH:
        raise AttributeError(f"module 'etude' has no attribute {name!r}")
    return getattr(import_module(f"etude.{_WITH_TORCH[name]}"), name)
