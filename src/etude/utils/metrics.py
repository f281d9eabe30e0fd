"""The declaration of a metric, and which way each gets better. This imports no PyTorch, for the report."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from etude.errors import ConfigError

# A number is the value to come nearest to, such as 0.5 for a preference that should be even.
# "neither" is for a count or a statistic that describes a run and does not judge it.
Direction = Literal["lower", "higher", "neither"] | float

_STANDARD: dict[Direction, re.Pattern[str]] = {
    "higher": re.compile(
        r"(^|_)(accuracy|f1|precision|recall|auc|pearson|spearman|r2|exact_match|mrr|ndcg|bleu|chrf)$"
    ),
    "lower": re.compile(r"(^|_)((log)?loss|perplexity|bits_per_[a-z]+|r?mse|mae|error(_rate)?|wer|cer)$"),
}
# With one of these words a standard name may mean its opposite, as `neg_loss` and `drop_in_accuracy` do.
_REVERSING = re.compile(
    r"(^|_)(neg[a-z]*|minus|inv|inverse|inverted|reciprocal|over|not|non|no|of|in|drop|lost|gain|delta)_"
)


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


def to_cost(value: float, direction: Direction) -> float:
    """Return the metric's value on a scale on which lower is better."""
    if direction == "higher":
        return -value
    return value if isinstance(direction, str) else abs(value - direction)
