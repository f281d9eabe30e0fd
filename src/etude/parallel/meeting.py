"""How processes find each other, through a store that earlier attempts may have left their keys in."""

import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from etude.errors import ProcessError

LOOPBACK = "127.0.0.1"
_MOST_SECONDS = 1800
_POLL_SECONDS = 0.02
_GREETING_SECONDS = 10


class Meeting(NamedTuple):
    store: Any  # a part of it that is this attempt's alone
    links: dict[int, socket.socket]  # for the monitor, by rank: to the leader, or to all the others


def host(store: Any, size: int, address: str, check: Callable[[], None] = lambda: None) -> Meeting:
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
    return Meeting(dist.PrefixStore(attempt, store), links)


def attend(store: Any, rank: int, address: str) -> Meeting:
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
    return Meeting(dist.PrefixStore(attempt, store), {0: link})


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
