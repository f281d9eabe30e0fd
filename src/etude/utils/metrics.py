"""Metrics: how one is declared, which way it gets better, and the interface of whatever records them.

This imports no PyTorch, since the report uses it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from etude.errors import ConfigError
from etude.utils.summary import Summary

# A number is the value to come nearest to, such as 0.5 for a preference that should be even.
# "neither" is for a count or a statistic that describes a run and does not judge it.
Direction = Literal["lower", "higher", "neither"] | float

_STANDARD: dict[Direction, re.Pattern[str]] = {
    "higher": re.compile(
        r"(^|_)(accuracy|f1|precision|recall|auc|pearson|spearman|r2|exact_match|mrr|ndcg|bleu|chrf|rouge_l)(_at_\d+)?$"
    ),
    "lower": re.compile(r"(^|_)((log)?loss|perplexity|bits_per_[a-z]+|r?mse|mae|error(_rate)?|wer|cer)$"),
}
# With one of these words a standard name may mean its opposite, as `neg_loss` and `drop_in_accuracy` do.
_REVERSING = re.compile(
    r"(^|_)(neg[a-z]*|minus|inv|inverse|inverted|reciprocal|over|not|non|no|of|in|drop|lost|gain|delta)_"
)
TASKS = "eval"  # the keys of `eval.tasks` are eval/NAME/METRIC, and before training initial/eval/NAME/METRIC
Value = TypeVar("Value")
Picture = Mapping[str, Any]  # panels by title, each an array of [time, height] on one scale


@dataclass(frozen=True)
class Metric:
    """A metric's name and direction, which are stored with the run.

    Its value comes from `Objective.metrics`, out of sums that merge over batches and ranks. A metric that no
    sums can give, such as BLEU, has `from_answers` instead: a function of all of a split's `Output.answers`.
    """

    name: str
    direction: Direction
    from_answers: Callable[[Sequence[Mapping[str, Any]]], float] | None = None

    def __post_init__(self) -> None:
        if self.direction not in ("lower", "higher", "neither") and not isinstance(
            self.direction, int | float
        ):
            raise ConfigError(
                f"The metric {self.name} has the direction {self.direction!r}. "
                'Give "lower", "higher", "neither", or the number that it should come nearest to.'
            )


def find_direction(key: str, declared: Mapping[str, Direction]) -> Direction | None:
    """Return the declared direction of a metric, or else that of the standard metric whose name it has.

    `key` may begin with a split and a source, as in `valid/books.txt/loss`. None means that the direction is
    unknown: no other name is guessed at.
    """
    name = key.rpartition("/")[2]
    if name in declared:
        return declared[name]
    if _REVERSING.search(name):
        return None
    return next((direction for direction, names in _STANDARD.items() if names.search(name)), None)


def without_tasks(metrics: Mapping[str, Value]) -> dict[str, Value]:
    """Return a run's own validation and test metrics, without those of `eval.tasks`."""
    return {key: value for key, value in metrics.items() if not key.startswith(f"{TASKS}/")}


def to_cost(value: float, direction: Direction) -> float:
    """Return the metric's value on a scale on which lower is better."""
    if direction == "higher":
        return -value
    return value if isinstance(direction, str) else abs(value - direction)


class MetricLogger:
    """Receives a run's metrics from the trainer, on rank 0 only. Every method is optional."""

    def start(self, step: int, steps: int) -> None:
        """Prepare for training from `step` to `steps`, and discard whatever was logged for later steps."""

    def log_step(self, step: int, metrics: Mapping[str, float], tokens: int) -> None:
        """Note that a step has ended, with the few metrics that show progress. This must be quick."""

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record training or evaluation metrics."""

    def log_details(self, step: int, details: Mapping[str, Any]) -> None:
        """Record an evaluation's results that are not numbers, such as samples or a confusion matrix."""

    def log_pictures(self, step: int, pictures: Mapping[str, Picture]) -> None:
        """Record an evaluation's pictures."""

    def flush(self) -> None:
        """Get all that was logged onto the disk, since a checkpoint is about to be written."""

    def finish(self, summary: Summary) -> None:
        """Record that the run has finished, paused or failed. Its `summary.json` is written next."""

    def close(self) -> None:
        """Release what the logger holds. This is called after a crash too."""
