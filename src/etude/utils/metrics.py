"""Which way a metric gets better. This imports no PyTorch, so that a report can use it."""

import re
from collections.abc import Mapping
from typing import Literal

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


def find_direction(key: str, declared: Mapping[str, Direction]) -> Direction | None:
    """The direction that was declared for a metric, or else that of the standard metric whose name it has.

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
    """The metric's value on a scale on which lower is better."""
    if direction == "higher":
        return -value
    return value if isinstance(direction, str) else abs(value - direction)
