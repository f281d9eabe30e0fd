"""Whether a list of strings names data or is data. docs/python.md states the rule.

A doubtful list is taken for paths: that ends in an error, where the other mistake would train on file names.
"""

import glob
import re
from collections.abc import Sequence

from etude.addresses import is_address
from etude.config.arguments import can_be_path
from etude.files import expanded

JUDGED = 100  # entries, from the start
_FEWEST_CHARACTERS = 200
_LONGEST_SPACED_PATH = 255
_SENTENCE_END = re.compile(r"""(\s\S*[.!?…]|[。！？])["'”’)]*\Z""")
_LINK = re.compile(r"\s\S*://\S*")
_SUFFIX = re.compile(r"\w\.[A-Za-z]\w{0,7}\Z")


def are_texts(entries: Sequence[str]) -> bool:
    entries = [entry.strip() for entry in entries]
    if 2 * sum(map(_looks_like_path, entries)) >= len(entries):
        return False
    return sum(map(len, entries)) >= _FEWEST_CHARACTERS or any(map(_ends_as_sentence, entries))


def plainly_paths(entries: Sequence[str]) -> bool:
    return any(map(_names_something, entries)) or all(_SUFFIX.search(entry) for entry in entries)


def _looks_like_path(entry: str) -> bool:
    if "\n" in entry or not entry:
        return False
    if _names_something(entry):
        return True
    if _ends_as_sentence(entry) or (" " in entry and len(entry) > _LONGEST_SPACED_PATH):
        return False
    own = _LINK.sub("", entry)
    return "/" in own or "\\" in own or bool(_SUFFIX.search(own)) or (entry.isascii() and " " not in entry)


def _ends_as_sentence(entry: str) -> bool:
    return bool(_SENTENCE_END.search(entry[-_LONGEST_SPACED_PATH:]))


def _names_something(entry: str) -> bool:
    if is_address(entry):
        return " " not in entry or bool(_SUFFIX.search(entry))
    path = str(expanded(entry)) if entry and can_be_path(entry) else ""
    patterns = glob.escape(path), glob.escape(f"{path}.idx"), path
    return bool(path) and any(next(glob.iglob(pattern), None) for pattern in patterns)  # noqa: PTH207
