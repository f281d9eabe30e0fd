"""Numbers as people write them: with a decimal point or comma, and with their thousands set apart."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

_SPACED = re.compile(r"[+-]?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d+)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234
_WITH_MARK = {  # by the decimal mark
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|\d*\.\d+([eE][+-]?\d+)?)"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d+,\d+([eE][+-]?\d+)?)"),
}
_OTHER = {".": ",", ",": "."}


class Numeral(str):
    """The text of a cell that a workbook holds as a number, so that its point is a decimal one."""

    __slots__ = ()


def number_in(value: Any, mark: str | None = None) -> float | None:
    """`mark` is the column's decimal mark. Without one, 1.234 is a fraction and 1,234 is no number."""
    text = _plain(value)
    if _EITHER.fullmatch(text):
        own = mark if mark and _is_typed(value) else "." if "." in text else None
    else:
        own = _mark_of(text)
    try:
        number = float(text.replace(_OTHER[own], "").replace(own, ".") if own else text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def is_numeral(value: Any) -> bool:
    return number_in(value, ".") is not None


def is_ambiguous(value: Any) -> bool:
    return _is_typed(value) and bool(_EITHER.fullmatch(_plain(value)))


def decimal_mark(values: Iterable[Any]) -> str | None:
    """That of a column, if the numbers that can be read in only one way agree on it."""
    texts = {_plain(value) for value in values if _is_typed(value)}
    either = set(filter(_EITHER.fullmatch, texts))
    marks = set(filter(None, map(_mark_of, texts - either)))
    if not marks and any(re.fullmatch(r"[+-]?[1-9]\d\d", text) for text in texts):
        # A format that kept the zero in 12.500 would not have written a bare 750.
        marks = {_OTHER[text[-4]] for text in either if text.endswith("0")}
    return marks.pop() if len(marks) == 1 else None


def _is_typed(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Numeral)


def _mark_of(text: str) -> str | None:
    return next((mark for mark, form in _WITH_MARK.items() if form.fullmatch(text)), None)


def _plain(value: Any) -> str:
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).replace("−", "-")
    return re.sub("[ '’]", "", text) if _SPACED.fullmatch(text) else text
