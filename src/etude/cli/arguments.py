"""Arguments that several verbs take."""

from typing import Annotated, Any

import typer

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


def layer_from(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def settings_from(overrides: list[str] | None) -> dict[str, Any]:
    from etude.config.keys import build_config
    from etude.config.overrides import parse_overrides

    settings = parse_overrides(overrides or ())
    build_config(settings)  # or a word such as `quiet=1` would be taken for the function's argument
    return settings
