"""`eval.metrics`: a user's function as a metric; and the keys that pause a run or leave its test unseen."""

import shutil

import numpy as np
import pytest
from sklearn import metrics as sk

import etude

import support
import task_rows


def mistakes(rows):
    return sum(row["label"] != row["prediction"] for row in rows)


def with_sklearn(rows):
    labels, predictions = ([row[name] for row in rows] for name in ("label", "prediction"))
    return {"own_accuracy": sk.accuracy_score(labels, predictions), "rows": np.int64(len(rows))}


def own_rmse(rows):
    return sk.root_mean_squared_error(*([row[name] for row in rows] for name in ("label", "prediction")))


def own_f1(rows):
    sets = [({*map(str, row["label"])}, {*map(str, row["prediction"])}) for row in rows]
    return (
        2 * sum(len(true & said) for true, said in sets) / sum(len(true) + len(said) for true, said in sets)
    )


def answer_length(model):
    return len(model.generate("The", max_new_tokens=4, temperature=0))


def loss(rows):
    return 0


def wordy(rows):
    return "good"


def of_two(predictions, labels):
    return 0


@pytest.mark.parametrize(
    ("recipe", "table", "function", "own", "built_in"),
    [
        ("classify", "classify", with_sklearn, "own_accuracy", "accuracy"),
        ("classify", "regression", own_rmse, "own_rmse", "rmse"),
        ("classify", "several_labels", own_f1, "own_f1", "micro_f1"),
        ("choice", "choice", with_sklearn, "own_accuracy", "accuracy"),
        ("tag", "tag", own_f1, "own_f1", "f1"),
    ],
)
def test_a_function_of_the_rows_agrees_with_the_built_in_metric(tune, recipe, table, function, own, built_in):
    run = tune(recipe, table, eval__metrics=function, data__test=0.2, train__steps=15)
    for split in ("valid", "test"):
        assert run.metrics[f"{split}/{own}"] == pytest.approx(run.metrics[f"{split}/{built_in}"], rel=1e-4)
        assert run.metrics[f"{split}/{own}"] > 0


@pytest.mark.parametrize(("direction", "choose"), [("lower", min), ("higher", max)])
def test_a_function_chooses_the_best_model(tune, direction, choose):
    keys = {"eval__every": 10, "train__steps": 100, "train__patience": 0}
    run = tune("classify", eval__best_by=mistakes, eval__direction=direction, **keys)
    curve = run.curve("valid/mistakes")
    assert len(set(curve.values())) > 1
    assert curve[run.best_step] == choose(curve.values()) == run.metrics["valid/mistakes"]
    rows = support.read_rows(run.folder / "predictions.jsonl")
    assert mistakes(rows) == curve[run.best_step]
    assert [row["prediction"] for row in rows] == [each["prediction"] for each in run.model.predict(rows)]


def test_a_function_of_the_model_leaves_the_run_as_it_was(tiny):
    plain = support.train(tiny | {"eval.every": 4, "out": "plain"})
    scored = support.train(tiny | {"eval.every": 4, "eval.metrics": [answer_length], "out": "scored"})
    assert scored.metrics["valid/answer_length"] == answer_length(scored.model)
    assert len({(run.folder / "model/model.safetensors").read_bytes() for run in (plain, scored)}) == 1


def test_a_file_names_a_function_on_the_command_line_and_on_two_ranks(base):
    support.write("own.py", "def count(rows):\n    return len(rows)\n")
    keys = {"model": base(), "data": task_rows.file_of("classify"), "data.valid": 0.1, "train.steps": 2}
    keys |= {"eval.metrics": "own.py:count", "out": "run", "parallel.processes": 2}
    ended = support.run("train", "classify", *support.words(keys))
    assert ended.returncode == 0, ended.stderr
    summary = support.read_summary("run")
    assert summary["valid/count"] == sum(
        own["support"] for own in summary["details"]["valid/classes"].values()
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval__best_by": mistakes}, "Set eval.direction"),
        ({"eval__metrics": loss}, "a metric called loss already"),
        ({"eval__metrics": wordy}, "wordy should return a number"),
        ({"eval__metrics": of_two}, r"define it as of_two\(rows\)"),
        ({"eval__metrics": lambda rows: 0}, "with def"),
        ({"eval__direction": "lower"}, "that is not set"),
    ],
)
def test_a_function_that_cannot_serve_is_refused_before_training(tune, keys, message, monkeypatch):
    steps = []
    with pytest.raises(etude.ConfigError, match=message):
        tune("classify", **keys, **support.after_each_step(monkeypatch, steps.append))
    assert not steps


def test_a_language_model_has_no_rows_to_give(tiny):
    with pytest.raises(etude.ConfigError, match=r"Define it as mistakes\(model\)"):
        support.train(tiny | {"eval.metrics": mistakes})


def test_a_fraction_pauses_with_scores_that_leave_the_run_as_it_was(tiny):
    settings = tiny | {"train.steps": 10, "eval.every": 3, "train.patience": 1}
    watched = support.train(settings | {"eval.every": 1, "train.patience": None, "out": "watched"})
    for fraction, step in ((0.35, 4), (0.35, 4), (0.6, 6), (0.7, 7)):
        paused = support.train(settings | {"train.stop_at": fraction, "out": "paused"})
        assert (paused.step, paused.metrics["valid/loss"]) == (step, watched.curve("valid/loss")[step])
    assert f"{paused.metrics['valid/loss']:.3f}" in etude.report(paused, quiet=True).read_text()
    resumed, whole = (support.train(settings | {"out": out}) for out in ("paused", "whole"))
    assert (resumed.metrics, resumed.curve("valid/loss")) == (whole.metrics, whole.curve("valid/loss"))


def test_the_test_data_stays_unseen_until_it_is_asked_for(tiny):
    settings = tiny | {"data.test": 0.2, "out": "later"}
    unseen = support.train(settings | {"eval.test": False})
    assert not any("test" in key for key in (*unseen.metrics, *unseen.verdict.start))
    assert not support.train({}, "later/config.yaml").trained
    at_once = support.train(settings | {"out": "at-once"})
    assert support.train(settings).metrics == at_once.metrics
    assert not support.train(settings).trained


def test_a_finished_run_without_checkpoints_is_not_trained_again_for_its_test(tiny):
    settings = tiny | {"data.test": 0.2, "out": "run"}
    support.train(settings | {"eval.test": False})
    shutil.rmtree("run/checkpoints")
    with pytest.raises(etude.ConfigError, match="checkpoints that it would need are gone"):
        support.train(settings)
    assert support.read_summary("run")["status"] == "finished"
