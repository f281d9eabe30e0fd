"""A run's verdict, for its summary, the terminal and the report.

The rules are in the three `*_diagnosis.py` modules. This one decides which of their findings are
told, and in what order.
"""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from etude.config.settings import flatten
from etude.reporting import score_diagnosis
from etude.reporting.curve_diagnosis import (
    check_curves,
    check_data_waits,
    check_rollbacks,
    check_still_improving,
    sort_by_level,
)
from etude.reporting.stored_run import MetricsLog, StoredRun
from etude.reporting.wording import group_task_scores, table_lines, to_title
from etude.runs.record import METRICS_FILE
from etude.utils.formatting import format_number, to_one_line
from etude.utils.metrics import TASKS, without_tasks
from etude.utils.summary import Finding, Summary, Verdict, describe_data_read

_WIDTH = 100
_LEVELS = {"problem": "Problem", "warning": "Warning", "note": "Note"}


def diagnose(run: StoredRun) -> list[Finding]:
    """Return all that the report tells of a run: what it learned, and what went wrong on its way."""
    learning = build_verdict(run).findings if run.status == "finished" else check_curves(run)
    return sort_by_level([*learning, check_rollbacks(run), check_data_waits(run)])


def build_verdict(run: StoredRun) -> Verdict:
    """Judge a finished run by the facts in its summary and by its metrics.

    Clocks and interruptions have no say. A run whose summary has no such facts is judged against its start
    alone.
    """
    assert run.summary
    verdict = score_diagnosis.with_data_read(
        run, _with_start(run, run.summary.verdict or Verdict(run.deciding_metric))
    )
    verdict = replace(
        verdict, start=_only_scores(run, verdict.start), baseline=_only_scores(run, verdict.baseline)
    )
    scores = score_diagnosis.Scores(run, verdict)
    start, baseline = score_diagnosis.check_start(scores), score_diagnosis.check_baseline(scores)
    sources = score_diagnosis.check_source_overfitting(run, verdict)
    curves = check_curves(run, a_source_overfits=any(each.level != "note" for each in sources))
    failures = list(filter(None, [start, baseline, score_diagnosis.check_right_answers(scores)]))
    if curves and curves[0].level == "problem":  # which explains them
        found = [_with_evidence(curves[0], failures), *curves[1:]]
    elif failures:
        found = [_with_evidence(failures[0], failures[1:]), *curves]
    elif scores.values:
        rules = (
            score_diagnosis.check_last_phase,
            score_diagnosis.check_sources,
            score_diagnosis.check_baseline_loss,
            score_diagnosis.check_missed_classes,
        )
        found = [*filter(None, (rule(scores) for rule in rules)), *curves]
    else:
        found = [score_diagnosis.judge_by_training_loss(run), *curves]
    others = [score_diagnosis.check_deciding_metric(scores), *sources, check_still_improving(run)]
    others += [score_diagnosis.check_data_read(run, verdict), score_diagnosis.check_rounding(scores)]
    return replace(
        verdict,
        beat_start=None if scores.gain(scores.key, verdict.start) is None else not start,
        beat_baseline=not baseline if score_diagnosis.baseline_keys(scores) else None,
        findings=sort_by_level([*found, *others]),
    )


def judge_finished_run(path: Path, summary: Summary) -> Verdict:
    """Return the verdict for a run's summary. Neither a pause nor the parallel layout changes it."""
    return build_verdict(StoredRun.from_log(path, MetricsLog(path / METRICS_FILE), summary, running=False))


def _with_start(run: StoredRun, verdict: Verdict) -> Verdict:
    """Add the scores from before training, or before the last phase if the first measured something else."""
    if run.phase_starts and not _are_phases_comparable(run):
        return replace(verdict, start=verdict.last_phase_start, start_step=run.phase_starts[-1])
    names = without_tasks(dict.fromkeys(run.metric_names("initial")))
    logged = {name: run[f"initial/{name}"].finite() for name in names}
    start: dict[str, float] = {f"valid/{name}": own.last() for name, own in logged.items() if own}
    return replace(verdict, start=start | verdict.start, start_step=run.branch_step)


def _only_scores(run: StoredRun, metrics: Mapping[str, float]) -> dict[str, float]:
    """Drop the counts, such as that of the truncated rows, which are the same for every model."""
    return {key: value for key, value in metrics.items() if run.direction(key) != "neither"}


def _are_phases_comparable(run: StoredRun) -> bool:
    """Return whether losses compare: not with other objective options or weights, or a shorter context."""
    first, last = (run.settings | flatten(run.settings["phases"][index]) for index in (0, -1))
    keys = (key for key in first | last if key.startswith(("objective.", "data.weights")))
    same_task = all(first.get(key) == last.get(key) for key in keys)
    return same_task and (last["data.seq_len"] or 0) >= (first["data.seq_len"] or 0)


def _with_evidence(finding: Finding, others: Sequence[Finding]) -> Finding:
    """Join the signs of one failure, under the first one's title and remedy."""
    return replace(finding, evidence=" ".join(each.evidence for each in (finding, *others)))


def score_lines(metrics: Mapping[str, float], stderrs: Mapping[str, float], verdict: Verdict) -> list[str]:
    """Return a table for each split and task. Of a single source's scores it has only the deciding one."""
    lines, deciding = list[str](), verdict.metric.rpartition("/")[2]
    groups: dict[str, dict[str, str]] = {}  # by heading: the key of each row, by its name
    for split in ("valid", "test"):
        keys = [key for key in metrics if key.startswith(f"{split}/")]
        sources = {key.removesuffix("/loss") for key in keys if key.endswith("/loss")} - {split}
        keys = [key for key in keys if key.rpartition("/")[0] not in sources or key.endswith(f"/{deciding}")]
        groups[split] = {key.partition("/")[2]: key for key in keys}
    for task, names in group_task_scores(metrics).items():
        groups[f"{TASKS}/{task}"] = {name: f"{TASKS}/{task}/{name}" for name in names}
    for heading, named in groups.items():
        others = {"baseline": verdict.baseline, "start": verdict.start}
        others = {title: scores for title, scores in others.items() if scores.keys() & named.values()}
        rows = [
            [
                name.replace("_", " "),
                *(format_number(scores[key]) if key in scores else "" for scores in others.values()),
                format_number(metrics[key]),
                f"± {format_number(float(stderrs[key]))}" if key in stderrs else "",
            ]
            for name, key in named.items()
        ]
        if rows:
            lines += ["", *table_lines([[heading, *others, "model", ""], *rows])]
    return [line.rstrip() for line in lines]


def verdict_lines(verdict: Verdict) -> list[str]:
    """Return what the run read, what it was compared with, and each finding with its remedy."""
    lines = []
    if verdict.baseline:
        lines.append(f"The baseline is {to_one_line(verdict.baseline_name or '')}.")
    if verdict.start and verdict.start_step:
        lines.append(f"The start is the model at step {verdict.start_step:,}.")
    if reading := describe_data_read(verdict):
        lines.append(to_one_line(f"It read {reading}."))
    beaten = {"the start": verdict.beat_start, "the baseline": verdict.beat_baseline}
    if any(beaten.values()) and False not in beaten.values():
        names = " and ".join(name for name, beat in beaten.items() if beat)
        lines.append(f"Its {to_one_line(to_title(verdict.metric))} is better than that of {names}.")
    for finding in verdict.findings:
        lines += ["", to_one_line(f"{_LEVELS[finding.level]}: {finding.title}")]
        for text in (finding.evidence, finding.remedy.replace("`", "")):
            lines += textwrap.wrap(
                to_one_line(text), _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
            )
    return lines
