"""Things that go wrong in other trainers, and that no test of a single part would notice here."""

import json
import pickle
import signal
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import etude
from etude.assembly.open_run import RunRequest
from etude.config.recipes import load_recipe
from etude.distributed.device import compute_dtype
from etude.model import layers
from etude.model.layout import Layout
from etude.objectives.pretrain.causal import Causal
from etude.utils.rng import Stream

import support
import task_rows
from cases import COMMON, DROPOUT, ONE_GRADIENT, gradients
from support import (
    assert_same_bytes,
    load_tensors,
    series,
    train,
    train_distributed,
    words,
    worst_relative_error,
)

SHARD = {"parallel.shard": True}


def objective_and_batch(recipe, settings):
    request = RunRequest(load_recipe(recipe).with_overrides(settings), False)
    objective = support.randomise(request.prepare().build_objective())
    feed = objective.splits().train
    return objective, objective.collate([feed[i] for i in range(8)], [Stream(i) for i in range(8)])


def test_a_run_resumes_with_unpickling_disabled(tiny, monkeypatch):
    settings = tiny | DROPOUT | {"train.steps": 4}
    whole, paused = train(settings), train(settings | {"out": "run", "train.stop_at": 2})
    assert {path.suffix for path in support.find_checkpoint(paused).iterdir()} == {
        ".safetensors",
        ".json",
        ".yaml",
    }
    with monkeypatch.context() as patch:
        for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
            patch.setattr(module, name, lambda *_, **__: pytest.fail("something was unpickled"))
        resumed = train(settings | {"out": "run"})
    assert_same_bytes(resumed, whole)


@pytest.mark.slow
def test_saved_on_two_ranks_it_resumes_on_one_or_four_with_the_same_optimizer_state(tiny):
    settings = tiny | COMMON | {"train.steps": 4, "optim.name": "adamw"}
    layouts = {"one": {}, "shards": SHARD, "tensor": {"parallel.tensor": 2}}
    train_distributed(2, [("gpt", settings | SHARD | {"out": out, "train.stop_at": 2}) for out in layouts])
    train_distributed(4, [("gpt", settings | layouts[out] | {"out": out}) for out in ("shards", "tensor")])
    train(settings | {"out": "one"})
    whole = train(settings)
    for out in layouts:
        assert (
            worst_relative_error(load_tensors(out, "optimizer"), load_tensors(whole, "optimizer")) < 1e-4
        ), out
        assert series(out, "train/loss") == pytest.approx(series(whole, "train/loss"), rel=1e-5), out


@pytest.mark.slow
def test_sigterm_to_a_worker_saves_one_step_and_the_same_command_resumes(tiny):
    settings = tiny | {"train.steps": 100_000, "out": "run", "parallel.processes": 2}
    process = support.start("train", "gpt", *words(settings))
    support.wait_for(lambda: support.last_logged_step("run") > 2, process)
    psutil.Process(process.pid).children()[0].send_signal(signal.SIGTERM)
    assert support.finish(process).returncode == 75
    step = support.last_logged_step("run")
    assert support.checkpoint_steps("run")[-1] == step
    ended = support.run("train", "gpt", *words(settings), f"train.stop_at={step + 2}")
    assert f"Resuming from run/checkpoints/step-{step}" in ended.stderr
    assert list(series("run", "train/loss")) == list(range(1, step + 3))


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_short_last_batch_of_unequal_rows_has_one_gradient_however_it_is_divided(tiny, processes):
    """With no averaging, the first moment is the last step's gradient."""
    rows = support.write_rows("rows.jsonl", support.stories(13))
    settings = tiny | COMMON | ONE_GRADIENT | {"data.train": rows, "data.packing": False, "data.seq_len": 128}
    settings |= {"train.steps": None, "train.epochs": 1, "data.valid": 0, "data.test": None}
    settings |= {"optim.name": "adamw", "optim.betas": [0, 0]}
    whole = train(settings | {"train.micro_batch_size": 8})
    parts = train(settings | {"train.micro_batch_size": 1, "parallel.processes": processes, "out": "parts"})
    assert series(whole, "train/epoch") == pytest.approx({1: 8 / 13, 2: 1})
    assert worst_relative_error(gradients(parts), gradients(whole)) < 1e-5


@pytest.mark.slow
def test_one_training_example_is_enough_for_two_processes(tiny):
    settings = tiny | COMMON | ONE_GRADIENT | {"data.train": support.write("one.txt", "The cat.")}
    settings |= {"train.steps": None, "train.epochs": 1, "data.valid": 0, "data.test": None}
    two = train(settings | {"parallel.processes": 2, "out": "two"})
    assert two.status == "finished"
    assert worst_relative_error(gradients(two), gradients(train(settings))) < 1e-5


def test_a_row_whose_answer_is_cut_off_adds_nothing_to_the_gradient(trained):
    rows, settings = task_rows.instruct(4), ONE_GRADIENT | {"model.pretrained": trained(), "data.valid": 0}
    settings |= {"train.batch_size": 4, "train.device": "cpu", "model.dropout": 0}
    without, with_it = (
        train(settings | {"data.train": support.write_rows(f"{len(own)}.jsonl", own)}, "instruct")
        for own in (rows, [*rows, {"prompt": "cat " * 60, "completion": "a"}])
    )
    assert worst_relative_error(gradients(with_it), gradients(without)) < 1e-5


@pytest.mark.parametrize(("supported", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_bf16_is_preferred_where_the_card_has_it(monkeypatch, supported, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supported)
    assert compute_dtype("auto", torch.device("cuda")) == dtype


def test_a_skipped_update_is_told_and_logged(tiny, capsys):
    poisoned = {"objective.name": "toy_objectives:Poisoned", "objective.bad_steps": [2], "train.steps": 3}
    result = etude.train(**tiny | poisoned)
    assert "step 2 was not finite, and was skipped" in capsys.readouterr().err
    assert series(result, "train/skipped_steps") == {1: 0, 2: 1, 3: 1}


def test_only_labelled_positions_are_projected(tiny, monkeypatch):
    objective, batch = objective_and_batch("bert", tiny)
    projected, loss = [], layers.linear_cross_entropy

    def counting(hidden, *others, **options):
        projected.append(len(hidden))
        return loss(hidden, *others, **options)

    monkeypatch.setattr(layers, "linear_cross_entropy", counting)
    objective(batch, {})
    assert projected == [sum(batch.counts.values())]
    assert 0 < projected[0] < 8 * 16 / 2


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made under it held at one time."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and id(storage := result.untyped_storage()) not in self.held:
            self.held[id(storage)] = storage.nbytes() * (not result.is_meta)
            weakref.finalize(storage, self.held.pop, id(storage))
            self.peak = max(self.peak, sum(self.held.values()))
        return result


@pytest.mark.parametrize("stage", ["eval", "train"])
def test_tenfold_held_out_data_takes_no_more_tensor_memory(tiny, trained, stage, monkeypatch):
    monkeypatch.setattr("etude.tasks.base._TOKENS", {"cpu": 128})
    run, peaks = trained(), []
    for copies in (1, 10):
        held_out = support.write_rows(f"{copies}.jsonl", [" ".join(support.stories(5, seed=1))] * copies)
        with PeakBytes() as watched:
            if stage == "eval":
                etude.eval(run, "perplexity", held_out, quiet=True)
            else:
                train(tiny | {"data.valid": held_out, "train.steps": 1, "model.layers": 1})
        peaks.append(watched.peak)
    assert 0 < peaks[1] < 1.1 * peaks[0]


@pytest.mark.slow
def test_a_fresh_process_in_another_locale_reuses_the_cache(tiny):
    def cached():
        return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*")}

    assert "café" in tiny["data.train"].read_text(encoding="utf-8")
    here = train(tiny | {"data.cache": "cache"})
    before, plain = cached(), {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    ended = support.run("train", "gpt", *words(tiny), "data.cache=cache", "out=there", environment=plain)
    assert ended.returncode == 0, ended.stderr
    assert cached() == before
    assert_same_bytes("there", here)


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 2}], ids=["whole", "lora"])
def test_the_rows_of_added_tokens_are_trained_and_saved(trained, stories, lora):
    settings = {"model.pretrained": trained(), "data.train": stories, "tokenizer.add_tokens": ["near the"]}
    settings |= {"train.steps": 2, "train.batch_size": 4, "optim.lr": 0.01, "train.device": "cpu"}
    run, table = train(settings | lora, "finetune").folder, "model.embed_tokens.weight"
    before, after = (load_file(own / "model/model.safetensors")[table] for own in (trained().folder, run))
    assert len(after) == len(before) + 1
    assert (after[-1] - before.mean(0)).abs().max() > 1e-3
    assert torch.equal(etude.load(run, device="cpu", quiet=True).network.token_embedding.weight, after)
    if lora:
        adapter = load_file(run / "adapter/adapter_model.safetensors")
        assert torch.equal(adapter[f"base_model.model.{table}"], after)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [{"train.compile": True}, SHARD | {"parallel.processes": 2}], ids=["compiled", "sharded"]
)
def test_tied_and_fused_weights_are_exported_from_any_run(tiny, how):
    run = train(tiny | how | {"train.steps": 3, "optim.lr": 0.01}, "gpt2")
    ours, text = etude.load(support.find_checkpoint(run), device="cpu", quiet=True), "The café"
    theirs, loading = hf.AutoModelForCausalLM.from_pretrained(run.folder / "model", output_loading_info=True)
    ids = hf.AutoTokenizer.from_pretrained(run.folder / "model")(text, return_tensors="pt").input_ids
    assert not any(loading.values())
    assert theirs.lm_head.weight is theirs.transformer.wte.weight
    assert ids[0].tolist() == ours.tokenizer.encode(text)
    logits = ours.network.logits(ids[0], Layout.of([ids.size(1)], causal=True))
    torch.testing.assert_close(logits, theirs(ids).logits[0], atol=1e-4, rtol=0)


def test_electra_labels_a_correct_sample_as_original(tiny, monkeypatch):
    objective, batch = objective_and_batch(
        "electra", tiny | {"model.dropout": 0, "objective.generator_width": 0.5}
    )
    samples = batch.originals[batch.chosen]
    samples[::2] = (samples[::2] + 1) % 320
    monkeypatch.setattr(objective, "run_generator", lambda *_: (torch.zeros(()), samples, samples))
    logits = objective.model(batch.originals.index_copy(0, batch.chosen, samples), batch.layout)
    replaced = torch.zeros_like(logits).index_fill(0, batch.chosen[::2], 1)
    expected = F.binary_cross_entropy_with_logits(logits, replaced, reduction="sum")
    assert len(samples) > 1
    torch.testing.assert_close(objective(batch, {}).terms["discriminator_loss"], expected)


def test_glm_trains_from_plain_text_with_one_command(command):
    text = support.write("my.txt", "\n".join(support.stories(40)))
    ended = command("train", "glm", f"data.train={text}", "train.steps=1", "train.batch_size=2", "out=run")
    assert ended.returncode == 0, ended.stderr
    assert json.loads(Path("run/model/config.json").read_text())["architectures"] == ["EtudeGlmForInfilling"]


def test_a_mixture_keeps_its_weights_across_resumes(tiny, stories, monkeypatch):
    digits = support.write("digits.txt", " ".join(str(number**3) for number in range(500)))
    sources = [{"path": stories, "weight": 3}, {"path": digits, "weight": 1}]
    settings, drawn, collate = (
        tiny | {"data.train": sources, "data.valid": 0, "train.batch_size": 5},
        [],
        Causal.collate,
    )

    def watching(objective, examples, streams):
        texts = (objective.setup.corpus.tokenizer.decode(own.read()[0].tolist()) for own in examples)
        drawn.extend(any(map(str.isdigit, text)) for text in texts)
        return collate(objective, examples, streams)

    monkeypatch.setattr(Causal, "collate", watching)
    for stop in (1, 2, 3, None):
        train(settings | {"train.stop_at": stop})
    resumed, drawn[:] = list(drawn), []
    train(settings | {"out": "whole"})
    assert resumed == drawn
    assert (len(resumed), np.mean(resumed)) == (40, 0.25)
