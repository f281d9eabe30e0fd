import gc
import io
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress

# Two test processes share two cores. Tests of threading ask for more with train.threads.
os.environ["OMP_NUM_THREADS"] = "1"
# Or each process that a test starts would compile all of the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tests import onnxruntime themselves, and it would report to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

from etude.cli.main import main

import fork_server
import support
import task_rows
import tones

with suppress(ImportError):  # `make gpu-check` does not need it, and its machine may lack it
    from hypothesis import settings

    settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
    settings.load_profile("quick")


# Far above what a test takes, so that only one that hangs reaches it, even on a busy machine.
QUICK_TEST_SECONDS, SLOW_TEST_SECONDS = 300, 1200


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # or every full collection would scan all that has been imported
    gc.set_threshold(100_000)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))
        if config.pluginmanager.hasplugin("timeout"):  # `make gpu-check` has a limit of its own
            is_slow = any(item.iter_markers("slow")) or any(item.iter_markers("hub"))
            item.add_marker(pytest.mark.timeout(SLOW_TEST_SECONDS if is_slow else QUICK_TEST_SECONDS))


@pytest.fixture(scope="session", autouse=True)
def forked_ranks():
    """Spare the ranks of a run that a test launches from importing PyTorch again."""
    with pytest.MonkeyPatch.context() as patch:
        if fork_server.AVAILABLE and not torch.cuda.is_available():
            patch.setattr(subprocess, "Popen", fork_server.PopenForkingRanks)
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ETUDE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    """JSON Lines of short documents of unequal length."""
    return support.write_rows(tmp_path_factory.mktemp("data") / "stories.jsonl", support.stories(120))


@pytest.fixture(scope="session")
def hums(tmp_path_factory):
    """A table of short recordings, with their labels. Tests must not change it."""
    return tones.table(tmp_path_factory.mktemp("hums"))


@pytest.fixture
def tiny(stories):
    """Settings for a run that takes a fraction of a second."""
    return support.tiny_settings(stories)


@pytest.fixture(scope="session")
def trained(stories, private_cache, tmp_path_factory):
    """A finished run of each recipe, trained far enough to have opinions. Tests must not change it."""
    runs = {}

    def run(recipe="gpt"):
        if recipe not in runs:
            longer = {"train.steps": 80, "data.seq_len": 48, "out": tmp_path_factory.mktemp("run") / recipe}
            grouped = {"model.kv_heads": 2} if recipe == "gpt" else {"optim.lr": 0.01}
            longer["train.steps"] *= 3 if recipe == "glm" else 1  # it has more to learn
            runs[recipe] = support.train(support.tiny_settings(stories) | longer | grouped, recipe)
        return runs[recipe]

    return run


@pytest.fixture
def command(monkeypatch, capsys):
    """The command in this process, which spares importing PyTorch again."""

    def command(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["etude", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return command


@pytest.fixture(scope="session")
def base(private_cache, tmp_path_factory):
    """A tiny model of each recipe to fine-tune, whose tokenizer knows the words of `task_rows`."""
    runs = {}

    def model(recipe="bert"):
        if recipe not in runs:
            folder = tmp_path_factory.mktemp("base")
            text = support.write_rows(folder / "text.jsonl", [row["text"] for row in task_rows.classify()])
            settings = support.tiny_settings(text) | {
                "data.seq_len": 64,
                "train.steps": 30,
                "out": folder / "run",
            }
            runs[recipe] = support.train(settings, recipe).folder
        return runs[recipe]

    return model


@pytest.fixture
def tune(base):
    """Fine-tune on a file, or on the table of `task_rows` with that name."""

    def run(recipe, data=None, model="bert", **settings):
        data = data or recipe
        data = task_rows.file_of(data) if isinstance(data, str) and hasattr(task_rows, data) else data
        start = {
            "data.train": data,
            "model.pretrained": base(model) if model in ("bert", "gpt", "gpt2", "glm", "xl") else model,
        }
        quick = {
            "train.steps": 60,
            "train.batch_size": 16,
            "optim.lr": 3e-3,
            "train.device": "cpu",
            "eval.every": 0,
        }
        return support.train(
            start | quick | {key.replace("__", "."): v for key, v in settings.items()}, recipe
        )

    return run


def waiting(link):
    return bool(select.select([link], [], [], 0)[0])


@pytest.fixture
def offline_trackers(tmp_path):
    """Every address that a tracker might call is a socket of this test's, and nothing may connect to it."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("WANDB_", "MLFLOW_", "DATABRICKS_", "KUBERNETES_"))
        and not name.upper().endswith("_PROXY")
    }
    with socket.create_server(("127.0.0.1", 0)) as trap:
        address = f"http://127.0.0.1:{trap.getsockname()[1]}"
        before = dict(os.environ)
        os.environ.clear()
        os.environ.update(
            environment,
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "WANDB_BASE_URL"), address),
            **{f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")},
            WANDB__STATS_COREWEAVE_METADATA_BASE_URL=address,
            WANDB__DISABLE_STATS="true",
            WANDB__SAVE_REQUIREMENTS="false",
            WANDB_MODE="offline",
            WANDB_ERROR_REPORTING="false",
            WANDB_DIR=str(tmp_path),
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_ALLOW_FILE_STORE="true",  # a database takes seconds to make
            MLFLOW_TRACKING_URI=(tmp_path / "store").as_uri(),
        )
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()
        os.environ.clear()
        os.environ.update(before)
        if waiting(trap):
            with trap.accept()[0] as caller:
                pytest.fail(f"Something called out: {caller.recv(200) if waiting(caller) else b''!r}")
