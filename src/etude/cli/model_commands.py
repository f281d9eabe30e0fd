"""The commands that use a trained model: generate, predict, embed, eval and export."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from etude import api
from etude.cli import arguments
from etude.config.arguments import to_output_path
from etude.distributed.environment import is_rank_zero, under_torchrun
from etude.errors import ConfigError
from etude.evaluation.registry import EVAL_TASKS
from etude.reporting.wording import detail_lines, metric_lines
from etude.utils.files import display_path, to_json_safe
from etude.utils.formatting import escape_controls, to_one_line

if TYPE_CHECKING:
    from etude.data.chat.given_prompts import Prompts
    from etude.workflows.generate import Generator


def generate_command(
    model: arguments.Model,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="The text to continue. Default: a new document.")
    ] = None,
    file: Annotated[
        str | None,
        Option(
            "--input", metavar="FILE", help="Prompts, one a line, or a table with `prompt` or `messages`."
        ),
    ] = None,
    text_column: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The column of --input that holds the prompt.")
    ] = None,
    output: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Write each row with its `prediction` to this new table. Default: print."
        ),
    ] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The system prompt. Default: the one that it was tuned with.")
    ] = None,
    pattern: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="What goes around a prompt or a row's columns, as in 'Summarise: {dialogue}'; or '' for "
            "nothing. Default: the pattern that it was tuned with.",
        ),
    ] = None,
    interactive: Annotated[bool, Option("--interactive", help="Ask for prompts until Ctrl-D.")] = False,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--no-chat",
            help="A prompt is a user's message, for the chat template. Default: on for a chat model.",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(help="The longest continuation, or fill. Default: 100, or an encoder-decoder's own."),
    ] = None,
    beams: arguments.Beams = None,
    temperature: Annotated[
        float | None, Option(help="Higher is more varied, and 0 is greedy. Default: the model's, or 0.8.")
    ] = None,
    top_k: Annotated[
        int | None,
        Option(help="Draw from this many of the likeliest tokens; 0 is all. Default: the model's, or 0."),
    ] = None,
    top_p: Annotated[
        float | None,
        Option(
            help="Draw from the fewest tokens whose probabilities reach this. Default: the model's, or 1."
        ),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        Option(help="Above 1, tokens that occurred are less likely. Default: the model's, or 1."),
    ] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End at this string. May be repeated.")
    ] = None,
    samples: Annotated[int, Option(help="Continuations of each prompt.")] = 1,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    encoding: arguments.Encoding = None,
    tensor: arguments.TensorSplit = 1,
    quantize: arguments.Quantize = None,
    precision: arguments.Precision = "auto",
    as_json: arguments.Json = False,
) -> None:
    """Continue prompts, answer them with an encoder-decoder, or fill their blanks with a GLM."""
    if [prompt is not None, file is not None, interactive].count(True) > 1:
        raise ConfigError("Give only one of --prompt, --input and --interactive.")
    if interactive and output:
        raise ConfigError("--interactive prints its answers. Leave out --output.")
    if interactive and under_torchrun():
        raise ConfigError(
            "--interactive cannot read the terminal under torchrun. --tensor alone starts the ranks."
        )
    from etude.config.settings import parse_encoding
    from etude.data.chat.given_prompts import Prompts
    from etude.data.io.columns import ColumnChoice
    from etude.data.io.writers import check_output
    from etude.inference.generate import Sampling
    from etude.workflows.generate import answer_prompts_with, open_generator, write_answers

    drawing = max_new_tokens, temperature, seed, top_k, top_p, repetition_penalty, stop or (), samples
    sampling, path = Sampling(*drawing, chat, beams, system, pattern), to_output_path(output)
    encoding, column = parse_encoding(encoding), ColumnChoice(text_column, "--text-column")
    with api.open_display(quiet=False):
        prompts = Prompts.read(file, encoding, column) if file else Prompts([prompt or ""], column)
        if path:
            check_output(path)
        with open_generator(model, sampling, tensor, quantize, precision) as generator:
            if interactive:
                _run_interactively(generator, as_json)
            elif path:
                write_answers(path, answer_prompts_with(generator, prompts), len(prompts.entries) * samples)
            else:
                _print_samples(generator, prompts, as_json)


def _run_interactively(generator: "Generator", as_json: bool) -> None:
    """Answer each line that the user types. With a chat template, the conversation so far is kept."""
    from etude.data.chat.given_prompts import Prompts
    from etude.data.chat.messages import Conversation

    history = Conversation([])
    for line in _typed_lines():
        if not generator.uses_chat_template([line]):
            _print_samples(generator, Prompts([line]), as_json)
            continue
        history = history.then({"role": "user", "content": generator.prompt_format.wrap(line)})
        reply = _print_samples(generator, Prompts([history]), as_json)
        history = history.then({"role": "assistant", "content": reply})


def _print_samples(generator: "Generator", prompts: "Prompts", as_json: bool) -> str:
    """Print the continuations, streaming a single one as it is made, and return the last."""
    from etude.data.chat.given_prompts import prompt_to_json
    from etude.data.io.writers import merge_fields, to_json_line
    from etude.workflows.generate import answer_prompts_with

    text = ""
    if len(prompts.entries) == generator.sampling.samples == 1 and not as_json:
        prompt = prompts.formatted(generator.prompt_format)[0] or ""
        (prefix,) = generator.prefixes([prompt])
        for piece in generator.stream(prompt):
            _print(piece if text else prefix + piece)
            text += piece
        _print("\n" if text else prefix + "\n")
        return text
    for each in answer_prompts_with(generator, prompts):
        prompt, result = each.prompt or "", each.result or {"text": None}
        text = result["text"] or ""
        if as_json:
            fields = {"prompt": prompt_to_json(prompt), **each.fields}
            _print(to_json_line(merge_fields(fields, result)) + "\n")
        else:
            _print(f"{generator.prefixes([prompt])[0]}{text}\n\n")
    return text


def _print(text: str) -> None:
    if is_rank_zero():
        print(escape_controls(text), end="", flush=True)


def _typed_lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        yield line.rstrip("\r\n")


def _check_processes(processes: int | None) -> None:
    """Refuse one process among several of torchrun's, which would each write the same output."""
    if processes == 1 and under_torchrun() and (started := int(os.environ["WORLD_SIZE"])) > 1:
        raise ConfigError(f"--processes 1, but torchrun started {started} processes.")


def predict_command(
    model: arguments.Model,
    file: arguments.Table,
    output: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A new .jsonl, .json, .csv, .tsv, .xlsx or .parquet file. Default: print JSON Lines.",
        ),
    ] = None,
    text_column: arguments.TextColumn = None,
    choice_column: arguments.ChoiceColumn = None,
    audio_column: arguments.AudioColumn = None,
    language: arguments.Language = None,
    encoding: arguments.Encoding = None,
    processes: arguments.Processes = None,
    tensor: arguments.TensorSplit = 1,
    quantize: arguments.Quantize = None,
    precision: arguments.Precision = "auto",
) -> None:
    """Give each row of a file its label, entities, answer, transcript, reward or filled masks."""
    from etude.data.io.writers import to_json_line
    from etude.workflows.multiprocess import ModelOptions
    from etude.workflows.predict import predict

    _check_processes(processes)
    # Not through `api.predict`, which keeps every result in order to return them.
    path, running = to_output_path(output), ModelOptions(processes, tensor, quantize, precision)
    show = None if output or not is_rank_zero() else lambda row: print(to_json_line(row))
    with api.open_display(quiet=False):
        predict(
            model, file, path, text_column, choice_column, audio_column, language, encoding, running, show
        )


def embed_command(
    model: arguments.Model,
    file: arguments.Table,
    output: Annotated[
        str, Option(metavar="FILE", help="A new .npy or .npz file, or a table such as .parquet.")
    ],
    pooling: Annotated[
        str | None,
        Option(
            metavar="mean|first|last|max|none",
            help="How the tokens' or frames' vectors become one. none keeps them all. "
            "Default: a sentence-transformers model's own way, or else mean.",
        ),
    ] = None,
    layer: Annotated[
        str, Option(metavar="N", help="The layer to read: 0 is the embeddings, and -1 the last; or all.")
    ] = "-1",
    normalize: Annotated[bool, Option("--normalize", help="Scale each vector to length 1.")] = False,
    context: Annotated[
        int | None, Option(help="Tokens to read, or frames at a time. Default: the model's, up to 2048.")
    ] = None,
    prompt: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Which of the model's prompts goes before each text: query, document or another.",
        ),
    ] = None,
    dimensions: Annotated[
        int | None, Option(help="Keep only this many of each vector's first, as a Matryoshka model allows.")
    ] = None,
    text_column: arguments.TextColumn = None,
    audio_column: arguments.AudioColumn = None,
    encoding: arguments.Encoding = None,
    processes: arguments.Processes = None,
    tensor: arguments.TensorSplit = 1,
    quantize: arguments.Quantize = None,
    precision: arguments.Precision = "auto",
) -> None:
    """Write a vector for each row of a file."""
    from etude.inference.embed import EmbedOptions
    from etude.workflows.embed import embed_file
    from etude.workflows.multiprocess import ModelOptions

    _check_processes(processes)
    # Not through `api.embed`, which keeps every vector in order to return them.
    options = EmbedOptions(pooling, arguments.parse_layer(layer), normalize, context, prompt, dimensions)
    path, running = to_output_path(output), ModelOptions(processes, tensor, quantize, precision)
    with api.open_display(quiet=False):
        embed_file(model, file, path, text_column, audio_column, options, encoding, running)


def eval_command(
    ctx: Context,
    model: arguments.Model,
    task: Annotated[str, Argument(metavar="TASK", help=f"One of {', '.join(EVAL_TASKS)}.")],
    data: Annotated[str, Argument(metavar="DATA", help="A file, folder or glob.")],
    limit: Annotated[int | None, Option(help="Score only this many documents or rows.")] = None,
    output: Annotated[
        str | None, Option(metavar="FILE", help="Write the predictions to this new table.")
    ] = None,
    text_column: arguments.TextColumn = None,
    label_column: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The column that holds the answer.")
    ] = None,
    choice_column: arguments.ChoiceColumn = None,
    answers_from: Annotated[
        int | None,
        Option(metavar="0|1", help="choice: where numbered answers start, if the rows do not show it."),
    ] = None,
    audio_column: arguments.AudioColumn = None,
    language: arguments.Language = None,
    encoding: arguments.Encoding = None,
    context: Annotated[
        int | None, Option(help="perplexity, masked: tokens in a window. Default: the model's, up to 2048.")
    ] = None,
    rope_factor: Annotated[
        float | None,
        Option(
            help="perplexity, masked: stretch rotary positions by this. Default: as far as --context needs."
        ),
    ] = None,
    rope_theta: Annotated[
        float | None,
        Option(help="perplexity, masked: a new base for rotary positions, in place of a stretch."),
    ] = None,
    stride: Annotated[
        int | None, Option(help="perplexity: tokens between windows. Default: the context.")
    ] = None,
    wikitext: Annotated[
        bool,
        Option("--wikitext", help="perplexity: follow the WikiText protocol, with a default stride of 32."),
    ] = False,
    mask_probability: Annotated[
        float | None, Option(help="masked: the share of tokens to hide. Default: an ELECTRA run's, or 0.15.")
    ] = None,
    generator: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="masked: what replaces tokens for ELECTRA to find, or `uniform`. Default: its run's own.",
        ),
    ] = None,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--no-chat",
            help="answers, preference: write rows with the chat template. Default: on for a chat model.",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(help="answers: the longest answer. Default: twice the longest reference, and at least 32."),
    ] = None,
    beams: arguments.Beams = None,
    prefix: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="answers: what goes before each source of an encoder-decoder. Default: its own.",
        ),
    ] = None,
    dimensions: Annotated[
        int | None, Option(help="retrieval, similarity: compare only this many of each vector's first.")
    ] = None,
    scoring: Annotated[
        str, Option(metavar="sum|normalised|passage", help="choice: how a language model scores each.")
    ] = "sum",
    pattern: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="classify: what a language model fills, as in '{text} It was [MASK].' "
            "answers: what goes around a row's columns. Default: the model's own.",
        ),
    ] = None,
    label_words: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="classify: each label's word, or its name in the model's head, as in 0=real,1=fake.",
        ),
    ] = None,
    shots: Annotated[int, Option(help="choice, classify: few-shot examples before each row.")] = 0,
    shots_from: Annotated[
        str | None, Option(metavar="FILE", help="The file to draw the few-shot examples from. Default: DATA.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the few-shot examples, or the probe.")] = 0,
    fit_on: Annotated[
        str | None, Option(metavar="FILE", help="probe: the rows to fit it on. Default: most of DATA.")
    ] = None,
    layer: Annotated[
        str, Option(metavar="N", help="probe: the layer to read, where -1 is the last; or all.")
    ] = "-1",
    per_frame: Annotated[
        bool, Option("--per-frame", help="probe: ask each frame for its recording's label.")
    ] = False,
    window: Annotated[int, Option(help="probe: the frames that it sees around each, such as 9.")] = 1,
    hidden: Annotated[int, Option(help="probe: give it a hidden layer of this size, or 0 for none.")] = 0,
    processes: arguments.Processes = None,
    tensor: arguments.TensorSplit = 1,
    quantize: arguments.Quantize = None,
    precision: arguments.Precision = "auto",
    as_json: arguments.Json = False,
) -> None:
    """Score a model on held-out data."""
    _check_processes(processes)
    options = arguments.given_options(ctx, "as_json")
    options.update(label_words=_parse_label_words(label_words), layer=arguments.parse_layer(layer))
    result = api.eval(**options)
    if is_rank_zero():
        text = "\n".join([*metric_lines(result), *detail_lines(result)])
        print(escape_controls(json.dumps(to_json_safe(result)) if as_json else text))


def _parse_label_words(text: str | None) -> dict[str, str] | None:
    from etude.tasks.cloze import parse_label_words

    try:
        return parse_label_words(text) if text else None
    except ValueError as error:
        raise ConfigError(f"--label-words {text}: {error}.") from None


def export_command(
    model: arguments.Model,
    destination: Annotated[
        str, Argument(metavar="DEST", help="A new or empty folder, or hf://OWNER/NAME to upload.")
    ],
    format: Annotated[
        str,
        Option(
            metavar="hf|peft|onnx|gguf",
            help="hf: a folder that `transformers` loads. peft: the adapter of a LoRA run. "
            "onnx: an encoder or a classifier. gguf: for llama.cpp and Ollama.",
        ),
    ] = "hf",
    dtype: Annotated[
        str | None,
        Option(
            metavar="fp32|bf16|fp16|q8_0",
            help="The precision of the weights. By default that of the model, or of the base that it was "
            "trained from; for peft and onnx, fp32. q8_0 is for gguf.",
        ),
    ] = None,
    shape: Annotated[
        str | None,
        Option(metavar="TEXT", help="A sub-model of a BERT, as in layers=3,hidden=128,ffn=512,qkv=192."),
    ] = None,
    public: Annotated[
        bool, Option("--public", help="Let anyone see the upload. Default: it is private.")
    ] = False,
) -> None:
    """Export a model for use outside Etude, or upload it to the Hugging Face hub."""
    place = api.export(model, destination, format=format, dtype=dtype, shape=shape, public=public)
    print(to_one_line(display_path(place) if isinstance(place, Path) else place))
