"""How much a data file may ask of memory. docs/reference/limits.md states these."""

from typing import Any

RECORD = 2**28  # characters in a row of a table, or in a line that is read whole
COLUMNS = 2**16
BLANK_LINES = 2**18  # in a row
NESTING = 100  # levels of lists and dicts
PYTHON_LIST = 2**22  # characters: Python's parser takes hundreds of bytes for each
EXPANSION = 500  # times its size, for a compressed file
ANY_EXPANSION_BYTES = 2**28  # up to this size, a file may expand by any factor
# Real text shrinks three to ten times. A large stream gets less leeway than a small one, or than Parquet.
LARGE_STREAM_EXPANSION = 100
LARGE_STREAM_BYTES = 2**29
WORKBOOK_BYTES = 2**32
SHEET_ROWS = 2**20  # Excel's own

_CONTAINERS = (list, dict, tuple)


def record_problem() -> str:
    """Word the error for a row or a line that is longer than `RECORD`."""
    return f"longer than the limit of {RECORD:,} characters for one record"


def nesting_problem() -> str:
    """Word the error for a value that is deeper than `NESTING`."""
    return f"a value is nested too deeply; the limit is {NESTING} levels"


def expansion_problem(limit: int = EXPANSION) -> str:
    """Word the error for a compressed file that expands more than `limit` times."""
    return f"it unpacks to more than the limit of {limit} times its size"


def expands_too_far(packed: float, unpacked: int, limit: int = EXPANSION) -> bool:
    """Return whether a file of `packed` bytes may not be decompressed to `unpacked` bytes."""
    return unpacked > max(ANY_EXPANSION_BYTES, limit * packed)


def is_too_deep(value: Any) -> bool:
    """Return whether lists and dicts are nested more than `NESTING` levels deep."""
    level = [value]
    for _ in range(NESTING):
        parents, level = level, []
        for parent in parents:
            for item in parent.values() if isinstance(parent, dict) else parent:
                if isinstance(item, _CONTAINERS):
                    level.append(item)
        if not level:
            return False
    return True
