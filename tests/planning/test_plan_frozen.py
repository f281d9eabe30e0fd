"""What `plan` counts for frozen weights in 16 bits and in NF4, and when it suggests NF4."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.hf.tensor_files import LazyTensor, write_tensors

import bases
import support
from support import load_tensors, slow, train

LORA, NF4 = {"model.lora.rank": 4}, {"model.quantize": "nf4"}
EIGHT_B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
EIGHT_B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}


def plan(settings, recipe="finetune", **machine):
    return etude.plan(recipe, quiet=True, machine={"tflops": 1} | machine, **settings)


def save_llama():
    model = bases.small(hf.LlamaForCausalLM, hidden_size=64, intermediate_size=128)
    return bases.saved(model, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "keys",
    [
        LORA | NF4,
        *slow(LORA, {"model.freeze": 1}, LORA | {"model.family": "transformers"}),
        *slow(LORA | NF4 | {"model.family": "transformers", "train.activation_checkpointing": True}),
    ],
)
def test_the_weights_take_what_was_planned(stories, keys):
    base, settings = save_llama(), bases.tuning(stories) | keys
    planned = plan(settings)
    assert planned.dry_run_failure is None
    assert (
        planned.parameters == base.num_parameters() + ("model.lora.rank" in keys) * planned.trained_parameters
    )
    weights = load_tensors(train(settings | {"train.stop_at": 1}, "finetune"), "weights")
    assert planned.memory.weights == plan(settings).memory.weights == sum(t.nbytes for t in weights.values())


@pytest.mark.slow
def test_real_steps_are_timed_in_nf4(stories):
    save_llama()
    assert etude.plan("finetune", quiet=True, **bases.tuning(stories) | LORA | NF4).time.steps_timed


@pytest.mark.slow
def test_a_teacher_is_counted_as_it_is_kept(stories):
    base = save_llama()
    settings = bases.tuning(stories, objective__teacher="start")
    vectors = sum(each.numel() for each in base.parameters() if each.ndim == 1)
    in_blocks = sum(each.numel() for each in base.model.layers.parameters() if each.ndim == 2)
    narrow, packed = (plan(settings | keys, "distill") for keys in ({}, NF4))
    assert narrow.frozen_parameters == packed.frozen_parameters == base.num_parameters()
    assert narrow.memory.weights == 4 * narrow.parameters + 2 * (base.num_parameters() + vectors)
    assert packed.memory.weights == narrow.memory.weights - in_blocks * (16 - 4.5) / 8


@pytest.fixture
def eight_billion(monkeypatch):
    """Llama 3 8B's shape in a sparse file, which takes no room on the disk."""
    config = hf.LlamaConfig(**EIGHT_B, architectures=["LlamaForCausalLM"])
    config.save_pretrained("start")
    bases.byte_level().save_pretrained("start")
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in hf.LlamaForCausalLM(config).state_dict().items()}
    path, nothing = Path("start/model.safetensors"), torch.empty(0)
    write_tensors(
        path, {name: LazyTensor(shape, nothing.clone, torch.bfloat16) for name, shape in shapes.items()}
    )
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + 2 * sum(shape.numel() for shape in shapes.values()))
    data = support.write_rows("long.jsonl", support.stories(1000))
    return {"model.pretrained": "start", "data.train": data, "data.seq_len": 2048}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="its file system has sparse files")
def test_qlora_of_eight_billion_parameters_is_suggested_and_fits_ten_gigabytes(eight_billion, monkeypatch):
    card = {"device": "cuda", "memory": "10GB"}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "bitsandbytes", None)  # the suggestion needs no extra
        whole = plan(eight_billion, **card)
    keys = whole.nf4_suggestion.settings
    assert keys == {"model.lora.rank": 16, "model.quantize": "nf4", "train.activation_checkpointing": True}
    assert not whole.fits and "model.quantize=nf4" in whole.text()

    planned = plan(eight_billion | keys, **card)
    assert planned.fits and planned.nf4_suggestion is None and planned.dry_run_failure is None
    assert planned.memory.total == whole.nf4_suggestion.memory.total < 10**10
    in_blocks, tables = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 2 * 128256 * 4096
    by_hand = in_blocks * 4.5 / 8 + 2 * tables + 4 * planned.trained_parameters
    assert planned.memory.weights == pytest.approx(by_hand, rel=1e-3)
    # Each block's input in fp32, and the logits in bf16.
    assert planned.memory.activations > 32 * 2048 * 4096 * 4 + 2048 * 128256 * 2


def test_a_gpu_holds_an_fp32_base_in_16_bits(stories):
    base = bases.saved(bases.small(hf.LlamaForCausalLM, tie_word_embeddings=True, intermediate_size=4096))
    matrices = sum(each.numel() for each in base.parameters() if each.ndim == 2)
    settings, card = bases.tuning(stories, train__device="cuda", data__seq_len=4) | LORA, {"memory": "80GB"}
    narrow, wide = (plan(settings | {"train.precision": each}, **card).memory for each in ("bf16", "fp32"))
    assert wide.weights - narrow.weights == 2 * matrices
    assert (wide.on_host, narrow.on_host) == (0, 4 * matrices)
    save_as_bf16 = {name: each.bfloat16() for name, each in bases.weights_in("start").items()}
    bases.edit_weights("start", save_as_bf16)
    bases.edit_json("start/config.json", dtype="bfloat16")
    assert plan(settings | {"train.precision": "bf16"}, **card).memory == replace(narrow, on_host=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="its file system has sparse files")
def test_the_default_micro_batch_charges_frozen_weights_what_they_take(eight_billion):
    """A token takes 14 MB. Half of what is left holds 16,384 of them only if the base takes 16 GB."""
    settings = eight_billion | {"train.device": "cuda", "train.batch_size": 64, "data.seq_len": 2048}
    sizes = [plan(settings | keys, memory="500GB").micro_batch_size for keys in ({}, LORA)]
    assert sizes == [4, 8]
