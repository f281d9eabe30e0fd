import json
from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import (
    AudioColumn,
    ChoiceColumn,
    Encoding,
    Json,
    Model,
    TensorSplit,
    TextColumn,
    layer_from,
)
from etude.errors import ConfigError
from etude.json_files import json_safe
from etude.parallel.environment import speaks
from etude.reporting.findings import detail_lines, figure_lines
from etude.reporting.text import printable


def command(
    model: Model,
    task: Annotated[
        str,
        typer.Argument(
            metavar="TASK", help="perplexity, masked, lambada, choice, classify, tag, seat, crows or probe."
        ),
    ],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder or glob.")],
    limit: Annotated[int | None, typer.Option(help="Score only this many documents or rows.")] = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the predictions to this new table.")
    ] = None,
    text_column: TextColumn = None,
    label_column: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="The column that holds the answer.")
    ] = None,
    choice_column: ChoiceColumn = None,
    answers_from: Annotated[
        int | None,
        typer.Option(metavar="0|1", help="choice: where numbered answers start, if the rows do not show it."),
    ] = None,
    audio_column: AudioColumn = None,
    encoding: Encoding = None,
    context: Annotated[
        int | None,
        typer.Option(help="perplexity, masked: tokens in a window. Default: the model's, up to 2048."),
    ] = None,
    stride: Annotated[
        int | None, typer.Option(help="perplexity: tokens between windows. Default: the context.")
    ] = None,
    wikitext: Annotated[
        bool,
        typer.Option(
            "--wikitext", help="perplexity: follow the WikiText protocol, with a default stride of 32."
        ),
    ] = False,
    scoring: Annotated[
        str, typer.Option(metavar="sum|normalised|passage", help="choice: how a language model scores each.")
    ] = "sum",
    pattern: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="classify: what a language model fills, as in '{text} It was [MASK].'"
        ),
    ] = None,
    label_words: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="classify: each label's word, or its name in the model's head, as in 0=real,1=fake.",
        ),
    ] = None,
    shots: Annotated[int, typer.Option(help="choice, classify: worked examples to put before each row.")] = 0,
    shots_from: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The file to draw the worked examples from. Default: DATA."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the worked examples, or the probe.")] = 0,
    fit_on: Annotated[
        str | None, typer.Option(metavar="FILE", help="probe: the rows to fit it on. Default: most of DATA.")
    ] = None,
    layer: Annotated[
        str, typer.Option(metavar="N", help="probe: the layer to read, where -1 is the last; or all.")
    ] = "-1",
    per_frame: Annotated[
        bool, typer.Option("--per-frame", help="probe: ask each frame for its recording's label.")
    ] = False,
    window: Annotated[int, typer.Option(help="probe: the frames that it sees around each, such as 9.")] = 1,
    hidden: Annotated[int, typer.Option(help="probe: give it a hidden layer this wide, or 0 for none.")] = 0,
    tensor: TensorSplit = 1,
    as_json: Json = False,
) -> None:
    """Score a model on held-out data."""
    result = api.eval(
        model,
        task,
        data,
        output=output,
        tensor=tensor,
        limit=limit,
        text_column=text_column,
        label_column=label_column,
        choice_column=choice_column,
        answers_from=answers_from,
        encoding=encoding,
        context=context,
        stride=stride,
        wikitext=wikitext,
        scoring=scoring,
        pattern=pattern,
        label_words=_by_label(label_words) if label_words else None,
        shots=shots,
        shots_from=shots_from,
        seed=seed,
        audio_column=audio_column,
        fit_on=fit_on,
        layer=layer_from(layer),
        per_frame=per_frame,
        window=window,
        hidden=hidden,
    )
    if speaks():
        lines = [json.dumps(json_safe(result))] if as_json else [*figure_lines(result), *detail_lines(result)]
        print(printable("\n".join(lines)))


def _by_label(text: str) -> dict[str, str]:
    from etude.data.cloze_presets import words_by_label

    try:
        return words_by_label(text)
    except ValueError as error:
        raise ConfigError(f"--label-words {text}: {error}.") from None
