"""How much of its training data a run reads, in numbers and in words. This imports no PyTorch."""

import math
from collections.abc import Mapping, Sequence

from etude.summary import Source, Verdict

_HARMLESS_EPOCHS = 4  # Muennighoff et al. (2023), "Scaling Data-Constrained Language Models"
_MOST_NAMED = 8


def share_read(sources: Mapping[str, Source], phases: Sequence[float] = (1.0,)) -> float:
    """The share of the data that is read at least once, if each phase takes `sources` that many times over.

    Each phase shuffles the data anew, so for several this is the expected share. With no sources, the data is
    read evenly.
    """
    return sum(
        source.share * (1 - math.prod(1 - min(1.0, source.epochs * own) for own in phases))
        for source in list(sources.values()) or [Source(1.0, 1.0)]
    )


def repeated_sources(sources: Mapping[str, Source], epochs: float) -> list[str]:
    """Those whose weight has them read far more often than the rest, and often enough to be memorised."""
    return [name for name, source in sources.items() if source.epochs > max(_HARMLESS_EPOCHS, 2 * epochs)]


def times(epochs: float) -> str:
    """`12%` of one epoch, or `2.5 times`."""
    if epochs >= 0.995:
        return "once" if epochs < 1.05 else f"{epochs:,.1f} times"
    return f"{epochs:.0%}" if epochs >= 0.095 else f"{100 * epochs:.2g}%"


def reading_summary(share: float, data_name: str, epochs: float, sources: Mapping[str, Source]) -> str:
    """`12% of the training data (0.12 epochs)`, with the epochs by source if there are several."""
    detail = _epochs(epochs)
    if len(sources) > 1:
        most_read = sorted(sources, key=lambda name: -sources[name].epochs)[:_MOST_NAMED]
        detail = ", ".join(
            f"{_epochs(sources[name].epochs)} of {name}" for name in sources if name in most_read
        )
        if len(sources) > _MOST_NAMED:
            detail += f", and no more of {len(sources) - _MOST_NAMED:,} other sources"
    return f"{times(share) if share < 0.995 else '100%'} of {data_name} ({detail})"


def _epochs(epochs: float) -> str:
    return f"{epochs:,.2f} epochs" if epochs >= 0.01 else f"{epochs:.2g} epochs"


def what_was_read(verdict: Verdict) -> str | None:
    """The `reading_summary` of a finished run, if that is known."""
    if verdict.data_read is None or verdict.epochs is None:
        return None
    return reading_summary(verdict.data_read, verdict.data_name, verdict.epochs, verdict.sources)
