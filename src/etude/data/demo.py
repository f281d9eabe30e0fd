"""The text to train on when none is given: the language reference that ships with Python."""

import json
from pathlib import Path

from etude.data.cache import Cache
from etude.digests import value_digest
from etude.files import write_text

_FILE = "python-reference.jsonl"
_SHORTEST_REPEAT = 40  # shorter paragraphs, such as headings, recur by nature


def demo_text(cache: Cache) -> Path:
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put training text into the validation split.
    seen: set[str] = set()
    rows = []
    for topic in sorted(topics.values(), key=len):
        paragraphs = [paragraph for paragraph in topic.split("\n\n") if paragraph.strip() not in seen]
        long = {paragraph.strip() for paragraph in paragraphs if len(paragraph) >= _SHORTEST_REPEAT}
        if long:
            rows.append(json.dumps({"text": "\n\n".join(paragraphs)}) + "\n")
        seen |= long
    text = "".join(rows)
    return cache.entry("demo", value_digest(text), lambda folder: write_text(folder / _FILE, text)) / _FILE
