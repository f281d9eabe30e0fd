"""report.html and `etude report`: what the page says, and when it is written."""

import json
import math
import re
import shutil
import time
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import etude
from etude.config.settings import FIELDS
from etude.objectives.pretrain.causal import Causal
from etude.reporting.html import results, run_page
from etude.reporting.stored_run import MetricsLog, StoredRun
from etude.reporting.tensorboard import Pictures, TensorBoard
from etude.reporting.verdict import diagnose
from etude.runs.record import FORMAT
from etude.utils.files import is_sealed

import cases
import support
import task_rows
from support import train, words, write

RUN = {"out": "run"}


def page_of(run):
    path = Path(run) if Path(run).is_file() else Path(run, "report.html")
    return path.read_text(encoding="utf-8")


def text_of(run, section=None):
    page = page_of(run).partition("<main>")[2].partition("</main>")[0]
    if section:
        page = page.partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return " ".join(unescape(re.sub("<[^>]+>", " ", page)).split())


def charts_of(run):
    """The points of each line in the first view, by the chart's title and the line's name."""
    charts = {}
    for title, body in re.findall(
        '(?s)<figure class="chart[^>]*data-title="(.*?)">(.*?)</svg>', page_of(run)
    ):
        lines = re.findall('class="trace ([^"]*)" data-name="(.*?)" data-readings="(.*?)"', body)
        charts[title] = {
            name: {float(x): float(y) for x, y in re.findall("([^|;]+);([^|]+)", readings)}
            for style, name, readings in lines
            if "trend" not in style
        }
    return charts


def findings_of(run):
    """They must be on the page too, and name only real keys."""
    found = {each.title: each for each in diagnose(StoredRun.read(Path(run)))}
    for each in found.values():
        assert f"{each.title} {each.evidence}" in text_of(run, "findings")
        assert set(re.findall(r"`([\w.]+\.\w+)", each.remedy)) <= FIELDS.keys()
    return found


def troubles_of(run):
    return [title for title, each in findings_of(run).items() if each.level != "note"]


def copy_of(run, name="copy", summary=True):
    unneeded = shutil.ignore_patterns("checkpoints", "model", *["summary.json"] * (not summary))
    return shutil.copytree(run, Path(name).absolute(), ignore=unneeded)


def log_rows(run, rows):
    write(Path(run, "metrics.jsonl"), "".join(json.dumps(row) + "\n" for row in rows))


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    write(path, text.replace(old, new))


# What a page holds


def test_a_healthy_run_has_its_curves_config_and_versions_and_no_troubles(trained):
    run = trained()
    charts, text = charts_of(run), text_of(run)
    for title, line, key in [
        ("loss", "training", "train/loss"),
        ("learning rate", "", "train/lr"),
        ("gradient norm", "", "train/grad_norm"),
    ]:
        assert charts[title][line] == pytest.approx(run.curve(key), rel=1e-4)
    before = run.curve("initial/loss")[1]
    assert charts["loss"]["validation"] == pytest.approx({0: before, **run.curve("valid/loss")}, rel=1e-4)
    for fact in ("finished at step 80", "model.kv_heads=2", f"etude {etude.__version__}", "backward"):
        assert fact in text
    assert troubles_of(run) == [] and "Nothing in the curves looks wrong" in text
    assert is_sealed(run.report) and not re.search("https?:", page_of(run))


def test_a_users_objective_and_callback_get_their_curves_and_are_not_run_again(tiny):
    objective = shutil.copy(cases.EXAMPLES / "look_ahead.py", "mine.py")
    callback = write(
        "watch.py",
        "from etude.extend import Callback\n"
        "class Watch(Callback):\n"
        "    def after_step(self, run, metrics):\n"
        "        run.log(doubled=2 * run.step)\n",
    )
    run = train(tiny | RUN | {"objective.name": f"{objective}:LookAhead", "callbacks": f"{callback}:Watch"})
    for path in (objective, callback, run.report):
        Path(path).unlink()
    ended = support.run("report", "run", launcher=("-X", "importtime"))
    assert (ended.returncode, ended.stdout.strip()) == (0, str(Path("run/report.html")))
    assert "jinja2" in ended.stderr and "torch" not in ended.stderr
    charts = charts_of(run)
    for term in ("next", "ahead"):
        assert charts[f"{term} loss"]["training"] == pytest.approx(run.curve(f"train/{term}_loss"), rel=1e-4)
    assert charts["doubled"][""] == {step: 2 * step for step in range(1, 9)}


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CASES)
def test_every_objective_has_a_curve_for_each_loss_and_no_false_alarm(tiny, name):
    recipe, own = cases.CASES[name]
    run = train(cases.runnable(tiny | cases.COMMON | own | {"train.steps": 40}), recipe)
    logged = {key for row in support.read_metrics(run) for key in row if re.fullmatch(r"train/\w*loss", key)}
    assert {key[6:].replace("_", " ") for key in logged} <= set(map(str.lower, charts_of(run)))
    assert not [title for title in troubles_of(run) if re.search("diverged|spiked|skipped", title)]


def test_experts_show_their_load(tiny):
    run = train(tiny | {"model.experts": 4, "model.expert_capacity": 0.5, "train.steps": 3})
    charts = charts_of(run)
    (loads,) = (lines for title, lines in charts.items() if title.startswith("expert load"))
    assert loads["busiest"] == pytest.approx(run.curve("train/expert_load_max"), rel=1e-4)
    assert charts["share of choices dropped"][""] == pytest.approx(
        run.curve("train/expert_dropped"), rel=1e-4
    )


def test_details_of_any_shape_are_shown_but_not_of_confidential_data(trained):
    run = copy_of(trained(), summary=False)
    details = {
        "confusion": "Zanzibar",
        "grid": [[1, 2.5], [3, 4]],
        "rows": {"Tanga": {"size": 7}},
        "samples": [1],
    }
    write(run / "details.jsonl", json.dumps({"step": 80} | {f"valid/{k}": v for k, v in details.items()}))
    shown = text_of(etude.report(run, quiet=True), "exhibits")
    assert "Zanzibar" in shown and "0 1 2.5 1 3 4" in shown and "Tanga 7" in shown
    edit(run / "config.yaml", "confidential: false", "confidential: true")
    assert not re.search("Zanzibar|Tanga", page_of(etude.report(run, quiet=True)))


def test_metrics_and_pictures_of_any_name_are_shown(trained):
    run, names = copy_of(trained(), summary=False), ("loss", "expert_loss", "aux/loss")
    log_rows(run, [{"step": 1} | {f"{split}/{name}": 2 for name in names} for split in ("train", "valid")])
    pictures = Pictures(run / "pictures", TensorBoard(run / "tensorboard"))
    pictures.log_pictures(1, {"valid/layer-1/all heads": {"": np.eye(2)}})
    assert list(charts_of(etude.report(run, quiet=True))) == ["loss", "expert loss", "aux/loss"]
    assert text_of(run, "exhibits").endswith("layer 1 all heads, step 1")


def test_many_classes_give_their_worst_confusions(trained):
    run, counts = copy_of(trained(), summary=False), np.eye(40, dtype=int)
    counts[3, 31], counts[8, 2] = 5, 9
    confusion = {"labels": [f"c{n}" for n in range(40)], "counts": counts.tolist()}
    write(run / "details.jsonl", json.dumps({"step": 80, "valid/confusion": confusion}))
    assert text_of(etude.report(run, quiet=True), "exhibits").endswith("rows c8 c2 9 c3 c31 5")


def test_the_time_adds_up_to_what_was_logged(trained):
    run = copy_of(trained())
    each = {"time/step": 1.0, "time/data": 0.1, "time/forward": 0.2, "time/backward": 0.5}
    lines = [{"step": step, "train/loss": 1, "speed/tokens_per_second": 9} | each for step in (10, 20, 25)]
    log_rows(run, [*lines[:2], lines[2] | {"time/validation": 1.0}])
    events = [{"event": "started", "time": 100}, {"event": "finished", "time": 150, "step": 25}]
    write(run / "etude-history.jsonl", "".join(json.dumps(event) + "\n" for event in events))
    assert (
        "50.0 s in all reading data 5% 2.5 s forward 10% 5.0 s backward 25% 12.5 s "
        "rest of the step 10% 5.0 s validation 10% 5.0 s other 40% 20.0 s"
    ) in text_of(etude.report(run, quiet=True), "time")


# Findings


def test_overfitting(tiny):
    noise = np.random.default_rng(0).choice(support.ANIMALS + support.VERBS, (8, 12))
    data = {"data.train": support.write_rows("noise.jsonl", map(" ".join, noise)), "data.valid": 0.3}
    loose = {"train.steps": 32, "eval.every": 8, "model.dropout": 0, "optim.weight_decay": 0}
    run = train(tiny | data | loose)
    assert troubles_of(run) == ["Overfitting"]
    evidence = findings_of(run)["Overfitting"].evidence
    assert (
        f"lowest at step {run.best_step}," in evidence
        and f"kept is the one from step {run.best_step}" in evidence
    )
    # With one validation there is no rise to see, but there is the gap.
    log_rows(run, [row for row in support.read_metrics(run) if "valid/loss" not in row or row["step"] == 32])
    assert "far better than data that it has not seen" in text_of(etude.report(run, quiet=True))


def test_a_run_that_diverges_says_so_though_it_raised(tiny):
    with pytest.raises(etude.DivergedError):
        train(tiny | RUN | {"optim.lr": 1e30, "optim.name": "adamw", "train.max_skipped_steps": 3})
    assert troubles_of("run") == ["The run diverged", "3 steps skipped"]


def test_a_loss_that_blows_up_and_stays_finite(tiny):
    run = train(tiny | {"optim.lr": 3, "optim.name": "adamw", "train.steps": 12})
    assert troubles_of(run) == ["The loss diverged"]


def test_a_failure_that_is_no_divergence(tiny):
    with pytest.raises(etude.ConfigError):
        train(tiny | RUN | {"eval.best_by": "nothing"})
    assert troubles_of("run") == ["The run failed"]


def test_a_spike_that_passes_and_skipped_steps(tiny, monkeypatch):
    forward, factors = Causal.forward, iter([1] * 3 + [math.nan] + [1] * 20 + [3] + [1] * 5)

    def shaken(objective, *arguments):
        output = forward(objective, *arguments)
        return output._replace(
            terms={"loss": output.terms["loss"] * (next(factors) if objective.training else 1)}
        )

    monkeypatch.setattr(Causal, "forward", shaken)
    found = findings_of(run := train(tiny | {"train.steps": 30}))
    assert troubles_of(run) == ["The loss spiked", "1 step skipped"]
    assert (
        "At step 25 " in found["The loss spiked"].evidence
        and "at step 4," in found["1 step skipped"].evidence
    )
    assert 4 not in charts_of(run)["loss"]["training"]


@pytest.mark.slow
def test_a_rollback(tiny):
    spiking = {"objective.name": "toy_objectives:Spiking", "objective.bad_passages": [45], "train.steps": 12}
    run = train(
        tiny | spiking | {"train.rollback.ratio": 2, "train.rollback.steps": 1, "checkpoint.every": 4}
    )
    assert troubles_of(run) == ["Rolled back after a spike"]
    assert "Rolled back from step 8 to step 4" in text_of(run, "history")
    assert charts_of(run)["loss"]["training"] == pytest.approx(run.curve("train/loss"), rel=1e-4)


def test_waiting_on_data(tiny, monkeypatch):
    """The clock is moved on, so that nothing waits and no machine is too slow."""
    collate, clock, waited = Causal.collate, time.perf_counter, []

    def slow(*arguments):
        waited.append(60)
        return collate(*arguments)

    monkeypatch.setattr(Causal, "collate", slow)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(waited))
    run = train(tiny | {"train.steps": 4})
    assert troubles_of(run) == ["No better than a trivial baseline", "Waiting on data"]  # after four steps
    assert " 3 min 0 s of 3 min " in findings_of(run)["Waiting on data"].evidence


@pytest.mark.slow
def test_a_run_that_learns_nothing_and_one_that_is_not_done_learning(tiny):
    assert troubles_of(train(tiny | {"optim.lr": 0, "train.steps": 1})) == ["Validation did not improve"]
    run = train(tiny | {"train.steps": 10, "eval.every": 4, "optim.schedule": "constant"})
    assert list(findings_of(run)) == ["Still improving at the end", "It read 29% of its training data"]


def test_training_data_that_is_harder_than_the_validations_is_no_divergence(trained):
    run = copy_of(trained(), summary=False)
    rows = [{"step": n, "train/loss": 1 if n <= 20 else 5} for n in range(1, 81)]
    log_rows(run, [{"step": 1, "initial/loss": 2}, *rows[:50], {"step": 50, "valid/loss": 1}, *rows[50:]])
    assert "diverged" not in text_of(etude.report(run, quiet=True))


def test_a_new_phase_is_no_spike_and_is_found_without_a_history(trained):
    run = copy_of(trained())
    rows = [
        {"step": n, "train/loss": 3 - n / 100 + 4 * (n > 40), "train/epoch": (n - 1) % 40 / 9}
        for n in range(1, 81)
    ]
    log_rows(run, rows)
    (run / "etude-history.jsonl").unlink()
    assert "diverged" in text_of(etude.report(run, quiet=True))
    edit(run / "config.yaml", "phases: null", "phases: [{share: 0.5}, {share: 0.5}]")
    assert "new phase" in text_of(etude.report(run, quiet=True)) and troubles_of(run) == []


# Runs in every state


def test_a_run_that_goes_on_crashes_is_paused_and_branches(tiny, monkeypatch):
    settings, collate, seen = tiny | RUN | {"checkpoint.every": 3}, Causal.collate, []

    def failing(objective, *arguments):
        if support.last_logged_step("run") == 5:
            seen.extend([text_of("run"), text_of(etude.report("run", output="now.html", quiet=True))])
            raise RuntimeError("Zanzibar")
        return collate(objective, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(Causal, "collate", failing)
        for name, value in {"FIRST_SECONDS": 0, "USUAL_SECONDS": 0, "SHARE_OF_TIME": math.inf}.items():
            patch.setattr(run_page, name, value)
        train(settings)
    assert "running at step 4 of 8" in seen[0] and "running at step 5 of 8" in seen[1]
    assert "crashed at step 5 of 8" in text_of("run") and "Zanzibar" not in page_of("run")
    train(settings | {"train.stop_at": 4})
    assert "paused at step 4 of 8" in text_of("run") and "etude train run/config.yaml" in text_of("run")
    assert "Resumed from step 3, taking 2 steps again" in text_of("run", "history")
    assert list(charts_of("run")["loss"]["training"]) == [1, 2, 3, 4]
    branch = train({"train.branch_from": "run/checkpoints/step-4", "train.steps": 6, "log.every": 1})
    assert "branched at step 4" in text_of(branch)
    assert list(charts_of(branch)["loss"]["validation"]) == [4, 6]


def test_a_run_from_before_histories_has_the_versions_of_its_last_checkpoint(trained):
    run = copy_of(trained())
    (run / "etude-history.jsonl").unlink()
    for step, version in {9: "0.0.9", 80: "0.1.0"}.items():
        write(run / f"checkpoints/step-{step}/state.json", json.dumps({"environment": {"etude": version}}))
    assert "What it ran on etude 0.1.0 Every key" in text_of(etude.report(run, quiet=True))


def test_a_killed_run_with_torn_lines(trained):
    run = copy_of(trained(), summary=False)
    started = (run / "etude-history.jsonl").read_text(encoding="utf-8").split("\n")[0]
    write(run / "etude-history.jsonl", started + '\n{"event": "started"}\n{"event": "fini')
    lines = (run / "metrics.jsonl").read_text(encoding="utf-8").split("\n")
    write(run / "metrics.jsonl", "\n".join([*lines[:31], "\0\0", "[1]", '{"step": "x"}', lines[31][:50]]))
    assert "interrupted at step 30 of 80" in text_of(etude.report(run, quiet=True))
    assert list(charts_of(run)["loss"]["training"]) == list(range(1, 31))


@pytest.mark.parametrize(
    "values",
    [[], [2.0], [None], [0, 0], [1e300, -1e300, 1], [1e-320, 2e-320], [1, "a", 1e90], [1, 1 + 1e-15]],
    ids=str,
)
def test_any_values_give_a_page_alone_and_beside_another(trained, values):
    run, keys = (
        copy_of(trained(), summary=False),
        {key for row in support.read_metrics(trained()) for key in row},
    )
    log_rows(run, [dict.fromkeys(keys, value) | {"step": step} for step, value in enumerate(values, 1)])
    for path in (etude.report(run, quiet=True), etude.report(run, trained(), output="two.html", quiet=True)):
        assert not re.search(r"\b(nan|inf)\b", page_of(path))


def test_a_long_run_keeps_its_spikes_in_a_small_page(trained):
    run = copy_of(trained(), summary=False)
    losses = 3 + np.random.default_rng(0).normal(0, 0.01, 30_000)
    losses[[7_776, 12_344]] = 1.5, 9
    log_rows(run, [{"step": 40 * n, "train/loss": loss} for n, loss in enumerate(losses.tolist(), 1)])
    drawn = charts_of(etude.report(run, quiet=True))["loss"]["training"]
    assert (drawn[40 * 7_777], drawn[40 * 12_345], max(drawn)) == (1.5, 9, 1_200_000)
    assert len(page_of(run)) < 120_000 and "At step 493,800 " in text_of(run)


def test_a_growing_log_is_read_on_from_where_it_was():
    path = write("metrics.jsonl", '{"step": 1, "a": 5}\n{"step": 2, ')
    log = MetricsLog(path)
    assert log.series()["a"].values.tolist() == [5]
    write(path, '{"step": 1, "a": 6}\n{"step": 2, "b": 0, "a": 7}\n{"step": 3, "a": 8}\n')
    assert log.series()["a"].values.tolist() == [5, 7, 8]


def test_refreshing_takes_a_bounded_share_of_the_time(monkeypatch):
    now, writes = [0.0], []

    def slow_write(report, summary, running):
        writes.append(now[0])
        now[0] += 5

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(run_page.ReportFile, "_write", slow_write)
    report = run_page.ReportFile(Path("run"))
    for step in range(10_000):
        now[0] += 1
        report.log_step(step, {"loss": 1.0}, 1)
    assert writes[0] < 5 and 0.009 < 5 * len(writes[2:]) / now[0] < 0.01


def test_a_page_that_cannot_be_written_is_one_warning(tiny, command, monkeypatch):
    monkeypatch.setattr(run_page, "FIRST_SECONDS", 0)
    monkeypatch.setattr(run_page, "run_page", lambda run: {}["Zanzibar"])
    ended = command("train", "gpt", *words(tiny | RUN | {"train.steps": 2, "data.confidential": True}))
    assert (ended.returncode, ended.stderr.count("report.html could not be written")) == (0, 1)
    assert support.read_summary("run")["status"] == "finished" and "Zanzibar" not in ended.stderr


def test_a_users_page_is_never_lost(tiny, command):
    write("run/report.html", "mine")
    train(tiny | RUN | {"train.steps": 1})
    edit("run/report.html", "<main>", "<main>My notes")
    ended = command("report", "run")
    assert ".kept" in ended.stderr and is_sealed(Path("run/report.html"))
    assert page_of("run/report.html.kept") == "mine" and "My notes" in page_of("run/report.html.kept-2")
    before = Path("run/config.yaml").read_bytes()
    for output in ("run/config.yaml", "run", "run/config.yaml/page.html"):
        ended = command("report", "run", "--output", output)
        assert (ended.returncode, "--output" in ended.stderr) == (2, True)
    assert Path("run/config.yaml").read_bytes() == before
    assert command("report", "run").stderr == "" and len(list(Path("run").glob("report*"))) == 3


# Comparing


@pytest.mark.parametrize("freedom", [1, 2, 3, 9, 19, 200])
def test_students_t_is_scipys(freedom):
    assert results.student_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-4)


@pytest.mark.parametrize(("right", "count"), [(0, 5), (7, 10), (30, 30), (811, 1000)])
def test_wilsons_interval_is_scipys(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert results.wilson_interval(right / count, count) == pytest.approx(tuple(expected), abs=1e-9)


def test_an_interval_comes_from_the_spread_or_the_count_or_is_left_out(trained):
    run, confusion = copy_of(trained()), {"labels": ["a", "b"], "counts": [[12, 0], [0, 18]]}
    metrics = {"valid/loss": 2.0, "valid/accuracy": 1.0, "valid/f1": 0.99, "test/accuracy": 0.5}
    spreads = {key: {"stderr": 0.1, "parts": 4} for key in ("valid/loss", "valid/f1")}
    more = {
        "spreads": spreads | {"valid/accuracy": {"stderr": 0, "parts": 4}},
        "details": {"valid/confusion": confusion},
    }
    write(run / "summary.json", json.dumps({"status": "finished", "step": 80, "steps": 80} | metrics | more))
    found = {key: score.interval for key, score in results.read_scores(StoredRun.read(run)).items()}
    assert found["valid/loss"] == pytest.approx(stats.t.interval(0.95, 3, 2.0, 0.1), rel=1e-4)
    assert found["valid/accuracy"] == pytest.approx(results.wilson_interval(1, 30))
    assert (found["valid/f1"][1], found["test/accuracy"]) == (1, None)


def test_all_of_runs_is_compared_but_for_a_damaged_one(tiny, command):
    short = tiny | {"train.steps": 2, "data.test": 0.2}
    a, b = train(short | {"out": "runs/a"}), train(short | {"out": "runs/more/b", "optim.lr": 0.002})
    write(copy_of(a, "runs/broken") / "summary.json", "{")
    write("runs/notes/plan.txt", "mine")
    ended = command("report")
    assert (ended.returncode, ended.stdout.strip()) == (0, str(Path("runs/comparison.html")))
    page = ended.stdout.strip()
    assert "broken is left out" in ended.stderr and "broken is left out" in text_of(page)
    assert text_of(page, "config") == "Keys that differ 1 a 2 b optim.lr 0.03 0.002"
    assert "Not all of these" not in text_of(page)
    for name, run in {"a": a, "b": b}.items():
        assert charts_of(page)["training loss"][name] == pytest.approx(run.curve("train/loss"), rel=1e-4)
        spread, loss = support.read_summary(run)["spreads"]["test/loss"], run.metrics["test/loss"]
        low, high = stats.t.interval(0.95, spread["parts"] - 1, loss, spread["stderr"])
        assert f"{name} {loss:.3f} {low:.3f} to {high:.3f}" in text_of(page, "scores")
    assert command("report", "runs/a", "runs/broken").returncode == 2
    # As `runs/*` gives them, with the page of the last time among them.
    assert command("report", "runs/a", page, "runs/more", "runs/a/").stdout.strip()
    assert command("report", "runs/a", "runs/a").stdout.strip() == str(Path("runs/a/report.html"))


def test_scores_that_do_not_compare_are_ranked_apart(tiny):
    short = tiny | {"train.steps": 1}
    usual = train(short | {"out": "usual"})
    for change, caveat, apart in [
        (
            {"data.split_seed": 1, "tokenizer.pretrained": usual, "tokenizer.vocab_size": None},
            "validation data",
            3,
        ),
        ({"tokenizer.vocab_size": 280}, "tokenizers", 2),  # bits per byte compares
    ]:
        page = etude.report(usual, train(short | change), output="page.html", quiet=True)
        assert re.findall("Their (validation data|tokenizers|test|objective)", text_of(page)) == [caveat]
        assert text_of(page).count("Not comparable") == apart


def test_a_run_that_diverged_does_not_flatten_the_others(trained):
    for name, last in {"a": 1, "b": 2, "wild": 1e30}.items():
        rows = [{"step": n, "train/loss": loss, "valid/loss": loss} for n, loss in enumerate((5, 4, last), 1)]
        log_rows(copy_of(trained(), f"runs/{name}", summary=False), rows)
    page = etude.report(quiet=True)
    assert "wild 1e30" in text_of(page, "scores")
    assert re.findall(r'<circle cx="(\d+)', page_of(page)) == ["5", "94"]
    assert charts_of(page)["validation loss"]["wild"] == {1: 5, 2: 4}


def test_accuracies_under_other_masking_are_ranked_apart(trained):
    for share in (0.15, 0.4):
        run = copy_of(trained(), f"runs/{share}", summary=False)
        edit(run / "config.yaml", "name: causal", f"name: masked\n  mask_probability: {share}")
        log_rows(run, [{"step": 1, "valid/accuracy": share}])
    text = text_of(etude.report(quiet=True))
    assert "They mask different" in text and "Not comparable" in text


def test_credentials_are_not_shown(trained):
    first, second = copy_of(trained(), "a"), copy_of(trained(), "b")
    options = "[{name: 'a:B', api_key: hunter2, note: 'see https://me:hunter2@example.org/x?sig=hunter2'}]"
    edit(first / "config.yaml", "callbacks: []", f"callbacks: {options}")
    for runs in ([first], [first, second]):
        page = page_of(etude.report(*runs, quiet=True))
        assert "example.org/x" in page and "hunter2" not in page


def test_what_is_no_run_is_refused(trained, command):
    later = copy_of(trained(), "later")
    edit(later / "etude-run.json", f'"format": {FORMAT}', f'"format": {FORMAT + 1}')
    for arguments, message in [
        ((), "no run to report on in runs"),
        (("nowhere",), "nowhere does not exist"),
        ((support.find_checkpoint(trained()),), "Name the run itself"),
        ((task_rows.file_of("classify", 3),), "is a file"),
        (("later",), "later Etude"),
    ]:
        ended = command("report", *arguments)
        assert (ended.returncode, ended.stdout) == (2, "") and message in ended.stderr
    assert not Path("runs").exists()
