"""Bringing processes together: those torchrun started, or local ones that the first starts itself."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from etude.errors import EtudeError
from etude.parallel.device import find_device
from etude.parallel.environment import die_with_parent
from etude.parallel.world import World

_NO_TIME_LIMIT = timedelta(days=20)
_EXIT_SECONDS = 2


@contextmanager
def torchrun_world(device_name: str) -> Iterator[World]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent(os.getppid())
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = find_device(device_name, local_rank, local_size)
    with _joined(device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None) as world:
        yield world


@contextmanager
def local_world(size: int, device_name: str, worker_module: str) -> Iterator[World]:
    """Lead `size` processes. The others run `worker_module`, which calls `worker_world`."""
    device = find_device(device_name, 0, size)
    if size == 1:
        yield World(device)
        return
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # to find a user's objective
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="etude-") as folder:
        meeting = str(Path(folder) / "store")
        try:
            for rank in range(1, size):
                place = json.dumps({"rank": rank, "size": size, "device": device.type, "meeting": meeting})
                command = [sys.executable, "-P", "-m", worker_module, str(os.getpid()), place]
                # In their own session, workers leave Ctrl-C to the leader.
                workers.append(subprocess.Popen(command, env=environment, start_new_session=True))
            store = dist.FileStore(meeting, -1)
            while not store.check([f"ready-{rank}" for rank in range(1, size)]):
                _raise_if_one_died(workers, patience=0.02)
            with _joined(device, 0, size, store) as world:
                try:
                    yield world
                except RuntimeError:  # how a collective reports that its peer is gone
                    _raise_if_one_died(workers, patience=_EXIT_SECONDS)
                    raise
                except BaseException:
                    _end(workers, patience=0)
                    raise
        finally:
            _end(workers, patience=0 if sys.exc_info()[0] else _EXIT_SECONDS)


@contextmanager
def worker_world(place_json: str) -> Iterator[World]:
    place = json.loads(place_json)
    store = dist.FileStore(place["meeting"], -1)
    store.set(f"ready-{place['rank']}", "")
    device = find_device(place["device"], place["rank"], place["size"])
    with _joined(device, place["rank"], place["size"], store) as world:
        yield world


@contextmanager
def _joined(device: torch.device, rank: int, size: int, store: Any) -> Iterator[World]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    hook = sys.excepthook
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )
    try:
        host, patient = dist.new_group(backend="gloo"), dist.new_group(backend="gloo", timeout=_NO_TIME_LIMIT)
        yield World(device, rank, size, host, patient)
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def _raise_if_one_died(workers: list[subprocess.Popen[bytes]], patience: float) -> None:
    time.sleep(patience)
    for rank, worker in enumerate(workers, start=1):
        if status := worker.poll():
            how = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
            raise EtudeError(f"Process {rank} {how}. The same command continues from the last checkpoint.")


def _end(workers: list[subprocess.Popen[bytes]], patience: float) -> None:
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(patience)
        worker.kill()
        worker.wait()
