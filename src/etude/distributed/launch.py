"""Starting ranks and joining them in a process group: those that torchrun started, or local workers.

The ranks find each other through a store that earlier attempts may have left their keys in, so each attempt
begins with a rendezvous that gives it a prefix of its own.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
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
_JOIN_SECONDS = 1800
_POLL_SECONDS = 0.02
_GREETING_SECONDS = 10
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}  # or gloo would go by the host's name
_EXIT_SECONDS = 2
_RANK_ZERO_GRACE_SECONDS = 20  # it may be the user's own program, which should get an exception instead


class Rendezvous(NamedTuple):
    """What a rank has once all have found each other."""

    store: Any  # a part of it that is this attempt's alone
    links: dict[int, socket.socket]  # for the watchdog, by rank: to rank 0, or to all the others


@contextmanager
def join_torchrun(device_name: str) -> Iterator[DistributedContext]:
    """Join the other ranks that torchrun started, for the length of the block."""
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, size, address = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["MASTER_ADDR"]
    device, store = find_device(device_name, local_rank, local_size), _connect_to_torchrun()
    rendezvous = _join_rendezvous(store, rank, address) if rank else _host_rendezvous(store, size, address)
    with _init_process_group(device, rank, size, rendezvous, WatchdogPolicy()) as context:
        yield context


@contextmanager
def launch_local(
    size: int, device_name: str, worker_module: str, grouped: bool = False
) -> Iterator[DistributedContext]:
    """Become rank 0 of `size`, and start the others on this machine.

    They run `worker_module`, which calls `join_as_worker`. A rank alone gets a process group only if
    `grouped`.
    """
    device = find_device(device_name, 0, size)
    if size == 1 and not grouped:
        yield DistributedContext(device)
        return
    check_distributed()
    if interface := _LOOPBACK_INTERFACES.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    workers: dict[int, subprocess.Popen[bytes]] = {}

    def check_workers() -> None:
        for rank, worker in workers.items():
            if worker.poll() is not None:
                raise ProcessError(f"Rank {rank} {describe_exit(worker)} as it started.")

    with tempfile.TemporaryDirectory(prefix="etude-", ignore_cleanup_errors=True) as folder:
        path = str(Path(folder) / "store")
        try:
            for rank in range(1, size):
                spec = json.dumps({"rank": rank, "size": size, "device": device.type, "store": path})
                workers[rank] = start_child(worker_module, spec)
            policy = WatchdogPolicy(
                grace=_RANK_ZERO_GRACE_SECONDS,
                names_host=False,
                describe_death=lambda rank: describe_exit(workers[rank]),
                stop_others=partial(_stop_workers, workers, timeout=0),
            )
            rendezvous = _host_rendezvous(dist.FileStore(path, -1), size, LOOPBACK, check_workers)
            with _init_process_group(device, 0, size, rendezvous, policy) as context:
                yield context
        finally:
            _stop_workers(workers, timeout=0 if sys.exc_info()[0] else _EXIT_SECONDS)


@contextmanager
def join_as_worker(spec_json: str) -> Iterator[DistributedContext]:
    """Join the ranks of `launch_local`, which passed `spec_json` on this worker's command line."""
    spec = json.loads(spec_json)
    device = find_device(spec["device"], spec["rank"], spec["size"])
    rendezvous = _join_rendezvous(dist.FileStore(spec["store"], -1), spec["rank"], LOOPBACK)
    policy = WatchdogPolicy(names_host=False, prints_remote_failures=False)
    with _init_process_group(device, spec["rank"], spec["size"], rendezvous, policy) as context:
        yield context


@cache
def _connect_to_torchrun() -> Any:
    """Return torchrun's store. It is one for the life of the process, which may train several times."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent(os.getppid())
    return next(dist.rendezvous("env://"))[0]


@contextmanager
def _init_process_group(
    device: torch.device, rank: int, size: int, rendezvous: Rendezvous, policy: WatchdogPolicy
) -> Iterator[DistributedContext]:
    """Hold a process group and a watchdog for the block, and report a lost rank by its name."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    hook, heartbeat, store = sys.excepthook, Heartbeat(), rendezvous.store
    watchdog = Watchdog(rank, rendezvous.links, heartbeat, policy)
    try:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        with batch_scheduling():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=NO_TIME_LIMIT)
            group = dist.new_group(backend="gloo", timeout=NO_TIME_LIMIT)
            context = DistributedContext(device, rank, size, group, heartbeat)
            yield context
            context.agree_to_exit()
    except BaseException as error:
        if heartbeat.exiting:
            raise
        # A collective reports a lost peer as a RuntimeError, a moment before the watchdog knows which.
        failure = watchdog.wait_for_failure(4 * BEAT_SECONDS if isinstance(error, RuntimeError) else 0)
        if failure and not isinstance(error, InputError):
            named = heartbeat.error()
            named.local = watchdog.should_print
            raise named from None
        watchdog.report_own_failure(error)
        raise
    finally:
        if dist.is_initialized() and device.type == "cuda" and not heartbeat.exiting:
            dist.distributed_c10d._abort_process_group()  # NCCL would wait for collectives that cannot end
        if dist.is_initialized():
            dist.destroy_process_group()
        watchdog.close()
        sys.excepthook = hook


def start_child(
    module: str, argument: str, variables: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Run one of Etude's modules in a new process, with this one's id and `argument` on its command line."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}  # to find a user's objective
    command = [sys.executable, "-P", "-m", module, str(os.getpid()), argument]
    # In its own session, or on Windows its own group, it leaves Ctrl-C to this process.
    group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(
        command, env={**environment, **(variables or {})}, start_new_session=True, creationflags=group
    )


def describe_exit(worker: subprocess.Popen[bytes]) -> str:
    """Return how a process ended, as in "was killed by signal 9"."""
    with suppress(subprocess.TimeoutExpired):
        status = worker.wait(BEAT_SECONDS)
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return "died"


def _stop_workers(workers: dict[int, subprocess.Popen[bytes]], timeout: float) -> None:
    for worker in workers.values():
        with suppress(subprocess.TimeoutExpired):
            worker.wait(timeout)
        worker.kill()
    for worker in workers.values():
        worker.wait()


def _host_rendezvous(
    store: Any, size: int, address: str, check: Callable[[], None] = lambda: None
) -> Rendezvous:
    """As rank 0, answer each rank's latest hello with a port to connect to. `check` may raise."""
    attempt, deadline = secrets.token_hex(16), time.monotonic() + _JOIN_SECONDS
    links: dict[int, socket.socket] = {}
    answered = set()
    with _open_server(address, size) as server:
        server.settimeout(_POLL_SECONDS)
        while absent := [rank for rank in range(1, size) if rank not in links]:
            check()
            if time.monotonic() > deadline:
                raise ProcessError(f"Rank {absent[0]} did not join in {_JOIN_SECONDS // 60} minutes.")
            for key in (f"etude/hello/{rank}" for rank in absent):
                name = store.get(key).decode() if store.check([key]) else None
                if name and name not in answered:
                    answered.add(name)
                    store.set(f"etude/welcome/{name}", f"{attempt} {server.getsockname()[1]}")
            with suppress(TimeoutError):
                while len(links) < size - 1:
                    links |= _identify(server.accept()[0], attempt)
    return Rendezvous(dist.PrefixStore(attempt, store), links)


def _join_rendezvous(store: Any, rank: int, address: str) -> Rendezvous:
    """As any other rank, say hello through the store, and connect to the port that rank 0 names."""
    name = secrets.token_hex(16)
    store.set(f"etude/hello/{rank}", name)
    attempt, port = store.get(f"etude/welcome/{name}").decode().split()
    try:
        link = socket.create_connection((address, int(port)), timeout=60)
    except OSError as error:
        raise ProcessError(f"Rank {rank} cannot reach rank 0 at {address}, port {port}: {error}.") from None
    link.sendall(_greeting(attempt, rank))
    return Rendezvous(dist.PrefixStore(attempt, store), {0: link})


def _open_server(address: str, size: int) -> socket.socket:
    """Listen on loopback, or else on all interfaces: a machine may not know the address that others use."""
    if address == LOOPBACK:
        return socket.create_server((address, 0), backlog=size)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=both)


def _greeting(attempt: str, rank: int) -> bytes:
    return f"{attempt}{rank:08}".encode()


def _identify(link: socket.socket, attempt: str) -> dict[int, socket.socket]:
    """Return the link under its caller's rank, or nothing if the caller is no part of this attempt."""
    link.settimeout(_GREETING_SECONDS)
    with suppress(OSError, ValueError):
        greeting = link.recv(len(_greeting(attempt, 0)))
        rank = int(greeting[len(attempt) :])
        if greeting == _greeting(attempt, rank):
            return {rank: link}
    link.close()
    return {}
