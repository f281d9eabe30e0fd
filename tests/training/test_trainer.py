"""The trainer: lengths, logging, validation, and steps that go wrong."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.overrides import TorchFunctionMode

import etude
from etude.objectives.pretrain.causal import Causal
from etude.training.step import TrainStep

import support
from support import load_tensors, read_summary, series, train

POISONED = {"objective.name": "toy_objectives:Poisoned"}


def test_length_in_tokens(tiny):
    result = train(tiny | {"train.steps": None, "train.tokens": 1000})
    assert (result.step, read_summary(result)["tokens"]) == (8, 1024)


def test_length_in_epochs_ends_with_a_short_batch(tiny):
    settings = tiny | {"train.steps": None, "train.epochs": 2, "train.batch_size": 50, "eval.every": "epoch"}
    windows = math.ceil(etude.prepare(**settings, quiet=True)["train"]["stories"]["tokens"] / 16)
    result = train(settings)
    assert 2 * windows % 50
    assert read_summary(result)["tokens"] == 2 * windows * 16
    assert list(series(result, "valid/loss")) == [math.ceil(windows / 50), math.ceil(2 * windows / 50)]
    split = train(settings | {"train.micro_batch_size": 7, "out": "split"})
    assert series(split, "train/grad_norm") == pytest.approx(series(result, "train/grad_norm"), rel=1e-3)


def test_what_is_logged(tiny):
    result = train(
        tiny | {"log.every": 3, "eval.every": 4, "data.test": 0.1, "optim.warmup": 6, "optim.lr": 0.02}
    )
    for key in (
        *(
            "train/loss",
            "train/grad_norm",
            "train/loss_scale",
            "train/skipped_steps",
            "speed/tokens_per_second",
        ),
        *("time/data", "time/forward", "time/backward", "time/optimizer", "memory/peak_bytes"),
    ):
        assert list(series(result, key)) == [3, 6, 8]
    assert series(result, "speed/sequences_per_second")[6] * series(result, "time/step")[6] == pytest.approx(
        8
    )
    assert series(result, "train/lr") == pytest.approx({3: 0.01, 6: 0.02, 8: 0.01})
    assert series(result, "initial/loss") == {1: pytest.approx(math.log(320))}
    assert list(series(result, "valid/bits_per_byte")) == [4, 8]
    assert read_summary(result)["test/loss"] == series(result, "test/loss")[8]
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert {e.step: e.value for e in events.Scalars("train/loss")} == pytest.approx(
        series(result, "train/loss")
    )


def test_each_term_is_logged_and_weighted(tiny):
    result = train(tiny | {"objective.name": "toy_objectives:TwoNetworks", "objective.spotting_weight": 3})
    row = support.read_metrics(result)[3]
    parts = row["train/generator_loss"] + 3 * row["train/spotting_loss"] + 0.1 * row["train/teacher_loss"]
    assert row["train/loss"] == pytest.approx(parts)
    assert not any(
        name.startswith("teacher")
        for name in load_tensors(result, "weights") | load_tensors(result, "optimizer")
    )
    assert load_tensors(result, "weights")["centre"].any()
    assert etude.load(result.folder / "generator", quiet=True).network.architecture.layers == 1


def test_a_mixture_is_validated_by_source(tiny, stories):
    digits = support.write("digits.txt", " ".join(str(number**3) for number in range(2000)))
    result = train(tiny | {"data.train": [{"path": stories, "weight": 3}, {"path": digits, "weight": 1}]})
    low, high = sorted(result.metrics[f"valid/{name}/loss"] for name in ("stories", "digits"))
    assert low < result.metrics["valid/loss"] < high


def test_isolation_is_a_choice(tiny):
    losses = [series(train(tiny | {"data.isolate_documents": on}), "train/loss") for on in (True, False)]
    assert losses[0] != losses[1]


def test_validation_can_be_limited(tiny):
    whole, first = (train(tiny | {"eval.max_batches": most}).metrics["valid/loss"] for most in (None, 1))
    assert whole != first


def test_the_best_model_is_kept_tested_and_exported(tiny):
    other = support.write("other.txt", "The cat sees the toad; 0123456789 QWERTY. " * 9)
    settings = {
        "data.valid": other,
        "data.test": other,
        "train.steps": 40,
        "eval.every": 2,
        "checkpoint.keep": 1,
    }
    result = train(tiny | settings | {"optim.schedule": "constant"})
    losses = series(result, "valid/loss")
    best = min(losses, key=losses.get)
    assert best < 40
    assert support.checkpoint_steps(result) == [best, 40]
    assert read_summary(result)["best_step"] == best
    assert result.metrics["valid/loss"] == result.metrics["test/loss"] == losses[best]
    head = load_file(result.folder / "model/model.safetensors")["lm_head.weight"]
    assert torch.equal(head, load_tensors(result, "weights", best)["model.head.weight"])


@pytest.mark.parametrize("processes", [1, 2])
def test_a_step_that_is_not_finite_changes_nothing(tiny, processes):
    """With two processes, only the second has the bad row."""
    keep_all = {"checkpoint.every": 1, "checkpoint.keep": 0, "optim.decay": 5}
    settings = tiny | POISONED | keep_all | {"objective.bad_steps": [3, 6], "out": "run"}
    if processes > 1:
        support.train_distributed(processes, [("gpt", settings)])
    result = train(settings)  # which only returns the result of a finished run
    for part in ("weights", "optimizer", "carried"):
        torch.testing.assert_close(
            load_tensors(result, part, 3), load_tensors(result, part, 2), rtol=0, atol=0
        )
    assert [step for step, loss in series(result, "train/loss").items() if loss is None] == [3, 6]
    assert (result.status, read_summary(result)["skipped_steps"]) == ("finished", 2)


def test_a_streak_of_bad_steps_stops_the_run(tiny):
    settings = {
        "objective.bad_steps": [5, 6, 7],
        "train.max_skipped_steps": 3,
        "checkpoint.every": 2,
        "out": "run",
    }
    with pytest.raises(etude.DivergedError, match=r"step 7.*last good checkpoint is run/checkpoints/step-4"):
        train(tiny | POISONED | settings)
    assert read_summary("run")["status"] == "failed"
    assert not Path("run/model").exists()


def test_weights_that_are_not_finite_are_never_saved(tiny):
    with pytest.raises(etude.DivergedError, match="weights are not finite"):
        train(tiny | {"optim.lr": 3e38, "optim.name": "adamw", "checkpoint.every": 1, "out": "run"})
    assert support.checkpoint_steps("run") == []


def test_a_dynamic_loss_scale_backs_off_and_resumes(tiny):
    settings = tiny | {
        "train.precision": "fp16",
        "train.steps": 16,
        "objective.name": "toy_objectives:TwoNetworks",
    }
    settings |= {"objective.spotting_weight": 500}
    whole = train(settings | {"out": "whole"})
    scales = series(whole, "train/loss_scale")
    assert scales[1] == 65536 > scales[16]
    assert 0 < read_summary(whole)["skipped_steps"] < 16
    train(settings | {"out": "paused", "train.stop_at": 3})
    support.assert_same_bytes(train(settings | {"out": "paused"}), whole)


def test_fewer_examples_than_processes(tiny):
    short = support.write("short.txt", "The cat.")
    settings = tiny | {"train.batch_size": 1, "data.valid": short, "data.test": 0.1}
    support.train_distributed(2, [("gpt", settings | {"out": "two"})])
    two, one = train(settings | {"out": "two"}), train(settings)
    assert two.metrics == pytest.approx(one.metrics, rel=1e-5)


def test_a_step_reads_the_device_once(tiny, monkeypatch):
    """Follows every tensor computed from the weights, and counts the times one is brought to the host."""
    reads, step = [], TrainStep.run

    class Tracking(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            inputs = torch.utils._pytree.tree_leaves((args, kwargs))
            if any(isinstance(x, torch.nn.Parameter) or getattr(x, "on_device", False) for x in inputs):
                name = getattr(function, "__name__", "")
                if name in ("cpu", "item", "tolist", "numpy", "nonzero", "__float__", "__int__", "__bool__"):
                    reads[-1] += 1
                    return result.detach() if name == "cpu" else result
                for output in torch.utils._pytree.tree_leaves(result):
                    if isinstance(output, torch.Tensor):
                        output.on_device = True
            return result

    def tracked(*arguments):
        reads.append(0)
        with Tracking():
            return step(*arguments)

    monkeypatch.setattr(TrainStep, "run", tracked)
    train(tiny | {"train.micro_batch_size": 2, "model.dropout": 0.1, "train.steps": 3})
    assert reads == [1, 1, 1]


def test_prefetching_changes_nothing(tiny, monkeypatch):
    """As for a GPU. No batch is made twice, or before its epoch has begun."""
    settings = tiny | {"train.steps": None, "train.epochs": 2, "train.batch_size": 120, "data.valid": 0}
    events, collate = [], Causal.collate
    monkeypatch.setattr(Causal, "before_epoch", lambda _, epoch: events.append("epoch"))
    monkeypatch.setattr(Causal, "collate", lambda *given: events.append("batch") or collate(*given))
    monkeypatch.setattr(Causal, "metrics", lambda *_: events.append("step") or {})
    plain, in_turn = train(settings), events.copy()
    events.clear()
    monkeypatch.setattr("etude.training.step.is_asynchronous", lambda _: True)
    support.assert_same_bytes(train(settings | {"out": "ahead"}), plain)
    assert events[:4] == ["epoch", "batch", "batch", "step"]
    assert [e for e in events if e != "step"] == [e for e in in_turn if e != "step"]


def test_beside_its_gradients_a_step_makes_one_all_reduce(tiny, monkeypatch):
    steps, all_reduce, run = [], torch.distributed.all_reduce, TrainStep.run

    def counted(*arguments, **options):
        steps[-1:] = [count + 1 for count in steps[-1:]]
        return all_reduce(*arguments, **options)

    monkeypatch.setattr(torch.distributed, "all_reduce", counted)
    monkeypatch.setattr(TrainStep, "run", lambda *arguments: steps.append(0) or run(*arguments))
    quiet = {"log.every": 0, "eval.every": 0, "checkpoint.every": 0, "train.steps": 20}
    train(tiny | quiet | {"parallel.processes": 2})
    assert steps[:4] == [2, 1, 1, 1]  # no step comes before the first to bring its counts


def test_weights_cannot_be_set_before_they_exist(tiny, monkeypatch):
    build = Causal.__init__

    def zeroing(objective, setup):
        build(objective, setup)
        torch.nn.init.zeros_(objective.model.head.weight)

    monkeypatch.setattr(Causal, "__init__", zeroing)
    with pytest.raises(etude.ConfigError, match="Do that in before_phase"):
        train(tiny)
