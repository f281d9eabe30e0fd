"""Rows of data that is in memory, with the plain values that a file's rows have."""

import math
import os
import struct
from collections.abc import Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from etude.config.arguments import described
from etude.data import limits
from etude.data.class_names import ClassName
from etude.data.clips import AUDIO
from etude.data.python_tables import items_of
from etude.data.rows import Row

_PLAIN = frozenset((str, int, bool, NoneType))
_MISSING = ("NAType", "NaTType", "MaskedConstant")  # pandas' and NumPy's


def python_rows(data: Any, called: str, column: str = "text") -> Iterator[Row]:
    """They count from 0. A bare string is a row with one `column`, and a bare path names a recording."""
    path = Path(called)
    for number, item in enumerate(items_of(data, called)):
        row = Row(path, number, {}, "row")
        try:
            value = {AUDIO: os.fspath(item)} if isinstance(item, os.PathLike) else _plain(item)
        except RecursionError:
            raise row.error(limits.nesting_problem()) from None
        except _BadSamples:
            raise row.error("a recording needs an array of numbers, and a sampling_rate in Hz") from None
        if not isinstance(value, dict | str | None):
            raise row.error(f"should be a text or a mapping of named columns, not {described(item)}")
        row.fields.update(value if isinstance(value, dict) else {column: value})
        yield row


def is_missing(value: Any) -> bool:
    return (
        value is None or type(value).__name__ in _MISSING or (isinstance(value, float) and math.isnan(value))
    )


class _BadSamples(Exception):
    pass


def _plain(value: Any) -> Any:
    """What has no counterpart in JSON, such as a date, stays as it is."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, ClassName):
        return value if value.id >= 0 else None
    if isinstance(value, Mapping):
        if "array" in value and "sampling_rate" in value:  # as `datasets` gives decoded audio
            return {"bytes": _wav(value["array"], value["sampling_rate"]), "path": _plain(value.get("path"))}
        return {str(name): _plain(item) for name, item in value.items()}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if is_missing(value):
        return None
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | os.PathLike):
        return str(os.fsdecode(value))
    if isinstance(value, Real | Decimal) and not isinstance(value, Integral):
        return None if math.isnan(value) else float(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=str)
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return value


def _wav(array: Any, rate: Any) -> bytes:
    """Mono, in floats. libsndfile would stamp the time on it, and no two calls would have the same rows."""
    try:
        wave = np.asarray(array)
        wave = wave.astype("<f4") / (2**15 if wave.dtype == np.int16 else 1)
        if wave.ndim == 2:  # the shorter axis is the channels
            wave = wave.mean(axis=int(np.argmin(wave.shape)))
        if wave.ndim != 1:
            raise _BadSamples
        form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, int(rate), 4 * int(rate), 4, 32)
        body = b"WAVE" + form + struct.pack("<4sI", b"data", wave.nbytes) + wave.tobytes()
        return struct.pack("<4sI", b"RIFF", len(body)) + body
    except (TypeError, ValueError, struct.error):
        raise _BadSamples from None
