"""Reward models: their loss beside TRL's, and their scores beside those of `transformers`."""

import contextlib
import json
import math
import re
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl
from post_training import BACKEND, TOOLS, chat_tokenizer, objective_of, our_gradients, their_gradients

import etude
from etude.tasks.reward import check_reward_model
from etude.utils.rng import Stream

import support
import task_rows
from chat_models import saved_model, sentencepiece_tokenizer
from support import Messages, worst_relative_error, write_rows

PLAIN = task_rows.preferences(6)


def as_messages(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name].strip()}] for name, role in roles.items()}


CHATS = list(map(as_messages, PLAIN))
ROWS = {
    "plain": PLAIN,
    "plain, implicit": [
        {name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in PLAIN
    ],
    "conversational": CHATS,
    "tools": [row | {"tools": json.dumps(TOOLS)} for row in CHATS],
    "margins": [row | {"margin": index / 2} for index, row in enumerate(PLAIN)],
}


def foreign_model(tokenizer, pad="the tokenizer's", **settings):
    """A sequence classifier with one label, as TRL saves it."""
    language_model = saved_model(tokenizer, "language-model", num_hidden_layers=2, **settings)
    pad_id = tokenizer.pad_token_id if pad == "the tokenizer's" else pad
    torch.manual_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained(language_model, num_labels=1)
    model.config.pad_token_id = pad_id
    model.save_pretrained("foreign")
    tokenizer.save_pretrained("foreign")
    return str(Path("foreign").absolute())


def settings_for(model, rows):
    start = {"model.pretrained": model, "data.train": write_rows("pairs.jsonl", rows), "data.valid": 0}
    return start | {"train.steps": 2, "train.batch_size": 4, "train.device": "cpu", "train.precision": "fp32"}


def whole_batch(objective):
    (examples,) = objective.splits().sources
    return objective.collate(examples, [Stream(0)] * len(examples))


def their_ids(tokenizer, row, name):
    if isinstance(row[name], str):
        return tokenizer(row["prompt"] + row[name] + tokenizer.eos_token).input_ids
    return tokenizer.apply_chat_template(row["prompt"] + row[name]).input_ids


@torch.no_grad()
def their_scores(folder, rows, model=None, padded=True):
    """The chosen and the rejected answer of each row in turn, each alone, which a padded batch must equal."""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = model or hf.AutoModelForSequenceClassification.from_pretrained(folder)
    ids = [their_ids(tokenizer, row, name) for row in rows for name in ("chosen", "rejected")]
    alone = [model(torch.tensor([each])).logits.item() for each in ids]
    if padded:
        together = model(**tokenizer.pad({"input_ids": ids}, return_tensors="pt")).logits
        assert together.flatten().tolist() == pytest.approx(alone, abs=1e-5)
    assert len(set(alone)) > len(rows)
    return pytest.approx(alone, abs=1e-5)


def scores_in(answers):
    return [answer[f"{name}_score"] for answer in answers for name in ("chosen", "rejected")]


def evaluated(model, rows, **options):
    output = Path("scores.jsonl")
    output.unlink(missing_ok=True)
    metrics = etude.eval(
        model, "preference", write_rows("test.jsonl", rows), output=output, quiet=True, **options
    )
    return metrics, list(map(json.loads, output.read_text(encoding="utf-8").splitlines()))


def loaded(model):
    return etude.load(model, device="cpu", quiet=True)


@pytest.mark.parametrize(
    ("form", "center_weight", "lora", "changes"),
    [
        *((form, 0, False, {}) for form in ROWS),
        *((form, 0.3, lora, {}) for form in ("plain", "conversational") for lora in (False, True)),
        *((form, 0, True, {}) for form in ("plain", "conversational")),
        ("conversational", 0.3, False, BACKEND),
    ],
)
def test_the_loss_and_its_gradients_are_trls(form, center_weight, lora, changes, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    rows = ROWS[form]
    tokenizer = sentencepiece_tokenizer() if isinstance(rows[0]["chosen"], str) else chat_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token if changes or form != "margins" else "<unk>"
    # With a pad token in its config, `transformers` would give that token's embedding no gradient.
    start = foreign_model(tokenizer, None if not changes else "the tokenizer's")
    model = hf.AutoModelForSequenceClassification.from_pretrained(start)
    if lora:
        adapter = peft.LoraConfig(
            task_type="SEQ_CLS", r=4, target_modules="all-linear", init_lora_weights=False
        )
        model, start = peft.get_peft_model(model, adapter), "adapter"
        model.save_pretrained(start)
    arguments = trl.RewardConfig(
        "trl", bf16=False, use_cpu=True, report_to=[], center_rewards_coefficient=center_weight or None
    )
    trainer = trl.RewardTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    theirs = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    theirs.backward()

    objective = objective_of(
        "reward", settings_for(start, rows) | {"objective.center_weight": center_weight} | changes
    )
    batch = whole_batch(objective.train())
    ours = objective(batch, {}).terms["loss"] / batch.counts["loss"]
    ours.backward()
    assert (len(batch.inputs.tokens) < batch.tokens) == (not changes), "the prompts are read once"
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    assert worst_relative_error(our_gradients(objective), their_gradients(model)) < 1e-5


@pytest.mark.parametrize(
    ("tokenizer", "rows", "changes"),
    [
        (chat_tokenizer, CHATS, {}),
        (lambda: chat_tokenizer("llama3", "<|eot_id|>"), CHATS, {}),  # its rows end in its pad token
        (lambda: chat_tokenizer("llama3", "<|eot_id|>"), CHATS, BACKEND),
        (sentencepiece_tokenizer, PLAIN, {}),
        (sentencepiece_tokenizer, CHATS, {}),  # it has no template or pad token, and gets them
    ],
)
def test_transformers_gives_the_export_the_runs_own_scores(tokenizer, rows, changes):
    settings = settings_for(saved_model(tokenizer()), rows) | {"data.test": write_rows("test.jsonl", rows)}
    run = support.train(settings | changes, "reward")
    ours = scores_in(etude.predict(run, "pairs.jsonl", quiet=True))
    assert ours == their_scores(run.folder / "model", rows)
    assert run.metrics["test/margin"] == pytest.approx(
        (sum(ours[::2]) - sum(ours[1::2])) / len(rows), abs=1e-5
    )
    assert loaded(run).network.kind == "reward"


def test_the_backend_reads_the_token_that_its_export_will():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.pad_token = "<unk>"
    base = saved_model(tokenizer, pad_token_id=tokenizer.eos_token_id)
    run = support.train(settings_for(base, PLAIN) | BACKEND, "reward")
    answers = etude.predict(support.find_checkpoint(run), "pairs.jsonl", quiet=True)
    assert scores_in(answers) == their_scores(run.folder / "model", PLAIN)


def run_card(folder):
    names = {}
    (code,) = re.findall(
        r"```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8"), re.DOTALL
    )
    with contextlib.chdir(folder):
        exec(code, names)
    return names


@pytest.mark.parametrize("model", ["chat", "gpt", "bert"])
def test_the_cards_of_a_model_and_of_its_adapter_give_etudes_score(model, base):
    start = Path(saved_model(chat_tokenizer())).absolute() if model == "chat" else base(model)
    run = support.train(settings_for(start, PLAIN) | {"model.lora.rank": 2, "optim.lr": 0.01}, "reward")
    adapter = run.folder / "adapter"
    assert peft.PeftConfig.from_pretrained(adapter).task_type == "SEQ_CLS"
    for folder in (run.folder / "model", adapter):
        names = run_card(folder)
        answer = names["answer"].strip() if model == "chat" else names["answer"]
        (ours,) = loaded(folder).predict([{"prompt": names["prompt"], "answer": answer}])
        assert ours["prediction"] == pytest.approx(names["reward"], abs=1e-5)
        assert loaded(folder).network.kind == "reward"


@pytest.mark.parametrize("family", ["Bert", "Roberta", "Electra", "DistilBert", "ModernBert"])
def test_an_encoder_reads_even_messages_as_a_pair_of_texts(family, base):
    tokenizer = hf.AutoTokenizer.from_pretrained(base("bert") / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "type_vocab_size": 2}
    config = getattr(hf, f"{family}Config")(**sizes, **ids, initializer_range=0.3)
    hf.AutoModelForMaskedLM.from_config(config).save_pretrained("encoder")
    tokenizer.save_pretrained("encoder")
    folder = support.train(settings_for("encoder", CHATS), "reward").folder / "model"
    theirs, report = hf.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    pairs = [(row["prompt"], row[name].strip()) for row in PLAIN for name in ("chosen", "rejected")]
    inputs = hf.AutoTokenizer.from_pretrained(folder)(pairs, padding=True, return_tensors="pt")
    expected = theirs(**inputs).logits.flatten().tolist()
    assert scores_in(loaded(folder).predict(CHATS)) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(etude.DataError, match="row 0: it has tools"):
        loaded(folder).predict(ROWS["tools"])


@pytest.mark.parametrize("kind", [hf.LlamaConfig, hf.StableLmConfig])  # which only the backend runs
@pytest.mark.parametrize("pad", ["the tokenizer's", "another", None])
def test_another_trainers_model_scores_as_in_transformers(pad, kind):
    tokenizer = chat_tokenizer("llama3", "<|eot_id|>")
    model = foreign_model(tokenizer, tokenizer.bos_token_id if pad == "another" else pad, kind=kind)
    expected = their_scores(model, CHATS, padded=pad == "the tokenizer's")
    assert scores_in(evaluated(model, CHATS)[1]) == expected
    stripped = [{name: text.strip() for name, text in row.items()} for row in PLAIN]
    assert scores_in(loaded(model).predict(stripped)) == expected
    assert scores_in(evaluated(model, PLAIN, chat=False)[1]) == their_scores(model, PLAIN, padded=False)
    if pad:
        run = support.train(settings_for(model, CHATS) | {"optim.lr": 0}, "reward")
        assert scores_in(loaded(run).predict(CHATS)) == expected


def test_it_learns_and_is_shown_beside_the_longer_answer(tune):
    rows = task_rows.preferences(60, seed=7)
    lengths = [len(row["chosen"]) - len(row["rejected"]) for row in rows]
    longer = sum((length > 0) + (length == 0) / 2 for length in lengths) / len(rows)
    assert 0 in lengths and 0.5 < longer < 1
    run = tune("reward", "preferences", "gpt", train__steps=20, data__test=write_rows("held-out.jsonl", rows))
    assert run.metrics["test/accuracy"] == 1
    baseline = support.read_summary(run)["verdict"]["baseline"]
    assert baseline["test/accuracy"] == pytest.approx(longer) and "test/loss" not in baseline
    assert "longer answer" in (run.folder / "report.html").read_text(encoding="utf-8")

    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[:15]]
    metrics, answers = evaluated(run, [*swapped, *rows[15:]])
    assert (metrics["accuracy"], metrics["rows"]) == (0.75, 60)
    assert metrics["accuracy_stderr"] == pytest.approx(math.sqrt(0.75 * 0.25 / 59))
    assert [answer["prediction"] for answer in answers] == ["rejected"] * 15 + ["chosen"] * 45
    assert evaluated(run, rows)[0]["longer_wins"] == pytest.approx(longer)
    assert evaluated(run, [*swapped, *rows], limit=5)[0]["accuracy"] == 0


def test_a_tie_counts_half():
    objective = objective_of("reward", settings_for(saved_model(sentencepiece_tokenizer()), PLAIN))
    objective.model.output_layer.weight.data.zero_()
    output = objective(whole_batch(objective), {})
    assert objective.metrics({}, output.tallies)["accuracy"] == 0.5


def test_pairs_that_do_not_fit_or_do_not_differ_are_left_out_and_counted():
    long, unknown = PLAIN[0] | {"rejected": "x" * 40}, {"prompt": "a:", "chosen": "é", "rejected": "ü"}
    settings = settings_for(saved_model(sentencepiece_tokenizer()), [*PLAIN, long, unknown])
    objective = objective_of("reward", settings | {"data.seq_len": 40})
    with Messages() as messages:
        assert whole_batch(objective).counts == {"loss": len(PLAIN)}
    assert messages.warnings == [
        "left out 1 pair(s) longer than data.seq_len=40",
        "left out 1 pair(s) whose answers are the same tokens, as far as the model reads them",
    ]


def test_a_row_beyond_the_context_keeps_its_answer_and_is_counted():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.pad_token = "<unk>"
    model = foreign_model(tokenizer, context=40)
    rows = [PLAIN[0] | {"prompt": "x" * 60}, {"prompt": "a:", "chosen": "é", "rejected": "ü"}, PLAIN[1]]
    metrics, answers = evaluated(model, [*rows, PLAIN[0] | {"rejected": PLAIN[0]["chosen"]}])
    assert (metrics["rows"], metrics["truncated_rows"], metrics["ties"]) == (3, 1, 1)
    assert answers[1]["prediction"] == "tie" and metrics["accuracy"] * 3 % 1 == pytest.approx(0.5)
    ids = their_ids(tokenizer, rows[0], "chosen")
    expected = hf.AutoModelForSequenceClassification.from_pretrained(model)(
        torch.tensor([ids[:1] + ids[-39:]])
    )
    assert answers[0]["chosen_score"] == pytest.approx(expected.logits.item(), abs=1e-5)


def test_one_answer_is_scored_as_it_is_in_a_pair():
    model = loaded(support.train(settings_for(saved_model(chat_tokenizer()), CHATS), "reward"))
    pair, same = model.predict([CHATS[0], CHATS[0] | {"rejected": CHATS[0]["chosen"]}])
    assert same == dict.fromkeys(pair)
    prompt, answer = PLAIN[0]["prompt"], PLAIN[0]["chosen"].strip()
    expected = [{"prediction": pytest.approx(pair["chosen_score"], abs=1e-5)}]
    assert model.predict([{"messages": CHATS[0]["prompt"] + CHATS[0]["chosen"]}]) == expected
    assert model.predict([{"prompt": prompt, "completion": answer, "label": False}]) == expected
    named = [{"q": prompt, "a": answer, "b": PLAIN[0]["rejected"].strip()}]
    assert model.predict(named, text_column="q", choice_column="a") == expected
    assert model.predict(named, text_column="q", choice_column=["a", "b"]) == [pytest.approx(pair, abs=1e-5)]
    with pytest.raises(etude.DataError, match="row 0: it should end in an assistant's message"):
        model.predict([{"messages": CHATS[0]["prompt"]}])
    with pytest.raises(etude.DataError, match="row 0: it has two plain texts and no prompt"):
        model.predict(ROWS["plain, implicit"])


def test_a_part_that_the_template_would_drop_is_refused():
    with pytest.raises(etude.DataError, match="line 1: the chat template leaves out the tools' schemas"):
        support.train(
            settings_for(saved_model(chat_tokenizer("llama3", "<|eot_id|>")), ROWS["tools"]), "reward"
        )


@pytest.mark.parametrize("margin", ["wide", -1])
def test_a_margin_that_is_none_is_refused_unless_it_is_not_read(margin):
    settings = settings_for(saved_model(sentencepiece_tokenizer()), [*PLAIN, PLAIN[0] | {"margin": margin}])
    with pytest.raises(etude.DataError, match="line 7: 'margin' should be a number"):
        objective_of("reward", settings)
    assert not whole_batch(objective_of("reward", settings | {"objective.margin_column": []})).margins.any()


def test_any_other_model_is_refused(base, tune):
    with pytest.raises(etude.ModelError, match=r"is a causal model, but a reward model .* A dpo run"):
        evaluated(base("gpt"), PLAIN)
    with pytest.raises(etude.ModelError, match="mine is a classification model with 3 outputs"):
        check_reward_model(loaded(tune("classify", train__steps=1)).network, "mine")


@pytest.mark.slow
def test_a_quantized_base_trains_and_exports():
    base = saved_model(chat_tokenizer(), hidden_size=64)
    qlora = {"model.quantize": "nf4", "model.lora.rank": 2, "data.test": write_rows("test.jsonl", CHATS)}
    run = support.train(settings_for(base, CHATS) | qlora, "reward")
    for folder in ("model", "adapter"):
        margin = evaluated(run.folder / folder, CHATS)[0]["margin"]
        assert margin == pytest.approx(run.metrics["test/margin"], abs=1e-4)


@pytest.mark.slow
def test_ranks_divide_the_pairs():
    model = foreign_model(chat_tokenizer())
    assert scores_in(evaluated(model, CHATS, processes=2)[1]) == their_scores(model, CHATS)


def test_a_row_without_an_answer_gets_no_score():
    rows = [{"prompt": "Where?", "answer": answer} for answer in ("Here.", None, " ")]
    scores = [each["prediction"] for each in loaded(foreign_model(chat_tokenizer())).predict(rows)]
    assert [score is None for score in scores] == [False, True, True]
