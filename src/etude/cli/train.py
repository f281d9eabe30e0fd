from itertools import dropwhile
from typing import TYPE_CHECKING, Annotated

import typer

from etude import api
from etude.cli.arguments import Overrides, Recipe, settings_from
from etude.cli.exits import status_of_pause
from etude.files import shown
from etude.markers import PREDICTIONS
from etude.parallel.environment import speaks
from etude.reporting.findings import EARLY_ENDS, detail_lines
from etude.reporting.text import counted, printable, shell_word
from etude.summary import Verdict

if TYPE_CHECKING:
    from etude.workflows.result import RunResult

_PAUSES = {
    "interrupt": "by Ctrl-C",
    "signal": "by a signal",
    "max_minutes": "by train.max_minutes",
    "stop_at": "by train.stop_at",
}
_EXPORT = "etude export {run} my-model"
_NEXT_BY_OBJECTIVE = {
    **dict.fromkeys(
        ("classify", "choice", "tag", "cloze", "distill_classify"),
        "etude predict {run} new-rows.csv --output predictions.csv",
    ),
    "classify_audio": "etude predict {run} new-recordings/ --output predictions.csv",
    "supernet": "etude search {run} --speedup 3",
    "instruct": "etude generate {run} --interactive",
}
_NEXT_BY_KIND = {
    "causal": 'etude generate {run} --prompt "The"',
    "infilling": 'etude generate {run} --prompt "It was [MASK] when she came."',
    **dict.fromkeys(
        ("masked", "pairs"), 'echo "It was a [MASK] day." > masks.txt && etude predict {run} masks.txt'
    ),
    "speech": "etude train classify model.pretrained={run} data.train=labelled.csv",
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
    from etude.reporting.verdict import verdict_lines

    paragraphs = [
        [_outcome(result), *_scores(result)],
        _details(result, "valid"),
        _details(result, "test"),
        _sample(result),
        verdict_lines(result.verdict) if result.verdict else [],
        _files(result),
        ["Next:", f"  {_next_command(result)}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _outcome(result: "RunResult") -> str:
    steps = counted(result.step, "step")
    if not result.trained:
        folder = shown(result.folder)
        return f"The run in {folder} is already finished, after {steps}. Nothing was changed."
    early = f"Stopped early, {EARLY_ENDS[result.reason]}. " if result.reason else ""
    best = f" It is from step {result.best_step:,}." if result.best_step not in (None, result.step) else ""
    return f"{early}Finished {steps}. The model is in {shown(result.folder / 'model')}.{best}"


def _scores(result: "RunResult") -> list[str]:
    from etude.reporting.verdict import score_lines

    lines = score_lines(result.metrics, result.stderrs, result.verdict or Verdict("loss"))
    return [f"  {line}".rstrip() for line in lines]


def _details(result: "RunResult", split: str) -> list[str]:
    details = {key.partition("/")[2]: value for key, value in result.details.items() if key.startswith(split)}
    lines = [f"  {line}".rstrip() for line in dropwhile(lambda line: not line, detail_lines(details))]
    return [f"{split}:", *lines] if lines else []


def _sample(result: "RunResult") -> list[str]:
    # A split model may not fit here.
    if (
        result.kind != "causal"
        or result.objective in _NEXT_BY_OBJECTIVE
        or result.split
        or result.confidential
    ):
        return []
    sample = api.load(result, device=result.device, quiet=True).generate(max_new_tokens=60, seed=0)
    return ["Sample:", *(f"  | {line}" for line in sample.strip().splitlines())]


def _files(result: "RunResult") -> list[str]:
    lines = []
    if (predictions := result.folder / PREDICTIONS).is_file():
        split = "test" if "test/loss" in result.metrics else "validation"
        lines.append(f"Its predictions for the {split} rows are in {shown(predictions)}.")
    if result.report.is_file():
        return [*lines, f"The report is {shown(result.report)}."]
    return [*lines, f"`etude report {shell_word(shown(result.folder))}` writes its report."]


def _next_command(result: "RunResult") -> str:
    command = _NEXT_BY_OBJECTIVE.get(result.objective or "") or _NEXT_BY_KIND.get(result.kind or "", _EXPORT)
    return command.format(run=shell_word(shown(result.folder)))
