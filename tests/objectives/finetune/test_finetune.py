"""Runs that start from a saved model."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import etude
from etude.objectives.pretrain.causal import Causal
from etude.objectives.pretrain.masked import Masked

import support
from support import assert_same_bytes, series, train

SMALL = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture
def tuning(stories):
    settings = {"data.train": stories, "data.seq_len": 16, "train.steps": 6, "train.batch_size": 4}
    return settings | {"train.device": "cpu", "log.every": 1, "eval.every": 0, "optim.lr": 1e-3}


@pytest.fixture
def saved_as(trained):
    """A random `transformers` model with the tokenizer of one of our runs."""

    def saved_as(kind, recipe, **options):
        source = trained(recipe).folder
        size = etude.load(source, quiet=True).tokenizer.vocab_size
        torch.manual_seed(0)
        kind(kind.config_class(**SMALL, vocab_size=size, **options)).save_pretrained("start")
        shutil.copytree(source / "tokenizer", "start", dirs_exist_ok=True)
        return {"model.pretrained": "start"}

    return saved_as


@pytest.mark.parametrize(("recipe", "objective"), [("gpt2", Causal), ("bert", Masked)])
def test_twenty_steps_give_trainers_losses(trained, tuning, monkeypatch, recipe, objective):
    start, batches, forward = trained(recipe), [], objective.forward
    monkeypatch.setattr(
        objective, "forward", lambda self, batch, c: batches.append(batch) or forward(self, batch, c)
    )
    settings = {"model.pretrained": start, "model.dropout": 0, "train.steps": 20, "optim.warmup": 0}
    settings |= {"data.valid": 0, "data.packing": False, "optim.weight_decay": 0.1}
    ours = series(train(tuning | settings, "finetune"), "train/loss")

    def inputs(indices):
        batch = batches[indices[0]]
        layout, real = batch.layout, batch.layout.pad(torch.ones_like(batch.inputs))
        if objective is Masked:
            labels = torch.full_like(batch.inputs, -100).index_copy(0, batch.chosen, batch.targets)
            ids, labels = layout.pad(batch.inputs), layout.pad(labels)
        else:  # they shift the labels themselves
            ids, real = (torch.nn.functional.pad(x, (0, 1)) for x in (layout.pad(batch.inputs), real))
            labels, real = torch.nn.functional.pad(layout.pad(batch.targets), (1, 0)), real.roll(1, 1)
            return {"input_ids": ids, "labels": labels.masked_fill(real == 0, -100)}
        return {"input_ids": ids, "attention_mask": real, "labels": labels.masked_fill(real == 0, -100)}

    auto = hf.AutoModelForCausalLM if objective is Causal else hf.AutoModelForMaskedLM
    model = auto.from_pretrained(start.folder / "model")
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    arguments = hf.TrainingArguments(
        "trainer",
        max_steps=20,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        weight_decay=0.1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        remove_unused_columns=False,
        train_sampling_strategy="sequential",
    )
    trainer = hf.Trainer(model, arguments, inputs, list(range(20)))
    trainer.train()
    theirs = {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row}
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (hf.GPTNeoXForCausalLM, "gpt"),
        *support.slow((hf.AlbertForMaskedLM, "bert"), (hf.BertForMaskedLM, "bert")),
    ],
)
def test_it_learns_resumes_without_its_source_and_exports(saved_as, tuning, kind, recipe):
    settings = tuning | saved_as(kind, recipe) | {"model.dropout": 0.1, "train.steps": 12}
    whole = train(settings | {"out": "whole"}, "finetune")
    assert whole.metrics["valid/loss"] < series(whole, "initial/loss")[1] - 0.1
    assert (
        series(train(settings | {"model.dropout": 0}, "finetune"), "train/loss")[1]
        != series(whole, "train/loss")[1]
    )
    paused = train(settings | {"out": "paused", "train.stop_at": 5}, "finetune")
    assert etude.load(paused, quiet=True).network.kind == etude.load(whole, quiet=True).network.kind
    shutil.rmtree("start")
    assert_same_bytes(train({"train.activation_checkpointing": True}, "paused/config.yaml"), whole)
    assert not any(kind.from_pretrained("whole/model", output_loading_info=True)[1].values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [hf.GPTNeoXForCausalLM, hf.Qwen2ForCausalLM])
def test_every_process_gets_the_pretrained_weights(saved_as, tuning, kind):
    settings = tuning | saved_as(kind, "gpt", num_key_value_heads=4)
    two = train(settings | {"parallel.processes": 2, "out": "two"}, "finetune")
    assert series(two, "train/loss") == pytest.approx(
        series(train(settings, "finetune"), "train/loss"), rel=1e-4
    )


def test_the_transformers_backend_generates(saved_as):
    saved_as(hf.GPTNeoXForCausalLM, "gpt", eos_token_id=0)
    prompts, expected = (
        ["The cat", "The heron wakes the"],
        hf.pipeline("text-generation", "start", device="cpu"),
    )
    for prompt, text in zip(
        prompts, etude.generate("start", prompts, temperature=0, max_new_tokens=6), strict=True
    ):
        assert (
            prompt + text
            == expected(prompt, do_sample=False, max_new_tokens=6, clean_up_tokenization_spaces=False)[0][
                "generated_text"
            ]
        )


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [(hf.BertForMaskedLM, "bert"), (hf.LlamaForCausalLM, "gpt"), (hf.AlbertForMaskedLM, "bert")],
)
def test_added_tokens_start_at_the_mean(saved_as, tuning, kind, recipe):
    settings = tuning | saved_as(kind, recipe) | {"tokenizer.add_tokens": ["<a>", "<b>"], "optim.lr": 0}
    support.randomise(kind.from_pretrained("start")).save_pretrained("start")
    grown = train(settings, "finetune").folder / "model"
    before, after = kind.from_pretrained("start"), kind.from_pretrained(grown)
    old = before.config.vocab_size
    assert hf.AutoTokenizer.from_pretrained(grown).convert_tokens_to_ids("<b>") == old + 1
    tied = after.get_output_embeddings().weight is after.get_input_embeddings().weight
    assert tied == before.config.tie_word_embeddings
    torch.testing.assert_close(
        after.get_input_embeddings().weight[-1], before.get_input_embeddings().weight.mean(0)
    )
    tokens = torch.tensor([[7, 8, 9]])
    logits, grown_logits = before(tokens).logits, after(tokens).logits
    torch.testing.assert_close(grown_logits[..., :old], logits, atol=1e-5, rtol=0)
    torch.testing.assert_close(grown_logits[..., -1], logits.mean(-1), atol=1e-5, rtol=0)


def test_a_bare_body_with_only_a_word_list(tuning, capsys):
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "near",
        ".",
        *support.ANIMALS,
        *support.VERBS,
    ]
    hf.BertModel(hf.BertConfig(**SMALL, vocab_size=len(words))).save_pretrained("start")
    support.write("start/vocab.txt", "\n".join(words))
    result = etude.train("finetune", **tuning | {"model.pretrained": "start", "optim.lr": 0})
    assert (
        "Newly initialised, since the model has none: cls.predictions.transform.dense.weight"
        in capsys.readouterr().err
    )
    assert etude.load(result, quiet=True).tokenizer.encode("The CAT") == [2, 5, 8, 3]
    name = "encoder.layer.1.output.dense.weight"
    assert torch.equal(
        load_file(result.folder / "model/model.safetensors")[f"bert.{name}"],
        load_file("start/model.safetensors")[name],
    )


def test_a_folder_with_only_a_sentencepiece_model(tuning):
    import sentencepiece

    Path("start").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(support.stories(99)),
        model_prefix="start/tokenizer",
        vocab_size=340,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, vocab_size=340)).save_pretrained("start")
    tokenizer = etude.load(train(tuning | {"model.pretrained": "start"}, "finetune"), quiet=True).tokenizer
    expected = sentencepiece.SentencePieceProcessor("start/tokenizer.model").encode("The otter wakes")
    assert tokenizer.encode_pieces(["The otter wakes"], [True]) == [expected]

    support.write("start/tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer", "legacy": true}')
    copy, text = etude.export("start", "copy", quiet=True), "The otter</s>wakes"
    for options in ({}, {"legacy": False}):
        before, after = (hf.AutoTokenizer.from_pretrained(each, **options) for each in ("start", copy))
        assert after(text).input_ids == before(text).input_ids


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.pretrained": None}, "Name one with model.pretrained"),
        ({"model.layers": 3}, "model.layers is for a new model"),
        ({"data.seq_len": 999}, "reads at most 48"),
        ({"objective.name": "masked"}, "no mask token"),
        ({"objective.mask_unit": "word"}, "Unknown key objective.mask_unit"),
    ],
)
def test_impossible_fine_tuning(trained, tuning, change, message):
    with pytest.raises(etude.InputError, match=message):
        train(tuning | {"model.pretrained": trained()} | change, "finetune")


def test_a_fine_tuning_run_can_be_made_longer(trained, tuning):
    first = train(tuning | {"model.pretrained": trained()}, "finetune")
    assert train({"train.branch_from": first, "train.steps": 8}, "finetune").step == 8


def test_a_vocabulary_cannot_shrink(trained, tuning):
    with pytest.raises(etude.ConfigError, match="cannot shrink"):
        train(tuning | {"model.pretrained": trained(), "tokenizer.pretrained": trained("bert")}, "finetune")
