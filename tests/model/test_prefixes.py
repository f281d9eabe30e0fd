"""Prefixes that rows share, in training and in the cache of generation, against rows that are read whole."""

import random
from itertools import count

import numpy as np
import pytest
import torch
import transformers as hf

from etude.data.collate import ScoredInputs
from etude.hf.import_model import HubFormatModel
from etude.model import gathered_attention, kv_cache, masks
from etude.model.backbone import ModelInput
from etude.model.kv_cache import KeyValueCache
from etude.model.lazy_weights import materialize
from etude.testing.comparing import worst_relative_error

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 24,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SHAPE),
    "gpt2": lambda: hf.GPT2Config(**SHAPE),
    "windows": lambda: hf.Qwen2Config(
        **SHAPE, use_sliding_window=True, sliding_window=6, max_window_layers=1
    ),
    "backend": lambda: hf.Starcoder2Config(**SHAPE, sliding_window=6),
    "longrope": lambda: hf.Phi3Config(**SHAPE, rope_parameters=LONGROPE, original_max_position_embeddings=24),
}


@pytest.fixture
def models(request, tmp_path):
    torch.manual_seed(0)
    theirs = hf.AutoModelForCausalLM.from_config(CONFIGS[request.param]()).eval()
    theirs.save_pretrained(tmp_path / "model")
    return materialize(HubFormatModel(str(tmp_path / "model")).network()).eval(), theirs


def varlen_by_hand(queries, keys, values, bounds, longest, causal, dropout, scale, window, key_runs):
    """FlashAttention's rule: a run's queries are its last tokens."""
    (key_bounds, most_keys), mixed = key_runs, []
    assert (longest, most_keys) == (bounds.diff().max(), key_bounds.diff().max())
    keys, values = (x.repeat_interleave(queries.size(1) // x.size(1), dim=1) for x in (keys, values))
    for first, stop, first_key, key_stop in zip(bounds, bounds[1:], key_bounds, key_bounds[1:], strict=False):
        for at in range(first, stop):
            end = int(key_stop - (stop - 1 - at))
            seen = slice(max(int(first_key), end - (window or end)), end)
            weights = (scale * (keys[seen] * queries[at]).sum(dim=2)).softmax(dim=0)
            mixed.append((weights[:, :, None] * values[seen]).sum(dim=0))
    return torch.stack(mixed)


@pytest.fixture(params=["padded", "in small pieces", "varlen"])
def kernel(request, monkeypatch):
    if request.param == "in small pieces":
        monkeypatch.setattr(gathered_attention, "QUERIES_IN_A_BLOCK", 4)
        monkeypatch.setitem(gathered_attention._KEYS_IN_A_GROUP, "cpu", 60)
        monkeypatch.setitem(kv_cache._TOKENS_IN_A_PASS, "cpu", 11)
    if request.param == "varlen":
        monkeypatch.setattr(masks, "has_varlen_kernel", lambda *_, continued=False: continued)
        monkeypatch.setattr(gathered_attention, "attend_varlen", varlen_by_hand)


def draw_prompts(draw, number):
    """Return prompts that branch off earlier ones anywhere, or repeat them, or are the start of one."""
    prompts = [draw.choices(range(3, 50), k=20)]
    while len(prompts) < number:
        earlier = draw.choice(prompts)
        start = earlier[: draw.choice([0, len(earlier), 15, 15, draw.randrange(len(earlier))])]
        prompts.append(start + draw.choices(range(3, 50), k=draw.choice([0, 1, 3, 9]) or not start))
    return prompts


@pytest.mark.parametrize("models", ["llama", "gpt2", "windows", "backend"], indirect=True)
def test_shared_prefixes_give_the_losses_and_gradients_of_whole_rows(models, kernel):
    (ours, theirs), draw = models, random.Random(0)
    rows = [np.array([*prompt, 2]) for prompt in draw_prompts(draw, 12)]
    scored = [np.arange(len(row)) >= draw.randrange(1, len(row)) for row in rows]
    results = []
    for share in (True, False):
        batch = ScoredInputs.causal(rows, scored, share)
        loss = ours.loss(batch.tokens, batch.layout, batch.targets, batch.scored)
        names, weights = zip(*ours.named_parameters(), strict=True)
        gradients = dict(zip(names, torch.autograd.grad(loss.total, weights), strict=True))
        gradients = {name: each for name, each in gradients.items() if not name.endswith("key.bias")}  # zero
        results.append((len(batch.tokens), loss.each, gradients))
    (fewer, losses, gradients), (tokens, _, whole_gradients) = results
    expected = [
        -theirs(torch.tensor(row[None, :-1])).logits[0].log_softmax(1)[range(len(row) - 1), row[1:]][own[1:]]
        for row, own in zip(rows, scored, strict=True)
    ]
    assert ours.capabilities.shared_prefixes and fewer < 0.6 * tokens
    torch.testing.assert_close(losses, torch.cat(expected), atol=1e-4, rtol=1e-5)
    assert worst_relative_error(gradients, whole_gradients) < 1e-4


@pytest.mark.parametrize("models", ["longrope"], indirect=True)
def test_rows_whose_positions_depend_on_their_length_share_nothing_in_training(models):
    assert not models[0].capabilities.shared_prefixes


@pytest.mark.parametrize(
    ("rows", "tokens"),
    [
        ([[1, *range(n, n + 30)] for n in (2, 3)], 60),
        (3 * [[1, 2, 3]], 6),
        ([[*range(200), *400 * [n]] for n in range(4)], 4 * 599),
    ],
)
def test_rows_that_share_little_or_are_copies_are_read_whole(rows, tokens):
    batch = ScoredInputs.causal(list(map(np.array, rows)), [np.ones(len(row), bool) for row in rows], True)
    assert len(batch.tokens) == tokens and batch.layout.key_indices is None


def run(network, cache, rows):
    """Return the next logits of each row, and how many tokens the model read for them."""
    states, read = [], 0
    for layout, tokens, last in cache.passes(rows):
        states.append(
            network.backbone(ModelInput(layout, tokens, output_positions=last), cache).hidden_states
        )
        read += len(tokens)
    return network.apply_head(torch.cat(states)).logits(), read


@torch.no_grad()
@pytest.mark.parametrize("models", CONFIGS, indirect=True)
def test_rows_that_come_and_go_get_the_logits_of_transformers(models, kernel):
    (ours, theirs), draw, keys = models, random.Random(1), count()
    cache = KeyValueCache(torch.device("cpu"), ours.architecture.rotary_switch)
    waiting, rows = draw_prompts(draw, 24), {}
    while waiting or rows:
        for _ in range(min(len(waiting), draw.choice([0, 1, 4]) or not rows)):
            rows[next(keys)] = list(waiting.pop(0))
        expected = torch.stack([theirs(torch.tensor([row])).logits[0, -1] for row in rows.values()])
        torch.testing.assert_close(run(ours, cache, rows)[0], expected, atol=1e-4, rtol=0)
        rows = {key: [*row, draw.randrange(3, 50)] for key, row in rows.items() if draw.random() > 0.25}


@torch.no_grad()
@pytest.mark.parametrize("models", ["llama", "windows"], indirect=True)
def test_a_system_prompt_is_read_and_kept_once_though_all_of_its_rows_are_replaced(models):
    cache, system, read = KeyValueCache(torch.device("cpu")), list(range(3, 43)), []
    for wave in range(20):
        rows = {(wave, row): [*system, 3 + wave, 3 + row] for row in range(8)}
        for step in range(3):
            read.append(run(models[0], cache, {key: row + step * [5] for key, row in rows.items()})[1])
    assert read == [40 + 9, 8, 8] + 19 * [9, 8, 8]
    assert cache.for_window(None).capacity < 8 * len(system) / 2
