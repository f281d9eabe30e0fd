"""A user's objective or callback may take one as an option, and pages, cards and trackers are shared."""

import re
from typing import Any

from etude.addresses import redacted

_HIDDEN = "[hidden]"
_SECRET = re.compile(
    r"password|secret|webhook|api_?key|(access|auth|api|bot|hf|hub|slack)_token|\btoken$", re.IGNORECASE
)


def without_secrets(value: Any, key: str = "") -> Any:
    """Of all the settings, or of the one with this `key`. A secret is known by its name."""
    if isinstance(value, dict) and not key.endswith("label_words"):  # a class may be called `password`
        return {name: without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if isinstance(value, str) and _SECRET.search(key):
        return _HIDDEN
    return redacted(value) if isinstance(value, str) and "://" in value else value


def argument_without_secrets(word: str) -> str:
    """A `key=value` loses all of its value if any name in it is a secret's."""
    word = redacted(word)
    names = re.findall(r"(\w+)['\"]?\s*[=:]", word)
    return f"{word.partition('=')[0]}={_HIDDEN}" if any(map(_SECRET.search, names)) else word
