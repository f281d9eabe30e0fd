"""The pytest plugin of a `gpu_check` worker: it runs the tests that no other has taken, and reports each.

PyTorch is imported late, so that a plugin named after this one may still set it up.
"""

import hashlib
import json
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import pytest

_DETAIL_CHARACTERS = 6000


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the options through which `gpu_check` talks to this worker."""
    parser.addoption("--check-events", type=Path, help="the JSON Lines file that this worker reports to")
    parser.addoption("--check-claims", type=Path, help="a folder with an entry for each test that is taken")


def pytest_configure(config: pytest.Config) -> None:
    """Replace pytest's test loop by the worker's."""
    config.pluginmanager.register(_Worker(config.option.check_events, config.option.check_claims))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests() -> Any:
    """Watch standard input, a pipe from `gpu_check`, before pytest's capture replaces it."""
    threading.Thread(target=_end_with_supervisor, args=[os.dup(0)], daemon=True).start()
    return (yield)


def _end_with_supervisor(pipe: int) -> None:
    """Exit when `gpu_check` does. Otherwise a test that hangs would hold the GPU for ever."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


class _Worker:
    def __init__(self, events: Path, claims: Path) -> None:
        self._events, self._claims = events, claims
        self._reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Report a file that cannot be imported, in place of all of its tests."""
        if not report.passed:
            self._send(test=report.nodeid, status=report.outcome, detail=_detail(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._send(collected=[item.nodeid for item in session.items], machine=_machine())
        for item in session.items:
            if self._claim(item.nodeid) and not self._run(item):
                break
        return True

    def _claim(self, name: str) -> bool:
        try:
            (self._claims / hashlib.sha256(name.encode()).hexdigest()).mkdir()
        except FileExistsError:
            return False
        return True

    def _run(self, item: pytest.Item) -> bool:
        """Run and report one test. Returns whether this process is fit for another."""
        self._send(test=item.nodeid, status="running")
        self._reports.clear()
        began = time.monotonic()
        # Which test comes next is not known yet, so only the session's fixtures are kept.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        fault = _device_fault()
        failures = [_detail(report) for report in self._reports if report.failed]
        skips = [_detail(report) for report in self._reports if report.skipped]
        if fault:
            failures.append(f"After this test the GPU could not be used: {fault}")
        status = "failed" if failures else "skipped" if skips else "passed"
        seconds = round(time.monotonic() - began, 1)
        self._send(test=item.nodeid, status=status, seconds=seconds, detail="\n".join(failures or skips))
        return fault is None

    def _send(self, **event: Any) -> None:
        with self._events.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")


def _detail(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):  # the file, the line and the reason of a skip
        return report.longrepr[2].removeprefix("Skipped: ")
    return report.longreprtext[-_DETAIL_CHARACTERS:]


def _device_fault() -> str | None:
    """Return the GPU's error, if any. A kernel's shows only at a later wait, and then at every one."""
    import torch

    try:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    except Exception as error:
        return str(error)
    return None


def _machine() -> dict[str, Any]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"gpus": [torch.cuda.get_device_name(index) for index in range(count)], "cuda": torch.version.cuda}
