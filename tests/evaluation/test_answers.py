"""The `answers` task, against `transformers`, sacrebleu, rouge-score and the loss of `instruct`."""

import json
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
import transformers as hf
from rouge_score.rouge_scorer import RougeScorer

import etude
from etude.config.eval_tasks import EvalTaskConfig
from etude.evaluation import answers
from etude.testing.layouts import LAYOUTS

import support
import task_rows
from bases import edit_json, edit_weights
from chat_models import published, saved_model, tokenizer_for
from support import slow, write_rows

TOOLS = [{"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}]


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def chat_model(name="qwen3", **settings):
    return saved_model(tokenizer_for(published(name), eos="<|im_end|>"), **settings)


def evaluate(model, rows, **options):
    """Return the metrics, and the rows that `output` gets."""
    output, data = Path("out.jsonl"), write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows
    output.unlink(missing_ok=True)
    metrics = etude.eval(model, "answers", data, output=output, quiet=True, **options)
    return metrics, list(map(json.loads, output.read_bytes().splitlines()))


@pytest.fixture
def answering(monkeypatch):
    """Return a chat model that writes these texts, one for each row, and then ends its turn."""

    def build(*texts):
        model = chat_model()
        tokens = [hf.AutoTokenizer.from_pretrained(model).encode(text + "<|im_end|>") for text in texts]
        monkeypatch.setattr(answers, "generate_on_replicas", lambda *_: [[own] for own in tokens])
        return model

    return build


@pytest.mark.parametrize(
    ("kind", "chat"), [(hf.LlamaConfig, None), (hf.LlamaConfig, False), (hf.StableLmConfig, None)]
)
def test_answers_and_loss_are_those_of_transformers(kind, chat):
    folder = chat_model("qwen2_5", kind=kind)
    edit_json(f"{folder}/generation_config.json", do_sample=True, repetition_penalty=5.0)
    rows = task_rows.instruct(5)
    metrics, written = evaluate(folder, rows, chat=chat, max_new_tokens=12)

    model, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    texts, losses, counts = [], [], []
    for row in rows:
        templated = tokenizer.apply_chat_template(
            said(row["prompt"]), add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer.encode(row["prompt"] if chat is False else templated)
        whole = model.generate(
            torch.tensor([prompt]), do_sample=False, repetition_penalty=1.0, max_new_tokens=12
        )
        texts.append(tokenizer.decode(whole[0, len(prompt) :], skip_special_tokens=True).strip())
        answer = tokenizer.encode(row["completion"] + "<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        losses.append(model(torch.tensor([prompt + answer]), labels=labels).loss.item())
        counts.append(len(answer))
    assert [row["prediction"] for row in written] == texts
    assert metrics["loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-5)


def test_the_loss_of_long_chats_with_reasoning_is_the_test_loss_of_instruct():
    rows = [
        {"messages": said("Hi", "<think>Greet.</think>Hello.", "And?", "Bye.", "Unanswered")},
        {"messages": said("One", "Two", "Three", "Four"), "system": "Count."},
        {"messages": said("Go on", "and on " * 40)},
        {"messages": said("A prompt that fills the context. " * 9, "Left out.")},
    ]
    files = {"data.train": task_rows.file_of("chat", 8), "data.test": write_rows("test.jsonl", rows)}
    settings = {"model.pretrained": chat_model(context=200), "train.steps": 1, "data.valid": 0}
    run = support.train(files | settings, "instruct")
    metrics, _ = evaluate(run, rows, max_new_tokens=2)
    assert metrics["loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-5)
    assert (metrics["rows"], metrics["cut_rows"]) == (4, 2)


@pytest.mark.parametrize("model", ["glm", *slow("gpt", "xl")])
def test_a_tuned_model_is_scored_on_what_it_generates(model, tune):
    rows = task_rows.instruct(12, seed=1)
    run = tune("instruct", model=model, data__test=write_rows("test.jsonl", rows))
    metrics, written = evaluate(run, rows)
    texts = etude.load(run, quiet=True).generate([row["prompt"] for row in rows], temperature=0)
    assert [row["prediction"] for row in written] == [text.strip() for text in texts]
    assert metrics["exact_match"] == np.mean([row["completion"] for row in rows] == np.array(texts)) > 0
    assert metrics["loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-4)
    assert metrics["truncated_rows"] == 0


def test_the_metrics_and_their_errors_are_those_of_the_libraries(answering):
    texts, references = support.stories(30, seed=1), support.stories(30, seed=2)
    references[:6] = texts[:6]
    rows = [{"prompt": "Tell.", "completion": each} for each in references]
    metrics, written = evaluate(answering(*texts), rows)
    rouge = [each["rougeL"].fmeasure for each in map(RougeScorer(["rougeL"]).score, references, texts)]
    assert [row["rouge_l"] for row in written] == pytest.approx(rouge)
    assert metrics["rouge_l_stderr"] == pytest.approx(np.std(rouge, ddof=1) / 30**0.5)
    assert metrics["exact_match"] == pytest.approx(0.2)
    for name, scorer in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        expected = scorer.corpus_score(texts, [references], n_bootstrap=1000)
        assert metrics[name] == pytest.approx(expected.score)
        assert 1.96 * metrics[f"{name}_stderr"] == pytest.approx(expected._ci, rel=0.15)


CALL = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1, "b": 2}}]}
CALLED = '<tool_call>\n{"name": "add", "arguments": {"b":2, "a":%d}}\n</tool_call>'


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"question": "Q", "answer": 0}, "0", "0.0"),
        ({"question": "Q", "answer": 7.0}, "7", "-7"),
        ({"question": "Q", "answer": ["a", 2, None]}, "2", "None"),
        ({"question": "Q", "answer": '["a", "b"]'}, '["a", "b"]', "a"),
        ({"question": "Q", "references": '["a", "b"]'}, "b", '["a", "b"]'),
        ({"question": "Q", "answer": "a", "references": ["b"]}, "b", "c"),
        ({"messages": said("Q", "a", "R", "b"), "references": ["c"]}, "b", "a"),
        ({"messages": said("Q", "a", "R"), "references": ["b", "c"]}, "c", "a"),
        ({"messages": said("Q", "<think>One way.</think>a")}, "<think>\nAnother.\n</think>\n\na", "<think>a"),
        ({"question": "Q", "answer": "a", "reasoning": "One way."}, "a", "<think>a</think>b"),
        ({"messages": [*said("Q"), CALL], "tools": TOOLS}, "<think>Add.</think>" + CALLED % 1, CALLED % 3),
    ],
)
def test_a_right_answer_is_told_from_a_wrong_one(row, right, wrong, answering):
    _, written = evaluate(answering(right, wrong), [row, row])
    assert [each["correct"] for each in written] == [True, False]


def test_chosen_columns_are_the_only_references(answering):
    rows = [{"dialogue": "Q", "one": "a", "two": "b", "references": ["c"]}] * 3
    _, written = evaluate(answering(*"abc"), rows, text_column="dialogue", label_column=["one", "two"])
    assert [each["correct"] for each in written] == [True, True, False]


def test_the_default_limit_has_room_for_every_reference_and_truncation_is_told(command):
    rows = [{"prompt": "Q", "answer": ["a", "b" * 30]}, {"prompt": "R", "answer": ""}]
    endless = chat_model("qwen2_5", blank=["<|im_end|>"])
    ended = command("eval", endless, "answers", write_rows("rows.jsonl", rows), "--no-chat", "--json")
    metrics, warnings = json.loads(ended.stdout), " ".join(ended.stderr.split())
    assert (metrics["rows"], metrics["max_new_tokens"], metrics["truncated_rows"]) == (1, 62, 1)
    assert "1 of 1 answer(s) had not ended after 62 tokens" in warnings
    assert "left out 1 row(s) that lack an answer" in warnings


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "Q"}, {}, "line 2: no field 'answer'"),
        ({"prompt": "Q", "answer": ["a", ["b"]]}, {}, "line 2: 'answer' should be a string"),
        (
            {"prompt": "Q", "answer": "a", "tools": TOOLS},
            {},
            "line 2: the chat template leaves out the tools",
        ),
        (
            {"prompt": "Q", "answer": "a", "tools": TOOLS},
            {"chat": False},
            "line 2: .* --no-chat rules that out",
        ),
        ({"prompt": "Q", "answer": "a"}, {"max_new_tokens": 0}, "should be at least 1"),
    ],
)
def test_bad_input_is_refused_before_any_pass(row, options, message, monkeypatch):
    monkeypatch.setattr(answers, "score_token_rows", None)
    model = saved_model(tokenizer_for(published("llama3"), eos="<|eot_id|>"))
    with pytest.raises(etude.InputError, match=message):
        evaluate(model, [{"prompt": "Q", "answer": "a"}, row], **options)


def test_a_model_that_overflows_gets_a_loss_and_no_error():
    model = chat_model()
    edit_weights(model, {"model.norm.weight": torch.full([32], torch.inf)})
    metrics, _ = evaluate(model, task_rows.chat(2))
    assert np.isnan(metrics["loss"])
    assert "exact_match" not in metrics


def test_an_entry_of_eval_tasks_takes_the_switches():
    entry = EvalTaskConfig.model_validate("answers rows.jsonl --no-chat limit=2")
    assert entry.model_extra == {"chat": "false", "limit": "2"}


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, 3])
def test_two_processes_answer_as_one(limit):
    model, rows, options = chat_model(), task_rows.chat(3), {"limit": limit, "max_new_tokens": 6}
    metrics, written = evaluate(model, rows, **options)
    assert evaluate(model, rows, processes=2, **options) == (pytest.approx(metrics, rel=1e-4), written)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("gpt", "shards"), ("glm", "shards"), ("xl", "shards"), ("gpt", "expert"), ("gpt", "shards-tensor")],
)
def test_replicas_that_share_weights_score_as_the_checkpoint_does(recipe, layout, tiny):
    # One more row than two full batches, so that one replica goes on after the other has finished.
    rows = [{"prompt": text[:20], "answer": text[20:50]} for text in support.stories(129, seed=4)]
    entry = {"task": "answers", "data": str(write_rows("rows.jsonl", rows)), "max_new_tokens": 3}
    size, keys = LAYOUTS[layout]
    steps = {"train.steps": 2, "model.init": "classic", "parallel.processes": size, "data.valid": 0}
    run = support.train(tiny | keys | steps | {"eval.tasks": entry}, recipe)
    expected = etude.eval(run, **entry, quiet=True)
    names = ("loss", "chrf", "rouge_l", "truncated_rows")
    assert expected["chrf"] > 0
    assert [run.metrics[f"eval/answers/{name}"] for name in names] == pytest.approx(
        [expected[name] for name in names], rel=1e-4
    )


def test_worked_sums_are_scored_by_the_numbers_that_they_arrive_at(answering):
    rows = [{"question": "Q", "solution": text} for text in ("3 + 4 = 7\n#### 7", "\\boxed{1,200}", "5", "x")]
    metrics, _ = evaluate(answering("So it is 7.", "1200.0", "5 or 6", "y"), rows)
    assert (metrics["number_accuracy"], metrics["exact_match"]) == (0.5, 0)
