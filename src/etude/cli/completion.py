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
    """One line of `WORDS_FILE`: a recipe, task or key that can be completed."""

    group: str  # RECIPE, TASK, KEY, or the objective whose option it is
    word: str
    help: str = ""
    values: Sequence[str] = ()  # for a recipe, its objective
    paths: bool = False  # whether a value may be one


class Offer(NamedTuple):
    """What may stand at the cursor, before it is matched with the letters typed so far."""

    candidates: dict[str, str]  # with their help
    paths: bool = False  # whether the shell completes a path if no candidate fits


def read_script(shell: str) -> str:
    """Return the completion script for a shell."""
    if shell not in SHELLS:
        raise ConfigError(f"There is no completion for {shell}. {suggest(shell, SHELLS)}")
    return WORDS_FILE.with_name(f"etude.{shell}").read_text(encoding="utf-8")


def answer(group: Any, line: str) -> str:
    """Return the output of `etude --complete` for a line. `group` is the typer command `etude`."""
    *before, current = _split_line(line)
    offer = _offer(group, before[1:], current)
    prefix = current.split("=", 1)[-1]
    lines = [f"{word}\t{help}" for word, help in offer.candidates.items() if word.startswith(prefix)]
    return ":paths" if offer.paths and not lines else "\n".join(lines)


def _split_line(line: str) -> list[str]:
    """Split a line into words. The last is at the cursor, and may be empty or lack its closing quote."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            *before, current = shlex.split(line.replace("\\\n", "") + "_" + closing)
            break
    return [*before, current.removesuffix("_")]


def _offer(group: Any, before: list[str], current: str) -> Offer:
    commands = group.commands
    at = next((at for at, word in enumerate(before) if word in commands), None)
    parameters = [*list_parameters(group if at is None else commands[before[at]]), HELP]
    options = {each.flag: each for each in parameters if each.flag}
    given, waiting = _positional_words(before if at is None else before[at + 1 :], options)
    if waiting:
        return _offer_values(waiting)
    if current.startswith("-"):
        flag, equals, _ = current.partition("=")
        if equals:
            return _offer_values(options[flag]) if flag in options else Offer({})
        return Offer({flag: each.help for flag, each in options.items()})
    if at is None:
        return Offer({name: command.get_short_help_str() for name, command in commands.items()})
    arguments = [each.placeholder for each in parameters if not each.flag]
    remaining = arguments[len(given) :] or [last for last in arguments[-1:] if last.endswith("...")]
    if not remaining:
        return Offer({})
    if "KEY=VALUE" in remaining[0]:
        return _offer_setting(current, _chosen_objective(given) if arguments[0] == "RECIPE" else None)
    return _offer_argument(remaining[0].strip("[]."))


def _positional_words(words: list[str], options: dict[str, Parameter]) -> tuple[list[str], Parameter | None]:
    """Return the positional arguments among the words, and any option that still waits for its value."""
    arguments, waiting = [], None
    for word in words:
        if not waiting and not word.startswith("-"):
            arguments.append(word)
        waiting = options[word] if not waiting and word in options and options[word].placeholder else None
    return arguments, waiting


def _offer_values(option: Parameter) -> Offer:
    if "|" in option.placeholder:
        return Offer(dict.fromkeys(option.placeholder.split("|"), ""))
    return Offer({}, paths=option.placeholder not in _NO_PATHS)


def _offer_argument(name: str) -> Offer:
    candidates = {each.word: each.help for each in _read_words([name])}
    if name == "RECIPE":  # a file whose name would need quotes is left to the shell
        files = (path.name for path in sorted(Path().glob("*.y*ml")))
        candidates |= {file: "" for file in files if re.fullmatch(r"\w[\w.-]*", file)}
    return Offer(candidates, paths=name != "TASK")


def _offer_setting(current: str, objective: str | None) -> Offer:
    keys = _read_words(["KEY", objective])
    key, equals, _ = current.partition("=")
    if equals:
        found = (Offer(dict.fromkeys(each.values, ""), each.paths) for each in keys if each.word == key)
        return next(found, Offer({}))
    candidates: dict[str, str] = {}
    for each in keys:  # a section at a time, so that the list stays short
        section = each.word[: each.word.find(".", len(current)) + 1]
        candidates |= {section: ""} if section else {f"{each.word}=": each.help}
    return Offer(candidates)


def _chosen_objective(arguments: list[str]) -> str | None:
    """Return the objective that the line so far chooses, without running any code that a recipe names."""
    recipe, *settings = arguments
    named = [word.partition("=")[2] for word in settings if word.startswith("objective.name=")]
    found = named or [each.values[0] for each in _read_words(["RECIPE"]) if each.word == recipe]
    if found:
        return found[-1]
    from etude.config.recipes import load_recipe

    try:
        return load_recipe(recipe).config().objective.name
    except ConfigError:
        return None


def _read_words(groups: Sequence[str | None]) -> list[Word]:
    words = (Word(*json.loads(line)) for line in WORDS_FILE.read_text(encoding="utf-8").splitlines())
    return [word for word in words if word.group in groups]
