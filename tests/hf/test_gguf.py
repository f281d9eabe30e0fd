"""GGUF exports of tiny random models, run by llama.cpp beside `transformers`; and the models it refuses."""

import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

import etude
from benchmarks import llama_programs as llama

import bases
import support
import task_rows

needs_llama = pytest.mark.skipif(not llama.find("llama-debug"), reason="needs llama.cpp")
PROMPT = " ".join(support.stories(3))[:200]
GROUPED = {"num_key_value_heads": 2, "max_position_embeddings": 256}
ORIGINAL = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN = ORIGINAL | {"rope_type": "yarn"}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 7}
BY_LAYER = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}


def export(model="start", destination="out", **options):
    return etude.export(model, destination, format="gguf", quiet=True, **options)


def decoder(kind, **options):
    return bases.small(kind, **({} if kind is hf.GPT2LMHeadModel else GROUPED) | options)


def logit_error(model, folder):
    """The largest difference from llama.cpp's logits, as a share of the largest logit."""
    with torch.no_grad():
        expected = model(torch.tensor([llama.token_ids(folder, PROMPT)])).logits[0, -1].numpy()
    return np.abs(llama.last_logits(folder, PROMPT) - expected).max() / np.abs(expected).max()


def tensor_types(folder):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(folder / "model.gguf").tensors}


@needs_llama
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (hf.LlamaForCausalLM, {}),
        (hf.LlamaForCausalLM, {"tie_word_embeddings": True, "head_dim": 16, "rms_norm_eps": 0.1}),
        (hf.LlamaForCausalLM, {"attention_bias": True, "mlp_bias": True}),
        (hf.LlamaForCausalLM, {"rope_parameters": LINEAR}),
        (hf.LlamaForCausalLM, {"rope_parameters": YARN}),
        (hf.LlamaForCausalLM, {"rope_parameters": LLAMA3, "head_dim": 32}),
        (hf.MistralForCausalLM, {"sliding_window": None}),
        (hf.MistralForCausalLM, {"sliding_window": 256}),
        (hf.Qwen2ForCausalLM, {}),
        (hf.Qwen2ForCausalLM, {"rope_parameters": YARN, "tie_word_embeddings": True}),
        (hf.Qwen3ForCausalLM, {"head_dim": 16}),
        (hf.Qwen3ForCausalLM, {"head_dim": 16, "rope_parameters": LINEAR}),
        (hf.Qwen3ForCausalLM, {"head_dim": 16, "rope_parameters": YARN}),
        (hf.Gemma3ForCausalLM, GEMMA),
        (hf.Gemma3ForCausalLM, GEMMA | {"rope_parameters": BY_LAYER, "tie_word_embeddings": False}),
        (hf.GPT2LMHeadModel, {}),
        (hf.GPT2LMHeadModel, {"tie_word_embeddings": False, "n_inner": 48}),
    ],
)
def test_llama_cpp_gives_the_logits_of_transformers(kind, options):
    model = bases.saved(decoder(kind, **options))  # its embedding has more rows than there are tokens
    has_gelu = kind in (hf.Gemma3ForCausalLM, hf.GPT2LMHeadModel)  # which llama.cpp looks up in fp16
    assert logit_error(model, export()) < (3e-3 if has_gelu else 2e-5)


@needs_llama
def test_a_gemma_as_deep_as_the_27b_has_its_scale_of_scores():
    model = bases.saved(
        decoder(hf.Gemma3ForCausalLM, **GEMMA | {"num_hidden_layers": 62, "query_pre_attn_scalar": 8})
    )
    for layer in model.model.layers[6:]:  # so many random blocks would magnify any rounding
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            torch.nn.init.constant_(norm.weight, -1)
    model.save_pretrained("start")
    assert logit_error(model, export()) < 3e-3


@needs_llama
def test_the_text_model_of_a_multimodal_one_is_exported(command):
    config = bases.multimodal("gemma3").config
    config.text_config = decoder(hf.Gemma3ForCausalLM, **GEMMA).config
    model = bases.saved(hf.Gemma3ForConditionalGeneration(config))
    assert "will read no images" in command("export", "start", "out", "--format", "gguf").stderr
    assert logit_error(model, "out") < 3e-3


@needs_llama
@pytest.mark.parametrize(("dtype", "error"), [("bf16", 0.03), ("fp16", 0.004), ("q8_0", 0.05)])
def test_only_matrices_are_narrowed(dtype, error):
    model = bases.saved(decoder(hf.GPT2LMHeadModel, n_inner=40))
    types = tensor_types(export(dtype=dtype))
    assert types["blk.0.ffn_up.weight"] == types["token_embd.weight"] == dtype.upper().replace("FP", "F")
    assert types["blk.0.ffn_down.weight"] == ("BF16" if dtype == "bf16" else "F16")  # 40 is no whole block
    assert types["output_norm.weight"] == types["blk.0.ffn_up.bias"] == types["position_embd.weight"] == "F32"
    assert logit_error(model, "out") < error
    assert f"--format gguf --dtype {dtype}" in Path("out/README.md").read_text(encoding="utf-8")


def test_the_default_dtype_is_the_models_own():
    bases.saved(decoder(hf.LlamaForCausalLM), dtype=torch.bfloat16)
    assert tensor_types(export())["token_embd.weight"] == "BF16"


def test_weights_that_overflow_fp16_are_refused():
    bases.saved(decoder(hf.LlamaForCausalLM))
    bases.edit_weights("start", {"lm_head.weight": torch.full((bases.VOCABULARY, 32), 1e5)})
    with pytest.raises(etude.ModelError, match=r"lm_head\.weight has values beyond the range of fp16"):
        export(dtype="fp16")
    assert not Path("out").exists()


@needs_llama
@pytest.mark.parametrize("recipe", ["gpt", "gpt2"])
def test_a_model_from_scratch_writes_the_same_greedy_text(recipe, trained):
    run = trained(recipe).folder
    model, prompts = etude.load(run, device="cpu", quiet=True), [text[:20] for text in support.stories(4)]
    with llama.serve(export(run)) as ask:
        theirs = [ask("/completion", prompt=each, temperature=0, n_predict=16)["content"] for each in prompts]
    assert all(theirs) and theirs == model.generate(prompts, temperature=0, max_new_tokens=16)
    assert 'TEMPLATE """{{ .Prompt }}"""' in Path("out/Modelfile").read_text(encoding="utf-8")


@needs_llama
@pytest.mark.parametrize("backend", [{}, {"model.family": "transformers"}])
def test_lora_is_merged_from_a_run_and_from_its_checkpoint(backend, stories):
    base = bases.saved(decoder(hf.LlamaForCausalLM))
    support.train(bases.tuning(stories, model__lora__rank=2, **backend))
    tuned = hf.AutoModelForCausalLM.from_pretrained("run/model")
    for name, model in {"final": "run", "saved": support.find_checkpoint("run")}.items():
        assert logit_error(tuned, export(model, name)) < 2e-5
    assert logit_error(base, "final") > 1e-2


def embedder(*modules, kind=hf.BertModel, pooling="mean", **settings):
    """A sentence-transformers model in the folder `start`."""
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    is_bert = kind is hf.BertModel
    model = bases.small(kind) if is_bert else decoder(kind, head_dim=8)
    tokenizer = bases.word_pieces() if is_bert else bases.byte_level()
    tokenizer.pad_token = tokenizer.pad_token or "<pad>"
    bases.saved(model, tokenizer, "body")
    whole = SentenceTransformer(modules=[Transformer("body"), Pooling(32, pooling), *modules], **settings)
    whole.save("start", create_model_card=False)
    return whole


def vectors(folder, texts):
    with llama.serve(folder, "--embeddings") as ask:
        return np.array([each["embedding"] for each in ask("/v1/embeddings", input=texts)["data"]])


@needs_llama
@pytest.mark.parametrize(
    ("kind", "pooling"), [(hf.BertModel, "mean"), (hf.BertModel, "cls"), (hf.Qwen3Model, "lasttoken")]
)
def test_llama_cpp_gives_the_vectors_of_sentence_transformers(kind, pooling):
    texts = support.stories(3)
    expected = embedder(kind=kind, pooling=pooling).encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(export(), texts), expected, atol=1e-3)


@needs_llama
@pytest.mark.parametrize("recipe", ["bert", "gpt"])
def test_etudes_own_embedders_give_the_same_vectors(recipe, tiny):
    """A masked model as it is, and a decoder that `embedder` taught to end each text with a token."""
    run = support.train(tiny | {"tokenizer.lowercase": True} if recipe == "bert" else tiny, recipe).folder
    if recipe == "gpt":
        rows = support.write_rows("rows.jsonl", task_rows.triplets(20))
        settings = {"model.pretrained": run, "data.train": rows, "train.steps": 2, "out": "embedder"}
        run = support.train(settings, "embedder").folder
    texts = [text[:30] for text in support.stories(3)]
    expected = etude.load(run, device="cpu", quiet=True).embed(texts, normalize=True)
    np.testing.assert_allclose(vectors(export(run), texts), expected, atol=1e-3)


LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (hf.Olmo2ForCausalLM, {}, "model type is olmo2"),
        (hf.LlamaForSequenceClassification, {}, "its classification head would be lost"),
        (hf.BertForQuestionAnswering, {}, "its qa head would be lost"),
        (hf.LlamaForCausalLM, {"hidden_act": "relu"}, "its activation is relu"),
        (hf.GPT2LMHeadModel, {"activation_function": "gelu"}, "its activation is gelu,"),
        (hf.GPT2LMHeadModel, {"scale_attn_weights": False}, "scale_attn_weights=False"),
        (hf.Qwen3ForCausalLM, {"attention_bias": True}, "attention biases"),
        (hf.Qwen2ForCausalLM, {"head_dim": 16}, "heads do not add up"),
        (hf.MistralForCausalLM, {"sliding_window": 8}, "sliding_window=8"),
        (hf.LlamaForCausalLM, {"rope_parameters": ORIGINAL | LONG}, "rope_type, longrope"),
        (hf.Qwen3ForCausalLM, {"rope_parameters": LLAMA3}, "rope_type, llama3"),
        (hf.LlamaForCausalLM, {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast=8"),
        (hf.LlamaForCausalLM, {"rope_parameters": YARN | {"truncate": False}}, "truncate=False"),
        (hf.Gemma3ForCausalLM, GEMMA | {"query_pre_attn_scalar": 4}, "query_pre_attn_scalar is 4"),
        (hf.Gemma3ForCausalLM, GEMMA | {"num_hidden_layers": 5}, "fewer than 6 layers"),
        (hf.Gemma3ForCausalLM, GEMMA | {"layer_types": ["full_attention"] * 7}, "layer_types"),
        (
            hf.Gemma3ForCausalLM,
            GEMMA | {"rope_parameters": dict.fromkeys(BY_LAYER, LINEAR)},
            "windowed layers",
        ),
    ],
)
def test_what_llama_cpp_lacks_is_refused_before_the_weights_are_read(kind, options, cause):
    decoder(kind, **options).save_pretrained("start")
    Path("start/model.safetensors").unlink()
    with pytest.raises(etude.ModelError, match=f"cannot be written as GGUF: .*{cause}"):
        export()
    assert not Path("out").exists()


def test_a_head_that_etude_does_not_know_is_refused():
    bases.saved(decoder(hf.LlamaForCausalLM))
    bases.edit_weights("start", {"v_head.weight": torch.ones(1, 32)})
    with pytest.raises(etude.ModelError, match=r"weights that would be lost: v_head\.weight"):
        export()


def test_embedders_that_llama_cpp_lacks_are_refused():
    from sentence_transformers.sentence_transformer.modules import Dense

    for modules, settings, cause in [
        ([Dense(32, 8)], {}, "module Dense would be lost"),
        ([], {"pooling": "max"}, "its pooling is max"),
        ([], {"truncate_dim": 8}, "truncate_dim"),
    ]:
        shutil.rmtree("start", ignore_errors=True)
        embedder(*modules, **settings)
        if "truncate_dim" in settings:
            bases.edit_json("start/config_sentence_transformers.json", **settings)
        with pytest.raises(etude.ModelError, match=cause):
            export()


def test_an_embedders_prompts_are_pointed_out(command):
    embedder(prompts={"query": "Find: "})
    assert "you must add the model's own" in command("export", "start", "out", "--format", "gguf").stderr


def test_a_missing_extra_is_one_message_before_the_model_is_opened(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(etude.InputError, match=r"GGUF needs an extra: pip install 'etude\[gguf\]'"):
        export("nowhere")


def test_q8_0_is_only_for_gguf():
    with pytest.raises(etude.ConfigError, match="--dtype q8_0 is for --format gguf"):
        etude.export("start", "out", dtype="q8_0")
