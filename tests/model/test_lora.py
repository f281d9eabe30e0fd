"""LoRA and frozen layers. `peft` is the reference."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

import etude

import support
from chat_models import published, saved_model, tokenizer_for
from support import as_exported, load_network

IDS = torch.randint(5, 100, (2, 7), generator=torch.Generator().manual_seed(0))
CLASSES = {
    "finetune": hf.AutoModelForMaskedLM,
    "instruct": hf.AutoModelForCausalLM,
    "classify": hf.AutoModelForSequenceClassification,
    "choice": hf.AutoModelForMultipleChoice,
    "tag": hf.AutoModelForTokenClassification,
}
HF_BACKEND = {"model__family": "transformers"}


def changed(run, base):
    before, after = (as_exported(load_network(folder / "model")) for folder in (base, run.folder))
    return {name for name in before if name in after and not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("recipe", "table", "model", "settings"),
    [
        ("instruct", None, "gpt", {}),
        ("instruct", None, "gpt2", {"model__lora__targets": "attention", "model__freeze": 1} | HF_BACKEND),
        ("instruct", None, "gpt", {"tokenizer__add_tokens": ["a pet"]}),
        ("classify", None, "bert", HF_BACKEND),
        ("tag", None, "bert", {"tokenizer__add_tokens": ["the cat"]}),
        *support.slow(
            ("instruct", None, "gpt2", {"model__lora__alpha": 3, "model__lora__dropout": 0.1}),
            ("instruct", None, "gpt2", {"tokenizer__add_tokens": ["a pet"]}),
            ("finetune", "classify", "bert", {}),
            ("classify", None, "bert", {}),
            ("classify", "regression", "gpt", {}),
            ("choice", None, "bert", {}),
        ),
    ],
)
def test_peft_loads_the_adapter_and_gives_the_merged_models_logits(
    tune, base, recipe, table, model, settings
):
    run = tune(recipe, table, model, model__lora__rank=2, train__steps=6, optim__lr=0.02, **settings)
    merged, ids = (
        CLASSES[recipe].from_pretrained(run.folder / "model"),
        IDS[None] if recipe == "choice" else IDS,
    )
    for name, source in (("from-run", run), ("from-checkpoint", support.find_checkpoint(run))):
        start = CLASSES[recipe].from_pretrained(base(model) / "model", num_labels=merged.config.num_labels)
        start.config.pad_token_id = merged.config.pad_token_id
        start.resize_token_embeddings(merged.config.vocab_size)
        before = start(ids).logits
        adapted = peft.PeftModel.from_pretrained(start, etude.export(source, name, format="peft", quiet=True))
        torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(before, merged(ids).logits, atol=1e-3)
    etude.export(support.find_checkpoint(run), "merged", quiet=True)
    torch.testing.assert_close(CLASSES[recipe].from_pretrained("merged")(ids).logits, merged(ids).logits)


def test_only_the_products_train_and_they_start_at_nothing(tune, base):
    settings = {"model": "gpt", "train__steps": 2, "model__dropout": 0}
    run = tune("instruct", model__lora__rank=2, model__lora__targets="attention", model__freeze=1, **settings)
    assert changed(run, base("gpt")) == {f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkvo"}
    assert all(".lora." in name for name in support.load_tensors(run, "optimizer"))
    assert support.series(run, "initial/loss") == support.series(tune("instruct", **settings), "initial/loss")
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter"), peft.PeftModel)


def test_a_lora_model_is_the_same_merged_or_live(tune):
    run = tune("instruct", model="gpt2", model__lora__rank=4, train__steps=10, optim__lr=0.02)
    data = support.write("held.txt", "The cat sees: a pet")
    merged, live = (
        etude.eval(m, "perplexity", data, quiet=True) for m in (run, support.find_checkpoint(run))
    )
    assert merged == pytest.approx(live, rel=1e-5)


@pytest.mark.parametrize("settings", [{}, HF_BACKEND])
@pytest.mark.parametrize(("extent", "blocks"), [("embeddings", {"0", "1"}), (1, {"1"}), ("all", set())])
def test_frozen_layers_stay_as_they_were(tune, base, extent, blocks, settings):
    run = tune("classify", model__freeze=extent, train__steps=3, **settings)
    assert {name.removeprefix("bert.encoder.layer.")[0] for name in changed(run, base())} == blocks
    assert any("pooler" in name for name in support.load_tensors(run, "optimizer"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__freeze": 3}, "the model has 2 blocks"),
        ({"model__freeze": "all"}, "leaves nothing to train"),
        ({"model__freeze": "all", "model__lora__rank": 2}, "leaves no block"),
        ({"model__lora__alpha": 2}, "until model.lora.rank is set"),
        ({"model__lora__rank": 2, "model__pretrained": None}, "model.pretrained, which is not set"),
        ({"model__lora__rank": 2, "model__experts": 2}, "new experts untrained"),
    ],
)
def test_what_cannot_work_is_refused(tune, settings, message):
    with pytest.raises(etude.ConfigError, match=message):
        tune("instruct", model="gpt2", **settings)


def test_a_model_without_lora_has_no_adapter(base):
    with pytest.raises(etude.ModelError, match="has no adapter"):
        etude.export(base(), "out", format="peft", quiet=True)


MARKERS = ["<|im_start|>", "<|im_end|>"]
TALK = [{"role": "system", "content": "-"}, {"role": "user", "content": "Hi"}]


def chatting(base, **settings):
    rows = support.write_rows(
        "talk.jsonl", [{"messages": [*TALK, {"role": "assistant", "content": "Yes"}]}] * 2
    )
    start = {"model.pretrained": str(Path(base).absolute()), "data.train": rows, "data.valid": 0}
    tuning = {"model.lora.rank": 4, "train.steps": 40, "train.batch_size": 2, "optim.lr": 0.02}
    return start | tuning | {"train.device": "cpu"} | {k.replace("__", "."): v for k, v in settings.items()}


def changed_rows(base, run):
    """By table, the ids of the rows that differ."""
    before, after = (hf.AutoModelForCausalLM.from_pretrained(each) for each in (base, run.folder / "model"))
    pairs = ((each.get_input_embeddings(), each.get_output_embeddings()) for each in (before, after))
    return [
        (old.weight != new.weight).any(dim=1).nonzero().flatten().tolist()
        for old, new in zip(*pairs, strict=True)
    ]


@pytest.mark.parametrize(
    ("eos", "model"),
    [
        ("</s>", {"tie_word_embeddings": True}),
        ("<|im_end|>", {"tie_word_embeddings": False}),  # only its weights show that it never learned to stop
        ("</s>", {"kind": hf.GemmaConfig, "head_dim": 16}),  # scaled embeddings, in the transformers backend
    ],
)
def test_turn_markers_that_the_base_never_learned_train_and_answers_stop(eos, model):
    tokenizer = tokenizer_for(published("smollm2"), eos)
    base = saved_model(tokenizer, blank=MARKERS, **model)
    support.train(chatting(base, train__stop_at=20, out="run"), "instruct")
    run = support.train(chatting(base, out="run"), "instruct")
    assert changed_rows(base, run) == [tokenizer.convert_tokens_to_ids(MARKERS)] * 2
    for each in (run, support.find_checkpoint(run)):
        assert etude.generate(each, TALK, temperature=0, max_new_tokens=9, quiet=True) == "Yes"
    ids = tokenizer.apply_chat_template(TALK, return_tensors="pt").input_ids
    merged = hf.AutoModelForCausalLM.from_pretrained(run.folder / "model")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
    whole = support.train(chatting(base, out="whole"), "instruct")
    assert support.series(whole, "train/loss") == support.series(run, "train/loss")


def test_the_tables_of_a_chat_model_stay_frozen_and_its_adapter_names_no_absolute_path():
    base = saved_model(tokenizer_for(published("smollm2"), "<|im_end|>"), "models/base")
    run = support.train(chatting(base, train__steps=2), "instruct")
    assert changed_rows(base, run) == [[], []]
    sources = {"from-run": run, "from-checkpoint": support.find_checkpoint(run)}
    exports = [etude.export(source, name, format="peft", quiet=True) for name, source in sources.items()]
    for folder in (run.folder / "adapter", *exports):
        config = json.loads((folder / "adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == "models/base"
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(folder), peft.PeftModel)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_token_rows_train_alike_under_every_layout(tied):
    base = saved_model(tokenizer_for(published("smollm2")), blank=MARKERS, tie_word_embeddings=tied)
    settings = chatting(base, train__steps=4, model__train_tokens=["Y", *MARKERS])  # in both shards
    layouts = {"replicas": {}, "shards": {"parallel.shard": True}, "tensor": {"parallel.tensor": 2}}
    support.train_distributed(
        2, [("instruct", settings | own | {"out": out}) for out, own in layouts.items()]
    )
    alone = hf.AutoModelForCausalLM.from_pretrained(support.train(settings, "instruct").folder / "model")
    for out in layouts:
        split = hf.AutoModelForCausalLM.from_pretrained(f"{out}/model")
        torch.testing.assert_close(split.state_dict(), alone.state_dict(), atol=1e-4, rtol=0)
