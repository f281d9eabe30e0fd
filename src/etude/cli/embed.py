from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import AudioColumn, Encoding, Model, Table, TextColumn, layer_from


def command(
    model: Model,
    file: Table,
    output: Annotated[
        str, typer.Option(metavar="FILE", help="A new .npy or .npz file, or a table such as .parquet.")
    ],
    pooling: Annotated[
        str | None,
        typer.Option(
            metavar="mean|first|last|max|none",
            help="How the tokens' or frames' vectors become one. none keeps them all. "
            "Default: a sentence-transformers model's own way, or else mean.",
        ),
    ] = None,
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
    encoding: Encoding = None,
) -> None:
    """Write a vector for each row of a file."""
    from etude.data.columns import input_column
    from etude.inference.embed import Embedding
    from etude.workflows.embed import embed_file

    # Not through `api.embed`, which keeps every vector in order to return them.
    asked, path = input_column(text_column, audio_column), api.output_path(output)
    embedding = Embedding(pooling, layer_from(layer), normalize, context)
    with api.display_for(quiet=False) as display:
        embed_file(model, file, path, asked, embedding, api.encoding_named(encoding), display)
