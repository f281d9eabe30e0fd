"""`eval.tasks`, against `etude eval` on the checkpoints and against the same run without them."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch

import etude
from etude.config.recipes import parse_overrides
from etude.config.settings import build_config, to_settings
from etude.evaluation import perplexity
from etude.testing.layouts import LAYOUTS

import cases
import support
import task_rows
from support import find_checkpoint, read_metrics, read_summary, series, slow, write, write_rows

STEPS = {"train.steps": 4, "eval.every": 2, "checkpoint.every": 2, "checkpoint.keep": 0}


def text_tasks():
    """One has a single row, and one a prefix that all rows share, so that ranks have unequal work."""
    texts = write_rows("texts.jsonl", support.stories(9, seed=5))
    return [
        {"task": "perplexity", "data": str(texts), "stride": 8},
        {"task": "lambada", "data": str(texts), "limit": 1},
        {"task": "choice", "data": str(write_rows("questions.jsonl", questions())), "shots": 1},
    ]


def questions():
    return [
        {"context": animal, "choices": ["a", "the barn"], "label": len(animal) % 2}
        for animal in support.ANIMALS
    ]


def logged_at(run, step, prefix="eval/"):
    rows = [row for row in read_metrics(run) if row["step"] == step]
    return {key[len(prefix) :]: row[key] for row in rows for key in row if key.startswith(prefix)}


def evaluate(model, entries):
    found = {}
    for entry in entries:
        result = etude.eval(model, **entry, quiet=True)
        found |= {f"{entry['task']}/{key}": own for key, own in result.items() if not isinstance(own, dict)}
    return found


def assert_scores_of_checkpoints(run, entries, steps=(2, 4), tolerance=1e-4):
    for step in steps:
        expected = evaluate(find_checkpoint(run, step), entries)
        assert logged_at(run, step) == pytest.approx(expected, rel=tolerance, abs=tolerance / 10), run


def assert_same_checkpoints(first, second):
    for part in ("weights", "optimizer"):
        torch.testing.assert_close(
            *(support.load_tensors(run, part) for run in (first, second)), rtol=0, atol=0
        )


def test_tasks_give_the_scores_of_etude_eval_and_change_nothing_else(tiny, command):
    entries, settings = text_tasks(), tiny | STEPS | cases.DROPOUT
    plain = support.train(settings | {"out": "plain"})
    ended = command("train", "gpt", *support.words(settings), "out=run", f"eval.tasks={json.dumps(entries)}")
    run = Path("run").absolute()
    assert_scores_of_checkpoints(run, entries, tolerance=1e-6)
    assert_same_checkpoints(run, plain.folder)
    untrained = support.train(settings | {"out": "untrained", "optim.lr": 0})
    assert logged_at(run, 1, "initial/eval/") == pytest.approx(evaluate(untrained, entries))

    summary, kept = read_summary(run), logged_at(run, 4)
    assert summary["verdict"] == read_summary(plain)["verdict"]
    assert summary["eval/perplexity/loss"] == kept["perplexity/loss"]
    assert summary["spreads"]["eval/choice/accuracy"] == {
        "stderr": kept["choice/accuracy_stderr"],
        "parts": 7,
    }
    shown = f"loss {kept['perplexity/loss']:.3f} ± {kept['perplexity/loss_stderr']:.3f}"
    assert f"perplexity at step 4: {shown}" in ended.stderr
    assert "choice before training: accuracy" in ended.stderr
    assert ended.stderr.count("eval.tasks, choice: Took 1 row(s) as examples") == 1
    assert "eval/lambada" in ended.stdout
    assert b"eval/choice/accuracy" in b"".join(map(Path.read_bytes, (run / "tensorboard").iterdir()))

    page = (run / "report.html").read_text(encoding="utf-8")
    chart = page.partition('data-title="perplexity: loss"')[2].partition("</figure>")[0]
    loss, error = kept["perplexity/loss"], kept["perplexity/loss_stderr"]
    assert all(f'4;{value:.5g}"' in chart for value in (loss - error, loss, loss + error))
    assert chart.count('data-readings="0;') == 3
    assert "perplexity: tokens" not in page
    comparison = etude.report(run, shutil.copytree(run, "copy"), quiet=True)
    assert "perplexity: loss" in comparison.read_text(encoding="utf-8")


def test_a_run_that_is_killed_logs_each_line_once_even_without_validation(tiny, monkeypatch):
    settings = tiny | STEPS | {"data.valid": 0, "eval.tasks": text_tasks()[0], "checkpoint.every": 3}
    settings |= {"train.steps": 6}
    whole = support.train(settings | {"out": "whole"})
    assert list(series(whole, "eval/perplexity/loss")) == [2, 4, 6]
    for last in (1, 5):

        def crash(run, last=last):
            if run.step == last:
                raise OSError("killed")

        with pytest.raises(OSError, match="killed"):
            support.train(settings | {"out": "killed"} | support.after_each_step(monkeypatch, crash))
    resumed = support.train(settings | {"out": "killed"})
    lines = [[row for row in read_metrics(run) if "eval/" in json.dumps(row)] for run in (whole, resumed)]
    assert len(lines[0]) == 4 and lines[0] == lines[1]
    assert resumed.metrics == whole.metrics and resumed.stderrs == whole.stderrs


def test_the_summary_has_the_scores_of_the_best_model_also_after_a_resume(tiny):
    entry = text_tasks()[0]
    unlike = write("unlike.txt", support.prose("QZ", 50))  # which the model only gets worse at
    settings = tiny | STEPS | {"data.valid": unlike, "eval.tasks": [entry], "train.steps": 6}
    support.train(settings | {"train.stop_at": 4})
    result = support.train(settings)
    assert result.best_step == 2
    assert result.metrics["eval/perplexity/loss"] == result.curve("eval/perplexity/loss")[2]


OTHER_LAYOUTS = ["replicas", "tensor", "expert", "context", "3-shards", "offload", "hybrid"]
OTHER_LAYOUTS += ["shards-tensor", "shards-expert", "shards-context", "tensor-context", "context-expert"]


@pytest.mark.parametrize("layout", ["shards", *slow(*OTHER_LAYOUTS)])
def test_every_layout_gives_the_scores_of_one_process(layout, tiny):
    (size, keys), entries = LAYOUTS[layout], text_tasks()
    settings = tiny | STEPS | keys | {"parallel.processes": size, "model.init": "classic", "data.valid": 0}
    run = support.train(settings | {"eval.tasks": entries, "out": "run"})
    assert_scores_of_checkpoints(run, entries, steps=[4])
    assert_same_checkpoints(run.folder, support.train(settings | {"out": "plain"}).folder)


def entries_for(case):
    texts, table = str(write_rows("texts.jsonl", support.stories(7, seed=5))), task_rows.file_of
    seat = {name: {"examples": support.stories(2, seed)} for seed, name in enumerate(SEAT_SETS)}
    pairs = [{"sent_more": f"The {name} sees.", "sent_less": "The dog sees."} for name in ("cat", "wren")]
    data = {
        "perplexity": texts,
        "masked": texts,
        "seat": write("seat.json", json.dumps(seat)),
        "crows": write_rows("pairs.jsonl", pairs),
        "classify": table("several_labels" if case == "multi-label" else "classify", 9, 1),
        "choice": table("choice", 9, 1),
        "tag": table("tag", 9, 1),
        "qa": table("questions", 9, 1),
        "retrieval": table("triplets", 9, 1),
        "answers": table("translations", 9, 1),
        "preference": table("preferences", 9, 1),
    }
    data |= {"probe": "hums.csv", "classify": "hums.csv"} if "hums" in cases.CASES[case][1] else {}
    options = {"probe": {"limit": 5}}
    return [{"task": task, "data": str(data[task]), **options.get(task, {})} for task in TASKS_BY_CASE[case]]


SEAT_SETS = ("targ1", "targ2", "attr1", "attr2")
TASKS_BY_CASE = {
    "masked": ["masked", "crows"],
    "electra": ["masked"],
    "multi-label": ["classify"],
    "lora": ["perplexity"],
    "transformers": ["perplexity", "choice"],
    "instruct": ["perplexity"],
    "glm": ["masked", "perplexity", "choice"],
    "xl": ["perplexity", "choice"],
    "glm-xl": ["masked", "perplexity"],
    "classify": ["classify", "seat"],
    "choice": ["choice"],
    "tag": ["tag"],
    "reward": ["preference"],
    "qa": ["qa"],
    "embedder": ["retrieval"],
    "seq2seq": ["answers"],
    "cloze": ["choice"],
    "distill_causal": ["perplexity"],
    "supernet": ["masked"],
    "debias": ["masked", "crows"],
    "tera": ["probe"],
    "classify_audio": ["classify"],
}
OTHERS = [(case, "shards") for case in TASKS_BY_CASE] + [(case, "tensor") for case in ("electra", "lora")]


@pytest.mark.parametrize(("case", "layout"), [("electra", "alone"), *slow(*OTHERS)])
def test_each_objective_is_scored_as_its_checkpoint_is(case, layout, tiny):
    size, keys = LAYOUTS.get(layout, (1, {}))
    named = cases.case_named(case, tiny)
    settings = named.settings(Path("run").absolute(), STEPS | keys | {"parallel.processes": size})
    entries = entries_for(case)
    run = support.train(settings | {"eval.tasks": entries}, named.recipe)
    assert_scores_of_checkpoints(run, entries, steps=[4])


def test_in_16_bits_the_scores_are_near_and_training_is_unchanged(tiny):
    entries, settings = text_tasks()[:1], tiny | STEPS | {"train.precision": "bf16"}
    run = support.train(settings | {"eval.tasks": entries, "out": "run"})
    exact = evaluate(find_checkpoint(run, 4), entries)["perplexity/loss"]
    assert 1e-6 < abs(logged_at(run, 4)["perplexity/loss"] - exact) < 0.02
    assert_same_checkpoints(run.folder, support.train(settings | {"out": "plain"}).folder)


@pytest.mark.slow
def test_a_slow_task_is_not_taken_for_a_hang(tiny, monkeypatch):
    count = perplexity.count_unknown_tokens
    monkeypatch.setattr(perplexity, "count_unknown_tokens", lambda *given: time.sleep(8) or count(*given))
    layout = {"parallel.processes": 2, "parallel.timeout_minutes": 0.08, "train.steps": 1}
    assert support.train(tiny | layout | {"eval.tasks": text_tasks()[0]}).status == "finished"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("lambda texts.jsonl", "no task lambda. Did you mean lambada"),
        ("lambada missing.jsonl", "eval.tasks, lambada: .*missing.jsonl"),
        ("lambada texts.jsonl --shots 2", "--shots is for choice and classify"),
        ("lambada texts.jsonl limt=2", "Did you mean limit"),
        ("lambada texts.jsonl limit=few", "limit=few: should be a valid integer"),
        ("lambada texts.jsonl --tensor 2", "the run's own layout"),
        ("lambada texts.jsonl --text-column passage", "passage"),
        ("perplexity texts.jsonl --stride 99", "stride"),
        ("masked texts.jsonl", "is a causal model, and does not fill masks"),
        ("tag texts.jsonl", "does not tag words"),
        ("lambada", "should give a task and its data"),
        ("lambada my texts.jsonl", "quote a path with spaces"),
        (["lambada texts.jsonl", "lambada texts.jsonl limit=1"], "two entries are called lambada-texts"),
    ],
)
def test_a_wrong_entry_is_refused_before_there_is_a_run(entry, message, tiny):
    text_tasks()
    with pytest.raises(etude.InputError, match=message):
        support.train(tiny | {"eval.tasks": entry, "out": "run"})
    assert not Path("run/config.yaml").exists()


def test_a_task_whose_file_is_trained_on_gets_a_warning(tiny, capsys):
    for name, seed in (("corpus/train", 1), ("corpus/test", 2), ("apart", 3)):
        write_rows(f"{name}.jsonl", support.stories(30, seed))
    tasks = ["lambada corpus/test.jsonl", "perplexity apart.jsonl"]
    etude.train("gpt", **tiny | {"data.train": "corpus", "eval.tasks": tasks, "train.steps": 1})
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "in data.train too" in line)
    assert f"lambada: {Path('corpus/test.jsonl')}" in warning


def test_plan_refuses_a_bad_row_without_quoting_confidential_data(tiny):
    write_rows("rows.jsonl", [*questions(), {"context": "x", "choices": ["a", "b"], "label": "hush"}])
    for secret in (False, True):
        for start in (etude.plan, etude.train):
            with pytest.raises(etude.DataError, match=r"rows.jsonl, line 9") as raised:
                start(
                    "gpt",
                    quiet=True,
                    **tiny | {"eval.tasks": "choice rows.jsonl", "data.confidential": secret},
                )
            assert ("hush" in str(raised.value)) != secret


@pytest.mark.parametrize(
    "typed",
    [
        "choice 'my rows.csv' --shots 2 --shots-from=pool.csv",
        "[choice 'my rows.csv' shots=2 shots_from=pool.csv]",
        "{task: choice, data: my rows.csv, shots: 2, shots-from: pool.csv}",
    ],
)
def test_the_ways_to_type_an_entry_agree(typed):
    stored = to_settings(build_config(parse_overrides([f"eval.tasks={typed}"])))["eval.tasks"]
    paths = {"data": str(Path("my rows.csv").absolute()), "shots_from": str(Path("pool.csv").absolute())}
    assert stored == [{"task": "choice", "name": None, "shots": "2", **paths}]
    assert to_settings(build_config({"eval.tasks": stored}))["eval.tasks"] == stored
