"""Keeping a run's `report.html` up to date."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from etude.engine.run_record import METRICS_FILE
from etude.files import publishing_file, set_aside, shown
from etude.markers import REPORT, is_sealed, sealed
from etude.observer import Observer
from etude.reporting.page.run_page import run_page
from etude.reporting.page.series import MetricsLog
from etude.reporting.page.stored_run import StoredRun
from etude.summary import Summary

if TYPE_CHECKING:
    from etude.engine.run_folder import RunFolder

FIRST_SECONDS, USUAL_SECONDS = 2.0, 30.0  # between refreshes, which are more frequent while a run is young
SHARE_OF_TIME = 0.01  # at most


def publish(path: Path, page: str, observer: Observer) -> None:
    """A run and `etude report` may both be writing it."""
    with publishing_file(path, writer=f".{os.getpid()}") as scratch:
        scratch.write_bytes(sealed(page).encode())
        if is_foreign(path):
            set_aside(path)
            observer.warn(f"{shown(path)} was not as Etude wrote it, so .kept has been added to its name")


def is_foreign(path: Path) -> bool:
    """Whether anything would be lost by replacing it."""
    return path.exists() and not (is_sealed(path) or (path.is_file() and not path.stat().st_size))


class ReportFile(Observer):
    """Nothing that goes wrong here stops the run."""

    def __init__(self, folder: "RunFolder", display: Observer) -> None:
        self._path, self._display = folder.path, display
        self._log: MetricsLog | None = None  # while the page is behind the run
        self._began = time.monotonic()
        self._due = self._began + FIRST_SECONDS
        self._warm = self._warned = False

    def started(self, step: int, steps: int) -> None:
        self._log = MetricsLog(self._path / METRICS_FILE)  # anew, since the file has been cut back

    def stepped(self, step: int, loss: float, tokens: int) -> None:
        """Here all the files are as the step before left them."""
        if (start := time.monotonic()) >= self._due:
            self._write(None, running=True)
            now = time.monotonic()
            # The first also compiles the templates, and reads all so far.
            cost = now - start if self._warm else 0
            self._due = now + max(min(now - self._began, USUAL_SECONDS), cost / SHARE_OF_TIME)
            self._warm = True

    def ended(self, summary: Summary) -> None:
        self._write(summary, running=False)
        self._log = None

    def close(self) -> None:
        """After a crash, which has no summary."""
        self._write(None, running=False)
        self._log = None

    def _write(self, summary: Summary | None, running: bool) -> None:
        if self._log is None:
            return
        try:
            page = run_page(StoredRun.of(self._path, self._log, summary, running))
            publish(self._path / REPORT, page, self._display)
        except Exception as error:
            if not self._warned:
                self._display.warn(_failure(self._path, error))
            self._warned = True


def refresh(path: Path, observer: Observer) -> None:
    """After other work on a run, which a page that cannot be written does not undo."""
    try:
        publish(path / REPORT, run_page(StoredRun.read(path)), observer)
    except Exception as error:
        observer.warn(_failure(path, error))


def _failure(path: Path, error: Exception) -> str:
    """Another error's message may quote the data."""
    reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return f"{shown(path / REPORT)} could not be written ({reason}). `etude report` tries again."
