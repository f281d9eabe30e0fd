"""Where the time goes, measured without waiting for the device."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._in_flight: list[tuple[str, Any, Any]] = []

    @contextmanager
    def on_host(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - start

    @contextmanager
    def on_device(self, phase: str) -> Iterator[None]:
        """A GPU runs behind the host, so its phases are timed by events in its own queue."""
        if not self._on_cuda:
            with self.on_host(phase):
                yield
            return
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._in_flight.append((phase, start, end))
        while self._in_flight and self._in_flight[0][2].query():
            phase, start, end = self._in_flight.pop(0)
            self._seconds[phase] += start.elapsed_time(end) / 1000

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)
