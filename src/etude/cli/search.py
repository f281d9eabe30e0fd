import json
from pathlib import Path
from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import Json, settings_from
from etude.files import shown
from etude.json_files import json_safe
from etude.reporting.text import printable, shell_word


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run of the supernet recipe.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings for --task's fine-tuning.")
    ] = None,
    speedup: Annotated[
        float | None,
        typer.Option(help="How much faster than the teacher, or the whole supernet. Default: 3."),
    ] = None,
    milliseconds: Annotated[float | None, typer.Option(help="The budget as a time instead.")] = None,
    method: Annotated[
        str, typer.Option(metavar="random|fast|evolutionary", help="How the candidates are chosen.")
    ] = "evolutionary",
    task: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Score by a short fine-tuning on this table. Default: held-out loss."
        ),
    ] = None,
    candidates: Annotated[int, typer.Option(help="Sub-models to score, in each generation.")] = 25,
    generations: Annotated[int, typer.Option(help="Rounds of the evolutionary method.")] = 4,
    length: Annotated[
        int | None, typer.Option(help="Tokens in the sequence that is timed. Default: up to 128.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the candidates.")] = 0,
    as_json: Json = False,
) -> None:
    """Find a supernet's best sub-model within a budget of time on this machine."""
    found = api.search(
        run,
        task=task,
        fine_tuning=settings_from(overrides),
        speedup=speedup,
        milliseconds=milliseconds,
        method=method,
        candidates=candidates,
        generations=generations,
        length=length,
        seed=seed,
    )
    model = shown(Path(found["model"]))
    lines = [
        f"Of {len(found['candidates'])} sub-models, the best within the budget is {found['shape']}.",
        f"  It takes {found['milliseconds']:.3g} ms for {found['length']} tokens, "
        f"{found['speedup']:.2f} times as fast as {found['reference']}.",
        f"  Its {found['scored_by']} is {found['score']:.4f}.",
        f"It is in {model}, with results.json and frontier.png beside it.",
        "",
        "Next:",
        f"  etude train classify model.pretrained={shell_word(model)} data.train=rows.csv",
    ]
    print(json.dumps(json_safe(found)) if as_json else printable("\n".join(lines)))
