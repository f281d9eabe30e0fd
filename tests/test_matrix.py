"""What every objective inherits. `test_layouts.py` has the part that takes several processes."""

import json

import pytest
import torch

import etude
from etude.model.attention import Attention

import support
from cases import (
    CASES,
    COMMON,
    DROPOUT,
    ONE_GRADIENT,
    SLOW,
    assert_same_figures,
    gradients,
    refuses,
    runnable,
)
from support import assert_same_bytes, saved, series, train, worst_relative_error


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in CASES])
def run(request, tiny):
    recipe, settings = CASES[request.param]
    settings = tiny | COMMON | settings

    def run(out, changes=()):
        return train(runnable(settings | {"out": out} | dict(changes)), recipe)

    return run


def test_it_learns(run):
    result = run("run", {"train.steps": 40, "model.init": None})
    assert result.metrics["valid/loss"] < 0.75 * series(result, "initial/loss")[1]


def test_resumed_equals_uninterrupted(run):
    """Paused inside the first epoch, at the step that ends it, and inside the third."""
    settings = DROPOUT | {"train.steps": None, "train.epochs": 3, "train.batch_size": 48, "eval.every": 4}
    settings |= {"train.micro_batch_size": 20}
    whole = run("whole", settings)
    epochs = series(whole, "train/epoch")
    for stop in (2, *(min(step for step in epochs if epochs[step] >= at) for at in (1, 2.1))):
        assert run("paused", settings | {"train.stop_at": stop}).status == "paused"
    assert_same_bytes(run("paused", settings), whole)


@pytest.mark.parametrize("micro_batch_size", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_accumulated_equals_whole_batch(run, micro_batch_size):
    split = {"train.micro_batch_size": micro_batch_size}
    whole, parts = run("whole", ONE_GRADIENT), run("parts", ONE_GRADIENT | split)
    assert worst_relative_error(gradients(parts), gradients(whole)) < 1e-5
    assert_same_figures(run("parts-longer", split), run("whole-longer"), 1e-4)


def test_activation_checkpointing_changes_nothing(run, monkeypatch):
    calls, forward = [], Attention.forward

    def counted(*arguments):
        calls.extend([1] * (torch._C._current_graph_task_id() != -1))  # inside a backward pass
        return forward(*arguments)

    monkeypatch.setattr(Attention, "forward", counted)
    kept = run("kept", DROPOUT)
    assert not calls
    assert_same_bytes(run("recomputed", DROPOUT | {"train.activation_checkpointing": True}), kept)
    assert len(calls) >= kept.steps


@pytest.mark.slow
def test_layout_may_change_during_a_run(run):
    odd = {"train.batch_size": 7}
    run("changed", odd | {"train.stop_at": 2, "train.micro_batch_size": 2})
    run(
        "changed",
        odd
        | {"train.stop_at": 6, "parallel.processes": 2, "parallel.shard": True, "train.micro_batch_size": 3},
    )
    changed, whole = run("changed", odd), run("whole", odd)
    assert_same_figures(changed, whole, 1e-4)
    assert worst_relative_error(saved(changed, "carried"), saved(whole, "carried")) < 1e-4


def test_its_model_reloads(run):
    result = run("run")
    checkpoint = support.checkpoint_of(result)
    weights, names = saved(result, "weights"), json.loads((checkpoint / "model.json").read_text())["tensors"]
    exported, live = (etude.load(source, device="cpu", quiet=True).network for source in (result, checkpoint))
    folded = live.lora or (live.cloze and live.cloze.prompts)
    for loaded in (network.state_dict() for network in [live] + [exported] * (not folded)):
        assert loaded.keys() == names.keys()
        assert all(torch.equal(loaded[name], weights[names[name]]) for name in names)
    assert worst_relative_error(support.as_exported(exported), support.as_exported(live)) == 0
    if live.cloze and live.cloze.prompts:
        torch.testing.assert_close(exported.cloze.prompts(), live.cloze.prompts())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_precision_follows_fp32(run, precision):
    short = {"train.steps": 3, "train.loss_scale": 128}
    half, full = run("half", short | {"train.precision": precision}), run("full", short)
    assert series(half, "train/loss") != series(full, "train/loss")
    assert series(half, "train/loss") == pytest.approx(series(full, "train/loss"), rel=0.02)
    assert series(half, "train/grad_norm")[1] == pytest.approx(series(full, "train/grad_norm")[1], rel=0.05)


@pytest.mark.slow
def test_compiled_follows_eager_and_resumes(run, request):
    # Only batches of full rows are compiled, and a table's rows are full only if they are cut short.
    # Of GLM's, only those whose end is a long blank are.
    case = request.node.callspec.params["run"]
    if refuses(case, ["train.compile"]):
        with pytest.raises(etude.ConfigError, match=r"train\.compile"):
            run("compiled", {"train.compile": True})
        return
    table = CASES[case][1].get("table") or CASES[case][1].get("words")
    short = {
        "train.micro_batch_size": 1,
        "data.seq_len": 6 if table == "instruct" else 11 if case == "debias" else 10,
    }
    batches = short if table else {"train.micro_batch_size": 3}
    if CASES[case][1].get("hums"):  # so that every recording is cropped
        batches |= {"data.seq_len": 4, "data.long_recordings": "crop"}
    if case.startswith("glm"):
        batches |= {"objective.short_weight": 0, "objective.sentence_weight": 0}
        batches |= {"objective.suffix_probability": 1}
    if case == "cloze-glm":  # an answer follows the row, so only infilling gives full ones
        batches |= {"objective.infilling_ratio": 2}

    def compiled(out, changes):
        torch._dynamo.reset()  # as in a new process
        torch._dynamo.utils.counters.clear()
        result = run(out, {"train.compile": True} | batches | changes)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return result

    assert_same_figures(compiled("compiled", {}), run("eager", batches), 1e-3)
    compiled("paused", DROPOUT | {"train.stop_at": 3})
    assert_same_bytes(compiled("paused", DROPOUT), compiled("whole", DROPOUT))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_follows_the_cpu_and_resumes(run, precision):
    cuda = {"train.device": "cuda", "train.precision": precision, "train.loss_scale": 128}
    losses = series(run("cuda", cuda), "train/loss")
    assert losses == pytest.approx(series(run("cpu"), "train/loss"), rel=0.05)
    exact = cuda | DROPOUT | {"train.deterministic": True}
    run("paused", exact | {"train.stop_at": 3})
    assert_same_bytes(run("paused", exact), run("whole", exact))
