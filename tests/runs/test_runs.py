"""Which run a command means, and what becomes of its folder."""

import json
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
import yaml

import etude
from etude.assembly import defaults
from etude.extend import Callback
from etude.runs import checkpoint_writer
from etude.runs.record import History

import support
from support import assert_same_bytes, checkpoint_steps, find_checkpoint, load_tensors, series, train, write


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in Path(folder).rglob("*")
    }


def test_the_folder_follows_the_data_and_the_keys_that_matter(tiny, stories):
    folder = train(tiny | {"train.stop_at": 1}).folder
    assert folder.parent == Path("runs").absolute()
    assert folder.name.startswith("gpt-stories-")
    free = {
        "train.stop_at": 2,
        "train.micro_batch_size": 2,
        "log.every": 5,
        "checkpoint.keep": 1,
        "train.steps": "8",
    }
    assert train(tiny | free | {"data.train": shutil.copy(stories, ".")}).folder == folder
    edited = support.write_rows("stories.jsonl", support.stories(121))
    for change in ({"seed": 1}, {"optim.lr": 0.01}, {"data.train": edited}, {"data.valid": 0.2}):
        assert train(tiny | change | {"train.stop_at": 1}).folder != folder


def test_a_finished_run_is_left_alone(tiny):
    first = train(tiny)
    before = snapshot(first)
    again = train(tiny | {"log.every": 2})
    assert (again.trained, again.status, again.metrics) == (False, "finished", first.metrics)
    assert snapshot(first) == before


def test_changes_are_refused_by_name_unless_overwriting(tiny, stories):
    settings = tiny | {"out": "run", "optim.lr": 0.01, "data.train": shutil.copy(stories, ".")}
    train(settings)
    notes = write("run/notes.txt", "mine")
    for change, message in [
        ({"optim.lr": 0.03}, "optim.lr was 0.01, and is now 0.03"),
        ({"optim.lr": None}, "optim.lr was 0.01, and is now the default"),
        ({"seed": 4}, "seed was 0, and is now 4"),
    ]:
        with pytest.raises(etude.ConfigError, match=message):
            train(settings | change)
    with pytest.raises(etude.ConfigError, match="the recipe was gpt, and is now gpt2"):
        train(settings, "gpt2")
    write("stories.jsonl", stories.read_text(encoding="utf-8").replace("cat", "cow"))
    with pytest.raises(etude.ConfigError, match=r"data\.train: the content of .*stories\.jsonl has changed"):
        train(settings)
    assert train(settings | {"train.steps": 2}, overwrite=True).step == 2
    assert (max(checkpoint_steps("run")), list(series("run", "train/loss"))) == (2, [1, 2])
    assert notes.read_text() == "mine"


def test_a_failed_overwrite_loses_nothing(tiny):
    train(tiny | {"out": "run"})
    with pytest.raises(etude.DataError):
        train(tiny | {"out": "run", "data.train": write("bad.jsonl", "{")}, overwrite=True)
    assert not train(tiny | {"out": "run"}).trained


def test_files_that_are_not_ours_are_never_replaced(tiny):
    mine = write("project/model/notes.txt", "mine")
    with pytest.raises(etude.InputError, match="project/model is in the way"):
        train(tiny | {"out": "project"}, overwrite=True)
    assert [path for path in Path("project").absolute().rglob("*") if path.is_file()] == [mine]


def test_the_stored_config_is_a_recipe_even_after_a_move(tiny, monkeypatch):
    whole = train(tiny | {"out": "whole"})
    train(tiny | {"out": "paused", "train.stop_at": 3})
    stored = yaml.safe_load(Path("paused/config.yaml").read_text(encoding="utf-8"))
    off = ("size", "pretrained", "embedding_size", "vocab_multiple", "expert", "freeze", "memory", "keep")
    off += ("train_tokens", "quantize", "revision", "rope_")
    assert None not in [v for key, v in stored["model"].items() if not key.startswith(off)]
    assert stored["optim"]["lr"] is not None
    Path("paused").rename("moved")
    assert_same_bytes(train({}, "moved/config.yaml"), whole)
    assert_same_bytes(train({"out": "again"}, "whole/config.yaml"), whole)
    assert not Path("paused").exists()


def test_a_run_keeps_its_defaults_and_its_tokenizer(tiny, monkeypatch):
    whole = train(tiny | {"out": "whole"})
    train(tiny | {"out": "paused", "train.stop_at": 3})
    monkeypatch.setattr(defaults, "_TUNED_HIDDEN_SIZE", 8)
    assert series(train(tiny), "train/loss") != series(whole, "train/loss")
    monkeypatch.setattr("etude.data.dataset.train_byte_level_bpe", None)
    assert_same_bytes(train(tiny | {"out": "paused", "data.cache": "empty"}), whole)


def test_the_last_checkpoints_and_the_one_before_the_decay_are_kept(tiny):
    result = train(tiny | {"train.steps": 12, "checkpoint.every": 1, "checkpoint.keep": 3, "optim.decay": 8})
    assert checkpoint_steps(result) == [4, 10, 11, 12]


def test_checkpoints_by_the_clock(tiny):
    result = train(tiny | {"checkpoint.every": 0, "checkpoint.minutes": 1e-9, "checkpoint.keep": 0})
    assert checkpoint_steps(result) == list(range(9))


@pytest.mark.parametrize(
    "file", ["weights.safetensors", "manifest.json", *support.slow("optimizer.safetensors", "state.json")]
)
def test_a_damaged_checkpoint_is_passed_over(tiny, file, capsys):
    settings = tiny | {"checkpoint.every": 2, "model.dropout": 0.1}
    path = find_checkpoint(train(settings | {"out": "run", "train.stop_at": 6})) / file
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data)
    resumed = etude.train(**settings, out="run")
    assert "Going back to an earlier checkpoint" in capsys.readouterr().err
    assert_same_bytes(resumed, train(settings))


def test_a_run_with_no_intact_checkpoint_is_not_restarted_silently(tiny):
    (find_checkpoint(train(tiny | {"train.stop_at": 1})) / "weights.safetensors").unlink()
    with pytest.raises(etude.ModelError, match="No earlier checkpoint is left"):
        train(tiny)


@pytest.mark.parametrize("file", ["etude-run.json", "checkpoints/step-2/manifest.json"])
def test_a_later_format_is_refused_and_kept(tiny, file):
    path = train(tiny | {"train.stop_at": 2}).folder / file
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"format": stored["format"] + 1}))
    with pytest.raises(etude.InputError, match="later Etude"):
        train(tiny)
    assert path.exists()


def test_training_goes_on_while_a_checkpoint_is_written(tiny, monkeypatch):
    """The save of step 2 reads its tensors late, and cannot end until step 5 is logged."""
    write, checksum = checkpoint_writer.write_tensors, checkpoint_writer.sync_and_checksum

    def late(path, tensors):
        time.sleep(0.1)
        write(path, tensors)

    def held(folder, paths):
        support.wait_for(lambda: support.last_logged_step("run") >= 5)
        return checksum(folder, paths)

    settings = tiny | {"optim.decay": 6}
    paused = train(settings | {"out": "paused", "train.stop_at": 2})
    monkeypatch.setattr(checkpoint_writer, "write_tensors", late)
    monkeypatch.setattr(checkpoint_writer, "sync_and_checksum", held)
    train(settings | {"out": "run"})
    for part in ("weights", "optimizer"):
        torch.testing.assert_close(load_tensors("run", part, 2), load_tensors(paused, part), rtol=0, atol=0)


def test_a_run_does_not_replace_the_model_it_starts_from(tiny, stories):
    model = train(tiny | {"out": "run"}).folder / "model"
    for start in ("run", model):
        with pytest.raises(etude.ConfigError, match="which it would replace"):
            train(
                {"model.pretrained": start, "data.train": stories, "out": "run"}, "finetune", overwrite=True
            )
    assert model.is_dir()


def test_a_full_disk_leaves_the_last_checkpoint_usable(tiny, monkeypatch):
    settings = tiny | {"checkpoint.every": 1, "checkpoint.keep": 1}
    train(settings | {"out": "run", "train.stop_at": 4})

    def fill_up(path, tensors):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_writer, "write_tensors", fill_up)
        with pytest.raises(OSError, match="No space"):
            train(settings | {"out": "run"})
    assert_same_bytes(train(settings | {"out": "run"}), train(settings))


def test_an_unfinished_run_means_its_latest_checkpoint(tiny):
    assert etude.load(train(tiny | {"train.stop_at": 5}), quiet=True).source.endswith("checkpoints/step-5")
    assert etude.load(train(tiny), quiet=True).source.endswith("model")


def test_a_finished_run_made_longer_equals_one_that_long_from_the_start(tiny):
    settings = tiny | {"model.dropout": 0.1, "train.steps": 10, "optim.warmup": 0.2}
    short = train(settings)
    before = snapshot(short)
    longer = {
        "train.branch_from": short,
        "train.steps": 20,
        "train.device": "cpu",
        "log.every": 1,
        "out": "longer",
    }
    train(longer | {"train.stop_at": 6})
    assert snapshot(short) == before
    shutil.rmtree(short)
    branch, whole = train(longer), train(settings | {"train.steps": 20, "optim.warmup": 2})
    torch.testing.assert_close(
        load_tensors(branch, "weights"), load_tensors(whole, "weights"), rtol=0, atol=0
    )
    assert series(branch, "train/loss") == {s: v for s, v in series(whole, "train/loss").items() if s > 4}


def test_cooling_down_early_on_other_data(tiny):
    parent = find_checkpoint(train(tiny | {"train.steps": 100, "train.stop_at": 8, "optim.lr": 0.02}))
    other = support.write_rows("other.jsonl", support.stories(90, seed=1))
    branch = train({"train.branch_from": parent, "train.steps": 12, "data.train": other, "log.every": 1})
    assert series(branch, "train/lr") == pytest.approx({9: 0.02, 10: 0.015, 11: 0.01, 12: 0.005})
    assert json.loads((find_checkpoint(branch) / "state.json").read_text())["progress"]["cursor"] == 4 * 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.hidden": 64}, "model.hidden is 32"),
        ({"optim.name": "adamw"}, "optim.name is muon"),
        ({"train.steps": 3}, "is at step 32"),
        ({"train.branch_from": "nowhere"}, "nowhere is not a checkpoint"),
    ],
)
def test_impossible_branches(trained, change, message):
    with pytest.raises(etude.ConfigError, match=message):
        train({"train.branch_from": trained()} | change)
    assert not Path("runs").exists()


def test_a_switch_to_linear_runs_from_the_rate_reached_to_a_tenth_of_it(tiny):
    parent = train(tiny | {"optim.schedule": "cosine", "optim.warmup": 2, "train.stop_at": 6})
    reached = series(parent, "train/lr")[6]
    switch = {"optim.schedule": "switch_linear", "train.steps": 16, "log.every": 1}
    rates = series(train({"train.branch_from": parent} | switch), "train/lr")
    assert reached < 0.02
    assert rates == pytest.approx({7 + t: reached * (1 - 0.9 * t / 10) for t in range(10)})
    with pytest.raises(etude.ConfigError, match=r"Set train\.branch_from"):
        train(tiny | switch)


def test_a_branch_takes_the_options_of_its_parents_own_objective(tiny):
    parent = train(tiny | {"objective.name": "toy_objectives:TwoNetworks", "train.steps": 1})
    branch = train({"train.branch_from": parent.folder, "train.steps": 2, "objective.spotting_weight": 3})
    assert branch.objective == "toy_objectives:TwoNetworks"


def test_a_branch_outlives_its_parent(tiny):
    parent = train(tiny)
    branch = {"train.branch_from": find_checkpoint(parent, 3), "train.steps": 10}
    folder = train(branch | {"train.stop_at": 5}).folder
    shutil.rmtree(parent)
    assert (train(branch).folder, train(branch).status) == (folder, "finished")


def test_an_edited_config_is_refused_and_a_lost_one_restored(tiny):
    config = train(tiny | {"train.stop_at": 3}).folder / "config.yaml"
    config.write_text(config.read_text().replace("split_seed: 0", "split_seed: 1"))
    for settings, recipe in ((tiny, "gpt"), ({}, config)):
        with pytest.raises(etude.ConfigError, match=r"was edited: data\.split_seed was 0"):
            train(settings, recipe)
    config.unlink()
    train(tiny | {"train.stop_at": 4})
    assert (checkpoint_steps(config.parent), config.exists()) == ([3, 4], True)


def test_a_run_is_not_part_of_its_own_data_and_follows_a_renamed_file(tiny, stories):
    shutil.copy(stories, "first.jsonl")
    folder = train(tiny | {"data.train": "**/*.jsonl", "train.stop_at": 1}).folder
    assert train(tiny | {"data.train": "**/*.jsonl", "train.stop_at": 2}).folder == folder
    assert train(tiny | {"data.train": Path("first.jsonl").rename("second.jsonl")}).folder == folder


class EndsAbruptly(Callback):
    by_ctrl_c: bool

    def after_step(self, run, metrics):
        if run.step == 3:
            raise KeyboardInterrupt if self.by_ctrl_c else SystemExit


@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
def test_a_save_that_an_abrupt_end_left_running_does_not_race_the_next_start(tiny, monkeypatch, ending):
    checksum, may_finish = checkpoint_writer.sync_and_checksum, threading.Event()

    def held(folder, paths):
        may_finish.wait()
        return checksum(folder, paths)

    monkeypatch.setattr(checkpoint_writer, "sync_and_checksum", held)
    settings = tiny | {"out": "run", "checkpoint.every": 2}
    join = threading.Thread.join

    def join_a_held_save(thread, timeout=None):
        if thread.name.startswith("save"):
            may_finish.set()
        join(thread, timeout)

    monkeypatch.setattr(threading.Thread, "join", join_a_held_save)
    with pytest.raises(ending):
        train(settings, callbacks=EndsAbruptly(by_ctrl_c=ending is KeyboardInterrupt))
    # Only a second Ctrl-C does not wait for the save.
    assert checkpoint_steps("run") == ([2] if ending is SystemExit else [])
    train(settings)
    events = History(Path("run/etude-history.jsonl")).events()
    assert [event["step"] for event in events if event["event"] == "started"] == [0, 2]
