"""The default precision on a CPU, and exact resume at sizes that take the tuned products."""

import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

from etude.distributed import device
from etude.distributed.device import compute_dtype
from etude.ops import matmul
from etude.testing.comparing import assert_same_bytes

import bases
from support import series, train, write_rows

SYSTEM = "Answer every question briefly and kindly. "


@pytest.mark.parametrize(
    ("has_bf16", "hidden", "dtype"),
    [(True, 256, torch.bfloat16), (True, 128, torch.float32), (False, 4096, torch.float32)],
)
def test_bf16_is_the_default_where_it_is_faster(monkeypatch, has_bf16, hidden, dtype):
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: has_bf16)
    assert compute_dtype("auto", torch.device("cpu"), hidden) == dtype
    assert compute_dtype("fp32", torch.device("cpu"), hidden) == torch.float32


def test_a_run_in_bf16_by_default_scores_as_eval_does(tiny, stories, monkeypatch):
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(device, "_LEAST_HIDDEN_FOR_CPU_BF16", 1)
    settings = tiny | {"train.steps": 4, "train.device": "cpu", "data.test": 0.2}
    auto, named = (
        train(settings | {"out": "auto"}),
        train(settings | {"out": "named", "train.precision": "bf16"}),
    )
    assert series(auto, "train/loss") == series(named, "train/loss")
    assert auto.metrics["test/loss"] != named.metrics["test/loss"]
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: False)
    frozen = {"optim.lr": 0, "model.pretrained": "auto"}
    start = {key: value for key, value in settings.items() if key.startswith(("data", "train"))} | frozen
    again = train(start | {"out": "again"}, "finetune")
    assert again.metrics["test/loss"] == pytest.approx(auto.metrics["test/loss"], rel=1e-6)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_lora_with_shared_prefixes_and_packed_weights_resumes_exactly(precision, monkeypatch):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokenizer = bases.byte_level()
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**shape, num_key_value_heads=2, vocab_size=len(tokenizer)))
    bases.saved(model, tokenizer, "base")
    rows = [
        {"prompt": f"{SYSTEM}What is {n} times {n * 7}?", "completion": f" {n * n * 7}"} for n in range(40)
    ]
    settings = {
        "model.pretrained": "base",
        "model.lora.rank": 8,
        "data.train": write_rows("rows.jsonl", rows),
    }
    settings |= {"train.steps": 4, "train.threads": 2, "train.precision": precision, "train.device": "cpu"}
    read, packed_linear = [], matmul.onednn_linear
    monkeypatch.setattr(
        matmul, "onednn_linear", lambda x, w, b: read.append(len(x) * w.is_mkldnn) or packed_linear(x, w, b)
    )
    whole = train(settings | {"out": "whole", "data.valid": 0}, "instruct")
    train(settings | {"out": "paused", "data.valid": 0, "train.stop_at": 2}, "instruct")
    assert_same_bytes(train(settings | {"out": "paused", "data.valid": 0}, "instruct"), whole)
    if matmul._has_onednn():
        prompt = len(tokenizer(SYSTEM).input_ids)
        assert prompt < max(read) < 8 * prompt  # of 8 rows, each longer than that


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "500"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_importing_etude_shortens_openmps_spinning_unless_the_user_chose(given, spins):
    code = "import os, sys, etude; print(os.environ.get('GOMP_SPINCOUNT'), 'torch' in sys.modules)"
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    printed = subprocess.check_output([sys.executable, "-c", code], env=others | given, text=True)
    assert printed.split() == [spins, "False"]


def test_a_run_that_began_in_fp32_stays_so_on_a_processor_with_bf16(tiny, monkeypatch):
    settings = tiny | {"train.steps": 4, "train.device": "cpu"}
    whole = train(settings | {"out": "whole"})
    train(settings | {"out": "moved", "train.stop_at": 2})
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(device, "_LEAST_HIDDEN_FOR_CPU_BF16", 1)
    assert_same_bytes(train(settings | {"out": "moved"}), whole)
