"""The thread that keeps a mirror level. It watches the run folder, so training never waits for it."""

import threading
import time
from contextlib import suppress

from etude.engine.run_folder import RunFolder
from etude.errors import EtudeError, PausedEarly
from etude.mirror.contents import Contents, MirrorError
from etude.mirror.sending import Ahead, Sender
from etude.observer import Observer
from etude.stores import Store

LOOK_SECONDS = 0.5
RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0
OUTAGE_SECONDS = 30.0  # at the end, how long a store that fails is tried


class _Stopped(Exception):
    """The command has ended."""


class Uploader:
    def __init__(
        self, address: str, folder: RunFolder, sender: Sender, observer: Observer, failing: str = ""
    ) -> None:
        self._address, self._folder, self._sender, self._observer = address, folder, sender, observer
        self._failing, self._level, self._stopped = failing, False, False
        self._ending = threading.Event()
        self._store: Store | None = None
        self._thread = threading.Thread(target=self._run, name="mirror", daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> None:
        """Send what is left for at most this long, and say how the mirror stands."""
        deadline = time.monotonic() + seconds
        self._ending.set()
        try:
            interruptible = self._is_undisturbed()  # after a signal, this upload is the point of the pause
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._thread.join(0.1)
                if interruptible and not self._is_undisturbed():
                    break
        finally:
            self._stopped, step = True, self._sender.step
            if self._level:
                self._observer.note(f"The mirror at {self._address} is up to date")
            else:
                has = "no checkpoint is known to be there" if step is None else f"it has step {step:,}"
                self._observer.warn(
                    f"the mirror at {self._address} is behind {self._folder}: {has}. "
                    "The same command, on this machine, catches it up."
                )

    def _is_undisturbed(self) -> bool:
        with suppress(PausedEarly):
            self._observer.working(f"Uploading to {self._address}", 0, 0)
            return True
        return False

    def _run(self) -> None:
        sent, delay, give_up = None, RETRY_SECONDS, None
        with suppress(_Stopped):
            while True:
                last, state = self._ending.is_set(), self._state()
                if state == sent and not last:
                    self._ending.wait(LOOK_SECONDS)
                    continue
                failure = self._attempt()
                if failure is None or isinstance(failure, Ahead):
                    sent, delay = state, RETRY_SECONDS
                    if last:
                        self._level = failure is None
                        return
                elif not last:
                    self._ending.wait(delay)
                    delay = min(2 * delay, LONGEST_RETRY_SECONDS)
                else:
                    give_up = give_up or time.monotonic() + OUTAGE_SECONDS
                    if isinstance(failure, MirrorError) or time.monotonic() >= give_up:
                        return
                    time.sleep(RETRY_SECONDS)

    def _state(self) -> list[tuple[int, int]]:
        checkpoints, state = self._folder.checkpoints, []
        with suppress(OSError):  # one was pruned just now
            for step in checkpoints.steps():
                state.append((step, checkpoints.at(step).path.stat().st_mtime_ns))
        return state

    def _attempt(self) -> Exception | None:
        try:
            self._check()
            self._store = self._store or Store(self._address)
            self._sender.send(Contents(self._store), self._check)
        except (EtudeError, OSError) as error:
            self._check()
            self._store = None  # its connection may be dead
            if isinstance(error, MirrorError) and self._failing != str(error):
                self._observer.warn(str(error))
            elif not self._failing:
                self._observer.warn(f"the mirror is falling behind, and will be tried again: {error}")
            self._failing = str(error)
            return error
        if self._failing:
            self._observer.note(f"The mirror at {self._address} has caught up")
        self._failing = ""
        return None

    def _check(self) -> None:
        if self._stopped:
            raise _Stopped
