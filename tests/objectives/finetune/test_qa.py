"""Extractive questions: losses and answers beside those of `transformers`, and rows in every form."""

import json
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from post_training import objective_of, our_gradients, their_gradients

import etude
from etude.data.labelled.questions import Question, Reference
from etude.tasks.questions import encode_questions, score_answer
from etude.utils.rng import Stream

import bases
import support
import task_rows
from support import worst_relative_error, write, write_rows

ROWS = task_rows.questions(10)
LONG = " ".join(support.stories(12))
ENCODERS = {
    "bert": lambda: bases.small(hf.BertForQuestionAnswering),
    "roberta": lambda: bases.small(hf.RobertaForQuestionAnswering),
    "distilbert": lambda: hf.DistilBertForQuestionAnswering(
        hf.DistilBertConfig(vocab_size=bases.VOCABULARY, dim=32, n_layers=2, n_heads=4, hidden_dim=40)
    ),
    "modernbert": lambda: bases.small(hf.ModernBertForQuestionAnswering, pad_token_id=0),
    "albert, on the backend": lambda: bases.small(hf.AlbertForQuestionAnswering, embedding_size=16),
}


def start(name="bert"):
    tokenizer = bases.byte_level(hf.RobertaTokenizer) if name == "roberta" else bases.word_pieces()
    if name in ("distilbert", "modernbert"):
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    return bases.saved(ENCODERS[name](), tokenizer), tokenizer


def settings_for(rows, **changes):
    data = rows if isinstance(rows, Path) else write_rows("rows.jsonl", rows)
    fixed = {"model.pretrained": "start", "data.train": data, "data.valid": 0, "model.dropout": 0}
    return fixed | {"train.steps": 2, "train.device": "cpu", "train.precision": "fp32"} | changes


@torch.no_grad()
def their_answer(model, tokenizer, row, length=384):
    """By trying every span of every window that the library's own tokenizer cuts."""
    options = {"truncation": "only_second", "max_length": length, "stride": length // 3}
    windows = tokenizer(row["question"], row["context"], return_overflowing_tokens=True, **options)
    spans = []
    for at, encoding in enumerate(windows.encodings):
        outputs = model(**{name: torch.tensor([windows[name][at]]) for name in tokenizer.model_input_names})
        starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
        own = [place for place, text in enumerate(encoding.sequence_ids) if text == 1]
        spans += [
            (starts[first] + ends[last], encoding.offsets[first][0], encoding.offsets[last][1])
            for first in own
            for last in own
            if 0 <= last - first < 30
        ]
    _, first, last = max(spans)
    return row["context"][first:last].strip()


@pytest.mark.parametrize("name", ENCODERS)
def test_the_loss_and_its_gradients_are_those_over_the_context_and_the_first_token(name):
    model, tokenizer = start(name)
    total = 0
    for row in ROWS:
        inputs = tokenizer(row["question"], row["context"], return_tensors="pt")
        outputs, hidden = model(**inputs), torch.tensor([text != 1 for text in inputs.sequence_ids()])
        hidden[0], places = False, [0, 0]
        for text, first in zip(*row["answers"].values(), strict=True):
            spans = enumerate(inputs.encodings[0].offsets)
            own = [at for at, (a, b) in spans if not hidden[at] and first <= b - 1 and a < first + len(text)]
            places = [own[0], own[-1]]
        for logits, place in zip((outputs.start_logits, outputs.end_logits), places, strict=True):
            total += F.cross_entropy(logits[0].masked_fill(hidden, -torch.inf), torch.tensor(place)) / 2
    total.backward()

    objective = objective_of("qa", settings_for(ROWS))
    (examples,) = objective.splits().sources
    loss = objective(objective.collate(examples, [Stream(0)] * len(examples)), {}).terms["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(total.item(), rel=1e-5)
    ours, theirs = our_gradients(objective), their_gradients(model)
    names = [name for name in theirs if not name.endswith("bias")]
    assert (
        worst_relative_error({name: ours[name] for name in names}, {name: theirs[name] for name in names})
        < 1e-4
    )


@pytest.mark.parametrize("name", ENCODERS)
def test_a_foreign_model_gives_the_best_span_of_all_windows(name):
    model, tokenizer = start(name)
    rows = [*ROWS[:3], {"question": "The otter?", "context": f"{LONG} {LONG} {LONG}"}]
    answers = etude.predict("start", rows, quiet=True)
    assert [each["prediction"] for each in answers] == [their_answer(model, tokenizer, row) for row in rows]
    assert all(each["context"][each["start"] : each["end"]] == each["prediction"] for each in answers)


def test_every_token_is_in_a_window_and_only_whole_answers_are_pointed_at():
    start()
    tokenizer, place = etude.load("start", quiet=True).tokenizer, LONG.rindex("near the")
    question = Question("The otter?", LONG, [Reference("near the", place)])
    (encoded,) = encode_questions(tokenizer, [question], 24)
    assert {token for window in encoded.windows for token in window.own} == set(range(len(encoded.offsets)))
    assert max(len(window.encoded.ids) for window in encoded.windows) == 24
    marked = [window.outputs[list(window.point_at(encoded.answer_tokens))] for window in encoded.windows]
    texts = [
        tokenizer.decode(w.encoded.ids[a : b + 1]) for w, (a, b) in zip(encoded.windows, marked, strict=True)
    ]
    assert set(texts) == {"", "near the"}
    assert texts[0] == ""


@pytest.mark.parametrize(
    ("answer", "references", "exact", "f1"),
    [
        ("The Eiffel Tower!", ["eiffel tower"], 1, 1),
        ("a tower, in Paris", ["Paris", "the tower of Paris"], 0, 2 / 3),
        ("the the", ["tower"], 0, 0),
        ("", [], 1, 1),
        ("tower", [], 0, 0),
        ("re-built re-built", ["rebuilt"], 0, 2 / 3),
        ("北京市。", ["北京"], 0, 4 / 5),
    ],
)
def test_scores_are_those_worked_by_hand(answer, references, exact, f1):
    question = Question("", "", [Reference(each, None) for each in references])
    assert score_answer(answer, question) == pytest.approx((exact, f1))


def as_squad(rows):
    def answers(row):
        return [
            dict(zip(row["answers"], own, strict=True)) for own in zip(*row["answers"].values(), strict=True)
        ]

    paragraphs = [
        {"context": r["context"], "qas": [{"question": r["question"], "answers": answers(r)}]} for r in rows
    ]
    return {"version": "v2.0", "data": [{"title": "Scenes", "paragraphs": paragraphs}]}


def through_pandas(rows):
    pd.DataFrame(rows).to_parquet("rows.parquet")
    return write("rows.csv", pd.read_parquet("rows.parquet").to_csv(index=False))


def flat(rows, starts):
    cells = [
        {"Question": r["question"], "Passage": r["context"], "Answer": "".join(r["answers"]["text"])}
        for r in rows
    ]
    table = pd.DataFrame(cells)
    if starts:
        table["answer_start"] = [next(iter(row["answers"]["answer_start"]), None) for row in rows]
    return write("rows.csv", table.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"))


FORMS = {
    "SQuAD": lambda: write("rows.json", json.dumps(as_squad(ROWS))),
    "SQuAD, indented": lambda: write("rows.json", json.dumps(as_squad(ROWS), indent=2, sort_keys=True)),
    "pandas": lambda: through_pandas(ROWS),
    "a sheet with starts": lambda: flat(ROWS, True),
    "a sheet without": lambda: flat(ROWS, False),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_rows_gives_the_same_questions(form):
    start()
    expected = objective_of("qa", settings_for(ROWS)).records.train
    assert objective_of("qa", settings_for(FORMS[form]())).records.train == expected
    assert sum(not each.references for each in expected) == 2


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_starts_may_count_either_line_end(line_end):
    start()
    place = f"The cat.{line_end}The barn.".index("barn")
    row = {"question": "cat?", "context": "The cat.\r\nThe barn.", "answer": "barn", "answer_start": place}
    (question,) = objective_of("qa", settings_for([row])).records.train
    assert question.context[question.references[0].start :] == "barn."


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"text": ["The"], "answer_start": [1]}, "line 3: the answer .* should start at character 1"),
        ("moon", "line 3: the answer .*moon.* is not in its context. The answers of 1 more"),
        ([{"start": 3}], "line 3: 'answers' should have each answer's `text`"),
    ],
)
def test_an_answer_that_does_not_fit_names_its_row(answers, message):
    start()
    rows = [row | ({"answers": answers} if at in (2, 5) else {}) for at, row in enumerate(ROWS)]
    with pytest.raises(etude.DataError, match=message):
        support.train(settings_for(rows), "qa")


def test_questions_on_one_context_stay_in_one_split():
    start()
    rows = [
        row | {"question": f"{row['question']} {at}"} for row in task_rows.questions(40) for at in range(3)
    ]
    splits = objective_of("qa", settings_for(rows, **{"data.valid": 0.3})).records.splits
    train, valid = (
        {own.context for part in splits[name].values() for own in part} for name in ("train", "valid")
    )
    assert valid and not train & valid


def test_long_answers_raise_the_longest_span_and_those_beyond_a_window_are_counted(caplog):
    start()
    rows = [
        {"question": "cat?", "context": LONG, "answer": LONG[: LONG.index(" ", size)]}
        for size in (3, 200, 201)
    ]
    assert objective_of("qa", settings_for(rows)).model.task.max_answer_tokens > 40
    support.train(settings_for(rows, **{"data.seq_len": 32}), "qa")
    assert "left out 2 question(s) whose answer fits in no window" in caplog.text


@pytest.mark.parametrize("lora", [None, 4])
def test_a_run_learns_to_answer_and_to_abstain_and_exports_what_it_scored(lora):
    support.train(
        {
            "data.train": write_rows("text.jsonl", support.stories(60)),
            "out": "start",
            "model.hidden": 32,
            "train.steps": 1,
            "model.init": "classic",
            "data.seq_len": 64,
        },
        "bert",
    )
    test = task_rows.file_of("questions", 60, seed=1)
    changes = {
        "data.test": test,
        "train.steps": 160,
        "optim.lr": 0.01 if lora else 0.003,
        "model.lora.rank": lora,
    }
    run = support.train(settings_for(task_rows.questions(), **changes), "qa")
    assert run.metrics["test/f1"] > 0.9
    scores = etude.eval(run, "qa", test, quiet=True)
    assert scores["f1"] == pytest.approx(run.metrics["test/f1"])
    assert scores["unanswerable_accuracy"] > 0.9

    folder = Path(run.folder, "model")
    model, tokenizer = (
        hf.AutoModelForQuestionAnswering.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    if lora:
        base = hf.AutoModelForQuestionAnswering.from_pretrained("start/model")
        model = peft.PeftModel.from_pretrained(base, Path(run.folder, "adapter")).merge_and_unload()
    answers = etude.predict(Path(run.folder, "adapter") if lora else run, ROWS, quiet=True)
    expected = [their_answer(model, tokenizer, row, 64) if row["answers"]["text"] else "" for row in ROWS]
    assert [each["prediction"] for each in answers] == expected


def test_a_decoder_is_refused():
    bases.saved(bases.small(hf.LlamaForCausalLM))
    with pytest.raises(
        etude.ConfigError, match=r"starts from an encoder, but model\.pretrained is a decoder"
    ):
        support.train(settings_for(ROWS), "qa")
