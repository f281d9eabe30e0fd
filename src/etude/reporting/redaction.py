"""Keeping secrets and local paths out of what is shared: reports, model cards and trackers."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from etude.utils.files import expand_user
from etude.utils.urls import is_url, redact

_HIDDEN = "[hidden]"
_SECRET_KEY = re.compile(
    r"password|secret|webhook|api_?key|(access|auth|api|bot|hf|hub|slack)_token|\btoken$", re.IGNORECASE
)
# Keys whose text may look like a path.
_TEXT_KEY = re.compile(r"(\b(pattern|add_tokens|labels|label_words|stop)|_column)$")
_LOCAL_PATH = re.compile(r"(?:^|(?<=[\s=,(\['\"]))(?:file://|~)?/[^\s,)\]}'\"]+")
_GENERIC_NAME = re.compile(r"model|generator|checkpoints|step-\d+|.*[*?].*")


def hide_secrets(value: Any, key: str = "") -> Any:
    """Return all the settings, or the value of one `key`, with secrets hidden.

    A user's objective or callback may take a secret as an option. It is recognised by its name.
    """
    if isinstance(value, dict) and not key.endswith("label_words"):  # a class may be called `password`
        return {name: hide_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_secrets(item, key) for item in value]
    if isinstance(value, str) and _SECRET_KEY.search(key):
        return _HIDDEN
    return redact(value) if isinstance(value, str) and "://" in value else value


def hide_secret_argument(word: str) -> str:
    """Return a command-line `key=value`, without its value if any name in it is a secret's."""
    word = redact(word)
    names = re.findall(r"(\w+)['\"]?\s*[=:]", word)
    return f"{word.partition('=')[0]}={_HIDDEN}" if any(map(_SECRET_KEY.search, names)) else word


class PathShortener:
    """Names files without saying where they are. Two files of one name still get two names."""

    def __init__(self) -> None:
        self._locations: dict[str, list[str]] = {}  # by their short name

    def shorten_settings(self, value: Any) -> Any:
        """Return the settings with each path shortened, and without list entries' unset keys."""
        if isinstance(value, Mapping):
            return {
                key: item if _TEXT_KEY.search(key) else self.shorten_settings(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.shorten_settings(_without_unset(item)) for item in value]
        return self.shorten(value) if isinstance(value, str) else value

    def shorten(self, location: str) -> str:
        """Return the short name of an absolute path or a URL, and any other text as it is."""
        location = redact(location)
        is_full_path = is_url(location) or Path(location).is_absolute() or location.startswith("~/")
        if location.startswith("hf://") or not is_full_path:
            return location
        path = PurePosixPath(location.rpartition("://")[2]) if is_url(location) else PurePath(location)
        parts = list(path.parts[1:] if path.anchor else path.parts)
        start = max(
            (index for index, part in enumerate(parts) if not _GENERIC_NAME.fullmatch(part)), default=0
        )
        name = "/".join(map(hide_home, parts[start:])) or "data"
        alike = self._locations.setdefault(name, [])
        if location not in alike:
            alike.append(location)
        return f"{alike.index(location) + 1}/{name}" if alike.index(location) else name


def shorten_paths(text: str) -> str:
    """Return a message or an argument with each absolute path cut down to its name."""
    return _LOCAL_PATH.sub(lambda path: PathShortener().shorten(path[0]), text)


def hide_home(name: str) -> str:
    """Return a folder's name, or `home` for the home folder, which is named after its user."""
    return "home" if name == expand_user("~").name else name


def _without_unset(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    return {key: item for key, item in entry.items() if item is not None}
