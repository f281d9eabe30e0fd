"""A finished run's verdict, for its summary and for the terminal. The report draws it from the same rules.

What is wrong with a run, in plain words: the evidence, and the keys to change.
"""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from etude.config.settings import flatten
from etude.reporting.score_diagnosis import (
    Scores,
    against_baseline,
    against_start,
    compared_with_baseline,
    harmed_sources,
    last_phase_harm,
    loss_above_baseline,
    missed_classes,
    no_right_answers,
    nothing_held_out,
    overfitted_sources,
    partial_reading,
    rounded_model,
    undefined_metric,
    with_reading,
)
from etude.reporting.stored_run import MetricsLog, Series, StoredRun, seconds_spent
from etude.reporting.wording import format_score, format_seconds, list_steps, table_lines, to_title
from etude.runs.record import describe_data_read
from etude.utils.formatting import format_count, format_number, to_one_line
from etude.utils.metrics import to_cost
from etude.utils.summary import Finding, Summary, Verdict

_BLOCK = 10  # logged losses, whose median is the usual one there
_WAITING = 0.3  # of the time in steps
_SHORT_WAIT, _LONG_WAIT = 0.25, 5.0  # seconds: less may be an accident; more is none, even in a few steps


def diagnose(run: StoredRun) -> list[Finding]:
    """All that the report tells: what the run learned, and then what went wrong on its way."""
    learning = build_verdict(run).findings if run.status == "finished" else _curve_findings(run)
    return _gravest_first([*learning, _rollbacks(run), _waiting_on_data(run)])


def build_verdict(run: StoredRun) -> Verdict:
    """Of a finished run, from the facts in its summary and from its metrics. Clocks and interruptions have no
    say. A run whose summary has no such facts is judged against its start alone."""
    assert run.summary
    verdict = with_reading(run, _with_start(run, run.summary.verdict or Verdict(run.deciding_metric)))
    verdict = replace(
        verdict, start=_only_scores(run, verdict.start), baseline=_only_scores(run, verdict.baseline)
    )
    scores = Scores(run, verdict)
    start, baseline, sources = (
        against_start(scores),
        against_baseline(scores),
        overfitted_sources(run, verdict),
    )
    curves = _curve_findings(run, blames_a_source=any(each.level != "note" for each in sources))
    failures = list(filter(None, [start, baseline, no_right_answers(scores)]))
    if curves and curves[0].level == "problem":  # which explains them
        found = [_with_evidence(curves[0], failures), *curves[1:]]
    elif failures:
        found = [_with_evidence(failures[0], failures[1:]), *curves]
    elif scores.values:
        others = (last_phase_harm, harmed_sources, loss_above_baseline, missed_classes)
        found = [*filter(None, (rule(scores) for rule in others)), *curves]
    else:
        found = [nothing_held_out(run), *curves]
    return replace(
        verdict,
        beat_start=None if scores.gain(scores.key, verdict.start) is None else not start,
        beat_baseline=not baseline if compared_with_baseline(scores) else None,
        findings=_gravest_first(
            [
                *found,
                undefined_metric(scores),
                *sources,
                _still_improving(run),
                partial_reading(run, verdict),
                rounded_model(scores),
            ]
        ),
    )


def _with_start(run: StoredRun, verdict: Verdict) -> Verdict:
    """The scores before training; or before the last phase, if the first one measured something else."""
    if run.phase_starts and not _phases_compare(run):
        return replace(verdict, start=verdict.last_phase_start, start_step=run.phase_starts[-1])
    logged = {name: run[f"initial/{name}"].finite() for name in run.names("initial")}
    start: dict[str, float] = {f"valid/{name}": own.last() for name, own in logged.items() if own}
    return replace(verdict, start=start | verdict.start, start_step=run.origin)


def _only_scores(run: StoredRun, metrics: Mapping[str, float]) -> dict[str, float]:
    """A count, such as that of the truncated rows, is the same for every model."""
    return {key: value for key, value in metrics.items() if run.direction(key) != "neither"}


def _phases_compare(run: StoredRun) -> bool:
    """Other options of the objective give other losses, and a shorter context gives higher ones."""
    first, last = (run.settings | flatten(run.settings["phases"][index]) for index in (0, -1))
    same_task = all(first.get(key) == last.get(key) for key in first | last if key.startswith("objective."))
    return same_task and (last["data.seq_len"] or 0) >= (first["data.seq_len"] or 0)


def _curve_findings(run: StoredRun, blames_a_source: bool = False) -> list[Finding]:
    """A run that failed or diverged is not also said to overfit, or to have spikes. Nor is a whole mixture
    said to overfit when one of its sources is to blame."""
    fatal = _failure(run) or _divergence(run)
    learning = [fatal] if fatal else [None if blames_a_source else _overfitting(run), _spikes(run)]
    return _gravest_first([*learning, _skipped_steps(run), _idle_experts(run)])


def _with_evidence(finding: Finding, others: Sequence[Finding]) -> Finding:
    """Signs of one failure are told as one, under the first one's title and remedy."""
    return replace(finding, evidence=" ".join(each.evidence for each in (finding, *others)))


def _gravest_first(found: Iterable[Finding | None]) -> list[Finding]:
    return sorted(filter(None, found), key=lambda each: ("problem", "warning", "note").index(each.level))


def _lower_rate(run: StoredRun) -> str:
    rate, clips = run.settings["optim.lr"], run.settings["optim.clip"]
    return (
        f"Lower `optim.lr`{f' from {rate:g}' if rate else ''}, or lengthen `optim.warmup`"
        + ", and turn clipping on with `optim.clip=1`" * (not clips)
        + "."
    )


def _failure(run: StoredRun) -> Finding | None:
    if not run.summary or run.summary.status != "failed":
        return None
    reason = run.summary.reason or "no reason was recorded"
    if not run["train/loss"] and "finite" not in reason and "spiked" not in reason:
        return Finding(
            "problem", "The run failed", reason, "Correct that, and train again with `--overwrite`."
        )
    remedy = f"{_lower_rate(run)} `train.branch_from` goes on from a good checkpoint, if there is one."
    return Finding("problem", "The run diverged", f"It stopped at step {run.step:,}: {reason}.", remedy)


def _divergence(run: StoredRun) -> Finding | None:
    """The training loss ends far above where it has been, and validation does not say otherwise."""
    losses, valid = run.in_last_phase(run["train/loss"]).finite(), _validations(run)
    if not losses:
        return None
    size = min(_BLOCK, -(-len(losses) // 4))
    usual, end = _medians(losses, size), float(np.median(losses.values[-size:]))
    lows = [(float(usual.values.min()), float(usual.steps[usual.values.argmin()]))]
    risen = len(valid) > 1 and valid.has_risen()
    if risen and _is_beyond_hard_data(run, end):  # it may have blown up before anything was logged
        lows.append((float(valid.values[0]), float(valid.steps[0])))
    low, step = min(lows)
    limit = low + max(0.5 * abs(low), 0.25 * abs(_start(run, losses)), 4 * _noise(losses.between(-1, step)))
    validated = losses.between(-1, valid.steps[-1]).values[-size:] if len(valid) > 1 else ()
    if end <= limit or (len(validated) and np.median(validated) > limit and not risen):
        return None
    evidence = (
        f"The training loss rose from {format_score(low)} at step {step:,.0f} to {format_score(end)} "
        f"at step {losses.steps[-1]:,.0f}, and has not come back."
    )
    return Finding("problem", "The loss diverged", evidence, _lower_rate(run))


def _is_beyond_hard_data(run: StoredRun, loss: float) -> bool:
    """Noisy labels or a new domain also leave the training loss above the validation loss of the start. But
    they do not leave it far above a trivial baseline's."""
    baseline = run.summary.verdict.baseline if run.summary and run.summary.verdict else {}
    if "valid/loss" in baseline:
        return loss > 1.5 * baseline["valid/loss"]
    return run.deciding_metric == "loss"


def _spikes(run: StoredRun) -> Finding | None:
    ends = pairwise([-1, *run.phase_starts, run.step])
    found = [spike for after, last in ends for spike in _spikes_in(run["train/loss"].between(after, last))]
    if not found:
        return None
    step, peak, usual = max(found, key=lambda spike: spike[1] - spike[2])
    evidence = (
        f"At step {step:,} the training loss jumped from about {format_score(usual)} to {format_score(peak)}."
    )
    if len(found) > 1:
        evidence += (
            f" That was the highest of {len(found):,} spikes, at {list_steps([at for at, *_ in found])}."
        )
    remedy = f"{_lower_rate(run)} `train.rollback.ratio` goes back and leaves out the batches to blame."
    return Finding("warning", "The loss spiked", evidence, remedy)


def _spikes_in(series: Series) -> Iterator[tuple[int, float, float]]:
    """A block's highest loss, where that is far outside all that the block before it had."""
    losses = series.finite()
    if len(losses) <= _BLOCK:
        return
    blocks = np.pad(losses.values, (0, -len(losses) % _BLOCK), "edge").reshape(-1, _BLOCK)
    usual, peaks = np.median(blocks[:-1], axis=1), blocks[1:].max(axis=1)
    swings = abs(np.diff(blocks[:-1])).max(axis=1)
    floor = max(10 * _noise(losses), 0.05 * abs(losses.values[0]))
    least = np.maximum(np.maximum(0.15 * abs(usual), 3 * swings), floor)
    for index in np.flatnonzero(peaks - usual > least):
        step = losses.steps[(index + 1) * _BLOCK + blocks[index + 1].argmax()]
        yield int(step), float(peaks[index]), float(usual[index])


def _rollbacks(run: StoredRun) -> Finding | None:
    steps = [event.step for event in run.events if event.event == "rolled_back"]
    examples = run["train/skipped_examples"].last(0)
    if not steps and not examples > 0:
        return None
    evidence = (
        f"The loss spiked{f' at {list_steps(steps)}' if steps else ''}, and the run went back to a checkpoint"
        + f", leaving out {examples:,.0f} examples" * (examples > 0)
        + ". The curves show only the steps that were kept."
    )
    return Finding(
        "warning", "Rolled back after a spike", evidence, f"Once or twice is no harm. {_lower_rate(run)}"
    )


def _skipped_steps(run: StoredRun) -> Finding | None:
    if not (steps := run.skipped):
        return None
    taken = max(run.step - run.origin, len(steps))
    title = f"{format_count(len(steps), 'step')} skipped"
    evidence = (
        f"The loss or the gradient was not finite at {list_steps(steps)}, so the weights stayed as they were. "
        f"That is {len(steps) / taken:.1%} of the steps."
    )
    if not (run["train/loss_scale"].values != 1).any():
        remedy = "Many in a row point to too high an `optim.lr`, and single ones to their batch's examples."
        return Finding("warning", title, evidence, remedy)
    remedy = "In fp16 a few are normal, as the loss scale finds its level. `train.precision=bf16` has none."
    return Finding("note" if len(steps) <= max(20, taken / 100) else "warning", title, evidence, remedy)


def _overfitting(run: StoredRun) -> Finding | None:
    valid, losses = _validations(run), run.in_last_phase(run["train/loss"]).finite()
    if not valid or not (losses := losses.between(-1, valid.steps[-1])):
        return None
    if _deciding_metric_holds(run):
        return None
    size, best = min(_BLOCK, -(-len(losses) // 8)), int(valid.values.argmin())
    now, epochs = float(losses.values[-size:].mean()), run["train/epoch"].last(0)
    before = losses.between(-1, valid.steps[best]).values[-size:]
    then = float(before.mean() if len(before) else losses.values[0])
    if valid.has_risen() and now < then:
        evidence = (
            f"The validation loss was lowest at step {valid.steps[best]:,.0f}, "
            f"at {format_score(valid.values[best])}, and rose to {format_score(valid.last())} "
            f"by step {valid.steps[-1]:,.0f}, while "
            f"the training loss fell from {format_score(then)} to {format_score(now)}."
        )
    elif epochs > 2 and valid.last() - now > max(0.5 * abs(now), 0.25 * abs(_start(run, losses))):
        evidence = (
            f"The training loss is down to {format_score(now)}, "
            f"but the validation loss is {format_score(valid.last())}: "
            "the model knows its training data far better than data that it has not seen."
        )
    else:
        return None
    evidence += f" It has read the data {epochs:,.1f} times." * (epochs > 1)
    if (kept := run.kept_step) and kept < run.step:
        evidence += f" The model that was kept is the one from step {kept:,}."
    length = next((key for key in ("train.epochs", "train.tokens") if run.settings[key]), "train.steps")
    remedy = (
        "More data in `data.train` helps most. Or raise `model.dropout` or `optim.weight_decay`, "
        f"or stop sooner with `{length}` or `train.patience`."
    )
    return Finding("warning", "Overfitting", evidence, remedy)


def _still_improving(run: StoredRun) -> Finding | None:
    valid = run.in_last_phase(run["valid/loss"]).finite()
    start = max(run.phase_starts, default=run.origin)
    late = valid.between(start + 0.6 * (run.step - start), start + 0.85 * (run.step - start))
    if not late:
        return None
    gain, first = late.last() - valid.last(), _validations(run).values[0]
    if gain <= max(0.03 * abs(valid.last()), 0.02 * abs(first)) or valid.last() > valid.values.min():
        return None
    evidence = (
        f"The validation loss fell from {format_score(late.last())} at step {late.steps[-1]:,.0f} "
        f"to {format_score(valid.last())} at the end."
    )
    remedy = "A longer run may do better: `train.branch_from` goes on from this one, with more `train.steps`."
    return Finding("note", "Still improving at the end", evidence, remedy)


def _waiting_on_data(run: StoredRun) -> Finding | None:
    """The first line is left out where there are others, since it holds what is done only once."""
    waits, steps = seconds_spent(run, "data").values, seconds_spent(run, "step").values
    if not len(steps) or len(waits) != len(steps) or steps.min() <= 0:
        return None
    waits, steps = (each[len(each) > 1 :] for each in (waits, steps))
    share = waits.sum() / steps.sum()
    usual = np.median(waits / steps) >= _WAITING and waits.sum() >= _SHORT_WAIT
    if share < _WAITING or not (usual or waits.sum() >= _LONG_WAIT):
        return None
    evidence = (
        f"{share:.0%} of the time in steps, {format_seconds(waits.sum())} of {format_seconds(steps.sum())}, "
        "went to reading examples and making batches, while the model stood idle."
    )
    remedy = (
        "Set `data.cache_features=true`, so that each recording's features are computed once."
        if not run.settings["data.cache_features"]
        else "Put `data.cache` on a fast local disk, and leave a core free for each process. "
        "In an objective of your own, move slow work out of `collate` and `before_epoch`."
    )
    return Finding("warning", "Waiting on data", evidence, remedy)


def _idle_experts(run: StoredRun) -> Finding | None:
    idlest, busiest = (run[f"valid/expert_load_{end}"].last() for end in ("min", "max"))
    if not idlest < 0.05:
        return None
    evidence = (
        f"At the last validation one expert got {idlest:.1%} of an even share of the tokens, "
        f"and the busiest {busiest:.1f} times its share."
    )
    return Finding(
        "note", "An expert is idle", evidence, "Raise `model.balance_weight`, or lower `model.experts`."
    )


def _validations(run: StoredRun) -> Series:
    return run.in_last_phase(run.validated("loss")).finite()


def _deciding_metric_holds(run: StoredRun) -> bool:
    """A classifier's loss rises as it grows surer, while its answers may still improve. That is no fault."""
    name = run.deciding_metric
    direction, scores = run.direction(name), run.in_last_phase(run[f"valid/{name}"]).finite()
    if direction is None or direction == "neither" or name.endswith("loss") or not scores:
        return False
    costs = [to_cost(value, direction) for value in scores.values.tolist()]
    noise = Scores(run, Verdict(name)).noise(f"valid/{name}") if run.summary else 0
    return costs[-1] - min(costs) <= max(0.05 * abs(min(costs)), noise)


def _start(run: StoredRun, losses: Series) -> float:
    """The loss that the last phase began with."""
    before = run["initial/loss"].finite()
    return before.last() if before and not run.phase_starts else float(losses.values[0])


def _medians(losses: Series, size: int) -> Series:
    whole = len(losses) // size * size
    return Series(
        losses.steps[size // 2 : whole : size], np.median(losses.values[:whole].reshape(-1, size), 1)
    )


def _noise(losses: Series) -> float:
    """The usual change from one logged loss to the next, beside their trend."""
    changes = np.diff(losses.values)
    return float(np.median(abs(changes - np.median(changes)))) if len(changes) else 0.0


if TYPE_CHECKING:
    from etude.runs.run_folder import RunFolder

_WIDTH = 100
_LEVELS = {"problem": "Problem", "warning": "Warning", "note": "Note"}


def judge_finished_run(folder: "RunFolder", summary: Summary) -> Verdict:
    """From the facts in the summary and the logged metrics, none of which a pause or a layout changes."""
    return build_verdict(StoredRun.of(folder.path, MetricsLog(folder.metrics_file), summary, running=False))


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
                *(format_number(scores[key]) if key in scores else "" for scores in others.values()),
                format_number(metrics[key]),
                f"± {format_number(float(stderrs[key]))}" if key in stderrs else "",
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
