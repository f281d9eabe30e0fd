"""Several labels a row, and many classes."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from sklearn import metrics

import etude

import support
import task_rows
from support import ANIMALS, PLACES, VERBS, read_summary, write_rows

WORDS = [*ANIMALS, *PLACES, *VERBS]


def rare_labels(count, seed):
    """Each row has the labels of its two words, so each label is true in about a tenth of the rows."""
    draw = random.Random(seed)
    pairs = (draw.sample(WORDS, 2) for _ in range(count))
    return [{"text": f"The {first} {second}.", "labels": [first, second]} for first, second in pairs]


def on_rare_labels(model, folder, **settings):
    files = {
        f"data.{split}": write_rows(folder / f"{split}.jsonl", rare_labels(count, seed))
        for seed, (split, count) in enumerate({"train": 160, "valid": 80, "test": 80}.items())
    }
    return support.train(files | {"model.pretrained": model, "out": folder / "run"} | settings, "classify")


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    brief = {"train.steps": 60, "train.batch_size": 32, "optim.lr": 3e-3, "eval.every": 30}
    return on_rare_labels(base("bert"), tmp_path_factory.mktemp("rare"), **brief)


@pytest.mark.slow
def test_the_defaults_learn_rare_labels_from_few_rows(base, tmp_path):
    run = on_rare_labels(base("bert"), tmp_path)
    assert run.metrics["test/micro_f1"] > 0.5
    assert run.metrics["test/macro_f1"] > 0.5


def test_rare_labels_are_predicted_after_few_steps(run):
    """Giving every label to every row scores 0.2."""
    assert run.metrics["test/micro_f1"] > 0.3


def test_only_the_output_layer_has_the_heads_rate(tune):
    """Adam's first step moves each weight by its rate."""
    runs = [
        tune("classify", "several_labels", data__valid=0, train__steps=1, optim__schedule="constant", **rates)
        for rates in ({"optim__lr": 0}, {"optim__lr": 1e-4})
    ]
    before, after = (dict(support.load_network(run.folder / "model").named_parameters()) for run in runs)
    moved = {name: float((after[name] - before[name]).abs().max().detach()) for name in before}
    assert moved["head.weight"] == pytest.approx(1e-2, rel=0.05)
    assert moved["pooler.weight"] == pytest.approx(1e-4, rel=0.05)


def test_thresholds_are_exported_and_used_everywhere(run):
    config = json.loads((run.folder / "model" / "config.json").read_text())
    names, thresholds = list(config["id2label"].values()), config["etude_task"]["thresholds"]
    assert len(set(thresholds)) > 1
    for split in ("valid", "test"):
        path = run.folder.parent / f"{split}.jsonl"
        answers = etude.predict(run, path, quiet=True)
        true = [[name in row["labels"] for name in names] for row in answers]
        chances = np.array([[row["probabilities"][name] for name in names] for row in answers])
        chosen = chances > thresholds
        assert [[name in row["prediction"] for name in names] for row in answers] == chosen.tolist()
        expected = {
            "accuracy": metrics.accuracy_score(true, chosen),
            "micro_f1": metrics.f1_score(true, chosen, average="micro"),
            "macro_f1": metrics.f1_score(true, chosen, average="macro"),
        }
        in_training = {key.removeprefix(f"{split}/"): v for key, v in run.metrics.items() if split in key}
        for found in (in_training, etude.eval(run, "classify", path, quiet=True)):
            assert {name: found[name] for name in expected} == pytest.approx(expected)
            precision = metrics.average_precision_score(true, chances)
            assert found["average_precision"] == pytest.approx(precision, abs=0.01)


def test_thresholds_come_from_validation_alone(tune):
    valid, thresholds = task_rows.file_of("several_labels", 40, seed=1), []
    for seed in (2, 3):
        rows = [row | {"text": f"So: {row['text']}"} for row in task_rows.several_labels(20, seed)]
        test = write_rows(f"test-{seed}.jsonl", rows)
        run = tune("classify", "several_labels", data__valid=valid, data__test=test, train__steps=4)
        config = json.loads((run.folder / "model" / "config.json").read_text())
        thresholds.append(config["etude_task"]["thresholds"])
    assert thresholds[0] == thresholds[1] != [0.5] * 3


def test_a_common_labels_threshold_gives_about_the_best_f1():
    from etude.tasks.metrics import choose_thresholds, label_histograms

    generator = torch.Generator().manual_seed(0)
    true = torch.rand(4000, 3, generator=generator) < torch.tensor([0.5, 0.2, 0.1])
    logits = 2 * true + torch.randn(4000, 3, generator=generator) - torch.tensor([0.0, 1.0, 2.0])
    chosen = logits > choose_thresholds(label_histograms(logits, true))
    for label in range(3):
        precision, recall, _ = metrics.precision_recall_curve(true[:, label], logits[:, label])
        best = max(2 * precision * recall / (precision + recall + 1e-12))
        assert metrics.f1_score(true[:, label], chosen[:, label]) == pytest.approx(best, abs=0.015)


def test_the_bias_starts_at_the_prior(tune):
    rows = task_rows.several_labels()
    run = tune("classify", "several_labels", data__valid=0, optim__lr=0, train__steps=1)
    model = hf.AutoModelForSequenceClassification.from_pretrained(run.folder / "model")
    shares = [np.mean([name in row["labels"] for row in rows]) for name in model.config.id2label.values()]
    assert model.classifier.bias.sigmoid().tolist() == pytest.approx(shares, abs=0.005)


def test_many_classes_take_room_in_proportion(tune):
    rows = [row | {"label": f"class {at % 600}"} for at, row in enumerate(task_rows.classify(600))]
    path, valid = write_rows("rows.jsonl", rows), write_rows("valid.jsonl", rows[:50])
    run = tune("classify", path, data__valid=valid, train__steps=1)
    assert (run.folder / "summary.json").stat().st_size < 400 * 600
    answers = etude.predict(run, valid, quiet=True)
    etude.predict(run, valid, output="out.csv", quiet=True)
    theirs = hf.pipeline("text-classification", str(run.folder / "model"))(rows[0]["text"], top_k=5)
    assert answers[0]["probabilities"] == pytest.approx({e["label"]: e["score"] for e in theirs}, abs=1e-6)
    assert len(next(csv.reader(Path("out.csv").read_text().splitlines()))) == 4
    true, chosen = ([row[name] for row in answers] for name in ("label", "prediction"))
    for confusion in (
        read_summary(run)["details"]["valid/confusion"],
        etude.eval(run, "classify", valid, quiet=True)["confusion"],
    ):
        matrix = metrics.confusion_matrix(true, chosen, labels=confusion["labels"])
        assert confusion["cells"] == [[*cell, matrix[*cell]] for cell in np.argwhere(matrix).tolist()]


@pytest.mark.slow
def test_thresholds_and_confusion_are_the_same_when_sharded(tune):
    sharded = {"parallel__processes": 2, "parallel__shard": True}
    short = {"train__steps": 4, "model__dropout": 0}
    runs = [tune("classify", "several_labels", out=f"a{len(own)}", **short, **own) for own in ({}, sharded)]
    whole, split = (json.loads((run.folder / "model" / "config.json").read_text()) for run in runs)
    assert split["etude_task"]["thresholds"] == pytest.approx(whole["etude_task"]["thresholds"], abs=0.01)
    runs = [tune("classify", out=f"b{len(own)}", **short, **own) for own in ({}, sharded)]
    assert runs[0].details["valid/confusion"] == runs[1].details["valid/confusion"]
