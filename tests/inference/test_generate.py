"""Generation and perplexity."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

import etude
from etude.inference import batching
from etude.inference.sampling import TokenSampler
from etude.model.backbone import ModelInput
from etude.model.layout import Layout

import support

PROMPTS = ["The", "The otter follows the wren near the river. The badger", "", "The lynx wakes " * 30]


@pytest.fixture(params=["gpt", "gpt2"])
def model(request, trained):
    return etude.load(trained(request.param), device="cpu", quiet=True)


@torch.no_grad()
def next_logits(model, tokens):
    network = model.network
    return network.head(
        network.backbone(
            ModelInput(Layout.of([len(tokens)], causal=True), torch.tensor(tokens))
        ).hidden_states
    )[-1]


def greedy_without_cache(model, prompt, count):
    tokens, context = (
        model.tokenizer.encode(prompt) or [model.tokenizer.start_id],
        model.network.architecture.max_positions,
    )
    visible, new = tokens[-context:], []
    while len(new) < count and model.tokenizer.end_id not in new:
        new.append(int(next_logits(model, visible).argmax()))
        visible = [*visible, new[-1]][-(context // 2 if len(visible) == context else context) :]
    return model.tokenizer.decode(new)


@pytest.mark.parametrize("randomised", [False, True])
def test_greedy_text_is_the_same_batched_alone_and_uncached(model, randomised):
    """Trained rows end at different times; random ones run on past the model's context."""
    if randomised:
        support.randomise(model.network)
    batched = model.generate(PROMPTS, max_new_tokens=90, temperature=0)
    assert batched == [model.generate(prompt, max_new_tokens=90, temperature=0) for prompt in PROMPTS]
    assert batched == [greedy_without_cache(model, prompt, 90) for prompt in PROMPTS]


def test_samples_follow_the_softmax(model):
    probabilities = (next_logits(model, model.tokenizer.encode("The")) / 0.7).softmax(0)
    counts = Counter(model.generate(["The"] * 2000, max_new_tokens=1, temperature=0.7, seed=0))
    for probability, token in zip(*probabilities.topk(4), strict=True):
        assert counts[model.tokenizer.decode([int(token)])] / 2000 == pytest.approx(
            float(probability), abs=0.03
        )


def test_a_seed_makes_sampling_repeatable(model):
    assert (
        model.generate(PROMPTS, seed=1) == model.generate(PROMPTS, seed=1) != model.generate(PROMPTS, seed=2)
    )


def test_an_overfitted_model_ends_its_text(tiny):
    path = support.write_rows("same.jsonl", ["the cat sat down"] * 60)
    result = support.train(tiny | {"data.train": path, "train.steps": 40})
    assert etude.generate(result, "the cat", temperature=0, quiet=True) == " sat down"


@pytest.mark.parametrize(("context", "stride"), [(48, 48), (20, 7), (5, 1)])
def test_perplexity_against_transformers(trained, context, stride):
    texts, folder = [" ".join(support.stories(8, seed=5)), "Café", "The wren."], trained().folder / "model"
    theirs, tokenizer = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    losses = []
    for text in texts:
        ids = [tokenizer.eos_token_id, *tokenizer(text).input_ids]
        for target in range(1, len(ids)):
            window_end = min(len(ids) - 1, context + stride * max(0, math.ceil((target - context) / stride)))
            logits = theirs(torch.tensor([ids[max(0, window_end - context) : target]])).logits[0, -1]
            losses.append(-logits.log_softmax(0)[ids[target]].item())
    path = support.write_rows("held.jsonl", texts)
    metrics = etude.eval(trained(), "perplexity", path, context=context, stride=stride, quiet=True)
    assert (metrics["tokens"], metrics["context"], metrics["stride"]) == (len(losses), context, stride)
    assert metrics["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    assert metrics["bits_per_byte"] == pytest.approx(
        sum(losses) / math.log(2) / len("".join(texts).encode()), rel=1e-4
    )
    assert etude.eval(trained(), "perplexity", path, limit=1, quiet=True)["bytes"] == len(texts[0].encode())


def test_a_uniform_model_has_the_perplexity_of_its_vocabulary(tiny, stories):
    result = support.train(tiny | {"optim.lr": 0, "train.steps": 1})  # the head starts at zero
    assert etude.eval(result, "perplexity", stories, quiet=True)["perplexity"] == pytest.approx(320, rel=1e-4)


def test_eval_agrees_with_the_runs_own_test(tiny):
    path = support.write("test.txt", " ".join(support.stories(9, seed=3)))
    result = support.train(tiny | {"data.test": path})
    metrics = etude.eval(result, "perplexity", path, quiet=True)
    assert metrics["bits_per_byte"] == pytest.approx(result.metrics["test/bits_per_byte"], rel=5e-3)


@pytest.mark.parametrize("recipe", ["gpt", "xl", "glm"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_waiting_rows_take_the_places_of_finished_ones_and_get_the_same_text(
    trained, recipe, temperature, monkeypatch
):
    model, sizes, choose = etude.load(trained(recipe), quiet=True), [], TokenSampler.choose
    prompts = ["The cat", "A", "The cat sat near the", "The dog", "", "The cat sat", "A bird saw"]
    options = {
        "max_new_tokens": 12,
        "temperature": temperature,
        "seed": 3,
        "samples": 2,
        "stop": ["the", "."],
    }
    together = model.generate(prompts, **options)
    monkeypatch.setitem(batching._MOST_ROWS, "cpu", 3)
    monkeypatch.setattr(
        TokenSampler, "choose", lambda self, *given: sizes.append(len(given[0])) or choose(self, *given)
    )
    assert model.generate(prompts, **options) == together
    assert len(set(map(len, together))) > 2
    assert sizes[0] == 3 and sizes == sorted(sizes, reverse=True)  # no place is idle while a row waits


def test_a_loaded_model_looks_for_its_generation_config_once(trained):
    asked = []
    model = replace(etude.load(trained(), quiet=True), companion_file=asked.append)
    for _ in range(2):
        model.generate("The", max_new_tokens=1)
    assert asked == ["generation_config.json"]
