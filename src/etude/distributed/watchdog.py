"""Noticing that a process has died or hung, naming it, and stopping the others.

A collective that fails or waits cannot say whose fault that is, and under NCCL it may not fail at
all. So a thread in each process keeps a connection to the leader's, and sends a line of JSON over it
twice a second. The leader judges the others, and they judge the leader.

How far a process has come: what its work tells the monitor, and what it hears back.
"""

import json
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from etude.errors import EtudeError, ProcessError


class RecoverableError(EtudeError):
    """Its cause has been removed, so all the processes may start again from the last checkpoint."""


class _RecoverableProcessError(ProcessError, RecoverableError):
    """The same, as another process hears of it."""


@dataclass
class Heartbeat:
    timeout: float = 600.0  # seconds
    remedy: str = ""  # ends the report of a failure
    ticks: int = 0  # all processes pass the same points, so the one with the fewest holds up the others
    watched: bool = False  # whether the next tick is due within the timeout
    exiting: bool = False
    failure: str | None = None
    recoverable: bool = False  # whether that failure is

    def tick(self) -> None:
        if self.failure:
            raise self.error()
        self.ticks += 1

    def error(self) -> ProcessError:
        return (_RecoverableProcessError if self.recoverable else ProcessError)(self.failure)

    @contextmanager
    def watching(self, watched: bool = True) -> Iterator[None]:
        """With False, around work that may take any time."""
        before, self.watched = self.watched, watched
        try:
            yield
        finally:
            self.watched = before


BEAT_SECONDS = 0.5


@dataclass
class _Peer:
    rank: int
    status: dict[str, Any] = field(default_factory=dict)
    silent_for: float = 0.0
    still_for: float = 0.0
    unread: bytes = b""

    def hear(self, status: dict[str, Any]) -> None:
        if any(status.get(key) != self.status.get(key) for key in ("ticks", "watched")):
            self.still_for = 0
        self.status, self.silent_for = status, 0

    def __str__(self) -> str:
        host = self.status.get("host")
        return f"Process {self.rank}" + (f" on {host}" if host else "")


@dataclass(frozen=True)
class WatchdogPolicy:
    """What depends on who started the processes."""

    grace: float = 3.0  # seconds for the work to unwind after a failure, before the process is ended
    names_host: bool = True
    repeats_others: bool = True  # whether to print a failure that another process found
    how_it_died: Callable[[int], str] = lambda rank: "died"
    stop_others: Callable[[], None] = lambda: None


class Watchdog:
    def __init__(
        self, rank: int, links: Mapping[int, socket.socket], heartbeat: Heartbeat, manner: WatchdogPolicy
    ) -> None:
        self._heartbeat, self._manner, self._own = heartbeat, manner, _Peer(rank)
        self._peers = {link: _Peer(other) for other, link in links.items()}
        self._host = socket.gethostname() if manner.names_host else None
        self._worker = threading.get_ident()
        self._failed, self._closed = threading.Event(), threading.Event()
        self.speaks = True  # whether the failure is this process's to print
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self._thread.start()

    def failure(self, patience: float) -> str | None:
        self._failed.wait(patience)
        return self._heartbeat.failure

    def confess(self, error: BaseException) -> None:
        """Tell the others why this process is leaving."""
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        self._fail(
            f"{self._own} failed: {reason or type(error).__name__}.", isinstance(error, RecoverableError)
        )

    def close(self) -> None:
        self._closed.set()
        for link in self._peers:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RD)  # wakes the thread
        self._thread.join()
        for link in self._peers:
            link.close()

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            for link in self._peers:
                link.setblocking(False)
                selector.register(link, selectors.EVENT_READ)
            last_beat = time.monotonic() - BEAT_SECONDS
            while not (self._heartbeat.exiting or self._failed.is_set() or self._closed.is_set()):
                if (now := time.monotonic()) - last_beat >= BEAT_SECONDS:
                    self._beat(min(now - last_beat, 4 * BEAT_SECONDS))  # all may have been suspended
                    last_beat = now
                if not self._peers:  # Windows refuses to select among no sockets
                    self._closed.wait(BEAT_SECONDS)
                    continue
                ready = {key.fileobj for key, _ in selector.select(BEAT_SECONDS)}
                for link in filter(ready.__contains__, self._peers):
                    self._listen(link)
        if self._failed.is_set() and not self._closed.wait(self._manner.grace):
            if self.speaks:
                with suppress(OSError):
                    # It may quote the data, which must not drive the terminal.
                    lines = (repr(line)[1:-1] for line in f"Error: {self._heartbeat.failure}".split("\n"))
                    print("\n".join(lines), file=sys.stderr, flush=True)
            os._exit(1)  # nothing else ends a wait for a process that will never answer

    def _beat(self, seconds: float) -> None:
        self._own.hear(self._status())
        self._send({"host": self._host} if self._own.rank == 0 else self._own.status)
        everyone, timeout = [self._own, *self._peers.values()], self._heartbeat.timeout
        for peer in everyone:
            peer.silent_for, peer.still_for = peer.silent_for + seconds, peer.still_for + seconds
        advice = "If it was only slow, raise parallel.timeout_minutes."
        for peer in self._peers.values():
            # The leader is silent until the last process has joined.
            if peer.status and peer.silent_for > timeout + 2 * BEAT_SECONDS:
                self._fail(f"{peer} has not answered for {timeout:.0f} seconds. {advice}")
        if self._own.rank == 0 and all("ticks" in peer.status for peer in everyone):
            last = min(map(_standing, everyone))
            behind = [peer for peer in everyone if _standing(peer) == last]
            # One that is silent may be further on than it said, and is soon named for its silence.
            heard = all(peer.silent_for <= 4 * BEAT_SECONDS for peer in self._peers.values())
            if heard and all(peer.status["watched"] and peer.still_for > timeout for peer in behind):
                names = ", or ".join(f"{peer} (in {peer.status['place']})" for peer in behind[:4])
                names += f", or one of {len(behind) - 4} more," * (len(behind) > 4)
                self._fail(f"{names} has been stuck for {timeout:.0f} seconds. {advice}")

    def _status(self) -> dict[str, Any]:
        code = (frame := sys._current_frames()[self._worker]).f_code
        path = PurePath(code.co_filename)
        return {
            "host": self._host,
            "ticks": self._heartbeat.ticks,
            "watched": self._heartbeat.watched,
            "waiting": "/torch/distributed/" in path.as_posix(),
            "place": f"{code.co_name}, {path.name} line {frame.f_lineno}",
        }

    def _listen(self, link: socket.socket) -> None:
        peer, data = self._peers[link], b""
        with suppress(OSError):
            data = link.recv(2**16)
        if not data and not (self._heartbeat.exiting or self._closed.is_set() or self._failed.is_set()):
            self._fail(f"{peer} {self._manner.how_it_died(peer.rank)}.")
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # cut short, when its reader had stopped reading
                message = json.loads(line)
                if "failure" not in message:
                    peer.hear(message)
                elif not self._failed.is_set():
                    self.speaks = self._manner.repeats_others
                    self._fail(message["failure"], message["recoverable"])

    def _fail(self, failure: str, recoverable: bool = False) -> None:
        if not self._failed.is_set():
            self._heartbeat.recoverable = recoverable  # first, since the work watches for the other
            self._heartbeat.failure = failure + self._heartbeat.remedy
            self._failed.set()
            self._send({"failure": failure, "recoverable": recoverable})
            self._manner.stop_others()

    def _send(self, message: Mapping[str, Any]) -> None:
        for link in self._peers:
            with suppress(OSError):
                link.send(json.dumps(message).encode() + b"\n")


def _standing(peer: _Peer) -> tuple[int, bool]:
    """Between two ticks, one that waits in a collective is ahead of one that has not reached it."""
    return peer.status["ticks"], peer.status["waiting"]
