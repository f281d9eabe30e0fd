import json
from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import Model, TextColumn


def command(
    model: Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A text a line, or JSON Lines.")],
    output: Annotated[str | None, typer.Option(help="A new .jsonl file. Default: standard output.")] = None,
    text_column: TextColumn = "text",
) -> None:
    """Fill each [MASK] in the rows of a file."""
    rows = api.predict(model, file, output=output, text_column=text_column)
    for row in () if output else rows:
        print(json.dumps(row))
