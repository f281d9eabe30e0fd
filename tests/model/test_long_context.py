"""Training a model beyond the context that it had, and exporting it so that `transformers` agrees."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.model.layout import Layout

from bases import edit_json, json_in, last_network, saved, small, tuning, weights_in, word_pieces
from support import assert_same_bytes, train

TOKENS = torch.randint(5, 30, (64,), generator=torch.Generator().manual_seed(0))
SHORT = {"max_position_embeddings": 16, "pad_token_id": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
LONGER = {"model.max_positions": 64}


def assert_transformers_agrees(run, auto=hf.AutoModelForCausalLM):
    network = last_network(run)
    assert network.architecture.context == 64
    ours = network.logits(TOKENS, Layout.of([64], causal=network.architecture.causal))
    theirs = auto.from_pretrained(run / "model")
    torch.testing.assert_close(ours, theirs(TOKENS[None]).logits[0], atol=1e-4, rtol=0)
    return theirs.config


@pytest.mark.parametrize(
    ("kind", "options", "keys", "expected"),
    [
        (hf.LlamaForCausalLM, {}, LONGER, YARN),
        (hf.LlamaForCausalLM, {}, {"model.rope_factor": 4, "model.lora.rank": 2}, YARN),
        (hf.LlamaForCausalLM, {}, LONGER | {"model.rope_theta": 5e4}, PLAIN | {"rope_theta": 5e4}),
        (hf.LlamaForCausalLM, {}, LONGER | {"model.rope_factor": 1}, PLAIN),
        (hf.LlamaForCausalLM, {"rope_parameters": dict(LLAMA3)}, LONGER, LLAMA3 | {"factor": 8.0}),
        (hf.LlamaForCausalLM, {"rope_parameters": dict(YARN)}, LONGER, YARN),
        (hf.LlamaForCausalLM, {}, LONGER | {"model.rope_factor": 2}, YARN | {"factor": 2.0}),
        (hf.MistralForCausalLM, {"sliding_window": 8, "num_key_value_heads": 2}, LONGER, PLAIN),
        (hf.GPTNeoXForCausalLM, {"rotary_pct": 0.5}, LONGER, YARN | {"partial_rotary_factor": 0.5}),
    ],
)
def test_a_rotary_model_is_fine_tuned_on_its_longer_context(stories, kind, options, keys, expected):
    saved(small(kind, **SHORT, **options))
    edit_json("start/tokenizer_config.json", model_max_length=16)
    result = train(tuning(stories, data__seq_len=None) | keys, "finetune")
    assert "seq_len: 64" in (result.folder / "config.yaml").read_text()
    config = assert_transformers_agrees(result.folder)
    assert (config.max_position_embeddings, config.rope_parameters) == (64, expected)
    assert hf.AutoTokenizer.from_pretrained(result.folder / "model").model_max_length == 64


def test_windowed_layers_keep_their_own_positions(stories):
    types = ["sliding_attention", "full_attention"]
    saved(small(hf.Gemma3ForCausalLM, **SHORT, head_dim=8, sliding_window=4, layer_types=types))
    config = assert_transformers_agrees(train(tuning(stories) | LONGER, "finetune").folder)
    assert config.rope_parameters == dict(zip(types, [PLAIN, YARN | {"rope_theta": 1e6}], strict=True))


def test_a_branch_stretches_further_each_time_and_resumes(tiny):
    settings = {"data.train": tiny["data.train"], "train.device": "cpu"}
    first = train(tiny | {"out": "first", "train.steps": 2}).folder / "checkpoints/step-2"
    second = train(settings | {"train.branch_from": first, "model.max_positions": 32, "train.steps": 4})
    settings |= {"train.branch_from": second.folder / "checkpoints/step-4", "train.steps": 8} | LONGER
    whole = train(settings | {"out": "whole"})
    assert "seq_len: 64" in (whole.folder / "config.yaml").read_text()
    assert assert_transformers_agrees(whole.folder).rope_parameters == YARN
    train(settings | {"train.stop_at": 6})
    assert_same_bytes(train(settings), whole)


@pytest.mark.parametrize("kind", [hf.GPT2LMHeadModel, hf.RobertaForMaskedLM])
def test_learned_positions_grow_by_repeating(stories, kind):
    causal = kind is hf.GPT2LMHeadModel
    first = 0 if causal else 2
    saved(small(kind, max_position_embeddings=16 + first), None if causal else word_pieces())
    run = train(tuning(stories, optim__lr=0, data__seq_len=64) | LONGER, "finetune").folder
    assert_transformers_agrees(run, kind)
    [name] = (name for name in weights_in("start") if "wpe" in name or "position_embeddings" in name)
    before, after = weights_in("start")[name], weights_in(run / "model")[name]
    assert after.equal(torch.cat([before, *3 * [before[first:]]]))


def test_a_new_model_takes_a_rotary_base(tiny):
    folder = train(tiny | {"model.rope_theta": 500}).folder
    assert json_in(folder / "model/config.json")["rope_parameters"] == PLAIN | {"rope_theta": 500}


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        (hf.LlamaForCausalLM, {"data.seq_len": 64}, "model.max_positions=64 lengthens"),
        (hf.LlamaForCausalLM, {"model.max_positions": 8}, "already reads 16"),
        (hf.Phi3ForCausalLM, LONGER, "larger base with model.rope_theta"),
        (hf.GPT2LMHeadModel, LONGER | {"model.rope_theta": 500}, "for rotary positions"),
        (hf.GPT2LMHeadModel, LONGER | {"model.lora.rank": 2}, "untrained"),
        (hf.GPT2LMHeadModel, LONGER | {"model.family": "transformers"}, "only rotary positions"),
    ],
)
def test_what_cannot_be_lengthened_is_refused(stories, kind, keys, message):
    saved(small(kind, **SHORT))
    with pytest.raises(etude.ConfigError, match=message):
        train(tuning(stories, data__seq_len=16) | keys, "finetune")


def test_a_branch_with_learned_positions_is_sent_to_finetune(tiny):
    parent = train(tiny, "gpt2").folder
    with pytest.raises(etude.ConfigError, match="finetune recipe"):
        train({"train.branch_from": parent, "train.steps": 12} | LONGER, "gpt2")


@pytest.mark.parametrize(
    ("options", "rope"),
    [({}, YARN), ({"rope_factor": 1}, PLAIN), ({"rope_theta": 5e4}, PLAIN | {"rope_theta": 5e4})],
)
def test_a_model_is_scored_beyond_its_context_as_transformers_would(options, rope):
    saved(small(hf.LlamaForCausalLM, **SHORT))
    text = "The otter follows the wren near the river. " * 3
    model = etude.load("start", device="cpu", quiet=True)
    ids = torch.tensor([[model.tokenizer.start_id, *model.tokenizer.encode(text)]])
    assert 32 < ids.size(1) <= 64
    theirs = hf.LlamaForCausalLM.from_pretrained(
        "start", max_position_embeddings=64, rope_parameters=dict(rope)
    )
    scores = etude.eval("start", "perplexity", {"text": [text]}, context=64, quiet=True, **options)
    assert scores["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-5)


def test_learned_positions_are_not_scored_beyond_their_table():
    saved(small(hf.GPT2LMHeadModel, **SHORT))
    with pytest.raises(etude.ConfigError, match=r"at most 16 tokens.*model\.max_positions"):
        etude.eval("start", "perplexity", {"text": ["The otter"]}, context=64, quiet=True)


def test_layers_that_share_a_base_all_get_the_new_one(stories):
    saved(
        small(
            hf.Olmo3ForCausalLM,
            **SHORT,
            sliding_window=4,
            layer_types=["sliding_attention", "full_attention"],
        )
    )
    config = assert_transformers_agrees(
        train(tuning(stories, model__rope_theta=2e6) | LONGER, "finetune").folder
    )
    assert {own["rope_theta"] for own in config.rope_parameters.values()} == {2e6}


def test_the_code_in_an_adapters_card_gives_the_trained_model(stories):
    """The base's folder has the name of the run's merged model, which is nearer to the adapter."""
    saved(small(hf.LlamaForCausalLM, **SHORT), folder="model")
    edit_json("model/generation_config.json", eos_token_id=[2, 4])
    keys = {"model.pretrained": "model", "model.lora.rank": 2}
    run, names = train(tuning(stories) | keys | LONGER, "finetune").folder, {}
    with contextlib.chdir(run / "adapter"):
        exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], names)
    trained = last_network(run).logits(TOKENS, Layout.of([64], causal=True))
    torch.testing.assert_close(names["model"](TOKENS[None]).logits[0], trained, atol=1e-4, rtol=0)
    assert (names["model"].generation_config.eos_token_id, names["tokenizer"].model_max_length) == (
        [2, 4],
        64,
    )
    with contextlib.chdir(run), pytest.raises(etude.ModelError, match="the run's own model"):
        etude.load("adapter", quiet=True)
