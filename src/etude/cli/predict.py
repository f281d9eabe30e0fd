from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import AudioColumn, ChoiceColumn, Encoding, Model, Table, TextColumn


def command(
    model: Model,
    file: Table,
    output: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A new .jsonl, .json, .csv, .tsv, .xlsx or .parquet file. Default: print JSON Lines.",
        ),
    ] = None,
    text_column: TextColumn = None,
    choice_column: ChoiceColumn = None,
    audio_column: AudioColumn = None,
    encoding: Encoding = None,
) -> None:
    """Give each row of a file its label, entities, choice or filled masks."""
    from etude.data.columns import Asked, input_column
    from etude.data.table_output import json_line
    from etude.workflows.predict import predict

    # Not through `api.predict`, which keeps every result in order to return them.
    text, choices = input_column(text_column, audio_column), Asked(choice_column, "--choice-column")
    path, show = api.output_path(output), None if output else lambda row: print(json_line(row))
    with api.display_for(quiet=False) as display:
        predict(model, file, path, text, choices, api.encoding_named(encoding), display, show)
