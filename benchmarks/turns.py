"""Processes that work in turn, so that a noisy machine slows all of them alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from benchmarks.process import peak_bytes

_MARK = "turn "
_SETTLE_SECONDS = 0.1  # idle OpenMP threads spin for a moment before they sleep
_SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
# How idle threads wait is each side's own choice, and is part of what is measured.
_NOT_INHERITED = {"GOMP_SPINCOUNT", "KMP_BLOCKTIME", "OMP_WAIT_POLICY"}
# Sides read local folders. Some peers would still wait for the hub, to fetch a kernel or to report their use.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}


def end_turn(count: int) -> bool:
    """In a side: report the work just done, or 0 before any. Wait for a turn, and return whether one came."""
    print(_MARK + json.dumps(count), flush=True)
    return bool(sys.stdin.readline())


class Turn(NamedTuple):
    seconds: float
    count: int  # of tokens, rows or bytes


class Side:
    """A module that stays alive between turns. It is timed from outside, so all that it does counts."""

    def __init__(self, *arguments: object, wait: bool = True, busy: bool = False) -> None:
        self._errors, self._busy = tempfile.TemporaryFile("w+"), busy  # noqa: SIM115
        with _beside_busy_process(busy):
            self._started = time.perf_counter()
            self._process = _start(arguments, subprocess.PIPE, self._errors)
            self.start_up_seconds = self.wait().seconds if wait else None
        self.turns: list[Turn] = []

    def step(self) -> Turn:
        with _beside_busy_process(self._busy):
            time.sleep(_SETTLE_SECONDS)
            self.turns.append(self.begin().wait())
        return self.turns[-1]

    def begin(self) -> "Side":
        """Give it its turn."""
        self._started = time.perf_counter()
        print(file=self._process.stdin, flush=True)
        return self

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def finish(self) -> int:
        """Let it run to its end, and return its peak memory."""
        return _finish(self._process, self._errors)

    def wait(self) -> Turn:
        for line in self._process.stdout or ():
            if line.startswith(_MARK):
                return Turn(time.perf_counter() - self._started, json.loads(line.removeprefix(_MARK)))
        raise _failure(self._process, self._errors)


class ColdSide:
    """A module whose every turn is a new process, timed from its start to its end."""

    start_up_seconds = None

    def __init__(self, *arguments: object, stdout: Path = Path(os.devnull), busy: bool = False) -> None:
        self._arguments, self._stdout, self._busy, self._peak = arguments, stdout, busy, 0

    def step(self) -> Turn:
        with (
            self._stdout.open("w") as stdout,
            tempfile.TemporaryFile("w+") as errors,
            _beside_busy_process(self._busy),
        ):
            started = time.perf_counter()
            process = _start(self._arguments, stdout, errors)
            print(file=process.stdin, flush=True)  # its only turn
            self._peak = max(self._peak, _finish(process, errors))
            return Turn(time.perf_counter() - started, 0)

    def finish(self) -> int:
        """Return the peak memory of its turns."""
        return self._peak


def _start(arguments: tuple[object, ...], stdout: IO[str] | int, errors: IO[str]) -> subprocess.Popen[str]:
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=errors,
        text=True,
        env=environment | _OFFLINE,
    )


def _finish(process: subprocess.Popen[str], errors: IO[str]) -> int:
    assert process.stdin
    process.stdin.close()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise _failure(process, errors)
    return peak_bytes(usage.ru_maxrss)


def _failure(process: subprocess.Popen[str], errors: IO[str]) -> SystemExit:
    errors.seek(0)
    return SystemExit(f"{process.args} failed:\n{errors.read()}")


@contextmanager
def _beside_busy_process(wanted: bool) -> Iterator[None]:
    spinner = subprocess.Popen([sys.executable, "-I", "-S", "-c", _SPIN]) if wanted else None
    try:
        yield
    finally:
        if spinner:
            spinner.kill()
            spinner.wait()
