"""Finding the rows that a spreadsheet has under its data: totals, averages and the like."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from etude.data.labels import folded
from etude.data.numerals import decimal_mark, is_numeral, number_in
from etude.data.rows import Row, as_list, is_blank, spelled_in

_TITLE = (
    r"(grand |overall |sub-?)?"
    r"(totals?|sum|summary|average|avg|mean|median|count|min(imum)?|max(imum)?|std ?(dev)?|stdev|overall"
    r"|standard deviation|summe|gesamt\w*|durchschnitt|mittelwert|moyenne|somme|promedio|suma|m[eé]dia"
    r"|totale|totaal|gemiddelde|итого|всего|среднее|合计|总计|合計|平均|합계|평균)"
)
_ONLY_A_TITLE = re.compile(rf"\W*{_TITLE}\W*")
_WITH_A_TITLE = re.compile(rf"(\S+ )?{_TITLE}\W*( \S+){{0,3}}")  # as in `Average score` or `North total`
_FEWEST_ROWS = 10  # above a row that is judged by its number alone
_MOST_WORDS = 3  # in its text


def refuse_summary_rows(rows: Sequence[Row], texts: Sequence[str], label: str, remedy: str) -> None:
    """Raise for the first row that sums up others of its file. `texts` and `label` name its columns."""
    for _, group in groupby(rows, key=lambda row: row.path):
        labelled = [row for row in group if row.has(label) and not is_blank(row.value(label))]
        titles = [_title(row, texts) for row in labelled]
        index = _first_summary(titles, [row.value(label) for row in labelled])
        if index is not None:
            raise labelled[index].error(
                f"its text and its {labelled[index].named(label)} look like a summary of the other rows, "
                f"such as a total or an average, and not like an example. {remedy}"
            )


def without_stray_number(row: Row, texts: Sequence[str], label: str) -> Row:
    """The row, unlabelled if it has a number and no text, so that a total under a column makes no class."""
    if any(row.has(column) and not is_blank(row.value(column)) for column in texts):
        return row
    name = spelled_in(row.fields, label)
    return replace(row, fields=row.fields | {name: None}) if name and is_numeral(row.value(name)) else row


def _title(row: Row, texts: Sequence[str]) -> str | None:
    """The row's text, if it is short enough to be a title."""
    cells = [row.value(column) for column in texts if row.has(column)]
    text = " ".join(cell for cell in cells if isinstance(cell, str))
    return folded(text) if len(text) < 60 and text.strip() else None


def _first_summary(titles: Sequence[str | None], labels: Sequence[Any]) -> int | None:
    """A text such as `Average` may be a review, so a title alone is not enough: its label must be odd too."""
    titled = {index for index, title in enumerate(titles) if title and _WITH_A_TITLE.fullmatch(title)}
    last = len(labels) - 1
    could_be_titled = last >= _FEWEST_ROWS and 0 < len((titles[last] or "").split()) <= _MOST_WORDS
    suspects = titled | ({last} if could_be_titled else set())
    body = [label for index, label in enumerate(labels) if index not in suspects]
    if not (suspects and body):
        return None
    mark, seen = decimal_mark(labels), set(map(str, body))
    numbers = [number for number in (number_in(label, mark) for label in body) if number is not None]
    of_words, whole = 2 * len(numbers) < len(body), all(number.is_integer() for number in numbers)
    low, high = min(numbers, default=0.0), max(numbers, default=0.0)
    end = max(set(range(len(labels))) - suspects)  # of the rows that are plainly examples
    for index in sorted(suspects):
        label, number = labels[index], number_in(labels[index], mark)
        closing = index > end and bool(_ONLY_A_TITLE.fullmatch(titles[index] or ""))
        if as_list(label) is not None or (str(label) in seen and (whole or not closing)):
            continue
        if number is None:
            odd = closing and bool(re.match(r"\W*\d", str(label)))  # as in `87%` or `500 rows`
        elif index not in titled:
            odd = number == last if of_words else _sums_up(number, numbers)
        elif of_words or (whole and not number.is_integer()):
            odd = True
        elif closing:
            odd = not whole or not low <= number <= high + 1 or _sums_up(number, numbers)
        else:
            odd = number > high + max(1.0, high - low) / 2
        if odd:
            return index
    return None


def _sums_up(number: float, numbers: Sequence[float]) -> bool:
    """Whether it is their sum, their mean where they are whole and it is not, or far beyond them all."""
    low, high, total = min(numbers), max(numbers), math.fsum(numbers)
    whole = all(each.is_integer() for each in numbers)
    if whole and not number.is_integer() and abs(number - total / len(numbers)) <= 0.05:
        return True
    return number > high + 1 and (
        math.isclose(number, total, rel_tol=1e-3) or number > high + 10 * (high - low)
    )
