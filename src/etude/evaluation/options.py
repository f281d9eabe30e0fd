"""The options of `eval`, and which task takes which.

What an evaluation finds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from etude.data.io.columns import ColumnChoice, choose_input_column
from etude.errors import ConfigError, suggest
from etude.utils.metric_logger import Picture
from etude.utils.summary import Spread

_SHOTS = ("shots", "shots_from", "seed")
EVAL_TASKS = {
    "perplexity": ("context", "stride", "wikitext"),
    "masked": ("context",),
    "lambada": (),
    "choice": ("label_column", "choice_column", "answers_from", "scoring", *_SHOTS),
    "classify": ("label_column", "audio_column", "pattern", "label_words", *_SHOTS),
    "tag": ("label_column",),
    "seat": (),
    "crows": (),
    "probe": ("label_column", "audio_column", "fit_on", "layer", "per_frame", "window", "hidden", "seed"),
}
_SCORINGS = ("sum", "normalised", "passage")


@dataclass(frozen=True)
class EvalOptions:
    limit: int | None = None
    encoding: str | None = None
    text_column: str | Sequence[str] | None = None
    label_column: str | Sequence[str] | None = None
    choice_column: str | Sequence[str] | None = None
    answers_from: int | None = None
    context: int | None = None
    stride: int | None = None
    wikitext: bool = False
    scoring: str = "sum"
    pattern: str | None = None
    label_words: Mapping[str, str] | None = None
    shots: int = 0
    shots_from: str | None = None
    seed: int = 0
    audio_column: str | None = None
    fit_on: str | None = None
    layer: int | str = -1
    per_frame: bool = False
    window: int = 1
    hidden: int = 0

    def check(self, task: str) -> None:
        if task not in EVAL_TASKS:
            raise ConfigError(f"There is no task {task}. {suggest(task, EVAL_TASKS)}")
        for field in fields(self):
            given = getattr(self, field.name) != field.default
            if given and field.name not in ("limit", "encoding", "text_column", *EVAL_TASKS[task]):
                owners = " and ".join(name for name, own in EVAL_TASKS.items() if field.name in own)
                raise ConfigError(f"--{field.name.replace('_', '-')} is for {owners}, not for {task}.")
        if self.limit is not None and self.limit < 1:
            raise ConfigError(f"limit is {self.limit}, but should be at least 1.")
        if self.shots < 0 or (self.shots_from and not self.shots):
            raise ConfigError("Give --shots the number of worked examples to put before each row.")
        if self.window < 1 or self.window % 2 == 0 or self.hidden < 0:
            raise ConfigError("--window should be an odd number of frames, and --hidden at least 0.")
        if self.answers_from not in (None, 0, 1):
            raise ConfigError(f"--answers-from is {self.answers_from}, but answers count from 0 or from 1.")
        if self.scoring not in _SCORINGS:
            raise ConfigError(f"There is no scoring {self.scoring}. {suggest(self.scoring, _SCORINGS)}")

    @property
    def text(self) -> ColumnChoice:
        return ColumnChoice(self.text_column, "--text-column")

    @property
    def audio(self) -> ColumnChoice:
        return choose_input_column(self.text_column, self.audio_column)

    @property
    def label(self) -> ColumnChoice:
        return ColumnChoice(self.label_column, "--label-column")

    @property
    def choices(self) -> ColumnChoice:
        return ColumnChoice(self.choice_column, "--choice-column")


class Findings(NamedTuple):
    figures: Mapping[str, float]
    details: Mapping[str, Any] = MappingProxyType({})  # what is no single number, as JSON would hold it
    predictions: Sequence[Mapping[str, Any]] = ()  # one for each row
    pictures: Mapping[str, Picture] = MappingProxyType({})
    spreads: Mapping[str, Spread] = MappingProxyType({})  # of the figures


def mean_with_stderr(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean, and from two values on, its standard error."""
    figures = {name: float(np.mean(values))}
    if len(values) > 1:
        figures[f"{name}_stderr"] = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return figures


def bootstrap_stderr(name: str, counts: Any, figure: Any, draws: int = 1000) -> dict[str, float]:
    """The bootstrap's standard error of a `figure` of summed `counts`, which are [rows, ...]."""
    if (rows := len(counts)) < 2:
        return {}
    random, flat = np.random.default_rng(0), np.asarray(counts, np.float64).reshape(rows, -1)
    kinds, frequencies = np.unique(flat, axis=0, return_counts=True)
    sums = random.multinomial(rows, frequencies / rows, size=draws) @ kinds
    values = [figure(total.reshape(np.shape(counts)[1:])) for total in sums]
    return {f"{name}_stderr": float(np.std(values, ddof=1))}
