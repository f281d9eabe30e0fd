"""Opening a sweep: checking its keys, finding its folder and preparing its data; and its result."""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from etude.assembly.identity import RUNS
from etude.assembly.open_run import RunRequest
from etude.assembly.resolve import apply_recipe_defaults, is_confidential
from etude.config.recipes import Recipe
from etude.config.schema import OWN_OBJECTIVE
from etude.config.search_space import (
    Choices,
    SearchSpace,
    build_search_space,
    count_combinations,
    first_values,
)
from etude.config.settings import build_options, to_settings
from etude.distributed.environment import under_torchrun
from etude.errors import ConfigError, PausedEarly
from etude.objectives.registry import find_objective
from etude.reporting.html.run_page import write_page
from etude.reporting.html.sweep_page import sweep_page
from etude.reporting.sweep_results import SweepResults
from etude.runs.record import lock_folder
from etude.runs.run_folder import RunFolder
from etude.runs.sweep_folder import SweepFolder, SweepRecord
from etude.utils.extras import require_extra
from etude.utils.files import SWEEP_FILE, to_json_safe, value_digest, write_json
from etude.utils.formatting import format_count
from etude.utils.logging import MessageHandler, cancellable, confidential, log_to, logger
from etude.workflows.sweep.runner import choose_runner
from etude.workflows.sweep.sweeper import Sweeper, trial_mirror
from etude.workflows.train import TrainOptions

_USUAL_TRIALS, _MAX_TRIALS = 12, 1000
_WIDTH = 100  # of the conclusion's lines
_PARTS = {
    "space": "--over",
    "prune": "--no-prune",
    "recipe": "the recipe",
    "typed": "a key",
    "data": "the data",
}


@dataclass(frozen=True)
class SweepOptions:
    """The options of `etude sweep`."""

    over: Mapping[str, Any]
    trials: int | None = None
    jobs: int | None = None
    prune: bool = True

    def __post_init__(self) -> None:
        for name, count in (("trials", self.trials), ("jobs", self.jobs)):
            if count is not None and not 1 <= count <= _MAX_TRIALS:
                raise ConfigError(f"--{name} is {count}, but should be from 1 to {_MAX_TRIALS:,}.")


@dataclass(frozen=True)
class SweepResult:
    """How a call to `sweep` ended. Once finished, it can be passed wherever a MODEL is expected."""

    folder: Path
    status: str  # finished or paused
    reason: str | None  # for a pause: max_minutes, signal or interrupt
    best: Path | None  # the winner's run folder
    settings: dict[str, Any]  # the winner's values of the swept keys
    metrics: dict[str, float]  # its `valid/` and `test/` metrics
    within_noise: bool | None  # of the defaults; None if there was nothing to compare
    trials: list[dict[str, Any]] = field(repr=False)  # as `summary.json` lists them
    text: str = field(repr=False)  # the table of trials and the conclusion

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return self.text

    @property
    def report(self) -> Path:
        """The path of the sweep's HTML report."""
        return SweepFolder(self.folder).report_file


def sweep(recipe: Recipe, options: SweepOptions, training: TrainOptions) -> SweepResult:
    """Start the sweep that the recipe and the options describe, or continue it, until it ends or pauses."""
    require_extra("sweep")
    _check_settings(recipe)
    space = build_search_space(options.over, partial(_validate_value, recipe))
    trials, warnings = _count_trials(space, options.trials), set[str]()
    # There are many trials, and each keeps its best checkpoint besides.
    recipe = replace(recipe, defaults=recipe.defaults | {"checkpoint.keep": 1})
    sample = recipe.with_overrides(first_values(space) | {"out": None, "checkpoint.mirror": None})
    runner = choose_runner(sample.config(), options.jobs, replace(training, overwrite=False))

    with confidential(is_confidential(sample.config())), log_to(MessageHandler(warnings.add)):
        request = RunRequest(sample, overwrite=True)  # so that no run is taken to be resumed
        record = SweepRecord(_find_identity(sample, request, space), space, options.prune)
        folder = SweepFolder(Path(recipe.config().out or _default_folder(recipe, request, record)))
        with lock_folder(folder.path, SWEEP_FILE):
            resumes = folder.exists and not training.overwrite
            if resumes:
                record = _check_unchanged(folder, record)
            else:
                folder.refuse_foreign_files()
                _refuse_used_mirror(folder, recipe.config().checkpoint.mirror)
            if record.best is None:
                with cancellable(training.signals.raise_if_received):
                    request.prepare()  # into the cache, where every trial finds it
            if folder.exists and not resumes:
                folder.clear(lambda path: RunFolder(path).delete())
            at_a_time = f", {runner.jobs} at a time" if runner.jobs > 1 else ""
            logger.info(f"Sweep  {folder}: the defaults and {format_count(trials, 'trial')}{at_a_time}")
            try:
                Sweeper(recipe, folder, record, runner, warnings).run(trials)
            except PausedEarly as pause:
                return _publish(SweepResults(folder, record), pause.reason)
            return _publish(SweepResults(folder, record), None)


def _check_settings(recipe: Recipe) -> None:
    config = recipe.config()
    if under_torchrun():
        raise ConfigError("A sweep starts its own processes. Run it without torchrun, and see --jobs.")
    if config.data.valid == 0:
        raise ConfigError("A sweep chooses by the validation data, and data.valid=0 has none.")
    if config.train.stop_at:
        raise ConfigError("A sweep pauses its trials itself. Leave out train.stop_at.")


def _validate_value(recipe: Recipe, key: str, value: Any) -> Any:
    """Return a key's value as the config has it, such as a number for a text of digits."""
    varied = recipe.with_overrides({key: value})
    config = varied.config()
    if key.startswith("objective.") and key != "objective.name":
        config = apply_recipe_defaults(varied).config()
        if config.objective.name != OWN_OBJECTIVE:
            options = build_options(find_objective(config.objective.name).Options, config)
            return options.model_dump(mode="json")[key.removeprefix("objective.")]
    return to_settings(config)[key]


def _count_trials(space: SearchSpace, asked: int | None) -> int:
    grid = count_combinations(space)
    if grid and not asked and grid > _MAX_TRIALS:
        raise ConfigError(
            f"The grid has {grid:,} settings. Have --trials draw at most {_MAX_TRIALS:,} of them."
        )
    return min(asked or grid, grid) if grid else asked or _USUAL_TRIALS


def _find_identity(sample: Recipe, request: RunRequest, space: SearchSpace) -> dict[str, Any]:
    """Return the identity of the `request`'s run, with the content of any other data to be tried."""
    identity = asdict(request.identity)
    if isinstance(choices := space.get("data.train"), Choices):
        requests = (RunRequest(sample.with_overrides({"data.train": each}), True) for each in choices.values)
        identity["data"]["swept"] = [each.identity.data for each in requests]
    return to_json_safe(identity)


def _default_folder(recipe: Recipe, request: RunRequest, record: SweepRecord) -> Path:
    name = f"sweep-{recipe.name}-{request.builder.name}-{value_digest(asdict(record))[:8]}"
    return (RUNS / re.sub(r"[^\w-]+", "-", name)).absolute()


def _check_unchanged(folder: SweepFolder, asked: SweepRecord) -> SweepRecord:
    """Return the folder's record, unless it is of another sweep than the one that is asked for."""
    record = folder.record()
    before, now = (each.identity | {"space": each.space, "prune": each.prune} for each in (record, asked))
    if changed := next((words for part, words in _PARTS.items() if before.get(part) != now[part]), None):
        raise ConfigError(
            f"{folder} holds another sweep: {changed} has changed. Choose another out, or replace it with "
            "--overwrite."
        )
    return record


def _refuse_used_mirror(folder: SweepFolder, mirror: str | None) -> None:
    """Raise before a sweep is replaced, if the new trials would meet the old ones in the mirror."""
    for trial in folder.record().trials if mirror and folder.exists else ():
        run = RunFolder(folder.run_path(trial))
        if run.exists and run.config().checkpoint.mirror == trial_mirror(str(mirror), trial):
            raise ConfigError(f"The mirror holds the trials of {folder}. Give checkpoint.mirror another URL.")


def _publish(results: SweepResults, pause: str | None) -> SweepResult:
    """Write the summary and the report, and return the result."""
    folder, summary = results.folder, results.summary()
    write_json(folder.summary_file, to_json_safe(summary))
    if results.runs:
        write_page(folder.report_file, sweep_page(results))
    return SweepResult(
        folder.path,
        "paused" if pause else "finished",
        pause,
        summary["best"] and Path(summary["best"]),
        summary["settings"] or {},
        {key: value for key, value in summary.items() if "/" in key},
        summary["within_noise"],
        summary["trials"],
        "\n".join(
            [*results.lines(), "", textwrap.fill(results.conclusion(), _WIDTH, break_on_hyphens=False)]
        ),
    )
