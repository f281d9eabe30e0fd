"""A search's candidates, as a picture of quality against latency."""

from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from etude.utils.files import atomic_file


def draw_frontier(path: Path, results: Mapping[str, Any], more_is_better: bool) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, rows = (
        figure.subplots(),
        sorted(results["candidates"], key=lambda row: row["predicted_milliseconds"]),
    )
    times, scores = ([row[name] for row in rows] for name in ("predicted_milliseconds", "score"))
    axes.scatter(times, scores, s=14, color="tab:gray", label="candidate, at its predicted latency")
    axes.step(times, list(accumulate(scores, max if more_is_better else min)), where="post", label="frontier")
    measured = [row for row in rows if "milliseconds" in row]
    axes.scatter(
        *([row[name] for row in measured] for name in ("milliseconds", "score")),
        marker="x",
        color="tab:orange",
        label="finalist, as measured",
    )
    axes.scatter(
        results["milliseconds"], results["score"], s=180, marker="*", color="tab:red", label="winner"
    )
    axes.axvline(results["budget_milliseconds"], color="black", linestyle=":", label="budget")
    axes.set(
        xlabel=f"milliseconds for {results['length']} tokens on one thread",
        ylabel=results["scored_by"],
        title=results["shape"],
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with atomic_file(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120)
