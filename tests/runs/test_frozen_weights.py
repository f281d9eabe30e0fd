"""Frozen weights are stored once a run, and never go stale. `test_fixtures.py` migrates format 1."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from faults import at_each_point, before_each, files_in, hurry_the_mirror, spoil
from safetensors.torch import load_file

import etude
from etude.runs import checkpoint, checkpoint_writer
from etude.runs.checkpoint import Checkpoint
from etude.utils.fingerprints import fingerprints
from etude.utils.remote_fs import RemoteFS, UnreachableError

import support
import task_rows
from support import assert_same_bytes, checkpoint_steps, find_checkpoint, load_tensors, slow, words, write

THAWING = {"objective.name": "frozen_objective:Thawing", "checkpoint.every": 1}
SHARDED = {"parallel.processes": 2, "parallel.shard": True}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    hurry_the_mirror(monkeypatch)


@pytest.fixture(scope="module")
def lora(trained, stories):
    steps = {"train.steps": 6, "train.batch_size": 4, "data.seq_len": 16, "train.device": "cpu"}
    often = {"log.every": 1, "eval.every": 0, "checkpoint.every": 2, "out": "run"}
    return {"model.pretrained": trained().folder, "data.train": stories, "model.lora.rank": 2} | steps | often


@pytest.fixture(scope="module")
def twin(lora, tmp_path_factory):
    return train(lora | {"out": tmp_path_factory.mktemp("twin")})


@pytest.fixture(params=["links", "no links"])
def has_links(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no links":
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    return request.param == "links"


def train(settings, **options):
    return support.train(settings, "finetune", **options)


def shared_files(run):
    return sorted(Path(run).glob("checkpoints/frozen*"))


def assert_no_orphans(run):
    checkpoints = [Checkpoint(find_checkpoint(run, step)).verify() for step in checkpoint_steps(run)]
    needed = {part for each in checkpoints for part in each.frozen_parts()}
    assert {path.stem for path in shared_files(run)} == needed
    assert not [*Path(run).rglob("*.kept*"), *Path(run).rglob("*.etude-partial")]


def test_a_further_checkpoint_writes_and_hashes_only_what_trains(lora, twin, has_links, monkeypatch):
    written, hashed, copied = [], [], []
    before_each(monkeypatch, checkpoint_writer, "write_tensors", lambda _, tensors: written.extend(tensors))
    before_each(monkeypatch, checkpoint, "file_digest", lambda path: hashed.append(path.name))
    before_each(monkeypatch, shutil, "copyfile", lambda source, _: copied.append(Path(source).name))
    settings = lora | {"checkpoint.every": 1, "checkpoint.keep": 0}
    train(settings | {"train.stop_at": 3})
    assert_same_bytes(train(settings), twin)

    (shared,) = shared_files("run")
    frozen, weights = load_file(shared), load_tensors("run", "weights")
    assert set(frozen) == {name for name in weights if "lora" not in name}
    assert sorted(name for name in written if name in frozen) == sorted(frozen)
    # As it was written, and as the run resumed.
    assert [name for name in hashed + copied if name.startswith("frozen") and name != "frozen.json"] == [
        "frozen.safetensors",
        shared.name,
    ]
    for step in range(1, 7):
        folder = find_checkpoint("run", step)
        assert load_file(folder / "weights.safetensors").keys() == weights.keys() - frozen.keys()
        assert [path.samefile(shared) for path in folder.glob("frozen-*")] == [True] * has_links


def test_a_run_that_freezes_nothing_has_no_frozen_files(trained):
    assert not list(trained().folder.rglob("frozen*"))


def test_a_copied_checkpoint_is_a_model_and_a_parent_or_says_what_it_lacks(lora, twin, has_links):
    train(lora | {"train.stop_at": 4})
    shutil.copytree("run/checkpoints/step-4", "elsewhere/copy")
    (shared,) = shared_files("run")
    branch = {"train.branch_from": "elsewhere/copy", "train.device": "cpu", "out": "branch"}
    if not has_links:
        lacks = f"frozen weights of elsewhere/copy are missing: {shared.name} is neither"
        with pytest.raises(etude.ModelError, match=lacks):
            etude.load("elsewhere/copy", quiet=True)
        with pytest.raises(etude.ModelError, match=lacks):
            train(branch)
        shutil.copy(shared, "elsewhere")
    shutil.rmtree("run")
    loaded = etude.load("elsewhere/copy", quiet=True).network.state_dict()
    expected = etude.load(find_checkpoint(twin, 4), quiet=True).network.state_dict()
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)

    train(branch | {"train.stop_at": 5})
    shutil.rmtree("elsewhere")
    torch.testing.assert_close(load_tensors(train(branch), "weights"), load_tensors(twin, "weights"))
    assert [path.name for path in shared_files("branch")] == [shared.name]


@pytest.mark.parametrize("harm", [spoil, Path.unlink])
def test_a_run_that_was_copied_without_its_links_shares_the_file_that_was_checked(lora, twin, harm):
    train(lora | {"out": "first", "train.stop_at": 4})
    shutil.copytree("first", "run")
    harm(*shared_files("run"))
    assert_same_bytes(train(lora), twin)
    assert_no_orphans("run")
    (shared,) = shared_files("run")
    assert all(shared.samefile(find_checkpoint("run", step) / shared.name) for step in (4, 6))


def test_damaged_frozen_weights_are_named_and_the_first_step_makes_them_again(lora, twin):
    train(lora | {"train.stop_at": 4})
    (shared,) = shared_files("run")
    spoil(shared)
    with pytest.raises(
        etude.ModelError, match=f"{shared.name}, which holds the run's frozen weights, is dam"
    ):
        train(lora)
    train(lora | {"out": "spare", "train.stop_at": 1})
    shutil.copyfile(Path("spare/checkpoints", shared.name), shared)
    assert_same_bytes(train(lora), twin)


@pytest.mark.parametrize("file", ["frozen.json", *slow("weights.safetensors")])
def test_a_damaged_checkpoint_is_passed_over_and_leaves_the_frozen_weights(lora, twin, file, command):
    train(lora | {"train.stop_at": 4})
    spoil(f"run/checkpoints/step-4/{file}")
    assert "Resuming from run/checkpoints/step-2" in command("train", "finetune", *words(lora)).stderr
    assert_same_bytes("run", twin)
    assert_no_orphans("run")


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"oops"), Path.unlink])
def test_frozen_weights_that_are_lost_during_a_run_are_written_again(lora, twin, harm, monkeypatch):
    def meddle(run):
        if run.step == 3:
            support.wait_for(lambda: checkpoint_steps("run"))
            harm(*shared_files("run"))

    train(lora | support.after_each_step(monkeypatch, meddle) | {"train.stop_at": 4, "checkpoint.keep": 1})
    Checkpoint(find_checkpoint("run", 4)).verify()
    assert_same_bytes(train(lora), twin)


def test_each_checkpoint_has_what_a_callback_wrote_to_frozen_weights(tiny, monkeypatch):
    live = {}

    def meddle(run):
        block = run.network.transformer.blocks[0]
        if run.step == 2:  # once, and to the same values in another order
            block.attention.query.weight.data.copy_(block.attention.query.weight.flip(0))
        if run.step > 1:
            run.network.packed.numpy()[6, 4] += 1
        live[run.step] = {f"model.{name}": value.clone() for name, value in run.network.state_dict().items()}

    settings = tiny | THAWING | support.after_each_step(monkeypatch, meddle) | {"checkpoint.keep": 0}
    support.train(settings | {"out": "run", "train.stop_at": 5})
    support.train(settings | {"out": "run"})
    for step in range(1, 9):
        saved = load_tensors("run", "weights", step)
        torch.testing.assert_close(saved, {name: live[step][name] for name in saved}, rtol=0, atol=0)
    own = {step: load_file(find_checkpoint("run", step) / "weights.safetensors") for step in (1, 2, 3, 8)}
    query = "model.transformer.blocks.0.attention.query.weight"
    assert [query in tensors for tensors in own.values()] == [False, True, False, False]
    assert ["model.packed" in tensors for tensors in own.values()] == [False, True, True, True]
    assert len(shared_files("run")) == 2


@pytest.mark.parametrize("layout", [{}, *slow(SHARDED)])
def test_a_hook_may_write_to_frozen_weights_in_each_phase(tiny, layout):
    phases = [{"train.steps": 3, "objective.factor": 2}, {"train.steps": 3, "objective.factor": 4}]
    settings = tiny | THAWING | layout | {"phases": phases, "checkpoint.keep": 1, "optim.schedule": "linear"}
    settings |= {"train.rollback.ratio": 9, "train.rollback.steps": 1, "train.rollback.patience": 1}
    whole = support.train(settings | {"out": "whole", "checkpoint.keep": 0})
    start, first, last = (load_tensors(whole, "weights", step) for step in (0, 3, 6))
    for name in (name for name in start if ".blocks.0." in name):
        assert first[name].equal(2 * start[name]) and last[name].equal(8 * start[name])
    assert last["model.packed"].equal(torch.arange(35, dtype=torch.uint8).view(7, 5))
    for stop in (1, 4, None):
        support.train(settings | {"out": "run", "train.stop_at": stop})
        assert_no_orphans("run")
    assert_same_bytes("run", whole)
    assert len(shared_files("run")) < len(shared_files(whole))


def test_weights_may_freeze_and_thaw_between_checkpoints(tiny, monkeypatch):
    def switch(run):
        run.network.transformer.blocks[1].requires_grad_(run.step not in (2, 3, 4))
        live[run.step] = {f"model.{name}": value.clone() for name, value in run.network.state_dict().items()}

    live = {}
    result = support.train(
        tiny | THAWING | support.after_each_step(monkeypatch, switch) | {"checkpoint.keep": 0}
    )
    for step in range(1, 9):
        saved = load_tensors(result, "weights", step)
        torch.testing.assert_close(saved, {name: live[step][name] for name in saved}, rtol=0, atol=0)


def test_a_rollback_undoes_a_change_to_frozen_weights(tiny):
    spiking = {"objective.name": "frozen_objective:SpikingWhileFrozen", "objective.bad_passages": [32]}
    rollback = {"train.rollback.ratio": 2, "train.rollback.patience": 3, "train.rollback.steps": 1}
    result = support.train(tiny | spiking | rollback | {"checkpoint.every": 1, "train.steps": 10})
    assert "rolled_back" in (result.folder / "etude-history.jsonl").read_text()
    assert load_tensors(result, "weights")["scar"] == 0
    assert_no_orphans(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.bool])
def test_a_fingerprint_sees_one_bit_of_any_byte_and_the_order(dtype):
    values = (torch.arange(15) % 5).to(dtype)
    seen = [fingerprints({"a": each})["a"] for each in (values, values.flip(0), values[1:], values[:0])]
    assert seen[0] == fingerprints({"a": values.clone()})["a"]
    for at in range(values.nbytes):
        for bit in (0,) if dtype == torch.bool else (0, 7):
            other = values.clone()
            other.view(torch.uint8)[at] ^= 1 << bit
            seen.append(fingerprints({"a": other})["a"])
    assert len(set(map(repr, seen))) == len(seen)


def test_a_fingerprint_sees_the_end_of_a_large_tensor_and_a_pair_of_signs():
    values = torch.ones(2**21 + 2)
    before = fingerprints({"a": values})
    values[-2:] *= -1
    assert fingerprints({"a": values}) != before


@pytest.mark.parametrize("name", ["0.3.0/lora", "0.3.0/lora-sharded", "0.4.0/lora", "0.4.0/lora-sharded"])
def test_frozen_weights_load_into_16_bits(name):
    stored = Checkpoint(support.ROOT / "tests/fixtures" / name / "checkpoints/step-3")
    saved = {key: lazy.read() for key, lazy in stored.tensors("weights").items()}
    live = {
        key: torch.empty_like(t, dtype=None if "lora" in key else torch.bfloat16) for key, t in saved.items()
    }
    stored.load_into("weights", live)
    assert all(live[key].float().equal(saved[key].float()) for key in saved)  # since their base had 16 bits


def test_overwrite_deletes_the_frozen_weights_and_no_file_of_the_users(lora):
    train(lora | {"train.stop_at": 2})
    (before,) = shared_files("run")
    write("run/checkpoints/frozen-notes.safetensors", "mine")
    train(lora | {"train.stop_at": 4})
    train(lora | {"model.lora.rank": None, "model.freeze": 1, "train.stop_at": 1}, overwrite=True)
    assert [path.name for path in Path("run/checkpoints.kept").iterdir()] == ["frozen-notes.safetensors"]
    assert len(shared_files("run")) == 1 and not before.exists()


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ({"../weights": []}, "names a file outside"),
        ({"frozen-0123456789abcdef": []}, "manifest.json is damaged"),
        ({"PART": "a"}, "frozen.json"),
        ({"PART": ["a"]}, "frozen.json is wrong about a"),
    ],
)
def test_a_wrong_list_of_frozen_weights_is_refused(twin, listing, message):
    copy = shutil.copytree(find_checkpoint(twin), Path("copy"))
    (part,) = Checkpoint(copy).frozen_parts()
    before = checkpoint.file_digest(copy / "frozen.json")
    after = checkpoint.file_digest(write(copy / "frozen.json", json.dumps(listing).replace("PART", part)))
    write(copy / "manifest.json", (copy / "manifest.json").read_text().replace(before, after))
    with pytest.raises(etude.ModelError, match=message):
        etude.load(copy, quiet=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("fault", "stride"), [("kill", 67), *slow(("kill", 1), ("full", 1))])
def test_a_fault_at_any_point_leaves_no_frozen_file_missing_or_over(tiny, fault, stride):
    settings = tiny | THAWING | {"train.steps": 3, "checkpoint.keep": 1, "objective.factor": 2, "out": "run"}
    settings |= {"train.rollback.ratio": 9, "train.rollback.steps": 1, "train.rollback.patience": 1}
    twin = support.train(settings | {"out": "twin"})

    def check():
        for step in checkpoint_steps("run"):
            Checkpoint(find_checkpoint("run", step)).verify()
        assert_same_bytes(support.train(settings), twin)
        assert_no_orphans("run")

    assert at_each_point(fault, stride, lambda: support.train(settings), check) > 100


@pytest.mark.slow
def test_a_run_keeps_its_frozen_weights_under_any_layout(lora, twin):
    mirrored = lora | {"checkpoint.mirror": "mirror"}
    train(mirrored | SHARDED | {"train.stop_at": 2})
    (shared,) = shared_files("run")
    assert shared.is_dir()
    shutil.rmtree("run")
    train(mirrored | {"train.stop_at": 3})
    train(mirrored | {"parallel.processes": 2, "train.stop_at": 4})
    train(mirrored | {"parallel.processes": 2, "parallel.tensor": 2})
    assert shared_files("run") == [shared] and len(shared_files("mirror")) == 1
    torch.testing.assert_close(
        load_tensors("run", "weights"), load_tensors(twin, "weights"), atol=1e-4, rtol=0
    )
    exports = (load_file(Path(run, "model/model.safetensors")) for run in ("run", twin))
    torch.testing.assert_close(*exports, atol=1e-4, rtol=0)
    train(mirrored | {"train.stop_at": 1}, overwrite=True)
    assert not shared.exists()
    assert_no_orphans("run"), assert_no_orphans("mirror")


def test_the_mirror_gets_and_gives_frozen_weights_once(lora, twin, has_links, monkeypatch):
    moved, hashed = [], []
    before_each(
        monkeypatch, RemoteFS, "upload", lambda _, source, path: moved.append(("up", Path(path).name))
    )
    before_each(monkeypatch, RemoteFS, "download", lambda _, path, to: moved.append(("down", to.name)))
    before_each(monkeypatch, checkpoint, "file_digest", lambda path: hashed.append(path.name))
    mirrored = lora | {"checkpoint.mirror": "mirror", "checkpoint.every": 1}
    train(mirrored | {"train.stop_at": 3})
    shutil.rmtree("run")
    assert_same_bytes(train(mirrored), twin)

    (shared,) = shared_files("run")
    assert [way for way, name in moved if name == shared.name] == ["up", "down"]
    assert hashed.count(shared.name) == 2  # before its upload, and as the run resumed
    assert list(Path("mirror").rglob("frozen-*")) == [Path("mirror/checkpoints", shared.name)]
    assert len(list(Path("run").rglob("frozen-*"))) == 1 + has_links * len(checkpoint_steps("run"))
    assert files_in("mirror").items() <= files_in("run").items()


@pytest.mark.parametrize("harm", [spoil, *slow(Path.unlink)])
def test_the_run_and_its_mirror_mend_each_others_frozen_weights(lora, twin, harm):
    mirrored = lora | {"checkpoint.mirror": "mirror"}
    train(mirrored | {"train.stop_at": 4})
    shutil.copytree("mirror", "harmed")
    harm(*shared_files("harmed"))
    with pytest.raises(etude.InputError, match="no intact checkpoint left"):
        train(mirrored | {"checkpoint.mirror": "harmed", "out": "new"})

    for path in list(Path("run").rglob("frozen-*")):
        harm(path)
    train(mirrored | {"train.stop_at": 5})
    shared_files("mirror")[0].unlink()
    assert_same_bytes(train(mirrored), twin)
    assert_no_orphans("run"), assert_no_orphans("mirror")


@pytest.mark.parametrize("operations", [12, *slow(*range(1, 60, 2))])
def test_an_upload_of_frozen_weights_may_be_cut_off_anywhere(tiny, operations, monkeypatch):
    phases = [{"train.steps": 1}, {"train.steps": 2, "objective.factor": 2}]
    settings = tiny | THAWING | {"phases": phases, "checkpoint.keep": 1, "optim.schedule": "linear"}
    mirrored, left = settings | {"checkpoint.mirror": "mirror", "out": "run"}, iter(range(operations))

    def fail(*_):
        if next(left, None) is None:
            raise UnreachableError("cut off.")

    support.train(mirrored | {"train.stop_at": 1})
    with monkeypatch.context() as patch:
        for method in ("upload", "delete"):
            before_each(patch, RemoteFS, method, fail)
        support.train(mirrored)
    Path("run").rename("first")
    assert_same_bytes(support.train(mirrored), "first")
    assert_no_orphans("run"), assert_no_orphans("mirror")


def test_the_plan_counts_frozen_weights_once(lora):
    settings = lora | {"checkpoint.every": 1, "checkpoint.keep": 0}
    disk = etude.plan("finetune", quiet=True, **settings).disk
    train(settings | {"train.stop_at": 5})
    (shared,) = shared_files("run")
    assert disk.frozen == sum(tensor.nbytes for tensor in load_file(shared).values())
    assert disk.checkpoint < disk.frozen and disk.total < 6 * disk.checkpoint + 3 * disk.frozen
    sizes = [path.stat().st_size for path in Path("run").rglob("*") if path.is_file()]
    used = etude.plan("finetune", quiet=True, **settings).disk.used
    assert used == sum(sizes) - 5 * shared.stat().st_size


def test_overwrite_knows_the_files_that_a_base_hands_down(base):
    start = etude.export(base(), "licensed", quiet=True)
    write(start / "README.md", "---\nlicense: mit\n---\n")
    settings = {"model": start, "data": task_rows.file_of("classify"), "train.steps": 1, "out": "run"}
    assert (etude.train("classify", quiet=True, **settings).folder / "model/etude_license.json").is_file()
    etude.train("classify", overwrite=True, quiet=True, **settings)
    assert not list(Path("run").glob("*.kept"))
