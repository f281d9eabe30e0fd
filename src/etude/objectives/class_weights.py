"""How much each label counts for in a classifier's loss."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from etude.data.labels import Target
from etude.data.rows import listed
from etude.errors import ConfigError
from etude.objectives.setup import Setup


def label_counts(targets: Sequence[Target]) -> Counter[float]:
    """How many rows have each label, by its index."""
    return Counter(index for own in targets for index in (own if isinstance(own, tuple) else [own]))


def class_weights(targets: Sequence[Target], setup: Setup) -> list[float]:
    options, labels = setup.options, setup.options.labels
    if len(set(labels)) < len(labels):
        raise ConfigError("objective.labels has one label twice.")
    counts = label_counts(targets)
    if unseen := [label for index, label in enumerate(labels) if not counts[index]]:
        setup.observer.warn(f"no training row has the label(s) {listed(unseen)}")
    chosen: Any = options.class_weights or ("balanced" if options.loss == "focal" else "none")
    if chosen == "none":
        return [1.0] * len(labels)
    if chosen == "balanced":
        rarest = min(filter(None, counts.values()), default=1)
        chosen = [rarest / (counts[index] or rarest) for index in range(len(labels))]
    if len(chosen) != len(labels):
        raise ConfigError(f"objective.class_weights needs one weight for each of {listed(labels)}.")
    shown = [f"{label} {weight:.3g}" for label, weight in zip(labels, chosen, strict=True)]
    setup.observer.note(f"Class weights: {', '.join(shown[:20])}" + ", ..." * (len(shown) > 20))
    return chosen
