"""`key=value` words from the command line."""

import os
import re
from collections.abc import Iterable
from typing import Any

from etude.config.keys import Settings, flatten
from etude.config.yaml_text import YamlError, parse_yaml
from etude.errors import ConfigError

_QUOTED_CHARACTERS = 200


def parse_overrides(words: Iterable[str]) -> Settings:
    settings: Settings = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"Expected key=value but got {word!r}. Data is given as data.train=PATH; "
                "quote a glob, or a value with spaces."
            )
        if re.search(r"[\ud800-\udfff]", word):  # how Python passes on bytes that it cannot decode
            raise ConfigError(f"{word!a} is not UTF-8 text. Rename the file, or use a UTF-8 locale.")
        settings |= flatten({key.strip(): _parse_value(key, text)})
    return settings


def _parse_value(key: str, text: str) -> Any:
    """Scalars stay strings until the schema reads them, so `out=007` and `*.txt` mean what they say."""
    if text in ("null", "None"):
        return None
    if key.endswith(".pattern"):  # which may well begin with a brace and end with a bracket
        return text
    if not (text.startswith(("[", "{")) and text.endswith(("]", "}"))):
        return text
    if os.path.exists(text):  # noqa: PTH110  Path's own raises for a name that is too long
        return text
    try:
        return parse_yaml(text, as_typed=True)
    except YamlError as error:
        typed = text[:_QUOTED_CHARACTERS] + "..." * (len(text) > _QUOTED_CHARACTERS)
        raise ConfigError(
            f"{key}={typed}: not a valid list: {error}. Write it like [a.txt, '*.md'] or "
            "[{path: a.txt, weight: 2}, {path: b.txt, weight: 1}]."
        ) from None
