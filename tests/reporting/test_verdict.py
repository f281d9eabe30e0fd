"""The verdict on a finished run, and the scores that it rests on."""

import json
import math
import os
import random
import re
import shutil
import signal
from collections import Counter
from dataclasses import asdict
from html import unescape
from pathlib import Path
from statistics import fmean

import pytest

import etude
from etude.extend import Callback, Causal, EvalResult, Metric

import cases
import support
import task_rows
from support import ROOT, read_summary, series, train, words, write, write_rows

FIXTURES = ROOT / "tests" / "fixtures"
LEARNS = {"train.steps": 30, "model.layers": 1}


def report_of(run):
    return unescape(Path(run, "report.html").read_text(encoding="utf-8"))


def troubles_of(run):
    """The titles of the findings that are no notes. The summary and the report must tell the same."""
    findings = read_summary(run)["verdict"]["findings"]
    for each in findings:
        assert f"<h3>{each['title']}</h3>\n<p>{each['evidence']}</p>" in report_of(run)
    titles = [each["title"] for each in findings if each["level"] != "note"]
    assert not titles or "looks wrong" not in report_of(run)
    return titles


def noise(count, seed=0):
    """Text that can be memorised, and not predicted."""
    draw = random.Random(seed)
    return [" ".join(draw.choices(support.ANIMALS + support.PLACES, k=10)) for _ in range(count)]


@pytest.fixture
def mixture(tiny, stories):
    small = write_rows("small.jsonl", noise(8))
    sources = [{"path": str(stories), "weight": 1}, {"path": str(small), "weight": 1}]
    return tiny | {"data.train": sources, "data.valid": 0.2, "model.layers": 1}


# Scores beside the start's and the baseline's


def test_a_healthy_run_shows_its_start_and_baseline_everywhere(tiny, command):
    ended = command("train", "gpt", *words(tiny | LEARNS | {"data.test": 0.1, "out": "run"}))
    summary = read_summary("run")
    verdict = summary["verdict"]
    assert troubles_of("run") == [] and verdict["beat_start"] and verdict["beat_baseline"]
    assert verdict["start"]["valid/loss"] == series("run", "initial/loss")[1]
    assert verdict["start"]["test/loss"] == pytest.approx(math.log(320))  # a head of zeros
    rows = [line.split()[:4] for line in ended.stdout.splitlines()]
    for key in ("valid/loss", "test/loss"):
        values = verdict["baseline"][key], verdict["start"][key], summary[key]
        assert ["loss", *(f"{value:.3f}" for value in values)] in rows
        assert all(f"<td>{value:#.4g}" in report_of("run") for value in values)
    assert "Warning" not in ended.stdout + ended.stderr


def test_the_baseline_of_a_language_model_is_the_tokens_entropy(tiny, stories):
    """Scored on the text that it was counted from, a unigram model's loss is the entropy."""
    run = train(tiny | {"train.steps": 1})
    tokens = support.write_store("tokens", [[1] * 500 + [2] * 300 + [3] * 200] * 20, 320).prefix
    other = support.write_store("other", [[1] * 50 + [2] * 30 + [3] * 20] * 2, 320).prefix
    data = {"data.train": tokens, "data.valid": other, "tokenizer.pretrained": run.folder}
    run = train(tiny | data | {"tokenizer.vocab_size": None, "train.steps": 1})
    entropy = -sum(share * math.log(share) for share in (0.5, 0.3, 0.2))
    assert read_summary(run)["verdict"]["baseline"]["valid/loss"] == pytest.approx(entropy, abs=1e-3)


def test_a_loss_no_better_than_a_uniform_guess(tiny, command):
    ended = command("train", "gpt", *words(tiny | {"optim.lr": 0, "train.steps": 2, "out": "run"}))
    assert "Nothing beat the start" in ended.stdout and "by their frequency gives" in ended.stdout
    assert troubles_of("run") == ["Validation did not improve"]


def test_a_run_that_beats_its_start_but_not_the_baseline(tiny):
    run = train(tiny | {"train.steps": 2})
    assert "looks wrong" not in report_of(run)
    assert troubles_of(run) == ["No better than a trivial baseline"]
    assert (run.verdict.beat_start, run.verdict.beat_baseline) == (True, False)
    assert "No better than a trivial baseline" in repr(run)


def test_tuning_a_good_classifier_on_wrong_labels(tune, command):
    good = tune("classify", model="gpt", train__steps=100)
    assert good.metrics["valid/macro_f1"] > 0.9
    valid = task_rows.file_of("classify", 60, seed=1)
    wrong = {"pet": "bird", "bird": "wild", "wild": "pet"}
    rows = write_rows("wrong.jsonl", [row | {"label": wrong[row["label"]]} for row in task_rows.classify()])
    settings = {"model.pretrained": good.folder, "data.train": rows, "data.valid": valid, "out": "run"}
    ended = command("train", "classify", *words(settings), "optim.lr=3e-3", "train.steps=30", "eval.every=15")
    before, after = series("run", "initial/macro_f1")[1], read_summary("run")["valid/macro_f1"]
    told = " ".join(ended.stdout.split())
    assert before > 0.9 > after and "best one" not in told
    scores = re.search(r"Nothing beat the start: .*? macro F1 is (\S+), and it was (\S+) before", told)
    assert list(map(float, scores.groups())) == pytest.approx([after, before], abs=1e-3)
    assert troubles_of("run")[0] == "Training made the model worse"


def test_a_tagger_that_finds_nothing_has_its_zeros_in_the_report(tune):
    rows = [
        {"tokens": ["the"] * 30, "tags": ["B-X" if at == n % 30 else "O" for at in range(30)]}
        for n in range(60)
    ]
    rows = [
        row | {"tokens": [*row["tokens"], str(n)], "tags": [*row["tags"], "O"]} for n, row in enumerate(rows)
    ]
    run = tune("tag", write_rows("tags.jsonl", rows), train__steps=15)
    assert run.metrics["valid/f1"] == run.metrics["valid/recall"] == 0
    assert "looks wrong" not in report_of(run) and "<tr><th>recall</th>" in report_of(run)
    assert troubles_of(run) and "found none" in run.verdict.findings[0].evidence


def test_a_discriminator_that_is_no_better_than_chance(tiny):
    run = train(tiny | {"optim.lr": 0, "train.steps": 2, "objective.uniform_generator": True}, "electra")
    assert "looks wrong" not in report_of(run) and "discriminator AUC is 0." in report_of(run)
    assert run.verdict.beat_baseline is False


def test_without_validation_the_test_or_the_training_loss_decides(tiny):
    still = tiny | {"data.valid": 0, "optim.lr": 0}
    assert troubles_of(train(still | {"data.test": 0.1})) == ["The test score did not improve"]
    assert troubles_of(train(still)) == ["The training loss did not fall"]
    learned = train(tiny | LEARNS | {"data.valid": 0})
    assert troubles_of(learned) == [] and learned.verdict.findings[0].title == "No data was held out"


@pytest.mark.parametrize("steps", [10, 60])
def test_a_model_that_is_ruined_without_validation_is_a_problem(trained, stories, steps):
    ruinous = {"model.pretrained": trained(), "data.train": stories, "data.valid": 0, "optim.lr": 3}
    verdict = train(ruinous | {"train.steps": steps, "train.batch_size": 4}, "finetune").verdict
    assert (verdict.findings[0].level, verdict.findings[0].title) == ("problem", "The loss diverged")


def test_a_branch_is_judged_against_its_parent(trained):
    parent = support.find_checkpoint(trained())
    harsh = {"optim.schedule": "constant", "optim.lr": 0.3, "log.every": 2}
    branch = train({"train.branch_from": parent, "train.steps": 82} | harsh)
    assert branch.verdict.start["valid/loss"] == pytest.approx(trained().curve("valid/loss")[80])
    assert (branch.verdict.start_step, troubles_of(branch)[0]) == (80, "Training made the model worse")


def test_a_last_phase_that_undoes_the_first(tiny):
    harsh = {"optim.lr": 0.1, "optim.schedule": "constant", "data.restart": True}
    phases = [{"train.steps": 50}, {"train.steps": 1} | harsh]
    run = train(tiny | {"model.layers": 1, "phases": phases})
    assert run.verdict.last_phase_start["valid/loss"] == run.curve("valid/loss")[50]
    assert run.verdict.epochs == pytest.approx(51 * run.curve("train/epoch")[1])
    assert troubles_of(run) == ["The last phase made the model worse"]


@pytest.mark.slow
def test_phases_with_other_losses_are_not_compared(tiny):
    phases = [
        {"train.steps": 20, "objective.ahead_weight": 0},
        {"train.steps": 20, "objective.ahead_weight": 9},
    ]
    run = train(tiny | {"model.layers": 1, "objective.name": cases.LOOK_AHEAD, "phases": phases})
    assert run.metrics["valid/loss"] > run.curve("initial/loss")[1]
    assert (run.verdict.start_step, run.verdict.beat_start, troubles_of(run)) == (20, True, [])


def test_pauses_change_neither_the_verdict_nor_the_means(mixture):
    settings = mixture | {"data.test": 0.15, "log.every": 5, "eval.every": 4, "train.steps": 10}
    whole = train(settings | {"out": "whole"})
    for stop in (3, 7):
        train(settings | {"out": "paused", "train.stop_at": stop})
    paused = train(settings | {"out": "paused"})
    support.assert_same_bytes(paused, whole)
    assert read_summary(paused) == read_summary(whole) and paused.verdict == whole.verdict
    assert train(settings | {"out": "paused"}).verdict == whole.verdict  # as read from the summary
    assert whole.verdict.start["test/loss"] and whole.verdict.baseline["test/small/loss"]


class Killed(Callback):
    """Kills its process after step 7, while the file `armed` exists."""

    def after_step(self, run, metrics):
        if run.step == 7 and Path("armed").exists():
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_kill_changes_neither_the_verdict_nor_the_means(mixture):
    """The checkpoint of step 3 or 6 falls between two logged lines, and so holds sums that are yet to log."""
    settings = mixture | {"data.test": 0.15, "log.every": 5, "eval.every": 4, "train.steps": 12}
    settings |= {"checkpoint.every": 3, "callbacks": [{"name": f"{__file__}:Killed"}]}
    whole, armed = train(settings | {"out": "whole"}), write("armed", "")
    typed = {key: json.dumps(value) if isinstance(value, list) else value for key, value in settings.items()}
    assert support.run("train", "gpt", *words(typed), "out=killed").returncode == -signal.SIGKILL
    assert support.checkpoint_steps("killed")
    armed.unlink()
    resumed = train(settings | {"out": "killed"})
    assert read_summary(resumed) == read_summary(whole)
    assert resumed.curve("train/loss") == whole.curve("train/loss")
    assert troubles_of(resumed) == troubles_of(whole) and whole.verdict.start["test/loss"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"parallel.shard": True}, {"parallel.tensor": 2}], ids=str)
def test_the_verdict_is_the_same_in_two_processes(mixture, layout):
    settings = mixture | {"data.test": 0.15, "train.steps": 4}
    one = train(settings | {"out": "one"}).verdict
    support.train_distributed(2, [("gpt", settings | layout | {"out": "two"})])
    two = read_summary("two")["verdict"]
    assert two["baseline"] == pytest.approx(one.baseline, rel=1e-5)
    assert two["start"] == pytest.approx(one.start, rel=1e-5)
    assert [each["title"] for each in two["findings"]] == [each.title for each in one.findings]


# As the report's guide lists them, and an objective of a user's.
WITHOUT_BASELINE = ("grpo", "embedder", "seq2seq", "transcribe", "debias", "supernet-taught", "examples")


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CASES)
def test_every_metric_has_a_direction_and_every_task_a_baseline(tiny, name):
    recipe, own = cases.CASES[name]
    run = train(cases.runnable(tiny | cases.COMMON | own | {"train.steps": 2}), recipe)
    verdict = run.verdict
    if name not in ("TwoNetworks", "CarriedState", "SeveralPasses"):  # which are a user's, and declare none
        assert {key.partition("/")[2] for key in run.metrics} == verdict.directions.keys()
        assert bool(verdict.baseline) == (not name.startswith(WITHOUT_BASELINE))
    assert f"test/{verdict.metric}" in verdict.start


# What a run reads


def test_a_run_says_what_share_of_its_data_it_reads(tiny, command):
    tokens = etude.prepare("gpt", quiet=True, **tiny)["train"]["stories"]["tokens"]
    share = 3 * 8 / math.ceil(tokens / 16)
    ended = command("train", "gpt", *words(tiny | {"train.steps": 3, "out": "run"}))
    said = f"read {share:.1%} of the training data"
    assert said in ended.stderr.partition("before training")[0]
    assert said in ended.stdout and said in report_of("run") and "train.epochs=1" in ended.stdout
    assert read_summary("run")["verdict"]["data_read"] == pytest.approx(share)


def test_a_small_source_that_is_overfitted_is_named(mixture, command):
    settings = mixture | {"train.steps": 60, "eval.every": 10, "optim.weight_decay": 0, "model.dropout": 0}
    settings["data.train"] = json.dumps(settings["data.train"])
    ended = command("train", "gpt", *words(settings | {"out": "run"}))
    assert "Overfitting on small" in ended.stdout and "small will be read" in ended.stderr
    assert "Overfitting on small" in troubles_of("run")
    sizes = etude.prepare("gpt", quiet=True, **mixture)["train"]
    for name, source in read_summary("run")["verdict"]["sources"].items():
        epochs = 60 * 8 / 2 / math.ceil(sizes[name]["tokens"] / 16)
        assert source["epochs"] == pytest.approx(epochs) == series("run", f"train/{name}/epoch")[60]


def test_a_source_that_is_overfitted_is_named_though_no_weight_repeats_it(tiny):
    """Its held-out text is unlike its training text, and too short to move the mixture's loss."""
    for split, size, few in (("train", 30, noise(8)), ("valid", 80, ["QZX JVK"])):
        write_rows(f"{split}/large.jsonl", support.stories(size, seed=size))
        write_rows(f"{split}/small.jsonl", few)
    data = {f"data.{split}": [f"{split}/large.jsonl", f"{split}/small.jsonl"] for split in ("train", "valid")}
    run = train(tiny | data | {"model.layers": 1, "train.steps": 40, "eval.every": 10})
    assert run.best_step == 40 and run.verdict.epochs > 1
    assert "Overfitting on small" in troubles_of(run)


@pytest.mark.parametrize("recipe", ["gpt", *support.slow("xl", "glm")])
def test_validation_is_weighted_as_training_is(mixture, recipe):
    mixture["data.train"][0]["weight"] = 3
    run = train(mixture, recipe)
    mixed = 0.75 * run.metrics["valid/stories/loss"] + 0.25 * run.metrics["valid/small/loss"]
    assert run.metrics["valid/loss"] == pytest.approx(mixed, rel=0.02 if recipe == "glm" else 1e-9)
    assert run.verdict.sources["small"].epochs > 3 * run.verdict.sources["stories"].epochs


def test_validation_files_count_by_weights_of_their_own(tiny):
    files = {"a": (support.stories(20, seed=1), 1), "b": (noise(3), 4)}
    valid = [{"path": write_rows(f"{name}.jsonl", rows), "weight": w} for name, (rows, w) in files.items()]
    metrics = train(tiny | {"data.valid": valid}).metrics
    assert metrics["valid/loss"] == pytest.approx(
        0.2 * metrics["valid/a/loss"] + 0.8 * metrics["valid/b/loss"]
    )


def test_a_run_that_began_without_source_weights_goes_on_without(mixture, monkeypatch):
    """Or its later scores would not compare with its best so far."""
    with monkeypatch.context() as patch:
        patch.setattr("etude.training.state.asdict", lambda value: without_weights(asdict(value)))
        train(mixture | {"out": "run", "train.stop_at": 2})
    metrics, sizes = (
        train(mixture | {"out": "run"}).metrics,
        etude.prepare("gpt", quiet=True, **mixture)["valid"],
    )
    pooled = fmean(
        [metrics[f"valid/{name}/loss"] for name in sizes], [own["tokens"] for own in sizes.values()]
    )
    assert metrics["valid/loss"] == pytest.approx(pooled)


def without_weights(progress):
    return {name: value for name, value in progress.items() if name != "weighs_sources"}


# Training metrics


def test_training_metrics_are_means_since_the_last_line(tiny):
    each, few = (train(tiny | {"log.every": every, "out": f"run-{every}"}) for every in (1, 3))
    for key in ("train/loss", "train/bits_per_byte", "train/grad_norm"):
        values = list(series(each, key).values())
        means = {3: fmean(values[:3]), 6: fmean(values[3:6]), 8: fmean(values[6:])}
        assert series(few, key) == pytest.approx(means)


def test_a_mean_leaves_out_skipped_and_undone_steps(tiny):
    poisoned = {"objective.name": "toy_objectives:Poisoned", "objective.bad_steps": [3]}
    each, few = (
        series(train(tiny | poisoned | {"log.every": n, "out": f"p{n}"}), "train/loss") for n in (1, 8)
    )
    assert few == {3: None, 8: pytest.approx(fmean(filter(None, each.values())))}
    spiking = {"objective.name": "toy_objectives:Spiking", "objective.bad_passages": [45], "train.steps": 10}
    spiking |= {"train.rollback.ratio": 2, "train.rollback.steps": 1, "checkpoint.every": 4}
    each, few = (train(tiny | spiking | {"log.every": n, "out": f"s{n}"}) for n in (1, 10))
    assert series(few, "train/skipped_examples")[10] > 0
    assert series(few, "train/loss") == {10: pytest.approx(fmean(series(each, "train/loss").values()))}


# Directions


class Scripted(Causal):
    """Gives each validation the next of `values`, under the name that is to choose the best model."""

    class Options(Causal.Options):
        values: tuple[str, ...] = ("0.5", "0.4", "0.1", "0.9")  # the first is from before training

    def examine(self):
        self.calls = getattr(self, "calls", 0) + 1
        return EvalResult({self.setup.config.eval.best_by: float(self.options.values[self.calls - 1])})


class Declared(Scripted):
    declared_metrics = (Metric("misses", "lower"), Metric("odd_accuracy", "lower"), Metric("evenness", 0.45))


def scripted(tiny, kind, metric, **options):
    settings = {"objective.name": kind, "eval.best_by": metric, "train.steps": 3, "eval.every": 1}
    return train(tiny | settings | {f"objective.{name}": value for name, value in options.items()})


@pytest.mark.parametrize(
    ("kind", "metric", "best"),
    [
        (Scripted, "error_rate", 2),
        (Scripted, "next_token_accuracy", 3),
        (Declared, "misses", 2),
        (Declared, "odd_accuracy", 2),
        (Declared, "evenness", 1),
    ],
)
def test_the_best_model_follows_the_metrics_direction(tiny, kind, metric, best):
    run = scripted(tiny, kind, metric)
    assert run.best_step == best and "Training made the model worse" not in report_of(run)


@pytest.mark.parametrize("metric", ["misses", "neg_loss", "inaccuracy"])
def test_an_unknown_direction_is_refused_before_training(tiny, metric):
    with pytest.raises(etude.ConfigError, match=f'declared_metrics.*"{metric}", "lower"'):
        scripted(tiny | {"out": "run"}, Scripted, metric)
    assert not series("run", "train/loss")


def test_a_score_that_is_not_a_number_is_never_the_best(tiny):
    assert scripted(tiny, Scripted, "accuracy", values=["0", "nan", "0.2", "0.1"]).best_step == 2
    scripted(tiny | {"train.stop_at": 1}, Scripted, "accuracy", values=["nan"] * 4)
    never = scripted(tiny, Scripted, "accuracy", values=["nan"] * 4)
    assert never.best_step == 3 and "The deciding metric is not a number" in troubles_of(never)


@pytest.mark.slow
def test_runs_are_ranked_by_a_declared_direction(tiny):
    for name, value in {"a": "0.3", "b": "0.2"}.items():
        scripted(tiny | {"out": f"runs/{name}"}, Declared, "misses", values=[value] * 4)
    chart = (
        etude.report(quiet=True).read_text(encoding="utf-8").partition('data-title="validation misses"')[2]
    )
    assert "lower is better" in chart[:200] and chart.index("0.2000") < chart.index("0.3000")


def test_debiasing_by_seat_keeps_the_least_biased_model(trained, stories):
    sets = {
        "targ1": ["cat", "dog"],
        "targ2": ["heron", "wren"],
        "attr1": ["river", "barn"],
        "attr2": ["forest", "meadow"],
    }
    seat = write(
        "seat.json", json.dumps({k: {"examples": [f"The {w}." for w in own]} for k, own in sets.items()})
    )
    settings = {"model.pretrained": trained().folder, "data.train": stories, "objective.seat": seat}
    settings |= {"eval.best_by": "seat_mean_size", "eval.every": 1, "train.steps": 4, "optim.lr": 3e-3}
    run = train(settings | task_rows.word_lists() | {"train.device": "cpu"}, "debias")
    sizes = run.curve("valid/seat_mean_size")
    assert run.metrics["valid/seat_mean_size"] == min(sizes.values()) < max(sizes.values())


# The report


def test_a_run_from_an_earlier_release_is_judged_against_its_start():
    run = shutil.copytree(FIXTURES / "0.3.0" / "classify", Path("old"))
    summary = read_summary(run) | {"valid/macro_f1": 0.0}
    write(run / "summary.json", json.dumps(summary))
    etude.report(run, quiet=True)
    assert "Training made the model worse" in report_of(run) and "found none" in report_of(run)


def test_pages_name_no_absolute_path(tiny, trained, tmp_path, monkeypatch):
    secret = tmp_path / "top secret"
    base = shutil.copytree(trained().folder / "model", secret / "base")
    held_out = write_rows(secret / "our data" / "held out.jsonl", support.stories(9, seed=1))
    write_rows(secret / "our data" / "rest.jsonl", support.stories(30))
    callback = write(
        secret / "watch.py",
        "from etude.extend import Callback\n"
        "class Watch(Callback):\n"
        "    note: str = ''\n"
        "    def after_step(self, run, metrics):\n"
        "        run.warn(f'see {run.folder.absolute()}/notes.txt, and /srv/private/notes.txt.')\n",
    )
    settings = {"model.pretrained": base, "data.train": held_out.parent, "data.valid": held_out}
    settings |= {"callbacks": [{"name": f"{callback}:Watch", "note": f"from {secret}/plan.txt"}]}
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    quick = {"train.steps": 2, "train.batch_size": 2, "train.device": "cpu"}
    first = train(settings | quick | {"out": secret / "runs/a"}, "finetune")
    train(tiny | {"out": secret / "runs/b", "train.stop_at": 1})
    write(shutil.copytree(first.folder, secret / "runs/broken") / "summary.json", "{")
    pages = [first.report, secret / "runs/b/report.html", etude.report(secret / "runs", quiet=True)]
    texts = [unescape(page.read_text(encoding="utf-8")) for page in pages]
    found = Counter(
        part for text in texts for part in (tmp_path.parent.name, "secret", "/srv") if part in text
    )
    assert not found
    assert "held out.jsonl is in data.train" in texts[0] and "see notes.txt" in texts[0]
    assert "model.pretrained=base" in texts[0] and "broken is left out" in texts[2]
