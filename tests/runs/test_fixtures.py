"""What each release stored still opens. `make_fixtures.py` writes the fixtures; they are never edited."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import etude
from etude.config.search_space import Choices, Range
from etude.hf import import_model
from etude.runs import checkpoint, mirror, record, sweep_folder
from etude.workflows import search

from support import ROOT, find_checkpoint, load_tensors, series, slow, train

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())


@pytest.fixture(params=RELEASES)
def expected(request):
    """What the release found, with its project copied to the working folder."""
    shutil.copytree(FIXTURES / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_bytes())


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("gpt", {"out": "gpt"}),
        ("xl", {"out": "xl"}),
        ("gpt", {"out": "new", "checkpoint.mirror": "mirror"}),
        ("gpt", None),
    ],
    ids=["whole", "sharded", "mirrored", "from its config"],
)
def test_a_paused_run_goes_on_as_the_release_would_have(expected, name, place):
    run = expected["paused"][name]
    before = series(name, "speed/tokens_per_second")
    own_config = {"checkpoint.mirror": None}, f"{name}/config.yaml"
    result = train(run["settings"] | place, run["recipe"]) if place else train(*own_config)
    assert list(series(result, "train/loss").values()) == pytest.approx(run["losses"], rel=1e-4)
    assert before.items() < series(result, "speed/tokens_per_second").items()  # so it did not start again


@pytest.mark.parametrize("name", ["documents", "rows"])
@pytest.mark.parametrize("release", [release for release in RELEASES if release != "0.1.0"])
def test_a_paused_run_keeps_its_split_of_data_that_has_copies(release, name):
    shutil.copytree(FIXTURES / release, ".", dirs_exist_ok=True)
    paused = (json.loads(path.read_bytes())["paused"] for path in Path().glob("expected*.json"))
    run = next(own[name] for own in paused if name in own)
    result = train(run["settings"] | {"out": name}, run["recipe"])
    assert list(series(result, "train/loss").values()) == pytest.approx(run["losses"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("lora", {"out": "lora", "checkpoint.mirror": "lora-mirror"}),
        ("lora", {"out": "new", "checkpoint.mirror": "lora-mirror"}),
        ("lora-sharded", {"out": "lora-sharded"}),
        *slow(("lora-sharded", {"out": "lora-sharded", "parallel.processes": 2, "parallel.shard": True})),
    ],
    ids=["whole", "mirrored", "sharded", "sharded again"],
)
@pytest.mark.parametrize("release", [release for release in RELEASES if release != "0.1.0"])
def test_a_paused_lora_run_goes_on_without_its_base_and_shares_its_frozen_weights(release, name, place):
    shutil.copytree(FIXTURES / release, ".", dirs_exist_ok=True)
    run = json.loads(Path("expected-lora.json").read_bytes())["paused"][name]
    before, speeds = load_tensors(name, "weights"), series(name, "speed/tokens_per_second")
    assert etude.load(name, quiet=True).network.lora
    result = train(run["settings"] | place, run["recipe"])
    assert list(series(result, "train/loss").values()) == pytest.approx(run["losses"], rel=1e-4)
    assert speeds.items() < series(result, "speed/tokens_per_second").items()  # so it did not start again

    after = load_tensors(result, "weights")
    for folder in filter(None, (result.folder, place.get("checkpoint.mirror"))):
        ((part, frozen),) = checkpoint.Checkpoint(find_checkpoint(folder, 8)).verify().frozen_parts().items()
        assert [path.stem for path in Path(folder).glob("checkpoints/frozen*")] == [part]
        assert set(frozen) == {key for key in before if before[key].equal(after[key])}
        assert set(frozen) == {key for key in before if "lora" not in key}


def test_a_finished_run_is_a_model_and_a_parent(expected):
    for model in ("classify", "classify/model", "classify/checkpoints/step-8"):
        vectors = etude.embed(model, "rows.csv", quiet=True)[:3]
        np.testing.assert_allclose(vectors, expected["vectors"], atol=1e-5)
    branch = {"train.branch_from": "classify/checkpoints/step-8", "train.steps": 10, "log.every": 1}
    assert list(series(train(branch, "classify"), "train/loss")) == [9, 10]


def test_a_supernet_is_searched_again(expected):
    place = {"milliseconds": 1000, "candidates": 3, "generations": 1}
    (stored,) = Path("supernet/search").iterdir()
    found = etude.search("supernet", quiet=True, **place)
    assert found["shape"] == expected["search"]["shape"]
    assert found["score"] == pytest.approx(expected["search"]["score"], rel=1e-4)
    assert etude.load(stored / "model", quiet=True).network


def test_a_token_store_is_read(expected):
    tokens = etude.prepare(
        "gpt", quiet=True, data={"train": "store/train", "valid": 0}, tokenizer={"pretrained": "gpt"}
    )
    assert tokens["train"]["train"]["tokens"] == expected["tokens"]


def test_its_runs_are_reported(expected):
    page = etude.report("gpt", "xl", "classify", "supernet", quiet=True).read_text(encoding="utf-8")
    assert all(name in page for name in ("xl", "classify", "supernet"))


@pytest.mark.parametrize(
    ("latest", "files", "key"),
    [
        (record.FORMAT, "etude-run.json", "format"),
        (checkpoint.FORMAT, "manifest.json", "format"),
        (import_model.FORMAT, "config.json", "etude_format"),
        (mirror.FORMAT, "etude-mirror.json", "format"),
        (search.FORMAT, "journal.json", "format"),
        (sweep_folder.FORMAT, "etude-sweep.json", "format"),
        (record.HISTORY_FORMAT, "etude-history.jsonl", "format"),
    ],
)
def test_every_version_of_a_format_has_a_fixture(latest, files, key):
    def versioned(path):
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        return next(
            row for row in map(json.loads, path.read_bytes().splitlines()) if row["event"] == "started"
        )

    assert {versioned(path)[key] for path in FIXTURES.rglob(files)} == set(range(1, latest + 1))


def test_a_stored_sweep_keeps_its_space_and_its_decisions():
    stored = sweep_folder.SweepFolder(FIXTURES / "0.4.0/sweep").record()
    assert stored.space == {"optim.lr": Range(1e-4, 0.1, log=True), "train.batch_size": Choices([4, 8])}
    assert sorted(trial.status for trial in stored.trials) == ["finished"] * 3 + ["stopped"]
    assert stored.find(stored.best).score == min(trial.score for trial in stored.trials)
