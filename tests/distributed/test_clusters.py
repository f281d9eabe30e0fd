"""Processes that die, hang or dawdle, on one machine and on two."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import support
from support import ROOT, assert_same_bytes, finish, last_logged_step, start, torchrun, train, wait_for, words

TWO = {"out": "run", "parallel.processes": 2}
IMPATIENT = {"parallel.timeout_minutes": 0.1}
SCRIPT = ROOT / "examples" / "train.sbatch"
# Of those that `torchrun --help` lists in PyTorch 2.11, the ones that a job script might use.
TORCHRUN_2_11_FLAGS = {
    *("--nnodes", "--nproc-per-node", "--node-rank", "--master-addr", "--master-port", "--local-addr"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf"),
    *("--max-restarts", "--monitor-interval", "--signals-to-handle", "--log-dir", "--redirects", "--tee"),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def stalling(where, rank):
    return {"objective.name": "toy_objectives:Stalling", "objective.where": where, "objective.rank": rank}


def test_a_dead_worker_is_named(tiny):
    process = start("train", "gpt", *words(tiny | TWO | {"train.steps": 100_000}))
    wait_for(lambda: last_logged_step("run") > 2, process)
    psutil.Process(process.pid).children()[0].kill()
    ended = finish(process)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "Error: Rank 1 was killed by signal 9" in ended.stderr


@pytest.mark.parametrize(
    ("where", "rank", "layout"),
    [
        ("collate", 1, {}),
        pytest.param("forward", 1, {"parallel.shard": True}, marks=pytest.mark.slow),
        pytest.param("forward", 0, {"parallel.tensor": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_stuck_process_is_named(tiny, where, rank, layout):
    ended = support.run("train", "gpt", *words(tiny | TWO | IMPATIENT | stalling(where, rank) | layout))
    assert (ended.returncode, ended.stderr.count("Error:"), "Traceback" in ended.stderr) == (1, 1, False)
    assert f"Error: Rank {rank} (in stall, toy_objectives.py line" in ended.stderr
    assert ") has been stuck for 6 seconds" in ended.stderr
    assert f"Rank {1 - rank}" not in ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_process_is_named(tiny, rank):
    settings = tiny | TWO | IMPATIENT | {"train.steps": 100_000, "parallel.processes": 3}
    with Path("log").open("w") as log:
        process = start("train", "gpt", *words(settings), stderr=log)
    wait_for(lambda: last_logged_step("run") > 2, process)
    everyone = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    frozen = everyone.pop(rank)
    frozen.suspend()
    try:
        wait_for(lambda: all(not each.is_running() or each.status() == "zombie" for each in everyone))
    finally:
        process.kill()
        finish(process)
    assert f"Error: Rank {rank} has not answered for 6 seconds" in Path("log").read_text()


@pytest.mark.slow
def test_a_failure_in_one_process_is_told_by_the_others(tiny):
    ended = support.run("train", "gpt", *words(tiny | TWO | stalling("raise", 1)))
    assert ended.returncode == 1
    assert "Error: Rank 1 failed: as it was asked to." in ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_preparation_may_outlast_the_timeout(tiny, rank):
    settings = tiny | IMPATIENT | stalling("preparation", rank) | {"out": "run"}
    ended = support.run("train", "gpt", *words(settings), launcher=torchrun(2))
    assert (ended.returncode, support.read_summary("run")["status"]) == (0, "finished"), ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "per_node"), [(1, 1), (0, 1), (3, 2)])
def test_two_nodes_finish_after_a_worker_is_killed(tiny, victim, per_node):
    settings = tiny | {"train.steps": 40, "checkpoint.every": 4, "model.dropout": 0.1, "parallel.shard": True}
    rendezvous = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1")
    launcher = torchrun(per_node, "--nnodes=2", "--max-restarts=2", *rendezvous)
    command = ("train", "gpt", *words(settings), "out=run", "--overwrite")
    environment = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with Path("log").open("w") as log:
        nodes = [start(*command, launcher=launcher, environment=environment, stderr=log) for _ in range(2)]
    try:
        wait_for(lambda: support.checkpoint_steps("run") and last_logged_step("run") > 9, nodes[0])
        workers = [worker for node in nodes for worker in psutil.Process(node.pid).children()]
        next(worker for worker in workers if worker.environ()["RANK"] == str(victim)).kill()
        ended = [finish(node) for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    log = Path("log").read_text()
    assert [node.returncode for node in ended] == [0, 0], log
    assert f"Error: Rank {victim} on {socket.gethostname()} died" in log
    assert "Resuming from run/checkpoints/step-" in log
    assert_same_bytes("run", train(settings | {"parallel.processes": 2 * per_node}))


def test_overwrite_is_for_the_user_and_not_for_a_restart(tiny, monkeypatch):
    def stop_at(step, process, **environment):
        for module in ("distributed.environment", "workflows.train"):
            monkeypatch.setattr(f"etude.{module}.THIS_PROCESS", process)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return train(tiny | {"out": "run", "train.stop_at": step}, overwrite=True).step

    stop_at(6, "first", SLURM_JOB_ID="1")
    assert stop_at(5, "typed again in the same job") == 5
    assert stop_at(4, "requeued", SLURM_RESTART_COUNT="1") == 5
    assert stop_at(4, "another job, which began nothing before it was requeued", SLURM_JOB_ID="2") == 4


def test_the_slurm_script_takes_all_memory_and_no_flag_that_pytorch_2_11_lacks():
    lines = SCRIPT.read_text().splitlines()
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(lines[: lines.index("set -u")])
    for name, body in {"srun": 'printf "%s\\n" "$@" > launched', "scontrol": "echo first"}.items():
        support.write(f"bin/{name}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    environment = {"PATH": os.pathsep.join([str(Path("bin").absolute()), os.environ["PATH"]])}
    environment |= {"SLURM_JOB_ID": "4711", "SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "1"}
    subprocess.run(["bash", SCRIPT, "run", "gpt"], env=environment, check=True)
    launched = Path("launched").read_text().split()
    flags = {word.partition("=")[0] for word in launched[1 : launched.index("-m")]}
    assert "--nnodes" in flags and flags <= TORCHRUN_2_11_FLAGS


@pytest.mark.slow
def test_the_slurm_script_requeues_a_run_until_it_is_finished(tiny):
    """With stand-ins for srun and scontrol."""
    commands = {
        "srun": 'exec "$@"',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> requeued; fi',
    }
    for name, body in commands.items():
        support.write(f"bin/{name}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    path = os.pathsep.join(
        [str(Path("bin").absolute()), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    environment = os.environ | {"PATH": path, "PROCESSES_PER_NODE": "2", "PET_LOCAL_ADDR": "127.0.0.1"}
    environment |= {"SLURM_JOB_ID": "4711", "SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "1"}
    command = ["bash", SCRIPT, "run", "gpt", *words(tiny | {"train.steps": 300})]
    job = subprocess.Popen(command, env=environment)
    wait_for(lambda: last_logged_step("run") > 2, job)
    job.send_signal(signal.SIGUSR1)
    assert (finish(job).returncode, support.read_summary("run")["status"]) == (0, "paused")
    assert Path("requeued").read_text() == "requeue 4711\n"
    assert subprocess.run([*command, "seed=1"], env=environment).returncode != 0  # refused, and not requeued
    assert subprocess.run(command, env=environment).returncode == 0
    assert (support.read_summary("run")["status"], Path("requeued").read_text()) == (
        "finished",
        "requeue 4711\n",
    )
