"""The commands that work on runs: train, sweep, plan, prepare, recipes, report and search."""

import json
import os
import re
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Context, Option

from etude import api
from etude.cli.arguments import Json, Overrides, Recipe, given_options, parse_settings
from etude.distributed.environment import is_rank_zero, under_torchrun
from etude.errors import ConfigError
from etude.reporting.wording import EARLY_ENDS, detail_lines
from etude.utils.files import PREDICTIONS, display_path, to_json_safe
from etude.utils.formatting import escape_controls, format_count, format_metric, shell_quote, to_one_line
from etude.utils.summary import Verdict

if TYPE_CHECKING:
    from etude.workflows.train import RunResult

INTERRUPTED = 130  # the exit status after Ctrl-C
_TRY_AGAIN = 75  # EX_TEMPFAIL, for a scheduler to requeue the job
_PAUSES = {
    "interrupt": "by Ctrl-C",
    "signal": "by a signal",
    "max_minutes": "by train.max_minutes",
    "stop_at": "by train.stop_at",
}
_EXPORT = "etude export {run} my-model"
_NEXT_BY_OBJECTIVE = {
    **dict.fromkeys(
        ("classify", "choice", "tag", "qa", "seq2seq", "cloze", "reward", "distill_classify"),
        "etude predict {run} new-rows.csv --output predictions.csv",
    ),
    **dict.fromkeys(
        ("classify_audio", "transcribe", "transcribe_whisper"),
        "etude predict {run} new-recordings/ --output predictions.csv",
    ),
    "embedder": "etude embed {run} texts.csv --output vectors.npy",
    "supernet": "etude search {run} --speedup 3",
    **dict.fromkeys(("instruct", "dpo", "grpo"), "etude generate {run} --interactive"),
}
_NEXT_BY_KIND = {
    "causal": 'etude generate {run} --prompt "The"',
    "infilling": 'etude generate {run} --prompt "It was [MASK] when she came."',
    **dict.fromkeys(
        ("masked", "pairs"), 'echo "It was a [MASK] day." > masks.txt && etude predict {run} masks.txt'
    ),
    "speech": "etude train classify model.pretrained={run} data.train=labelled.csv",
}


def train_command(
    recipe: Recipe,
    overrides: Overrides = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the run folder.")] = False,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    result = api.train(recipe, overwrite=overwrite, **parse_settings(overrides))
    if is_rank_zero():
        message = _final_message(result) if result.status == "finished" else _pause_message(result, overwrite)
        print(escape_controls(message))
    raise typer.Exit(pause_exit_status(result.reason))


def pause_exit_status(reason: str | None) -> int:
    """Return the exit status of a run that ended for this reason, which is 0 unless it paused."""
    if reason == "interrupt":
        return INTERRUPTED
    # torchrun takes any other status for a crash, and would restart the workers.
    return _TRY_AGAIN if reason in ("signal", "max_minutes") and not under_torchrun() else 0


def _pause_message(result: "RunResult", overwrite: bool) -> str:
    given = {"train.stop_at": result.reason == "stop_at", "--overwrite": overwrite}
    to_drop = " and ".join(word for word, is_given in given.items() if is_given)
    without = f" without {to_drop}" if to_drop else ""
    return (
        f"Paused {_PAUSES[result.reason or '']} at step {result.step:,} of {result.steps:,}, and saved in "
        f"{display_path(result.folder)}.\nRun the same command{without} to resume."
    )


def _final_message(result: "RunResult") -> str:
    from etude.reporting.verdict import score_lines, verdict_lines

    scores = score_lines(result.metrics, result.stderrs, result.verdict or Verdict("loss"))
    command = _NEXT_BY_OBJECTIVE.get(result.objective or "") or _NEXT_BY_KIND.get(result.kind or "", _EXPORT)
    paragraphs = [
        [_outcome(result), *(f"  {line}".rstrip() for line in scores)],
        _detail_lines(result, "valid"),
        _detail_lines(result, "test"),
        _sample_lines(result),
        verdict_lines(result.verdict) if result.verdict else [],
        _file_lines(result),
        ["Next:", "  " + command.format(run=shell_quote(display_path(result.folder)))],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _outcome(result: "RunResult") -> str:
    steps = format_count(result.step, "step")
    if not result.trained:
        folder = display_path(result.folder)
        return f"The run in {folder} is already finished, after {steps}. Nothing was changed."
    early = f"Stopped early, {EARLY_ENDS[result.reason]}. " if result.reason else ""
    best = f" It is from step {result.best_step:,}." if result.best_step not in (None, result.step) else ""
    return f"{early}Finished {steps}. The model is in {display_path(result.folder / 'model')}.{best}"


def _detail_lines(result: "RunResult", split: str) -> list[str]:
    details = {key.partition("/")[2]: value for key, value in result.details.items() if key.startswith(split)}
    lines = [f"  {line}".rstrip() for line in dropwhile(lambda line: not line, detail_lines(details))]
    return [f"{split}:", *lines] if lines else []


def _sample_lines(result: "RunResult") -> list[str]:
    writes_text = result.kind == "causal" and result.objective not in _NEXT_BY_OBJECTIVE
    if not writes_text or result.split or result.confidential:  # a sharded model may not fit here
        return []
    sample = api.load(result, device=result.device, quiet=True).generate(max_new_tokens=60, seed=0)
    return ["Sample:", *(f"  | {line}" for line in sample.strip().splitlines())]


def _file_lines(result: "RunResult") -> list[str]:
    lines = []
    if (predictions := result.folder / PREDICTIONS).is_file():
        split = "test" if "test/loss" in result.metrics else "validation"
        lines.append(f"Its predictions for the {split} rows are in {display_path(predictions)}.")
    if result.report.is_file():
        return [*lines, f"The report is {display_path(result.report)}."]
    return [*lines, f"`etude report {shell_quote(display_path(result.folder))}` writes its report."]


def sweep_command(
    recipe: Recipe,
    over: Annotated[
        list[str],
        Option(
            metavar="KEY=VALUES",
            help="A key to vary, over a,b,c or log(LOW,HIGH) or uniform(LOW,HIGH). Repeat it for each key.",
        ),
    ],
    overrides: Overrides = None,
    trials: Annotated[
        int | None, Option(help="Settings to try, beside the defaults. Default: a whole grid, or else 12.")
    ] = None,
    jobs: Annotated[
        int | None, Option(help="Trials to run side by side. Default: one for each GPU, or else 1.")
    ] = None,
    no_prune: Annotated[bool, Option("--no-prune", help="Run every trial to its end.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the sweep in the folder.")] = False,
) -> None:
    """Try several settings, and name the best. The same command continues a sweep that was stopped."""
    from etude.config.search_space import parse_over

    options: dict[str, Any] = {"trials": trials, "jobs": jobs, "prune": not no_prune, "overwrite": overwrite}
    result = api.sweep(recipe, over=parse_over(over), **options, **parse_settings(overrides))
    paragraphs = [str(result)]
    if result.best:
        tested = [key for key in result.metrics if key.startswith("test/") and not key.endswith("_rows")]
        scores = ", ".join(format_metric(key.removeprefix("test/"), result.metrics[key]) for key in tested)
        paragraphs += [f"On the test data: {scores}."] if tested else []
        best, folder, report = map(display_path, (result.best, result.folder, result.report))
        paragraphs.append(
            f"Its run is {best}, which {folder} stands for as a MODEL.\nThe report is {report}."
        )
    elif overwrite:
        paragraphs.append("Leave out --overwrite to continue.")
    print(escape_controls("\n\n".join(paragraphs)))
    raise typer.Exit(pause_exit_status(result.reason))


def plan_command(
    recipe: Recipe,
    overrides: Overrides = None,
    devices: Annotated[int | None, Option(help="Plan for this many devices, with a rank on each.")] = None,
    machines: Annotated[
        int | None, Option(help="The machines that hold them. Default: eight on each.")
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="The memory of each device, such as 80GB.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda|mps", help="Their kind. It need not be here.")
    ] = None,
    tflops: Annotated[float | None, Option(help="The peak TFLOP/s of each.")] = None,
    corpus_size: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="data.train is a sample of files of this size: 500GB, or web=1TB,code=80GB."
        ),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Plan a run that would replace the one there.")
    ] = False,
    as_json: Json = False,
) -> None:
    """What train would do: its settings, tokens, epochs, memory, disk, time and command. Trains nothing."""
    machine = {"devices": devices, "machines": machines, "memory": memory, "device": device, "tflops": tflops}
    try:
        settings = parse_settings(overrides)
        plan = api.plan(recipe, overwrite=overwrite, corpus_size=corpus_size, machine=machine, **settings)
    except ConfigError as error:
        error.args = (re.sub(r"(?m)^machine\.(\w+)=", r"--\1 ", str(error)),)
        raise
    if as_json:
        print(json.dumps(plan.as_dict()))
    else:  # which leaves the colour out of a file
        typer.echo(plan.text(str if os.environ.get("NO_COLOR") else partial(typer.style, fg="green")))


def prepare_command(recipe: Recipe, overrides: Overrides = None) -> None:
    """Tokenize the data, or compute its features, ahead of a job. `train` does this itself if need be."""
    described = api.prepare(recipe, **parse_settings(overrides))
    for split, sources in described.items() if is_rank_zero() else ():
        for name, source in sources.items():
            if "rows" in source:
                size = f"{source['rows']:,} rows"
            elif "listing" in source:
                stores = f"{len(source['stores']):,} stores, listed in {source['listing']}"
                size = f"{source['tokens']:,} tokens in {stores}"
            else:
                size = f"{source['tokens']:,} tokens in {source['stores'][0]}"
            print(escape_controls(f"{split}/{name}: {size}"))


def recipes_command(
    name: Annotated[
        str | None, Argument(metavar="[RECIPE]", help="A built-in recipe, or a YAML file, to print.")
    ] = None,
    schema: Annotated[
        bool, Option("--schema", help="Print a JSON Schema of recipe files, for an editor.")
    ] = False,
) -> None:
    """List the recipes, or print one with every key explained."""
    if not schema:
        print(api.recipes(name), end="")
        return
    if name is not None:
        raise ConfigError(f"One schema serves every recipe. Leave out {name}.")
    from etude.assembly.recipe_schema import recipe_schema

    print(json.dumps(recipe_schema(), indent=1))


def report_command(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="[RUN]...", help="Run folders, or folders of them. Default: all in runs/."),
    ] = None,
    output: Annotated[
        str | None,
        Option(help="The file to write. Default: a run's report.html, or comparison.html beside the runs."),
    ] = None,
) -> None:
    """Write a run's page, or one that compares runs, and print its path."""
    print(to_one_line(display_path(api.report(*runs or (), output=output))))


def search_command(
    ctx: Context,
    run: Annotated[str, Argument(metavar="RUN", help="A finished run of the supernet recipe.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings for --task's fine-tuning.")
    ] = None,
    speedup: Annotated[
        float | None, Option(help="How much faster than the teacher, or the whole supernet. Default: 3.")
    ] = None,
    milliseconds: Annotated[float | None, Option(help="The budget as a time instead.")] = None,
    method: Annotated[
        str, Option(metavar="random|fast|evolutionary", help="How the candidates are chosen.")
    ] = "evolutionary",
    task: Annotated[
        str | None,
        Option(metavar="FILE", help="Score by a short fine-tuning on this table. Default: held-out loss."),
    ] = None,
    candidates: Annotated[int, Option(help="Sub-models to score, in each generation.")] = 25,
    generations: Annotated[int, Option(help="Rounds of the evolutionary method.")] = 4,
    length: Annotated[
        int | None, Option(help="Tokens in the sequence that is timed. Default: up to 128.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the candidates.")] = 0,
    as_json: Json = False,
) -> None:
    """Find a supernet's best sub-model within a budget of time on this machine."""
    found = api.search(**given_options(ctx, "overrides", "as_json"), fine_tuning=parse_settings(overrides))
    model = display_path(Path(found["model"]))
    lines = [
        f"Of {len(found['candidates'])} sub-models, the best within the budget is {found['shape']}.",
        f"  It takes {found['milliseconds']:.3g} ms for {found['length']} tokens, "
        f"{found['speedup']:.2f} times as fast as {found['reference']}.",
        f"  Its {found['scored_by']} is {found['score']:.4f}.",
        f"It is in {model}, with results.json beside it. The report draws the frontier.",
        "",
        "Next:",
        f"  etude train classify model.pretrained={shell_quote(model)} data.train=rows.csv",
    ]
    print(json.dumps(to_json_safe(found)) if as_json else escape_controls("\n".join(lines)))
