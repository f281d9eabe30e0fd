"""`eval.tasks`: scoring the live weights on tasks of `etude eval`, in whatever layout they are trained."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from etude.distributed.data_parallel import data_parallel, rank_zero_fails_first
from etude.distributed.parallelize import ParallelModel
from etude.evaluation.result import EvalResult
from etude.inference.model import Model
from etude.inference.precision import autocast_passes, without_overflow_checks
from etude.objectives.base import Calibrated
from etude.training.metrics import prefix_keys
from etude.training.state import TrainState
from etude.utils.logging import MessageHandler, log_to, logger, progress_to, report_progress, silenced
from etude.utils.metrics import TASKS
from etude.utils.summary import Spread, Summary

Result = TypeVar("Result")
TaskScorers = Mapping[str, Callable[[Model], EvalResult]]  # by name


class TaskEvaluator:
    """Runs a phase's `eval.tasks`. Every rank must make each call, and all get the same result.

    Nothing of it goes into a checkpoint, so a run is the same with any tasks or none.
    """

    def __init__(self, tasks: TaskScorers, model: ParallelModel, state: TrainState) -> None:
        self._tasks, self._model, self._state = tasks, model, state
        self._scores: dict[int, EvalResult] = {}  # by step: the latest, and that of the best model

    def evaluate(self) -> dict[str, float]:
        """Return the present step's metrics, as `eval/NAME/METRIC`."""
        progress, scores = self._state.progress, self._run_tasks()
        self._scores = {step: kept for step, kept in self._scores.items() if step == progress.best_step}
        self._scores[progress.step] = scores
        return dict(scores.metrics)

    def add_scores(self, summary: Summary) -> Summary:
        """Add to a finished run's summary the scores of its model, whose weights must be the live ones."""
        scores = self._scores.get(summary.best_step or 0) or self._run_tasks()
        metrics = {key: value for key, value in scores.metrics.items() if not key.endswith("_stderr")}
        return replace(
            summary, metrics=summary.metrics | metrics, spreads={**summary.spreads, **scores.spreads}
        )

    def _run_tasks(self) -> EvalResult:
        metrics, spreads = dict[str, float](), dict[str, Spread]()
        for name, task in self._tasks.items():
            with _reporting_as(name, only_progress=bool(self._scores)):
                result = call_with_live_model(task, self._model, self._state)
            metrics |= prefix_keys(f"{TASKS}/{name}", result.metrics)
            spreads |= prefix_keys(f"{TASKS}/{name}", _find_spreads(result))
        return EvalResult(metrics, spreads=spreads)


@torch.no_grad()
def call_with_live_model(
    function: Callable[[Model], Result], model: ParallelModel, state: TrainState
) -> Result:
    """Call a function with the weights in training as a `Model`, whose batches the ranks divide."""
    objective, context = state.objective, state.context
    if isinstance(objective, Calibrated):
        objective.apply_calibration()

    def call() -> Result:
        with ExitStack() as stack:
            stack.callback(objective.train)
            stack.enter_context(without_overflow_checks())  # a score that is not finite must not end the run
            for network in objective.networks().values():
                stack.enter_context(autocast_passes(network, state.scoring_dtype))
            return function(objective.eval().as_model())

    with (
        context.unwatched(),  # reading the data and fitting a probe may take any time
        rank_zero_fails_first(context),
        data_parallel(context, share_weights=context.shards_weights),
    ):
        return model.call(call)


def _find_spreads(result: EvalResult) -> dict[str, Spread]:
    parts = int(result.metrics.get("rows", len(result.predictions)))
    errors = {key: value for key, value in result.metrics.items() if key.endswith("_stderr")}
    return {key.removesuffix("_stderr"): Spread(value, parts) for key, value in errors.items() if value >= 0}


@contextmanager
def _reporting_as(name: str, only_progress: bool) -> Iterator[None]:
    """Report under a task's name. Its notes and warnings are the same each time, so once is enough."""
    outside, messages, warnings = copy_context(), list[str](), list[str]()
    with (
        silenced(),
        log_to(MessageHandler(messages.append, logging.INFO)),
        log_to(MessageHandler(warnings.append)),
        progress_to(partial(_show_progress, outside.run, name)),
    ):
        yield
    for message in () if only_progress else messages:
        (logger.warning if message in warnings else logger.info)(f"eval.tasks, {name}: {message}")


def _show_progress(run_outside: Callable[..., None], name: str, task: str, done: int, total: int) -> None:
    run_outside(report_progress, f"{task} ({name})", done, total)
