"""`tag`, against seqeval and the pipeline of `transformers`."""

import json
from pathlib import Path

import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics
from seqeval.metrics.sequence_labeling import get_entities

import etude
from etude.data.labelled.conll import tags_to_word_spans
from etude.data.text.tokenizer import Tokenizer
from etude.tasks.tagging import TaggedText, split_into_windows

import task_rows
from support import ANIMALS, slow, write, write_rows


def sentences(count, seed=0):
    """As words and their tags."""
    for row in task_rows.classify(count, seed):
        words = row["text"].removesuffix(".").split()
        yield [*words, "."], ["O", "B-ANIMAL", "O", "B-PLACE", "I-PLACE", *"O" * (len(words) - 4)]


def conll(name, count, seed=0):
    lines = ("".join(map("{}\t{}\n".format, words, tags)) for words, tags in sentences(count, seed))
    return write(name, "\n".join(lines))


def spans(entities, label="label"):
    return [(entity["start"], entity["end"], entity[label]) for entity in entities]


@given(
    st.lists(st.sampled_from(["O", *(f"{place}-{name}" for place in "BIES" for name in "XY")]), max_size=12)
)
def test_entities_are_read_from_tags_as_seqeval_does(tags):
    assert [(label, start, end - 1) for start, end, label in tags_to_word_spans(tags)] == get_entities(tags)


@pytest.mark.parametrize("steps", [12, 60])
def test_f1_equals_seqevals_and_spans_the_pipelines(tune, steps):
    test = conll("test.conll", 40, seed=1)
    run = tune("tag", conll("train.conll", 200), data__test=test, train__steps=steps)
    scores = etude.eval(run, "tag", test, output="out.jsonl", quiet=True)
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    true, chosen = ([row[name] for row in rows] for name in ("tags", "predicted_tags"))
    for name in ("f1", "precision", "recall", "accuracy"):
        expected = getattr(metrics, f"{name}_score")(true, chosen)
        assert (scores[name], run.metrics[f"test/{name}"]) == pytest.approx((expected, expected))
    assert scores["f1"] > 0.95 if steps == 60 else 0 < scores["f1"] < 0.95
    texts = [row["text"] for row in task_rows.tag(20, seed=2)] + ["The catdog, £5 😂 wakes  the Café!"]
    pipeline = hf.pipeline("token-classification", str(run.folder / "model"), aggregation_strategy="first")
    for ours, theirs in zip(etude.load(run, quiet=True).predict(texts), pipeline(texts), strict=True):
        assert spans(ours["prediction"]) == spans(theirs, "entity_group")
        assert [e["probability"] for e in ours["prediction"]] == pytest.approx(
            [e["score"] for e in theirs], abs=1e-5
        )


@pytest.mark.parametrize("model", ["bert", *slow("gpt")])
def test_long_texts_are_windowed_and_keep_their_offsets(tune, model):
    def long_rows(count, seed):
        for first in range(count):
            text, marks = "", []
            for row in task_rows.tag(6, seed + first):
                marks += [
                    {"start": len(text) + a, "end": len(text) + b, "label": c} for a, b, c in row["spans"]
                ]
                text += row["text"] + "\r\n"
            yield {"text": text, "entities": marks}

    train, test = (
        write_rows("train.jsonl", list(long_rows(60, 0))),
        write_rows("test.jsonl", list(long_rows(5, 99))),
    )
    run = tune("tag", train, model, data__test=test, data__seq_len=24, train__steps=150)
    assert run.metrics["test/f1"] == etude.eval(run, "tag", test, quiet=True)["f1"] == 1
    for row in etude.predict(run, test, quiet=True):
        assert spans(row["prediction"]) == spans(row["entities"])
        assert row["prediction"][-2]["text"] in ANIMALS


@given(words=st.integers(0, 60), seq_len=st.integers(3, 40))
def test_every_token_belongs_to_one_window(base, words, seq_len):
    tokenizer, text = Tokenizer.load(base() / "model"), " ".join((ANIMALS * 8)[:words])
    windows = split_into_windows(TaggedText(text, None, []), tokenizer, seq_len).windows
    assert [w.ids[token + w.shift] for w in windows for token in w.own] == tokenizer.encode(text)[1:-1]
    assert all(len(window.ids) <= seq_len for window in windows)


def test_parts_of_speech_from_lists_of_numbers(tune):
    names = ["OTHER", "NOUN"]
    rows = [{"tokens": w, "pos_tags": [int(at in (1, 4)) for at in range(len(w))]} for w, _ in sentences(200)]
    path = write_rows("rows.jsonl", rows)
    with pytest.raises(etude.DataError, match=r"line 1: the tag 0 is a number.*objective\.tag_names"):
        tune("tag", path)
    run = tune("tag", path, objective__tag_names=names)
    assert etude.eval(run, "tag", path, quiet=True)["accuracy"] == run.metrics["valid/accuracy"] == 1
    first = etude.predict(run, path, quiet=True)[0]
    assert first["predicted_tags"] == [names[tag] for tag in rows[0]["pos_tags"]]
    assert [span["text"] for span in first["prediction"]] == rows[0]["tokens"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "2 words, but 1 tags"),
        ({"tokens": ["a", "b"], "tags": ["B-X", "X"]}, "'X' lacks the B- or I-"),
        ({"text": "abc", "spans": [[1, 9, "X"]]}, "not within the text's 3 characters"),
        ({"text": "abc", "spans": [[0, 2, "X"], [1, 3, "Y"]]}, "overlap"),
        ({"text": "abc", "spans": [{"start": 0}]}, "a span has a start, an end and a label"),
    ],
)
def test_faults_are_named(tune, row, message):
    with pytest.raises(etude.DataError, match=f"rows.jsonl, line 1: .*{message}"):
        tune("tag", write_rows("rows.jsonl", [row]))


@pytest.mark.hub
def test_a_published_tagger():
    name, text = "dslim/bert-base-NER", "Volkswagen opened a plant near São Paulo, Brazil, for the Olympics."
    theirs = hf.pipeline("token-classification", name, aggregation_strategy="first")(text)
    assert (
        spans(etude.load(name, quiet=True).predict([text])[0]["prediction"])
        == spans(theirs, "entity_group")
        != []
    )
