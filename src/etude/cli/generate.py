import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from etude import api
from etude.cli.arguments import Json, Model, TensorSplit
from etude.errors import ConfigError
from etude.parallel.environment import speaks, under_torchrun
from etude.reporting.text import printable

if TYPE_CHECKING:
    from etude.data.prompts import Prompt
    from etude.inference.sampling import Sampling
    from etude.workflows.generate import Writer


def command(
    model: Model,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to continue. Default: a new document.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--input", help="Prompts, one a line, or a table with `prompt` or `messages`."),
    ] = None,
    interactive: Annotated[bool, typer.Option("--interactive", help="Ask for prompts until Ctrl-D.")] = False,
    chat: Annotated[
        bool, typer.Option("--chat", help="A prompt is a user's message, for the chat template.")
    ] = False,
    max_new_tokens: Annotated[int, typer.Option(help="The longest continuation, or fill.")] = 100,
    temperature: Annotated[float, typer.Option(help="Higher is more varied, and 0 is greedy.")] = 0.8,
    top_k: Annotated[int, typer.Option(help="Draw from this many of the likeliest tokens; 0 is all.")] = 0,
    top_p: Annotated[
        float, typer.Option(help="Draw from the fewest tokens whose probabilities reach this.")
    ] = 1.0,
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, tokens that occurred are less likely.")
    ] = 1.0,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End at this string. May be repeated.")
    ] = None,
    samples: Annotated[int, typer.Option(help="Continuations of each prompt.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    tensor: TensorSplit = 1,
    as_json: Json = False,
) -> None:
    """Continue prompts with a language model, or fill their blanks with a GLM."""
    if (prompt is not None) + (file is not None) + interactive > 1:
        raise ConfigError("Give only one of --prompt, --input and --interactive.")
    if interactive and under_torchrun():
        raise ConfigError(
            "--interactive cannot read the terminal under torchrun. --tensor alone starts processes."
        )
    from etude.data.prompts import read_prompts
    from etude.inference.sampling import Sampling
    from etude.workflows.generate import writer_of

    sampling = Sampling(
        max_new_tokens, temperature, seed, top_k, top_p, repetition_penalty, stop or (), samples, chat
    )
    prompts = [named.prompt for named in read_prompts(file)] if file else [prompt or ""]
    with api.display_for(quiet=False) as display, writer_of(model, sampling, tensor, display) as writer:
        if not interactive:
            _show(writer, prompts, sampling, as_json)
        history: list[dict[str, str]] = []
        for line in _typed_lines() if interactive else ():
            history.append({"role": "user", "content": line})
            answer = _show(writer, [list(history) if chat else line], sampling, as_json)
            history.append({"role": "assistant", "content": answer})


def _show(writer: "Writer", prompts: Sequence["Prompt"], sampling: "Sampling", as_json: bool) -> str:
    """Returns the last continuation. One that is alone is shown as it is made."""
    asked, text = [prompt for prompt in prompts for _ in range(sampling.samples)], ""
    openings = [writer.opening(prompt) for prompt in asked]
    if len(asked) == 1 and not as_json:
        for piece in writer.pieces(asked[0]):
            _print(piece if text else openings[0] + piece)
            text += piece
        _print("\n" if text else openings[0] + "\n")
        return text
    for result, prompt, opening in zip(writer.results(prompts), asked, openings, strict=True):
        text = result["text"]
        _print(json.dumps({"prompt": prompt, **result}) + "\n" if as_json else f"{opening}{text}\n\n")
    return text


def _print(text: str) -> None:
    if speaks():
        print(printable(text), end="", flush=True)


def _typed_lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")
