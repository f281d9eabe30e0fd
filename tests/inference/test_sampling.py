"""The options of `generate`, streaming, and `embed`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import etude
from etude.inference.generate import Sampling

import support
from support import write, write_rows


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5},
        {"top_p": 0.3},
        {"top_p": 0.97, "temperature": 3.0},
        {"top_k": 20, "top_p": 0.7, "temperature": 0.6, "repetition_penalty": 1.7},
    ],
)
def test_the_distribution_is_that_of_transformers(options):
    logits, sampling = (
        2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)),
        Sampling(**options),
    )
    seen = [*logits[0].topk(3).indices.tolist(), 1, 1]
    theirs = logits
    for step in (
        hf.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)),
        hf.TemperatureLogitsWarper(options.get("temperature", 0.8)),
        hf.TopKLogitsWarper(options.get("top_k", 700)),
        hf.TopPLogitsWarper(options.get("top_p", 1.0)),
    ):
        theirs = step(torch.tensor([seen]), theirs)
    draws = [(index + 0.5) / 5000 for index in range(5000)]
    counts = Counter(sampling.sampler.choose(logits.expand(5000, -1), [seen] * 5000, draws))
    chances = theirs[0].softmax(0)
    assert set(counts) == set(chances.nonzero().flatten().tolist())
    assert [counts[token] / 5000 for token in range(700)] == pytest.approx(chances.tolist(), abs=3e-4)


def test_greedy_with_a_repetition_penalty_equals_transformers(trained):
    pipeline = hf.pipeline("text-generation", str(trained().folder / "model"))
    theirs = pipeline(
        "The cat", do_sample=False, max_new_tokens=30, repetition_penalty=1.5, return_full_text=False
    )
    options = {"max_new_tokens": 30, "temperature": 0, "quiet": True}
    ours = etude.generate(trained(), "The cat", repetition_penalty=1.5, **options)
    assert theirs[0]["generated_text"] == ours != etude.generate(trained(), "The cat", **options)


def test_every_end_token_of_the_generation_config_stops(trained):
    folder = etude.export(trained(), "model", quiet=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    write(folder / "generation_config.json", json.dumps({"eos_token_id": [0, *tokenizer(" near").input_ids]}))
    whole = etude.generate(trained(), "The cat", temperature=0, quiet=True)
    again = etude.export(folder, "again", quiet=True)
    assert whole != etude.generate(again, "The cat", temperature=0, quiet=True) == whole.partition(" near")[0]
    assert len(hf.GenerationConfig.from_pretrained(again).eos_token_id) == 2


def test_generation_settings_that_are_not_followed_are_named(trained, command):
    folder = etude.export(trained(), "model", quiet=True)
    write(folder / "generation_config.json", json.dumps({"num_beams": 4, "no_repeat_ngram_size": 0}))
    assert "does not follow num_beams in" in command("generate", folder, "--max-new-tokens", 2).stderr


def test_stop_strings_and_several_samples(trained):
    model, options = etude.load(trained(), quiet=True), {"samples": 3, "seed": 1, "max_new_tokens": 30}
    whole = model.generate(["The", "The cat"], **options)
    assert len(set(whole)) == 6
    assert whole[:3] == model.generate("The", **options)
    assert whole[0] == model.generate("The", seed=1, max_new_tokens=30)
    cut = model.generate(["The", "The cat"], stop=["ar th", "never"], **options)
    assert whole != cut == [text.partition("ar th")[0] for text in whole]


def test_streaming_never_shows_half_a_character_or_of_a_stop(tiny):
    text = "日本語 🙂 é fine end"
    settings = {
        "data.train": write_rows("same.jsonl", [text] * 60),
        "data.valid": 0,  # equal documents cannot be split
        "tokenizer.vocab_size": 257,
        "data.seq_len": 32,
    }
    model = etude.load(support.train(tiny | settings | {"train.steps": 60}), quiet=True)
    assert list(model.stream("日", temperature=0)) == list(text[1:])
    assert list(model.stream("日", temperature=0, max_new_tokens=5)) == ["本"]
    assert "".join(model.stream("日", temperature=0, stop="fine e")) == "本語 🙂 é "
    assert "".join(model.stream("日", temperature=0, stop="end?")) == text[1:]


def test_the_command_prints_each_sample(trained, command):
    options = ("--samples=2", "--seed=3", "--top-k=9", "--top-p=0.9", "--stop=.", "--repetition-penalty=1.1")
    ended = command(
        "generate", trained().folder, "--input", write("p.csv", "id,prompt\n1,The\n2,A\n"), *options, "--json"
    )
    rows = [json.loads(line) for line in ended.stdout.splitlines()]
    same = {"samples": 2, "seed": 3, "top_k": 9, "top_p": 0.9, "stop": ".", "repetition_penalty": 1.1}
    assert [row["prompt"] for row in rows] == ["The", "The", "A", "A"]
    assert [row["text"] for row in rows] == etude.generate(trained(), ["The", "A"], quiet=True, **same)
    assert "no chat template" in command("generate", trained().folder, "--chat").stderr
    assert "top-p is 0.0" in command("generate", trained().folder, "--top-p=0").stderr


TEXTS = ["The cat sees the barn.", "wren", "The otter wakes the river and greets it."]


@pytest.mark.parametrize("recipe", ["bert", "gpt", "transformers"])
@pytest.mark.parametrize("layer", [0, 1, -1])
def test_vectors_are_the_hidden_states_of_transformers(base, recipe, layer):
    source = base("bert" if recipe == "transformers" else recipe) / "model"
    own = {"hidden_act": "mish"} if recipe == "transformers" else {}
    theirs, tokenizer = hf.AutoModel.from_pretrained(source, **own), hf.AutoTokenizer.from_pretrained(source)
    for part in (theirs, tokenizer):
        part.save_pretrained("headless")
    with torch.no_grad():
        outputs = [
            theirs(**tokenizer(text, return_tensors="pt"), output_hidden_states=True) for text in TEXTS
        ]
    states = [output.hidden_states[layer][0].numpy() for output in outputs]
    path = write("texts.txt", "\n".join(TEXTS))
    for pooling, pool in {"mean": np.mean, "max": np.max, "last": lambda x, axis: x[-1]}.items():
        ours = etude.embed("headless", path, pooling=pooling, layer=layer, quiet=True)
        np.testing.assert_allclose(ours, [pool(each, axis=0) for each in states], atol=1e-4)
    etude.embed("headless", path, output="tokens.npz", pooling="none", layer=layer, quiet=True)
    saved = np.load("tokens.npz")
    np.testing.assert_allclose(saved["vectors"], np.concatenate(states), atol=1e-4)
    assert np.diff(saved["offsets"]).tolist() == list(map(len, states))


def test_the_embed_command(base, command):
    path = write_rows("rows.jsonl", [{"id": index, "text": text} for index, text in enumerate(TEXTS)])
    for output in ("out.npy", "out.jsonl"):
        assert (
            command("embed", base(), path, "--output", output, "--pooling=first", "--normalize").returncode
            == 0
        )
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["embedding"] for row in rows] == np.load("out.npy").tolist()
    assert [row["id"] for row in rows] == [0, 1, 2]
    assert np.linalg.norm(np.load("out.npy"), axis=1) == pytest.approx(1)
    assert "0 (the embeddings) to 2" in command("embed", base(), path, "--output=x.npy", "--layer=3").stderr
    assert "Write to .npz" in command("embed", base(), path, "--output=x.npy", "--pooling=none").stderr


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5}, {"top_k": 3}])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_refused(options, value):
    logits = torch.randn(2, 300)
    logits[1, 7] = value
    with pytest.raises(etude.ModelError, match="not finite"):
        Sampling(**options).sampler.choose(logits, [[0], [0]], [0.5, 0.5])


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-300}])
def test_extreme_settings_and_draws_choose_the_likeliest_token(options):
    logits = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    chosen = Sampling(**options).sampler.choose(logits, 3 * [[0]], [0.0, 0.5, 1 - 2**-53])
    assert chosen == logits.argmax(dim=1).tolist()
