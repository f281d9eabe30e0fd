"""The labels of rows: classes, sets of them, or numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from etude.data.numerals import decimal_mark, is_ambiguous, number_in
from etude.data.remarks import remark
from etude.data.rows import Row, as_list, brief, is_blank, listed
from etude.errors import DataError, suggest
from etude.privacy import quoted

Problem = Literal["single_label", "multi_label", "regression"]
Target = int | tuple[int, ...] | float

_FEW_CLASSES = 20
_SEPARATORS = re.compile(r"[|;,]")
_YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")


@dataclass(frozen=True)
class Labelling:
    columns: Sequence[str]
    problem: str
    names: Sequence[str]
    key: str = "data.label_column"

    def targets(self, rows: Sequence[Row]) -> list[Target | None]:
        """None for a row that was left unlabelled."""
        if self.problem == "regression" and len(self.columns) == 1:
            return list(_numbers(rows, self.columns[0], self.key))
        if (
            self.problem == "multi_label"
            and len(self.columns) == 1
            and (flags := _flags(rows, self.columns[0]))
        ):
            if len(flags[0]) != len(self.names):
                raise rows[0].error(f"{len(flags[0])} values of 0 or 1, for {len(self.names)} labels")
            return [tuple(index for index, flag in enumerate(own) if flag == "1") for own in flags]
        return [self._target(row) for row in rows]

    def _target(self, row: Row) -> Target | None:
        if len(self.columns) > 1:
            return tuple(self.index(column, row) for column in self.columns if _is_ticked(row, column))
        value = row.value(self.columns[0], self.key)
        if self.problem == "multi_label":
            return tuple(sorted({self.index(part, row) for part in _parts(value, row)}))
        return None if is_blank(value) else self.index(label_text(value, row), row)

    def index(self, label: str, row: Row) -> int:
        index = self._indices.get(label, self._indices.get(folded(label)))
        if index is None:
            hint = suggest(label[:200], self.names)[:-1]
            raise row.error(f"the label {quoted(repr(label[:200]))} is not one of the model's. {hint}")
        return index

    @cached_property
    def _indices(self) -> dict[str, int]:
        """A table may give a model's labels by number, unless numbers are what they are called."""
        numbered = not any(name.lstrip("-").isdigit() for name in self.names)
        indices = {str(index): index for index in range(len(self.names) * numbered)}
        for spell in (folded, str):
            indices |= {spell(name): index for index, name in enumerate(self.names)}
        return indices


def target_array(targets: Sequence[Any], problem: str, labels: int) -> NDArray[Any]:
    """[rows] of classes or numbers, or for several labels [rows, labels] of 0 and 1."""
    if problem != "multi_label":
        return np.array(targets, dtype=np.float64 if problem == "regression" else np.int64)
    array = np.zeros((len(targets), labels))
    for row, own in zip(array, targets, strict=True):
        row[list(own)] = 1
    return array


def find_problem(rows: Sequence[Row], columns: Sequence[str]) -> Problem:
    values = [
        (row, value) for row in rows if not is_blank(value := row.value(columns[0], "data.label_column"))
    ]
    if len(columns) > 1 or any(as_list(value) is not None for _, value in values):
        return "multi_label"
    distinct = {label_text(value, row): row for row, value in reversed(values)}
    mark = decimal_mark(value for _, value in values)
    # With no mark, 1,234 counts as a number here, so that it is refused by its row and is not a class.
    numbers = [number_in(text, mark or ("," if "," in text else None)) for text in distinct]
    whole = [number for number in numbers if number is not None and number.is_integer()]
    if len(whole) < len(numbers) - numbers.count(None) > len(numbers) / 2:
        if not all(map(_could_list_classes, distinct)) and not any(
            re.fullmatch(r"\d+(,\d+){2,}", text) and number_in(text) is None for text in distinct
        ):
            return "regression"  # stray words are then refused by their rows
        if None not in numbers:
            raise _ambiguous(rows[0], columns[0], "numbers with commas", "regression or multi_label")
    if None not in numbers and len(whole) > _FEW_CLASSES:
        if min(whole) not in (0, 1) or max(whole) > len(whole) or len(values) < 4 * len(whole):
            raise _ambiguous(rows[0], columns[0], f"{len(whole)} whole numbers", "regression or single_label")
        return "single_label"
    if len(whole) > _FEW_CLASSES and not all(map(_could_list_classes, distinct)):
        raise _ambiguous(rows[0], columns[0], "both numbers and words", "regression or single_label")
    parts = {part for text, row in distinct.items() for part in _parts(text, row)}
    return "multi_label" if len(parts) < len(distinct) else "single_label"


def find_names(rows: Sequence[Row], columns: Sequence[str], problem: Problem) -> tuple[list[str], list[str]]:
    """In order, each as it is most often spelled; and the other spellings that were merged."""
    if len(columns) > 1 or problem == "regression":
        return list(columns), []
    if problem == "multi_label" and (flags := _flags(rows, columns[0])):
        return [str(index) for index in range(len(flags[0]))], []
    spellings: Counter[str] = Counter()
    for row in rows:
        if not is_blank(value := row.value(columns[0], "data.label_column")):
            spellings.update(_parts(value, row) if problem == "multi_label" else [label_text(value, row)])
    names: dict[str, str] = {}
    for spelling, _ in spellings.most_common():
        names.setdefault(folded(spelling), spelling)
    if len(names) < 2 - (problem == "multi_label"):
        raise DataError(
            f"{rows[0].path}: {rows[0].named(*columns)} has too few labels to learn: "
            f"{listed(names.values())}."
        )
    if problem == "multi_label" and (shares := [name for name in names if re.fullmatch(r"0\.\d+", name)]):
        raise DataError(
            f"{rows[0].path}: {rows[0].named(*columns)} lists fractions, such as {quoted(shares[0])}, "
            "and not labels."
        )
    return in_order(names.values()), [
        spelling for spelling in spellings if spelling != names[folded(spelling)]
    ]


def merged_note(spellings: Iterable[str]) -> str:
    return f"Merged labels that differ from another only in case: {listed(spellings)}"


def other_spellings(rows: Sequence[Row], column: str, names: Sequence[str]) -> list[str]:
    known = set(map(folded, names))
    labels = (label_text(value, row) for row in rows if not is_blank(value := row.value(column)))
    return [label for label in dict.fromkeys(labels) if label not in names and folded(label) in known]


def in_order(names: Iterable[str]) -> list[str]:
    """2 before 10."""
    return sorted(names, key=lambda name: ((number := _rank(name)) is None, number or 0, folded(name)))


def label_text(value: Any, row: Row) -> str:
    """As typed, but for the `.0` that a data frame adds to whole numbers."""
    if isinstance(value, list | dict):
        raise row.error(f"{brief(value)} is not a single label")
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", row.as_text(text, "the label"))


def _parts(value: Any, row: Row) -> list[str]:
    items = as_list(value)
    if items is None:
        items = _SEPARATORS.split(value) if isinstance(value, str) else [value]
    return [label_text(item, row) for item in items if not is_blank(item)]


def _flags(rows: Sequence[Row], column: str) -> list[list[str]] | None:
    """If every row has a list with a 0 or a 1 for each label."""
    flags = []
    for row in rows:
        flags.append([label_text(item, row) for item in (as_list(row.value(column)) or ())])
        if not 1 < len(flags[-1]) == len(flags[0]) or not set(flags[-1]) <= {"0", "1"}:
            return None
    return flags


def _could_list_classes(text: str) -> bool:
    """`2,7` could. With a decimal comma, some row would have `7,2` or `2,07`."""
    parts = text.split(",")
    if not all(re.fullmatch(r"0|[1-9][0-9]{0,17}", part) for part in parts):
        return False
    return len(parts) != 2 or int(parts[0]) < int(parts[1])


def _is_ticked(row: Row, column: str) -> bool:
    value = row.value(column, "data.label_column")
    text = "" if is_blank(value) else label_text(value, row).lower()
    if text not in _YES + _NO:
        raise row.error(
            f"{column!r} is one of several label columns, "
            f"so it should be 0 or 1, not {quoted(repr(text[:40]))}"
        )
    return text in _YES


def folded(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).split()).casefold()


def _rank(name: str) -> float | None:
    """A class such as `1 000` sorts as a word: its place is its id, which a stored run relies on."""
    return number_in(name) if re.fullmatch(r"[^ '’.,]*[.,]?[^ '’.,]*", folded(name)) else None


def _numbers(rows: Sequence[Row], column: str, key: str) -> Iterator[float | None]:
    """Each file may have its own decimal mark. One that does not show it has that of the others."""
    overall = decimal_mark(row.value(column, key) for row in rows)
    for path, group in groupby(rows, key=lambda row: row.path):
        cells = [(row, row.value(column, key)) for row in group]
        mark = decimal_mark(value for _, value in cells) or overall
        for row, value in cells:
            number = None if is_blank(value) else number_in(value, mark)
            if mark is None and is_ambiguous(value):
                if number is None:
                    raise row.error(
                        f"in {brief(value)}, the comma could mark decimals or thousands, and no other row "
                        "shows which. Write the numbers without thousands, and with a decimal point"
                    )
                remark(path, "read the point in numbers such as 1.234 as marking decimals, not thousands")
            elif number is None and not is_blank(value):
                raise row.error(f"{row.named(column)} should be a number, not {brief(value)}")
            yield number


def _ambiguous(row: Row, column: str, content: str, choices: str) -> DataError:
    return DataError(f"{row.path}: {row.named(column)} holds {content}. Set objective.problem to {choices}.")
