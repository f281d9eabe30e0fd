"""Tables in which each row has a class, several labels or a number."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from etude.config.keys import Settings
from etude.data.class_names import declared_names
from etude.data.columns import label_columns, text_columns, usual_columns
from etude.data.labels import (
    Labelling,
    Problem,
    Target,
    are_flags,
    find_names,
    find_problem,
    folded,
    merged_note,
)
from etude.data.numerals import is_numeral
from etude.data.row_files import Record, RowFiles
from etude.data.rows import Row, is_blank, listed
from etude.data.summary_rows import refuse_summary_rows, without_stray_number
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError
from etude.privacy import quoted

_FEW_CONFLICTS = 10
_NO_AND_YES = (("false", "true"), ("no", "yes"), ("negative", "positive"), ("irrelevant", "relevant"))


class WithLabels(RowFiles[Record]):
    @abstractmethod
    def _target(self, record: Record) -> Target: ...

    def _targets(
        self, rows: Sequence[Row], given: int, inputs: Sequence[str]
    ) -> tuple[list[Target | None], Settings]:
        """To be predicted from the columns `inputs`."""
        columns = label_columns(rows, self._label, [*inputs, *self._grouping])
        if len(columns) == 1 and not self.of_audio and self._options.get("summary_rows") == "refuse":
            remedy = "Delete it, or set objective.summary_rows=keep"
            refuse_summary_rows(rows, inputs, columns[0], remedy)
            rows = [without_stray_number(row, inputs, columns[0]) for row in rows]
        problem = self._options["problem"] or self._problem(rows[:given], columns)
        if len(columns) > 1 and problem != "multi_label":
            raise ConfigError(f"data.label_column names several columns, but objective.problem is {problem}.")
        names, numbered, merged = self._labels(rows[:given], columns, problem)
        if columns[0] in names and len(columns) == 1 and problem != "regression" and not self._label.names:
            raise DataError(
                f"{rows[0].path} seems to lack a header: "
                f"its first row has the label {quoted(repr(columns[0]))}."
            )
        what = "a number" if problem == "regression" else f"{problem.replace('_', '-')}: {listed(names)}"
        self._observer.note(
            f"Reading {' and '.join(map(rows[0].named, inputs))} "
            f"to predict {rows[0].named(*columns)} ({what})"
        )
        if merged:
            self._observer.note(merged_note(merged))
        targets = Labelling(columns, problem, names, numbered=numbered).targets(rows)
        self._counts = Counter(label for own in targets[:given] if isinstance(own, tuple) for label in own)
        return targets, {
            "objective.problem": problem,
            "objective.labels": names,
            "objective.numbered": numbered,
            "objective.one_logit": self._shares_one_logit(names, problem, numbered),
            "data.label_column": columns,
        }

    def _problem(self, rows: Sequence[Row], columns: Sequence[str]) -> Problem:
        """As the labels show, unless they only look like classes and are what the model already predicts."""
        head = self._head
        if head and head.whole_targets and list(head.labels) == list(columns):
            values = [value for row in rows if not is_blank(value := row.value(columns[0]))]
            if all(map(is_numeral, values)) and len(set(values)) > 2:  # two values are a no and a yes
                return "regression"
        problem = find_problem(rows, columns)
        if head and head.problem == "multi_label" and problem == "single_label":
            known, names = set(map(folded, head.labels)), find_names(rows, columns, "multi_label")[0]
            if known.issuperset(map(folded, names)) and head.rows_for(names):
                return "multi_label"
        return problem

    def _labels(
        self, rows: Sequence[Row], columns: Sequence[str], problem: Problem
    ) -> tuple[list[str], bool, list[str]]:
        """The model's labels, whether their order was given, and the spellings that were merged into them."""
        if self._options["labels"]:
            return self._options["labels"], self._options.get("numbered") is not False, []
        names, merged = find_names(rows, columns, problem)
        declared = declared_names(row.value(columns[0]) for row in rows) is not None
        numbered = declared or len(columns) > 1 or all(map(is_numeral, names))
        head = self._head
        if head is None or head.tags or "regression" in (problem, head.problem) or len(columns) > 1:
            return names, numbered, merged
        if not head.numbered and head.places_of(names):
            raise DataError(
                f"{rows[0].path}: {rows[0].named(*columns)} holds numbers, but model.pretrained knows "
                f"{listed(head.labels)} by name only, so which number is which is unknown. Set "
                "objective.labels to its labels in the order of their numbers, "
                "or to the numbers themselves for a new head."
            )
        if problem == "multi_label" and are_flags(rows, columns[0]):  # which have a place for every label
            return names, numbered, merged
        extended = head.extended(names, keep_order=declared)
        has_ids_of_head = head.numbered and head.rows_for(extended) == list(range(len(head.labels)))
        return extended, numbered or has_ids_of_head, merged

    def _shares_one_logit(self, names: Sequence[str], problem: Problem, numbered: bool) -> bool:
        """Whether the classes are a no and a yes, for a starting model that scores with one logit."""
        if not (self._head and self._head.yes_or_no and problem == "single_label" and len(names) == 2):
            return False
        return numbered or tuple(map(folded, names)) in (*_NO_AND_YES, tuple(map(folded, self._head.labels)))

    def _stratum(self, record: Record) -> Hashable:
        if isinstance(target := self._target(record), tuple):  # most combinations are too rare to divide
            return min(target, key=lambda label: self._counts[label], default=None)
        return None if isinstance(target, float) else target


class Labelled(NamedTuple):
    texts: tuple[str, ...]
    target: Target


class LabelledFiles(WithLabels[Labelled]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_labelling()

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Labelled | None], Settings]:
        taken = [*usual_columns(rows, self._label, ["label", "labels"]), *self._grouping]
        texts = text_columns(rows, self._text, taken)
        (targets, found), records = self._targets(rows, given, texts), list[Labelled | None]()
        for row, target in zip(rows, targets, strict=True):
            own = tuple(row.text(column, self._text.key) for column in texts)
            records.append(Labelled(own, target) if target is not None and "".join(own).strip() else None)
        if found["objective.problem"] == "single_label":
            self._warn_of_conflicts([record for record in records[:given] if record])
        return records, found | {"data.text_column": texts}

    def _warn_of_conflicts(self, records: Sequence[Labelled]) -> None:
        """A few are noise. Many suggest a table with a row for each of a text's labels, or for each rater."""
        labels = Counter(texts for texts, _ in set(records))
        conflicts = sum(count > 1 for count in labels.values())
        if conflicts > max(_FEW_CONFLICTS, len(labels) / 10):
            self._observer.warn(
                f"{conflicts:,} of {len(labels):,} texts have different labels in different rows, and the "
                "model learns to give one. If a text has all of them, join its labels by | in one row"
            )

    def _texts(self, record: Labelled) -> Sequence[str]:
        return record.texts

    def _target(self, record: Labelled) -> Target:
        return record.target
