"""Choosing the validation and test rows. The choice depends on what rows say, not on their order."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median

import numpy as np

from etude.data.holdout import Fractions, group_label
from etude.randomness import Stream

_DEFAULT_SHARE = 0.1
_MOST_BY_DEFAULT = 5000


def choose_splits(
    groups: Sequence[str], strata: Sequence[Hashable], fractions: Fractions, seed: int, total: int
) -> list[str]:
    """The split of each row. A group stays whole, and each stratum gives up the same share of itself.

    A stratum always keeps something for training, so a split may come out empty. `total` counts these rows
    and those that have their sides already.
    """
    members: dict[str, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    units = list(members.values())
    labels = np.array(list(map(group_label, members)), dtype=np.uint64)
    by_stratum: dict[str, list[list[int]]] = defaultdict(list)
    for at in Stream(seed).fork("split").shuffled(labels):
        by_stratum[min(repr(strata[index]) for index in units[at])].append(units[at])
    sizes = {stratum: sum(map(len, free)) for stratum, free in by_stratum.items()}
    splits, usual = ["train"] * len(groups), median(map(len, units))
    for split in ("test", "valid"):  # in this order, the test data ignores data.valid
        fraction = fractions[split]
        fraction = min(_DEFAULT_SHARE, _MOST_BY_DEFAULT / total) if fraction is None else fraction
        owed, taken = 0.0, 0
        for stratum in sorted(by_stratum, key=lambda stratum: (sizes[stratum], stratum)):
            free = by_stratum[stratum]
            owed += fraction * sizes[stratum]  # what rounding spares one stratum, the next makes up
            passed: list[list[int]] = []
            while free and len(free) + len(passed) > 1 and taken < math.floor(owed + 0.5):
                # One group far larger than the others could take most of the data with it.
                if len(unit := free.pop()) > max(2 * (owed - taken), min(2 * usual, len(groups) / 2)):
                    passed.append(unit)
                    continue
                for index in unit:
                    splits[index] = split
                taken += len(unit)
            free += passed
            owed = min(owed, taken + 1.0)
    return splits
