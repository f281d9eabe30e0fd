"""Frozen matrices that are rounded once to the dtype of the passes. Here a CPU does what only CUDA would."""

from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.distributed import parallelize
from etude.model.lazy_weights import get_unrounded

import bases
import support
from support import assert_same_bytes, load_tensors, series, slow

LORA = {"model.lora.rank": 2, "model.lora.targets": "attention", "train.precision": "bf16", "log.every": 1}
LORA |= {"train.steps": 4, "checkpoint.every": 1}


def train(settings, recipe="finetune"):
    return support.train(settings, recipe)


def start_rounding(monkeypatch):
    monkeypatch.setattr(parallelize, "rounds_frozen_weights", lambda *_: True)


def frozen_in(run):
    return {name: each for name, each in load_tensors(run, "weights").items() if "lora" not in name}


@pytest.mark.parametrize(
    ("dtype", "family"),
    [(torch.float32, "llama"), (torch.float16, "llama"), *slow((torch.float32, "transformers"))],
)
def test_checkpoints_and_exports_lose_nothing_and_resume_exactly(stories, dtype, family, monkeypatch):
    bases.saved(bases.small(hf.LlamaForCausalLM, tie_word_embeddings=True), dtype=dtype)
    settings, held = bases.tuning(stories) | LORA | {"model.family": family}, set()
    plain = train(settings | {"out": "plain"})

    def note(run):
        held.update(p.dtype for p in run.network.parameters() if p.ndim == 2 and not p.requires_grad)

    start_rounding(monkeypatch)
    settings |= support.after_each_step(monkeypatch, note)
    whole = train(settings | {"out": "whole"})
    assert held == {torch.bfloat16}
    assert series(whole, "train/loss") == pytest.approx(series(plain, "train/loss"), rel=0.01)
    torch.testing.assert_close(frozen_in(whole), frozen_in(plain), rtol=0, atol=0)

    train(settings | {"train.stop_at": 2})
    base = bases.weights_in("start")
    assert_same_bytes(train(settings), whole)
    assert len(list(Path("run/checkpoints").glob("frozen*"))) == 1
    exported = bases.weights_in("run/model")
    assert all(torch.equal(exported[name], base[name]) for name in base if "attn" not in name)
    etude.export(support.find_checkpoint("run"), "merged", quiet=True)
    torch.testing.assert_close(exported, bases.weights_in("merged"), rtol=0, atol=0)


def test_what_a_hook_writes_is_saved_beside_the_unrounded_rest(stories, monkeypatch):
    bases.saved(bases.small(hf.LlamaForCausalLM))

    def write(run):
        if run.step == 2:
            run.network.head.weight.data[0] = 3

    start_rounding(monkeypatch)
    settings = bases.tuning(stories) | LORA | support.after_each_step(monkeypatch, write)
    train(settings | {"train.stop_at": 2})
    run, expected = train(settings), bases.weights_in("start")["lm_head.weight"]
    expected[0] = 3
    assert torch.equal(load_tensors(run, "weights")["model.head.weight"], expected)
    assert torch.equal(bases.weights_in("run/model")["lm_head.weight"], expected)


def test_a_teacher_keeps_nothing_on_the_host(stories, monkeypatch):
    bases.saved(bases.small(hf.LlamaForCausalLM))
    heads = []
    start_rounding(monkeypatch)
    note = support.after_each_step(monkeypatch, lambda run: heads.append(run._objective.teacher.head.weight))
    train(bases.tuning(stories, objective__teacher="start", train__precision="bf16") | note, "distill")
    assert heads[0].dtype == torch.bfloat16 and get_unrounded(heads[0]) is None
