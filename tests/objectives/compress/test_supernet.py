"""Slicing, the search, sub-models as models, and ONNX."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import etude
from etude.hf.export_model import extract_sub_model, sub_model_config
from etude.hf.families.encoders import BERT
from etude.model.backbone import ModelInput
from etude.model.layout import Layout
from etude.model.lazy_weights import build_on_meta, materialize
from etude.model.networks import MaskedLM, NativeNetwork
from etude.model.supernet import SearchSpace, Shape
from etude.model.transformer import Transformer, sub_model_layers
from etude.objectives.compress.search import LatencyPredictor, Strategy, explore, shapes_within_budget
from etude.utils.rng import Stream

import support
import task_rows
from support import randomise, train

WHOLE = BERT.make_architecture(vocab_size=50, max_positions=16, layers=3, hidden=32, heads=4, ffn=48)
SHAPES = {"fewer heads": Shape(2, 24, 20, 3, 24), "narrower heads": Shape(2, 20, 28, 4, 12)}
TOKENS, LAYOUT = torch.arange(10, 22), Layout.of([7, 5], causal=False)
SPACE = SearchSpace(
    range(1, 7), range(128, 385, 16), range(256, 1537, 32), [(12, qkv) for qkv in range(132, 385, 12)]
)


def sliced_states(network, shape):
    return network.transformer.run(
        sub_model_layers(
            network.transformer, build_on_meta(Transformer, sub_model_config(network.architecture, shape))
        ),
        ModelInput(LAYOUT, TOKENS),
    ).hidden_states


@pytest.mark.parametrize("mode", SHAPES)
def test_extracted_and_sliced_models_agree(mode):
    network = randomise(MaskedLM(WHOLE)).eval()
    small = materialize(extract_sub_model(network, SHAPES[mode])).eval()
    torch.testing.assert_close(
        small.backbone(ModelInput(LAYOUT, TOKENS)).hidden_states,
        sliced_states(network, SHAPES[mode]),
        atol=1e-5,
        rtol=0,
    )
    assert small.head.weight is small.token_embedding.weight


@pytest.mark.parametrize(
    ("mode", "features"),
    [
        ("fewer heads", list(range(24))),
        ("narrower heads", [8 * head + at for head in range(4) for at in range(3)]),
    ],
)
def test_gradients_vanish_outside_the_slices(mode, features):
    network, shape = randomise(MaskedLM(WHOLE)).eval(), SHAPES[mode]
    (sliced_states(network, shape) * torch.randn(12, shape.hidden)).sum().backward()
    block, hidden, ffn = network.transformer.blocks[1], list(range(shape.hidden)), list(range(shape.ffn))
    for layer, rows, columns in [
        *(
            (own, features, hidden)
            for own in (block.attention.query, block.attention.key, block.attention.value)
        ),
        (block.attention.output, hidden, features),
        (block.mlp.up, ffn, hidden),
        (block.mlp.down, hidden, ffn),
        (network.token_embedding, TOKENS.tolist(), hidden),
    ]:
        touched = layer.weight.grad != 0
        assert [touched.any(dim=dim).nonzero().flatten().tolist() for dim in (1, 0)] == [rows, columns]
    assert block.mlp_norm.weight.grad.nonzero().flatten().tolist() == hidden
    assert all(parameter.grad is None for parameter in network.transformer.blocks[2].parameters())


def test_each_size_is_drawn_uniformly():
    drawn = [SPACE.sample(Stream(0).fork(index)) for index in range(3000)]
    assert np.bincount([shape.layers for shape in drawn])[1:] == pytest.approx([500] * 6, abs=70)
    assert {shape.qkv for shape in drawn} == set(range(132, 385, 12))
    assert abs(np.corrcoef([(shape.hidden, shape.ffn) for shape in drawn], rowvar=False)[0, 1]) < 0.06


def cost(shape):
    return 0.3 + shape.layers * (0.2 + shape.hidden * (4 * shape.qkv + 2 * shape.ffn) / 4e5)


@pytest.fixture(scope="module")
def predictor():
    shapes, noise = [SPACE.sample(Stream(1).fork(index)) for index in range(100)], np.random.default_rng(0)
    return LatencyPredictor.fitted(shapes, [cost(shape) * noise.normal(1, 0.05) for shape in shapes])


def test_the_predictor_finds_the_cost_under_the_noise_and_reports_the_noise(predictor):
    shapes = [SPACE.sample(Stream(2).fork(index)) for index in range(50)]
    assert predictor(shapes) == pytest.approx(list(map(cost, shapes)), rel=0.12)
    assert 0.02 < predictor.relative_error < 0.07


@pytest.mark.parametrize(("method", "count"), [("random", 25), ("fast", 25), ("evolutionary", 100)])
def test_candidates_meet_the_budget_and_never_repeat(predictor, method, count):
    asked, allowed = [], shapes_within_budget(SPACE, predictor, 5.0, method)
    explore(SPACE, allowed, Strategy(method, 25, 4, 0), lambda shape: asked.append(shape) or shape.hidden)
    assert len(asked) == len(set(asked)) == count
    assert predictor(asked).min() >= 0.85 * 5 and predictor(asked).max() <= 1.1 * 5
    assert all(1.6 <= s.ffn / s.hidden <= 1.9 and 0.7 <= s.qkv / s.hidden <= 1 for s in asked) == (
        method == "fast"
    )


def test_evolution_beats_as_many_random_draws(predictor):
    allowed = shapes_within_budget(SPACE, predictor, 5.0, "random")

    def best(method, candidates):
        def fitness(shape):
            return -abs(shape.hidden - 256) / 16 - abs(shape.ffn - 768) / 32 - abs(shape.qkv - 240) / 12

        return np.mean(
            [
                max(explore(SPACE, allowed, Strategy(method, candidates, 8, seed), fitness).values())
                for seed in range(8)
            ]
        )

    assert best("evolutionary", 10) > best("random", 80)


@pytest.fixture(scope="module")
def supernets(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("supernets")
    text = support.write_rows(folder / "text.jsonl", [row["text"] for row in task_rows.classify()])
    settings = {"data.train": text, "data.seq_len": 32, "train.steps": 40, "train.batch_size": 8}
    shape = {"model.layers": 4, "model.hidden": 32, "model.heads": 4, "tokenizer.vocab_size": 320}
    return {
        "masked": train(settings | shape | {"out": folder / "masked"}, "supernet"),
        "taught": train(settings | {"objective.teacher": base("bert"), "out": folder / "taught"}, "supernet"),
    }


def test_a_supernet_starts_as_its_teacher_and_its_sub_models_learn(supernets):
    first, last = support.read_metrics(supernets["taught"])[0], supernets["taught"].metrics
    assert (
        first["initial/largest_loss"] < 1e-8 and last["valid/smallest_loss"] < first["initial/smallest_loss"]
    )
    assert last["valid/loss"] == pytest.approx(
        np.mean([last[f"valid/{n}_loss"] for n in ("smallest", "middle", "largest")])
    )


def test_it_resumes_from_its_config(base, stories):
    settings = {"objective.teacher": base("bert"), "objective.student": "cut", "data.train": stories}
    run = train(settings | {"train.steps": 2, "train.stop_at": 1}, "supernet")
    assert train({}, run.folder / "config.yaml").status == "finished"


def test_a_sub_model_goes_on_learning_the_states_of_a_teacher_without_a_head(supernets, stories):
    teacher = supernets["taught"]
    settings = {"objective.teacher": teacher, "data.train": stories, "train.steps": 10, "optim.lr": 0.003}
    settings["model.pretrained"] = etude.export(teacher, "small", shape="layers=1,hidden=16", quiet=True)
    run = train(settings, "distill")
    assert (
        run.metrics["valid/loss"] == run.metrics["valid/hidden_loss"] < support.series(run, "initial/loss")[1]
    )
    with pytest.raises(etude.ConfigError, match="the teacher has no head"):
        train(settings | {"objective.kl_weight": 1}, "distill")
    lists = task_rows.word_lists() | {"model.pretrained": teacher, "data.train": stories, "train.steps": 1}
    assert "valid/language_loss" not in train(lists, "debias").metrics


def test_a_head_is_kept_though_the_config_does_not_name_it(base):
    config = etude.export(base("bert"), "copy", quiet=True) / "config.json"
    config.write_text(config.read_text().replace("BertForMaskedLM", "BertModel"))
    assert etude.load("copy", quiet=True).network.kind == "masked"


def test_the_teacher_runs_once_a_batch(base, tiny, monkeypatch):
    calls, traced = [], NativeNetwork.traced
    monkeypatch.setattr(
        "etude.model.networks.NativeNetwork.traced", lambda *given: calls.append(1) or traced(*given)
    )
    settings = {"objective.teacher": base("bert"), "objective.samples": 3, "data.valid": 0, "train.steps": 2}
    train(settings | {"data.train": tiny["data.train"], "train.batch_size": 4}, "supernet")
    assert len(calls) == 2


@pytest.mark.parametrize("mode", ["masked", *support.slow("taught")])
@pytest.mark.parametrize(
    ("shape", "stock"), [("layers=1,hidden=16,ffn=24,heads=2", True), ("hidden=24,qkv=16", False)]
)
def test_a_named_sub_model_is_exported_and_trains_on(supernets, tune, command, mode, shape, stock):
    assert command("export", supernets[mode].folder, "small", "--shape", shape).returncode == 0
    whole, small = (etude.load(source, quiet=True).network for source in (supernets[mode], "small"))
    expected = sliced_states(whole, Shape.parse(shape, whole.architecture))
    torch.testing.assert_close(small.states(ModelInput(LAYOUT, TOKENS), 9), expected, atol=1e-5, rtol=0)
    assert (json.loads(Path("small/config.json").read_text())["model_type"] == "bert") == stock
    if stock:
        theirs = transformers.AutoModel.from_pretrained("small")(TOKENS[None, :7]).last_hidden_state[0]
        torch.testing.assert_close(theirs, expected[:7], atol=1e-4, rtol=0)
    text = support.write_rows("more.jsonl", support.stories(30))
    for recipe, data in (("classify", None), ("finetune", text)):
        run = tune(recipe, data, Path("small").absolute(), train__steps=10)
        assert run.metrics["valid/loss"] < support.series(run, "initial/loss")[1]


@pytest.fixture
def steady_machine(monkeypatch):
    """Latency as a formula, so that what is tested is the search and not this machine."""

    def milliseconds(networks, length, rounds=1):
        return [cost(Shape.of(replace(n.architecture, hidden=30 * n.architecture.hidden))) for n in networks]

    monkeypatch.setattr("etude.workflows.search.milliseconds", milliseconds)


def test_the_winner_is_the_best_that_is_measured_within_the_budget(supernets, steady_machine, command):
    ended = command("search", supernets["masked"].folder, "--speedup", 2, "--candidates", 5, "--json")
    found = json.loads(ended.stdout)
    rows = found["candidates"]
    assert len({row["shape"] for row in rows}) == len(rows) > 5 and found["speedup"] >= 2
    assert [row["score"] for row in rows] == sorted(row["score"] for row in rows)
    assert found["shape"] == next(row["shape"] for row in rows if row["speedup"] >= 2)
    model = etude.load(found["model"], quiet=True)
    assert str(Shape.of(model.network.architecture)) == found["shape"]
    assert found["shape"] in Path(found["model"], "README.md").read_text(encoding="utf-8")
    assert found["shape"] in supernets["masked"].report.read_text(encoding="utf-8")
    text = support.write_rows("text.jsonl", [row["text"] for row in task_rows.classify(seed=2)])
    assert etude.eval(found["model"], "masked", text, quiet=True)["loss"] == pytest.approx(
        found["score"], rel=0.25
    )


def test_a_search_scores_by_fine_tuning(supernets, steady_machine):
    options = {"task": task_rows.file_of("classify"), "fine_tuning": {"train": {"steps": 3}}, "candidates": 2}
    found = etude.search(supernets["taught"], milliseconds=100, method="random", quiet=True, **options)
    assert found["scored_by"] == "score after fine-tuning" and 0 < found["score"] <= 1


@pytest.mark.slow
def test_a_killed_search_goes_on_where_it_was(supernets):
    run = supernets["taught"].folder
    words = "search", run, "--milliseconds", 1000, "--generations", 2, "--seed", 7, "--json"

    def journal():
        journals = (json.loads(path.read_text()) for path in run.glob("search/*/journal.json"))
        return next((own for own in journals if not any(key.startswith("finalist") for key in own)), {})

    process = support.start(*words)
    support.wait_for(lambda: sum(key.startswith("score") for key in journal()) > 1, process)
    process.send_signal(signal.SIGKILL)
    support.finish(process)
    before = journal()
    found = etude.search(run, milliseconds=1000, generations=2, seed=7, quiet=True)
    after = json.loads(Path(found["folder"], "journal.json").read_text())
    assert 2 < len(before) < len(after) and before.items() <= after.items()  # times are never the same twice
    assert 0 < found["milliseconds"] <= 1000


def test_refusals(supernets, trained, tiny, steady_machine):
    run = supernets["masked"]
    for call, message in [
        (lambda: etude.search(trained("bert"), quiet=True), "not the folder of a run of the supernet"),
        (lambda: etude.search(run, speedup=99, quiet=True), "the smallest sub-model takes"),
        (lambda: etude.search(run, length=99, quiet=True), "read at most 32 tokens"),
        (lambda: etude.search(run, speedup=2, milliseconds=1), "only one of"),
        (lambda: etude.export(run, "a", shape="layers=9", quiet=True), "layers=9, but the model has 4"),
        (lambda: etude.export(run, "a", shape="width=9", quiet=True), "A shape is some of"),
        (lambda: etude.export(run, "a", shape="qkv=10", quiet=True), "its heads times"),
        (lambda: etude.export(trained(), "a", shape="layers=1", quiet=True), "Only a BERT"),
        (lambda: etude.export(trained(), "a", format="onnx", quiet=True), "ONNX is for encoders"),
        (lambda: train(tiny | {"objective.hidden": [8, 64]}, "supernet"), "at most the model's 32"),
        (lambda: train(tiny | {"objective.qkv": [8, 32]}, "supernet"), r"for a supernet with a teacher"),
        (lambda: train(tiny | {"parallel.tensor": 2}, "supernet"), r"parallel\.shard=true works"),
    ]:
        with pytest.raises(etude.InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("recipe", "model", "settings"),
    [
        ("classify", "bert", {"model__lora__rank": 2}),
        *support.slow(
            ("sliced", "bert", {}),
            ("regression", "gpt", {}),
            ("tag", "bert", {}),
            ("classify", "glm", {}),
            ("classify", "xl", {}),
            ("classify", "bert", {"model__family": "transformers"}),
        ),
    ],
)
def test_onnx_serves_what_etude_predicts(base, tune, recipe, model, settings):
    if recipe == "sliced":
        source = etude.export(base("bert"), "small", shape="hidden=24,qkv=16", quiet=True)
    else:
        run = tune("tag" if recipe == "tag" else "classify", recipe, model, train__steps=5, **settings)
        source = support.find_checkpoint(run)
    folder, ours = etude.export(source, "served", format="onnx", quiet=True), etude.load(source, quiet=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for texts in (["The cat sees the barn and wakes it.", "A wren", "The dog avoids it."], ["The"]):
        encoded = tokenizer(texts, padding=True, return_tensors="np")
        (served,) = session.run(None, {each.name: encoded[each.name] for each in session.get_inputs()})
        for own, ids, mask in zip(served, encoded["input_ids"], encoded["attention_mask"] > 0, strict=True):
            network, tokens = ours.network, torch.tensor(ids[mask])
            read = None if own.ndim == 2 else torch.tensor([(len(tokens) - 1) * network.architecture.causal])
            inputs = ModelInput(
                Layout.of([len(tokens)], causal=network.architecture.causal), tokens, None, read
            )
            expected = (
                network.states(inputs, 9)
                if recipe == "sliced"
                else network.scores(inputs) * network.task.scale
            )
            np.testing.assert_allclose(
                own[mask] if own.ndim == 2 else own[None], expected.detach(), rtol=1e-4, atol=1e-4
            )


@pytest.mark.slow
def test_an_onnx_export_starts_no_telemetry(base, offline_trackers, monkeypatch, tmp_path):
    """The upload comes seconds later, if the process lives; the device's identifier is stored at once."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    (home := tmp_path / "user").mkdir()
    environment = {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    ended = support.run("export", base("bert"), "served", "--format", "onnx", environment=environment)
    assert ended.returncode == 0, ended.stderr
    assert list(home.rglob("*onnxruntime*")) == []
