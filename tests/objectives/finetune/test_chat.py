"""What `instruct` learns from each kind of row. The loss of a run is compared with that of `transformers`."""

import json
from datetime import datetime
from pathlib import Path

import pytest
import torch
import transformers as hf
from table_files import records
from transformers.utils import chat_template_utils

import etude
from etude.config.settings import build_config
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.tokenizer import Tokenizer

import support
from chat_models import published, saved_model, sentencepiece_tokenizer, tokenizer_for
from support import write_rows

END = "<|im_end|>"
QUESTION, ANSWER = {"role": "user", "content": "High water?"}, {"role": "assistant", "content": "At two."}
SYSTEM, AGAIN = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sure?"}
YES = {"role": "assistant", "content": "Yes."}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
FUNCTION = {"name": "tide", "arguments": {"port": "Oban"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "14:05"}
CALLED = f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>{END}"
OPENAI_CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "tide", "arguments": '{"port": "Oban"}'},
}


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def settings_for(base, rows, **settings):
    file = write_rows("rows.jsonl", rows)
    start = {
        "model.pretrained": base,
        "data.train": file,
        "data.valid": 0,
        "data.test": write_rows("t.jsonl", rows),
    }
    return (
        start
        | {"train.steps": 1, "train.device": "cpu"}
        | {k.replace("__", "."): v for k, v in settings.items()}
    )


def assert_learns(run, pairs):
    """The test loss is that of exactly these answers after these prompts, all of them token ids."""
    model, losses = hf.AutoModelForCausalLM.from_pretrained(run.folder / "model"), []
    for prompt, answer in pairs:
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none").tolist()
    assert run.metrics["test/loss"] == pytest.approx(sum(losses) / len(losses), abs=2e-5)


def assert_answers(run, turns, tools=None):
    theirs = hf.AutoTokenizer.from_pretrained(run.folder / "model")
    prompts = (theirs.apply_chat_template(before, tools, add_generation_prompt=True) for before, _ in turns)
    answers = (theirs.encode(answer, add_special_tokens=False) for _, answer in turns)
    assert_learns(run, [(prompt.input_ids, answer) for prompt, answer in zip(prompts, answers, strict=True)])


TWO_TURNS = [([QUESTION], f"At two.{END}"), ([QUESTION, ANSWER, AGAIN], f"Yes.{END}")]
CALLING = [([QUESTION], CALLED), ([QUESTION, CALL, RESULT], f"At two.{END}")]
THINKING = {"role": "assistant", "content": "<think>Look it up.</think>At two."}
THOUGHT = f"<think>\nLook it up.\n</think>\n\nAt two.{END}"
ROWS = {
    "tools": ("qwen2_5", {"messages": [QUESTION, ANSWER], "tools": TOOLS}, TWO_TURNS[:1]),
    "system column": (
        "qwen2_5",
        {"system": "Be brief.", "conversations": shared(("human", "High water?"), ("gpt", "At two."))},
        [([SYSTEM, QUESTION], f"At two.{END}")],
    ),
    "history": (
        "qwen2_5",
        {"instruction": "Sure?", "output": "Yes.", "history": [["High water?", "At two."]]},
        TWO_TURNS,
    ),
    "an answer with its end token": (
        "qwen2_5",
        {"messages": [QUESTION, ANSWER | {"content": f"At two.{END}"}, AGAIN, YES]},
        TWO_TURNS,
    ),
    "a column that only says whether there is reasoning": (
        "qwen2_5",
        {"prompt": [QUESTION], "completion": "[1, 2]", "reasoning": "off"},
        [([QUESTION], f"[1, 2]{END}")],
    ),
    "weight": ("qwen2_5", {"messages": [QUESTION, ANSWER | {"weight": 0}, AGAIN, YES]}, TWO_TURNS[1:]),
    "answer in a prompt": (
        "qwen2_5",
        {"prompt": [QUESTION, ANSWER, AGAIN], "completion": [YES]},
        TWO_TURNS[1:],
    ),
    "arguments as a string": (
        "qwen2_5",
        {"messages": [QUESTION, CALL | {"tool_calls": [OPENAI_CALL]}, RESULT, ANSWER]},
        CALLING,
    ),
    "no content, and parts": (
        "qwen2_5",
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": t} for t in ("High ", "water?")]},
                {"role": "assistant", "tool_calls": CALL["tool_calls"]},
            ]
        },
        CALLING[:1],
    ),
    "sharegpt calls": (
        "qwen2_5",
        {
            "conversations": shared(
                *(("human", "High water?"), ("function_call", json.dumps(FUNCTION))),
                *(("observation", "14:05"), ("gpt", "At two.")),
            ),
            "tools": json.dumps(TOOLS),
        },
        CALLING,
    ),
    "reasoning cut from earlier answers": (
        "qwen3",
        {"messages": [QUESTION, THINKING, AGAIN, YES]},
        [([QUESTION], THOUGHT), ([QUESTION, THINKING, AGAIN], f"<think>\n\n</think>\n\nYes.{END}")],
    ),
    "reasoning cut from all": (
        "deepseek_r1_distill",
        {"messages": [QUESTION, THINKING]},
        [([QUESTION], "Look it up.</think>At two.<｜end▁of▁sentence｜>")],
    ),
    "reasoning off by default": (
        "qwen3_5_nothink",
        {"question": "High water?", "reasoning": "Look it up.", "answer": "At two."},
        [([QUESTION], THOUGHT.removeprefix("<think>\n"))],
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_each_answer_is_learned_after_its_inference_prompt(name):
    template, row, turns = ROWS[name]
    base = saved_model(tokenizer_for(published(template)))
    assert_answers(
        support.train(settings_for(base, [row]), "instruct"), turns, TOOLS if "tools" in row else None
    )


def test_a_template_that_prints_the_date_gets_a_fixed_one(monkeypatch):
    base = saved_model(tokenizer_for(published("llama3_2")))
    run = support.train(settings_for(base, [{"messages": [QUESTION, ANSWER]}]), "instruct")
    ours = etude.generate(run, [QUESTION], temperature=0, max_new_tokens=3, quiet=True)
    new_year = type("NewYear", (), {"now": lambda: datetime(2025, 1, 1)})
    monkeypatch.setattr(chat_template_utils, "datetime", new_year)
    assert_answers(run, [([QUESTION], "At two.<|eot_id|>")])
    theirs = hf.pipeline("text-generation", str(run.folder / "model"), device="cpu")
    assert theirs([QUESTION], do_sample=False, max_new_tokens=3)[0]["generated_text"][-1]["content"] == ours


def test_the_template_for_a_tokenizer_without_one_writes_tools():
    row = {"messages": [QUESTION, CALL, RESULT, ANSWER], "tools": TOOLS}
    run = support.train(settings_for(saved_model(tokenizer_for(None)), [row]), "instruct")
    called = f"<tool_call>{json.dumps(FUNCTION)}</tool_call></s>"
    assert_answers(run, [([QUESTION], called), ([QUESTION, CALL, RESULT], "At two.</s>")], TOOLS)


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "tide.png"}}]}


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("smollm2", {"messages": [QUESTION, CALL, RESULT, ANSWER]}, "leaves out tool calls"),
        ("smollm2", {"messages": [QUESTION, ANSWER], "tools": TOOLS}, "leaves out the tools' schemas"),
        ("phi3", {"messages": [QUESTION, RESULT, ANSWER]}, "leaves out a tool's result"),
        ("llama3_1", {"messages": [QUESTION, CALL | {"content": "Wait."}]}, "the text beside a tool call"),
        ("gemma", {"messages": [SYSTEM, QUESTION, ANSWER]}, "System role not supported"),
        ("smollm2", {"messages": [IMAGE, ANSWER]}, "reads only text"),
        ("smollm2", {"messages": [QUESTION, ANSWER], "images": ["tide.png"]}, "reads only text"),
        ("smollm2", {"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "0 or 1"),
        (
            "qwen3",
            {"messages": [QUESTION, THINKING], "chat_template_kwargs": {"enable_thinking": False}},
            "already closed the reasoning",
        ),
    ],
)
def test_what_a_template_cannot_express_is_refused_by_prepare(command, template, row, cause):
    base = saved_model(tokenizer_for(published(template)))
    rows = write_rows("rows.jsonl", [{"messages": [QUESTION, ANSWER]}, row])
    ended = command("prepare", "instruct", f"model.pretrained={base}", f"data.train={rows}", "data.valid=0")
    assert ended.returncode == 2
    assert "rows.jsonl, line 2: " in ended.stderr and cause in " ".join(ended.stderr.split())


def test_an_answer_is_found_in_a_column_beside_the_messages_and_in_a_refusal():
    beside = write_rows("a.jsonl", [{"messages": [QUESTION, ANSWER, AGAIN], "response": "Yes."}])
    refusal = {"role": "assistant", "content": None, "refusal": "Yes."}
    for path in (beside, write_rows("b.jsonl", [{"messages": [QUESTION, refusal]}])):
        [row] = records("instruct", path)["train"]
        assert [row.conversation.messages[index]["content"] for index in row.conversation.answers] == ["Yes."]


def test_an_answer_that_is_marked_as_bad_is_not_learned():
    rows = [{"prompt": "When?", "completion": text, "label": text == "Now."} for text in ("Now.", "Go away.")]
    with pytest.raises(etude.DataError, match="line 2: 'label' is false"):
        records("instruct", write_rows("a.jsonl", rows))
    classed = [row | {"label": "time"} for row in rows]
    assert len(records("instruct", write_rows("b.jsonl", classed))["train"]) == 2


def test_plan_says_what_was_checked(command):
    base = saved_model(tokenizer_for(published("qwen3")))
    rows = write_rows("rows.jsonl", [{"messages": [QUESTION, ANSWER, AGAIN, YES]}])
    ended = command("plan", "instruct", f"model.pretrained={base}", f"data.train={rows}", "data.valid=0")
    said = " ".join((ended.stderr + ended.stdout).split())
    assert "Checked 1 rows against the chat template" in said
    assert "each of 2 answers follows its inference prompt token for token, in 2 sequences" in said


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "Translate: chat\n", "completion": "cat"}, "Translate: chat\n", ["c", "at", "</s>"]),
        ({"prompt": "Translate: ", "completion": "cat"}, "Translate: ", ["c", "at", "</s>"]),
        ({"prompt": "<s>When?", "completion": " cat</s>"}, "<s>When?", ["▁c", "at", "</s>"]),
    ],
)
def test_a_completion_continues_its_prompt_with_one_start_and_one_end(row, prompt, answer):
    theirs = sentencepiece_tokenizer()
    run = support.train(settings_for(saved_model(theirs), [row]), "instruct")
    ids = theirs.encode(prompt, add_special_tokens=not prompt.startswith("<s>"))
    assert_learns(run, [(ids, theirs.convert_tokens_to_ids(answer))])


def test_a_prompt_with_the_templates_markers_as_plain_text_is_not_templated_again():
    theirs, options = sentencepiece_tokenizer(), {"temperature": 0, "max_new_tokens": 8, "quiet": True}
    theirs.chat_template = (
        "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
    )
    base = saved_model(theirs)
    prompt = theirs.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False)
    run = support.train(settings_for(base, [{"prompt": prompt, "completion": "cat"}]), "instruct")
    assert_learns(run, [(theirs.encode(prompt), theirs.convert_tokens_to_ids(["c", "at", "</s>"]))])
    plain, chat = (etude.generate(base, prompt, chat=each, **options) for each in (False, True))
    assert etude.generate(base, prompt, **options) == plain != chat


def test_text_that_a_template_wrote_has_one_start_and_one_end():
    theirs, text = sentencepiece_tokenizer(), "<s>When? At two.</s>Sure? Yes.</s>"
    run = support.train(settings_for(saved_model(theirs), [{"text": text}]), "finetune")
    ids = theirs.encode(text, add_special_tokens=False)
    assert_learns(run, [(ids[:1], ids[1:])])


@pytest.mark.parametrize("text", ["<s>When? At {}.</s> ", "When? At {}.</s>\n", "At {}.\n</s>\n"])
def test_a_file_of_many_written_texts_keeps_its_end_tokens_in_every_passage(text):
    theirs = sentencepiece_tokenizer()
    theirs.save_pretrained("tokenizer")
    file = support.write("chats.txt", "".join(map(text.format, range(3000))))
    raw = TextDatasetBuilder(build_config({"data.train": str(file)}).data)
    corpus = raw.tokenize(Tokenizer.load(Path("tokenizer")))
    stores = [part.store for view in (*corpus.train.values(), *corpus.valid.values()) for part in view.slices]
    ids = [id_ for store in stores for id_ in store.tokens.tolist()]
    assert theirs.convert_tokens_to_ids("/") not in ids
    assert ids.count(theirs.eos_token_id) >= 3000


@pytest.mark.parametrize("tuned", [True, False])
def test_prompts_go_through_the_template_of_a_chat_model_but_not_of_a_base_model(tuned):
    theirs = tokenizer_for(published("qwen2_5"), eos=END if tuned else "</s>")
    base, options = saved_model(theirs), {"temperature": 0, "max_new_tokens": 8, "quiet": True}
    run = support.train(settings_for(base, [{"prompt": "High water?", "completion": "At two."}]), "instruct")
    if tuned:
        assert_answers(run, TWO_TURNS[:1])
    else:
        assert_learns(run, [(theirs.encode("High water?"), theirs.encode("At two.</s>"))])
    for model in (base, run):
        plain, chat = (etude.generate(model, "Hello", chat=each, **options) for each in (False, True))
        assert plain != chat
        assert etude.generate(model, "Hello", **options) == (chat if tuned else plain)


def test_generate_uses_the_template_of_a_run_tuned_on_chat(command):
    base = saved_model(tokenizer_for(published("qwen2_5")))
    run = support.train(settings_for(base, [{"messages": [QUESTION, ANSWER]}]), "instruct")
    model, theirs = (
        k.from_pretrained(run.folder / "model") for k in (hf.AutoModelForCausalLM, hf.AutoTokenizer)
    )

    def continued(ids):
        whole = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8)[0]
        return theirs.decode(whole[len(ids) :], skip_special_tokens=True)

    def ours(*arguments):
        ended = command("generate", run.folder, "--temperature=0", "--max-new-tokens=8", "--json", *arguments)
        return json.loads(ended.stdout)["text"]

    def templated(messages, tools=None):
        return continued(theirs.apply_chat_template(messages, tools, add_generation_prompt=True).input_ids)

    assert ours("--prompt", "High water?") == templated([QUESTION])
    assert ours("--prompt", "High water?", "--no-chat") == continued(theirs.encode("High water?"))
    row = {"system": "Be brief.", "prompt": "High water?"}
    assert ours("--input", write_rows("prompts.jsonl", [row])) == templated([SYSTEM, QUESTION])
    row = {"messages": [QUESTION], "tools": TOOLS}
    assert etude.generate(run, row, temperature=0, max_new_tokens=8, quiet=True) == templated(
        [QUESTION], TOOLS
    )


def test_a_prompt_beyond_the_context_is_counted(command):
    base = saved_model(tokenizer_for(None), context=16)
    prompts = support.write("prompts.txt", "short\n" + "x" * 21)
    ended = command("generate", base, "--input", prompts, "--max-new-tokens=2", "--json")
    assert [json.loads(line).get("cut_tokens") for line in ended.stdout.splitlines()] == [None, 5]
    assert "1 of 2 prompt(s) exceed the model's context of 16 tokens" in ended.stderr


def test_a_long_conversation_is_rendered_only_as_far_as_it_fits(command, monkeypatch):
    sizes, render = [], hf.PreTrainedTokenizerBase.apply_chat_template

    def counted(self, messages, *arguments, **options):
        sizes.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(hf.PreTrainedTokenizerBase, "apply_chat_template", counted)
    base = saved_model(tokenizer_for(published("smollm2")))
    settings = settings_for(base, [{"messages": [SYSTEM, *[QUESTION, ANSWER] * 500]}], data__seq_len=200)
    del settings["data.test"]
    ended = command("train", "instruct", *(f"{key}={value}" for key, value in settings.items()))
    assert max(sizes) < 20
    assert "left out 496 later answer(s) whose prompt fills data.seq_len=200" in ended.stderr


def test_by_default_a_sequence_is_long_enough_for_the_longest_answer():
    base, answer = saved_model(tokenizer_for(None), context=8192), "tide " * 450
    run = support.train(settings_for(base, [{"prompt": "Go:", "completion": answer}]), "instruct")
    assert run.metrics["test/truncated_rows"] == 0


def test_generate_follows_the_sampling_settings_of_the_model():
    base, theirs = saved_model(tokenizer_for(None)), tokenizer_for(None)
    hf.GenerationConfig(
        do_sample=False, repetition_penalty=5.0, eos_token_id=theirs.eos_token_id
    ).save_pretrained(base)
    model, prompt = hf.AutoModelForCausalLM.from_pretrained(base), "".join(map(chr, range(33, 127)))
    ids = model.generate(torch.tensor([theirs.encode(prompt)]), max_new_tokens=12)[0, len(prompt) :]
    expected = theirs.decode(ids, skip_special_tokens=True)
    assert etude.generate(base, prompt, max_new_tokens=12, quiet=True) == expected
    assert etude.generate(base, prompt, max_new_tokens=12, repetition_penalty=1, quiet=True) != expected


@pytest.mark.slow
def test_a_prompt_of_megabytes_is_encoded_in_pieces_with_the_same_tokens(command):
    theirs, prompt = sentencepiece_tokenizer(), "a cat sat " * 110_000
    base, prompts = saved_model(theirs, context=16), support.write("prompts.txt", prompt)
    ended = command("generate", base, "--input", prompts, "--max-new-tokens=1", "--json")
    assert json.loads(ended.stdout)["cut_tokens"] == len(theirs.encode(prompt)) - 16
