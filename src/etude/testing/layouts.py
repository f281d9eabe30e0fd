"""Train under a parallel layout on real ranks, and compare the result with a single process's."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from etude.config.recipes import read_recipe
from etude.config.settings import Settings
from etude.distributed.environment import collect_garbage_rarely
from etude.distributed.launch import LOOPBACK
from etude.testing.comparing import (
    assert_same_bytes,
    assert_same_metrics,
    gradients,
    series,
    worst_relative_error,
)
from etude.testing.tiny import DROPOUT, ONE_GRADIENT, Case, train_quietly

_FSDP: Settings = {"parallel.shard": True}
_TENSOR: Settings = {"parallel.tensor": 2}
_EXPERT: Settings = {"model.experts": 4, "parallel.expert": 2}
# The world size and the settings of each layout. "replicas" is DDP, and "shards" is FSDP.
LAYOUTS: dict[str, tuple[int, Settings]] = {
    "replicas": (2, {}),
    "shards": (2, _FSDP),
    "tensor": (2, _TENSOR),
    "expert": (2, _EXPERT),
    "shards-tensor": (4, _FSDP | _TENSOR),
    "3-replicas": (3, {}),
    "3-shards": (3, _FSDP),
    "3-tensor": (3, {"parallel.tensor": 3, "model.hidden": 48, "model.heads": 6, "model.ffn": 50}),
    "3-expert": (3, {"parallel.expert": 3, "model.experts": 3}),
    "offload": (2, _FSDP | {"parallel.offload": True}),
    "replicas-tensor": (4, _TENSOR),
    "replicas-expert": (4, _EXPERT),
    "shards-expert": (4, _FSDP | _EXPERT | {"model.experts": 2}),
    "tensor-expert": (4, _TENSOR | _EXPERT),
    "shards-tensor-expert": (8, _FSDP | _TENSOR | _EXPERT | {"model.experts": 6}),
}
# No world size divides the vocabulary or the batch evenly, and one rank has to run a filler micro-batch.
_AWKWARD = {"tokenizer.vocab_size": 311, "train.batch_size": 7, "train.micro_batch_size": 3, "eval.every": 3}
_TIMEOUT_SECONDS = 1800
# Importing takes a new process longer than its runs do, so on Linux the ranks are forked from a server.
_PRELOADED = [__name__, "etude.distributed.fsdp", "etude.runs.sharded_checkpoint", "torch._dynamo"]
_PRELOADED += ["fsspec", "tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer"]


class LayoutCheck:
    """Collects runs of a layout and the checks on them. `run` trains them all on one set of ranks."""

    def __init__(self, layout: str, folder: Path) -> None:
        self._world_size, self._layout = LAYOUTS[layout]
        self._folder = folder
        self._runs: list[tuple[str, Settings, bool]] = []
        self._checks: list[Callable[[], None]] = []

    def expect_same_gradients(self, case: Case) -> None:
        """Expect one step's gradients and metrics, and the exported models, to equal a single process's."""
        run = self._add(case, "gradient", ONE_GRADIENT, publish=True)

        def check() -> None:
            alone = self._train_alone(run)
            assert worst_relative_error(gradients(run), gradients(alone)) < 1e-5, run
            assert_same_metrics(run, alone, 1e-5)
            for model in alone.glob("*/model.safetensors"):  # at a learning rate of zero, the initial weights
                assert model.read_bytes() == (run / model.relative_to(alone)).read_bytes(), run

        self._checks.append(check)

    def expect_same_losses(self, case: Case, optimizer: str = "adamw") -> None:
        """Expect the losses of 20 steps, with gradient clipping, to follow a single process's."""
        changes = {"train.steps": 20, "optim.name": optimizer, "optim.clip": 0.5, "eval.every": 10}
        run = self._add(case, optimizer, changes)

        def check() -> None:
            alone = self._train_alone(run)
            for key in ("train/loss", "valid/loss", "test/loss"):
                assert series(run, key) == pytest.approx(series(alone, key), abs=1e-4, rel=0), run

        self._checks.append(check)

    def expect_exact_resume(self, case: Case) -> None:
        """Expect a paused run with dropout and activation checkpointing to equal an uninterrupted one."""
        short = DROPOUT | {"train.steps": 5}
        recomputed = short | {"train.activation_checkpointing": True}
        whole = self._add(case, "whole", short)
        self._add(case, "paused", recomputed | {"train.stop_at": 2})
        paused = self._add(case, "paused", recomputed)
        self._checks.append(lambda: assert_same_bytes(paused, whole, exported=False))

    def run(self) -> None:
        """Train the runs, then make the checks."""
        assert self._checks
        train_distributed(self._world_size, self._runs)
        for check in self._checks:
            check()

    def _add(self, case: Case, name: str, changes: Settings, publish: bool = False) -> Path:
        out, awkward = self._folder / f"{case.name}-{name}", case._replace(common=case.common | _AWKWARD)
        self._runs.append((case.recipe, awkward.settings(out, self._layout | changes), publish))
        return out

    def _train_alone(self, out: Path) -> Path:
        recipe, settings, publish = next(run for run in self._runs if run[1]["out"] == out)
        whole = {key: value for key, value in settings.items() if not key.startswith("parallel.")}
        whole |= {"out": f"{out}-alone", "train.micro_batch_size": None}
        return train_quietly(recipe, whole, publish).folder


def train_distributed(world_size: int, runs: Sequence[tuple[Any, ...]]) -> None:
    """Call `train_quietly(*run)` for each run in turn, on ranks that are set up as torchrun's would be."""
    by_name = [(recipe, read_recipe(recipe, settings).typed, *rest) for recipe, settings, *rest in runs]
    store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    method = "forkserver" if sys.platform == "linux" else "spawn"
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(_PRELOADED)
    ranks = start_processes(_run_rank, (environment, by_name), world_size, join=False, start_method=method)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        while not ranks.join(_TIMEOUT_SECONDS, grace_period=1):
            assert time.monotonic() < deadline, "the ranks did not finish"
    finally:
        for process in ranks.processes:
            process.kill()


def _run_rank(rank: int, environment: Mapping[str, str], runs: Sequence[tuple[Any, ...]]) -> None:
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    collect_garbage_rarely()
    gc.freeze()  # or each collection would scan, and so copy, all that was imported before the fork
    torch.set_num_threads(1)
    for run in runs:
        train_quietly(*run)
