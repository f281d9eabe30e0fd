"""Pre-training on recordings, and using the model. The test matrix has both recipes too."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import BertConfig, BertModel

import etude
from etude.assembly.open_run import RunRequest
from etude.config.recipes import read_recipe
from etude.data.collate import collate_clips
from etude.evaluation.probe import fit_classes
from etude.utils.rng import Stream

import support
import tones
from support import assert_same_bytes, load_tensors, random_model, randomise, series, train, write
from tones import hum, write_csv, write_wave

TINY = {"model.layers": 2, "model.hidden": 32, "model.heads": 4, "model.audio.bands": 20, "data.seq_len": 32}
SHORT = {"train.steps": 4, "train.batch_size": 8, "train.device": "cpu", "eval.every": 0, "log.every": 1}


@pytest.fixture(scope="module")
def encoder(hums, tmp_path_factory):
    longer = {"data.train": hums, "train.steps": 300, "out": tmp_path_factory.mktemp("run") / "tera"}
    return train(TINY | SHORT | longer, "tera")


@pytest.fixture
def tuned(hums, encoder):
    def run(**changes):
        start = {"data.train": hums, "model.pretrained": encoder, "train.steps": 60, "optim.lr": 3e-3}
        return train(SHORT | start | {key.replace("__", "."): v for key, v in changes.items()}, "classify")

    return run


def objective_of(recipe, settings):
    objective = RunRequest(read_recipe(recipe, settings), False).prepare().build_objective(0, starting=True)
    return objective, [objective.splits().train[position] for position in range(6)]


def batch_of(objective, examples):
    return objective.collate(examples, [Stream(example.clip_slice.length) for example in examples])


def test_the_verdict_raises_no_alarm_on_runs_that_learn(encoder, tuned):
    for verdict in (encoder.verdict, tuned().verdict):
        assert verdict.beat_start and verdict.beat_baseline
        assert [finding.title for finding in verdict.findings if finding.level != "note"] == []


def test_it_beats_copying_and_draws_what_it_restores(encoder):
    assert encoder.metrics["valid/span_mae"] < 0.9 * encoder.metrics["valid/copy_mae"]
    assert series(encoder, "initial/span_mae")[1] > series(encoder, "initial/copy_mae")[1]
    picture = np.asarray(Image.open(encoder.folder / "pictures" / "valid-spectrograms-step-300.png"))
    assert "data:image/png;base64," in encoder.report.read_text(encoding="utf-8")
    altered, predicted, true = picture.reshape(3, -1, *picture.shape[1:])[:, 20:].astype(float)
    assert np.median(np.abs(altered - true)) == 0 < np.abs(altered - true).mean()
    assert np.abs(predicted - true).mean() < true.std(axis=(0, 1)).mean()
    (image,) = EventAccumulator(str(encoder.folder / "tensorboard")).Reload().Images("valid/spectrograms")
    assert (image.step, image.height) == (300, len(picture))


def test_the_encoder_is_berts_on_projected_frames_and_sinusoids(encoder):
    model = random_model(encoder)
    weights = support.as_exported(model.network)
    config = json.loads((encoder.folder / "model" / "config.json").read_text())
    bert = BertModel(BertConfig(**config | {"model_type": "bert"}), add_pooling_layer=False).eval()
    angles = np.arange(32)[:, None] / 10000 ** (2 * (np.arange(32) // 2) / 32)
    tables = {
        "embeddings.position_embeddings.weight": torch.tensor(
            np.where(np.arange(32) % 2, np.cos(angles), np.sin(angles))
        ),
        "embeddings.token_type_embeddings.weight": torch.zeros(2, 32),
    }
    own = {name.removeprefix("speech."): value for name, value in weights.items()}
    assert bert.load_state_dict(own | tables, strict=False).missing_keys == [
        "embeddings.word_embeddings.weight"
    ]
    frames = torch.randn(25, 20)

    def linear(x, name):
        return x @ own[f"{name}.weight"].T + own[f"{name}.bias"]

    hidden = bert(inputs_embeds=linear(frames, "embeddings.projection")[None]).last_hidden_state[0]
    norm = own["head.LayerNorm.weight"], own["head.LayerNorm.bias"]
    inner = torch.layer_norm(torch.nn.functional.gelu(linear(hidden, "head.dense")), [32], *norm, 1e-12)
    outputs = model.network.outputs(collate_clips([[frames.numpy()]]))
    torch.testing.assert_close(outputs.values, linear(inner, "head.output"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loss", ["l1", "mse"])
def test_unselected_targets_and_padding_never_affect_the_loss(hums, loss):
    objective, examples = objective_of("tera", TINY | SHORT | {"data.train": hums, "objective.loss": loss})
    examples[0] = examples[0]._replace(
        clip_slice=examples[0].clip_slice._replace(stop=examples[0].clip_slice.start + 6)
    )
    batch = batch_of(randomise(objective.eval()), examples)
    total = objective(batch, {}).terms["loss"]
    errors = (objective.model.outputs(batch.inputs).values - batch.targets)[batch.scored]
    assert 0 < len(errors) == batch.counts["loss"] < batch.inputs.tokens.numel()
    torch.testing.assert_close(total, errors.abs().sum() if loss == "l1" else errors.square().sum())
    spoiled = replace(batch, targets=batch.targets.masked_fill(~batch.scored, torch.nan))
    assert objective(spoiled, {}).terms["loss"] == total
    assert batch.inputs.layout.slots is not None
    alone = sum(objective(batch_of(objective, [example]), {}).terms["loss"] for example in examples)
    torch.testing.assert_close(total, alone)


def test_noise_comes_in_a_share_of_the_steps(hums):
    objective, examples = objective_of(
        "tera", TINY | SHORT | {"data.train": hums, "objective.noise_probability": 0.25}
    )
    batch = batch_of(objective, examples)
    passes = [objective.passes(batch, Stream(step))[0] for step in range(400)]
    spreads = [float((each.inputs.tokens - batch.inputs.tokens).std()) for each in passes]
    assert np.mean(np.array(spreads) > 0) == pytest.approx(0.25, abs=0.06)
    assert max(spreads) == pytest.approx(0.2, rel=0.1) and all(
        each.targets is batch.targets for each in passes
    )


@pytest.mark.parametrize(
    ("recipe", "size", "shape"),
    [
        ("mockingjay", "base", (3, 160, 160, 7, 0, 6, 4e-4)),
        ("mockingjay", "large", (12, 3 * 160, 3 * 1025, 1, 0, 6, 4e-4)),
        ("tera", "base", (3, 80, 80, 7, 16, 32, 2e-4)),
    ],
)
def test_the_published_sizes(hums, recipe, size, shape):
    objective, _ = objective_of(recipe, {"data.train": hums, "model.size": size, "optim.name": "adamw"})
    network, config, alter = objective.model, objective.setup.config, objective.masker
    widths = network.transformer.embeddings.tokens.in_features, network.head.out_features
    own = network.architecture
    assert (own.layers, *widths, alter.span_widths[1], alter.widest_band) == shape[:5]
    assert (config.train.batch_size, config.optim.lr) == shape[5:]
    assert (own.hidden, own.heads, own.ffn, own.embedding_dropout) == (768, 12, 3072, 0.1)


def test_features_on_the_fly_give_the_same_run_wherever_the_data_moves(hums):
    shutil.copytree(hums.parent, "data")
    duo = {
        "model.audio.target": "linear",
        "model.audio.stack": 2,
        "data.long_recordings": "crop",
        "data.seq_len": 8,
    }
    settings = TINY | SHORT | duo | {"data.train": "data/hums.csv", "data.cache": "cache", "out": "flying"}
    train(settings | {"data.cache_features": False, "train.stop_at": 2}, "mockingjay")
    assert not Path("cache/features").exists()
    Path("data").rename("moved")
    settings["data.train"] = "moved/hums.csv"
    assert_same_bytes(train(settings, "mockingjay"), train(settings | {"out": "cached"}, "mockingjay"))
    write_wave("moved/clips/low/000.wav", hum(200, 0.2))
    with pytest.raises(etude.ConfigError, match=r"data\.train: the content of .* has changed"):
        train(settings, "mockingjay")


def test_a_folder_with_silence_long_and_unusable_files(command):
    for index in range(8):
        write_wave(f"in/{index}.flac", hum(200 + index, 0.2 + index**2 / 20, 8000), 8000)
    write_wave("in/deep/silence.wav", np.zeros(9000)), write("in/bad.wav", "RIFF"), write("in/notes.txt", "a")
    write("in/._0.flac", "what macOS leaves")
    ended = command("train", "tera", *support.words(TINY | SHORT | {"data.train": "in", "out": "run"}))
    assert ended.returncode == 0, ended.stderr
    assert "1 of 10 recordings cannot be used (1 unreadable):\n  in/bad.wav is unreadable" in ended.stderr
    assert "notes.txt" in ended.stderr and "_0.flac" not in ended.stderr
    assert np.isfinite(list(series("run", "train/loss").values())).all()
    assert (
        "in/bad.wav" in command("embed", "run", "in", "--output", "v.npz").stderr
        and not Path("v.npz").exists()
    )
    Path("in/bad.wav").unlink()
    assert command("embed", "run", "in", "--output", "v.npz", "--layer", "all").returncode == 0
    found = np.load("v.npz")
    assert found["vectors"].shape == (9, 3, 32) and np.isfinite(found["vectors"]).all()
    assert found["files"][-1] == "in/deep/silence.wav"


def test_precomputed_features(hums):
    for index in range(12):
        write(f"in/{index}.npy", b"")
        np.save(
            f"in/{index}.npy", np.random.default_rng(index).normal(size=(20 + index, 6)).astype(np.float16)
        )
    settings = {key: value for key, value in TINY.items() if key != "model.audio.bands"} | SHORT
    model = etude.load(train(settings | {"data.train": "in"}, "mockingjay"), quiet=True)
    assert model.embed(["in/3.npy"], pooling="none")[0].shape == (23, 32)
    with pytest.raises(etude.DataError, match="is a recording, but the model reads precomputed features"):
        model.embed([hums.parent / "clips/low/000.wav"])


@pytest.mark.parametrize("stack", [1, 3])
def test_a_clip_gives_the_same_features_alone_and_beside_a_longer_one(hums, stack):
    model = random_model(train(TINY | SHORT | {"data.train": hums, "model.audio.stack": stack}, "tera"))
    short, longer, longest = (write_wave(f"{s}.wav", hum(300, s)) for s in (0.13, 0.29, 2.5))
    alone, together = (
        model.embed(paths, pooling="none", layer="all") for paths in ([short], [longer, short, longest])
    )
    assert [own.shape for own in together] == [(30, 3, 32), (14, 3, 32), (251, 3, 32)]
    np.testing.assert_allclose(together[1], alone[0], atol=1e-5)
    changes = np.flatnonzero(np.abs(np.diff(alone[0], axis=0)).max(axis=(1, 2))) + 1
    assert changes.tolist() == list(range(stack, 14 // stack * stack, stack))
    for layer in (0, 1, -1):
        np.testing.assert_allclose(
            model.embed([short], layer=layer)[0], alone[0][: 14 // stack * stack, layer].mean(0), atol=1e-5
        )


def test_a_classifier_agrees_with_itself_in_every_command(tuned, hums):
    test = tones.table("test", 30, seed=1)
    run = tuned(data__test=test, data__seq_len=16)  # so that long clips are pooled over chunks
    assert run.metrics["test/accuracy"] > 0.9
    rows = etude.predict(run, test, quiet=True)
    loss = -np.mean([np.log(row["probabilities"][row["label"]]) for row in rows])
    assert loss == pytest.approx(run.metrics["test/loss"], rel=1e-3)
    assert etude.eval(run, "classify", test, quiet=True)["accuracy"] == run.metrics["test/accuracy"]
    write("test/clips/low/000.wav", b"")
    again = etude.predict(run, "test/clips/low", quiet=True)
    assert again[0] == {
        "audio": "test/clips/low/000.wav",
        "folder": "low",
        "prediction": None,
        "error": "empty",
    }
    assert again[1]["probabilities"] == pytest.approx(rows[3]["probabilities"], abs=1e-5)
    assert etude.eval(run, "classify", "test/clips", quiet=True)["rows"] == 29
    assert (
        etude.load(run, quiet=True).predict(["test/clips/low/003.wav"])[0]["prediction"]
        == rows[3]["prediction"]
    )


def test_frozen_it_learns_a_mix_of_the_layers(tuned, encoder, hums):
    run = tuned(model__freeze="all", data__train=hums.parent / "clips", optim__lr=0.03, train__steps=200)
    before, after = (load_file(each.folder / "model" / "model.safetensors") for each in (encoder, run))
    assert all(torch.equal(after[name], before[name]) for name in before if name.startswith("speech."))
    assert after["layer_mix.bias"].shape == (3,) and after["layer_mix.bias"].std() > 0.01
    assert run.metrics["valid/accuracy"] > 0.9
    network, inputs = (
        support.load_network(run.folder / "model"),
        collate_clips([[torch.randn(9, 20).numpy()]]),
    )
    mixed = sum(
        w * network.states(inputs, at).mean(0) for at, w in enumerate(after["layer_mix.bias"].softmax(0))
    )
    torch.testing.assert_close(network.scores(inputs)[0], network.head(network.pooler(mixed).tanh()))


def test_a_speaker_stays_on_one_side_and_a_chosen_layer_ends_the_pass(tuned):
    run = tuned(data__group_column="speaker", objective__layer=1, train__steps=2)
    assert sum(own["support"] for own in run.details["valid/classes"].values()) == 20
    moved = {
        name.split(".")[3]
        for name, value in load_tensors(run, "optimizer").items()
        if "blocks" in name and value.any()
    }
    assert moved == {"0"}


def test_finetune_and_a_branch_go_on_with_audio(encoder, hums, tuned):
    run = train(
        SHORT | {"data.train": hums, "model.pretrained": encoder, "eval.max_batches": None}, "finetune"
    )
    assert series(run, "initial/loss")[1] == pytest.approx(encoder.metrics["valid/loss"], rel=1e-5)
    branch = train({"train.branch_from": tuned(train__steps=3).folder, "train.steps": 5}, "classify")
    assert (branch.objective, branch.step) == ("classify_audio", 5)


def test_the_model_decides_which_column_of_a_table_is_read(tuned, hums, base):
    rows = [row.split(",") for row in hums.read_text().split()[1:]]
    both = [
        {"path": hums.parent / name, "text": f"The {name} hum.", "label": label} for name, label, _ in rows
    ]
    settings = {"data__train": write_csv("both.csv", both), "train__steps": 1}
    assert tuned(**settings).objective == "classify_audio"
    assert tuned(**settings, model__pretrained=base()).objective == "classify"
    assert tuned(**settings, model__pretrained=None).objective == "classify"


def test_folders_are_labels_unless_a_metadata_table_has_them(tuned, hums):
    shutil.copytree(hums.parent, "data")
    settings = {"data__train": "data", "train__steps": 2, "out": "run"}
    assert list(tuned(**settings).details["valid/classes"]) == ["high", "low", "middle"]
    Path("data/clips/middle").rename("data/clips/mild")
    with pytest.raises(etude.ConfigError, match="has changed"):
        tuned(**settings)
    Path("data/clips/mild").rename("data/clips/middle")
    write(
        "data/metadata.csv",
        hums.read_text().replace("audio,label", "file_name,label").replace(",low,", ",deep,"),
    )
    assert list(tuned(**settings | {"out": "other"}).details["valid/classes"]) == ["deep", "high", "middle"]


def test_the_probe_equals_scikit_learns():
    random = np.random.default_rng(0)
    targets = random.integers(4, size=600)
    inputs = (random.normal(size=(4, 30))[targets] * 0.3 + random.normal(size=(600, 30))) * random.uniform(
        1, 50, 30
    )
    theirs = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=999)).fit(
        inputs[:80], targets[:80]
    )
    inputs = torch.tensor(inputs, dtype=torch.float32)
    ours = fit_classes(inputs[:80], torch.tensor(targets[:80]), 0, 0)(inputs[80:]).numpy()
    assert (
        np.mean(ours == theirs.predict(inputs[80:].numpy())) > 0.995 and np.mean(ours == targets[80:]) < 0.8
    )


def test_the_probe_prints_three_metrics(encoder, hums, command):
    test = tones.table("test", 30, seed=1)
    metrics = json.loads(command("eval", encoder.folder, "probe", test, "--fit-on", hums, "--json").stdout)
    assert metrics["rows"] == 30 and metrics["raw_accuracy"] == 1 and metrics["accuracy"] > 0.8
    assert 0 <= metrics["untrained_accuracy"] <= 1
    unrelated = etude.eval(
        encoder, "probe", hums, label_column="speaker", per_frame=True, output="p.csv", quiet=True
    )
    assert unrelated["rows"] == 28 and unrelated["frames"] > 400 and unrelated["accuracy"] < 0.4


@pytest.mark.parametrize("form", ["list", "words", "spans"])
def test_the_probe_takes_labels_for_frames(encoder, form):
    rows = []
    for index in range(15):
        first, second = np.random.default_rng(index).permutation(list(tones.PITCHES))[:2]
        write_wave(
            f"{index}.wav",
            np.append(hum(tones.PITCHES[first], 0.2, seed=index), hum(tones.PITCHES[second], 0.1)),
        )
        each = [first] * 19 + [second] * 10  # two fewer than there are frames, as from Kaldi
        cell = {"list": each, "words": " ".join(each), "spans": [[0, 0.2, first], [0.2, 0.3, second]]}[form]
        rows.append({"audio": f"{index}.wav", "label": cell})
    options = {"list": {}, "words": {"window": 3}, "spans": {"hidden": 8, "layer": "all"}}[form]
    metrics = etude.eval(encoder, "probe", support.write_rows("rows.jsonl", rows), quiet=True, **options)
    assert metrics["frames"] == 3 * (30 if form == "spans" else 29) and metrics["raw_accuracy"] > 0.9
    rows[4]["label"] = [[0, 7, "low"]] if form == "spans" else ["low"] * 20
    with pytest.raises(etude.DataError, match=r"rows.jsonl, line 5: .*(31 frames|0.31 seconds)"):
        etude.eval(encoder, "probe", support.write_rows("rows.jsonl", rows), quiet=True)


def test_refusals(encoder, hums, stories, base, command):
    audio, speech = f"data.train={hums}", f"model.pretrained={encoder.folder}"
    for expected, *arguments in [
        ("data.train=FOLDER", "train", "tera"),
        ("which column holds the audio", "train", "tera", f"data.train={stories}"),
        ("Recordings are for tera", "train", "gpt", f"data.train={hums.parent / 'clips'}"),
        ("reads text", "train", "tera", audio, f"model.pretrained={base()}"),
        ("model.family=bert reads text", "train", "tera", audio, "model.family=bert"),
        ("reads audio", "train", "finetune", f"data.train={stories}", speech),
        ("model.audio keys do not apply", "train", "gpt", f"data.train={stories}", "model.audio.stack=2"),
        ("tokenizer keys do not apply", "train", "tera", audio, "tokenizer.vocab_size=300"),
        (
            "model.audio.bands=80, but model.pretrained has 20",
            "train",
            "tera",
            audio,
            speech,
            "model.audio.bands=80",
        ),
        ("model.audio.features=mel", "train", "tera", audio, "model.audio.target=linear"),
        ("objective.band_width=90", "train", "tera", audio, "objective.band_width=90"),
        ("objective.layer=3", "train", "classify", audio, speech, "objective.layer=3"),
        ("speech", "train", "distill", audio, f"objective.teacher={encoder.folder}"),
        ("speech", "generate", encoder.folder),
        ("speech", "predict", encoder.folder, hums),
        ("reads audio", "eval", encoder.folder, "perplexity", stories),
        ("The probe task fits one", "eval", encoder.folder, "classify", hums),
        ("speech models", "eval", base(), "probe", hums),
        ("reads text", "embed", base(), hums.parent / "clips", "--output", "v.npy"),
        ("read text", "export", encoder.folder, "out", "--format", "onnx"),
    ]:
        ended = command(*arguments)
        assert ended.returncode == 2 and expected in ended.stderr, (arguments, ended.stderr)
