"""The transformers backend takes a shortcut only where it gives what `transformers` does."""

import gc
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import etude
from etude.hf.backend import head as backend_head
from etude.hf.backend import probe as backend_probe
from etude.hf.backend.model import HFModel
from etude.inference.decoding import build_decoder
from etude.inference.sequences import Continuation
from etude.model.backbone import ModelInput, as_embedded, collect_aux_losses
from etude.model.layout import Layout
from etude.model.lazy_weights import get_source, materialize
from etude.ops.cross_entropy import SoftTargets, cross_entropy
from etude.planning.fake_tensors import FakeTensors

from bases import json_in, multimodal, saved, small, tuning
from support import series, slow, train, worst_relative_error

GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_local_experts": 4}
ENCODER = {"pad_token_id": 1, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
MAMBA = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16}
MAMBA |= {"state_size": 4, "n_groups": 1, "chunk_size": 8}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LONGROPE |= {"original_max_position_embeddings": 36, "factor": 2.0}
# Every window is longer than the probe's documents, and shorter than the longest here.
MODELS = {
    "window": (lambda: small(hf.MistralForCausalLM, **GROUPED, sliding_window=20), "attention loss cache"),
    "sinks": (lambda: small(hf.GptOssForCausalLM, **EXPERTS, num_experts_per_tok=2), "loss own"),
    "caps": (lambda: small(hf.Gemma2ForCausalLM, **GROUPED, final_logit_softcapping=2.0), "loss own"),
    "divisor": (lambda: small(hf.GraniteForCausalLM, logits_scaling=16), "attention loss cache"),
    "longrope": (lambda: small(hf.LlamaForCausalLM, rope_parameters=LONGROPE), "loss"),
    "convolution": (lambda: small(hf.Lfm2ForCausalLM, **GROUPED, full_attn_idxs=[1]), "loss own"),
    "after-pad": (lambda: small(hf.RobertaForMaskedLM, **ENCODER), "attention loss"),
    "fourier": (lambda: small(hf.FNetForMaskedLM, pad_token_id=1), "loss"),
    "two-way-window": (
        lambda: small(hf.ModernBertForMaskedLM, pad_token_id=1, local_attention=40),
        "attention loss",
    ),
    "states-beside-logits": (lambda: small(hf.MoshiForCausalLM, ffn_dim=64), "attention loss cache"),
    "chunks": (
        lambda: small(
            hf.Llama4ForCausalLM, **EXPERTS, intermediate_size_mlp=16, attention_chunk_size=20, floor_scale=30
        ),
        "loss own",
    ),
    "recurrent": (lambda: hf.Mamba2ForCausalLM(hf.Mamba2Config(**MAMBA)), "loss own"),
    "linear-attention": (lambda: multimodal("qwen3_5"), "loss own"),
    "multimodal": (lambda: multimodal("gemma3"), "attention loss cache"),
}
QUICK = list(MODELS)[:10]
ROWS, DOCUMENTS = [48, 48, 9], [40, 8, 34, 1, 13, 3, 6]
TOKENS = torch.randint(5, 300, (sum(ROWS),), generator=torch.Generator().manual_seed(0))


def opened(model, folder="start"):
    """The model on the backend, with its weights still deferred."""
    kind = "masked" if "Masked" in type(model).__name__ else "causal"
    return HFModel.from_saved(nullcontext(Path(folder)), json_in(Path(folder, "config.json")), kind)[0].eval()


def packed(causal=True):
    return Layout.of(ROWS, causal=causal, opens=np.isin(np.arange(len(TOKENS)), np.cumsum(DOCUMENTS)))


def shortcuts(network):
    found = network.shortcuts
    taken = found.attention, found.logit_rule is not None, found.kv_cache, found.own_cache
    return " ".join(name for name, on in zip(("attention", "loss", "cache", "own"), taken, strict=True) if on)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("name", [*QUICK, *slow(*list(MODELS)[len(QUICK) :])])
def test_losses_gradients_and_generation_are_those_of_each_document_alone(name):
    build, expected = MODELS[name]
    theirs = saved(build())
    ours = materialize(opened(theirs))
    assert shortcuts(ours) == expected
    loss = ours.loss(TOKENS, packed(ours.kind == "causal"), TOKENS.roll(1))
    alone = torch.cat([theirs(each[None]).logits[0] for each in TOKENS.split(DOCUMENTS)])
    each = F.cross_entropy(alone, TOKENS.roll(1), reduction="none")
    torch.testing.assert_close(loss.each, each, atol=1e-4, rtol=0)
    loss.total.backward()
    each.sum().backward()
    assert worst_relative_error(gradients(ours.model), gradients(theirs)) < 1e-3
    if ours.kind == "causal":
        check_generation(ours, theirs, [TOKENS[:34], TOKENS[40:43], TOKENS[50:69]])


@torch.no_grad()
def check_generation(ours, theirs, prompts):
    rows = [Continuation(each.tolist(), len(each), None, None, (), (), 5) for each in prompts]
    decoder = build_decoder(ours)
    logits = decoder.step(rows, [])
    for step in range(5):
        expected = torch.stack([theirs(torch.tensor([row.visible])).logits[0, -1] for row in rows])
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        for row in rows:
            row.add(7 + step)
        unfinished = [0, 2] if step == 1 else list(range(len(rows)))
        rows = [rows[index] for index in unfinished]
        logits = decoder.step(rows, unfinished)
    return rows


def test_with_its_own_cache_a_row_past_the_context_starts_again_from_its_later_half():
    theirs = saved(small(hf.Gemma2ForCausalLM, **GROUPED, max_position_embeddings=16))
    long, short = check_generation(materialize(opened(theirs)), theirs, [TOKENS[:14], TOKENS[:2], TOKENS[:5]])
    assert (long.start, short.start) == (9, 0)


def test_capped_logits_are_scored_a_chunk_at_a_time(monkeypatch):
    theirs = saved(MODELS["caps"][0]())
    head = materialize(opened(theirs)).outputs(ModelInput(packed(), TOKENS))
    teacher, sizes = torch.randn(len(TOKENS), 320), []
    soft = SoftTargets(teacher.__getitem__, 2.0, 0.3, 0.7)
    expected = cross_entropy(head.logits(), TOKENS, soft)
    monkeypatch.setattr(backend_head, "_LOGITS_AT_ONCE", 50 * 320)
    head.layer.register_forward_hook(lambda _, inputs, logits: sizes.append(len(logits)))
    torch.testing.assert_close(head.loss(TOKENS, soft), expected)
    assert sizes == [50, 50, 5]


def test_the_probe_depends_on_the_config_alone_and_draws_nothing():
    config = hf.MistralConfig(num_hidden_layers=3).to_dict()  # as wide as the 7B model
    state = torch.get_rng_state()
    plain = backend_probe.find_shortcuts(config, "causal", True)
    assert plain.attention and plain.kv_cache and torch.equal(state, torch.get_rng_state())
    backend_probe._find_shortcuts.cache_clear()
    with FakeTensors(), torch.autocast("cpu"), torch.inference_mode():
        assert backend_probe.find_shortcuts(config, "causal", True) == plain


def test_weights_are_read_late_in_the_type_of_their_file_and_converted_as_transformers_does():
    theirs = saved(small(hf.MixtralForCausalLM, **EXPERTS), dtype=torch.bfloat16)  # it stacks the experts
    ours = opened(theirs).model
    assert all(parameter.is_meta for parameter in ours.parameters())
    assert not any(buffer.is_meta for buffer in ours.buffers())
    for name, parameter in ours.named_parameters():
        values = get_source(parameter)()
        assert values.dtype == torch.bfloat16 and torch.equal(values.float(), theirs.get_parameter(name))


@pytest.mark.slow
def test_a_model_whose_loader_writes_to_its_weights_is_read_whole_and_says_so():
    blocks = {"block_types": ["recurrent", "attention"], "lru_width": 32}
    theirs = saved(small(hf.RecurrentGemmaForCausalLM, **blocks), dtype=torch.bfloat16)
    ours = opened(theirs)
    assert "Without loading a tensor at a time" in ours.describe_shortcuts()
    loaded = type(theirs).from_pretrained("start", dtype=torch.float32)
    torch.testing.assert_close(materialize(ours).model.state_dict(), loaded.state_dict())


def test_a_temporary_folder_lasts_until_its_weights_are_read():
    folders = []

    @contextmanager
    def temporary():
        with tempfile.TemporaryDirectory() as folder:
            folders.append(Path(folder))
            saved(small(hf.GPTNeoXForCausalLM), folder=folder)
            yield Path(folder)

    config = small(hf.GPTNeoXForCausalLM).config.to_dict()
    network, _ = HFModel.from_saved(temporary(), config, "causal")
    gc.collect()
    materialize(network)
    gc.collect()
    assert not folders[0].exists()


@pytest.mark.parametrize("name", ["mixtral", "sinks"])
def test_the_balancing_loss_is_that_of_transformers_for_each_row(name):
    kind = hf.MixtralForCausalLM if name == "mixtral" else hf.GptOssForCausalLM
    theirs = saved(small(kind, **EXPERTS, num_experts_per_tok=2, num_hidden_layers=1))
    ours, lengths = materialize(opened(theirs)), [20, 7]
    with collect_aux_losses([ours]) as collected:
        ours.loss(TOKENS[:27], Layout.of(lengths, causal=True), TOKENS[:27])
    [losses] = collected[ours]
    # Theirs is a mean over the tokens, and counts each of a token's two choices in full.
    rows = [theirs(row[None], output_router_logits=True).aux_loss for row in TOKENS[:27].split(lengths)]
    torch.testing.assert_close(losses.balance, (20 * rows[0] + 7 * rows[1]) / 2)
    assert losses.load.sum() == 2 * 27


def test_a_run_says_its_shortcuts_and_balances_its_experts(stories, capsys):
    saved(MODELS["sinks"][0]())
    settings = tuning(stories, log__every=1, train__activation_checkpointing=True)
    result = etude.train("finetune", **settings)
    said = " ".join("".join(capsys.readouterr()).split())
    assert "backend: the fused loss, a key-value cache, loading a tensor at a time" in said
    assert "Without Etude's attention: its attention has sinks" in said
    etude.plan("finetune", **settings | {"out": "planned"})
    assert "backend: the fused loss, a key-value cache Without" in " ".join(
        "".join(capsys.readouterr()).split()
    )
    unbalanced = train(settings | {"model.balance_weight": 0.0, "out": "other"}, "finetune")
    assert series(result, "train/balance_loss")[1] == series(unbalanced, "train/balance_loss")[1] > 1
    assert series(result, "train/grad_norm")[1] != series(unbalanced, "train/grad_norm")[1]


def test_a_hook_on_the_embedding_finds_its_tokens_in_each_of_several_passes():
    network, embedded = materialize(opened(saved(MODELS["fourier"][0]()))), []
    network.token_embedding.register_forward_pre_hook(
        lambda _, inputs: embedded.append(torch.equal(inputs[0], as_embedded(TOKENS)))
    )
    network.logits(TOKENS, packed(causal=False))
    assert embedded == [True] * len(DOCUMENTS)


def test_a_model_that_sees_later_tokens_is_not_trained_to_predict_them(stories):
    saved(small(hf.LlamaForCausalLM, is_causal=False))
    with pytest.raises(etude.ModelError, match=r"is not causal.*is_causal"):
        train(tuning(stories, model__family="transformers"), "finetune")
