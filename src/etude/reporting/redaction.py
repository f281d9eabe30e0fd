"""A user's objective or callback may take one as an option, and pages, cards and trackers are shared.

A model card or a report is for sharing, so it names files without saying where they were.
"""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from etude.utils.files import expand_user
from etude.utils.urls import is_url, redact

_HIDDEN = "[hidden]"
_SECRET = re.compile(
    r"password|secret|webhook|api_?key|(access|auth|api|bot|hf|hub|slack)_token|\btoken$", re.IGNORECASE
)


def hide_secrets(value: Any, key: str = "") -> Any:
    """Of all the settings, or of the one with this `key`. A secret is known by its name."""
    if isinstance(value, dict) and not key.endswith("label_words"):  # a class may be called `password`
        return {name: hide_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_secrets(item, key) for item in value]
    if isinstance(value, str) and _SECRET.search(key):
        return _HIDDEN
    return redact(value) if isinstance(value, str) and "://" in value else value


def hide_secret_argument(word: str) -> str:
    """A `key=value` loses all of its value if any name in it is a secret's."""
    word = redact(word)
    names = re.findall(r"(\w+)['\"]?\s*[=:]", word)
    return f"{word.partition('=')[0]}={_HIDDEN}" if any(map(_SECRET.search, names)) else word


# Keys whose text may look like a path.
_HOLDS_TEXT = re.compile(r"(\b(pattern|add_tokens|labels|label_words|stop)|_column)$")
_SAYS_LITTLE = re.compile(r"model|generator|checkpoints|step-\d+|.*[*?].*")


class PathShortener:
    """Two files of one name still get two."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}  # by their short name

    def shorten_settings(self, value: Any) -> Any:
        """Settings, with a name for each path. An entry's keys that are not set are left out."""
        if isinstance(value, Mapping):
            return {
                key: item if _HOLDS_TEXT.search(key) else self.shorten_settings(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.shorten_settings(_without_unset(item)) for item in value]
        return self.of(value) if isinstance(value, str) else value

    def of(self, place: str) -> str:
        place = redact(place)
        if place.startswith("hf://") or not (is_url(place) or Path(place).is_absolute() or place[:2] == "~/"):
            return place
        path = PurePosixPath(place.rpartition("://")[2]) if is_url(place) else PurePath(place)
        parts = list(path.parts[bool(path.anchor) :])
        start = max(
            (index for index, part in enumerate(parts) if not _SAYS_LITTLE.fullmatch(part)), default=0
        )
        name = "/".join(map(hide_home, parts[start:])) or "data"
        alike = self._places.setdefault(name, [])
        if place not in alike:
            alike.append(place)
        return f"{alike.index(place) + 1}/{name}" if alike.index(place) else name


def hide_home(name: str) -> str:
    """That folder is named after its user."""
    return "home" if name == expand_user("~").name else name


def _without_unset(entry: Any) -> Any:
    return (
        {key: item for key, item in entry.items() if item is not None}
        if isinstance(entry, Mapping)
        else entry
    )
