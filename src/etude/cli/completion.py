"""Shell completion. At each Tab, a script in `shells/` passes the line so far to `etude --complete`.

That prints a candidate and its help on each line, or `:paths` to have the shell complete a path. After
`key=`, the candidates are values alone.
"""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from etude.cli.arguments import HELP, Parameter, list_parameters
from etude.errors import ConfigError, suggest

SHELLS = ("bash", "zsh", "fish")
# Written by `make docs`, since asking the objectives for their options would import PyTorch.
WORDS_FILE = Path(__file__).parent / "shells" / "words.jsonl"
_NO_PATHS = ("N", "X", "SIZE", "TEXT", "COLUMN")


class Word(NamedTuple):
    group: str  # RECIPE, TASK, KEY, or the objective whose option it is
    word: str
    help: str = ""
    values: Sequence[str] = ()  # for a recipe, its objective
    paths: bool = False  # whether a value may be one


class Offer(NamedTuple):
    candidates: dict[str, str]  # with their help
    paths: bool = False  # if no candidate fits


def read_script(shell: str) -> str:
    if shell not in SHELLS:
        raise ConfigError(f"There is no completion for {shell}. {suggest(shell, SHELLS)}")
    return WORDS_FILE.with_name(f"etude.{shell}").read_text(encoding="utf-8")


def answer(group: Any, line: str) -> str:
    *before, current = _split(line)
    offer = _offer(group, before[1:], current)
    begun = current.split("=", 1)[-1]
    lines = [f"{word}\t{help}" for word, help in offer.candidates.items() if word.startswith(begun)]
    return "\n".join(lines or [":paths"] * offer.paths)


def _split(line: str) -> list[str]:
    """The last word is the one under the cursor. It may be empty, or lack its closing quote."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            *before, current = shlex.split(line.replace("\\\n", "") + "_" + closing)
            break
    return [*before, current.removesuffix("_")]


def _offer(group: Any, before: list[str], current: str) -> Offer:
    verbs = group.commands
    at = next((at for at, word in enumerate(before) if word in verbs), None)
    parameters = [*list_parameters(group if at is None else verbs[before[at]]), HELP]
    options = {own.flag: own for own in parameters if own.flag}
    given, waiting = _arguments_among(before if at is None else before[at + 1 :], options)
    if waiting:
        return _values(waiting)
    if current.startswith("-"):
        flag, equals, _ = current.partition("=")
        if equals:
            return _values(options[flag]) if flag in options else Offer({})
        return Offer({flag: own.help for flag, own in options.items()})
    if at is None:
        return Offer({name: verb.get_short_help_str() for name, verb in verbs.items()})
    arguments = [own.placeholder for own in parameters if not own.flag]
    remaining = arguments[len(given) :] or [last for last in arguments[-1:] if last.endswith("...")]
    if not remaining:
        return Offer({})
    if "KEY=VALUE" in remaining[0]:
        return _setting(current, _objective_of(given) if arguments[0] == "RECIPE" else None)
    return _argument(remaining[0].strip("[]."))


def _arguments_among(words: list[str], options: dict[str, Parameter]) -> tuple[list[str], Parameter | None]:
    """With the option that still waits for its value."""
    arguments, waiting = [], None
    for word in words:
        if not waiting and not word.startswith("-"):
            arguments.append(word)
        waiting = options[word] if not waiting and word in options and options[word].placeholder else None
    return arguments, waiting


def _values(option: Parameter) -> Offer:
    if "|" in option.placeholder:
        return Offer(dict.fromkeys(option.placeholder.split("|"), ""))
    return Offer({}, paths=option.placeholder not in _NO_PATHS)


def _argument(name: str) -> Offer:
    candidates = {own.word: own.help for own in _words([name])}
    if name == "RECIPE":  # a file whose name would need quotes is left to the shell
        files = (path.name for path in sorted(Path().glob("*.y*ml")))
        candidates |= {file: "" for file in files if re.fullmatch(r"\w[\w.-]*", file)}
    return Offer(candidates, paths=name != "TASK")


def _setting(current: str, objective: str | None) -> Offer:
    keys = _words(["KEY", objective])
    key, equals, _ = current.partition("=")
    if equals:
        found = (Offer(dict.fromkeys(own.values, ""), own.paths) for own in keys if own.word == key)
        return next(found, Offer({}))
    candidates: dict[str, str] = {}
    for own in keys:  # a section at a time, so that the list stays short
        section = own.word[: own.word.find(".", len(current)) + 1]
        candidates |= {section: ""} if section else {f"{own.word}=": own.help}
    return Offer(candidates)


def _objective_of(arguments: list[str]) -> str | None:
    """As the command line so far chooses it. No code that a recipe names is run."""
    recipe, *settings = arguments
    named = [word.partition("=")[2] for word in settings if word.startswith("objective.name=")]
    if found := named or [own.values[0] for own in _words(["RECIPE"]) if own.word == recipe]:
        return found[-1]
    from etude.config.recipes import load_recipe

    try:
        return load_recipe(recipe).config().objective.name
    except ConfigError:
        return None


def _words(groups: Sequence[str | None]) -> list[Word]:
    words = (Word(*json.loads(line)) for line in WORDS_FILE.read_text(encoding="utf-8").splitlines())
    return [word for word in words if word.group in groups]
