"""The page of one run."""

import math

from etude.config.keys import DATA_KEYS
from etude.files import shown
from etude.reporting.page.curves import NOISY, Curves
from etude.reporting.page.diagnosis import diagnose
from etude.reporting.page.exhibits import exhibits_of
from etude.reporting.page.rendering import rendered
from etude.reporting.page.scores import Score, is_leading, scored_at, scores_of
from etude.reporting.page.searches import frontiers
from etude.reporting.page.stored_run import StoredRun
from etude.reporting.page.timeline import REASONS, entries, time_shares
from etude.reporting.page.wording import WHEN, setting, title_of
from etude.reporting.text import shell_word

_MOST_HEADLINES, _MOST_ENTRIES = 3, 100


def run_page(run: StoredRun) -> str:
    curves, scores, history = Curves(run), scores_of(run), entries(run)
    command = f"etude train {shell_word(shown(run.path / 'config.yaml'))}"
    return rendered(
        "run.html",
        run=run,
        standing=_standing(run),
        command=command if run.status in ("paused", "interrupted", "crashed") else None,
        headlines=_headlines(scores),
        findings=diagnose(run),
        noisy=NOISY,
        loss=curves.loss(),
        curves=curves.objective() + curves.optimizer(),
        experts=curves.experts(),
        callbacks=curves.callbacks(),
        costs=curves.costs(),
        scores=(rows := _score_rows(run, scores)),
        splits={split: title for split, title in WHEN.items() if any(split in row for row in rows.values())},
        has_intervals=any(score.interval for score in scores.values()),
        scored_at=scored_at(run),
        exhibits=exhibits_of(run),
        frontiers=frontiers(run),
        shares=time_shares(run),
        history=history[-_MOST_ENTRIES:],
        earlier=len(history[:-_MOST_ENTRIES]),
        typed=_typed(run),
        settings="\n".join(f"{key}={setting(key, value)}" for key, value in run.settings.items()),
        versions=run.versions,
    )


def _standing(run: StoredRun) -> str:
    """What follows its status."""
    of = f" of {run.steps:,}" if run.steps and run.steps != run.step else ""
    reason = REASONS.get(run.summary.reason or "") if run.summary else None
    return f"at step {run.step:,}{of}" + f", {reason}" * bool(reason)


def _headlines(scores: dict[str, Score]) -> list[tuple[str, Score]]:
    """The test's, if there was one."""
    split = "test" if any(key.startswith("test/") for key in scores) else "valid"
    own = [key for key in scores if key.startswith(f"{split}/")]
    keys = [key for index, key in enumerate(own) if not index or is_leading(key)][:_MOST_HEADLINES]
    return [(f"{WHEN[split]} {title_of(key.partition('/')[2])}", scores[key]) for key in keys]


def _score_rows(run: StoredRun, scores: dict[str, Score]) -> dict[str, dict[str, Score]]:
    """By figure, then by split. A count that is zero throughout is left out."""
    rows: dict[str, dict[str, Score]] = {}
    for key, score in scores.items():
        split, _, name = key.partition("/")
        rows.setdefault(name, {})[split] = score
        if math.isfinite(before := run[f"initial/{name}"].last()):
            rows[name]["initial"] = Score(before)
    return {
        name: cells
        for name, cells in rows.items()
        if is_leading(name) or any(score.value for score in cells.values())
    }


def _typed(run: StoredRun) -> dict[str, str]:
    keys = [key for key in (*DATA_KEYS, *run.record.typed) if run.settings.get(key) is not None]
    return {key: setting(key, run.settings[key]) for key in keys}
