"""The watchdog: it notices that a rank has died or hung, names it, and stops the others.

A collective that fails or waits cannot say whose fault that is, and under NCCL it may not fail at all. So a
thread in each rank keeps a connection to rank 0's, and sends a line of JSON over it twice a second. Rank 0
judges the others, and they judge rank 0.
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

from etude.errors import EtudeError, ProcessError, first_line

BEAT_SECONDS = 0.5


class RecoverableError(EtudeError):
    """An error whose cause has been removed, so all ranks may start again from the last checkpoint."""


class _RecoverableProcessError(ProcessError, RecoverableError):
    """A recoverable error, as another rank hears of it."""


@dataclass
class Heartbeat:
    """What a rank's work shares with its watchdog: how far it has come, and whether any rank has failed."""

    timeout: float = 600.0  # seconds
    remedy: str = ""  # ends the report of a failure
    ticks: int = 0  # all ranks pass the same points, so the one with the fewest holds up the others
    watched: bool = False  # whether the next tick is due within the timeout
    exiting: bool = False  # whether all ranks have agreed to end
    failure: str | None = None
    recoverable: bool = False  # whether the run may start again after that failure

    def beat(self) -> None:
        """Count one more sign of progress, or raise if a rank has failed."""
        if self.failure:
            raise self.error()
        self.ticks += 1

    def error(self) -> ProcessError:
        """Return the exception that reports the failure."""
        return (_RecoverableProcessError if self.recoverable else ProcessError)(self.failure)

    @contextmanager
    def watching(self, watched: bool) -> Iterator[None]:
        """Set `watched` within the block."""
        before, self.watched = self.watched, watched
        try:
            yield
        finally:
            self.watched = before


@dataclass
class _Peer:
    """What is known of one rank: its last status, and the seconds since that came and since it changed."""

    rank: int
    status: dict[str, Any] = field(default_factory=dict)
    silent_for: float = 0.0
    stalled_for: float = 0.0
    unread: bytes = b""

    def update(self, status: dict[str, Any]) -> None:
        if any(status.get(key) != self.status.get(key) for key in ("ticks", "watched")):
            self.stalled_for = 0
        self.status, self.silent_for = status, 0

    def __str__(self) -> str:
        host = self.status.get("host")
        return f"Rank {self.rank}" + (f" on {host}" if host else "")


@dataclass(frozen=True)
class WatchdogPolicy:
    """How failures are reported and handled, which depends on who started the ranks."""

    grace: float = 3.0  # seconds for the work to unwind after a failure, before the process is ended
    names_host: bool = True
    prints_remote_failures: bool = True  # whether to print a failure that another rank found
    describe_death: Callable[[int], str] = lambda rank: "died"
    stop_others: Callable[[], None] = lambda: None


class Watchdog:
    """The thread that exchanges heartbeats over `links`, which are sockets by rank."""

    def __init__(
        self, rank: int, links: Mapping[int, socket.socket], heartbeat: Heartbeat, policy: WatchdogPolicy
    ) -> None:
        self._heartbeat, self._policy, self._own = heartbeat, policy, _Peer(rank)
        self._peers = {link: _Peer(other) for other, link in links.items()}
        self._host = socket.gethostname() if policy.names_host else None
        self._main_thread = threading.get_ident()
        self._failed, self._closed = threading.Event(), threading.Event()
        self.should_print = True  # whether the failure is this rank's to print
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._thread.start()

    def wait_for_failure(self, seconds: float) -> str | None:
        """Return the description of a rank's failure, if one is known within that time."""
        self._failed.wait(seconds)
        return self._heartbeat.failure

    def report_own_failure(self, error: BaseException) -> None:
        """Tell the others why this rank is leaving."""
        reason = first_line(error).rstrip(".") or type(error).__name__
        self._fail(f"{self._own} failed: {reason}.", isinstance(error, RecoverableError))

    def close(self) -> None:
        """Stop the thread, and close the links."""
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
                now = time.monotonic()
                if now - last_beat >= BEAT_SECONDS:
                    self._beat(min(now - last_beat, 4 * BEAT_SECONDS))  # all may have been suspended
                    last_beat = now
                if not self._peers:  # Windows refuses to select among no sockets
                    self._closed.wait(BEAT_SECONDS)
                    continue
                ready = {key.fileobj for key, _ in selector.select(BEAT_SECONDS)}
                for link in filter(ready.__contains__, self._peers):
                    self._receive(link)
        if self._failed.is_set() and not self._closed.wait(self._policy.grace):
            if self.should_print:
                with suppress(OSError):
                    # It may quote the data, which must not drive the terminal.
                    lines = (repr(line)[1:-1] for line in f"Error: {self._heartbeat.failure}".split("\n"))
                    print("\n".join(lines), file=sys.stderr, flush=True)
            os._exit(1)  # nothing else ends a wait for a rank that will never answer

    def _beat(self, seconds: float) -> None:
        """Send this rank's status, and fail if a rank has been silent or stuck for too long."""
        self._own.update(self._status())
        self._send({"host": self._host} if self._own.rank == 0 else self._own.status)
        everyone, timeout = [self._own, *self._peers.values()], self._heartbeat.timeout
        for peer in everyone:
            peer.silent_for, peer.stalled_for = peer.silent_for + seconds, peer.stalled_for + seconds
        advice = "If it was only slow, raise parallel.timeout_minutes."
        for peer in self._peers.values():
            # Rank 0 is silent until the last rank has joined.
            if peer.status and peer.silent_for > timeout + 2 * BEAT_SECONDS:
                self._fail(f"{peer} has not answered for {timeout:.0f} seconds. {advice}")
        if self._own.rank == 0 and all("ticks" in peer.status for peer in everyone):
            last = min(map(_progress_key, everyone))
            behind = [peer for peer in everyone if _progress_key(peer) == last]
            if not all(peer.status["watched"] for peer in behind):
                for peer in everyone:  # all wait for work that may take any time, and none is stuck after it
                    peer.stalled_for = 0.0
            # One that is silent may be further on than it said, and is soon named for its silence.
            heard = all(peer.silent_for <= 4 * BEAT_SECONDS for peer in self._peers.values())
            if heard and all(peer.stalled_for > timeout for peer in behind):
                names = ", or ".join(f"{peer} (in {peer.status['place']})" for peer in behind[:4])
                if len(behind) > 4:
                    names += f", or one of {len(behind) - 4} more,"
                self._fail(f"{names} has been stuck for {timeout:.0f} seconds. {advice}")

    def _status(self) -> dict[str, Any]:
        frame = sys._current_frames()[self._main_thread]
        path = PurePath(frame.f_code.co_filename)
        return {
            "host": self._host,
            "ticks": self._heartbeat.ticks,
            "watched": self._heartbeat.watched,
            "waiting": "/torch/distributed/" in path.as_posix(),
            "place": f"{frame.f_code.co_name}, {path.name} line {frame.f_lineno}",
        }

    def _receive(self, link: socket.socket) -> None:
        """Read a peer's messages. A link that closes without agreement means that the peer has died."""
        peer, data = self._peers[link], b""
        with suppress(OSError):
            data = link.recv(2**16)
        if not data and not (self._heartbeat.exiting or self._closed.is_set() or self._failed.is_set()):
            self._fail(f"{peer} {self._policy.describe_death(peer.rank)}.")
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # cut short, when its reader had stopped reading
                message = json.loads(line)
                if "failure" not in message:
                    peer.update(message)
                elif not self._failed.is_set():
                    self.should_print = self._policy.prints_remote_failures
                    self._fail(message["failure"], message["recoverable"])

    def _fail(self, failure: str, recoverable: bool = False) -> None:
        if not self._failed.is_set():
            self._heartbeat.recoverable = recoverable  # first, since `beat` looks only at `failure`
            self._heartbeat.failure = failure + self._heartbeat.remedy
            self._failed.set()
            self._send({"failure": failure, "recoverable": recoverable})
            self._policy.stop_others()

    def _send(self, message: Mapping[str, Any]) -> None:
        for link in self._peers:
            with suppress(OSError):
                link.send(json.dumps(message).encode() + b"\n")


def _progress_key(peer: _Peer) -> tuple[int, bool]:
    """Order ranks by progress. Between two ticks, one in a collective is ahead of one that is not."""
    return peer.status["ticks"], peer.status["waiting"]
