"""Reading each row's target, a class, several labels or a number, whether its input is text or audio.

A spreadsheet often has totals or averages under its data. Those are refused, since they would become targets.
"""

import math
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from etude.config.settings import Settings
from etude.data.io.columns import declared_names, find_label_columns
from etude.data.io.rows import (
    Row,
    as_list,
    find_decimal_mark,
    format_names,
    is_blank,
    is_numeral,
    match_name,
    parse_number,
)
from etude.data.labelled.dataset import Record, RowDatasetBuilder
from etude.data.labelled.labels import (
    LabelEncoder,
    Problem,
    Target,
    describe_merged,
    filled_cells,
    find_label_names,
    find_problem,
    normalize_label,
    read_flags,
)
from etude.errors import ConfigError, DataError
from etude.utils.logging import logger, quote_data

_TITLE = (
    r"(grand |overall |sub-?)?"
    r"(totals?|sum|summary|average|avg|mean|median|count|min(imum)?|max(imum)?|std ?(dev)?|stdev|overall"
    r"|standard deviation|summe|gesamt\w*|durchschnitt|mittelwert|moyenne|somme|promedio|suma|m[eé]dia"
    r"|totale|totaal|gemiddelde|итого|всего|среднее|合计|总计|合計|平均|합계|평균)"
)
_ONLY_A_TITLE = re.compile(rf"\W*{_TITLE}\W*")
_WITH_A_TITLE = re.compile(rf"(\S+ )?{_TITLE}\W*( \S+){{0,3}}")  # as in `Average score` or `North total`
_MIN_ROWS_ABOVE = 10  # that must stand above a last row for its number alone to make it a summary
_MAX_TITLE_WORDS = 3  # in the text of such a row
_NO_AND_YES = (("false", "true"), ("no", "yes"), ("negative", "positive"), ("irrelevant", "relevant"))


class TargetDatasetBuilder(RowDatasetBuilder[Record]):
    """A builder whose records each have a target."""

    @abstractmethod
    def _target(self, record: Record) -> Target:
        """Return the record's target."""

    def _targets(
        self, rows: Sequence[Row], train_rows: int, inputs: Sequence[str]
    ) -> tuple[list[Target | None], Settings]:
        """Return each row's target, to be predicted from the columns `inputs`, and the inferred settings."""
        columns = find_label_columns(rows, self._label, [*inputs, *self._grouping])
        if len(columns) == 1 and not self.is_audio and self._options.get("summary_rows") == "refuse":
            remedy = "Delete it, or set objective.summary_rows=keep"
            refuse_summary_rows(rows, inputs, columns[0], remedy)
            rows = [without_stray_number(row, inputs, columns[0]) for row in rows]
        problem = self._options["problem"] or self._problem(rows[:train_rows], columns)
        if len(columns) > 1 and problem != "multi_label":
            raise ConfigError(f"data.label_column names several columns, but objective.problem is {problem}.")
        names, numbered, merged = self._labels(rows[:train_rows], columns, problem)
        if columns[0] in names and len(columns) == 1 and problem != "regression" and not self._label.names:
            raise DataError(
                f"{rows[0].path} seems to lack a header: "
                f"its first row has the label {quote_data(repr(columns[0]))}."
            )
        classes = f"{problem.replace('_', '-')}: {format_names(names)}"
        what = "a number" if problem == "regression" else classes
        logger.info(
            f"Reading {' and '.join(map(rows[0].format_columns, inputs))} "
            f"to predict {rows[0].format_columns(*columns)} ({what})"
        )
        if merged:
            logger.info(describe_merged(merged))
        targets = LabelEncoder(columns, problem, names, numbered=numbered).targets(rows)
        self._counts = Counter(
            label for own in targets[:train_rows] if isinstance(own, tuple) for label in own
        )
        return targets, {
            "objective.problem": problem,
            "objective.labels": names,
            "objective.numbered": numbered,
            "objective.one_logit": self._shares_one_logit(names, problem, numbered),
            "data.label_column": columns,
        }

    def _problem(self, rows: Sequence[Row], columns: Sequence[str]) -> Problem:
        """Infer the problem from the labels. Where they only look like classes, the saved head decides."""
        head = self._head
        if head and head.whole_targets and list(head.labels) == list(columns):
            values = [value for _, value in filled_cells(rows, columns[0])]
            if all(map(is_numeral, values)) and len(set(values)) > 2:  # two values are a no and a yes
                return "regression"
        problem = find_problem(rows, columns)
        if head and head.problem == "multi_label" and problem == "single_label":
            names = find_label_names(rows, columns, "multi_label")[0]
            known = set(map(normalize_label, head.labels))
            if known.issuperset(map(normalize_label, names)) and head.match_labels(names):
                return "multi_label"
        return problem

    def _labels(
        self, rows: Sequence[Row], columns: Sequence[str], problem: Problem
    ) -> tuple[list[str], bool, list[str]]:
        """Return the model's labels, whether their order was given, and the spellings merged into them."""
        if self._options["labels"]:
            return self._options["labels"], self._options.get("numbered") is not False, []
        names, merged = find_label_names(rows, columns, problem)
        declared = declared_names(row.value(columns[0]) for row in rows) is not None
        numbered = declared or len(columns) > 1 or all(map(is_numeral, names))
        head = self._head
        if head is None or head.tags or "regression" in (problem, head.problem) or len(columns) > 1:
            return names, numbered, merged
        if not head.numbered and head.match_numbers(names):
            raise DataError(
                f"{rows[0].path}: {rows[0].format_columns(*columns)} holds numbers, but model.pretrained "
                f"knows {format_names(head.labels)} by name only, so which number is which is unknown. Set "
                "objective.labels to its labels in the order of their numbers, "
                "or to the numbers themselves for a new head."
            )
        if problem == "multi_label" and read_flags(rows, columns[0]) is not None:  # one for every label
            return names, numbered, merged
        extended = head.extend_labels(names, keep_order=declared)
        has_ids_of_head = head.numbered and head.match_labels(extended) == list(range(len(head.labels)))
        return extended, numbered or has_ids_of_head, merged

    def _shares_one_logit(self, names: Sequence[str], problem: Problem, numbered: bool) -> bool:
        """Return whether the classes are a no and a yes, for a starting model that scores with one logit."""
        if not (self._head and self._head.yes_or_no and problem == "single_label" and len(names) == 2):
            return False
        pairs = (*_NO_AND_YES, tuple(map(normalize_label, self._head.labels)))
        return numbered or tuple(map(normalize_label, names)) in pairs

    def _stratum(self, record: Record) -> Hashable:
        target = self._target(record)
        if isinstance(target, tuple):  # most combinations are too rare to divide, so the rarest label counts
            return min(target, key=lambda label: self._counts[label], default=None)
        return None if isinstance(target, float) else target


def refuse_summary_rows(rows: Sequence[Row], texts: Sequence[str], label: str, remedy: str) -> None:
    """Raise for the first row that sums up others of its file. `texts` and `label` name its columns."""
    for _, group in groupby(rows, key=lambda row: row.path):
        labelled = [row for row in group if row.has(label) and not is_blank(row.value(label))]
        titles = [_title(row, texts) for row in labelled]
        index = _find_summary(titles, [row.value(label) for row in labelled])
        if index is not None:
            raise labelled[index].error(
                f"its text and its {labelled[index].format_columns(label)} look like a summary of the "
                f"other rows, such as a total or an average, and not like an example. {remedy}"
            )


def without_stray_number(row: Row, texts: Sequence[str], label: str) -> Row:
    """Blank the label of a row that has a number and no text, so that a bare total makes no class."""
    if any(row.has(column) and not is_blank(row.value(column)) for column in texts):
        return row
    name = match_name(row.fields, label)
    return replace(row, fields=row.fields | {name: None}) if name and is_numeral(row.value(name)) else row


def _title(row: Row, texts: Sequence[str]) -> str | None:
    """Return the row's text if it is short enough to be a title."""
    cells = [row.value(column) for column in texts if row.has(column)]
    text = " ".join(cell for cell in cells if isinstance(cell, str))
    return normalize_label(text) if len(text) < 60 and text.strip() else None


def _find_summary(titles: Sequence[str | None], labels: Sequence[Any]) -> int | None:
    """Return the index of the first summary row, if any.

    A text such as `Average` may be a review, so a title alone is not enough: its label must be odd too.
    """
    titled = {index for index, title in enumerate(titles) if title and _WITH_A_TITLE.fullmatch(title)}
    last = len(labels) - 1
    could_be_titled = last >= _MIN_ROWS_ABOVE and 0 < len((titles[last] or "").split()) <= _MAX_TITLE_WORDS
    suspects = titled | ({last} if could_be_titled else set())
    body = [label for index, label in enumerate(labels) if index not in suspects]
    if not (suspects and body):
        return None
    mark, seen = find_decimal_mark(labels), set(map(str, body))
    numbers = [number for number in (parse_number(label, mark) for label in body) if number is not None]
    labels_are_words, whole = 2 * len(numbers) < len(body), all(number.is_integer() for number in numbers)
    low, high = min(numbers, default=0.0), max(numbers, default=0.0)
    end = max(set(range(len(labels))) - suspects)  # of the rows that are plainly examples
    for index in sorted(suspects):
        label, number = labels[index], parse_number(labels[index], mark)
        closing = index > end and bool(_ONLY_A_TITLE.fullmatch(titles[index] or ""))
        if as_list(label) is not None or (str(label) in seen and (whole or not closing)):
            continue
        if number is None:
            odd = closing and bool(re.match(r"\W*\d", str(label)))  # as in `87%` or `500 rows`
        elif index not in titled:
            odd = number == last if labels_are_words else _sums_up(number, numbers)
        elif labels_are_words or (whole and not number.is_integer()):
            odd = True
        elif closing:
            odd = not whole or not low <= number <= high + 1 or _sums_up(number, numbers)
        else:
            odd = number > high + max(1.0, high - low) / 2
        if odd:
            return index
    return None


def _sums_up(number: float, numbers: Sequence[float]) -> bool:
    """Return whether `number` is their sum, their mean if they are whole and it is not, or far beyond."""
    low, high, total = min(numbers), max(numbers), math.fsum(numbers)
    whole = all(each.is_integer() for each in numbers)
    if whole and not number.is_integer() and abs(number - total / len(numbers)) <= 0.05:
        return True
    is_far = math.isclose(number, total, rel_tol=1e-3) or number > high + 10 * (high - low)
    return number > high + 1 and is_far
