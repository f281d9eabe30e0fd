"""A kill or a full disk at any point, data that changes, and files that are not Etude's."""

import subprocess
from itertools import count
from pathlib import Path

import pytest
from faults import at_each_point

import etude
from etude.objectives.pretrain.causal import Causal
from etude.utils import files
from etude.utils.logging import progress_to

import support
from cases import DROPOUT
from support import assert_same_bytes, train, words, write

SAVING = DROPOUT | {"train.steps": 4, "checkpoint.every": 1, "checkpoint.keep": 1, "data.test": 0.1}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fault", "stride"),
    [
        ("kill", 53),
        ("full", 59),
        *(pytest.param(fault, 1, marks=pytest.mark.slow) for fault in ("kill", "full")),
    ],
)
def test_a_fault_while_preparing_saving_pruning_or_exporting_a_run(tiny, fault, stride):
    twin, settings = (
        train(tiny | SAVING | {"out": "twin"}),
        tiny | SAVING | {"data.cache": "cache", "out": "run"},
    )

    def check():
        steps = support.checkpoint_steps("run")
        assert not steps or etude.load(support.find_checkpoint("run"), quiet=True)
        assert_same_bytes(train(settings), twin)
        assert not list(Path("run").rglob("*.kept*"))

    assert at_each_point(fault, stride, lambda: train(settings), check) > 100


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fault", "exists"), [("kill", True), ("full", False), *support.slow(("kill", False), ("full", True))]
)
def test_an_export_is_whole_or_can_be_made_again(trained, fault, exists):
    model = trained().folder / "model"

    def work():
        if exists:
            Path("export").mkdir(exist_ok=True)
        etude.export(model, "export", quiet=True)

    def check():
        if not Path("export/config.json").exists():
            work()
        assert all(Path("export", path.name).read_bytes() == path.read_bytes() for path in model.iterdir())

    assert at_each_point(fault, 2, work, check) > 8


@pytest.mark.slow
def test_a_disk_that_really_fills(tiny):
    twin = train(tiny | SAVING)
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "disk"], capture_output=True).returncode:
        pytest.skip("needs leave to mount a file system")
    try:
        settings, statuses = tiny | SAVING | {"data.cache": "disk/cache", "out": "disk/run"}, []
        for kilobytes in (20, 60, 300, 700, 1100, 9000):
            subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", "disk"], check=True)
            ended = support.run("train", "gpt", *words(settings))
            statuses.append(ended.returncode)
            assert not ended.returncode or (
                "No space left" in ended.stderr and "Traceback" not in ended.stderr
            )
        assert statuses[:4] == [1] * 4 and statuses[-1] == 0
        assert_same_bytes("disk/run", twin)
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


def test_users_files_inside_a_run_are_never_deleted(tiny):
    settings = tiny | SAVING | {"out": "run"}
    train(settings | {"train.stop_at": 3})
    names = [
        "checkpoints/step-3/notes.txt",
        "checkpoints/copy/state.json",
        "model/README.md",
        "tensorboard/config.json",
    ]
    for name in names:
        write(f"run/{name}", name)
    train(settings)
    assert (
        Path("run/checkpoints/step-3.kept/notes.txt").is_file() and Path("run/model.kept/README.md").is_file()
    )
    write("run/model/README.md", "second")
    train(settings | {"seed": 1}, overwrite=True)
    kept = {path.read_text() for path in Path("run").glob("*.kept*/**/*") if path.is_file()}
    assert kept == {*names, "second"}


def test_users_files_are_neither_mirrored_nor_lost_in_catching_up(tiny):
    settings = tiny | SAVING | {"checkpoint.mirror": "mirror"}
    train(settings | {"out": "first", "train.stop_at": 2})
    train(settings | {"out": "second"})
    for run in ("first", "second"):
        for folder in ("model", "tensorboard", "tokenizer"):
            write(f"{run}/{folder}/notes.txt", "mine")
        train(settings | {"out": run})
        assert len(list(Path(run).rglob("notes.txt"))) == 3
    assert not list(Path("mirror").rglob("notes.txt"))


def test_a_branch_is_as_confidential_as_its_parent(tiny):
    parent = train(tiny | {"data.confidential": True, "train.steps": 1})
    bad = support.write_rows("bad.jsonl", [{"text": ["Zanzibar"]}])
    with pytest.raises(etude.DataError, match=r"not \[withheld\]"):
        train({"train.branch_from": parent.folder, "train.steps": 5, "data.train": bad})


def test_a_file_that_appears_while_one_is_written_is_not_overwritten():
    with files.atomic_file(Path("out.csv")) as scratch:
        scratch.write_text("ours")
        Path("out.csv").write_text("theirs")
    assert (Path("out.csv").read_text(), Path("out.csv.kept").read_text()) == ("ours", "theirs")


@pytest.mark.parametrize("change", ["written", "moved"])
def test_a_token_store_may_move_under_a_run_but_not_change(tiny, trained, monkeypatch, change):
    support.write_store("store", [range(100, 300)] * 3, 320)
    settings = tiny | SAVING | {"data.train": "store", "tokenizer.vocab_size": None, "out": "run"}
    calls, collate = count(), Causal.collate

    def meddling(objective, *arguments):
        if objective.training and next(calls) == 2:
            if change == "moved":
                Path("store.bin").rename("elsewhere.bin")
            else:
                with Path("store.bin").open("r+b") as file:
                    file.write(bytes(8))
        return collate(objective, *arguments)

    settings["tokenizer.pretrained"] = trained()
    monkeypatch.setattr(Causal, "collate", meddling)
    if change == "moved":
        assert train(settings).status == "finished"
        return
    with pytest.raises(etude.DataError, match=r"store\.bin changed while it was being read"):
        train(settings)
    assert support.checkpoint_steps("run")[-1] == 2


def test_text_that_changes_while_it_is_prepared_is_not_cached_under_its_old_hash():
    path = write("a.txt", "The cat sees the dog. " * 99)

    def meddle(task, done, total):
        if task.startswith("Tokenizing"):
            path.write_text("Other text.")

    with pytest.raises(etude.DataError, match=r"a\.txt changed while it was being read"), progress_to(meddle):
        support.build_corpus(train=path, cache="cache")
    assert not list(Path("cache/tokens").glob("*/train.bin"))


def test_confidential_data_stays_out_of_all_that_is_shown_or_logged(tiny, hums, command):
    secret = support.write_rows("secret.jsonl", ["Zanzibar " * 20 + str(index) for index in range(60)])
    settings = tiny | {
        "data.train": secret,
        "train.steps": 20,
        "eval.samples.prompts": write("p.txt", "Zanzibar"),
    }
    for confidential in (False, True):
        ended = command(
            "train", "gpt", *words(settings), f"out={confidential}", f"data.confidential={confidential}"
        )
        logs = [
            path
            for path in Path(str(confidential)).rglob("*")
            if path.is_file() and "tokenizer" not in path.name
        ]
        shown = [ended.stdout.encode(), ended.stderr.encode(), b"".join(path.read_bytes() for path in logs)]
        assert [b"anzibar" in text for text in shown] == [not confidential] * 3
        assert "sample perplexity" in ended.stdout
    small = {"model.layers": 1, "model.hidden": 32, "train.steps": 1, "data.confidential": True}
    assert not (train(small | {"data.train": hums}, "tera").folder / "pictures").exists()
