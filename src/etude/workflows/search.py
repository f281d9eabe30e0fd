"""`etude search`: finding the best sub-model of a supernet within a latency budget."""

import math
import os
import platform
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch

from etude.assembly.build import load_run_inputs, open_data
from etude.assembly.load_model import find_model, load_model
from etude.config.recipes import Recipe, load_recipe
from etude.config.settings import merge, with_settings
from etude.distributed.device import find_device
from etude.distributed.environment import Signals
from etude.errors import ConfigError, InputError, suggest
from etude.hf.export_model import extract_sub_model, write_model
from etude.model.lazy_weights import materialize
from etude.model.networks import Network
from etude.model.supernet import Shape
from etude.objectives.compress.search import (
    METHODS,
    LatencyPredictor,
    Strategy,
    build_timing_model,
    explore,
    milliseconds,
    shapes_within_budget,
)
from etude.objectives.compress.supernet import Supernet, SupernetBatch
from etude.ops.dispatch import keep_freed_memory
from etude.reporting.html.run_page import SEARCHES, refresh_report, run_digest
from etude.reporting.model_card import Provenance, keep_users_card, write_card
from etude.runs.run_folder import RunFolder
from etude.tasks.base import rows_at_once
from etude.training.metrics import term_weight
from etude.training.state import assign_weights
from etude.utils.files import atomic_folder, display_path, expand_user, read_json, value_digest, write_json
from etude.utils.formatting import shell_quote
from etude.utils.logging import logger, report_progress, silenced
from etude.utils.rng import Stream
from etude.workflows.train import TrainOptions, train

_SCORED_TOKENS = 2**14
_FINE_TUNING = {"train.steps": 200, "eval.every": 0}
FORMAT = 1
_DEFAULT_SPEEDUP = 3.0
_DEFAULT_LENGTH = 128
_MEASURED_SHAPES = 100
_GRID = 4, 8  # every fourth hidden size and every eighth MLP size: steps of 16 and 32
_FINALISTS = 3
_CONFIRMING_ROUNDS = 5


@dataclass(frozen=True)
class SearchOptions:
    """The options of `etude search`."""

    speedup: float | None = None
    milliseconds: float | None = None
    method: str = "evolutionary"
    candidates: int = 25
    generations: int = 4
    length: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.speedup is not None and self.milliseconds is not None:
            raise ConfigError("Give only one of --speedup and --milliseconds.")
        if self.method not in METHODS:
            raise ConfigError(f"There is no method {self.method}. {suggest(self.method, METHODS)}")
        for name in ("speedup", "milliseconds", "candidates", "generations", "length"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"--{name} is {value}, but should be above 0.")

    def budget(self, reference: float) -> float:
        """Return the latency budget in milliseconds, given the reference model's latency."""
        return self.milliseconds or reference / (self.speedup or _DEFAULT_SPEEDUP)


def search(path: Path, options: SearchOptions, task: Mapping[str, Any]) -> dict[str, Any]:
    """Run or resume a search, and return its results. `task` has any fine-tuning settings to score by."""
    run = RunFolder(expand_user(path).absolute())
    supernet = _load_supernet(run)
    score = FineTunedScore(supernet, task) if task else HeldOutLoss(supernet)
    data = open_data(score.recipe.config()).fingerprints() if isinstance(score, FineTunedScore) else None
    machine = [platform.machine(), platform.processor(), platform.node(), os.cpu_count()]
    with silenced():
        weights = find_model(str(run.model)).digest()
    key = value_digest([weights, asdict(options), {k: str(v) for k, v in task.items()}, data, machine])
    folder = run.path / SEARCHES / key[:8]
    with run.locked():
        if not (folder / "results.json").is_file():
            logger.info(f"Searching in {display_path(folder)}; the same command resumes if this is stopped")
            folder.mkdir(parents=True, exist_ok=True)
            keep_freed_memory()
            _Searcher(supernet, options, folder).run(score, run_digest(run.path))
        refresh_report(run.path)
    return read_json(folder / "results.json") | {"folder": str(folder), "model": str(folder / "model")}


def _load_supernet(run: RunFolder) -> Supernet:
    if not run.exists or run.config().objective.name != "supernet":
        raise InputError(f"{run} is not the folder of a run of the supernet recipe.")
    if not run.finished:
        command = f"etude train {shell_quote(display_path(run.config_file))}"
        raise InputError(f"The run in {run} is not finished. `{command}` resumes it.")
    summary = run.summary()
    best = summary.best_step if summary else None
    if best is None:
        raise InputError(f"{display_path(run.summary_file)} names no best_step.")
    checkpoint = run.checkpoints.at(best).verify(best)
    inputs = load_run_inputs(with_settings(run.config(), {"out": run.path}), {})
    supernet = inputs.build_objective(checkpoint.values()["progress"]["phase"])
    assert isinstance(supernet, Supernet)
    assign_weights(supernet, checkpoint.tensors("weights"))
    return supernet


@dataclass(frozen=True)
class HeldOutLoss:
    """Scores a shape by the supernet's loss, on the same batches for each. A teacher runs over them once."""

    supernet: Supernet
    name = "held-out loss"
    sign = -1  # lower is better

    def __post_init__(self) -> None:
        if not self.supernet.splits().valid:
            raise ConfigError("The run has no validation text to score sub-models on. Give --task a table.")

    @torch.no_grad()
    def __call__(self, shape: Shape) -> float:
        batches = self._batches
        terms = [self.supernet(replace(batch, shapes=[shape], last=False), {}).terms for batch in batches]
        return sum(
            term_weight(self.supernet, name)
            * sum(float(own[name]) for own in terms)
            / max(1, sum(batch.counts[name] for batch in batches))
            for name in terms[0]
        )

    @cached_property
    def _batches(self) -> list[SupernetBatch]:
        supernet, device = self.supernet, find_device("auto")
        materialize(supernet, device).eval()
        splits = supernet.splits()
        count = math.ceil(_SCORED_TOKENS / splits.tokens_per_example / len(splits.valid))
        size = rows_at_once(supernet.setup.seq_len, device)
        passages = []
        for source in splits.valid.values():
            passages += [source[at] for at in range(0, len(source), math.ceil(len(source) / count))]
        streams = [Stream(0).fork(index) for index in range(len(passages))]
        return [
            supernet.collate(passages[at : at + size], streams[at : at + size]).to(device)
            for at in range(0, len(passages), size)
        ]


@dataclass(frozen=True)
class FineTunedScore:
    """Scores a shape by a short `classify` run: its validation accuracy, or correlation for a number."""

    supernet: Supernet
    settings: Mapping[str, Any]
    name = "score after fine-tuning"
    sign = 1

    @property
    def recipe(self) -> Recipe:
        """The recipe of the short run, with the user's settings over its defaults."""
        return load_recipe("classify").with_overrides(merge(_FINE_TUNING, self.settings))

    def __call__(self, shape: Shape) -> float:
        with tempfile.TemporaryDirectory(prefix="etude-") as folder:
            model = Path(folder, "model")
            write_model(model, extract_sub_model(self.supernet.model, shape), self.supernet.tokenizer)
            recipe = self.recipe.with_overrides({"model.pretrained": model, "out": Path(folder, "run")})
            with silenced():
                metrics = train(recipe, TrainOptions(Signals())).metrics
        score = metrics.get("valid/accuracy", metrics.get("valid/pearson"))
        if score is None:
            raise ConfigError("The task's score comes from its validation rows, and data.valid=0 has none.")
        return score


class Journal:
    """Saves each measurement and score as it is made, so that a resumed search can replay them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = read_json(path) if path.is_file() else {"format": FORMAT}
        if self._entries.get("format") != FORMAT:
            raise InputError(f"{display_path(path)} was written by a later Etude. Upgrade to open it.")

    def __call__(self, key: str, work: Callable[[], Any]) -> Any:
        """Return the saved result for `key`, or else run `work` and save its result."""
        if key not in self._entries:
            self._entries[key] = work()
            write_json(self._path, self._entries)
        return self._entries[key]


class _Searcher:
    def __init__(self, supernet: Supernet, options: SearchOptions, folder: Path) -> None:
        self._supernet, self._options, self._folder = supernet, options, folder
        self._whole, self._journal = supernet.setup.architecture, Journal(folder / "journal.json")
        self._reference = self._load_reference()
        longest = min(self._whole.context, self._reference.architecture.context)
        self._length = options.length or min(_DEFAULT_LENGTH, longest)
        if self._length > longest:
            raise ConfigError(f"--length {options.length}, but the models read at most {longest} tokens.")

    def run(self, score: HeldOutLoss | FineTunedScore, run_hash: str) -> None:
        """Score the candidates, time the best ones, and write the winner and `results.json`."""
        options, journal, space = self._options, self._journal, self._supernet.space.coarsen(*_GRID)
        predictor, reference = self._fit_latency()
        allowed = shapes_within_budget(space, predictor, options.budget(reference), options.method)
        strategy = Strategy(options.method, options.candidates, options.generations, options.seed)
        generations = options.generations if options.method == "evolutionary" else 1
        total = min(len(allowed), options.candidates * generations)
        scores: dict[Shape, float] = {}

        def fitness(shape: Shape) -> float:
            scores[shape] = journal(f"score {shape}", lambda: score(shape))
            report_progress("Scoring sub-models", len(scores), total)
            return score.sign * scores[shape]

        tried = explore(space, allowed, strategy, fitness)
        ranked = sorted(tried, key=lambda shape: -tried[shape])
        rows = [
            {"shape": str(each), "score": scores[each], "predicted_milliseconds": float(predictor([each])[0])}
            for each in ranked
        ]
        winner = self._confirm(ranked, rows, reference)
        results = {
            "format": FORMAT,
            "run": run_hash,
            **rows[winner],
            "scored_by": score.name,
            "reference": self._supernet.options.teacher or "the whole supernet",
            "reference_milliseconds": reference,
            "budget_milliseconds": options.budget(reference),
            "length": self._length,
            "predictor_rmse": predictor.rmse,
            "predictor_relative_error": predictor.relative_error,
            "candidates": rows,
        }
        with atomic_folder(self._folder / "model") as folder:
            sub_model = extract_sub_model(self._supernet.model, ranked[winner])
            write_model(folder, sub_model, self._supernet.tokenizer)
            supernet = RunFolder(self._folder.parents[1]).model
            write_card(folder, Provenance.from_saved(str(supernet)).cut_to(ranked[winner]))
            keep_users_card(self._folder / "model", folder)
        write_json(self._folder / "results.json", results)

    def _fit_latency(self) -> tuple[LatencyPredictor, float]:
        """Fit a latency predictor, and return it with the reference's median time.

        Each shape is timed beside the reference and only their ratio counts, since the machine's speed
        varies.
        """
        space = self._supernet.space
        draws = (space.sample(Stream(0).fork("latency", index)) for index in range(_MEASURED_SHAPES))
        shapes, times = list(dict.fromkeys(draws)), []
        for shape in shapes:
            times.append(self._time(shape, "latency", rounds=1))
            report_progress("Measuring latency", len(times), len(shapes))
        reference = median(theirs for _, theirs in times)
        predictor = LatencyPredictor.fitted(shapes, [own * reference / theirs for own, theirs in times])
        logger.info(
            f"The reference takes {reference:.3g} ms. "
            f"Predictions are off by {predictor.relative_error:.1%} on held-out shapes"
        )
        return predictor, reference

    def _confirm(self, ranked: list[Shape], rows: list[dict[str, Any]], reference: float) -> int:
        """Time the best shapes until a few are truly within the budget, and return the first one's index."""
        within = []
        for index, (shape, row) in enumerate(zip(ranked, rows, strict=True)):
            own, theirs = self._time(shape, "finalist", _CONFIRMING_ROUNDS)
            # Under a speed-up only the ratio counts, so the time is put on the scale that the budget has.
            scaled = own if self._options.milliseconds else own * reference / theirs
            row |= {
                "milliseconds": scaled,
                "speedup": theirs / own,
                "within_budget": scaled <= self._options.budget(reference),
            }
            if row["within_budget"]:
                within.append(index)
            if len(within) == _FINALISTS:
                break
        if not within:
            fastest = max(rows, key=lambda row: row["speedup"])
            raise ConfigError(
                f"No candidate was within the budget when measured. "
                f"The fastest took {fastest['milliseconds']:.3g} ms, "
                f"a speed-up of {fastest['speedup']:.3g}. Allow more time, or more --candidates."
            )
        return within[0]

    def _time(self, shape: Shape, purpose: str, rounds: int) -> list[float]:
        def both() -> list[float]:
            models = [build_timing_model(self._whole, shape), self._reference]
            return milliseconds(models, self._length, rounds)

        return self._journal(f"{purpose} {shape}", both)

    def _load_reference(self) -> Network:
        if teacher := self._supernet.options.teacher:
            with silenced():
                return load_model(teacher, "cpu", headless=True).network
        return build_timing_model(self._whole, Shape.of(self._whole))
