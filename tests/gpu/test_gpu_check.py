"""`make gpu-check` itself, on tests that pass, fail, crash, hang and spoil a stand-in for the GPU."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from etude.cli.main import app

from support import ROOT, wait_for, write

# It spares each worker the import of PyTorch.
CONFTEST = """
import sys
from types import SimpleNamespace

def synchronize():
    if cuda.spoiled:
        raise RuntimeError("CUDA error: device-side assert triggered")

cuda = SimpleNamespace(spoiled=False, synchronize=synchronize, is_available=lambda: True)
cuda.device_count, cuda.get_device_name = lambda: 1, lambda index: "a stand-in"
sys.modules["torch"] = SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda=None))
"""
BODIES = {
    "passes": "assert not torch.cuda.spoiled",
    "fails": "assert 1 + 1 == 3",
    "crashes": "os.abort()",
    "hangs": "Path(__file__).with_name('pid').write_text(str(os.getpid())); time.sleep(600)",
    "spoils": "torch.cuda.spoiled = True",
    "lacks_a_package": "pytest.importorskip('no_such_package')",
    "lacks_gpus": "pytest.skip('needs 2 GPUs')",
}


def start(names, *options, conftest=CONFTEST):
    write("suite/conftest.py", conftest)
    write("suite/pytest.ini", "[pytest]\nmarkers = gpu")
    lines = ["import os, time, pytest, torch", "from pathlib import Path", "pytestmark = pytest.mark.gpu"]
    tests = write("suite/test_all.py", "\n".join([*lines, *(f"def test_{n}(): {BODIES[n]}" for n in names)]))
    command = [sys.executable, "-m", "tools.gpu_check", "--tests", tests, "--workers", "1", *options]
    return subprocess.Popen([*command, "--output", Path("results.json").absolute()], cwd=ROOT)


def results():
    found = json.loads(Path("results.json").read_text())
    return found["verdict"], {
        name.partition("::test_")[2] or name: own for name, own in found["checks"].items()
    }


def statuses(checks):
    return {name: check["status"] for name, check in checks.items()}


def test_it_goes_on_past_a_failure_a_crash_and_a_spoiled_gpu():
    assert start(["fails", "crashes", "spoils", "passes"]).wait() == 1
    verdict, checks = results()
    assert verdict == "failed"
    assert statuses(checks) == {
        "fails": "failed",
        "crashes": "crashed",
        "spoils": "failed",
        "passes": "passed",
    }
    assert "1 + 1" in checks["fails"]["detail"] and "test_crashes" in checks["crashes"]["detail"]
    assert "device-side assert" in checks["spoils"]["detail"]


@pytest.mark.slow
def test_it_goes_on_past_a_hang():
    assert start(["hangs", "passes"], "--test-seconds", "15").wait() == 1
    checks = results()[1]
    assert statuses(checks) == {"hangs": "timed out", "passes": "passed"}
    assert "in test_hangs" in checks["hangs"]["detail"]


@pytest.mark.parametrize(
    ("names", "verdict", "status"),
    [
        (["passes", "lacks_gpus"], "passed", 0),
        (["passes", "lacks_a_package"], "incomplete", 3),
        (["lacks_gpus"], "incomplete", 3),
    ],
)
def test_a_skip_is_no_pass(names, verdict, status):
    assert start(names).wait() == status
    assert (results()[0], results()[1][names[-1]]["status"]) == (verdict, "skipped")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "cut short"), (signal.SIGKILL, "running")])
def test_cut_short_it_leaves_its_results_and_no_worker(number, status):
    process = start(["passes", "hangs", "fails"])
    pid = Path("suite/pid")
    wait_for(lambda: pid.exists() and pid.read_text() and statuses(results()[1]).get("hangs") == "running")
    worker = psutil.Process(int(pid.read_text()))
    process.send_signal(number)
    assert process.wait() != 0
    verdict, checks = results()
    assert (verdict, statuses(checks)) == (
        "incomplete",
        {"passes": "passed", "hangs": status, "fails": "not run"},
    )
    wait_for(lambda: not worker.is_running() or worker.status() == "zombie")


def test_it_ends_at_its_time_limit():
    assert start(["hangs"], "--seconds", "0.5").wait(timeout=30) == 3
    assert "limit of 0.5 seconds" in Path("results.json").read_text()


def test_a_package_that_the_tests_cannot_start_without_is_named():
    assert start(["passes"], conftest="import no_such_package").wait() == 1
    assert "no_such_package" in results()[1]["starting pytest"]["detail"]


def test_every_command_has_a_test_on_the_gpu():
    tested = re.findall(
        r"^def test_([a-z]+)", (ROOT / "tests/gpu/test_gpu_commands.py").read_text("utf-8"), re.M
    )
    assert set(tested) == {command.name for command in app.registered_commands}
