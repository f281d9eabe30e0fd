"""What an evaluation found, as lines for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from etude.reporting.text import figure, one_line

_WIDEST_MATRIX = 16
_MOST_LINES = 50
_SAMPLES_SHOWN = 3


def figure_lines(result: Mapping[str, Any]) -> list[str]:
    """Each with its standard error, if it has one."""
    return [
        figure(name, value) + (f" ± {result[f'{name}_stderr']:.3f}" if f"{name}_stderr" in result else "")
        for name, value in result.items()
        if isinstance(value, int | float) and not name.endswith("_stderr")
    ]


def detail_lines(details: Mapping[str, Any]) -> list[str]:
    lines = []
    if classes := details.get("classes"):
        names = ("precision", "recall", "f1")
        rows = [
            [label, *(f"{own[n]:.3f}" for n in names), f"{own['support']:,}"]
            for label, own in classes.items()
        ]
        lines += ["", *_table([["", *names, "support"], *rows[:_MOST_LINES]])]
        lines += [f"and {len(rows) - _MOST_LINES:,} more"] * (len(rows) > _MOST_LINES)
    if len(tests := details.get("tests", ())) > 1:
        columns = list(next(iter(tests.values())))
        rows = [
            [name, *(f"{own[c]:,}" if isinstance(own[c], int) else f"{own[c]:.3f}" for c in columns)]
            for name, own in tests.items()
        ]
        lines += ["", *_table([["", *(name.replace("_", " ") for name in columns)], *rows])]
    if confusion := details.get("confusion"):
        lines += ["", *_confusion(confusion["labels"], confusion["counts"])]
    for sample in details.get("samples", ())[:_SAMPLES_SHOWN]:
        prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
        lines.append(f"  {prompt[-60:]!r} -> {sample['text'][:200]!r}")
    return lines


def before_and_after(initial: Mapping[str, float], final: Mapping[str, float]) -> list[str]:
    rows = [
        [name.replace("_", " "), f"{initial[name]:.3f}", f"{final[name]:.3f}"]
        for name in final
        if name in initial
    ]
    return _table([["", "before", "after"], *rows])


def _confusion(labels: Sequence[str], counts: Sequence[Sequence[int]]) -> list[str]:
    if len(labels) <= _WIDEST_MATRIX:
        rows = [[label, *map(str, row)] for label, row in zip(labels, counts, strict=True)]
        return _table([["true \\ predicted", *(label[:10] for label in labels)], *rows])
    cells = ((count, true, chosen) for true, row in enumerate(counts) for chosen, count in enumerate(row))
    mistakes = sorted((cell for cell in cells if cell[0] and cell[1] != cell[2]), reverse=True)[:10]
    return _table(
        [["most confused", "taken for", "rows"], *([labels[t], labels[c], str(n)] for n, t, c in mistakes)]
    )


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(one_line, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
