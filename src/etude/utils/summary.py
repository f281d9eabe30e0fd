"""How a run ended, as `summary.json` holds it, and how much of its data it read, in words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

HARMLESS_EPOCHS = 4  # Muennighoff et al. (2023), "Scaling Data-Constrained Language Models"
_MAX_NAMED_SOURCES = 8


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
    """How a run ended, with the scores of its model if it finished, or paused at a fraction of its length."""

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


def fraction_read(sources: Mapping[str, Source], phases: Sequence[float] = (1.0,)) -> float:
    """Return the fraction of the data that is read at least once.

    Each of the `phases` takes `sources` that many times over, and shuffles the data anew, so for several this
    is the expected fraction. With no sources, the data is read evenly.
    """
    return sum(
        source.share * (1 - math.prod(1 - min(1.0, source.epochs * own) for own in phases))
        for source in list(sources.values()) or [Source(1.0, 1.0)]
    )


def find_repeated_sources(sources: Mapping[str, Source], epochs: float) -> list[str]:
    """Return the sources that are read far more often than the rest, and enough to be memorised."""
    return [name for name, source in sources.items() if source.epochs > max(HARMLESS_EPOCHS, 2 * epochs)]


def format_times(epochs: float) -> str:
    """Return how often something is read, as `12%`, `once` or `2.5 times`."""
    if epochs >= 0.995:
        return "once" if epochs < 1.05 else f"{epochs:,.1f} times"
    return f"{epochs:.0%}" if epochs >= 0.095 else f"{100 * epochs:.2g}%"


def describe_reading(fraction: float, data_name: str, epochs: float, sources: Mapping[str, Source]) -> str:
    """Return words such as `12% of the training data (0.12 epochs)`, with the epochs of each source."""
    detail = _format_epochs(epochs)
    if len(sources) > 1:
        most_read = sorted(sources, key=lambda name: -sources[name].epochs)[:_MAX_NAMED_SOURCES]
        detail = ", ".join(
            f"{_format_epochs(sources[name].epochs)} of {name}" for name in sources if name in most_read
        )
        if len(sources) > _MAX_NAMED_SOURCES:
            detail += f", and no more of {len(sources) - _MAX_NAMED_SOURCES:,} other sources"
    return f"{format_times(fraction) if fraction < 0.995 else '100%'} of {data_name} ({detail})"


def _format_epochs(epochs: float) -> str:
    return f"{epochs:,.2f} epochs" if epochs >= 0.01 else f"{epochs:.2g} epochs"


def describe_data_read(verdict: Verdict) -> str | None:
    """Return `describe_reading` for a finished run, if its verdict has the numbers."""
    if verdict.data_read is None or verdict.epochs is None:
        return None
    return describe_reading(verdict.data_read, verdict.data_name, verdict.epochs, verdict.sources)
