"""Tables in which each row has a class, several labels or a number."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from etude.config.keys import Settings
from etude.data.columns import label_columns, text_columns, usual_columns
from etude.data.labels import Labelling, Target, find_names, find_problem, merged_note
from etude.data.row_files import Record, RowFiles
from etude.data.rows import Row, listed
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError
from etude.privacy import quoted


class WithLabels(RowFiles[Record]):
    @abstractmethod
    def _target(self, record: Record) -> Target: ...

    def _targets(
        self, rows: Sequence[Row], given: int, inputs: Sequence[str]
    ) -> tuple[list[Target | None], Settings]:
        """To be predicted from the columns `inputs`."""
        columns = label_columns(rows, self._label, [*inputs, *self._grouping])
        problem = self._options["problem"] or find_problem(rows[:given], columns)
        if len(columns) > 1 and problem != "multi_label":
            raise ConfigError(f"data.label_column names several columns, but objective.problem is {problem}.")
        names, merged = (
            (self._options["labels"], [])
            if self._options["labels"]
            else find_names(rows[:given], columns, problem)
        )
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
        targets = Labelling(columns, problem, names).targets(rows)
        self._counts = Counter(label for own in targets[:given] if isinstance(own, tuple) for label in own)
        return targets, {
            "objective.problem": problem,
            "objective.labels": names,
            "data.label_column": columns,
        }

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
        return records, found | {"data.text_column": texts}

    def _texts(self, record: Labelled) -> Sequence[str]:
        return record.texts

    def _target(self, record: Labelled) -> Target:
        return record.target
