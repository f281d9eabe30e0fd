"""Finding the number that a worked answer arrives at."""

import re
from fractions import Fraction

_MARKERS = ("####", "\\boxed{")  # GSM8K's, and that of most sets of mathematics
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# After a word, a number or a bracket, a dash is no sign.
_NUMBER = re.compile(rf"(?P<sign>(?<![\w)\]])[-−][$€£]?)?(?P<top>{_DIGITS})(?:/(?P<bottom>\d+)(?![\d.,]\d))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_MAX_CHARACTERS = 1000  # of a number, since converting one takes quadratic time


def final_number(text: str) -> Fraction | None:
    """Return the first number after the text's last `####` or `\\boxed{`, or else its last, or else None.

    `1,250`, `1250.0` and `2500/2` are all the same number.
    """
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ","))
    marked = max(map(text.rfind, _MARKERS))
    found = (marked >= 0 and _NUMBER.search(text, marked)) or next(reversed([*_NUMBER.finditer(text)]), None)
    if not found or len(found[0]) > _MAX_CHARACTERS or not int(found["bottom"] or 1):
        return None
    number = Fraction(found["top"].replace(",", "")) / int(found["bottom"] or 1)
    return -number if found["sign"] else number


def states_number(text: str) -> bool:
    """Return whether a right answer is a number: one alone, or one marked at the end of its working."""
    marked = max((text.rfind(each) + len(each) for each in _MARKERS if each in text), default=0)
    stated = _LATEX_FRACTION.sub(r"\1/\2", text[marked:].replace("{,}", ",")).partition("}")[0]
    return _NUMBER.fullmatch(stated.strip().strip("$€£%")) is not None
