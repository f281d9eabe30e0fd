"""What an evaluation found, as lines for a terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etude.reporting.text import figure, number, one_line

EARLY_ENDS = {"patience": "since validation had ceased to improve", "callback": "as a callback asked"}
_WIDEST_MATRIX = 16
_MOST_LINES = 50
_SAMPLES_SHOWN = 3


def figure_lines(result: Mapping[str, Any]) -> list[str]:
    """Each with its standard error, if it has one."""
    return [
        figure(name, value, result.get(f"{name}_stderr"))
        for name, value in result.items()
        if isinstance(value, int | float) and not name.endswith("_stderr")
    ]


def detail_lines(details: Mapping[str, Any]) -> list[str]:
    """A blank line comes before each table."""
    lines = []
    for name, lines_of in {"classes": _classes, "tests": _tests, "confusion": _confusion}.items():
        if table := _if_usual(lines_of, details.get(name)):
            lines += ["", *table]
    return lines + sample_lines(details.get("samples", ()))


def sample_lines(samples: Sequence[Mapping[str, Any]]) -> list[str]:
    return _if_usual(_samples, samples)


def mistakes_in(confusion: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    """Of a confusion matrix, the commonest first: how often, the true class, and the one that was chosen.

    The matrix is stored whole as `counts`, or for many classes as its `cells` that are not zero.
    """
    cells = confusion.get("cells") or (
        (true, chosen, count)
        for true, row in enumerate(confusion["counts"])
        for chosen, count in enumerate(row)
    )
    return sorted(
        ((count, true, chosen) for true, chosen, count in cells if count and true != chosen), reverse=True
    )


def _if_usual(lines_of: Callable[[Any], list[str]], detail: Any) -> list[str]:
    """A user's objective may keep anything under one of our names. Only the report shows that."""
    try:
        return lines_of(detail) if detail else []
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


def _samples(samples: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    for sample in samples[:_SAMPLES_SHOWN]:
        prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
        lines.append(f"  {prompt[-60:]!r} -> {sample['text'][:200]!r}")
    return lines


def _classes(classes: Mapping[str, Mapping[str, float]]) -> list[str]:
    first = next(iter(classes.values()))
    names = [
        "precision",
        "recall",
        "f1",
        *(name for name in ("average_precision", "threshold") if name in first),
    ]
    rows = [
        [label, *(f"{own[n]:.3f}" for n in names), f"{own['support']:,}"] for label, own in classes.items()
    ]
    rest = [f"and {len(rows) - _MOST_LINES:,} more"] if len(rows) > _MOST_LINES else []
    return (
        table_lines([["", *(name.replace("_", " ") for name in names), "support"], *rows[:_MOST_LINES]])
        + rest
    )


def _tests(tests: Mapping[str, Mapping[str, float]]) -> list[str]:
    columns = list(next(iter(tests.values())))
    rows = [[name, *(number(own[column]) for column in columns)] for name, own in tests.items()]
    return table_lines([["", *(name.replace("_", " ") for name in columns)], *rows]) if len(rows) > 1 else []


def _confusion(confusion: Mapping[str, Any]) -> list[str]:
    labels, counts = confusion["labels"], confusion.get("counts")
    if counts and len(labels) <= _WIDEST_MATRIX:
        rows = [[label, *map(str, row)] for label, row in zip(labels, counts, strict=True)]
        return table_lines([["true \\ predicted", *(label[:10] for label in labels)], *rows])
    worst = (
        [labels[true], labels[chosen], str(count)] for count, true, chosen in mistakes_in(confusion)[:10]
    )
    return table_lines([["most confused", "taken for", "rows"], *worst])


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(one_line, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
