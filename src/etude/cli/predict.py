from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import AudioColumn, ChoiceColumn, Model, Table, TextColumn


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
) -> None:
    """Give each row of a file its label, entities, choice or filled masks."""
    rows = api.predict(
        model,
        file,
        output=output,
        text_column=text_column,
        choice_column=choice_column,
        audio_column=audio_column,
    )
    from etude.data.table_output import json_line

    for row in () if output else rows:
        print(json_line(row))
