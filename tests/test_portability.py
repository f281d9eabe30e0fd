"""What other systems lack, taken away on this one."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import etude
from etude.data.io import tables
from etude.distributed import environment
from etude.distributed.device import free_memory
from etude.utils import files

import support
import task_rows
from cases import DROPOUT
from support import assert_same_bytes, train, words

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems by Linux's means")
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def on_a_bare_system(*commands):
    """The exit status of each, with all that they printed."""
    listed = json.dumps([list(map(str, command)) for command in commands])
    ended = support.run(
        listed, module="bare_system", launcher=["-X", "warn_default_encoding"], environment=ASCII
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1]), ended


@on_linux
def test_a_bare_system_trains_resumes_mirrors_and_generates_alike(tiny, command):
    settings = tiny | DROPOUT | {"checkpoint.every": 2, "checkpoint.keep": 1, "tokenizer.add_tokens": "café"}
    settings |= {"train.micro_batch_size": "auto"}
    training = ["train", "gpt", *words(settings), "data.cache=cache", "checkpoint.mirror=mirror"]
    prompting = ["--prompt", "The", "--max-new-tokens", "40", "--temperature", "0"]
    statuses, ended = on_a_bare_system(
        [*training, "out=run", "train.stop_at=3"],
        [*training, "out=run", "train.stop_at=5"],
        [*training, "out=elsewhere"],
        ["generate", "elsewhere", *prompting],
        ["export", "run", "exported"],
        [*training, "out=run", "--overwrite", "parallel.processes=2"],
        [*training, "out=run", "--overwrite", "train.compile=true"],
    )
    assert statuses == [0, 0, 0, 0, 0, 2, 2], ended.stderr
    assert "lacks torch.distributed" in ended.stderr and "needs a C++ compiler" in ended.stderr
    assert "\nWarning" not in ended.stderr and support.read_summary("run")["step"] == 5
    ordinary = train(settings)
    assert_same_bytes("elsewhere", ordinary)
    assert command("generate", ordinary.folder, *prompting).stdout in ended.stdout
    assert etude.load("exported", quiet=True).tokenizer.files() == ordinary.model.tokenizer.files()
    assert not list(Path().rglob("*.etude-partial"))


@on_linux
@pytest.mark.slow
def test_a_bare_system_runs_the_other_commands(tiny, hums):
    rows, text = task_rows.file_of("classify"), f"data.train={tiny['data.train']}"
    quick = ["train.steps=4", "train.device=cpu", "data.cache=cache"]
    statuses, ended = on_a_bare_system(
        ["train", "bert", *words(tiny), "out=bert"],
        ["train", "bert", *words(tiny), "out=bert", "--overwrite"],
        ["train", "bert", "train.branch_from=bert", "train.steps=10", "out=longer"],
        ["train", "classify", "model.pretrained=bert", f"data.train={rows}", *quick, "out=tuned"],
        ["predict", "tuned", rows, "--output", "predictions.csv"],
        ["embed", "bert", rows, "--output", "vectors.npy"],
        ["eval", "tuned", "classify", rows],
        ["train", "distill", "objective.teacher=bert", "objective.stored_logits=8", text, *quick],
        ["train", "tera", f"data.train={hums}", "model.hidden=32", "model.layers=1", *quick],
    )
    assert statuses == [0] * 9, ended.stderr


def test_training_outside_the_main_thread_goes_without_signals(tiny):
    results = []
    thread = threading.Thread(target=lambda: results.append(train(tiny | {"train.steps": 1})))
    thread.start()
    thread.join()
    assert results[0].status == "finished"


@pytest.mark.parametrize(
    ("code", "raised"), [(errno.EINVAL, False), (errno.ENOTSUP, False), (errno.EIO, True)]
)
def test_a_disk_that_cannot_sync_is_used_but_one_that_fails_is_not(monkeypatch, code, raised):
    def fsync(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    try:
        files.write_text(Path("note"), "text")
    except OSError:
        assert raised
    assert Path("note").exists() != raised


@pytest.mark.parametrize(("refusals", "ends_as"), [(2, "new"), (100, "old")])
def test_a_file_that_another_program_holds_is_waited_for(monkeypatch, refusals, ends_as):
    path, replace, attempts = support.write("note", "old"), os.replace, []

    def when_free(source, target):
        attempts.append(source)
        if len(attempts) <= refusals:
            error = PermissionError(errno.EACCES, "Access is denied")
            error.winerror = 5
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", when_free)
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    try:
        files.write_text(path, "new")
    except PermissionError:
        assert len(attempts) < refusals
    assert path.read_bytes().decode() == ends_as and os.listdir() == ["note"]  # noqa: PTH208


def test_a_run_resumes_while_its_mirror_or_a_scanner_reads_its_files(tiny, monkeypatch):
    settings, refused = tiny | {"out": "run", "checkpoint.every": 2, "checkpoint.keep": 1}, set()

    def in_use_at_first(change):
        def attempt(path, *rest, **options):
            if Path(path).is_file() and Path(path).resolve().is_relative_to(run) and path not in refused:
                refused.add(path)
                error = PermissionError(errno.EACCES, "The file is being used by another process", str(path))
                error.winerror = 32
                raise error
            return change(path, *rest, **options)

        return attempt

    run = train(settings | {"train.stop_at": 3}).folder.resolve()
    (run / ".left.etude-partial").touch()  # as a kill leaves it
    for name in ("unlink", "rename", "replace"):
        monkeypatch.setattr(os, name, in_use_at_first(getattr(os, name)))
    assert train(settings).status == "finished"
    assert {"summary.json", ".left.etude-partial"} <= {Path(path).name for path in refused}


@on_linux
def test_on_windows_a_worker_lives_as_long_as_a_launcher_that_is_not_its_parent():
    launcher = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    script = (
        "import psutil, sys, time; from etude.distributed.environment import die_with_parent;"
        f"sys.platform = 'win32'; die_with_parent({launcher.pid});"
        "time.sleep(0.3); print(flush=True); time.sleep(60)"
    )
    source = {"PYTHONPATH": str(Path(environment.__file__).parents[2])}
    worker = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=os.environ | source)
    lived = worker.stdout.readline()
    launcher.communicate(b"\n")
    assert lived and support.finish(worker).returncode == -signal.SIGKILL


def test_free_memory_is_known_on_any_system(monkeypatch):
    monkeypatch.setattr(tables, "sys", type("System", (), {"platform": "darwin"}))
    monkeypatch.setattr(tables, "_number", lambda path, label, otherwise: otherwise)
    assert 2**20 < free_memory(torch.device("cpu"), 1) < 2**50
