"""Frozen weights in 16 bits and in NF4 under each parallel layout, against one process."""

from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.testing.layouts import LayoutCheck
from etude.testing.tiny import Case

import bases
from support import series, slow, train, train_distributed

LORA, NF4 = {"model.lora.rank": 4, "model.train_tokens": "<mask>"}, {"model.quantize": "nf4"}
BACKEND = {"model.family": "transformers"}
# Two ranks divide the MLP's blocks of NF4 evenly, and each has half of attention's one block.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 2}
CASES = {
    "lora": LORA,
    "qlora": LORA | NF4,
    "freeze": NF4 | {"model.freeze": 1},
    "backend": LORA | BACKEND,
    "backend-qlora": LORA | NF4 | BACKEND,
    "experts": LORA | NF4,
}


def save(name):
    experts = {"intermediate_size": 192, "num_local_experts": 4}
    kind, sizes = (
        (hf.MixtralForCausalLM, SIZES | experts) if name == "experts" else (hf.LlamaForCausalLM, SIZES)
    )
    bases.saved(bases.small(kind, **sizes), dtype=torch.bfloat16)
    return Path("start").absolute()


def case_named(name, stories):
    def prepared(settings):
        return {key: value for key, value in settings.items() if key not in ("tokenizer.vocab_size",)}

    common = bases.tuning(
        stories, model__pretrained=save(name), log__every=1, data__test=0.05, optim__lr=2e-3
    )
    return Case(name, "finetune", common, CASES[name], prepared)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *slow(*(("shards", name) for name in CASES)),
        *slow(*(("tensor", name) for name in ("lora", "qlora", "experts"))),
        *slow(
            ("replicas", "qlora"),
            ("replicas", "backend-qlora"),
            ("3-shards", "experts"),
            ("expert", "experts"),
        ),
        *slow(("shards-tensor", "qlora"), ("offload", "qlora"), ("tensor-expert", "experts")),
    ],
)
def test_a_layout_follows_one_process_and_resumes(layout, name, stories, tmp_path):
    trial, case = LayoutCheck(layout, tmp_path), case_named(name, stories)
    trial.expect_same_gradients(case)
    trial.expect_same_losses(case)
    trial.expect_exact_resume(case)
    trial.run()


@pytest.mark.slow
def test_fsdp_gathers_small_weights_beside_those_that_it_rounds(stories):
    settings = bases.tuning(stories, model__pretrained=save("llama"), log__every=1) | LORA
    runs = {
        f"{precision}-{bool(keys)}": settings | keys | {"train.precision": precision} | scale
        for precision, scale in (("bf16", {}), ("fp16", {"train.loss_scale": 128}))
        for keys in ({}, NF4)
    }
    sharded = [own | {"out": Path(out).absolute(), "parallel.shard": True} for out, own in runs.items()]
    train_distributed(2, [("finetune", own, False) for own in sharded])
    for out, own in runs.items():
        alone = train(own | {"out": f"{out}-alone"}, "finetune")
        assert series(out, "train/loss") == pytest.approx(series(alone, "train/loss"), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_model_that_is_split_scores_as_a_whole_one(stories, quantize):
    save("llama")
    whole, split = (
        etude.eval("start", "perplexity", stories, limit=4, tensor=ranks, quantize=quantize, quiet=True)
        for ranks in (1, 2)
    )
    assert split["perplexity"] == pytest.approx(whole["perplexity"], rel=1e-5)
