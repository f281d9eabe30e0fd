"""The rules that judge post-training, whose loss does not show all that can go wrong."""

import math

import numpy as np

from etude.reporting.stored_run import StoredRun, stderr_of_mean
from etude.reporting.wording import format_score
from etude.utils.summary import Finding

_NEARLY_ALL, _MOST = 0.97, 0.8  # of the groups
_MANY_CUT_OFF = 0.1  # of the answers
_FEWEST_LINES = 6
_FAR_LESS_LIKELY = 2  # times the log-probability at the start


def check_rewards(run: StoredRun) -> list[Finding | None]:
    """Return what is wrong with the rewards, the groups and the answers that a run has logged."""
    return [_check_signal(run), _check_trend(run), _check_cut_off(run)]


def check_chosen_answers(run: StoredRun) -> Finding | None:
    """Find a DPO run whose kept model gives the chosen answers far less probability than its start did."""
    curve = run.validation_curve("chosen_log_prob").finite().between(-1, run.kept_step or math.inf)
    curve = curve if len(curve) > 1 else run["train/chosen_log_prob"].finite()
    if len(curve) < 2 or curve.last() > _FAR_LESS_LIKELY * curve.values[0]:
        return None
    evidence = (
        f"Their mean log-probability fell from {format_score(curve.values[0])} to "
        f"{format_score(curve.last())}. The loss asks only that the rejected ones fall further, so the model "
        "may now write neither."
    )
    remedy = "Read some of its answers. Lower `optim.lr`, or raise `objective.sft_weight`, to 0.1 or more."
    return Finding("warning", "The chosen answers became far less likely", evidence, remedy)


def _check_signal(run: StoredRun) -> Finding | None:
    shares = run.in_last_phase(run["train/no_signal"]).values
    if not len(shares) or _last_third(shares) < _MOST:
        return None
    reward = format_score(_last_third(run["train/reward"].values))
    if shares.mean() >= _NEARLY_ALL:
        evidence = (
            f"In {shares.mean():.0%} of the groups all answers got the same reward, which gives no gradient. "
            f"The mean reward is {reward}."
        )
        remedy = (
            "Read the best and worst answers, and check `objective.reward`. If none is right, start from a "
            "short `instruct` run, or from easier rows. If all are, there is nothing here to learn."
        )
        return Finding("problem", "Nothing is being learned", evidence, remedy)
    evidence = (
        f"Over the last third of the run, all answers got the same reward in {_last_third(shares):.0%} of "
        f"the groups. The mean reward was {reward}."
    )
    remedy = (
        "Rows that the model sometimes gets right teach most. A larger `objective.group_size` finds more."
    )
    return Finding("note", "Few groups still teach anything", evidence, remedy)


def _check_trend(run: StoredRun) -> Finding | None:
    """Find a training reward that ends well below where it has been, or that never rose."""
    rewards = run.in_last_phase(run["train/reward"]).finite().values
    if len(rewards) < _FEWEST_LINES:
        return None
    size = len(rewards) // 3
    means = np.convolve(rewards, np.ones(size) / size, "valid")
    stderr = stderr_of_mean(rewards, size)
    first, best, last = (float(each) for each in (means[0], means.max(), means[-1]))
    if best - last > max(4 * stderr, 0.25 * (best - float(means.min()))):
        evidence = f"The training reward had reached {format_score(best)}, and fell to {format_score(last)}."
        remedy = "Lower `optim.lr`, or hold the model near its start with `objective.beta=0.04`."
        return Finding("warning", "The reward fell", evidence, remedy)
    if run.status != "finished" or run["valid/reward"] or last - first > 2 * stderr:
        return None
    evidence = f"It was {format_score(first)} in the run's first third, and {format_score(last)} in its last."
    return Finding("warning", "The reward did not rise", evidence, "Try another `optim.lr`, or a longer run.")


def _check_cut_off(run: StoredRun) -> Finding | None:
    shares = run.in_last_phase(run["train/cut_off"]).values
    if (
        not len(shares)
        or _last_third(shares) < _MANY_CUT_OFF
        or run.settings.get("objective.reward_cut_answers")
    ):
        return None
    evidence = (
        f"Over the last third of the run, {_last_third(shares):.0%} of the answers reached the limit on "
        "their length, and so got the lowest reward."
    )
    remedy = "Raise `objective.max_new_tokens`, or set `objective.reward_cut_answers` to score them."
    return Finding("warning", "Many answers are cut off", evidence, remedy)


def _last_third(values: np.ndarray) -> float:
    return float(values[-math.ceil(len(values) / 3) :].mean())
