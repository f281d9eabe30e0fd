"""DPO, IPO and SimPO: their losses beside TRL's, and the reference that is computed once."""

import json
import math
import re
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
import trl
from post_training import (
    BACKEND,
    END,
    ON_A_CPU,
    TOOLS,
    moved_model,
    objective_of,
    our_gradients,
    take_weights,
    their_gradients,
)
from torch.nn.modules.module import register_module_forward_pre_hook
from trl.experimental import cpo

import etude
from etude.model.networks import Network
from etude.model.transformer import Transformer
from etude.objectives.align.dpo import Dpo
from etude.objectives.base import Precision
from etude.testing.comparing import assert_same_bytes, series
from etude.utils.rng import Stream

import task_rows
from chat_models import published, saved_model, sentencepiece_tokenizer, tokenizer_for
from support import ANIMALS, VERBS, Messages, train, worst_relative_error, write_rows

PLAIN = task_rows.preferences(6)
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
CHATS = [
    {name: [{"role": role, "content": row[name].strip()}] for name, role in ROLES.items()} for row in PLAIN
]
ROWS = {
    "plain": PLAIN,
    "plain, implicit": [
        {name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in PLAIN
    ],
    "conversational": CHATS,
    "conversational, implicit": [
        {name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in CHATS
    ],
    "tools": [row | {"tools": json.dumps(TOOLS)} for row in CHATS],
}
# Our options, and the trainer and arguments that mean the same to TRL.
LOSSES = {
    "sigmoid": ({}, "dpo", {}),
    "beta": ({"beta": 0.7}, "dpo", {"beta": 0.7}),
    "ipo": ({"loss": "ipo"}, "dpo", {"loss_type": "ipo"}),
    "sft": ({"sft_weight": 0.3}, "dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    "simpo": ({"loss": "simpo"}, "cpo", {"beta": 2.0}),
    "simpo, smoothed": (
        {"loss": "simpo", "gamma": 1.2, "label_smoothing": 0.2},
        "cpo",
        {"beta": 2.0, "simpo_gamma": 1.2, "label_smoothing": 0.2},
    ),
}
FP32 = Precision(torch.float32, torch.float32)


def base_for(rows):
    """TRL learns the line break after a turn's end too, which no model writes. This template has none."""
    if isinstance(rows[0]["chosen"], str):
        tokenizer = sentencepiece_tokenizer()
    else:
        tokenizer = tokenizer_for(re.sub(r"(?<=im_end\|>)(' \+ ')?\\n", "", published("qwen2_5")), eos=END)
    tokenizer.pad_token = tokenizer.eos_token
    return saved_model(tokenizer, num_hidden_layers=2), tokenizer


def settings_for(model, rows, **others):
    start = {"model.pretrained": model, "data.train": write_rows("pairs.jsonl", rows), "data.valid": 0}
    steps = {"train.steps": 2, "train.batch_size": 4, "train.device": "cpu", "log.every": 1}
    return start | steps | {key.replace("__", "."): value for key, value in others.items()}


def loss_of(objective):
    (pairs,) = objective.splits().sources
    batch = objective.collate(pairs, [Stream(0)] * len(pairs))
    terms = objective.train()(batch, {}).terms
    return batch, sum(objective.term_weights.get(k, 1) * terms[k] / batch.counts[k] for k in terms)


def trained_objective(base, moved, rows, lora, changes):
    """An objective whose reference is `base`, and whose model has come to be `moved`."""
    adapter = {"model.lora.rank": 4, "model.lora.alpha": 8} if lora else {}
    objective = objective_of("dpo", settings_for(base, rows) | changes | adapter)
    with torch.no_grad():
        objective.before_run(FP32)
    take_weights(objective, objective_of("dpo", settings_for(moved, rows) | changes))
    return objective


@pytest.mark.parametrize(
    ("loss", "form", "lora", "changes"),
    [
        *((loss, "plain", lora, {}) for loss in LOSSES for lora in (False, True)),
        *(("sigmoid", form, False, {}) for form in list(ROWS)[1:]),
        ("ipo", "conversational", True, {}),
        ("sft", "conversational", False, BACKEND),
    ],
)
def test_the_loss_and_its_gradients_are_trls(loss, form, lora, changes, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    rows, (options, kind, arguments) = ROWS[form], LOSSES[loss]
    base, tokenizer = base_for(rows)
    model, moved = moved_model(base, lora)
    common = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if kind == "dpo":
        reference = hf.AutoModelForCausalLM.from_pretrained(base)
        trainer = trl.DPOTrainer(model, reference, trl.DPOConfig("trl", **ON_A_CPU, **arguments), **common)
    else:
        config = cpo.CPOConfig("trl", loss_type="simpo", cpo_alpha=0, **ON_A_CPU, **arguments)
        trainer = cpo.CPOTrainer(model, config, **common)
    theirs = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    theirs.backward()

    changes = changes | {f"objective.{name}": value for name, value in options.items()}
    objective = trained_objective(base, moved, rows, lora, changes)
    batch, ours = loss_of(objective)
    ours.backward()
    assert len(batch.inputs.tokens) < 0.8 * batch.tokens, "the prompts are read once"
    assert abs(theirs.item() - math.log(2)) > 1e-4
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-6, abs=1e-5)
    assert worst_relative_error(our_gradients(objective), their_gradients(model)) < 1e-5


def test_label_smoothing_mixes_the_loss_with_that_of_the_swapped_pairs():
    """TRL's `DPOTrainer` smooths only its other losses, and in other ways."""
    base, _ = base_for(PLAIN)
    _, moved = moved_model(base, lora=False)
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in PLAIN]
    right, wrong, smoothed = (
        loss_of(trained_objective(base, moved, rows, False, {"objective.label_smoothing": share}))[1].item()
        for rows, share in ((PLAIN, 0), (swapped, 0), (PLAIN, 0.2))
    )
    assert abs(right - wrong) > 1e-3
    assert smoothed == pytest.approx(0.8 * right + 0.2 * wrong, abs=1e-6)


@pytest.fixture
def base():
    return base_for(PLAIN)[0]


@pytest.fixture
def reference_passes(monkeypatch):
    """The number of pairs that each run of the reference has scored."""
    counts, run = [], Dpo._run_reference
    monkeypatch.setattr(Dpo, "_run_reference", lambda *a: (counts.append(len(found := run(*a))), found)[1])
    return counts


@pytest.mark.parametrize(
    "changes", [{}, {"model.lora.rank": 4}, {"model.lora.rank": 4, "model.quantize": "nf4"}]
)
def test_a_run_starts_at_ln_2_and_runs_one_network_once_a_step(base, changes):
    passes, rows = [], task_rows.preferences(12)

    def record(module, _):
        if isinstance(module, Transformer):
            passes.append((id(module), torch.is_grad_enabled()))

    with register_module_forward_pre_hook(record):
        run = train(
            settings_for(base, rows, train__steps=9, optim__lr=0.01, data__cache="c") | changes, "dpo"
        )
    assert series(run, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert series(run, "train/accuracy")[1] == 0.5
    assert series(run, "train/loss")[9] < 0.6
    assert [with_gradient for _, with_gradient in passes] == [False] + 9 * [True]
    assert len({network for network, _ in passes}) == 1
    objective = objective_of("dpo", settings_for(base, rows) | changes)
    assert sum(isinstance(module, Network) for module in objective.modules()) == 1


def test_the_metrics_are_those_of_transformers_on_the_export(base):
    rows = task_rows.preferences(40)
    test = [
        row for row in task_rows.preferences(8, seed=5) if row["prompt"] not in {r["prompt"] for r in rows}
    ]
    run = train(settings_for(base, rows, data__test=write_rows("test.jsonl", test), optim__lr=0.003), "dpo")
    tokenizer = hf.AutoTokenizer.from_pretrained(base)

    @torch.no_grad()
    def log_probs(folder, side):
        model, sums = hf.AutoModelForCausalLM.from_pretrained(folder), []
        for row in test:
            ids = torch.tensor(tokenizer(row["prompt"] + row[side] + "</s>").input_ids)
            each = model(ids[None]).logits[0, :-1].log_softmax(dim=1).gather(1, ids[1:, None])
            sums.append(each[len(tokenizer(row["prompt"]).input_ids) - 1 :].sum())
        return torch.stack(sums)

    chosen, rejected = (log_probs(run.folder / "model", side) for side in ("chosen", "rejected"))
    lead = chosen - rejected - log_probs(base, "chosen") + log_probs(base, "rejected")
    expected = {"accuracy": (lead > 0).float(), "margin": 0.1 * lead, "chosen_log_prob": chosen}
    for name, values in (expected | {"rejected_log_prob": rejected}).items():
        assert run.metrics[f"test/{name}"] == pytest.approx(values.mean().item(), abs=1e-4)


def test_runs_share_a_reference_only_if_its_model_and_rows_are_the_same(base, reference_passes):
    settings = settings_for(base, PLAIN, data__cache="cache")
    first = train(settings | {"out": "first"}, "dpo")
    assert_same_bytes(train(settings | {"out": "again"}, "dpo"), first)
    train(settings | {"objective.beta": 0.5, "model.lora.rank": 2, "seed": 3}, "dpo")
    assert reference_passes == [6]
    train(settings | {"model.pretrained": first.folder}, "dpo")
    train(settings | {"model.rope_theta": 50000}, "dpo")
    train(settings | {"data.train": write_rows("other.jsonl", PLAIN[::-1])}, "dpo")
    assert reference_passes == [6, 6, 6, 6]


def test_a_run_resumes_without_its_base_model_or_the_cache(base, reference_passes):
    settings = settings_for(base, PLAIN, data__cache="cache", train__steps=4, optim__lr=0.01)
    train(settings | {"out": "paused", "train.stop_at": 2}, "dpo")
    whole = train(settings | {"out": "whole"}, "dpo")
    shutil.rmtree("cache")
    shutil.rmtree(base)
    assert_same_bytes(etude.train("paused/config.yaml", quiet=True, **{"train.stop_at": None}), whole)
    assert reference_passes == [6]


def test_the_reference_of_an_adapter_that_trains_on_has_that_adapter(base):
    _, moved = moved_model(base, lora=True)
    run = train(settings_for(moved, PLAIN), "dpo")
    assert series(run, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)


def test_a_branch_keeps_the_reference_and_so_cannot_take_other_rows(base, reference_passes):
    settings = settings_for(base, PLAIN, data__cache="cache", optim__lr=0.01, optim__schedule="constant")
    parent = train(settings, "dpo")
    branch = train({"train.branch_from": parent.folder, "train.steps": 3, "log.every": 1}, "dpo")
    assert series(branch, "train/margin")[3] > 0.01
    assert reference_passes == [6]
    other = write_rows("other.jsonl", task_rows.preferences(6, seed=9))
    for key, value in (("data.train", other), ("data.test", other), ("data.seq_len", 30)):
        with pytest.raises(etude.ConfigError, match=rf"{key} differs .* Start a new run"):
            train({"train.branch_from": parent.folder, "train.steps": 3, key: value}, "dpo")


def test_pairs_that_are_equal_as_far_as_they_fit_are_left_out(base):
    late = {"prompt": "cat:", "chosen": " a" * 30 + " pet", "rejected": " a" * 30 + " bird"}
    with Messages() as messages:
        objective = objective_of("dpo", settings_for(base, [*PLAIN, late], data__seq_len=40))
        assert len(objective.splits().sources[0]) == len(PLAIN)
    assert any("left out 1 pair(s)" in each and "line 7" in each for each in messages.warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.gamma": 1}, "for objective.loss=simpo"),
        ({"objective.loss": "ipo", "objective.label_smoothing": 0.1}, "not for objective.loss=ipo"),
        ({"phases": [{"share": 0.5, "data.seq_len": 32}, {"share": 0.5}]}, "cannot change between phases"),
    ],
)
def test_options_that_cannot_work_are_refused(base, changes, message):
    with pytest.raises(etude.ConfigError, match=message):
        train(settings_for(base, PLAIN) | changes, "dpo")
    assert not list(Path().glob("runs/*/checkpoints"))


def test_the_plan_shows_both_answers_and_runs_no_reference(base, reference_passes):
    plan = etude.plan("dpo", **settings_for(base, PLAIN[:1] * 4, model__lora__rank=4))
    assert re.search(r"heron wakes river:⟦ ?a bird</s>⟧\\n ?caf", str(plan))
    assert not reference_passes


@pytest.mark.parametrize(
    ("changes", "dtype"), [({}, torch.float32), ({"model.lora.rank": 4}, torch.bfloat16)]
)
def test_the_small_updates_of_a_whole_model_are_not_rounded_away(base, changes, dtype):
    hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    run = train(settings_for(base, PLAIN, optim__lr=1e-6) | changes, "dpo")
    before, after = (hf.AutoModelForCausalLM.from_pretrained(each) for each in (base, run.folder / "model"))
    assert after.dtype == dtype
    assert changes or (after.lm_head.weight != before.lm_head.weight).float().mean() > 0.9


@pytest.mark.parametrize(("sft_weight", "warns"), [(0, True), (1, False)])
def test_the_verdict_tells_when_the_chosen_answers_become_unlikely(tiny, sft_weight, warns):
    start = train(tiny | {"train.steps": 60, "data.seq_len": 32, "out": "start"}).folder
    rows = [
        {
            "prompt": f"The {animal} {verb} the",
            "chosen": " cat near the barn.",
            "rejected": " cat near the barn!",
        }
        for animal in ANIMALS
        for verb in VERBS
    ]
    changes = {"objective.sft_weight": sft_weight, "data.valid": 0.2, "train.steps": 30, "optim.lr": 0.02}
    titles = [each.title for each in train(settings_for(start, rows) | changes, "dpo").verdict.findings]
    assert ("The chosen answers became far less likely" in titles) == warns
