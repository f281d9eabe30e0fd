"""Taking a stream of rows a few at a time, so that memory does not grow with the file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

Item = TypeVar("Item")
MOST_ROWS = 2048
_MOST_BYTES = 2**24
_NUMBER_BYTES = 32  # a Python float, and its place in a list


def in_chunks(
    rows: Iterable[Item], fields: Callable[[Item], Mapping[str, Any]], most: int = MOST_ROWS
) -> Iterator[list[Item]]:
    """Lists of `most` rows, or of fewer where their `fields` hold long texts, vectors or recordings."""
    chunk: list[Item] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += _rough_bytes(fields(row))
        if len(chunk) >= most or size >= _MOST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _rough_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_rough_bytes, value.values()))
    if isinstance(value, list) and value:
        return _NUMBER_BYTES * len(value) if isinstance(value[0], float) else sum(map(_rough_bytes, value))
    return _NUMBER_BYTES
