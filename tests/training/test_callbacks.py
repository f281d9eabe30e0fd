"""Callbacks. The test matrix holds the one in `examples/` to resuming and to every layout."""

import math
from pathlib import Path

import pytest

import etude
from etude.extend import Callback

from cases import EXAMPLES
from support import assert_same_bytes, checkpoint_steps, load_tensors, read_summary, series, train

GOOD_ENOUGH = f"{EXAMPLES / 'good_enough.py'}:GoodEnough"


class Diary(Callback):
    save_at: int = 0
    finish_at: int = 0

    def after_step(self, run, metrics):
        self.state.setdefault("losses", []).append(metrics["loss"])
        self.state["worst"] = max(self.state.get("worst", -math.inf), metrics["loss"])
        self.state.setdefault("best", math.inf)
        if run.step == self.save_at:
            run.save()
        if run.step == self.finish_at:
            run.finish()

    def after_validation(self, run, metrics):
        self.state.setdefault("validated", []).append([run.step, metrics["loss"]])

    def after_finish(self, run, metrics):
        self.state["last"] = [(run.folder / "model/config.json").is_file(), metrics["valid/loss"]]


def test_it_sees_what_is_logged_and_changes_nothing(tiny):
    diary, settings = Diary(), tiny | {"eval.every": 4}
    watched = train(settings | {"out": "watched"}, callbacks=diary)
    assert diary.state["losses"] == list(watched.curve("train/loss").values())
    assert dict(diary.state["validated"]) == watched.curve("valid/loss")
    assert diary.state["last"] == [True, watched.metrics["valid/loss"]]
    weights = Path("model/model.safetensors")
    assert (watched.folder / weights).read_bytes() == (train(settings).folder / weights).read_bytes()


def test_its_state_goes_on_after_a_pause(tiny):
    whole, resumed = Diary(), Diary()
    train(tiny | {"out": "whole"}, callbacks=[whole])
    train(tiny | {"out": "paused", "train.stop_at": 3}, callbacks=[Diary()])
    train(tiny | {"out": "paused"}, callbacks=[resumed])
    assert resumed.state == whole.state
    assert resumed.state["best"] == math.inf
    assert_same_bytes("paused", "whole")


def test_two_of_a_class_have_a_state_each(tiny):
    first, second = Diary(), Diary()
    train(tiny, callbacks=[first, second])
    assert len(first.state["losses"]) == len(second.state["losses"]) == 8


def test_it_may_save_and_finish(tiny):
    settings = tiny | {"log.every": 100, "checkpoint.keep": 5, "optim.schedule": "linear"}
    result = train(settings, callbacks=Diary(save_at=2, finish_at=5))
    assert (result.status, result.reason, result.step, result.best_step) == ("finished", "callback", 5, 5)
    assert checkpoint_steps(result) == [2, 5]
    assert list(series(result, "train/loss")) == [5]


def test_the_example_from_the_command_line(tiny, command):
    losses = list(train(tiny).curve("train/loss").values())
    smoothed = [losses[0]]
    for loss in losses[1:]:
        smoothed.append(0.5 * smoothed[-1] + 0.5 * loss)
    callbacks = f"callbacks=[{{name: '{GOOD_ENOUGH}', smoothing: 0.5, loss: {smoothed[4] + 1e-6}}}]"
    ended = command("train", "gpt", *(f"{key}={value}" for key, value in tiny.items()), callbacks, "out=run")
    assert ended.returncode == 0, ended.stderr
    assert (read_summary("run")["step"], read_summary("run")["reason"]) == (5, "callback")
    assert list(series("run", "callbacks/smoothed_loss").values()) == pytest.approx(smoothed[:5])
    norm = math.hypot(*(float(weight.norm()) for weight in load_tensors("run", "weights").values()))
    assert series("run", "callbacks/weight_norm") == {5: pytest.approx(norm, rel=1e-5)}


@pytest.mark.parametrize("value", [{1: 2}, (1, 2), {3}], ids=["number as key", "tuple", "set"])
def test_a_state_that_would_not_come_back_is_refused_at_once(tiny, value):
    class Keeps(Callback):
        def after_step(self, run, metrics):
            assert run.step == 1
            self.state["kept"] = value

    with pytest.raises(etude.ConfigError, match="the state of Keeps cannot be saved"):
        train(tiny, callbacks=Keeps)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": GOOD_ENOUGH, "los": 1}, r"los.*Did you mean .*loss"),
        ({"name": GOOD_ENOUGH, "loss": "low"}, r"GoodEnough\.loss"),
        (GOOD_ENOUGH[:-1], "Did you mean GoodEnough"),
        ("absent.py:Thing", "there is no such file"),
        ("pathlib:Path", "not a subclass of Callback"),
        (print, "callbacks"),
    ],
)
def test_a_wrong_entry_is_named_before_there_is_a_run(tiny, entry, message):
    with pytest.raises(etude.ConfigError, match=message):
        train(tiny | {"out": "run"}, callbacks=[entry])
    assert not Path("run").exists()


def test_its_own_error_comes_through_and_the_run_can_go_on_without_it(tiny):
    class Faulty(Callback):
        def after_step(self, run, metrics):
            assert run.step < 6, "mine"

    settings = tiny | {"checkpoint.every": 2}
    with pytest.raises(AssertionError, match="mine"):
        train(settings | {"out": "run"}, callbacks=Faulty)
    assert_same_bytes(train(settings | {"out": "run"}), train(settings))


def test_a_class_that_other_processes_cannot_import_is_refused_for_several(tiny):
    class Inner(Callback): ...

    with pytest.raises(etude.ConfigError, match="other processes cannot import Inner"):
        train(tiny | {"parallel.processes": 2}, callbacks=Inner)
