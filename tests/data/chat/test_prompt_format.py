"""A pattern and a system prompt: in training, remembered by the model, and with the tables of `generate`."""

import json

import pandas as pd
import pytest
import transformers as hf

import etude
from etude.data.chat.prompt_format import PromptFormat

import chat_models
import support

PATTERN, SYSTEM = "Summarise {{briefly}}: {dialogue}", 'Be "brief" {{ 1 + 1 }} %}\n\\n ü 😀'
ROWS = [{"id": index, "dialogue": f"A: number {index}?", "summary": f"asks {index}"} for index in range(40)]
QUICK = {"train.steps": 2, "train.batch_size": 4, "eval.every": 0, "data.valid": 0.25}
GREEDY = {"temperature": 0, "max_new_tokens": 6}


def written(row):
    return f"Summarise {{briefly}}: {row['dialogue']}"


@pytest.fixture(scope="session")
def bases(shared):
    def save(folder):
        template = chat_models.published("qwen2_5")
        chat = chat_models.saved_model(chat_models.tokenizer_for(template, "<|im_end|>"), folder / "chat")
        return {
            "chat": chat,
            "plain": chat_models.saved_model(chat_models.tokenizer_for(None), folder / "plain"),
        }

    return shared("format-bases", save)


@pytest.fixture(scope="session")
def tuned(bases, shared):
    def train(kind, folder):
        keys = {"objective.pattern": PATTERN, "objective.system": SYSTEM, "out": folder / "run"}
        data = support.write_rows(folder / "rows.jsonl", ROWS)
        return support.train({"model": bases[kind], "data": data, **keys, **QUICK}, "instruct")

    return lambda kind="chat": shared(f"format-{kind}", lambda folder: train(kind, folder))


def stock_answer(run, text):
    """Continue a text greedily with `transformers`."""
    tokenizer = hf.AutoTokenizer.from_pretrained(run.folder / "model")
    ids = tokenizer(text, return_tensors="pt").input_ids
    model = hf.AutoModelForCausalLM.from_pretrained(run.folder / "model")
    written = model.generate(ids, do_sample=False, max_new_tokens=GREEDY["max_new_tokens"])
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["chat", "plain"])
def test_training_equals_training_on_rows_that_are_written_out(bases, kind):
    spelled = [{"system": SYSTEM, "prompt": written(row), "completion": row["summary"]} for row in ROWS]
    keys = {"model": bases[kind], **QUICK, "data.valid": 0}
    formatted = {"objective.pattern": PATTERN, "objective.system": SYSTEM}
    runs = [
        support.train(keys | {"data": support.write_rows("a.jsonl", ROWS)} | formatted, "instruct"),
        support.train(keys | {"data": support.write_rows("b.jsonl", spelled)}, "instruct"),
    ]
    support.assert_same_bytes(*(run.folder for run in runs))


@pytest.mark.parametrize("kind", ["chat", "plain"])
def test_the_model_remembers_both(tuned, kind):
    run, row = tuned(kind), {"dialogue": "A: why?"}
    text = f"{SYSTEM}\n\n{written(row)}"
    if kind == "chat":
        text = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{written(row)}<|im_end|>\n"
        text += "<|im_start|>assistant\n"
    expected = stock_answer(run, text)
    for model in (run.model, etude.load(support.find_checkpoint(run.folder), quiet=True)):
        for prompt in (row["dialogue"], row, written(row), {"prompt": row["dialogue"]}):
            assert model.generate(prompt, **GREEDY) == expected
        assert "".join(model.stream(row["dialogue"], **GREEDY)) == expected
    assert run.model.generate(row["dialogue"], pattern="", **GREEDY) != expected
    assert run.model.generate(row["dialogue"], system="Be long.", **GREEDY) != expected


def test_transformers_uses_the_system_prompt_unless_it_is_given_another(tuned):
    tokenizer = hf.AutoTokenizer.from_pretrained(tuned().folder / "model")
    user, other = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Other"}
    for messages, system in (([user], SYSTEM), ([other, user], "Other")):
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        assert text == f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"


def test_eval_writes_rows_as_training_did(tuned):
    run = tuned()
    test = support.write_rows("test.jsonl", [{"dialogue": "B: no", "summary": "denies"}] * 2)
    keys = {"model": run, "data": support.write_rows("rows.jsonl", ROWS), "data.test": test, "optim.lr": 0}
    again = support.train(keys | QUICK, "instruct")
    assert PromptFormat.of(again.model.tokenizer) == PromptFormat(PATTERN, SYSTEM)
    assert etude.eval(run, "answers", test, quiet=True)["loss"] == pytest.approx(
        again.metrics["test/loss"], 1e-5
    )
    assert etude.eval(run, "answers", test, pattern="{dialogue}", quiet=True)["loss"] != pytest.approx(
        again.metrics["test/loss"], 1e-5
    )


def test_a_later_run_keeps_replaces_or_drops_them(tuned, bases):
    pairs = [{"dialogue": row["dialogue"], "chosen": "yes", "rejected": "no"} for row in ROWS]
    keys = {"model": tuned(), **QUICK}
    aligned = support.train(keys | {"data": support.write_rows("pairs.jsonl", pairs)}, "dpo")
    assert PromptFormat.of(aligned.model.tokenizer) == PromptFormat(PATTERN, SYSTEM)
    others = support.write_rows("others.jsonl", [{"prompt": f"{n}+1", "completion": "2"} for n in range(9)])
    later = support.train(keys | {"data": others, "objective.system": ""}, "instruct").model.tokenizer
    assert PromptFormat.of(later) == PromptFormat()
    assert later.settings["chat_template"] == chat_models.published("qwen2_5")


def test_a_format_does_not_change_which_rows_are_held_out(bases):
    keys = {"model": bases["chat"], "data": support.write_rows("rows.jsonl", ROWS), **QUICK}
    formats = [{"data.text_column": "dialogue"}, {"objective.pattern": PATTERN, "objective.system": "Hm"}]
    runs = [support.train(keys | each, "instruct") for each in formats]
    assert len({(run.folder / "etude-split.safetensors").read_bytes() for run in runs}) == 1


def test_a_pattern_takes_several_columns_and_numbers(bases):
    rows = [{"first number": n, "b": n + 0.5, "sum": 2 * n + 0.5} for n in range(12)]
    keys = {"model": bases["plain"], "data": support.write_rows("sums.jsonl", rows), **QUICK}
    run = support.train(keys | {"objective.pattern": "{first number} + {b} = "}, "instruct")
    assert run.model.generate({"b": 2, "First Number": 1.0}, **GREEDY) == stock_answer(run, "1 + 2 = ")
    with pytest.raises(etude.DataError, match="needs the columns 'first number'"):
        run.model.generate("three")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective.pattern": "{dialog}"}, "no field 'dialog'.*objective.pattern"),
        ({"objective.pattern": "Summarise"}, "names no column"),
        ({"objective.pattern": '{dialogue} as {"a": 1}'}, "write any other brace twice"),
        ({"objective.pattern": "{dialogue.__class__}"}, "no field"),
        ({"objective.pattern": "{dialogue}", "data.text_column": "id"}, "Leave out data.text_column"),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused(bases, keys, message):
    with pytest.raises(etude.InputError, match=message):
        support.train(
            {"model": bases["chat"], "data": support.write_rows("r.jsonl", ROWS)} | keys, "instruct"
        )


def test_a_template_that_would_drop_the_system_prompt_is_refused():
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    model = chat_models.saved_model(chat_models.tokenizer_for(template))
    keys = {"objective.system": "Hm", "objective.pattern": PATTERN}
    with pytest.raises(etude.ConfigError, match="no place for a system prompt"):
        support.train({"model": model, "data": support.write_rows("r.jsonl", ROWS)} | keys, "instruct")


def test_generate_keeps_each_rows_other_columns(tuned, command):
    run, flags = tuned(), ["--temperature", "0", "--max-new-tokens", "6"]
    support.write("new.csv", "id,chat,prediction\n007,A: one,old\n8,,old\n=9,A: two,old\n")
    ended = command(
        "generate", run.folder, "--input", "new.csv", "--text-column", "chat", *flags, "--output=o.jsonl"
    )
    assert (ended.returncode, ended.stdout) == (0, "")
    first, second = run.model.generate(["A: one", "A: two"], **GREEDY)
    assert support.read_rows("o.jsonl") == [
        {"id": id_, "chat": chat, "input_prediction": "old", "prediction": prediction}
        for id_, chat, prediction in (("007", "A: one", first), ("8", "", None), ("=9", "A: two", second))
    ]
    printed = command(
        "generate", run.folder, "--input=new.csv", "--text-column=chat", "--json", *flags
    ).stdout
    assert [(row["id"], row["text"]) for row in map(json.loads, printed.splitlines())][::2] == [
        ("007", first),
        ("=9", second),
    ]
    assert "exists already" in command("generate", "missing", "--prompt=a", "--output=o.jsonl").stderr
    assert "pattern's 'dialogue'" in command("generate", run.folder, "--input=new.csv").stderr


def test_python_generates_for_a_data_frame(tuned):
    run, frame = tuned(), pd.DataFrame(ROWS[:3])
    texts = etude.generate(run, frame, output="out.csv", samples=2, seed=0, max_new_tokens=3, quiet=True)
    assert texts == run.model.generate(list(frame.dialogue), samples=2, seed=0, max_new_tokens=3)
    table = pd.read_csv("out.csv")
    assert (list(table.columns), list(table.id)) == ([*frame.columns, "prediction"], [0, 0, 1, 1, 2, 2])


def test_a_system_prompt_on_the_command_line(bases, command):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    flags = "--system", "Be brief.", "--prompt", "Hi", "--temperature=0", "--max-new-tokens=6", "--json"
    expected = etude.generate(bases["chat"], messages, quiet=True, **GREEDY)
    assert json.loads(command("generate", bases["chat"], *flags).stdout)["text"] == expected
    assert expected != etude.generate(bases["chat"], "Hi", quiet=True, **GREEDY)


def test_an_empty_system_prompt_drops_the_remembered_one(tuned, bases):
    messages = [{"role": "user", "content": "Hi"}]
    text = hf.AutoTokenizer.from_pretrained(bases["chat"]).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert tuned().model.generate(messages, system="", **GREEDY) == stock_answer(tuned(), text)


def test_an_unrelated_column_does_not_stand_in_for_the_patterns(tuned):
    with pytest.raises(etude.DataError, match="pattern's 'dialogue'"):
        tuned().model.generate({"dialog": "A: hi", "text": "web"})


@pytest.mark.parametrize(("recipe", "key"), [("finetune", "model"), ("gpt", "tokenizer")])
def test_a_run_on_plain_text_has_no_format(tuned, stories, recipe, key):
    run = support.train({key: tuned(), "data": stories, "data.seq_len": 16, **QUICK}, recipe)
    assert PromptFormat.of(run.model.tokenizer) == PromptFormat()
    assert run.model.tokenizer.settings["chat_template"] == chat_models.published("qwen2_5")
