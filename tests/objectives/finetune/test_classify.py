"""`classify` and `choice`, from rows to predictions."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from scipy import stats
from sklearn import metrics

import etude
from etude.objectives.finetune.classify import focal

import support
import task_rows
from support import read_summary, series, slow, write, write_rows

HF_BACKEND = {"model__family": "transformers"}


def pipeline_scores(run, texts, **options):
    answers = hf.pipeline("text-classification", str(run.folder / "model"))(
        texts, top_k=None, batch_size=4, **options
    )
    return [{entry["label"]: entry["score"] for entry in answer} for answer in answers]


@pytest.mark.parametrize(
    ("model", "settings", "paired"),
    [
        pytest.param(
            *start, paired, marks=() if (index, paired) in ((0, True), (1, False)) else pytest.mark.slow
        )
        for index, start in enumerate([("bert", {}), ("gpt2", {}), ("gpt", {}), ("gpt2", HF_BACKEND)])
        for paired in (False, True)
    ],
)
def test_a_classifier_learns_and_works_in_a_pipeline(tune, model, settings, paired):
    rows = task_rows.classify()
    texts = [row["text"] for row in rows[:9]]
    if paired:
        rows = [{"premise": row["text"], "hypothesis": "it sees", "label": row["label"]} for row in rows]
        texts = [{"text": text, "text_pair": "it sees"} for text in texts]
    # Under AdamW so small an encoder merges two of the classes, in a plain loop over `transformers` too.
    muon = {"optim__name": "muon", "optim__lr": 0.01, "optim__adamw_lr_ratio": 0.3, "train__steps": 120}
    run = tune("classify", write_rows("rows.jsonl", rows), model, **muon, **settings)
    assert run.metrics["valid/accuracy"] > 0.9
    ours = etude.predict(run, write_rows("new.jsonl", rows[:9]), quiet=True)
    assert [{name: row[name] for name in rows[0]} for row in ours] == rows[:9]
    for row, theirs in zip(ours, pipeline_scores(run, texts), strict=True):
        assert row["probabilities"] == pytest.approx(theirs, abs=1e-5)
        assert row["prediction"] == max(theirs, key=theirs.get)


def macro_f1(true, chosen):
    return metrics.f1_score(true, chosen, average="macro")


def test_metrics_equal_scikit_learns_in_training_and_in_eval(tune):
    test = task_rows.file_of("classify", 101, seed=1)
    run = tune("classify", data__test=test, train__steps=14, data__seq_len=12)
    measured = etude.eval(run, "classify", test, output="out.jsonl", quiet=True)
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    true, chosen = ([row[name] for row in rows] for name in ("label", "prediction"))
    report = metrics.classification_report(true, chosen, output_dict=True, zero_division=0)
    assert 0.3 < report["accuracy"] < 1
    summary = read_summary(run)
    own = {
        key.removeprefix("test/"): v for key, v in (summary | summary["details"]).items() if "test/" in key
    }
    tokenizer = hf.AutoTokenizer.from_pretrained(run.folder / "model")
    for found in (measured, own):
        assert found["accuracy"] == pytest.approx(report["accuracy"])
        assert found["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])
        assert found["confusion"]["counts"] == metrics.confusion_matrix(true, chosen).tolist()
        for label, each in found["classes"].items():
            assert list(each.values()) == pytest.approx(list(report[label].values()))
        assert found["truncated_rows"] == sum(len(tokenizer(row["text"]).input_ids) > 12 for row in rows) > 0
    assert measured["accuracy_stderr"] == pytest.approx(stats.sem(np.equal(true, chosen)))
    encoded = [np.searchsorted(sorted(set(true)), labels) for labels in (true, chosen)]
    resampled = stats.bootstrap(encoded, macro_f1, paired=True, n_resamples=200, method="basic", rng=0)
    assert measured["macro_f1_stderr"] == pytest.approx(resampled.standard_error, rel=0.2)


@pytest.mark.parametrize("spread", [True, *support.slow(False)])
def test_several_labels(tune, spread):
    rows, names = task_rows.several_labels(), ["bird", "wet", "wild"]
    true = [[name in row["labels"] for name in names] for row in rows]
    if spread:
        rows = [
            {"text": row["text"]} | dict(zip(names, own, strict=True))
            for row, own in zip(rows, true, strict=True)
        ]
    path = write_rows("rows.jsonl", rows)
    run = tune(
        "classify",
        path,
        data__label_column=names if spread else None,
        objective__loss="focal",
        train__steps=90,
    )
    ours = etude.predict(run, path, quiet=True)
    assert ours[0]["probabilities"] == pytest.approx(pipeline_scores(run, [rows[0]["text"]])[0], abs=1e-5)
    chosen = [[name in row["prediction"] for name in names] for row in ours]
    measured = etude.eval(run, "classify", path, quiet=True)
    assert measured["accuracy"] == pytest.approx(metrics.accuracy_score(true, chosen))
    assert measured["macro_f1"] == pytest.approx(metrics.f1_score(true, chosen, average="macro"))
    assert 0.6 < measured["micro_f1"] == pytest.approx(metrics.f1_score(true, chosen, average="micro"))


@pytest.mark.parametrize(("model", "settings"), [("gpt", {}), *slow(("bert", {}), ("bert", HF_BACKEND))])
def test_regression_predicts_in_the_targets_unit(tune, model, settings):
    rows, test = task_rows.regression(40, seed=1), task_rows.file_of("regression", 40, seed=1)
    run = tune("classify", "regression", model, data__test=test, train__steps=120, **settings)
    true, ours = (
        [row["score"] for row in rows],
        [row["prediction"] for row in etude.predict(run, test, quiet=True)],
    )
    assert ours == pytest.approx(
        [row["score"] for row in pipeline_scores(run, [r["text"] for r in rows])], rel=1e-4
    )
    unfolded = etude.predict(support.find_checkpoint(run), test, quiet=True)
    assert ours == pytest.approx([row["prediction"] for row in unfolded], rel=1e-4)
    measured = etude.eval(run, "classify", test, quiet=True)
    expected = {"r2": metrics.r2_score(true, ours), "pearson": stats.pearsonr(true, ours)[0]}
    expected |= {
        "rmse": metrics.root_mean_squared_error(true, ours),
        "mae": metrics.mean_absolute_error(true, ours),
    }
    for name, value in expected.items():
        assert (measured[name], run.metrics[f"test/{name}"]) == pytest.approx((value, value), rel=1e-3)
    assert measured["spearman"] == pytest.approx(stats.spearmanr(true, ours)[0], abs=1e-3)
    assert measured["r2"] > 0.7


def test_focal_loss_by_hand():
    scores = torch.tensor([[math.log(0.75), math.log(0.25)], [50.0, -50.0]], requires_grad=True)
    plain = F.cross_entropy(scores, torch.tensor([0, 0]), reduction="none")
    assert torch.equal(focal(plain, 0), plain)
    assert focal(plain, 2).tolist() == pytest.approx([-(0.25**2) * math.log(0.75), 0])
    focal(plain, 0.5).sum().backward()
    assert scores.grad.isfinite().all()


def test_balanced_weights_come_from_the_training_rows(tune):
    counts, weights = {"a": 4067, "b": 2632, "c": 1583}, {"a": 0.389, "b": 0.601, "c": 1.0}
    train = write_rows(
        "rows.jsonl", [{"text": "cat", "label": name} for name in counts for _ in range(counts[name])]
    )
    valid = [{"text": "the dog", "label": name} for name in "abcc"]
    run = tune(
        "classify",
        train,
        data__valid=write_rows("valid.jsonl", valid),
        objective__loss="focal",
        train__steps=1,
    )
    chances = etude.load(run, quiet=True).predict(["the dog"])[0]["probabilities"]
    each = [-weights[row["label"]] * (1 - (p := chances[row["label"]])) ** 2 * math.log(p) for row in valid]
    assert run.metrics["valid/loss"] == pytest.approx(np.mean(each), rel=1e-3)


def test_it_stops_early_and_keeps_the_best_model(tune):
    """Validation contradicts training, so the model only gets worse."""
    swapped = {"pet": "wild", "wild": "bird", "bird": "pet"}
    valid = write_rows(
        "valid.jsonl", [row | {"label": swapped[row["label"]]} for row in task_rows.classify(50, 1)]
    )
    settings = {
        "data__valid": valid,
        "data__test": valid,
        "train__steps": 200,
        "eval__every": 10,
        "train__patience": 2,
    }
    run = tune("classify", out="whole", **settings)
    scores = series(run, "valid/macro_f1")
    assert (run.status, run.reason, run.step) == ("finished", "patience", run.best_step + 20)
    assert run.metrics["test/macro_f1"] == scores[run.best_step] == max(scores.values()) > scores[run.step]
    assert etude.eval(run, "classify", valid, quiet=True)["macro_f1"] == pytest.approx(scores[run.best_step])
    tune("classify", out="paused", train__stop_at=run.best_step + 13, **settings)
    support.assert_same_bytes(tune("classify", out="paused", **settings), run)
    assert Path("paused/details.jsonl").read_text() == Path("whole/details.jsonl").read_text()


@pytest.mark.parametrize("settings", [{}, *support.slow(HF_BACKEND)])
def test_a_head_is_kept_only_for_the_same_labels(tune, settings):
    first, still = tune("classify"), {"train__steps": 1, "optim__lr": 0} | settings
    again = tune("classify", model=first.folder, objective__labels=["wild", "pet", "bird"], **still)
    assert again.metrics["valid/loss"] == pytest.approx(first.metrics["valid/loss"], rel=1e-4)
    renamed = write_rows("other.jsonl", [row | {"label": row["label"] + "s"} for row in task_rows.classify()])
    other = tune("classify", renamed, first.folder, seed=1, **still)
    old, new = (support.load_network(run.folder / "model").head.weight.flatten() for run in (first, other))
    assert abs(F.cosine_similarity(old, new, dim=0)) < 0.3


def test_from_a_spreadsheet_to_a_spreadsheet(command, base):
    rows = [(index, row["text"], row["label"]) for index, row in enumerate(task_rows.classify(80))]
    lines = ["Id;Story;Kind", *(";".join(map(str, row)) for row in rows), "80;;pet", "81;The cat sees.;PET"]
    write("rows.csv", "\ufeff" + "\r\n".join(lines))
    ended = command("train", "classify", f"model.pretrained={base()}", "data.train=rows.csv", "out=run")
    assert ended.returncode == 0, ended.stderr
    assert "Reading 'Story' to predict 'Kind' (single-label: 'bird', 'pet', 'wild')" in ended.stderr
    assert all(
        part in ended.stderr for part in ("left out 1 row(s)", "line 82", "Merged", "No row was truncated")
    )
    assert all(part in ended.stdout for part in ("accuracy", "macro f1", "precision", "true \\ predicted"))
    write("new.csv", "note,Story\n=A1,The wren sees the barn.\nempty,\n")
    assert command("predict", "run", "new.csv", "--output", "out.csv").returncode == 0
    header, first, _ = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == [
        "note",
        "Story",
        "prediction",
        "probability_bird",
        "probability_pet",
        "probability_wild",
    ]
    assert first[:2] == ["'=A1", "The wren sees the barn."]
    assert "exists already" in command("predict", "run", "new.csv", "--output", "out.csv").stderr
    assert "accuracy" in (printed := command("eval", "run", "classify", "rows.csv").stdout) and "±" in printed
    assert command("train", "run/config.yaml").stdout.startswith("The run in run is already finished")


@pytest.mark.parametrize(
    ("recipe", "rows", "settings", "message"),
    [
        ("classify", [{"text": "a", "label": "x"}] * 9, {}, "too few labels"),
        (
            "classify",
            [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}],
            {},
            "too few different rows",
        ),
        ("classify", [{"text": "a", "label": "x"}, {"text": "b"}], {}, "line 2: no field 'label'"),
        (
            "classify",
            task_rows.classify(),
            {"objective__labels": ["pet", "wild"]},
            r"line \d+: the label 'bird'",
        ),
        (
            "classify",
            task_rows.classify(),
            {"objective__problem": "regression"},
            "line 1: 'label' should be a number",
        ),
        ("classify", task_rows.classify(), {"objective__class_weights": [1, 2]}, "one weight for each"),
        ("classify", task_rows.classify(), {"eval__best_by": "acuracy"}, "Did you mean accuracy"),
        ("classify", task_rows.classify(), {"eval__samples__prompts": __file__}, "is for a causal model"),
        (
            "choice",
            [{"context": "a", "choices": ["b", "c"], "label": n} for n in (0, 0, 7)],
            {},
            "line 3: '7' names none",
        ),
        (
            "choice",
            [{"context": "a", "choices": ["b"], "label": 0}],
            {},
            "line 1: a question needs two choices",
        ),
    ],
)
def test_faults_are_named(tune, recipe, rows, settings, message):
    with pytest.raises(etude.InputError, match=message):
        tune(recipe, write_rows("rows.jsonl", rows), **settings)


@pytest.mark.parametrize(("model", "settings"), [("bert", {}), *slow(("gpt", {}), ("bert", HF_BACKEND))])
def test_choice_with_any_number_of_options(tune, model, settings):
    test, rows = task_rows.file_of("choice", 30, seed=1), task_rows.choice(30, seed=1)
    run = tune("choice", model=model, data__test=test, **settings)
    assert etude.eval(run, "choice", test, quiet=True)["accuracy"] == pytest.approx(
        run.metrics["test/accuracy"]
    )
    assert run.metrics["test/accuracy"] > 0.9
    kind = hf.AutoModelForMultipleChoice if model == "bert" else hf.AutoModelForSequenceClassification
    theirs, tokenizer = (each.from_pretrained(run.folder / "model") for each in (kind, hf.AutoTokenizer))
    losses = []
    for row, ours in zip(rows, etude.predict(run, test, quiet=True), strict=True):
        given = tokenizer(
            [row["context"]] * len(row["choices"]), row["choices"], padding=True, return_tensors="pt"
        )
        given = {key: value[None] if model == "bert" else value for key, value in given.items()}
        chances = theirs(**given).logits.flatten().softmax(0).tolist()
        assert ours["probabilities"] == pytest.approx(chances, abs=1e-5)
        assert ours["choice"] == row["choices"][ours["prediction"]]
        losses.append(-math.log(chances[row["label"]]))
    assert run.metrics["test/loss"] == pytest.approx(np.mean(losses), abs=1e-4)


@pytest.mark.hub
def test_a_published_classifier():
    name, text = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "A slow but rewarding film."
    theirs = {
        entry["label"]: entry["score"] for entry in hf.pipeline("text-classification", name)(text, top_k=None)
    }
    assert etude.load(name, quiet=True).predict([text])[0]["probabilities"] == pytest.approx(theirs, abs=1e-4)
