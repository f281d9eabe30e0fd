"""The rules that judge a finished run by its held-out scores, and by how much of its data it read.

Scores are compared with those of the starting model and of a trivial baseline. A `check_` function returns
what it finds, or None.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from etude.reporting.stored_run import StoredRun, stderr_of_mean
from etude.reporting.wording import SPLIT_TITLES, format_score, list_names, to_title
from etude.utils.metrics import to_cost, without_tasks
from etude.utils.summary import Finding, Source, Verdict, find_repeated_sources, format_times, fraction_read

_LEAST_GAIN = 1e-3  # as a share of the score. Less may be the rounding of another layout.
_STANDARD_ERRORS = 2  # a difference within this many may be the luck of the held-out data
_NOISE_WITHOUT_SPREAD = 0.01  # as a share of the score
_COUNTS_RIGHT_ANSWERS = re.compile(r"(^|_)(f1|recall)$")
_MUCH_OF_THE_DATA = 0.1
_FAR_ABOVE = 1.25  # times the baseline's loss
_NEARLY_ALL = 0.95
_FEWEST_LOSSES = 6


class Scores:
    """The held-out scores of the model that a run kept, to compare with others under the same keys."""

    def __init__(self, run: StoredRun, verdict: Verdict) -> None:
        assert run.summary
        self.run, self.verdict, self._summary = run, verdict, run.summary
        self.values = {
            key: value for key, value in without_tasks(run.summary.metrics).items() if math.isfinite(value)
        }
        # Validation chose the model, so it is judged there if it can be.
        self.split = "valid" if "valid/loss" in self.values else "test"
        self.metric = verdict.metric if f"{self.split}/{verdict.metric}" in self.values else "loss"
        self.key = f"{self.split}/{self.metric}"

    def gain(self, key: str, others: Mapping[str, float]) -> float | None:
        """Return how much better the model is than `others`, or None if that cannot be said."""
        direction = self.run.direction(key)
        if key not in self.values or key not in others or direction is None or direction == "neither":
            return None
        return to_cost(others[key], direction) - to_cost(self.values[key], direction)

    def beats(self, key: str, others: Mapping[str, float], by: float = 0.0) -> bool | None:
        """Return whether the gain is more than `by` and more than rounding, or None if it is unknown."""
        gain = self.gain(key, others)
        return None if gain is None else gain > max(by, _LEAST_GAIN * abs(others[key]))

    def is_clearly_worse(self, key: str, others: Mapping[str, float]) -> bool:
        """Return whether the model is worse than `others` by more than noise and rounding."""
        gain = self.gain(key, others)
        return gain is not None and -gain > max(self.noise(key), _LEAST_GAIN * abs(others[key]))

    def noise(self, key: str) -> float:
        """Return how far the score may be off by the choice of held-out data alone, or a guess."""
        known = self.sampling_noise(key)
        return _NOISE_WITHOUT_SPREAD * abs(self.values.get(key, 0.0)) if known is None else known

    def sampling_noise(self, key: str) -> float | None:
        """Return two standard errors of the score, or None if nothing tells how large those are."""
        value, spread = self.values.get(key, 0.0), self._summary.spreads.get(key)
        if spread:
            return _STANDARD_ERRORS * spread.stderr
        rows = sum(support for support, _ in self.classes(key.partition("/")[0]).values())
        if rows and self.run.direction(key) == "higher" and 0 <= value <= 1:
            return _STANDARD_ERRORS * math.sqrt(value * (1 - value) / rows)
        return None

    def classes(self, split: str) -> dict[str, tuple[float, float]]:
        """Return the support and the recall of each class in the split, if the model is a classifier."""
        try:
            classes = self._summary.details[f"{split}/classes"].items()
            return {name: (own["support"], own["recall"]) for name, own in classes if own["support"] > 0}
        except (AttributeError, LookupError, TypeError):  # a user's objective may keep anything there
            return {}

    def overall_keys(self) -> list[str]:
        """Return the keys of the split that the run is judged on, without those of single sources."""
        return [key for key in self.values if key.rpartition("/")[0] == self.split]

    def describe(self, key: str) -> str:
        """Return a phrase such as `validation macro F1 is 0.7050`."""
        split, _, name = key.partition("/")
        source, _, name = name.rpartition("/")
        on_source = f" on {source}" if source else ""
        return f"{SPLIT_TITLES[split]} {to_title(name)}{on_source} is {format_score(self.values[key])}"


def check_start(scores: Scores) -> Finding | None:
    """Find a model that is no better than the one that the run started from."""
    start, key, run = scores.verdict.start, scores.key, scores.run
    if scores.beats(key, start) is not False:
        key = f"test/{scores.metric}"
        if not scores.is_clearly_worse(key, start):
            return None
    is_late = scores.verdict.start_step > run.branch_step
    when = "before the last phase" if is_late else "before training"
    evidence = (
        f"Nothing beat the start: the kept model's {scores.describe(key)}, "
        f"and it was {format_score(start[key])} {when}."
    )
    if not scores.is_clearly_worse(key, start):
        title = "Validation did not improve" if scores.split == "valid" else "The test score did not improve"
        return Finding("warning", title, evidence, "Try another `optim.lr`, a longer run, or more data.")
    remedy = "Look in `data.train` for wrong answers or data unlike the held-out data, and lower `optim.lr`."
    if not is_late and (run.settings["model.pretrained"] or run.settings["train.branch_from"]):
        remedy = f"The starting model is the better one to use. {remedy}"
    return Finding("warning", "Training made the model worse", evidence, remedy)


def check_baseline(scores: Scores) -> Finding | None:
    """Find a model that is not clearly better than the trivial baseline."""
    baseline, keys = scores.verdict.baseline, _deciding_baseline_keys(scores)
    unbeaten = [key for key in keys if scores.beats(key, baseline) is False]
    if scores.is_clearly_worse(f"test/{scores.metric}", baseline):
        unbeaten.append(f"test/{scores.metric}")
    unclear = [key for key in keys if scores.beats(key, baseline, by=scores.noise(key)) is False]
    loss = f"{scores.split}/loss"
    if scores.beats(loss, baseline, by=scores.noise(loss)):  # which is less noisy than a count of answers
        unclear = []
    if not unbeaten and not unclear:
        return None
    key = (unbeaten or unclear)[0]
    evidence = (
        f"Its {scores.describe(key)}, and {scores.verdict.baseline_name} gives {format_score(baseline[key])}."
    )
    remedy = (
        "Check that the input can tell the answer, and that the right columns are read. Then train for "
        "longer with `train.epochs`, try another `optim.lr`, or start from a better `model.pretrained`."
    )
    if unbeaten:
        return Finding("warning", "No better than a trivial baseline", evidence, remedy)
    evidence += " The held-out data cannot tell so small a difference from luck."
    return Finding("warning", "Not clearly better than a trivial baseline", evidence, remedy)


def _deciding_baseline_keys(scores: Scores) -> list[str]:
    """Return the deciding metric's key. A baseline with only some of the loss terms lacks it, and then an AUC
    stands in, since chance gives that 0.5 on any data; or failing one, each metric that the baseline has."""
    if scores.key in scores.verdict.baseline:
        return [scores.key]
    compared = baseline_keys(scores)
    return [key for key in compared if key.endswith("auc")] or compared


def baseline_keys(scores: Scores) -> list[str]:
    """Return the keys of the scores that can be compared with the baseline's."""
    return [key for key in scores.overall_keys() if scores.gain(key, scores.verdict.baseline) is not None]


def check_baseline_loss(scores: Scores) -> Finding | None:
    """Find a loss that is worse than the baseline's, in a model that passes by its deciding metric."""
    baseline = scores.verdict.baseline
    losses = [key for key in scores.overall_keys() if key.endswith("loss")]
    key = next((key for key in losses if scores.is_clearly_worse(key, baseline)), None)
    if key is None:
        return None
    evidence = (
        f"Its {scores.describe(key)}, and {scores.verdict.baseline_name} gives "
        f"{format_score(baseline[key])}. "
        "Where it is wrong it is too sure, so do not rely on its probabilities."
    )
    remedy = "More data or a lower `optim.lr` helps, and `eval.best_by=loss` chooses the model by its loss."
    title = "A loss is worse than a trivial baseline's"
    is_grave = scores.values[key] > _FAR_ABOVE * baseline[key]
    return Finding("warning" if is_grave else "note", title, evidence, remedy)


def check_last_phase(scores: Scores) -> Finding | None:
    """Find a last phase that undid the others' work. The best model is chosen within that phase."""
    before = scores.verdict.last_phase_start
    if not scores.is_clearly_worse(scores.key, before):
        return None
    evidence = (
        f"The kept model's {scores.describe(scores.key)}, and it was {format_score(before[scores.key])} "
        "before the last phase."
    )
    remedy = "Give that phase a lower `optim.lr`, or more steps."
    return Finding("warning", "The last phase made the model worse", evidence, remedy)


def check_sources(scores: Scores) -> Finding | None:
    """Find sources whose scores got worse, which an improving score of the mixture can hide."""
    start, metric = scores.verdict.start, scores.metric.rpartition("/")[2]
    keys = [f"{scores.split}/{source}/{metric}" for source in scores.run.validated_sources]
    # A source has no spread of its own, and is noisier than the whole.
    noise = math.sqrt(len(keys)) * scores.noise(scores.key)
    worse = [
        key for key in keys if -(scores.gain(key, start) or 0) > max(noise, 0.02 * abs(start.get(key, 0)))
    ]
    if not worse:
        return None
    evidence = " ".join(
        f"The kept model's {scores.describe(key)}, and it was {format_score(start[key])} at the start."
        for key in worse
    )
    sources = list_names([key.partition("/")[2].rpartition("/")[0] for key in worse])
    remedy = (
        "Give such a source more weight in `data.train` if it was seldom read, or less if it was repeated."
    )
    return Finding("warning", f"Worse than the start on {sources}", evidence, remedy)


def check_right_answers(scores: Scores) -> Finding | None:
    """Find an F1 or a recall of zero. This needs no baseline, so it holds for a user's objective too."""
    keys = [key for key in scores.overall_keys() if _COUNTS_RIGHT_ANSWERS.search(key.partition("/")[2])]
    zeros = [key for key in keys if scores.values[key] == 0]
    if not zeros:
        return None
    evidence = f"Its {scores.describe(zeros[0])}: it found none of what it is to find."
    remedy = (
        "It has learned only which answer is the commonest. Train for longer with `train.epochs`, "
        "or raise `optim.lr`."
    )
    return Finding("warning", "The model finds nothing", evidence, remedy)


def check_missed_classes(scores: Scores) -> Finding | None:
    """Find classes that the model never gets right."""
    classes = scores.classes(scores.split)
    missed = {name: support for name, (support, recall) in classes.items() if recall == 0}
    if not missed:
        return None
    share = sum(missed.values()) / sum(support for support, _ in classes.values())
    evidence = (
        f"The {SPLIT_TITLES[scores.split]} recall is 0 for {list_names(list(missed))}: "
        f"{len(missed):,} of {len(classes):,} classes, with {share:.1%} of the answers."
    )
    remedy = "Give those classes more rows in `data.train`, or train for longer with `train.epochs`."
    is_grave = share >= _MUCH_OF_THE_DATA or 2 * len(missed) >= len(classes)
    return Finding("warning" if is_grave else "note", "Some classes are never found", evidence, remedy)


def check_deciding_metric(scores: Scores) -> Finding | None:
    """Find a deciding metric that no validation gave a finite value for."""
    if scores.split != "valid" or scores.metric == scores.verdict.metric:
        return None
    evidence = f"No validation gave a finite {to_title(scores.verdict.metric)}, so the loss chose the model."
    remedy = "Name another metric with `eval.best_by`, or give `data.valid` the data that this one needs."
    return Finding("warning", "The deciding metric is not a number", evidence, remedy)


def check_rounding(scores: Scores) -> Finding | None:
    """Note that `model/` was rounded to 16 bits after the scores that stand for it were measured."""
    dtype = scores.verdict.rounded_to
    if not scores.values or not dtype:
        return None
    evidence = (
        f"The scores are of the weights in float32. In model/ they are rounded to {dtype}, as the starting "
        "model's were, which can undo part of a short run's gain."
    )
    remedy = "`etude export RUN DEST --dtype fp32` gives the weights that were scored."
    return Finding("note", f"The model is rounded to {dtype}", evidence, remedy)


def with_data_read(run: StoredRun, verdict: Verdict) -> Verdict:
    """Return the verdict with the epochs of all the phases, where the trainer has not kept count."""
    logged = run["train/epoch"].finite()
    if not logged or verdict.data_read is not None:
        return verdict
    phases = [logged.between(-1, end).last(0) for end in (*run.phase_starts, run.step)]
    # How many times an epoch of the whole reads each source.
    per_epoch = {
        name: replace(source, epochs=source.epochs / verdict.epochs)
        for name, source in verdict.sources.items()
        if verdict.epochs
    }
    return replace(
        verdict,
        epochs=sum(phases),
        sources={name: Source(own.share, own.epochs * sum(phases)) for name, own in per_epoch.items()},
        data_read=fraction_read(per_epoch, phases),
    )


def check_data_read(run: StoredRun, verdict: Verdict) -> Finding | None:
    """Note data that was never read. It is only a note, since reading part of a corpus is often the plan."""
    if verdict.data_read is None or verdict.data_read >= _NEARLY_ALL:
        return None
    evidence = f"It never saw the other {1 - verdict.data_read:.0%}."
    remedy = "`train.epochs=1` reads all of it."
    sources = verdict.sources
    if len({round(own.epochs, 6) for own in sources.values()}) > 1:
        partly = [f"{name} ({format_times(own.epochs)})" for name, own in sources.items() if own.epochs < 1]
        evidence = f"It read only a part of {list_names(partly)}."
        remedy = "A longer run reads more, and so does more weight for those sources in `data.train`."
    elif run.summary and run.summary.reason:
        remedy = "It ended early, by `train.patience` or a callback, and without that it would read more."
    title = f"It read {format_times(verdict.data_read)} of its training data"
    return Finding("note", title, evidence, remedy)


def check_source_overfitting(run: StoredRun, verdict: Verdict) -> list[Finding]:
    """Find the sources that were read too often, or on which the validation loss has risen.

    A small source with a large weight is read many times while the mixture is read once. And where all are
    read equally often, the gains on the large ones can hide that a small one is being memorised.
    """
    found = []
    repeated = find_repeated_sources(verdict.sources, verdict.epochs or 0)
    # A rise of the whole is told as the whole's overfitting. A classifier's loss may rise with no harm.
    whole = run.in_last_phase(run.validation_curve("loss"))
    may_hide = verdict.metric == "loss" and len(whole) > 1 and not whole.has_risen()
    for name, source in verdict.sources.items():
        is_favoured = source.epochs > 1.1 * (verdict.epochs or 0)
        if len(verdict.sources) < 2 or source.epochs <= 1 or not (is_favoured or may_hide):
            continue
        evidence = f"It read {name} {format_times(source.epochs)}."
        remedy = f"Give {name} a lower weight in `data.train`, or more data."
        losses = run.in_last_phase(run.validation_curve(f"{name}/loss"))
        if len(losses) > 1 and losses.has_risen():
            best = int(losses.values.argmin())
            evidence += (
                f" The validation loss on it was lowest at step {losses.steps[best]:,.0f}, at "
                f"{format_score(losses.values[best])}, and rose to {format_score(losses.last())} by step "
                f"{losses.steps[-1]:,.0f}."
            )
            found.append(Finding("warning", f"Overfitting on {name}", evidence, remedy))
        elif name in repeated and len(losses) > 2:  # the start and two validations, so a rise would show
            evidence += " The validation loss on it has not risen."
            found.append(Finding("note", f"{name} is repeated", evidence, remedy))
        elif name in repeated:
            evidence += " There were too few validations on it to show whether the model overfits it."
            found.append(Finding("warning", f"{name} is repeated", evidence, remedy))
    return found


def judge_by_training_loss(run: StoredRun) -> Finding:
    """Return the finding for a run with no held-out data, which has only its training loss to judge by."""
    remedy = "Set `data.valid` or `data.test`, to score the model beside the start and a baseline."
    losses = run.in_last_phase(run["train/loss"]).values if run.progress_metric == "loss" else np.empty(0)
    if len(losses) > 1 and losses[-1] > max(2 * losses[0], losses[0] + 1):  # far beyond the noise of a batch
        evidence = f"The training loss rose from {format_score(losses[0])} to {format_score(losses[-1])}."
        return Finding("problem", "The loss diverged", evidence, f"Lower `optim.lr`. {remedy}")
    if len(losses) >= _FEWEST_LOSSES:
        third = len(losses) // 3
        first, last = float(losses[:third].mean()), float(losses[-third:].mean())
        stderr = stderr_of_mean(losses, third)
        if first - last <= max(2 * stderr, 1e-3 * abs(first)):
            evidence = (
                f"It was {format_score(first)} over the first third of the run and "
                f"{format_score(last)} over the last, and no data was held out to judge by."
            )
            return Finding(
                "warning", "The training loss did not fall", evidence, f"Try another `optim.lr`. {remedy}"
            )
    return Finding("note", "No data was held out", "Nothing shows how the model does on new data.", remedy)
