"""Arguments that several verbs take.

What a verb takes, for its help, its completion and the reference.

Typer's own help differs from one version to the next, and shows Python's types.

The exit statuses of a run that paused.
"""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import typer
from typer.core import TyperCommand

from etude.distributed.environment import under_torchrun

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help="A built-in recipe, or a YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Settings such as data.train=my.txt. `etude recipes RECIPE` lists them.",
    ),
]
Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run folder, a checkpoint, a Hugging Face folder or a hub name."),
]
Table = Annotated[
    str, typer.Argument(metavar="FILE", help="A table, a text a line, or recordings: a file, folder or glob.")
]
TextColumn = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="The column that holds the text. Twice for a pair.")
]
AudioColumn = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The column that names the recordings.")
]
ChoiceColumn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="The column with a row's list of choices; or repeat it, for a column each."
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Of text files that are not UTF-8, such as cp1252 for a CSV from Excel."
    ),
]
TensorSplit = Annotated[
    int, typer.Option("--tensor", help="Split the model over this many processes, a device each.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_layer(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def parse_settings(overrides: list[str] | None) -> dict[str, Any]:
    from etude.config.recipes import parse_overrides
    from etude.config.settings import build_config

    settings = parse_overrides(overrides or ())
    build_config(settings)  # or a word such as `quiet=1` would be taken for the function's argument
    return settings


_PLACEHOLDERS = {int: "N", float: "X", Path: "FILE"}


class Parameter(NamedTuple):
    flag: str  # empty for an argument
    placeholder: str  # empty for a switch. It may list the values, as in `hf|peft|onnx`
    help: str
    required: bool = False

    def __str__(self) -> str:
        return f"{self.flag} {self.placeholder}".strip()


HELP = Parameter("--help", "", "Show this message and exit.")


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return usage_pieces(self)

    def get_short_help_str(self, limit: int = 0) -> str:
        return first_sentence(self.help or "")

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = [*list_parameters(self), HELP]
        for title, flagged in (("Arguments", False), ("Options", True)):
            with formatter.section(title):
                formatter.write_dl([(str(own), own.help) for own in parameters if bool(own.flag) == flagged])


def usage_pieces(command: Any) -> list[str]:
    return [*(str(own) for own in list_parameters(command) if own.required or not own.flag), "[OPTIONS]"]


def list_parameters(command: Any) -> list[Parameter]:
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


INTERRUPTED = 130
_TRY_AGAIN = 75


def pause_exit_status(reason: str | None) -> int:
    if reason == "interrupt":
        return INTERRUPTED
    # torchrun takes any other status for a crash, and would restart the workers.
    return _TRY_AGAIN if reason in ("signal", "max_minutes") and not under_torchrun() else 0
