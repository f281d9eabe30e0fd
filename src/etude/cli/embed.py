from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import AudioColumn, Model, Table, TextColumn, layer_from


def command(
    model: Model,
    file: Table,
    output: Annotated[
        str, typer.Option(metavar="FILE", help="A new .npy or .npz file, or a table such as .parquet.")
    ],
    pooling: Annotated[
        str,
        typer.Option(
            metavar="mean|first|last|max|none",
            help="How the tokens' or frames' vectors become one. none keeps them all.",
        ),
    ] = "mean",
    layer: Annotated[
        str,
        typer.Option(metavar="N", help="The layer to read: 0 is the embeddings, and -1 the last; or all."),
    ] = "-1",
    normalize: Annotated[bool, typer.Option("--normalize", help="Scale each vector to length 1.")] = False,
    context: Annotated[
        int | None,
        typer.Option(help="Tokens to read, or frames at a time. Default: the model's, up to 2048."),
    ] = None,
    text_column: TextColumn = None,
    audio_column: AudioColumn = None,
) -> None:
    """Write a vector for each row of a file."""
    api.embed(
        model,
        file,
        output=output,
        text_column=text_column,
        pooling=pooling,
        layer=layer_from(layer),
        audio_column=audio_column,
        normalize=normalize,
        context=context,
    )
