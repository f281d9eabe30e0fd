"""Numbers, names and settings as the page writes them."""

import json
import math
import re
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from etude.reporting.credentials import without_secrets

MISSING = "–"
WHEN = {"initial": "before training", "train": "training", "valid": "validation", "test": "test"}
_UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


def number(value: float | None) -> str:
    """Four digits."""
    if value is None or not math.isfinite(value):
        return MISSING
    if isinstance(value, int) or 1e3 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return _short_exponent(f"{value:#.4g}" if 1e-3 <= abs(value) < 1e3 else f"{value:.3g}")


def compact(value: float | None, digits: int = 3) -> str:
    """`1.2M`"""
    if value is None or not math.isfinite(value):
        return MISSING
    value = float(f"{value:.{digits}g}")
    size, unit = next((each for each in _UNITS if each[0] <= abs(value) < 1e15), (1, ""))
    return _short_exponent(f"{value / size:.{digits}g}") + unit


def length_of_time(seconds: float) -> str:
    if not math.isfinite(seconds):
        return MISSING
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.0f} ms"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def moment(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return MISSING


def some_of(steps: Sequence[int], most: int = 6) -> str:
    """`steps 3, 7 to 9 and 12`"""
    streaks = [[step for _, step in own] for _, own in groupby(enumerate(steps), lambda at: at[1] - at[0])]
    words = [f"{own[0]:,}" + f" to {own[-1]:,}" * (len(own) > 1) for own in streaks[:most]]
    words += [f"{sum(map(len, streaks[most:])):,} more"] * (len(streaks) > most)
    listed = " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
    return f"step{'s' * (len(steps) > 1)} {listed}"


def some_names(names: Sequence[str], most: int = 6) -> str:
    """`a, b and 3 more`"""
    words = list(names[:most])
    if len(names) > most:
        words.append(f"{len(names) - most:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def title_of(name: str) -> str:
    return re.sub(r"\b(f1|auc|rmse|mae|r2|kl|seat)\b", lambda word: word[0].upper(), name.replace("_", " "))


def setting(key: str, value: Any) -> str:
    """As it would be typed."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    value = without_secrets(value, key)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def _short_exponent(text: str) -> str:
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").rstrip(".")
