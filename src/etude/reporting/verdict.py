"""A finished run's verdict, for its summary and for the terminal. The report draws it from the same rules."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from etude.engine.reading import what_was_read
from etude.reporting.findings import table_lines
from etude.reporting.page.diagnosis import verdict_of
from etude.reporting.page.series import MetricsLog
from etude.reporting.page.stored_run import StoredRun
from etude.reporting.page.wording import title_of
from etude.reporting.text import number, one_line
from etude.summary import Summary, Verdict

if TYPE_CHECKING:
    from etude.engine.run_folder import RunFolder

_WIDTH = 100
_LEVELS = {"problem": "Problem", "warning": "Warning", "note": "Note"}


def judge_finished_run(folder: "RunFolder", summary: Summary) -> Verdict:
    """From the facts in the summary and the logged metrics, none of which a pause or a layout changes."""
    return verdict_of(StoredRun.of(folder.path, MetricsLog(folder.metrics_file), summary, running=False))


def score_lines(metrics: Mapping[str, float], stderrs: Mapping[str, float], verdict: Verdict) -> list[str]:
    """A table for each split. Of a single source's scores it has only the deciding one."""
    lines, deciding = list[str](), verdict.metric.rpartition("/")[2]
    for split in ("valid", "test"):
        keys = [key for key in metrics if key.startswith(f"{split}/")]
        sources = {key.removesuffix("/loss") for key in keys if key.endswith("/loss")} - {split}
        keys = [key for key in keys if key.rpartition("/")[0] not in sources or key.endswith(f"/{deciding}")]
        others = {"baseline": verdict.baseline, "start": verdict.start}
        others = {title: scores for title, scores in others.items() if scores.keys() & keys}
        rows = [
            [
                key.partition("/")[2].replace("_", " "),
                *(number(scores[key]) if key in scores else "" for scores in others.values()),
                number(metrics[key]),
                f"± {number(float(stderrs[key]))}" if key in stderrs else "",
            ]
            for key in keys
        ]
        if rows:
            lines += ["", *table_lines([[split, *others, "model", ""], *rows])]
    return [line.rstrip() for line in lines]


def verdict_lines(verdict: Verdict) -> list[str]:
    """What the run read, what it was compared with, and each finding with its remedy."""
    lines = []
    if verdict.baseline:
        lines.append(f"The baseline is {one_line(verdict.baseline_name or '')}.")
    if verdict.start and verdict.start_step:
        lines.append(f"The start is the model at step {verdict.start_step:,}.")
    if reading := what_was_read(verdict):
        lines.append(one_line(f"It read {reading}."))
    beaten = {"the start": verdict.beat_start, "the baseline": verdict.beat_baseline}
    if any(beaten.values()) and False not in beaten.values():
        names = " and ".join(name for name, beat in beaten.items() if beat)
        lines.append(f"Its {one_line(title_of(verdict.metric))} is better than that of {names}.")
    for finding in verdict.findings:
        lines += ["", one_line(f"{_LEVELS[finding.level]}: {finding.title}")]
        for text in (finding.evidence, finding.remedy.replace("`", "")):
            lines += textwrap.wrap(
                one_line(text), _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
            )
    return lines
