"""Matching the data's labels with those that a saved model's head was trained for."""

from collections.abc import Sequence

from etude.data.labelled.conll import OUTSIDE
from etude.data.labelled.labels import normalize_label, sort_labels
from etude.model.config import CTC, QA, SCORING_KINDS, TAGGING, TaskConfig

_MAX_ABBREVIATED = 20  # the most labels of a head among which abbreviations are looked for
# A head from elsewhere scores on a scale of a few units, which is no start for a target on another.
_USUAL_SCORES = 0.1, 10.0
_MAX_RANGE_RATIO = 10


class SavedHead:
    """The head of the model that a run starts from, as the readers of labels see it."""

    def __init__(self, task: TaskConfig) -> None:
        self.labels, self.problem, self.numbered = task.labels, task.problem, task.numbered
        self.yes_or_no, self.whole_targets = task.yes_or_no, task.whole_targets
        self.tags = task.kind == TAGGING  # whether it labels words, and not rows
        self._counts_from_one = any(name.startswith("1 ") for name in self.labels[:1])  # as in `1 star`

    def match_labels(self, labels: Sequence[str], numbered: bool = False) -> list[int | None] | None:
        """Return the head's row for each label, with None for a new label; or None if no label is known.

        Labels are matched by name, in any case. If one side has only numbers for names they are matched by
        position, provided that the other side's order was given (`numbered`) and not made by sorting.
        """
        if self._counts_other_classes(labels):
            return None
        by_name = {
            spell(name): row for spell in (normalize_label, str) for row, name in enumerate(self.labels)
        }
        rows = [by_name.get(label, by_name.get(normalize_label(label))) for label in labels]
        known = {label for row, label in zip(rows, labels, strict=True) if row is not None}
        if known - ({OUTSIDE} if self.tags else set()):  # every tagger has O, which shows nothing of its task
            return rows
        places = self.match_numbers(labels)
        if self.numbered and places:
            return list(places)
        abbreviated = [self._match_abbreviation(label) for label in labels]
        if None not in abbreviated and len(set(abbreviated)) == len(self.labels) > 1:  # neg and pos, say
            return abbreviated
        nameless = all(name in (str(row), f"LABEL_{row}") for row, name in enumerate(self.labels))
        if nameless and numbered and len(labels) == len(self.labels):
            return list(range(len(labels)))
        return None

    def match_numbers(self, labels: Sequence[str]) -> list[int] | None:
        """Return the rows that the labels would mean, if they are numbers and the head's labels are words."""
        if self.tags or any(name.lstrip("-").isdecimal() for name in self.labels):
            return None
        if self._counts_other_classes(labels):
            return None
        firsts = [1, 0] if self._counts_from_one else [0, 1]
        if [normalize_label(name)[:3] for name in self.labels] == ["neg", "neu", "pos"]:
            firsts.append(-1)
        for first in firsts:
            places = {str(first + row): row for row in range(len(self.labels))}
            if all(label in places for label in labels):
                return [places[label] for label in labels]
        return None

    def extend_labels(self, labels: Sequence[str], keep_order: bool = False) -> list[str]:
        """Return the labels of a model that starts from this head: the head's own, then the data's new ones.

        Each is spelled as in the data. With `keep_order` the data's labels come first. If most of them are
        new, the data is for another task, and the head's other labels are not kept.
        """
        rows = self.match_labels(labels) or [None] * len(labels)
        spelled = {row: label for row, label in zip(rows, labels, strict=True) if row is not None}
        if 2 * len(spelled) < len(labels):
            return list(labels)
        own = list(self.labels)
        if places := self.match_numbers(labels):
            first = int(labels[0]) - places[0]
            own = [str(first + row) for row in range(len(own))]
        own = [spelled.get(row, name) for row, name in enumerate(own)]
        together = list(dict.fromkeys([*labels, *own] if keep_order else [*own, *labels]))
        return sort_labels(together) if all(map(str.isdecimal, together)) and not keep_order else together

    def _counts_other_classes(self, labels: Sequence[str]) -> bool:
        """Return whether the labels count from 0 or 1 without a gap, and stop short of half of the head's.

        Any task's classes may be called 0 and 1, so these are no sign of the task of a much larger head. Nor
        are two numbers the first two of more named classes: 1 is seldom `neutral`.
        """
        counts = ({str(first + place) for place in range(len(labels))} for first in (0, 1))
        named = not self._counts_from_one and not any(name[-1:].isdecimal() for name in self.labels)
        too_few = 2 * len(labels) < len(self.labels) or (named and len(labels) == 2 < len(self.labels))
        return too_few and set(labels) in counts

    def _match_abbreviation(self, label: str) -> int | None:
        if len(self.labels) > _MAX_ABBREVIATED or len(label) < 3:
            return None
        start = normalize_label(label)
        rows = [row for row, name in enumerate(self.labels) if normalize_label(name).startswith(start)]
        return rows[0] if len(rows) == 1 else None


def match_head_rows(task: TaskConfig, saved: TaskConfig | None) -> list[int | None] | None:
    """For each row of the task's head, return the row of the saved head to start from, or None for a new row.

    The result is None altogether if the saved head was trained for something else.
    """
    if saved and {saved.kind, task.kind} & {QA, CTC}:  # whose outputs are matched exactly, case and all
        places = {label: row for row, label in enumerate(saved.labels)}
        return list(map(places.get, task.labels)) if saved.kind == task.kind else None
    if saved is None or (saved.kind == TAGGING) != (task.kind == TAGGING):
        return None
    if task.problem == "regression":
        return list(range(len(task.labels))) if _has_same_target(task, saved) else None
    if task.one_logit or task.kind in SCORING_KINDS:
        return [0] if saved.yes_or_no else None
    if saved.problem == "regression" or saved.kind in SCORING_KINDS:
        return None
    rows = SavedHead(saved).match_labels(task.labels, task.numbered and task.kind != TAGGING)
    if rows and saved.one_logit:  # the first class had a logit of zero, as a new row has
        return [0 if row == 1 else None for row in rows]
    return rows


def _has_same_target(task: TaskConfig, saved: TaskConfig) -> bool:
    """Return whether a saved head's numbers are in the unit of the task's regression, as far as is known."""
    if saved.problem == "regression" and saved.labels == task.labels:
        # A column's name alone shows little, since many are called `label` or `score`.
        if not (saved.target_range and task.target_range):
            return True
        lows, highs = zip(saved.target_range, task.target_range, strict=True)
        narrow, wide = sorted(high - low for low, high in zip(lows, highs, strict=True))
        return max(lows) <= min(highs) and wide <= _MAX_RANGE_RATIO * narrow
    least, most = _USUAL_SCORES
    return saved.yes_or_no and task.scale >= least and abs(task.shift) + task.scale <= most
