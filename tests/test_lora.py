"""LoRA and frozen layers. `peft` is the reference."""

import peft
import pytest
import torch
import transformers as hf

import etude

import support
from support import as_exported, network_in

IDS = torch.randint(5, 100, (2, 7), generator=torch.Generator().manual_seed(0))
CLASSES = {
    "finetune": hf.AutoModelForMaskedLM,
    "instruct": hf.AutoModelForCausalLM,
    "classify": hf.AutoModelForSequenceClassification,
    "choice": hf.AutoModelForMultipleChoice,
    "tag": hf.AutoModelForTokenClassification,
}
ADAPTED = {"model__family": "adapter"}


def changed(run, base):
    before, after = (as_exported(network_in(folder / "model")) for folder in (base, run.folder))
    return {name for name in before if name in after and not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("recipe", "table", "model", "settings"),
    [
        ("instruct", None, "gpt", {}),
        ("instruct", None, "gpt2", {"model__lora__alpha": 3, "model__lora__dropout": 0.1}),
        ("instruct", None, "gpt2", {"model__lora__targets": "attention", "model__freeze": 1} | ADAPTED),
        ("instruct", None, "gpt", {"tokenizer__add_tokens": ["a pet"]}),
        ("instruct", None, "gpt2", {"tokenizer__add_tokens": ["a pet"]}),
        ("finetune", "classify", "bert", {}),
        ("classify", None, "bert", {}),
        ("classify", None, "bert", ADAPTED),
        ("classify", "regression", "gpt", {}),
        ("choice", None, "bert", {}),
        ("tag", None, "bert", {"tokenizer__add_tokens": ["the cat"]}),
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
    for name, source in (("from-run", run), ("from-checkpoint", support.checkpoint_of(run))):
        start = CLASSES[recipe].from_pretrained(base(model) / "model", num_labels=merged.config.num_labels)
        start.config.pad_token_id = merged.config.pad_token_id
        start.resize_token_embeddings(merged.config.vocab_size)
        before = start(ids).logits
        adapted = peft.PeftModel.from_pretrained(start, etude.export(source, name, format="peft", quiet=True))
        torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(before, merged(ids).logits, atol=1e-3)
    etude.export(support.checkpoint_of(run), "merged", quiet=True)
    torch.testing.assert_close(CLASSES[recipe].from_pretrained("merged")(ids).logits, merged(ids).logits)


def test_only_the_products_train_and_they_start_at_nothing(tune, base):
    settings = {"model": "gpt", "train__steps": 2, "model__dropout": 0}
    run = tune("instruct", model__lora__rank=2, model__lora__targets="attention", model__freeze=1, **settings)
    assert changed(run, base("gpt")) == {f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkvo"}
    assert all(".lora." in name for name in support.saved(run, "optimizer"))
    assert support.series(run, "initial/loss") == support.series(tune("instruct", **settings), "initial/loss")
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter"), peft.PeftModel)


def test_a_lora_model_is_the_same_merged_or_live(tune):
    run = tune("instruct", model="gpt2", model__lora__rank=4, train__steps=10, optim__lr=0.02)
    data = support.write("held.txt", "The cat sees: a pet")
    merged, live = (etude.eval(m, "perplexity", data, quiet=True) for m in (run, support.checkpoint_of(run)))
    assert merged == pytest.approx(live, rel=1e-5)


@pytest.mark.parametrize("settings", [{}, ADAPTED])
@pytest.mark.parametrize(("extent", "blocks"), [("embeddings", {"0", "1"}), (1, {"1"}), ("all", set())])
def test_frozen_layers_stay_as_they_were(tune, base, extent, blocks, settings):
    run = tune("classify", model__freeze=extent, train__steps=3, **settings)
    assert {name.removeprefix("bert.encoder.layer.")[0] for name in changed(run, base())} == blocks
    assert any("pooler" in name for name in support.saved(run, "optimizer"))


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
