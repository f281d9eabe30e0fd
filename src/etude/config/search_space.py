"""What a sweep varies: each key with its list or its range of values, as `--over` gives them."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from etude.config.arguments import describe_value
from etude.config.settings import FREE_KEYS, flatten
from etude.config.yaml_io import YamlError, parse_yaml
from etude.errors import ConfigError
from etude.utils.files import map_leaves

_RANGE = re.compile(r"\s*(log|uniform)\((.*),(.*)\)\s*")
_FORMS = "Write KEY=a,b,c, KEY=log(LOW,HIGH) or KEY=uniform(LOW,HIGH), in quotes."
# These say what is scored or how, so trials that differ in them cannot be ranked.
_SCORING_KEYS = ("eval.", "data.valid", "data.test", "data.limit", "data.split_seed", "data.group_column")

Validate = Callable[[str, Any], Any]  # returns a key's value in its own type, or raises `ConfigError`


@dataclass(frozen=True)
class Choices:
    """A key's values to try."""

    values: list[Any]


@dataclass(frozen=True)
class Range:
    """Numbers to draw from, with both ends included. They are whole if the ends are."""

    low: int | float
    high: int | float
    log: bool  # whether each tenfold step is as likely as the next


SearchSpace = dict[str, Choices | Range]


def parse_over(words: Iterable[str]) -> dict[str, str]:
    """Split each `KEY=VALUES` of a command line."""
    given: dict[str, str] = {}
    for word in words:
        key, equals, values = word.partition("=")
        if not equals:
            raise ConfigError(f"--over {word}: it has no values. {_FORMS}")
        if given.setdefault(key.strip(), values) != values:
            raise ConfigError(f"--over has {key} twice. Give all of its values at once.")
    return given


def build_search_space(over: Mapping[str, Any], validate: Validate) -> SearchSpace:
    """Parse the values of each key, given as a list or as the text of `--over`, and check every one."""
    space: SearchSpace = {}
    for key, given in sorted(flatten(over).items()):
        try:
            space[key] = _parse_values(key, given, validate)
        except ConfigError as error:
            raise ConfigError(f"--over {key}: {error}") from None
        if key.startswith(_SCORING_KEYS):
            raise ConfigError(f"--over {key}: it changes how trials are scored, so they could not be ranked.")
        if key in FREE_KEYS:
            raise ConfigError(f"--over {key}: it does not affect what a run learns.")
    if not space:
        raise ConfigError(f"A sweep needs a key to vary, with --over. {_FORMS}")
    return space


def first_values(space: SearchSpace) -> dict[str, Any]:
    """Return each key's first choice, or the low end of its range."""
    return {key: each.values[0] if isinstance(each, Choices) else each.low for key, each in space.items()}


def count_combinations(space: SearchSpace) -> int | None:
    """Return the size of the grid, or None if some key has a range."""
    sizes = [len(each.values) for each in space.values() if isinstance(each, Choices)]
    return math.prod(sizes) if len(sizes) == len(space) else None


def _parse_values(key: str, given: Any, validate: Validate) -> Choices | Range:
    if isinstance(given, str):
        if found := _RANGE.fullmatch(given):
            return _parse_range(found[1], *(validate(key, end.strip()) for end in found.groups()[1:]))
        if re.match(r"\s*\w+\(.*\)\s*$", given):
            raise ConfigError(f"{given} is no range. {_FORMS}")
        try:
            words = parse_yaml(f"[{given}]", as_typed=True)
        except YamlError as error:
            raise ConfigError(
                f"{error}. Put quotes around a value that has a comma, colon or brace."
            ) from None
        given = [None if word in ("null", "None") else word for word in words]
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple | range):
        raise ConfigError(f"it should be a list of values or a text, not {describe_value(given)}. {_FORMS}")
    values: list[Any] = []
    for value in map_leaves(
        lambda leaf: os.fspath(leaf) if isinstance(leaf, os.PathLike) else leaf, list(given)
    ):
        typed = validate(key, value)
        # A path stays as it was typed, so that the sweep is the same wherever its project moves.
        value = value if isinstance(typed, str) or key == "data.train" else typed
        values += [] if value in values else [value]
    if len(values) < 2:
        hint = (
            " A list is one value, so leave out the brackets around all of them." if len(given) == 1 else ""
        )
        raise ConfigError(f"it needs two values or more.{hint} {_FORMS}")
    return Choices(values)


def _parse_range(kind: str, low: Any, high: Any) -> Range:
    with suppress(TypeError):
        if not isinstance(low, bool | str) and low < high and (kind != "log" or low > 0):
            whole = isinstance(low, int) and isinstance(high, int)
            return Range(low if whole else float(low), high if whole else float(high), kind == "log")
    positive = ", both above 0" if kind == "log" else ""
    raise ConfigError(f"{kind}(LOW,HIGH) takes two numbers{positive}, the lower one first.")
