"""`instruct`, chat templates, and samples during training."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.data.chat.encode import ChatEncoder
from etude.data.chat.messages import Conversation
from etude.data.chat.template import prepare_for_chat
from etude.data.text.tokenizer import Tokenizer
from etude.hf.tokenizer import load_tokenizer

import support
import task_rows
from support import series, write, write_rows

CHATML = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content | trim + '<|stop|>' }}{% endgeneration %}{% else %}{{ m.content + '<|stop|>' }}{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
TALK = [
    {"role": role, "content": content}
    for role, content in zip(
        ["system", *["user", "assistant"] * 2], ["Be brief", "a", "a", "The cat?", "a pet "], strict=True
    )
]


def example(tokenizer, messages):
    (sequence,) = ChatEncoder(tokenizer).encode(Conversation(messages), limit=1000).sequences
    return sequence


def loaded(run):
    return (
        kind.from_pretrained(run.folder / "model") for kind in (hf.AutoModelForCausalLM, hf.AutoTokenizer)
    )


@pytest.fixture
def chatml(base):
    theirs = hf.AutoTokenizer.from_pretrained(base("gpt") / "model")
    theirs.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|stop|>"]})
    theirs.chat_template = CHATML
    theirs.save_pretrained("chatml")
    return theirs


def test_loss_is_on_the_answer_and_its_end_token_though_that_pads(tune):
    rows = task_rows.instruct(9, seed=1)
    run = tune("instruct", model="gpt", data__test=write_rows("test.jsonl", rows), train__steps=80)
    model, tokenizer = loaded(run)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    losses = []
    for row in rows:
        prompt, answer = (tokenizer(text).input_ids for text in row.values())
        ids = torch.tensor([*prompt, *answer, tokenizer.eos_token_id])
        chances = model(ids[None]).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1)
        losses += (-chances.gather(1, ids[len(prompt) :, None])).flatten().tolist()
    assert run.metrics["test/loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    answers = etude.generate(run, [row["prompt"] for row in rows], temperature=0, quiet=True)
    assert answers == [row["completion"] for row in rows]


def test_answers_are_where_transformers_marks_them(chatml):
    ours = prepare_for_chat(Tokenizer.load(Path("chatml")))
    theirs = chatml.apply_chat_template(TALK, return_dict=True, return_assistant_tokens_mask=True)
    assert example(ours, TALK) == (theirs.input_ids[:-1], list(map(bool, theirs.assistant_masks[:-1])))
    assert (
        ChatEncoder(ours).prompt(Conversation(TALK[:-1]))
        == chatml.apply_chat_template(TALK[:-1], add_generation_prompt=True).input_ids
    )


def test_a_special_token_in_a_message_stays_text(chatml):
    talk = [{"role": "user", "content": "say <|stop|> now"}, {"role": "assistant", "content": "<|stop|>"}]
    ids, scored = example(Tokenizer.load(Path("chatml")), talk)
    assert ids.count(chatml.convert_tokens_to_ids("<|stop|>")) == 2
    assert chatml.decode([id_ for id_, counts in zip(ids, scored, strict=True) if counts]) == "<|stop|>" * 2


def test_a_template_that_rewrites_earlier_turns_scores_only_answers(base):
    template = "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}"
    template += "{{ m.content }}]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    tokenizer = Tokenizer.load(base("gpt") / "model").with_settings(chat_template=template)
    ids, scored = example(tokenizer, [TALK[0], *TALK[3:]])
    assert tokenizer.decode([id_ for id_, counts in zip(ids, scored, strict=True) if counts]) == "a pet "


def test_a_template_with_no_stop_token_learns_the_end_token(base):
    template = "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}"
    template += "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"
    tokenizer = Tokenizer.load(base("gpt") / "model").with_settings(chat_template=template)
    ids, scored = example(tokenizer, TALK[:3])
    assert [id_ for id_, counts in zip(ids, scored, strict=True) if counts] == [
        *tokenizer.encode("a"),
        tokenizer.end_id,
    ]


@pytest.mark.parametrize("template", ["chatml", *support.slow("none")])
def test_a_chat_model_stops_by_itself_here_and_in_transformers(tune, chatml, command, template):
    own = {"tokenizer__pretrained": "chatml"} if template == "chatml" else {}
    run = tune("instruct", "chat", "gpt", train__steps=120, **own)
    question, answer = task_rows.chat(1)[0]["messages"]
    pipeline = hf.pipeline("text-generation", str(run.folder / "model"))
    assert pipeline([question], do_sample=False, max_new_tokens=20)[0]["generated_text"][-1] == answer
    assert pipeline.tokenizer.eos_token == ("<|stop|>" if own else "<|endoftext|>")
    assert etude.generate(run, [question], temperature=0, quiet=True) == answer["content"]
    ended = command("generate", run.folder, "--interactive", "--temperature=0", stdin=question["content"])
    assert ended.stdout == answer["content"] + "\n"


def test_rows_with_no_room_for_an_answer_are_counted(base, command):
    rows = [
        *task_rows.instruct(20),
        {"prompt": "cat " * 40, "completion": "a"},
        {"prompt": "a", "completion": " cat" * 40},
    ]
    start = ("train", "instruct", f"model.pretrained={base('gpt')}", "data.valid=0", "train.steps=2")
    ended = command(*start, f"data.train={write_rows('rows.jsonl', rows)}", "data.seq_len=30")
    assert "left out 1 row(s) whose prompt fills" in ended.stderr
    assert "1 of 21 training rows" in ended.stderr
    ended = command(*start, "data.train=rows.jsonl", "data.seq_len=2", "data.text_column=[prompt,prompt]")
    assert (ended.returncode, "No training row of rows is usable" in ended.stderr) == (2, True)


def test_samples_are_saved_and_may_choose_the_best_model(tiny):
    prompts = write_rows(
        "prompts.jsonl", [{"example_id": "x", "question_text": "The cat"}, {"prompt": "The"}]
    )
    settings = tiny | {
        "eval.samples.prompts": prompts,
        "eval.samples.count": 2,
        "eval.best_by": "sample_perplexity",
    }
    settings |= {"train.steps": 30, "eval.every": 5, "model.dropout": 0.1, "optim.schedule": "constant"}
    settings |= {"eval.samples.temperature": 0, "eval.samples.max_new_tokens": 6}
    run = support.train(settings | {"out": "whole"})
    scores, samples = series(run, "valid/sample_perplexity"), run.details["valid/samples"]
    assert run.best_step == min(scores, key=scores.get)
    assert [sample["id"] for sample in samples] == ["x", "x", 2, 2]
    model, tokenizer = loaded(run)
    for sample in samples:
        ids = model.generate(
            **tokenizer(sample["prompt"], return_tensors="pt"), max_new_tokens=6, do_sample=False
        )
        assert tokenizer.decode(ids[0], skip_special_tokens=True) == sample["prompt"] + sample["text"]
        assert sample["perplexity"] == pytest.approx(math.exp(model(ids, labels=ids).loss.item()), rel=1e-4)
    mean = math.prod(sample["perplexity"] for sample in samples) ** (1 / 4)
    assert run.metrics["valid/sample_perplexity"] == pytest.approx(mean)
    lines = [json.loads(line) for line in Path("whole/details.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "valid/samples" in line] == list(scores)
    write_rows(prompts, [{"prompt": "Another"}])
    with pytest.raises(etude.ConfigError, match=r"the content of .*prompts\.jsonl has changed"):
        support.train(settings | {"out": "whole"})
    plain = support.train(
        {key: value for key, value in settings.items() if "samples" not in key and "best" not in key}
    )
    assert series(plain, "train/loss") == series(run, "train/loss")


@pytest.mark.slow
def test_samples_under_split_layouts(tiny):
    settings = tiny | {"eval.samples.prompts": write("prompts.txt", "The cat\nThe"), "model.experts": 2}
    layouts = {"shard": True, "tensor": 2, "expert": 2}
    support.train_distributed(
        2, [("gpt", settings | {f"parallel.{k}": v, "out": k}) for k, v in layouts.items()]
    )
    alone = support.train(settings).details["valid/samples"]
    for out in layouts:
        samples = support.read_summary(out)["details"]["valid/samples"]
        assert [sample["text"] for sample in samples] == [sample["text"] for sample in alone]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_template(name):
    ours, theirs = load_tokenizer(name), hf.AutoTokenizer.from_pretrained(name)
    ids, scored = example(ours, TALK)
    assert ids == theirs.apply_chat_template(TALK).input_ids[:-1]
    answers = [id_ for id_, counts in zip(ids, scored, strict=True) if counts]
    assert theirs.decode(answers) == "a<|im_end|>a pet <|im_end|>"
