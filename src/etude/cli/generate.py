import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import Json, Model, TensorSplit
from etude.errors import InputError
from etude.parallel.environment import speaks, under_torchrun
from etude.reporting.text import printable


def command(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="The text to continue. Default: a new document.")] = None,
    file: Annotated[
        Path | None, typer.Option("--input", help="Prompts, one a line, or JSON Lines with a `prompt` field.")
    ] = None,
    interactive: Annotated[bool, typer.Option("--interactive", help="Ask for prompts until Ctrl-D.")] = False,
    max_new_tokens: Annotated[int, typer.Option(help="The longest continuation.")] = 100,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.8,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    tensor: TensorSplit = 1,
    as_json: Json = False,
) -> None:
    """Continue prompts with a language model."""
    if (prompt is not None) + (file is not None) + interactive > 1:
        raise InputError("Give only one of --prompt, --input and --interactive.")
    if interactive and under_torchrun():
        raise InputError(
            "--interactive cannot read the terminal under torchrun. --tensor alone starts processes."
        )
    from etude.data.prompts import read_prompts
    from etude.inference.generate import Sampling
    from etude.workflows.generate import continuations

    sampling = Sampling(max_new_tokens, temperature, seed)
    prompts = read_prompts(file) if file else [prompt or ""]
    with api.display_for(quiet=False) as display:
        batches = _typed_prompts() if interactive else [prompts]
        for given, text in continuations(model, batches, sampling, tensor, display):
            line = json.dumps({"prompt": given, "text": text}) if as_json else printable(given + text)
            if speaks():
                print(line, end="\n\n" if len(prompts) > 1 and not as_json else "\n", flush=True)


def _typed_prompts() -> Iterator[list[str]]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield [line.rstrip("\r\n")]
