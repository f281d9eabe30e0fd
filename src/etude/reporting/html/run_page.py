"""The page of one run.

Keeping a run's `report.html` up to date.

A supernet's searches, each as its frontier of quality against latency.
"""

import math
import os
import time
from contextlib import suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config.settings import DATA_KEYS, Settings
from etude.config.stored import validate_stored
from etude.errors import InputError
from etude.reporting.html.exhibits import (
    Score,
    find_scored_step,
    is_leading,
    is_score,
    read_details,
    read_scores,
)
from etude.reporting.html.plots import NOISY, Chart, Curves, Line, Mark, plot
from etude.reporting.html.rendering import PagePaths, render
from etude.reporting.redaction import hide_home
from etude.reporting.stored_run import REASONS, MetricsLog, StoredRun, entries, time_shares
from etude.reporting.verdict import build_verdict, diagnose
from etude.reporting.wording import SPLIT_TITLES, format_score, format_setting, to_title
from etude.runs.record import METRICS_FILE, describe_data_read, read_record
from etude.utils.files import (
    REPORT,
    atomic_file,
    display_path,
    is_sealed,
    read_json,
    seal,
    set_aside,
    value_digest,
)
from etude.utils.formatting import format_count, shell_quote
from etude.utils.logging import logger
from etude.utils.metric_logger import MetricLogger
from etude.utils.summary import Summary, Verdict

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
    record, keys = asdict(read_record(path)), ("recipe", "typed", "data", "settings", "launchers")
    return value_digest({key: record[key] for key in keys})[:16]


def frontiers(run: StoredRun) -> list[Chart]:
    charts = []
    for file in sorted((run.path / SEARCHES).glob("*/results.json")):
        with suppress(InputError):
            results = validate_stored(Results, read_json(file), file.name)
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
        notes = [f"{shape}: {format_score(score)} in {latency:.3g} ms" for shape, latency, score in own]
        return Line(title, [(latency, score) for _, latency, score in own], f"{style} dots loose", notes)

    tried = [(row.shape, row.predicted_milliseconds, score) for row, score in rows]
    measured = [(row.shape, row.milliseconds, score) for row, score in rows if row.milliseconds]
    times = [latency for _, latency, _ in tried + measured] + [results.budget_milliseconds]
    stairs, until = [], max(times)
    for _, latency, score in tried:  # each that is faster than all the better ones
        if latency <= until:
            stairs += [(until, score), (latency, score)]
            until = latency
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
        f"Of {format_count(len(rows), 'sub-model')}, the best within {results.budget_milliseconds:.3g} ms is "
        f"{results.shape}. It scores {format_score(results.score)} in {results.milliseconds:.3g} ms, "
        f"{results.speedup:.2f} times as fast as {results.reference}, and is in {SEARCHES}/{name}/model."
    )
    return Chart(f"{results.scored_by} against latency", {"": drawn}, caption) if drawn else None


_MOST_HEADLINES, _MOST_ENTRIES = 3, 100
_COMPARED = ("baseline", "start", "model")


def run_page(run: StoredRun) -> str:
    """The page is for sharing, so it names files without saying where they are."""
    curves, scores, names = Curves(run), read_scores(run), PagePaths([run])
    verdict = build_verdict(run) if run.status == "finished" else None
    history = [entry._replace(text=names.in_text(entry.text)) for entry in entries(run)]
    settings, rows = names.settings(run), _score_rows(run, scores, verdict)
    command = f"etude train {shell_quote(f'{hide_home(run.path.name)}/config.yaml')}"
    return render(
        "run.html",
        run=run,
        standing=_standing(run),
        command=command if run.status in ("paused", "interrupted", "crashed") else None,
        headlines=_headlines(scores, verdict),
        findings=names.findings(diagnose(run)),
        verdict=verdict,
        reading=verdict and describe_data_read(verdict),
        noisy=NOISY,
        loss=curves.loss(),
        curves=curves.objective() + curves.optimizer(),
        experts=curves.experts(),
        callbacks=curves.callbacks(),
        costs=curves.costs(),
        scores=rows,
        columns=_score_columns(rows),
        has_intervals=any(score.interval for score in scores.values()),
        scored_at=find_scored_step(run),
        exhibits=read_details(run),
        frontiers=[chart._replace(caption=names.in_text(chart.caption)) for chart in frontiers(run)],
        shares=time_shares(run),
        history=history[-_MOST_ENTRIES:],
        earlier=len(history[:-_MOST_ENTRIES]),
        typed=_typed(run, settings),
        settings="\n".join(f"{key}={format_setting(key, value)}" for key, value in settings.items()),
        versions=run.versions,
    )


def _standing(run: StoredRun) -> str:
    """What follows its status."""
    of = f" of {run.steps:,}" if run.steps and run.steps != run.step else ""
    reason = REASONS.get(run.summary.reason or "") if run.summary else None
    return f"at step {run.step:,}{of}" + f", {reason}" * bool(reason)


def _headlines(
    scores: dict[str, Score], verdict: Verdict | None
) -> list[tuple[str, Score, dict[str, float]]]:
    """The test's, if there was one, each with what it is compared with."""
    split = "test" if any(key.startswith("test/") for key in scores) else "valid"
    own = [key for key in scores if key.startswith(f"{split}/")]
    keys = [key for index, key in enumerate(own) if not index or is_leading(key)][:_MOST_HEADLINES]
    others = {"start": verdict.start, "baseline": verdict.baseline} if verdict else {}
    return [
        (
            f"{SPLIT_TITLES[split]} {to_title(key.partition('/')[2])}",
            scores[key],
            {whose: values[key] for whose, values in others.items() if key in values},
        )
        for key in keys
    ]


def _score_rows(
    run: StoredRun, scores: dict[str, Score], verdict: Verdict | None
) -> dict[str, dict[str, Score]]:
    """By figure, then by column. A count that is zero throughout is left out."""
    start = {f"valid/{name}": run[f"initial/{name}"].last() for name in run.names("initial")}
    others = {"baseline": verdict.baseline, "start": verdict.start} if verdict else {"start": start}
    rows: dict[str, dict[str, Score]] = {}
    for key, score in scores.items():
        split, _, name = key.partition("/")
        rows.setdefault(name, {})[f"{split}/model"] = score
        for whose, values in others.items():
            if math.isfinite(values.get(key, math.nan)):
                rows[name][f"{split}/{whose}"] = Score(values[key])
    return {
        name: cells
        for name, cells in rows.items()
        if is_score(run, name) or any(score.value for score in cells.values())
    }


def _score_columns(rows: dict[str, dict[str, Score]]) -> dict[str, list[tuple[str, str]]]:
    """By split, the key and the title of each column that has a value."""
    filled = {column for cells in rows.values() for column in cells}
    columns = {
        SPLIT_TITLES[split]: [
            (f"{split}/{whose}", whose) for whose in _COMPARED if f"{split}/{whose}" in filled
        ]
        for split in ("valid", "test")
    }
    return {split: own for split, own in columns.items() if own}


def _typed(run: StoredRun, settings: Settings) -> dict[str, str]:
    keys = [key for key in (*DATA_KEYS, *run.record.typed) if settings.get(key) is not None]
    return {key: format_setting(key, settings[key]) for key in keys}


if TYPE_CHECKING:
    from etude.runs.run_folder import RunFolder

FIRST_SECONDS, USUAL_SECONDS = 2.0, 30.0  # between refreshes, which are more frequent while a run is young
SHARE_OF_TIME = 0.01  # at most


def write_page(path: Path, page: str) -> None:
    """A run and `etude report` may both be writing it."""
    with atomic_file(path, writer=f".{os.getpid()}") as scratch:
        scratch.write_bytes(seal(page).encode())
        if is_users_file(path):
            set_aside(path)
            logger.warning(
                f"{display_path(path)} was not as Etude wrote it, so .kept has been added to its name"
            )


def is_users_file(path: Path) -> bool:
    """Whether anything would be lost by replacing it."""
    return path.exists() and not (is_sealed(path) or (path.is_file() and not path.stat().st_size))


class ReportFile(MetricLogger):
    """Nothing that goes wrong here stops the run."""

    def __init__(self, folder: "RunFolder") -> None:
        self._path = folder.path
        self._log: MetricsLog | None = None  # while the page is behind the run
        self._began = time.monotonic()
        self._due = self._began + FIRST_SECONDS
        self._warm = self._warned = False
        self._context = copy_context()  # from before the run's history takes warnings: the disk may be full

    def start(self, step: int, steps: int) -> None:
        self._log = MetricsLog(self._path / METRICS_FILE)  # anew, since the file has been cut back

    def log_step(self, step: int, loss: float, tokens: int) -> None:
        """Here all the files are as the step before left them."""
        if (start := time.monotonic()) >= self._due:
            self._write(None, running=True)
            now = time.monotonic()
            # The first also compiles the templates, and reads all so far.
            cost = now - start if self._warm else 0
            self._due = now + max(min(now - self._began, USUAL_SECONDS), cost / SHARE_OF_TIME)
            self._warm = True

    def finish(self, summary: Summary) -> None:
        self._write(summary, running=False)
        self._log = None

    def close(self) -> None:
        """After a crash, which has no summary."""
        self._write(None, running=False)
        self._log = None

    def _write(self, summary: Summary | None, running: bool) -> None:
        if self._log is None:
            return
        try:
            page = run_page(StoredRun.of(self._path, self._log, summary, running))
            self._context.run(write_page, self._path / REPORT, page)
        except Exception as error:
            if not self._warned:
                self._context.run(logger.warning, _failure(self._path, error))
            self._warned = True


def refresh_report(path: Path) -> None:
    """After other work on a run, which a page that cannot be written does not undo."""
    try:
        write_page(path / REPORT, run_page(StoredRun.read(path)))
    except Exception as error:
        logger.warning(_failure(path, error))


def _failure(path: Path, error: Exception) -> str:
    """Another error's message may quote the data."""
    reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return f"{display_path(path / REPORT)} could not be written ({reason}). `etude report` tries again."
