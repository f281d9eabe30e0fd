"""The user's own code, called from the loop."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import PrivateAttr

from etude.config.fields import Section
from etude.config.schema import Config
from etude.config.settings import build_section
from etude.config.user_code import find_class
from etude.distributed.context import DistributedContext
from etude.errors import ConfigError
from etude.model.networks import Network
from etude.training.state import TrainState
from etude.utils.dtensor import global_norms, local_shards
from etude.utils.logging import logger
from etude.utils.metric_logger import MetricLogger


class Run:
    """The run in progress, as a callback sees it."""

    def __init__(
        self,
        state: TrainState,
        steps: int,
        folder: Path,
        world: DistributedContext,
        loggers: Sequence[MetricLogger],
    ) -> None:
        self._state, self._loggers = state, loggers
        self.steps, self.folder = steps, folder
        self.is_rank_zero = world.is_rank_zero  # only the process that leads should write files
        self._figures: dict[str, float] = {}
        self._saves = self._finishes = False

    @property
    def step(self) -> int:
        return self._state.progress.step

    @property
    def tokens(self) -> int:
        return self._state.progress.tokens

    @property
    def config(self) -> Config:
        return self._state.objective.setup.config

    @property
    def network(self) -> Network:
        """To be read and not changed: a checkpoint may be on its way to the disk."""
        return self._state.objective.networks()["model"]

    @torch.no_grad()
    def weight_norms(self) -> dict[str, float]:
        """Of the network's whole tensors, however they are split. Every process must call this."""
        names, weights = zip(*self.network.named_parameters(), strict=True)
        return dict(
            zip(names, torch.stack(list(global_norms(local_shards(weights), weights))).tolist(), strict=True)
        )

    def log(self, **figures: float) -> None:
        """They go wherever the metrics go, the report included, as `callbacks/NAME`."""
        self._figures |= {f"callbacks/{name}": float(value) for name, value in figures.items()}

    def warn(self, message: str) -> None:
        logger.warning(message)

    def save(self) -> None:
        """Write a checkpoint at this step."""
        self._saves = True

    def finish(self) -> None:
        """Make this step the last of the run, or of its phase."""
        self._finishes = True


class Callback(Section):
    """Its fields are its options. Every process calls its methods, with the same figures."""

    _state: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def state(self) -> dict[str, Any]:
        """What it remembers, as JSON would hold it. Checkpoints keep it."""
        return self._state

    def after_step(self, run: Run, figures: Mapping[str, float]) -> None:
        """`figures` has `loss`, `grad_norm` and the objective's own."""

    def after_validation(self, run: Run, figures: Mapping[str, float]) -> None: ...

    def after_finish(self, run: Run, figures: Mapping[str, float]) -> None:
        """`model/` has been written, and `figures` has its `valid/` and `test/` ones."""


def find_callback_objects(entries: Any) -> list[Callback]:
    return [
        each
        for each in (entries if isinstance(entries, list | tuple) else [entries])
        if isinstance(each, Callback)
    ]


def build_callbacks(config: Config, given: Sequence[Callback] = ()) -> list[Callback]:
    """An entry that was made from one of the `given` is that very object."""
    callbacks, unused = [], list(given)
    for entry in config.callbacks:
        kind = find_class("callbacks", entry.name, Callback)
        built = build_section(kind, entry.model_extra or {}, f"callbacks: {kind.__name__}.")
        same = [each for each in unused if type(each) is kind and each.model_dump() == built.model_dump()]
        callbacks.append(unused.pop(unused.index(same[0])) if same else built)
    return callbacks


class Callbacks:
    def __init__(self, members: Sequence[Callback], run: Run, world: DistributedContext) -> None:
        self._members, self._run, self._world = members, run, world
        names = [type(member).__name__ for member in members]
        for index, (name, member) in enumerate(zip(names, members, strict=True)):
            key = name + "'" * names[:index].count(name)
            member._state = run._state.progress.callbacks.setdefault(key, {})

    def call(self, method: str, figures: Mapping[str, float]) -> None:
        """What one process asks for holds for all."""
        run = self._run
        for member in self._members:
            with self._world.pulse.watching(False):
                getattr(member, method)(run, dict(figures))
            if method != "after_step" or run.step.bit_count() == 1:  # a state may grow with every step
                _check_state(member)
        if self._members:
            run._saves, run._finishes = map(bool, self._world.all_reduce_numbers([run._saves, run._finishes]))
            run._state.progress.cut_short |= run._finishes

    def end_step(self) -> bool:
        """Record what they logged in it. Whether one asked for a checkpoint."""
        run = self._run
        figures, saves, run._figures, run._saves = run._figures, run._saves, {}, False
        if figures:
            for each in run._loggers:
                each.log_metrics(run.step, figures)
        return saves


def _check_state(callback: Callback) -> None:
    """Now, and not when a resumed run finds a list for its tuple, or a string for its numeric key."""
    try:
        back = json.loads(json.dumps(callback.state))
        if back != callback.state and repr(back) != repr(callback.state):  # a NaN equals nothing
            raise ValueError("JSON would change it")
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"callbacks: the state of {type(callback).__name__} cannot be saved: {error}. "
            "Keep plain numbers, strings, lists, and mappings with string keys in it."
        ) from None
