"""The rules that judge a run by its curves, finished or not. Each gives evidence and the keys to change."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from etude.reporting.reward_diagnosis import check_chosen_answers, check_rewards
from etude.reporting.score_diagnosis import Scores
from etude.reporting.stored_run import Series, StoredRun, seconds_spent
from etude.reporting.wording import format_score, format_seconds, list_steps
from etude.utils.formatting import format_count
from etude.utils.metrics import to_cost
from etude.utils.summary import Finding, Verdict

_BLOCK = 10  # logged losses, whose median is the usual one there
_WAITING = 0.3  # of the time in steps
_SHORT_WAIT, _LONG_WAIT = 0.25, 5.0  # seconds: less may be an accident; more is none, even in a few steps


def check_curves(run: StoredRun, a_source_overfits: bool = False) -> list[Finding]:
    """Return what the curves show to be wrong, the gravest first.

    A run that failed or diverged is not also said to overfit, or to have spikes. Nor is a whole mixture said
    to overfit when one of its sources is the cause.
    """
    always = [_check_skipped_steps(run), _check_idle_experts(run), check_chosen_answers(run)]
    if run.progress_metric == "reward":
        return sort_by_level([_check_failure(run), *check_rewards(run), *always])
    fatal = _check_failure(run) or _check_divergence(run)
    overfitting = None if fatal or a_source_overfits else _check_overfitting(run)
    spikes = None if fatal else _check_spikes(run)
    return sort_by_level([fatal, overfitting, spikes, *always])


def sort_by_level(found: Iterable[Finding | None]) -> list[Finding]:
    """Return the findings that are not None: problems, then warnings, then notes."""
    return sorted(filter(None, found), key=lambda each: ("problem", "warning", "note").index(each.level))


def _advise_lower_lr(run: StoredRun) -> str:
    lr = f" from {run.settings['optim.lr']:g}" if run.settings["optim.lr"] else ""
    clipping = "" if run.settings["optim.clip"] else ", and turn clipping on with `optim.clip=1`"
    return f"Lower `optim.lr`{lr}, or lengthen `optim.warmup`{clipping}."


def _check_failure(run: StoredRun) -> Finding | None:
    if not run.summary or run.summary.status != "failed":
        return None
    reason = run.summary.reason or "no reason was recorded"
    if not run["train/loss"] and "finite" not in reason and "spiked" not in reason:
        remedy = "Correct that, and train again with `--overwrite`."
        return Finding("problem", "The run failed", reason, remedy)
    remedy = f"{_advise_lower_lr(run)} `train.branch_from` goes on from a good checkpoint, if there is one."
    return Finding("problem", "The run diverged", f"It stopped at step {run.step:,}: {reason}.", remedy)


def _check_divergence(run: StoredRun) -> Finding | None:
    """Find a training loss that ends far above where it has been, unless validation says otherwise."""
    losses, valid = run.in_last_phase(run["train/loss"]), _validation_losses(run)
    if not losses:
        return None
    size = min(_BLOCK, math.ceil(len(losses) / 4))
    usual, end = _medians(losses, size), float(np.median(losses.values[-size:]))
    lows = [(float(usual.values.min()), float(usual.steps[usual.values.argmin()]))]
    risen = len(valid) > 1 and valid.has_risen()
    if risen and _is_beyond_hard_data(run, end):  # it may have blown up before anything was logged
        lows.append((float(valid.values[0]), float(valid.steps[0])))
    low, step = min(lows)
    limit = low + max(
        0.5 * abs(low), 0.25 * abs(_starting_loss(run, losses)), 4 * _noise(losses.between(-1, step))
    )
    validated = losses.between(-1, valid.steps[-1]).values[-size:] if len(valid) > 1 else ()
    if end <= limit or (len(validated) and np.median(validated) > limit and not risen):
        return None
    evidence = (
        f"The training loss rose from {format_score(low)} at step {step:,.0f} to {format_score(end)} "
        f"at step {losses.steps[-1]:,.0f}, and has not come back."
    )
    return Finding("problem", "The loss diverged", evidence, _advise_lower_lr(run))


def _is_beyond_hard_data(run: StoredRun, loss: float) -> bool:
    """Return whether a training loss is too high to be explained by noisy labels or a new domain. Those leave
    it above the validation loss of the start, but not far above a trivial baseline's."""
    baseline = run.summary.verdict.baseline if run.summary and run.summary.verdict else {}
    if "valid/loss" in baseline:
        return loss > 1.5 * baseline["valid/loss"]
    return run.deciding_metric == "loss"


def _check_spikes(run: StoredRun) -> Finding | None:
    ends = pairwise([-1, *run.phase_starts, run.step])
    found = [spike for after, last in ends for spike in _find_spikes(run["train/loss"].between(after, last))]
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
    remedy = (
        f"{_advise_lower_lr(run)} `train.rollback.ratio` goes back and leaves out the batches that caused it."
    )
    return Finding("warning", "The loss spiked", evidence, remedy)


def _find_spikes(series: Series) -> Iterator[tuple[int, float, float]]:
    """Yield the step, the peak and the usual loss of each block that peaks far above the block before it."""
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


def check_rollbacks(run: StoredRun) -> Finding | None:
    """Find that the run went back to a checkpoint after a spike."""
    steps = [event.step for event in run.events if event.event == "rolled_back"]
    examples = run["train/skipped_examples"].last(0)
    if not steps and not examples > 0:
        return None
    when = f" at {list_steps(steps)}" if steps else ""
    left_out = f", leaving out {examples:,.0f} examples" if examples > 0 else ""
    evidence = (
        f"The loss spiked{when}, and the run went back to a checkpoint{left_out}. "
        "The curves show only the steps that were kept."
    )
    remedy = f"Once or twice is no harm. {_advise_lower_lr(run)}"
    return Finding("warning", "Rolled back after a spike", evidence, remedy)


def _check_skipped_steps(run: StoredRun) -> Finding | None:
    steps = run.skipped
    if not steps:
        return None
    taken = max(run.step - run.branch_step, len(steps))
    title = f"{format_count(len(steps), 'step')} skipped"
    evidence = (
        f"The loss or the gradient was not finite at {list_steps(steps)}, so the weights "
        f"stayed as they were. That is {len(steps) / taken:.1%} of the steps."
    )
    if not (run["train/loss_scale"].values != 1).any():
        remedy = "Many in a row point to too high an `optim.lr`, and single ones to their batch's examples."
        return Finding("warning", title, evidence, remedy)
    remedy = "In fp16 a few are normal, as the loss scale finds its level. `train.precision=bf16` has none."
    return Finding("note" if len(steps) <= max(20, taken / 100) else "warning", title, evidence, remedy)


def _check_overfitting(run: StoredRun) -> Finding | None:
    valid, losses = _validation_losses(run), run.in_last_phase(run["train/loss"])
    if not valid:
        return None
    losses = losses.between(-1, valid.steps[-1])
    if not losses or _deciding_metric_holds(run):
        return None
    size, best = min(_BLOCK, math.ceil(len(losses) / 8)), int(valid.values.argmin())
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
    elif epochs > 2 and valid.last() - now > max(0.5 * abs(now), 0.25 * abs(_starting_loss(run, losses))):
        evidence = (
            f"The training loss is down to {format_score(now)}, "
            f"but the validation loss is {format_score(valid.last())}: "
            "the model knows its training data far better than data that it has not seen."
        )
    else:
        return None
    if epochs > 1:
        evidence += f" It has read the data {epochs:,.1f} times."
    if run.kept_step and run.kept_step < run.step:
        evidence += f" The model that was kept is the one from step {run.kept_step:,}."
    length = next((key for key in ("train.epochs", "train.tokens") if run.settings[key]), "train.steps")
    remedy = (
        "More data in `data.train` helps most. Or raise `model.dropout` or `optim.weight_decay`, "
        f"or stop sooner with `{length}` or `train.patience`."
    )
    return Finding("warning", "Overfitting", evidence, remedy)


def check_still_improving(run: StoredRun) -> Finding | None:
    """Note a validation loss that was still falling at the end."""
    valid = run.in_last_phase(run["valid/loss"])
    start = max(run.phase_starts, default=run.branch_step)
    late = valid.between(start + 0.6 * (run.step - start), start + 0.85 * (run.step - start))
    if not late or run.progress_metric != "loss":
        return None
    gain, first = late.last() - valid.last(), _validation_losses(run).values[0]
    if gain <= max(0.03 * abs(valid.last()), 0.02 * abs(first)) or valid.last() > valid.values.min():
        return None
    evidence = (
        f"The validation loss fell from {format_score(late.last())} at step {late.steps[-1]:,.0f} "
        f"to {format_score(valid.last())} at the end."
    )
    remedy = "A longer run may do better: `train.branch_from` goes on from this one, with more `train.steps`."
    return Finding("note", "Still improving at the end", evidence, remedy)


def check_data_waits(run: StoredRun) -> Finding | None:
    """Find that the model stood idle for much of each step, waiting for its batches."""
    waits, steps = seconds_spent(run, "data").values, seconds_spent(run, "step").values
    if not len(steps) or len(waits) != len(steps) or steps.min() <= 0:
        return None
    if len(steps) > 1:  # the first line holds what is done only once
        waits, steps = waits[1:], steps[1:]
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
        else "Put `data.cache` on a fast local disk, and leave a core free for each rank. "
        "In an objective of your own, move slow work out of `collate` and `before_epoch`."
    )
    return Finding("warning", "Waiting on data", evidence, remedy)


def _check_idle_experts(run: StoredRun) -> Finding | None:
    idlest, busiest = (run[f"valid/expert_load_{end}"].last() for end in ("min", "max"))
    if not idlest < 0.05:
        return None
    evidence = (
        f"At the last validation one expert got {idlest:.1%} of an even share of the tokens, "
        f"and the busiest {busiest:.1f} times its share."
    )
    remedy = "Raise `model.balance_weight`, or lower `model.experts`."
    return Finding("note", "An expert is idle", evidence, remedy)


def _validation_losses(run: StoredRun) -> Series:
    return run.in_last_phase(run.validation_curve("loss"))


def _deciding_metric_holds(run: StoredRun) -> bool:
    """Return whether it is still near its best. A classifier's loss rises harmlessly as it grows surer."""
    name = run.deciding_metric
    direction, scores = run.direction(name), run.in_last_phase(run[f"valid/{name}"])
    if direction is None or direction == "neither" or name.endswith("loss") or not scores:
        return False
    costs = [to_cost(value, direction) for value in scores.values.tolist()]
    noise = Scores(run, Verdict(name)).noise(f"valid/{name}") if run.summary else 0
    return costs[-1] - min(costs) <= max(0.05 * abs(min(costs)), noise)


def _starting_loss(run: StoredRun, losses: Series) -> float:
    """Return the loss that the last phase began with."""
    before = run["initial/loss"].finite()
    return before.last() if before and not run.phase_starts else float(losses.values[0])


def _medians(losses: Series, size: int) -> Series:
    whole = len(losses) // size * size
    blocks = losses.values[:whole].reshape(-1, size)
    return Series(losses.steps[size // 2 : whole : size], np.median(blocks, 1))


def _noise(losses: Series) -> float:
    """Return the usual change from one logged loss to the next, beside their trend."""
    changes = np.diff(losses.values)
    return float(np.median(abs(changes - np.median(changes)))) if len(changes) else 0.0
