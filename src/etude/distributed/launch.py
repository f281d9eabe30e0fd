"""Bringing processes together: those torchrun started, or local ones that the first starts itself.

How processes find each other, through a store that earlier attempts may have left their keys in.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from etude.distributed.context import NO_TIME_LIMIT, DistributedContext
from etude.distributed.device import batch_scheduling, check_distributed, find_device
from etude.distributed.environment import die_with_parent
from etude.distributed.watchdog import BEAT_SECONDS, Heartbeat, Watchdog, WatchdogPolicy
from etude.errors import InputError, ProcessError

LOOPBACK = "127.0.0.1"
_MOST_SECONDS = 1800
_POLL_SECONDS = 0.02
_GREETING_SECONDS = 10


class Rendezvous(NamedTuple):
    store: Any  # a part of it that is this attempt's alone
    links: dict[int, socket.socket]  # for the monitor, by rank: to the leader, or to all the others


def host(store: Any, size: int, address: str, check: Callable[[], None] = lambda: None) -> Rendezvous:
    """The leader answers each one's latest hello with a port to connect to. `check` may raise."""
    attempt, deadline = secrets.token_hex(16), time.monotonic() + _MOST_SECONDS
    links: dict[int, socket.socket] = {}
    answered = set()
    with _listening(address, size) as server:
        server.settimeout(_POLL_SECONDS)
        while absent := [rank for rank in range(1, size) if rank not in links]:
            check()
            if time.monotonic() > deadline:
                raise ProcessError(f"Process {absent[0]} did not join in {_MOST_SECONDS // 60} minutes.")
            for key in (f"etude/hello/{rank}" for rank in absent):
                if store.check([key]) and (name := store.get(key).decode()) not in answered:
                    answered.add(name)
                    store.set(f"etude/welcome/{name}", f"{attempt} {server.getsockname()[1]}")
            with suppress(TimeoutError):
                while len(links) < size - 1:
                    links |= _greeted(server.accept()[0], attempt)
    return Rendezvous(dist.PrefixStore(attempt, store), links)


def attend(store: Any, rank: int, address: str) -> Rendezvous:
    name = secrets.token_hex(16)
    store.set(f"etude/hello/{rank}", name)
    attempt, port = store.get(f"etude/welcome/{name}").decode().split()
    try:
        link = socket.create_connection((address, int(port)), timeout=60)
    except OSError as error:
        raise ProcessError(
            f"Process {rank} cannot reach process 0 at {address}, port {port}: {error}."
        ) from None
    link.sendall(_greeting(attempt, rank))
    return Rendezvous(dist.PrefixStore(attempt, store), {0: link})


def _listening(address: str, size: int) -> socket.socket:
    """A machine may know itself by another address than the others know it by."""
    if address == LOOPBACK:
        return socket.create_server((address, 0), backlog=size)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=both)


def _greeting(attempt: str, rank: int) -> bytes:
    return f"{attempt}{rank:08}".encode()


def _greeted(link: socket.socket, attempt: str) -> dict[int, socket.socket]:
    """Nothing, if the caller is no part of this attempt."""
    link.settimeout(_GREETING_SECONDS)
    with suppress(OSError, ValueError):
        greeting = link.recv(len(_greeting(attempt, 0)))
        if greeting == _greeting(attempt, rank := int(greeting[len(attempt) :])):
            return {rank: link}
    link.close()
    return {}


_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}  # or gloo would go by the host's name
_EXIT_SECONDS = 2
_LEADERS_GRACE_SECONDS = 20  # it may be the user's own program, which should get an exception instead


@contextmanager
def join_torchrun(device_name: str) -> Iterator[DistributedContext]:
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, size, address = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["MASTER_ADDR"]
    device, store = find_device(device_name, local_rank, local_size), _torchrun_store()
    meeting = attend(store, rank, address) if rank else host(store, size, address)
    with _joined(device, rank, size, meeting, WatchdogPolicy()) as world:
        yield world


@contextmanager
def launch_local(
    size: int, device_name: str, worker_module: str, grouped: bool = False
) -> Iterator[DistributedContext]:
    """Lead `size` processes. The others run `worker_module`, which calls `join_as_worker`.

    A process alone gets a process group only if `grouped`.
    """
    device = find_device(device_name, 0, size)
    if size == 1 and not grouped:
        yield DistributedContext(device)
        return
    check_distributed()
    if interface := _LOOPBACK_INTERFACES.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # to find a user's objective
    workers: dict[int, subprocess.Popen[bytes]] = {}

    def check_workers() -> None:
        for rank, worker in workers.items():
            if worker.poll() is not None:
                raise ProcessError(f"Process {rank} {_ending(worker)} as it started.")

    with tempfile.TemporaryDirectory(prefix="etude-", ignore_cleanup_errors=True) as folder:
        path = str(Path(folder) / "store")
        try:
            for rank in range(1, size):
                place = json.dumps({"rank": rank, "size": size, "device": device.type, "store": path})
                command = [sys.executable, "-P", "-m", worker_module, str(os.getpid()), place]
                # In their own session, or on Windows their own group, workers leave Ctrl-C to the leader.
                group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
                workers[rank] = subprocess.Popen(
                    command, env=environment, start_new_session=True, creationflags=group
                )
            manner = WatchdogPolicy(
                grace=_LEADERS_GRACE_SECONDS,
                names_host=False,
                how_it_died=lambda rank: _ending(workers[rank]),
                stop_others=partial(_end, workers, patience=0),
            )
            meeting = host(dist.FileStore(path, -1), size, LOOPBACK, check_workers)
            with _joined(device, 0, size, meeting, manner) as world:
                yield world
        finally:
            _end(workers, patience=0 if sys.exc_info()[0] else _EXIT_SECONDS)


@contextmanager
def join_as_worker(place_json: str) -> Iterator[DistributedContext]:
    place = json.loads(place_json)
    device = find_device(place["device"], place["rank"], place["size"])
    meeting = attend(dist.FileStore(place["store"], -1), place["rank"], LOOPBACK)
    manner = WatchdogPolicy(names_host=False, repeats_others=False)
    with _joined(device, place["rank"], place["size"], meeting, manner) as world:
        yield world


@cache
def _torchrun_store() -> Any:
    """One for the life of the process, which may train several times."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent(os.getppid())
    return next(dist.rendezvous("env://"))[0]


@contextmanager
def _joined(
    device: torch.device, rank: int, size: int, meeting: Rendezvous, manner: WatchdogPolicy
) -> Iterator[DistributedContext]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    hook, heartbeat = sys.excepthook, Heartbeat()
    monitor = Watchdog(rank, meeting.links, heartbeat, manner)
    try:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        with batch_scheduling():
            dist.init_process_group(
                backend, store=meeting.store, rank=rank, world_size=size, timeout=NO_TIME_LIMIT
            )
            world = DistributedContext(
                device, rank, size, dist.new_group(backend="gloo", timeout=NO_TIME_LIMIT), heartbeat
            )
            yield world
            world.agree_to_exit()
    except BaseException as error:
        if heartbeat.exiting:
            raise
        # A collective reports a lost peer as a RuntimeError, a moment before the monitor knows which.
        failure = monitor.failure(patience=4 * BEAT_SECONDS * isinstance(error, RuntimeError))
        if failure and not isinstance(error, InputError):
            named = heartbeat.error()
            named.local = monitor.speaks
            raise named from None
        monitor.confess(error)
        raise
    finally:
        if dist.is_initialized() and device.type == "cuda" and not heartbeat.exiting:
            dist.distributed_c10d._abort_process_group()  # NCCL would wait for collectives that cannot end
        if dist.is_initialized():
            dist.destroy_process_group()
        monitor.close()
        sys.excepthook = hook


def _ending(worker: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        status = worker.wait(BEAT_SECONDS)
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return "died"


def _end(workers: dict[int, subprocess.Popen[bytes]], patience: float) -> None:
    for worker in workers.values():
        with suppress(subprocess.TimeoutExpired):
            worker.wait(patience)
        worker.kill()
    for worker in workers.values():
        worker.wait()
