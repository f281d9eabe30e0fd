"""Etude trains transformers. The names here are its public Python interface."""

from etude.api import embed, eval, export, generate, load, predict, prepare, recipes, search, train
from etude.errors import (
    ConfigError,
    DataError,
    DivergedError,
    EtudeError,
    InputError,
    ModelError,
    PausedEarly,
    ProcessError,
)
from etude.version import __version__

__all__ = [
    "ConfigError",
    "DataError",
    "DivergedError",
    "EtudeError",
    "InputError",
    "ModelError",
    "PausedEarly",
    "ProcessError",
    "__version__",
    "embed",
    "eval",
    "export",
    "generate",
    "load",
    "predict",
    "prepare",
    "recipes",
    "search",
    "train",
]
