"""A supernet's searches, each as its frontier of quality against latency."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from etude.config.stored import conforming
from etude.digests import value_digest
from etude.engine.run_record import record_in
from etude.errors import InputError
from etude.json_files import read_json
from etude.reporting.page.plots import Chart, Line, Mark, plot
from etude.reporting.page.stored_run import StoredRun
from etude.reporting.page.wording import number
from etude.reporting.text import counted

SEARCHES = "search"  # in a run folder


@dataclass(frozen=True)
class Candidate:
    shape: str
    score: float | None
    predicted_milliseconds: float
    milliseconds: float | None = None  # of a finalist


@dataclass(frozen=True)
class Results:
    shape: str
    score: float
    milliseconds: float
    speedup: float
    scored_by: str
    reference: str
    budget_milliseconds: float
    length: int
    candidates: list[Candidate]  # the best first
    run: str | None = None


def run_digest(path: Path) -> str:
    """A search outlives a run that is overwritten, and is then not the new one's."""
    record, keys = asdict(record_in(path)), ("recipe", "typed", "data", "settings", "launchers")
    return value_digest({key: record[key] for key in keys})[:16]


def frontiers(run: StoredRun) -> list[Chart]:
    charts = []
    for file in sorted((run.path / SEARCHES).glob("*/results.json")):
        with suppress(InputError):
            results = conforming(Results, read_json(file), file.name)
            if results.run in (None, run_digest(run.path)) and (
                chart := _frontier(results, file.parent.name)
            ):
                charts.append(chart)
    return charts


def _frontier(results: Results, name: str) -> Chart | None:
    rows = [
        (row, row.score) for row in results.candidates if row.score is not None and abs(row.score) < 1e100
    ]
    if not rows:
        return None

    def dots(title: str, style: str, own: list[tuple[str, float, float]]) -> Line:
        notes = [f"{shape}: {number(score)} in {time:.3g} ms" for shape, time, score in own]
        return Line(title, [(time, score) for _, time, score in own], f"{style} dots loose", notes)

    tried = [(row.shape, row.predicted_milliseconds, score) for row, score in rows]
    measured = [(row.shape, row.milliseconds, score) for row, score in rows if row.milliseconds]
    times = [time for _, time, _ in tried + measured] + [results.budget_milliseconds]
    stairs, until = [], max(times)
    for _, time, score in tried:  # each that is faster than all the better ones
        if time <= until:
            stairs += [(until, score), (time, score)]
            until = time
    lines = [
        Line("frontier", stairs[::-1], "c0 mute"),
        dots("candidate, at its predicted time", "grey", tried),
        dots("finalist, as measured", "c2", measured),
        dots("winner", "c1 big", [(results.shape, results.milliseconds, results.score)]),
    ]
    room = 0.04 * (max(times) - min(times))
    drawn = plot(
        lines,
        [Mark("budget", results.budget_milliseconds, "limit")],
        f"milliseconds for {results.length} tokens on one thread",
        (min(times) - room, max(times) + room),
    )
    caption = (
        f"Of {counted(len(rows), 'sub-model')}, the best within {results.budget_milliseconds:.3g} ms is "
        f"{results.shape}. It scores {number(results.score)} in {results.milliseconds:.3g} ms, "
        f"{results.speedup:.2f} times as fast as {results.reference}, and is in {SEARCHES}/{name}/model."
    )
    return Chart(f"{results.scored_by} against latency", {"": drawn}, caption) if drawn else None
