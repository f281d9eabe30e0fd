"""Matching the labels of some data with those that a saved model's head was trained for."""

from collections.abc import Sequence
from dataclasses import dataclass

from etude.data.labelled.conll import OUTSIDE
from etude.data.labelled.labels import normalize_label, sort_labels

_MOST_SHORTENED = 20  # labels in a head, for abbreviations of them to be looked for


@dataclass(frozen=True)
class SavedHead:
    """What the readers of labels need to know about the head of the model that a run starts from."""

    labels: Sequence[str]
    problem: str  # single_label, multi_label or regression
    tags: bool = False  # whether it labels words, and not rows
    numbered: bool = True  # whether data that gives a label as a number means the label in that place
    yes_or_no: bool = False  # whether it has one logit, which is high for a yes, as a reranker's is
    whole_targets: bool = False  # whether it is a regression that was trained on whole numbers alone

    def rows_for(self, labels: Sequence[str], numbered: bool = False) -> list[int | None] | None:
        """For each label, the head's row, or None for a new label. None altogether if no label is known.

        Labels are matched by name, in any case. If one side has only numbers for names they are matched by
        place, provided that the other side's order was given and not made by sorting.
        """
        if self._counts_other_classes(labels):
            return None
        by_name = {
            spell(name): row for spell in (normalize_label, str) for row, name in enumerate(self.labels)
        }
        rows = [by_name.get(label, by_name.get(normalize_label(label))) for label in labels]
        if any(
            row is not None for row, label in zip(rows, labels, strict=True) if not self._is_common(label)
        ):
            return rows
        if self.numbered and (places := self.places_of(labels)):
            return list(places)
        shortened = [self._row_shortened_to(label) for label in labels]
        if None not in shortened and len(set(shortened)) == len(self.labels) > 1:  # neg and pos, say
            return shortened
        nameless = all(name in (str(row), f"LABEL_{row}") for row, name in enumerate(self.labels))
        if nameless and numbered and len(labels) == len(self.labels):
            return list(range(len(labels)))
        return None

    def places_of(self, labels: Sequence[str]) -> list[int] | None:
        """The rows that the labels would mean, if they are numbers and the head's own labels are words."""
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

    def extended(self, labels: Sequence[str], keep_order: bool = False) -> list[str]:
        """The labels of a model that starts from this head: the head's own, and then the data's new ones.

        Each is spelled as in the data. With `keep_order` the data's labels come first. If most of them are
        new, the data is for another task, and the head's other labels are not kept.
        """
        rows = self.rows_for(labels) or [None] * len(labels)
        spelled = {row: label for row, label in zip(rows, labels, strict=True) if row is not None}
        if 2 * len(spelled) < len(labels):
            return list(labels)
        own = list(self.labels)
        if places := self.places_of(labels):
            first = int(labels[0]) - places[0]
            own = [str(first + row) for row in range(len(own))]
        own = [spelled.get(row, name) for row, name in enumerate(own)]
        together = list(dict.fromkeys([*labels, *own] if keep_order else [*own, *labels]))
        return sort_labels(together) if all(map(str.isdecimal, together)) and not keep_order else together

    def _counts_other_classes(self, labels: Sequence[str]) -> bool:
        """Whether the labels count from 0 or 1 without a gap, and stop short of half of the head's.

        Any task's classes may be called 0 and 1, so these are no sign of the task of a much larger head. Nor
        are two numbers the first two of more named classes: 1 is seldom `neutral`.
        """
        counts = ({str(first + place) for place in range(len(labels))} for first in (0, 1))
        named = not self._counts_from_one and not any(name[-1:].isdecimal() for name in self.labels)
        too_few = 2 * len(labels) < len(self.labels) or (named and len(labels) == 2 < len(self.labels))
        return too_few and set(labels) in counts

    @property
    def _counts_from_one(self) -> bool:
        return self.labels[0].startswith("1 ")  # as in `1 star`

    def _row_shortened_to(self, label: str) -> int | None:
        if len(self.labels) > _MOST_SHORTENED or len(label) < 3:
            return None
        rows = [
            row
            for row, name in enumerate(self.labels)
            if normalize_label(name).startswith(normalize_label(label))
        ]
        return rows[0] if len(rows) == 1 else None

    def _is_common(self, label: str) -> bool:
        """Whether any head of this kind has the label, so that it shows nothing about the task."""
        return self.tags and label == OUTSIDE
