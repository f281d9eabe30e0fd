"""Lists of labels as data frames print them into a CSV, where they are neither JSON nor a Python list."""

import re

_BRACKETED = re.compile(r"\[(.*)\]|\((.*)\)|\{(.*)\}", re.DOTALL)
_ITEM = re.compile(r"""'([^'\\]*)'|"([^"\\]*)"|(-?\d+\.?\d*)""")


def printed_list(text: str, lone_names: bool = False) -> list[str] | None:
    """Return the items of NumPy's `['a' 'b']` or `[3 12]`, of a tuple or a set, or of Spark's `[a, b]`.

    `[a]` and `(1)` may be the names of classes, and count as lists only with `lone_names`.
    """
    if not (match := _BRACKETED.fullmatch(text.strip())):
        return None
    inside = next(group for group in match.groups() if group is not None)
    if not _ITEM.sub("", inside).strip(", \n"):
        items = [first or second or number for first, second, number in _ITEM.findall(inside)]
        is_name = inside.strip().isdigit()
        return items if lone_names or not is_name else None
    if match[1] is not None and (lone_names or "," in inside) and not re.search(r"[\[\]]", inside):
        return [item.strip() for item in inside.split(",")]
    return None
