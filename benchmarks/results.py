"""What the rounds of a comparison measured, and how that is printed."""

from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

ETUDE, BUSY = "Etude", "Beside a busy process"


class Result(NamedTuple):
    speeds: list[float]  # one for each round
    peak_bytes: int
    start_up_seconds: float | None = None
    agreement: str = ""  # of its output with Etude's


def describe_ratios(ours: list[float], theirs: list[float]) -> str:
    """Return the median and the range of the rounds' ratios."""
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_results(results: Mapping[str, Result], unit: str) -> None:
    """Print a line for each side, with how Etude compares."""
    ours = results[ETUDE]
    for name, result in results.items():
        speed = median(result.speeds)
        started = f"{result.start_up_seconds:4.1f} s to start  " if result.start_up_seconds else ""
        ratio, memory = describe_ratios(ours.speeds, result.speeds), ours.peak_bytes / result.peak_bytes
        compared = {ETUDE: "", BUSY: f"takes {ratio} as long"}.get(
            name, f"Etude has {ratio} its speed in {memory:.0%} of its memory"
        )
        line = (
            f"  {name:22}{speed:9,.{0 if speed >= 100 else 2}f} {unit}/s  {result.peak_bytes / 1e9:.2f} GB  "
        )
        print((line + started + "; ".join(filter(None, (compared, result.agreement)))).rstrip(), flush=True)
