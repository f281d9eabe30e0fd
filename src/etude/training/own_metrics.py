"""`eval.metrics`: the user's own functions, as metrics of validation and of the test."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, SupportsFloat

from etude.config.arguments import describe_value
from etude.config.schema import EvalConfig
from etude.config.user_code import find_function
from etude.distributed.parallelize import ParallelModel
from etude.errors import ConfigError
from etude.objectives.base import Objective
from etude.training.eval_tasks import call_with_live_model
from etude.training.state import TrainState
from etude.utils.rng import preserve_global_random

_KEY = "eval.metrics"


class MetricFunction(NamedTuple):
    """A function of the user's, and which arguments it takes."""

    name: str
    function: Callable[..., Any]
    takes_rows: bool
    takes_model: bool

    def __call__(self, rows: Sequence[Mapping[str, Any]], model: Any = None) -> dict[str, float]:
        """Return its metrics by name. It gets a copy of the rows, since the run writes them out later."""
        arguments = [deepcopy(list(rows))] if self.takes_rows else []
        try:
            result = self.function(*arguments, **({"model": model} if self.takes_model else {}))
        except Exception as error:
            if self.takes_rows and rows:
                error.add_note(f"{_KEY}: {self.name} gets a list of dicts, each with {', '.join(rows[0])}.")
            raise
        values = result if isinstance(result, Mapping) else {self.name: result}
        for name, value in values.items():
            if not (isinstance(name, str) and name and "/" not in name):
                raise ConfigError(f"{_KEY}: {self.name} should name its metrics by strings without a slash.")
            if not isinstance(value, SupportsFloat) or any(size != 1 for size in getattr(value, "shape", ())):
                raise ConfigError(
                    f"{_KEY}: {self.name} should return a number or a mapping of numbers, "
                    f"but gave {describe_value(value)}."
                )
        return {name: float(value) for name, value in values.items()}


def find_metric_functions(config: EvalConfig) -> list[MetricFunction]:
    """Import the functions, and refuse one that cannot be called with the rows, the model or both."""
    if config.direction and not config.best_by:
        raise ConfigError("eval.direction says which way eval.best_by gets better, and that is not set.")
    functions = []
    for entry in config.metrics:
        name, function = entry.rpartition(":")[2], find_function(_KEY, entry)
        parameters = inspect.signature(function).parameters
        required = [key for key, each in parameters.items() if each.default is each.empty and key != "model"]
        takes_model = "model" in parameters
        if len(required) > 1 or not parameters or (required and next(iter(parameters)) == "model"):
            raise ConfigError(f"{_KEY}: define it as {name}(rows), {name}(model) or {name}(rows, model).")
        functions.append(MetricFunction(name, function, bool(required) or not takes_model, takes_model))
    return functions


def check_metric_functions(objective: Objective[Any, Any]) -> None:
    """Refuse a function of the predicted rows, if the objective predicts none."""
    config = objective.setup.config
    for each in find_metric_functions(config.eval):
        if each.takes_rows and not objective.predicts:
            raise ConfigError(
                f"{_KEY}: {each.name} takes the predicted rows, and {config.objective.name} has none. "
                f"Define it as {each.name}(model), and have it generate or score what it needs."
            )


class OwnMetrics:
    """Calls the functions of `eval.metrics`. Every rank must make each call, and all get rank 0's result."""

    def __init__(self, model: ParallelModel, state: TrainState) -> None:
        self._model, self._state = model, state
        self._functions = find_metric_functions(state.config.eval)

    def score(self, rows: Sequence[Mapping[str, Any]], taken: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics of a split with these predictions. `taken` are those that it has already."""
        metrics: dict[str, float] = {}
        for each in self._functions:
            with self._state.context.unwatched(), preserve_global_random():
                own = self._call(each, rows)
            if clashes := sorted(own.keys() & {*taken, *metrics}):
                raise ConfigError(f"{_KEY}: the run has a metric called {clashes[0]} already. Rename yours.")
            metrics |= own
        return self._state.context.broadcast(metrics) if self._functions else {}

    def _call(self, function: MetricFunction, rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        if not function.takes_model:
            return function(rows)
        return call_with_live_model(lambda model: function(rows, model), self._model, self._state)
