"""Choosing the settings of a sweep's next trials: a whole grid in order, or else with Optuna."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, product
from typing import Any

from etude.config.search_space import Choices, Range, SearchSpace, count_combinations
from etude.runs.sweep_folder import DEFAULTS, SweepRecord, Trial
from etude.utils.rng import Stream

_DIGITS = 3  # of a number that is drawn, which is plenty, and can be typed again
_DRAWS_PER_TRIAL = 50  # before a sampler is taken to have nothing new to give


def draw_settings(record: SweepRecord, count: int, total: int, seed: int) -> list[dict[str, Any]]:
    """Return up to `count` settings that no trial has had yet, for a sweep of `total` trials.

    They depend on nothing but the record and the seed. The first round is spread evenly, and later ones are
    drawn by Optuna's TPE, near the best trials so far.
    """
    tried, grid_size = [trial.settings for trial in record.trials], count_combinations(record.space)
    with _quiet_optuna() as optuna:
        if grid_size is not None and total >= grid_size:
            candidates = _walk_grid(record.space)
        else:
            candidates = _sample(optuna, record, count, Stream(seed).fork("sweep", len(tried)).key % 2**32)
        return list(islice(_leave_out_repeats(candidates, tried), count))


def _leave_out_repeats(
    candidates: Iterator[dict[str, Any]], tried: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    for settings in candidates:
        if settings not in tried:
            tried.append(settings)
            yield settings


def _walk_grid(space: SearchSpace) -> Iterator[dict[str, Any]]:
    lists = [each.values for each in space.values() if isinstance(each, Choices)]
    return (dict(zip(space, values, strict=True)) for values in product(*lists))


def _sample(optuna: Any, record: SweepRecord, count: int, seed: int) -> Iterator[dict[str, Any]]:
    """Yield draws of a Sobol sequence or of TPE; then random ones, since in a small space those repeat."""
    samplers, trials = optuna.samplers, [trial for trial in record.trials if trial.name != DEFAULTS]
    distributions = {
        key: _to_distribution(optuna, values, bool(trials)) for key, values in record.space.items()
    }
    earlier = [_to_optuna(optuna, record, trial, distributions) for trial in trials]
    # With the constant liar, the trials of one round keep apart from each other.
    first = (
        samplers.TPESampler(seed=seed, constant_liar=True)
        if trials
        else samplers.QMCSampler(scramble=True, seed=seed)
    )
    for sampler, draws in ((first, 2 * count), (samplers.RandomSampler(seed), _DRAWS_PER_TRIAL * count)):
        study = optuna.create_study(sampler=sampler)
        study.add_trials(earlier)
        if not trials:  # the Sobol sampler learns of the keys from a trial that has ended
            study.tell(study.ask(distributions), state=optuna.trial.TrialState.PRUNED)
        for _ in range(draws):
            drawn = study.ask(distributions).params
            yield {key: _from_param(values, drawn[key]) for key, values in record.space.items()}


def _to_distribution(optuna: Any, values: Choices | Range, for_tpe: bool) -> Any:
    """Return a key's distribution. Choices go by their index, which only TPE can treat as having no order."""
    kinds = optuna.distributions
    if isinstance(values, Choices):
        indices = range(len(values.values))
        return kinds.CategoricalDistribution(indices) if for_tpe else kinds.IntDistribution(0, indices[-1])
    kind = kinds.IntDistribution if isinstance(values.low, int) else kinds.FloatDistribution
    return kind(values.low, values.high, log=values.log)


def _from_param(values: Choices | Range, param: Any) -> Any:
    if isinstance(values, Choices):
        return values.values[param]
    rounded = param if isinstance(param, int) else float(f"{param:.{_DIGITS}g}")
    return rounded if values.low <= rounded <= values.high else param


def _to_optuna(optuna: Any, record: SweepRecord, trial: Trial, distributions: Mapping[str, Any]) -> Any:
    """Describe a trial for TPE. One that diverged counts as pruned at once, so that its region is avoided."""
    params = {
        key: values.values.index(trial.settings[key]) if isinstance(values, Choices) else trial.settings[key]
        for key, values in record.space.items()
    }
    costs = [record.cost(score) for _, score in trial.scores]
    states, is_finished = optuna.trial.TrialState, trial.status == "finished"
    return optuna.trial.create_trial(
        state=states.COMPLETE if is_finished else states.PRUNED,
        value=costs[-1] if is_finished else None,
        params=params,
        distributions=distributions,
        intermediate_values=dict(enumerate(costs)),
    )


@contextmanager
def _quiet_optuna() -> Iterator[Any]:
    """Import Optuna, and keep its notes on each new study from the terminal."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)
