"""How much of its training data a finished run read, and which source it read too often."""

import math
from dataclasses import replace

import numpy as np

from etude.engine.reading import repeated_sources, share_read, times
from etude.reporting.page.stored_run import StoredRun
from etude.reporting.page.wording import number, some_names
from etude.summary import Finding, Source, Verdict

_NEARLY_ALL = 0.95
_FEWEST_LOSSES = 6


def with_reading(run: StoredRun, verdict: Verdict) -> Verdict:
    """With the epochs of all the phases, of which the engine gave only the last one's."""
    logged = run["train/epoch"].finite()
    if not logged:
        return verdict
    phases = [logged.between(-1, end).last(0) for end in (*run.phase_starts, run.step)]
    # How many times an epoch of the whole reads each source.
    rates = {
        name: replace(source, epochs=source.epochs / verdict.epochs)
        for name, source in verdict.sources.items()
        if verdict.epochs
    }
    return replace(
        verdict,
        epochs=sum(phases),
        sources={name: Source(own.share, own.epochs * sum(phases)) for name, own in rates.items()},
        data_read=share_read(rates, phases),
    )


def partial_reading(run: StoredRun, verdict: Verdict) -> Finding | None:
    """A note, since reading part of a large corpus is often the plan."""
    if verdict.data_read is None or verdict.data_read >= _NEARLY_ALL:
        return None
    evidence = f"It never saw the other {1 - verdict.data_read:.0%}."
    remedy = "`train.epochs=1` reads all of it."
    sources = verdict.sources
    if len({round(own.epochs, 6) for own in sources.values()}) > 1:
        partly = [f"{name} ({times(own.epochs)})" for name, own in sources.items() if own.epochs < 1]
        evidence = f"It read only a part of {some_names(partly)}."
        remedy = "A longer run reads more, and so does more weight for those sources in `data.train`."
    elif run.summary and run.summary.reason:
        remedy = "It ended early, by `train.patience` or a callback, and without that it would read more."
    return Finding("note", f"It read {times(verdict.data_read)} of its training data", evidence, remedy)


def overfitted_sources(run: StoredRun, verdict: Verdict) -> list[Finding]:
    """A small source with a large weight is read many times while the mixture is read once. And where all
    are read equally often, the gains on the large ones can hide that a small one is being memorised."""
    found = []
    repeated = repeated_sources(verdict.sources, verdict.epochs or 0)
    # A rise of the whole is told as the whole's overfitting. A classifier's loss may rise with no harm.
    whole = run.in_last_phase(run.validated("loss")).finite()
    may_hide = verdict.metric == "loss" and len(whole) > 1 and not whole.has_risen()
    for name, source in verdict.sources.items():
        is_favoured = source.epochs > 1.1 * (verdict.epochs or 0)
        if len(verdict.sources) < 2 or source.epochs <= 1 or not (is_favoured or may_hide):
            continue
        evidence = f"It read {name} {times(source.epochs)}."
        remedy = f"Give {name} a lower weight in `data.train`, or more data."
        losses = run.in_last_phase(run.validated(f"{name}/loss")).finite()
        if len(losses) > 1 and losses.has_risen():
            best = int(losses.values.argmin())
            evidence += (
                f" The validation loss on it was lowest at step {losses.steps[best]:,.0f}, at "
                f"{number(losses.values[best])}, and rose to {number(losses.last())} by step "
                f"{losses.steps[-1]:,.0f}."
            )
            found.append(Finding("warning", f"Overfitting on {name}", evidence, remedy))
        elif name in repeated:
            is_watched = len(losses) > 2  # the start and two validations, between which a rise would show
            evidence += (
                " The validation loss on it has not risen."
                if is_watched
                else " There were too few validations on it to show whether the model overfits it."
            )
            found.append(
                Finding("note" if is_watched else "warning", f"{name} is repeated", evidence, remedy)
            )
    return found


def nothing_held_out(run: StoredRun) -> Finding:
    """The training loss is then all that there is to judge by."""
    remedy = "Set `data.valid` or `data.test`, to score the model beside the start and a baseline."
    losses = run.in_last_phase(run["train/loss"]).finite().values
    if len(losses) > 1 and losses[-1] > max(2 * losses[0], losses[0] + 1):  # far beyond the noise of a batch
        evidence = f"The training loss rose from {number(losses[0])} to {number(losses[-1])}."
        return Finding("problem", "The loss diverged", evidence, f"Lower `optim.lr`. {remedy}")
    if len(losses) >= _FEWEST_LOSSES:
        third = len(losses) // 3
        first, last = float(losses[:third].mean()), float(losses[-third:].mean())
        # The differences between neighbours show the noise of the batches, and hardly the trend.
        stderr = 1.5 * float(np.median(abs(np.diff(losses)))) / math.sqrt(third)
        if first - last <= max(2 * stderr, 1e-3 * abs(first)):
            evidence = (
                f"It was {number(first)} over the first third of the run and {number(last)} over the last, "
                "and no data was held out to judge by."
            )
            return Finding(
                "warning", "The training loss did not fall", evidence, f"Try another `optim.lr`. {remedy}"
            )
    return Finding("note", "No data was held out", "Nothing shows how the model does on new data.", remedy)
