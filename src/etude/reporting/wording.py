"""Putting results into words: numbers, names and settings for the report, and tables for a terminal."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from etude.reporting.redaction import hide_secrets
from etude.utils.formatting import format_metric, format_number, to_one_line
from etude.utils.metrics import TASKS

MISSING = "–"
SPLIT_TITLES = {"initial": "before training", "train": "training", "valid": "validation", "test": "test"}
_UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
EARLY_ENDS = {"patience": "since validation had ceased to improve", "callback": "as a callback asked"}
_WIDEST_MATRIX = 16
_MOST_LINES = 50
_SAMPLES_SHOWN = 3
# The metrics of `etude eval` that describe its data and not the model.
_TASK_COUNTS = re.compile(
    r"(\w+_)?(rows|tokens|token_share)|words|bytes|frames|context|stride|memory|ties|longer_wins"
)


def format_score(value: float | None) -> str:
    """Return a number to four significant digits, or a dash if there is none."""
    if value is None or not math.isfinite(value):
        return MISSING
    if isinstance(value, int) or 1e3 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return _short_exponent(f"{value:#.4g}" if 1e-3 <= abs(value) < 1e3 else f"{value:.3g}")


def format_compact(value: float | None, digits: int = 3) -> str:
    """Return a number with a suffix for its size, as in `1.2M`."""
    if value is None or not math.isfinite(value):
        return MISSING
    value = float(f"{value:.{digits}g}")
    size, unit = next((each for each in _UNITS if each[0] <= abs(value) < 1e15), (1, ""))
    return _short_exponent(f"{value / size:.{digits}g}") + unit


def format_seconds(seconds: float) -> str:
    """Return a duration with its units, as in `250 ms` or `3 min 20 s`."""
    if not math.isfinite(seconds):
        return MISSING
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.0f} ms"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def format_timestamp(seconds: float) -> str:
    """Return the local date and time that is this many seconds after 1970."""
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return MISSING


def list_steps(steps: Sequence[int], most: int = 6) -> str:
    """Return a phrase such as `steps 3, 7 to 9 and 12`."""
    streaks = [[step for _, step in own] for _, own in groupby(enumerate(steps), lambda at: at[1] - at[0])]
    words = [f"{own[0]:,} to {own[-1]:,}" if len(own) > 1 else f"{own[0]:,}" for own in streaks[:most]]
    listed = _join_with_and(words, sum(map(len, streaks[most:])))
    return f"steps {listed}" if len(steps) > 1 else f"step {listed}"


def list_names(names: Sequence[str], most: int = 6) -> str:
    """Return a phrase such as `a, b and 3 more`."""
    return _join_with_and(names[:most], len(names[most:]))


def _join_with_and(words: Sequence[str], left_out: int) -> str:
    *first, last = [*words, f"{left_out:,} more"] if left_out else words
    return f"{', '.join(first)} and {last}" if first else last


def to_title(name: str) -> str:
    """Return a metric's name as words, as in `macro F1`."""
    words = name.replace("rouge_l", "ROUGE-L").replace("chrf", "chrF").replace("_", " ")
    return re.sub(r"\b(f1|auc|rmse|mae|r2|kl|seat|bleu)\b", lambda word: word[0].upper(), words)


def task_title(name: str) -> str:
    """Return a score of `eval.tasks` as words, as in `lambada: last token accuracy`."""
    task, _, metric = name.partition("/")
    return f"{task}: {to_title(metric)}"


def format_setting(key: str, value: Any) -> str:
    """Return a setting's value as it would be typed, unless it is a secret."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    value = hide_secrets(value, key)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def _short_exponent(text: str) -> str:
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").rstrip(".")


def metric_lines(result: Mapping[str, Any]) -> list[str]:
    """Return a line for each metric of an evaluation, with its standard error if it has one."""
    return [
        format_metric(name, value, result.get(f"{name}_stderr"))
        for name, value in result.items()
        if isinstance(value, int | float) and not name.endswith("_stderr")
    ]


def group_task_scores(keys: Iterable[str], prefix: str = TASKS) -> dict[str, list[str]]:
    """Return the names of the scores of each of `eval.tasks` among these keys, without counts and errors."""
    scores: dict[str, list[str]] = {}
    for key in keys:
        found = re.fullmatch(rf"{prefix}/([^/]+)/([^/]+)(?<!_stderr)", key)
        if found and not _TASK_COUNTS.fullmatch(found[2]):
            scores.setdefault(found[1], []).append(found[2])
    return scores


def detail_lines(details: Mapping[str, Any]) -> list[str]:
    """Return an evaluation's tables, each after a blank line, and then its samples."""
    lines = []
    formatters = {"classes": _class_lines, "tests": _test_lines, "confusion": _confusion_lines}
    for name, format_lines in formatters.items():
        if table := _try_format(format_lines, details.get(name)):
            lines += ["", *table]
    return lines + sample_lines(details.get("samples", ()))


def sample_lines(samples: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a line for each of the first few generated samples."""
    return _try_format(_sample_lines, samples)


def find_mistakes(confusion: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    """Return a confusion matrix's mistakes as (count, true class, predicted class), the commonest first.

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


def _try_format(format_lines: Callable[[Any], list[str]], detail: Any) -> list[str]:
    """Return no lines for a detail of another form, as a user's objective may keep. The report shows it."""
    try:
        return format_lines(detail) if detail else []
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


def _sample_lines(samples: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    for sample in samples[:_SAMPLES_SHOWN]:
        prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
        note = f" ({sample['note']})" if sample.get("note") else ""
        lines.append(f"  {prompt[-60:]!r} -> {sample['text'][:200]!r}{note}")
    return lines


def _class_lines(classes: Mapping[str, Mapping[str, float]]) -> list[str]:
    first = next(iter(classes.values()))
    names = ["precision", "recall", "f1"]
    names += [name for name in ("average_precision", "threshold") if name in first]
    header = ["", *(name.replace("_", " ") for name in names), "support"]
    rows = [
        [label, *(f"{own[n]:.3f}" for n in names), f"{own['support']:,}"] for label, own in classes.items()
    ]
    rest = [f"and {len(rows) - _MOST_LINES:,} more"] if len(rows) > _MOST_LINES else []
    return table_lines([header, *rows[:_MOST_LINES]]) + rest


def _test_lines(tests: Mapping[str, Mapping[str, float]]) -> list[str]:
    columns = list(next(iter(tests.values())))
    rows = [[name, *(format_number(own[column]) for column in columns)] for name, own in tests.items()]
    return table_lines([["", *(name.replace("_", " ") for name in columns)], *rows]) if len(rows) > 1 else []


def _confusion_lines(confusion: Mapping[str, Any]) -> list[str]:
    labels, counts = confusion["labels"], confusion.get("counts")
    if counts and len(labels) <= _WIDEST_MATRIX:
        rows = [[label, *map(str, row)] for label, row in zip(labels, counts, strict=True)]
        return table_lines([["true \\ predicted", *(label[:10] for label in labels)], *rows])
    mistakes = find_mistakes(confusion)[:10]
    worst = ([labels[true], labels[chosen], str(count)] for count, true, chosen in mistakes)
    return table_lines([["most confused", "taken for", "rows"], *worst])


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows with their columns aligned: the first to the left, and the others to the right."""
    rows = [list(map(to_one_line, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
