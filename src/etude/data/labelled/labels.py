"""The labels in a table: inferring the problem and the labels' names, and encoding each row's target."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, groupby
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from etude.data.io.columns import ClassName, declared_names
from etude.data.io.rows import (
    Row,
    as_list,
    find_decimal_mark,
    format_names,
    is_ambiguous,
    is_blank,
    parse_number,
    parse_printed_list,
    quote_value,
    remark,
)
from etude.errors import ConfigError, DataError, suggest
from etude.utils.logging import quote_data

Problem = Literal["single_label", "multi_label", "regression"]
Target = int | tuple[int, ...] | float  # a class, several labels, or a number

_FEW_CLASSES = 20
_SEPARATORS = "|;,"  # from the one that is least likely to be part of a name
_MISSING = ("nan", "na", "n/a", "<na>", "null")
_WITH_UNIT = re.compile(r"-?[$€£¥₹] ?-?[\d.,' ]+|-?\d[\d.,' ]*[%$€£¥₹]")
_CELL_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!)")
_YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")


@dataclass(frozen=True)
class LabelEncoder:
    """Turns the cells of `columns` into targets, for a model whose labels are `names`."""

    columns: Sequence[str]
    problem: str
    names: Sequence[str]
    key: str = "data.label_column"  # the setting that names the columns, for messages
    numbered: bool = True  # whether a number in a table may stand for the label at that position
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names for labels, as a table has them
    _by_id: dict[int, bool] = field(default_factory=dict, init=False)  # for each list of declared classes

    def targets(self, rows: Sequence[Row]) -> list[Target | None]:
        """Return each row's target, or None for a row that was left unlabelled."""
        one_column = len(self.columns) == 1
        if self.problem == "regression" and one_column:
            return list(_read_numbers(rows, self.columns[0], self.key))
        flags = read_flags(rows, self.columns[0]) if self.problem == "multi_label" and one_column else None
        if not flags:
            return [self._target(row) for row in rows]
        if len(flags[0]) != len(self.names):
            raise rows[0].error(f"{len(flags[0])} values of 0 or 1, for {len(self.names)} labels")
        indices = list(range(len(self.names)))
        if self.aliases or not self.numbered:
            indices = [self.index(str(index), rows[0]) for index in indices]
        return [tuple(sorted(compress(indices, map(int, row_flags)))) for row_flags in flags]

    def _target(self, row: Row) -> Target | None:
        if len(self.columns) > 1:
            return tuple(self.index(column, row) for column in self.columns if _is_ticked(row, column))
        value = row.value(self.columns[0], self.key)
        if self.problem == "multi_label":
            items = [self._name_or_id(item) for item in as_list(value) or ()]
            parts = _split_labels(items or self._name_or_id(value), row, _SEPARATORS, self._indices)
            return tuple(sorted({self.index(part, row) for part in parts}))
        value = self._name_or_id(value)
        return None if is_blank(value) else self.index(to_label(value, row), row)

    def _name_or_id(self, value: Any) -> Any:
        """Return a declared class by its name, or by its id if the model has other names for the same ids."""
        if not isinstance(value, ClassName):
            return value
        if value.id < 0:
            return "-1" if "-1" in self.names else None
        if id(value.names) not in self._by_id:
            known = [normalize_label(name) in self._indices for name in value.names]
            are_ids = set(self.names) <= set(map(str, range(-1, len(known))))
            renamed = self.numbered and len(known) == len(self.names) and not any(known)
            self._by_id[id(value.names)] = not all(known) and (are_ids or renamed)
        return str(value.id) if self._by_id[id(value.names)] else value

    def index(self, label: str, row: Row) -> int:
        """Return the index of a label among the model's. An unknown one is an error that names the `row`."""
        index = self._indices.get(label, self._indices.get(normalize_label(label)))
        if index is not None:
            return index
        if label.isdecimal() and not self.numbered and not _has_numbers(self.names):
            remedy = (
                "Say which is which with --label-words 0=LABEL,1=LABEL and so on"
                if self.key.startswith("--")
                else "Give it by name, or set objective.labels (for cloze, label_words) in the numbers' order"
            )
            raise row.error(
                f"the label is a number, but the model knows {format_names(self.names)} by name only, "
                f"so which one it stands for is unknown. {remedy}"
            )
        hint = suggest(label[:200], self.names)[:-1]
        raise row.error(f"the label {quote_data(repr(label[:200]))} is not one of the model's. {hint}")

    @cached_property
    def _indices(self) -> dict[str, int]:
        """The index of each spelling. A table may give a label by its index, unless labels are numbers."""
        indices: dict[str, int] = {}
        if self.numbered and not _has_numbers(self.names):
            indices = {str(index): index for index in range(len(self.names))}
        for spell in (normalize_label, str):
            indices |= {spell(name): index for index, name in enumerate(self.names)}
        if unknown := [name for name in self.aliases.values() if normalize_label(name) not in indices]:
            raise ConfigError(
                f"--label-words: {unknown[0]!r} is not one of the model's labels. "
                + suggest(unknown[0], self.names)
            )
        aliases = {normalize_label(alias): normalize_label(name) for alias, name in self.aliases.items()}
        return indices | {alias: indices[name] for alias, name in aliases.items()}


def _has_numbers(names: Iterable[str]) -> bool:
    return any(name.lstrip("-").isdigit() for name in names)


def to_target_array(targets: Sequence[Any], problem: str, labels: int) -> NDArray[Any]:
    """Return [rows] of classes or numbers, or for `multi_label` [rows, labels] of 0 and 1."""
    if problem != "multi_label":
        return np.array(targets, dtype=np.float64 if problem == "regression" else np.int64)
    array = np.zeros((len(targets), labels))
    for row, own in zip(array, targets, strict=True):
        row[list(own)] = 1
    return array


def find_problem(rows: Sequence[Row], columns: Sequence[str]) -> Problem:
    """Infer from the label columns whether rows have one class, several labels or a number."""
    values = filled_cells(rows, columns[0])
    if len(columns) > 1 or any(as_list(value) is not None for _, value in values):
        return "multi_label"
    if any(isinstance(value, ClassName) for _, value in values):
        return "single_label"
    distinct = {to_label(value, row): row for row, value in reversed(values)}
    if any("|" in text for text in distinct) or _are_printed_lists(distinct):
        return "multi_label"
    with_unit = [text for text in distinct if _WITH_UNIT.fullmatch(text)]
    if len(with_unit) > max(_FEW_CLASSES, len(distinct) / 2):
        raise distinct[with_unit[0]].error(
            f"{rows[0].format_columns(columns[0])} holds numbers with a unit, such as "
            f"{quote_value(with_unit[0])}. Save "
            "them as plain numbers to predict one, or set objective.problem=single_label if they are classes"
        )
    mark = find_decimal_mark(value for _, value in values)
    # With no mark, 1,234 counts as a number here, so that it is refused by its row and is not a class.
    numbers = [parse_number(text, mark or ("," if "," in text else None)) for text in distinct]
    whole = [number for number in numbers if number is not None and number.is_integer()]
    numeric = len(numbers) - numbers.count(None)
    if numeric > max(len(whole), len(numbers) / 2):  # most are numbers, and some of those are fractions
        if not all(map(_could_list_classes, distinct)) and not any(
            re.fullmatch(r"\d+(,\d+){2,}", text) and parse_number(text) is None for text in distinct
        ):
            return "regression"  # stray words are then refused by their rows
        if None not in numbers:
            raise _ambiguity_error(rows[0], columns[0], "numbers with commas", "regression or multi_label")
    if None not in numbers and len(whole) > _FEW_CLASSES:
        if min(whole) not in (0, 1) or max(whole) > len(whole) or len(values) < 4 * len(whole):
            raise _ambiguity_error(
                rows[0], columns[0], f"{len(whole)} whole numbers", "regression or single_label"
            )
        return "single_label"
    if len(whole) > _FEW_CLASSES and not all(map(_could_list_classes, distinct)):
        raise _ambiguity_error(rows[0], columns[0], "both numbers and words", "regression or single_label")
    return "multi_label" if _are_joined(distinct, columns[0]) else "single_label"


def _are_printed_lists(texts: Collection[str]) -> bool:
    """Return whether all are lists, and not all two numbers in round brackets, as the bins `(0, 5)` are."""
    if all(re.fullmatch(r"\([-\d.]+, ?[-\d.]+\)", text) for text in texts):
        return False
    all_lists = all(parse_printed_list(text, lone_names=True) is not None for text in texts)
    return all_lists and any(parse_printed_list(text) is not None for text in texts)


def _are_joined(distinct: Mapping[str, Row], column: str) -> bool:
    """Return whether labels with commas or semicolons are lists that share items, unlike `Portland, OR`."""
    lists = {
        normalize_label(text): set(map(normalize_label, _split_labels(text, row)))
        for text, row in distinct.items()
    }
    uses = Counter(part for parts in lists.values() for part in parts)
    if len(uses) < len(lists):
        return True
    sharing = [text for text, parts in lists.items() if len(parts) > 1 and any(uses[p] > 1 for p in parts)]
    if any(";" in text or re.search(r"\D,\S", text) for text in sharing):
        return True
    if any(part in lists for text in sharing for part in lists[text]):  # `Yes` and `Yes, but`
        row = next(iter(distinct.values()))
        raise _ambiguity_error(row, column, "names with commas, or else lists", "single_label or multi_label")
    return False


def find_label_names(
    rows: Sequence[Row], columns: Sequence[str], problem: Problem
) -> tuple[list[str], list[str]]:
    """Return the sorted labels, each in its commonest spelling, and the other spellings merged into them."""
    if len(columns) > 1 or problem == "regression":
        return list(columns), []
    flags = read_flags(rows, columns[0]) if problem == "multi_label" else None
    if flags:
        return [str(index) for index in range(len(flags[0]))], []
    cells = [(row, row.value(columns[0], "data.label_column")) for row in rows]
    if declared := declared_names(value for _, value in cells):
        # A table beside the data set may have further labels, which follow those that it declares.
        known = [to_label(name, rows[0]) for name in declared]
        spelled = set(map(normalize_label, known))
        plain = [(row, value) for row, value in cells if not declared_names([value])]
        more = {normalize_label(name): name for name in _count_spellings(plain, problem)}
        return [*known, *sort_labels(name for key, name in more.items() if key not in spelled)], []
    spellings = _count_spellings(cells, problem)
    names: dict[str, str] = {}
    for spelling, _ in spellings.most_common():
        names.setdefault(normalize_label(spelling), spelling)
    _refuse_missing_values(names.values(), cells)
    if len(names) < (1 if problem == "multi_label" else 2):
        raise DataError(
            f"{rows[0].path}: {rows[0].format_columns(*columns)} has too few labels to learn: "
            f"{format_names(names.values())}."
        )
    shares = [name for name in names if re.fullmatch(r"0\.\d+", name)]
    if problem == "multi_label" and shares:
        raise DataError(
            f"{rows[0].path}: {rows[0].format_columns(*columns)} lists fractions, such as "
            f"{quote_data(shares[0])}, and not labels."
        )
    merged = [spelling for spelling in spellings if spelling != names[normalize_label(spelling)]]
    return sort_labels(names.values()), merged


def _refuse_missing_values(names: Collection[str], cells: Sequence[tuple[Row, Any]]) -> None:
    """Refuse a spreadsheet's error as a class, and a word for a missing value among numbered classes."""
    words = [name for name in names if parse_number(name) is None or normalize_label(name) in _MISSING]
    numbered = len(words) < len(names) and all(normalize_label(word) in _MISSING for word in words)
    numbered &= not any(re.match(r"0\d", name) for name in names)  # `01` is a code, and so may `NA` be
    for word in words:
        if numbered or _CELL_ERROR.fullmatch(word):
            row = next(row for row, value in cells if word in " ".join(str(value).split()))
            raise row.error(
                f"the label {word!r} marks a missing value. Empty the cell to leave the row out, "
                "or list it in objective.labels if it is a class"
            )


def _count_spellings(cells: Sequence[tuple[Row, Any]], problem: Problem) -> Counter[str]:
    """Count how often each label occurs in each spelling."""
    cells = [(row, value) for row, value in cells if not is_blank(value)]
    if problem != "multi_label":
        return Counter(to_label(value, row) for row, value in cells)
    # Where a bar joins labels, `Food, drink` is one label, unless `Food` or `drink` also stands by itself.
    whole: set[str] = set()
    if any(isinstance(value, str) and "|" in value for _, value in cells):
        pieces = {piece: row for row, value in cells for piece in _split_labels(value, row, "|")}
        alone = set(map(normalize_label, pieces))
        whole = {
            p for p, row in pieces.items() if alone.isdisjoint(map(normalize_label, _split_labels(p, row)))
        }
    return Counter(part for row, value in cells for part in _split_labels(value, row, _SEPARATORS, whole))


def describe_merged(spellings: Iterable[str]) -> str:
    """Return the note that tells the user of merged spellings."""
    return f"Merged labels that differ from another only in case: {format_names(spellings)}"


def other_spellings(rows: Sequence[Row], column: str, names: Sequence[str]) -> list[str]:
    """Return the rows' labels that differ from one of `names` only in case or spacing."""
    spelled, known = set(names), set(map(normalize_label, names))
    labels = dict.fromkeys(to_label(value, row) for row, value in filled_cells(rows, column))
    return [label for label in labels if label not in spelled and normalize_label(label) in known]


def filled_cells(rows: Sequence[Row], column: str) -> list[tuple[Row, Any]]:
    """Return each row whose label in `column` is not blank, with that value."""
    cells = ((row, row.value(column, "data.label_column")) for row in rows)
    return [(row, value) for row, value in cells if not is_blank(value)]


def sort_labels(names: Iterable[str]) -> list[str]:
    """Sort labels: numbers first and by value, so that 2 comes before 10, and then words in any case."""
    return sorted(names, key=_sort_key)


def _sort_key(name: str) -> tuple[bool, float, str]:
    # A class such as `1 000` sorts as a word: its position is its id, which a stored run relies on.
    is_simple = re.fullmatch(r"[^ '’.,]*[.,]?[^ '’.,]*", normalize_label(name))
    number = parse_number(name) if is_simple else None
    return number is None, number or 0, normalize_label(name)


def to_label(value: Any, row: Row) -> str:
    """Return a cell as a label: as typed, but for the `.0` that a data frame adds to whole numbers."""
    if isinstance(value, list | dict):
        raise row.error(f"{quote_value(value)} is not a single label")
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", row.as_text(text, "the label"))


def _split_labels(
    value: Any, row: Row, separators: str = _SEPARATORS, whole: Container[str] = ()
) -> list[str]:
    """Return a cell's labels: a list's items, or a text split at each separator. `whole` ones stay whole."""
    items = as_list(value)
    if items is None and isinstance(value, str) and separators:
        text = to_label(value, row)
        if text not in whole and normalize_label(text) not in whole:
            printed = parse_printed_list(text, lone_names=True)
            if printed is not None:
                return [to_label(item, row) for item in printed if item.strip()]
            pieces = text.split(separators[0])
            return [part for piece in pieces for part in _split_labels(piece, row, separators[1:], whole)]
    return [to_label(item, row) for item in ([value] if items is None else items) if not is_blank(item)]


def read_flags(rows: Sequence[Row], column: str) -> list[list[str]] | None:
    """Return each row's list of a 0 or a 1 for each label, or None unless every row has one."""
    flags = []
    for row in rows:
        if declared_names([row.value(column)]):
            return None
        flags.append([to_label(item, row) for item in (as_list(row.value(column)) or ())])
        if not 1 < len(flags[-1]) == len(flags[0]) or not set(flags[-1]) <= {"0", "1"}:
            return None
    return flags


def _could_list_classes(text: str) -> bool:
    """Return whether it could be a list such as `2,7`. Decimal commas would also give `7,2` or `2,07`."""
    parts = text.split(",")
    if not all(re.fullmatch(r"0|[1-9][0-9]{0,17}", part) for part in parts):
        return False
    return len(parts) != 2 or int(parts[0]) < int(parts[1])


def _is_ticked(row: Row, column: str) -> bool:
    value = row.value(column, "data.label_column")
    text = "" if is_blank(value) else to_label(value, row).lower()
    if text not in _YES + _NO:
        raise row.error(
            f"{column!r} is one of several label columns, "
            f"so it should be 0 or 1, not {quote_data(repr(text[:40]))}"
        )
    return text in _YES


def normalize_label(label: str) -> str:
    """Return the form in which labels are compared, which ignores case, spacing and Unicode variants."""
    return " ".join(unicodedata.normalize("NFKC", label).split()).casefold()


def _read_numbers(rows: Sequence[Row], column: str, key: str) -> Iterator[float | None]:
    """Yield each row's number. Each file has its own decimal mark, or the others' if it shows none."""
    overall = find_decimal_mark(row.value(column, key) for row in rows)
    for path, group in groupby(rows, key=lambda row: row.path):
        cells = [(row, row.value(column, key)) for row in group]
        mark = find_decimal_mark(value for _, value in cells) or overall
        for row, value in cells:
            if isinstance(value, ClassName) and value and parse_number(value) is None:
                value = value.id
            number = None if is_blank(value) else parse_number(value, mark)
            if mark is None and is_ambiguous(value):
                if number is None:
                    raise row.error(
                        f"in {quote_value(value)}, the comma could mark decimals or thousands, and no other "
                        "row shows which. Write the numbers without thousands, and with a decimal point"
                    )
                remark(path, "read the point in numbers such as 1.234 as marking decimals, not thousands")
            elif number is None and not is_blank(value):
                raise row.error(f"{row.format_columns(column)} should be a number, not {quote_value(value)}")
            yield number


def _ambiguity_error(row: Row, column: str, content: str, choices: str) -> DataError:
    return DataError(
        f"{row.path}: {row.format_columns(column)} holds {content}. Set objective.problem to {choices}."
    )
