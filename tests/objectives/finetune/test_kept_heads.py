"""A model that has a head goes on from that head. `transformers` says what the head predicts."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.errors import DataError

import task_rows
from support import read_summary, write_rows

UNTRAINED = {"optim__lr": 0, "train__steps": 1}
TEXTS = [row["text"] for row in task_rows.classify(6, seed=5)]


@pytest.fixture
def stock(base):
    """Saves a model of `transformers` with a random head for these labels, as a model from the hub has."""

    def save(labels, kind=hf.AutoModelForSequenceClassification):
        folder = base("bert") / "model"
        torch.manual_seed(0)
        model = kind.from_pretrained(folder, id2label=dict(enumerate(labels))).eval()
        torch.nn.init.normal_(model.classifier.weight, std=2.0)
        model.save_pretrained("stock")
        hf.AutoTokenizer.from_pretrained(folder).save_pretrained("stock")
        return Path("stock").absolute()

    return save


def logits_of(folder, kind=hf.AutoModelForSequenceClassification):
    """By label."""
    model = kind.from_pretrained(folder).eval()
    inputs = hf.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits
    return {label: logits[..., index] for index, label in model.config.id2label.items()}


def table(labels, name="rows.jsonl"):
    rows = task_rows.classify(40)
    return write_rows(name, [row | {"label": labels[at % len(labels)]} for at, row in enumerate(rows)])


@pytest.mark.parametrize(
    ("saved", "given", "expected"),
    [
        (["NEGATIVE", "POSITIVE"], [1, 0], {"0": "NEGATIVE", "1": "POSITIVE"}),
        (
            ["POSITIVE", "NEGATIVE"],
            ["negative", "positive"],
            {"positive": "POSITIVE", "negative": "NEGATIVE"},
        ),
        (["NEGATIVE", "POSITIVE"], ["pos", "neg"], {"neg": "NEGATIVE", "pos": "POSITIVE"}),
        (
            ["negative", "neutral", "positive"],
            [1, -1, 0],
            {"-1": "negative", "0": "neutral", "1": "positive"},
        ),
        (["sad", "joy", "fear"], ["fear", "sad"], {"sad": "sad", "joy": "joy", "fear": "fear"}),
        (["sad", "joy"], ["anger", "joy", "sad"], {"sad": "sad", "joy": "joy", "anger": None}),
    ],
)
def test_a_classifiers_head_is_kept(tune, stock, saved, given, expected):
    start = stock(saved)
    run = tune("classify", table(given), start, **UNTRAINED)
    before, after = logits_of(start), logits_of(run.folder / "model")
    assert list(after) == list(expected)
    for label, own in expected.items():
        if own:
            torch.testing.assert_close(after[label], before[own])


def test_a_head_for_other_labels_is_not_kept(tune, stock):
    run = tune("classify", table(["ham", "spam"]), stock(["NEGATIVE", "POSITIVE"]), **UNTRAINED)
    after = logits_of(run.folder / "model")
    assert list(after) == ["ham", "spam"]
    assert after["ham"].abs().max() < 0.2


@pytest.mark.parametrize("saved", [list("abcdef"), list("012345")])
def test_two_numbered_classes_are_not_taken_for_part_of_a_much_larger_head(tune, stock, saved):
    run = tune("classify", table([0, 1]), stock(saved), **UNTRAINED)
    after = logits_of(run.folder / "model")
    assert list(after) == ["0", "1"]
    assert after["0"].abs().max() < 0.2


@pytest.mark.parametrize("given", [[0, 1], [1, 2]])
def test_two_numbers_are_not_the_first_two_of_three_sentiments(tune, stock, given):
    run = tune("classify", table(given), stock(["negative", "neutral", "positive"]), **UNTRAINED)
    after = logits_of(run.folder / "model")
    assert list(after) == list(map(str, given))
    assert after["1"].abs().max() < 0.2


def test_ratings_that_lack_the_highest_keep_their_stars(tune, stock):
    start = stock(["1 star", "2 stars", "3 stars"])
    run = tune("classify", table([1, 2]), start, **UNTRAINED)
    torch.testing.assert_close(logits_of(run.folder / "model")["1"], logits_of(start)["1 star"])


def test_a_column_of_the_same_name_need_not_be_the_regressions_target(tune):
    prices = tune("classify", table([120_000.5, 480_000.5, 950_000.5]), **UNTRAINED)
    shares = tune("classify", table([0.1, 0.5, 0.9], "shares.jsonl"), prices.folder, **UNTRAINED)
    assert shares.metrics["valid/rmse"] < 1
    classes = tune("classify", table([0, 1, 2], "classes.jsonl"), shares.folder, **UNTRAINED)
    assert list(logits_of(classes.folder / "model")) == ["0", "1", "2"]


def test_a_regression_on_whole_numbers_goes_on_as_one(tune):
    first = tune("classify", table([1, 2, 3, 4, 5]), objective__problem="regression", train__steps=5)
    second = tune("classify", table([2, 3, 4], "more.jsonl"), first.folder, **UNTRAINED)
    torch.testing.assert_close(logits_of(second.folder / "model"), logits_of(first.folder / "model"))


def test_a_reranker_keeps_its_one_logit(tune, stock):
    start = stock(["LABEL_0"])
    run = tune("classify", table([0, 1]), start, **UNTRAINED)
    (before,), (after,) = logits_of(start).values(), logits_of(run.folder / "model").values()
    torch.testing.assert_close(after, before)
    answers = etude.predict(run, TEXTS, quiet=True)
    assert [row["probabilities"]["1"] for row in answers] == pytest.approx(
        before.sigmoid().tolist(), abs=1e-5
    )
    assert [row["prediction"] for row in answers] == [str(int(logit > 0)) for logit in before]
    again = tune("classify", table([False, True], "more.jsonl"), run.folder, **UNTRAINED)
    torch.testing.assert_close(logits_of(again.folder / "model")["true"], before)


def test_a_regressions_head_is_kept(tune):
    first = tune("classify", "regression", train__steps=5)
    second = tune("classify", task_rows.file_of("regression", 40, seed=2), first.folder, **UNTRAINED)
    torch.testing.assert_close(logits_of(second.folder / "model"), logits_of(first.folder / "model"))


def test_a_taggers_head_is_kept_and_grown(tune, stock):
    kind = hf.AutoModelForTokenClassification
    start = stock(["O", "B-PLACE", "I-PLACE", "B-TIME", "I-TIME"], kind)
    run = tune("tag", task_rows.file_of("tag", 30), start, **UNTRAINED)
    before, after = logits_of(start, kind), logits_of(run.folder / "model", kind)
    assert list(after) == [*before, "B-ANIMAL", "I-ANIMAL"]
    torch.testing.assert_close({label: after[label] for label in before}, before)


def test_a_reranker_scores_choices_with_its_head(tune, stock):
    start = stock(["LABEL_0"])
    run = tune("choice", task_rows.file_of("choice", 30), start, **UNTRAINED)
    ours = hf.AutoModelForMultipleChoice.from_pretrained(run.folder / "model")
    theirs = hf.AutoModelForSequenceClassification.from_pretrained(start)
    torch.testing.assert_close(ours.classifier.state_dict(), theirs.classifier.state_dict())


def test_numbers_are_refused_for_labels_that_were_sorted(tune):
    run = tune("classify", table(["fake", "real"]), **UNTRAINED)
    numbers = table([1, 0], "numbers.jsonl")
    with pytest.raises(DataError, match=r"line 1: the label is a number.*--label-words"):
        etude.eval(run, "classify", numbers, quiet=True)
    by_name = etude.eval(run, "classify", "rows.jsonl", quiet=True)
    mapped = etude.eval(run, "classify", numbers, label_words={"1": "fake", "0": "real"}, quiet=True)
    assert mapped["confusion"] == by_name["confusion"]
    with pytest.raises(DataError, match=r"which number is which.*objective\.labels"):
        tune("classify", numbers, run.folder, **UNTRAINED)
    with pytest.raises(DataError, match=r"numbers\.jsonl, line 1: the label is a number"):
        tune("classify", "rows.jsonl", data__test=numbers, **UNTRAINED)


def test_numbers_are_read_for_labels_whose_order_was_given(tune):
    numbers = table([0, 0, 0, 1])
    run = tune("classify", numbers, objective__labels=["fake", "real"], **UNTRAINED)
    assert etude.eval(run, "classify", numbers, quiet=True)["classes"]["fake"]["support"] == 30
    assert read_summary(run)["details"]["valid/confusion"]["labels"] == ["fake", "real"]
    # A model that does not say how it got its order shows it only by an order that is not the sorted one.
    path = run.folder / "model" / "config.json"
    config = json.loads(path.read_text())
    config["etude_task"].pop("numbered", None)
    path.write_text(json.dumps(config | {"id2label": {0: "real", 1: "fake"}}))
    assert etude.eval(path.parent, "classify", numbers, quiet=True)["classes"]["real"]["support"] == 30


def test_a_tagger_is_scored_on_its_own_tags_in_any_case(tune):
    rows = task_rows.tag(30)
    run = tune("tag", write_rows("upper.jsonl", rows), train__steps=10)
    lower = [row | {"spans": [[*span[:2], span[2].lower()] for span in row["spans"]]} for row in rows]
    expected = etude.eval(run, "tag", "upper.jsonl", quiet=True)["f1"]
    assert etude.eval(run, "tag", write_rows("lower.jsonl", lower), quiet=True)["f1"] == expected > 0


def test_a_cloze_models_pattern_words_and_prompts_are_kept(tune):
    own = {
        "objective__pattern": "{text} The [MASK].",
        "objective__label_words": {"pet": "cat", "wild": "fox", "bird": "wren"},
        "objective__prompts": 2,
    }
    first = tune("cloze", "classify", train__steps=2, **own)
    rows = [{"review": row["text"], "label": row["label"]} for row in task_rows.classify(40, seed=3)]
    second = tune("cloze", write_rows("renamed.jsonl", rows), first.folder, **UNTRAINED)
    for before, after in zip(
        *(etude.predict(run, TEXTS, quiet=True) for run in (first, second)), strict=True
    ):
        assert after["probabilities"] == pytest.approx(before["probabilities"], abs=1e-5)
