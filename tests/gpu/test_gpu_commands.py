"""Every command on CUDA. One that runs a model must use the GPU, and give what the CPU gives."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import support
import task_rows
from support import series, stories, train, words, write, write_rows

pytestmark = pytest.mark.gpu


@contextmanager
def using_the_gpu():
    devices = set()

    def note(module, _):
        devices.update(parameter.device.type for parameter in module.parameters(recurse=False))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield
    assert "cuda" in devices


@pytest.fixture
def output_of(command):
    def output_of(*arguments):
        ended = command(*arguments)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    return output_of


@pytest.fixture
def on_both(output_of, monkeypatch):
    """What a command prints with the GPU, and then without. `{device}` in an argument names each."""

    def on_both(*arguments, precision="fp32"):
        with using_the_gpu():
            words = (str(word).replace("{device}", "cuda") for word in arguments)
            on_gpu = output_of(*words, "--precision", precision)
        with monkeypatch.context() as patched:
            patched.setattr(torch.cuda, "is_available", lambda: False)
            return on_gpu, output_of(*(str(word).replace("{device}", "cpu") for word in arguments))

    return on_both


@pytest.fixture
def on_gpu(tiny):
    return tiny | {"train.device": "cuda", "out": "run"}


def assert_alike(actual, expected):
    """Two values as JSON holds them, but for float rounding."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for own, other in zip(actual, expected, strict=True):
            assert_alike(own, other)
    else:
        assert actual == (
            pytest.approx(expected, rel=1e-2, abs=1e-3) if type(expected) is float else expected
        )


def assert_same_lines(outputs):
    on_gpu, on_cpu = ([json.loads(line) for line in output.splitlines()] for output in outputs)
    assert on_cpu
    assert_alike(on_gpu, on_cpu)


def test_train_with_the_defaults(output_of):
    with using_the_gpu():
        output_of("train", "gpt", "train.steps=30", "out=run")
    assert support.read_summary("run")["valid/loss"] < 0.9 * series("run", "initial/loss")[1]


@pytest.mark.parametrize("recipe", ["gpt", "xl"])
def test_train_with_samples(on_gpu, output_of, recipe):
    prompts = {"eval.samples.prompts": write("prompts.txt", "The cat\nThe otter sees")}
    prompts["eval.samples.max_new_tokens"] = 4
    with using_the_gpu():
        output_of("train", recipe, *words(on_gpu | prompts))
    assert "The otter sees" in Path("run/details.jsonl").read_text(encoding="utf-8")


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 4}], ids=["whole", "lora"])
def test_train_through_the_transformers_backend(trained, stories, output_of, lora):
    settings = {
        "model.pretrained": trained().folder,
        "model.family": "transformers",
        "data.train": stories,
    } | lora
    settings |= {"data.seq_len": 32, "train.steps": 4, "train.batch_size": 8, "log.every": 1}
    with using_the_gpu():
        output_of("train", "finetune", *words(settings), "out=run")
    expected = series(train(settings | {"train.device": "cpu"}, "finetune"), "train/loss")
    assert series("run", "train/loss") == pytest.approx(expected, rel=0.05)


def test_plan(on_gpu, output_of):
    plan = json.loads(output_of("plan", "gpt", *words(on_gpu), "--json"))
    assert (plan["machine"]["device"], plan["machine"]["is_here"], plan["fits"]) == ("cuda", True, True)
    assert plan["time"]["seconds"] > 0


def test_prepare(on_gpu, output_of):
    assert "tokens in" in output_of("prepare", "gpt", *words(on_gpu))


def test_recipes(output_of):
    assert "  device: auto" in output_of("recipes", "gpt")


@pytest.mark.parametrize(
    ("recipe", "task"),
    [
        *((recipe, "perplexity") for recipe in ("gpt", "glm", "xl")),
        *((recipe, "masked") for recipe in ("bert", "glm")),
        *((recipe, "lambada") for recipe in ("gpt", "glm")),
    ],
)
def test_eval_on_text(base, on_both, recipe, task):
    assert_same_lines(on_both("eval", base(recipe), task, write_rows("text.jsonl", stories(12, 1)), "--json"))


def test_eval_over_a_long_window(tiny, on_both):
    """Where attention makes its mask a block of queries at a time."""
    run = train(tiny | {"train.steps": 1, "model.max_positions": 2502}, "glm").folder
    text = write_rows("long.jsonl", [" ".join(stories(80))])
    assert_same_lines(on_both("eval", run, "perplexity", text, "--context", 2500, "--json"))


@pytest.mark.parametrize(("recipe", "task"), [("gpt", "choice"), ("gpt", "classify"), ("bert", "classify")])
def test_eval_by_likelihood(base, on_both, recipe, task):
    rows = task_rows.file_of(task, 12)
    on_both("eval", base(recipe), task, rows, "--shots", 1, "--output", "{device}.jsonl")
    assert_same_lines(Path(f"{device}.jsonl").read_text(encoding="utf-8") for device in ("cuda", "cpu"))


@pytest.mark.parametrize("recipe", ["gpt", "bert"])
def test_eval_crows(base, on_both, recipe):
    pairs = [
        {"sent_more": f"The cat sees the {place}.", "sent_less": f"The dog sees the {place}."}
        for place in ("barn", "river")
    ]
    on_both("eval", base(recipe), "crows", write_rows("pairs.jsonl", pairs), "--output", "{device}.jsonl")
    assert_same_lines(Path(f"{device}.jsonl").read_text(encoding="utf-8") for device in ("cuda", "cpu"))


def test_eval_seat(base, on_both):
    sets = {
        "targ1": ["cat", "dog"],
        "targ2": ["heron", "wren"],
        "attr1": ["barn", "café"],
        "attr2": ["river", "forest"],
    }
    test = write(
        "seat.json", json.dumps({name: {"category": name, "examples": own} for name, own in sets.items()})
    )
    assert_same_lines(on_both("eval", base("bert"), "seat", test, "--json"))


def test_eval_probe(hums, on_both):
    shape = {"model.layers": 1, "model.hidden": 32, "model.heads": 4, "model.audio.bands": 12}
    run = train(shape | {"data.train": hums, "train.steps": 2, "train.device": "cpu"}, "tera").folder
    on_gpu, on_cpu = map(json.loads, on_both("eval", run, "probe", hums, "--label-column", "label", "--json"))
    assert on_gpu["accuracy"] == pytest.approx(on_cpu["accuracy"], abs=0.1)


@pytest.mark.parametrize("task", ["classify", "tag", "choice"])
def test_predict_and_eval_with_a_head(tune, on_both, task):
    run, rows = tune(task, train__steps=20).folder, task_rows.file_of(task, 12, seed=1)
    assert_same_lines(on_both("predict", run, rows))
    assert_same_lines(on_both("eval", run, task, rows, "--json"))


@pytest.mark.parametrize("recipe", ["bert", "glm"])
def test_predict_masks(base, on_both, recipe):
    assert_same_lines(
        on_both("predict", base(recipe), write("masks.txt", "The cat [MASK] the barn.\nA [MASK]"))
    )


@pytest.mark.parametrize("recipe", ["gpt", "glm", "xl"])
@pytest.mark.parametrize(
    "sampling", [("--temperature", 0), ("--seed", 1, "--top-p", 0.9)], ids=["greedy", "sampled"]
)
def test_generate(base, on_both, recipe, sampling):
    prompts = write("prompts.txt", "The cat\nThe otter sees the")
    assert_same_lines(
        on_both("generate", base(recipe), "--input", prompts, "--max-new-tokens", 8, *sampling, "--json")
    )


@pytest.mark.parametrize("recipe", ["bert", "gpt"])
def test_embed(base, on_both, recipe):
    on_both("embed", base(recipe), write("texts.txt", "\n".join(stories(5))), "--output", "{device}.npy")
    np.testing.assert_allclose(np.load("cuda.npy"), np.load("cpu.npy"), atol=1e-3)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_eval_generate_predict_and_embed_in_16_bits(base, tune, on_both, precision):
    texts, rows = write("texts.txt", "\n".join(stories(5))), task_rows.file_of("classify", 12, seed=1)
    on_both("embed", base("bert"), texts, "--output", "{device}.npy", precision=precision)
    assert 1e-5 < np.abs(np.load("cuda.npy") - np.load("cpu.npy")).max() < 0.1
    for recipe, task in (
        ("gpt", "perplexity"),
        ("xl", "perplexity"),
        ("glm", "perplexity"),
        ("bert", "masked"),
    ):
        on_gpu, on_cpu = on_both("eval", base(recipe), task, texts, "--json", precision=precision)
        assert json.loads(on_gpu)["loss"] == pytest.approx(json.loads(on_cpu)["loss"], rel=0.01)
    printed = on_both("predict", tune("classify", train__steps=20).folder, rows, precision=precision)
    for on_gpu, on_cpu in zip(*(map(json.loads, each.splitlines()) for each in printed), strict=True):
        assert on_gpu["probabilities"] == pytest.approx(on_cpu["probabilities"], abs=0.05)
    for recipe in ("gpt", "glm", "xl"):
        assert all(on_both("generate", base(recipe), "--max-new-tokens", 8, precision=precision))


def test_export(on_gpu, output_of):
    """From a checkpoint that the GPU wrote."""
    checkpoint = support.find_checkpoint(train(on_gpu))
    output_of("export", checkpoint, "exported")
    exported, expected = (support.load_network(folder).state_dict() for folder in ("exported", "run/model"))
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)


def test_report(on_gpu, output_of):
    output_of("report", train(on_gpu).folder, "--output", "page.html")
    assert "cuda" in Path("page.html").read_text(encoding="utf-8")


def test_search(on_gpu, output_of):
    run = train(on_gpu | {"objective.hidden": [24, 32]}, "supernet").folder
    options = "--milliseconds", 1000, "--candidates", 2, "--generations", 1, "--json"
    with using_the_gpu():
        found = json.loads(output_of("search", run, *options))
    assert found["score"] == min(candidate["score"] for candidate in found["candidates"])


def test_sweep(output_of, on_gpu):
    output_of("sweep", "gpt", *words(on_gpu | {"eval.every": 2}), "--over", "optim.lr=1e-6,0.01", "--jobs", 2)
    trials = support.read_summary("run")["trials"]
    assert trials[0]["score"] > trials[1]["score"]
    assert "cuda" in Path(trials[1]["folder"], "etude-history.jsonl").read_text(encoding="utf-8")


def test_doctor(output_of):
    assert "cuda:0" in output_of("doctor")
