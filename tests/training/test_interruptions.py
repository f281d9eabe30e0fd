"""Real processes, and real signals."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import support
from support import assert_same_bytes, finish, last_logged_step, read_summary, start, train, wait_for, words

TORCHRUN = support.torchrun(2)
ENDLESS = {"train.steps": 100_000, "out": "run"}


def training(settings, **options):
    before = last_logged_step("run")
    process = start("train", "gpt", *words(settings), **options)
    wait_for(lambda: last_logged_step("run") > before + 2, process)
    return process


def saving():
    return any(Path("run/checkpoints").glob(".step-*[0-9].etude-partial/*"))


def kill_in_a_save(process):
    """Freeze the process and look again, so that the save is known to be half done."""
    while True:
        wait_for(saving, process, pause=0.0005)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if saving():
            process.kill()
            return
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("kills", "processes", "shard"),
    [(2, 1, False), *support.slow((20, 1, False), (6, 2, False), (6, 2, True))],
)
def test_killed_at_random_moments_it_ends_with_the_same_bytes(tiny, kills, processes, shard):
    settings = tiny | {"model.dropout": 0.1, "model.attention_dropout": 0.1, "train.steps": 30 * kills}
    settings |= {"eval.every": 7, "checkpoint.every": 3, "checkpoint.keep": 1, "data.test": 0.1}
    settings |= {"parallel.processes": processes, "parallel.shard": shard, "train.micro_batch_size": 3}
    draw = random.Random(0)
    for kill in range(kills):
        process = training(settings | {"out": "run"})
        workers = psutil.Process(process.pid).children()
        if kill % 2:
            kill_in_a_save(process)
        else:
            time.sleep(draw.uniform(0, 0.1))
            process.kill()
        assert finish(process).returncode == -signal.SIGKILL
        assert len(workers) == processes - 1
    assert_same_bytes(train(settings | {"out": "run"}), train(settings))
    assert not list(Path("run").rglob("*.etude-partial"))


def test_two_threads_resume_bit_for_bit(tiny):
    """Large enough that PyTorch really divides the work."""
    settings = tiny | {
        "train.threads": 2,
        "model.hidden": 128,
        "data.seq_len": 64,
        "model.dropout": 0.1,
        "train.steps": 4,
    }
    train(settings | {"out": "run", "train.stop_at": 2})
    assert support.run("train", "gpt", *words(settings), "out=run").returncode == 0
    assert_same_bytes("run", train(settings))


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 75), ("SIGUSR1", 75), ("SIGINT", 130)])
def test_a_signal_saves_and_exits(tiny, name, status):
    process = training(tiny | ENDLESS)
    process.send_signal(getattr(signal, name))
    ended = finish(process)
    assert (ended.returncode, read_summary("run")["status"]) == (status, "paused")
    assert support.checkpoint_steps("run")[-1] == read_summary("run")["step"] == last_logged_step("run")
    assert "Run the same command" in ended.stdout
    assert "Traceback" not in ended.stderr


def test_a_closed_log_does_not_stop_the_save(tiny):
    process = training(tiny | ENDLESS | {"eval.every": 1})
    process.stderr.close()  # as Ctrl-C closes a `tee`
    step = last_logged_step("run")
    wait_for(lambda: last_logged_step("run") > step + 2 or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    process.wait(100)
    assert read_summary("run")["status"] == "paused"


def test_a_signal_during_start_up_is_a_pause_too(tiny):
    process = start("train", "gpt", *words(tiny | ENDLESS), "data.cache=cold", fork=False)
    wait_for(
        lambda: any("libtorch" in part.path for part in psutil.Process(process.pid).memory_maps()), process
    )
    process.send_signal(signal.SIGUSR1)
    ended = finish(process)
    assert (ended.returncode, ended.stderr.strip()) == (
        75,
        "Stopped before training began. The same command starts again.",
    )
    assert not Path("run").exists()


def test_a_second_process_is_refused(tiny, command):
    process = training(tiny | ENDLESS)
    second = command("train", "gpt", *words(tiny | ENDLESS), "--overwrite")
    process.terminate()
    assert (second.returncode, finish(process).returncode) == (2, 75)
    assert "Another process is training in run" in second.stderr


def test_a_signal_to_any_process_pauses_all(tiny):
    process = training(tiny | ENDLESS | {"parallel.processes": 2})
    psutil.Process(process.pid).children()[0].send_signal(signal.SIGUSR1)
    ended = finish(process)
    assert (ended.returncode, "Warning" in ended.stderr) == (75, False)
    assert support.checkpoint_steps("run")[-1] == last_logged_step("run")


@pytest.mark.slow
def test_under_torchrun(tiny):
    settings = tiny | {"out": "run", "train.steps": 150, "model.dropout": 0.1}
    process = training(settings, launcher=TORCHRUN)
    psutil.Process(process.pid).children()[-1].send_signal(signal.SIGUSR1)
    assert (finish(process).returncode, read_summary("run")["status"]) == (0, "paused")
    ended = support.run("train", "gpt", *words(settings), launcher=TORCHRUN)
    assert (ended.returncode, ended.stdout.count("Finished")) == (0, 1)
    assert_same_bytes("run", train(settings | {"out": "local", "parallel.processes": 2}))


@pytest.mark.slow
def test_workers_do_not_outlive_torchrun(tiny):
    process = training(tiny | ENDLESS, launcher=TORCHRUN, stdout=subprocess.DEVNULL)
    process.kill()
    finish(process)  # returns when the last process has let go of the pipe
    assert train(tiny | ENDLESS | {"train.stop_at": 1}).status == "paused"


@pytest.mark.slow
def test_bad_input_under_torchrun_is_told_once(tiny):
    ended = support.run("train", "gpt", *words(tiny), "data.train=missing.txt", launcher=TORCHRUN)
    assert ended.returncode != 0
    assert ended.stderr.count("nothing found") == 1
