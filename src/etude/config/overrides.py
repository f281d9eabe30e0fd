"""`key=value` words from the command line."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from etude.config.keys import Settings, flatten
from etude.errors import ConfigError


def parse_overrides(words: Iterable[str]) -> Settings:
    settings: Settings = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"Expected key=value but got {word!r}. Data is given as data.train=PATH; "
                "quote a glob, or a value with spaces."
            )
        settings |= flatten({key.strip(): _parse_value(key, text)})
    return settings


def _parse_value(key: str, text: str) -> Any:
    """Scalars stay strings until the schema reads them, so `out=007` and `*.txt` mean what they say."""
    if text in ("null", "None"):
        return None
    if key.endswith(".pattern"):  # which may well begin with a brace and end with a bracket
        return text
    if not (text.startswith(("[", "{")) and text.endswith(("]", "}"))) or Path(text[:255]).exists():
        return text
    try:
        return yaml.load(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError:
        raise ConfigError(
            f"{key}={text}: not a valid list. Write it like [a.txt, '*.md'] or "
            "[{path: a.txt, weight: 2}, {path: b.txt, weight: 1}]."
        ) from None
