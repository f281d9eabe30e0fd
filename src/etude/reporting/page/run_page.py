"""The page of one run."""

import math

from etude.config.keys import DATA_KEYS, Settings
from etude.engine.reading import what_was_read
from etude.reporting.names import without_home
from etude.reporting.page.curves import NOISY, Curves
from etude.reporting.page.diagnosis import diagnose, verdict_of
from etude.reporting.page.exhibits import exhibits_of
from etude.reporting.page.page_names import PageNames
from etude.reporting.page.rendering import rendered
from etude.reporting.page.scores import Score, is_leading, is_score, scored_at, scores_of
from etude.reporting.page.searches import frontiers
from etude.reporting.page.stored_run import StoredRun
from etude.reporting.page.timeline import REASONS, entries, time_shares
from etude.reporting.page.wording import WHEN, setting, title_of
from etude.reporting.text import shell_word
from etude.summary import Verdict

_MOST_HEADLINES, _MOST_ENTRIES = 3, 100
_COMPARED = ("baseline", "start", "model")


def run_page(run: StoredRun) -> str:
    """The page is for sharing, so it names files without saying where they are."""
    curves, scores, names = Curves(run), scores_of(run), PageNames([run])
    verdict = verdict_of(run) if run.status == "finished" else None
    history = [entry._replace(text=names.in_text(entry.text)) for entry in entries(run)]
    settings, rows = names.settings(run), _score_rows(run, scores, verdict)
    command = f"etude train {shell_word(f'{without_home(run.path.name)}/config.yaml')}"
    return rendered(
        "run.html",
        run=run,
        standing=_standing(run),
        command=command if run.status in ("paused", "interrupted", "crashed") else None,
        headlines=_headlines(scores, verdict),
        findings=names.findings(diagnose(run)),
        verdict=verdict,
        reading=verdict and what_was_read(verdict),
        noisy=NOISY,
        loss=curves.loss(),
        curves=curves.objective() + curves.optimizer(),
        experts=curves.experts(),
        callbacks=curves.callbacks(),
        costs=curves.costs(),
        scores=rows,
        columns=_score_columns(rows),
        has_intervals=any(score.interval for score in scores.values()),
        scored_at=scored_at(run),
        exhibits=exhibits_of(run),
        frontiers=[chart._replace(caption=names.in_text(chart.caption)) for chart in frontiers(run)],
        shares=time_shares(run),
        history=history[-_MOST_ENTRIES:],
        earlier=len(history[:-_MOST_ENTRIES]),
        typed=_typed(run, settings),
        settings="\n".join(f"{key}={setting(key, value)}" for key, value in settings.items()),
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
            f"{WHEN[split]} {title_of(key.partition('/')[2])}",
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
        WHEN[split]: [(f"{split}/{whose}", whose) for whose in _COMPARED if f"{split}/{whose}" in filled]
        for split in ("valid", "test")
    }
    return {split: own for split, own in columns.items() if own}


def _typed(run: StoredRun, settings: Settings) -> dict[str, str]:
    keys = [key for key in (*DATA_KEYS, *run.record.typed) if settings.get(key) is not None]
    return {key: setting(key, settings[key]) for key in keys}
