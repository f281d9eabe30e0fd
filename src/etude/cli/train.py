from typing import TYPE_CHECKING, Annotated

import typer

from etude import api
from etude.cli.arguments import Overrides, Recipe, settings_from
from etude.cli.exits import status_of_pause
from etude.files import shown
from etude.markers import PREDICTIONS
from etude.parallel.environment import speaks
from etude.reporting.findings import before_and_after, detail_lines
from etude.reporting.text import figure, printable, shell_word

if TYPE_CHECKING:
    from etude.workflows.train import RunResult

_PAUSES = {
    "interrupt": "by Ctrl-C",
    "signal": "by a signal",
    "max_minutes": "by train.max_minutes",
    "stop_at": "by train.stop_at",
}


def command(
    recipe: Recipe,
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in the run folder.")
    ] = False,
) -> None:
    """Train a model. The same command continues a run that was stopped."""
    result = api.train(recipe, overwrite=overwrite, **settings_from(overrides))
    if speaks():
        print(printable(_ending(result) if result.status == "finished" else _pause(result, overwrite)))
    raise typer.Exit(status_of_pause(result.reason))


def _pause(result: "RunResult", overwrite: bool) -> str:
    once = ["train.stop_at"] * (result.reason == "stop_at") + ["--overwrite"] * overwrite
    without = f" without {' and '.join(once)}" if once else ""
    return (
        f"Paused {_PAUSES[result.reason or '']} at step {result.step:,} of {result.steps:,}, and saved in "
        f"{shown(result.folder)}.\nRun the same command{without} to continue."
    )


def _ending(result: "RunResult") -> str:
    folder = shown(result.folder)
    lines = [f"Finished {result.step:,} steps. The model is in {shown(result.folder / 'model')}."]
    if result.reason == "patience":
        lines[0] = f"Stopped early, since validation had ceased to improve. {lines[0]}"
    if result.best_step not in (None, result.step):
        lines[0] += f" It is the best one, from step {result.best_step:,}."
    if not result.trained:
        lines = [
            f"The run in {folder} is already finished, after {result.step:,} steps. Nothing was changed."
        ]
    groups: dict[str, list[str]] = {}
    for key, value in result.metrics.items():
        group, _, name = key.rpartition("/")
        if not (result.before and group == "valid"):
            groups.setdefault(group, []).append(figure(name, value))
    if result.before:
        after = {key.removeprefix("valid/"): value for key, value in result.metrics.items()}
        lines += [f"  {line}" for line in before_and_after(result.before, after)]
    lines += [f"  {group}: {', '.join(figures)}" for group, figures in groups.items()]
    for split in ("valid", "test"):
        details = {
            key.partition("/")[2]: value for key, value in result.details.items() if key.startswith(split)
        }
        if found := detail_lines(details):
            lines += ["", f"{split}:", *(f"  {line}".rstrip() for line in found[not found[0] :])]
    if (predictions := result.folder / PREDICTIONS).is_file():
        split = "test" if "test/loss" in result.metrics else "validation"
        lines += ["", f"Its predictions for the {split} rows are in {shown(predictions)}."]
    command = f"etude export {shell_word(folder)} my-model"
    if result.objective in ("classify", "choice", "tag", "cloze", "distill_classify", "classify_audio"):
        command = f"etude predict {shell_word(folder)} new-rows.csv --output predictions.csv"
    elif result.kind == "speech":
        command = f"etude train classify model.pretrained={shell_word(folder)} data.train=labelled.csv"
    elif result.objective == "supernet":
        command = f"etude search {shell_word(folder)} --speedup 3"
    elif result.objective == "instruct":
        command = f"etude generate {shell_word(folder)} --interactive" + " --chat" * result.chats
    elif result.kind == "causal":
        command = f'etude generate {shell_word(folder)} --prompt "The"'
        if not (result.split or result.confidential):  # a split model may not fit here
            sample = api.load(result, device=result.device, quiet=True).generate(max_new_tokens=60, seed=0)
            lines += ["", "Sample:", *(f"  | {line}" for line in sample.strip().splitlines())]
    elif result.kind == "infilling":
        command = f'etude generate {shell_word(folder)} --prompt "It was [MASK] when she came."'
    elif result.kind in ("masked", "pairs"):
        command = f'echo "It was a [MASK] day." > masks.txt && etude predict {shell_word(folder)} masks.txt'
    return "\n".join([*lines, "", "Next:", f"  {command}"])
