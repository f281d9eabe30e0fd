"""`etude sweep`, on a tiny GPT whose learning rate matters a great deal."""

import json
import math
import re
import shutil
import signal
from pathlib import Path

import pytest

import etude
from etude.config.search_space import Choices, Range
from etude.config.settings import build_config
from etude.runs.sweep_folder import SweepRecord, Trial
from etude.workflows.sweep import runner
from etude.workflows.sweep.sampling import draw_settings

import support

LRS = [1e-6, 1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01]
OVER = {"optim.lr": LRS}


def settings_for(stories):
    keys = {"train.steps": 20, "eval.every": 4, "data.test": 0.1, "data.valid": 0.2, "train.threads": 1}
    return support.tiny_settings(stories) | keys


@pytest.fixture
def settings(stories):
    return settings_for(stories) | {"out": "sweep"}


@pytest.fixture(scope="session")
def swept(stories, shared):
    """A finished sweep. Tests must not change it."""
    return shared("sweep", lambda folder: sweep(settings_for(stories) | {"out": folder / "sweep"}))


def sweep(settings, over=OVER, **options):
    return etude.sweep("gpt", over=over, quiet=True, **options, **settings)


def weights(run):
    return Path(run, "model/model.safetensors").read_bytes()


def outcomes(folder):
    summary = support.read_summary(folder)
    trials = [
        {**trial, "folder": Path(trial["folder"]).name} for trial in (summary["defaults"], *summary["trials"])
    ]
    return Path(summary["best"]).name, summary["test/loss"], trials


def test_poor_trials_stop_at_their_rungs(swept):
    found = [(trial["settings"]["optim.lr"], trial["status"], trial["step"]) for trial in swept.trials]
    expected = [("stopped", 4)] * 4 + [("stopped", 10)] + [("finished", 20)] * 2
    assert found == [(lr, *own) for lr, own in zip(LRS, expected, strict=True)]
    assert [support.read_summary(trial["folder"])["step"] for trial in swept.trials] == [
        at for _, at in expected
    ]


def test_each_trial_is_the_run_that_train_would_make(swept, settings):
    stopped, finished = swept.trials[-3::2]
    watched = support.train(settings | stopped["settings"] | {"eval.every": 2, "out": "watched"})
    assert stopped["score"] == min(watched.curve("valid/loss")[step] for step in (4, 8, 10))
    whole = support.train(settings | finished["settings"] | {"out": "whole"})
    assert finished["score"] == min(whole.curve("valid/loss").values())
    assert weights(whole) == weights(finished["folder"])


def test_trials_are_judged_at_the_same_fraction_however_rarely_they_validate(settings):
    result = sweep(settings | {"eval.every": 0}, {"optim.lr": [1e-6, 0.01], "train.steps": [10, 15]})
    found = [(trial["status"], trial["step"]) for trial in result.trials]
    assert found == [("stopped", 2), ("stopped", 3), ("finished", 10), ("finished", 15)]


def test_validation_chooses_and_only_the_winner_sees_the_test(swept, settings):
    summary = support.read_summary(swept.folder)
    finished = [trial for trial in (summary["defaults"], *summary["trials"]) if trial["status"] == "finished"]
    assert summary["best"] == str(swept.best) == min(finished, key=lambda trial: trial["score"])["folder"]
    tested = [path.parent for path in swept.folder.glob("*/metrics.jsonl") if "test/" in path.read_text()]
    assert tested == [swept.best]
    assert swept.metrics == support.train(settings | swept.settings).metrics
    assert Path(etude.load(swept, quiet=True).source) == swept.best / "model"


def test_it_says_whether_the_best_is_within_noise(settings):
    close = sweep(settings, {"optim.eps": [0.99e-8, 1.01e-8], "optim.clip": [0.9, 1.1]})
    assert close.within_noise and len(close.trials) == 4
    assert re.search(r"within\s+noise|No trial was better", str(close))
    far = sweep(settings | {"optim.lr": 1e-6, "out": "far"}, {"optim.lr": "1e-5,0.01"})
    assert (far.within_noise, far.settings) == (False, {"optim.lr": 0.01})
    assert re.search(r"beyond\s+noise", str(far))


def test_the_report_has_a_dot_for_each_trial_and_key(swept):
    page = etude.report(swept, output="page.html", quiet=True).read_text()
    for html in (page, swept.report.read_text()):
        chart = html.partition('data-title="validation loss against optim.lr"')[2].partition("</figure>")[0]
        assert len(re.findall(r"(?:trial-\d+|defaults): \d", chart)) == len(LRS) + 1


def test_killed_again_and_again_it_ends_the_same(swept, settings):
    command = "sweep", "gpt", *support.words(settings), "--over", f"optim.lr={','.join(map(str, LRS))}"
    marks = [
        "trial-02/metrics.jsonl",
        "trial-06/summary.json",
        "defaults/checkpoints/step-*10",
        "trial-06/model",
    ]
    for mark, how in zip(
        marks, [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL], strict=True
    ):
        process = support.start(*command)
        support.wait_for(lambda mark=mark: any(Path("sweep").glob(mark)), process, 0.005)
        process.send_signal(how)
        assert support.finish(process).returncode == (75 if how == signal.SIGTERM else -how)
    ended = support.run(*command)
    assert ended.returncode == 0, ended.stderr
    assert outcomes("sweep") == outcomes(swept.folder)
    assert weights(swept.best) == weights(f"sweep/{swept.best.name}")


@pytest.mark.slow
def test_side_by_side_it_ends_the_same(swept, settings):
    assert outcomes(sweep(settings, jobs=2).folder) == outcomes(swept.folder)


def test_trials_run_side_by_side_and_an_error_comes_back(settings):
    result = sweep(settings | {"eval.every": 0, "train.steps": 4}, {"model.heads": [2, 5]}, jobs=2)
    assert [trial["status"] for trial in result.trials] == ["finished", "failed"]
    assert "model.heads" in result.trials[1]["reason"]


def test_each_job_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(runner.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(runner.torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,0")
    config = build_config({"parallel.processes": 2})
    for jobs, expected in ((None, ["7,5", "3,1"]), (3, ["7,5", "3,1", "7,5"])):
        chosen = runner.choose_runner(config, jobs, runner.TrainOptions(runner.Signals()))
        assert [slot["CUDA_VISIBLE_DEVICES"] for slot in chosen._slots] == expected


def test_a_trial_that_diverges_loses_and_no_prune_runs_the_rest(settings):
    keys = {"optim.name": "adamw", "optim.clip": 0, "train.max_skipped_steps": 2}
    result = sweep(settings | keys, {"optim.lr": [1e-6, 1e30, 1e-5, 1e-4]}, prune=False)
    assert [trial["status"] for trial in result.trials] == ["finished", "diverged", "finished", "finished"]


def test_the_same_call_changes_nothing_more_trials_add_and_another_sweep_is_refused(settings):
    over = {"optim.lr": "log(1e-4,1e-2)", "train.batch_size": "uniform(2,8)"}
    first = sweep(settings, over, trials=2)
    assert all(type(trial["settings"]["train.batch_size"]) is int for trial in first.trials)
    histories = {path: path.read_text() for path in Path("sweep").glob("*/etude-history.jsonl")}
    assert sweep(settings, over, trials=2) == first
    assert histories == {path: path.read_text() for path in histories}
    assert sweep(settings, over, trials=3).trials[:2] == first.trials
    for changed, other in ((settings | {"seed": 1}, over), (settings, {"optim.lr": "log(1e-4,1e-1)"})):
        with pytest.raises(etude.ConfigError, match="holds another sweep"):
            sweep(changed, other)
    support.write("sweep/trial-03/notes.txt", "mine")
    assert len(sweep(settings, {"seed": [1, 2]}, overwrite=True).trials) == 2
    assert [path.name for path in Path("sweep/trial-03").iterdir()] == ["notes.txt"]
    with pytest.raises(etude.InputError, match="holds a sweep"):
        support.train(settings)


def statuses(result):
    return [trial["status"] for trial in result.trials]


def test_short_runs_that_have_ended_push_no_long_one_out(settings):
    keys = {"optim.schedule": "linear", "optim.warmup": 0.9, "optim.lr": 0.01}
    result = sweep(settings | keys | {"train.steps": 1}, {"train.steps": [1, 20], "optim.clip": [1, 2]})
    record = json.loads(Path("sweep/etude-sweep.json").read_text())
    short, long = (record["trials"][number]["scores"][0][1] for number in (1, 2))
    assert short < long  # at the first rung
    assert (statuses(result), result.settings["train.steps"]) == (["finished"] * 4, 20)


def test_a_mistake_in_one_command_does_not_fail_trials_for_good(settings):
    over = {"model.heads": [2, 8]}
    with pytest.raises(etude.EtudeError, match="No trial finished"):
        sweep(settings | {"train.steps": 4, "parallel.processes": 3, "parallel.tensor": 3}, over)
    assert statuses(sweep(settings | {"train.steps": 4}, over)) == ["finished"] * 2


def test_a_trial_that_is_set_back_to_before_its_rung_goes_on(settings):
    keys, over = settings | {"train.steps": 8}, {"optim.lr": [0.001, 0.01]}
    whole = sweep(keys | {"out": "whole"}, over)
    shutil.copytree("whole", "sweep")
    record = json.loads(Path("sweep/etude-sweep.json").read_text())
    record["trials"][2] |= {"status": "waiting", "scores": record["trials"][2]["scores"][:1]}
    Path("sweep/etude-sweep.json").write_text(json.dumps(record))
    shutil.rmtree("sweep/trial-02")
    assert outcomes(sweep(keys, over).folder) == outcomes(whole.folder)


def test_the_winner_of_branches_is_tested_and_a_mirror_is_not_overwritten(settings):
    parent = support.train(settings | {"out": "parent", "train.steps": 4})
    keys = {
        "train.branch_from": parent,
        "train.steps": 8,
        "out": "sweep",
        "checkpoint.mirror": Path("mirror").absolute().as_uri(),
    }
    assert "test/loss" in sweep(keys, {"optim.lr": [0.001, 0.01]}).metrics
    assert Path("mirror/trial-02/model").is_dir()
    with pytest.raises(etude.ConfigError, match=r"Give checkpoint\.mirror another URL"):
        sweep(keys, {"optim.lr": [0.002, 0.02]}, overwrite=True)
    assert Path("sweep/trial-02/model").is_dir()


def test_a_change_to_any_swept_file_is_refused_and_a_lost_winner_is_named(settings, stories):
    other = support.write_rows("other.jsonl", support.stories(100, 1))
    valid = support.write_rows("valid.jsonl", support.stories(20, 2))
    keys = settings | {"train.steps": 4, "data.valid": valid, "data.test": 0, "eval.best_by": "bits_per_byte"}
    over = {"data.train": [stories, other]}
    shutil.rmtree(sweep(keys, over).best)
    assert etude.report("sweep", quiet=True).is_file()
    with pytest.raises(etude.InputError, match="is gone"):
        sweep(keys, over)
    support.write_rows(other, support.stories(100, 3))
    with pytest.raises(etude.ConfigError, match="the data has changed"):
        sweep(keys, over)


def steepness(model):
    return sum(weight.abs().sum().item() for weight in model.network.parameters())


def test_a_metric_with_no_standard_error_gets_no_verdict_on_noise(settings):
    keys = {"train.steps": 4, "eval.best_by": steepness, "eval.direction": "higher"}
    result = sweep(settings | keys, {"optim.lr": [0.001, 0.5]})
    assert (result.settings, result.within_noise) == ({"optim.lr": 0.5}, None)


def test_the_first_round_covers_a_range_evenly():
    record = SweepRecord({}, {"a": Range(1e-4, 1.0, log=True), "b": Choices(["x", "y"])}, prune=True)
    for seed in range(3):
        drawn = draw_settings(record, 4, 4, seed)
        assert sorted(math.floor(math.log10(each["a"])) for each in drawn) == [-4, -3, -2, -1]
        assert sorted(each["b"] for each in drawn) == ["x", "x", "y", "y"]


def test_trials_with_other_tokenizers_are_not_ranked_by_their_loss(settings):
    over = {"tokenizer.vocab_size": [260, 300]}
    with pytest.raises(etude.ConfigError, match=r"cannot be ranked by their loss\. Their tokenizers differ"):
        sweep(settings, over)
    assert sweep(settings | {"eval.best_by": "bits_per_byte"}, over, overwrite=True).best


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--over=learning_rate=1,2"], "Use optim.lr"),
        (["--over=optim.lr"], "has no values"),
        (["--over=optim.lr=0.1"], "two values or more"),
        (["--over=optim.lr=0.1,fast"], "optim.lr=fast"),
        (["--over=optim.lr=log(0,1)"], "both above 0"),
        (["--over=optim.lr=uniform(2,1)"], "the lower one first"),
        (["--over=optim.lr=normal(0,1)"], "is no range"),
        (["--over=optim.name=uniform(adamw,muon)"], "takes two numbers"),
        (["--over=objective.nothing=1,2"], "Unknown key objective.nothing"),
        (["--over=data.split_seed=1,2"], "could not be ranked"),
        (["--over=train.threads=1,2"], "does not affect"),
        (["--over=optim.power=1,3"], "would have no effect"),
        (["--over=seed=1,2", "--over=seed=3,4"], "twice"),
        (["--over=seed=1,2", "--trials=0"], "from 1 to"),
        (["--over=seed=1,2", "data.valid=0"], "chooses by the validation data"),
    ],
)
def test_a_bad_sweep_is_refused_and_leaves_nothing(settings, command, words, message):
    ended = command("sweep", "gpt", *support.words(settings), *words)
    assert (ended.returncode, Path("sweep").exists()) == (2, False)
    assert message in ended.stderr


def test_a_users_summary_is_not_replaced(settings):
    support.write("sweep/summary.json", "{}")
    with pytest.raises(etude.InputError, match=r"summary\.json is in the way"):
        sweep(settings, overwrite=True)
    assert json.loads(Path("sweep/summary.json").read_text()) == {}


def test_later_rounds_are_drawn_near_the_best_trials():
    space = {"a": Range(1e-6, 1.0, log=True), "b": Choices([[1], [2], [3]])}
    record = SweepRecord({}, space, prune=True)

    def cost(settings):
        return abs(math.log10(settings["a"]) + 2) + (settings["b"] != [2])

    means = []
    for _ in range(3):
        drawn = draw_settings(record, 16, 48, seed=0)
        assert drawn == draw_settings(record, 16, 48, seed=0) != draw_settings(record, 16, 48, seed=1)
        record.trials += [Trial("trial", each, "finished", [(1, cost(each))]) for each in drawn]
        means.append(sum(map(cost, drawn)) / len(drawn))
    assert means[-1] < 0.7 * means[0]


def test_part_of_a_grid_has_no_repeats():
    record = SweepRecord({}, {"a": Choices([1, 2, 3, 4]), "b": Choices([1, 2, 3, 4, 5])}, prune=True)
    for count in (12, 7):
        record.trials += [
            Trial("t", each, "finished", [(1, each["a"])]) for each in draw_settings(record, count, 19, 0)
        ]
    assert len({tuple(trial.settings.values()) for trial in record.trials}) == 19
