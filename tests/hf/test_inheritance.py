"""Whatever a starting model has comes out again in every export."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import etude

import task_rows
from bases import (
    SMALL,
    VOCABULARY,
    byte_level,
    edit_json,
    edit_weights,
    json_in,
    multimodal,
    saved,
    small,
    tuning,
    weights_in,
    word_pieces,
)
from support import assert_same_bytes, slow, train, words, write_rows

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
TOKENS = torch.tensor([[0, 7, 8, 9, 200]])
ROWS = task_rows.classify(60)
SPARSE = {"num_key_value_heads": 2, "num_local_experts": 2, "router_aux_loss_coef": 0.02}


def every_export(settings, recipe="finetune"):
    """The folders that a run's model can reach, once its base is gone."""
    train(settings | {"train.stop_at": 1, "checkpoint.mirror": Path("mirror").absolute().as_uri()}, recipe)
    shutil.move("start", "gone")
    yield etude.export("run", "paused", quiet=True)
    shutil.rmtree("run")
    finished = train(settings | {"checkpoint.mirror": Path("mirror").absolute().as_uri()}, recipe)
    yield finished.folder / "model"
    yield etude.export(finished, "finished", quiet=True)
    yield etude.export("gone", "converted", quiet=True)


@pytest.mark.parametrize("backend", [{}, {"model.family": "transformers"}], ids=["own", "transformers"])
def test_settings_and_type_outlive_the_base(stories, backend):
    saved(small(hf.MixtralForCausalLM, **SPARSE, eos_token_id=[2, 4]), dtype=torch.bfloat16)
    edit_json("start/generation_config.json", **SAMPLING, eos_token_id=[4, 2, 3])
    edit_json("start/config.json", house_style="plain", _name_or_path="/home/someone/start")
    ahead = torch.randn(3, 5).bfloat16()
    edit_weights("start", {"mtp.fc.weight": ahead})
    for folder in every_export(tuning(stories) | backend):
        generation, config = (
            hf.GenerationConfig.from_pretrained(folder),
            hf.AutoConfig.from_pretrained(folder),
        )
        assert {name: getattr(generation, name) for name in SAMPLING} == SAMPLING
        assert (generation.eos_token_id, config.eos_token_id) == ([4, 2, 3], [2, 4])
        assert (config.router_aux_loss_coef, config.house_style) == (0.02, "plain")
        assert {config.dtype} == {each.dtype for each in weights_in(folder).values()} == {torch.bfloat16}
        assert torch.equal(weights_in(folder)["mtp.fc.weight"], ahead)
        assert "someone" not in (folder / "config.json").read_text()


def test_a_checkpoint_generates_with_the_settings_of_its_base(stories):
    saved(small(hf.LlamaForCausalLM))
    edit_json("start/generation_config.json", do_sample=True, top_k=1)
    paused = train(tuning(stories, train__stop_at=1), "finetune")
    greedy = etude.generate(paused, "The", temperature=0, max_new_tokens=8, quiet=True)
    assert etude.generate(paused, "The", max_new_tokens=8, quiet=True) == greedy


def test_sampling_settings_in_an_older_config_go_to_the_generation_config(stories):
    saved(small(hf.LlamaForCausalLM))
    Path("start/generation_config.json").unlink()
    edit_json("start/config.json", **SAMPLING, eos_token_id=[2, 4])
    generation = hf.GenerationConfig.from_pretrained(train(tuning(stories), "finetune").folder / "model")
    assert (generation.temperature, generation.eos_token_id) == (0.6, [2, 4])


def test_a_generation_config_that_transformers_would_not_save_is_kept(stories):
    saved(small(hf.GPTNeoXForCausalLM))
    edit_json("start/generation_config.json", do_sample=False, temperature=0.6)
    folder = train(tuning(stories), "finetune").folder / "model"
    assert json_in(folder / "generation_config.json")["temperature"] == 0.6


def test_fp32_comes_from_the_checkpoint_and_not_from_the_rounded_model(stories):
    saved(small(hf.LlamaForCausalLM), dtype=torch.bfloat16)
    wide = "model.norm.weight"  # some models keep their norms in fp32
    edit_weights("start", {wide: weights_in("start")[wide].float()})
    run = train(tuning(stories), "finetune")
    rounded, exact = weights_in("run/model"), weights_in(etude.export(run, "exact", dtype="fp32", quiet=True))
    trained = load_file("run/checkpoints/step-2/weights.safetensors")["model.head.weight"]
    assert torch.equal(exact["lm_head.weight"], trained)
    assert torch.equal(rounded["lm_head.weight"], trained.bfloat16())
    assert rounded["lm_head.weight"].dtype == torch.bfloat16
    assert rounded[wide].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_run_says_that_its_scores_are_of_the_weights_before_rounding(stories, command, dtype):
    saved(small(hf.LlamaForCausalLM), dtype=dtype)
    edit_weights(
        "start", {name: each.float() for name, each in weights_in("start").items() if "norm" in name}
    )
    ended = command("train", "finetune", *words(tuning(stories)))
    report, card = (Path("run", name).read_text("utf-8") for name in ("report.html", "model/README.md"))
    for text in (ended.stdout, report, card):
        for phrase in ("rounded to bfloat16", "etude export RUN DEST --dtype fp32"):
            assert (phrase in text) == (dtype == torch.bfloat16)
    assert f"parameters, in {str(dtype).removeprefix('torch.')}." in card


@pytest.mark.parametrize(
    ("dtype", "mean", "spread", "written"),
    [
        (torch.bfloat16, 1995, 2, torch.float32),
        (torch.float16, 300_000, 50_000, torch.float32),
        (torch.bfloat16, 2.5, 1, torch.bfloat16),
    ],
    ids=["years", "prices", "stars"],
)
def test_a_regression_is_not_rounded_to_a_type_that_cannot_hold_its_outputs(dtype, mean, spread, written):
    saved(small(hf.BertModel), word_pieces(), dtype=dtype)
    rows = [{"text": row["text"], "score": mean + spread * math.sin(at)} for at, row in enumerate(ROWS)]
    run = train(tuning(write_rows("rows.jsonl", rows)), "classify")
    exact = etude.export(run, "exact", dtype="fp32", quiet=True)
    ours, scored = (etude.predict(model, ["The cat"], quiet=True)[0]["prediction"] for model in (run, exact))
    assert ours == pytest.approx(scored, abs=spread / 20)
    assert {each.dtype for each in weights_in("run/model").values()} == {written}


def test_a_sentence_transformer_stays_one(stories):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    saved(small(hf.BertModel), word_pieces(), "body")
    parts = modules.Transformer("body"), modules.Pooling(32, "cls"), modules.Dense(32, 8), modules.Normalize()
    base = SentenceTransformer(modules=list(parts), prompts={"query": "near "}, device="cpu")
    base.save("start", create_model_card=False)
    texts = ["The otter wakes the heron.", "The cat"]
    expected = base.encode(texts, prompt_name="query")
    paused = train(tuning(stories, optim__lr=0, train__stop_at=1, out="other"), "finetune")
    assert etude.embed(paused, texts, quiet=True) == pytest.approx(base.encode(texts), abs=1e-5)
    for folder in every_export(tuning(stories, optim__lr=0)):
        vectors = SentenceTransformer(str(folder), device="cpu").encode(texts, prompt_name="query")
        assert vectors == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_cross_encoders_activation_goes_with_its_head(classes):
    """With two classes, the reranker's one logit is kept."""
    from sentence_transformers import CrossEncoder

    saved(small(hf.BertForSequenceClassification, num_labels=1), word_pieces(), "body")
    CrossEncoder("body", activation_fn=torch.nn.Tanh(), device="cpu").save("start")
    rows = [{"query": row["text"], "text": "The cat", "label": at % classes} for at, row in enumerate(ROWS)]
    settings = tuning(write_rows("pairs.jsonl", rows), data__text_column=["query", "text"])
    activation = CrossEncoder(str(train(settings, "classify").folder / "model"), device="cpu").activation_fn
    assert isinstance(activation, torch.nn.Tanh if classes == 2 else torch.nn.Identity)


def test_a_conversion_keeps_the_tensors_that_it_does_not_run():
    base = saved(small(hf.BertModel), word_pieces())
    again, loading = hf.BertModel.from_pretrained(
        etude.export("start", "copy", quiet=True), output_loading_info=True
    )
    assert not any(loading.values())
    torch.testing.assert_close(again.state_dict(), base.state_dict())


@pytest.mark.parametrize(
    ("kind", "tokenizer", "options"),
    [
        (hf.BertForMaskedLM, word_pieces, [{"do_lower_case": False}, {"tokenize_chinese_chars": False}]),
        (hf.RobertaForMaskedLM, lambda: byte_level(hf.RobertaTokenizer), [{"add_prefix_space": True}]),
        (hf.LlamaForCausalLM, byte_level, [{"add_prefix_space": True}, {"add_bos_token": True}]),
    ],
)
def test_the_tokenizer_takes_the_options_of_its_class(stories, kind, tokenizer, options):
    saved(small(kind), tokenizer())
    folder = train(tuning(stories, tokenizer__add_tokens=["<note>"]), "finetune").folder / "model"
    text = "The otter wakes the 中文 heron."
    for option in ({}, *options):
        before, after = (hf.AutoTokenizer.from_pretrained(each, **option) for each in ("start", folder))
        assert type(after) is type(before)
        assert dict(after(text, text)) == dict(before(text, text))
        assert after.convert_tokens_to_ids("<note>") == len(before)
    assert etude.load(folder, quiet=True).tokenizer.encode(text) == tokenizer()(text).input_ids


def test_a_decoder_that_reads_pairs_gets_them_from_transformers_as_in_training():
    saved(small(hf.GPTNeoXForCausalLM), byte_level(hf.GPTNeoXTokenizer))
    rows = [{"premise": row["text"], "hypothesis": "The cat", "label": row["label"]} for row in ROWS]
    run = train(tuning(write_rows("pairs.jsonl", rows), model__lora__rank=2), "classify")
    base = hf.AutoTokenizer.from_pretrained("start")
    expected = [*base.encode("The cat"), base.eos_token_id, *base.encode("The dog")]
    of_checkpoint = etude.export("run/checkpoints/step-2", "copy", quiet=True)
    for folder in (run.folder / "model", run.folder / "adapter", of_checkpoint):
        assert hf.AutoTokenizer.from_pretrained(folder)("The cat", "The dog").input_ids == expected


@pytest.mark.parametrize(("name", "rank"), [("qwen3_5", None), *slow(("gemma3", 2))])
def test_a_multimodal_model_trains_its_text_model_and_carries_the_rest(stories, name, rank):
    base = saved(multimodal(name))
    edit_json("start/preprocessor_config.json", do_resize=False)
    settings = tuning(stories, model__lora__rank=rank, optim__weight_decay=0.1, data__packing=False)
    whole = train(settings | {"out": "whole"}, "finetune")
    train(settings | {"train.stop_at": 1}, "finetune")
    shutil.rmtree("start")
    resumed = train(settings, "finetune")
    for folder in (whole.folder / "model", etude.export(resumed, "again", quiet=True)):
        # Checked first, since this class would fill a text-only config with a tower of its full size.
        assert json_in(folder / "config.json")["architectures"] == [type(base).__name__]
        model, loading = type(base).from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        assert json_in(folder / "preprocessor_config.json") == {"do_resize": False}
        changed = [
            key for key, value in model.state_dict().items() if not value.equal(base.state_dict()[key])
        ]
        assert changed
        assert all("language_model" in key or key == "lm_head.weight" for key in changed)
    assert_same_bytes(resumed, whole)


def test_a_model_that_needs_an_image_is_refused():
    vision = SMALL | {"image_size": 8, "patch_size": 4}
    text = SMALL | {"vocab_size": VOCABULARY, "encoder_hidden_size": 32}
    saved(hf.BlipForConditionalGeneration(hf.BlipConfig(text_config=text, vision_config=vision)))
    with pytest.raises(etude.ModelError, match="without an image"):
        etude.load("start", quiet=True)


def test_ids_of_tokens_that_do_not_exist_are_not_handed_down():
    saved(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=4)))
    folder = etude.export("start", "copy", quiet=True)
    for file in ("config.json", "generation_config.json"):
        assert [json_in(folder / file)[f"{role}_token_id"] for role in ("bos", "eos")] == [0, 2]


def test_a_multimodal_model_classifies_batches_in_transformers():
    saved(multimodal("gemma3"))
    rows = task_rows.file_of("classify")
    folder = train(tuning(rows, model__lora__rank=2), "classify").folder / "model"
    texts = ["The cat", "The otter wakes the river."]
    theirs = hf.pipeline("text-classification", str(folder), device="cpu")(texts, batch_size=2)
    ours = etude.predict(folder, texts, quiet=True)
    assert [row["label"] for row in theirs] == [row["prediction"] for row in ours]


@pytest.mark.parametrize(
    ("kind", "tokenizer", "head"),
    [
        (hf.LlamaForCausalLM, byte_level, "lm_head.weight"),
        (hf.GPTNeoXForCausalLM, byte_level, "embed_out.weight"),
        *slow((hf.BertForMaskedLM, word_pieces, "cls.predictions.decoder.weight")),
    ],
)
def test_a_head_that_differs_from_its_tied_table_is_kept(stories, kind, tokenizer, head):
    saved(small(kind, tie_word_embeddings=True), tokenizer())
    edit_weights("start", {head: torch.randn(VOCABULARY, 32)})
    expected = kind.from_pretrained("start")(TOKENS).logits
    for folder in every_export(tuning(stories, optim__lr=0)):
        torch.testing.assert_close(kind.from_pretrained(folder)(TOKENS).logits, expected)


@pytest.mark.parametrize("kind", [hf.LlamaForCausalLM, hf.GPTNeoXForCausalLM])
def test_no_tensor_goes_unused_in_silence(stories, capsys, kind):
    model = saved(small(kind))
    stray = f"{model.base_model_prefix}.layers.0.gate.weight"
    constant = f"{model.base_model_prefix}.layers.0.attention.rotary_emb.inv_freq"
    edit_weights("start", {name: torch.ones(2) for name in (stray, constant, "value_head.weight")})
    for use in (lambda: etude.load("start"), lambda: etude.train("finetune", **tuning(stories))):
        capsys.readouterr()
        use()
        told = capsys.readouterr().err
        assert stray in told
        assert "value_head.weight" in told
        assert "inv_freq" not in told


@pytest.mark.parametrize("destination", ["s3://me:secret@bucket/model", Path("gs://b/m")])
def test_a_url_is_no_destination(command, destination):
    saved(small(hf.LlamaForCausalLM))
    with pytest.raises(etude.ConfigError, match="only to a folder") as refusal:
        etude.export("start", destination, quiet=True)
    assert "secret" not in str(refusal.value)
    assert command("export", "start", destination).returncode != 0
    assert [path.name for path in Path().iterdir()] == ["start"]


def test_a_run_whose_record_has_no_inheritance_goes_on_as_it_began(stories):
    """Such a run took no notice of a rotary `type`, and its checkpoints hold Etude's own transformer."""
    saved(small(hf.LlamaForCausalLM))
    whole = train(tuning(stories, out="whole"), "finetune")
    train(tuning(stories, train__stop_at=1), "finetune")
    config = json_in("start/config.json")
    config["rope_parameters"] |= {"type": "linear", "factor": 4.0}
    edit_json("run/etude-run.json", saved_configs={"start": config})
    resumed = train(tuning(stories), "finetune")
    torch.testing.assert_close(weights_in(resumed.folder / "model"), weights_in(whole.folder / "model"))
