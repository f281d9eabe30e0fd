"""Encoder-decoders: their loss, their generation and their exports beside those of `transformers`."""

import json
from pathlib import Path

import peft
import pytest
import sacrebleu
import stock_models
import torch
import transformers as hf
from post_training import objective_of, their_gradients

import etude
from etude.tasks.seq2seq import choose_prefix
from etude.testing.comparing import assert_same_bytes
from etude.utils.rng import Stream

import support
import task_rows
from support import worst_relative_error, write, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
ROWS = task_rows.translations(6)
SOURCES = [row["source"] for row in ROWS]
MODELS = ["t5", "flan", "mt5", "bart", "marian"]


def settings_for(rows, **changes):
    data = rows if isinstance(rows, Path) else write_rows("rows.jsonl", rows)
    fixed = {"model.pretrained": "start", "data.train": data, "data.valid": 0, "model.dropout": 0}
    return fixed | {"train.steps": 2, "train.device": "cpu", "train.precision": "fp32"} | changes


def their_texts(model, tokenizer, sources, **options):
    """Each source alone, so that no padding has a say."""
    written = (model.generate(**tokenizer(text, return_tensors="pt"), **options)[0] for text in sources)
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written]


def their_loss(model, tokenizer, rows):
    """The sum over the targets' tokens, and their number."""
    batches = [tokenizer(row["source"], text_target=row["target"], return_tensors="pt") for row in rows]
    counts = [batch.labels.numel() for batch in batches]
    return sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)), sum(counts)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_its_gradients_are_the_librarys(name):
    model, tokenizer = stock_models.saved(name)
    total, count = their_loss(model, tokenizer, ROWS)
    total.backward()
    objective = objective_of("seq2seq", settings_for(ROWS))
    (examples,) = objective.splits().sources
    batch = objective.collate(examples, [Stream(0)] * len(examples))
    loss = objective(batch, {}).terms["loss"]
    loss.backward()
    assert (loss.item(), batch.counts["loss"]) == (pytest.approx(total.item(), rel=1e-5), count)
    ours, theirs = (
        {
            name: each for name, each in their_gradients(own).items() if "k_proj.bias" not in name
        }  # which are zero
        for own in (objective.model.hf_model, model)
    )
    assert worst_relative_error(ours, theirs) < 1e-4
    scores = etude.eval("start", "answers", ROWS, max_new_tokens=2, quiet=True)
    assert scores["loss"] == pytest.approx(total.item() / count, rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_and_beam_search_give_the_librarys_text(name):
    model, tokenizer = stock_models.saved(name)
    loaded = etude.load("start", device="cpu", quiet=True)
    for beams in (1, 3):
        expected = their_texts(model, tokenizer, SOURCES, num_beams=beams, max_new_tokens=14)
        assert loaded.generate(SOURCES, beams=beams, max_new_tokens=14) == expected
    assert any(expected)


def test_a_language_code_is_one_of_marians_tokens():
    model, tokenizer = stock_models.saved("marian")
    sources = [f">>de<< {text}" for text in SOURCES]
    answers = etude.predict("start", sources, quiet=True)
    assert [each["prediction"] for each in answers] == their_texts(model, tokenizer, sources)


@pytest.mark.parametrize(("name", "lora"), [*((name, None) for name in MODELS), ("t5", 4), ("marian", 4)])
def test_an_export_writes_in_the_library_what_the_run_scored(name, lora):
    stock_models.saved(name)
    test = task_rows.translations(6, seed=1)
    changes = {
        "data.test": write_rows("test.jsonl", test),
        "train.steps": 12,
        "optim.lr": 0.01,
        "model.lora.rank": lora,
    }
    run = support.train(
        settings_for(task_rows.translations(60), **changes, **{"objective.prefix": "the cat: "}), "seq2seq"
    )
    folder = Path(run.folder, "adapter" if lora else "model")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("start" if lora else folder)
    if lora:
        model.generation_config = hf.GenerationConfig.from_pretrained(folder)
        model = peft.PeftModel.from_pretrained(model, folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    prefixed = [row | {"source": f"the cat: {row['source']}"} for row in test]
    total, count = their_loss(model, tokenizer, prefixed)
    assert run.metrics["test/loss"] == pytest.approx(total.item() / count, rel=1e-4)
    expected = their_texts(model, tokenizer, [row["source"] for row in prefixed])
    assert [row["prediction"] for row in support.read_rows(Path(run.folder, "predictions.jsonl"))] == expected
    assert run.metrics["test/chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(expected, [[r["target"] for r in test]]).score
    )
    for saved in (folder, max(Path(run.folder, "checkpoints").iterdir())):
        assert [each["prediction"] for each in etude.predict(saved, test, quiet=True)] == expected
    assert etude.eval(folder, "answers", test, quiet=True)["bleu"] == pytest.approx(run.metrics["test/bleu"])


@pytest.mark.parametrize("name", ["flan", "marian"])
def test_a_run_resumes_without_its_starting_model(name):
    stock_models.saved(name)
    settings = settings_for(ROWS, **{"train.steps": 3})
    whole = support.train(settings | {"out": "whole"}, "seq2seq")
    support.train(settings | {"out": "paused", "train.stop_at": 1}, "seq2seq")
    Path("start").rename("moved")
    assert_same_bytes(support.train(settings | {"out": "paused"}, "seq2seq"), whole)


def test_the_starting_models_lengths_give_way_to_those_of_the_targets():
    stock_models.saved("bart")
    run = support.train(settings_for([row | {"target": "cat " * 20} for row in ROWS]), "seq2seq")
    generation = hf.GenerationConfig.from_pretrained(run.folder / "model")
    assert (generation.min_length, generation.num_beams, generation.forced_bos_token_id) == (None, 3, 0)
    assert generation.max_length > 40


def test_a_truncated_target_does_not_teach_its_end():
    _, tokenizer = stock_models.saved("t5")
    rows = [{"source": "The cat.", "target": target} for target in ("The dog.", "The dog sees the cat. " * 9)]
    (examples,) = objective_of("seq2seq", settings_for(rows, **{"data.seq_len": 12})).splits().sources
    assert [each.target.ids[-1] == tokenizer.eos_token_id for each in examples] == [True, False]


def test_a_prefix_that_the_model_lists_for_these_columns_is_used_once():
    stock_models.saved("t5")
    rows = [{"dialogue": text, "summary": "The cat."} for text in ("The dog.", "the otter: The dog.")]
    (examples,) = objective_of("seq2seq", settings_for(rows)).splits().sources
    assert examples[0].source.ids.tolist() == examples[1].source.ids.tolist()


@pytest.mark.parametrize("columns", [("en", "de"), ("English", "German")])
def test_languages_choose_t5s_prefix_by_code_or_by_name(columns):
    config = {"task_specific_params": {"translation_en_to_de": {"prefix": "translate English to German: "}}}
    assert choose_prefix(config, None, *columns, "key") == "translate English to German: "
    assert choose_prefix(config, None, *columns[::-1], "key") == ""


def test_an_instruction_beside_the_source_is_not_passed_over():
    stock_models.saved("t5")
    rows = [{"instruction": "Shorten.", "input": text, "output": "The cat."} for text in SOURCES]
    with pytest.raises(etude.DataError, match="has both 'instruction' and 'input'"):
        objective_of("seq2seq", settings_for(rows))


@pytest.mark.parametrize("keys", [{}, {"model.lora.rank": 2}], ids=["whole", "frozen"])
def test_t5s_large_activations_do_not_overflow_in_fp16(keys):
    model, _ = stock_models.saved("t5")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    model.to(torch.bfloat16 if keys else torch.float32).save_pretrained("start")
    losses = [
        support.train(
            settings_for(ROWS, **{"out": name, "train.steps": 1, "train.precision": name} | scale | keys),
            "seq2seq",
        ).curve("train/loss")
        for name, scale in (("fp32", {}), ("fp16", {"train.loss_scale": 1}))
    ]
    assert losses[1][1] == pytest.approx(losses[0][1], rel=0.02)


FORMS = {
    "two languages": lambda: [
        {"id": at, "en": row["source"], "de": row["target"]} for at, row in enumerate(ROWS)
    ],
    "nested": lambda: [{"translation": {"en": row["source"], "de": row["target"]}} for row in ROWS],
    "the target first": lambda: write(
        "rows.tsv", "Summary\tArticle\r\n" + "".join(f"{row['target']}\t{row['source']}\r\n" for row in ROWS)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_rows_gives_the_same_pairs(form):
    stock_models.saved("t5")
    records = objective_of("seq2seq", settings_for(FORMS[form]())).records.train
    assert records == [(row["source"], [row["target"]]) for row in ROWS]


def test_empty_targets_and_those_that_cannot_be_written_are_counted(caplog):
    stock_models.saved("t5")
    rows = [
        *ROWS,
        {"source": "The cat.", "target": " "},
        {"source": "The dog.", "target": json.dumps({"a": 1})},
    ]
    support.train(settings_for(rows), "seq2seq")
    assert "left out 1 row(s) with an empty source or target, such as" in caplog.text
    assert "1 of 7 targets have characters that the tokenizer lacks" in caplog.text


@pytest.mark.parametrize("recipe", ["instruct", "finetune", "classify", "embedder"])
def test_another_recipe_says_what_the_model_is(recipe):
    stock_models.saved("t5")
    rows = [
        {"text": row["source"], "prompt": "a", "query": "b", "completion": "c", "label": at % 2}
        for at, row in enumerate(ROWS)
    ]
    with pytest.raises(etude.ConfigError, match=r"recipe seq2seq|an encoder-decoder"):
        support.train(settings_for(rows), recipe)


def test_sampling_is_seeded():
    stock_models.saved("t5")
    model = etude.load("start", device="cpu", quiet=True)
    first, again, other = (
        model.generate(SOURCES[0], samples=3, seed=seed, max_new_tokens=8) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(first)) > 1


def test_a_further_run_keeps_the_models_own_prefix():
    stock_models.saved("t5")
    settings = settings_for([{"text": text, "summary": "The cat."} for text in SOURCES])
    first = support.train(settings | {"objective.prefix": "near: "}, "seq2seq")
    assert (
        objective_of("seq2seq", settings | {"model.pretrained": first.folder}).model.task.prefix == "near: "
    )


def test_rows_are_encoded_as_the_library_does_and_whole_numbers_have_no_point():
    _, tokenizer = stock_models.saved("t5")
    rows = [{"source": "The cat </s> sees", "target": 7.0}]
    ((example,),) = objective_of("seq2seq", settings_for(rows)).splits().sources
    assert example.source.ids.tolist() == tokenizer(rows[0]["source"]).input_ids
    assert example.row.targets == ["7"]
