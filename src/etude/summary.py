"""How a run ended, as `summary.json` holds it."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Spread:
    """How far a figure would move with other held-out data of the same kind."""

    stderr: float
    parts: int  # that it was estimated from: one more than its degrees of freedom


@dataclass(frozen=True)
class Summary:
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
