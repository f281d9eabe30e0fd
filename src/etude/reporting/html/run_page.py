"""The report of one run: building its page, and keeping its `report.html` up to date.

Its templates, and the comparison's, are filled with every value escaped and every local path shortened.
"""

import base64
import hashlib
import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from etude.config.settings import DATA_KEYS, Settings, validate_stored
from etude.errors import InputError
from etude.reporting import wording
from etude.reporting.html.plots import NOISY, Chart, Curves, Line, Mark, plot
from etude.reporting.html.results import (
    Score,
    find_scored_step,
    is_leading,
    is_score,
    read_details,
    read_scores,
    read_task_scores,
)
from etude.reporting.redaction import PathShortener, hide_home
from etude.reporting.stored_run import Event, MetricsLog, StoredRun, time_shares
from etude.reporting.verdict import build_verdict, diagnose
from etude.reporting.wording import EARLY_ENDS, SPLIT_TITLES, format_score, format_setting, to_title
from etude.runs.record import METRICS_FILE, read_record
from etude.utils import files
from etude.utils.formatting import escape_controls, format_count, shell_quote
from etude.utils.logging import logger
from etude.utils.metrics import MetricLogger
from etude.utils.summary import Finding, Summary, Verdict, describe_data_read
from etude.utils.urls import is_url
from etude.version import __version__

SEARCHES = "search"  # in a run folder
_MOST_HEADLINES, _MOST_ENTRIES = 3, 100
_REASONS = {
    "stop_at": "at train.stop_at",
    "max_minutes": "at train.max_minutes",
    "signal": "by a signal",
    "interrupt": "by Ctrl-C",
    **{reason: f"early, {why}" for reason, why in EARLY_ENDS.items()},
}
_COMPARED = ("baseline", "start", "model")
FIRST_SECONDS, USUAL_SECONDS = 2.0, 30.0  # between refreshes, which are more frequent while a run is young
SHARE_OF_TIME = 0.01  # at most
_TEMPLATES = Path(__file__).with_name("templates")
_NAME = r"""[^\s/\\'"`,;:()\[\]{}<>]"""  # a character of a file's name, as far as a sentence lets one tell
_OUTSIDE_A_WORD = r"(?<![\w./\\*~<-])"


def render(template: str, **values: Any) -> str:
    """Return the HTML that a template gives with these values."""
    page = _environment().get_template(template).render(values, written=time.strftime("%Y-%m-%d %H:%M %Z"))
    return escape_controls(page).encode(errors="backslashreplace").decode()  # a file's name may be no Unicode


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {
        "style": Markup(style),
        "script": Markup(script),
        "script_checksum": checksum,
        "version": __version__,
    }
    environment.filters |= {
        "number": wording.format_score,
        "compact": wording.format_compact,
        "time": wording.format_seconds,
        "moment": wording.format_timestamp,
        "counted": format_count,
        "words": wording.to_title,
    }
    return environment


class PagePaths:
    """Shortens the paths of all the runs on a page, so that two files of one name still get two names."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._shortener = PathShortener()
        known = [Path.cwd(), files.expand_user("~"), *(run.path.absolute() for run in runs)]
        values: list[Any] = []
        files.map_leaves(values.append, [[run.settings, run.record.settings] for run in runs])
        texts = {value for value in values if isinstance(value, str)}
        known += [Path(text) for text in texts if PurePath(text).is_absolute()]
        # A name with a space cannot be told from a sentence, so the runs' own folders are matched whole.
        places = {str(folder) for path in known for folder in (path, *path.parents) if folder.name}
        places |= set(filter(is_url, texts))
        starts = [re.escape(place) for place in sorted(places, key=len, reverse=True)]
        unknown = rf"(?:file://|[A-Za-z]:)?[/\\]{_NAME}+(?=[/\\]{_NAME})"
        self._path = re.compile(
            rf"{_OUTSIDE_A_WORD}(?:{'|'.join([*starts, unknown])})(?:[/\\]{_NAME}+)*(?![\w-])(?<!\.)"
        )

    def settings(self, run: StoredRun) -> Settings:
        """Return a run's settings with their paths shortened, even in the middle of a user's option."""
        settings = self._shortener.shorten_settings(run.settings)
        return files.map_leaves(
            lambda value: self.shorten(value) if isinstance(value, str) else value, settings
        )

    def findings(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings with their paths shortened: the reason why a run failed may name a file."""
        return [replace(finding, evidence=self.shorten(finding.evidence)) for finding in findings]

    def shorten(self, text: str) -> str:
        """Return a message with each absolute path in it cut down to a name."""
        return self._path.sub(lambda match: self._shortener.shorten(match[0]), text)


class ReportFile(MetricLogger):
    """Rewrites a run's `report.html` now and then as it trains. Nothing that goes wrong stops the run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._log: MetricsLog | None = None  # while the page is behind the run
        self._began = time.monotonic()
        self._due = self._began + FIRST_SECONDS
        self._warm = self._warned = False
        self._context = copy_context()  # from before the run's history takes warnings: the disk may be full

    def start(self, step: int, steps: int) -> None:
        self._log = MetricsLog(self._path / METRICS_FILE)  # anew, since the file has been cut back

    def log_step(self, step: int, metrics: Mapping[str, float], tokens: int) -> None:
        """Rewrite the page if that is due. All the files are as the step before left them."""
        start = time.monotonic()
        if start >= self._due:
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
        """Write the page after a crash, which has no summary."""
        self._write(None, running=False)
        self._log = None

    def _write(self, summary: Summary | None, running: bool) -> None:
        if self._log is None:
            return
        try:
            page = run_page(StoredRun.from_log(self._path, self._log, summary, running))
            self._context.run(write_page, self._path / files.REPORT, page)
        except Exception as error:
            if not self._warned:
                self._context.run(logger.warning, _describe_failure(self._path, error))
            self._warned = True


def refresh_report(path: Path) -> None:
    """Rewrite a run's page after other work on it. A failure is a warning, so that the work stands."""
    try:
        write_page(path / files.REPORT, run_page(StoredRun.read(path)))
    except Exception as error:
        logger.warning(_describe_failure(path, error))


def write_page(path: Path, page: str) -> None:
    """Write a page, and move aside a user's file of that name. A run and `etude report` may both do so."""
    with files.atomic_file(path, writer=f".{os.getpid()}") as scratch:
        scratch.write_bytes(files.seal(page).encode())
        if is_users_file(path):
            files.set_aside(path)
            logger.warning(
                f"{files.display_path(path)} was not as Etude wrote it, so .kept has been added to its name"
            )


def is_users_file(path: Path) -> bool:
    """Return whether anything would be lost by replacing the file."""
    return path.exists() and not (files.is_sealed(path) or (path.is_file() and not path.stat().st_size))


def _describe_failure(path: Path, error: Exception) -> str:
    """Return the warning, with only the error's kind unless it is the system's: a message may quote data."""
    reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    page = files.display_path(path / files.REPORT)
    return f"{page} could not be written ({reason}). `etude report` tries again."


def run_page(run: StoredRun) -> str:
    """Return the page's HTML. It is for sharing, so it names files without saying where they are."""
    curves, scores, paths = Curves(run), read_scores(run), PagePaths([run])
    verdict = build_verdict(run) if run.status == "finished" else None
    history = _history(run, paths)
    settings, rows = paths.settings(run), _score_rows(run, scores, verdict)
    typed = [key for key in (*DATA_KEYS, *run.record.typed) if settings.get(key) is not None]
    command = f"etude train {shell_quote(f'{hide_home(run.path.name)}/config.yaml')}"
    return render(
        "run.html",
        run=run,
        standing=_describe_progress(run),
        command=command if run.status in ("paused", "interrupted", "crashed") else None,
        headlines=_headlines(scores, verdict),
        findings=paths.findings(diagnose(run)),
        verdict=verdict,
        reading=verdict and describe_data_read(verdict),
        noisy=NOISY,
        loss=curves.progress(),
        curves=curves.objective() + curves.optimizer(),
        tasks=curves.tasks(),
        task_scores=read_task_scores(run),
        experts=curves.experts(),
        callbacks=curves.callbacks(),
        costs=curves.costs(),
        scores=rows,
        columns=_score_columns(rows),
        has_intervals=any(score.interval for score in scores.values()),
        scored_at=find_scored_step(run),
        details=read_details(run),
        frontiers=[chart._replace(caption=paths.shorten(chart.caption)) for chart in _frontiers(run)],
        shares=time_shares(run),
        history=history[-_MOST_ENTRIES:],
        earlier=len(history[:-_MOST_ENTRIES]),
        typed={key: format_setting(key, settings[key]) for key in typed},
        settings="\n".join(f"{key}={format_setting(key, value)}" for key, value in settings.items()),
        versions=run.versions,
    )


def _describe_progress(run: StoredRun) -> str:
    """Return the words that follow the run's status."""
    of = f" of {run.steps:,}" if run.steps and run.steps != run.step else ""
    reason = _REASONS.get(run.summary.reason or "") if run.summary else None
    return f"at step {run.step:,}{of}, {reason}" if reason else f"at step {run.step:,}{of}"


def _headlines(
    scores: dict[str, Score], verdict: Verdict | None
) -> list[tuple[str, Score, dict[str, float]]]:
    """Return the leading scores, the test's if there was one, each with what it is compared with."""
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
    """Return the scores by metric, then by column. A count that is zero throughout is left out."""
    start = {f"valid/{name}": run[f"initial/{name}"].last() for name in run.metric_names("initial")}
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
    """Return, by split, the key and the title of each column that has a value."""
    filled = {column for cells in rows.values() for column in cells}
    columns: dict[str, list[tuple[str, str]]] = {}
    for split, whose in product(("valid", "test"), _COMPARED):
        if f"{split}/{whose}" in filled:
            columns.setdefault(SPLIT_TITLES[split], []).append((f"{split}/{whose}", whose))
    return columns


def _history(run: StoredRun, paths: PagePaths) -> list[dict[str, Any]]:
    """Return the time, the kind and a sentence for each event that is worth telling."""
    entries, previous = [], None
    for event in run.events:
        if text := _describe_event(event, previous):
            entries.append({"time": event.time, "kind": event.event, "text": paths.shorten(text)})
        previous = previous if event.event == "warning" else event
    return entries


def _describe_event(event: Event, previous: Event | None) -> str | None:
    at, reason = f"step {event.step:,}", event.reason or ""
    match event.event:
        case "warning":
            return f"Warning: {event.text}"
        case "started" if previous is None:
            return f"Started from {at}" if event.step else "Started"
        case "started" if previous and previous.event == "phase_ended":
            return f"Began phase {event.phase + 1} after {at}"
        case "started" if previous and previous.event != "rolled_back":
            lost = previous.step - event.step
            again = f", taking {format_count(lost, 'step')} again" if lost > 0 else ""
            return f"Resumed from {at}{again}"
        case "finished" | "paused":
            why = f", {_REASONS.get(reason, reason)}" if reason else ""
            return f"{event.event.capitalize()} after {at}{why}"
        case "failed" | "crashed":
            return f"{event.event.capitalize()} at {at}: {reason}"
        case "killed":
            return f"Killed; the last that it logged was {at}"
        case "rolled_back":
            return f"Rolled back from {at} to step {event.to:,}"
    return None


@dataclass(frozen=True)
class _Candidate:
    shape: str
    score: float | None
    predicted_milliseconds: float
    milliseconds: float | None = None  # of a finalist


@dataclass(frozen=True)
class _SearchResults:
    shape: str
    score: float
    milliseconds: float
    speedup: float
    scored_by: str
    reference: str
    budget_milliseconds: float
    length: int
    candidates: list[_Candidate]  # the best first
    run: str | None = None


def run_digest(path: Path) -> str:
    """Return a run's identity. A search outlives a run that is overwritten, and is then not the new one's."""
    record, keys = asdict(read_record(path)), ("recipe", "typed", "data", "settings", "launchers")
    return files.value_digest({key: record[key] for key in keys})[:16]


def _frontiers(run: StoredRun) -> list[Chart]:
    """Return a chart of quality against latency for each search of a supernet."""
    charts = []
    for file in sorted((run.path / SEARCHES).glob("*/results.json")):
        with suppress(InputError):
            results = validate_stored(_SearchResults, files.read_json(file), file.name)
            if results.run in (None, run_digest(run.path)):
                charts.append(_frontier(results, file.parent.name))
    return [chart for chart in charts if chart]


def _frontier(results: _SearchResults, name: str) -> Chart | None:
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
