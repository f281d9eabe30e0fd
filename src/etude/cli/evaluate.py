import json
from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import Json, Model, TensorSplit, TextColumn
from etude.files import json_safe
from etude.parallel.environment import speaks
from etude.reporting.text import figure


def command(
    model: Model,
    task: Annotated[str, typer.Argument(metavar="TASK", help="perplexity or masked")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder or glob.")],
    limit: Annotated[int | None, typer.Option(help="Score only this many documents.")] = None,
    context: Annotated[
        int | None, typer.Option(help="Tokens in a window. Default: the model's, up to 2048.")
    ] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens between windows. Default: the context.")] = None,
    text_column: TextColumn = "text",
    tensor: TensorSplit = 1,
    as_json: Json = False,
) -> None:
    """Score a model on held-out data."""
    figures = api.eval(
        model, task, data, limit=limit, context=context, stride=stride, text_column=text_column, tensor=tensor
    )
    if not speaks():
        return
    if as_json:
        print(json.dumps(json_safe(figures)))
    else:
        print("\n".join(figure(name, value) for name, value in figures.items()))
