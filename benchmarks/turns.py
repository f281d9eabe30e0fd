"""Two processes that take a step each in turn, so that a noisy machine slows both alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks.process import peak_bytes

_MARK = "turn "
_SETTLE_SECONDS = 0.1  # idle OpenMP threads spin for a moment before they sleep


def end_turn(tokens: int) -> None:
    """In a side: report the step just taken, or 0 when ready for the first, and wait for the next turn."""
    print(_MARK + json.dumps(tokens), flush=True)
    sys.stdin.readline()


class Turn(NamedTuple):
    seconds: float
    tokens: int


class Side:
    """Timed from outside, in the same way for both: all that a side does between two steps counts."""

    def __init__(self, *arguments: object, wait: bool = True) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", *map(str, arguments)]
        self._started = time.perf_counter()
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, text=True
        )
        self.start_up_seconds = self.wait().seconds if wait else None
        self.turns: list[Turn] = []

    def step(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        self.turns.append(self.begin().wait())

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
        assert self._process.stdin
        self._process.stdin.close()
        _, status, usage = os.wait4(self._process.pid, 0)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        if self._process.returncode:
            raise self._failure()
        return peak_bytes(usage.ru_maxrss)

    def wait(self) -> Turn:
        for line in self._process.stdout or ():
            if line.startswith(_MARK):
                return Turn(time.perf_counter() - self._started, json.loads(line.removeprefix(_MARK)))
        raise self._failure()

    def _failure(self) -> SystemExit:
        self._errors.seek(0)
        return SystemExit(f"{self._process.args} failed:\n{self._errors.read()}")
