"""Training in several processes that stand as torchrun's would.

Importing PyTorch takes each new process longer than its tiny runs do. So on Linux they are forked from
one that has imported everything, and that serves for as long as the tests last.
"""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from etude import api
from etude.config.keys import Settings
from etude.parallel.environment import collect_garbage_rarely
from etude.parallel.meeting import LOOPBACK
from etude.workflows.recipes import recipe_with

Runs = Sequence[tuple[str, Settings]]

_MOST_SECONDS = 1800
_IMPORTED_ONCE = [
    __name__,
    "etude.workflows.train",
    "etude.parallel.splitting",
    "etude.engine.shard_files",
    "torch._dynamo",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
]


def train_together(processes: int, runs: Runs) -> None:
    """Each recipe with its settings in turn, in one set of processes."""
    by_name = [(recipe, recipe_with(recipe, settings).typed) for recipe, settings in runs]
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
