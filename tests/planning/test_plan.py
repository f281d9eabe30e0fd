"""`plan` against the runs that it describes, and against other ways to count."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import etude
from etude.hf.import_model import HubFormatModel
from etude.objectives.illustration import Illustration, Piece
from etude.objectives.pretrain.causal import Causal
from etude.planning.fake_tensors import FakeTensors
from etude.planning.machine import MachineOptions
from etude.planning.memory import Memory
from etude.planning.memory_tracker import MemoryTracker, describe_weights
from etude.planning.result import format_example
from etude.utils.files import HISTORY_FILE

import support
from cases import CASES, case_named
from support import series, train, words

RATED = {"tflops": 1}  # so that no step is timed
QUICK = ("examples", "classify")


class Shown(Causal):
    def illustrate(self, example, stream):
        pieces = [Piece("A \x1b[2J"), Piece("[MASK]", "cat"), Piece(" sat", " sat"), Piece(".\n", ".\n")]
        return Illustration(pieces, "Two kinds.")


class Unshown(Causal):
    def illustrate(self, example, stream):
        return None

    def forward(self, batch, carried):
        output = super().forward(batch, carried)
        return output._replace(terms={"loss": output.terms["loss"] * (1 / output.terms["loss"].item())})


def plan(settings, recipe="gpt", **machine):
    return etude.plan(recipe, quiet=True, machine=RATED | machine, **settings)


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_as_planned(planned, result, samples_answers=False):
    lines = (result.folder / HISTORY_FILE).read_text(encoding="utf-8").splitlines()
    started = [event for event in map(json.loads, lines) if "parameters" in event][-1]
    summary = support.read_summary(result.folder)
    assert (planned.folder, planned.steps) == (result.folder, summary["step"])
    if samples_answers:  # which may end before their limit
        assert not planned.tokens_are_exact
        assert 0.95 * planned.tokens <= summary["tokens"] <= planned.tokens
    else:
        assert planned.tokens_are_exact and planned.tokens == summary["tokens"]
    assert started["parameters"] == {"total": planned.parameters, "trained": planned.trained_parameters}
    assert started["environment"]["micro-batch"] == planned.phases[-1].micro_batch_size
    assert planned.dry_run_failure is None and planned.memory.activations > 0


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_a_run_is_as_planned(name, tiny):
    case = case_named(name, tiny)
    settings = case.settings(None, {"callbacks": None, "train.steps": 3})
    before = files_under("runs")
    planned = etude.plan(case.recipe, quiet=True, **settings)
    assert files_under("runs") == before and not planned.folder.exists()
    assert planned.status == "new" and planned.time.steps_timed and "measured here, over" in str(planned)

    result = train(settings, case.recipe)
    assert_as_planned(planned, result, samples_answers=name.startswith("grpo"))
    checkpoint = support.find_checkpoint(result.folder)
    tensors = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    tokenizer = sum(path.stat().st_size for path in checkpoint.glob("tokenizer*"))
    assert planned.disk.checkpoint + planned.disk.frozen == pytest.approx(tensors + tokenizer, rel=0.1)
    assert ("of frozen weights" in str(planned)) == any(checkpoint.glob("frozen-*"))
    assert planned.disk.checkpoints >= len(support.checkpoint_steps(result.folder))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_objective_is_planned_for_a_gpu(name, tiny):
    case = case_named(name, tiny)
    settings = case.settings(None, {"train.activation_checkpointing": True, "model.dropout": 0.1})
    planned = plan(settings, case.recipe, device="cuda", devices=2)
    assert planned.dry_run_failure is None and planned.fits and planned.time.operations > 0


@pytest.mark.parametrize("name", ["embedder", "seq2seq", "transcribe_whisper"])
def test_a_model_on_the_hub_is_planned_with_its_files_but_without_its_weights(name, tiny, monkeypatch):
    case = case_named(name, tiny)
    settings = case.settings(None, {"callbacks": None, "train.steps": 3})
    if not settings.get("model.pretrained"):
        start = train(case.settings(Path("start").absolute(), {"train.steps": 1}), case.recipe)
        settings = {"model.pretrained": start.folder / "model", "data.train": settings["data.train"]}
    recipe = name.partition("_")[0]
    expected = plan(settings, recipe).parameters
    monkeypatch.setattr(HubFormatModel, "is_local", False)
    monkeypatch.delattr(HubFormatModel, "tensors")
    assert plan(settings, recipe).parameters == expected


def test_a_teachers_logits_are_stored_though_the_device_is_not_here(stories, trained):
    settings = {"objective.teacher": trained().folder, "objective.stored_logits": 2, "data.cache": "cache"}
    settings |= {"data.train": stories, "data.seq_len": 16, "train.steps": 1}
    assert plan(settings, "distill", device="cuda").fits


def test_phases_epochs_and_what_is_left(tiny):
    phases = [{"train.steps": 2}, {"train.epochs": 0.1, "data.seq_len": 24, "train.batch_size": 5}]
    settings = tiny | {"phases": phases, "train.micro_batch_size": 6, "data.packing": False}
    whole = plan(settings)
    assert [(each.number, each.batch_size, each.micro_batch_size) for each in whole.phases] == [
        (1, 8, 6),
        (2, 5, 5),
    ]
    paused = train(settings | {"train.stop_at": 3})
    before, rest = files_under("runs"), plan(settings)
    assert files_under("runs") == before
    assert (rest.status, rest.step, len(rest.phases)) == ("begun", 3, 1)
    assert rest.tokens - rest.tokens_left == support.read_summary(paused.folder)["tokens"]
    assert f"at step 3 of {whole.steps}" in str(rest) and f"{whole.steps - 3} are left" in str(rest)

    result = train(settings)
    assert_as_planned(whole, result)
    assert_as_planned(rest, result)
    done = plan(settings)
    assert (done.status, done.tokens, done.tokens_left, done.time.seconds) == ("finished", whole.tokens, 0, 0)
    with torch.inference_mode():
        before, anew = files_under("runs"), plan(settings | {"overwrite": True})
    assert (anew.status, anew.tokens_left, anew.dry_run_failure) == ("new", whole.tokens, None)
    assert files_under("runs") == before


def test_a_branch_and_refusals(tiny, trained):
    parent = trained().folder
    branch = {"train.branch_from": support.find_checkpoint(parent), "train.steps": 82, "train.device": "cpu"}
    planned = plan(branch)
    assert planned.step == 80 and not Path("runs").exists()
    assert_as_planned(planned, train(branch))

    support.write("taken/config.yaml", "mine")
    for settings in (
        branch | {"train.steps": 80},
        tiny | {"out": parent},
        tiny | {"out": "taken"},
        tiny | {"out": "taken/config.yaml/run"},
        tiny | {"parallel.tensor": 1, "parallel.offload": True},
    ):
        with pytest.raises(etude.InputError) as by_plan:
            plan(settings)
        with pytest.raises(type(by_plan.value)) as by_train:
            train(settings)
        assert str(by_plan.value) == str(by_train.value)


def test_fake_work_takes_what_real_work_does():
    """The references are PyTorch's profiler and its counter of operations."""

    def step(network, inputs):
        network(inputs).square().sum().backward()

    layers = [torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.LayerNorm(512), torch.nn.Linear(512, 32)]
    network, inputs = torch.nn.Sequential(*layers), torch.ones(1000, 64)
    with FlopCounterMode(display=False) as counter:
        step(network, inputs)
    network.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        step(network, inputs)
    network.zero_grad()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()

    fakes = FakeTensors()
    for parameter in network.parameters():
        parameter.data = fakes.like(parameter)
    tracker = MemoryTracker(describe_weights(network))
    with fakes, fakes.reporting_to(tracker):
        step(network, inputs)
    assert all(fakes.is_fake(parameter.grad) for parameter in network.parameters())
    assert tracker.flops == counter.get_total_flops()
    assert tracker.timeline().peak() == pytest.approx(int(peak), rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"train.activation_checkpointing": True},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"train.activation_checkpointing": True, "model.dropout": 0.1}, marks=pytest.mark.slow),
        pytest.param({"model.experts": 4, "model.expert_every": 2}, marks=pytest.mark.slow),
    ],
)
def test_one_block_stands_for_those_like_it(tiny, monkeypatch, settings):
    deep = tiny | {"model.layers": 8} | settings
    deep |= {"train.batch_size": 64, "train.micro_batch_size": 32, "optim.name": "adamw"}
    replayed = plan(deep, device="cuda")
    monkeypatch.setattr("etude.planning.dry_run._MIN_LAYERS_TO_REPLAY", 9)
    whole = plan(deep, device="cuda")
    assert replayed.dry_run_failure is None and whole.dry_run_failure is None
    assert replayed.memory.activations == pytest.approx(whole.memory.activations, rel=0.03)
    assert replayed.time.operations == pytest.approx(whole.time.operations, rel=1e-3)


def test_attention_in_tiles_is_traced_though_its_bias_is_fake(tiny):
    """Relative positions make the bias from the weights, and rows over 64 tokens have several tiles."""
    planned = plan(tiny | {"data.seq_len": 128, "train.steps": 1}, "xl")
    assert planned.dry_run_failure is None


def test_a_large_model_gets_a_layout_that_fits(tiny):
    """16 bytes a parameter for AdamW and 6 operations a token are the numbers that everyone uses."""
    large = tiny | {"model.layers": 8, "model.hidden": 6144, "model.heads": 48, "model.kv_heads": 6}
    large |= {"optim.name": "adamw", "data.seq_len": 256, "train.batch_size": 64, "train.steps": 2}
    machine = {"device": "cuda", "devices": 2, "memory": "16GB"}
    planned = plan(large | {"data.valid": 0}, **machine)
    memory, suggestion = planned.memory, planned.suggestion
    assert memory.weights + memory.gradients + memory.optimizer == 16 * planned.parameters > 48e9
    assert planned.time.operations == pytest.approx(6 * planned.parameters * planned.tokens, rel=0.03)
    assert not planned.fits and suggestion.devices == suggestion.settings["parallel.processes"] > 2
    offloaded = replace(planned, memory=Memory(0, 0, 0, 10**9, 0, 0, on_host=10**11))
    assert "it does not fit" in str(planned) and "the host's part does not fit" in str(offloaded)
    assert "never been checked on a GPU" in str(planned) and "not measured" in str(planned)

    pasted = dict(word.split("=") for word in str(planned).partition("with:\n")[2].splitlines()[0].split())
    again = plan(large | pasted | {"data.valid": 0}, **machine | {"devices": None})
    assert again.fits and again.suggestion is None and again.memory == suggestion.memory
    assert again.memory.weights * suggestion.devices == pytest.approx(4 * planned.parameters, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings", "machine", "keys"),
    [
        ("gpt", {}, {"memory": "5GB"}, {"train.micro_batch_size"}),
        ("gpt", {}, {"memory": "2.3GB", "devices": 4}, {"parallel.shard"}),
        ("gpt", {"model.experts": 8}, {"memory": "4GB", "devices": 8}, {"parallel.shard"}),
        ("gpt", {"train.micro_batch_size": "auto"}, {"memory": "5GB"}, None),
        ("gpt", {"train.micro_batch_size": "auto"}, {"memory": "2.3GB", "devices": 4}, {"parallel.shard"}),
        ("supernet", {"data.seq_len": 512}, {"memory": "3GB", "devices": 4}, {"parallel.shard"}),
    ],
)
def test_suggestions_are_accepted_and_fit(tiny, recipe, settings, machine, keys):
    shape = {"model.layers": 8, "model.hidden": 1024, "model.heads": 16, "data.seq_len": 512}
    settings = tiny | shape | {"train.batch_size": 64} | settings
    planned = plan(settings, recipe, device="cuda", **machine)
    if keys is None:
        assert planned.fits and "at most" in str(planned)
        return
    assert planned.suggestion.devices is None and keys <= planned.suggestion.settings.keys()
    again = plan(settings | planned.suggestion.settings, recipe, device="cuda", **machine)
    assert again.fits and again.memory == planned.suggestion.memory


_PEAK = """
import etude, json, sys, torch
from etude.distributed.device import peak_memory
plan = etude.plan(sys.argv[1], quiet=True, **json.loads(sys.argv[2]))
print(json.dumps([plan.as_dict(), peak_memory(torch.device("cpu"))]))
"""


def planned_apart(recipe, settings):
    """Return the plan from a new process, and the peak memory of planning."""
    arguments = [sys.executable, "-c", _PEAK, recipe, json.dumps(settings, default=str)]
    return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="its units")
def test_seventy_billion_parameters_are_not_allocated(stories):
    settings = {"model.size": "70b", "parallel.processes": 64, "parallel.shard": True, "train.device": "cuda"}
    planned, peak = planned_apart("gpt", settings | {"data.train": stories})
    assert planned["parameters"] == pytest.approx(70e9, rel=0.05) and peak < 1.5e9
    assert planned["memory"]["weights"] == pytest.approx(4 * planned["parameters"] / 64)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="its units")
def test_a_model_for_the_transformers_backend_is_planned_from_its_config(stories, trained):
    shutil.copytree(trained().folder / "tokenizer", "large")
    config = {"model_type": "gpt_neox", "architectures": ["GPTNeoXForCausalLM"], "vocab_size": 512}
    config |= {
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "num_hidden_layers": 6,
        "num_attention_heads": 32,
    }
    support.write("large/config.json", json.dumps(config))
    settings = {"model.pretrained": "large", "data.train": stories, "train.device": "cuda"}
    planned, peak = planned_apart("finetune", settings)
    assert planned["parameters"] == pytest.approx(6 * 12 * 4096**2, rel=0.01) and peak < 1.5e9
    assert planned["dry_run_failure"] is None


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the allocator is glibc's")
def test_memory_is_within_a_fifth_of_the_measured_peak(tiny):
    settings = tiny | {"model.hidden": 512, "model.layers": 4, "data.seq_len": 128, "train.steps": 3}
    planned = json.loads(
        support.run("plan", "gpt", *words(settings), "--tflops", 1, "--json", fork=False).stdout
    )
    assert support.run("train", "gpt", *words(settings), fork=False).returncode == 0
    measured = max(series(Path(planned["folder"]), "memory/peak_bytes").values())
    assert planned["memory"]["total"] == pytest.approx(measured, rel=0.2)


@pytest.mark.slow
def test_a_runs_peak_memory_is_not_its_parents(tiny):
    ballast = torch.ones(2**28)
    assert support.run("train", "gpt", *words(tiny), "out=run", fork=False).returncode == 0
    assert 1e8 < max(series(Path("run"), "memory/peak_bytes").values()) < ballast.nbytes


def test_the_command(command, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    arguments = "plan", "gpt", *words(tiny), "objective.name=test_plan:Shown", "--tflops", 1
    ended = command(*arguments, "--devices", 10)
    assert "train.batch_size=8 leaves 2 of the 10 data-parallel ranks without a row" in ended.stderr
    text = ended.stdout
    assert "A \\x1b[2J⟦[MASK]→cat⟧⟦ sat.\\n⟧\n" in text and "Two kinds." in text and "\x1b" not in text
    assert "Warning: the disk may be" in text

    hidden = json.loads(command(*arguments, "data.confidential=true", "--json").stdout)
    assert hidden["example"] is None and hidden["steps"] == 8 and hidden["memory"]["total"] > 0
    for options, message in (
        (["--memory", "80"], "--memory 80: should be a size with its unit"),
        (["--tflops", "1e-320"], "--tflops 1e-320: should be greater"),
        (["--devices", 0], "--devices 0: should be greater"),
        (["--devices", 2, "parallel.processes=4"], "4 processes need a cpu device each, but there are 2."),
    ):
        refused = command(*arguments, *options)
        assert refused.returncode == 2 and message in refused.stderr


@pytest.mark.parametrize("memory", ["80GB", "80 g", 80 * 10**9, 80e9])
def test_the_ways_to_write_a_size(memory):
    assert MachineOptions(memory=memory).memory == 80 * 10**9


def test_an_objective_that_shows_nothing_and_cannot_run_on_zeros(tiny):
    planned = plan(tiny | {"objective.name": Unshown})
    assert isinstance(planned, etude.Plan) and repr(planned) == str(planned)
    assert "Example  this objective shows none" in str(planned)
    assert "a pass over zeros raised ZeroDivisionError" in str(planned) and planned.time.seconds > 0


def test_a_long_example_keeps_its_ends_and_whole_marks():
    def bracketed(target):
        return f"<{target}>"

    answered = format_example([Piece("Start " + "word " * 500 + "⟦end⟧"), Piece("", "yes")], bracketed)
    assert answered.startswith("Start word") and answered.endswith("\\u27e6end\\u27e7<⟦→yes⟧>")
    pieces = [piece for index in range(300) for piece in (Piece(f" {index} "), Piece("[MASK]", "x"))]
    masked = format_example(pieces, str)
    assert masked.startswith(" 0 ⟦[MASK]→x⟧") and masked.endswith(" 299 ⟦[MASK]→x⟧") and " … " in masked
    assert max(len(answered), len(masked)) < 520 and masked.count("⟦") == masked.count("⟧")
