"""Training under a layout, on real processes, beside one process alone.

Training in several processes that stand as torchrun's would.

Importing PyTorch takes each new process longer than its tiny runs do. So on Linux they are forked from
one that has imported everything, and that serves for as long as the tests last.
"""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from etude import api
from etude.config.recipes import read_recipe
from etude.config.settings import Settings
from etude.distributed.environment import collect_garbage_rarely
from etude.distributed.launch import LOOPBACK
from etude.testing.comparing import (
    DROPOUT,
    ONE_GRADIENT,
    assert_same_bytes,
    assert_same_figures,
    gradients,
    series,
    worst_relative_error,
)

Runs = Sequence[tuple[str, Settings]]

_MOST_SECONDS = 1800
_IMPORTED_ONCE = [
    __name__,
    "etude.workflows.train",
    "etude.distributed.fsdp",
    "etude.runs.sharded_checkpoint",
    "torch._dynamo",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
]


def train_together(processes: int, runs: Runs) -> None:
    """Each recipe with its settings in turn, in one set of processes."""
    by_name = [(recipe, read_recipe(recipe, settings).typed) for recipe, settings in runs]
    store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
    }
    if forks := sys.platform == "linux":
        multiprocessing.set_forkserver_preload(_IMPORTED_ONCE)
    started = start_processes(
        _train, (environment, by_name), processes, join=False, start_method="forkserver" if forks else "spawn"
    )
    deadline = time.monotonic() + _MOST_SECONDS
    try:
        while not started.join(_MOST_SECONDS, grace_period=1):
            assert time.monotonic() < deadline, "the processes did not finish"
    finally:
        for process in started.processes:
            process.kill()


def _train(rank: int, environment: Mapping[str, str], runs: Runs) -> None:
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    collect_garbage_rarely()
    gc.freeze()  # or each collection would scan, and so copy, all that was imported before the fork
    torch.set_num_threads(1)
    for recipe, settings in runs:
        api.train(recipe, quiet=True, **settings)


_SHARD: Settings = {"parallel.shard": True}
_TENSOR: Settings = {"parallel.tensor": 2}
_EXPERT: Settings = {"model.experts": 4, "parallel.expert": 2}
# The processes and the settings of each.
LAYOUTS: dict[str, tuple[int, Settings]] = {
    "replicas": (2, {}),
    "shards": (2, _SHARD),
    "tensor": (2, _TENSOR),
    "expert": (2, _EXPERT),
    "shards-tensor": (4, _SHARD | _TENSOR),
    "3-replicas": (3, {}),
    "3-shards": (3, _SHARD),
    "3-tensor": (3, {"parallel.tensor": 3, "model.hidden": 48, "model.heads": 6, "model.ffn": 50}),
    "3-expert": (3, {"parallel.expert": 3, "model.experts": 3}),
    "offload": (2, _SHARD | {"parallel.offload": True}),
    "replicas-tensor": (4, _TENSOR),
    "replicas-expert": (4, _EXPERT),
    "shards-expert": (4, _SHARD | _EXPERT | {"model.experts": 2}),
    "tensor-expert": (4, _TENSOR | _EXPERT),
    "shards-tensor-expert": (8, _SHARD | _TENSOR | _EXPERT | {"model.experts": 6}),
}
# Nothing divides the vocabulary or the batch, and one process runs filler.
_AWKWARD = {"tokenizer.vocab_size": 311, "train.batch_size": 7, "train.micro_batch_size": 3, "eval.every": 3}


class Case(NamedTuple):
    name: str
    recipe: str
    common: Settings  # which a test may change
    own: Settings  # which only its explicit changes do
    prepared: Callable[[Settings], Settings]  # has the last word, and makes what the run needs

    def settings(self, out: Path, changes: Mapping[str, Any]) -> Settings:
        return self.prepared({**self.common, **self.own, "out": out, **changes})


class Trial:
    """Runs that wait to be trained together, since processes are slow to start, and what must then hold."""

    def __init__(self, layout: str, folder: Path) -> None:
        self._processes, self._layout = LAYOUTS[layout]
        self._folder = folder
        self._runs: list[tuple[str, Settings]] = []
        self._checks: list[Callable[[], None]] = []

    def expect_same_gradients(self, case: Case) -> None:
        run = self._add(case, "gradient", ONE_GRADIENT)

        def check() -> None:
            alone = self._alone(run)
            assert worst_relative_error(gradients(run), gradients(alone)) < 1e-5, run
            assert_same_figures(run, alone, 1e-5)
            for model in alone.glob("*/model.safetensors"):  # at a rate of zero, the starting weights
                assert model.read_bytes() == (run / model.relative_to(alone)).read_bytes(), run

        self._checks.append(check)

    def expect_same_losses(self, case: Case, optimizer: str = "adamw") -> None:
        changes = {"train.steps": 20, "optim.name": optimizer, "optim.clip": 0.5, "eval.every": 10}
        run = self._add(case, optimizer, changes)

        def check() -> None:
            alone = self._alone(run)
            for key in ("train/loss", "valid/loss", "test/loss"):
                assert series(run, key) == pytest.approx(series(alone, key), abs=1e-4, rel=0), run

        self._checks.append(check)

    def expect_exact_resume(self, case: Case) -> None:
        """With dropout, and with recomputation in the run that pauses."""
        short = DROPOUT | {"train.steps": 5}
        recomputed = short | {"train.activation_checkpointing": True}
        whole = self._add(case, "whole", short)
        self._add(case, "paused", recomputed | {"train.stop_at": 2})
        paused = self._add(case, "paused", recomputed)
        self._checks.append(lambda: assert_same_bytes(paused, whole))

    def run(self) -> None:
        assert self._checks
        train_together(self._processes, self._runs)
        for check in self._checks:
            check()

    def _add(self, case: Case, name: str, changes: Settings) -> Path:
        out, awkward = self._folder / f"{case.name}-{name}", case._replace(common=case.common | _AWKWARD)
        self._runs.append((case.recipe, awkward.settings(out, self._layout | changes)))
        return out

    def _alone(self, out: Path) -> Path:
        recipe, settings = next(run for run in self._runs if run[1]["out"] == out)
        whole = {key: value for key, value in settings.items() if not key.startswith("parallel.")}
        whole |= {"out": f"{out}-alone", "train.micro_batch_size": None}
        return api.train(recipe, quiet=True, **whole).folder
