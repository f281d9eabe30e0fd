"""Data and mirrors on a real S3-compatible server, which `.ci/run` starts; see `servers.py`."""

import logging
import os
import shutil
import signal
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from etude.runs import mirror_sync
from etude.utils.logging import MessageHandler

import support
from servers import BUCKET, S3_KEY, S3_PORT, S3_SECRET, Line, s3_client, s3_environment, serving
from support import assert_same_bytes, train, wait_for, words

pytestmark = pytest.mark.skipif(S3_PORT not in os.environ, reason="needs the server that .ci/run starts")


@pytest.fixture
def s3(monkeypatch, stories):
    """Etude reaches the server through a line that can be cut, and the test directly."""
    port, key, secret = int(os.environ[S3_PORT]), os.environ[S3_KEY], os.environ[S3_SECRET]
    with serving(Line(port)) as line:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in s3_environment(line.port, key, secret).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("ETUDE_CACHE", str(Path("cache").absolute()))
        client, folder = s3_client(port, key, secret), f"{BUCKET}/{uuid.uuid4().hex}"
        client.put_file(str(stories), f"{folder}/data/stories.jsonl")
        settings = support.tiny_settings(f"s3://{folder}/data") | {"checkpoint.every": 2}
        settings["checkpoint.mirror"] = f"s3://{folder}/run"
        yield SimpleNamespace(
            client=client, folder=folder, line=line, key=key, secret=secret, settings=settings
        )


@pytest.fixture
def no_retries(monkeypatch):
    import fsspec

    once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", once)
    for name, seconds in {"LOOK_SECONDS": 0.01, "RETRY_SECONDS": 0.01, "OUTAGE_SECONDS": 0}.items():
        monkeypatch.setattr(mirror_sync, name, seconds)


def empty_the_disk():
    shutil.rmtree("runs"), shutil.rmtree("cache")


def test_a_new_machine_goes_on_and_no_credential_is_kept(s3, tiny, command, monkeypatch):
    first = command("train", "gpt", *words(s3.settings), "train.stop_at=5")
    empty_the_disk()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-one")  # this time they are in the URLs
    typed = [word.replace("s3://", f"s3://{s3.key}:{s3.secret}@") for word in words(s3.settings)]
    second = command("train", "gpt", *typed)
    assert "checkpoints/step-5" in second.stderr and "is up to date" in second.stderr
    (run,) = Path("runs").iterdir()
    assert_same_bytes(
        run, train(tiny | {"data.train": [{"path": tiny["data.train"], "name": "data"}], "out": "twin"})
    )
    there = s3.client.cat(s3.client.find(f"{s3.folder}/run"))
    assert there[f"{s3.folder}/run/model/model.safetensors"] == (run / "model/model.safetensors").read_bytes()
    steps = {int(name.split("/step-")[1].split("/")[0]) for name in there if "/step-" in name}
    assert sorted(steps) == support.checkpoint_steps(run)
    here = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert [name for name, data in (here | there).items() if s3.secret.encode() in name.encode() + data] == []
    assert s3.secret not in first.stdout + first.stderr + second.stdout + second.stderr


def test_a_lora_run_has_its_frozen_weights_there_once(s3, trained, stories):
    shutil.copytree(trained().folder / "model", "base")
    lora = {"model.pretrained": "base", "model.lora.rank": 2, "data.train": stories, "data.seq_len": 16}
    lora |= {"train.steps": 4, "train.batch_size": 4, "train.device": "cpu", "checkpoint.every": 1}
    twin = train(lora | {"out": "twin"}, "finetune")
    mirrored = lora | {"checkpoint.mirror": s3.settings["checkpoint.mirror"], "out": "run"}
    train(mirrored | {"train.stop_at": 2}, "finetune")
    shutil.rmtree("run"), shutil.rmtree("base")
    assert_same_bytes(train(mirrored, "finetune"), twin)
    (frozen,) = Path("run/checkpoints").glob("frozen-*")
    there = [name for name in s3.client.find(f"{s3.folder}/run") if "frozen-" in name]
    assert there == [f"{s3.folder}/run/checkpoints/{frozen.name}"]


def test_an_outage_delays_only_the_upload(s3, no_retries, command, monkeypatch, caplog):
    said = []

    def cut_and_mend(run):
        s3.line.cut = run.step < 6 or run.step == 8
        if awaited := {5: "falling behind", 6: "has caught up"}.get(run.step):
            wait_for(lambda: any(awaited in message for message in said))

    cutting = support.after_each_step(monkeypatch, cut_and_mend)
    monkeypatch.setattr(logging.getLogger("etude"), "handlers", [MessageHandler(said.append, logging.INFO)])
    with caplog.at_level(logging.INFO, "etude"):
        assert command("train", "gpt", *words(s3.settings | cutting)).returncode == 0
    last = [message for message in said if not message.startswith("Using ")][-1]  # the sample's model
    assert "is behind runs/" in last and "it has step" in last
    assert not s3.client.exists(f"{s3.folder}/run/summary.json")
    ended = command("train", "gpt", *words(s3.settings))
    assert ended.returncode == 0 and "the copy in the cache" in ended.stderr and "is behind" in ended.stderr
    s3.line.cut = False
    assert "is up to date" in command("train", "gpt", *words(s3.settings)).stderr
    empty_the_disk()
    assert not train(s3.settings).trained


def test_a_run_does_not_begin_without_its_mirror(s3, no_retries, tiny, command, monkeypatch):
    def failure(mirror=s3.settings["checkpoint.mirror"]):
        ended = command("train", "gpt", *words(tiny), f"checkpoint.mirror={mirror}")
        assert ended.returncode == 2 and not list(Path().rglob("metrics.jsonl"))
        return ended.stderr

    s3.line.cut = True
    assert f"s3://{s3.folder}/run cannot be reached" in failure()
    s3.line.cut = False
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-one")
    assert "refused access" in failure()


def test_faults_of_the_data_are_told_apart(s3, no_retries, command, monkeypatch):
    def failure(url):
        ended = command("prepare", "gpt", f"data.train={url}")
        assert ended.returncode == 2
        return ended.stderr

    assert f"nothing found at s3://{s3.folder}/lost.txt" in failure(f"s3://{s3.folder}/lost.txt")
    assert "nothing found at s3://no-such-bucket/*.txt" in failure("s3://no-such-bucket/*.txt")
    assert f"Error: data.train: s3://{s3.folder}/data refused" in failure(f"s3://ann:wrong@{s3.folder}/data")
    s3.line.cut = True
    assert "cannot be reached" in failure(f"s3://{s3.folder}/data/*.jsonl")


@pytest.mark.slow
def test_a_missing_extra_is_named(s3):
    support.write("s3fs.py", "raise ImportError")
    assert "pip install 'etude[s3]'" in support.run("prepare", "gpt", *words(s3.settings)).stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_machine_that_is_lost_mid_run_is_replaced(s3):
    settings = s3.settings | {"train.steps": 300, "checkpoint.every": 10, "parallel.processes": 2}
    process = support.start("train", "gpt", *words(settings))
    wait_for(lambda: len(s3.client.glob(f"{s3.folder}/run/checkpoints/*/manifest.json")) > 1, process, 0.1)
    process.send_signal(signal.SIGKILL)
    support.finish(process)
    empty_the_disk()
    assert "Resuming from" in support.run("train", "gpt", *words(settings)).stderr
    (run,) = Path("runs").iterdir()
    assert_same_bytes(run, train(settings | {"out": "twin", "checkpoint.mirror": None}))
