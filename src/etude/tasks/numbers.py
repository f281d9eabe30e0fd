"""Finding the number that a worked answer arrives at."""

import re
from collections.abc import Sequence
from fractions import Fraction

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# After a word, a number or a bracket, a dash is no sign.
_PATTERN = rf"(?P<sign>(?<![\w)\]])[-−])?[$€£]?(?P<top>{_DIGITS})(?:/(?P<bottom>\d+)(?![\d.,]\d))?"
_NUMBER = re.compile(_PATTERN)
_ALONE = re.compile(rf"[\s$*]*{_PATTERN}[\s$*%]*(?:\.\s*)?")
_MARKED = re.compile(r"####(.*)")  # GSM8K's, unless it is a heading
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)")
_CONCLUSION = re.compile(r"\bis\b:?|[=:]")
_LATEX_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_MARKS = re.compile(r"\{(?=,\})|(?<=\{,)\}|\\(?=[%$])|\\[!,]")
_MAX_CHARACTERS = 1000  # of a number, since converting one takes quadratic time


def final_number(text: str) -> Fraction | None:
    """Return the number in the text's last `\\boxed{}`, or after its last `####`, or else its last of all.

    `1,250`, `1250.0` and `2500/2` are all the same number. A box that holds any other formula gives None.
    """
    text = _without_latex(text)
    stated = _find_stated(text)
    if stated is not None and (_ALONE.fullmatch(stated) or _BOX.search(text)):
        return _parse(_ALONE.fullmatch(stated))
    return _parse(next(reversed([*_NUMBER.finditer(text)]), None))


def stated_number(text: str) -> Fraction | None:
    """Return the number that a right answer plainly states: alone, marked, or after its last "is" or "="."""
    text = _without_latex(text)
    stated = _find_stated(text)
    return _parse(_ALONE.fullmatch(_CONCLUSION.split(text)[-1] if stated is None else stated))


def is_bare_number(text: str) -> bool:
    """Return whether a text is a number and nothing else."""
    return bool(_NUMBER.fullmatch(text.strip()))


def are_mostly_numbers(texts: Sequence[str]) -> bool:
    """Return whether more than half of these right answers state a number."""
    return sum(stated_number(text) is not None for text in texts) > len(texts) / 2


def _without_latex(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", _LATEX_MARKS.sub("", text))


def _find_stated(text: str) -> str | None:
    """Return what a text marks as its result, after any "=", or None if it marks none."""
    found = _BOX.findall(text) or _MARKED.findall(text)
    return found[-1].rpartition("=")[2] if found else None


def _parse(found: re.Match[str] | None) -> Fraction | None:
    if not found or len(found[0]) > _MAX_CHARACTERS or not int(found["bottom"] or 1):
        return None
    number = Fraction(found["top"].replace(",", "")) / int(found["bottom"] or 1)
    return -number if found["sign"] else number
