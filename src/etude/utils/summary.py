"""How a run ended, as `summary.json` holds it."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Spread:
    """The standard error of a metric: how far it would move with other held-out data of the same kind."""

    stderr: float
    parts: int  # that it was estimated from: one more than its degrees of freedom


@dataclass(frozen=True)
class Source:
    """One source of the training data."""

    share: float  # of the training data, by its size and not by its weight
    epochs: float  # how many times it was read


@dataclass(frozen=True)
class Finding:
    """Something about a run that its user should know, and what to do about it."""

    level: Literal["problem", "warning", "note"]
    title: str
    evidence: str
    remedy: str  # with keys between backticks


@dataclass(frozen=True)
class Verdict:
    """What a finished run's scores are worth. Scores have the keys of `Summary.metrics`."""

    metric: str  # the one that chose the best model, and that the run is judged by
    # Of each metric whose direction is known: lower, higher, neither, or the number to come nearest to.
    directions: dict[str, Literal["lower", "higher", "neither"] | float] = field(default_factory=dict)
    start: dict[str, int | float] = field(default_factory=dict)  # the scores of the model at `start_step`
    start_step: int = 0
    last_phase_start: dict[str, int | float] = field(default_factory=dict)  # if the run had earlier phases
    baseline: dict[str, int | float] = field(default_factory=dict)
    baseline_name: str | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    epochs: float | None = None
    data_name: str = "the training data"  # what an epoch reads
    rounded_to: str | None = None  # the 16-bit type of `model/`, if its weights were scored in fp32
    # The rest follows from the fields above and from the run's metrics.
    data_read: float | None = None  # the share of the training data that was read at least once
    beat_start: bool | None = None  # None where there was nothing to compare
    beat_baseline: bool | None = None
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Summary:
    """How a run ended, and for a finished one the scores of its model."""

    status: Literal["finished", "paused", "failed"]
    step: int
    steps: int
    reason: str | None = None  # why it paused, failed or finished early
    best_step: int | None = None  # the step that `model/` is from
    tokens: int = 0
    skipped_steps: int = 0
    metrics: dict[str, int | float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    spreads: dict[str, Spread] = field(default_factory=dict)  # of the metrics, where there was enough data
    verdict: Verdict | None = None  # of a finished run, if the Etude that ran it gave one
