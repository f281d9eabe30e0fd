"""Trackers, read back from their own local stores. None may reach the network."""

import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest

import etude
from etude.extend import Callback
from etude.reporting import trackers
from etude.reporting.trackers import TrackedRun

import support
from support import assert_same_bytes, series, train, write

WANDB, MLFLOW = {"log.trackers": "wandb"}, {"log.trackers": "mlflow"}
SECRET = "a-secret-key"


pytestmark = pytest.mark.usefixtures("offline_trackers")


@pytest.fixture
def wandb(monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setattr(wandb.util, "image_id_from_k8s", lambda: None)  # it would ask the cluster
    return wandb


@pytest.fixture
def mlflow():
    return pytest.importorskip("mlflow")


def records_in(path):
    """W&B's offline file is a LevelDB log: blocks of 32 KiB, with records that may span them."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) < 7:
            place += left
        _, length, kind = struct.unpack_from("<IHB", content, place)
        parts, place = parts + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def offline_runs():
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = []
    for path in Path("wandb").glob("offline-run-*/*.wandb"):
        run = {"history": [], "config": {}, "summary": {}}
        for record in records_in(path):
            kind = record.WhichOneof("record_type")
            if kind == "history":
                run["history"].append(values(record.history.item))
            elif kind in ("config", "summary"):
                run[kind] |= values(getattr(record, kind).update)
            else:
                run[kind] = getattr(record, kind)
        runs.append(run)
    return sorted(runs, key=lambda run: run["run"].start_time.ToNanoseconds())


def wandb_curve(runs, key):
    return [(row["train/step"], row[key]) for run in runs for row in run["history"] if key in row]


def mlflow_runs(mlflow, experiment="etude"):
    client = mlflow.MlflowClient()
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def mlflow_curve(mlflow, run, key):
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def curve(run, key):
    return list(series(run, key).items())


class Crash(Callback):
    step: int

    def after_step(self, run, metrics):
        if run.step == self.step:
            raise RuntimeError("as it was asked to")


def test_wandb_has_a_paused_and_resumed_run_as_one(wandb, tiny, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["etude", f"checkpoint.mirror=s3://name:{SECRET}@bucket/run"])
    monkeypatch.setenv("WANDB_PROJECT", "from-the-environment")
    settings = tiny | WANDB | {"out": "first", "eval.every": 4, "data.test": 0.2}
    train(settings | {"train.stop_at": 3})
    result = train(settings)
    paused, finished = runs = offline_runs()
    assert paused["run"].run_id == finished["run"].run_id
    assert (finished["run"].project, finished["run"].display_name) == ("from-the-environment", "first")
    for key in ("train/loss", "valid/loss", "test/loss", "initial/loss"):
        assert wandb_curve(runs, key) == curve(result, key)
    assert finished["config"]["model"]["hidden"] == 32
    assert [run["summary"]["etude/status"] for run in runs] == ["paused", "finished"]
    assert all(finished["summary"][f"final/{key}"] == value for key, value in result.metrics.items())
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"s3://bucket/run" in stored and SECRET.encode() not in stored
    assert wandb.run is None


@pytest.mark.slow
def test_wandb_after_overwrite_a_crash_and_in_the_users_own_run(wandb, tiny):
    settings = tiny | WANDB | {"out": "run", "log.project": "mine"}
    train(settings)
    with pytest.raises(RuntimeError):
        train(settings | {"callbacks": [Crash(step=3)]}, overwrite=True)
    with wandb.init(project="opened", config={"own": 1}) as opened:
        result = train(settings)
        assert wandb.run is opened
        opened.log({"afterwards": 1})
    first, crashed, users = offline_runs()
    assert first["run"].run_id != crashed["run"].run_id and first["run"].project == "mine"
    assert (first["exit"].exit_code, crashed["exit"].exit_code) == (0, 1)
    assert users["run"].project == "opened" and users["history"][-1]["afterwards"] == 1
    assert wandb_curve([users], "train/loss") == curve(result, "train/loss")


def test_mlflow_has_each_step_once(mlflow, tiny):
    """Tracked only from the second command on, which loses the steps after its checkpoint."""
    settings = tiny | {"out": "run", "checkpoint.every": 4, "eval.every": 4}
    train(settings | {"train.stop_at": 2})
    with pytest.raises(RuntimeError):
        train(settings | MLFLOW | {"callbacks": [Crash(step=7)]})
    assert [run.info.status for run in mlflow_runs(mlflow)] == ["FAILED"]
    result = train(settings | MLFLOW | {"checkpoint.keep": 5})
    (run,) = mlflow_runs(mlflow)
    for key in ("train/loss", "valid/loss", "initial/loss"):
        assert mlflow_curve(mlflow, run, key) == curve(result, key)
    assert (run.info.status, run.info.run_name, run.data.params["model.hidden"]) == ("FINISHED", "run", "32")
    assert (run.data.params["checkpoint.keep"], run.data.tags["etude.now.checkpoint.keep"]) == ("2", "5")
    assert run.data.metrics["final/valid/loss"] == result.metrics["valid/loss"]
    train(settings | MLFLOW | {"train.stop_at": 1}, overwrite=True)
    assert sorted(run.info.status for run in mlflow_runs(mlflow)) == ["FINISHED", "KILLED"]


@pytest.mark.slow
def test_mlflow_takes_the_users_run_or_experiment(mlflow, tiny, monkeypatch):
    settings = tiny | MLFLOW | {"train.steps": 1}
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "theirs")
    with mlflow.start_run() as opened:
        train(settings)
        (run,) = mlflow_runs(mlflow, "theirs")
        assert (run.info.run_id, run.info.status) == (opened.info.run_id, "RUNNING")
        assert "train/loss" in run.data.metrics
    train(settings | {"seed": 1})
    assert len(mlflow_runs(mlflow, "theirs")) == 2


@pytest.mark.slow
def test_mlflows_default_database_hears_only_from_rank_zero(mlflow, tiny):
    del os.environ["MLFLOW_TRACKING_URI"], os.environ["MLFLOW_ALLOW_FILE_STORE"]
    settings = tiny | MLFLOW | {"parallel.processes": 2, "log.project": "mine"}
    train(settings | {"train.stop_at": 3})
    result = train(settings)
    (run,) = mlflow_runs(mlflow, "mine")
    assert Path("mlflow.db").is_file() and run.info.status == "FINISHED"
    assert mlflow_curve(mlflow, run, "train/loss") == curve(result, "train/loss")


def test_both_leave_training_as_it_is_and_hear_nothing_of_the_text(wandb, mlflow, tiny):
    class Watch(Callback):
        seen: ClassVar[list] = []

        def after_step(self, run, metrics):
            handlers = [signal.getsignal(number).__name__ for number in (signal.SIGINT, signal.SIGTERM)]
            self.seen.append((handlers, random.getstate(), np.random.get_state()[1].tobytes()))

    secret = support.write_rows("secret.jsonl", ["Zanzibar " * 20 + str(index) for index in range(60)])
    settings = tiny | {"data.train": secret, "data.confidential": True, "train.steps": 2}
    settings |= {"eval.samples.prompts": write("p.txt", "Zanzibar"), "callbacks": [Watch()]}
    plain, state = train(settings | {"out": "plain"}), random.getstate()
    assert_same_bytes(etude.train("gpt", **settings, log={"trackers": ["wandb", "mlflow"]}), plain)
    assert Watch.seen == Watch.seen[:1] * 4 and random.getstate() == state
    for store in ("wandb", "store"):
        stored = b"".join(path.read_bytes() for path in Path(store).rglob("*") if path.is_file())
        assert b"secret.jsonl" in stored and b"anzibar" not in stored


def test_mlflows_draws_leave_the_global_generator_alone(mlflow, tiny, monkeypatch):
    """Its file store draws a digit for each zero that a new experiment's id begins with, 1 time in 10."""
    ids = SimpleNamespace(uuid4=lambda: uuid.UUID(int=10**18 + 12345))
    monkeypatch.setattr("mlflow.utils.name_utils.uuid", ids)
    monkeypatch.setattr("mlflow.utils.name_utils.random", random)  # as before any run of this process
    state = random.getstate()
    train(tiny | MLFLOW | {"train.steps": 1})
    (run,) = mlflow_runs(mlflow)
    assert run.info.experiment_id.startswith("12345") and len(run.info.experiment_id) == 18
    assert random.getstate() == state


def test_the_first_display_of_a_process_leaves_the_global_generator_alone():
    """Importing `rich` draws from it."""
    program = (
        "import random; from etude.api import open_display; state = random.getstate()\n"
        "with open_display(quiet=False): assert random.getstate() == state"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_neither_hears_of_the_machine_or_its_folders(wandb, mlflow, tiny, tmp_path, monkeypatch):
    del os.environ["WANDB__DISABLE_STATS"], os.environ["WANDB__SAVE_REQUIREMENTS"]
    monkeypatch.setenv("SLURM_JOB_ACCOUNT", "the-budget-code")
    monkeypatch.setattr(socket, "gethostname", lambda: "the-machine")
    monkeypatch.setattr(sys, "argv", [sys.executable, "train", "gpt", f"out={tmp_path / 'run'}"])
    train(tiny | {"train.steps": 1, "out": "run", "log.trackers": ["wandb", "mlflow"]})
    (folder,) = Path("wandb").glob("offline-run-*")  # what a sync uploads is its records and its files
    records = list(records_in(next(folder.glob("*.wandb"))))
    assert not {"environment", "stats", "files"} & {record.WhichOneof("record_type") for record in records}
    assert not list((folder / "files").iterdir())
    (run,) = mlflow_runs(mlflow)
    for sent in (str(records), str([run.data.params, run.data.tags, run.info.user_id])):
        assert "stories.jsonl" in sent
        for private in ("the-machine", "the-budget-code", str(tmp_path.parent), sys.prefix):
            assert private not in sent
    assert "train gpt out=run" in offline_runs()[0]["summary"]["etude/command"]


@pytest.mark.parametrize(
    ("name", "module", "command"), [("wandb", "wandb", "wandb"), ("mlflow", "alembic", "alembic")]
)
def test_a_missing_package_is_named_before_any_work(name, module, command, monkeypatch):
    del os.environ["MLFLOW_TRACKING_URI"]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(etude.ConfigError, match=f"log.trackers={name} .*pip install .*{command}"):
        train({"data.train": "missing.txt", "log.trackers": name})


def test_a_store_that_goes_away_is_one_warning(mlflow, tiny, capsys):
    class Remove(Callback):
        def after_step(self, run, metrics):
            if run.step == 3:
                support.wait_for(lambda: any(Path("store").rglob("loss")))
                Path("store").rename("gone")

    settings = tiny | MLFLOW | {"callbacks": [Remove()]}
    result = etude.train("gpt", **settings)
    assert result.status == "finished" and list(series(result, "train/loss")) == list(range(1, 9))
    assert capsys.readouterr().err.count("nothing more goes to mlflow") == 1
    assert "nothing more goes to mlflow" in (result.folder / "etude-history.jsonl").read_text()


class Listed(TrackedRun):
    rows: ClassVar[list] = []

    def open(self):
        self.rows.clear()
        return 0

    def send(self, rows):
        self.rows.extend(rows)

    def end(self, status, reason, final):
        pass


def test_training_does_not_wait_for_a_tracker(wandb, tiny, monkeypatch, capsys):
    answers = threading.Event()
    monkeypatch.setitem(trackers._RUNS, "wandb", Listed)
    monkeypatch.setattr(Listed, "send", lambda self, rows: answers.wait())
    monkeypatch.setattr("etude.reporting.trackers.WAIT_SECONDS", 0)
    assert etude.train("gpt", **tiny | WANDB).status == "finished"
    answers.set()
    assert "it had not taken everything" in capsys.readouterr().err


@pytest.mark.slow
def test_steps_are_sent_again_after_a_rollback_and_not_after_a_phase(wandb, tiny, monkeypatch):
    monkeypatch.setitem(trackers._RUNS, "wandb", Listed)
    result = train(tiny | WANDB | {"phases": [{"share": 0.5}, {"share": 0.5}]})
    assert [(row.step, row.metrics["train/loss"]) for row in Listed.rows] == curve(result, "train/loss")
    spiking = {
        "objective.name": "toy_objectives:Spiking",
        "objective.bad_passages": [35],
        "checkpoint.every": 2,
    }
    rollback = {"train.rollback.ratio": 2, "train.rollback.patience": 1, "train.rollback.steps": 1}
    result = train(tiny | WANDB | spiking | rollback)
    assert [row.step for row in Listed.rows] == [
        1,
        2,
        3,
        4,
        4,
        5,
        6,
        7,
        8,
    ]  # step 5 spiked, and it went back to 3
    assert {row.step: row.metrics["train/loss"] for row in Listed.rows} == series(result, "train/loss")
