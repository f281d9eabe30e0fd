"""Mixtures of experts: routing, upcycling and export."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.hf.families.registry import FAMILIES
from etude.model.experts import SparseMLP
from etude.model.layout import Layout

import support
from support import randomise, series, train

SIZES = {"vocab_size": 9, "max_positions": 64, "layers": 1, "hidden": 8, "heads": 2, "ffn": 12, "experts": 4}
TEXT = "The cat sees the toad near the barn."


def layer(**options):
    return randomise(SparseMLP(replace(FAMILIES["gpt2"].make_architecture(**SIZES), **options)))


def states(tokens):
    return torch.randn(tokens, 8, generator=torch.Generator().manual_seed(0))


def rows(*lengths):
    return Layout.of(lengths, causal=True)


def logits_of(model):
    ids = torch.tensor(model.tokenizer.encode(TEXT))
    return model.network.logits(ids, Layout.of([len(ids)], causal=model.network.kind == "causal")).detach()


def test_a_zero_router_has_balance_one_and_the_z_of_a_uniform_choice():
    mlp = layer()
    torch.nn.init.zeros_(mlp.router.weight)
    _, routing = mlp(states(12), rows(9, 3))
    assert [routing.balance.item() / 12, routing.z.item() / 12] == pytest.approx([1, math.log(4) ** 2])
    assert routing.load.sum() == 2 * 12


def test_balance_by_hand():
    """Each sequence sends all of its tokens to one expert, though the batch as a whole is even."""
    mlp = layer(experts=2, experts_per_token=1)
    mlp.router.weight.data = torch.eye(2, 8) * math.log(3)
    _, routing = mlp(torch.eye(8)[[0, 0, 1, 1]], rows(2, 2))
    assert routing.balance.item() / 4 == pytest.approx(2 * 1 * 0.75)
    assert routing.load.tolist() == [2, 2, 0]


@pytest.mark.parametrize("capacity", [0, 0.5])
def test_a_row_ignores_the_other_rows_and_its_own_later_tokens(capacity):
    mlp, x = layer(expert_capacity=capacity), states(50)
    together, routing = mlp(x, rows(30, 20))
    (first, of_first), (second, of_second) = mlp(x[:30], rows(30)), mlp(x[30:], rows(20))
    torch.testing.assert_close(together, torch.cat([first, second]))
    torch.testing.assert_close(routing.balance, of_first.balance + of_second.balance)
    torch.testing.assert_close(mlp(torch.cat([x[:20], -x[20:30]]), rows(30))[0][:20], first[:20])
    assert (routing.load[-1] > 0) == bool(capacity)


def test_capacity_by_hand():
    """All 20 tokens want one of 4 experts, which has room for ceil(1.3 * 20 / 4) = 7."""
    mlp = layer(experts_per_token=1, expert_capacity=1.3)
    x = states(1).expand(20, -1)
    output, routing = mlp(x, rows(20))
    assert output.any(dim=1).tolist() == [True] * 7 + [False] * 13
    assert routing.load[-1] == 13
    assert mlp.eval()(x, rows(20))[0].any(dim=1).all()


def test_a_single_gate_still_teaches_the_router():
    mlp = layer(experts_per_token=1)
    mlp(states(5), rows(5))[0].square().sum().backward()
    assert mlp.router.weight.grad.norm() > 1e-3


def test_its_terms_are_logged_and_act_on_the_router(tiny):
    settings = tiny | {"model.experts": 4, "train.steps": 30, "model.z_loss_weight": 0}
    free, balanced = (train(settings | {"model.balance_weight": weight}) for weight in (0, 1))
    row = support.read_metrics(balanced)[1]
    assert row["train/loss"] == pytest.approx(math.log(320))  # with no share of the others
    assert row["train/z_loss"] == pytest.approx(math.log(4) ** 2, rel=0.1)
    assert row["train/expert_load_min"] < 1 < row["train/expert_load_max"]
    assert row["train/expert_dropped"] == 0
    for metric in ("valid/balance_loss", "valid/expert_load_max"):
        assert balanced.metrics[metric] < free.metrics[metric]
    held = train(settings | {"model.z_loss_weight": 1})
    assert series(held, "train/z_loss")[30] < 0.5 * series(free, "train/z_loss")[30]


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("gpt", {}), ("gpt2", {"model.experts_per_token": 1}), ("bert", {"model.expert_every": 2})],
)
def test_an_upcycled_model_starts_with_the_same_function(trained, stories, recipe, options):
    settings = {"model.pretrained": trained(recipe), "data.train": stories, "train.steps": 1, "optim.lr": 0}
    result = train(settings | {"model.experts": 3, "train.device": "cpu"} | options, "finetune")
    sparse, dense = (etude.load(run, device="cpu", quiet=True) for run in (result, trained(recipe)))
    sparse_layers = [isinstance(block.mlp, SparseMLP) for block in sparse.network.transformer.blocks]
    assert sparse_layers == ["model.expert_every" not in options, True]
    torch.testing.assert_close(logits_of(sparse), logits_of(dense), atol=1e-5, rtol=0)


@pytest.mark.hub
def test_an_upcycled_bert_base_gives_the_dense_logits(stories):
    name = "google-bert/bert-base-uncased"
    settings = {"model.pretrained": name, "model.experts": 4, "data.train": stories, "data.seq_len": 16}
    settings |= {"train.steps": 1, "train.batch_size": 2, "optim.lr": 0, "eval.max_batches": 1}
    sparse = etude.load(train(settings | {"train.device": "cpu"}, "finetune"), device="cpu", quiet=True)
    dense = hf.AutoModelForMaskedLM.from_pretrained(name)(torch.tensor([sparse.tokenizer.encode(TEXT)]))
    assert sparse.network.architecture.experts == 4
    torch.testing.assert_close(logits_of(sparse), dense.logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "stock"),
    [({"model.expert_every": 2}, "Qwen3MoeForCausalLM"), ({"model.family": "llama"}, "MixtralForCausalLM")],
)
def test_it_exports_as_a_stock_class(tiny, options, stock):
    result = train(tiny | {"model.experts": 4, "train.steps": 20} | options)
    ours = etude.load(result, device="cpu", quiet=True)
    theirs, loading = hf.AutoModelForCausalLM.from_pretrained(
        result.folder / "model", output_loading_info=True
    )
    assert (type(theirs).__name__, any(loading.values())) == (stock, False)
    ids = torch.tensor([ours.tokenizer.encode(TEXT)])
    torch.testing.assert_close(logits_of(ours), theirs(ids).logits[0], atol=1e-4, rtol=0)
    greedy = theirs.generate(ids[:, :3], max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    prompt = ours.tokenizer.decode(ids[0, :3].tolist())
    assert ours.generate(prompt, max_new_tokens=8, temperature=0) == ours.tokenizer.decode(greedy)


@pytest.mark.parametrize(
    "options", [{"model.family": "gpt2"}, {"model.family": "llama", "model.expert_every": 2}]
)
def test_without_a_stock_class_it_is_not_mistaken_for_a_dense_model(tiny, stories, options):
    result = train(tiny | {"model.experts": 2} | options)
    with pytest.raises(ValueError, match=r"etude_\w+_moe"):
        hf.AutoModelForCausalLM.from_pretrained(result.folder / "model")
    etude.export(result, "copy", quiet=True)
    again = train(
        {"model.pretrained": "copy", "data.train": stories, "train.steps": 1, "optim.lr": 0}, "finetune"
    )
    assert Path(again, "model/model.safetensors").read_bytes() == Path("copy/model.safetensors").read_bytes()
    with pytest.raises(etude.ConfigError, match=r"model.experts=4, but model.pretrained has 2"):
        train({"model.pretrained": "copy", "data.train": stories, "model.experts": 4}, "finetune")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.experts": 2, "model.experts_per_token": 3}, "only 2 experts"),
        ({"model.experts": 2, "model.expert_every": 3}, "only 2 layers"),
        ({"model.expert_capacity": 1.5}, "Set model.experts too"),
    ],
)
def test_impossible_options(tiny, options, message):
    with pytest.raises(etude.ConfigError, match=message):
        train(tiny | options)
