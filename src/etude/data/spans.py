"""Tags on words, and the spans of text that they mark."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])-(.+)")

Extent = tuple[int, int]  # characters, the end excluded


class Entity(NamedTuple):
    start: int
    end: int
    label: str


def marks_entities(tags: Iterable[str]) -> bool:
    """Else each word has a tag of its own, such as its part of speech."""
    return all(tag == OUTSIDE or _PREFIXED.fullmatch(tag) for tag in tags)


def type_of(tag: str) -> str:
    return match[2] if (match := _PREFIXED.fullmatch(tag)) else tag


def runs_of(tags: Sequence[str]) -> list[Entity]:
    """Counted in words. As in the CoNLL scorer, an inside tag that continues nothing opens an entity."""
    runs: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        match = _PREFIXED.fullmatch(tag)
        place, label = match.groups() if match else ("S", tag)
        if is_open and place in "IEL" and runs[-1].label == label:
            runs[-1] = runs[-1]._replace(end=index + 1)
        elif tag != OUTSIDE:
            runs.append(Entity(index, index + 1, label))
        is_open = place in "BI"
    return runs


def spans_of(tags: Sequence[str], words: Sequence[Extent]) -> list[Entity]:
    return [Entity(words[first][0], words[last - 1][1], label) for first, last, label in runs_of(tags)]


def tags_of(spans: Sequence[Entity], extents: Sequence[Extent], entities: bool) -> list[str]:
    """For each of some extents in order, the tag of the first span that it touches."""
    tags, index, begun = [], 0, -1
    for start, end in extents:
        while index < len(spans) and spans[index].end <= start:
            index += 1
        if index == len(spans) or spans[index].start >= end:
            tags.append(OUTSIDE)
        else:
            tags.append(("I-" if begun == index else "B-") * entities + spans[index].label)
            begun = index
    return tags
