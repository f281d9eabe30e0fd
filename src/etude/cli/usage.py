"""What a verb takes, for its help, its completion and the reference.

Typer's own help differs from one version to the next, and shows Python's types.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from typer.core import TyperCommand

_PLACEHOLDERS = {int: "N", float: "X", Path: "FILE"}


class Parameter(NamedTuple):
    flag: str  # empty for an argument
    placeholder: str  # empty for a switch. It may list the values, as in `hf|peft|onnx`
    help: str
    required: bool = False

    def __str__(self) -> str:
        return f"{self.flag} {self.placeholder}".strip()


HELP = Parameter("--help", "", "Show this message and exit.")


class Verb(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return usage_of(self)

    def get_short_help_str(self, limit: int = 0) -> str:
        return first_sentence(self.help or "")

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = [*parameters_of(self), HELP]
        for title, flagged in (("Arguments", False), ("Options", True)):
            with formatter.section(title):
                formatter.write_dl([(str(own), own.help) for own in parameters if bool(own.flag) == flagged])


def usage_of(command: Any) -> list[str]:
    return [*(str(own) for own in parameters_of(command) if own.required or not own.flag), "[OPTIONS]"]


def parameters_of(command: Any) -> list[Parameter]:
    hints = get_type_hints(command.callback)
    return [_described(declared, hints[declared.name]) for declared in command.params]


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.)\s", " ".join(text.split()), maxsplit=1)[0]


def _described(declared: Any, hint: Any) -> Parameter:
    kind = (get_args(hint) or [hint])[0]
    placeholder = declared.metavar or _PLACEHOLDERS.get(kind, declared.name.upper())
    if declared.param_type_name == "argument":
        return Parameter("", placeholder, declared.help, declared.required)
    if declared.is_flag:
        return Parameter(declared.opts[0], "", declared.help)
    default = "" if declared.default is None else f" Default: {declared.default}."
    return Parameter(declared.opts[0], placeholder, declared.help + default, declared.required)
