"""Adapters that `peft` made, as models and as the start of a run. `peft` is the reference."""

import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file

import etude
from etude.model.backbone import ModelInput
from etude.model.layout import Layout

import support
import task_rows
from bases import VOCABULARY, byte_level, edit_json, json_in, multimodal, saved, small, tuning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(5, 23).view(2, 9)
HF_BACKEND = {"model__family": "transformers"}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": lambda: small(hf.LlamaForCausalLM, attention_bias=True),
    "tied": lambda: small(hf.LlamaForCausalLM, tie_word_embeddings=True),
    "gpt2": lambda: small(hf.GPT2LMHeadModel, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "phi3": lambda: small(hf.Phi3ForCausalLM, num_key_value_heads=2, pad_token_id=1),
    "mixtral": lambda: small(hf.MixtralForCausalLM, **EXPERTS),
    "roberta": lambda: small(hf.RobertaForMaskedLM, **NO_DROPOUT),
    "multimodal": lambda: multimodal("gemma3"),
    # These run on the transformers backend.
    "neox": lambda: small(hf.GPTNeoXForCausalLM),
    "gemma": lambda: small(hf.GemmaForCausalLM, num_key_value_heads=2, head_dim=8, pad_token_id=1),
    "gpt_oss": lambda: small(hf.GptOssForCausalLM, head_dim=8, **EXPERTS),
    "hybrid": lambda: multimodal("qwen3_5"),
}
QV, STACKS = ["q_proj", "v_proj"], ["experts.gate_up_proj", "experts.down_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 3}, "use_rslora": True}
CLOZE = {
    "objective__pattern": "[PROMPT:2] {text} the [MASK]",
    "objective__label_words": "bird=wren,pet=cat,wild=toad",
}
TABLES = ["embed_tokens", "lm_head"]


def make_adapter(model="llama", kind=hf.AutoModelForCausalLM, tokens=0, load=None, **options):
    """Write the folders `start` and `adapter`, with trained values that hide nothing."""
    torch.manual_seed(1)
    saved(MODELS[model]())
    base = kind.from_pretrained("start", **load or {})
    if tokens:
        base.resize_token_embeddings(VOCABULARY + tokens, mean_resizing=False)
    options = {"r": 3, "lora_alpha": 5, "target_modules": QV, "task_type": "CAUSAL_LM"} | options
    adapted = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn(parameter.shape))
    adapted.save_pretrained("adapter")
    return adapted


def logits(name, **options):
    network = etude.load(name, device="cpu", quiet=True, **options).network
    layout = Layout.of([9, 9], causal=network.architecture.causal)
    ends = torch.tensor([8, 17] if network.architecture.causal else [0, 9])
    positions = ends if network.kind == "classification" else None
    return network.outputs(ModelInput(layout, IDS.flatten(), output_positions=positions)).logits()


def assert_same(ours, model, tolerance=1e-4):
    theirs = model(input_ids=IDS).logits
    torch.testing.assert_close(ours.view(theirs.shape), theirs, atol=tolerance, rtol=tolerance)


def assert_alike(ours, theirs):
    """Nested results, whose numbers may differ by rounding."""
    if isinstance(theirs, dict):
        ours, theirs = list(ours.items()), list(theirs.items())
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == (pytest.approx(theirs, rel=1e-3) if isinstance(theirs, float) else theirs)


def reload(folder, kind=hf.AutoModelForCausalLM, tokens=0):
    base = kind.from_pretrained("start")
    if tokens:
        base.resize_token_embeddings(VOCABULARY + tokens, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder)


CASES = [
    ("llama", PATTERNS | {"bias": "all", "modules_to_save": ["norm"]}),
    ("tied", {"modules_to_save": ["embed_tokens"], "tokens": 3}),
    ("gemma", {"trainable_token_indices": [9, 6], "target_modules": r".*\.1\.mlp\..*_proj"}),
    ("mixtral", {"target_parameters": [*STACKS, "gate.weight"], "rank_pattern": {"gate_up_proj": 4}}),
    *support.slow(
        ("llama", {"layers_to_transform": [1], "layers_pattern": "layers"}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["1.mlp.up_proj"]}),
        ("llama", {"target_modules": [*QV, *TABLES]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [7, 6], "lm_head": [8]}}),
        ("llama", {"trainable_token_indices": {name: [321, 320] for name in TABLES}, "tokens": 2}),
        ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
        ("tied", {"target_modules": [*QV, "lm_head"]}),
        ("tied", {"target_modules": [*QV, "embed_tokens"], "ensure_weight_tying": True}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"modules_to_save": TABLES, "tokens": 3}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied", {"trainable_token_indices": [7, 320], "tokens": 1}),
        ("tied", {"trainable_token_indices": {"embed_tokens": [7, 6], "lm_head": [8]}}),
        ("tied", {"tokens": 3}),
        ("tied", {"tokens": -8}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "lora_only"}),
        ("phi3", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("mixtral", {"target_parameters": STACKS[:1]}),
        ("neox", {"target_modules": ["query_key_value"], "modules_to_save": ["embed_in"], "tokens": 3}),
        ("gemma", PATTERNS | {"target_modules": [*QV, "embed_tokens"]}),
        ("gpt_oss", {"target_parameters": STACKS}),
        ("multimodal", PATTERNS | {"modules_to_save": ["embed_tokens"]}),
    ),
]


@pytest.mark.parametrize(("model", "options"), CASES)
def test_an_adapter_gives_pefts_logits_and_survives_a_run(stories, model, options):
    adapted, tokens = make_adapter(model, **options), options.get("tokens", 0)
    assert_same(logits("adapter"), adapted)
    merged = hf.AutoModelForCausalLM.from_pretrained(etude.export("adapter", "merged", quiet=True))
    assert_same(merged(IDS).logits, adapted)

    still = support.train(tuning(stories, model__pretrained="adapter", optim__lr=0, out="still"), "finetune")
    assert_same(logits(support.find_checkpoint(still)), adapted)
    run = support.train(tuning(stories, model__pretrained="adapter"), "finetune")
    trained = logits(run.folder / "model")
    assert not torch.allclose(trained, adapted(input_ids=IDS).logits.flatten(0, 1), atol=1e-3)
    assert_same(trained, reload(run.folder / "adapter", tokens=tokens))
    torch.testing.assert_close(logits(run.folder / "adapter"), trained, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, *support.slow(HF_BACKEND)])
def test_a_run_goes_on_with_the_same_adapter_and_resumes_without_it(stories, settings):
    make_adapter(lora_dropout=0.1, modules_to_save=["norm"], **PATTERNS)
    before = load_file("adapter/adapter_model.safetensors")
    settings = tuning(stories, model__pretrained=str(Path("adapter").absolute()), train__steps=4, **settings)
    whole = support.train(settings | {"out": "whole"}, "finetune")
    support.train(settings | {"train.stop_at": 2}, "finetune")
    shutil.rmtree("adapter")
    Path("start").rename("moved")
    run = support.train(settings, "finetune")
    after, expected = (load_file(each.folder / "adapter/adapter_model.safetensors") for each in (run, whole))
    torch.testing.assert_close(after, expected, atol=0, rtol=0)
    assert {n: t.shape for n, t in after.items()} == {n: t.shape for n, t in before.items()}
    assert all(0 < (after[name] - before[name]).abs().max() < 0.05 for name in before)
    config = json_in(run.folder / "adapter/adapter_config.json")
    assert (config["base_model_name_or_path"], config["lora_dropout"]) == ("start", 0.1)


def test_the_first_loss_is_that_of_the_model_that_peft_merges(stories):
    make_adapter(**PATTERNS).merge_and_unload().save_pretrained("merged")
    byte_level().save_pretrained("merged")
    ours, theirs, bare = (
        support.series(
            support.train(
                tuning(stories, model__pretrained=name, train__steps=1, out=f"of-{name}"), "finetune"
            ),
            "train/loss",
        )
        for name in ("adapter", "merged", "start")
    )
    assert ours == pytest.approx(theirs, rel=1e-5) != bare


@pytest.mark.slow
@pytest.mark.parametrize("kind", [hf.AutoModelForCausalLM, hf.AutoModelForImageTextToText])
def test_a_multimodal_models_adapter_may_be_of_its_text_model_or_of_the_whole(kind):
    adapted = make_adapter("hybrid", kind, target_modules="all-linear")
    assert_same(logits("adapter"), adapted, 1e-3)  # its recurrence in fp32 is 1e-4 from itself in fp64


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__lora__rank": 4}, "model.lora.rank=4, but model.pretrained is an adapter"),
        ({"model__lora__alpha": 6}, "model.lora.alpha=6.0, but"),
        ({"model__lora__targets": "all"}, "model.lora.targets=all, but.*etude export adapter merged"),
        ({"model__freeze": 1}, "model.freeze=1, but"),
    ],
)
def test_settings_that_would_change_the_adapter_are_refused(stories, settings, message):
    make_adapter()
    with pytest.raises(etude.ConfigError, match=message):
        support.train(tuning(stories, model__pretrained="adapter", **settings), "finetune")


def test_a_run_does_not_replace_its_adapters_base(stories):
    make_adapter()
    first = support.train(tuning(stories), "finetune")
    edit_json("adapter/adapter_config.json", base_model_name_or_path="run/model")
    with pytest.raises(etude.ConfigError, match="which it would replace"):
        support.train(tuning(stories, model__pretrained="adapter"), "finetune", overwrite=True)
    assert (first.folder / "model").is_dir()


def test_its_own_settings_may_be_repeated_and_its_dropout_changed(stories):
    make_adapter(lora_dropout=0.1)
    same = {"model__lora__rank": 3, "model__lora__targets": QV[::-1], "model__lora__dropout": 0}
    run = support.train(tuning(stories, model__pretrained="adapter", **same), "finetune")
    assert json_in(run.folder / "adapter/adapter_config.json")["lora_dropout"] == 0


@pytest.mark.parametrize(
    ("model", "kind", "task", "targets"),
    [
        ("roberta", hf.AutoModelForSequenceClassification, "SEQ_CLS", ["query", "dense"]),
        *support.slow(
            ("roberta", hf.AutoModelForTokenClassification, "TOKEN_CLS", ["query"]),
            ("roberta", hf.AutoModelForMaskedLM, None, ["query", "dense"]),
            ("llama", hf.AutoModelForSequenceClassification, "SEQ_CLS", QV),
            ("gemma", hf.AutoModelForSequenceClassification, "SEQ_CLS", QV),
        ),
    ],
)
def test_an_adapter_brings_its_head(model, kind, task, targets):
    load = {"num_labels": 3, "pad_token_id": 1}
    adapted = make_adapter(model, kind, load=load, task_type=task, target_modules=targets)
    assert_same(logits("adapter"), adapted)
    assert_same(logits(etude.export("adapter", "merged", quiet=True)), adapted)


@pytest.mark.parametrize("model", ["roberta", *support.slow("neox")])
def test_an_adapter_of_a_body_alone_embeds(model):
    targets = ["query", "query_key_value"]
    adapted = make_adapter(model, hf.AutoModel, task_type="FEATURE_EXTRACTION", target_modules=targets)
    ids = torch.tensor([etude.load("adapter", quiet=True).tokenizer.encode("the otter")])
    [vector] = etude.embed("adapter", ["the otter"], pooling="mean", quiet=True)
    expected = adapted(input_ids=ids).last_hidden_state[0].mean(dim=0)
    torch.testing.assert_close(torch.as_tensor(vector), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "table", "settings"),
    [
        ("classify", None, {"tokenizer__add_tokens": ["the cat"]}),
        *support.slow(
            ("classify", "regression", HF_BACKEND),
            ("choice", None, {}),
            ("tag", None, {}),
            ("cloze", "classify", CLOZE),
        ),
    ],
)
def test_a_runs_adapter_predicts_as_its_model_does_and_trains_on(tune, recipe, table, settings):
    run = tune(recipe, table, model__lora__rank=2, train__steps=3, **settings)
    shutil.copytree(run.folder / "adapter", "adapter")
    (run.folder / "adapter/etude_adapter.json").unlink()  # as the first releases wrote it
    again = tune(recipe, table, "adapter", train__steps=1, optim__lr=0, out="again")
    rows = task_rows.file_of(table or recipe, 5)
    merged = etude.predict(run, rows, quiet=True)
    for name in ("adapter", run.folder / "adapter", again):
        for ours, theirs in zip(etude.predict(name, rows, quiet=True), merged, strict=True):
            assert_alike(ours, theirs)


@pytest.mark.parametrize("model", ["llama", *support.slow("gemma", "multimodal")])
def test_an_adapter_keeps_the_longer_context_that_it_was_trained_with(stories, model):
    saved(MODELS[model]())
    if model == "multimodal":  # whose layers with a window are not stretched
        text = json_in("start/config.json")["text_config"]
        edit_json(
            "start/config.json", text_config=text | {"layer_types": ["sliding_attention", "full_attention"]}
        )
    support.train(tuning(stories, model__lora__rank=2, model__rope_factor=4), "finetune")
    support.train(tuning(stories, model__pretrained="run/adapter", optim__lr=0, out="again"), "finetune")
    merged = hf.AutoModelForCausalLM.from_pretrained("run/model")
    for name in ("run/adapter", "again/adapter"):
        assert_same(logits(name), merged)
    Path("run/adapter/etude_adapter.json").unlink()
    assert not torch.allclose(logits("run/adapter"), logits("run/model"), atol=1e-3)


def test_every_command_takes_an_adapter(stories):
    make_adapter(modules_to_save=["norm"]).merge_and_unload().save_pretrained("merged")
    byte_level().save_pretrained("merged")
    held = support.write("held.txt", "The otter naps near the river.")

    def results(name):
        taught = tuning(stories, objective__teacher=name, model__pretrained="start", out=f"of-{name}")
        scores = etude.eval(name, "perplexity", held, quiet=True)
        text = etude.generate(name, "The", temperature=0, max_new_tokens=5, quiet=True)
        return scores, support.series(support.train(taught, "distill"), "train/loss"), text

    assert_alike(results("adapter"), results("merged"))
    trained = sum(map(torch.numel, load_file("adapter/adapter_model.safetensors").values()))
    for settings in ({}, HF_BACKEND):
        plan = etude.plan("finetune", **tuning(stories, model__pretrained="adapter", **settings), quiet=True)
        assert plan.trained_parameters == trained
    assert_same(logits("adapter"), reload(etude.export("adapter", "copy", format="peft", quiet=True)))


def test_an_adapters_own_tokenizer_takes_the_place_of_the_bases():
    make_adapter(tokens=2)
    tokenizer = byte_level()
    assert etude.load("adapter", quiet=True).tokenizer.vocab_size == len(tokenizer)
    tokenizer.add_tokens(["<otter>"])
    tokenizer.save_pretrained("adapter")
    assert etude.load("adapter", quiet=True).tokenizer.encode("<otter>") == [len(tokenizer) - 1]


@pytest.mark.parametrize("rslora", [False, True])
def test_an_adapter_from_when_experts_were_modules(rslora):
    torch.manual_seed(1)
    base, weights = saved(MODELS["mixtral"]()), {}
    for index, block in enumerate(base.model.layers):
        experts, name = block.mlp.experts, f"base_model.model.model.layers.{index}.block_sparse_moe"
        matrices = {f"{name}.gate": block.mlp.gate.weight.data}
        for expert in range(4):
            parts = *experts.gate_up_proj.data[expert].chunk(2), experts.down_proj.data[expert]
            matrices |= {f"{name}.experts.{expert}.w{n}": part for n, part in zip("132", parts, strict=True)}
        for module, matrix in matrices.items():
            down, up = 0.1 * torch.randn(4, matrix.size(1)), 0.1 * torch.randn(len(matrix), 4)
            weights |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            matrix += (3 if rslora else 1.5) * up @ down
    options = {"r": 4, "lora_alpha": 6, "use_rslora": rslora, "base_model_name_or_path": "start"}
    peft.LoraConfig(target_modules=["w1", "w2", "w3", "gate"], **options).save_pretrained("adapter")
    torch.save(weights, "adapter/adapter_model.bin")
    assert_same(logits("adapter"), base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True, which Etude does not implement"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"next_years_method": {"on": True}}, "next_years_method="),
        ({"task_type": "VISION"}, "task_type"),
        ({"r": 4}, r"lora_A has shape \[3, 32\], but the rank"),
        ({"r": "3"}, "r should be"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its config does not target"),
        ({"target_modules": [*QV, "k_proj"]}, "k_proj, for which its weights have no factors"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "its base model ./gone cannot be opened"),
        ({"base_model_name_or_path": "adapter"}, "That is an adapter too"),
        ({"base_model.model.model.extra.weight": torch.ones(2)}, "extra.weight, which its base model has no"),
        ({"base_model.model.model.norm.weight": torch.ones(2)}, r"norm.weight has shape \[2\]"),
        ({"base_model.model.lm_head.lora_B.bias": torch.ones(2)}, "plain LoRA has no place for"),
        ({"base_model.model.lm_head.lora_B.weight": torch.ones(2)}, "lm_head"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(changes, message):
    make_adapter()
    if isinstance(next(iter(changes.values())), torch.Tensor):
        path = "adapter/adapter_model.safetensors"
        save_file({name: value.clone() for name, value in (load_file(path) | changes).items()}, path)
    else:
        edit_json("adapter/adapter_config.json", **changes)
    with pytest.raises(etude.ModelError, match=message):
        etude.load("adapter", quiet=True)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_pickle_is_never_run():
    make_adapter()
    Path("adapter/adapter_model.safetensors").unlink()
    with pytest.raises(etude.ModelError, match=r"no adapter_model\.safetensors"):
        etude.load("adapter", quiet=True)
    torch.save({"weight": Trap()}, "adapter/adapter_model.bin")
    with pytest.raises(etude.ModelError, match="could run code"):
        etude.load("adapter", quiet=True)
    assert not Path("ran").exists()


def test_an_adapter_on_the_hub(monkeypatch, tmp_path):
    adapted = make_adapter()

    def download(name, file, revision):
        assert name == "owner/adapter"
        if not Path("adapter", file).is_file():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        return str(tmp_path / "adapter" / file)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same(logits("owner/adapter"), adapted)


@pytest.mark.parametrize("model", ["llama", *support.slow("mixtral", "gemma")])
def test_a_qlora_runs_adapter_is_its_model_on_the_quantized_base_and_trains_on(stories, model):
    pytest.importorskip("bitsandbytes")
    config = MODELS[model]().config
    config.update({"hidden_size": 64, "intermediate_size": 64, "head_dim": 16})
    saved(hf.AutoModelForCausalLM.from_config(config), dtype=torch.bfloat16)
    targets = ["all", "experts"] if model == "mixtral" else "all"
    settings = tuning(stories, model__quantize="nf4")
    run = support.train(settings | {"model.lora.rank": 2, "model.lora.targets": targets}, "finetune")
    trained = logits(support.find_checkpoint(run))
    torch.testing.assert_close(logits("run/adapter", quantize="nf4"), trained)
    torch.testing.assert_close(logits("run/adapter"), trained)
    again = support.train(
        settings | {"model.pretrained": "run/adapter", "optim.lr": 0, "out": "again"}, "finetune"
    )
    torch.testing.assert_close(logits(support.find_checkpoint(again)), trained)


@pytest.mark.slow
def test_an_adapter_of_experts_that_transformers_has_no_class_for(stories, tiny):
    support.train(tiny | {"model.experts": 2, "data.seq_len": 32, "out": "start"}, "gpt2")
    run = support.train(
        tuning(stories, model__lora__rank=2, model__lora__targets=["all", "experts"]), "finetune"
    )
    torch.testing.assert_close(logits("run/adapter"), logits(run), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits("start"), logits(run), atol=1e-3)


@pytest.mark.slow
def test_an_adapter_trains_on_alike_under_every_layout(stories):
    make_adapter(
        "mixtral", target_parameters=[*STACKS, "gate.weight"], trainable_token_indices=[7, 300], **PATTERNS
    )
    settings = tuning(stories, model__pretrained="adapter", train__batch_size=4)
    layouts = {"shard": True, "tensor": 2, "expert": 2}
    support.train_distributed(
        2, [("finetune", settings | {f"parallel.{k}": v, "out": k}) for k, v in layouts.items()]
    )
    alone = load_file(support.train(settings, "finetune").folder / "adapter/adapter_model.safetensors")
    for out in layouts:
        torch.testing.assert_close(
            load_file(f"{out}/adapter/adapter_model.safetensors"), alone, atol=1e-4, rtol=0
        )


@pytest.mark.hub
def test_an_adapter_of_a_published_model():
    base = hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.02)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    assert_same(logits("adapter"), adapted.eval(), 1e-3)
