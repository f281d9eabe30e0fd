"""The commands' parameters: those that several share, and how help, completion and the docs list them."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

from typer import Argument, Context, Option
from typer.core import TyperCommand

Recipe = Annotated[str, Argument(metavar="RECIPE", help="A built-in recipe, or a YAML file.")]
Overrides = Annotated[
    list[str] | None,
    Argument(
        metavar="[KEY=VALUE]...",
        help="Settings such as data.train=my.txt. `etude recipes RECIPE` lists them.",
    ),
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a checkpoint, a Hugging Face folder or a hub name.")
]
Table = Annotated[
    str, Argument(metavar="FILE", help="A table, a text a line, or recordings: a file, folder or glob.")
]
TextColumn = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="The column that holds the text. Twice for a pair.")
]
AudioColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column that names the recordings.")]
ChoiceColumn = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN", help="The column with a row's list of choices; or repeat it, for a column each."
    ),
]
Beams = Annotated[
    int | None, Option(help="For an encoder-decoder: the width of its beam search. Default: the model's.")
]
Language = Annotated[
    str | None,
    Option(metavar="CODE", help="For Whisper: the recordings' language. Default: its own, or what it hears."),
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Of text files that are not UTF-8, such as cp1252 for a CSV from Excel."),
]
Processes = Annotated[
    int | None,
    Option(help="Ranks that divide the rows, a device each. Default: torchrun's, or as many as --tensor."),
]
TensorSplit = Annotated[int, Option("--tensor", help="Split the model over this many ranks, a device each.")]
Quantize = Annotated[
    str | None,
    Option(metavar="nf4", help="Keep the blocks' matrices in 4 bits. It needs the quantize extra."),
]
Precision = Annotated[
    str,
    Option(
        metavar="auto|fp32|bf16|fp16",
        help="The compute precision. auto: bf16 on CUDA (fp16 on cards without it), and fp32 elsewhere.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
_PLACEHOLDERS = {int: "N", float: "X", Path: "FILE"}


def parse_layer(text: str) -> int | str:
    """Return `--layer` as a number if it is one, and otherwise as the word given, such as `all`."""
    return int(text) if text.removeprefix("-").isdecimal() else text


def parse_settings(overrides: list[str] | None) -> dict[str, Any]:
    """Parse and validate the `key=value` words of a command."""
    from etude.config.recipes import parse_overrides
    from etude.config.settings import build_config

    settings = parse_overrides(overrides or ())
    build_config(settings)  # or a word such as `quiet=1` would be taken for the function's argument
    return settings


def given_options(ctx: Context, *left_out: str) -> dict[str, Any]:
    """Return a command's parsed parameters by name, for the Python function of the same signature."""
    return {name: value for name, value in ctx.params.items() if name not in left_out and value != ()}


class Parameter(NamedTuple):
    """An argument or an option of a command, as its help shows it."""

    flag: str  # empty for an argument
    placeholder: str  # empty for a switch. It may list the values, as in `hf|peft|onnx`
    help: str
    required: bool = False

    def __str__(self) -> str:
        return f"{self.flag} {self.placeholder}".strip()


HELP = Parameter("--help", "", "Show this message and exit.")


class Command(TyperCommand):
    """A command with its own help, since typer's differs between versions and shows Python's types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return the arguments and options that the usage line shows."""
        return usage_pieces(self)

    def get_short_help_str(self, limit: int = 0) -> str:
        """Return the help's first sentence, whole, for the list of commands."""
        return first_sentence(self.help or "")

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments and the options, each under its own heading."""
        parameters = [*list_parameters(self), HELP]
        for title, flagged in (("Arguments", False), ("Options", True)):
            with formatter.section(title):
                formatter.write_dl([(str(p), p.help) for p in parameters if bool(p.flag) == flagged])


def usage_pieces(command: Any) -> list[str]:
    """Return the words of a command's usage line that follow its name."""
    return [*(str(p) for p in list_parameters(command) if p.required or not p.flag), "[OPTIONS]"]


def list_parameters(command: Any) -> list[Parameter]:
    """Return the arguments and options of a typer command."""
    hints = get_type_hints(command.callback)
    return [_to_parameter(declared, hints[declared.name]) for declared in command.params]


def first_sentence(text: str) -> str:
    """Return the first sentence of a help text, on one line."""
    return re.split(r"(?<=\.)\s", " ".join(text.split()), maxsplit=1)[0]


def _to_parameter(declared: Any, hint: Any) -> Parameter:
    kind = (get_args(hint) or [hint])[0]
    placeholder = declared.metavar or _PLACEHOLDERS.get(kind, declared.name.upper())
    if declared.param_type_name == "argument":
        return Parameter("", placeholder, declared.help, declared.required)
    if declared.is_flag:
        return Parameter(declared.opts[0], "", declared.help)
    default = "" if declared.default is None else f" Default: {declared.default}."
    return Parameter(declared.opts[0], placeholder, declared.help + default, declared.required)
