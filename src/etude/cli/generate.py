import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from etude import api
from etude.cli.arguments import Encoding, Json, Model, TensorSplit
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
        bool | None,
        typer.Option(
            "--chat/--no-chat",
            help="A prompt is a user's message, for the chat template. Default: on for a chat model.",
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The longest continuation, or fill.")] = 100,
    temperature: Annotated[
        float | None,
        typer.Option(help="Higher is more varied, and 0 is greedy. Default: the model's, or 0.8."),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(
            help="Draw from this many of the likeliest tokens; 0 is all. Default: the model's, or 0."
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(
            help="Draw from the fewest tokens whose probabilities reach this. Default: the model's, or 1."
        ),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(help="Above 1, tokens that occurred are less likely. Default: the model's, or 1."),
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End at this string. May be repeated.")
    ] = None,
    samples: Annotated[int, typer.Option(help="Continuations of each prompt.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    encoding: Encoding = None,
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
    from etude.config.keys import build_config
    from etude.data.prompts import read_prompts
    from etude.inference.sampling import Sampling
    from etude.workflows.generate import writer_of

    sampling = Sampling(
        max_new_tokens, temperature, seed, top_k, top_p, repetition_penalty, stop or (), samples, chat
    )
    encoding = build_config({"data.encoding": encoding}).data.encoding  # which checks the name
    prompts = [named.prompt for named in read_prompts(file, encoding)] if file else [prompt or ""]
    with api.display_for(quiet=False) as display, writer_of(model, sampling, tensor, display) as writer:
        if interactive:
            _converse(writer, sampling, as_json)
        else:
            _show(writer, prompts, sampling, as_json)


def _converse(writer: "Writer", sampling: "Sampling", as_json: bool) -> None:
    """Through a chat template, each line goes on from the lines and answers before it."""
    from etude.data.chat_messages import Conversation

    history = Conversation([])
    for line in _typed_lines():
        if not writer.chats([line]):
            _show(writer, [line], sampling, as_json)
            continue
        history = history.then({"role": "user", "content": line})
        history = history.then({"role": "assistant", "content": _show(writer, [history], sampling, as_json)})


def _show(writer: "Writer", prompts: Sequence["Prompt"], sampling: "Sampling", as_json: bool) -> str:
    """Returns the last continuation. One that is alone is shown as it is made."""
    from etude.data.prompts import shown_prompt

    asked, text = [prompt for prompt in prompts for _ in range(sampling.samples)], ""
    openings = writer.openings(asked)
    if len(asked) == 1 and not as_json:
        for piece in writer.pieces(asked[0]):
            _print(piece if text else openings[0] + piece)
            text += piece
        _print("\n" if text else openings[0] + "\n")
        return text
    for result, prompt, opening in zip(writer.results(prompts), asked, openings, strict=True):
        text = result["text"]
        line = json.dumps({"prompt": shown_prompt(prompt), **result}) if as_json else f"{opening}{text}\n"
        _print(line + "\n")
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
