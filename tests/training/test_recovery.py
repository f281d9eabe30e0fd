"""Going on after a lack of memory, a spike in the loss, or a million steps."""

import json
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest

import etude
from etude.data.text import shards
from etude.runs.run_folder import RunFolder
from etude.training import micro_batch_size

import support
from cases import DROPOUT, assert_same_metrics
from support import assert_same_bytes, checkpoint_steps, read_summary, series, train, words

HUNGRY = {"objective.name": "toy_objectives:Hungry", "objective.from_step": 4, "checkpoint.every": 2}
SPIKING = {
    "objective.name": "toy_objectives:Spiking",
    "train.steps": 30,
    "eval.every": 4,
    "train.rollback.ratio": 2,
}
SPIKING |= {"train.rollback.patience": 2, "train.rollback.steps": 3}
SIZE = "memory/micro_batch_size"


def test_out_of_memory_halves_the_micro_batch_and_loses_nothing(tiny, command):
    ended = command("train", "gpt", *words(tiny | HUNGRY), "out=run")
    assert "out of memory at step 4 with 8 sequences at a time, so the micro-batch is now 4" in ended.stderr
    assert list(series("run", SIZE).values()) == [8, 8, 8, 2, 2, 2, 2, 2]
    assert_same_metrics("run", train(tiny | HUNGRY | {"objective.most_rows": 8}), 1e-4)


def test_a_halved_run_resumes_exactly_and_does_not_fail_again(tiny, command):
    settings = tiny | HUNGRY | DROPOUT | {"checkpoint.keep": 0}
    train(settings | {"out": "run", "train.stop_at": 5})
    for step in (3, 4, 5):  # as if it had been killed before these were written
        support.write(f"run/checkpoints/step-{step}/state.json", "")
    assert "out of memory" not in command("train", "gpt", *words(settings), "out=run").stderr
    assert_same_bytes("run", train(settings))


def test_another_micro_batch_size_is_tried_afresh(tiny):
    train(tiny | HUNGRY | {"out": "run", "objective.most_rows": 3, "train.stop_at": 5})
    train(tiny | HUNGRY | {"out": "run", "objective.most_rows": 3, "train.micro_batch_size": 3})
    assert list(series("run", SIZE).values())[4:] == [2, 3, 3, 3]


def test_out_of_memory_in_validation(tiny):
    halved = train(tiny | HUNGRY | {"objective.where": "validation"})
    assert set(series(halved, SIZE).values()) == {2}
    assert_same_metrics(halved, train(tiny | HUNGRY | {"objective.most_rows": 8}), 1e-4)


def test_auto_when_just_one_sequence_fits(tiny):
    settings = {
        "objective.most_rows": 1,
        "objective.from_step": 1,
        "train.micro_batch_size": "auto",
        "train.steps": 1,
    }
    assert series(train(tiny | HUNGRY | settings), SIZE) == {1: 1}


def test_the_halved_size_goes_with_the_mirror(tiny):
    settings = tiny | HUNGRY | {"objective.where": "validation", "checkpoint.mirror": "mirror"}
    train(settings | {"out": "here", "train.stop_at": 4})
    assert set(series(train(settings | {"out": "there"}), SIZE).values()) == {2}


def test_when_not_even_one_sequence_fits(tiny, command):
    ended = command("train", "gpt", *words(tiny | HUNGRY), "objective.most_rows=0", "out=run")
    assert ended.returncode == 1 and "train.activation_checkpointing=true" in ended.stderr
    assert checkpoint_steps("run")[-1] == 3


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("shard", [False, True])
def test_when_one_process_runs_out_of_memory_all_halve(tiny, rank, shard):
    settings = tiny | HUNGRY | {"objective.rank": rank, "parallel.processes": 2, "parallel.shard": shard}
    halved = train(settings, overwrite=True)
    assert list(series(halved, SIZE).values()) == [4, 4, 4, 2, 2, 2, 2, 2]
    assert_same_metrics(halved, train(tiny | HUNGRY | {"objective.most_rows": 8}), 1e-4)


@pytest.mark.slow
def test_torchrun_restarts_with_the_halved_micro_batch(tiny):
    launcher = support.torchrun(
        2, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--max-restarts=1"
    )
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    arguments = words(tiny | HUNGRY | {"objective.rank": 1, "out": "run"})
    ended = support.run("train", "gpt", *arguments, launcher=launcher, environment=environment)
    assert ended.returncode == 0 and "the micro-batch is now 2" in ended.stderr
    assert list(series("run", SIZE).values()) == [4, 4, 4, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "layout",
    [{}, pytest.param({"parallel.shard": True, "parallel.processes": 2}, marks=pytest.mark.slow)],
    ids=["alone", "shards"],
)
def test_auto_takes_what_fits_and_keeps_to_it(tiny, monkeypatch, layout):
    settings, sizes = (
        tiny | DROPOUT | layout | {"train.batch_size": 64, "train.steps": 2, "model.memory": 16},
        [],
    )
    for free in (2e6, 8e6):
        monkeypatch.setattr(micro_batch_size, "free_memory", lambda *_, free=free: free)
        auto = settings | {"train.micro_batch_size": "auto", "out": f"auto-{free:.0f}"}
        sizes.append(series(train(auto | {"train.stop_at": 1}, "xl"), SIZE)[1])
    assert 1 < sizes[0] < sizes[1] and (layout or sizes[1] / sizes[0] == pytest.approx(4, rel=0.3))
    monkeypatch.setattr(micro_batch_size, "free_memory", lambda *_: 0)
    assert_same_bytes(train(auto, "xl"), train(settings | {"train.micro_batch_size": sizes[1]}, "xl"))


def train_within(room, settings):
    train(settings | {"train.batch_size": 1, "out": "warm"})
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, hard_limit))
    train(settings)


@pytest.mark.slow
@pytest.mark.parametrize("asked", [256, "auto"])
def test_under_a_real_limit_on_memory(tiny, asked):
    large = {
        "model.hidden": 256,
        "model.layers": 12,
        "data.seq_len": 128,
        "train.batch_size": 32,
        "train.steps": 1,
    }
    settings = tiny | large | {"data.valid": 0, "train.micro_batch_size": asked, "out": "run"}
    # In a new process: this one's heap keeps what earlier tests freed, and a limit does not take that away.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(train_within, 500 * 2**20, settings).result()
    found = json.loads(Path("run/etude-memory.json").read_text())["sizes"]
    assert 4 <= series("run", SIZE)[1] < 32  # it stops halving once the passes fit
    assert asked != "auto" or [each["step"] for each in found] == [0]


def test_resuming_at_step_one_million_reads_no_earlier_example_and_no_text(tiny, monkeypatch):
    settings = tiny | {"objective.name": SPIKING["objective.name"], "train.steps": 2 * 10**6, "out": "run"}
    train(settings | {"train.stop_at": 1})
    checkpoints = RunFolder(Path("run")).checkpoints
    values = checkpoints.at(1).values()
    values["progress"] |= {"step": 10**6, "cursor": 8 * 10**6}
    checkpoints.at(1).copy_to(checkpoints.at(10**6), values, {})
    monkeypatch.setattr(shards, "read_pieces", None)
    assert train(settings | {"train.stop_at": 10**6 + 2}).step == 10**6 + 2
    assert last_batches(9) == [0, 10**6, 10**6 + 1]


def last_batches(steps):
    return [int(line.split()[0]) // 8 for line in Path("read.txt").read_text().splitlines()[-steps:]]


@pytest.mark.parametrize("damage", [50, 0])
def test_a_spike_rolls_back_and_skips_the_batches_that_caused_it(tiny, command, damage):
    settings = (
        tiny
        | SPIKING
        | {
            "objective.bad_passages": "[155]",
            "objective.damage": damage,
            "checkpoint.every": 5,
            "eval.every": 8,
        }
    )
    ended = command("train", "gpt", *words(settings), "out=run", "checkpoint.keep=1")
    assert (
        "spiked at step 21. Going back to step 16, to leave out the batches of steps 17 to 21" in ended.stderr
    )
    assert last_batches(14) == list(range(21, 35))
    assert list(series("run", "train/skipped_examples").values()) == [0] * 16 + [40] * 14
    assert max(series("run", "train/loss").values()) < 6 and read_summary("run")["skipped_steps"] == 0
    assert [row["step"] for row in support.read_metrics("run") if "train/loss" in row] == list(range(1, 31))
    assert len(checkpoint_steps("run")) <= 5


def test_rollbacks_do_not_depend_on_where_checkpoints_and_pauses_fall(tiny):
    settings = tiny | SPIKING | DROPOUT | {"objective.bad_passages": [10, 155, 180], "train.steps": None}
    settings |= {"train.epochs": 1.5}
    whole = train(settings | {"checkpoint.every": 0})
    assert series(whole, "train/skipped_examples")[whole.step] == 8 * (
        3 + 5 + 3
    )  # cut short by the start, and by the rollback before
    assert series(whole, "train/epoch")[whole.step] == pytest.approx(1.5, abs=0.01)
    for stop in (2, 13, 17, 18):
        train(settings | {"out": "run", "checkpoint.every": 1, "checkpoint.keep": 1, "train.stop_at": stop})
    assert_same_bytes(train(settings | {"out": "run"}), whole)


def test_a_validation_loss_that_is_not_finite_is_a_spike(tiny):
    result = train(tiny | SPIKING | {"objective.bad_passages": [155], "objective.damage": 0})
    assert last_batches(15) == list(range(20, 35)) and result.status == "finished"


def test_a_rollback_stays_within_its_phase(tiny):
    phases = [{"train.steps": 2}, {"train.steps": 6}]
    train(tiny | SPIKING | {"objective.bad_passages": [17], "phases": phases})
    assert last_batches(6) == list(range(4, 10))


def test_a_rollback_never_goes_into_the_phase_before(tiny):
    settings = (
        tiny | SPIKING | {"objective.bad_passages": [25], "phases": [{"train.steps": 2}, {"train.steps": 6}]}
    )
    settings |= {"out": "run", "checkpoint.every": 1, "checkpoint.keep": 0}
    train(settings | {"train.stop_at": 4})
    support.write("run/checkpoints/step-2/state.json", "")
    with pytest.raises(etude.DivergedError, match="no checkpoint from before that is left"):
        train(settings)


@pytest.mark.parametrize(("passage", "patience"), [(235, 0), *support.slow((155, 1))])
def test_a_run_does_not_end_inside_a_spike(tiny, passage, patience):
    result = train(tiny | SPIKING | {"objective.bad_passages": [passage], "train.patience": patience})
    assert series(result, "train/skipped_examples")[result.step] == 40
    assert max(series(result, "valid/loss").values()) < 6


def test_spikes_without_end_are_divergence(tiny):
    settings = {
        "objective.bad_passages": list(range(80, 400)),
        "train.rollback.most": 2,
        "train.rollback.steps": 0,
    }
    with pytest.raises(etude.DivergedError, match=r"spiked at step 12, after 2 rollbacks.*step-10\."):
        train(tiny | SPIKING | settings | {"checkpoint.every": 1})


@pytest.mark.slow
def test_all_processes_roll_back_together(tiny):
    settings = tiny | SPIKING | {"objective.bad_passages": [159]}
    shards = train(settings | {"parallel.shard": True, "parallel.processes": 2, "out": "shards"})
    assert series(shards, "train/skipped_examples")[30] == 40
    assert_same_metrics(shards, train(settings), 1e-3)
