"""Frozen weights in 16 bits against the same run in fp32, and in NF4 against transformers and peft."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from peft import PeftModel

import etude
from etude.errors import ConfigError, InputError
from etude.extend import Causal
from etude.model.backbone import ModelInput
from etude.model.layout import Layout
from etude.model.networks import CausalLM
from etude.ops.storage import import_bitsandbytes, is_nf4

import bases
import support
from support import assert_same_bytes, find_checkpoint, load_tensors, series, slow, train

WIDE = {"hidden_size": 64, "intermediate_size": 128}
EXPERTS = WIDE | {"num_key_value_heads": 2, "num_local_experts": 3}
MODELS = {
    "llama": lambda: bases.small(hf.LlamaForCausalLM, **WIDE, num_key_value_heads=2),
    "odd": lambda: bases.small(hf.LlamaForCausalLM, hidden_size=64, intermediate_size=80),
    "gpt2": lambda: bases.small(hf.GPT2LMHeadModel, hidden_size=64),
    "mixtral": lambda: bases.small(hf.MixtralForCausalLM, **EXPERTS),
    "bert": lambda: bases.small(hf.BertForMaskedLM, **WIDE),
    # Its embedding rounds its scale to the weight's dtype.
    "gemma2": lambda: bases.small(hf.Gemma2ForCausalLM, hidden_size=72, num_key_value_heads=2, head_dim=8),
    # Its mixer reads its layers' weights itself, and its head rounds the states to the weight's dtype.
    "mamba": lambda: bases.small(hf.MambaForCausalLM, **WIDE),
}
LORA, NF4, BACKEND = {"model.lora.rank": 4}, {"model.quantize": "nf4"}, {"model.family": "transformers"}
TOKENS = torch.arange(5, 29)


def save(name, folder="start", dtype=torch.bfloat16):
    tokenizer = bases.word_pieces() if name == "bert" else bases.byte_level()
    model = bases.saved(MODELS[name](), tokenizer, folder, dtype)
    model.save_pretrained(f"{folder}-fp32")  # the same values
    tokenizer.save_pretrained(f"{folder}-fp32")


def tune(stories, settings, out="run", recipe="finetune"):
    return train(bases.tuning(stories, out=out, log__every=1) | settings, recipe)


def logits_of(model, **options):
    network = etude.load(model, device="cpu", quiet=True, **options).network
    with torch.no_grad():
        return network.logits(TOKENS, Layout.of([len(TOKENS)], causal=network.architecture.causal))


def in_bitsandbytes(folder="start"):
    import_bitsandbytes()
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, dtype=torch.float32)


def their_logits(model):
    """With gradients on, since without them bitsandbytes may compute in bf16 on a CPU."""
    for module in model.eval().modules():
        module.support_avx512bf16_for_cpu = False
    return model(input_ids=TOKENS[None]).logits[0].detach()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", LORA | {"model.train_tokens": "<mask>"}),
        *slow(
            # One of its gradients is 1e-7, whose rounding error Adam would magnify at the usual epsilon.
            ("mamba", {"model.freeze": 1, "train.activation_checkpointing": True, "optim.eps": 1e-5}),
            ("llama", LORA | {"train.precision": "bf16"}),
            ("llama", LORA | {"train.precision": "fp16", "train.loss_scale": 128}),
            ("llama", LORA | BACKEND | {"train.precision": "bf16", "model.train_tokens": "<mask>"}),
            ("gpt2", LORA),
            ("gpt2", LORA | BACKEND),
            ("bert", {"model.freeze": 1}),
            ("bert", LORA | BACKEND),
            ("mixtral", LORA),
            ("mixtral", LORA | BACKEND),
            ("mixtral", LORA | BACKEND | {"model.lora.targets": "attention"}),
            ("gemma2", LORA),
        ),
    ],
)
def test_16_bits_train_as_fp32_does(stories, name, settings):
    save(name)
    narrow = tune(stories, settings | {"train.steps": 3}, "narrow")
    wide = tune(stories, settings | {"train.steps": 3, "model.pretrained": "start-fp32"}, "wide")
    assert series(narrow, "train/loss") == pytest.approx(series(wide, "train/loss"), rel=1e-6)
    assert series(narrow, "valid/loss") == pytest.approx(series(wide, "valid/loss"), rel=1e-6)
    kept, widened = load_tensors(narrow, "weights"), load_tensors(wide, "weights")
    torch.testing.assert_close(kept, widened, check_dtype=False)
    trained = load_tensors(narrow, "optimizer")
    assert {each.dtype for each in widened.values()} == {torch.float32}
    for key, values in kept.items():
        is_frozen_matrix = values.ndim > 1 and not any(key in each for each in trained)
        assert (values.dtype == torch.bfloat16) == (is_frozen_matrix and "router" not in key), key


def test_a_weight_that_its_file_has_in_fp32_is_not_rounded(stories):
    save("llama")
    exact = torch.randn(64, 128)
    bases.edit_weights("start", {"model.layers.0.mlp.down_proj.weight": exact})
    tune(stories, LORA | {"train.stop_at": 1})
    weights = load_tensors(tune(stories, LORA), "weights")
    assert torch.equal(weights["model.transformer.blocks.0.mlp.down.weight"], exact)
    assert weights["model.transformer.blocks.1.mlp.down.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "settings"), [("llama", {}), *slow(("gpt2", BACKEND), ("mixtral", BACKEND))]
)
def test_the_backward_pass_holds_no_wide_copy_of_a_weight(stories, name, settings):
    save(name)
    targets = {"model.lora.targets": "attention"} if name == "mixtral" else {}
    network = etude.load(find_checkpoint(tune(stories, LORA | settings | targets)), quiet=True).network
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        network.logits(TOKENS[:3], Layout.of([3], causal=True))
    plain = [each for each in saved if type(each) is torch.Tensor and each.dtype == torch.float32]
    assert plain and max(each.numel() for each in plain) < 64 * 32  # the smallest frozen matrix


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {}), *slow(("llama", BACKEND), ("odd", {}), ("gpt2", {}), ("gpt2", BACKEND), ("gemma2", {}))],
)
def test_qlora_exports_the_model_that_it_trained(stories, name, settings):
    save(name)
    run = tune(stories, LORA | NF4 | settings | {"train.steps": 4})
    trained = logits_of(find_checkpoint(run))
    assert_close(their_logits(PeftModel.from_pretrained(in_bitsandbytes(), "run/adapter")), trained)

    etude.export(find_checkpoint(run), "from-checkpoint", format="peft", quiet=True)
    etude.export("run/adapter", "merged", dtype="fp32", quiet=True)
    further = tune(stories, settings | {"model.pretrained": "run/adapter", "optim.lr": 0}, "further")
    for model in ("run/adapter", "from-checkpoint", "merged", find_checkpoint(further), "further/adapter"):
        assert_close(logits_of(model), trained)
    assert "quantization_config=nf4" in Path("run/adapter/README.md").read_text()

    etude.export("run", "exact", dtype="fp32", quiet=True)
    assert_close(their_logits(hf.AutoModelForCausalLM.from_pretrained("exact")), trained)
    for name, values in bases.weights_in("exact").items():
        assert torch.equal(bases.weights_in("run/model")[name], values.bfloat16())
    on_the_original = PeftModel.from_pretrained(
        hf.AutoModelForCausalLM.from_pretrained("start-fp32"), "run/adapter"
    )
    rounding, wrong_base = (
        (logits - trained).norm() for logits in (logits_of("run"), their_logits(on_the_original))
    )
    assert rounding < wrong_base / 10
    assert "dequantized, with the adapter merged" in " ".join(Path("run/model/README.md").read_text().split())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", LORA | NF4),
        *slow(("llama", LORA), ("odd", LORA | NF4), ("bert", NF4 | {"model.freeze": 1})),
        *slow(("mixtral", LORA | NF4), ("mixtral", LORA | NF4 | BACKEND), ("mamba", LORA | NF4)),
    ],
)
def test_it_resumes_bit_for_bit_without_its_base(stories, name, settings):
    save(name)
    settings = settings | {"train.steps": 4}
    whole = tune(stories, settings, "whole")
    tune(stories, settings | {"train.stop_at": 2})
    shutil.rmtree("start")
    resumed = tune(stories, settings | {"train.activation_checkpointing": True})
    assert_same_bytes(resumed, whole)
    assert any(map(is_nf4, load_tensors(resumed, "weights").values())) == ("model.quantize" in settings)
    etude.export("run", "exact", dtype="fp32", quiet=True)
    assert_close(logits_of("exact"), logits_of(find_checkpoint(resumed, resumed.best_step)))


@pytest.mark.parametrize("name", ["llama", *slow("odd", "gpt2", "gemma2", "mamba", "mixtral")])
def test_a_loaded_model_stays_small_and_computes_in_fp32(name):
    save(name)
    reference = hf.AutoModelForCausalLM.from_pretrained("start-fp32")
    network = etude.load("start", device="cpu", quiet=True).network
    assert sum(each.nbytes for each in network.parameters()) < 2.1 * reference.num_parameters()
    assert_close(logits_of("start"), their_logits(reference))
    greedy = {"prompt": "The cat", "temperature": 0, "max_new_tokens": 8, "quiet": True}
    assert etude.generate("start", **greedy) == etude.generate("start-fp32", **greedy)
    if name not in (
        "mamba",
        "mixtral",
    ):  # transformers cannot quantize the one, and skips the other's experts
        assert_close(logits_of("start", quantize="nf4"), their_logits(in_bitsandbytes()))


@pytest.mark.slow
def test_a_model_that_transformers_must_load_whole_stays_small_too(monkeypatch):
    save("gemma2")
    deferred = logits_of("start")
    monkeypatch.setattr("etude.hf.backend.loading._load_deferred", lambda *_: None)
    network = etude.load("start", quiet=True).network
    assert {each.dtype for each in network.parameters() if each.ndim > 1} == {torch.bfloat16}
    assert torch.equal(logits_of("start"), deferred)


@pytest.mark.slow
def test_every_command_that_runs_a_model_quantizes_it(stories, command):
    save("llama"), save("bert", "encoder")
    for name in ("start", "encoder"):  # the same weights, as plain floats
        keys = NF4 | LORA | {"model.pretrained": name, "optim.lr": 0, "train.steps": 1}
        etude.export(tune(stories, keys, f"{name}-run"), f"{name}-rounded", dtype="fp32", quiet=True)
    masks = support.write("masks.txt", "The [MASK] sees the cat.\n")

    def outputs(suffix, *flags):
        command("embed", f"encoder{suffix}", masks, "--output", f"v{suffix}{len(flags)}.npy", *flags)
        scores = command("eval", f"start{suffix}", "perplexity", stories, "--limit", 4, "--json", *flags)
        return (
            command("generate", f"start{suffix}", "--temperature", 0, "--max-new-tokens", 20, *flags).stdout,
            pytest.approx(json.loads(scores.stdout)["perplexity"], rel=1e-5),
            pytest.approx(np.load(f"v{suffix}{len(flags)}.npy")[0].tolist(), abs=1e-5),
            [round(x, 4) for x in numbers_in(command("predict", f"encoder{suffix}", masks, *flags).stdout)],
        )

    quantized, rounded, plain = outputs("", "--quantize", "nf4"), outputs("-rounded"), outputs("")
    for ours, same, other in zip(quantized, rounded, plain, strict=True):
        ours = getattr(ours, "expected", ours)
        assert ours == same and ours != other


def numbers_in(text):
    found = []
    json.loads(text, parse_float=lambda number: found.append(float(number)))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("stored", [0, 20])
def test_a_teacher_stays_small_or_is_quantized(stories, monkeypatch, stored):
    save("llama")
    etude.export(tune(stories, NF4 | LORA | {"optim.lr": 0}, "base"), "rounded", dtype="fp32", quiet=True)
    dtypes = []
    watch = support.after_each_step(
        monkeypatch, lambda run: dtypes.append({each.dtype for each in run._objective.parameters()})
    )

    def losses(teacher, out, **keys):
        keys |= {"objective.teacher": teacher, "model.pretrained": "start-fp32"} | watch
        keys |= {"objective.stored_logits": stored} if stored else {}
        return series(tune(stories, keys | {"train.steps": 1}, out, "distill"), "train/loss")

    wide, quantized = losses("start-fp32", "a"), losses("start", "b", **NF4)
    assert losses("start", "c") == pytest.approx(wide, rel=1e-6) and quantized != pytest.approx(
        wide, rel=1e-4
    )
    assert quantized == pytest.approx(losses("rounded", "d"), rel=1e-6)
    assert stored or (torch.uint8 in dtypes[1] and torch.bfloat16 in dtypes[2])


def test_what_cannot_be_quantized_is_refused_before_a_run_begins(stories, monkeypatch):
    save("llama")
    for keys in (NF4, NF4 | {"model.freeze": "embeddings"}):
        with pytest.raises(ConfigError, match=r"Set model\.lora\.rank for QLoRA"):
            tune(stories, keys)
    with pytest.raises(ConfigError, match="no quantization int8"):
        etude.load("start", quantize="int8")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for attempt in (lambda: tune(stories, LORA | NF4), lambda: etude.load("start", quantize="nf4")):
        with pytest.raises(InputError, match=r"etude\[quantize\]"):
            attempt()
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, BACKEND | {"train.activation_checkpointing": True}])
def test_compiled_blocks_train_as_eager_ones(stories, settings):
    save("llama")
    eager = tune(stories, LORA | NF4 | settings, "eager")
    compiled = tune(stories, LORA | NF4 | settings | {"train.compile": True})
    assert series(compiled, "train/loss") == pytest.approx(series(eager, "train/loss"), rel=1e-5)


@pytest.mark.slow
def test_the_card_of_a_quantized_classifiers_adapter_loads_the_model_that_was_trained(tune, monkeypatch):
    save("bert")
    keys = {"model__lora__rank": 4, "model__quantize": "nf4", "train__steps": 3, "out": "run"}
    network = etude.load(find_checkpoint(tune("classify", model="start", **keys)), quiet=True).network
    monkeypatch.chdir("run/adapter")
    import_bitsandbytes()
    code, names = re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], {}
    exec(code.replace("(base, config=", "(base, dtype='float32', config="), names)
    ours = network.scores(ModelInput(Layout.of([len(TOKENS)], causal=False), TOKENS))[0]
    assert_close(their_logits(names["model"]), ours.detach())


@pytest.mark.slow
def test_a_quantized_encoder_exports_to_onnx(stories):
    import onnxruntime

    save("bert")
    checkpoint = find_checkpoint(tune(stories, LORA | NF4))
    etude.export(checkpoint, "graph", format="onnx", quiet=True)
    etude.export(checkpoint, "exact", dtype="fp32", quiet=True)
    session, ids = onnxruntime.InferenceSession("graph/model.onnx"), TOKENS[None]
    given = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": torch.zeros_like(ids),
    }
    (states,) = session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})
    assert_close(
        torch.from_numpy(states), hf.AutoModel.from_pretrained("exact")(**given).last_hidden_state.detach()
    )


class KeepsAnAverage(Causal):
    def __init__(self, setup):
        super().__init__(setup)
        self.average = setup.main_network(CausalLM).requires_grad_(False)


def test_a_network_that_an_objective_may_update_by_hand_is_in_fp32(stories):
    save("llama")
    run = tune(stories, {"objective.name": "test_frozen:KeepsAnAverage"})
    averages = {
        each.dtype for name, each in load_tensors(run, "weights").items() if name.startswith("average")
    }
    assert averages == {torch.float32}


def test_the_adapter_of_quantized_experts_on_the_backend_is_whole(stories):
    save("mixtral")
    run = tune(stories, LORA | NF4 | BACKEND | {"model.lora.targets": ["experts"]})
    torch.testing.assert_close(
        logits_of(run.folder / "adapter"), logits_of(find_checkpoint(run)), atol=1e-4, rtol=0
    )


def test_an_adapter_on_an_unfinished_run_keeps_the_weights_that_it_was_trained_on(tiny, stories):
    settings = tiny | {"out": "base", "data.seq_len": 32, "checkpoint.keep": 0}
    train(settings | {"train.stop_at": 1})
    tune(stories, LORA | {"model.pretrained": "base", "train.stop_at": 1})
    train(settings)
    run = tune(stories, LORA | {"model.pretrained": "base"})
    torch.testing.assert_close(
        logits_of(run.folder / "adapter"), logits_of(find_checkpoint(run)), atol=1e-4, rtol=0
    )
