"""A run's mirror, in a folder. `test_s3.py` has it on a server."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from faults import before_each, files_in, hurry_the_mirror, spoil

from etude.assembly import mirror
from etude.errors import InputError
from etude.runs.checkpoint import Checkpoint
from etude.runs.mirror_sync import Sender
from etude.utils.remote_fs import RemoteFS, UnreachableError

import support
from support import assert_same_bytes, checkpoint_steps, train, wait_for, words, write

INDEX = Path("mirror/etude-mirror.json")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    hurry_the_mirror(monkeypatch)


def settings_for(stories):
    return support.tiny_settings(stories) | {"checkpoint.every": 2, "eval.every": 2, "model.dropout": 0.1}


@pytest.fixture
def mirrored(stories):
    return settings_for(stories) | {"checkpoint.mirror": "mirror", "out": "run"}


@pytest.fixture(scope="module")
def twin(stories, tmp_path_factory):
    return train(settings_for(stories) | {"out": tmp_path_factory.mktemp("twin")})


@pytest.fixture(scope="module")
def halfway(stories, tmp_path_factory):
    """A run that paused at step 6, and its mirror."""
    folder = tmp_path_factory.mktemp("halfway")
    places = {"out": folder / "run", "checkpoint.mirror": folder / "mirror"}
    train(settings_for(stories) | places | {"train.stop_at": 6})
    return folder


@pytest.fixture
def new_machine(halfway):
    shutil.copytree(halfway / "mirror", "mirror")


@pytest.fixture
def old_machine(halfway):
    shutil.copytree(halfway, ".", dirs_exist_ok=True)


def edit_index(**changes):
    write(INDEX, json.dumps(json.loads(INDEX.read_text()) | changes))


def test_an_empty_disk_goes_on_from_the_mirror_and_then_finds_the_run_finished(mirrored, twin, command):
    del mirrored["out"]
    write("mirror/notes.txt", "mine")
    folder = train(mirrored | {"train.stop_at": 5}).folder
    shutil.rmtree("runs")
    ended = command("train", "gpt", *words(mirrored))
    assert "checkpoints/step-5" in ended.stderr and "is up to date" in ended.stderr
    assert_same_bytes(folder, twin)
    finished = files_in(folder)
    assert files_in("mirror") == finished | {Path("notes.txt"): b"mine"}
    assert checkpoint_steps("mirror") == checkpoint_steps(twin)
    shutil.rmtree("runs")
    assert not train(mirrored).trained
    assert files_in(folder) == finished


def test_every_instant_of_the_mirror_has_a_checkpoint_and_its_logs(old_machine, mirrored, monkeypatch):
    seen, order = [], []

    def look(_, *arguments):
        order.append(Path(arguments[-1]))
        whole = [
            s
            for s in checkpoint_steps("mirror")
            if Path(f"mirror/checkpoints/step-{s}/manifest.json").exists()
        ]
        for step in whole:
            Checkpoint(support.find_checkpoint("mirror", step)).verify()
        seen.append(bool(whole) and support.last_logged_step("mirror") >= whole[-1])

    for method in ("upload", "delete"):
        before_each(monkeypatch, RemoteFS, method, look)
    train(mirrored | {"checkpoint.keep": 1, "checkpoint.every": 1})
    assert len(seen) > 20 and all(seen)
    assert [path.name for path in order if path.parent.name == "step-8"][-1] == "manifest.json"
    assert files_in("mirror") == files_in("run")


@pytest.mark.parametrize(
    "operations", [2, 9, 14, *(pytest.param(n, marks=pytest.mark.slow) for n in range(15, 45))]
)
def test_an_upload_may_be_cut_off_anywhere(operations, new_machine, mirrored, twin, monkeypatch):
    left = iter(range(operations))

    def fail(*_):
        if next(left, None) is None:
            raise UnreachableError("cut off.")

    with monkeypatch.context() as patch:
        for method in ("upload", "delete"):
            before_each(patch, RemoteFS, method, fail)
        train(mirrored)
    shutil.rmtree("run")
    assert_same_bytes(train(mirrored), twin)
    assert files_in("mirror") == files_in("run")


@pytest.mark.parametrize("harm", [spoil, Path.unlink])
def test_a_damaged_checkpoint_is_passed_over_and_replaced(harm, new_machine, mirrored, twin, command):
    harm(Path("mirror/checkpoints/step-6/weights.safetensors"))
    ended = command("train", "gpt", *words(mirrored))
    assert "mirror/checkpoints/step-6 is damaged or incomplete" in ended.stderr
    assert "Resuming from run/checkpoints/step-4" in ended.stderr
    assert_same_bytes("run", twin)
    assert files_in("mirror") == files_in("run")


def test_a_mirror_without_an_intact_checkpoint_is_not_trained_over(new_machine, mirrored):
    for path in Path("mirror").glob("checkpoints/*/state.json"):
        spoil(path)
    before = files_in("mirror")
    with pytest.raises(InputError, match="no intact checkpoint left"):
        train(mirrored)
    assert files_in("mirror") == before and not Path("run").exists()


def test_a_damaged_model_is_written_again(new_machine, mirrored, twin):
    train(mirrored)
    shutil.rmtree("run")
    spoil("mirror/model/model.safetensors")
    assert_same_bytes(train(mirrored), twin)
    assert files_in("mirror") == files_in("run")


def test_the_mirror_mends_a_damaged_checkpoint_here(old_machine, mirrored, command):
    spoil("run/checkpoints/step-6/weights.safetensors")
    assert "Resuming from run/checkpoints/step-6" in command("train", "gpt", *words(mirrored)).stderr


def test_a_machine_that_fell_behind_takes_the_mirrors_progress(old_machine, mirrored, twin):
    train(mirrored | {"out": "other"})
    assert not train(mirrored).trained
    assert_same_bytes("run", twin)


def test_a_mirror_that_turns_out_to_be_ahead_is_left_alone(old_machine, mirrored, monkeypatch, command):
    train(mirrored | {"out": "other"})
    before, failures = files_in("mirror"), [UnreachableError("away.")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    before_each(monkeypatch, RemoteFS, "read", fail_once)
    assert "is ahead of this machine" in command("train", "gpt", *words(mirrored), "train.stop_at=7").stderr
    assert files_in("mirror") == before


def test_a_command_stops_writing_when_another_takes_over(old_machine, mirrored, monkeypatch, command):
    send, taken = Sender.send, threading.Event()

    def send_and_lose(*arguments):
        send(*arguments)
        edit_index(writer="another")
        taken.set()

    monkeypatch.setattr(Sender, "send", send_and_lose)
    waiting = support.after_each_step(monkeypatch, lambda _: wait_for(taken.is_set))
    assert "taken over by another command" in command("train", "gpt", *words(mirrored | waiting)).stderr
    assert not Path("mirror/model").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objects": {"../escaped": None}}, "outside the run"),
        ({"objects": {"checkpoints/step-1/../../../escaped": None}}, "outside the run"),
        ({"objects": {"/escaped": None}}, "outside the run"),
        ({"objects": []}, "damaged etude-mirror.json"),
        ({"frozen": {"6": ["checkpoints/../escaped"]}}, "damaged etude-mirror.json"),
        ({"format": 3}, "a later Etude"),
    ],
)
def test_an_unsound_index_is_refused(changes, message, new_machine, mirrored):
    edit_index(**changes)
    write("escaped", "mine")
    with pytest.raises(InputError, match=message):
        train(mirrored, overwrite=True)
    assert Path("escaped").read_text() == "mine" and not Path("run").exists()


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/step-2/mine.txt", "model/a.bin", INDEX.name])
def test_foreign_files_in_the_way_are_refused(name, mirrored):
    write(f"mirror/{name}", "mine")
    with pytest.raises(InputError, match=name):
        train(mirrored, overwrite=True)
    assert [path.read_text() for path in Path("mirror").rglob("*") if path.is_file()] == ["mine"]


def test_foreign_files_that_come_later_are_kept(old_machine, mirrored, command):
    mine = [write(f"mirror/{name}", "mine") for name in ("model/config.json", "checkpoints/step-4/mine.txt")]
    ended = command("train", "gpt", *words(mirrored))
    assert "model/config.json, which Etude did not write" in ended.stderr and "is behind" in ended.stderr
    mine[0].rename("moved.json")
    assert "is up to date" in command("train", "gpt", *words(mirrored)).stderr
    assert Path("moved.json").read_text() == mine[1].read_text() == "mine"


def test_the_mirror_replaces_no_file_of_the_users_here(new_machine, mirrored):
    write("run/config.yaml", "mine")
    with pytest.raises(InputError, match="in the way"):
        train(mirrored)
    assert files_in("run") == {Path("config.yaml"): b"mine"}
    with pytest.raises(InputError, match="is inside out"):
        train(mirrored | {"checkpoint.mirror": "run/copy"})


def test_the_users_files_in_the_run_folder_stay_there(new_machine, mirrored):
    mine = write("run/pictures/cat.png", "mine")
    train(mirrored)
    assert mine.read_text() == "mine" and not Path("mirror/pictures").exists()


def test_a_speech_run_has_pictures_and_no_tokenizer(hums):
    small = {"model.layers": 1, "model.hidden": 32, "train.steps": 2, "train.batch_size": 4, "eval.every": 1}
    settings = small | {
        "data.train": hums,
        "train.device": "cpu",
        "checkpoint.mirror": "mirror",
        "out": "run",
    }
    train(settings | {"train.stop_at": 1}, "tera")
    pictures = files_in("run/pictures")
    shutil.rmtree("run")
    assert train(settings, "tera").status == "finished"
    assert pictures and pictures.items() < files_in("run/pictures").items()
    assert files_in("mirror") == files_in("run")


def test_another_run_is_refused_even_with_overwrite(new_machine, mirrored):
    before = files_in("mirror")
    for overwrite in (False, True):
        with pytest.raises(InputError, match="holds another run:\n  seed was 0, and is now 1"):
            train(mirrored | {"seed": 1}, overwrite=overwrite)
    train(mirrored | {"seed": 1, "checkpoint.mirror": None, "train.stop_at": 1})
    with pytest.raises(InputError, match="holds another run than run"):
        train(mirrored | {"seed": 1})
    assert files_in("mirror") == before


def test_overwrite_replaces_the_run_in_both_places(old_machine, mirrored):
    write("mirror/notes.txt", "mine")
    train(mirrored | {"train.steps": 2}, overwrite=True)
    assert files_in("mirror") == files_in("run") | {Path("notes.txt"): b"mine"}
    assert checkpoint_steps("mirror")[-1] == 2


def test_a_requeued_job_does_not_overwrite_its_own_mirror(mirrored, monkeypatch, command):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("etude.workflows.train.THIS_PROCESS", "the first process")
    train(mirrored | {"train.stop_at": 2}, overwrite=True)
    shutil.rmtree("run")
    monkeypatch.setattr("etude.workflows.train.THIS_PROCESS", "the second process")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming" in command("train", "gpt", *words(mirrored), "train.stop_at=3", "--overwrite").stderr


def test_a_branch_goes_on_without_its_parent(mirrored, twin):
    shutil.copytree(twin, "parent")
    branch = {"train.branch_from": "parent", "train.steps": 10, "train.device": "cpu"}
    whole = train(branch | {"out": "whole"})
    train(branch | {"checkpoint.mirror": "mirror", "train.stop_at": 6})
    shutil.rmtree("runs"), shutil.rmtree("parent")
    resumed = train(branch | {"checkpoint.mirror": "mirror"})
    assert files_in(resumed.folder / "model") == files_in(whole.folder / "model")


def test_a_stuck_upload_holds_up_nothing_and_outlasts_pruning(mirrored, twin, monkeypatch, command):
    stuck, released, sources = threading.Event(), threading.Event(), []

    def stick(_, source, path):
        if path.endswith("step-1/optimizer.safetensors"):
            stuck.set()
            released.wait()
            sources.append(source.exists())

    before_each(monkeypatch, RemoteFS, "upload", stick)
    waiting = support.after_each_step(monkeypatch, lambda run: run.step == 2 and wait_for(stuck.is_set))
    monkeypatch.setattr(mirror, "WAIT_SECONDS", 0.05)
    ended = command(
        "train", "gpt", *words(mirrored | waiting | {"checkpoint.every": 1, "checkpoint.keep": 1})
    )
    assert ended.returncode == 0 and "is behind run: no checkpoint" in ended.stderr
    assert 1 not in checkpoint_steps("run")
    released.set()
    wait_for(lambda: all(thread.name != "mirror" for thread in threading.enumerate()))
    assert sources == [True]
    assert not train(mirrored).trained
    assert files_in("mirror") == files_in("run")
    assert_same_bytes("run", twin)


@pytest.mark.slow
def test_sharded_checkpoints_are_mirrored(mirrored):
    sharded = mirrored | {"parallel.processes": 2, "parallel.shard": True}
    whole = train(sharded | {"out": "whole", "checkpoint.mirror": None})
    train(sharded | {"train.stop_at": 5})
    assert Path("mirror/checkpoints/step-5/weights").is_dir()
    shutil.rmtree("run")
    ended = support.run("train", "gpt", *words(sharded), launcher=support.torchrun(2))
    assert "Resuming from run/checkpoints/step-5" in ended.stderr
    assert_same_bytes("run", whole)
    assert files_in("mirror") == files_in("run")
