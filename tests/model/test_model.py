"""Our transformer and its files, against `transformers`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import etude
from etude.model.backbone import ModelInput
from etude.model.layout import Layout

import support
from support import as_exported, load_network, randomise, worst_relative_error

ROTARY = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
ROTARY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
GPT2 = {
    "vocab_size": 50,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**GPT2),
    "gpt2-untied": transformers.GPT2Config(
        **GPT2, n_inner=40, activation_function="relu", tie_word_embeddings=False
    ),
    "qwen3": transformers.Qwen3Config(**ROTARY, head_dim=8),
    "qwen3-wide-heads": transformers.Qwen3Config(
        **ROTARY, head_dim=16, attention_bias=True, tie_word_embeddings=True, rope_theta=50.0
    ),
}


def pair(name, **saving):
    theirs = randomise(transformers.AutoModelForCausalLM.from_config(CONFIGS[name])).eval()
    theirs.save_pretrained("theirs", **saving)
    return load_network("theirs"), theirs


def logits_of(network, tokens, layout=None):
    return network.head(
        network.backbone(ModelInput(layout or Layout.of([len(tokens)], causal=True), tokens)).hidden_states
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_gradients_with_padding(name):
    ours, theirs = pair(name, max_shard_size="20KB")
    lengths, tokens = [9, 3, 6], torch.randint(50, (3, 9), generator=torch.Generator().manual_seed(0))
    real = torch.arange(9) < torch.tensor(lengths)[:, None]
    mine, other = (
        logits_of(ours, tokens[real], Layout.of(lengths, causal=True)),
        theirs(tokens, attention_mask=real).logits[real],
    )
    torch.testing.assert_close(mine, other, atol=1e-4, rtol=0)
    for logits in (mine, other):
        torch.nn.functional.cross_entropy(logits, tokens[real]).backward()
    for parameter in ours.parameters():
        parameter.data = parameter.grad
    assert worst_relative_error(as_exported(ours), {n: p.grad for n, p in theirs.named_parameters()}) < 1e-4


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_packed_documents_do_not_see_each_other(name):
    network, _ = pair(name)
    tokens, opens = torch.tensor([1, 2, 3, 4, 5]), np.array([False, False, False, True, False])
    layout = Layout.of([5], causal=True, opens=opens)
    assert layout.positions.tolist() == [0, 1, 2, 0, 1]
    packed = logits_of(network, tokens, layout)[3:]
    torch.testing.assert_close(packed, logits_of(network, tokens[3:]))
    assert torch.equal(packed, logits_of(network, torch.tensor([7, 8, 9, 4, 5]), layout)[3:])
    assert not torch.allclose(packed, logits_of(network, tokens)[3:])


def test_the_varlen_bounds_of_a_layout():
    assert Layout.of([3, 3], causal=True).varlen_bounds() is None
    layout = Layout.of([3, 2], causal=True, opens=np.array([False, False, True, False, False]))
    assert layout.varlen_bounds().tolist() == [0, 2, 3, 5]
    assert replace(layout, prefixes=torch.tensor([2, 2])).varlen_bounds() is None
    assert replace(layout, reach=torch.full((2, 3), 2)).varlen_bounds() is None


@pytest.mark.parametrize(("recipe", "stock"), [("gpt", "Qwen3ForCausalLM"), ("gpt2", "GPT2LMHeadModel")])
def test_a_trained_model_is_a_stock_class(trained, recipe, stock):
    ours, folder = etude.load(trained(recipe), device="cpu", quiet=True), trained(recipe).folder / "model"
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert type(theirs).__name__ == stock
    assert not any(loading.values())
    prompts = ["The cat", "The heron greets the toad near the café. The", "  Ünï 12,3\n\n字"]
    for prompt, text in zip(prompts, ours.generate(prompts, max_new_tokens=20, temperature=0), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = inputs["input_ids"]
        assert ids[0].tolist() == ours.tokenizer.encode(prompt)
        torch.testing.assert_close(
            logits_of(ours.network, ids[0]), theirs(**inputs).logits[0], atol=1e-4, rtol=0
        )
        greedy = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[0, ids.size(1) :]
        assert text == tokenizer.decode(greedy, skip_special_tokens=True)


def test_export(trained):
    exported = etude.export(support.find_checkpoint(trained()), "copy", quiet=True)
    for path in (trained().folder / "model").iterdir():
        assert (exported / path.name).read_bytes() == path.read_bytes()
    with pytest.raises(etude.InputError, match="exists already"):
        etude.export(trained(), "copy")
    half = etude.export(trained(), "deep/half", dtype="bf16", quiet=True)
    assert transformers.AutoModelForCausalLM.from_pretrained(half, dtype="auto").dtype == torch.bfloat16


def test_added_tokens_survive_export(tiny):
    model = support.train(tiny | {"tokenizer.add_tokens": ["<note>"]}).folder / "model"
    assert len(transformers.AutoTokenizer.from_pretrained(model)("<note>").input_ids) == 1


def test_a_tokenizer_that_transformers_saved(tiny, trained):
    theirs = transformers.AutoTokenizer.from_pretrained(trained().folder / "model")
    theirs.add_special_tokens({"eos_token": "</s>"})
    theirs.save_pretrained("theirs")
    result = support.train(tiny | {"tokenizer.pretrained": "theirs", "tokenizer.vocab_size": None})
    tokenizer = etude.load(result, quiet=True).tokenizer
    assert (tokenizer.encode("The otter"), tokenizer.end_id) == (
        theirs("The otter").input_ids,
        theirs.eos_token_id,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "has shape"),
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2"),
        ({"model_type": "vit"}, "vit is not a causal or masked"),
        ({"etude_format": 99}, "later Etude"),
    ],
)
def test_a_model_we_would_misread_is_refused(trained, change, message):
    config = etude.export(trained(), "copy", quiet=True) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(etude.ModelError, match=message):
        etude.load("copy")


@pytest.mark.hub
def test_a_published_model_and_tokenizer(tiny):
    name, prompt = "distilbert/distilgpt2", "The history of the piano"
    theirs, tokenizer = (
        kind.from_pretrained(name) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    greedy = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=15, do_sample=False)
    assert prompt + etude.generate(name, prompt, max_new_tokens=15, temperature=0) == tokenizer.decode(
        greedy[0]
    )
    result = support.train(tiny | {"tokenizer.pretrained": name, "tokenizer.vocab_size": None})
    assert transformers.AutoTokenizer.from_pretrained(result.folder / "model")(prompt) == tokenizer(prompt)
